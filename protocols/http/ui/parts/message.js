// Table columns and a details dialog for messages.

import { h, isolateText } from "../lib/dom.js";
import { formatBytes, formatDateTime, formatPlural, formatIdentifier } from "../lib/format.js";
import { formatInputValue } from "../lib/json.js";
import {
  renderBadge,
  renderButton,
  renderDetailsList,
  renderMuted,
  renderKeyValues,
  renderRoutingKey,
} from "./basics.js";
import { openDialog } from "./form.js";
import { renderExchangeLink, renderLink } from "./links.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { View } from "../lib/view.js" */
/** @import { Column } from "./list.js" */

/** The size at which bodies are truncated, which keeps a page of them under 1 MB. */
export const BODY_BYTES = 16_384;
const PREVIEW_CHARACTERS = 160;

/** @param {Message} message */
export function renderPreview({ payload, payload_encoding }) {
  if (payload_encoding === "base64") return renderMuted("binary");
  const start = payload.slice(0, PREVIEW_CHARACTERS).replace(/\s+/g, " ");
  return payload ? h("code", { class: "plain" }, isolateText(start)) : renderMuted("empty");
}

/** @type {Column<Message>[]} */
export const BODY_COLUMNS = [
  { label: "Body", cell: renderPreview, class: "body" },
  {
    label: "Size",
    cell: (message) => formatBytes(message.payload_bytes),
    class: "number wide-only",
  },
];

/**
 * Returns the `x-death` entries, newest first, or [] if a client has set a malformed header.
 * @param {Message} message
 * @returns {FieldTable[]}
 */
export function getDeaths(message) {
  const header = message.properties.headers?.["x-death"];
  const isWellFormed = (/** @type {any} */ death) =>
    typeof death?.queue === "string" && typeof death.reason === "string";
  return Array.isArray(header) && header.every(isWellFormed) ? header : [];
}

/**
 * @param {string} vhost
 * @param {FieldTable} death
 */
export const renderDeath = (vhost, { reason, queue }) => [
  renderBadge(isolateText(reason), "warn"),
  " in ",
  renderLink("queue", vhost, queue),
];

/**
 * @param {View} view
 * @param {Message} message
 * @param {[Child, Child][]} [extraRows] additional label-value rows for the dialog
 */
export const renderViewButton = (view, message, extraRows = []) =>
  renderButton("View", () =>
    openDialog(view, "Message", (close) => [
      h(
        "div",
        { class: "message", tabindex: -1, autofocus: true },
        renderDetails(view.vhost, message, extraRows),
      ),
      h("footer", {}, renderButton("Close", close)),
    ]),
  );

/**
 * @param {string} vhost
 * @param {Message} message
 * @param {[Child, Child][]} extraRows
 */
function renderDetails(vhost, message, extraRows) {
  const { headers = {}, ...properties } = message.properties;
  const history = getDeaths(message).map((death) =>
    h(
      "div",
      {},
      renderDeath(vhost, death),
      renderMuted(
        ` · ${formatPlural(Number(death.count), "time")}, ${formatDateTime(death.time * 1000)}`,
      ),
    ),
  );
  const otherHeaders = Object.entries(headers).filter(
    ([name]) => history.length === 0 || !/^x-(death$|(first|last)-death-)/.test(name),
  );
  const isBinary = message.payload_encoding === "base64";
  const shownBytes = isBinary ? atob(message.payload).length : new Blob([message.payload]).size;
  const truncationNote =
    shownBytes < message.payload_bytes &&
    `, of which the first ${formatBytes(shownBytes)} are shown`;
  return [
    renderDetailsList([
      ["Exchange", renderExchangeLink(vhost, message.exchange)],
      ["Routing key", renderRoutingKey(message.routing_key)],
      ...extraRows,
      ...Object.entries(properties).map(
        ([name, value]) =>
          /** @type {[Child, Child]} */ ([
            formatIdentifier(name),
            isolateText(formatInputValue(value)),
          ]),
      ),
      ["Headers", renderKeyValues(Object.fromEntries(otherHeaders))],
      ["Dead-lettered", history.length > 0 && history],
      ["Body", [formatBytes(message.payload_bytes), truncationNote, isBinary && ", in base64"]],
    ]),
    message.payload && h("pre", { tabindex: 0 }, message.payload),
  ];
}
