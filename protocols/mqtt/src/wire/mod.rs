//! The packet codec for all three versions. Decoding borrows from the input, and rejects everything
//! that the specifications define as malformed.

mod connect;
mod packet;
mod primitives;
pub mod properties;
mod reason;
#[cfg(test)]
mod tests;
pub mod write;

pub use connect::{Connect, LastWill};
pub use packet::{Packet, Publish, RetainHandling, Subscribe, SubscriptionOptions, Unsubscribe};
pub use primitives::is_utf8_without;
pub use properties::Properties;
pub use reason::{DisconnectReason, MqttError, ReasonCode};

/// The protocol level that a client connected with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V3_1,
    V3_1_1,
    V5,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::enum_variant_names, reason = "the specification uses these names")]
pub enum QoS {
    #[default]
    AtMostOnce,
    AtLeastOnce,
    ExactlyOnce,
}

impl QoS {
    /// The level in the lowest two of `bits`.
    #[inline]
    pub fn from_bits(bits: u8) -> Result<Self, MqttError> {
        match bits & 3 {
            0 => Ok(Self::AtMostOnce),
            1 => Ok(Self::AtLeastOnce),
            2 => Ok(Self::ExactlyOnce),
            _ => Err(MqttError::malformed("QoS 3 is invalid")),
        }
    }
}

/// A packet's first byte. Only in PUBLISH do the lower four bits vary.
pub mod kind {
    /// The bits that hold the packet type.
    pub const TYPE_MASK: u8 = 0xf0;

    pub const CONNECT: u8 = 0x10;
    pub const CONNACK: u8 = 0x20;
    pub const PUBLISH: u8 = 0x30;
    pub const PUBACK: u8 = 0x40;
    pub const PUBREC: u8 = 0x50;
    pub const PUBREL: u8 = 0x62;
    pub const PUBCOMP: u8 = 0x70;
    pub const SUBSCRIBE: u8 = 0x82;
    pub const SUBACK: u8 = 0x90;
    pub const UNSUBSCRIBE: u8 = 0xa2;
    pub const UNSUBACK: u8 = 0xb0;
    pub const PINGREQ: u8 = 0xc0;
    pub const PINGRESP: u8 = 0xd0;
    pub const DISCONNECT: u8 = 0xe0;
    pub const AUTH: u8 = 0xf0;
}

/// The flags in the first byte of a PUBLISH, on either side of its QoS.
const RETAIN: u8 = 1;
const DUPLICATE: u8 = 1 << 3;

/// One complete packet, not yet decoded.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub first_byte: u8,
    /// The bytes after the Remaining Length.
    pub body: &'a [u8],
    /// The packet's total size in bytes.
    pub len: usize,
}

impl<'a> Frame<'a> {
    /// Returns the packet at the start of `input` if it is complete. A packet over `max_bytes` is
    /// rejected as soon as its length is known.
    #[inline]
    pub fn parse(input: &'a [u8], max_bytes: usize) -> Result<Option<Self>, MqttError> {
        let Some((&first_byte, rest)) = input.split_first() else { return Ok(None) };
        let Some((body_len, length_byte_count)) = primitives::peek_varint(rest)? else {
            return Ok(None);
        };
        let len = 1 + length_byte_count + body_len as usize;
        if len > max_bytes {
            return Err(MqttError::new(
                ReasonCode::PACKET_TOO_LARGE,
                "the packet is over the size limit",
            ));
        }
        Ok(input.get(1 + length_byte_count..len).map(|body| Self { first_byte, body, len }))
    }

    /// The size of the incomplete packet at the start of `input`, or 0 if it is not known yet.
    #[inline]
    pub fn peek_len(input: &[u8]) -> usize {
        let length = input.get(1..).and_then(|rest| primitives::peek_varint(rest).ok()?);
        length.map_or(0, |(body_len, length_byte_count)| 1 + length_byte_count + body_len as usize)
    }

    #[inline]
    pub fn is_publish(self) -> bool {
        self.first_byte & kind::TYPE_MASK == kind::PUBLISH
    }
}
