//! Messages exchanged between MQTT and the other protocols.

use lapin::BasicProperties;
use lapin::types::AMQPValue;
use trivium::Listener;
use trivium::broker::DiscardReason;

use super::start_with_fixed_clock;
use crate::harness::TestBroker;
use crate::harness::amqp::{AmqpClient, get_header, persistent_properties, table};
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;

#[tokio::test]
async fn a_publish_reaches_amqp_with_its_properties() {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "v1/0.*").await;
    let sent = PublishProperties {
        correlation_data: Some("7".into()),
        message_expiry_interval: 60.try_into().ok(),
        content_type: Some("text/plain".into()),
        user_properties: vec![("a".into(), "first".into()), ("a".into(), "second".into())],
        response_topic: Some("answers/d".into()),
        ..Default::default()
    };
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device
        .publish(Publish {
            properties: Some(sent),
            ..build_publish("v1.0/temp", "21", AtLeastOnce)
        })
        .await;
    let received = amqp.get_message("q").await.unwrap();
    let expected = persistent_properties()
        .with_content_type("text/plain".into())
        .with_correlation_id("7".into())
        .with_expiration("60000".into())
        .with_timestamp(received.properties.timestamp().unwrap())
        .with_headers(table! { "a" => "first", "x-reply-to-topic" => "answers.d" });
    assert_eq!((received.routing_key.as_str(), &received.properties), ("v1/0.temp", &expected));

    device.publish(build_publish("v1.0/temp", "22", AtMostOnce)).await;
    assert_eq!(
        amqp.get_message("q").await.unwrap().properties,
        BasicProperties::default().with_delivery_mode(1)
    );
}

#[tokio::test]
async fn an_amqp_message_reaches_mqtt_with_its_properties() {
    let broker = start_with_fixed_clock().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "a/+", ExactlyOnce).await;
    let amqp = AmqpClient::connect(&broker).await;
    let headers = table! {
        "flag" => true, "number" => 7, "table" => AMQPValue::FieldTable(table! {}), "text" => "é",
        "void" => AMQPValue::Void, "x-reply-to-topic" => "answers.w",
    };
    let sent = persistent_properties()
        .with_content_type("text/plain".into())
        .with_correlation_id("7".into());
    amqp.publish(
        "amq.topic",
        "a.b",
        "x",
        sent.with_expiration("60000".into()).with_headers(headers),
    )
    .await;
    let pairs = [("flag", "true"), ("number", "7"), ("text", "é"), ("void", "")];
    let expected = PublishProperties {
        correlation_data: Some("7".into()),
        message_expiry_interval: 60.try_into().ok(),
        content_type: Some("text/plain".into()),
        user_properties: pairs.map(|(name, value)| (name.into(), value.into())).into(),
        response_topic: Some("answers/w".into()),
        ..Default::default()
    };
    let received = device.receive().await;
    assert_eq!(
        (&*received.topic, received.qos, get_properties(&received)),
        ("a/b", AtLeastOnce, expected)
    );

    amqp.publish("amq.topic", "a.b", "x", BasicProperties::default()).await;
    assert_eq!(device.receive().await.qos, AtMostOnce);
}

#[tokio::test]
async fn an_amqp_worker_answers_a_request_with_binary_correlation_data() {
    let broker = TestBroker::start().await;
    let worker = AmqpClient::connect(&broker).await;
    worker.declare_bound_queue("q", "amq.topic", "ask").await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "answers/d", AtLeastOnce)
            .await;
    let correlation_data = Some(vec![0xff, 0, 1].into());
    let request_properties = PublishProperties {
        correlation_data,
        response_topic: Some("answers/d".into()),
        ..Default::default()
    };
    device
        .publish(Publish {
            properties: Some(request_properties.clone()),
            ..build_publish("ask", "", AtLeastOnce)
        })
        .await;

    let request = worker.get_message("q").await.unwrap();
    let key =
        get_header(&request, "x-reply-to-topic").unwrap().as_long_string().unwrap().to_string();
    let headers =
        table! { "x-correlation-id" => get_header(&request, "x-correlation-id").unwrap().clone() };
    worker.publish("amq.topic", &key, "42", persistent_properties().with_headers(headers)).await;
    assert_eq!(
        get_properties(&device.receive().await).correlation_data,
        request_properties.correlation_data
    );
}

#[tokio::test]
async fn a_stomp_client_answers_a_request() {
    let broker = start_with_fixed_clock().await;
    let mut worker = StompClient::connect(&broker, Listener::Stomp).await;
    worker.subscribe("/topic/ask", "id:0").await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "answers/d", AtLeastOnce)
            .await;
    let shared = PublishProperties {
        correlation_data: Some("7".into()),
        message_expiry_interval: 60.try_into().ok(),
        content_type: Some("text/plain".into()),
        user_properties: vec![("unit".into(), "kWh".into())],
        ..Default::default()
    };
    let request_properties =
        PublishProperties { response_topic: Some("answers/d".into()), ..shared.clone() };
    device
        .publish(Publish {
            properties: Some(request_properties),
            ..build_publish("ask", "?", AtLeastOnce)
        })
        .await;

    let request = worker.read_message().await;
    let echoed = ["correlation-id", "expiration", "content-type", "unit", "persistent"];
    let echoed = echoed.map(|name| format!("{name}:{}", &request[name])).join("\n");
    worker
        .send_with_receipt(
            &format!("SEND\ndestination:/topic/{}\n{echoed}", &request["x-reply-to-topic"]),
            "42",
        )
        .await;
    let response = device.receive().await;
    assert_eq!(
        (get_payload_text(&response), response.qos, get_properties(&response)),
        ("42", AtLeastOnce, shared)
    );
}

#[tokio::test]
async fn a_routing_key_that_is_not_a_valid_topic_is_counted_and_not_sent() {
    let broker = TestBroker::start().await;
    let mut device =
        MqttClient::connect_and_subscribe(&broker, clean_session("d"), "#", AtLeastOnce).await;
    let amqp = AmqpClient::connect(&broker).await;
    for key in ["", "a.#", "a+b", "a.*"] {
        amqp.publish("amq.topic", key, key, persistent_properties()).await;
    }
    assert_eq!(get_payload_texts(&device.drain().await), ["a.*"]);
    assert_eq!(broker.get_discard_count(DiscardReason::Unrepresentable), 3);
}

#[tokio::test]
async fn a_publish_rejected_by_a_full_queue_is_reported_and_can_be_retried() {
    let broker = TestBroker::start().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-max-length" => 1, "x-overflow" => "reject-publish" }).await;
    amqp.bind_queue("q", "amq.topic", "t", table! {}).await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    assert_eq!(device.publish(build_publish("t", "a", AtLeastOnce)).await, 0);
    assert_eq!(device.publish(build_publish("t", "b", AtLeastOnce)).await, 0x83);
    for (reason, in_queue) in [(0x83, "a"), (0, "c")] {
        device.send_publish(build_publish("t", "c", ExactlyOnce), to_packet_id(9)).await;
        let Packet::PublishReceived(ack) = device.read_response().await else {
            panic!("no PUBREC")
        };
        assert_eq!(
            (ack.reason_code as u8, amqp.drain_queue("q").await),
            (reason, vec![in_queue.into()])
        );
    }
}
