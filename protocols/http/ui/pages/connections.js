import { apiPath } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";

import {
  renderBadge,
  renderBadges,
  renderEmptyState,
  renderHeading,
  renderProtocolBadge,
  renderRelativeTime,
} from "../parts/basics.js";
import { renderLink } from "../parts/links.js";
import {
  createNodeColumn,
  renderPagedList,
  renderPanel,
  createRateColumn,
  createVhostColumn,
} from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

/**
 * Returns the client-provided name or client id, or "" if there is none.
 * @param {Connection} connection
 */
export const getClientName = ({ client_id, user_provided_name, client_properties }) =>
  String(client_id ?? user_provided_name ?? client_properties?.client_id ?? "");

/** @param {Connection} connection */
export const renderConnectionBadges = ({ protocol, ssl, state }) =>
  renderBadges(
    renderProtocolBadge(protocol),
    ssl && renderBadge("TLS"),
    state !== "running" && renderBadge(state, "warn"),
  );

/** @param {View} view */
export async function renderConnectionsPage(view) {
  const { vhost } = view.params;
  const list = await renderPagedList(view, {
    path: vhost === undefined ? "connections" : apiPath`vhosts/${vhost}/connections`,
    search: "Search by address",
    key: (/** @type {Connection} */ connection) => connection.name,
    columns: [
      { label: "Client", sort: "name", cell: renderClientCell, class: "name" },
      { label: "Protocol", sort: "protocol", cell: renderConnectionBadges },
      { label: "User", sort: "user", cell: ({ user }) => isolateText(user), class: "wide-only" },
      createVhostColumn(view),
      createNodeColumn(),
      createRateColumn("Publish rate", "publish"),
      createRateColumn("Delivery rate", "deliver_get"),
      {
        label: "Connected",
        sort: "connected_at",
        cell: (connection) => renderRelativeTime(connection.connected_at),
        class: "number wide-only",
      },
    ],
    empty: () =>
      renderEmptyState(
        "No client is connected",
        "The overview lists the ports for AMQP, MQTT and STOMP.",
      ),
  });
  return [renderHeading("Connections", "The clients of every protocol."), renderPanel(list)];
}

/** @param {Connection} connection */
function renderClientCell(connection) {
  const { vhost, name } = connection;
  const clientName = getClientName(connection);
  return [
    renderLink("connection", vhost, name, isolateText(clientName || name)),
    clientName && h("small", {}, name),
  ];
}
