//! QoS 2, interrupted at each of its steps.

use crate::harness::BrokerProcess;
use crate::harness::mqtt::*;

#[tokio::test]
async fn a_repeated_publish_is_routed_once() {
    let mut broker = BrokerProcess::start(&[]);
    MqttClient::connect_and_subscribe(&broker, persistent_session("reader"), "t", ExactlyOnce)
        .await
        .disconnect()
        .await;
    for round in 0..3 {
        let mut writer = MqttClient::connect(&broker, persistent_session("writer")).await;
        for repetition in 0..2 {
            writer
                .send_publish(
                    Publish { dup: round + repetition > 0, ..build_publish("t", "a", ExactlyOnce) },
                    to_packet_id(7),
                )
                .await;
            assert_eq!(writer.read_response().await, pubrec(to_packet_id(7)));
        }
        if round == 1 {
            broker.crash_and_restart();
        }
    }
    let mut writer = MqttClient::connect(&broker, persistent_session("writer")).await;
    writer.send(pubrel(to_packet_id(7))).await;
    assert_eq!(writer.read_response().await, pubcomp(to_packet_id(7)));

    broker.crash_and_restart();
    let mut writer = MqttClient::connect(&broker, persistent_session("writer")).await;
    writer.send_publish(build_publish("t", "b", ExactlyOnce), to_packet_id(7)).await;
    assert_eq!(writer.read_response().await, pubrec(to_packet_id(7)));
    assert_eq!(
        get_payload_texts(
            &MqttClient::connect(&broker, persistent_session("reader")).await.drain().await
        ),
        ["a", "b"]
    );
}

#[tokio::test]
async fn a_delivery_resumes_from_its_last_step_after_a_crash() {
    let mut broker = BrokerProcess::start(&[]);
    let mut reader =
        MqttClient::connect_and_subscribe(&broker, persistent_session("reader"), "t", ExactlyOnce)
            .await;
    let mut writer = MqttClient::connect_anonymous(&broker).await;
    writer.publish(build_publish("t", "moves the identifiers on", AtLeastOnce)).await;
    reader.receive().await;
    reader.ping().await;
    writer.publish(build_publish("t", "a", ExactlyOnce)).await;
    let sent = reader.receive_unacked().await;
    let id = sent.packet_id.unwrap();

    broker.crash_and_restart();
    let mut reader = MqttClient::connect(&broker, persistent_session("reader")).await;
    assert_eq!(reader.receive_unacked().await, Publish { dup: true, ..sent });
    reader.send(pubrec(id)).await;
    assert_eq!(reader.read_response().await, pubrel(id));

    broker.crash_and_restart();
    let mut reader = MqttClient::connect(&broker, persistent_session("reader")).await;
    assert_eq!(reader.read_response().await, pubrel(id));
    reader.send(pubcomp(id)).await;
    assert_eq!(reader.drain().await, []);
}

#[tokio::test]
async fn an_unknown_packet_id_gets_the_not_found_reason_code() {
    let broker = BrokerProcess::start(&[]);
    let mut device = MqttClient::connect_anonymous(&broker).await;
    device.send(puback(to_packet_id(5))).await;
    device.send(pubcomp(to_packet_id(5))).await;
    for packet in [pubrel(to_packet_id(5)), pubrec(to_packet_id(5))] {
        device.send(packet).await;
        let (Packet::PublishComplete(ack) | Packet::PublishRelease(ack)) =
            device.read_response().await
        else {
            panic!("neither PUBCOMP nor PUBREL")
        };
        assert_eq!((ack.packet_id, ack.reason_code as u8), (to_packet_id(5), 0x92));
    }
}

/// Both clients follow the protocol, and the broker is killed at random stages of each burst.
#[tokio::test]
async fn a_stream_arrives_exactly_once_through_crashes() {
    const BURST_SIZE: u16 = 40;
    const ROUNDS: u16 = 12;
    let mut broker = BrokerProcess::start(&[]);
    MqttClient::connect_and_subscribe(&broker, persistent_session("reader"), "t", ExactlyOnce)
        .await
        .disconnect()
        .await;
    let mut rng = fastrand::Rng::with_seed(1);
    // `unfinished` maps the writer's packet ids to whether PUBREC has arrived. `awaiting_pubrel`
    // has the reader's.
    let mut unfinished = std::collections::BTreeMap::new();
    let (mut awaiting_pubrel, mut received) = (std::collections::BTreeSet::new(), Vec::new());
    for round in 0..ROUNDS {
        let is_last = round == ROUNDS - 1;
        unfinished.extend(
            (1..=BURST_SIZE).map(|number| (to_packet_id(round * BURST_SIZE + number), false)),
        );
        let mut reader = MqttClient::connect(&broker, persistent_session("reader")).await;
        let mut writer = MqttClient::connect(&broker, persistent_session("writer")).await;
        for (&id, &is_received) in &unfinished {
            match is_received {
                true => writer.send(pubrel(id)).await,
                false => {
                    writer.send_publish(build_publish("t", id.to_string(), ExactlyOnce), id).await
                }
            }
        }
        for _ in 0..if is_last { usize::MAX } else { rng.usize(..4 * usize::from(BURST_SIZE)) } {
            if unfinished.is_empty()
                && awaiting_pubrel.is_empty()
                && received.len() >= ((round + 1) * BURST_SIZE).into()
            {
                break;
            }
            let packet = tokio::select! { packet = writer.read_packet() => packet, packet = reader.read_packet() => packet };
            match packet.unwrap() {
                Packet::PublishReceived(ack) => {
                    unfinished.insert(ack.packet_id, true);
                    writer.send(pubrel(ack.packet_id)).await;
                }
                Packet::PublishComplete(ack) => _ = unfinished.remove(&ack.packet_id),
                Packet::Publish(message) => {
                    let id = message.packet_id.unwrap();
                    received.extend(
                        awaiting_pubrel
                            .insert(id)
                            .then(|| get_payload_text(&message).parse::<u16>().unwrap()),
                    );
                    reader.send(pubrec(id)).await;
                }
                Packet::PublishRelease(release) => {
                    awaiting_pubrel.remove(&release.packet_id);
                    reader.send(pubcomp(release.packet_id)).await;
                }
                other => panic!("{other:?}"),
            }
        }
        broker.crash_and_restart();
    }
    assert_eq!(received, Vec::from_iter(1..=ROUNDS * BURST_SIZE));
}
