// Draws a `TopologyGraph` from left to right, as a spanning tree plus cross edges.

import { h, isolateText, svg, escapeInvisible } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { buildPageUrl } from "../lib/view.js";
import { renderExchangeName } from "./links.js";

/** @import { TopologyGraph, GraphNode, GraphEdge } from "../lib/topology-graph.js" */

/** @typedef {{ x: number, y: number, parentEdge?: GraphEdge }} Position */

const BOX = { width: 164, height: 50 };
const GAP = { x: 136, y: 14 };
const COLUMN_WIDTH = BOX.width + GAP.x;
const ROW_HEIGHT = BOX.height + GAP.y;
const LABEL = { width: 103, height: 17 };
/** The distance in pixels from a node to the bend of an edge. */
const BEND_OFFSET = 14;
const PADDING = 8;
const MQTT_QUEUE_PREFIX = "mqtt-subscription-";
/** The smallest scale factor. A diagram that is still too wide scrolls. */
const SCALE_MIN = 0.75;

/**
 * @param {TopologyGraph} graph
 * @param {number} availableWidth in pixels
 * @param {(node: GraphNode) => boolean} isFocus
 */
export function renderDiagram({ vhost, nodes, edges }, availableWidth, isFocus) {
  const positions = computeLayout([...nodes.values()], [...edges.values()]);
  const getPosition = (/** @type {GraphNode} */ node) =>
    /** @type {Position} */ (positions.get(node));
  const hasBackEdge = [...edges.values()].some(({ to }) => getPosition(to).x === 0);
  const left = hasBackEdge ? -GAP.x : -PADDING;
  const width =
    Math.max(...[...positions.values()].map(({ x }) => x)) + BOX.width + 2 * BEND_OFFSET - left;
  const height = Math.max(...[...positions.values()].map(({ y }) => y)) + BOX.height + 2 * PADDING;
  const scale = Math.min(Math.max(availableWidth / width, SCALE_MIN), 1);
  const sortedEdges = [...edges.values()].toSorted(
    (first, second) => Number(first.isHighlighted ?? 0) - Number(second.isHighlighted ?? 0),
  );
  return svg(
    "svg",
    {
      class: [...nodes.values()].some(({ isHighlighted }) => isHighlighted) && "has-highlight",
      viewBox: `${left} ${-PADDING} ${width} ${height}`,
      width: Math.floor(width * scale),
      height: Math.floor(height * scale),
    },
    sortedEdges.map((edge) => renderEdge(edge, sortedEdges, getPosition)),
    [...positions].map(([node, { x, y }]) =>
      svg(
        "foreignObject",
        { x, y, ...BOX, "data-key": `${node.kind} ${node.name}` },
        renderNode(vhost, node, isFocus(node)),
      ),
    ),
  );
}

/**
 * Positions each node to the right of its first incoming edge's source, level with its first child.
 * @param {GraphNode[]} nodes
 * @param {GraphEdge[]} edges
 */
function computeLayout(nodes, edges) {
  /** @type {Map<GraphNode, Position>} */
  const positions = new Map();
  const outgoingEdges = Map.groupBy(edges, ({ from }) => from);
  let rowCount = 0;
  /** @type {(node: GraphNode, position: Position) => void} */
  function layOutSubtree(node, position) {
    position.y = rowCount * ROW_HEIGHT;
    const branches = (outgoingEdges.get(node) ?? []).filter(({ to }) => !positions.has(to));
    for (const parentEdge of branches)
      positions.set(parentEdge.to, { x: position.x + COLUMN_WIDTH, y: 0, parentEdge });
    for (const { to } of branches) layOutSubtree(to, /** @type {Position} */ (positions.get(to)));
    if (branches.length === 0) rowCount += 1;
  }
  const reached = new Set(edges.map(({ to }) => to));
  const roots = nodes.filter((node) => !reached.has(node));
  const getRank = (/** @type {GraphNode} */ node) =>
    Number(!outgoingEdges.has(node)) + 2 * Number(node.kind === "queue");
  // Nodes that are not reachable from a root are part of a cycle.
  for (const node of [
    ...roots.toSorted((first, second) => getRank(first) - getRank(second)),
    ...nodes,
  ]) {
    if (positions.has(node)) continue;
    const position = { x: node.kind === "queue" ? COLUMN_WIDTH : 0, y: 0 };
    positions.set(node, position);
    layOutSubtree(node, position);
    rowCount += 0.25;
  }
  return positions;
}

/**
 * @param {GraphEdge} edge
 * @param {GraphEdge[]} edges
 * @param {(node: GraphNode) => Position} getPosition
 */
function renderEdge(edge, edges, getPosition) {
  const [from, to] = [getPosition(edge.from), getPosition(edge.to)];
  const isAdjacent = (/** @type {GraphEdge} */ candidate) =>
    getPosition(candidate.to).x - getPosition(candidate.from).x === COLUMN_WIDTH;
  // A node's only outgoing edge is labelled at its start. Cross edges to the same node merge
  // below its tree edge and share one label.
  const isOnlyOutgoing = (/** @type {GraphEdge} */ candidate) =>
    isAdjacent(candidate) &&
    edges.every((other) => other === candidate || other.from !== candidate.from);
  const isCrossEdge = (/** @type {GraphEdge} */ candidate) =>
    candidate.to === edge.to && candidate !== to.parentEdge && !isOnlyOutgoing(candidate);
  const labelled = isCrossEdge(edge) ? edges.filter(isCrossEdge) : [edge];
  const label = [...new Set(labelled.flatMap(({ labels }) => [...labels]))].join(", ");

  const [x1, y1] = [from.x + BOX.width, from.y + BOX.height / 2];
  const [x2, y2] = [to.x - 2, to.y + BOX.height / 2 + (isCrossEdge(edge) ? LABEL.height : 0)];
  const verticalX = isOnlyOutgoing(edge)
    ? to.x - BEND_OFFSET
    : to.x - GAP.x + BEND_OFFSET + (isCrossEdge(edge) ? 6 : 0);
  const detourY = from.y + BOX.height + GAP.y / 2;
  const waypoints = isAdjacent(edge)
    ? [[verticalX, y1]]
    : [
        [x1 + BEND_OFFSET, y1],
        [x1 + BEND_OFFSET, detourY],
        [verticalX, detourY],
      ];
  const corner = {
    x: to.x - LABEL.width - BEND_OFFSET,
    y: (isOnlyOutgoing(edge) ? y1 : y2) - LABEL.height,
  };
  return svg(
    "g",
    {
      class: ["graph-edge", edge.isDashed && "dashed", edge.isHighlighted && "highlighted"]
        .filter(Boolean)
        .join(" "),
    },
    svg("path", { d: buildRoundedPath([[x1, y1], ...waypoints, [verticalX, y2], [x2, y2]]) }),
    svg("path", { class: "arrow", d: `M${x2 - 5} ${y2 - 4}l5 4-5 4` }),
    edge === labelled.at(-1) &&
      svg(
        "foreignObject",
        { ...corner, ...LABEL },
        h("div", { class: "label", title: escapeInvisible(label) }, isolateText(label)),
      ),
  );
}

/**
 * Returns SVG path data for horizontal and vertical segments through `points`, with round corners.
 * @param {number[][]} points
 */
function buildRoundedPath(points) {
  /** @type {(from: number[], to: number[]) => number[]} */
  const moveTowards = (from, to) =>
    from.map((coordinate, axis) => coordinate + 6 * Math.sign(to[axis] - coordinate));
  const corners = points
    .slice(1, -1)
    .map(
      (point, index) =>
        `L${moveTowards(point, points[index])}Q${point} ${moveTowards(point, points[index + 2])}`,
    );
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}

/**
 * @param {string} vhost
 * @param {GraphNode} node
 * @param {boolean} isFocus
 */
function renderNode(vhost, node, isFocus) {
  const { kind, name, isHighlighted } = node;
  const [title, note] = getCaption(node);
  const url = {
    exchange:
      isFocus || !name
        ? buildPageUrl(kind, { vhost, name })
        : buildPageUrl("topology", { vhost, kind, name }),
    queue: isFocus
      ? buildPageUrl(kind, { vhost, name })
      : buildPageUrl("topology", { vhost, kind, name }),
    consumers: buildPageUrl("queue", { vhost, name, tab: "consumers" }),
    more: buildPageUrl("exchange", { vhost, name }),
  }[kind];
  return h(
    "a",
    {
      class: `graph-node ${kind}${isHighlighted ? " highlighted" : ""}`,
      href: url,
      title: escapeInvisible(name),
      "aria-current": isFocus && "true",
    },
    h("strong", {}, title),
    h("small", {}, note),
  );
}

/** @param {GraphNode} node */
function getCaption({ kind, name, details, count: omittedCount = 0 }) {
  if (kind === "more") return [formatPlural(omittedCount, "more binding"), "see them all"];
  if (!details) return [isolateText(name), `missing ${kind}`];
  if (kind === "exchange") return [renderExchangeName(name), isolateText(details.type)];
  if (kind === "queue") {
    const ready = `${formatCount(details.messages_ready)} ready`;
    return name.startsWith(MQTT_QUEUE_PREFIX)
      ? [isolateText(name.slice(MQTT_QUEUE_PREFIX.length)), `MQTT ·  ${ready}`]
      : [isolateText(name), ready];
  }
  const users = new Set(details.consumer_details?.map((consumer) => consumer.channel_details.user));
  return [formatPlural(details.consumers, "consumer"), isolateText([...users].join(", "))];
}
