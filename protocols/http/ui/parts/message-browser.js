// Browses, moves and replays the ready messages of a queue.

import { getJson, getQueuePath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { searchNames } from "./address.js";
import { renderButton, renderCard, renderEmptyState, renderRoutingKey } from "./basics.js";
import { openFormDialog, renderInput, renderAutocomplete } from "./form.js";
import { PAGE_SIZE, renderPager, formatRange, renderTable } from "./list.js";
import { BODY_BYTES, BODY_COLUMNS, renderDeath, getDeaths, renderViewButton } from "./message.js";

/** @import { Poller, View } from "../lib/view.js" */

/** @param {View} view */
export async function renderMessageBrowser(view) {
  async function loadMessages() {
    const offset = Math.max(Math.trunc(Number(view.params.offset)) || 0, 0);
    const query = { offset, count: PAGE_SIZE, truncate: BODY_BYTES };
    return { offset, ...(await getJson(`${getQueuePath(view.resource)}/messages`, query)) };
  }
  // Not polled: on a busy queue the rows would change constantly.
  /** @type {Poller<{ offset: number, total: number, items: QueuedMessage[] }>} */
  const poller = await view.startPolling(loadMessages, Infinity);
  const setOffset = (/** @type {number} */ offset) =>
    view.setParams({ offset: String(Math.max(offset, 0)) });
  const content = poller.renderLive(({ offset, total, items }) => [
    total > 0 && items.length === 0
      ? renderEmptyState(
          `The queue has only ${formatPlural(total, "message")}`,
          renderButton("Go to the first", () => setOffset(0), "link"),
        )
      : renderMessageTable(view, offset, items),
    items.length > 0 &&
      renderPager(
        formatRange(offset, items.length, total),
        offset > 0 && (() => setOffset(offset - PAGE_SIZE)),
        offset + items.length < total && (() => setOffset(offset + items.length)),
      ),
  ]);
  /** @param {{ target: HTMLInputElement }} event */
  const onchange = ({ target }) => setOffset(Number(target.value) - 1);
  const actions = poller.renderLive(({ total, items }) => [
    total > PAGE_SIZE &&
      h("input", {
        type: "number",
        min: 1,
        placeholder: "Go to №",
        "aria-label": "Go to position",
        onchange,
      }),
    renderButton("Refresh", () => view.refresh()),
    total > 0 && renderButton("Move messages", () => openMoveDialog(view)),
    items.some((message) => getDeaths(message).length > 0) &&
      renderButton("Replay dead letters", () => openReplayDialog(view)),
  ]);
  return renderCard("Ready messages", content, actions);
}

/**
 * @param {View} view
 * @param {number} offset
 * @param {QueuedMessage[]} items
 */
function renderMessageTable(view, offset, items) {
  const getLastDeath = (/** @type {Message} */ message) => getDeaths(message).at(0);
  const renderLastDeath = (/** @type {Message} */ message) =>
    getDeaths(message)
      .slice(0, 1)
      .map((death) => renderDeath(view.vhost, death));
  const renderActions = (/** @type {QueuedMessage} */ message) => [
    getLastDeath(message) && renderButton("Replay", () => openReplayDialog(view, message)),
    renderButton("Move", () => openMoveDialog(view, message)),
    renderViewButton(view, message, [["Earlier deliveries", message.delivery_count || null]]),
  ];
  return renderTable(
    {
      key: (message) => message.id,
      columns: [
        {
          label: "№",
          cell: (message) => formatCount(offset + items.indexOf(message) + 1),
          class: "position wide-only",
        },
        {
          label: "Routing key",
          cell: (message) => renderRoutingKey(message.routing_key),
          class: "wide-only",
        },
        ...BODY_COLUMNS,
        items.some(getLastDeath) && {
          label: "Dead-lettered",
          cell: renderLastDeath,
          class: "wide-only",
        },
        { label: "Actions", cell: renderActions, class: "row-actions" },
      ],
      empty: () =>
        renderEmptyState(
          "No message is ready",
          "Publish one to see it here. Browsing does not consume messages.",
        ),
    },
    items,
  );
}

const renderCountField = () =>
  renderInput("Message count", "count", {
    type: "number",
    min: 1,
    placeholder: "all that are ready",
    hint: "From the head of the queue.",
  });

/**
 * @param {View} view
 * @param {QueuedMessage} [message] if omitted, the dialog asks for a message count
 */
const openMoveDialog = (view, message) =>
  openFormDialog(view, {
    title: message ? "Move this message" : "Move messages",
    fields: [
      renderAutocomplete(
        "To queue",
        "destination",
        (typed) => searchNames("queues", view.vhost, typed),
        {
          required: true,
        },
      ),
      !message && renderCountField(),
    ],
    action: "Move",
    submit: (values) => transferMessages(view, "move", values, message),
  });

/**
 * @param {View} view
 * @param {QueuedMessage} [message] if omitted, the dialog asks for a message count
 */
const openReplayDialog = (view, message) =>
  openFormDialog(view, {
    title: message ? "Replay this dead letter?" : "Replay dead letters",
    fields: message
      ? h("p", {}, "It goes back to ", isolateText(getDeaths(message)[0].queue), ".")
      : [
          h("p", {}, "Each message returns to the queue that last dead-lettered it."),
          renderCountField(),
        ],
    action: "Replay",
    submit: (values) => transferMessages(view, "replay", values, message),
  });

/**
 * @param {View} view
 * @param {"move" | "replay"} action
 * @param {Record<string, string>} values
 * @param {QueuedMessage} [message]
 */
async function transferMessages(view, action, { destination, count: maxCount }, message) {
  const body = { destination, count: Number(maxCount) || undefined, ids: message && [message.id] };
  const {
    moved,
    left: remainingCount,
    reason,
  } = await sendJson("POST", `${getQueuePath(view.resource)}/${action}`, body);
  const summary = `${action === "move" ? "Moved" : "Replayed"} ${formatPlural(moved, "message")}.`;
  if (!reason) return summary;
  view.refresh();
  throw new Error(`${summary} ${formatCount(remainingCount)} not moved: ${reason}`);
}
