//! Subscribers that do not read.

use futures_util::future::join_all;
use lapin::BasicProperties;
use socket2::SockRef;

use super::LimitedBroker;
use super::loads::{build_body, consume_numbers, get_body_number};
use crate::harness::amqp::*;
use crate::harness::mqtt::*;

#[tokio::test]
async fn a_large_broadcast_is_shared_on_every_transport() {
    let broker = LimitedBroker::start().await;
    let endpoints = broker.list_endpoints();
    let mut subscribers =
        join_all(endpoints.iter().cycle().take(64).map(|endpoint| endpoint.subscribe("news")))
            .await;
    endpoints[0].publish("news", 7..8, 15 << 20).await;
    for subscriber in &mut subscribers[..endpoints.len()] {
        let body = subscriber.receive_body().await;
        assert_eq!((get_body_number(&body), body.len()), (7, 15 << 20));
    }
    broker.assert_bounded_and_unblocked().await;
    broker.assert_no_memory_alarm();
}

#[tokio::test]
async fn stalled_subscribers_of_distinct_large_messages_are_closed_when_another_waits() {
    let broker = LimitedBroker::start().await;
    let endpoints = broker.list_endpoints();
    let mut stalled = Vec::new();
    for (index, endpoint) in endpoints[..2].iter().enumerate() {
        stalled.push(endpoint.subscribe(&index.to_string()).await);
        endpoints[0].publish(&index.to_string(), 0..2, 15 << 20).await;
    }
    let mut reading = endpoints[2].subscribe("reading").await;
    endpoints[0].publish("reading", 1..2, 15 << 20).await;
    assert_eq!(get_body_number(&reading.receive_body().await), 1);
    broker.assert_bounded_and_unblocked().await;
    broker.assert_no_memory_alarm();
}

#[tokio::test]
async fn stalled_qos_0_subscribers_do_not_block_publishers() {
    let broker = LimitedBroker::start().await;
    let mut sockets = Vec::new();
    for _ in 0..500 {
        let mqtt = MqttClient::connect_and_subscribe(
            &broker.process,
            clean_session(""),
            "news",
            AtMostOnce,
        );
        let socket = mqtt.await.into_socket();
        SockRef::from(&socket).set_recv_buffer_size(4096).unwrap();
        sockets.push(socket);
    }
    let amqp = AmqpClient::connect(&broker.process).await;
    amqp.declare_bound_queue("reading", "amq.topic", "news").await;
    // The kernel takes the first few megabytes for each subscriber.
    for number in 0..1500 {
        amqp.publish("amq.topic", "news", build_body(number, 3000), BasicProperties::default())
            .await;
    }
    assert_eq!(consume_numbers(&broker.process, "reading", 1500).await, Vec::from_iter(0..1500));
    broker.assert_bounded_and_unblocked().await;
    broker.assert_no_memory_alarm();
}

#[tokio::test]
async fn stalled_subscribers_do_not_delay_a_smaller_message() {
    let broker = LimitedBroker::start().await;
    let (endpoint, mut stalled) = (broker.list_endpoints()[0], Vec::new());
    for topic in (0..8).map(|index| index.to_string()) {
        stalled.push(endpoint.subscribe(&topic).await);
        endpoint.publish(&topic, 0..1, 15 << 20).await;
    }
    let mut reading = endpoint.subscribe("reading").await;
    endpoint.publish("reading", 1..2, 2 << 20).await;
    assert_eq!(get_body_number(&reading.receive_body().await), 1);
    // In FIFO order, the message would have come only after at least six had been closed.
    assert!(broker.process.read_log().matches("has stopped reading").count() < 6);
    broker.assert_bounded_and_unblocked().await;
}
