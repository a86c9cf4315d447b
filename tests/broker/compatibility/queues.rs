//! The fixtures' messages, deadlines and plugin state, through AMQP.

use lapin::BasicProperties;

use super::{DELAY_MS, Manifest};
use crate::harness::amqp::*;
use crate::harness::wait_until;

/// Consumes `queue`, which must hold exactly the numbers below `count`, in order.
async fn assert_numbers(amqp: &AmqpClient, queue: &str, count: usize) {
    let bodies = receive_bodies(&mut amqp.consume(queue, 0).await, count).await;
    assert!(bodies.into_iter().eq((0..count).map(|number| number.to_string())), "{queue}");
    assert_eq!(amqp.get_ready_count(queue).await, Some(0), "{queue}");
}

async fn wait_for_count(amqp: &AmqpClient, queue: &str, expected: u32) {
    let description = format!("{expected} ready messages in {queue}");
    wait_until(&description, async || amqp.get_ready_count(queue).await == Some(expected)).await;
}

fn build_keyed_properties(key: &str) -> BasicProperties {
    persistent_properties().with_headers(table! { "x-deduplication-header" => key })
}

pub async fn verify_messages(amqp: &AmqpClient) {
    assert_numbers(amqp, "packed", 80).await;
    assert_numbers(amqp, "paged", 4200).await;
    assert_eq!(amqp.drain_queue("priority").await, ["high", "high again", "middle", "low"]);
    assert_eq!(amqp.drain_queue("purged").await, ["after"]);

    let delivery = amqp.get_message("properties").await.unwrap();
    let expected = persistent_properties()
        .with_content_type("text/plain".into())
        .with_correlation_id("correlation".into())
        .with_reply_to("replies".into())
        .with_message_id("id".into())
        .with_timestamp(1_577_836_800)
        .with_headers(table! { "text" => "value", "flag" => true });
    assert_eq!((&*get_body_text(&delivery), &delivery.properties), ("body", &expected));

    let delivery = amqp.get_message("counted").await.unwrap();
    assert_eq!(get_body_text(&delivery), "returned");
    assert_eq!(get_header(&delivery, "x-delivery-count"), Some(&3.into_amqp_value()));
    let delivery = amqp.get_message("unacknowledged").await.unwrap();
    assert_eq!((&*get_body_text(&delivery), delivery.redelivered), ("in flight", true));
}

pub async fn verify_plugin_state(amqp: &AmqpClient, manifest: &Manifest) {
    for (key, body) in [("permanent", "duplicate"), ("expiring", "duplicate"), ("new", "new")] {
        amqp.publish("deduplicating", "", body, build_keyed_properties(key)).await;
    }
    wait_for_count(amqp, "deduplicated", 3).await;
    assert_eq!(amqp.drain_queue("deduplicated").await, ["original", "original", "new"]);

    for (queue, keys) in &manifest.hashed_keys {
        assert!(!keys.is_empty(), "the fixture has no keys for {queue}");
        for key in keys {
            amqp.publish("hashing", key, key, persistent_properties()).await;
        }
        assert_eq!(&amqp.drain_queue(queue).await, keys);
    }
}

pub async fn verify_before_deadlines(amqp: &AmqpClient) {
    for queue in ["retry", "shelved", "released", "wills", "dead-lettering"] {
        assert_eq!(amqp.get_ready_count(queue).await, Some(0), "{queue}");
    }
    assert_eq!(amqp.get_ready_count("queue-ttl").await, Some(1));
    assert_eq!(amqp.get_ready_count("message-ttl").await, Some(2));
    // The pending dead letter gets a route at its next attempt.
    amqp.declare_exchange("missing", "fanout", table! {}).await;
    amqp.declare_bound_queue("dead-letters", "missing", "").await;
}

pub async fn verify_after_deadlines(amqp: &AmqpClient) {
    wait_for_count(amqp, "queue-ttl", 0).await;
    wait_for_count(amqp, "shelved", 1100).await;
    assert_numbers(amqp, "shelved", 1100).await;
    for (queue, body) in
        [("message-ttl", "permanent"), ("retry", "waiting"), ("dead-letters", "rejected")]
    {
        wait_for_count(amqp, queue, 1).await;
        assert_eq!(amqp.drain_queue(queue).await, [body]);
    }
    let delivery = receive_delivery(&mut amqp.consume("released", 0).await).await;
    assert_eq!(get_body_text(&delivery), "held");
    assert_eq!(get_header(&delivery, "x-delay"), Some(&(-(DELAY_MS as i64)).into_amqp_value()));

    for key in ["permanent", "expiring"] {
        amqp.publish("deduplicating", "", key, build_keyed_properties(key)).await;
    }
    assert_eq!(receive_bodies(&mut amqp.consume("deduplicated", 0).await, 1).await, ["expiring"]);
}

pub async fn verify_wills(amqp: &AmqpClient) {
    let mut wills = receive_bodies(&mut amqp.consume("wills", 0).await, 2).await;
    wills.sort();
    assert_eq!(wills, ["offline", "online"]);
}
