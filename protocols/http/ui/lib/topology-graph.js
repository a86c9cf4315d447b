// A size-limited subgraph of a vhost's topology, loaded by traversal from a few start nodes.

import { getExchangePath, getJson, ignoreNotFound, apiPath, getQueuePath } from "./api.js";

/**
 * @typedef {object} GraphNode
 * @property {"exchange" | "queue" | "consumers" | "more"} kind
 * @property {string} name for "consumers" and "more", the name of the queue or exchange
 * @property {Exchange & Queue} [details] absent if the resource does not exist or is not visible
 * @property {number} [count] for "more", the number of omitted bindings
 * @property {boolean} [isHighlighted] the explained message would reach this node
 */

/**
 * @typedef {object} GraphEdge
 * @property {GraphNode} from
 * @property {GraphNode} to
 * @property {Set<string>} labels
 * @property {boolean} [isDashed] a dead-letter or alternate-exchange edge
 * @property {boolean} [isHighlighted]
 */

/** Each node costs one or two requests, and a larger diagram would be illegible. */
const NODES_MAX = 60;
const BINDINGS_MAX = 24;
/** The binding limit for exchanges other than the focused one, so that none fills the graph. */
const SECONDARY_BINDINGS_MAX = 10;
const SEEDS_MAX = 24;

export class TopologyGraph {
  /** @type {Map<string, GraphNode>} */
  nodes = new Map();
  /** @type {Map<string, GraphEdge>} */
  edges = new Map();
  /** Whether a size limit caused nodes or edges to be omitted. */
  isPartial = false;
  /** @type {Set<GraphNode>} */
  #expandedNodes = new Set();

  /** @param {string} vhost */
  constructor(vhost) {
    this.vhost = vhost;
  }

  /** Loads the first exchanges, then adds queues until the graph has `NODES_MAX` nodes. */
  async loadSample() {
    await this.#addSeedNodes("exchange");
    await this.#expandAllNodes(SECONDARY_BINDINGS_MAX);
    const connectedNodes = new Set([...this.edges.values()].flatMap(({ from, to }) => [from, to]));
    for (const [key, node] of this.nodes) {
      if (!connectedNodes.has(node) && node.name.startsWith("amq.")) this.nodes.delete(key);
    }
    await this.#addSeedNodes("queue");
    await this.#expandAllNodes(SECONDARY_BINDINGS_MAX);
  }

  /**
   * Loads one queue or exchange, its incoming bindings, and everything downstream of it.
   * @param {"exchange" | "queue"} kind
   * @param {string} name
   */
  async loadAroundNode(kind, name) {
    const { vhost } = this;
    const focus = this.#getOrAddNode(kind, name);
    const incomingPath =
      kind === "queue"
        ? `${getQueuePath({ vhost, name })}/bindings`
        : `${getExchangePath({ vhost, name })}/bindings/destination`;
    await this.#expandNode(focus, BINDINGS_MAX);
    await this.#expandAllNodes(SECONDARY_BINDINGS_MAX);
    /** @type {Paged<Binding>} */
    const { items, filtered_count } = await getJson(incomingPath, {
      page: 1,
      page_size: BINDINGS_MAX,
    });
    this.isPartial ||= filtered_count > items.length;
    for (const binding of items) if (binding.source) this.#addBinding(binding);
    await this.#expandAllNodes(0);
  }

  /**
   * Loads and highlights the route in `explanation`, with the other bindings of its exchanges.
   * @param {Explanation} explanation
   */
  async loadRoute({ exchange, steps }) {
    this.#getOrAddNode("exchange", exchange).isHighlighted = true;
    for (const step of steps) {
      if (this.#isFull()) break;
      const edge = this.#addBinding(step, step.kind === "alternate");
      edge.isHighlighted = edge.to.isHighlighted = true;
    }
    await this.#expandAllNodes(SECONDARY_BINDINGS_MAX);
  }

  /** @param {"exchange" | "queue"} kind */
  async #addSeedNodes(kind) {
    /** @type {Paged<ResourceId>} */
    const { items, filtered_count } = await getJson(apiPath`${`${kind}s`}/${this.vhost}`, {
      page: 1,
      page_size: SEEDS_MAX,
      columns: "name",
    });
    this.isPartial ||= filtered_count > items.length;
    for (const { name } of items) if (name && !this.#isFull()) this.#getOrAddNode(kind, name);
  }

  /** @param {number} bindingsMax */
  async #expandAllNodes(bindingsMax) {
    // Sequential, so that the same topology always produces the same graph.
    for (const node of this.nodes.values()) await this.#expandNode(node, bindingsMax);
  }

  /**
   * @param {GraphNode} node
   * @param {number} bindingsMax
   */
  async #expandNode(node, bindingsMax) {
    if (this.#expandedNodes.has(node) || !["queue", "exchange"].includes(node.kind)) return;
    this.#expandedNodes.add(node);
    const resource = { vhost: this.vhost, name: node.name };
    const resourcePath = node.kind === "queue" ? getQueuePath(resource) : getExchangePath(resource);
    const details = (node.details = await getJson(resourcePath).catch(ignoreNotFound));
    if (!details || !node.name || bindingsMax === 0) return;
    if (details.consumers > 0) {
      const edge = this.#getOrAddEdge(node, this.#getOrAddNode("consumers", node.name));
      edge.to.details = details;
      edge.isHighlighted = edge.to.isHighlighted = node.isHighlighted;
    }
    if (node.kind === "exchange") await this.#loadBindings(node, resourcePath, bindingsMax);
    const [label, setting, argument] =
      node.kind === "queue"
        ? ["dead letters", "dead-letter-exchange", "x-dead-letter-exchange"]
        : ["alternate", "alternate-exchange", "alternate-exchange"];
    const fallback = details.arguments[argument] ?? details.effective_policy_definition?.[setting];
    if (typeof fallback === "string" && !this.#isFull()) {
      const edge = this.#getOrAddEdge(node, this.#getOrAddNode("exchange", fallback));
      edge.labels.add(label);
      edge.isDashed = true;
    }
  }

  /**
   * @param {GraphNode} exchange
   * @param {string} resourcePath the API path of `exchange`
   * @param {number} bindingsMax
   */
  async #loadBindings(exchange, resourcePath, bindingsMax) {
    /** @type {Paged<Binding>} */
    const { items, filtered_count } = await getJson(`${resourcePath}/bindings/source`, {
      page: 1,
      page_size: bindingsMax,
    });
    let omittedCount = filtered_count;
    for (const binding of items) {
      if (this.#isFull()) break;
      this.#addBinding(binding);
      omittedCount -= 1;
    }
    if (omittedCount > 0)
      this.#getOrAddEdge(exchange, this.#getOrAddNode("more", exchange.name)).to.count =
        omittedCount;
  }

  #isFull() {
    const isFull = this.nodes.size >= NODES_MAX;
    this.isPartial ||= isFull;
    return isFull;
  }

  /** @param {RouteStep} step */
  #addBinding(
    { source, destination, destination_type, routing_key, arguments: table },
    isAlternate = false,
  ) {
    const edge = this.#getOrAddEdge(
      this.#getOrAddNode("exchange", source),
      this.#getOrAddNode(destination_type, destination),
    );
    const headers = Object.keys(table ?? {}).filter((name) => !name.startsWith("x-"));
    const label = isAlternate ? "alternate" : routing_key || headers.join(", ");
    // A highlighted edge is labelled only with the bindings that match the message.
    if (label && !edge.isHighlighted) edge.labels.add(label);
    edge.isDashed = isAlternate;
    return edge;
  }

  /**
   * @param {GraphNode["kind"]} kind
   * @param {string} name
   */
  #getOrAddNode(kind, name) {
    return getOrInsert(this.nodes, `${kind} ${name}`, { kind, name });
  }

  /**
   * @param {GraphNode} from
   * @param {GraphNode} to
   */
  #getOrAddEdge(from, to) {
    const key = JSON.stringify([from.kind, from.name, to.kind, to.name]);
    return getOrInsert(this.edges, key, { from, to, labels: new Set() });
  }
}

/**
 * @template T
 * @param {Map<string, T>} map
 * @param {string} key
 * @param {NoInfer<T>} defaultValue
 */
function getOrInsert(map, key, defaultValue) {
  if (!map.has(key)) map.set(key, defaultValue);
  return /** @type {T} */ (map.get(key));
}
