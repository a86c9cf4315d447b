//! The cluster: each group's replicas and leader, and draining, reviving and removing nodes.

use serde_json::{Value as Json, json};
use trivium_broker::Tag;
use trivium_broker::admin::{ClusterNode, ClusterStatus, GroupStatus, NodeAction, NodeRole};
use trivium_broker::cluster::GroupId;

use super::parameters;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};

/// A replica that has more entries than this to apply could not take over at once.
const HEALTHY_LAG_MAX: u64 = 1000;

/// Contacts no other node, so it responds immediately even if they are down.
pub fn get_cluster(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Monitoring)?;
    context.reply_with_object(|out| {
        out.put("name", parameters::read_cluster_name(context));
        out.put("node", context.node_name());
        out.put("clustered", context.cluster().is_some());
        out.put("has_majority", context.has_majority());
        let Some(cluster) = context.cluster() else { return };
        let find_group_indexes = |predicate: fn(&GroupStatus) -> bool| {
            let groups = cluster.groups.iter().filter(|group| predicate(group));
            Vec::from_iter(groups.map(|group| group.group.index()))
        };
        out.put("shards", GroupId::SHARDS);
        out.put("leaderless", find_group_indexes(|group| group.leader.is_none()));
        out.put("moving", find_group_indexes(|group| group.is_moving));
        out.put(
            "lag",
            cluster.nodes.iter().filter_map(|node| NodeLoad::compute(cluster, node).lag).max(),
        );
        out.put(
            "nodes",
            Json::from_iter(cluster.nodes.iter().map(|node| describe_node(context, cluster, node))),
        );
        out.put("groups", Json::from_iter(cluster.groups.iter().map(describe_group)));
    })
}

pub fn drain_node(context: &RequestContext) -> Result<Reply> {
    let is_forced = context.get_query_param("force") == Some("true");
    apply_node_action(context, if is_forced { NodeAction::ForceDrain } else { NodeAction::Drain })
}

pub fn revive_node(context: &RequestContext) -> Result<Reply> {
    apply_node_action(context, NodeAction::Revive)
}

pub fn remove_node(context: &RequestContext) -> Result<Reply> {
    apply_node_action(context, NodeAction::Forget)
}

fn apply_node_action(context: &RequestContext, action: NodeAction) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    let name = context.get_segment("node");
    match (context.cluster().map(|cluster| find_node(cluster, name).map(|node| node.role)), action)
    {
        (Some(None), _) => return Err(ApiError::not_found()),
        (Some(Some(NodeRole::Leaving)), NodeAction::Forget) => {}
        (Some(Some(NodeRole::Leaving)), _) => {
            return Err(ApiError::bad_request(format_args!("'{name}' is being removed")));
        }
        _ => context.admin.manage_node(name, action)?,
    }
    tracing::info!(
        user = context.admin.user().name(),
        node = name,
        ?action,
        "node action requested"
    );
    Reply::no_content()
}

/// Finds the node `name`. A node and its replacement share a name for a while; this returns the
/// replacement.
pub fn find_node<'a>(cluster: &'a ClusterStatus, name: &str) -> Option<&'a ClusterNode> {
    let nodes = cluster.nodes.iter().filter(|node| node.name == name);
    nodes.min_by_key(|node| node.role == NodeRole::Leaving)
}

/// A node's share of the Raft groups.
#[derive(Default)]
pub struct NodeLoad {
    pub shards_led: usize,
    pub replica_count: usize,
    /// The maximum known lag of the node's replicas, in log entries.
    pub lag: Option<u64>,
}

impl NodeLoad {
    pub fn compute(cluster: &ClusterStatus, node: &ClusterNode) -> Self {
        let shards = cluster.groups.iter().filter(|group| group.group != GroupId::CATALOG);
        let is_on_node = |(name, _): &&(String, _)| *name == node.name;
        let replicas =
            cluster.groups.iter().filter_map(|group| group.replicas.iter().find(is_on_node));
        Self {
            shards_led: shards
                .clone()
                .filter(|group| group.leader.as_ref() == Some(&node.name))
                .count(),
            replica_count: shards
                .filter_map(|group| group.replicas.iter().find(is_on_node))
                .count(),
            lag: replicas.filter_map(|&(_, lag)| lag).max(),
        }
    }
}

/// Describes `node` from the cluster status, without contacting it.
pub fn describe_node(
    context: &RequestContext,
    cluster: &ClusterStatus,
    node: &ClusterNode,
) -> Json {
    let NodeLoad { shards_led, replica_count, lag } = NodeLoad::compute(cluster, node);
    let role = match node.role {
        NodeRole::Member => "member",
        NodeRole::Gateway => "gateway",
        NodeRole::Drained => "drained",
        NodeRole::Leaving => "leaving",
    };
    json!({
        "name": node.name,
        "type": if node.role == NodeRole::Gateway { "ram" } else { "disc" },
        "running": node.is_running || Some(node.id) == context.admin.broker().node_id(),
        "being_drained": matches!(node.role, NodeRole::Drained | NodeRole::Leaving),
        "role": role,
        "address": node.address,
        "alarm": node.has_alarm,
        "fault": node.fault,
        "shards_led": shards_led,
        "shards_held": replica_count,
        "lag": lag,
    })
}

fn describe_group(group: &GroupStatus) -> Json {
    let replicas = group.replicas.iter().map(|(node, lag)| json!({"node": node, "lag": lag}));
    json!({
        "number": group.group.index(),
        "kind": if group.group == GroupId::CATALOG { "catalog" } else { "shard" },
        "leader": group.leader,
        "moving": group.is_moving,
        "replicas": Json::from_iter(replicas),
    })
}

pub fn is_running(cluster: &ClusterStatus, name: &str) -> bool {
    find_node(cluster, name).is_some_and(|node| node.is_running)
}

/// Returns the groups that would lose their quorum without the node `name`.
pub fn find_dependent_groups<'a>(cluster: &'a ClusterStatus, name: &str) -> Vec<&'a GroupStatus> {
    let depends = |group: &&GroupStatus| {
        let others = group.replicas.iter().filter(|(other, _)| other != name);
        // A replica with unknown lag has not responded to its leader yet.
        let healthy = others.clone().filter(|(replica, lag)| {
            lag.is_some_and(|lag| lag <= HEALTHY_LAG_MAX) && is_running(cluster, replica)
        });
        others.count() < group.replicas.len() && healthy.count() <= group.replicas.len() / 2
    };
    cluster.groups.iter().filter(depends).collect()
}
