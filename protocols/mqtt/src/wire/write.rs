//! The packets that a server sends.

use bytes::BufMut;

use super::primitives::{put_varint, varint_len};
use super::properties::{self, REASON_STRING, Value};
use super::{DUPLICATE, DisconnectReason, Publish, QoS, RETAIN, ReasonCode, Version, kind};
use crate::limits::PACKET_BYTES_MAX;

/// The type byte and a four-byte length.
const HEADER_BYTES_MAX: usize = 5;

/// The protocol version and the packet size limit of one client.
#[derive(Clone, Copy, Debug)]
pub struct PacketCodec {
    pub version: Version,
    /// The client is another broker, whose subscriptions have No Local and Retain As Published.
    pub is_bridge: bool,
    pub packet_bytes_max: u32,
}

impl PacketCodec {
    pub fn new(version: Version) -> Self {
        Self { version, is_bridge: false, packet_bytes_max: PACKET_BYTES_MAX }
    }

    /// Whether `publish` is within the client's maximum packet size.
    #[inline]
    pub fn fits(self, publish: &Publish<'_>) -> bool {
        self.fits_body(self.body_len(publish))
    }

    /// Writes a PUBLISH that [fits](PacketCodec::fits), up to its payload.
    #[inline]
    pub fn write_publish_head(self, out: &mut Vec<u8>, publish: &Publish<'_>) {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let flags = flag(publish.duplicate, DUPLICATE) | flag(publish.retain, RETAIN);
        let first_byte = kind::PUBLISH | (publish.qos as u8) << 1 | flags;
        let [high, low] = (publish.topic.len() as u16).to_be_bytes();
        match self.body_len(publish) {
            len @ ..0x80 => out.extend_from_slice(&[first_byte, len as u8, high, low]),
            len => {
                out.push(first_byte);
                put_varint(out, len);
                out.extend_from_slice(&[high, low]);
            }
        }
        out.extend_from_slice(publish.topic);
        if publish.qos != QoS::AtMostOnce {
            out.extend_from_slice(&publish.id.to_be_bytes());
        }
        self.put_properties(out, publish.properties.0);
    }

    /// Writes a PUBACK, PUBREC, PUBREL or PUBCOMP.
    #[inline]
    pub fn write_ack(self, out: &mut Vec<u8>, kind: u8, id: u16, reason: ReasonCode) {
        let [high, low] = id.to_be_bytes();
        if reason == ReasonCode::SUCCESS || self.version != Version::V5 {
            out.extend_from_slice(&[kind, 2, high, low]);
        } else {
            out.extend_from_slice(&[kind, 3, high, low, reason.0]);
        }
    }

    /// Writes a SUBACK or UNSUBACK, with a reason for each filter.
    pub fn write_filter_ack(self, out: &mut Vec<u8>, kind: u8, id: u16, reasons: &[ReasonCode]) {
        let is_v5 = self.version == Version::V5;
        let reasons = if is_v5 || kind == kind::SUBACK { reasons } else { &[] };
        out.push(kind);
        put_varint(out, 2 + self.properties_len(&[]) + reasons.len());
        out.put_u16(id);
        self.put_properties(out, &[]);
        let highest = if is_v5 { u8::MAX } else { ReasonCode::UNSPECIFIED_ERROR.0 };
        out.extend(reasons.iter().map(|reason| reason.0.min(highest)));
    }

    /// Writes the CONNACK that accepts a client.
    pub fn write_connack(self, out: &mut Vec<u8>, is_resumed: bool, properties: &[u8]) {
        let session_present = is_resumed && self.version != Version::V3_1;
        self.write_packet(out, kind::CONNACK, &[session_present.into(), 0], properties);
    }

    /// Writes the CONNACK that rejects a client, if its version has a return code for `error`.
    pub fn write_rejection(self, out: &mut Vec<u8>, error: DisconnectReason<'_>) {
        match (self.version, error.reason.return_code()) {
            (Version::V5, _) => {
                self.write_with_reason_string(out, kind::CONNACK, &[0, error.reason.0], error.text)
            }
            (_, Some(code)) => self.write_packet(out, kind::CONNACK, &[0, code], &[]),
            (_, None) => {}
        }
    }

    /// Writes a DISCONNECT, which a server may send only in version 5.
    pub fn write_disconnect(self, out: &mut Vec<u8>, error: DisconnectReason<'_>) {
        if self.version == Version::V5 {
            self.write_with_reason_string(out, kind::DISCONNECT, &[error.reason.0], error.text);
        }
    }

    /// Writes a packet with `text` as its Reason String, unless that makes it too large.
    fn write_with_reason_string(self, out: &mut Vec<u8>, kind: u8, head: &[u8], text: &str) {
        let mut list = Vec::new();
        properties::put_property(&mut list, REASON_STRING, Value::Bytes(text.as_bytes()));
        let is_within_limit = self.fits_body(head.len() + self.properties_len(&list));
        self.write_packet(out, kind, head, if is_within_limit { &list } else { &[] });
    }

    fn write_packet(self, out: &mut Vec<u8>, kind: u8, head: &[u8], properties: &[u8]) {
        out.push(kind);
        put_varint(out, head.len() + self.properties_len(properties));
        out.extend_from_slice(head);
        self.put_properties(out, properties);
    }

    #[inline]
    fn fits_body(self, body_len: usize) -> bool {
        let max_bytes = self.packet_bytes_max as usize;
        body_len + HEADER_BYTES_MAX <= max_bytes || 1 + varint_len(body_len) + body_len <= max_bytes
    }

    #[inline]
    fn body_len(self, publish: &Publish<'_>) -> usize {
        let id_len = if publish.qos == QoS::AtMostOnce { 0 } else { 2 };
        let properties_len = self.properties_len(publish.properties.0);
        2 + publish.topic.len() + id_len + properties_len + publish.payload.len()
    }

    #[inline]
    fn properties_len(self, list: &[u8]) -> usize {
        if self.version == Version::V5 { varint_len(list.len()) + list.len() } else { 0 }
    }

    #[inline]
    fn put_properties(self, out: &mut Vec<u8>, list: &[u8]) {
        if self.version == Version::V5 {
            put_varint(out, list.len());
            out.extend_from_slice(list);
        }
    }
}
