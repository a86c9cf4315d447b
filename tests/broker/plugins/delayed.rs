//! `x-delayed-message`, and MQTT's `$delayed/`.

use lapin::BasicProperties;
use lapin::types::AMQPValue;
use rumqttc::{AsyncClient, Event, Incoming, MqttOptions};
use trivium::Listener;
use trivium::broker::{DEFAULT_VHOST, DiscardReason};

use super::{bind_exchanges, with_headers};
use crate::harness::amqp::{AmqpClient, get_header, receive_bodies, receive_delivery, table};
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, HasListeners, TestBroker, with_timeout};

async fn declare_delayed_exchange(broker: &impl HasListeners) -> AmqpClient {
    let amqp = AmqpClient::connect(broker).await;
    amqp.declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "topic" })
        .await;
    amqp.declare_bound_queue("q", "later", "#").await;
    amqp
}

async fn publish_delayed(amqp: &AmqpClient, delay_ms: i64, body: &str) {
    let confirm =
        amqp.publish("later", "k", body, with_headers(table! { "x-delay" => delay_ms })).await;
    assert!(
        confirm.is_ack() && confirm.take_message().is_none(),
        "the publish was nacked or returned"
    );
}

#[tokio::test]
async fn each_protocol_can_delay_and_each_can_receive() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = declare_delayed_exchange(&broker).await;
    bind_exchanges(&amqp, "amq.topic", "later", "in.*").await;
    let mut browser = StompClient::connect(&broker, Listener::Stomp).await;
    browser.subscribe("/exchange/later/#", "").await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "k", AtLeastOnce).await;
    bind_exchanges(&amqp, "later", "amq.topic", "k").await;

    for delay_value in
        [AMQPValue::ShortInt(3000), AMQPValue::LongInt(3000), AMQPValue::LongUInt(3000)]
    {
        amqp.publish("later", "k", "amqp", with_headers(table! { "x-delay" => delay_value })).await;
    }
    browser.send_with_receipt("SEND\ndestination:/exchange/later/k\nx-delay:2000", "stomp").await;
    let user_properties = vec![("x-delay".into(), "1000".into())];
    let properties = Some(PublishProperties { user_properties, ..Default::default() });
    device.publish(Publish { properties, ..build_publish("in/k", "mqtt", AtLeastOnce) }).await;

    for (delay_ms, bodies) in
        [(1000, &[][..]), (1, &["mqtt"]), (1000, &["stomp"]), (1000, &["amqp"; 3])]
    {
        broker.advance_clock(delay_ms);
        assert_eq!(amqp.drain_queue("q").await, bodies);
        assert_eq!(browser.receive_pending_bodies().await, bodies);
    }
    assert_eq!(get_payload_texts(&device.drain().await), ["stomp", "amqp", "amqp", "amqp"]);
}

#[tokio::test]
async fn held_messages_survive_a_kill_whatever_their_delivery_mode() {
    let mut process = BrokerProcess::start(&[]);
    let amqp = declare_delayed_exchange(&process).await;
    publish_delayed(&amqp, 3_600_000, "in an hour").await;
    let transient = BasicProperties::default().with_headers(table! { "x-delay" => 1500 });
    assert!(amqp.publish("later", "k", "soon", transient).await.is_ack());
    process.crash_and_restart();

    let amqp = AmqpClient::connect(&process).await;
    let delivery = receive_delivery(&mut amqp.consume("q", 0).await).await;
    assert_eq!((&delivery.data[..], delivery.exchange.as_str()), (&b"soon"[..], "later"));
    assert_eq!(get_header(&delivery, "x-delay"), Some(&AMQPValue::LongLongInt(-1500)));
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

#[tokio::test]
async fn the_alternate_exchange_gets_only_what_is_unroutable_when_due() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = AmqpClient::connect(&broker).await;
    let arguments = table! { "x-delayed-type" => "direct", "alternate-exchange" => "amq.fanout" };
    amqp.declare_exchange("later", "x-delayed-message", arguments).await;
    amqp.declare_bound_queue("rest", "amq.fanout", "").await;
    publish_delayed(&amqp, 10, "unroutable").await;
    publish_delayed(&amqp, 20, "routed").await;
    assert_eq!(amqp.get_ready_count("rest").await, Some(0));
    broker.advance_clock(11);
    amqp.declare_bound_queue("q", "later", "k").await;
    broker.advance_clock(10);
    assert_eq!(
        [amqp.drain_queue("rest").await, amqp.drain_queue("q").await],
        [["unroutable"], ["routed"]]
    );
}

#[tokio::test]
async fn held_messages_can_be_listed_cancelled_and_released_and_are_deleted_with_their_exchange() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = declare_delayed_exchange(&broker).await;
    for (delay_ms, body) in [(300, "c"), (100, "a"), (200, "b")] {
        publish_delayed(&amqp, delay_ms, body).await;
    }
    let admin = broker.server.broker().admin();
    let (exchange, mut held) = (admin.exchange(DEFAULT_VHOST, "later").unwrap(), Vec::new());
    admin
        .list_held(&exchange, None, 10, |id, message| held.push((id, message.parts().body[0])))
        .unwrap();
    assert_eq!(Vec::from_iter(held.iter().map(|(_, body)| *body)), b"abc");
    assert_eq!(admin.cancel_held(&exchange, Some(held[0].0)), Ok(1));
    assert!(admin.cancel_held(&exchange, Some(held[0].0)).is_err());
    assert_eq!(admin.release_held(&exchange, Some(held[2].0)), Ok(1));
    assert_eq!(amqp.drain_queue("q").await, ["c"]);

    drop((admin, exchange));
    amqp.exchange_delete("later".into(), Default::default()).await.unwrap();
    assert_eq!(broker.get_discard_count(DiscardReason::Cancelled), 2);
    let broker = broker.restart().await;
    let amqp = declare_delayed_exchange(&broker).await;
    publish_delayed(&amqp, 500, "new").await;
    broker.advance_clock(1000);
    assert_eq!(amqp.drain_queue("q").await, ["new"]);
}

#[tokio::test]
async fn a_transaction_and_a_dead_letter_can_be_delayed() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = declare_delayed_exchange(&broker).await;
    amqp.declare_queue(
        "brief",
        table! { "x-message-ttl" => 0, "x-dead-letter-exchange" => "later" },
    )
    .await;
    amqp.publish("", "brief", "dead", with_headers(table! { "x-delay" => 20 })).await;
    let transaction = amqp.open_channel().await;
    transaction.tx_select().await.unwrap();
    transaction
        .publish("later", "k", "rolled back", with_headers(table! { "x-delay" => 10 }))
        .await;
    transaction.tx_rollback().await.unwrap();
    transaction.publish("later", "k", "committed", with_headers(table! { "x-delay" => 10 })).await;
    transaction.tx_commit().await.unwrap();
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(21);
    assert_eq!(amqp.drain_queue("q").await, ["committed", "dead"]);
}

#[tokio::test]
async fn a_delayed_topic_is_published_and_retained_when_due() {
    let broker = TestBroker::with_manual_clock().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.publish(build_retained("$delayed/60/lamps/1", "off", AtLeastOnce)).await;
    device.publish(build_publish("$delayed/30/lamps/v1.0", "dim", ExactlyOnce)).await;
    let broker = broker.restart().await;
    let mut early =
        MqttClient::connect_and_subscribe(&broker, clean_session("early"), "#", ExactlyOnce).await;
    broker.advance_clock(30_000);
    assert!(!early.has_delivery().await);
    broker.advance_clock(30_001);
    let received = [early.receive().await, early.receive().await]
        .map(|message| (message.topic.to_string(), message.qos));
    assert_eq!(received, [("lamps/v1.0".into(), ExactlyOnce), ("lamps/1".into(), AtLeastOnce)]);
    let mut late =
        MqttClient::connect_and_subscribe(&broker, clean_session("late"), "lamps/+", AtLeastOnce)
            .await;
    assert_eq!(get_payload_texts(&late.drain().await), ["off"]);
}

#[tokio::test]
async fn an_mqtt_3_client_can_delay_a_message() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "#").await;
    let address = broker.address(Listener::Mqtt);
    let (device, mut event_loop) =
        AsyncClient::new(MqttOptions::new("old", address.ip().to_string(), address.port()), 1);
    device.publish("$delayed/5/t", rumqttc::QoS::AtLeastOnce, false, "m").await.unwrap();
    while !matches!(
        with_timeout("a PUBACK", event_loop.poll()).await.unwrap(),
        Event::Incoming(Incoming::PubAck(_))
    ) {}
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(5001);
    assert_eq!(receive_bodies(&mut amqp.consume("q", 0).await, 1).await, ["m"]);
}

#[tokio::test]
async fn a_delayed_topic_without_seconds_or_a_topic_is_refused() {
    let broker = TestBroker::start().await;
    for topic in ["$delayed/soon/t", "$delayed/5", "$delayed/5/", "$delayed/-5/t", "$delayed/5.5/t"]
    {
        let mut device = MqttClient::connect_anonymous(&broker).await;
        device.send_publish(build_publish(topic, "", AtLeastOnce), to_packet_id(1)).await;
        assert!(device.read_disconnect_reason().await >= 0x80, "{topic}");
    }
}
