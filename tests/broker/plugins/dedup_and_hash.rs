//! `x-message-deduplication` and `x-consistent-hash`.

use futures_util::future::join_all;
use trivium::Listener;
use trivium::broker::DiscardReason;

use super::{bind_exchanges, with_headers};
use crate::harness::amqp::{AmqpClient, persistent_properties, table};
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, HasListeners, TestBroker};

const DEDUP_HEADER: &str = "x-deduplication-header";

async fn declare_dedup_exchange(broker: &impl HasListeners) -> AmqpClient {
    let amqp = AmqpClient::connect(broker).await;
    amqp.declare_exchange("once", "x-message-deduplication", table! { "x-cache-size" => 1000 })
        .await;
    amqp
}

/// Pipelines one non-mandatory publish for each of `ids`, and returns which were acked.
async fn publish_burst(amqp: &AmqpClient, ids: &[&str]) -> Vec<bool> {
    let publish = |&id: &&str| {
        amqp.basic_publish(
            "once".into(),
            "".into(),
            Default::default(),
            b"",
            with_headers(table! { DEDUP_HEADER => id }),
        )
    };
    let confirms = join_all(ids.iter().map(publish)).await.into_iter().map(Result::unwrap);
    join_all(confirms).await.into_iter().map(|confirm| confirm.unwrap().is_ack()).collect()
}

#[tokio::test]
async fn duplicates_of_any_protocol_are_dropped_only_downstream_of_the_exchange() {
    let broker = TestBroker::start().await;
    let amqp = declare_dedup_exchange(&broker).await;
    amqp.declare_bound_queue("unique", "once", "").await;
    amqp.declare_bound_queue("all", "amq.topic", "#").await;
    bind_exchanges(&amqp, "amq.topic", "once", "#").await;

    amqp.publish("amq.topic", "t", "amqp", with_headers(table! { DEDUP_HEADER => 7 })).await;
    StompClient::connect(&broker, Listener::Stomp)
        .await
        .send_with_receipt(&format!("SEND\ndestination:/topic/t\n{DEDUP_HEADER}:7"), "stomp")
        .await;
    let user_properties = vec![(DEDUP_HEADER.into(), "7".into())];
    let properties = Some(PublishProperties { user_properties, ..Default::default() });
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(Publish { properties, ..build_publish("t", "mqtt", ExactlyOnce) })
        .await;
    assert_eq!(amqp.drain_queue("unique").await, ["amqp"]);
    assert_eq!(amqp.drain_queue("all").await, ["amqp", "stomp", "mqtt"]);
    assert_eq!(broker.get_discard_count(DiscardReason::Duplicate), 2);
}

#[tokio::test]
async fn a_retry_after_a_kill_is_returned_as_a_duplicate() {
    let mut process = BrokerProcess::start(&[]);
    let amqp = declare_dedup_exchange(&process).await;
    amqp.declare_bound_queue("q", "once", "").await;
    amqp.publish("once", "", "first", with_headers(table! { DEDUP_HEADER => "a" })).await;
    process.crash_and_restart();
    let amqp = AmqpClient::connect(&process).await;
    let confirm =
        amqp.publish("once", "", "second", with_headers(table! { DEDUP_HEADER => "a" })).await;
    assert!(confirm.is_ack() && confirm.take_message().is_some());
    assert_eq!(amqp.drain_queue("q").await, ["first"]);
}

#[tokio::test]
async fn the_duplicate_of_a_refused_message_is_refused_too() {
    let broker = TestBroker::start().await;
    let amqp = declare_dedup_exchange(&broker).await;
    amqp.declare_queue("q", table! { "x-max-length" => 1, "x-overflow" => "reject-publish" }).await;
    amqp.bind_queue("q", "once", "", table! {}).await;
    assert_eq!(
        publish_burst(&amqp, &["a", "a", "b", "b", "a"]).await,
        [true, true, false, false, true]
    );
    assert_eq!(amqp.drain_queue("q").await.len(), 1);
    assert_eq!(publish_burst(&amqp, &["b"]).await, [true]);
    assert_eq!(amqp.get_ready_count("q").await, Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_publishers_with_the_same_ids_deliver_each_once() {
    let broker = TestBroker::start().await;
    let amqp = declare_dedup_exchange(&broker).await;
    amqp.declare_bound_queue("q", "once", "").await;
    let ids = Vec::from_iter((0..300).map(|id| id.to_string()));
    let ids = Vec::from_iter(ids.iter().map(String::as_str));
    let publishers = join_all([(); 4].map(|()| AmqpClient::connect(&broker))).await;
    join_all(publishers.iter().map(|publisher| publish_burst(publisher, &ids))).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(300));
}

#[tokio::test]
async fn deduplication_and_delay_can_be_nested_in_either_order() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = AmqpClient::connect(&broker).await;
    for (outer, argument, inner) in [
        ("x-message-deduplication", "x-deduplication-type", "x-delayed-message"),
        ("x-delayed-message", "x-delayed-type", "x-message-deduplication"),
    ] {
        let mut arguments = table! { "x-cache-size" => 9, "x-delayed-type" => "fanout" };
        arguments.insert(argument.into(), lapin::types::AMQPValue::LongString(inner.into()));
        amqp.declare_exchange(outer, outer, arguments).await;
        amqp.declare_bound_queue("q", outer, "").await;
        for body in ["first", "second"] {
            amqp.publish(
                outer,
                "",
                body,
                with_headers(table! { DEDUP_HEADER => "a", "x-delay" => 10 }),
            )
            .await;
        }
        assert_eq!(amqp.get_ready_count("q").await, Some(0));
        broker.advance_clock(11);
        assert_eq!(amqp.drain_queue("q").await, ["first"], "{outer}");
    }
}

#[tokio::test]
async fn a_key_has_the_same_queue_from_each_protocol_and_after_a_restart() {
    let mut broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_exchange("shards", "x-consistent-hash", table! {}).await;
    bind_exchanges(&amqp, "amq.topic", "shards", "#").await;
    for queue in ["a", "b"] {
        amqp.declare_bound_queue(queue, "shards", "1").await;
    }
    let keys = Vec::from_iter((0..20).map(|key| format!("k{key}")));
    for key in &keys {
        amqp.publish("shards", key, key, persistent_properties()).await;
    }
    let keys_in_a = amqp.drain_queue("a").await;
    assert!(
        (3..=17).contains(&keys_in_a.len())
            && keys_in_a.len() + amqp.drain_queue("b").await.len() == 20
    );

    broker = broker.restart().await;
    let (amqp, mut device) =
        (AmqpClient::connect(&broker).await, MqttClient::connect_anonymous(&broker).await);
    let mut browser = StompClient::connect(&broker, Listener::Stomp).await;
    for key in &keys {
        device.publish(build_publish(key, key, AtLeastOnce)).await;
    }
    for key in &keys {
        browser.send(&format!("/exchange/shards/{key}"), key).await;
    }
    assert_eq!(amqp.drain_queue("a").await, [&keys_in_a[..], &keys_in_a].concat());
}
