//! Output that must not be sent before the changes that it acknowledges are durable.
//!
//! Later output is queued behind it, so the client receives packets in the order they were written.

use std::collections::VecDeque;
use std::task::Waker;

use trivium_broker::adapter::Output;
use trivium_broker::{Broker, CommitToken};

use crate::limits::PENDING_OUTPUT_BYTES_MAX;

/// A queue of output. It is boxed while not empty, so it takes one word in an idle connection.
#[derive(Default)]
pub struct PendingOutput(Option<Box<Buffers>>);

#[derive(Default)]
struct Buffers {
    /// Sequences of complete packets, each with the commit token that it waits for.
    chunks: VecDeque<(CommitToken, Output)>,
    byte_count: usize,
}

impl PendingOutput {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the queue has reached its limit, or as much as would fill `output`.
    #[inline]
    pub fn is_full(&self, output: &Output) -> bool {
        let bytes_max = PENDING_OUTPUT_BYTES_MAX.min(output.target_len);
        self.0.as_ref().is_some_and(|buffers| buffers.byte_count >= bytes_max)
    }

    /// Moves `output` from `start` on into the queue, unless the queue is empty and `commit_token` is done.
    #[inline]
    pub fn defer(
        &mut self,
        output: &mut Output,
        start: usize,
        commit_token: CommitToken,
        broker: &Broker,
        waker: &Waker,
    ) {
        let is_done = broker.is_done(commit_token);
        if self.is_empty() && is_done {
            return;
        }
        let buffers = self.0.get_or_insert_default();
        buffers.byte_count += output.len() - start;
        match buffers.chunks.back_mut() {
            Some((_, last)) if is_done => last.append(output.split_off(start)),
            _ => {
                buffers.chunks.push_back((commit_token, output.split_off(start)));
                broker.wake_when_done(commit_token, waker);
            }
        }
    }

    /// Moves the leading chunks whose commit tokens are done to `output`.
    #[inline]
    pub fn write_ready(&mut self, output: &mut Output, broker: &Broker) {
        let Some(buffers) = &mut self.0 else { return };
        while let Some((_, chunk)) =
            buffers.chunks.pop_front_if(|(commit_token, _)| broker.is_done(*commit_token))
        {
            buffers.byte_count -= chunk.len();
            output.append(chunk);
        }
        self.0.take_if(|buffers| buffers.chunks.is_empty());
    }
}
