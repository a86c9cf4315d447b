//! Connections, channels and consumers, and the rates of their messages.

use lapin::options::QueueDeclareOptions;
use trivium::Listener;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, clean_session};
use crate::harness::stomp::StompClient;
use crate::harness::wait_until;

#[tokio::test]
async fn every_protocol_is_listed_and_can_be_closed() {
    let (broker, http) = start_broker().await;
    let _amqp = AmqpClient::connect(&broker).await;
    let mut mqtt =
        MqttClient::connect_and_subscribe(&broker, clean_session("device"), "t", AtLeastOnce).await;
    let stomp = StompClient::connect(&broker, Listener::WebStomp).await;
    let connections = http.get("connections?sort=protocol").await;
    let expected = json!([
        {"protocol": "AMQP 0-9-1", "user": "guest", "vhost": "/", "channels": 1, "state": "running"},
        {"protocol": "MQTT 5-0", "client_properties": {"client_id": "device"}},
        {"protocol": "Web STOMP 1-2", "peer_host": "127.0.0.1", "ssl": false},
    ]);
    assert_json_contains(&connections, expected);

    let path =
        format!("connections/{}", encode_path_segment(connections[2]["name"].as_str().unwrap()));
    assert_eq!(http.get(&path).await["name"], connections[2]["name"]);
    http.with_header("x-reason", "time to go").delete(&path).await;
    assert!(stomp.read_error().await.text().contains("time to go"));
    http.delete("connections/username/guest").await;
    mqtt.read_disconnect_reason().await;
    wait_until("all connections to close", async || http.get("connections").await == json!([]))
        .await;
    assert_eq!(http.get_status("DELETE", &path).await, 404);
}

#[tokio::test]
async fn a_consumer_is_listed_under_its_queue_and_its_channel() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    amqp.queue_declare("q".into(), exclusive, table! {}).await.unwrap();
    let mut consumer = amqp.consume("q", 7).await;
    amqp.publish_to_queue("q", &["a"]).await;
    receive_delivery(&mut consumer).await;

    assert_eq!(http.get_field_values("consumers", "consumer_timeout").await, json!([0]));
    let policy = json!({"pattern": "q", "definition": {"consumer-timeout": 90_000}});
    http.put("policies/%2F/p", policy).await;
    assert_eq!(http.get_field_values("consumers", "consumer_timeout").await, json!([90_000]));

    let channel = &http.get("channels").await[0];
    assert_json_contains(
        channel,
        json!({"confirm": true, "consumer_count": 1, "messages_unacknowledged": 1}),
    );
    let expected = json!([{
        "consumer_tag": consumer.tag().as_str(), "queue": {"name": "q", "vhost": "/"}, "active": true,
        "prefetch_count": 7, "ack_required": true, "channel_details": {"name": channel["name"]},
    }]);
    assert_json_contains(&http.get("consumers/%2F").await, expected.clone());
    let path = format!("channels/{}", encode_path_segment(channel["name"].as_str().unwrap()));
    assert_json_contains(&http.get(&path).await["consumer_details"], expected.clone());
    let owned =
        json!({"consumer_details": expected, "owner_pid_details": channel["connection_details"]});
    assert_json_contains(&http.get("queues/%2F/q").await, owned);
}

#[tokio::test]
async fn traffic_has_rates_everywhere_and_a_history_in_the_overview() {
    let (broker, http) = start_broker().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    for (path, counter) in [
        ("queues/%2F/q", "/message_stats/publish"),
        ("queues/%2F/q", "/messages_ready"),
        ("exchanges/%2F/amq.default", "/message_stats/publish_in"),
        ("connections", "/0/message_stats/publish"),
        ("channels", "/0/message_stats/publish"),
        ("vhosts/%2F", "/message_stats/publish"),
        ("overview", "/protocols/amqp/message_stats/publish"),
    ] {
        wait_until(path, async || {
            amqp.publish_to_queue("q", &["x"]).await;
            let response = http.get(path).await;
            response.pointer(&format!("{counter}_details/rate")).unwrap().as_f64().unwrap() > 0.0
        })
        .await;
    }
    let overview = http.get("overview?lengths_age=600&lengths_incr=1").await;
    let samples = collect_field(&overview["queue_totals"]["messages_details"]["samples"], "sample");
    let samples = samples.as_array().unwrap();
    assert!(samples[0].as_u64() > samples.last().unwrap().as_u64(), "{samples:?}");
    assert_eq!(overview["message_stats"]["publish_details"].get("samples"), None);
    assert_eq!(overview["queue_totals"]["messages"], amqp.get_ready_count("q").await.unwrap());
}
