//! The cluster's status and administration for operators.

use std::sync::Arc;

use trivium_broker::admin::{
    ClusterAdmin, ClusterNode, ClusterStatus, GroupStatus, NodeAction, NodeRole,
};
use trivium_broker::cluster::{GroupId, NodeId, Owner, Responder, Response};

use crate::cluster::NodeContext;
use crate::forwarder::BatchItem;
use crate::membership::{ClusterMembership, MembershipCommand};
use crate::view::ClusterView;

pub struct AdminHandle(pub Arc<NodeContext>);

impl ClusterAdmin for AdminHandle {
    fn get_status(&self) -> ClusterStatus {
        let membership = self.0.membership.borrow().clone();
        let view = self.0.view.borrow();
        let get_name = |id| membership.nodes.get(&id).map(|node| node.name.clone());
        let mut nodes = Vec::from_iter(membership.nodes.iter().map(|(&id, node)| ClusterNode {
            id,
            name: node.name.clone(),
            address: node.address.clone(),
            role: node.role,
            is_running: view.is_reachable(id) && (node.incarnation.is_some() || id == self.0.id),
            has_alarm: view.statuses.get(&id).is_some_and(|status| status.has_alarm),
            is_down: node.incarnation.is_none(),
            fault: describe_fault(&view, &membership, id),
        }));
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let build_status = |group| {
            let placement = membership.placement(group);
            let leader = view.find_leader(Owner::Group(group)).map(|leader| leader.node);
            let claim = leader.and_then(|node| view.statuses.get(&node)?.leader_claims.get(&group));
            let get_lag = |id| {
                Some(
                    claim?.lags.iter().find(|(node, _)| *node == id)?.1?
                        + view.get_apply_lag(id, group),
                )
            };
            let replicas =
                placement.replicas.iter().filter_map(|&id| Some((get_name(id)?, get_lag(id))));
            let mut replicas = Vec::from_iter(replicas);
            replicas.sort();
            let preferred_leader = placement.desired_voters.first().copied();
            let preferred_leader =
                preferred_leader.filter(|&node| membership.is_up(node) && view.is_healthy(node));
            let is_moving = !placement.is_converged
                || (preferred_leader.is_some() && preferred_leader != leader);
            GroupStatus { group, leader: leader.and_then(get_name), replicas, is_moving }
        };
        let groups = GroupId::iter_all().map(build_status).collect();
        ClusterStatus { nodes, groups, has_majority: !self.0.is_isolated() }
    }

    fn manage_node(&self, node: &str, action: NodeAction, responder: Responder) {
        if action == NodeAction::Drain
            && let Err(reason) = self.check_drain(node)
        {
            return responder.send(Response::from_rejection(&reason));
        }
        let item = BatchItem::Membership(MembershipCommand::Admin(node.into(), action));
        self.0.submit_item(Owner::Group(GroupId::CATALOG), item, responder);
    }

    fn get_node_name(&self, node: NodeId) -> Option<String> {
        self.0.get_node_name(node)
    }
}

impl AdminHandle {
    /// Rejects a drain of the member `name` that would leave one working copy of the data.
    fn check_drain(&self, name: &str) -> Result<(), String> {
        let nodes = self.get_status().nodes;
        let (drained, others): (Vec<_>, Vec<_>) = nodes
            .iter()
            .filter(|node| node.role == NodeRole::Member)
            .partition(|node| node.name == name);
        let view = self.0.view.borrow();
        let healthy_count =
            others.iter().filter(|node| node.is_running && view.is_healthy(node.id)).count();
        if drained.is_empty() || others.is_empty() || healthy_count > 1 {
            return Ok(());
        }
        Err(format!(
            "draining '{name}' would leave the data on {healthy_count} running node(s), and one more \
             failure would lose it. Start or add a node first, or force the drain"
        ))
    }
}

/// Describes why clients should avoid `node`. A fault that the other nodes share is not reported,
/// since a load balancer would then have no node left.
fn describe_fault(
    view: &ClusterView,
    membership: &ClusterMembership,
    node: NodeId,
) -> Option<String> {
    let status = view.statuses.get(&node)?;
    let healthy_count = view.statuses.keys().filter(|&&node| view.is_healthy(node)).count();
    let disk_fault = status.disk_fault.clone().filter(|_| healthy_count > view.statuses.len() / 2);
    let has_alternative = view.statuses.values().any(|status| status.relayed_peers.is_empty());
    disk_fault.or_else(|| {
        let peer =
            membership.nodes.get(status.relayed_peers.first().filter(|_| has_alternative)?)?;
        Some(format!("it reaches '{}' only through another node", peer.name))
    })
}
