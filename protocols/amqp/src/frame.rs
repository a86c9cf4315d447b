//! Frames: `type u8, channel u16, size u32, payload, 0xCE`.

use trivium_broker::Message;
use trivium_broker::adapter::Output;

use crate::error::{AmqpError, ReplyCode, Result};

/// The size of a frame's header and end marker.
pub(crate) const OVERHEAD_BYTES: usize = 8;

const FRAME_END: u8 = 0xCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameType {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

/// A method's class id and method id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MethodId(pub u16, pub u16);

impl std::fmt::Display for MethodId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl MethodId {
    pub const NONE: Self = Self(0, 0);
    pub const CONNECTION_START_OK: Self = Self(10, 11);
    pub const CONNECTION_CLOSE: Self = Self(10, 50);
    pub const CONNECTION_CLOSE_OK: Self = Self(10, 51);
    pub const CHANNEL_OPEN: Self = Self(20, 10);
    pub const CHANNEL_CLOSE: Self = Self(20, 40);
    pub const CHANNEL_CLOSE_OK: Self = Self(20, 41);
    pub const PUBLISH: Self = Self(60, 40);
    pub const RETURN: Self = Self(60, 50);
    pub const DELIVER: Self = Self(60, 60);
    pub const GET_OK: Self = Self(60, 71);
    pub const ACK: Self = Self(60, 80);
    pub const REJECT: Self = Self(60, 90);
    pub const NACK: Self = Self(60, 120);

    #[inline]
    pub fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.0) << 16 | u32::from(self.1)).to_be_bytes()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame<'a> {
    pub kind: FrameType,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Parses the first frame and advances `input` past it. Returns `None` if the frame is
    /// incomplete.
    ///
    /// As in RabbitMQ, `frame_max` limits only the payload, because some clients interpret it that
    /// way.
    #[inline]
    pub fn parse_next(input: &mut &'a [u8], frame_max: usize) -> Result<Option<Self>> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let (channel, size) =
            (u16::from_be_bytes([c0, c1]), u32::from_be_bytes([s0, s1, s2, s3]) as usize);
        let kind = match kind {
            1 => FrameType::Method,
            2 => FrameType::Header,
            3 => FrameType::Body,
            8 => FrameType::Heartbeat,
            _ => return Err(build_frame_error(format_args!("unknown frame type {kind}"))),
        };
        if size > frame_max {
            return Err(build_frame_error(format_args!(
                "a frame of {size} bytes is larger than the limit of {frame_max}"
            )));
        }
        match rest.split_at_checked(size) {
            Some((payload, [FRAME_END, rest @ ..])) => {
                *input = rest;
                Ok(Some(Self { kind, channel, payload }))
            }
            Some((_, [other, ..])) => {
                Err(build_frame_error(format_args!("invalid frame end marker {other:#04x}")))
            }
            _ => Ok(None),
        }
    }

    /// The payload size of the incomplete frame at the start of `input`, if it is known. A body frame
    /// counts as empty, since its message's header has announced its bytes.
    #[inline]
    pub fn peek_unannounced_size(input: &[u8]) -> usize {
        match input.first_chunk() {
            Some(&[kind, _, _, s0, s1, s2, s3]) if kind != FrameType::Body as u8 => {
                u32::from_be_bytes([s0, s1, s2, s3]) as usize
            }
            _ => 0,
        }
    }

    /// Returns the id and the arguments of a method frame.
    #[inline]
    pub fn split_method(&self) -> Result<(MethodId, &'a [u8])> {
        match self.payload.split_first_chunk() {
            Some((&[c0, c1, m0, m1], arguments)) => Ok((
                MethodId(u16::from_be_bytes([c0, c1]), u16::from_be_bytes([m0, m1])),
                arguments,
            )),
            None => Err(build_frame_error(format_args!(
                "method frame is truncated: its payload has {} bytes",
                self.payload.len()
            ))),
        }
    }
}

#[cold]
pub(crate) fn build_frame_error(reason: std::fmt::Arguments<'_>) -> AmqpError {
    ReplyCode::FRAME_ERROR.with_reason(reason)
}

/// Appends a frame whose payload is the concatenation of `parts`.
#[inline(always)]
pub(crate) fn write_frame<const N: usize>(
    out: &mut Vec<u8>,
    kind: FrameType,
    channel: u16,
    parts: [&[u8]; N],
) {
    write_header(out, kind, channel, parts.iter().map(|part| part.len()).sum());
    for part in parts {
        out.extend_from_slice(part);
    }
    out.push(FRAME_END);
}

/// Appends a body frame with `chunk`, a part of the body of `message`.
#[inline(always)]
pub(crate) fn write_body_frame(output: &mut Output, channel: u16, message: &Message, chunk: &[u8]) {
    write_header(&mut output.bytes, FrameType::Body, channel, chunk.len());
    output.write_body(message, chunk);
    output.bytes.push(FRAME_END);
}

#[inline(always)]
fn write_header(out: &mut Vec<u8>, kind: FrameType, channel: u16, size: usize) {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), (size as u32).to_be_bytes());
    out.extend_from_slice(&[kind as u8, c0, c1, s0, s1, s2, s3]);
}
