// Basic components shared by all pages.

import { h, isolateText, svg } from "../lib/dom.js";
import { formatCount, formatDateTime, formatRate, formatRelativeTime } from "../lib/format.js";
import { formatInputValue } from "../lib/json.js";
import { buildPageUrl } from "../lib/view.js";

/** @import { Child, Children } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */

/**
 * @param {Child} title
 * @param {Child} subtitle a description of the page, or a link to its list page
 * @param {Children} actions
 */
export const renderHeading = (title, subtitle, ...actions) =>
  h(
    "header",
    { class: "heading" },
    h("div", {}, h("h1", { tabindex: -1 }, title), h("p", {}, subtitle)),
    h("div", { class: "actions" }, actions),
  );

/**
 * @param {string} title
 * @param {Child} content
 * @param {Children} actions
 */
export const renderCard = (title, content, ...actions) =>
  h(
    "section",
    { class: "card", "aria-label": title },
    h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, actions)),
    content,
  );

/** @param {Children} cards */
export const renderGrid = (...cards) => h("div", { class: "grid" }, cards);

/**
 * @param {Child} label
 * @param {() => unknown} onclick
 * @param {"" | "primary" | "danger" | "link"} [style]
 */
export const renderButton = (label, onclick, style = "") =>
  h("button", { type: "button", class: style, onclick }, label);

/**
 * @param {string} label
 * @param {string} href
 */
export const renderLinkButton = (label, href) => h("a", { class: "button", href }, label);

/**
 * @param {Child} text
 * @param {string} [tone] `good`, `warn`, `bad`, or a protocol
 */
export const renderBadge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

/** @param {Children} children */
export const renderBadges = (...children) => h("span", { class: "badges" }, children);

/** @param {string} protocol such as "mqtt", or "Web MQTT 3-1-1" */
export function renderProtocolBadge(protocol) {
  const name = protocol.replace(/amqp|mqtt|stomp|http/, (match) => match.toUpperCase());
  return renderBadge(
    name.startsWith("AMQP") ? name : name.replaceAll("-", "."),
    getProtocolFamily(protocol),
  );
}

/** @param {string} protocol */
export const getProtocolFamily = (protocol) =>
  /amqp|mqtt|stomp|http/.exec(protocol.toLowerCase())?.[0];

/** @param {Child} text */
export const renderMuted = (text) => h("span", { class: "muted" }, text);

/** @param {string} text */
export const renderCode = (text) => h("code", {}, isolateText(text));

/** @param {string | undefined} key */
export const renderRoutingKey = (key) => (key ? renderCode(key) : renderMuted("no key"));

/**
 * Renders `number` with `format`. Zero is muted, so that non-zero values stand out.
 * @param {number | undefined} number
 */
export const renderNumber = (number, format = formatCount) =>
  number ? format(number) : renderMuted(format(0));

/** @param {number | undefined} perSecond */
export const renderRate = (perSecond) => renderNumber(perSecond, formatRate);

/** @param {number} time */
export const renderRelativeTime = (time) =>
  h("time", { title: formatDateTime(time) }, formatRelativeTime(time));

/**
 * @param {"info" | "good" | "warn" | "bad"} tone
 * @param {Children} children
 */
export const renderNotice = (tone, ...children) =>
  h("p", { class: `notice ${tone}`, role: tone === "bad" && "alert" }, children);

/**
 * @param {Child} title
 * @param {Children} hint the suggested next action
 */
export const renderEmptyState = (title, ...hint) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, hint));

/** @param {([label: string, value: Child, note?: Child] | false)[]} statistics */
export const renderStats = (...statistics) =>
  h(
    "dl",
    { class: "stats" },
    statistics.map(
      (statistic) =>
        statistic &&
        h(
          "div",
          { role: "group", "aria-label": statistic[0] },
          h("dt", {}, statistic[0]),
          h("dd", {}, statistic[1]),
          statistic[2] && h("dd", { class: "note" }, statistic[2]),
        ),
    ),
  );

/** @param {[Child, Child][]} rows label and value; rows without a value are omitted */
export const renderDetailsList = (rows) =>
  h(
    "dl",
    { class: "details-list" },
    rows.map(
      ([label, value]) => (value || value === 0) && [h("dt", {}, label), h("dd", {}, value)],
    ),
  );

/**
 * Renders arguments, headers or a policy definition as a list. Returns false if `table` is empty.
 * @param {FieldTable | undefined} table
 */
export function renderKeyValues(table) {
  const entries = Object.entries(table ?? {});
  const renderEntry = (/** @type {[string, unknown]} */ [name, value]) =>
    h("li", {}, renderMuted([isolateText(name), ": "]), isolateText(formatInputValue(value)));
  return entries.length > 0 && h("ul", { class: "key-values" }, entries.map(renderEntry));
}

/**
 * Renders the tab links and the panel that the `tab` URL parameter selects.
 * @param {View} view
 * @param {Record<string, () => Child | Promise<Child>>} panels render functions, keyed by tab label
 * @returns {Promise<Child>}
 */
export async function renderTabs(view, panels) {
  const labels = Object.keys(panels);
  const selected = labels.find((label) => label.toLowerCase() === view.params.tab) ?? labels[0];
  const { vhost, name } = view.params;
  const renderTab = (/** @type {string} */ label) => {
    const url = buildPageUrl(view.page, { vhost, name, tab: label.toLowerCase() });
    return h("a", { href: url, "aria-current": label === selected && "page" }, label);
  };
  return [
    h("nav", { class: "tabs", "aria-label": "Tabs" }, labels.map(renderTab)),
    await panels[selected](),
  ];
}

/** @param {string} pathData SVG path data for a 20 × 20 view box */
export const renderIcon = (pathData) =>
  svg(
    "svg",
    { class: "icon", viewBox: "0 0 20 20", "aria-hidden": "true" },
    svg("path", { d: pathData }),
  );
