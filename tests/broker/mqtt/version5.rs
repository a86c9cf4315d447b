//! Properties, aliases, subscription options and flow control.

use trivium::broker::DiscardReason;

use crate::harness::TestBroker;
use crate::harness::mqtt::*;

fn with_alias(topic: &str, alias: u16) -> Publish {
    let properties =
        PublishProperties { topic_alias: Some(to_packet_id(alias)), ..Default::default() };
    Publish { properties: Some(properties), ..build_publish(topic, "", AtMostOnce) }
}

#[tokio::test]
async fn properties_are_passed_on_intact() {
    let broker = TestBroker::start().await;
    let long = "x".repeat(60_000);
    let pairs = [
        ("b", "1"),
        ("a", "2"),
        ("b", "3"),
        ("CC", "c"),
        (&long, &long),
        ("c", &long),
        ("d", &long),
    ];
    let sent = PublishProperties {
        correlation_data: Some(vec![0xff; 60_000].into()),
        content_type: Some((*long).into()),
        user_properties: pairs.map(|(name, value)| (name.into(), value.into())).into(),
        is_utf8_payload: true,
        response_topic: Some("v1.0/answers".into()),
        ..Default::default()
    };
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "t", AtLeastOnce).await;
    device
        .publish(Publish {
            properties: Some(sent.clone()),
            ..build_retained("t", "x", AtLeastOnce)
        })
        .await;
    device.subscribe("t", options_with_qos(AtLeastOnce), 0).await;
    for delivery_kind in ["live", "retained"] {
        assert!(get_properties(&device.receive().await) == sent, "{delivery_kind}");
    }
}

#[tokio::test]
async fn a_client_alias_maps_to_its_latest_topic_and_is_not_forwarded() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "#", AtMostOnce).await;
    for (topic, alias, expected) in
        [("a", 1, "a"), ("b", 64, "b"), ("", 1, "a"), ("c", 1, "c"), ("", 1, "c")]
    {
        device.publish(with_alias(topic, alias)).await;
        let received = device.receive().await;
        assert_eq!((&*received.topic, get_properties(&received).topic_alias), (expected, None));
    }
}

#[tokio::test]
async fn the_broker_uses_as_many_aliases_as_it_is_allowed() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_and_subscribe(
        &broker,
        Connect { topic_alias_max: 1, ..clean_session("d") },
        "#",
        AtMostOnce,
    )
    .await;
    for (topic, expected) in [
        ("a", ("a", Some(to_packet_id(1)))),
        ("b", ("b", None)),
        ("a", ("", Some(to_packet_id(1)))),
    ] {
        device.publish(build_publish(topic, "", AtMostOnce)).await;
        let received = device.receive().await;
        assert_eq!((&*received.topic, get_properties(&received).topic_alias), expected);
    }
}

#[tokio::test]
async fn a_packet_too_large_for_the_client_is_dropped_and_counted() {
    let broker = TestBroker::start().await;
    let (max_packet_size, receive_max) = (64.try_into().ok(), Some(to_packet_id(1)));
    let connect =
        Connect { max_packet_size, receive_max, topic_alias_max: 1, ..clean_session("d") };
    let mut device = MqttClient::connect_and_subscribe(&broker, connect, "t", AtLeastOnce).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for len in [57, 56, 1] {
        publisher.publish(build_publish("t", vec![0; len], AtLeastOnce)).await;
    }
    for len in [56, 1] {
        let received = device.receive().await;
        assert_eq!((&*received.topic, received.payload.len()), ("t", len));
    }
    assert_eq!(broker.get_discard_count(DiscardReason::Unrepresentable), 1);
}

#[tokio::test]
async fn receive_maximum_counts_a_delivery_until_it_is_complete() {
    let broker = TestBroker::start().await;
    let connect = Connect { receive_max: Some(to_packet_id(2)), ..clean_session("d") };
    let mut device = MqttClient::connect_and_subscribe(&broker, connect, "own", ExactlyOnce).await;
    device.subscribe("$share/g/shared", options_with_qos(AtLeastOnce), 0).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for topic in ["own", "shared", "own", "own"] {
        publisher.publish(build_publish(topic, "", ExactlyOnce)).await;
    }
    let (own, shared) = (
        device.receive_unacked().await.packet_id.unwrap(),
        device.receive_unacked().await.packet_id.unwrap(),
    );
    device.send(pubrec(own)).await;
    assert_eq!(device.read_response().await, pubrel(own));
    for completion in [pubcomp(own), puback(shared)] {
        assert!(!device.has_delivery().await);
        device.send(completion).await;
        device.receive_unacked().await;
    }
}

#[tokio::test]
async fn a_message_has_the_identifiers_of_all_matching_subscriptions() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.publish(build_retained("a/b", "x", AtMostOnce)).await;
    for (filter, identifier) in [("a/#", 1), ("a/+", 268_435_455), ("+/b", 0), ("other", 3)] {
        device.subscribe(filter, options_with_qos(AtMostOnce), identifier).await;
    }
    device.publish(build_publish("a/b", "", AtMostOnce)).await;
    let identifiers = |message: &Publish| {
        Vec::from_iter(get_properties(message).subscription_ids.iter().map(|id| id.get()))
    };
    let received: Vec<_> = device.drain().await.iter().map(identifiers).collect();
    assert_eq!(received, [vec![1], vec![268_435_455], vec![], vec![1, 268_435_455]]);
}

#[tokio::test]
async fn no_local_hides_only_the_clients_own_messages() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "a/also", AtLeastOnce).await;
    device.publish(build_retained("a/b", "own, retained", AtLeastOnce)).await;
    device
        .subscribe(
            "a/+",
            SubscriptionOptions { no_local: true, ..options_with_qos(AtLeastOnce) },
            0,
        )
        .await;
    device.publish(build_publish("a/b", "own", AtLeastOnce)).await;
    device.publish(build_publish("a/also", "own, by the other filter", AtLeastOnce)).await;
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("a/b", "another's", AtLeastOnce))
        .await;
    assert_eq!(get_payload_texts(&device.drain().await), ["own, by the other filter", "another's"]);
}
