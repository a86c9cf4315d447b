import { getJson, apiPath, sendJson } from "../lib/api.js";
import { h, isolateText } from "../lib/dom.js";
import { formatBytes, formatCount, formatDuration } from "../lib/format.js";
import { hasTag } from "../lib/session.js";
import {
  renderNumber,
  renderBadge,
  renderBadges,
  renderButton,
  renderCard,
  renderHeading,
  renderMuted,
  renderStats,
} from "../parts/basics.js";
import { openFormDialog, renderDestructiveButton } from "../parts/form.js";
import { renderTable } from "../parts/list.js";

/** @import { Poller, View } from "../lib/view.js" */

/** @param {View} view */
export async function renderClusterPage(view) {
  /** @type {[Poller<Cluster>, Poller<BrokerNode[]>]} */
  const [poller, nodesPoller] = await Promise.all([
    view.startPolling(() => getJson("cluster")),
    view.startPolling(() => getJson("nodes")),
  ]);
  const { name, node, clustered } = poller.value;
  if (!clustered) throw new Error("This broker is not in a cluster.");
  return [
    renderHeading("Cluster", [isolateText(name), " · reported by node ", isolateText(node)]),
    poller.renderLive(renderSummary),
    renderCard(
      "Nodes",
      nodesPoller.renderLive((nodes) => renderNodeTable(view, nodes, node)),
    ),
    renderCard("Shards", poller.renderLive(renderGroupTable)),
  ];
}

/** @param {Cluster} cluster */
function renderSummary({ nodes, shards, leaderless, moving, lag }) {
  const running = nodes.filter((node) => node.running).length;
  return renderStats(
    ["Nodes running", formatCount(running), `of ${nodes.length}`],
    ["Leaderless", formatCount(leaderless.length), `of ${shards} shards and the catalog`],
    ["Moving", formatCount(moving.length), "to other nodes"],
    ["Maximum lag", lag === null ? "unknown" : formatCount(lag), "log entries"],
  );
}

/**
 * @param {View} view
 * @param {BrokerNode[]} nodes
 * @param {string} localNode
 */
const renderNodeTable = (view, nodes, localNode) =>
  renderTable(
    {
      key: (node) => [node.name, node.role === "leaving"],
      columns: [
        {
          label: "Node",
          cell: (node) => [isolateText(node.name), h("small", {}, isolateText(node.address))],
          class: "name",
        },
        { label: "State", cell: renderNodeState },
        { label: "Shards led", cell: (node) => renderNumber(node.shards_led), class: "number" },
        { label: "Replicas", cell: (node) => renderNumber(node.shards_held), class: "number" },
        {
          label: "Lag",
          cell: (node) => renderOptionalNumber(node.lag, formatCount),
          class: "number",
        },
        {
          label: "Memory",
          cell: (node) => renderOptionalNumber(node.mem_used, formatBytes),
          class: "number wide-only",
        },
        {
          label: "Free disk",
          cell: (node) => renderOptionalNumber(node.disk_free, formatBytes),
          class: "number wide-only",
        },
        {
          label: "Uptime",
          cell: (node) => renderOptionalNumber(node.uptime, formatDuration),
          class: "number wide-only",
        },
        hasTag("administrator") && {
          label: "",
          cell: (node) => renderNodeActions(view, node, localNode),
          class: "row-actions",
        },
      ],
      empty: () => null,
    },
    nodes,
  );

/**
 * @param {number | null | undefined} number
 * @param {(number?: any) => string} format
 */
const renderOptionalNumber = (number, format) =>
  typeof number === "number" ? renderNumber(number, format) : renderMuted("–");

/** @param {BrokerNode} node */
const renderNodeState = ({ running, role, mem_alarm, disk_free_alarm }) =>
  renderBadges(
    running ? renderBadge("running", "good") : renderBadge("down", "bad"),
    role !== "member" && renderBadge(role, role === "gateway" ? "" : "warn"),
    mem_alarm && renderBadge("memory alarm", "bad"),
    disk_free_alarm && renderBadge("disk alarm", "bad"),
  );

/**
 * @param {View} view
 * @param {BrokerNode} node
 * @param {string} localNode the node that serves the UI, which could not report its own removal
 */
function renderNodeActions(view, { name, role }, localNode) {
  const renderActionButton = (/** @type {string} */ action, /** @type {string} */ consequence) =>
    renderButton(action, () =>
      openFormDialog(view, {
        title: [`${action} `, isolateText(name), "?"],
        fields: h("p", {}, consequence),
        action,
        async submit() {
          await sendJson("POST", apiPath`nodes/${name}/${action.toLowerCase()}`);
          return "The replicas are moving.";
        },
      }),
    );
  const forgetButton = renderDestructiveButton(
    view,
    "Forget",
    () => [
      ["Forget ", isolateText(name), "?"],
      "Its replicas move to the other nodes, and it cannot rejoin with its current data directory.",
    ],
    async () => {
      await sendJson("DELETE", apiPath`nodes/${name}`);
      return ["Removing ", isolateText(name), "."];
    },
  );
  return [
    role === "member" &&
      renderActionButton(
        "Drain",
        "Its replicas move to the other nodes. Its clients stay connected.",
      ),
    role === "drained" && renderActionButton("Revive", "Replicas are assigned to this node again."),
    role !== "leaving" && name !== localNode && forgetButton,
  ];
}

/** @param {Cluster} cluster */
function renderGroupTable({ groups, nodes }) {
  const running = new Set(nodes.filter((node) => node.running).map((node) => node.name));
  /** @param {RaftGroup["replicas"][0]} replica */
  function renderReplica({ node, lag }) {
    if (!running.has(node)) return renderBadge([isolateText(node), ": down"], "bad");
    return lag
      ? renderBadge([isolateText(node), `: ${formatCount(lag)} behind`], "warn")
      : renderBadge(isolateText(node));
  }
  return renderTable(
    {
      key: (group) => group.number,
      columns: [
        { label: "Shard", cell: ({ kind, number }) => (kind === "catalog" ? "Catalog" : number) },
        {
          label: "Leader",
          cell: ({ leader, moving }) =>
            renderBadges(
              leader === null ? renderBadge("none", "bad") : isolateText(leader),
              moving && renderBadge("moving", "warn"),
            ),
        },
        { label: "Replicas", cell: (group) => renderBadges(group.replicas.map(renderReplica)) },
      ],
      empty: () => null,
    },
    groups,
  );
}
