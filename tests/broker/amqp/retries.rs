//! Retries with back-off.

use lapin::options::BasicRejectOptions;
use lapin::types::{AMQPValue, FieldTable};

use crate::harness::amqp::*;
use crate::harness::{TestBroker, wait_until};

fn add_retry_arguments(retry_type: &str, mut arguments: FieldTable) -> FieldTable {
    arguments.insert("x-delayed-retry-type".into(), retry_type.into_amqp_value());
    arguments.insert("x-delayed-retry-min".into(), 100.into_amqp_value());
    arguments
}

/// Requeues the only message, and asserts that it is ready again after `delay_ms` and not before.
async fn assert_retry_delay(broker: &TestBroker, amqp: &AmqpClient, delay_ms: u64) {
    requeue(&amqp.get_message("q").await.unwrap()).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(delay_ms);
    assert_eq!(
        amqp.get_ready_count("q").await,
        Some(0),
        "the message is ready before {delay_ms} ms"
    );
    broker.advance_clock(1);
    assert_eq!(
        amqp.get_ready_count("q").await,
        Some(1),
        "the message is not ready after {delay_ms} ms"
    );
}

#[tokio::test]
async fn delays_grow_by_the_minimum_or_by_the_multiplier_up_to_the_maximum() {
    for (arguments, delays_ms) in [
        (table! { "x-delayed-retry-max" => 350 }, [100, 200, 300, 350]),
        (
            table! { "x-delayed-retry-max" => 500, "x-delayed-retry-multiplier" => 2 },
            [100, 200, 400, 500],
        ),
        (table! { "x-delayed-retry-multiplier" => AMQPValue::Double(1.5) }, [100, 150, 225, 337]),
    ] {
        let (broker, amqp) = start_with_queue(add_retry_arguments("all", arguments)).await;
        amqp.publish_to_queue("q", &["m"]).await;
        for delay_ms in delays_ms {
            assert_retry_delay(&broker, &amqp, delay_ms).await;
        }
    }
}

#[tokio::test]
async fn a_retry_blocks_no_other_message_and_is_dead_lettered_at_the_limit() {
    let arguments = table! { "x-delivery-limit" => 1, "x-dead-letter-exchange" => "amq.fanout" };
    let (broker, amqp) = start_with_queue(add_retry_arguments("all", arguments)).await;
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    amqp.publish_to_queue("q", &["poison", "fine"]).await;
    let mut consumer = amqp.consume("q", 1).await;
    requeue(&receive_delivery(&mut consumer).await).await;
    let valid_delivery = receive_delivery(&mut consumer).await;
    assert_eq!(get_body_text(&valid_delivery), "fine");
    ack(&valid_delivery).await;

    let broker = broker.restart().await;
    let amqp = AmqpClient::connect(&broker).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(101);
    let redelivery = receive_delivery(&mut amqp.consume("q", 1).await).await;
    assert_eq!(get_header(&redelivery, "x-delivery-count"), Some(&1.into_amqp_value()));
    requeue(&redelivery).await;
    wait_until("the dead letter", async || amqp.get_ready_count("dead").await == Some(1)).await;
    let reason =
        get_header(&amqp.get_message("dead").await.unwrap(), "x-last-death-reason").cloned();
    assert_eq!(reason, Some("delivery_limit".into_amqp_value()));
}

#[tokio::test]
async fn nack_counts_as_returned_and_reject_or_channel_close_as_failed() {
    for (retry_type, ready) in [
        ("returned", &["rejected", "lost"][..]),
        ("failed", &["nacked"]),
        ("all", &[]),
        ("disabled", &["nacked", "rejected", "lost"]),
    ] {
        let (_broker, amqp) = start_with_queue(add_retry_arguments(retry_type, table! {})).await;
        amqp.publish_to_queue("q", &["nacked", "rejected", "lost"]).await;
        let worker = amqp.open_channel().await;
        let deliveries = [
            worker.get_message("q").await.unwrap(),
            worker.get_message("q").await.unwrap(),
            worker.get_message("q").await.unwrap(),
        ];
        requeue(&deliveries[0]).await;
        deliveries[1].reject(BasicRejectOptions { requeue: true }).await.unwrap();
        worker.close(200, "OK".into()).await.unwrap();
        assert_eq!(amqp.drain_queue("q").await, ready, "{retry_type}");
    }
}

#[tokio::test]
async fn jitter_spreads_simultaneous_retries_within_its_range() {
    let (broker, amqp) = start_with_queue(add_retry_arguments(
        "all",
        table! { "x-delayed-retry-jitter" => AMQPValue::Float(0.5) },
    ))
    .await;
    amqp.publish_to_queue("q", &["m"; 60]).await;
    let worker = amqp.open_channel().await;
    receive_bodies(&mut worker.consume("q", 0).await, 60).await;
    worker.close(200, "OK".into()).await.unwrap();
    let mut counts = Vec::new();
    for delay_ms in [50, 25, 26] {
        broker.advance_clock(delay_ms);
        counts.push(amqp.get_ready_count("q").await.unwrap());
    }
    assert!(counts[0] == 0 && (1..60).contains(&counts[1]) && counts[2] == 60, "{counts:?}");
}

#[tokio::test]
async fn a_message_awaiting_retry_expires_on_time_and_can_be_purged() {
    let (broker, amqp) = start_with_queue(add_retry_arguments(
        "all",
        table! { "x-dead-letter-exchange" => "amq.fanout" },
    ))
    .await;
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    amqp.publish("", "q", "brief", persistent_properties().with_expiration("30".into())).await;
    amqp.publish_to_queue("q", &["lasting"]).await;
    for _ in 0..2 {
        requeue(&amqp.get_message("q").await.unwrap()).await;
    }
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(31);
    assert_eq!(amqp.drain_queue("dead").await, ["brief"]);
    assert_eq!(amqp.queue_purge("q".into(), Default::default()).await.unwrap(), 1);
    broker.advance_clock(1000);
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

#[tokio::test]
async fn bad_retry_arguments_are_refused() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    for arguments in [
        table! { "x-delayed-retry-type" => "all" },
        add_retry_arguments("sometimes", table! {}),
        add_retry_arguments("all", table! { "x-delayed-retry-multiplier" => 0 }),
        add_retry_arguments("all", table! { "x-delayed-retry-jitter" => 2 }),
    ] {
        let channel = amqp.open_channel().await;
        assert_eq!(
            expect_amqp_error(
                channel.queue_declare("r".into(), Default::default(), arguments).await
            )
            .0,
            406
        );
    }
}
