// The sidebar: navigation, vhost and theme selectors, and the logout button.

import { sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { hasTag, session } from "../lib/session.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import { PAGES } from "../pages/index.js";
import { renderButton, renderIcon } from "./basics.js";
import { showToast } from "./form.js";

/** @import { View } from "../lib/view.js" */

const THEME_KEY = "trivium-theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "Auto";
}

export const renderBrand = () => [
  h("img", { src: "icon.svg", alt: "", width: 26, height: 26 }),
  "Trivium",
];

/**
 * @param {View} view
 * @param {() => void} onLogout
 */
export function renderSidebar(view, onLogout) {
  const logOut = () =>
    sendJson("DELETE", "login").then(
      () => onLogout(),
      (error) => showToast(error.message),
    );
  /** @param {{ target: HTMLElement }} event */
  const toggleMenu = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
  return [
    h("a", { class: "brand", href: buildPageUrl("") }, renderBrand()),
    h(
      "button",
      { type: "button", class: "menu-toggle", "aria-expanded": "false", onclick: toggleMenu },
      "Menu",
    ),
    h(
      "div",
      { class: "menu" },
      session.vhosts.length > 1 && renderVhostSelector(view),
      h("nav", { "aria-label": "Pages" }, renderPageLinks(view)),
      h(
        "footer",
        {},
        h("span", { class: "current-user" }, isolateText(session.name)),
        renderButton("Log out", logOut, "link"),
        renderThemeSelector(),
      ),
    ),
  ];
}

/** @param {View} view */
function renderPageLinks(view) {
  const currentPage = PAGES.get(view.page)?.listPage ?? view.page;
  const menuItems = [...PAGES].flatMap(([page, { menu, tag, clustered }]) =>
    menu && (!tag || hasTag(tag)) && (!clustered || session.clustered) ? { page, ...menu } : [],
  );
  const renderMenuItem = (/** @type {typeof menuItems[0]} */ { page, label, icon: pathData }) => {
    const url = buildPageUrl(page, { vhost: view.params.vhost });
    return h(
      "a",
      { href: url, "aria-current": page === currentPage && "page" },
      renderIcon(pathData),
      label,
    );
  };
  return [...Map.groupBy(menuItems, ({ group }) => group)].map(([group, entries]) => [
    group && h("p", {}, group),
    entries.map(renderMenuItem),
  ]);
}

/** @param {View} view */
function renderVhostSelector(view) {
  const page = PAGES.get(view.page);
  const selected = page?.vhosts === "one" ? view.vhost : view.params.vhost;
  /** @param {{ target: HTMLSelectElement }} event */
  function onchange({ target }) {
    const list = page?.vhosts === "none" ? "queues" : (page?.listPage ?? view.page);
    navigateTo(list, { vhost: target.value || undefined });
  }

  const renderOption = (/** @type {string} */ value) =>
    h("option", { value, selected: value === selected }, value || "All vhosts");
  const values = page?.vhosts === "one" ? session.vhosts : ["", ...session.vhosts];
  return h("select", { "aria-label": "Show vhost", onchange }, values.map(renderOption));
}

function renderThemeSelector() {
  const renderChoice = (/** @type {string} */ theme) => {
    const onchange = () => (localStorage.setItem(THEME_KEY, theme), applyTheme());
    const checked = theme === document.documentElement.dataset.theme;
    return h("label", {}, h("input", { type: "radio", name: "theme", checked, onchange }), theme);
  };
  const choices = ["Auto", "Light", "Dark"].map(renderChoice);
  return h(
    "div",
    { class: "segmented-control", role: "radiogroup", "aria-label": "Theme" },
    choices,
  );
}
