//! The fixtures' users, vhosts, parameters, policies, exchanges and bindings.

use super::Fixture;
use crate::harness::amqp::*;
use crate::harness::http::{HttpClient, assert_json_contains, json};
use crate::harness::wait_until;

const SECTIONS: [&str; 10] = [
    "users",
    "vhosts",
    "permissions",
    "topic_permissions",
    "parameters",
    "global_parameters",
    "policies",
    "queues",
    "exchanges",
    "bindings",
];

/// Call this before any login, since a login may upgrade a password hash.
pub async fn verify_export(fixture: &Fixture) {
    let http = HttpClient::as_guest(fixture);
    let is_deleted = async || http.get_status("GET", "queues/%2F/transient").await == 404;
    wait_until("the deletion of the transient queue", is_deleted).await;
    let export = http.get("definitions").await;
    for section in SECTIONS {
        let expected = &fixture.manifest.definitions[section];
        assert!(!expected.as_array().unwrap().is_empty(), "the fixture has no {section}");
        assert_json_contains(&export[section], expected.clone());
    }
    assert_json_contains(&http.get("vhosts/tenant").await, json!({"tracing": true}));
}

pub async fn verify_users(fixture: &Fixture) {
    for name in ["argon2", "plain", "sha256", "sha512", "md5"] {
        let amqp = AmqpClient::log_in(fixture, name, name, "tenant").await.unwrap();
        let declared = amqp.queue_declare("foreign".into(), Default::default(), table! {}).await;
        assert_eq!(expect_amqp_error(declared).0, 403, "{name}");
    }
    assert!(AmqpClient::log_in(fixture, "passwordless", "", "tenant").await.is_err());
    let amqp = AmqpClient::log_in(fixture, "plain", "plain", "tenant").await.unwrap();
    assert!(
        amqp.publish("amq.topic", "plain.a", "allowed", persistent_properties()).await.is_ack()
    );
    assert_eq!(amqp.publish_expecting_error("amq.topic", persistent_properties()).await.0, 403);
}

pub async fn verify_routing(amqp: &AmqpClient) {
    let red = persistent_properties().with_headers(table! { "colour" => "red" });
    amqp.publish("source", "orders.new", "red", red).await;
    amqp.publish("source", "other", "other", persistent_properties()).await;
    assert_eq!(amqp.drain_queue("matched").await, ["red"]);
    assert_eq!(amqp.drain_queue("unmatched").await, ["other"]);
    assert_eq!(amqp.get_ready_count("deleted").await, None);

    // The operator policy sets the length limit, and the user policy the dead-letter exchange.
    amqp.publish_to_queue("limited", &["newest"]).await;
    assert_eq!(receive_bodies(&mut amqp.consume("overflow", 0).await, 1).await, ["oldest"]);
    assert_eq!(amqp.drain_queue("limited").await, ["newest"]);
}
