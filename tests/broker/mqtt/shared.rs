//! Shared subscriptions.

use crate::harness::amqp::AmqpClient;
use crate::harness::mqtt::*;
use crate::harness::{BrokerProcess, HasListeners, TestBroker};

const FILTER: &str = "$share/g/t/#";
const QUEUE: &str = "mqtt-share-g/t/#";

async fn join_group(broker: &impl HasListeners, connect: Connect) -> MqttClient {
    MqttClient::connect_and_subscribe(broker, connect, FILTER, AtLeastOnce).await
}

#[tokio::test]
async fn members_receive_round_robin_and_each_group_gets_every_message() {
    let broker = TestBroker::start().await;
    let mut members = [
        join_group(&broker, clean_session("a")).await,
        join_group(&broker, clean_session("b")).await,
    ];
    let mut other =
        MqttClient::connect_and_subscribe(&broker, clean_session("c"), "$share/h/t/#", AtMostOnce)
            .await;
    for number in 0..6 {
        other.publish(build_publish("t/x", number.to_string(), AtLeastOnce)).await;
        assert_eq!(get_payload_text(&members[number % 2].receive().await), number.to_string());
        let copy = other.receive().await;
        assert_eq!((get_payload_text(&copy), copy.qos), (&*number.to_string(), AtMostOnce));
    }
}

#[tokio::test]
async fn unacked_messages_of_a_disconnected_member_are_redelivered() {
    let broker = TestBroker::start().await;
    let mut failing_member = join_group(&broker, persistent_session("a")).await;
    failing_member.publish(build_publish("t/x", "job", AtLeastOnce)).await;
    failing_member.receive_unacked().await;
    let mut remaining_member = join_group(&broker, clean_session("b")).await;
    failing_member.drop_connection().await;
    assert_eq!(remaining_member.receive().await.payload, "job");
}

#[tokio::test]
async fn an_offline_member_gets_what_it_missed_even_after_a_crash() {
    let mut broker = BrokerProcess::start(&[]);
    join_group(&broker, persistent_session("a")).await.disconnect().await;
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("t/x", "job", AtLeastOnce))
        .await;
    broker.crash_and_restart();
    assert_eq!(
        MqttClient::connect(&broker, persistent_session("a")).await.receive().await.payload,
        "job"
    );
}

#[tokio::test]
async fn the_queue_is_deleted_when_the_last_member_leaves() {
    let mut broker = BrokerProcess::start(&[]);
    let (mut first, second) = (
        join_group(&broker, persistent_session("a")).await,
        join_group(&broker, clean_session("b")).await,
    );
    let amqp = AmqpClient::connect(&broker).await;
    first.subscribe(FILTER, options_with_qos(AtMostOnce), 0).await;
    first.unsubscribe(FILTER).await;
    assert_eq!(amqp.get_ready_count(QUEUE).await, Some(0));
    second.drop_connection().await;
    assert_eq!(amqp.get_ready_count(QUEUE).await, None);

    let _clean_member = join_group(&broker, clean_session("b")).await;
    broker.crash_and_restart();
    assert_eq!(AmqpClient::connect(&broker).await.get_ready_count(QUEUE).await, None);
}

#[tokio::test]
async fn a_shared_subscription_is_independent_of_the_session_subscriptions() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.publish(build_retained("t/old", "not for shares", AtLeastOnce)).await;
    assert_eq!(device.subscribe(FILTER, options_with_qos(ExactlyOnce), 1).await, AtLeastOnce as u8);
    device.subscribe("t/x", options_with_qos(ExactlyOnce), 2).await;
    device.publish(build_publish("t/x", "both", ExactlyOnce)).await;
    let summary =
        |message: &Publish| (get_properties(message).subscription_ids[0].get(), message.qos as u8);
    let mut received: Vec<_> = device.drain().await.iter().map(summary).collect();
    received.sort();
    assert_eq!(received, [(1, 1), (2, 2)]);
}
