import { getJson, apiPath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatBytes, formatCount, formatDateTime, formatPlural } from "../lib/format.js";
import {
  renderButton,
  renderEmptyState,
  renderHeading,
  renderRoutingKey,
  renderRelativeTime,
} from "../parts/basics.js";
import { openFormDialog, renderDestructiveButton } from "../parts/form.js";
import { renderBreadcrumb, renderLink } from "../parts/links.js";
import {
  PAGE_SIZE,
  renderCursorList,
  renderPagedList,
  renderPanel,
  createVhostColumn,
} from "../parts/list.js";
import { BODY_BYTES, BODY_COLUMNS, renderViewButton } from "../parts/message.js";

/** @import { View } from "../lib/view.js" */

const renderNoHeldMessages = () =>
  renderEmptyState(
    "No message is being held",
    "Publish with the header x-delay to an x-delayed-message exchange, or to the MQTT topic $delayed/SECONDS/TOPIC.",
  );

/** @param {View} view */
export const renderHeldPage = (view) =>
  view.params.name === undefined ? renderExchangeList(view) : renderMessageList(view);

/** @param {View} view */
async function renderExchangeList(view) {
  const list = await renderPagedList(view, {
    path: apiPath`held/${view.params.vhost}`,
    key: (/** @type {HeldMessageSummary} */ summary) => [summary.vhost, summary.exchange],
    columns: [
      {
        label: "Exchange",
        cell: (summary) => renderLink("held", summary.vhost, summary.exchange),
        class: "name",
      },
      createVhostColumn(view),
      { label: "Messages", cell: (summary) => formatCount(summary.messages), class: "number" },
      { label: "Size", cell: (summary) => formatBytes(summary.bytes), class: "number wide-only" },
      {
        label: "Next due",
        cell: (summary) => renderRelativeTime(summary.next_due),
        class: "number",
      },
    ],
    empty: renderNoHeldMessages,
  });
  return [
    renderHeading("Held messages", "Delayed messages wait in their exchange until they are due."),
    renderPanel(list),
  ];
}

/** @param {View} view */
async function renderMessageList(view) {
  const { vhost, name } = view.resource;
  const list = await renderCursorList(
    view,
    {
      key: (/** @type {HeldMessage} */ message) => message.id,
      columns: [
        { label: "Due", cell: (message) => renderRelativeTime(message.due) },
        {
          label: "Routing key",
          cell: (message) => renderRoutingKey(message.routing_key),
          class: "wide-only",
        },
        ...BODY_COLUMNS,
        {
          label: "Actions",
          cell: (message) => [
            renderActions(view, message.id),
            renderViewButton(view, message, [["Due", formatDateTime(message.due)]]),
          ],
          class: "row-actions",
        },
      ],
      empty: renderNoHeldMessages,
    },
    (after) =>
      getJson(apiPath`held/${vhost}/${name}`, { after, count: PAGE_SIZE, truncate: BODY_BYTES }),
  );
  return [
    renderHeading(
      ["Held by ", isolateText(name)],
      renderBreadcrumb("held", "Held messages", vhost),
      renderActions(view),
    ),
    renderPanel(list),
  ];
}

/**
 * @param {View} view
 * @param {string} [id] a message id; if omitted, the actions apply to all held messages
 */
function renderActions(view, id) {
  const resourcePath = apiPath`held/${view.vhost}/${view.resource.name}/${id}`;
  const [targetLabel, labelSuffix] = id ? ["this message", ""] : ["every held message", " all"];
  const openReleaseDialog = () =>
    openFormDialog(view, {
      title: `Release ${targetLabel}?`,
      fields: h("p", {}, "Released messages are routed immediately."),
      action: `Release${labelSuffix}`,
      submit: async () =>
        `Released ${formatPlural((await sendJson("POST", `${resourcePath}/release`)).messages, "message")}.`,
    });
  return [
    renderButton(`Release${labelSuffix}`, openReleaseDialog),
    renderDestructiveButton(
      view,
      id ? "Cancel delivery" : "Cancel all",
      () => [`Cancel ${targetLabel}?`, "Cancelled messages are permanently deleted."],
      async () =>
        `Cancelled ${formatPlural((await sendJson("DELETE", resourcePath)).messages, "message")}.`,
    ),
  ];
}
