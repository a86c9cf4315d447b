use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::stomp::StompClient;

on_every_transport!(
    transactions_take_effect_one_by_one_at_commit,
    an_aborted_ack_can_be_repeated,
    an_abort_after_unsubscribing_requeues,
    open_transactions_are_distinct_and_bounded,
    an_abort_survives_an_ack_that_named_the_wrong_subscription,
    the_receipts_that_a_transaction_keeps_are_bounded,
);

async fn transactions_take_effect_one_by_one_at_commit(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    for name in ["kept", "aborted", "forgotten"] {
        client.send_frame(&format!("BEGIN\ntransaction:{name}"), "").await;
        client
            .send_frame(&format!("SEND\ndestination:q\ntransaction:{name}\nreceipt:{name}"), name)
            .await;
    }
    client.send("q", "outside").await;
    assert_eq!(amqp.drain_queue("q").await, ["outside"]);

    client.send_with_receipt("ABORT\ntransaction:aborted", "").await;
    client.send_with_receipt("COMMIT\ntransaction:kept", "").await;
    assert_eq!(client.read_receipt().await, "kept");
    client.send_with_receipt("DISCONNECT", "").await;
    client.wait_for_close().await;
    assert_eq!(amqp.drain_queue("q").await, ["kept"]);
}

async fn an_aborted_ack_can_be_repeated(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    client.subscribe("/queue/q", "ack:client").await;
    client.send("/queue/q", "a").await;
    let ack = format!("ACK\nid:{}\ntransaction:t", &client.read_message().await["ack"]);
    for ending in ["ABORT", "COMMIT"] {
        client.send_frame("BEGIN\ntransaction:t", "").await;
        client.send_frame(&ack, "").await;
        client.send_with_receipt(&format!("{ending}\ntransaction:t"), "").await;
        assert!(client.receive_pending().await.is_empty());
    }
    client.send_with_receipt("DISCONNECT", "").await;
    assert_eq!(amqp.get_ready_count("q").await, Some(0));
}

async fn an_abort_after_unsubscribing_requeues(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    client.subscribe("/queue/q", "id:s\nack:client").await;
    client.send("/queue/q", "a").await;
    let ack = format!("ACK\nid:{}\ntransaction:t", &client.read_message().await["ack"]);
    for head in ["BEGIN\ntransaction:t", &ack, "UNSUBSCRIBE\nid:s"] {
        client.send_frame(head, "").await;
    }
    client.send_with_receipt("ABORT\ntransaction:t", "").await;
    assert_eq!(amqp.drain_queue("q").await, ["a"]);
}

async fn open_transactions_are_distinct_and_bounded(transport: Listener) {
    let broker = TestBroker::start().await;
    for (open, refused) in [(1, 0), (1024, 1024)] {
        let mut client = StompClient::connect(&broker, transport).await;
        let frames = (0..open).map(|id| format!("BEGIN\ntransaction:{id}\n\n\0"));
        client.write(frames.collect::<String>()).await;
        let error = client.send_expecting_error(&format!("BEGIN\ntransaction:{refused}")).await;
        assert_eq!(&error["message"], "Bad transaction");
    }
}

async fn an_abort_survives_an_ack_that_named_the_wrong_subscription(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    client.subscribe("/queue/q", "id:right\nack:client").await;
    client.subscribe("/queue/r", "id:wrong\nack:client").await;
    client.send("/queue/r", "first").await;
    let first = client.read_message().await;
    client.send_with_receipt(&format!("ACK\nid:{}", &first["ack"]), "").await;
    client.send("/queue/q", "a").await;
    let id = client.read_message().await["ack"].replacen("right", "wrong", 1);
    let ack = format!("ACK\nid:{id}\ntransaction:t");
    for head in ["BEGIN\ntransaction:t", &ack, "UNSUBSCRIBE\nid:wrong"] {
        client.send_frame(head, "").await;
    }
    client.send_with_receipt("ABORT\ntransaction:t", "").await;
    client.send_with_receipt("DISCONNECT", "").await;
    assert_eq!(amqp.drain_queue("q").await, ["a"]);
}

async fn the_receipts_that_a_transaction_keeps_are_bounded(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    let send = |len| format!("SEND\ndestination:q\ntransaction:t\nreceipt:{}", "r".repeat(len));
    client.send_frame("BEGIN\ntransaction:t", "").await;
    client.send_frame(&send(1024), "").await;
    client.send_frame("COMMIT\ntransaction:t", "").await;
    assert_eq!(client.read_receipt().await.len(), 1024);
    client.send_frame("BEGIN\ntransaction:t", "").await;
    client.send_frame(&send(1025), "").await;
    assert_eq!(&client.read_error().await["message"], "Invalid header");
}
