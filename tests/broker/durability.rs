//! Which state survives a restart.

use lapin::options::*;
use lapin::{BasicProperties, ExchangeKind};

use crate::harness::amqp::*;
use crate::harness::{BrokerProcess, TestBroker};

#[tokio::test]
async fn acknowledged_declarations_and_deletions_survive_a_kill() {
    let mut broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_exchange("x", "topic", table! { "alternate-exchange" => "amq.fanout" }).await;
    amqp.exchange_bind(
        "x".into(),
        "amq.direct".into(),
        "a.b".into(),
        Default::default(),
        table! {},
    )
    .await
    .unwrap();
    amqp.declare_queue("short", table! { "x-max-length" => 1 }).await;
    amqp.bind_queue("short", "x", "a.*", table! {}).await;
    for (queue, exchange) in [("rest", "amq.fanout"), ("deleted", "x"), ("unbound", "x")] {
        amqp.declare_bound_queue(queue, exchange, "#").await;
    }
    amqp.queue_delete("deleted".into(), Default::default()).await.unwrap();
    amqp.queue_unbind("unbound".into(), "x".into(), "#".into(), table! {}).await.unwrap();
    amqp.exchange_declare("brief".into(), ExchangeKind::Fanout, Default::default(), table! {})
        .await
        .unwrap();
    let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::durable() };
    for (name, options) in [("brief", Default::default()), ("private", exclusive)] {
        amqp.queue_declare(name.into(), options, table! {}).await.unwrap();
    }

    broker.crash_and_restart();
    let amqp = AmqpClient::connect(&broker).await;
    for (exchange, key) in [("x", "a.a"), ("amq.direct", "a.b"), ("x", "other")] {
        amqp.publish(exchange, key, key, persistent_properties()).await;
    }
    for (queue, expected) in [("short", &["a.b"][..]), ("rest", &["other"]), ("unbound", &[])] {
        assert_eq!(amqp.drain_queue(queue).await, expected);
    }
    for queue in ["deleted", "brief", "private"] {
        assert_eq!(amqp.get_ready_count(queue).await, None);
    }
    assert_eq!(amqp.publish_expecting_error("brief", persistent_properties()).await.0, 404);
}

#[tokio::test]
async fn persistent_messages_survive_a_kill_with_their_deliveries_counted() {
    let mut broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-delivery-limit" => 9 }).await;
    amqp.publish_to_queue("q", &["acked", "in flight"]).await;
    amqp.publish("", "q", "transient", BasicProperties::default()).await;
    ack(&amqp.get_message("q").await.unwrap()).await;
    requeue(&amqp.get_message("q").await.unwrap()).await;
    amqp.get_message("q").await.unwrap();
    amqp.publish_to_queue("q", &["last"]).await;

    broker.crash_and_restart();
    let amqp = AmqpClient::connect(&broker).await;
    let first = amqp.get_message("q").await.unwrap();
    assert_eq!((&*get_body_text(&first), first.redelivered), ("in flight", true));
    assert_eq!(get_header(&first, "x-delivery-count"), Some(&1.into_amqp_value()));
    assert_eq!(amqp.drain_queue("q").await, ["last"]);
}

#[tokio::test]
async fn an_expiry_deadline_survives_a_restart() {
    let (broker, amqp) = start_with_queue(table! { "x-message-ttl" => 1000 }).await;
    amqp.publish_to_queue("q", &["early"]).await;
    broker.advance_clock(600);
    amqp.publish_to_queue("q", &["late"]).await;
    let broker = broker.restart().await;
    broker.advance_clock(600);
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["late"]);
}

#[tokio::test]
async fn stopping_the_broker_deletes_no_auto_delete_queue() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let options = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    amqp.queue_declare("auto".into(), options, table! {}).await.unwrap();
    let _consumer = amqp.consume("auto", 0).await;
    amqp.publish_to_queue("auto", &["a"]).await;
    assert_eq!(
        AmqpClient::connect(&broker.restart().await).await.get_ready_count("auto").await,
        Some(1)
    );
}

#[tokio::test]
async fn a_backlog_far_larger_than_the_cache_is_delivered_in_order() {
    let broker = TestBroker::start_with(|config| {
        (config.settings.cache_bytes, config.settings.page_entries) = (64 << 10, 16)
    })
    .await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-max-priority" => 1 }).await;
    let publisher = amqp.open_channel().await;
    for number in 0..2000u32 {
        let properties = BasicProperties::default()
            .with_priority(number as u8 % 2)
            .with_delivery_mode(1 + u8::from(number % 3 == 0));
        publisher.publish("", "q", format!("{number:500}"), properties).await;
    }
    let mut consumer = publisher.consume("q", 0).await;
    let expected =
        (1..2000).step_by(2).chain((0..2000).step_by(2)).map(|number| format!("{number:500}"));
    assert!(receive_bodies(&mut consumer, 2000).await.into_iter().eq(expected));
}

#[tokio::test]
async fn a_broker_shutdown_does_not_count_towards_a_delivery_limit() {
    let (broker, amqp) = start_with_queue(table! { "x-delivery-limit" => 0 }).await;
    amqp.publish_to_queue("q", &["held"]).await;
    let _unacked = amqp.get_message("q").await.unwrap();
    let broker = broker.restart().await;
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["held"]);
}
