//! The bytes that a connection has yet to write.
//!
//! Frames are encoded into one buffer. A large body is not copied there: the output refers to the
//! message, which all its subscribers share, and is written with vectored writes.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

use super::message::Message;

/// The most output that an adapter produces before it is written: enough to make the system call
/// cheap per message, and little enough to stay in the processor's cache.
pub(crate) const OUTPUT_BYTES_MAX: usize = 512 << 10;

/// A body of this size is shared, as is any that alone would fill the output.
const SHARED_BODY_BYTES_MIN: usize = 32 << 10;

/// Fewer bytes than this are always copied, which is cheaper than a segment.
const SEGMENT_BYTES_MIN: usize = 1 << 10;

/// The bytes to write to the client: immutable segments, followed by a buffer.
#[derive(Debug)]
pub struct Output {
    segments: VecDeque<Bytes>,
    /// The total length of `segments`.
    segment_bytes: usize,
    /// The end of the output, to which adapters append frames.
    pub bytes: Vec<u8>,
    /// The length at which the output [is full](Output::is_full).
    pub target_len: usize,
    /// The client has read nothing for several seconds.
    pub is_stalled: bool,
    /// The [lengths](Output::len) at which frames end. `Some` only for a transport that needs them.
    pub frame_ends: Option<Vec<usize>>,
}

impl Default for Output {
    #[inline]
    fn default() -> Self {
        Self {
            segments: VecDeque::new(),
            segment_bytes: 0,
            bytes: Vec::new(),
            target_len: OUTPUT_BYTES_MAX,
            is_stalled: false,
            frame_ends: None,
        }
    }
}

/// Lets a [`Bytes`] keep a message alive.
struct SharedMessage(Message);

impl AsRef<[u8]> for SharedMessage {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Output {
    /// The number of bytes to write.
    #[inline]
    pub fn len(&self) -> usize {
        self.segment_bytes + self.bytes.len()
    }

    /// Whether there is nothing to write.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether to stop adding deliveries.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= self.target_len
    }

    /// Marks the end of a frame, for a protocol whose clients expect one frame per WebSocket
    /// message.
    #[inline]
    pub fn end_frame(&mut self) {
        let len = self.len();
        if let Some(ends) = &mut self.frame_ends {
            ends.push(len);
        }
    }

    /// Appends `part`, which must be a slice of the body of `message`.
    #[inline(always)]
    pub fn write_body(&mut self, message: &Message, part: &[u8]) {
        if part.len() < SEGMENT_BYTES_MIN
            || message.as_bytes().len() < self.target_len.min(SHARED_BODY_BYTES_MIN)
        {
            self.bytes.extend_from_slice(part);
        } else {
            self.push_shared_body(message, part);
        }
    }

    fn push_shared_body(&mut self, message: &Message, part: &[u8]) {
        self.push_segment(Bytes::from_owner(SharedMessage(message.clone())).slice_ref(part));
    }

    /// Appends `segment` without copying it, unless it is small.
    pub fn push_segment(&mut self, segment: Bytes) {
        if segment.len() < SEGMENT_BYTES_MIN {
            return self.bytes.extend_from_slice(&segment);
        }
        self.seal_buffer();
        self.segment_bytes += segment.len();
        self.segments.push_back(segment);
    }

    /// Moves the contents of `bytes` to a segment of exactly their size.
    pub fn seal_buffer(&mut self) {
        if !self.bytes.is_empty() {
            self.segment_bytes += self.bytes.len();
            self.segments.push_back(Bytes::copy_from_slice(&self.bytes));
            self.bytes.clear();
        }
    }

    /// Removes the segments from the offset `start` on. Returns them, and the index in `bytes` at
    /// which the output after `start` continues.
    #[inline]
    pub fn split_segments(&mut self, start: usize) -> (VecDeque<Bytes>, usize) {
        let mut removed = VecDeque::new();
        while self.segment_bytes > start
            && let Some(last) = self.segments.back_mut()
        {
            let part = last.split_off(last.len().saturating_sub(self.segment_bytes - start));
            self.segment_bytes -= part.len();
            removed.push_front(part);
            self.segments.pop_back_if(|last| last.is_empty());
        }
        (removed, start - self.segment_bytes)
    }

    /// Removes and returns the output from the offset `start` on.
    pub fn split_off(&mut self, start: usize) -> Self {
        let (segments, index) = self.split_segments(start);
        let (segment_bytes, bytes) = (segments.iter().map(Bytes::len).sum(), &mut self.bytes);
        Self { segments, segment_bytes, bytes: bytes.drain(index..).collect(), ..Self::default() }
    }

    /// Appends `other`.
    pub fn append(&mut self, other: Self) {
        other.segments.into_iter().for_each(|segment| self.push_segment(segment));
        self.bytes.extend_from_slice(&other.bytes);
    }
}

impl Buf for Output {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self.segments.front().map_or(&self.bytes, |segment| segment)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let buffer = Some(&self.bytes[..]).filter(|bytes| !bytes.is_empty());
        let chunks = self.segments.iter().map(|segment| &segment[..]).chain(buffer);
        slices.iter_mut().zip(chunks).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    #[inline]
    fn advance(&mut self, mut byte_count: usize) {
        while byte_count > 0
            && let Some(first) = self.segments.front_mut()
        {
            let len = first.len().min(byte_count);
            first.advance(len);
            (self.segment_bytes, byte_count) = (self.segment_bytes - len, byte_count - len);
            self.segments.pop_front_if(|first| first.is_empty());
        }
        self.bytes.drain(..byte_count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::message::Parts;

    #[test]
    fn a_large_body_is_shared_and_survives_a_split_at_any_offset() {
        let body = Vec::from_iter((0..40_000).map(|index| index as u8));
        let message = Message::new(Parts { body: &body, ..Parts::default() }).unwrap();
        let expected = [b"head", &body[..], b"tail"].concat();
        for start in [0, 2, 4, 5, 20_000, 40_004, 40_006, 40_008] {
            let mut output = Output::default();
            output.bytes.extend_from_slice(b"head");
            output.write_body(&message, message.parts().body);
            output.bytes.extend_from_slice(b"tail");
            assert_eq!(output.segments[1].as_ptr(), message.parts().body.as_ptr());

            let rest = output.split_off(start);
            assert_eq!((output.len(), rest.len()), (start, expected.len() - start));
            output.append(rest);
            assert_eq!(output.copy_to_bytes(output.len()), expected);
        }
    }
}
