//! Messages exchanged between STOMP and MQTT 5.

use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;

on_every_transport!(properties_become_headers, headers_become_properties);

async fn properties_become_headers(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::connect(&broker, transport).await;
    client.subscribe("/topic/beds.*", "").await;
    let pairs = [("unit", "°C"), ("note", "1\nforged:yes"), ("destination", "/queue/forged")];
    let properties = Some(PublishProperties {
        content_type: Some("text/plain".into()),
        correlation_data: Some("7".into()),
        response_topic: Some("answers/d".into()),
        user_properties: pairs.map(|(name, value)| (name.into(), value.into())).into(),
        ..Default::default()
    });
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.publish(Publish { properties, ..build_publish("beds/north", "21", AtLeastOnce) }).await;
    let frame = client.read_message().await;
    for (name, value) in [
        ("destination", "/topic/beds.north"),
        ("persistent", "true"),
        ("content-type", "text/plain"),
        ("correlation-id", "7"),
        ("x-reply-to-topic", "answers.d"),
        ("unit", "°C"),
        ("note", r"1\nforged\cyes"),
    ] {
        assert_eq!(&frame[name], value);
    }
}

async fn headers_become_properties(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "beds/+", AtLeastOnce).await;
    let head = "SEND\ndestination:/topic/beds.north\npersistent:true\ncontent-type:text/plain\n\
        correlation-id:7\nx-reply-to-topic:answers.page\nfan:on";
    StompClient::connect(&broker, transport).await.send_with_receipt(head, "command").await;
    let received = device.receive().await;
    let expected = PublishProperties {
        content_type: Some("text/plain".into()),
        correlation_data: Some("7".into()),
        response_topic: Some("answers/page".into()),
        user_properties: vec![("fan".into(), "on".into())],
        ..Default::default()
    };
    assert_eq!((&*received.topic, received.qos), ("beds/north", AtLeastOnce));
    assert_eq!(get_properties(&received), expected);
}
