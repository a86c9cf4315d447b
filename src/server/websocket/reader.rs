//! Decodes a client's WebSocket frames into the byte stream that they carry.
//!
//! Data is passed on as it arrives, without waiting for the end of a frame or a message. So neither
//! needs a size limit here: the inner protocol enforces its own.

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use super::{MessageFraming, writer};

/// The maximum payload of a control frame, by RFC 6455.
const CONTROL_BYTES_MAX: u64 = 125;

#[derive(Default)]
pub struct Reader {
    /// Unmasked data that the inner adapter has not consumed yet.
    pub payload: Vec<u8>,
    /// The number of bytes of the current data frame that have not arrived yet.
    remaining: u64,
    /// The current frame's mask, rotated so that it starts at the next byte.
    mask: [u8; 4],
    /// The current message has more frames.
    is_fragmented: bool,
    rejects_text: bool,
}

impl Reader {
    pub fn new(framing: MessageFraming) -> Self {
        Self { rejects_text: framing == MessageFraming::BinaryChunks, ..Self::default() }
    }

    /// Consumes as much of `input` as possible, and responds to pings. At a frame that ends the
    /// connection, leaves that frame in `input` and returns the close code.
    pub fn read(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Option<CloseCode> {
        loop {
            let (data, rest) = input.split_at(self.remaining.min(input.len() as u64) as usize);
            unmask(data, &mut self.mask, &mut self.payload);
            (self.remaining, *input) = (self.remaining - data.len() as u64, rest);
            match self.start_frame(input, out) {
                Ok(Some(len)) => *input = &input[len..],
                Ok(None) => return None,
                Err(code) => return Some(code),
            }
        }
    }

    /// Reads a data frame's header or a whole control frame, if it is complete, and returns its
    /// length.
    fn start_frame(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<Option<usize>, CloseCode> {
        let mut cursor = Cursor::new(input);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| CloseCode::Protocol)?;
        let Some((header, len)) = parsed else { return Ok(None) };
        let header_len = cursor.position() as usize;
        let is_extended = header.rsv1 || header.rsv2 || header.rsv3;
        let mut mask = header.mask.filter(|_| !is_extended).ok_or(CloseCode::Protocol)?;
        match header.opcode {
            OpCode::Data(Data::Text) if self.rejects_text => Err(CloseCode::Unsupported),
            OpCode::Data(kind) if (kind == Data::Continue) == self.is_fragmented => {
                (self.remaining, self.mask, self.is_fragmented) = (len, mask, !header.is_final);
                Ok(Some(header_len))
            }
            OpCode::Control(kind) if header.is_final && len <= CONTROL_BYTES_MAX => {
                let Some(data) = input[header_len..].get(..len as usize) else { return Ok(None) };
                match kind {
                    Control::Close => return Err(CloseCode::Normal),
                    Control::Ping => {
                        let mut echo = Vec::new();
                        unmask(data, &mut mask, &mut echo);
                        writer::write_control_frame(Control::Pong, &echo, out);
                    }
                    // The driver counts any received bytes as activity.
                    Control::Pong | Control::Reserved(_) => {}
                }
                Ok(Some(header_len + data.len()))
            }
            _ => Err(CloseCode::Protocol),
        }
    }
}

/// Appends `data` unmasked to `out`, and rotates `mask` to the offset of the following data.
fn unmask(data: &[u8], mask: &mut [u8; 4], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(data);
    let (words, tail) = out[start..].as_chunks_mut::<4>();
    let key = u32::from_ne_bytes(*mask);
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ key).to_ne_bytes());
    tail.iter_mut().zip(*mask).for_each(|(byte, key)| *byte ^= key);
    mask.rotate_left(tail.len());
}

#[cfg(test)]
mod tests {
    use tungstenite::protocol::frame::Frame;

    use super::*;

    fn write_masked(mut frame: Frame, out: &mut Vec<u8>) {
        frame.header_mut().mask = Some([1, 2, 4, 8]);
        frame.format(out).unwrap();
    }

    #[test]
    fn fragments_and_pings_decode_at_any_split() {
        let long: Vec<u8> = (0..70_000).map(|index| index as u8).collect();
        let mut stream = Vec::new();
        write_masked(Frame::message("abcde", OpCode::Data(Data::Text), false), &mut stream);
        write_masked(Frame::ping("hello"), &mut stream);
        write_masked(Frame::message("", OpCode::Data(Data::Continue), true), &mut stream);
        write_masked(Frame::message(long.clone(), OpCode::Data(Data::Binary), true), &mut stream);
        write_masked(Frame::close(None), &mut stream);
        for step in [1, 2, 3, 5, 7, 4096, stream.len()] {
            let (mut reader, mut input, mut out) = (Reader::default(), Vec::new(), Vec::new());
            let close_code = stream.chunks(step).find_map(|chunk| {
                input.extend_from_slice(chunk);
                let mut rest = &input[..];
                let close_code = reader.read(&mut rest, &mut out);
                input = rest.to_vec();
                close_code
            });
            assert_eq!(close_code, Some(CloseCode::Normal));
            assert_eq!(reader.payload, [b"abcde", &long[..]].concat());
            assert_eq!(out, b"\x8a\x05hello");
        }
    }

    #[test]
    fn invalid_frames_close_with_protocol_error() {
        let cases: [(&str, &[u8]); 7] = [
            ("not masked", b"\x81\x01a"),
            ("a reserved bit", b"\xc1\x80\0\0\0\0"),
            ("a reserved opcode", b"\x83\x80\0\0\0\0"),
            ("nothing to continue", b"\x80\x80\0\0\0\0"),
            ("a message within a message", b"\x01\x80\0\0\0\0\x81\x80\0\0\0\0"),
            ("a fragmented ping", b"\x09\x80\0\0\0\0"),
            ("a long ping", b"\x89\xfe\0\x7e\0\0\0\0"),
        ];
        for (case, mut input) in cases {
            let close_code = Reader::default().read(&mut input, &mut Vec::new());
            assert_eq!(close_code, Some(CloseCode::Protocol), "{case}");
        }
    }
}
