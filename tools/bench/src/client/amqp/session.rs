//! The AMQP message path: decodes deliveries and confirms, and encodes acknowledgements.

use std::collections::BTreeSet;

use amq_protocol::protocol::constants::{FRAME_BODY, FRAME_HEADER, FRAME_METHOD};
use amq_protocol::protocol::{AMQPClass, basic};
use anyhow::{Context, Result, ensure};

use super::channel;
use super::frame::{self, Frame, HEADER_BYTES};
use crate::client::Session;
use crate::scenario::ConsumeMode;
use crate::traffic::{DeliveryChecker, PayloadHeader};
use crate::transport::Transport;

/// The class id and method id at the start of a method frame's payload.
type MethodId = [u8; 4];

const DELIVER: MethodId = [0, 60, 0, 60];
const GET_OK: MethodId = [0, 60, 0, 71];
const GET_EMPTY: MethodId = [0, 60, 0, 72];
const ACK: MethodId = [0, 60, 0, 80];
const COMMIT_OK: MethodId = [0, 90, 0, 21];

/// The offset of the delivery tag in a `basic.ack` or `basic.reject` frame.
const DELIVERY_TAG_OFFSET: usize = HEADER_BYTES + size_of::<MethodId>();

/// The offset of the body size in a content header, after its class and weight.
const BODY_SIZE_OFFSET: usize = 4;

#[derive(Default)]
pub struct AmqpSession {
    /// The frame sent in response to each delivery or get; empty with auto-ack.
    response_frame: Vec<u8>,
    transaction_size: u64,
    confirms: ConfirmTracker,
    /// The header of the message being received, whose body may span frames and reads.
    payload_header: PayloadHeader,
    body_size: usize,
    remaining_bytes: usize,
}

impl AmqpSession {
    pub fn for_publisher(transaction_size: u64) -> Self {
        Self { transaction_size, ..Self::default() }
    }

    /// `get_frame` is the encoded request that a polling consumer repeats.
    pub fn for_consumer(consume_mode: ConsumeMode, get_frame: Vec<u8>) -> Result<Self> {
        let encode = |method| frame::encode_method(AMQPClass::Basic(method));
        let response_frame = match consume_mode {
            ConsumeMode::AutoAck => Vec::new(),
            ConsumeMode::Ack => encode(basic::AMQPMethod::Ack(Default::default()))?,
            ConsumeMode::Reject => encode(basic::AMQPMethod::Reject(Default::default()))?,
            ConsumeMode::Get(_) => get_frame,
        };
        Ok(Self { response_frame, ..Self::default() })
    }

    fn on_method(
        &mut self,
        frame: Frame,
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<()> {
        match frame.payload().split_first_chunk() {
            Some((&DELIVER, _)) if self.response_frame.is_empty() => {}
            Some((&DELIVER, arguments @ [consumer_tag_length, ..])) => {
                let tag: [u8; 8] = read_field(arguments, 1 + usize::from(*consumer_tag_length))?;
                let tag_offset = output.len() + DELIVERY_TAG_OFFSET;
                output.extend_from_slice(&self.response_frame);
                output[tag_offset..][..tag.len()].copy_from_slice(&tag);
            }
            Some((&(GET_OK | GET_EMPTY), _)) => output.extend_from_slice(&self.response_frame),
            Some((&ACK, arguments)) => {
                let [tag @ .., flags] = read_field::<9>(arguments, 0)?;
                checker.confirmed += self.confirms.ack(u64::from_be_bytes(tag), flags & 1 != 0)?;
            }
            Some((&COMMIT_OK, _)) => checker.confirmed += self.transaction_size,
            _ => drop(frame.parse_method()?),
        }
        Ok(())
    }

    fn on_header(&mut self, payload: &[u8], checker: &mut DeliveryChecker) -> Result<()> {
        ensure!(
            self.remaining_bytes == 0,
            "a body was truncated: a new content header arrived before its end"
        );
        self.body_size = u64::from_be_bytes(read_field(payload, BODY_SIZE_OFFSET)?) as usize;
        self.remaining_bytes = self.body_size;
        if self.body_size == 0 {
            checker.record_delivery(PayloadHeader::default(), 0)
        } else {
            Ok(())
        }
    }

    fn on_body(&mut self, part: &[u8], checker: &mut DeliveryChecker) -> Result<()> {
        ensure!(
            part.len() <= self.remaining_bytes,
            "a body was longer than the size in its content header"
        );
        if self.remaining_bytes == self.body_size {
            self.payload_header = PayloadHeader::from_body(part);
        }
        self.remaining_bytes -= part.len();
        if self.remaining_bytes == 0 {
            checker.record_delivery(self.payload_header, self.body_size)?;
        }
        Ok(())
    }
}

impl Session for AmqpSession {
    fn decode(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<usize> {
        let mut consumed = 0;
        while let Some(frame) = Frame::parse_first(&input[consumed..])? {
            consumed += frame.0.len();
            match frame.frame_type() {
                FRAME_METHOD => self.on_method(frame, output, checker)?,
                FRAME_HEADER => self.on_header(frame.payload(), checker)?,
                FRAME_BODY => self.on_body(frame.payload(), checker)?,
                _ => {}
            }
        }
        Ok(consumed)
    }

    fn close(&self, connection: &mut Transport) -> Result<()> {
        channel::close_connection(connection)
    }
}

#[inline]
fn read_field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().context("the broker sent a truncated frame")
}

/// Tracks publisher confirms, which may be individual, cumulative and out of order.
#[derive(Default)]
struct ConfirmTracker {
    /// Every tag up to this one is confirmed.
    confirmed_up_to: u64,
    /// Confirmed tags above `confirmed_up_to`.
    out_of_order: BTreeSet<u64>,
}

impl ConfirmTracker {
    /// Records a confirm, and returns by how much `confirmed_up_to` has advanced.
    fn ack(&mut self, tag: u64, multiple: bool) -> Result<u64> {
        let previous = self.confirmed_up_to;
        let is_new = if tag <= previous {
            false
        } else if multiple || tag == previous + 1 {
            self.confirmed_up_to = tag;
            true
        } else {
            self.out_of_order.insert(tag)
        };
        ensure!(is_new || multiple, "message {tag} was confirmed twice");
        while let Some(&next) = self.out_of_order.first()
            && next - 1 <= self.confirmed_up_to
        {
            self.confirmed_up_to = self.confirmed_up_to.max(next);
            self.out_of_order.pop_first();
        }
        Ok(self.confirmed_up_to - previous)
    }
}

#[cfg(test)]
mod tests {
    use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};

    use super::*;
    use crate::catalog::AMQP;
    use crate::client::decode_bytewise;
    use crate::scenario::Flow;

    fn encode_basic(method: basic::AMQPMethod) -> Vec<u8> {
        frame::encode_method(AMQPClass::Basic(method)).unwrap()
    }

    #[test]
    fn a_delivery_split_anywhere_is_counted_and_acked_once() {
        let deliver =
            basic::Deliver { consumer_tag: "tag".into(), delivery_tag: 7, ..Default::default() };
        let header =
            AMQPContentHeader { class_id: 60, body_size: 20, properties: Default::default() };
        let mut input = encode_basic(basic::AMQPMethod::Deliver(deliver));
        for frame in [
            AMQPFrame::Header(1, header),
            AMQPFrame::Body(1, PayloadHeader::default().to_bytes().into()),
            AMQPFrame::Heartbeat,
            AMQPFrame::Body(1, b"tail".into()),
        ] {
            input.extend(frame::encode_frame(&frame).unwrap());
        }
        let session = AmqpSession::for_consumer(ConsumeMode::Ack, Vec::new()).unwrap();
        let (delivered, output) =
            decode_bytewise(session, &Flow { size: 20, ..AMQP }, &input).unwrap();
        let ack = basic::Ack { delivery_tag: 7, multiple: false };
        assert_eq!((delivered, output), (1, encode_basic(basic::AMQPMethod::Ack(ack))));
    }

    #[test]
    fn a_nack_fails_the_run() {
        let nack = encode_basic(basic::AMQPMethod::Nack(Default::default()));
        let error = decode_bytewise(AmqpSession::for_publisher(1), &AMQP, &nack).unwrap_err();
        assert_eq!(error.to_string(), "the broker nacked a message");
    }

    #[test]
    fn confirms_count_each_message_once_in_any_order() {
        let mut confirms = ConfirmTracker::default();
        let acks = [(2, false), (1, false), (4, false), (7, false), (6, true)];
        assert_eq!(
            acks.map(|(tag, multiple)| confirms.ack(tag, multiple).unwrap()),
            [0, 2, 0, 0, 5]
        );
        assert!(confirms.ack(7, false).is_err());
    }
}
