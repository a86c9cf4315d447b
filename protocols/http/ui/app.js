// Entry point: starts the UI and renders the page that the URL fragment selects.

import { ApiError, getJson } from "./lib/api.js";
import { h, isolateText, patchChildren } from "./lib/dom.js";
import { loadSession, hasTag, session } from "./lib/session.js";
import { View, buildPageUrl } from "./lib/view.js";
import { PAGES } from "./pages/index.js";
import { renderLoginPage } from "./pages/login.js";
import { renderButton, renderEmptyState, renderHeading, renderNotice } from "./parts/basics.js";
import { loadDiskUsage, renderDiskUsage } from "./parts/disk-usage.js";
import { renderPanel } from "./parts/list.js";
import { applyTheme, renderSidebar } from "./parts/sidebar.js";

/** @import { Child } from "./lib/dom.js" */

const ALARM_POLL_MS = 5000;

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
const sidebarElement = h("aside");
const errorBanner = h("div", { class: "error-banner" });
const main = h("main");
const skipLink = h("div", { class: "skip-link" }, renderButton("Skip to the page", focusPage));

/** @type {View | undefined} */
let currentView;

/** @param {unknown} error */
const isLoggedOut = (error) => error instanceof ApiError && error.status === 401;

async function startSession() {
  try {
    await loadSession();
  } catch (error) {
    return showLogin(isLoggedOut(error) ? undefined : /** @type {Error} */ (error).message);
  }
  app.replaceChildren(
    h("div", { class: "shell" }, skipLink, sidebarElement, h("div", {}, errorBanner, main)),
  );
  await showCurrentPage();
}

/** @param {string} [reason] */
function showLogin(reason) {
  currentView?.close();
  currentView = undefined;
  main.replaceChildren();
  document.title = "Log in · Trivium";
  app.replaceChildren(renderLoginPage(startSession, reason));
  app.querySelector("input")?.focus();
}

/** @param {Error | undefined} error */
function reportError(error) {
  if (isLoggedOut(error)) return showLogin("Your session has expired.");
  patchChildren(
    errorBanner,
    error && renderNotice("bad", h("strong", {}, "Refresh failed. "), isolateText(error.message)),
  );
}

/** Keeps the previous page visible until the next one has loaded its data, to avoid flicker. */
async function showCurrentPage() {
  const previous = currentView;
  previous?.close();
  const view = (currentView = new View(reportError));
  patchChildren(sidebarElement, renderSidebar(view, showLogin));
  main.ariaBusy = "true";
  const content = await Promise.all([renderAlarms(view), renderPage(view)]).catch((error) => {
    if (isLoggedOut(error)) return reportError(error);
    return [renderErrorPage(error)];
  });
  if (view !== currentView || !content) return;
  reportError(undefined);
  main.replaceChildren(h("div", { class: "page" }, content));
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1")?.textContent} · Trivium`;
  if (previous?.page === view.page && previous.params.name === view.params.name) {
    const tab = /** @type {HTMLElement | null} */ (main.querySelector(".tabs [aria-current]"));
    tab?.focus();
  } else if (previous) {
    scrollTo(0, 0);
    focusPage();
  }
}

/**
 * @param {View} view
 * @returns {Promise<Child>}
 */
async function renderPage(view) {
  const page = PAGES.get(view.page);
  if (!page) throw new ApiError(404, {});
  if (page.tag && !hasTag(page.tag)) {
    throw new ApiError(403, { reason: `This page requires the user tag ${page.tag}.` });
  }
  return page.render(view);
}

/** @param {Error & { status?: number }} error */
function renderErrorPage({ status, message }) {
  const overviewLink = h("a", { href: buildPageUrl("") }, "Go to the overview");
  if (status === 404) {
    const emptyState = renderEmptyState(
      "This page or resource does not exist",
      "It may have been deleted. ",
      overviewLink,
    );
    return [renderHeading("Not found", ""), renderPanel(emptyState)];
  }
  const title = status === 403 ? "Not allowed" : "This page could not be loaded";
  return [
    renderHeading(title, "", renderButton("Try again", showCurrentPage)),
    renderPanel(renderEmptyState(isolateText(message), overviewLink)),
  ];
}

/** @param {boolean} includesDiskUsage */
async function loadAlarms(includesDiskUsage) {
  /** @type {Pick<Overview, "alarms" | "has_majority" | "missing_nodes">} */
  const overview = await getJson("overview", { columns: "alarms,has_majority,missing_nodes" });
  const diskReports = await Promise.all(
    overview.alarms
      .filter(({ resource }) => includesDiskUsage && resource === "disk")
      .map(async ({ node }) => ({ node, usage: await loadDiskUsage(node) })),
  );
  return { ...overview, diskReports };
}

/** @param {View} view */
async function renderAlarms(view) {
  const isOverview = view.page === "";
  const poller = await view.startPolling(() => loadAlarms(isOverview), ALARM_POLL_MS);
  return poller.renderLive(({ alarms, has_majority, missing_nodes = [], diskReports }) => [
    has_majority === false &&
      renderNotice(
        "bad",
        h("strong", {}, "No majority. "),
        "This node has no quorum, so it cannot confirm publishes or apply changes.",
      ),
    missing_nodes.length > 0 &&
      renderNotice(
        "warn",
        h("strong", {}, "No response from ", isolateText(missing_nodes.join(", ")), ". "),
        "Lists and totals include only the nodes that responded.",
      ),
    alarms.map(({ resource, node }) =>
      renderNotice(
        "bad",
        h(
          "strong",
          {},
          resource === "disk" ? "Disk alarm" : "Memory alarm",
          session.clustered && [" on ", isolateText(node)],
          ". ",
        ),
        "Publishers are blocked until the alarm clears. Consumers are not affected.",
        resource === "disk" &&
          !isOverview && [" ", h("a", { href: buildPageUrl("") }, "Show the disk usage")],
      ),
    ),
    diskReports.map(({ node, usage }) => usage && renderDiskUsage(node, usage)),
  ]);
}

function focusPage() {
  main.querySelector("h1")?.focus({ preventScroll: true });
}

addEventListener("hashchange", () => currentView && showCurrentPage());
addEventListener("keydown", (event) => {
  const search = /** @type {HTMLElement | null} */ (main.querySelector("[aria-keyshortcuts='/']"));
  if (
    event.key !== "/" ||
    !search ||
    document.activeElement?.closest("input, textarea, select, dialog")
  )
    return;
  event.preventDefault();
  search.focus();
});
applyTheme();
startSession();
