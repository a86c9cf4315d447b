//! Message dispatch to consumers, and acknowledgements.

use futures_util::StreamExt;
use lapin::Consumer;
use lapin::options::*;
use lapin::types::FieldTable;
use trivium::broker::DiscardReason;

use crate::harness::amqp::*;
use crate::harness::raw_amqp::{RawAmqpClient, method};
use crate::harness::{wait_until, with_timeout};

async fn consume_with(
    amqp: &AmqpClient,
    options: BasicConsumeOptions,
    arguments: FieldTable,
) -> lapin::Result<Consumer> {
    amqp.basic_consume("q".into(), "".into(), options, arguments).await
}

async fn set_global_prefetch(amqp: &AmqpClient, limit: u16) {
    amqp.basic_qos(limit, BasicQosOptions { global: true }).await.unwrap();
}

#[tokio::test]
async fn dispatch_is_round_robin() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let (mut first, mut second) = (amqp.consume("q", 0).await, amqp.consume("q", 0).await);
    amqp.publish_to_queue("q", &["a", "b", "c", "d"]).await;
    assert_eq!(
        [receive_bodies(&mut first, 2).await, receive_bodies(&mut second, 2).await],
        [["a", "c"], ["b", "d"]]
    );
}

#[tokio::test]
async fn prefetch_limits_unacknowledged_deliveries() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a", "b", "c", "d", "e"]).await;
    let mut consumer = amqp.consume("q", 2).await;
    assert_eq!(receive_bodies(&mut consumer, 2).await, ["a", "b"]);
    assert_eq!(amqp.get_ready_count("q").await, Some(3));
    amqp.basic_ack(2, BasicAckOptions { multiple: true }).await.unwrap();
    assert_eq!(receive_bodies(&mut consumer, 2).await, ["c", "d"]);
    assert_eq!(amqp.get_ready_count("q").await, Some(1));
}

#[tokio::test]
async fn channel_prefetch_is_shared_round_robin_and_can_be_raised() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.declare_queue("other", table! {}).await;
    set_global_prefetch(&amqp, 1).await;
    let mut consumers = Vec::new();
    for queue in ["q", "other"] {
        amqp.publish_to_queue(queue, &["1", "2", "3", "4"]).await;
        consumers.push(
            amqp.basic_consume(queue.into(), "".into(), Default::default(), table! {})
                .await
                .unwrap(),
        );
    }
    for (index, expected) in [(0, "1"), (0, "2"), (1, "1"), (0, "3"), (1, "2")] {
        let delivery = receive_delivery(&mut consumers[index]).await;
        assert_eq!(get_body_text(&delivery), expected);
        ack(&delivery).await;
    }
    // One delivery is unacknowledged, so the channel has no credit left, even for a `no_ack`
    // consumer.
    let mut no_ack_consumer = amqp
        .basic_consume(
            "other".into(),
            "".into(),
            BasicConsumeOptions { no_ack: true, ..Default::default() },
            table! {},
        )
        .await
        .unwrap();
    assert_eq!(amqp.get_ready_count("other").await, Some(2));
    amqp.basic_cancel(consumers[1].tag(), Default::default()).await.unwrap();
    set_global_prefetch(&amqp, 2).await;
    assert_eq!(receive_bodies(&mut no_ack_consumer, 2).await, ["3", "4"]);
}

#[tokio::test]
async fn a_requeued_message_keeps_its_position() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a", "b", "c", "d"]).await;
    let taken = [
        amqp.get_message("q").await.unwrap(),
        amqp.get_message("q").await.unwrap(),
        amqp.get_message("q").await.unwrap(),
    ];
    requeue(&taken[2]).await;
    reject(&taken[1]).await;
    requeue(&taken[0]).await;
    for expected in [("a", true), ("c", true), ("d", false)] {
        let delivery = amqp.get_message("q").await.unwrap();
        assert_eq!((&*get_body_text(&delivery), delivery.redelivered), expected);
    }
    assert_eq!(broker.get_discard_count(DiscardReason::Rejected), 1);
}

#[tokio::test]
async fn messages_from_separate_gets_are_recovered_in_order() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["x", "y", "z", "a", "b", "c"]).await;
    for round in 0..2 {
        for _ in 0..3 {
            amqp.get_message("q").await.unwrap();
        }
        if round == 0 {
            amqp.basic_ack(0, BasicAckOptions { multiple: true }).await.unwrap();
        }
    }
    let mut consumer = amqp.open_channel().await.consume("q", 0).await;
    amqp.basic_recover(BasicRecoverOptions { requeue: true }).await.unwrap();
    assert_eq!(receive_bodies(&mut consumer, 3).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn unacked_messages_of_a_disconnected_consumer_are_redelivered() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a", "b"]).await;
    let mut dropped_client = RawAmqpClient::open(&broker, Default::default()).await;
    dropped_client.consume("q").await;
    let mut consumer = amqp.consume("q", 0).await;
    drop(dropped_client);
    for expected in ["a", "b"] {
        let delivery = receive_delivery(&mut consumer).await;
        assert_eq!((&*get_body_text(&delivery), delivery.redelivered), (expected, true));
    }
}

#[tokio::test]
async fn cancelling_requeues_nothing_and_only_a_delivered_tag_can_be_settled() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["a"]).await;
    let mut consumer = amqp.consume("q", 0).await;
    let delivery = receive_delivery(&mut consumer).await;
    amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    ack(&delivery).await;
    let mut raw_client = RawAmqpClient::open(&broker, Default::default()).await;
    raw_client
        .send_method(1, method!(Basic, basic::Ack { delivery_tag: 82, multiple: false }))
        .await;
    assert_eq!(
        raw_client.read_close().await,
        (1, 406, "PRECONDITION_FAILED - unknown delivery tag 82".into(), (60, 80))
    );
}

#[tokio::test]
async fn a_lower_priority_consumer_gets_messages_only_when_the_higher_is_at_capacity() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let mut low = amqp.consume("q", 2).await;
    let mut high =
        consume_with(&amqp, Default::default(), table! { "x-priority" => 5 }).await.unwrap();
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    assert_eq!(receive_bodies(&mut high, 2).await, ["a", "b"]);
    assert_eq!(receive_bodies(&mut low, 1).await, ["c"]);
}

#[tokio::test]
async fn an_exclusive_consumer_excludes_other_consumers() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
    for (first, second) in [(exclusive, Default::default()), (Default::default(), exclusive)] {
        let consumer = consume_with(&amqp, first, table! {}).await.unwrap();
        let refused =
            expect_amqp_error(consume_with(&amqp.open_channel().await, second, table! {}).await);
        assert_eq!(
            refused,
            (403, "ACCESS_REFUSED - queue 'q' in vhost '/' in exclusive use".into())
        );
        amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    }
}

#[tokio::test]
async fn the_next_consumer_takes_over_from_the_single_active_one() {
    let (_broker, amqp) = start_with_queue(table! { "x-single-active-consumer" => true }).await;
    let first = amqp.open_channel().await;
    let (mut active, mut waiting) = (first.consume("q", 2).await, amqp.consume("q", 0).await);
    amqp.publish_to_queue("q", &["a", "b", "c"]).await;
    assert_eq!(receive_bodies(&mut active, 2).await, ["a", "b"]);
    assert_eq!(amqp.get_ready_count("q").await, Some(1));
    first.close(200, "OK".into()).await.unwrap();
    assert_eq!(receive_bodies(&mut waiting, 3).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn deleting_a_queue_cancels_its_consumers() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let mut consumer = amqp.consume("q", 0).await;
    AmqpClient::connect(&broker).await.queue_delete("q".into(), Default::default()).await.unwrap();
    assert!(with_timeout("the cancel", consumer.next()).await.is_none());
    assert!(amqp.status().connected());
}

#[tokio::test]
async fn deliveries_time_out_only_if_the_queue_sets_a_consumer_timeout() {
    let (broker, amqp) = start_with_queue(table! { "x-consumer-timeout" => 1000 }).await;
    amqp.declare_queue("no-timeout", table! {}).await;
    let timeout_channel = amqp.open_channel().await;
    let mut consumers =
        [amqp.consume("no-timeout", 0).await, timeout_channel.consume("q", 0).await];
    for (queue, consumer) in ["no-timeout", "q"].into_iter().zip(&mut consumers) {
        amqp.publish_to_queue(queue, &["slow"]).await;
        receive_delivery(consumer).await;
    }
    broker.advance_clock(900);
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
    broker.advance_clock(24 * 3600 * 1000);
    assert_eq!(
        expect_amqp_error(with_timeout("the timeout", consumers[1].next()).await.unwrap()).0,
        406
    );
    wait_until("the requeue", async || amqp.get_ready_count("q").await == Some(1)).await;
    assert_eq!(amqp.get_ready_count("no-timeout").await, Some(0));
}
