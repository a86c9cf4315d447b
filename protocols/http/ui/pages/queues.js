import { createResource, apiPath, getQueuePath } from "../lib/api.js";
import { navigateTo } from "../lib/view.js";
import { renderButton, renderEmptyState, renderHeading } from "../parts/basics.js";
import {
  openFormDialog,
  renderCheckbox,
  renderInput,
  readTable,
  renderRow,
  renderSelect,
  renderTableField,
  renderVhostField,
} from "../parts/form.js";
import { renderFeatureBadges, renderLink } from "../parts/links.js";
import {
  createCountColumn,
  createNodeColumn,
  renderPagedList,
  renderPanel,
  createRateColumn,
  createVhostColumn,
} from "../parts/list.js";

/** @import { View } from "../lib/view.js" */

/** Policy keys with a hint for each value. As queue arguments, the keys have an `x-` prefix. */
export const QUEUE_SETTINGS = {
  "message-ttl": "milliseconds",
  expires: "milliseconds",
  "max-length": "messages",
  "max-length-bytes": "bytes",
  overflow: "drop-head, reject-publish or reject-publish-dlx",
  "dead-letter-exchange": "an exchange",
  "dead-letter-routing-key": "a routing key",
  "dead-letter-strategy": "at-most-once or at-least-once",
  "delivery-limit": "returns",
  "delayed-retry-type": "all, failed or returned",
  "delayed-retry-min": "milliseconds",
  "delayed-retry-max": "milliseconds",
  "consumer-timeout": "milliseconds",
};

const ARGUMENTS = {
  ...Object.fromEntries(
    Object.entries(QUEUE_SETTINGS).map(([name, example]) => [`x-${name}`, example]),
  ),
  "x-max-priority": "1 to 255",
  "x-single-active-consumer": "true",
};

/** @param {View} view */
export async function renderQueuesPage(view) {
  const list = await renderPagedList(view, {
    path: apiPath`queues/${view.params.vhost}`,
    search: "Search queues",
    key: (/** @type {Queue} */ queue) => [queue.vhost, queue.name],
    columns: [
      {
        label: "Name",
        sort: "name",
        cell: (queue) => renderLink("queue", queue.vhost, queue.name),
        class: "name",
      },
      createVhostColumn(view),
      createNodeColumn(),
      { label: "Features", cell: renderFeatureBadges, class: "wide-only" },
      createCountColumn("Ready", "messages_ready"),
      createCountColumn("Unacked", "messages_unacknowledged"),
      createCountColumn("Consumers", "consumers", "wide-only"),
      createRateColumn("In", "publish"),
      createRateColumn("Out", "deliver_get"),
    ],
    empty: () =>
      renderEmptyState(
        "No queues yet",
        "Add one here, or let a client declare or subscribe to one.",
      ),
  });
  const addButton = renderButton("Add queue", () => openQueueDialog(view), "primary");
  return [
    renderHeading("Queues", "Where messages wait for their consumers.", addButton),
    renderPanel(list),
  ];
}

/** @param {View} view */
const openQueueDialog = (view) =>
  openFormDialog(view, {
    title: "Add a queue",
    fields: [
      renderInput("Name", "name", { required: true }),
      renderRow(renderSelect("Type", "type", ["classic", "quorum"]), renderVhostField(view)),
      renderCheckbox(
        "Durable",
        "durable",
        true,
        "Survives a restart, with its persistent messages.",
      ),
      renderCheckbox(
        "Auto-delete",
        "auto_delete",
        false,
        "Deleted when its last consumer unsubscribes.",
      ),
      renderTableField("Argument", ARGUMENTS),
    ],
    action: "Add",
    async submit({ vhost, name, type, durable, auto_delete }, data) {
      await createResource(getQueuePath({ vhost, name }), {
        durable: Boolean(durable),
        auto_delete: Boolean(auto_delete),
        arguments: { "x-queue-type": type, ...readTable(data, "Argument") },
      });
      navigateTo("queue", { vhost, name });
    },
  });
