use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, TestBroker};

on_every_transport!(
    receipts_keep_their_order_and_come_before_an_error,
    the_receipt_for_subscribe_comes_before_the_backlog,
    a_full_queue_gives_an_error_and_no_receipt,
    receipted_operations_survive_a_crash,
);

async fn receipts_keep_their_order_and_come_before_an_error(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    let send = |number| {
        format!(
            "SEND\ndestination:q{}\npersistent:{}\nreceipt:{number}\n\n\0",
            number % 3,
            number % 2 == 0
        )
    };
    client
        .write((0..100).map(send).collect::<String>() + "FROB\nreceipt:a\\cb\n\n\0" + &send(100))
        .await;
    for number in 0..100 {
        assert_eq!(client.read_receipt().await, number.to_string());
    }
    assert_eq!(&client.read_error().await["receipt-id"], "a\\cb");
    assert_eq!(AmqpClient::connect(&broker).await.get_ready_count("q1").await, Some(33));
}

async fn the_receipt_for_subscribe_comes_before_the_backlog(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.send_with_receipt("SEND\ndestination:q\npersistent:true", "waiting").await;
    client.send_frame("SUBSCRIBE\nid:1\ndestination:q\nreceipt:r", "").await;
    assert_eq!(client.read_frame().await.command, "RECEIPT");
    assert_eq!(client.read_frame().await.command, "MESSAGE");
}

async fn a_full_queue_gives_an_error_and_no_receipt(transport: Listener) {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-max-length" => 0, "x-overflow" => "reject-publish" }).await;
    let error = StompClient::connect(&broker, transport)
        .await
        .send_expecting_error("SEND\ndestination:q")
        .await;
    assert_eq!(&error["message"], "Message refused");

    let mut client = StompClient::connect(&broker, transport).await;
    client.send_frame("BEGIN\ntransaction:t", "").await;
    client.send_frame("SEND\ndestination:q\ntransaction:t\nreceipt:never", "").await;
    assert_eq!(
        &client.send_expecting_error("COMMIT\ntransaction:t").await["message"],
        "Message refused"
    );
}

async fn receipted_operations_survive_a_crash(transport: Listener) {
    let mut broker = BrokerProcess::start(&[]);
    let send = "SEND\ndestination:/queue/q\npersistent:true";
    let mut client = StompClient::connect(&broker, transport).await;
    client.send_with_receipt(send, "acknowledged").await;
    client.send_with_receipt(send, "by its own").await;
    broker.crash_and_restart();

    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "ack:client").await;
    let first = client.read_message().await;
    client.send_frame(&format!("ACK\nid:{}", &first["ack"]), "").await;
    client.send_frame(send, "by that of DISCONNECT").await;
    client.send_with_receipt("DISCONNECT", "").await;
    broker.crash_and_restart();

    let mut client = StompClient::connect(&broker, transport).await;
    client.send_frame("BEGIN\ntransaction:t", "").await;
    client.send_frame(&format!("{send}\ntransaction:t"), "by that of COMMIT").await;
    client.send_with_receipt("COMMIT\ntransaction:t", "").await;
    broker.crash_and_restart();

    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/queue/q", "").await;
    for body in ["by its own", "by that of DISCONNECT", "by that of COMMIT"] {
        assert_eq!(client.read_message().await.text(), body);
    }
}
