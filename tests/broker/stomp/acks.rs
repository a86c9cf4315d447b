use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::stomp::StompClient;

on_every_transport!(
    each_ack_mode_settles_the_expected_messages_in_each_version,
    a_cumulative_ack_leaves_other_subscriptions_alone,
    nack_requeues_unless_requeue_is_false,
    prefetch_limits_unacknowledged_messages,
    unsubscribing_requeues_and_a_late_ack_changes_nothing,
    unacked_messages_of_a_disconnected_consumer_are_redelivered,
    a_late_ack_is_ignored_when_its_id_is_in_use_again,
    an_ack_or_nack_may_echo_content_length_without_a_body,
);

/// Connects over AMQP, declares the queue `q`, and publishes `bodies` to it.
async fn fill_queue(broker: &TestBroker, bodies: &[&str]) -> AmqpClient {
    let amqp = AmqpClient::connect(broker).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", bodies).await;
    amqp
}

async fn each_ack_mode_settles_the_expected_messages_in_each_version(transport: Listener) {
    let broker = TestBroker::start().await;
    for (version, message_header, ack_header) in [
        ("1.0", "message-id", "message-id"),
        ("1.1", "message-id", "message-id"),
        ("1.2", "ack", "id"),
    ] {
        for (mode, remaining) in [("client", &["c"][..]), ("client-individual", &["a", "c"])] {
            let amqp = fill_queue(&broker, &["a", "b", "c"]).await;
            let mut client = StompClient::connect_with_version(&broker, transport, version).await;
            client.subscribe("/queue/q", &format!("id:a:b@@1\nack:{mode}")).await;
            let messages = client.receive_pending().await;
            client
                .send_frame(&format!("ACK\n{ack_header}:{}", &messages[1][message_header]), "")
                .await;
            client.send_with_receipt("DISCONNECT", "").await;
            assert_eq!(amqp.drain_queue("q").await, remaining, "{version} {mode}");
        }
    }
}

async fn a_cumulative_ack_leaves_other_subscriptions_alone(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = fill_queue(&broker, &["other"]).await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "ack:client").await;
    client.subscribe("/queue/r", "ack:client").await;
    client.send("/queue/r", "mine").await;
    let messages = client.receive_pending().await;
    client.send_frame(&format!("ACK\nid:{}", &messages[1]["ack"]), "").await;
    client.send_with_receipt("DISCONNECT", "").await;
    assert_eq!(
        (amqp.get_ready_count("q").await, amqp.get_ready_count("r").await),
        (Some(1), Some(0))
    );
}

async fn nack_requeues_unless_requeue_is_false(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    client.subscribe("/queue/q", "ack:client\nx-dead-letter-exchange:amq.fanout").await;
    client.send("/queue/q", "a").await;
    let first = client.read_message().await;
    client.send_frame(&format!("NACK\nid:{}", &first["ack"]), "").await;
    let second = client.read_message().await;
    assert_eq!((&first["redelivered"], &second["redelivered"]), ("false", "true"));
    client.send_with_receipt(&format!("NACK\nid:{}\nrequeue:False", &second["ack"]), "").await;
    assert_eq!(amqp.drain_queue("dead").await, ["a"]);

    let error = client.send_expecting_error(&format!("ACK\nid:{}", &second["ack"])).await;
    assert_eq!(error.text(), "PRECONDITION_FAILED - unknown delivery tag 2");
}

async fn prefetch_limits_unacknowledged_messages(transport: Listener) {
    let broker = TestBroker::start().await;
    fill_queue(&broker, &["a", "b", "c", "d"]).await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "ack:client-individual\nprefetch-count:2").await;
    let messages = client.receive_pending().await;
    assert_eq!(messages.len(), 2);
    client.send_frame(&format!("ACK\nid:{}", &messages[1]["ack"]), "").await;
    assert_eq!(client.receive_pending_bodies().await, ["c"]);
}

async fn unsubscribing_requeues_and_a_late_ack_changes_nothing(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = fill_queue(&broker, &["a"]).await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "id:s\nack:client").await;
    let ack = format!("ACK\nid:{}", &client.read_message().await["ack"]);
    client.send_with_receipt("UNSUBSCRIBE\nid:s", "").await;
    client.send_frame(&ack, "").await;
    assert_eq!(&client.send_expecting_error(&ack).await["message"], "Subscription not found");
    assert_eq!(amqp.drain_queue("q").await, ["a"]);
}

async fn unacked_messages_of_a_disconnected_consumer_are_redelivered(transport: Listener) {
    let broker = TestBroker::start().await;
    fill_queue(&broker, &["a"]).await;
    let mut dropped_client = StompClient::connect(&broker, transport).await;
    dropped_client.subscribe("/queue/q", "ack:client").await;
    dropped_client.read_message().await;
    let mut other = StompClient::connect(&broker, transport).await;
    other.subscribe("/queue/q", "").await;
    drop(dropped_client);
    let message = other.read_message().await;
    assert_eq!(
        (message.text(), &message["redelivered"], message.get_header("ack")),
        ("a", "true", None)
    );
}

async fn a_late_ack_is_ignored_when_its_id_is_in_use_again(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = fill_queue(&broker, &["a"]).await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "id:s\nack:client").await;
    let stale_ack = format!("ACK\nid:{}", &client.read_message().await["ack"]);
    client.send_with_receipt("UNSUBSCRIBE\nid:s", "").await;
    client.subscribe("/queue/q", "id:s\nack:client").await;
    let valid_ack = format!("ACK\nid:{}", &client.read_message().await["ack"]);
    client.send_frame(&stale_ack, "").await;
    client.send_with_receipt(&valid_ack, "").await;
    client.send_with_receipt("DISCONNECT", "").await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

async fn an_ack_or_nack_may_echo_content_length_without_a_body(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = fill_queue(&broker, &["a body"]).await;
    let mut client = StompClient::connect_with_version(&broker, transport, "1.0").await;
    client.subscribe("/queue/q", "ack:client").await;
    for command in ["NACK", "ACK"] {
        let message = client.read_message().await;
        assert_eq!(&message["content-length"], "6");
        let headers = message.headers.iter().map(|(name, value)| format!("\n{name}:{value}"));
        client.send_with_receipt(&format!("{command}{}", String::from_iter(headers)), "").await;
    }
    client.send_with_receipt("DISCONNECT\ncontent-length:6", "").await;
    client.wait_for_close().await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}
