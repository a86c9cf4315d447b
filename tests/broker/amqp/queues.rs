//! Queue declaration and queue arguments.

use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use trivium::broker::DiscardReason;

use crate::harness::amqp::*;
use crate::harness::{TestBroker, wait_until};

const EXCLUSIVE: QueueDeclareOptions = QueueDeclareOptions {
    passive: false,
    durable: false,
    exclusive: true,
    auto_delete: false,
    nowait: false,
};

async fn try_declare_queue(
    amqp: &AmqpClient,
    name: &str,
    options: QueueDeclareOptions,
    arguments: FieldTable,
) -> lapin::Result<lapin::Queue> {
    amqp.open_channel().await.queue_declare(name.into(), options, arguments).await
}

#[tokio::test]
async fn messages_of_any_size_are_delivered_in_order() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let large = "x".repeat(16 << 20);
    amqp.publish_to_queue("q", &["a", "", &large, "c"]).await;
    assert_eq!(amqp.get_ready_count("q").await, Some(4));
    assert!(amqp.drain_queue("q").await == ["a", "", &large, "c"]);
}

#[tokio::test]
async fn a_redeclaration_must_match_all_known_arguments() {
    let (_broker, amqp) = start_with_queue(table! { "x-max-length" => 5, "mine" => 1 }).await;
    let durable = QueueDeclareOptions::durable();
    for equivalent in [
        table! { "x-max-length" => AMQPValue::ShortShortInt(5), "mine" => 2 },
        table! { "x-max-length" => 5, "x-queue-type" => "classic" },
    ] {
        try_declare_queue(&amqp, "q", durable, equivalent).await.unwrap();
    }
    let expected = "PRECONDITION_FAILED - inequivalent arg 'durable' for queue 'q' in vhost '/': received 'false' but current is 'true'";
    assert_eq!(
        expect_amqp_error(try_declare_queue(&amqp, "q", Default::default(), table! {}).await),
        (406, expected.into())
    );
    for other in [
        table! {},
        table! { "x-max-length" => 6 },
        table! { "x-max-length" => 5, "x-queue-type" => "quorum" },
    ] {
        assert!(
            expect_amqp_error(try_declare_queue(&amqp, "q", durable, other).await)
                .1
                .contains("inequivalent arg 'x-")
        );
    }
}

#[tokio::test]
async fn invalid_arguments_are_rejected_by_name() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    for (name, value) in [
        ("x-message-ttl", "1000".into_amqp_value()),
        ("x-message-ttl", (-1).into_amqp_value()),
        ("x-expires", 0.into_amqp_value()),
        ("x-max-priority", 256.into_amqp_value()),
        ("x-overflow", "spill".into_amqp_value()),
        ("x-dead-letter-exchange", 1.into_amqp_value()),
        ("x-dead-letter-routing-key", "alone".into_amqp_value()),
        ("x-single-active-consumer", "true".into_amqp_value()),
        ("x-queue-type", "stream".into_amqp_value()),
    ] {
        let (code, text) = expect_amqp_error(
            try_declare_queue(
                &amqp,
                "bad",
                QueueDeclareOptions::durable(),
                table! { name => value },
            )
            .await,
        );
        assert!(
            code == 406 && text.contains(&format!("invalid arg '{name}' for queue 'bad'")),
            "{text}"
        );
    }
    for options in [Default::default(), QueueDeclareOptions { durable: true, ..EXCLUSIVE }] {
        assert_eq!(
            expect_amqp_error(
                try_declare_queue(&amqp, "bad", options, table! { "x-queue-type" => "quorum" })
                    .await
            )
            .0,
            406
        );
    }
    assert_eq!(
        expect_amqp_error(
            try_declare_queue(&amqp, "amq.mine", Default::default(), table! {}).await
        )
        .0,
        403
    );
    assert_eq!(amqp.get_ready_count("bad").await, None);
}

#[tokio::test]
async fn reply_text_is_truncated_at_a_character_boundary() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    let (code, text) =
        expect_amqp_error(amqp.basic_get("é".repeat(127).into(), Default::default()).await);
    assert!(code == 404 && text.len() <= 255 && text.ends_with("é..."), "{text}");
}

#[tokio::test]
async fn an_exclusive_queue_is_locked_to_its_connection_and_deleted_with_it() {
    let (broker, other) = start_with_queue(table! {}).await;
    let owner = AmqpClient::connect(&broker).await;
    let name =
        try_declare_queue(&owner, "", EXCLUSIVE, table! {}).await.unwrap().name().to_string();
    assert!(name.starts_with("amq.gen-"));
    assert_eq!(
        expect_amqp_error(
            other.open_channel().await.basic_get(name.as_str().into(), Default::default()).await
        )
        .0,
        405
    );
    other.publish_to_queue(&name, &["anyone may publish"]).await;
    assert_eq!(owner.get_ready_count(&name).await, Some(1));

    owner.connection.close(200, "OK".into()).await.unwrap();
    assert_eq!(expect_amqp_error(other.basic_get(name.into(), Default::default()).await).0, 404);
}

#[tokio::test]
async fn an_auto_delete_queue_is_deleted_after_its_last_consumer() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    try_declare_queue(
        &amqp,
        "brief",
        QueueDeclareOptions { auto_delete: true, ..Default::default() },
        table! {},
    )
    .await
    .unwrap();
    assert!(amqp.get_message("brief").await.is_none());
    let consumers = [amqp.consume("brief", 0).await, amqp.consume("brief", 0).await];
    for (consumer, expected_count) in consumers.iter().zip([Some(0), None]) {
        amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        assert_eq!(amqp.get_ready_count("brief").await, expected_count);
    }
}

#[tokio::test]
async fn purge_and_delete_count_the_ready_messages() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["held", "b", "c"]).await;
    let unacked = amqp.get_message("q").await.unwrap();
    assert_eq!(amqp.queue_purge("q".into(), Default::default()).await.unwrap(), 2);
    requeue(&unacked).await;

    let if_empty = QueueDeleteOptions { if_empty: true, ..Default::default() };
    assert!(
        expect_amqp_error(amqp.open_channel().await.queue_delete("q".into(), if_empty).await)
            .1
            .ends_with("not empty")
    );
    for expected_count in [1, 0] {
        assert_eq!(
            amqp.queue_delete("q".into(), Default::default()).await.unwrap(),
            expected_count
        );
    }
    assert_eq!(broker.get_discard_count(DiscardReason::Purged), 3);
}

#[tokio::test]
async fn a_message_expires_at_its_deadline_at_any_queue_position() {
    let (broker, amqp) = start_with_queue(table! { "x-message-ttl" => 1 << 40 }).await;
    amqp.publish_to_queue("q", &["first"]).await;
    amqp.publish("", "q", "brief", persistent_properties().with_expiration("1000".into())).await;
    amqp.publish(
        "",
        "q",
        "last",
        persistent_properties().with_expiration((1u64 << 33).to_string().into()),
    )
    .await;
    broker.advance_clock(999);
    assert_eq!(amqp.get_ready_count("q").await, Some(3));
    broker.advance_clock(2);
    assert_eq!(broker.get_discard_count(DiscardReason::Expired), 1);
    broker.advance_clock(1 << 33);
    assert_eq!(amqp.drain_queue("q").await, ["first"]);
}

#[tokio::test]
async fn a_ttl_of_zero_reaches_only_a_waiting_consumer() {
    let (_broker, amqp) = start_with_queue(table! { "x-message-ttl" => 0 }).await;
    amqp.publish_to_queue("q", &["nobody"]).await;
    let mut consumer = amqp.consume("q", 0).await;
    amqp.publish_to_queue("q", &["somebody"]).await;
    assert_eq!(get_body_text(&receive_delivery(&mut consumer).await), "somebody");
}

#[tokio::test]
async fn an_unused_queue_expires_and_publishing_is_not_use() {
    let (broker, amqp) = start_with_queue(table! { "x-expires" => 1000 }).await;
    broker.advance_clock(900);
    amqp.get_message("q").await;
    broker.advance_clock(900);
    assert!(amqp.publish("", "q", "a", persistent_properties()).await.take_message().is_none());
    broker.advance_clock(200);
    assert_eq!(amqp.get_ready_count("q").await, None);
}

#[tokio::test]
async fn the_system_clock_drives_expiry_without_traffic() {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-message-ttl" => 20 }).await;
    amqp.publish_to_queue("q", &["a"]).await;
    wait_until("the message to expire", async || {
        broker.get_discard_count(DiscardReason::Expired) == 1
    })
    .await;
}

#[tokio::test]
async fn a_full_queue_drops_its_head_or_refuses_the_publish() {
    for (limit, max) in [("x-max-length", 2), ("x-max-length-bytes", 5)] {
        for (overflow, expected) in [("drop-head", ["bb", "cc"]), ("reject-publish", ["aa", "bb"])]
        {
            let (broker, amqp) =
                start_with_queue(table! { limit => max, "x-overflow" => overflow }).await;
            amqp.publish_to_queue("q", &["aa", "bb"]).await;
            assert_eq!(
                amqp.publish("", "q", "cc", persistent_properties()).await.is_nack(),
                overflow == "reject-publish"
            );
            assert_eq!(amqp.drain_queue("q").await, expected);
            assert_eq!(broker.get_discard_count(DiscardReason::MaxLength), 1);
        }
    }
}

#[tokio::test]
async fn higher_priorities_go_first_up_to_the_queues_maximum() {
    let (_broker, amqp) = start_with_queue(table! { "x-max-priority" => 5 }).await;
    amqp.publish_to_queue("q", &["none"]).await;
    for priority in [1, 5, 200, 3] {
        amqp.publish(
            "",
            "q",
            priority.to_string(),
            persistent_properties().with_priority(priority),
        )
        .await;
    }
    assert_eq!(amqp.drain_queue("q").await, ["5", "200", "3", "1", "none"]);
}
