//! Publishing and getting.

use lapin::types::AMQPValue;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::{TestBroker, wait_until};

const PUBLISH: &str = "exchanges/%2F/amq.default/publish";

async fn get_messages(http: &HttpClient, count: u32, ackmode: &str) -> Json {
    http.post("queues/%2F/q/get", json!({"count": count, "ackmode": ackmode, "encoding": "auto"}))
        .await
}

#[tokio::test]
async fn a_message_keeps_its_properties_and_its_bytes() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    let properties = json!({
        "content_type": "a/b", "delivery_mode": 2, "priority": 3, "type": "t", "timestamp": 7,
        "user_id": "guest", "headers": {"n": 1, "list": ["é"]},
    });
    let message = json!({
        "routing_key": "q", "payload": "/wA=", "payload_encoding": "base64", "properties": properties,
    });
    assert_eq!(http.post(PUBLISH, message.clone()).await, json!({"routed": true}));
    assert_json_contains(&get_messages(&http, 5, "ack_requeue_true").await, json!([message]));
    let delivery = amqp.get_message("q").await.unwrap();
    assert_eq!((&delivery.data[..], delivery.redelivered), (&[0xff, 0][..], true));
    assert_eq!(get_header(&delivery, "n"), Some(&AMQPValue::LongLongInt(1)));

    let unroutable = json!({"routing_key": "nowhere", "payload": ""});
    assert_eq!(http.post(PUBLISH, unroutable).await, json!({"routed": false}));
    for properties in
        [json!({"user_id": "other"}), json!({"priority": 256}), json!({"type": "t".repeat(256)})]
    {
        http.expect_bad_request(
            "POST",
            PUBLISH,
            json!({"routing_key": "q", "payload": "", "properties": properties}),
        )
        .await;
    }
}

#[tokio::test]
async fn ackmode_determines_how_fetched_messages_are_settled() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    amqp.declare_queue("q", table! { "x-dead-letter-exchange" => "amq.fanout" }).await;
    amqp.publish_to_queue("q", &["a", "b", "éé"]).await;
    assert_eq!(
        collect_field(&get_messages(&http, 2, "reject_requeue_true").await, "message_count"),
        json!([2, 1])
    );
    assert_eq!(
        collect_field(&get_messages(&http, 1, "ack_requeue_false").await, "payload"),
        json!(["a"])
    );
    assert_eq!(
        collect_field(&get_messages(&http, 1, "reject_requeue_false").await, "payload"),
        json!(["b"])
    );
    wait_until("the dead letter", async || amqp.get_ready_count("dead").await == Some(1)).await;
    let truncating_request = json!({"count": "1", "ackmode": "ack_requeue_false", "truncate": 3});
    let expected = json!([{"payload": "é", "payload_encoding": "string", "payload_bytes": 4}]);
    assert_json_contains(&http.post("queues/%2F/q/get", truncating_request).await, expected);
    assert_eq!(get_messages(&http, 1, "ack_requeue_false").await, json!([]));
}

#[tokio::test]
async fn get_returns_messages_that_are_only_on_disk() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a", "b"]).await;
    let broker: TestBroker = broker.restart().await;
    let messages = get_messages(&HttpClient::as_guest(&broker), 9, "ack_requeue_false").await;
    assert_eq!(collect_field(&messages, "payload"), json!(["a", "b"]));
}

#[tokio::test]
async fn a_publish_to_a_full_queue_is_rejected() {
    let (broker, _amqp) =
        start_with_queue(table! { "x-max-length" => 0, "x-overflow" => "reject-publish" }).await;
    let message = json!({"routing_key": "q", "payload": "x"});
    assert!(
        HttpClient::as_guest(&broker)
            .expect_bad_request("POST", PUBLISH, message)
            .await
            .contains("queue limits")
    );
}

#[tokio::test]
async fn a_get_fetches_at_most_64_mib_even_when_truncating() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &[&*"x".repeat(16 << 20); 5]).await;
    let request = json!({"count": 9, "ackmode": "ack_requeue_false", "truncate": 1});
    let messages = HttpClient::as_guest(&broker).post("queues/%2F/q/get", request).await;
    assert_eq!(collect_field(&messages, "message_count"), json!([4, 3, 2, 1]));
}

#[tokio::test]
async fn a_requeueing_get_does_not_count_as_a_delivery_attempt() {
    let (broker, amqp) = start_with_queue(table! {
        "x-delivery-limit" => 1, "x-delayed-retry-type" => "all", "x-delayed-retry-min" => 600_000
    })
    .await;
    amqp.publish_to_queue("q", &["a"]).await;
    for ackmode in ["ack_requeue_true", "reject_requeue_true"].repeat(3) {
        assert_eq!(
            collect_field(
                &get_messages(&HttpClient::as_guest(&broker), 1, ackmode).await,
                "payload"
            ),
            json!(["a"])
        );
    }
    assert_eq!(get_header(&amqp.get_message("q").await.unwrap(), "x-delivery-count"), None);
}
