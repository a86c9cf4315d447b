// Links to broker resources, and badges for their declared features.

import { h, isolateText, escapeInvisible } from "../lib/dom.js";
import { buildPageUrl } from "../lib/view.js";
import { renderBadge, renderBadges } from "./basics.js";

/** @import { Child } from "../lib/dom.js" */

/**
 * @param {string} page
 * @param {string | undefined} vhost
 * @param {string} name
 * @param {Child} [label]
 */
export const renderLink = (page, vhost, name, label = isolateText(name)) =>
  h("a", { href: buildPageUrl(page, { vhost, name }), title: escapeInvisible(name) }, label);

/** @param {string} name */
export const renderExchangeName = (name) =>
  name ? isolateText(name) : h("i", {}, "default exchange");

/**
 * @param {string} vhost
 * @param {string} name
 */
export const renderExchangeLink = (vhost, name) =>
  renderLink("exchange", vhost, name, renderExchangeName(name));

/**
 * Renders the link from a detail page to its list page.
 * @param {string} page the name of the list page
 * @param {string} label
 * @param {string} [vhost]
 */
export const renderBreadcrumb = (page, label, vhost) => [
  h("a", { href: buildPageUrl(page, { vhost }) }, label),
  vhost !== undefined && [" in vhost ", isolateText(vhost)],
];

/** @param {Partial<Queue & Exchange>} resource */
export function renderFeatureBadges(resource) {
  const settings = { ...resource.arguments };
  for (const [key, value] of Object.entries(resource.effective_policy_definition ?? {})) {
    settings[`x-${key}`] = value;
  }
  const labels = [
    resource.type === "quorum" && "quorum",
    resource.durable ? "durable" : "transient",
    resource.exclusive && "exclusive",
    resource.auto_delete && "auto-delete",
    resource.internal && "internal",
    "x-message-ttl" in settings && "TTL",
    ("x-max-length" in settings || "x-max-length-bytes" in settings) && "length limit",
    "x-max-priority" in settings && "priority",
    "x-dead-letter-exchange" in settings && "dead-letters",
    "alternate-exchange" in settings && "alternate",
  ];
  return renderBadges(
    labels.map((label) => label && renderBadge(label)),
    resource.problem && renderBadge("not routing", "bad"),
  );
}
