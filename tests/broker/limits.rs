//! Limits common to all protocols: a value at the limit works, and the error for a larger one names
//! the limit.

use lapin::types::{AMQPValue, FieldTable};
use trivium::Listener;

use crate::harness::TestBroker;
use crate::harness::amqp::*;
use crate::harness::mqtt::{self, AtLeastOnce, Connect, MqttClient};
use crate::harness::stomp::StompClient;

/// MQTT's reason code "Implementation specific error".
const IMPLEMENTATION_SPECIFIC_ERROR: u8 = 0x83;

fn build_topic(count: usize, separator: &str) -> String {
    vec!["w"; count].join(separator)
}

#[tokio::test]
async fn a_topic_has_at_most_256_levels() {
    let broker = TestBroker::start().await;
    let (deepest, deeper) = (build_topic(256, "/"), build_topic(257, "/"));
    let mut device =
        MqttClient::connect_and_subscribe(&broker, mqtt::clean_session("d"), &deepest, AtLeastOnce)
            .await;
    assert_eq!(
        device.subscribe(&deeper, mqtt::options_with_qos(AtLeastOnce), 0).await,
        IMPLEMENTATION_SPECIFIC_ERROR
    );
    let mut stomp = StompClient::connect(&broker, Listener::Stomp).await;
    stomp.send(&format!("/topic/{}", build_topic(256, ".")), "deep").await;
    assert_eq!(mqtt::get_payload_text(&device.receive().await), "deep");

    for command in ["SEND", "SUBSCRIBE\nid:1"] {
        let stomp = StompClient::connect(&broker, Listener::Stomp).await;
        let error = stomp
            .send_expecting_error(&format!(
                "{command}\ndestination:/topic/{}",
                build_topic(257, ".")
            ))
            .await;
        assert!(error.text().contains("257 words is deeper than the limit of 256"));
    }
    let copies =
        AMQPValue::FieldArray(vec![build_topic(257, ".").as_str().into_amqp_value()].into());
    let properties = persistent_properties().with_headers(table! { "CC" => copies });
    let amqp = AmqpClient::connect(&broker).await;
    assert_eq!(amqp.publish_expecting_error("amq.topic", properties).await.0, 406);
    let last_will = Some(mqtt::build_will(&deeper, "", 0));
    let refused =
        MqttClient::connect(&broker, Connect { last_will, ..mqtt::clean_session("w") }).await;
    assert_eq!(refused.connack.reason_code as u8, IMPLEMENTATION_SPECIFIC_ERROR);
}

#[tokio::test]
async fn a_message_has_at_most_4096_headers() {
    let (broker, amqp) = start_with_queue(table! {}).await;
    let with_headers = |count: usize| {
        let mut headers = FieldTable::default();
        (0..count)
            .for_each(|name| _ = headers.insert(name.to_string().into(), true.into_amqp_value()));
        persistent_properties().with_headers(headers)
    };
    assert!(amqp.publish("", "q", "", with_headers(4096)).await.is_ack());
    let (code, text) =
        amqp.open_channel().await.publish_expecting_error("", with_headers(4097)).await;
    assert_eq!((code, &*text), (406, "PRECONDITION_FAILED - a message has over 4096 headers"));

    let headers: String = (0..4000).map(|number| format!("\n{}:{number}", number % 3000)).collect();
    let mut stomp = StompClient::connect(&broker, Listener::Stomp).await;
    stomp.subscribe("/topic/t", "").await;
    stomp.send_with_receipt(&format!("SEND\ndestination:/topic/t{headers}"), "").await;
    let message = stomp.read_message().await;
    assert_eq!((message.get_header("0"), message.get_header("2999")), (Some("0"), Some("2999")));

    let mut device =
        MqttClient::connect_and_subscribe(&broker, mqtt::clean_session("d"), "u", AtLeastOnce)
            .await;
    let user_properties = (0..5000).map(|name| (name.to_string().into(), "".into())).collect();
    let properties = Some(mqtt::PublishProperties { user_properties, ..Default::default() });
    device.publish(mqtt::Publish { properties, ..mqtt::build_publish("u", "", AtLeastOnce) }).await;
    assert_eq!(mqtt::get_properties(&device.receive().await).user_properties.len(), 5000);
}

#[tokio::test]
async fn the_binding_limit_covers_all_protocols_and_a_restart_keeps_excess_bindings() {
    let broker = TestBroker::start_with(|config| config.settings.bindings_max = 2).await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "a").await;
    amqp.bind_queue("q", "amq.topic", "b", table! {}).await;
    amqp.bind_queue("q", "amq.topic", "b", table! {}).await;
    let stomp = StompClient::connect(&broker, Listener::Stomp).await;
    let error = stomp.send_expecting_error("SUBSCRIBE\nid:1\ndestination:/topic/c").await;
    assert!(error.text().contains("binding limit in vhost '/' (2) is reached"));
    let mut device = MqttClient::connect_anonymous(&broker).await;
    assert_eq!(
        device.subscribe("c", mqtt::options_with_qos(AtLeastOnce), 0).await,
        IMPLEMENTATION_SPECIFIC_ERROR
    );

    let broker = broker.restart_with(|config| config.settings.bindings_max = 1).await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.publish("amq.topic", "b", "kept", persistent_properties()).await;
    assert_eq!(amqp.drain_queue("q").await, ["kept"]);
}
