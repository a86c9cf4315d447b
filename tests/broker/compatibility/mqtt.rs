//! The fixtures' MQTT sessions and retained messages.

use super::Fixture;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::*;
use crate::harness::wait_until;

async fn resume_session(fixture: &Fixture, client_id: &str) -> MqttClient {
    let client = MqttClient::connect(fixture, persistent_session(client_id)).await;
    assert!(client.connack.session_present, "{client_id}");
    client
}

async fn read_retained(fixture: &Fixture) -> Vec<Publish> {
    MqttClient::connect_and_subscribe(fixture, clean_session(""), "retained/#", AtLeastOnce)
        .await
        .drain()
        .await
}

fn assert_stored_properties(message: &Publish) {
    assert_eq!(get_properties(message).content_type, Some("text/plain".into()));
    assert_eq!(get_properties(message).user_properties, [("name".into(), "value".into())]);
}

pub async fn verify_subscriptions(fixture: &Fixture) {
    let mut subscriber = resume_session(fixture, "subscriber").await;
    let queued = subscriber.receive().await;
    assert_eq!((&*queued.topic, get_payload_text(&queued)), ("plain/a", "queued"));
    assert_eq!(get_properties(&queued).subscription_ids, [7.try_into().unwrap()]);
    assert_stored_properties(&queued);

    // The subscription has No Local and Retain As Published.
    let mut member = resume_session(fixture, "member").await;
    subscriber.publish(build_publish("plain/b", "own", AtLeastOnce)).await;
    member.publish(build_retained("plain/c", "other", AtLeastOnce)).await;
    let live = subscriber.receive().await;
    assert_eq!((get_payload_text(&live), live.retain), ("other", true));

    subscriber.publish(build_publish("shared/b", "new", AtLeastOnce)).await;
    assert_eq!(
        get_payload_texts(&[member.receive().await, member.receive().await]),
        ["shared", "new"]
    );
}

pub async fn verify_in_flight_packets(fixture: &Fixture) {
    // The broker has sent PUBREC for identifier 42, so it must not route that publish again.
    let mut sender = resume_session(fixture, "sender").await;
    sender
        .send_publish(
            Publish { dup: true, ..build_publish("outbound", "repeat", ExactlyOnce) },
            to_packet_id(42),
        )
        .await;
    assert_eq!(sender.read_response().await, pubrec(to_packet_id(42)));
    for packet_id in [to_packet_id(41), to_packet_id(42)] {
        sender.send(pubrel(packet_id)).await;
        assert_eq!(sender.read_response().await, pubcomp(packet_id));
    }

    let mut receiver = resume_session(fixture, "receiver").await;
    assert_eq!(receiver.read_response().await, pubrel(to_packet_id(1)));
    receiver.send(pubcomp(to_packet_id(1))).await;
    for (packet_id, qos, expected_body) in
        [(2, ExactlyOnce, "awaits PUBREC"), (3, AtLeastOnce, "awaits PUBACK")]
    {
        let resent = receiver.receive().await;
        assert_eq!(
            (get_payload_text(&resent), resent.packet_id, resent.qos, resent.dup),
            (expected_body, Some(to_packet_id(packet_id)), qos, true)
        );
    }
    assert_eq!(receiver.drain().await, []);
}

pub async fn verify_before_deadlines(fixture: &Fixture) {
    let messages = read_retained(fixture).await;
    assert_eq!(get_payload_texts(&messages), ["expiring", "permanent"]);
    assert_stored_properties(&messages[1]);
    assert_eq!(
        HttpClient::as_guest(fixture).get_status("GET", "mqtt/sessions/%2F/expiring").await,
        200
    );
}

pub async fn verify_after_deadlines(fixture: &Fixture) {
    let http = HttpClient::as_guest(fixture);
    let has_expired = async || http.get_status("GET", "mqtt/sessions/%2F/expiring").await == 404;
    wait_until("the session's expiry", has_expired).await;
    let expected = ["delayed", "permanent"];
    wait_until("the retained messages", async || {
        get_payload_texts(&read_retained(fixture).await) == expected
    })
    .await;
}
