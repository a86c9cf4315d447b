//! Persistent sessions.

use trivium::broker::DiscardReason;

use super::{advance_seconds, start_with_fixed_clock};
use crate::harness::amqp::AmqpClient;
use crate::harness::mqtt::*;
use crate::harness::{BrokerProcess, TestBroker};

#[tokio::test]
async fn an_offline_session_keeps_all_but_qos_0() {
    let broker = TestBroker::start().await;
    MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", ExactlyOnce)
        .await
        .disconnect()
        .await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for (body, qos) in [("0", AtMostOnce), ("1", AtLeastOnce), ("2", ExactlyOnce)] {
        publisher.publish(build_publish("t", body, qos)).await;
    }
    assert_eq!(broker.get_discard_count(DiscardReason::SlowSubscriber), 1);
    drop(publisher);
    let broker = broker.restart().await;
    let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
    assert!(device.connack.session_present);
    let received = device.drain().await;
    let received: Vec<_> = received
        .iter()
        .map(|message| (get_payload_text(message), message.qos, message.dup))
        .collect();
    assert_eq!(received, [("1", AtLeastOnce, false), ("2", ExactlyOnce, false)]);
}

#[tokio::test]
async fn unacknowledged_messages_are_resent_with_their_packet_ids() {
    let mut broker = BrokerProcess::start(&[]);
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce).await;
    let mut sent = Vec::new();
    for body in ["a", "b", "c"] {
        device.publish(build_publish("t", body, AtLeastOnce)).await;
        sent.push(Publish { dup: true, ..device.receive_unacked().await });
    }
    device.send(puback(sent.remove(1).packet_id.unwrap())).await;
    device.drop_connection().await;
    for _ in ["after a reconnection", "after a crash"] {
        let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
        assert_eq!([device.receive_unacked().await, device.receive_unacked().await], sent[..]);
        assert!(!device.has_delivery().await);
        broker.crash_and_restart();
    }
}

#[tokio::test]
async fn subscriptions_survive_a_crash_with_their_options() {
    let mut broker = BrokerProcess::start(&[]);
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "ended", AtLeastOnce)
            .await;
    device
        .subscribe(
            "kept/+",
            SubscriptionOptions { retain_as_published: true, ..options_with_qos(ExactlyOnce) },
            9,
        )
        .await;
    device.unsubscribe("ended").await;
    broker.crash_and_restart();
    let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
    assert_eq!(device.publish(build_publish("ended", "", AtLeastOnce)).await, 0x10);
    device.publish(build_retained("kept/a", "x", ExactlyOnce)).await;
    let received = device.receive().await;
    let identifier = get_properties(&received).subscription_ids[0].get();
    assert_eq!((received.qos, received.retain, identifier), (ExactlyOnce, true, 9));
    assert_eq!(device.unsubscribe("kept/+").await, 0);
    assert_eq!(device.publish(build_publish("kept/a", "", AtLeastOnce)).await, 0x10);
}

#[tokio::test]
async fn a_takeover_does_not_wait_for_a_connection_that_is_stuck() {
    let broker = TestBroker::start().await;
    let mut old =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for number in 0..20 {
        publisher.publish(build_publish("t", vec![number; 1 << 20], AtLeastOnce)).await;
    }
    let mut new = MqttClient::connect(&broker, persistent_session("d")).await;
    let numbers = new.drain().await.into_iter().map(|message| message.payload[0]);
    assert!(numbers.eq(0..20));
    assert_eq!(old.read_disconnect_reason().await, 0x8e);
    new.ping().await;
}

#[tokio::test]
async fn of_many_connections_with_one_id_one_remains() {
    let broker = TestBroker::start().await;
    let connects = (0..50).map(|index| {
        MqttClient::connect(
            &broker,
            if index % 2 == 0 { persistent_session("d") } else { clean_session("d") },
        )
    });
    let competing_clients = futures_util::future::join_all(connects).await;
    let mut last =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "t", AtLeastOnce).await;
    for mut competing_client in competing_clients {
        assert_eq!(competing_client.read_disconnect_reason().await, 0x8e);
    }
    last.publish(build_publish("t", "mine", AtLeastOnce)).await;
    assert_eq!(get_payload_texts(&last.drain().await), ["mine"]);
}

#[tokio::test]
async fn a_clean_start_leaves_nothing_of_the_old_session() {
    let mut broker = BrokerProcess::start(&[]);
    let mut old =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce).await;
    old.publish(build_publish("t", "old", AtLeastOnce)).await;
    let new =
        MqttClient::connect(&broker, Connect { clean_start: true, ..persistent_session("d") })
            .await;
    assert!(!new.connack.session_present);
    broker.crash_and_restart();
    let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
    assert_eq!(device.publish(build_publish("t", "new", AtLeastOnce)).await, 0x10);
    assert_eq!(device.drain().await, []);
}

#[tokio::test]
async fn expiry_counts_from_the_disconnection_and_through_a_restart() {
    let broker = start_with_fixed_clock().await;
    let device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce).await;
    advance_seconds(&broker, 2 * HOUR_S);
    device.disconnect().await;
    advance_seconds(&broker, HOUR_S - 10);
    let broker = broker.restart().await;
    let amqp = AmqpClient::connect(&broker).await;
    assert_eq!(amqp.get_ready_count("mqtt-subscription-d").await, Some(0));
    advance_seconds(&broker, 10);
    assert!(!MqttClient::connect(&broker, persistent_session("d")).await.connack.session_present);
    assert_eq!(amqp.get_ready_count("mqtt-subscription-d").await, None);
}

#[tokio::test]
async fn disconnect_may_change_the_expiry() {
    let broker = start_with_fixed_clock().await;
    for (expiry_s, is_kept) in [(0, false), (3 * HOUR_S, true)] {
        let disconnect =
            Disconnect { session_expiry_interval_secs: Some(expiry_s), ..Default::default() };
        MqttClient::connect(&broker, persistent_session("d"))
            .await
            .disconnect_with(disconnect)
            .await;
        advance_seconds(&broker, expiry_s * 2 / 3);
        assert_eq!(
            MqttClient::connect(&broker, persistent_session("d")).await.connack.session_present,
            is_kept
        );
    }
}

#[tokio::test]
async fn queued_messages_expire_and_report_their_remaining_interval() {
    let broker = start_with_fixed_clock().await;
    MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce)
        .await
        .disconnect()
        .await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for seconds in [60u32, 10] {
        let expiring = PublishProperties {
            message_expiry_interval: seconds.try_into().ok(),
            ..Default::default()
        };
        publisher
            .publish(Publish { properties: Some(expiring), ..build_publish("t", "", AtLeastOnce) })
            .await;
    }
    advance_seconds(&broker, 20);
    let received = MqttClient::connect(&broker, persistent_session("d")).await.drain().await;
    let remaining_expiry: Vec<_> =
        received.iter().map(|message| get_properties(message).message_expiry_interval).collect();
    assert_eq!(remaining_expiry, [40.try_into().ok()]);
}

#[tokio::test]
async fn an_offline_session_backlog_can_be_capped() {
    for (flag, expected) in
        [("--mqtt-max-session-messages=2", &["b", "c"][..]), ("--mqtt-session-message-ttl=0s", &[])]
    {
        let broker = BrokerProcess::start(&[flag]);
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce)
            .await
            .disconnect()
            .await;
        let mut publisher = MqttClient::connect_anonymous(&broker).await;
        for body in ["a", "b", "c"] {
            publisher.publish(build_publish("t", body, AtLeastOnce)).await;
        }
        assert_eq!(
            get_payload_texts(
                &MqttClient::connect(&broker, persistent_session("d")).await.drain().await
            ),
            expected
        );
    }
}

#[tokio::test]
async fn deleting_its_queue_ends_a_session() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce).await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.queue_delete("mqtt-subscription-d".into(), Default::default()).await.unwrap();
    assert_eq!(device.read_disconnect_reason().await, 0x98);
    assert!(
        !MqttClient::connect_and_subscribe(&broker, persistent_session("d"), "t", AtLeastOnce)
            .await
            .connack
            .session_present
    );
}

#[tokio::test]
async fn client_ids_that_are_invalid_queue_names_get_distinct_queues() {
    let broker = TestBroker::start().await;
    let ids = ["ab".into(), "a\nb".into(), "x".repeat(300), "x".repeat(301)];
    for id in &ids {
        MqttClient::connect_and_subscribe(&broker, persistent_session(id), id, AtLeastOnce)
            .await
            .disconnect()
            .await;
        MqttClient::connect_anonymous(&broker)
            .await
            .publish(build_publish(id, id, AtLeastOnce))
            .await;
    }
    for id in &ids {
        assert_eq!(
            get_payload_texts(
                &MqttClient::connect(&broker, persistent_session(id)).await.drain().await
            ),
            [id]
        );
    }
}

#[tokio::test]
async fn an_ack_for_several_filters_means_all_are_durable() {
    let mut broker = BrokerProcess::start(&[]);
    let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
    device.write(b"\x82\x13\0\x01\0\0\x01a\x01\0\x01b\x01\0\x01c\x01\0\x01d\x01").await;
    assert!(matches!(device.read_response().await, Packet::SubscribeAck(_)));
    device.write(b"\xa2\x09\0\x02\0\0\x01a\0\x01c").await;
    assert!(matches!(device.read_response().await, Packet::UnsubscribeAck(_)));
    broker.crash_and_restart();
    let mut device = MqttClient::connect(&broker, persistent_session("d")).await;
    for topic in ["a", "b", "c", "d"] {
        device.publish(build_publish(topic, topic, AtLeastOnce)).await;
    }
    assert_eq!(get_payload_texts(&device.drain().await), ["b", "d"]);
}

#[tokio::test]
async fn a_message_expires_while_blocked_by_receive_maximum() {
    let broker = start_with_fixed_clock().await;
    let connect = Connect { receive_max: Some(to_packet_id(1)), ..clean_session("d") };
    let mut device = MqttClient::connect_and_subscribe(&broker, connect, "t", ExactlyOnce).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    publisher.publish(build_publish("t", "first", ExactlyOnce)).await;
    let first = device.receive_unacked().await.packet_id.unwrap();
    device.send(pubrec(first)).await;
    assert_eq!(device.read_response().await, pubrel(first));
    let message_expiry_interval = 5.try_into().ok();
    let properties = Some(PublishProperties { message_expiry_interval, ..Default::default() });
    publisher.publish(Publish { properties, ..build_publish("t", "stale", AtLeastOnce) }).await;
    advance_seconds(&broker, 10);
    device.send(pubcomp(first)).await;
    assert_eq!(device.drain().await, []);
    assert_eq!(broker.get_discard_count(DiscardReason::Expired), 1);
}
