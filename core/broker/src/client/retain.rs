//! Retains messages, and replays them to a new subscriber.
//!
//! A publisher retains before it publishes, and a subscriber binds before it requests a replay.
//! However the two interleave, the last value to reach the subscriber is then the newest.

use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use trivium_store as store;

use super::Client;
use super::publish::{Publish, PublishMode};
use crate::auth::permissions::Permission;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::error::Result;
use crate::model::ids::ChannelId;
use crate::model::message::Message;
use crate::model::time_slice;
use crate::queue::Queue;
use crate::queue::persistence::loader::wait_for_log;
use crate::vhost::command::{SubmittedCommand, VhostCommand};
use crate::vhost::retained::lookup::FoundMessages;
use crate::vhost::retained::pattern::KeyPattern;
use crate::vhost::routing::{RoutedMessage, Timing};

/// Under an alarm, a replay stops at this backlog. Alarms do not block subscribers, so replays
/// could otherwise keep filling the disk.
const ALARM_BACKLOG_MAX: u64 = 1000;

/// The work of one step of a lookup, in the units of a time slice.
const STEP_WORK: i32 = 128;

type PendingRead = Mutex<Option<store::Result<FoundMessages>>>;

/// A publish that [`Client::begin_retained_publish`] has begun.
pub struct RetainedPublish {
    submitted: SubmittedCommand,
    message: Message,
    channel: ChannelId,
    confirm: Option<u64>,
}

impl RetainedPublish {
    /// Waits until the message is retained, or that has failed.
    pub async fn wait(&mut self) {
        let _ = self.submitted.wait().await;
    }
}

/// The progress of one [`Client::replay_retained`].
pub struct RetainedReplay {
    /// `None` once all keys have been examined.
    next_key: Option<Vec<u8>>,
    /// The messages that the loader is reading.
    read: Option<Arc<PendingRead>>,
    /// Covers the copies so far.
    commit_token: CommitToken,
}

impl Default for RetainedReplay {
    fn default() -> Self {
        Self { next_key: Some(Vec::new()), read: None, commit_token: CommitToken::DONE }
    }
}

impl Client {
    /// Publishes a message and retains it, or clears its key if its body is empty. Returns the
    /// message if it is unroutable, which is not a discard, and the commit token of the retention.
    pub async fn publish_retained(
        &mut self,
        channel: ChannelId,
        publish: Publish<'_>,
    ) -> Result<(Option<Message>, CommitToken)> {
        let mut retained_publish = self.begin_retained_publish(channel, publish)?;
        retained_publish.wait().await;
        self.finish_retained_publish(retained_publish)
    }

    /// The first half of [`Client::publish_retained`]. In a cluster, publishes that are begun together
    /// share one round trip. They must have different keys, and be finished in order before anything
    /// else is published.
    pub fn begin_retained_publish(
        &mut self,
        channel: ChannelId,
        Publish { parts, confirm, .. }: Publish<'_>,
    ) -> Result<RetainedPublish> {
        self.find_writable_exchange(parts.exchange)?;
        let (message, command) = match parts.body {
            [] => (Message::new(parts)?, self.build_clear_command(parts.exchange, parts.key)?),
            _ => {
                let message = self.build_message(channel, parts)?;
                self.vhost.retained.check_capacity(parts.key)?;
                (message.clone(), self.vhost.retained.build_command(message))
            }
        };
        let submitted = self.vhost.begin_command(command);
        Ok(RetainedPublish { submitted, message, channel, confirm })
    }

    /// Publishes a message that has been retained. In a cluster, [wait](RetainedPublish::wait) for that
    /// first.
    pub fn finish_retained_publish(
        &mut self,
        RetainedPublish { submitted, message, channel, confirm }: RetainedPublish,
    ) -> Result<(Option<Message>, CommitToken)> {
        let commit_token = submitted.get_result()?.commit_token;
        // A route cached before now may lack a subscriber that has received the old value.
        self.pending_mut().batch.clear_cached_route();
        let publish = Publish { parts: message.parts(), mandatory: false, confirm };
        Ok((self.publish_with_mode(channel, publish, PublishMode::Retained)?, commit_token))
    }

    /// Removes the retained message of `key`, if there is one.
    pub(crate) async fn clear_retained(&mut self, exchange: &[u8], key: &[u8]) -> Result<()> {
        self.find_writable_exchange(exchange)?;
        let command = self.build_clear_command(exchange, key)?;
        self.vhost.submit_command(command).await.map(drop)
    }

    fn build_clear_command(&mut self, exchange: &[u8], key: &[u8]) -> Result<VhostCommand> {
        self.check_key(Permission::Write, exchange, key)?;
        Ok(VhostCommand::ClearRetained(key.to_vec().into()))
    }

    /// Enqueues in `queue` the result of `build_copy` for each retained message that matches
    /// `pattern`. `build_copy` also gets the remaining TTL in milliseconds. Under an alarm a long
    /// replay is truncated.
    ///
    /// Returns `Pending` while it waits for the disk, or when the time slice has expired. Call it
    /// again with the same `replay` when the client is woken.
    pub fn replay_retained(
        &mut self,
        replay: &mut RetainedReplay,
        pattern: &KeyPattern<'_>,
        queue: &str,
        mut build_copy: impl FnMut(&Message, Option<u64>) -> Option<Message>,
    ) -> Result<Poll<CommitToken>> {
        replay.commit_token = replay.commit_token.merge(self.flush());
        let vhost = self.vhost.clone();
        let queue = vhost.find_queue_for_client(queue, self.id())?;
        loop {
            let Poll::Ready(found) = self.poll_retained(replay, pattern, &queue) else {
                return Ok(Poll::Pending);
            };
            let Some(found) = found? else { return Ok(Poll::Ready(replay.commit_token)) };
            let commit_token = vhost.retained.with_current(found, |messages| {
                let now = vhost.context.settings.clock.now();
                for (message, deadline) in messages {
                    let remaining_ms = (deadline != Timestamp::NEVER)
                        .then(|| deadline.0.saturating_sub(now.0 + 1));
                    if self.may_receive(&queue.name, &message)
                        && let Some(copy) = build_copy(&message, remaining_ms)
                    {
                        let routed =
                            RoutedMessage::for_queue(queue.clone(), copy, Timing::Immediate);
                        self.pending_mut().batch.add_routed(routed);
                    }
                }
                self.flush()
            });
            replay.commit_token = replay.commit_token.merge(commit_token);
        }
    }

    /// Returns the next messages of `replay`, or `None` at its end.
    fn poll_retained(
        &mut self,
        replay: &mut RetainedReplay,
        pattern: &KeyPattern<'_>,
        queue: &Queue,
    ) -> Poll<store::Result<Option<FoundMessages>>> {
        if let Some(read) = &replay.read {
            let Some(result) = read.lock().take() else { return Poll::Pending };
            replay.read = None;
            return Poll::Ready(result.map(Some));
        }
        while let Some(start) = &replay.next_key {
            let is_blocked = self.vhost.context.alarms.get_reason().is_some();
            // A short replay does not wait for a log that other clients have filled.
            if !start.is_empty()
                && (time_slice::should_yield(STEP_WORK) || !is_blocked && self.is_log_behind())
            {
                return Poll::Pending;
            }
            let context = &self.vhost.context;
            let found;
            (found, replay.next_key) = self.vhost.retained.find_matching(
                pattern,
                start,
                context.memory.get_output_bytes_max(),
            );
            if is_blocked && queue.get_stats().ready >= ALARM_BACKLOG_MAX {
                context.discards.add(DiscardReason::SlowSubscriber, found.len() as u64);
            } else if !found.is_loaded() {
                replay.read = Some(self.load_retained(found));
                return Poll::Pending;
            } else if found.len() > 0 {
                return Poll::Ready(Ok(Some(found)));
            }
        }
        Poll::Ready(Ok(None))
    }

    fn load_retained(&self, mut found: FoundMessages) -> Arc<PendingRead> {
        let (read, waker) = (Arc::new(PendingRead::default()), self.outbox.waker.clone());
        let (result, vhost) = (Arc::downgrade(&read), self.vhost.weak_self.clone());
        self.vhost.context.load_queue.add_job(move |context| {
            let (Some(result), Some(vhost)) = (result.upgrade(), vhost.upgrade()) else { return };
            // The copies are appended to the log again, whatever it has yet to write.
            let loaded = wait_for_log(&context.store).and_then(|()| found.load(&vhost.retained));
            *result.lock() = Some(loaded.map(|()| found));
            waker.wake();
        });
        read
    }
}
