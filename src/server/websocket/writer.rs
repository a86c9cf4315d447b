//! Encodes an adapter's output as WebSocket frames.

use std::collections::VecDeque;

use bytes::Bytes;
use trivium_broker::adapter::Output;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::MessageFraming;
use crate::server::buffer_pool;

/// Frames as messages what `write` appends to `output`. `write` gets the real output, so that it
/// can see when that is full.
pub fn frame_output(framing: MessageFraming, output: &mut Output, write: impl FnOnce(&mut Output)) {
    let start = output.len();
    output.frame_ends = (framing == MessageFraming::OnePerFrame).then(Vec::new);
    write(output);
    let (ends, end) = (output.frame_ends.take().unwrap_or_default(), output.len());
    if end == start {
        return;
    }
    let (mut segments, index) = output.split_segments(start);
    let mut written = Vec::new();
    buffer_pool::acquire(&mut written);
    written.extend_from_slice(&output.bytes[index..]);
    output.bytes.truncate(index);

    let (mut from, mut unframed) = (start, &written[..]);
    for end in ends.into_iter().chain([end]) {
        let len = end - std::mem::replace(&mut from, end);
        let (shared, shared_len) = take_segments(&mut segments, len);
        let tail =
            unframed.split_off(..len - shared_len).expect("the frame ends within the output");
        if len > 0 {
            // Output is split only around a body, and so never within a character.
            let is_text = framing == MessageFraming::OnePerFrame
                && is_utf8(tail)
                && shared.iter().all(|segment| is_utf8(segment));
            let kind = if is_text { Data::Text } else { Data::Binary };
            write_header(OpCode::Data(kind), len, &mut output.bytes);
            shared.into_iter().for_each(|segment| output.push_segment(segment));
            output.bytes.extend_from_slice(tail);
        }
    }
    written.clear();
    buffer_pool::release(&mut written);
}

/// Takes up to `len_max` bytes from the front of `segments`, and returns them and their length.
#[inline]
fn take_segments(segments: &mut VecDeque<Bytes>, len_max: usize) -> (Vec<Bytes>, usize) {
    let (mut taken, mut len) = (Vec::new(), 0);
    while len < len_max
        && let Some(first) = segments.front_mut()
    {
        let part = first.split_to(first.len().min(len_max - len));
        len += part.len();
        taken.push(part);
        segments.pop_front_if(|first| first.is_empty());
    }
    (taken, len)
}

#[inline]
fn is_utf8(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}

pub fn write_control_frame(kind: Control, payload: &[u8], out: &mut Vec<u8>) {
    write_header(OpCode::Control(kind), payload.len(), out);
    out.extend_from_slice(payload);
}

#[inline]
fn write_header(opcode: OpCode, payload_len: usize, out: &mut Vec<u8>) {
    let header = FrameHeader { opcode, ..FrameHeader::default() };
    header.format(payload_len as u64, out).expect("writing to a Vec cannot fail");
}
