//! Forwarding: routing entries from their queue to other queues, after its lock is released.
//!
//! A normal queue forwards its [dead letters](dead_letter), and a delay queue its
//! [due messages](delayed). Both wait in the queue's [`Forwarder`], and move in batches by a
//! [`Transfer`](transfer::Transfer). One batch runs at a time, which preserves the order.
//! While a target rejects them, further dead letters wait in a schedule, which is paged to disk.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | `Idle` | A batch starts | `Running` |
//! | `Running`, `Retrying` | The targets accept the batch | `Idle` |
//! | `Running`, `Retrying` | A target rejects a dead letter | `RetryPending` |
//! | `RetryPending` | The retry delay elapses | `RetryDue` |
//! | `RetryDue` | A batch starts | `Retrying` |

pub(crate) mod dead_letter;
pub(crate) mod delayed;
pub(crate) mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;

use super::config::{QueueConfig, QueueKind};
use super::guard::{DeferredWork, QueueGuard};
use super::storage::InFlightSlot;
use super::storage::entry::{Entry, Flags, MessageTotals, Seq};
use super::storage::schedule::ScheduleKind;
use super::{ActiveState, Queue};
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::model::settlement::Outcome;
use crate::vhost::Vhost;

/// The most entries that are forwarded between two acquisitions of the source's lock.
const FORWARD_BATCH_MAX: usize = 1024;

/// The delay before an at-least-once dead letter is retried.
const RETRY_DELAY_MS: u64 = 5000;

/// A batch of entries to forward: dead letters, or delayed messages that are due.
pub(crate) struct ForwardJob {
    source: Arc<Queue>,
    config: Arc<QueueConfig>,
    entries: Vec<ForwardedEntry>,
}

pub(crate) struct ForwardedEntry {
    pub slot: InFlightSlot,
    pub seq: Seq,
    pub message: Message,
    /// For a delayed message, how many times its release has failed.
    pub requeue_count: u32,
    pub is_unrouted: bool,
    /// The dead-letter reason; `None` for a delayed message.
    pub reason: Option<DiscardReason>,
}

/// A queue's in-flight entries that are being forwarded, or wait to be.
#[derive(Default)]
pub(crate) struct Forwarder {
    /// The entries that are not in the running batch, in order.
    pub(super) waiting: VecDeque<InFlightSlot>,
    /// The totals of `waiting` and of the running batch.
    pub(super) totals: MessageTotals,
    state: ForwarderState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ForwarderState {
    #[default]
    Idle,
    Running,
    /// The first entry was rejected. All entries wait for a timer.
    RetryPending,
    RetryDue,
    Retrying,
}

impl Forwarder {
    /// Whether the first entry has been rejected, and has not been accepted since.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        !matches!(self.state, ForwarderState::Idle | ForwarderState::Running)
    }

    /// Whether no batch is running and no retry timer is set.
    #[inline]
    pub fn can_start(&self) -> bool {
        matches!(self.state, ForwarderState::Idle | ForwarderState::RetryDue)
    }

    /// Whether a batch could start, and no entry waits for one.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.can_start() && self.waiting.is_empty()
    }

    /// Whether a timer must fire before the next batch.
    #[inline]
    pub fn is_retry_pending(&self) -> bool {
        self.state == ForwarderState::RetryPending
    }

    /// Forgets a rejection, for a queue that has no entries left.
    #[inline]
    pub fn reset(&mut self) {
        self.state = ForwarderState::Idle;
    }

    /// Puts `slots` back ahead of the waiting entries.
    fn push_front(&mut self, slots: Vec<InFlightSlot>) {
        slots.into_iter().rev().for_each(|slot| self.waiting.push_front(slot));
    }
}

impl ForwardJob {
    pub fn execute(self, vhost: &Vhost, deferred: &mut DeferredWork) {
        match self.config.kind {
            QueueKind::Normal => dead_letter::route_dead_letters(self, vhost, deferred),
            _ => delayed::route_delayed_messages(&self.source, self.entries, vhost, deferred),
        }
    }
}

impl QueueGuard<'_> {
    /// Queues `entry` to be routed after the lock is released.
    pub fn queue_for_forwarding(&mut self, entry: Entry) {
        let ActiveState { forwarder, storage, .. } = &*self.state;
        let must_wait = storage.dead_letters.is_some()
            || forwarder.is_stalled() && forwarder.waiting.len() >= self.get_stalled_count_max();
        if must_wait { self.park_dead_letter(entry) } else { self.add_waiting(entry) }
    }

    fn add_waiting(&mut self, entry: Entry) {
        self.state.forwarder.totals.add(&entry);
        let slot = self.storage_mut().insert_in_flight(entry);
        self.state.forwarder.waiting.push_back(slot);
    }

    /// How many entries stay in flight while a target rejects the first.
    fn get_stalled_count_max(&self) -> usize {
        self.get_cache_share().page_entries.div_ceil(4)
    }

    /// Adds `entry` to the dead letters that can be paged out.
    fn park_dead_letter(&mut self, mut entry: Entry) {
        if self.state.storage.memory_bytes > self.get_cache_share().memory_bytes {
            entry.evict_body(&self.context.store);
        }
        self.storage_mut().add_dead_letter(entry);
        self.spill_schedule_excess();
    }

    /// Makes the next parked dead letters that are in memory wait for a batch.
    #[cold]
    fn resume_dead_letters(&mut self) {
        while self.state.forwarder.waiting.len() < FORWARD_BATCH_MAX
            && let Some((key, _)) =
                self.state.storage.dead_letters.as_ref().and_then(|schedule| schedule.first())
            && let Some(entry) = self.storage_mut().take_resident(ScheduleKind::DeadLetters, key)
        {
            self.add_waiting(entry);
        }
    }

    /// Starts a batch of the first waiting entries whose messages are in memory.
    pub(super) fn start_forwarding(&mut self) {
        if self.state.storage.dead_letters.is_some() && self.state.forwarder.is_drained() {
            self.resume_dead_letters();
        }
        let ActiveState { forwarder, storage, .. } = &mut *self.state;
        if forwarder.waiting.is_empty() || !forwarder.can_start() {
            return;
        }
        let to_forwarded_entry = |&slot: &InFlightSlot| {
            let entry = storage.get_in_flight(slot);
            Some(ForwardedEntry {
                slot,
                seq: entry.seq,
                message: entry.message.clone()?,
                requeue_count: entry.requeue_count,
                is_unrouted: entry.flags.contains(Flags::UNROUTED),
                reason: entry.dead_letter_reason,
            })
        };
        let entries = forwarder.waiting.iter().map_while(to_forwarded_entry);
        let entries = Vec::from_iter(entries.take(FORWARD_BATCH_MAX));
        if entries.is_empty() {
            return;
        }
        forwarder.waiting.drain(..entries.len());
        if forwarder.waiting.is_empty() {
            forwarder.waiting.shrink_to_fit();
        }
        forwarder.state =
            if forwarder.is_stalled() { ForwarderState::Retrying } else { ForwarderState::Running };
        let (source, config) = (self.queue.clone(), self.config.clone());
        self.deferred.forward_jobs.push_back(ForwardJob { source, config, entries });
    }

    /// Ends a batch, and removes its `moved` entries. The `rejected` ones are retried later, and
    /// block those behind them to preserve the order.
    fn finish_forwarding(&mut self, moved: &[InFlightSlot], rejected: Vec<InFlightSlot>) {
        for &slot in moved {
            self.state.forwarder.totals.subtract(self.state.storage.get_in_flight(slot));
        }
        self.settle(None, moved.iter().map(|&slot| (slot, Outcome::Ack)));
        if rejected.is_empty() {
            self.state.forwarder.state = ForwarderState::Idle;
            return;
        }
        self.state.forwarder.state = ForwarderState::RetryPending;
        self.state.forwarder.push_front(rejected);
        let count_max = self.get_stalled_count_max().min(self.state.forwarder.waiting.len());
        for slot in self.state.forwarder.waiting.split_off(count_max) {
            if let Some(entry) = self.cancel_forwarding(slot) {
                self.park_dead_letter(entry);
            }
        }
        self.state.forwarder.waiting.shrink_to_fit();
        let (queue, deadline) = (Arc::downgrade(self.queue), self.now().after(RETRY_DELAY_MS));
        self.context.timers.schedule(deadline, move || {
            if let Some(queue) = queue.upgrade() {
                queue.with_lock(|guard| guard.state.forwarder.state = ForwarderState::RetryDue);
            }
        });
    }

    /// Returns the waiting entries to the queue. A follower does this, since only a leader forwards.
    pub(super) fn cancel_waiting_forwards(&mut self) {
        while let Some(slot) = self.state.forwarder.waiting.pop_front() {
            match self.cancel_forwarding(slot) {
                Some(entry) if entry.dead_letter_reason.is_some() => self.park_dead_letter(entry),
                Some(entry) => self.storage_mut().reinsert(entry),
                None => {}
            }
        }
    }

    /// Takes an entry that was being forwarded. Returns `None` if a later leader has superseded it.
    fn cancel_forwarding(&mut self, slot: InFlightSlot) -> Option<Entry> {
        let entry = self.storage_mut().remove_in_flight(slot);
        self.state.forwarder.totals.subtract(&entry);
        (!entry.flags.contains(Flags::SUPERSEDED)).then_some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::idle::QueueState;

    #[test]
    fn an_emptied_queue_passes_no_retry_state_to_the_next_queue() {
        for retry_state in [ForwarderState::RetryPending, ForwarderState::RetryDue] {
            let (mut emptied, mut next) = (QueueState::default(), QueueState::default());
            let config = QueueConfig::default();
            emptied.activate(&config).unwrap().forwarder.state = retry_state;
            emptied.compact_if_idle();
            let forwarder = &next.activate(&config).unwrap().forwarder;
            assert!(forwarder.can_start() && !forwarder.is_stalled());
        }
    }
}
