//! Health checks: 200 or 503.

use axum::http::StatusCode;
use serde_json::{Value as Json, json};
use trivium_broker::admin::{NodeRole, QuarantinedQueue, StorageErrors};

use super::cluster;
use super::nodes::HealthReport;
use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::peers::NodeReport;
use crate::protocols::normalize_listener_name;

pub fn check_alarms(context: &RequestContext) -> Result<Reply> {
    check_no_alarms(&HealthReport::gather_all(context)?)
}

pub fn check_local_alarms(context: &RequestContext) -> Result<Reply> {
    check_no_alarms(&[HealthReport::collect(context)?])
}

fn check_no_alarms(reports: &[HealthReport]) -> Result<Reply> {
    let alarms = Vec::from_iter(reports.iter().flat_map(HealthReport::list_alarms));
    build_health_reply(alarms.is_empty(), "There are alarms in effect", json!({"alarms": alarms}))
}

/// Tells a load balancer whether to send clients to this node.
pub fn check_in_service(context: &RequestContext) -> Result<Reply> {
    let node_id = context.admin.broker().node_id();
    let mut nodes = context.cluster().into_iter().flat_map(|cluster| &cluster.nodes);
    let reason = nodes.find(|node| Some(node.id) == node_id).and_then(|node| match node.role {
        NodeRole::Drained | NodeRole::Leaving => Some("it is drained"),
        NodeRole::Member | NodeRole::Gateway => node.fault.as_deref(),
    });
    match reason {
        Some(reason) => build_out_of_service_reply(reason),
        None => check_running(context),
    }
}

fn build_out_of_service_reply(reason: &str) -> Result<Reply> {
    build_health_reply(false, &format!("The node is out of service: {reason}"), json!({}))
}

/// Serves several of RabbitMQ's checks, since no component of a node can fail independently.
pub fn check_running(context: &RequestContext) -> Result<Reply> {
    if let Some(reason) = context.admin.get_out_of_service_reason() {
        return build_out_of_service_reply(&reason);
    }
    if !context.has_majority() {
        return build_health_reply(
            false,
            "The node cannot reach a majority of the cluster",
            json!({}),
        );
    }
    // In a cluster a sync waits for other nodes, whose health is not the subject of this check.
    let can_write = || context.cluster().is_some() || context.admin.sync().is_ok();
    build_health_reply(
        !context.admin.broker().is_stopping() && can_write(),
        "The node is stopping",
        json!({}),
    )
}

/// Fails while this node stores data that it has found to be unreadable.
pub fn check_storage(context: &RequestContext) -> Result<Reply> {
    let StorageErrors { queues, compaction_errors } = context.admin.get_storage_errors()?;
    let is_healthy = queues.is_empty() && compaction_errors.is_empty();
    let queues = queues.into_iter().map(|QuarantinedQueue { vhost, name, error }| {
        json!({"vhost": vhost, "name": name, "problem": error})
    });
    let details =
        json!({"queues": Json::from_iter(queues), "compaction_errors": compaction_errors});
    build_health_reply(is_healthy, "Stored messages cannot be read", details)
}

/// Fails if a group would lose its quorum without this node. A one-node cluster passes.
pub fn check_quorum_critical(context: &RequestContext) -> Result<Reply> {
    let cluster = context.cluster().filter(|cluster| cluster.nodes.len() > 1);
    let groups = cluster
        .into_iter()
        .flat_map(|status| cluster::find_dependent_groups(status, context.node_name()));
    let groups = Vec::from_iter(groups.map(|group| group.group.index()));
    if groups.is_empty() || !context.has_majority() {
        return check_running(context);
    }
    let reason = "There are shards that would lose their majority if this node were stopped";
    build_health_reply(false, reason, json!({"groups": groups}))
}

pub fn check_aliveness(context: &RequestContext) -> Result<Reply> {
    context.admin.vhost(context.vhost())?;
    check_running(context)
}

pub fn check_connection_capacity(context: &RequestContext) -> Result<Reply> {
    match (context.shared.server.has_connection_capacity)() {
        true => check_in_service(context),
        false => build_health_reply(
            false,
            "The file descriptor limit allows no further connection",
            json!({}),
        ),
    }
}

pub fn check_port_listener(context: &RequestContext) -> Result<Reply> {
    let port: u16 =
        context.get_segment("port").parse().map_err(|_| ApiError::bad_request("Invalid port"))?;
    let ports =
        Vec::from_iter(context.shared.server.listeners.iter().map(|(_, address)| address.port()));
    match ports.contains(&port) {
        true => build_health_reply(true, "", json!({"port": port})),
        false => build_health_reply(
            false,
            "No active listener",
            json!({"missing": port, "ports": ports}),
        ),
    }
}

pub fn check_protocol_listener(context: &RequestContext) -> Result<Reply> {
    let protocols = Vec::from_iter(context.shared.server.listeners.iter().map(|&(name, _)| name));
    let requested = context.get_segment("protocols").to_lowercase().replace(['-', '_'], "");
    let missing = Vec::from_iter(requested.split(',').filter(|name| {
        let name = normalize_listener_name(name.trim());
        !protocols.iter().any(|protocol| protocol.replace('-', "") == name)
    }));
    let details = json!({"protocols": protocols, "missing": missing});
    build_health_reply(missing.is_empty(), "No active listener", details)
}

pub fn check_certificate_expiration(context: &RequestContext) -> Result<Reply> {
    let count: u16 = context
        .get_segment("within")
        .parse()
        .map_err(|_| ApiError::bad_request("Invalid count"))?;
    let days = match context.get_segment("unit") {
        "days" => 1,
        "weeks" => 7,
        "months" => 30,
        "years" => 365,
        unit => {
            return Err(ApiError::bad_request(format_args!(
                "the unit is one of days, weeks, months and years, not '{unit}'"
            )));
        }
    };
    let expiry_threshold_s = (context.admin.broker().settings().clock.get_wall_time().0 / 1000)
        as i64
        + i64::from(count) * days * 86_400;
    match (context.shared.server.certificate_expiry)()
        .filter(|&expiry| expiry <= expiry_threshold_s)
    {
        Some(expiry) => {
            let expired = json!([{"node": context.node_name(), "expires": expiry * 1000}]);
            build_health_reply(false, "Certificates expiring", json!({"expired": expired}))
        }
        None => build_health_reply(true, "", json!({})),
    }
}

fn build_health_reply(is_healthy: bool, reason: &str, mut details: Json) -> Result<Reply> {
    if is_healthy {
        details["status"] = "ok".into();
        details
            .as_object_mut()
            .expect("the status field was set above")
            .retain(|_, value| *value != json!([]));
        return Reply::json(details);
    }
    (details["status"], details["reason"]) = ("failed".into(), reason.into());
    Reply::from_response(build_json_response(StatusCode::SERVICE_UNAVAILABLE, details.to_string()))
}
