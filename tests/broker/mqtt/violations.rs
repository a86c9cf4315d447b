//! Each protocol violation closes only its own connection, with the specified reason code.

use crate::harness::TestBroker;
use crate::harness::mqtt::*;

const MALFORMED: u8 = 0x81;
const PROTOCOL_ERROR: u8 = 0x82;
const TOPIC_NAME_INVALID: u8 = 0x90;

/// Packets that are violations in every version. They have no properties.
const COMMON: &[(&str, &[u8], u8)] = &[
    ("type 0", b"\x00\0", MALFORMED),
    ("a length of five bytes", b"\x30\x80\x80\x80\x80\x01", MALFORMED),
    ("a length over the limit", b"\x30\xff\xff\xff\x7f", 0x95),
    ("a second CONNECT", b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01d", PROTOCOL_ERROR),
    ("a server's packet", b"\xd0\0", PROTOCOL_ERROR),
    ("AUTH", b"\xf0\0", PROTOCOL_ERROR),
    ("QoS 3", b"\x36\x06\0\x01t\0\x01\0", MALFORMED),
    ("a duplicate at QoS 0", b"\x38\x04\0\x01t\0", MALFORMED),
    ("packet id 0", b"\x32\x06\0\x01t\0\0\0", PROTOCOL_ERROR),
    ("a topic cut short", b"\x30\x03\0\x05t", MALFORMED),
    ("an empty topic", b"\x30\x03\0\0\0", TOPIC_NAME_INVALID),
    ("a wildcard in a topic", b"\x30\x06\0\x03a/+\0", TOPIC_NAME_INVALID),
    ("NUL in a topic", b"\x30\x05\0\x02a\0\0", TOPIC_NAME_INVALID),
    ("a surrogate in a topic", b"\x30\x06\0\x03\xed\xa0\x80\0", TOPIC_NAME_INVALID),
    ("flags on PUBACK", b"\x41\x02\0\x01", MALFORMED),
    ("no flags on PUBREL", b"\x60\x02\0\x01", MALFORMED),
    ("no flags on SUBSCRIBE", b"\x80\x06\0\x01\0\x01t\0", MALFORMED),
    ("a repeated SUBSCRIBE", b"\x8a\x06\0\x01\0\x01t\0", MALFORMED),
    ("a ping with a body", b"\xc0\x01\0", MALFORMED),
];

const ONLY_3_1_1: &[(&str, &[u8])] = &[
    ("no filter", b"\x82\x02\0\x01"),
    ("a misplaced wildcard", b"\x82\x08\0\x01\0\x03#/a\0"),
    ("No Local", b"\x82\x06\0\x01\0\x01t\x04"),
    ("a reason code", b"\x40\x03\0\x01\0"),
];

const ONLY_5: &[(&str, &[u8], u8)] = &[
    ("no filter", b"\x82\x03\0\x01\0", PROTOCOL_ERROR),
    ("no filter to unsubscribe", b"\xa2\x03\0\x01\0", PROTOCOL_ERROR),
    ("a misplaced wildcard", b"\x82\x09\0\x01\0\0\x03#/a\0", MALFORMED),
    ("a reserved option", b"\x82\x07\0\x01\0\0\x01t\x40", MALFORMED),
    ("Retain Handling 3", b"\x82\x07\0\x01\0\0\x01t\x30", PROTOCOL_ERROR),
    ("shared No Local", b"\x82\x10\0\x01\0\0\x0a$share/g/t\x04", PROTOCOL_ERROR),
    ("identifier 0", b"\x82\x09\0\x01\x02\x0b\0\0\x01t\0", PROTOCOL_ERROR),
    ("an unknown property", b"\x30\x06\0\x01t\x02\x7f\0", MALFORMED),
    ("another packet's property", b"\x30\x07\0\x01t\x03\x21\0\x01", MALFORMED),
    ("properties past the end", b"\x30\x05\0\x01t\x09\x01", MALFORMED),
    ("a property twice", b"\x30\x08\0\x01t\x04\x01\0\x01\0", PROTOCOL_ERROR),
    ("a client's subscription identifier", b"\x30\x06\0\x01t\x02\x0b\x01", PROTOCOL_ERROR),
    ("a wildcard to respond to", b"\x30\x08\0\x01t\x04\x08\0\x01#", PROTOCOL_ERROR),
    ("an unknown reason in PUBACK", b"\x40\x03\0\x01\x01", PROTOCOL_ERROR),
    ("another packet's reason in PUBREL", b"\x62\x03\0\x01\x80", PROTOCOL_ERROR),
    ("alias 0", b"\x30\x07\0\x01t\x03\x23\0\0", 0x94),
    ("an alias over the limit", b"\x30\x07\0\x01t\x03\x23\0\x41", 0x94),
    ("an alias that is not set", b"\x30\x06\0\0\x03\x23\0\x01", PROTOCOL_ERROR),
    ("an expiry only at the end", b"\xe0\x07\0\x05\x11\0\0\0\x01", PROTOCOL_ERROR),
];

#[tokio::test]
async fn version_5_gets_a_disconnect_reason_code() {
    let broker = TestBroker::start().await;
    let mut unaffected_client =
        MqttClient::connect_and_subscribe(&broker, clean_session("bystander"), "#", AtLeastOnce)
            .await;
    for (description, bytes, reason) in COMMON.iter().chain(ONLY_5) {
        let mut device = MqttClient::connect_anonymous(&broker).await;
        device.write(bytes).await;
        assert_eq!(device.read_disconnect_reason().await, *reason, "{description}");
    }
    assert_eq!(unaffected_client.drain().await, []);
}

#[tokio::test]
async fn version_3_1_1_is_closed_without_a_reason_code() {
    let broker = TestBroker::start().await;
    let common = COMMON.iter().map(|&(description, bytes, _)| (description, bytes));
    for (description, bytes) in common.chain(ONLY_3_1_1.iter().copied()) {
        let mut device = MqttClient::open_socket(&broker).await;
        device.write(&[b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", bytes].concat()).await;
        assert_eq!(device.read_to_end().await, b"\x20\x02\0\0", "{description}");
    }
}

#[tokio::test]
async fn packets_before_a_violation_are_processed() {
    let broker = TestBroker::start().await;
    let mut subscriber =
        MqttClient::connect_and_subscribe(&broker, clean_session("s"), "t", AtMostOnce).await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.write(b"\x30\x05\0\x01t\0a\x00\0\x30\x05\0\x01t\0b").await;
    device.read_disconnect_reason().await;
    assert_eq!(get_payload_texts(&subscriber.drain().await), ["a"]);
}

#[tokio::test]
async fn too_many_unreleased_publishes_end_the_connection() {
    let broker = TestBroker::start().await;
    let mut device = MqttClient::connect_anonymous(&broker).await;
    let max = device.connack.receive_max.get();
    for number in 1..=max {
        device.send_publish(build_publish("t", "", ExactlyOnce), to_packet_id(number)).await;
        assert!(matches!(device.read_response().await, Packet::PublishReceived(_)));
    }
    device.send_publish(build_publish("t", "", ExactlyOnce), to_packet_id(max + 1)).await;
    assert_eq!(device.read_disconnect_reason().await, 0x93);
}
