//! Topics, filters, and the QoS of deliveries.

use trivium::broker::DiscardReason;

use crate::harness::TestBroker;
use crate::harness::mqtt::*;

#[tokio::test]
async fn filters_match_alike_for_live_and_retained_messages() {
    let broker = TestBroker::start().await;
    let long = format!("{}/", "long".repeat(63)).repeat(255);
    let topics = [
        "$x/a",
        "*",
        "/",
        "/a",
        "a",
        "a.b",
        "a/",
        "a/*",
        "a//c",
        "a/b",
        "foo.bar/bar.foo",
        &long,
        "é/温",
    ];
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for (filter, expected) in [
        ("#", &topics[1..]),
        ("+", &["*", "a", "a.b"]),
        ("+/a", &["/a"]),
        ("$x/+", &["$x/a"]),
        ("*", &["*"]),
        ("a/*", &["a/*"]),
        ("a.b", &["a.b"]),
        ("a/+", &["a/", "a/*", "a/b"]),
        ("a/#", &["a", "a/", "a/*", "a//c", "a/b"]),
        ("a/+/c", &["a//c"]),
        ("/#", &["/", "/a"]),
        ("foo.bar/+", &["foo.bar/bar.foo"]),
        ("é/+", &["é/温"]),
        (&long, &[&long]),
    ] {
        let mut live =
            MqttClient::connect_and_subscribe(&broker, clean_session("live"), filter, AtMostOnce)
                .await;
        let _ = live.drain().await;
        for topic in topics {
            publisher.publish(build_retained(topic, "value", AtMostOnce)).await;
        }
        let late =
            MqttClient::connect_and_subscribe(&broker, clean_session("late"), filter, AtMostOnce)
                .await;
        for mut subscriber in [live, late] {
            let mut received: Vec<_> =
                subscriber.drain().await.into_iter().map(|message| message.topic).collect();
            received.sort();
            assert_eq!(received, expected, "{filter}");
        }
    }
}

#[tokio::test]
async fn delivery_qos_is_the_minimum_of_published_and_granted() {
    let broker = TestBroker::start().await;
    let levels = [AtMostOnce, AtLeastOnce, ExactlyOnce];
    let mut device = MqttClient::connect_anonymous(&broker).await;
    for granted in [ExactlyOnce, AtMostOnce, AtLeastOnce] {
        assert_eq!(device.subscribe("t", options_with_qos(granted), 0).await, granted as u8);
        for published in levels {
            device.publish(build_publish("t", "", published)).await;
            assert_eq!(device.receive().await.qos as u8, (granted as u8).min(published as u8));
        }
    }
    assert_eq!(device.drain().await, []);
}

#[tokio::test]
async fn overlapping_filters_give_one_copy_at_the_highest_qos() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "#", AtMostOnce).await;
    device.subscribe("a/+", options_with_qos(AtLeastOnce), 0).await;
    device.subscribe("a/b", options_with_qos(ExactlyOnce), 0).await;
    for topic in ["a/b", "x", "a/c"] {
        device.publish(build_publish(topic, topic, ExactlyOnce)).await;
    }
    let received = device.drain().await;
    let received: Vec<_> =
        received.iter().map(|message| (get_payload_text(message), message.qos)).collect();
    assert_eq!(received, [("a/b", ExactlyOnce), ("x", AtMostOnce), ("a/c", AtLeastOnce)]);
}

#[tokio::test]
async fn unsubscribing_ends_one_filter() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "a/*", AtLeastOnce).await;
    device.subscribe("a/+", options_with_qos(AtLeastOnce), 0).await;
    assert_eq!([device.unsubscribe("a/+").await, device.unsubscribe("a/+").await], [0, 0x11]);
    assert_eq!(device.publish(build_publish("a/b", "lost", AtLeastOnce)).await, 0x10);
    assert_eq!(device.publish(build_publish("a/*", "kept", AtLeastOnce)).await, 0);
    assert_eq!(get_payload_texts(&device.drain().await), ["kept"]);
}

#[tokio::test]
async fn a_slow_subscriber_loses_only_qos_0_and_that_is_counted() {
    const COUNT: usize = 200;
    let broker = TestBroker::start().await;
    let mut slow =
        MqttClient::connect_and_subscribe(&broker, clean_session("slow"), "t", AtLeastOnce).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for _ in 0..COUNT {
        publisher.publish(build_publish("t", vec![0; 256 << 10], AtMostOnce)).await;
        publisher.publish(build_publish("t", "reliable", AtLeastOnce)).await;
    }
    let dropped = broker.get_discard_count(DiscardReason::SlowSubscriber) as usize;
    assert!((1..=COUNT - 64).contains(&dropped), "{dropped} were dropped");
    let mut received = [0, 0];
    while received[1] < COUNT {
        received[slow.receive().await.qos as usize] += 1;
    }
    assert_eq!(received[0], COUNT - dropped);
}

#[tokio::test]
async fn a_sessions_filters_have_a_bound_on_their_levels() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    // With its 256 levels, each filter counts as 32 KiB towards the limit.
    let build_deep_filter = |number: u16| format!("{}{number:016129}", "/".repeat(255));
    for number in 0..1024 {
        assert_eq!(
            device.subscribe(&build_deep_filter(number), options_with_qos(AtLeastOnce), 0).await,
            1
        );
    }
    assert_eq!(
        device.subscribe(&build_deep_filter(1024), options_with_qos(AtLeastOnce), 0).await,
        0x97
    );
    assert_eq!(device.subscribe(&build_deep_filter(0), options_with_qos(ExactlyOnce), 0).await, 2);
    device.unsubscribe(&build_deep_filter(0)).await;
    assert_eq!(
        device.subscribe(&build_deep_filter(1024), options_with_qos(AtLeastOnce), 0).await,
        1
    );
}
