//! AMQP frames: borrowed slices on the message path, and encoded or parsed by `amq_protocol`
//! elsewhere.

use amq_protocol::frame::{self, AMQPFrame, WriteContext};
pub use amq_protocol::frame::{
    FRAME_HEADER_SIZE as HEADER_BYTES, FRAME_OVERHEAD as OVERHEAD_BYTES,
};
use amq_protocol::protocol::constants::{FRAME_END, FRAME_METHOD};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection};
use anyhow::{Result, anyhow, bail, ensure};

/// The one channel that each connection opens.
pub const CHANNEL: u16 = 1;

/// The largest frame size that this client negotiates, which is also what most brokers propose.
pub const FRAME_MAX_BYTES: usize = 128 << 10;

/// One complete frame, including its header and end octet.
#[derive(Clone, Copy)]
pub struct Frame<'a>(pub &'a [u8]);

impl<'a> Frame<'a> {
    /// Returns the frame at the start of `input`, or `None` if it is incomplete.
    #[inline]
    pub fn parse_first(input: &'a [u8]) -> Result<Option<Self>> {
        let Some(&[_, _, _, size @ ..]) = input.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes(size) as usize;
        ensure!(
            size <= FRAME_MAX_BYTES,
            "the response is not AMQP 0-9-1: frame size {size} exceeds {FRAME_MAX_BYTES}"
        );
        let Some(bytes) = input.get(..size + OVERHEAD_BYTES) else {
            return Ok(None);
        };
        ensure!(bytes.last() == Some(&FRAME_END), "the broker sent a frame with no end octet");
        Ok(Some(Self(bytes)))
    }

    pub fn frame_type(self) -> u8 {
        self.0[0]
    }

    pub fn payload(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..self.0.len() - 1]
    }

    /// Returns the method, if this is a method frame. A close, nack or cancel from the broker is
    /// returned as an error.
    pub fn parse_method(self) -> Result<Option<AMQPClass>> {
        if self.frame_type() != FRAME_METHOD {
            return Ok(None);
        }
        let Ok((_, AMQPFrame::Method(_, method))) = frame::parse_frame(self.0) else {
            bail!("the broker sent a malformed method");
        };
        match method {
            AMQPClass::Connection(connection::AMQPMethod::Close(connection::Close {
                reply_code,
                reply_text,
                ..
            }))
            | AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
                reply_code,
                reply_text,
                ..
            })) => {
                bail!("the broker refused: {reply_code} {reply_text}")
            }
            AMQPClass::Basic(basic::AMQPMethod::Nack(_)) => bail!("the broker nacked a message"),
            AMQPClass::Basic(basic::AMQPMethod::Cancel(_)) => {
                bail!("the broker cancelled a consumer")
            }
            method => Ok(Some(method)),
        }
    }
}

pub fn encode_frame(frame: &AMQPFrame) -> Result<Vec<u8>> {
    let written = frame::gen_frame(frame)(WriteContext::from(Vec::new()));
    Ok(written.map_err(|error| anyhow!("cannot encode a frame: {error}"))?.write)
}

/// Encodes `method` on channel 0 if it is a connection method, otherwise on [`CHANNEL`].
pub fn encode_method(method: AMQPClass) -> Result<Vec<u8>> {
    let channel = if matches!(method, AMQPClass::Connection(_)) { 0 } else { CHANNEL };
    encode_frame(&AMQPFrame::Method(channel, method))
}
