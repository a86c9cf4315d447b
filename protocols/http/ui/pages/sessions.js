import { apiPath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatCount, formatDuration } from "../lib/format.js";
import {
  renderBadge,
  renderCode,
  renderEmptyState,
  renderHeading,
  renderMuted,
} from "../parts/basics.js";
import { renderDestructiveButton } from "../parts/form.js";
import { renderLink } from "../parts/links.js";
import {
  createCountColumn,
  renderPagedList,
  renderPanel,
  createVhostColumn,
} from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

const FILTERS_SHOWN = 3;
/** The MQTT Session Expiry Interval of a session that never expires. */
const NEVER_EXPIRES = 0xffff_ffff;

/** @param {View} view */
export async function renderSessionsPage(view) {
  const renderDeleteButton = (/** @type {MqttSession} */ { vhost, name }) =>
    renderDestructiveButton(
      view,
      "Delete",
      () => [
        ["Delete the session of ", isolateText(name), "?"],
        "Its subscriptions and queued messages are deleted, and its connection is closed.",
      ],
      async () => {
        await sendJson("DELETE", apiPath`mqtt/sessions/${vhost}/${name}`);
        return "Deleted the session.";
      },
    );
  const list = await renderPagedList(view, {
    path: apiPath`mqtt/sessions/${view.params.vhost}`,
    search: "Search client ids",
    key: (/** @type {MqttSession} */ session) => [session.vhost, session.name],
    columns: [
      { label: "Client id", sort: "name", cell: renderClientId, class: "name" },
      createVhostColumn(view),
      {
        label: "State",
        sort: "connected",
        cell: (session) =>
          session.connected ? renderBadge("online", "good") : renderBadge("offline"),
      },
      { label: "Subscriptions", cell: renderSubscriptions, class: "wide-only" },
      createCountColumn("Queued", "messages"),
      { label: "Session expiry", cell: renderExpiry, class: "number wide-only" },
      { label: "Actions", cell: renderDeleteButton, class: "row-actions" },
    ],
    empty: () =>
      renderEmptyState("No MQTT sessions", "One appears when an MQTT client subscribes."),
  });
  return [
    renderHeading("MQTT sessions", "The subscriptions and queued messages of each MQTT client."),
    renderPanel(list),
  ];
}

/** @param {MqttSession} session */
const renderClientId = ({ vhost, name, queue }) =>
  queue ? renderLink("queue", vhost, queue, isolateText(name)) : isolateText(name);

/** @param {MqttSession} session */
const renderSubscriptions = ({ subscriptions }) => [
  subscriptions
    .slice(0, FILTERS_SHOWN)
    .map(({ filter, qos }) => h("div", {}, renderCode(filter), renderMuted(` QoS ${qos}`))),
  subscriptions.length > FILTERS_SHOWN &&
    renderMuted(`and ${formatCount(subscriptions.length - FILTERS_SHOWN)} more`),
];

/** @param {MqttSession} session */
function renderExpiry({ expiry_interval: seconds }) {
  if (seconds === 0) return renderMuted("on disconnect");
  return seconds === NEVER_EXPIRES ? "never" : formatDuration(seconds * 1000);
}
