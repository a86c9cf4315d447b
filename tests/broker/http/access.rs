//! Every route rejects users below its required access level.

use trivium::Listener;

use super::start_broker;
use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, build_retained, persistent_session};

/// The access level that a route requires, in ascending order. Each level includes the lower ones.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum AccessLevel {
    Nothing,
    Management,
    /// A permissions entry in the vhost, even one that allows nothing.
    Vhost,
    /// The permission for the queue or the exchange.
    Permission,
    Policymaker,
    Monitoring,
    Administrator,
}

/// The first rule applies whose method is the route's or `*`, and whose text occurs in the route's
/// path.
const RULES: &[(&str, &str, AccessLevel)] = &[
    ("*", "/api/user", AccessLevel::Administrator),
    ("*", "permissions", AccessLevel::Administrator),
    ("*", "/api/definitions", AccessLevel::Administrator),
    ("GET", "/api/nodes", AccessLevel::Monitoring),
    ("GET", "/api/cluster-name", AccessLevel::Management),
    ("GET", "/api/cluster", AccessLevel::Monitoring),
    ("GET", "/api/health/checks/storage", AccessLevel::Monitoring),
    ("GET", "/metrics", AccessLevel::Monitoring),
    ("GET", "policies", AccessLevel::Policymaker),
    ("GET", "parameters", AccessLevel::Policymaker),
    ("*", "/api/policies", AccessLevel::Policymaker),
    ("*", "/api/parameters", AccessLevel::Policymaker),
    ("GET", "{queue}/messages", AccessLevel::Permission),
    ("GET", "/api/held/{vhost}/", AccessLevel::Permission),
    ("GET", "{vhost}", AccessLevel::Vhost),
    ("GET", "", AccessLevel::Management),
    // Users can close their own connections, and do not see any others.
    ("*", "/api/connections", AccessLevel::Management),
    ("*", "/api/vhost", AccessLevel::Administrator),
    ("*", "/api/operator-policies", AccessLevel::Administrator),
    ("*", "{vhost}", AccessLevel::Permission),
    ("*", "", AccessLevel::Administrator),
];

const SEGMENTS: &[(&str, &str)] = &[
    ("{vhost}", "%2F"),
    ("{queue}", "q"),
    ("{exchange}", "amq.topic"),
    ("{kind}", "q"),
    ("{destination}", "q"),
    ("{key}", "k"),
    ("{user}", "guest"),
    ("{limit}", "max-connections"),
    ("{client}", "device"),
    ("{topic}", "t"),
    ("{id}", "1-1"),
];

/// Builds a body that `route` can parse, so that no request is rejected as malformed.
fn build_body(route: &str) -> Json {
    match route.rsplit('/').next().unwrap() {
        "move" | "replay" => json!({"destination": "q"}),
        _ => json!({
            "exchange": "amq.topic", "routing_key": "k", "payload": "", "type": "topic",
            "count": 1, "ackmode": "ack_requeue_false", "pattern": "", "definition": {"max-length": 1},
        }),
    }
}

async fn create_resources(broker: &TestBroker) {
    let amqp = AmqpClient::connect(broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "k").await;
    amqp.publish_to_queue("q", &["kept"]).await;
    let mut device =
        MqttClient::connect_and_subscribe(broker, persistent_session("device"), "x", AtLeastOnce)
            .await;
    device.publish(build_retained("t", "kept", AtLeastOnce)).await;
    device.disconnect().await;
}

#[tokio::test]
async fn every_route_rejects_insufficient_access() {
    let (broker, http) = start_broker().await;
    create_resources(&broker).await;
    let users = [
        (AccessLevel::Nothing, HttpClient::unauthenticated(&broker, Listener::Http)),
        (AccessLevel::Nothing, http.as_user("guest", "wrong")),
        (AccessLevel::Nothing, http.with_header("authorization", "Bearer wrong")),
        (AccessLevel::Nothing, http.add_user("untagged", "", Some(".*")).await),
        (AccessLevel::Management, http.add_user("outsider", "management", None).await),
        (AccessLevel::Vhost, http.add_user("powerless", "management", Some("^$")).await),
        (AccessLevel::Permission, http.add_user("member", "management", Some(".*")).await),
        (AccessLevel::Policymaker, http.add_user("policymaker", "policymaker", Some(".*")).await),
        (
            AccessLevel::Monitoring,
            http.add_user("monitor", "monitoring,policymaker", Some(".*")).await,
        ),
    ];
    let (before, mut failures) = (http.get("definitions").await, Vec::new());
    for (method, route) in trivium_http::list_routes() {
        let applies = |(rule_method, part, _): &&(&str, &str, _)| {
            [method, "*"].contains(rule_method) && route.contains(part)
        };
        let &(.., required_level) = RULES.iter().find(applies).unwrap();
        let path =
            SEGMENTS.iter().fold(route.to_owned(), |path, (name, value)| path.replace(name, value));
        let path = path.replace(['{', '}'], "");
        let body = if matches!(method, "PUT" | "POST") { build_body(route) } else { Json::Null };
        for (level, user) in users.iter().filter(|(level, _)| *level < required_level) {
            let response = user.request(method, &path, body.clone()).await;
            if response.status != 401 {
                failures.push(format!(
                    "{method} {route} with {level:?}: {} {}",
                    response.status, response.text
                ));
            }
        }
        if method == "GET" && !route.contains("trace") {
            let authorized = users
                .iter()
                .find(|(level, _)| *level == required_level)
                .map_or(&http, |(_, user)| user);
            assert_ne!(
                authorized.get_status(method, &path).await,
                401,
                "{route} with {required_level:?}"
            );
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    assert_eq!(http.get("definitions").await, before);
    assert_eq!(http.get("queues/%2F/q").await["messages"], 1);
}

#[tokio::test]
async fn a_user_sees_only_its_own_vhosts_and_connections() {
    let (broker, http) = start_broker().await;
    http.put("vhosts/secret", Json::Null).await;
    http.put("queues/secret/q", Json::Null).await;
    let guest_amqp = AmqpClient::connect(&broker).await;
    let user = http.add_user("u", "management", Some(".*")).await;
    assert_eq!(user.get_field_values("vhosts", "name").await, json!(["/"]));
    for list in ["queues", "bindings", "connections", "channels"] {
        assert_eq!(user.get(list).await, json!([]), "{list}");
    }
    let expected = json!({"object_totals": {"queues": 0}, "node": null, "discards": null});
    assert_json_contains(&user.get("overview").await, expected);

    guest_amqp.declare_queue("shared", table! {}).await;
    let _consumer = guest_amqp.consume("shared", 1).await;
    assert_eq!(user.get("consumers").await, json!([]));
    assert_eq!(user.get("consumers/%2F").await, json!([]));

    let monitor = http.add_user("m", "monitoring", None).await;
    assert_json_contains(&monitor.get("consumers").await, json!([{"queue": {"name": "shared"}}]));
    assert_eq!(monitor.get_field_values("queues", "vhost").await, json!(["/", "secret"]));
    let name = monitor.get("connections").await[0]["name"].clone();
    let path = format!("connections/{}", encode_path_segment(name.as_str().unwrap()));
    assert_eq!(
        [user.get_status("DELETE", &path).await, monitor.get_status("DELETE", &path).await],
        [404, 401]
    );
    assert_eq!(monitor.get_status("DELETE", "queues/secret/q").await, 401);
}
