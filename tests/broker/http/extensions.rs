//! Trivium's API extensions: delayed and retained messages, sessions, browsing, explaining and
//! tracing.

use trivium::Listener;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{
    self, AtLeastOnce, MqttClient, build_publish, clean_session, persistent_session,
};
use crate::harness::stomp::StompClient;
use crate::harness::wait_until;

#[tokio::test]
async fn held_messages_are_listed_cancelled_and_released() {
    let (broker, http) = start_broker().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "t", AtLeastOnce).await;
    for (seconds, payload) in [(900, "c"), (700, "a"), (800, "b")] {
        let topic = format!("$delayed/{seconds}/t");
        http.post("publish/%2F", json!({"mqtt_topic": topic, "payload": payload})).await;
    }
    assert_json_contains(
        &http.get("held").await,
        json!([{"exchange": "amq.topic", "messages": 3, "bytes": 3}]),
    );
    assert_eq!(http.get_status("DELETE", "held/%2F/amq.topic/").await, 404);
    let page = http.get("held/%2F/amq.topic?count=2").await;
    assert_json_contains(&page, json!({"total": 3, "items": [{"payload": "a"}, {"payload": "b"}]}));
    let next_page =
        http.get(&format!("held/%2F/amq.topic?after={}", page["next"].as_str().unwrap())).await;
    assert_json_contains(
        &next_page,
        json!({"next": null, "items": [{"payload": "c", "routing_key": "t"}]}),
    );

    let first = format!("held/%2F/amq.topic/{}", page["items"][0]["id"].as_str().unwrap());
    assert_eq!(http.delete(&first).await.json(), json!({"messages": 1}));
    assert_eq!(http.get_status("POST", &format!("{first}/release")).await, 404);
    assert_eq!(http.post("held/%2F/amq.topic/release", Json::Null).await, json!({"messages": 2}));
    assert_eq!(
        mqtt::get_payload_texts(&[device.receive().await, device.receive().await]),
        ["b", "c"]
    );
}

#[tokio::test]
async fn a_session_is_listed_and_ended() {
    let (broker, http) = start_broker().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("a/b"), "t/+", AtLeastOnce)
            .await;
    let expected = json!([{
        "vhost": "/", "name": "a/b", "connected": true, "messages": 0, "expiry_interval": 3600,
        "queue": "mqtt-subscription-a/b", "subscriptions": [{"filter": "t/+", "qos": 1}],
    }]);
    assert_eq!(http.get("mqtt/sessions").await, expected);
    http.delete("mqtt/sessions/%2F/a%2Fb").await;
    device.read_disconnect_reason().await;
    wait_until("the session queue's deletion", async || http.get("queues").await == json!([]))
        .await;
    assert_eq!(http.get_status("DELETE", "mqtt/sessions/%2F/a%2Fb").await, 404);
}

#[tokio::test]
async fn retained_messages_are_set_paged_and_deleted() {
    let (broker, http) = start_broker().await;
    for topic in ["a/1", "a/2.5", "b"] {
        http.post("publish/%2F", json!({"mqtt_topic": topic, "payload": topic, "retain": true}))
            .await;
    }
    let page = http.get("mqtt/retained/%2F?filter=a/%2B&count=1").await;
    assert_json_contains(
        &page,
        json!({"next": "a/1", "items": [{"topic": "a/1", "expires": null}]}),
    );
    let page = http.get("mqtt/retained/%2F?filter=a/%2B&count=1&after=a/1").await;
    assert_json_contains(&page, json!({"next": null, "items": [{"topic": "a/2.5"}]}));
    http.delete("mqtt/retained/%2F/a%2F1").await;
    http.post("publish/%2F", json!({"mqtt_topic": "b", "payload": "", "retain": true})).await;
    let received = MqttClient::connect_and_subscribe(&broker, clean_session(""), "#", AtLeastOnce)
        .await
        .drain()
        .await;
    assert_eq!(mqtt::get_payload_texts(&received), ["a/2.5"]);
    http.expect_bad_request(
        "POST",
        "publish/%2F",
        json!({"exchange": "", "payload": "x", "retain": true}),
    )
    .await;
}

#[tokio::test]
async fn explain_and_publish_accept_an_address_of_any_protocol() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "a.*").await;
    let mut stomp = StompClient::connect(&broker, Listener::Stomp).await;
    let step =
        json!({"source": "amq.topic", "destination": "q", "kind": "binding", "routing_key": "a.*"});
    for mut address in [
        json!({"exchange": "amq.topic", "routing_key": "a.b"}),
        json!({"mqtt_topic": "a/b"}),
        json!({"stomp_destination": "/topic/a.b"}),
    ] {
        let expected = json!({"routing_key": "a.b", "queues": ["q"], "steps": [step], "hidden": 0});
        assert_json_contains(&http.post("explain/%2F", address.clone()).await, expected);
        address["payload"] = "x".into();
        assert_eq!(http.post("publish/%2F", address).await, json!({"routed": true}));
    }
    stomp.subscribe("/amq/queue/q", "").await;
    assert_eq!(stomp.receive_pending_bodies().await, ["x", "x", "x"]);
    let later = http.post("explain/%2F", json!({"mqtt_topic": "$delayed/5/a/b"})).await;
    assert_json_contains(&later, json!({"queues": [], "outcomes": [{"outcome": "held"}]}));
    http.expect_bad_request("POST", "explain/%2F", json!({"mqtt_topic": "a", "exchange": "x"}))
        .await;
}

#[tokio::test]
async fn dead_letters_are_browsed_replayed_and_moved() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    amqp.declare_queue("q", table! { "x-dead-letter-exchange" => "amq.fanout" }).await;
    amqp.declare_queue("other", table! {}).await;
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    http.post("queues/%2F/q/get", json!({"count": 3, "ackmode": "reject_requeue_false"})).await;
    wait_until("the dead letters", async || amqp.get_ready_count("dead").await == Some(3)).await;

    let page = http.get("queues/%2F/dead/messages?offset=1&count=1").await;
    assert_json_contains(&page, json!({"total": 3, "items": [{"position": 1, "payload": "b"}]}));
    let replayed =
        http.post("queues/%2F/dead/replay", json!({"ids": [page["items"][0]["id"]]})).await;
    assert_eq!(replayed, json!({"moved": 1, "left": 0, "reason": null}));
    http.expect_bad_request(
        "POST",
        "queues/%2F/dead/move",
        json!({"destination": "other", "cuont": 1}),
    )
    .await;
    http.post("queues/%2F/dead/move", json!({"destination": "other"})).await;
    assert_eq!(amqp.drain_queue("q").await, ["b"]);
    assert_eq!(amqp.drain_queue("other").await, ["a", "c"]);
}

#[tokio::test]
async fn a_move_drops_nothing_from_a_limited_queue_and_reports_an_unknown_id() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let http = HttpClient::as_guest(&broker);
    amqp.declare_queue("short", table! { "x-max-length" => 2 }).await;
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    let result = http.post("queues/%2F/q/move", json!({"destination": "short"})).await;
    assert_json_contains(&result, json!({"moved": 2, "left": 1}));
    assert_eq!(amqp.drain_queue("short").await, ["a", "b"]);
    let result = http.post("queues/%2F/q/move", json!({"destination": "short", "ids": [99]})).await;
    assert_eq!(result, json!({"moved": 0, "left": 1, "reason": "no ready message has the id 99"}));
    assert_eq!(amqp.drain_queue("q").await, ["c"]);
}

#[tokio::test]
async fn bodies_too_large_for_one_write_are_moved_in_order() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_queue("other", table! {}).await;
    let large = "x".repeat(9 << 20);
    let bodies = [&large, "a", &large, "b", &large, "c"];
    amqp.publish_to_queue("q", &bodies).await;
    let moved = HttpClient::as_guest(&broker)
        .post("queues/%2F/q/move", json!({"destination": "other"}))
        .await;
    assert_json_contains(&moved, json!({"moved": 6, "left": 0}));
    assert!(amqp.drain_queue("other").await == bodies);
}

#[tokio::test]
async fn queue_bytes_include_unacknowledged_messages() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["first", "two"]).await;
    let _unacked = amqp.get_message("q").await;
    let expected =
        json!({"message_bytes": 8, "message_bytes_ready": 3, "message_bytes_unacknowledged": 5});
    assert_json_contains(&HttpClient::as_guest(&broker).get("queues/%2F/q").await, expected);
}

#[tokio::test]
async fn a_trace_reports_an_unrepresentable_message() {
    let (broker, http) = start_broker().await;
    let _device =
        MqttClient::connect_and_subscribe(&broker, clean_session("device"), "#", AtLeastOnce).await;
    let mut trace = http.stream_lines("trace/%2F").await;
    assert_eq!(trace.read_line().await, Some(json!({"event": "started"})));
    AmqpClient::connect(&broker)
        .await
        .publish("amq.topic", "no+topic", "", Default::default())
        .await;
    for event in ["published", "delivered"] {
        assert_json_contains(&trace.read_line().await.unwrap(), json!({"event": event}));
    }
    let expected = json!({"event": "discarded", "reason": "unrepresentable", "queue": "mqtt-subscription-device"});
    assert_json_contains(&trace.read_line().await.unwrap(), expected);
}

#[tokio::test]
async fn a_trace_covers_publish_to_ack_and_ends_when_its_user_is_deleted() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "a.*").await;
    let user = http.add_user("u", "management", Some(".*")).await;
    let mut trace = user.stream_lines("trace/%2F?key=a.b&bodies=true").await;
    assert_eq!(trace.read_line().await, Some(json!({"event": "started"})));
    let mut device = MqttClient::connect(&broker, clean_session("device")).await;
    device.publish(build_publish("a/b", "hot", AtLeastOnce)).await;
    ack(&amqp.get_message("q").await.unwrap()).await;

    let published = trace.read_line().await.unwrap();
    let client = json!({"protocol": "mqtt", "client_id": "device"});
    assert_json_contains(
        &published,
        json!({"event": "published", "queues": ["q"], "payload": "hot", "client": client}),
    );
    for event in ["delivered", "acked"] {
        let expected = json!({"event": event, "queue": "q", "trace_id": published["trace_id"]});
        assert_json_contains(&trace.read_line().await.unwrap(), expected);
    }
    http.delete("users/u").await;
    assert_eq!(trace.read_line().await, None);
}
