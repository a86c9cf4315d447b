//! Behaviour that depends on the queue type, as in RabbitMQ: policies, redeclaration and
//! priorities.

use lapin::options::QueueDeclareOptions;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::http::*;

/// Starts a broker with the durable queues `classic` and `quorum`, each of that type.
async fn start_with_both_types() -> (TestBroker, AmqpClient, HttpClient) {
    let broker = TestBroker::start().await;
    let (amqp, http) = (AmqpClient::connect(&broker).await, HttpClient::as_guest(&broker));
    amqp.declare_queue("classic", table! {}).await;
    amqp.declare_queue("quorum", table! { "x-queue-type" => "quorum" }).await;
    (broker, amqp, http)
}

#[tokio::test]
async fn a_policy_with_a_key_of_another_queue_type_is_skipped() {
    let (_broker, _amqp, http) = start_with_both_types().await;
    let fallback = json!({"pattern": ".*", "definition": {"dead-letter-exchange": "failed"}});
    http.put("policies/%2F/low", fallback).await;
    for (definition, apply_to, expected) in [
        (json!({"max-age": "7D", "max-length-bytes": 10}), "all", ["low", "low"]),
        (json!({"delivery-limit": 1}), "queues", ["low", "high"]),
        (json!({"delivery-limit": 1}), "classic_queues", ["high", "low"]),
        (json!({"ha-mode": "all", "message-ttl": 1}), "queues", ["high", "low"]),
        (json!({"ha-mode": "all", "message-ttl": 1}), "quorum_queues", ["low", "high"]),
        (json!({"federation-upstream-set": "all"}), "queues", ["high", "high"]),
    ] {
        let policy =
            json!({"pattern": ".*", "priority": 1, "apply-to": apply_to, "definition": definition});
        http.put("policies/%2F/high", policy.clone()).await;
        assert_eq!(http.get_field_values("queues", "policy").await, json!(expected), "{policy}");
    }
}

#[tokio::test]
async fn a_retention_policy_for_streams_truncates_no_queue() {
    let (_broker, amqp, http) = start_with_both_types().await;
    let definition = json!({"max-age": "7D", "max-length-bytes": 1});
    http.put("policies/%2F/retention", json!({"pattern": ".*", "definition": definition})).await;
    for queue in ["classic", "quorum"] {
        amqp.publish_to_queue(queue, &["a", "b", "c"]).await;
        assert_eq!(amqp.drain_queue(queue).await, ["a", "b", "c"]);
    }
}

#[tokio::test]
async fn a_redeclaration_compares_only_the_arguments_of_the_queue_type() {
    let (_broker, amqp, _http) = start_with_both_types().await;
    amqp.declare_queue("timed", table! { "x-consumer-timeout" => 60_000 }).await;
    for (queue, arguments, is_accepted) in [
        ("timed", table! {}, true),
        ("timed", table! { "x-consumer-timeout" => 0 }, true),
        ("classic", table! { "x-consumer-timeout" => 1000 }, true),
        ("classic", table! { "x-delivery-limit" => 3 }, true),
        ("classic", table! { "x-queue-type" => "undefined" }, true),
        ("classic", table! { "x-max-priority" => 3 }, false),
        ("classic", table! { "x-queue-type" => "quorum" }, false),
        ("quorum", table! { "x-queue-type" => "quorum", "x-queue-mode" => "lazy" }, true),
        ("quorum", table! { "x-queue-type" => "quorum", "x-max-priority" => 3 }, true),
        ("quorum", table! { "x-queue-type" => "quorum", "x-delivery-limit" => 3 }, false),
    ] {
        let (channel, options) = (amqp.open_channel().await, QueueDeclareOptions::durable());
        let result = channel.queue_declare(queue.into(), options, arguments.clone()).await;
        assert_eq!(result.is_ok(), is_accepted, "{queue} {arguments:?}");
    }
}

#[tokio::test]
async fn a_quorum_queue_delivers_priorities_above_4_first() {
    let (broker, amqp, _http) = start_with_both_types().await;
    for queue in ["classic", "quorum"] {
        for priority in [0, 4, 1, 5, 9] {
            let properties = persistent_properties().with_priority(priority);
            amqp.publish("", queue, priority.to_string(), properties).await;
        }
    }
    let broker = broker.restart().await;
    let amqp = AmqpClient::connect(&broker).await;
    assert_eq!(amqp.drain_queue("classic").await, ["0", "4", "1", "5", "9"]);
    assert_eq!(amqp.drain_queue("quorum").await, ["5", "9", "0", "4", "1"]);
}
