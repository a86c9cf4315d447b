import { getJson, apiPath } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import {
  formatBytes,
  formatCount,
  formatPlural,
  formatRate,
  getRate,
  formatIdentifier,
} from "../lib/format.js";
import { hasTag, session } from "../lib/session.js";
import { buildPageUrl } from "../lib/view.js";
import {
  renderNumber,
  renderCard,
  renderCode,
  renderEmptyState,
  getProtocolFamily,
  renderGrid,
  renderHeading,
  renderMuted,
  renderNotice,
  renderProtocolBadge,
  renderRate,
  renderStats,
} from "../parts/basics.js";
import { HISTORY_MS, UNITS, renderChart, toSamplePoints, toRatePoints } from "../parts/chart.js";
import { renderTable } from "../parts/list.js";

/** @import { Poller, View } from "../lib/view.js" */

const HISTORY_QUERY = Object.fromEntries(
  ["lengths", "msg_rates", "node_stats"].flatMap((group) => [
    [`${group}_age`, HISTORY_MS / 1000],
    [`${group}_incr`, 5],
  ]),
);
const PROTOCOLS = ["amqp", "mqtt", "stomp", "http"];
const DISCARD_TONES = ["red", "amber", "blue", "violet", "green", "grey"];
/** @type {Record<string, string>} */
const DISCARD_DESCRIPTIONS = {
  unroutable: "No binding matched",
  rejected: "Rejected by a consumer",
  expired: "TTL expired",
  maxlen: "Queue length limit exceeded",
  delivery_limit: "Delivery limit exceeded",
  cycle: "Dead-letter cycle detected",
  purged: "Queue purged or deleted",
  slow_subscriber: "Subscriber offline or too slow",
  unrepresentable: "Not representable in the subscriber's protocol",
  dropped: "Dropped by the exchange",
  duplicate: "Deduplicated by the exchange",
  cancelled: "Held message cancelled",
  plugin_failed: "Exchange plugin failed",
  forbidden: "Denied by a topic permission",
};
const BACKLOG_SERIES = [
  ["Ready", "blue", "messages_ready"],
  ["Unacked", "amber", "messages_unacknowledged"],
  ["Retrying", "violet", "messages_delayed"],
  ["Held", "grey", "messages_held"],
];

/** @param {View} view */
export async function renderOverviewPage(view) {
  /** @type {Poller<Overview>} */
  const poller = await view.startPolling(() => getJson("overview", HISTORY_QUERY));
  const { cluster_name, trivium_version } = poller.value;
  return [
    renderHeading("Overview", [isolateText(cluster_name), ` · Trivium ${trivium_version}`]),
    poller.renderLive(renderSummary),
    renderGrid(
      renderChart("Published", UNITS.rate, poller, createProtocolReader("publish")),
      renderChart("Delivered", UNITS.rate, poller, createProtocolReader("deliver_get")),
      renderChart("Backlog", UNITS.messages, poller, readBacklogSeries),
      hasTag("monitoring") && [
        renderChart("Discarded", UNITS.rate, poller, readDiscardSeries),
        await renderResourceCharts(view, poller),
        renderCard("Discarded since startup", poller.renderLive(renderDiscardTotals)),
      ],
      renderCard("Protocols", poller.renderLive(renderProtocolTable)),
    ),
  ];
}

/** @param {Overview} overview */
function renderSummary({ object_totals: totals, queue_totals, message_stats }) {
  const renderCountLink = (/** @type {"connections" | "queues"} */ page) =>
    h("a", { href: buildPageUrl(page) }, formatCount(totals[page]));
  const queuedLink = h(
    "a",
    { href: buildPageUrl("queues", { sort: "-messages_ready" }) },
    formatCount(queue_totals.messages),
  );
  return [
    totals.connections + totals.queues === 0 &&
      renderNotice(
        "info",
        "Nothing is here yet. Connect a client to a port below, or ",
        h("a", { href: buildPageUrl("queues") }, "add a queue"),
        " and publish to it.",
      ),
    renderStats(
      [
        "Publishing",
        formatRate(getRate(message_stats, "publish")),
        `${formatCount(message_stats.publish)} total`,
      ],
      [
        "Delivering",
        formatRate(getRate(message_stats, "deliver_get")),
        `${formatCount(message_stats.deliver_get)} total`,
      ],
      ["Queued", queuedLink, `${formatCount(queue_totals.messages_unacknowledged)} unacked`],
      ["Connections", renderCountLink("connections"), formatPlural(totals.consumers, "consumer")],
      ["Queues", renderCountLink("queues"), formatPlural(totals.exchanges, "exchange")],
    ),
  ];
}

/** @param {string} counter */
const createProtocolReader = (counter) => (/** @type {Overview} */ overview) =>
  PROTOCOLS.map((name) => ({
    label: name.toUpperCase(),
    tone: name,
    points: toRatePoints(overview.protocols[name].message_stats[`${counter}_details`]),
  }));

/** @param {Overview} overview */
const readBacklogSeries = ({ queue_totals }) =>
  BACKLOG_SERIES.map(([label, tone, name]) => ({
    label,
    tone,
    points: toSamplePoints(queue_totals[`${name}_details`]),
  }));

/** @param {Counters} discards */
const listDiscardReasons = (discards) =>
  Object.keys(discards).filter((reason) => discards[reason] > 0);

/** @param {Overview} overview */
const readDiscardSeries = ({ discards = {} }) =>
  listDiscardReasons(discards)
    .map((reason, index) => ({
      label: formatIdentifier(reason),
      tone: DISCARD_TONES[index % DISCARD_TONES.length],
      points: toRatePoints(discards[`${reason}_details`]),
    }))
    .filter(({ points }) => points.some(([, perSecond]) => perSecond > 0));

/** @param {Overview} overview */
const renderDiscardTotals = ({ discards = {} }) =>
  renderTable(
    {
      key: (reason) => reason,
      columns: [
        {
          label: "Reason",
          cell: (reason) => [
            formatIdentifier(reason),
            h("small", {}, DISCARD_DESCRIPTIONS[reason]),
          ],
        },
        { label: "Rate", cell: (reason) => renderRate(getRate(discards, reason)), class: "number" },
        { label: "Messages", cell: (reason) => formatCount(discards[reason]), class: "number" },
      ],
      empty: () =>
        renderEmptyState(
          "No message has been discarded",
          "Discarded messages are counted here by reason.",
        ),
    },
    listDiscardReasons(discards),
  );

/** @param {Overview} overview */
function renderProtocolTable({ protocols, node, listeners = [] }) {
  const renderPorts = (/** @type {string} */ name) =>
    listeners
      .filter((listener) => listener.node === node)
      .filter(({ protocol }) => getProtocolFamily(protocol.replace("http/web", "")) === name)
      .map(({ port }) => [renderCode(String(port)), " "]);
  return renderTable(
    {
      key: (name) => name,
      columns: [
        { label: "Protocol", cell: renderProtocolBadge },
        listeners.length > 0 && { label: "Ports", cell: renderPorts },
        {
          label: "Connections",
          cell: (name) => renderNumber(protocols[name].connections),
          class: "number",
        },
        {
          label: "Published",
          cell: (name) => renderNumber(protocols[name].message_stats.publish),
          class: "number wide-only",
        },
      ],
      empty: () => null,
    },
    PROTOCOLS,
  );
}

/**
 * @param {View} view
 * @param {Poller<Overview>} poller
 */
async function renderResourceCharts(view, poller) {
  /** @type {Poller<BrokerNode>} */
  const nodePoller = await view.startPolling(() => getJson(apiPath`nodes/${poller.value.node}`));
  const readMemorySeries = (/** @type {Overview} */ overview) => [
    { label: "In use", tone: "blue", points: toSamplePoints(overview.mem_used_details) },
  ];
  const readDiskSeries = (/** @type {Overview} */ overview) => [
    { label: "Free", tone: "green", points: toSamplePoints(overview.disk_free_details) },
  ];
  const memoryLimitNote = nodePoller.renderLive((node) =>
    renderMuted(`alarm above ${formatBytes(node.mem_limit)}`),
  );
  const diskLimitNote = nodePoller.renderLive((node) =>
    renderMuted(`alarm below ${formatBytes(node.disk_free_limit)}`),
  );
  const titleSuffix = session.clustered ? " of this node" : "";
  return [
    renderChart(`Memory${titleSuffix}`, UNITS.bytes, poller, readMemorySeries, memoryLimitNote),
    renderChart(`Disk${titleSuffix}`, UNITS.bytes, poller, readDiskSeries, diskLimitNote),
  ];
}
