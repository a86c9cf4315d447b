//! Splits a large frame into fragments, so that heartbeats can be sent between them.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;

use super::wire::{Frame, FrameWriter, encode_frame};

/// Above the size of an ordinary batch, which is then not copied again.
const WHOLE_BYTES_MAX: usize = 5 << 20;

const FRAGMENT_BYTES: usize = 1 << 20;

pub struct FragmentingWriter {
    writer: FrameWriter,
    /// The rest of a large frame, and the frames that must follow it, all encoded.
    backlog: VecDeque<Bytes>,
    /// Part of the first frame in `backlog` has been written.
    is_within_frame: bool,
}

impl FragmentingWriter {
    pub fn new(writer: FrameWriter) -> Self {
        Self { writer, backlog: VecDeque::new(), is_within_frame: false }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Writes `frame` without flushing, or adds it to the backlog.
    pub async fn feed(&mut self, frame: Frame) -> io::Result<()> {
        let is_blocked = self.has_backlog() && !frame.is_unordered();
        let bytes = encode_frame(frame)?;
        if is_blocked || bytes.len() > WHOLE_BYTES_MAX {
            self.backlog.push_back(bytes);
            return Ok(());
        }
        self.writer.feed_encoded(bytes).await
    }

    /// Writes the backlog up to the end of its next fragment, and flushes.
    pub async fn flush(&mut self) -> io::Result<()> {
        while let Some(mut bytes) = self.backlog.pop_front() {
            if !self.is_within_frame && bytes.len() <= FRAGMENT_BYTES {
                self.writer.feed_encoded(bytes).await?;
                continue;
            }
            let fragment = bytes.split_to(FRAGMENT_BYTES.min(bytes.len()));
            self.is_within_frame = !bytes.is_empty();
            self.writer.feed(Frame::Fragment(fragment, bytes.is_empty())).await?;
            if self.is_within_frame {
                self.backlog.push_front(bytes);
            }
            break;
        }
        self.writer.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::{parse_frame, split_connection};
    use super::*;

    #[tokio::test]
    async fn a_heartbeat_overtakes_a_large_frame_and_an_ordered_frame_does_not() {
        let (near, far) = tokio::io::duplex(4 * WHOLE_BYTES_MAX);
        let mut writer = FragmentingWriter::new(split_connection(Box::new(near)).1);
        let mut reader = split_connection(Box::new(far)).0;
        let body = Bytes::from(vec![7; WHOLE_BYTES_MAX]);
        let exchange = async {
            writer.feed(Frame::Fragment(body.clone(), false)).await?;
            writer.flush().await?;
            writer.feed(Frame::Response(1, crate::net::RpcResponse::NotFound)).await?;
            writer.feed(Frame::CatalogIndex(2)).await?;
            while writer.has_backlog() {
                writer.flush().await?;
            }
            let (mut assembled, mut heartbeat_offset) = (Vec::new(), None);
            loop {
                match reader.read().await? {
                    Frame::Fragment(bytes, _) => assembled.extend_from_slice(&bytes),
                    Frame::CatalogIndex(_) => heartbeat_offset = Some(assembled.len()),
                    _ => return io::Result::Ok((parse_frame(&assembled)?, heartbeat_offset)),
                }
            }
        };
        let (frame, heartbeat_offset) = exchange.await.unwrap();
        assert!(matches!(frame, Frame::Fragment(bytes, false) if bytes == body));
        assert_eq!(heartbeat_offset, Some(FRAGMENT_BYTES));
    }
}
