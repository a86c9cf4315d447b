import { getJson, apiPath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { formatDateTime, formatDuration, getRate } from "../lib/format.js";
import { hasTag, session } from "../lib/session.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import {
  renderNumber,
  renderMuted,
  renderCard,
  renderEmptyState,
  renderDetailsList,
  renderGrid,
  renderHeading,
  renderLinkButton,
  renderKeyValues,
} from "../parts/basics.js";
import { UNITS, renderChart, createSeriesRecorder } from "../parts/chart.js";
import { renderDestructiveButton } from "../parts/form.js";
import { renderBreadcrumb } from "../parts/links.js";
import { renderPagedList, createRateColumn } from "../parts/list.js";
import { getClientName, renderConnectionBadges } from "./connections.js";

/** @import { Poller, View } from "../lib/view.js" */

/** @param {View} view */
export async function renderConnectionPage(view) {
  const resourcePath = apiPath`connections/${view.resource.name}`;
  /** @type {Poller<Connection>} */
  const poller = await view.startPolling(() => getJson(resourcePath));
  const { vhost, name, user, protocol } = poller.value;
  const title = getClientName(poller.value) || name;
  const closeButton = renderDestructiveButton(
    view,
    "Close connection",
    () => [["Close ", isolateText(title), "?"], "Its unacknowledged messages are requeued."],
    async () => {
      await sendJson("DELETE", resourcePath);
      navigateTo("connections", { vhost });
      return "Closed the connection.";
    },
  );
  const readRates = createSeriesRecorder(
    [
      "Publish rate",
      "blue",
      (/** @type {Connection} */ connection) => getRate(connection.message_stats, "publish"),
    ],
    ["Delivery rate", "green", (connection) => getRate(connection.message_stats, "deliver_get")],
  );
  return [
    renderHeading(
      isolateText(title),
      renderBreadcrumb("connections", "Connections", vhost),
      renderLinkButton("Trace", buildPageUrl("trace", { vhost, client: name })),
      (hasTag("administrator") || user === session.name) && closeButton,
    ),
    renderGrid(
      renderCard("Details", poller.renderLive(renderDetails)),
      renderChart("Message rates", UNITS.rate, poller, readRates),
    ),
    protocol.startsWith("AMQP") &&
      renderCard("Channels", await renderChannelList(view, `${resourcePath}/channels`)),
  ];
}

/** @param {Connection} connection */
const renderDetails = (connection) =>
  renderDetailsList([
    ["Protocol", renderConnectionBadges(connection)],
    ["Address", connection.name],
    ["Node", session.clustered && isolateText(connection.node)],
    ["User", isolateText(connection.user)],
    ["Connected", formatDateTime(connection.connected_at)],
    ["Heartbeat", connection.timeout ? formatDuration(connection.timeout * 1000) : "none"],

    ["Client properties", renderKeyValues(getClientProperties(connection))],
  ]);

/** @param {Connection} connection */
const getClientProperties = ({ client_properties = {} }) =>
  Object.fromEntries(Object.entries(client_properties).filter(([name]) => name !== "capabilities"));

/**
 * @param {View} view
 * @param {string} path
 */
const renderChannelList = (view, path) =>
  renderPagedList(view, {
    path,
    key: (/** @type {Channel} */ channel) => channel.number,
    columns: [
      { label: "Channel", sort: "number", cell: (channel) => channel.number },
      {
        label: "Mode",
        cell: (channel) =>
          (channel.confirm && "confirms") ||
          (channel.transactional && "transactions") ||
          renderMuted("plain"),
        class: "wide-only",
      },
      {
        label: "Consumers",
        cell: (channel) => renderNumber(channel.consumer_count),
        class: "number",
      },
      {
        label: "Prefetch",
        cell: (channel) => renderNumber(channel.prefetch_count),
        class: "number wide-only",
      },
      {
        label: "Unacked",
        cell: (channel) => renderNumber(channel.messages_unacknowledged),
        class: "number",
      },
      createRateColumn("Publish rate", "publish"),
      createRateColumn("Delivery rate", "deliver_get"),
    ],
    empty: () => renderEmptyState("No open channel", "A client needs one to publish or consume."),
  });
