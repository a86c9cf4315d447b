//! Confirms, transactions, publish validation and direct reply-to.

use lapin::BasicProperties;
use lapin::options::*;

use crate::harness::TestBroker;
use crate::harness::amqp::*;

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

async fn open_tx_channel(amqp: &AmqpClient) -> AmqpClient {
    let channel = amqp.open_channel().await;
    channel.tx_select().await.unwrap();
    channel
}

#[tokio::test]
async fn one_full_queue_gives_a_nack_and_the_others_keep_the_message() {
    let (_broker, amqp) =
        start_with_queue(table! { "x-max-length" => 0, "x-overflow" => "reject-publish" }).await;
    amqp.bind_queue("q", "amq.fanout", "", table! {}).await;
    amqp.declare_bound_queue("free", "amq.fanout", "").await;
    assert!(amqp.publish("amq.fanout", "", "a", persistent_properties()).await.is_nack());
    assert_eq!(amqp.drain_queue("free").await, ["a"]);
}

#[tokio::test]
async fn pipelined_publishes_are_acked_or_nacked_individually() {
    let (_broker, amqp) =
        start_with_queue(table! { "x-max-length" => 300, "x-overflow" => "reject-publish" }).await;
    let mut confirms = Vec::new();
    for number in 0..1000u32 {
        let (key, properties) = (
            ["q", "nowhere"][number as usize % 2],
            BasicProperties::default().with_delivery_mode(1 + (number % 3).min(1) as u8),
        );
        confirms.push(
            amqp.basic_publish("".into(), key.into(), Default::default(), b"", properties)
                .await
                .unwrap(),
        );
    }
    for (number, confirm) in confirms.into_iter().enumerate() {
        assert_eq!(confirm.await.unwrap().is_nack(), number >= 600 && number % 2 == 0, "{number}");
    }
}

#[tokio::test]
async fn a_transaction_takes_effect_at_its_commit_or_not_at_all() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["input"]).await;
    let worker = open_tx_channel(&amqp).await;
    let input = worker.get_message("q").await.unwrap();
    for body in ["rolled back", "output"] {
        // After a rollback the delivery is outstanding again, and is not redelivered.
        worker.basic_ack(input.delivery_tag, Default::default()).await.unwrap();
        worker.publish_to_queue("q", &[body]).await;
        assert_eq!(amqp.get_ready_count("q").await, Some(0));
        if body == "output" { worker.tx_commit().await } else { worker.tx_rollback().await }
            .unwrap();
    }
    worker.close(200, "OK".into()).await.unwrap();
    assert_eq!(amqp.drain_queue("q").await, ["output"]);
}

#[tokio::test]
async fn closing_a_channel_rolls_back_its_open_transaction() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish_to_queue("q", &["input"]).await;
    let worker = open_tx_channel(&amqp).await;
    ack(&worker.get_message("q").await.unwrap()).await;
    worker.publish_to_queue("q", &["output"]).await;
    worker.close(200, "OK".into()).await.unwrap();
    assert_eq!(amqp.drain_queue("q").await, ["input"]);
}

#[tokio::test]
async fn transactions_and_confirms_exclude_each_other() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    assert_eq!(
        expect_amqp_error(open_tx_channel(&amqp).await.confirm_select(Default::default()).await).0,
        406
    );
    assert!(
        expect_amqp_error(amqp.open_channel().await.tx_commit().await)
            .1
            .ends_with("not transactional")
    );
    assert_eq!(expect_amqp_error(amqp.tx_select().await).0, 406);
}

#[tokio::test]
async fn a_publish_with_invalid_properties_closes_its_channel() {
    let (_broker, amqp) = start_with_queue(table! {}).await;
    amqp.publish("", "q", "honest", persistent_properties().with_user_id("guest".into())).await;
    for (properties, reason) in [
        (
            persistent_properties().with_user_id("z".into()),
            "user_id property set to 'z' but authenticated user was 'guest'",
        ),
        (persistent_properties().with_expiration("z".into()), "invalid expiration 'z'"),
        (persistent_properties().with_expiration("-1".into()), "invalid expiration '-1'"),
        (
            persistent_properties().with_reply_to(REPLY_TO.into()),
            "fast reply consumer does not exist",
        ),
    ] {
        assert_eq!(
            amqp.publish_expecting_error("", properties).await,
            (406, format!("PRECONDITION_FAILED - {reason}"))
        );
    }
    assert_eq!(amqp.drain_queue("q").await, ["honest"]);
}

#[tokio::test]
async fn the_message_size_limit_is_configurable() {
    let broker = TestBroker::start_with(|config| config.settings.max_message_bytes = 200_000).await;
    let amqp = AmqpClient::connect(&broker).await;
    assert!(amqp.publish("", "", [0; 200_000], persistent_properties()).await.is_ack());
    let confirm = amqp
        .basic_publish(
            "".into(),
            "".into(),
            Default::default(),
            &[0; 200_001],
            persistent_properties(),
        )
        .await
        .unwrap();
    let expected =
        "PRECONDITION_FAILED - message size 200001 is larger than configured max size 200000";
    assert_eq!(expect_amqp_error(confirm.await), (406, expected.into()));
}

#[tokio::test]
async fn a_direct_reply_address_is_valid_until_its_channel_closes() {
    let (broker, server) = start_with_queue(table! {}).await;
    let caller = AmqpClient::connect(&broker).await;
    assert_eq!(caller.get_ready_count(REPLY_TO).await, Some(0));
    assert_eq!(
        expect_amqp_error(
            caller
                .open_channel()
                .await
                .basic_consume(REPLY_TO.into(), "".into(), Default::default(), table! {})
                .await
        )
        .0,
        406
    );
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies =
        caller.basic_consume(REPLY_TO.into(), "".into(), no_ack, table! {}).await.unwrap();
    caller.publish("", "q", "ping", persistent_properties().with_reply_to(REPLY_TO.into())).await;

    let address =
        server.get_message("q").await.unwrap().properties.reply_to().clone().unwrap().to_string();
    assert!(address.starts_with("amq.rabbitmq.reply-to."));
    assert_eq!(server.get_ready_count(&address).await, Some(0));
    assert_eq!(
        expect_amqp_error(
            server
                .open_channel()
                .await
                .basic_get(address.as_str().into(), Default::default())
                .await
        )
        .0,
        405
    );
    server
        .publish("", &address, "pong", persistent_properties().with_correlation_id("7".into()))
        .await;
    let reply = receive_delivery(&mut replies).await;
    assert_eq!(
        (&*get_body_text(&reply), reply.properties.correlation_id()),
        ("pong", &Some("7".into()))
    );

    caller.close(200, "OK".into()).await.unwrap();
    assert_eq!(server.get_ready_count(&address).await, None);
}
