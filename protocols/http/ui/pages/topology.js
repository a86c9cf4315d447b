import { ApiError, resourceExists, apiPath, sendJson } from "../lib/api.js";
import { h, isolateText, patchChildren } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { parseInputValue } from "../lib/json.js";
import { TopologyGraph } from "../lib/topology-graph.js";
import { navigateTo, buildPageUrl } from "../lib/view.js";
import { renderAddressFields, searchNames, readAddress } from "../parts/address.js";
import {
  renderCard,
  renderEmptyState,
  renderHeading,
  renderLinkButton,
  renderMuted,
  renderNotice,
  renderRoutingKey,
  renderRelativeTime,
} from "../parts/basics.js";
import { renderDiagram } from "../parts/diagram.js";
import {
  renderForm,
  readTable,
  renderSubmitButton,
  renderAutocomplete,
  renderTableField,
} from "../parts/form.js";
import { renderExchangeLink, renderLink } from "../parts/links.js";

/** @import { View } from "../lib/view.js" */

/** Loading the graph takes up to a hundred small requests, so poll it less often. */
const POLL_MS = 10_000;
const QUEUES_SHOWN = 8;
const NO_ADDRESS = {
  exchange: undefined,
  routing_key: undefined,
  mqtt_topic: undefined,
  stomp_destination: undefined,
};

/** @param {View} view */
export async function renderTopologyPage(view) {
  const { vhost } = view;
  const poller = await view.startPolling(() => loadTopology(view), POLL_MS);
  const canvas = h("div", { class: "diagram" });
  function drawDiagram() {
    const { graph } = poller.value;
    const { kind, name } = view.params;
    patchChildren(
      canvas,
      graph.nodes.size === 0
        ? renderEmptyState(
            "Nothing to draw yet",
            h("a", { href: buildPageUrl("queues", { vhost }) }, "Add a queue"),
            " and bind it to an exchange.",
          )
        : renderDiagram(
            graph,
            canvas.clientWidth - 40,
            (node) => node.kind === kind && node.name === name,
          ),
    );
  }
  poller.subscribe(drawDiagram);
  const resizeObserver = new ResizeObserver(() => requestAnimationFrame(drawDiagram));
  resizeObserver.observe(canvas);
  view.signal.addEventListener("abort", () => resizeObserver.disconnect());

  const showAllButton = poller.renderLive(
    () =>
      (view.params.name || readAddress(view.params)) &&
      renderLinkButton("Show all", buildPageUrl("topology", { vhost })),
  );
  return [
    renderHeading("Topology", "How messages get from exchanges to queues and their consumers."),
    renderCard("Explain a route", [
      renderExplainForm(view),
      poller.renderLive(({ explanation, errorMessage }) =>
        errorMessage
          ? renderNotice("bad", isolateText(errorMessage))
          : explanation && renderExplanation(vhost, explanation),
      ),
    ]),
    renderCard(
      "Routes",
      [canvas, poller.renderLive(({ graph }) => renderLegend(graph.isPartial))],
      showAllButton,
      renderNodeSearch(view),
    ),
  ];
}

/** @param {View} view */
const getHeaders = (view) =>
  /** @type {FieldTable} */ (parseInputValue(view.params.headers ?? "{}"));

/** @param {View} view */
async function loadTopology(view) {
  const { kind, name } = view.params;
  const address = readAddress(view.params);
  const graph = new TopologyGraph(view.vhost);
  /** @type {Explanation | undefined} */
  let explanation;
  let errorMessage = "";
  try {
    const body = { ...address, properties: { headers: getHeaders(view) } };
    explanation = address && (await sendJson("POST", apiPath`explain/${view.vhost}`, body));
  } catch (error) {
    if (!(error instanceof ApiError && error.status >= 400)) throw error;
    errorMessage = error.message;
  }
  if (explanation) await graph.loadRoute(explanation);
  else if (name) await graph.loadAroundNode(kind === "queue" ? kind : "exchange", name);
  else await graph.loadSample();
  return { graph, explanation, errorMessage };
}

/** @param {View} view */
function renderExplainForm(view) {
  const { kind, name } = view.params;
  const address = readAddress(view.params) ?? { exchange: kind === "exchange" ? name : undefined };
  const fields = h(
    "div",
    { class: "inline-fields" },
    renderAddressFields(view.vhost, address),
    renderSubmitButton("Explain"),
  );
  return renderForm(
    [fields, renderTableField("Header", {}, getHeaders(view))],
    null,
    async (values, data) => {
      const table = readTable(data, "Header");
      const headers = Object.keys(table).length > 0 ? JSON.stringify(table) : undefined;
      view.setParams({
        ...NO_ADDRESS,
        ...readAddress(values),
        headers,
        kind: undefined,
        name: undefined,
      });
    },
  );
}

/**
 * @param {string} vhost
 * @param {Explanation} explanation
 */
function renderExplanation(vhost, { exchange, routing_key, queues, outcomes, hidden }) {
  const names = queues
    .slice(0, QUEUES_SHOWN)
    .map((name, index) => [index > 0 && ", ", renderLink("queue", vhost, name)]);
  /** @type {Record<string, string>} */
  const outcomeLabels = {
    held: "would hold it",
    duplicate: "would drop it as a duplicate",
    dropped: "would drop it",
    failed: "cannot route it",
  };
  return renderNotice(
    queues.length > 0 ? "good" : "warn",
    [renderRoutingKey(routing_key), " on ", renderExchangeLink(vhost, exchange), " would reach "],
    queues.length > 0 ? [`${formatPlural(queues.length, "queue")}: `, names] : "no queue",
    queues.length > QUEUES_SHOWN && ` and ${formatCount(queues.length - QUEUES_SHOWN)} more`,
    hidden > 0 && `, and ${formatCount(hidden)} that you may not read`,
    ".",
    outcomes.map(({ exchange, outcome, due }) => [
      " ",
      renderExchangeLink(vhost, exchange),
      ` ${outcomeLabels[outcome]}`,
      due && [", due ", renderRelativeTime(due)],
      ".",
    ]),
  );
}

/** @param {View} view */
function renderNodeSearch(view) {
  const { vhost } = view;
  /** @param {string} input */
  const suggestNames = async (input) =>
    (
      await Promise.all([
        searchNames("exchanges", vhost, input),
        searchNames("queues", vhost, input),
      ])
    ).flat();
  const field = renderAutocomplete("Focus on", "name", suggestNames, {
    placeholder: "Find an exchange or a queue",
    "aria-keyshortcuts": "/",
    required: true,
  });
  const search = renderForm(field, null, async ({ name }) => {
    for (const kind of /** @type {const} */ (["exchange", "queue"])) {
      if (await resourceExists(apiPath`${`${kind}s`}/${vhost}/${name}`))
        return navigateTo("topology", { vhost, kind, name });
    }
    throw new Error(`No exchange or queue is named "${name}" in vhost "${vhost}".`);
  });
  search.className = "node-search";
  return search;
}

/** @param {boolean} isPartial */
const renderLegend = (isPartial) =>
  h(
    "footer",
    { class: "pager" },
    h(
      "ul",
      { class: "legend" },
      h("li", { class: "amber" }, "Exchange"),
      h("li", { class: "blue" }, "Queue"),
      h("li", { class: "green" }, "Consumers"),
    ),
    renderMuted([
      isPartial && "Only part of the vhost is shown. ",
      "Choose a box to focus on it, and again to open it.",
    ]),
  );
