use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::stomp::StompClient;

on_every_transport!(
    a_message_has_its_send_destination,
    send_declares_a_missing_queue,
    send_need_not_repeat_how_a_queue_was_declared,
    a_subscription_queue_is_deleted_with_its_subscription,
    a_durable_subscription_can_have_a_quorum_queue,
    a_durable_subscription_persists_until_a_durable_unsubscribe,
    replies_come_back_through_a_temp_queue,
    a_subscription_needs_no_id_but_cannot_share_one,
    a_deleted_queue_is_an_error_that_names_the_subscription,
    unsubscribing_from_an_exchange_keeps_its_durable_queue,
    a_send_to_a_queue_that_cannot_exist_is_refused,
);

async fn a_message_has_its_send_destination(transport: Listener) {
    let broker = TestBroker::start().await;
    for (subscribed, sent, expected) in [
        ("/queue/a", "/queue/a", "/queue/a"),
        ("b", "b", "/queue/b"),
        ("/amq/queue/a", "/amq/queue/a", "/queue/a"),
        ("/queue/a%2Fb", "/reply-queue/a/b", "/queue/a%2Fb"),
        ("/topic/a.*.#", "/topic/a.b.c.é", "/topic/a.b.c.é"),
        ("/topic/a/b", "/topic/a/b", "/topic/a/b"),
        ("/topic/a/b", "/topic/a%2Fb", "/topic/a%2Fb"),
        ("/topic/t", "/exchange/amq.topic/t", "/topic/t"),
        ("/exchange/amq.fanout", "/exchange/amq.fanout", "/exchange/amq.fanout"),
        ("/exchange/amq.direct/k", "/exchange/amq.direct/k", "/exchange/amq.direct/k"),
    ] {
        let mut client = StompClient::connect(&broker, transport).await;
        client.subscribe(subscribed, "id:s").await;
        client.send(sent, "hello").await;
        let message = client.read_message().await;
        assert_eq!((&message["destination"], &message["subscription"]), (expected, "s"));
        assert_eq!((&message["redelivered"], message.text()), ("false", "hello"));
        client.send_with_receipt("DISCONNECT", "").await;
    }
}

async fn send_declares_a_missing_queue(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    for _ in 0..2 {
        client
            .send_with_receipt("SEND\ndestination:/queue/q\nx-max-length:2\npersistent:false", "a")
            .await;
        client.send("/queue/q", "b").await;
        client.send("/queue/q", "c").await;
        amqp.declare_queue("q", table! { "x-max-length" => 2 }).await;
        assert_eq!(amqp.drain_queue("q").await, ["b", "c"]);
        amqp.queue_delete("q".into(), Default::default()).await.unwrap();
    }
    client.send("/amq/queue/q", "lost").await;
    assert_eq!(amqp.get_ready_count("q").await, None);
    assert_eq!(broker.get_discard_count(trivium::broker::DiscardReason::Unroutable), 1);
}

async fn send_need_not_repeat_how_a_queue_was_declared(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut consumer = StompClient::connect(&broker, transport).await;
    consumer.subscribe("/queue/x", "auto-delete:true\nx-message-ttl:60000").await;
    let mut producer = StompClient::connect(&broker, transport).await;
    producer.send("/queue/x", "delivered").await;
    assert_eq!(consumer.read_message().await.text(), "delivered");

    let error = producer.send_expecting_error("SUBSCRIBE\nid:1\ndestination:/queue/x").await;
    assert!(error.text().starts_with("PRECONDITION_FAILED - inequivalent arg"));
}

async fn a_subscription_queue_is_deleted_with_its_subscription(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    client.subscribe("/topic/a", "x-queue-name:a").await;
    client.subscribe("/topic/b", "x-queue-name:b").await;
    assert_eq!(amqp.get_ready_count("a").await, Some(0));
    client.send_with_receipt("UNSUBSCRIBE\nid:/topic/a", "").await;
    assert_eq!((amqp.get_ready_count("a").await, amqp.get_ready_count("b").await), (None, Some(0)));

    client
        .send_expecting_error(
            "SUBSCRIBE\nid:c\ndestination:/exchange/no\nx-queue-name:c\nexclusive:false",
        )
        .await;
    assert_eq!((amqp.get_ready_count("b").await, amqp.get_ready_count("c").await), (None, None));
}

async fn a_durable_subscription_persists_until_a_durable_unsubscribe(transport: Listener) {
    const DURABLE: &str = "id:d\ndurable:true\nauto-delete:false";
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/topic/news.*", DURABLE).await;
    client.send_with_receipt("UNSUBSCRIBE\nid:d", "").await;
    client.send_with_receipt("SEND\ndestination:/topic/news.a\npersistent:true", "kept").await;
    drop(client);

    let broker = broker.restart().await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/topic/news.*", DURABLE).await;
    assert_eq!(client.read_message().await.text(), "kept");
    client.send_with_receipt(&format!("UNSUBSCRIBE\n{DURABLE}"), "").await;
    client.send("/topic/news.a", "missed").await;
    client.subscribe("/topic/news.*", DURABLE).await;
    assert!(client.receive_pending().await.is_empty());
}

async fn replies_come_back_through_a_temp_queue(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut server = StompClient::connect(&broker, transport).await;
    server.subscribe("/queue/service", "").await;
    let mut caller = StompClient::connect(&broker, transport).await;
    let mut queues = Vec::new();
    for word in ["one", "two"] {
        caller
            .send_frame("SEND\ndestination:/queue/service\nreply-to:/temp-queue/mine", word)
            .await;
        let request = server.read_message().await;
        server.send(&request["reply-to"], &request.text().to_uppercase()).await;
        let reply = caller.read_message().await;
        assert_eq!(&reply["subscription"], "/temp-queue/mine");
        assert_eq!(reply.text(), word.to_uppercase());
        queues.push(request["reply-to"].to_owned());
    }
    assert!(queues[0].starts_with("/reply-queue/amq.gen-") && queues[0] == queues[1]);
}

async fn a_subscription_needs_no_id_but_cannot_share_one(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect_with_version(&broker, transport, "1.0").await;
    client.send_with_receipt("SUBSCRIBE\ndestination:/topic/t", "").await;
    client.send("/topic/t", "first").await;
    assert_eq!(client.read_message().await.get_header("subscription"), None);
    client.send_with_receipt("UNSUBSCRIBE\ndestination:/topic/t", "").await;
    client.send("/topic/t", "second").await;
    assert!(client.receive_pending().await.is_empty());

    client.subscribe("/topic/t", "id:1").await;
    let error = client.send_expecting_error("SUBSCRIBE\nid:1\ndestination:/topic/u").await;
    assert_eq!(&error["message"], "Duplicated subscription identifier");
}

async fn a_deleted_queue_is_an_error_that_names_the_subscription(transport: Listener) {
    let broker = TestBroker::start().await;
    let (amqp, mut client) =
        (AmqpClient::connect(&broker).await, StompClient::connect(&broker, transport).await);
    client.subscribe("/queue/q", "id:s").await;
    amqp.queue_delete("q".into(), Default::default()).await.unwrap();
    assert_eq!(&client.read_error().await["subscription"], "s");
}

async fn unsubscribing_from_an_exchange_keeps_its_durable_queue(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    let headers = "id:d\ndurable:true\nauto-delete:false\nexclusive:false\nx-queue-name:q";
    client.subscribe("/exchange/amq.direct/k", headers).await;
    client.send_with_receipt(&format!("UNSUBSCRIBE\n{headers}"), "").await;
    client.send("/exchange/amq.direct/k", "kept").await;
    client.subscribe("/amq/queue/q", "").await;
    assert_eq!(client.read_message().await.text(), "kept");
}

async fn a_send_to_a_queue_that_cannot_exist_is_refused(transport: Listener) {
    let broker = TestBroker::start().await;
    for name in [r"a\nb", "a%0Db"] {
        let client = StompClient::connect(&broker, transport).await;
        let error = client.send_expecting_error(&format!("SEND\ndestination:/queue/{name}")).await;
        assert_eq!(&error["message"], "Invalid destination");
    }
}

async fn a_durable_subscription_can_have_a_quorum_queue(transport: Listener) {
    let broker = TestBroker::start().await;
    let (mut client, amqp) =
        (StompClient::connect(&broker, transport).await, AmqpClient::connect(&broker).await);
    client
        .subscribe(
            "/topic/a",
            "durable:true\nauto-delete:false\nx-queue-name:q\nx-queue-type:quorum",
        )
        .await;
    // This would be refused if the queue were of another type.
    amqp.declare_queue("q", table! { "x-queue-type" => "quorum" }).await;
    amqp.publish_to_queue("q", &["hello"]).await;
    assert_eq!(client.read_message().await.text(), "hello");
}
