//! A cluster's status and membership operations, which the cluster driver implements.

use super::{GroupId, NodeId, Responder};

/// One node's view of its cluster.
#[derive(Clone, Debug)]
pub struct ClusterStatus {
    /// The nodes, sorted by name.
    pub nodes: Vec<ClusterNode>,
    /// The catalog, and then the shards.
    pub groups: Vec<GroupStatus>,
    /// This node can reach a majority, and serves clients.
    pub has_majority: bool,
}

/// One node of a cluster.
#[derive(Clone, Debug)]
pub struct ClusterNode {
    /// Distinguishes the node from an earlier one with the same name.
    pub id: NodeId,
    /// The node's name.
    pub name: String,
    /// The address at which peers connect to the node.
    pub address: String,
    /// The node's role.
    pub role: NodeRole,
    /// The node serves clients, and is reachable from this node.
    pub is_running: bool,
    /// The node has a memory or disk alarm.
    pub has_alarm: bool,
    /// The cluster has marked the node as down, so it has no connections and no transient queues.
    pub is_down: bool,
    /// What is wrong with the node's disk or its peer connections, if clients should avoid it.
    pub fault: Option<String>,
}

/// The role of a node in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum NodeRole {
    /// The node has connections and replicas.
    Member,
    /// The node has only connections.
    Gateway,
    /// The node has connections, and transfers its replicas to other nodes.
    Drained,
    /// The node is removed once its replicas are transferred to other nodes.
    Leaving,
}

/// The status of one Raft group.
#[derive(Clone, Debug)]
pub struct GroupStatus {
    /// The group's id.
    pub group: GroupId,
    /// The name of the group's leader, if it has one.
    pub leader: Option<String>,
    /// The name of each node with a replica, and how many of the leader's log entries it has yet to
    /// apply, if known.
    pub replicas: Vec<(String, Option<u64>)>,
    /// The replicas or the leader have not yet reached their desired placement.
    pub is_moving: bool,
}

/// An operator's action on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum NodeAction {
    /// Move the node's replicas to the other nodes, if at least two of those are running.
    Drain,
    /// Undo `Drain`.
    Revive,
    /// Drain the node, and then remove it permanently.
    Forget,
    /// `Drain`, even if that leaves one copy of the data.
    ForceDrain,
}

/// The cluster runtime's interface to the Admin API.
pub trait ClusterAdmin: Send + Sync {
    /// Returns the cluster's status.
    fn get_status(&self) -> ClusterStatus;

    /// Returns the name of `node`.
    fn get_node_name(&self, node: NodeId) -> Option<String>;

    /// Begins `action` on the node named `node`, or [rejects
    /// it](crate::replication::messages::Response::from_rejection).
    fn manage_node(&self, node: &str, action: NodeAction, responder: Responder);
}
