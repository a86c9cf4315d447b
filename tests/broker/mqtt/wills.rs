//! Wills.

use rmqtt_codec::v5::DisconnectReasonCode::DisconnectWithWillMessage;

use super::{advance_seconds, start_with_fixed_clock};
use crate::harness::mqtt::*;
use crate::harness::{BrokerProcess, HasListeners, TestBroker};

fn build_default_will(delay_s: u32) -> LastWill {
    build_will("gone", "d", delay_s)
}

async fn connect_with_will(broker: &impl HasListeners, delay_s: u32, expiry_s: u32) -> MqttClient {
    let connect = Connect {
        last_will: Some(build_default_will(delay_s)),
        session_expiry_interval_secs: expiry_s,
        ..persistent_session("d")
    };
    MqttClient::connect(broker, connect).await
}

async fn connect_observer(broker: &impl HasListeners) -> MqttClient {
    MqttClient::connect_and_subscribe(broker, persistent_session("watcher"), "gone", AtLeastOnce)
        .await
}

#[tokio::test]
async fn only_a_normal_disconnect_discards_a_will() {
    let broker = TestBroker::start().await;
    let mut observer = connect_observer(&broker).await;
    connect_with_will(&broker, 0, 0).await.disconnect().await;
    assert_eq!(observer.drain().await, []);

    connect_with_will(&broker, 0, 0).await.drop_connection().await;
    connect_with_will(&broker, 0, 60)
        .await
        .disconnect_with(Disconnect::new(DisconnectWithWillMessage))
        .await;
    let mut violator = connect_with_will(&broker, 0, 0).await;
    violator.write(b"\0\0").await;
    violator.read_disconnect_reason().await;
    let mut silent = MqttClient::connect(
        &broker,
        Connect { last_will: Some(build_default_will(0)), keep_alive: 1, ..clean_session("d") },
    )
    .await;
    assert_eq!(silent.read_disconnect_reason().await, 0x8d);
    assert_eq!(observer.drain().await.len(), 4);
}

#[tokio::test]
async fn a_will_has_properties_and_can_be_retained() {
    let broker = TestBroker::start().await;
    let expected = PublishProperties {
        content_type: Some("text/plain".into()),
        user_properties: vec![("a".into(), "1".into())],
        ..Default::default()
    };
    let PublishProperties { content_type, user_properties, .. } = expected.clone();
    let last_will =
        Some(LastWill { retain: true, content_type, user_properties, ..build_default_will(5) });
    MqttClient::connect(&broker, Connect { last_will, ..clean_session("d") })
        .await
        .drop_connection()
        .await;
    let received = connect_observer(&broker).await.receive().await;
    assert_eq!((received.retain, get_properties(&received)), (true, expected));
}

#[tokio::test]
async fn a_will_waits_for_its_delay_or_the_sessions_end() {
    let broker = start_with_fixed_clock().await;
    let mut observer = connect_observer(&broker).await;
    for (delay_s, expiry_s) in [(10, 60), (60, 10)] {
        connect_with_will(&broker, delay_s, expiry_s).await.drop_connection().await;
        advance_seconds(&broker, 9);
        assert_eq!(observer.drain().await, []);
        advance_seconds(&broker, 1);
        assert_eq!(observer.receive().await.payload, "d");
        advance_seconds(&broker, 60);
        assert_eq!(observer.drain().await, []);
    }
}

#[tokio::test]
async fn resuming_the_session_cancels_a_delayed_will_and_replacing_it_does_not() {
    let broker = start_with_fixed_clock().await;
    let mut observer = connect_observer(&broker).await;
    for (connect, expected) in [(persistent_session("d"), 0), (clean_session("d"), 1)] {
        connect_with_will(&broker, 10, 60).await.drop_connection().await;
        let _reconnected = MqttClient::connect(&broker, connect).await;
        advance_seconds(&broker, 20);
        assert_eq!(observer.drain().await.len(), expected);
    }
}

#[tokio::test]
async fn a_stored_sessions_will_is_published_after_a_crash() {
    let mut broker = BrokerProcess::start(&[]);
    connect_observer(&broker).await.disconnect().await;
    let _device = connect_with_will(&broker, 1, 60).await;
    broker.crash_and_restart();
    assert_eq!(connect_observer(&broker).await.receive().await.payload, "d");
}

#[tokio::test]
async fn a_will_needs_a_topic_name() {
    let broker = TestBroker::start().await;
    let last_will = Some(LastWill { topic: "a/#".into(), ..build_default_will(0) });
    assert_eq!(
        MqttClient::connect(&broker, Connect { last_will, ..clean_session("d") })
            .await
            .connack
            .reason_code as u8,
        0x90
    );
}
