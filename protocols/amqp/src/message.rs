//! A zero-copy codec for the methods and content frames on the message path.

use std::borrow::Cow;

use bytes::Buf;
use trivium_broker::adapter::Output;
use trivium_broker::{DeliveryTags, Message, Outcome, Parts, Properties, Value};

use crate::error::{ReplyCode, Result};
use crate::frame::{self, FrameType, MethodId, OVERHEAD_BYTES, build_frame_error};

const BASIC_CLASS: u16 = 60;

/// Holds a routing key that is too long for AMQP, as an MQTT topic can be.
const FULL_KEY_HEADER: &str = "x-full-routing-key";

/// `basic.publish`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PublishMethod<'a> {
    pub exchange: &'a [u8],
    pub key: &'a [u8],
    pub mandatory: bool,
}

impl<'a> PublishMethod<'a> {
    #[inline]
    pub fn parse(mut arguments: &'a [u8]) -> Result<Self> {
        let length = arguments.len();
        let mut read_short_string = |skip: usize| {
            let len = *arguments.split_off(..skip + 1)?.last()?;
            arguments.split_off(..len.into())
        };
        match (read_short_string(size_of::<u16>()), read_short_string(0), arguments) {
            (Some(_), Some(_), &[bits]) if bits & 2 != 0 => {
                Err(ReplyCode::NOT_IMPLEMENTED.with_reason("immediate=true"))
            }
            (Some(exchange), Some(key), &[bits]) => {
                Ok(Self { exchange, key, mandatory: bits & 1 != 0 })
            }
            _ => Err(build_frame_error(format_args!(
                "basic.publish is malformed: its arguments have {length} bytes"
            ))),
        }
    }
}

/// A content header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ContentHeader<'a> {
    pub body_size: u64,
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    #[inline]
    pub fn parse(mut payload: &'a [u8]) -> Result<Self> {
        let length = payload.len();
        match (payload.try_get_u16(), payload.try_get_u16(), payload.try_get_u64()) {
            (Ok(BASIC_CLASS), Ok(_weight), Ok(body_size)) => {
                Ok(Self { body_size, properties: payload })
            }
            (Ok(class), Ok(_), Ok(_)) => {
                Err(ReplyCode::UNEXPECTED_FRAME.with_reason(format_args!(
                    "expected content header for class 60, got one for class {class} instead"
                )))
            }
            _ => Err(build_frame_error(format_args!(
                "content header is truncated: it has {length} bytes"
            ))),
        }
    }
}

/// Reads `basic.ack`, `basic.nack` or `basic.reject`.
#[inline]
pub(crate) fn parse_settlement(
    method: MethodId,
    arguments: &[u8],
) -> Result<(DeliveryTags, Outcome)> {
    let Some((tag, &[bits])) = arguments.split_first_chunk() else {
        return Err(build_frame_error(format_args!(
            "an acknowledgement is malformed: its arguments have {} bytes, expected 9",
            arguments.len()
        )));
    };
    let select_outcome =
        |requeue, requeue_outcome| if requeue { requeue_outcome } else { Outcome::Reject };
    let (multiple, outcome) = match method {
        MethodId::ACK => (bits & 1 != 0, Outcome::Ack),
        MethodId::NACK => (bits & 1 != 0, select_outcome(bits & 2 != 0, Outcome::Requeue)),
        _ => (false, select_outcome(bits & 1 != 0, Outcome::Fail)),
    };
    let tags = match (u64::from_be_bytes(*tag), multiple) {
        (0, true) => DeliveryTags::All,
        (tag, true) => DeliveryTags::UpTo(tag),
        (tag, false) => DeliveryTags::One(tag),
    };
    Ok((tags, outcome))
}

/// Writes `basic.ack` or `basic.nack`.
pub(crate) fn write_confirm(
    out: &mut Vec<u8>,
    channel: u16,
    accepted: bool,
    tag: u64,
    multiple: bool,
) {
    let method = if accepted { MethodId::ACK } else { MethodId::NACK };
    frame::write_frame(
        out,
        FrameType::Method,
        channel,
        [&method.to_bytes(), &tag.to_be_bytes(), &[multiple.into()]],
    );
}

/// A method that carries content, without the exchange and routing key that all such methods have.
pub(crate) enum ContentMethod<'a> {
    Deliver { consumer_tag: &'a str, tag: u64, redelivered: bool },
    GetOk { tag: u64, redelivered: bool, message_count: u32 },
    Return,
}

/// Writes a method frame, a content header, and the body split into frames of at most `frame_max`
/// bytes.
#[inline(always)]
pub(crate) fn write_message(
    output: &mut Output,
    channel: u16,
    frame_max: usize,
    content_method: ContentMethod<'_>,
    message: &Message,
) {
    let (out, parts) = (&mut output.bytes, message.parts());
    let (key, properties) = fit_routing_key(parts);
    let exchange = parts.exchange;
    let (exchange_len, key_len) = (exchange.len() as u8, [key.len() as u8]);
    let encode_delivery = |tag: u64, redelivered: bool| {
        let [a, b, c, d, e, f, g, h] = tag.to_be_bytes();
        [a, b, c, d, e, f, g, h, redelivered.into(), exchange_len]
    };
    match content_method {
        ContentMethod::Deliver { consumer_tag, tag, redelivered } => {
            let [a, b, c, d] = MethodId::DELIVER.to_bytes();
            let (start, delivery_fields) =
                ([a, b, c, d, consumer_tag.len() as u8], encode_delivery(tag, redelivered));
            frame::write_frame(
                out,
                FrameType::Method,
                channel,
                [&start, consumer_tag.as_bytes(), &delivery_fields, exchange, &key_len, key],
            );
        }
        ContentMethod::GetOk { tag, redelivered, message_count } => {
            let (start, delivery_fields) =
                (MethodId::GET_OK.to_bytes(), encode_delivery(tag, redelivered));
            frame::write_frame(
                out,
                FrameType::Method,
                channel,
                [&start, &delivery_fields, exchange, &key_len, key, &message_count.to_be_bytes()],
            );
        }
        ContentMethod::Return => {
            let (start, ReplyCode(code, text)) = (MethodId::RETURN.to_bytes(), ReplyCode::NO_ROUTE);
            let reply = [&code.to_be_bytes()[..], &[text.len() as u8], text.as_bytes()].concat();
            frame::write_frame(
                out,
                FrameType::Method,
                channel,
                [&start, &reply, &[exchange_len], exchange, &key_len, key],
            );
        }
    }
    let mut header = [0; 12];
    header[..2].copy_from_slice(&BASIC_CLASS.to_be_bytes());
    header[4..].copy_from_slice(&(parts.body.len() as u64).to_be_bytes());
    frame::write_frame(out, FrameType::Header, channel, [&header, &properties]);
    for chunk in parts.body.chunks(frame_max - OVERHEAD_BYTES) {
        frame::write_body_frame(output, channel, message, chunk);
    }
}

/// Returns the routing key and the properties. A key over 255 bytes is truncated, and the full key
/// is added as a header.
#[inline]
fn fit_routing_key(parts: Parts<'_>) -> (&[u8], Cow<'_, [u8]>) {
    #[cold]
    fn truncate_key(parts: Parts<'_>) -> (&[u8], Cow<'_, [u8]>) {
        let properties = Properties::parse(parts.properties).unwrap_or_default();
        let headers = properties.headers.unwrap_or_default().without(&[FULL_KEY_HEADER]);
        let headers = headers.with(FULL_KEY_HEADER, Value::Text(parts.key));
        let key_prefix =
            parts.key[..u8::MAX.into()].utf8_chunks().next().map_or("", |chunk| chunk.valid());
        (
            key_prefix.as_bytes(),
            Properties { headers: Some(headers.as_table()), ..properties }.to_vec().into(),
        )
    }
    if parts.key.len() > u8::MAX.into() {
        truncate_key(parts)
    } else {
        (parts.key, parts.properties.into())
    }
}

#[cfg(test)]
mod tests {
    use amq_protocol::frame::{AMQPFrame, parse_frame};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::frame::Frame;
    use crate::method::{self, class};

    const NAME: &str = "\\PC{0,60}";

    fn parse_frames(mut bytes: &[u8]) -> Vec<AMQPFrame> {
        let next = || parse_frame(bytes).ok().map(|(rest, frame)| (bytes = rest, frame).1);
        std::iter::from_fn(next).collect()
    }

    fn encode_method(method: &amq_protocol::protocol::AMQPClass) -> Vec<u8> {
        let mut bytes = Vec::new();
        method::write_method(&mut bytes, 1, method);
        bytes
    }

    fn parse_first_method(mut bytes: &[u8]) -> (MethodId, &[u8]) {
        Frame::parse_next(&mut bytes, 4096).unwrap().unwrap().split_method().unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn parses_publishes_encoded_by_library(exchange in NAME, key in NAME, mandatory: bool) {
            let (name, routing_key) = (exchange.as_str().into(), key.as_str().into());
            let bytes = encode_method(&class!(basic::Publish { exchange: name, routing_key, mandatory, immediate: false }));
            let (_, arguments) = parse_first_method(&bytes);
            let expected = PublishMethod { exchange: exchange.as_bytes(), key: key.as_bytes(), mandatory };
            prop_assert_eq!(PublishMethod::parse(arguments).unwrap(), expected);
            prop_assert!((0..arguments.len()).all(|len| PublishMethod::parse(&arguments[..len]).is_err()));
        }

        #[test]
        fn settlement_codec_matches_library(delivery_tag in 1..u64::MAX, multiple: bool, requeue: bool) {
            let tags = if multiple { DeliveryTags::UpTo(delivery_tag) } else { DeliveryTags::One(delivery_tag) };
            let select_outcome = |requeue_outcome| if requeue { requeue_outcome } else { Outcome::Reject };
            for (method, expected) in [
                (class!(basic::Ack { delivery_tag, multiple }), (tags, Outcome::Ack)),
                (class!(basic::Nack { delivery_tag, multiple, requeue }), (tags, select_outcome(Outcome::Requeue))),
                (class!(basic::Reject { delivery_tag, requeue }), (DeliveryTags::One(delivery_tag), select_outcome(Outcome::Fail))),
            ] {
                let bytes = encode_method(&method);
                let (id, arguments) = parse_first_method(&bytes);
                prop_assert_eq!(parse_settlement(id, arguments).unwrap(), expected);
            }
            let mut bytes = Vec::new();
            write_confirm(&mut bytes, 1, true, delivery_tag, multiple);
            write_confirm(&mut bytes, 1, false, delivery_tag, multiple);
            let nack = class!(basic::Nack { delivery_tag, multiple, requeue: false });
            prop_assert_eq!(bytes, [encode_method(&class!(basic::Ack { delivery_tag, multiple })), encode_method(&nack)].concat());
        }

        #[test]
        fn library_parses_written_messages(
            (consumer, name, key) in (NAME, NAME, NAME),
            (tag, redelivered, left) in any::<(u64, bool, u32)>(),
            body in prop::collection::vec(any::<u8>(), 0..200),
        ) {
            let (exchange, routing_key) = (|| name.as_str().into(), || key.as_str().into());
            let (consumer_tag, delivery_tag) = (consumer.as_str().into(), tag);
            for (content_method, expected) in [
                (
                    ContentMethod::Deliver { consumer_tag: &consumer, tag, redelivered },
                    class!(basic::Deliver { consumer_tag, delivery_tag, redelivered, exchange: exchange(), routing_key: routing_key() }),
                ),
                (
                    ContentMethod::GetOk { tag, redelivered, message_count: left },
                    class!(basic::GetOk { delivery_tag, redelivered, exchange: exchange(), routing_key: routing_key(), message_count: left }),
                ),
                (
                    ContentMethod::Return,
                    class!(basic::Return { reply_code: 312, reply_text: "NO_ROUTE".into(), exchange: exchange(), routing_key: routing_key() }),
                ),
            ] {
                let mut output = Output::default();
                let parts = Parts { exchange: name.as_bytes(), key: key.as_bytes(), body: &body, ..Parts::default() };
                write_message(&mut output, 7, 64, content_method, &Message::new(parts).unwrap());
                let frames = parse_frames(&output.bytes);
                prop_assert_eq!(&frames[0], &AMQPFrame::Method(7, expected));
                prop_assert!(matches!(&frames[1], AMQPFrame::Header(7, header) if header.body_size == body.len() as u64), "header");
                let chunks: Vec<_> = body.chunks(56).map(|chunk| AMQPFrame::Body(7, chunk.to_vec())).collect();
                prop_assert_eq!(&frames[2..], &chunks);
            }
        }
    }
}
