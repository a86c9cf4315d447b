//! All routes that require authentication. The only others are the login and the UI's files.

use axum::http::Method;

use crate::context::{Reply, RequestContext};
use crate::error::Result;
use crate::peers::report_route;
use crate::resources::*;
use crate::sampling::History;
use crate::{definitions, metrics};

pub type Handler = fn(&RequestContext) -> Result<Reply>;

const GET: Method = Method::GET;
const PUT: Method = Method::PUT;
const POST: Method = Method::POST;
const DELETE: Method = Method::DELETE;

/// Yields the method and the pattern of each authenticated route. Variable segments are in braces.
pub fn list_routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    ROUTES.iter().map(|(method, path, _)| (method.as_str(), *path))
}

/// The peer-only routes, one for each report type.
pub const REPORT_ROUTES: &[(&str, Handler)] = &[
    report_route::<nodes::NodeDescription>(),
    report_route::<nodes::HealthReport>(),
    report_route::<History>(),
    report_route::<vhosts::VhostHistories>(),
    report_route::<queue_stats::QueueReports>(),
    report_route::<exchanges::ExchangeReport>(),
];

#[rustfmt::skip]
pub const ROUTES: &[(Method, &str, Handler)] = &[
    (GET, "/api/overview", overview::get_overview),
    (GET, "/api/version", overview::get_version),
    (GET, "/api/whoami", users::get_current_user),
    (GET, "/api/auth/hash_password/{password}", users::hash_password),
    (GET, "/api/cluster-name", parameters::get_cluster_name),
    (PUT, "/api/cluster-name", parameters::put_cluster_name),
    (GET, "/api/nodes", nodes::list_nodes),
    (GET, "/api/nodes/{node}", nodes::get_node),
    (GET, "/api/nodes/{node}/memory", memory::get_bytes),
    (GET, "/api/nodes/{node}/memory/relative", memory::get_percentages),
    (GET, "/api/nodes/{node}/disk-usage", disk_usage::get_node_usage),
    (PUT, "/api/nodes/{node}/limits", nodes::set_limits),
    (POST, "/api/nodes/{node}/stop", nodes::stop_node),
    (POST, "/api/nodes/{node}/drain", cluster::drain_node),
    (POST, "/api/nodes/{node}/revive", cluster::revive_node),
    (DELETE, "/api/nodes/{node}", cluster::remove_node),
    (GET, "/api/disk-usage", disk_usage::get_local_usage),
    (GET, "/api/cluster", cluster::get_cluster),
    (GET, "/api/feature-flags", features::list_flags),
    (PUT, "/api/feature-flags/{name}/enable", features::enable_flag),
    (GET, "/api/deprecated-features", features::list_empty),
    (GET, "/api/deprecated-features/used", features::list_empty),
    (GET, "/api/extensions", features::list_empty),

    (GET, "/api/aliveness-test/{vhost}", health::check_aliveness),
    (GET, "/api/health/checks/alarms", health::check_alarms),
    (GET, "/api/health/checks/local-alarms", health::check_local_alarms),
    (GET, "/api/health/checks/certificate-expiration/{within}/{unit}", health::check_certificate_expiration),
    (GET, "/api/health/checks/port-listener/{port}", health::check_port_listener),
    (GET, "/api/health/checks/protocol-listener/{protocols}", health::check_protocol_listener),
    (GET, "/api/health/checks/below-node-connection-limit", health::check_connection_capacity),
    (GET, "/api/health/checks/ready-to-serve-clients", health::check_connection_capacity),
    (GET, "/api/health/checks/is-in-service", health::check_in_service),
    (GET, "/api/health/checks/storage", health::check_storage),
    (GET, "/api/health/checks/virtual-hosts", health::check_running),
    (GET, "/api/health/checks/node-is-quorum-critical", health::check_quorum_critical),
    (GET, "/api/health/checks/metadata-store/initialized", health::check_running),
    (GET, "/api/health/checks/metadata-store/initialized/with-data", health::check_running),
    (GET, "/api/health/checks/reached-target-cluster-size", health::check_running),
    (GET, "/api/health/checks/quorum-queues-without-elected-leaders/all-vhosts", quorum::check_leaders),
    (GET, "/api/health/checks/quorum-queues-without-elected-leaders/all-vhosts/pattern/{pattern}", quorum::check_leaders),
    (GET, "/api/health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}", quorum::check_leaders),
    (GET, "/api/health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}/pattern/{pattern}", quorum::check_leaders),
    (GET, "/api/healthchecks/node", health::check_running),
    (GET, "/api/healthchecks/node/{node}", nodes::check_health),

    (GET, "/api/connections", connections::list_connections),
    (GET, "/api/connections/{connection}", connections::get_connection),
    (DELETE, "/api/connections/{connection}", connections::close_connection),
    (GET, "/api/connections/{connection}/channels", connections::list_connection_channels),
    (GET, "/api/connections/username/{user}", connections::list_connections),
    (DELETE, "/api/connections/username/{user}", connections::close_user_connections),
    (GET, "/api/channels", connections::list_channels),
    (GET, "/api/channels/{channel}", connections::get_channel),
    (GET, "/api/consumers", connections::list_consumers),
    (GET, "/api/consumers/{vhost}", connections::list_consumers),

    (GET, "/api/exchanges", exchanges::list_exchanges),
    (GET, "/api/exchanges/{vhost}", exchanges::list_exchanges),
    (GET, "/api/exchanges/{vhost}/{exchange}", exchanges::get_exchange),
    (PUT, "/api/exchanges/{vhost}/{exchange}", exchanges::put_exchange),
    (DELETE, "/api/exchanges/{vhost}/{exchange}", exchanges::delete_exchange),
    (GET, "/api/exchanges/{vhost}/{exchange}/bindings/source", bindings::list_from_exchange),
    (GET, "/api/exchanges/{vhost}/{exchange}/bindings/destination", bindings::list_to_exchange),
    (POST, "/api/exchanges/{vhost}/{exchange}/publish", messages::publish_to_exchange),

    (GET, "/api/queues", queues::list_queues),
    (GET, "/api/queues/detailed", queues::list_queues),
    (GET, "/api/queues/{vhost}", queues::list_queues),
    (GET, "/api/queues/{vhost}/{queue}", queues::get_queue),
    (PUT, "/api/queues/{vhost}/{queue}", queues::put_queue),
    (DELETE, "/api/queues/{vhost}/{queue}", queues::delete_queue),
    (DELETE, "/api/queues/{vhost}/{queue}/contents", queues::purge_queue),
    (GET, "/api/queues/{vhost}/{queue}/bindings", bindings::list_to_queue),
    (POST, "/api/queues/{vhost}/{queue}/get", messages::get_messages),
    (GET, "/api/queues/quorum/{vhost}/{queue}/status", quorum::get_status),

    (GET, "/api/bindings", bindings::list_bindings),
    (GET, "/api/bindings/{vhost}", bindings::list_bindings),
    (GET, "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}", bindings::list_between),
    (POST, "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}", bindings::create_binding),
    (GET, "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}", bindings::get_binding),
    (DELETE, "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}", bindings::delete_binding),

    (GET, "/api/vhosts", vhosts::list_vhosts),
    (GET, "/api/vhosts/{vhost}", vhosts::get_vhost),
    (PUT, "/api/vhosts/{vhost}", vhosts::put_vhost),
    (DELETE, "/api/vhosts/{vhost}", vhosts::delete_vhost),
    (POST, "/api/vhosts/{vhost}/deletion/protection", vhosts::set_deletion_protection),
    (DELETE, "/api/vhosts/{vhost}/deletion/protection", vhosts::set_deletion_protection),
    (GET, "/api/vhosts/{vhost}/connections", connections::list_connections),
    (GET, "/api/vhosts/{vhost}/channels", connections::list_channels),
    (GET, "/api/vhosts/{vhost}/permissions", permissions::list_permissions),
    (GET, "/api/vhosts/{vhost}/topic-permissions", permissions::list_topic_permissions),
    (GET, "/api/vhost-limits", quotas::list_vhost_limits),
    (GET, "/api/vhost-limits/{vhost}", quotas::list_vhost_limits),
    (PUT, "/api/vhost-limits/{vhost}/{limit}", quotas::put_limit),
    (DELETE, "/api/vhost-limits/{vhost}/{limit}", quotas::delete_limit),

    (GET, "/api/users", users::list_users),
    (GET, "/api/users/without-permissions", users::list_without_permissions),
    (POST, "/api/users/bulk-delete", users::delete_users),
    (GET, "/api/users/{user}", users::get_user),
    (PUT, "/api/users/{user}", users::put_user),
    (DELETE, "/api/users/{user}", users::delete_user),
    (POST, "/api/users/{user}/authenticate", users::authenticate_user),
    (GET, "/api/users/{user}/permissions", permissions::list_permissions),
    (GET, "/api/users/{user}/topic-permissions", permissions::list_topic_permissions),
    (GET, "/api/user-limits", quotas::list_user_limits),
    (GET, "/api/user-limits/{user}", quotas::list_user_limits),
    (PUT, "/api/user-limits/{user}/{limit}", quotas::put_limit),
    (DELETE, "/api/user-limits/{user}/{limit}", quotas::delete_limit),
    (GET, "/api/permissions", permissions::list_permissions),
    (GET, "/api/permissions/{vhost}/{user}", permissions::get_permissions),
    (PUT, "/api/permissions/{vhost}/{user}", permissions::put_permissions),
    (DELETE, "/api/permissions/{vhost}/{user}", permissions::delete_permissions),
    (GET, "/api/topic-permissions", permissions::list_topic_permissions),
    (GET, "/api/topic-permissions/{vhost}/{user}", permissions::list_topic_permissions),
    (PUT, "/api/topic-permissions/{vhost}/{user}", permissions::put_topic_permissions),
    (DELETE, "/api/topic-permissions/{vhost}/{user}", permissions::delete_topic_permissions),
    (GET, "/api/topic-permissions/{vhost}/{user}/{exchange}", permissions::list_topic_permissions),
    (DELETE, "/api/topic-permissions/{vhost}/{user}/{exchange}", permissions::delete_topic_permissions),

    (GET, "/api/policies", policies::list_policies),
    (GET, "/api/policies/{vhost}", policies::list_policies),
    (GET, "/api/policies/{vhost}/{name}", policies::get_policy),
    (PUT, "/api/policies/{vhost}/{name}", policies::put_policy),
    (DELETE, "/api/policies/{vhost}/{name}", policies::delete_policy),
    (GET, "/api/operator-policies", policies::list_policies),
    (GET, "/api/operator-policies/{vhost}", policies::list_policies),
    (GET, "/api/operator-policies/{vhost}/{name}", policies::get_policy),
    (PUT, "/api/operator-policies/{vhost}/{name}", policies::put_policy),
    (DELETE, "/api/operator-policies/{vhost}/{name}", policies::delete_policy),

    (GET, "/api/global-parameters", parameters::list_global_parameters),
    (GET, "/api/global-parameters/{name}", parameters::get_global_parameter),
    (PUT, "/api/global-parameters/{name}", parameters::put_global_parameter),
    (DELETE, "/api/global-parameters/{name}", parameters::delete_global_parameter),
    (GET, "/api/parameters", parameters::list_parameters),
    (GET, "/api/parameters/{component}", parameters::list_parameters),
    (GET, "/api/parameters/{component}/{vhost}", parameters::list_parameters),
    (GET, "/api/parameters/{component}/{vhost}/{name}", parameters::get_parameter),
    (PUT, "/api/parameters/{component}/{vhost}/{name}", parameters::put_parameter),
    (DELETE, "/api/parameters/{component}/{vhost}/{name}", parameters::delete_parameter),
    (GET, "/api/definitions", definitions::export_definitions),
    (POST, "/api/definitions", definitions::import_definitions),
    (GET, "/api/definitions/{vhost}", definitions::export_definitions),
    (POST, "/api/definitions/{vhost}", definitions::import_definitions),

    (GET, "/api/held", held::get_summary),
    (GET, "/api/held/{vhost}", held::get_summary),
    (GET, "/api/held/{vhost}/{exchange}", held::list_messages),
    (DELETE, "/api/held/{vhost}/{exchange}", held::cancel_messages),
    (DELETE, "/api/held/{vhost}/{exchange}/{id}", held::cancel_messages),
    (POST, "/api/held/{vhost}/{exchange}/release", held::release_messages),
    (POST, "/api/held/{vhost}/{exchange}/{id}/release", held::release_messages),

    (GET, "/api/mqtt/sessions", mqtt::list_sessions),
    (GET, "/api/mqtt/sessions/{vhost}", mqtt::list_sessions),
    (GET, "/api/mqtt/sessions/{vhost}/{client}", mqtt::get_session),
    (DELETE, "/api/mqtt/sessions/{vhost}/{client}", mqtt::delete_session),
    (GET, "/api/mqtt/retained/{vhost}", mqtt::list_retained),
    (DELETE, "/api/mqtt/retained/{vhost}/{topic}", mqtt::delete_retained),

    (POST, "/api/publish/{vhost}", addresses::publish),
    (POST, "/api/explain/{vhost}", addresses::explain_route),
    (GET, "/api/queues/{vhost}/{queue}/messages", browsing::browse_messages),
    (POST, "/api/queues/{vhost}/{queue}/move", browsing::move_messages),
    (POST, "/api/queues/{vhost}/{queue}/replay", browsing::replay_messages),
    (GET, "/api/trace/{vhost}", trace::stream_trace),

    (GET, "/metrics", metrics::get_aggregated),
    (GET, "/metrics/per-object", metrics::get_per_object),
];
