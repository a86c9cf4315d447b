//! The effect of policies and operator policies on existing queues and exchanges.

use crate::harness::amqp::*;
use crate::harness::http::*;

async fn put_policy(http: &HttpClient, path: &str, priority: i64, definition: Json) -> u16 {
    http.put(path, json!({"pattern": "^q$", "priority": priority, "definition": definition})).await
}

#[tokio::test]
async fn a_length_limit_trims_a_backlog_and_the_smallest_limit_applies() {
    let (broker, amqp) = start_with_queue(table! { "x-max-length" => 4 }).await;
    let http = HttpClient::as_guest(&broker);
    amqp.publish_to_queue("q", &["a", "b", "c", "d"]).await;
    assert_eq!(put_policy(&http, "policies/%2F/p", 0, json!({"max-length": 9})).await, 201);
    assert_eq!(amqp.get_ready_count("q").await, Some(4));
    assert_eq!(put_policy(&http, "policies/%2F/p", 0, json!({"max-length": 3})).await, 204);
    assert_eq!(amqp.get_ready_count("q").await, Some(3));
    put_policy(&http, "operator-policies/%2F/o", 0, json!({"max-length": 2})).await;
    let expected = json!({
        "messages": 2, "policy": "p", "operator_policy": "o",
        "effective_policy_definition": {"max-length": 2},
    });
    assert_json_contains(&http.get("queues/%2F/q").await, expected);

    http.delete("operator-policies/%2F/o").await;
    http.delete("policies/%2F/p").await;
    amqp.publish_to_queue("q", &["e", "f"]).await;
    assert_eq!(amqp.drain_queue("q").await, ["c", "d", "e", "f"]);
    assert_eq!(http.get_status("DELETE", "policies/%2F/p").await, 404);
}

#[tokio::test]
async fn a_shorter_ttl_applies_only_to_new_messages() {
    let (broker, amqp) = start_with_queue(table! { "x-message-ttl" => 60_000 }).await;
    amqp.publish_to_queue("q", &["old"]).await;
    put_policy(&HttpClient::as_guest(&broker), "policies/%2F/p", 0, json!({"message-ttl": 1000}))
        .await;
    amqp.publish_to_queue("q", &["new"]).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(2));
    broker.advance_clock(1001);
    assert_eq!(amqp.drain_queue("q").await, ["old"]);
}

#[tokio::test]
async fn a_shorter_ttl_applies_behind_a_requeued_message() {
    let (broker, amqp) = start_with_queue(table! { "x-message-ttl" => 60_000 }).await;
    amqp.publish_to_queue("q", &["old"]).await;
    let old = amqp.get_message("q").await.unwrap();
    put_policy(&HttpClient::as_guest(&broker), "policies/%2F/p", 0, json!({"message-ttl": 1000}))
        .await;
    amqp.publish_to_queue("q", &["new"]).await;
    requeue(&old).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(2));
    broker.advance_clock(1001);
    assert_eq!(amqp.get_ready_count("q").await, Some(1));
    assert_eq!(amqp.drain_queue("q").await, ["old"]);
}

#[tokio::test]
async fn a_policy_sets_and_removes_an_alternate_exchange() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let http = HttpClient::as_guest(&broker);
    amqp.declare_exchange("x", "direct", table! {}).await;
    amqp.bind_queue("q", "amq.fanout", "", table! {}).await;
    let definition = json!({"alternate-exchange": "amq.fanout"});
    let policy = json!({"pattern": "^[xq]$", "apply-to": "exchanges", "definition": definition});
    http.put("policies/%2F/p", policy.clone()).await;
    assert_json_contains(&http.get("policies/%2F/p").await, policy);
    assert_eq!(http.get("exchanges/%2F/x").await["policy"], "p");
    assert_eq!(http.get("queues/%2F/q").await["policy"], Json::Null);
    amqp.publish("x", "k", "caught", persistent_properties()).await;
    http.delete("policies/%2F/p").await;
    amqp.publish("x", "k", "lost", persistent_properties()).await;
    assert_eq!(amqp.drain_queue("q").await, ["caught"]);
}

#[tokio::test]
async fn policies_are_ranked_by_priority_then_name_also_after_a_restart() {
    let (broker, _amqp) = start_with_queue(table! {}).await;
    let http = HttpClient::as_guest(&broker);
    for (name, priority, length) in [("c", 5, 3), ("b", 5, 2), ("a", 1, 1)] {
        put_policy(&http, &format!("policies/%2F/{name}"), priority, json!({"max-length": length}))
            .await;
    }
    assert_eq!(http.get("queues/%2F/q").await["policy"], "b");
    let broker = broker.restart().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    assert_eq!(amqp.drain_queue("q").await, ["b", "c"]);
    assert_eq!(
        HttpClient::as_guest(&broker).get_field_values("policies", "name").await,
        json!(["a", "b", "c"])
    );
}

#[tokio::test]
async fn an_invalid_policy_is_rejected() {
    let (_broker, http) = super::start_broker().await;
    for (policy, reason) in [
        (json!({"pattern": "", "definition": {"max-lenght": 1}}), "max-lenght"),
        (json!({"pattern": "", "definition": {"max-length": -1}}), "at least 0"),
        (json!({"pattern": "(", "definition": {"max-length": 1}}), "regular expression"),
        (json!({"pattern": "", "definition": {"max-length": 1}, "apply-to": "x"}), "apply-to"),
        (json!({"definition": {"max-length": 1}}), "pattern"),
    ] {
        assert!(
            http.expect_bad_request("PUT", "policies/%2F/p", policy).await.contains(reason),
            "{reason}"
        );
    }
    assert_eq!(http.get("policies").await, json!([]));
}
