//! Edge cases in which a confirmed message must not be dropped silently.

use lapin::BasicProperties;
use trivium::broker::DiscardReason;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::mqtt::{
    AtLeastOnce, AtMostOnce, MqttClient, build_publish, get_payload_texts, persistent_session,
};

async fn move_messages(http: &HttpClient, source: &str, destination: &str) -> Json {
    http.post(&format!("queues/%2F/{source}/move"), json!({"destination": destination})).await
}

#[tokio::test]
async fn an_offline_session_keeps_transient_messages_of_other_protocols() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "qos1", AtLeastOnce)
            .await;
    device.subscribe("qos0", Default::default(), 0).await;
    device.disconnect().await;

    let amqp = AmqpClient::connect(&broker).await;
    amqp.publish("amq.topic", "qos1", "default", BasicProperties::default()).await;
    let transient = BasicProperties::default().with_delivery_mode(1);
    amqp.publish("amq.topic", "qos1", "transient", transient).await;
    amqp.publish("amq.topic", "qos0", "subscribed at QoS 0", persistent_properties()).await;
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("qos1", "published at QoS 0", AtMostOnce))
        .await;

    let received = MqttClient::connect(&broker, persistent_session("d")).await.drain().await;
    assert_eq!(get_payload_texts(&received), ["default", "transient"]);
    assert_eq!(broker.get_discard_count(DiscardReason::SlowSubscriber), 2);
}

#[tokio::test]
async fn a_move_delivers_transient_messages_to_a_queue_without_consumers() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let http = HttpClient::as_guest(&broker);
    amqp.declare_queue("bounded", table! { "x-transient-backlog-bytes" => 1000 }).await;
    MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce)
        .await
        .disconnect()
        .await;
    amqp.bind_queue("q", "amq.topic", "elsewhere", table! {}).await;
    amqp.publish("amq.topic", "elsewhere", "moved", BasicProperties::default()).await;

    assert_eq!(move_messages(&http, "q", "bounded").await["moved"], 1);
    assert_eq!(move_messages(&http, "bounded", "mqtt-subscription-d").await["moved"], 1);
    let received = MqttClient::connect(&broker, persistent_session("d")).await.drain().await;
    assert_eq!(get_payload_texts(&received), ["moved"]);
}

#[tokio::test]
async fn a_moved_dead_letter_can_pass_again_through_the_queues_in_its_history() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let expire_into = |queue: &str| {
        table! {
            "x-message-ttl" => 0, "x-dead-letter-exchange" => "",
            "x-dead-letter-routing-key" => queue,
        }
    };
    amqp.declare_queue("first", expire_into("second")).await;
    amqp.declare_queue("second", expire_into("q")).await;
    amqp.declare_queue("loop", expire_into("loop")).await;
    amqp.publish_to_queue("first", &["letter"]).await;

    let http = HttpClient::as_guest(&broker);
    for _ in 0..2 {
        assert_eq!(move_messages(&http, "q", "first").await["moved"], 1);
        assert_eq!(
            (amqp.get_ready_count("q").await, broker.get_discard_count(DiscardReason::Cycle)),
            (Some(1), 0)
        );
    }
    move_messages(&http, "q", "loop").await;
    assert_eq!(
        (amqp.get_ready_count("loop").await, broker.get_discard_count(DiscardReason::Cycle)),
        (Some(0), 1)
    );
}

#[tokio::test]
async fn a_message_whose_queue_is_deleted_after_routing_is_counted() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let channel = amqp.open_channel().await;
    channel.tx_select().await.unwrap();
    let (exchange, key) = ("".into(), "q".into());
    channel
        .basic_publish(exchange, key, Default::default(), b"", persistent_properties())
        .await
        .unwrap();
    channel.basic_qos(1, Default::default()).await.unwrap();
    amqp.queue_delete("q".into(), Default::default()).await.unwrap();
    channel.tx_commit().await.unwrap();
    assert_eq!(broker.get_discard_count(DiscardReason::Purged), 1);
}

#[tokio::test]
async fn a_message_passes_if_either_of_two_deduplicating_exchanges_has_not_seen_it() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_exchange("entry", "topic", table! {}).await;
    amqp.bind_queue("q", "amq.fanout", "", table! {}).await;
    for name in ["left", "right"] {
        amqp.declare_exchange(name, "x-message-deduplication", table! { "x-cache-size" => 10 })
            .await;
        for (destination, source, key) in
            [(name, "entry", name), (name, "entry", "both"), ("amq.fanout", name, "")]
        {
            let (destination, source, key) = (destination.into(), source.into(), key.into());
            amqp.exchange_bind(destination, source, key, Default::default(), table! {})
                .await
                .unwrap();
        }
    }
    for (key, id, expected_count) in [
        ("left", "a", 1),
        ("both", "a", 1),
        ("both", "a", 0),
        ("right", "b", 1),
        ("both", "b", 1),
        ("both", "c", 1),
        ("left", "c", 0),
    ] {
        let properties =
            persistent_properties().with_headers(table! { "x-deduplication-header" => id });
        amqp.publish("entry", key, "", properties).await;
        assert_eq!(amqp.drain_queue("q").await.len(), expected_count, "{key} {id}");
    }
}
