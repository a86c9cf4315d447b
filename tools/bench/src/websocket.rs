//! A minimal WebSocket client for a byte stream.

use std::io::Cursor;

use anyhow::{Result, bail, ensure};
use memchr::memmem;
use tungstenite::handshake::client::generate_key;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

/// The longest header of a frame from a server.
const MAX_HEADER_BYTES: usize = 10;

pub fn build_upgrade_request(host: &str, subprotocol: &str) -> String {
    format!(
        "GET /ws HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {}\r\n\
         Sec-WebSocket-Protocol: {subprotocol}\r\n\r\n",
        generate_key()
    )
}

/// Checks the server's upgrade response, and returns its length, or `None` if it is incomplete.
pub fn parse_upgrade_response(input: &[u8]) -> Result<Option<((), usize)>> {
    let Some(end) = memmem::find(input, b"\r\n\r\n") else { return Ok(None) };
    let head = String::from_utf8_lossy(&input[..end]);
    let status = head.lines().next().unwrap_or_default();
    ensure!(
        status.starts_with("HTTP/1.1 101"),
        "expected status 101 for the WebSocket upgrade, got {status:?}"
    );
    Ok(Some(((), end + 4)))
}

/// Appends `payload` to `out` as one binary message. The mask is non-zero, since some servers skip
/// unmasking for a zero mask.
pub fn encode_message(payload: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let mask = fastrand::u32(1..).to_ne_bytes();
    let opcode = OpCode::Data(Data::Binary);
    FrameHeader { opcode, mask: Some(mask), ..Default::default() }
        .format(payload.len() as u64, out)?;
    out.extend(payload.iter().enumerate().map(|(index, byte)| byte ^ mask[index % 4]));
    Ok(())
}

/// Strips the frame headers from a server's byte stream.
#[derive(Default)]
pub struct FrameDecoder {
    /// The start of a header that is split across reads.
    header: Vec<u8>,
    /// The number of payload bytes of the current frame that have not arrived yet.
    remaining_bytes: usize,
}

impl FrameDecoder {
    /// Moves the payload within `bytes` to the start of the slice, and returns its length.
    pub fn strip_headers(&mut self, bytes: &mut [u8]) -> Result<usize> {
        let (mut read, mut written) = (0, 0);
        while read < bytes.len() {
            if self.remaining_bytes == 0 {
                read += self.read_header(&bytes[read..])?;
            }
            let length = self.remaining_bytes.min(bytes.len() - read);
            bytes.copy_within(read..read + length, written);
            (read, written, self.remaining_bytes) =
                (read + length, written + length, self.remaining_bytes - length);
        }
        Ok(written)
    }

    /// Returns how many of `bytes` belong to the header.
    fn read_header(&mut self, bytes: &[u8]) -> Result<usize> {
        let before = self.header.len();
        self.header.extend_from_slice(&bytes[..bytes.len().min(MAX_HEADER_BYTES)]);
        let mut cursor = Cursor::new(&self.header);
        let Some((header, length)) = FrameHeader::parse(&mut cursor)? else {
            return Ok(self.header.len() - before);
        };
        let consumed = cursor.position() as usize - before;
        self.header.clear();
        self.remaining_bytes = match header.opcode {
            OpCode::Data(_) => length as usize,
            // The close frame follows the response to a disconnect, possibly in the same read.
            OpCode::Control(Control::Close) => return Ok(bytes.len()),
            other => bail!("the broker sent an unexpected WebSocket frame: {other}"),
        };
        Ok(consumed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_are_joined_wherever_reads_end() {
        let long = [7; 200];
        let stream = [&b"\x81\x02ab\x82\x00\x82\x7e\x00\xc8"[..], &long, b"\x81\x01c"].concat();
        for step in [1, 2, 3, 11, stream.len()] {
            let (mut decoder, mut payload) = (FrameDecoder::default(), Vec::new());
            for read in stream.clone().chunks_mut(step) {
                let length = decoder.strip_headers(read).unwrap();
                payload.extend_from_slice(&read[..length]);
            }
            assert_eq!(payload, [b"ab", &long[..], b"c"].concat());
        }
    }
}
