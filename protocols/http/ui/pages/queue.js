import { getJson, getQueuePath, sendJson } from "../lib/api.js";
import { isolateText } from "../lib/dom.js";
import { formatBytes, formatCount, formatPlural, getRate } from "../lib/format.js";
import { session } from "../lib/session.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import {
  renderBadge,
  renderBadges,
  renderCard,
  renderEmptyState,
  renderDetailsList,
  renderGrid,
  renderHeading,
  renderLinkButton,
  renderMuted,
  renderKeyValues,
  renderStats,
  renderTabs,
} from "../parts/basics.js";
import { renderIncomingBindings } from "../parts/bindings.js";
import { renderMessageBrowser } from "../parts/message-browser.js";
import { UNITS, renderChart, createSeriesRecorder } from "../parts/chart.js";
import { renderDestructiveButton } from "../parts/form.js";
import { renderBreadcrumb, renderFeatureBadges, renderLink } from "../parts/links.js";
import { PAGE_SIZE, renderNodeName, renderPager, formatRange, renderTable } from "../parts/list.js";
import { renderPublishButton } from "../parts/publishing.js";

/** @import { Poller, View } from "../lib/view.js" */

/** @param {View} view */
export async function renderQueuePage(view) {
  const { vhost, name } = view.resource;
  /** @type {Poller<Queue>} */
  const poller = await view.startPolling(() => getJson(getQueuePath(view.resource)));
  return [
    renderHeading(
      isolateText(name),
      renderBreadcrumb("queues", "Queues", vhost),
      renderPublishButton(view, { exchange: "", routing_key: name }),
      renderLinkButton("Trace", buildPageUrl("trace", { vhost, queue: name })),
      renderLinkButton("Topology", buildPageUrl("topology", { vhost, kind: "queue", name })),
      renderDestructiveButtons(view, poller),
    ),
    poller.renderLive(renderSummary),
    await renderTabs(view, {
      Overview: () => [
        renderCharts(poller),
        renderCard("Details", poller.renderLive(renderDetails)),
      ],
      Messages: () => renderMessageBrowser(view),
      Bindings: () => renderIncomingBindings(view, "queue"),
      Consumers: () =>
        renderCard(
          "Consumers",
          poller.renderLive((queue) => renderConsumerList(view, queue)),
        ),
    }),
  ];
}

/**
 * @param {View} view
 * @param {Poller<Queue>} poller
 */
function renderDestructiveButtons(view, poller) {
  const { vhost, name } = view.resource;
  const describeLoss = (/** @type {number} */ messages) =>
    messages > 0
      ? `${formatPlural(messages, "message")} will be permanently deleted.`
      : "The queue is empty now. Messages that arrive before you confirm will be deleted.";
  return [
    renderDestructiveButton(
      view,
      "Purge",
      () => [["Purge ", isolateText(name), "?"], describeLoss(poller.value.messages_ready)],
      async () => {
        await sendJson("DELETE", `${getQueuePath(view.resource)}/contents`);
        return "Purged the queue.";
      },
    ),
    renderDestructiveButton(
      view,
      "Delete",
      () => [
        ["Delete the queue ", isolateText(name), "?"],
        [
          describeLoss(poller.value.messages),
          poller.value.consumers > 0 &&
            ` ${formatPlural(poller.value.consumers, "consumer")} will be cancelled.`,
        ],
      ],
      async () => {
        await sendJson("DELETE", getQueuePath(view.resource));
        navigateTo("queues", { vhost });
        return ["Deleted ", isolateText(name), "."];
      },
    ),
  ];
}

/** @param {Queue} queue */
const renderSummary = (queue) =>
  renderStats(
    ["Ready", formatCount(queue.messages_ready)],
    ["Unacked", formatCount(queue.messages_unacknowledged)],
    Boolean(queue.messages_delayed) && ["Retrying", formatCount(queue.messages_delayed)],
    ["Consumers", formatCount(queue.consumers)],
    ["Size", formatBytes(queue.message_bytes)],
  );

/** @param {Poller<Queue>} poller */
function renderCharts(poller) {
  const createRateReader = (/** @type {string} */ counter) => (/** @type {Queue} */ queue) =>
    getRate(queue.message_stats, counter);
  const readLengths = createSeriesRecorder(
    ["Ready", "blue", (/** @type {Queue} */ queue) => queue.messages_ready],
    ["Unacked", "amber", (queue) => queue.messages_unacknowledged],
  );
  const readRates = createSeriesRecorder(
    ["In", "blue", createRateReader("publish")],
    ["Delivered", "green", createRateReader("deliver_get")],
    ["Acked", "violet", createRateReader("ack")],
    ["Redelivered", "amber", createRateReader("redeliver")],
  );
  return renderGrid(
    renderChart("Backlog", UNITS.messages, poller, readLengths),
    renderChart("Message rates", UNITS.rate, poller, readRates),
  );
}

/**
 * @param {Queue} queue
 * @param {string} node
 */
const renderReplica = ({ online }, node) =>
  online?.includes(node)
    ? renderBadge(isolateText(node))
    : renderBadge([isolateText(node), ": down"], "bad");

/** @param {Queue} queue */
const renderDetails = (queue) =>
  renderDetailsList([
    ["Type", queue.type],
    ["Features", renderFeatureBadges(queue)],
    ["Node", session.clustered && renderNodeName(queue)],
    [
      "Replicas",
      queue.members && renderBadges(queue.members.map((name) => renderReplica(queue, name))),
    ],
    ["Arguments", renderKeyValues(queue.arguments)],
    ["Policy", queue.policy && isolateText(queue.policy)],
    ["Operator policy", queue.operator_policy && isolateText(queue.operator_policy)],
    ["Effective policy", renderKeyValues(queue.effective_policy_definition)],
  ]);

/**
 * @param {View} view
 * @param {Queue} queue
 */
function renderConsumerList(view, { vhost, consumer_details: consumers = [] }) {
  const pageCount = Math.max(Math.ceil(consumers.length / PAGE_SIZE), 1);
  const page = Math.min(Math.max(Number(view.params.page) || 1, 1), pageCount);
  const pageItems = consumers.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
  const createPageHandler = (/** @type {number} */ targetPage) => () =>
    view.setParams({ page: String(targetPage) });
  const renderConnectionLink = (
    /** @type {Consumer} */ { channel_details: { connection_name: name } },
  ) => name && renderLink("connection", vhost, name);
  const renderMode = (/** @type {Consumer} */ { ack_required, active }) =>
    renderBadges(
      renderBadge(ack_required ? "manual ack" : "auto ack"),
      !active && renderBadge("standby", "warn"),
    );
  const rows = renderTable(
    {
      key: (consumer) => [consumer.channel_details, consumer.consumer_tag],
      columns: [
        { label: "Connection", cell: renderConnectionLink, class: "name" },
        {
          label: "User",
          cell: (consumer) => isolateText(consumer.channel_details.user ?? ""),
          class: "wide-only",
        },
        {
          label: "Tag",
          cell: (consumer) => isolateText(consumer.consumer_tag),
          class: "wide-only",
        },
        { label: "Mode", cell: renderMode, class: "wide-only" },
        {
          label: "Prefetch",
          cell: (consumer) => consumer.prefetch_count || renderMuted("no limit"),
          class: "number",
        },
      ],
      empty: () =>
        renderEmptyState("No consumers", "Messages wait here until a client subscribes."),
    },
    pageItems,
  );
  const position = formatRange((page - 1) * PAGE_SIZE, pageItems.length, consumers.length);
  return [
    rows,
    pageCount > 1 &&
      renderPager(
        position,
        page > 1 && createPageHandler(page - 1),
        page < pageCount && createPageHandler(page + 1),
      ),
  ];
}
