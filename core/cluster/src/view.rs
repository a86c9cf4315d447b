//! This node's current view of the cluster: its connections, and each group's leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trivium_broker::cluster::{GroupId, NodeId, Owner};

use crate::cluster::NodeContext;
use crate::net::PeerConnection;

/// The status that a node sends to its peers whenever it changes.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStatus {
    pub leader_claims: BTreeMap<GroupId, LeaderClaim>,
    pub has_alarm: bool,
    /// What is wrong with the node's disk, if anything.
    pub disk_fault: Option<String>,
    /// The peers to which the node has a connection of its own, and can relay another node's.
    pub direct_peers: BTreeSet<NodeId>,
    /// The peers that the node has reached only through a relay for some seconds.
    pub relayed_peers: BTreeSet<NodeId>,
    /// How many committed entries of each group the node has yet to apply, where that is not zero.
    pub apply_lags: BTreeMap<GroupId, u64>,
    /// The reason, if a member of a different cluster has dialed this node as a peer with the same
    /// name.
    pub cluster_conflict: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderClaim {
    /// The index of the leadership's first entry. If two nodes claim a group, the higher index
    /// wins.
    pub leader_epoch: u64,
    /// How many entries each voter is behind, if that is known.
    pub lags: Vec<(NodeId, Option<u64>)>,
}

#[derive(Default)]
pub struct ClusterView {
    pub connections: BTreeMap<NodeId, Arc<PeerConnection>>,
    /// The status of this node and of each connected peer.
    pub statuses: BTreeMap<NodeId, PeerStatus>,
    leaders: [Option<LeaderRef>; GroupId::COUNT],
}

/// The target of a request. If any field changes, earlier requests may have been lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LeaderRef {
    pub node: NodeId,
    leader_epoch: u64,
    connection_serial: Option<u64>,
}

impl ClusterView {
    pub fn is_reachable(&self, node: NodeId) -> bool {
        self.statuses.contains_key(&node)
    }

    /// Whether `node` is reachable, and its disk works.
    pub fn is_healthy(&self, node: NodeId) -> bool {
        self.statuses.get(&node).is_some_and(|status| status.disk_fault.is_none())
    }

    pub fn get_apply_lag(&self, node: NodeId, group: GroupId) -> u64 {
        self.statuses
            .get(&node)
            .and_then(|status| status.apply_lags.get(&group))
            .map_or(0, |lag| *lag)
    }

    pub fn has_quorum(&self, nodes: impl IntoIterator<Item = NodeId>) -> bool {
        nodes.into_iter().map(|node| if self.is_reachable(node) { 1 } else { -1 }).sum::<i32>() > 0
    }

    pub fn find_leader(&self, owner: Owner) -> Option<LeaderRef> {
        match owner {
            Owner::Group(group) => self.leaders[group.index()],
            Owner::Node(node) => self.is_reachable(node).then(|| self.build_leader_ref(node, 0)),
        }
    }

    fn build_leader_ref(&self, node: NodeId, leader_epoch: u64) -> LeaderRef {
        LeaderRef {
            node,
            leader_epoch,
            connection_serial: self.connections.get(&node).map(|connection| connection.serial),
        }
    }

    fn find_latest_claim(&self, group: GroupId) -> Option<LeaderRef> {
        let claims = self.statuses.iter();
        let claims = claims.filter_map(|(&node, status)| {
            Some((status.leader_claims.get(&group)?.leader_epoch, node))
        });
        claims.max().map(|(leader_epoch, node)| self.build_leader_ref(node, leader_epoch))
    }
}

impl NodeContext {
    /// Updates the view, and notifies the broker of each group whose leader changes.
    pub fn update_view(&self, change: impl FnOnce(&mut ClusterView)) {
        self.view.send_modify(|view| {
            change(view);
            for group in GroupId::iter_all() {
                let leader = view.find_latest_claim(group);
                if std::mem::replace(&mut view.leaders[group.index()], leader) != leader {
                    self.broker_handle.set_leader(group, leader.map(|leader| leader.node));
                }
            }
        });
    }

    /// Updates the status that this node sends to its peers.
    pub fn update_status(&self, change: impl FnOnce(&mut PeerStatus)) {
        self.own_status.send_if_modified(|status| {
            let old = status.clone();
            change(status);
            if *status != old {
                self.update_view(|view| drop(view.statuses.insert(self.id, status.clone())));
            }
            *status != old
        });
    }

    /// Waits until the view satisfies `predicate`.
    pub async fn wait_for_view(&self, predicate: impl FnMut(&ClusterView) -> bool) {
        let _ = self.view.subscribe().wait_for(predicate).await;
    }
}
