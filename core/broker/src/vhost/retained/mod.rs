//! Retained messages: the last message for each routing key, for later subscribers.
//!
//! Each message is a blob in the log. Memory has only the [index](index) of keys, which a
//! [journal](journal) stores, and a [cache](body_cache) of recent messages.

pub(crate) mod body_cache;
pub(crate) mod index;
pub(crate) mod journal;
pub(crate) mod lookup;
pub(crate) mod pattern;
pub(crate) mod transfer;
pub(crate) mod values;

use std::sync::Arc;

use parking_lot::RwLock;

use super::Vhost;
use super::command::VhostCommand;
use crate::context::BrokerContext;
use crate::context::memory::pool::Charge;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::error::{Result, broker_error};
use crate::model::message::Message;
use crate::model::timers::Timer;
use index::{RetainedEntry, RetainedIndex};
pub use pattern::KeyPattern;

/// How many expired messages are removed under one lock.
const EXPIRED_COUNT_MAX: usize = 4096;

/// Finding expired messages visits every chunk of the index, so it waits a millisecond for each this
/// many chunks before it is repeated. No subscriber gets an expired message meanwhile.
const CHUNKS_PER_DELAY_MS: usize = 200;

/// A vhost's retained messages.
pub(crate) struct RetainedMessages {
    vhost_name: Box<str>,
    context: Arc<BrokerContext>,
    /// Held while logging, so that a key's values have the same order in the log and in memory.
    state: RwLock<RetainedState>,
}

struct RetainedState {
    index: RetainedIndex,
    charge: Charge,
    expiry_timer: Option<Timer>,
}

impl RetainedMessages {
    pub(super) fn new(vhost_name: &str, context: &Arc<BrokerContext>) -> Self {
        let charge = context.memory.retained_index.charge(0);
        let state = RetainedState { index: RetainedIndex::default(), charge, expiry_timer: None };
        Self { vhost_name: vhost_name.into(), context: context.clone(), state: state.into() }
    }

    pub fn is_empty(&self) -> bool {
        self.state.read().index.is_empty()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.state.read().index.get(key).is_some_and(|entry| !self.has_expired(entry))
    }

    /// Rejects a new `key` if the index has used up its part of the memory budget.
    pub fn check_capacity(&self, key: &[u8]) -> Result<()> {
        let pool = &self.context.memory.retained_index;
        if pool.get_free_bytes() == 0 && !self.contains(key) {
            return Err(broker_error!(
                PreconditionFailed,
                "cannot retain a message on a new topic: the topics of retained messages use {} \
                 bytes, half of memory-limit",
                pool.capacity()
            ));
        }
        Ok(())
    }

    /// Builds the command that retains `message` under its key until its TTL elapses.
    pub fn build_command(&self, message: Message) -> VhostCommand {
        let now = || self.context.settings.clock.now();
        let deadline = message.ttl_ms().map_or(Timestamp::NEVER, |ttl| now().after(ttl));
        VhostCommand::Retain(message, deadline)
    }

    /// Retains `message` until `deadline`. `vhost` is the owner of these retained messages.
    pub fn insert(
        &self,
        vhost: &Vhost,
        message: Message,
        deadline: Timestamp,
    ) -> Result<CommitToken> {
        let mut state = self.state.write();
        vhost.check_not_deleted()?;
        let blob = self.context.store.append().write_blob(message.as_bytes());
        self.set_entry(&mut state, message.parts().key, Some(RetainedEntry { blob, deadline }));
        self.context.retained_bodies.insert(blob, message);
        self.schedule_expiry(vhost, &mut state, deadline);
        Ok(self.context.store.append().sync_position().into())
    }

    /// Removes the message of `key`. If there is none, the token still covers an earlier removal that
    /// is not synced.
    pub fn remove(&self, key: &[u8]) -> CommitToken {
        let mut state = self.state.write();
        if state.index.get(key).is_some() {
            self.set_entry(&mut state, key, None);
        }
        self.context.store.append().sync_position().into()
    }

    pub(super) fn clear(&self) {
        let mut state = self.state.write();
        if !std::mem::take(&mut state.index).is_empty() {
            self.write_command(journal::CLEAR, &[]);
        }
        state.charge.resize(0);
    }

    /// Removes the expired messages, and schedules the next call. Call it once after recovery.
    pub fn remove_expired(&self, vhost: &Vhost) {
        let (mut state, now) = (self.state.write(), self.context.settings.clock.now());
        let (keys, next_deadline) = state.index.find_expired(now, EXPIRED_COUNT_MAX);
        keys.iter().for_each(|key| self.set_entry(&mut state, key, None));
        self.context.discards.add(DiscardReason::Expired, keys.len() as u64);
        let (memory_bytes, chunk_count) =
            (state.index.get_memory_bytes(), state.index.chunk_count());
        state.charge.resize(memory_bytes);
        if let Some(timer) = state.expiry_timer.take() {
            self.context.timers.cancel(timer);
        }
        let earliest = now.after((chunk_count / CHUNKS_PER_DELAY_MS) as u64);
        self.schedule_expiry(vhost, &mut state, next_deadline.max(earliest));
    }

    fn has_expired(&self, entry: RetainedEntry) -> bool {
        entry.deadline != Timestamp::NEVER && entry.deadline <= self.context.settings.clock.now()
    }

    fn set_entry(&self, state: &mut RetainedState, key: &[u8], entry: Option<RetainedEntry>) {
        let mut record = Vec::new();
        index::put_record(&mut record, key, entry.unwrap_or(journal::REMOVED));
        self.write_command(journal::SET, &record);
        if let Some(previous) = state.index.set(key, entry) {
            self.context.retained_bodies.remove(previous.blob);
        }
        state.charge.resize(state.index.get_memory_bytes());
    }

    fn write_command(&self, kind: u8, records: &[u8]) {
        let command = journal::encode_command(kind, &self.vhost_name, records);
        self.context.store.append().write_journal(journal::JOURNAL_ID, &command);
    }

    fn schedule_expiry(&self, vhost: &Vhost, state: &mut RetainedState, deadline: Timestamp) {
        if deadline < state.expiry_timer.map_or(Timestamp::NEVER, Timer::deadline) {
            let (timers, vhost) = (&self.context.timers, vhost.weak_self.clone());
            let job =
                move || _ = vhost.upgrade().map(|vhost| vhost.retained.remove_expired(&vhost));
            if let Some(later) = state.expiry_timer.replace(timers.schedule(deadline, job)) {
                timers.cancel(later);
            }
        }
    }
}
