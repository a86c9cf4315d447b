import { ApiError, sendJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { renderNotice } from "../parts/basics.js";
import { renderForm, renderInput, renderSubmitButton } from "../parts/form.js";
import { renderBrand } from "../parts/sidebar.js";

const LOGIN_FAILED_MESSAGE =
  "The broker refused this login. Check the username and password, and that the user has a " +
  "management tag and may log in from this machine.";

/**
 * @param {() => Promise<void>} onLogin
 * @param {string} [reason] why the login page is shown again
 */
export function renderLoginPage(onLogin, reason) {
  const fields = [
    reason && renderNotice("info", reason),
    renderInput("Username", "username", { autocomplete: "username" }),
    renderInput("Password", "password", { type: "password", autocomplete: "current-password" }),
  ];
  /** @param {Record<string, string>} credentials */
  async function submitLogin(credentials) {
    await sendJson("POST", "login", credentials).catch((error) => {
      throw error instanceof ApiError && error.status === 401
        ? new Error(LOGIN_FAILED_MESSAGE)
        : error;
    });
    await onLogin();
  }
  return h(
    "main",
    { class: "login" },
    h("h1", { class: "brand" }, renderBrand()),
    h("section", { class: "card" }, renderForm(fields, renderSubmitButton("Log in"), submitLogin)),
  );
}
