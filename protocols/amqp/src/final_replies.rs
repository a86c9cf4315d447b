//! The replies that a closed channel or connection has yet to send.
//!
//! An error releases a channel's consumers and deliveries at once. Its earlier replies may still wait
//! for a sync, and the `close` method must not overtake them.

use std::collections::VecDeque;

use amq_protocol::protocol::AMQPClass;
use trivium_broker::CommitToken;

use crate::method;

/// A reply that is written when `commit_token` is done.
pub(crate) struct PendingReply {
    pub commit_token: CommitToken,
    pub channel: u16,
    pub method: AMQPClass,
}

/// A queue of replies, which allocates only while it is not empty.
#[derive(Default)]
#[expect(clippy::box_collection, reason = "it keeps an idle connection small")]
pub(crate) struct FinalReplies(Option<Box<VecDeque<PendingReply>>>);

impl FinalReplies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn extend(&mut self, replies: impl IntoIterator<Item = PendingReply>) {
        for reply in replies {
            self.0.get_or_insert_default().push_back(reply);
        }
    }

    /// Writes `method` to `out` if the queue is empty, and otherwise appends it to the queue.
    pub fn write_in_order(&mut self, out: &mut Vec<u8>, channel: u16, method: AMQPClass) {
        match &mut self.0 {
            Some(replies) => {
                replies.push_back(PendingReply { commit_token: CommitToken::DONE, channel, method })
            }
            None => method::write_method(out, channel, &method),
        }
    }

    /// Writes replies up to the first whose commit token is not done. When `is_done` returns false,
    /// it must arrange for the connection to be woken later.
    pub fn write_ready(&mut self, out: &mut Vec<u8>, mut is_done: impl FnMut(CommitToken) -> bool) {
        let Some(replies) = &mut self.0 else { return };
        while let Some(reply) = replies.pop_front_if(|reply| is_done(reply.commit_token)) {
            method::write_method(out, reply.channel, &reply.method);
        }
        self.0.take_if(|replies| replies.is_empty());
    }
}
