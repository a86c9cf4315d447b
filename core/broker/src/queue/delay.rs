//! Adds entries to a queue's schedule, and takes them from it when they are due.

use trivium_store::BlobId;

use super::config::QueueKind;
use super::enqueue::{MessageRef, StagedMessage};
use super::guard::QueueGuard;
use super::persistence::loader::LoaderState;
use super::storage::entry::{Entry, Flags};
use super::storage::schedule::{ScheduleKey, ScheduleKind, SchedulePage};
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::clock::Timestamp;
use crate::model::message::Message;
use crate::replication::state::ReplicaRole;
use crate::vhost::routing::Timing;

/// A message is read from disk this long before it is due, so that a slow read does not make it late.
const LOOKAHEAD_MS: u64 = 1000;

/// The interval between batches of such reads.
const PRELOAD_INTERVAL_MS: u64 = 100;

/// A body that is on disk also stays in memory if its message is due within this time.
const RESIDENT_HORIZON_MS: u64 = 10_000;

/// A schedule keeps this many times `page_entries` in memory, and its pages are this many times
/// smaller. By default that is 65,536 and 256 entries, enough for 16 million with arbitrary due
/// times.
const PAGE_FACTOR: usize = 16;

impl QueueGuard<'_> {
    /// Adds the referenced messages to a delay queue, each due at its element of `due_times`.
    pub fn enqueue_delayed(
        &mut self,
        message_refs: &[MessageRef],
        due_times: &[Timestamp],
        staged_messages: &mut [StagedMessage],
    ) {
        for (message_ref, &due) in message_refs.iter().zip(due_times) {
            let staged = &mut staged_messages[message_ref.index as usize];
            if let Some(message) = staged.take_message() {
                self.add_delayed_entry(message, staged, due);
            }
        }
    }

    pub(crate) fn add_delayed_entry(
        &mut self,
        message: Message,
        staged: &StagedMessage,
        due: Timestamp,
    ) {
        let flags = Flags::RELIABLE
            .with(Flags::DURABLE, self.queue.is_durable())
            .with(Flags::UNROUTED, due == Timing::STATE_OWNER_DUE_TIME);
        let mut entry = self.build_entry(message, staged, flags, (Timestamp::NEVER, false));
        self.storage_mut().assign_seq(0, &mut entry);
        if !flags.contains(Flags::UNROUTED) {
            self.trace(&entry, || EventRef {
                due: Some(due),
                ..EventRef::new(EventKind::Held, entry.message.as_ref())
            });
        }
        self.schedule_entry(entry, due);
    }

    /// Takes a resident scheduled entry, and journals that for any followers.
    pub(super) fn take_scheduled(&mut self, key: ScheduleKey) -> Option<Entry> {
        let entry = self.storage_mut().take_scheduled(key)?;
        if self.role == ReplicaRole::Leader {
            self.storage_mut().journal.record_due(key);
        }
        Some(entry)
    }

    /// Schedules an entry that the caller owns for `due`.
    pub(crate) fn schedule_entry(&mut self, mut entry: Entry, due: Timestamp) {
        let fits = self.state.storage.memory_bytes + entry.memory_bytes()
            <= self.get_cache_share().memory_bytes;
        if !fits || (entry.blob().is_some() && due > self.now().after(RESIDENT_HORIZON_MS)) {
            entry.evict_body(&self.context.store);
        }
        self.storage_mut().add_scheduled(entry, due);
        self.spill_schedule_excess();
    }

    /// Spills all but the earliest scheduled entries, if too many are in memory.
    pub(crate) fn spill_schedule_excess(&mut self) {
        let resident_max = self.get_resident_max();
        for kind in [ScheduleKind::Delayed, ScheduleKind::DeadLetters] {
            let schedule = self.storage_mut().schedule_mut(kind).as_ref();
            if schedule.is_some_and(|schedule| schedule.resident.len() > resident_max) {
                self.spill_schedule(kind, self.get_lookahead_max());
            }
        }
    }

    /// Spills all but the first `resident_count` entries of the schedule of `kind`.
    pub(super) fn spill_schedule(&mut self, kind: ScheduleKind, resident_count: usize) {
        let store = &self.context.store;
        let page_entries = self.context.settings.page_entries.div_ceil(PAGE_FACTOR).max(2);
        self.storage_mut().spill_schedule(kind, resident_count, page_entries, |entries| {
            entries.iter_mut().for_each(|(_, entry)| entry.evict_body(store));
            SchedulePage::write(store, kind, entries)
        });
    }

    /// Makes due retries ready again, or queues due delayed messages for forwarding.
    #[inline]
    pub(super) fn process_due_entries(&mut self) {
        if self.state.storage.schedule.is_none() {
            return;
        }
        let now = self.now();
        while self.has_capacity_for_due()
            && let Some(key) = self.storage_mut().get_first_due(now)
            && let Some(entry) = self.take_scheduled(key)
        {
            match self.config.kind {
                QueueKind::Normal => self.storage_mut().reinsert(entry),
                _ => self.queue_for_forwarding(entry),
            }
        }
        self.expire_entries();
    }

    /// When the schedule next needs work that has not already been requested from the loader.
    #[inline]
    pub(super) fn get_schedule_deadline(&mut self) -> Timestamp {
        let Some((first_due, is_resident)) = self.get_next_due() else { return Timestamp::NEVER };
        let preload = self
            .get_preload_time()
            .filter(|_| self.state.loader != LoaderState::Loading)
            .unwrap_or(Timestamp::NEVER);
        if is_resident { first_due.min(preload) } else { preload }
    }

    #[inline]
    pub(super) fn needs_preload(&mut self) -> bool {
        self.get_preload_time().is_some_and(|preload_time| preload_time <= self.now())
    }

    pub(super) fn find_schedule_pages_to_load(&mut self) -> Vec<SchedulePage> {
        let (horizon, lookahead_max) = (self.now().after(LOOKAHEAD_MS), self.get_lookahead_max());
        let schedule = self.state.storage.schedule.as_ref();
        schedule.map(|schedule| schedule.find_due_pages(horizon, lookahead_max)).unwrap_or_default()
    }

    /// Returns the blobs that nearly due entries need, and how many entries were examined.
    pub(super) fn find_blobs_to_preload(
        &mut self,
        mut remaining_bytes: u64,
    ) -> (Vec<BlobId>, usize) {
        let (now, lookahead_max) = (self.now(), self.get_lookahead_max());
        let Some(schedule) = &mut self.state.storage.schedule else { return Default::default() };
        schedule.next_preload = now.after(PRELOAD_INTERVAL_MS);
        let (mut blobs, mut count) = (Vec::new(), 0);
        for (key, entry) in schedule.resident.iter().take(lookahead_max) {
            if key.due > now.after(LOOKAHEAD_MS) || remaining_bytes == 0 {
                break;
            }
            blobs.extend(entry.get_unloaded_blob());
            remaining_bytes =
                remaining_bytes.saturating_sub(entry.blob().map_or(0, |blob| blob.len.into()));
            count += 1;
        }
        (blobs, count)
    }

    #[inline]
    fn get_preload_time(&self) -> Option<Timestamp> {
        let (first_due, is_resident) = self.get_next_due()?;
        let unthrottled_time = Timestamp(first_due.0.saturating_sub(LOOKAHEAD_MS));
        let throttled_time =
            unthrottled_time.max(self.state.storage.schedule.as_ref()?.next_preload);
        // A spilled page with the next due entry does not wait for the next batch.
        Some(if is_resident { throttled_time } else { unthrottled_time })
    }

    /// When the next entry is due and whether it is in memory; `None` if no entry can be taken now.
    #[inline]
    fn get_next_due(&self) -> Option<(Timestamp, bool)> {
        let (first, is_resident) = self.state.storage.schedule.as_ref()?.first()?;
        self.has_capacity_for_due().then_some((first.due, is_resident))
    }

    /// Whether another due entry may be taken. Such entries cannot be spilled again, so their
    /// number is bounded.
    pub(super) fn has_capacity_for_due(&self) -> bool {
        let page_entries = self.context.settings.page_entries;
        match self.config.kind {
            _ if !self.is_serving() => false,
            QueueKind::Normal => {
                let requeued = self.state.storage.levels.iter().map(|level| level.requeued.len());
                requeued.sum::<usize>() < page_entries * PAGE_FACTOR
            }
            QueueKind::Delay => self.state.forwarder.waiting.len() < page_entries,
            QueueKind::SuspendedDelay | QueueKind::Proxy => false,
        }
    }

    fn get_resident_max(&self) -> usize {
        self.get_cache_share().page_entries * PAGE_FACTOR
    }

    fn get_lookahead_max(&self) -> usize {
        self.get_resident_max() / 4
    }
}
