//! Publishers that send more than fits in memory.

use futures_util::future::join_all;
use lapin::BasicProperties;
use serde_json::{Value as Json, json};
use tokio::io::AsyncWriteExt;
use trivium::Listener;
use trivium::broker::Alarm;

use super::LimitedBroker;
use super::loads::{Endpoint, build_body, consume_numbers};
use crate::harness::amqp::*;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, TestBroker, wait_until};

#[tokio::test]
async fn a_fleet_that_outruns_the_disk_raises_no_alarm() {
    const DEVICE_COUNT: usize = 500;
    const MESSAGE_COUNT: usize = 50;
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_bound_queue("all", "amq.topic", "#").await;
    let devices =
        join_all((0..DEVICE_COUNT).map(|_| MqttClient::connect_anonymous(&broker.process))).await;
    join_all(devices.into_iter().map(async |mut device| {
        let ids = (1..=MESSAGE_COUNT as u16).map(to_packet_id);
        for id in ids.clone() {
            device.send_publish(build_publish("fleet", build_body(0, 8000), AtLeastOnce), id).await;
        }
        for id in ids {
            assert_eq!(device.read_response().await, puback(id));
        }
    }))
    .await;
    consume_numbers(&broker.process, "all", DEVICE_COUNT * MESSAGE_COUNT).await;
    broker.assert_bounded_and_unblocked().await;
    broker.assert_no_memory_alarm();
}

#[tokio::test]
async fn many_large_messages_at_once_are_all_confirmed() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_bound_queue("all", "amq.topic", "#").await;
    let endpoints = broker.list_endpoints().into_iter().cycle();
    let publishers = join_all(endpoints.take(24).map(Endpoint::connect_publisher)).await;
    let publishing = publishers
        .into_iter()
        .zip(0..)
        .map(|(publisher, number)| publisher.publish("large", number..number + 1, 8 << 20));
    join_all(publishing).await;
    let mut numbers = consume_numbers(&broker.process, "all", 24).await;
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..24));
    broker.assert_bounded_and_unblocked().await;
}

#[tokio::test]
async fn abandoned_uploads_do_not_block_other_publishers() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_bound_queue("all", "amq.topic", "#").await;
    let endpoints = broker.list_endpoints();
    let _uploads = [
        endpoints[0].begin_upload(7 << 20, 8_000_000).await,
        endpoints[3].begin_upload(7 << 20, 8_000_000).await,
    ];
    endpoints[4].publish("small", 0..5, 100_000).await;
    endpoints[4].publish("medium", 5..10, 4 << 20).await;
    assert!(!broker.process.read_log().contains("wait for its memory"));
    endpoints[2].publish("large", 10..11, 8 << 20).await;
    assert_eq!(consume_numbers(&broker.process, "all", 11).await, Vec::from_iter(0..11));
    broker.assert_bounded_and_unblocked().await;
}

#[tokio::test]
async fn a_transaction_or_a_message_that_cannot_fit_is_rejected() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_queue("q", table! {}).await;
    let commit = async |message_count: usize| {
        let (channel, body) = (amqp.open_channel().await, build_body(0, 1 << 20));
        channel.tx_select().await?;
        for _ in 0..message_count {
            channel
                .basic_publish(
                    "".into(),
                    "q".into(),
                    Default::default(),
                    &body,
                    persistent_properties(),
                )
                .await?;
        }
        channel.tx_commit().await
    };
    let (code, text) = expect_amqp_error(commit(32).await);
    assert!(code == 406 && text.contains("a quarter of memory-limit"), "{text}");
    commit(31).await.unwrap();
    assert_eq!(amqp.get_ready_count("q").await, Some(31));
    broker.assert_bounded_and_unblocked().await;

    let small = BrokerProcess::start(&["--memory-limit=80MiB"]);
    let stomp = StompClient::connect(&small, Listener::Stomp).await;
    let error = stomp.send_expecting_error("SEND\ndestination:q\ncontent-length:10485761").await;
    assert_eq!(error.text(), "The body is over 10485760 bytes\n");
}

#[tokio::test]
async fn broadcasts_to_many_queues_without_consumers_raise_no_alarm() {
    const QUEUE_COUNT: usize = 10_000;
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    for name in (0..QUEUE_COUNT).map(|index| index.to_string()) {
        let declare = lapin::options::QueueDeclareOptions { nowait: true, ..Default::default() };
        amqp.queue_declare(name.as_str().into(), declare, table! {}).await.unwrap();
        let bind = lapin::options::QueueBindOptions { nowait: true };
        amqp.queue_bind(name.into(), "amq.fanout".into(), "".into(), bind, table! {})
            .await
            .unwrap();
    }
    for number in 0..200 {
        amqp.publish("amq.fanout", "", build_body(number, 16), BasicProperties::default()).await;
    }
    assert_eq!(consume_numbers(&broker.process, "9999", 200).await, Vec::from_iter(0..200));
    broker.assert_bounded_and_unblocked().await;
    broker.assert_no_memory_alarm();
}

#[tokio::test]
async fn a_priority_queue_is_rejected_if_a_backlog_at_each_priority_would_not_fit() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    for _ in 0..1000 {
        amqp.declare_queue("deleted", table! {"x-max-priority" => 255}).await;
        amqp.queue_delete("deleted".into(), Default::default()).await.unwrap();
    }
    let mut queue_count = 0;
    let error = loop {
        let (name, arguments) = (queue_count.to_string(), table! {"x-max-priority" => 255});
        match amqp.queue_declare(name.as_str().into(), Default::default(), arguments).await {
            Ok(_) => queue_count += 1,
            Err(error) => break error,
        }
        assert!(queue_count < 1000);
    };
    assert!(error.to_string().contains("memory-limit"), "{error}");
    assert!(queue_count > 50, "{queue_count}");
}

#[tokio::test]
async fn concurrent_http_requests_stay_within_the_limit() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_queue("q", table! {}).await;
    let http = HttpClient::as_guest(&broker.process);
    let publish = async |payload: &str, properties: &Json| {
        let body = json!({"routing_key": "q", "payload": payload, "properties": properties});
        http.request("POST", "/api/exchanges/%2F/amq.default/publish", body).await.status
    };
    let (payload, no_properties) = ("x".repeat(8 << 20), json!({}));
    assert_eq!(join_all((0..8).map(|_| publish(&payload, &no_properties))).await, [200; 8]);
    assert_eq!(publish("", &json!({"headers": {"list": vec![0; 1 << 20]}})).await, 400);
    let get = json!({"count": 100, "ackmode": "ack_requeue_true"});
    let gets = (0..4).map(|_| http.request("POST", "/api/queues/%2F/q/get", get.clone()));
    assert!(join_all(gets).await.iter().all(|response| response.status == 200));
    let definitions = json!({"queues": [], "comment": "x".repeat(10 << 20)});
    assert_eq!(http.request("POST", "/api/definitions", definitions).await.status, 400);
    broker.assert_bounded_and_unblocked().await;
}

#[tokio::test]
async fn subscriptions_stop_at_the_limit_and_their_alarm_clears_once_their_clients_have_gone() {
    let broker = LimitedBroker::start().await;
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_queue("existing", table! {}).await;
    let mut clients =
        join_all((0..10).map(|_| MqttClient::connect_anonymous(&broker.process))).await;
    for index in 0.. {
        let filter = format!("{index:060000}");
        if clients[index % 10].subscribe(&filter, options_with_qos(AtMostOnce), 0).await >= 0x80 {
            break;
        }
    }
    assert!(broker.process.read_log().contains("Memory alarm, publishers are blocked"));
    amqp.declare_queue("existing", table! {}).await;
    let channel = amqp.open_channel().await;
    let (code, text) =
        expect_amqp_error(channel.queue_declare("new".into(), Default::default(), table! {}).await);
    assert!(code == 406 && text.contains("memory-limit"), "{text}");

    drop(clients);
    broker.assert_bounded_and_unblocked().await;
    amqp.publish_to_queue("existing", &["after"]).await;
}

#[tokio::test]
async fn a_blocked_client_that_closes_its_socket_is_disconnected() {
    let broker = TestBroker::start().await;
    let admin = broker.server.broker().admin();
    admin.set_limit(Alarm::Memory, 0).unwrap();
    let mut idle = MqttClient::connect_anonymous(&broker).await;
    let mut congested =
        MqttClient::connect(&broker, Connect { keep_alive: 4, ..clean_session("") }).await;
    let mut staying = MqttClient::connect_anonymous(&broker).await;
    wait_until("the alarm", async || !admin.alarms().is_empty()).await;
    for client in [&mut idle, &mut congested, &mut staying] {
        client.send_publish(build_publish("blocked", "", AtLeastOnce), to_packet_id(1)).await;
    }
    // The close of this socket cannot be sent before the data that fills it.
    let mut socket = congested.into_socket();
    while socket.try_write(&[0xc0, 0].repeat(1 << 15)).is_ok() {}
    socket.shutdown().await.unwrap();
    drop((idle, socket));
    wait_until("the disconnections", async || admin.connections(None).unwrap().len() == 1).await;

    admin.set_limit(Alarm::Memory, u64::MAX).unwrap();
    assert!(matches!(staying.read_response().await, Packet::PublishAck(_)));
}
