import { getExchangePath, getJson, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatCount, getRate, formatIdentifier } from "../lib/format.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import {
  renderCard,
  renderDetailsList,
  renderGrid,
  renderHeading,
  renderLinkButton,
  renderNotice,
  renderKeyValues,
} from "../parts/basics.js";
import { renderIncomingBindings, renderOutgoingBindings } from "../parts/bindings.js";
import { UNITS, renderChart, createSeriesRecorder } from "../parts/chart.js";
import { renderDestructiveButton } from "../parts/form.js";
import { renderBreadcrumb, renderExchangeName, renderFeatureBadges } from "../parts/links.js";
import { renderPublishButton } from "../parts/publishing.js";

/** @import { Child } from "../lib/dom.js" */
/** @import { Poller, View } from "../lib/view.js" */

/** @param {View} view */
export async function renderExchangePage(view) {
  const { vhost, name } = view.resource;
  /** @type {Poller<Exchange>} */
  const poller = await view.startPolling(() => getJson(getExchangePath(view.resource)));
  const deleteButton = renderDestructiveButton(
    view,
    "Delete",
    () => [
      ["Delete the exchange ", isolateText(name), "?"],
      "Its bindings and held messages are deleted too.",
    ],
    async () => {
      await sendJson("DELETE", getExchangePath(view.resource));
      navigateTo("exchanges", { vhost });
      return ["Deleted ", isolateText(name), "."];
    },
  );
  const readRates = createSeriesRecorder(
    [
      "In",
      "blue",
      (/** @type {Exchange} */ exchange) => getRate(exchange.message_stats, "publish_in"),
    ],
    ["Out", "green", (exchange) => getRate(exchange.message_stats, "publish_out")],
  );
  return [
    renderHeading(
      renderExchangeName(name),
      renderBreadcrumb("exchanges", "Exchanges", vhost),
      !poller.value.internal && renderPublishButton(view, { exchange: name }),
      renderLinkButton("Trace", buildPageUrl("trace", { vhost, exchange: name || "amq.default" })),
      name &&
        renderLinkButton("Topology", buildPageUrl("topology", { vhost, kind: "exchange", name })),
      name && !name.startsWith("amq.") && deleteButton,
    ),
    poller.renderLive(({ problem }) => problem && renderNotice("bad", isolateText(problem))),
    renderGrid(
      renderCard("Details", poller.renderLive(renderDetails)),
      renderChart("Message rates", UNITS.rate, poller, readRates),
    ),
    name
      ? [await renderOutgoingBindings(view), await renderIncomingBindings(view, "exchange")]
      : renderNotice(
          "info",
          "The default exchange routes to the queue named by the routing key, and cannot be bound.",
        ),
  ];
}

/** @param {Exchange} exchange */
function renderDetails(exchange) {
  const { vhost, name, messages_held: held, statistics = {} } = exchange;
  /** @type {[Child, Child][]} */
  const statisticRows = Object.entries(statistics).map(([label, number]) => [
    formatIdentifier(label),
    formatCount(number),
  ]);
  return renderDetailsList([
    ["Type", isolateText(exchange.type)],
    ["Features", renderFeatureBadges(exchange)],
    ["Arguments", renderKeyValues(exchange.arguments)],
    ["Policy", exchange.policy && isolateText(exchange.policy)],
    ["Messages in", formatCount(exchange.message_stats?.publish_in)],
    ["Messages out", formatCount(exchange.message_stats?.publish_out)],
    [
      "Held",
      Boolean(held) && h("a", { href: buildPageUrl("held", { vhost, name }) }, formatCount(held)),
    ],
    ...statisticRows,
  ]);
}
