//! The Raft state of queues, in the routes that RabbitMQ has for quorum queues.

use axum::http::StatusCode;
use serde_json::{Value as Json, json};
use trivium_broker::Pattern;
use trivium_broker::admin::{GroupStatus, QueueView};

use super::{cluster, queues};
use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::Result;

/// The group that replicates `queue`. `None` on a single node, and for a transient queue.
fn find_group<'a>(context: &'a RequestContext, queue: &QueueView) -> Option<&'a GroupStatus> {
    context.cluster()?.groups.get(queue.node()?.shard?.index())
}

/// Lists the replicas of a queue. An unreplicated queue has only its own node.
pub fn get_status(context: &RequestContext) -> Result<Reply> {
    let queue = queues::find_queue(context)?;
    let describe = |node: &str, state: &str, lag: Option<u64>| json!({"Node Name": node, "Raft State": state, "Membership": "voter", "Lag": lag});
    let (Some(cluster), Some(group)) = (context.cluster(), find_group(context, &queue)) else {
        return context.run_on_owner(queue.node(), || {
            Reply::json([describe(context.node_name(), "leader", Some(0))])
        });
    };
    Reply::json(Json::from_iter(group.replicas.iter().map(|(node, lag)| {
        let state = if !cluster::is_running(cluster, node) {
            "nodedown"
        } else if group.leader.as_ref() == Some(node) {
            "leader"
        } else {
            "follower"
        };
        describe(node, state, *lag)
    })))
}

/// Fails if a replicated queue of the path's vhost and pattern has no running leader.
pub fn check_leaders(context: &RequestContext) -> Result<Reply> {
    let mut queues = context.admin.queues(context.find_segment("vhost"))?;
    let pattern = Pattern::new(context.find_segment("pattern").unwrap_or_default())?;
    let is_running =
        |node: &String| context.cluster().is_some_and(|status| cluster::is_running(status, node));
    let has_leader = |group: &GroupStatus| {
        context.has_majority() && group.leader.as_ref().is_some_and(is_running)
    };
    queues.retain(|queue| {
        find_group(context, queue).is_some_and(|group| !has_leader(group))
            && pattern.matches(queue.name())
    });
    if queues.is_empty() {
        return Reply::json(json!({"status": "ok"}));
    }
    let describe = |queue: &QueueView| json!({"name": queue.name(), "virtual_host": queue.vhost()});
    let body = json!({
        "status": "failed",
        "reason": "There are queues without an elected leader",
        "queues": Json::from_iter(queues.iter().map(describe)),
    });
    Reply::from_response(build_json_response(StatusCode::SERVICE_UNAVAILABLE, body.to_string()))
}
