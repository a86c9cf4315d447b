//! Retained messages.

use super::{advance_seconds, start_with_fixed_clock};
use crate::harness::mqtt::*;
use crate::harness::{BrokerProcess, TestBroker};

#[tokio::test]
async fn later_subscribers_get_the_last_value_with_the_retain_flag() {
    let broker = TestBroker::start().await;
    let mut early = MqttClient::connect_and_subscribe(
        &broker,
        clean_session("early"),
        "/examples/#",
        AtLeastOnce,
    )
    .await;
    for body in ["old", "new"] {
        early.publish(build_retained("/examples/test1", body, ExactlyOnce)).await;
        assert!(!early.receive().await.retain);
    }
    early.publish(build_publish("/examples/test1", "not retained", AtMostOnce)).await;
    for qos in [AtMostOnce, AtLeastOnce, ExactlyOnce] {
        let received =
            MqttClient::connect_and_subscribe(&broker, clean_session(""), "/examples/#", qos)
                .await
                .drain()
                .await;
        let received: Vec<_> = received
            .iter()
            .map(|message| (get_payload_text(message), message.qos, message.retain))
            .collect();
        assert_eq!(received, [("new", qos, true)]);
    }
}

#[tokio::test]
async fn values_and_their_removal_survive_a_crash() {
    let mut broker = BrokerProcess::start(&[]);
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.publish(build_retained("a", "kept", AtMostOnce)).await;
    device.publish(build_retained("b", "removed", AtLeastOnce)).await;
    device.publish(build_retained("b", "", AtLeastOnce)).await;
    broker.crash_and_restart();
    let received = MqttClient::connect_and_subscribe(&broker, clean_session(""), "#", AtLeastOnce)
        .await
        .drain()
        .await;
    assert_eq!((get_payload_texts(&received), received[0].qos), (vec!["kept"], AtMostOnce));
}

#[tokio::test]
async fn retain_handling_controls_when_retained_messages_are_sent() {
    let broker = TestBroker::start().await;
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_retained("t", "x", AtLeastOnce))
        .await;
    for (retain_handling, expected) in [
        (RetainHandling::AtSubscribe, 2),
        (RetainHandling::AtSubscribeNew, 1),
        (RetainHandling::NoAtSubscribe, 0),
    ] {
        let mut device = MqttClient::connect_anonymous(&broker).await;
        for _ in 0..2 {
            device
                .subscribe(
                    "t",
                    SubscriptionOptions { retain_handling, ..options_with_qos(AtLeastOnce) },
                    0,
                )
                .await;
        }
        assert_eq!(device.drain().await.len(), expected, "{retain_handling:?}");
    }
}

#[tokio::test]
async fn a_value_expires_across_a_restart() {
    let broker = start_with_fixed_clock().await;
    let expiring =
        PublishProperties { message_expiry_interval: 60.try_into().ok(), ..Default::default() };
    let value = Publish { properties: Some(expiring), ..build_retained("t", "x", AtLeastOnce) };
    MqttClient::connect_anonymous(&broker).await.publish(value).await;
    advance_seconds(&broker, 45);
    let broker = broker.restart().await;
    let received = MqttClient::connect_and_subscribe(&broker, clean_session(""), "t", AtLeastOnce)
        .await
        .receive()
        .await;
    assert_eq!(get_properties(&received).message_expiry_interval, 15.try_into().ok());
    advance_seconds(&broker, 15);
    assert_eq!(
        MqttClient::connect_and_subscribe(&broker, clean_session(""), "t", AtLeastOnce)
            .await
            .drain()
            .await,
        []
    );
}

#[tokio::test]
async fn a_retained_replay_larger_than_the_qos_0_limit_is_complete() {
    let broker = TestBroker::start().await;
    let (mut publisher, value) = (MqttClient::connect_anonymous(&broker).await, "x".repeat(10_000));
    for number in 0..3000 {
        publisher
            .send_publish(
                build_retained(&format!("t/{number}"), &value, AtMostOnce),
                to_packet_id(1),
            )
            .await;
    }
    publisher.ping().await;
    assert_eq!(
        MqttClient::connect_and_subscribe(&broker, clean_session(""), "t/+", AtMostOnce)
            .await
            .drain()
            .await
            .len(),
        3000
    );
}
