//! Lists, cancels and releases an exchange's delayed messages. Everything here may block on disk
//! I/O.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;
use std::sync::Arc;

use rangemap::RangeSet;
use trivium_store::Result;

use super::Queue;
use super::guard::QueueGuard;
use super::persistence::loader::load_bodies;
use super::storage::entry::Entry;
use super::storage::schedule::{ScheduleKey, SchedulePage, ScheduledEntries};
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::vhost::Vhost;

/// How many messages are read and routed at a time when all are released.
const RELEASE_BATCH: usize = 1024;

/// Entries of a schedule, and the schedule pages that contain any of them.
struct FoundEntries {
    entries: BTreeMap<ScheduleKey, Entry>,
    schedule_pages: Vec<(SchedulePage, ScheduledEntries)>,
}

impl Queue {
    /// When the first delayed message is due.
    pub fn get_next_due_time(&self) -> Option<Timestamp> {
        self.read_state(|state| state.storage.schedule.as_ref()?.first().map(|(key, _)| key.due))?
    }

    /// Passes the first `count` delayed messages from `start` to `callback`, in order of due time.
    pub fn list_delayed(
        &self,
        vhost: &Vhost,
        start: Bound<ScheduleKey>,
        count: usize,
        mut callback: impl FnMut(ScheduleKey, Message),
    ) -> Result<()> {
        let _gc_guard = vhost.context.store.append().create_gc_guard();
        let found = self.find_scheduled(vhost, start, count)?.entries.into_iter();
        load_bodies(&vhost.context, found, |key, entry| {
            if let Some(message) = entry.message {
                callback(key, message);
            }
        })
    }

    /// Discards the delayed message at `key`. Returns whether it existed.
    pub fn cancel_delayed(self: &Arc<Self>, vhost: &Vhost, key: ScheduleKey) -> Result<bool> {
        self.take_delayed_entry(vhost, key, |guard, entry| {
            guard.storage_mut().journal_removal(&entry);
            guard.count_discard(&entry, DiscardReason::Cancelled);
        })
    }

    /// Routes the delayed message at `key` now. Returns whether it existed.
    pub fn release_delayed(self: &Arc<Self>, vhost: &Vhost, key: ScheduleKey) -> Result<bool> {
        self.take_delayed_entry(vhost, key, |guard, entry| guard.queue_for_forwarding(entry))
    }

    /// Routes all delayed messages now, and returns their count.
    pub fn release_all_delayed(self: &Arc<Self>, vhost: &Vhost) -> Result<u64> {
        let (context, total) = (&vhost.context, self.get_stats().delayed);
        let end_seq = self.read_state(|state| state.storage.levels[0].next_seq).unwrap_or_default();
        let (mut start, mut released) = (Unbounded, 0);
        // A message that a full queue rejects is scheduled again, possibly ahead of the others.
        // Those are recorded, so that none is tried more than twice.
        let mut retried = RangeSet::new();
        loop {
            let gc_guard = context.store.append().create_gc_guard();
            let mut found = self.find_scheduled(vhost, start, RELEASE_BATCH)?;
            let Some(&last) = found.entries.keys().next_back() else {
                return Ok(total.min(released));
            };
            found.entries.retain(|key, _| key.seq < end_seq && !retried.contains(&key.seq));
            let found_count = found.entries.len() as u64;
            let taken_count = self.take_found(vhost, found, |guard, entry| {
                if entry.requeue_count > 0 {
                    retried.insert(entry.seq..entry.seq.next());
                }
                guard.queue_for_forwarding(entry);
            })?;
            // The other entries may have moved to a new page since they were found.
            if taken_count == found_count {
                start = Excluded(last);
            }
            released += taken_count;
            drop(gc_guard);
            context.store.commit()?;
        }
    }

    fn take_delayed_entry(
        self: &Arc<Self>,
        vhost: &Vhost,
        key: ScheduleKey,
        mut handle_entry: impl FnMut(&mut QueueGuard<'_>, Entry),
    ) -> Result<bool> {
        let _gc_guard = vhost.context.store.append().create_gc_guard();
        // The entry may move to a new page between finding and taking it.
        loop {
            let found = self.find_scheduled(vhost, Included(key), 1)?;
            if !found.entries.contains_key(&key) {
                return Ok(false);
            }
            if self.take_found(vhost, found, &mut handle_entry)? > 0 {
                return Ok(true);
            }
        }
    }

    /// Passes the found entries that have not moved since to `handle_entry`, and returns their
    /// count.
    fn take_found(
        self: &Arc<Self>,
        vhost: &Vhost,
        found: FoundEntries,
        mut handle_entry: impl FnMut(&mut QueueGuard<'_>, Entry),
    ) -> Result<u64> {
        let (mut schedule_pages, mut taken_count) = (found.schedule_pages, 0);
        let (mut loaded, mut loaded_bytes, last) =
            (Vec::new(), 0, found.entries.keys().next_back().copied());
        load_bodies(&vhost.context, found.entries.into_iter(), |key, entry| {
            loaded_bytes += entry.memory_bytes();
            loaded.push((key, entry.message));
            if Some(key) != last && loaded_bytes < vhost.context.settings.cache_bytes / 8 {
                return;
            }
            loaded_bytes = 0;
            self.with_lock_in_vhost(vhost, |guard| {
                schedule_pages.drain(..).for_each(|(schedule_page, entries)| {
                    guard.storage_mut().load_schedule_page(&schedule_page, entries)
                });
                for (key, message) in loaded.drain(..) {
                    if let Some(mut entry) = guard.take_scheduled(key) {
                        entry.message = message;
                        handle_entry(guard, entry);
                        taken_count += 1;
                    }
                }
                guard.spill_schedule_excess();
            });
        })?;
        Ok(taken_count)
    }

    /// Finds the first `count` entries from `start`. The caller holds a GC guard.
    fn find_scheduled(
        &self,
        vhost: &Vhost,
        start: Bound<ScheduleKey>,
        count: usize,
    ) -> Result<FoundEntries> {
        let range = (start, Unbounded);
        let candidates = self.read_state(|state| {
            let schedule = state.storage.schedule.as_ref()?;
            let resident = schedule
                .resident
                .range(range)
                .take(count)
                .map(|(key, entry)| (*key, entry.clone()));
            let overlapping = schedule
                .spilled_pages
                .values()
                .take_while(|schedule_page| !range.contains(&schedule_page.first));
            let later = schedule
                .spilled_pages
                .range(range)
                .take(count)
                .map(|(_, schedule_page)| schedule_page);
            let schedule_pages = overlapping
                .filter(|schedule_page| range.contains(&schedule_page.last))
                .chain(later);
            Some((BTreeMap::from_iter(resident), Vec::from_iter(schedule_pages.cloned())))
        });
        let (mut entries, candidates) = candidates.flatten().unwrap_or_default();
        let mut schedule_pages = Vec::new();
        for schedule_page in candidates {
            if entries.len() == count
                && entries.keys().next_back().is_none_or(|&last| last < schedule_page.first)
            {
                break;
            }
            let page_entries = schedule_page.read(&vhost.context.store)?;
            entries.extend(
                page_entries.iter().filter(|(key, _)| range.contains(key)).take(count).cloned(),
            );
            while entries.len() > count {
                entries.pop_last();
            }
            schedule_pages.push((schedule_page, page_entries));
        }
        schedule_pages.retain(|(_, page_entries)| {
            page_entries.iter().any(|(key, _)| entries.contains_key(key))
        });
        Ok(FoundEntries { entries, schedule_pages })
    }
}
