//! Compares the codec with rmqtt-codec for version 5, and with mqttbytes for 3.1.1.

use std::num::{NonZeroU16, NonZeroU32};

use bytes::BytesMut;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rmqtt_codec::{types, v5};
use tokio_util::codec::{Decoder, Encoder};

use super::properties::{self as property, Value};
use super::write::PacketCodec;
use super::*;

const TEXT: &str = "[a-z/.$é温]{1,40}";

fn encode_reference(packet: v5::Packet) -> BytesMut {
    let mut bytes = BytesMut::new();
    v5::Codec::new(0, 0).encode(packet, &mut bytes).unwrap();
    bytes
}

/// Parses `bytes` as one frame, and checks that prefixes of it parse as incomplete.
fn parse_frame(bytes: &[u8]) -> Frame<'_> {
    for len in (0..bytes.len().min(6)).chain([bytes.len() - 1]) {
        assert!(Frame::parse(&bytes[..len], usize::MAX).unwrap().is_none());
    }
    let frame = Frame::parse(bytes, bytes.len()).unwrap().unwrap();
    assert_eq!(frame.len, bytes.len());
    frame
}

/// Generates payloads whose lengths straddle the points where the Remaining Length gains a byte.
fn generate_payloads() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![0..200usize, 16_200..16_400usize].prop_map(|len| vec![0xfe; len])
}

prop_compose! {
    fn publish_properties()(
        topic_alias: Option<NonZeroU16>,
        correlation_data: Option<Vec<u8>>,
        message_expiry_interval: Option<NonZeroU32>,
        content_type in prop::option::of(TEXT),
        pairs in prop::collection::vec((TEXT, TEXT), 0..4),
        is_utf8_payload: bool,
        response_topic in prop::option::of(TEXT),
    ) -> v5::PublishProperties {
        v5::PublishProperties {
            topic_alias,
            correlation_data: correlation_data.map(Into::into),
            message_expiry_interval,
            content_type: content_type.map(Into::into),
            user_properties: pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            is_utf8_payload,
            response_topic: response_topic.map(Into::into),
            subscription_ids: Vec::new(),
        }
    }
}

prop_compose! {
    fn publishes()(
        qos in 0..3u8, dup: bool, retain: bool, id: NonZeroU16,
        topic in TEXT, payload in generate_payloads(), properties in publish_properties(),
    ) -> types::Publish {
        types::Publish {
            dup: dup && qos > 0,
            retain,
            qos: qos.try_into().unwrap(),
            topic: topic.into(),
            packet_id: (qos > 0).then_some(id),
            payload: payload.into(),
            properties: Some(properties),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn v5_publish_matches_reference_codec(
        mut reference in publishes(),
        identifiers in prop::collection::vec(1..1u32 << 28, 0..3),
    ) {
        let sent = encode_reference(v5::Packet::Publish(reference.clone().into()));
        let decoded = Publish::decode(parse_frame(&sent), Version::V5).unwrap();
        let mut list = Vec::new();
        decoded.properties.iter().for_each(|(id, value)| property::put_property(&mut list, id, value));
        for identifier in identifiers {
            property::put_property(&mut list, property::SUBSCRIPTION_IDENTIFIER, Value::Number(identifier));
            reference.properties.as_mut().unwrap().subscription_ids.extend(NonZeroU32::new(identifier));
        }
        let (decoded, mut written) = (Publish { properties: Properties(&list), ..decoded }, Vec::new());
        PacketCodec::new(Version::V5).write_publish_head(&mut written, &decoded);
        written.extend_from_slice(decoded.payload);
        let (read, _) = v5::Codec::new(0, 0).decode(&mut written[..].into()).unwrap().unwrap();
        prop_assert_eq!(read, v5::Packet::Publish(reference.into()));

        let fits = |max: usize| PacketCodec { packet_bytes_max: max as u32, ..PacketCodec::new(Version::V5) }.fits(&decoded);
        prop_assert!(fits(written.len()) && !fits(written.len() - 1));
    }

    #[test]
    fn v3_1_1_publish_matches_reference_codec(
        qos in 0..3u8, retain: bool, id in 1..=u16::MAX, topic in TEXT, payload in generate_payloads(),
    ) {
        let reference = mqttbytes::v4::Publish::new(&topic, mqttbytes::qos(qos).unwrap(), &*payload);
        let (mut sent, mut written) = (BytesMut::new(), Vec::new());
        mqttbytes::v4::Publish { pkid: id, retain, ..reference }.write(&mut sent).unwrap();
        let decoded = Publish::decode(parse_frame(&sent), Version::V3_1_1).unwrap();
        prop_assert_eq!((decoded.topic, decoded.payload, decoded.retain), (topic.as_bytes(), &*payload, retain));
        prop_assert_eq!((decoded.qos as u8, decoded.id), (qos, if qos > 0 { id } else { 0 }));
        PacketCodec::new(Version::V3_1_1).write_publish_head(&mut written, &decoded);
        written.extend_from_slice(decoded.payload);
        prop_assert_eq!(written, sent);
    }

    #[test]
    fn decodes_connect_from_reference_codec(
        clean_start: bool, keep_alive: u16, expiry_s: u32, receive_max: Option<NonZeroU16>,
        client_id in TEXT, user in prop::option::of(TEXT), password: Option<Vec<u8>>,
    ) {
        let sent = encode_reference(v5::Packet::Connect(Box::new(v5::Connect {
            clean_start,
            keep_alive,
            session_expiry_interval_secs: expiry_s,
            receive_max,
            client_id: client_id.clone().into(),
            username: user.clone().map(Into::into),
            password: password.clone().map(Into::into),
            ..Default::default()
        })));
        let (PacketCodec { version, .. }, rest) = PacketCodec::from_connect(parse_frame(&sent)).unwrap();
        let decoded = Connect::decode(version, rest).unwrap();
        prop_assert_eq!((decoded.clean_start, decoded.keep_alive_s, decoded.client_id), (clean_start, keep_alive, &*client_id));
        prop_assert_eq!((decoded.user_name, decoded.password), (user.as_deref(), password.as_deref()));
        prop_assert_eq!(decoded.properties.get_number(property::SESSION_EXPIRY).unwrap_or(0), expiry_s);
        prop_assert_eq!(decoded.properties.get_number(property::RECEIVE_MAXIMUM), receive_max.map(|max| max.get().into()));
    }

    #[test]
    fn decodes_subscribe_from_reference_codec(
        packet_id: NonZeroU16,
        identifier in 0..1u32 << 28,
        requested in prop::collection::vec(("[a-z/]{0,9}(/\\+)?/#", 0..3u8, any::<[bool; 2]>(), 0..3u8), 1..5),
    ) {
        let topic_filters = requested.iter().map(|&(ref filter, qos, [no_local, retain_as_published], handling)| {
            let (qos, retain_handling) = (qos.try_into().unwrap(), handling.try_into().unwrap());
            (filter.clone().into(), v5::SubscriptionOptions { qos, no_local, retain_as_published, retain_handling })
        });
        let (id, topic_filters) = (NonZeroU32::new(identifier), topic_filters.collect());
        let sent = encode_reference(v5::Packet::Subscribe(v5::Subscribe { packet_id, id, user_properties: Vec::new(), topic_filters }));
        let Ok(Packet::Subscribe(decoded)) = Packet::decode(parse_frame(&sent), Version::V5) else { panic!("failed to decode SUBSCRIBE") };
        prop_assert!(decoded.id == packet_id.get() && decoded.filters.iter().all(|(_, options, _)| options.identifier == identifier));
        let read = decoded.filters.iter().map(|&(filter, options, handling)| {
            (filter.as_str().into(), options.qos as u8, [options.no_local, options.retain_as_published], handling as u8)
        });
        prop_assert_eq!(read.collect::<Vec<_>>(), requested);
    }

    /// The bytes of a PUBLISH are forwarded to other clients, so an accepted packet must be valid.
    #[test]
    fn corrupt_packet_is_rejected_or_valid(
        publish in publishes(),
        mutations in prop::collection::vec((0..120usize, any::<u8>()), 1..4),
    ) {
        let mut bytes = encode_reference(v5::Packet::Publish(publish.into()));
        for (index, byte) in mutations {
            let len = bytes.len();
            bytes[index % len] = byte;
        }
        let Ok(Some(frame)) = Frame::parse(&bytes, usize::MAX) else { return Ok(()) };
        let _ = (Packet::decode(frame, Version::V5), Connect::decode(Version::V5, frame.body));
        if let Ok(accepted) = Publish::decode(frame, Version::V5) {
            let mut list = Vec::new();
            accepted.properties.iter().for_each(|(id, value)| property::put_property(&mut list, id, value));
            prop_assert_eq!(list, accepted.properties.0);
        }
    }
}
