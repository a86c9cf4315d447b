// The report of what occupies a node's disk, shown with its disk alarm.

import { apiPath, getJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatBytes, formatCount, formatPlural } from "../lib/format.js";
import { hasTag, session } from "../lib/session.js";
import { buildPageUrl } from "../lib/view.js";
import { renderCard, renderEmptyState, renderNotice } from "./basics.js";
import { renderExchangeName, renderLink } from "./links.js";
import { renderTable } from "./list.js";

const KIND_LABELS = {
  queue: "Queue",
  exchange: "Held messages",
  offline_session: "Offline MQTT session",
  retained: "Retained messages",
};

/**
 * Returns undefined if the report is unavailable, so that the alarm is still shown.
 * @param {string} node
 * @returns {Promise<DiskUsage | undefined>}
 */
export async function loadDiskUsage(node) {
  // Only the monitoring tag allows a request for another node.
  if (session.clustered && !hasTag("monitoring")) return undefined;
  const path = session.clustered ? apiPath`nodes/${node}/disk-usage` : "disk-usage";
  return getJson(path).catch(() => undefined);
}

/**
 * @param {string} node
 * @param {DiskUsage} usage
 */
export const renderDiskUsage = (node, usage) =>
  renderCard(session.clustered ? `Disk usage of ${node}` : "Disk usage", [
    renderTotals(usage),
    renderTable(
      {
        key: (owner) => [owner.kind, owner.vhost, owner.name],
        columns: [
          { label: "Name", cell: renderOwnerLink },
          { label: "Kind", cell: (owner) => KIND_LABELS[owner.kind] },
          { label: "Vhost", cell: (owner) => isolateText(owner.vhost), class: "wide-only" },
          { label: "Messages", cell: (owner) => formatCount(owner.messages), class: "number" },
          { label: "Size", cell: (owner) => formatBytes(owner.bytes), class: "number" },
        ],
        empty: () => renderEmptyState("No messages are stored"),
      },
      usage.largest,
    ),
  ]);

/** @param {DiskUsage} usage */
const renderTotals = ({ file_system, offline_sessions }) =>
  renderNotice(
    "info",
    file_system && [
      `Of ${formatBytes(file_system.total_bytes)}, `,
      `the data directory uses ${formatBytes(file_system.data_directory_bytes)} `,
      `and other files use ${formatBytes(file_system.other_files_bytes)}. `,
    ],
    offline_sessions.partial && "At least ",
    `${formatPlural(offline_sessions.count, "offline MQTT session")} `,
    `with ${formatBytes(offline_sessions.bytes)}.`,
  );

/** @param {SpaceOwner} owner */
function renderOwnerLink({ kind, vhost, name }) {
  if (kind === "queue") return renderLink("queue", vhost, name);
  if (kind === "exchange") return renderLink("held", vhost, name, renderExchangeName(name));
  if (kind === "retained") {
    return h("a", { href: buildPageUrl("retained", { vhost }) }, "All topics");
  }
  return h("a", { href: buildPageUrl("sessions", { vhost, search: name }) }, isolateText(name));
}
