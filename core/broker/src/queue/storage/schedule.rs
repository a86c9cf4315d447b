//! The entries that wait for a due time: an exchange's delayed messages, or a queue's retries.
//!
//! The earliest and the newest entries are in memory. When there are too many, the later ones are
//! spilled to the log as pages sorted by due time, and each page is loaded when its first entry is
//! nearly due. Pages overlap in time like the runs of a merge sort, so memory holds part of one
//! page per spill, and an entry is seldom written twice.
//!
//! A queue has a second schedule for the dead letters that its target has not accepted. Those are
//! all due at once, and so are sorted by sequence number.

use std::collections::BTreeMap;

use trivium_store::{Result, Store};

use super::QueueStorage;
use super::entry::{Entry, MessageTotals, Seq};
use super::page::Page;
use crate::model::clock::Timestamp;

/// The sort key of a scheduled entry. Entries with the same due time keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ScheduleKey {
    pub due: Timestamp,
    pub seq: Seq,
}

impl ScheduleKey {
    pub fn for_dead_letter(seq: Seq) -> Self {
        Self { due: Timestamp(0), seq }
    }
}

/// Selects one of a queue's schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScheduleKind {
    Delayed,
    DeadLetters,
}

/// Scheduled entries in order of due time, written to the log as one blob.
#[derive(Clone, Debug)]
pub(crate) struct SchedulePage {
    pub kind: ScheduleKind,
    pub first: ScheduleKey,
    pub last: ScheduleKey,
    /// The page's range of sequence numbers has gaps, which other entries may fill.
    pub page: Page,
}

pub(crate) type ScheduledEntries = Vec<(ScheduleKey, Entry)>;

impl SchedulePage {
    /// Appends `entries` to the log. There is at least one, and their bodies are on disk.
    pub fn write(store: &Store, kind: ScheduleKind, entries: &[(ScheduleKey, Entry)]) -> Self {
        let page = Page::write(store, entries.iter().map(|(key, entry)| (Some(key.due), entry)));
        Self { kind, first: entries[0].0, last: entries[entries.len() - 1].0, page }
    }

    /// Reads the page's entries. Blocks on disk I/O.
    pub fn read(&self, store: &Store) -> Result<ScheduledEntries> {
        self.page.read_as(store, |due, entry| (ScheduleKey { due, seq: entry.seq }, entry))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub resident: BTreeMap<ScheduleKey, Entry>,
    /// Keyed by each page's first entry.
    pub spilled_pages: BTreeMap<ScheduleKey, SchedulePage>,
    /// The totals of all entries, resident or spilled.
    pub totals: MessageTotals,
    /// The earliest time of the next read of nearly due entries.
    pub next_preload: Timestamp,
}

impl Schedule {
    /// The earliest key, and whether its entry is in memory.
    pub fn first(&self) -> Option<(ScheduleKey, bool)> {
        let resident = self.resident.keys().next().map(|&key| (key, true));
        resident.into_iter().chain(self.spilled_pages.keys().next().map(|&key| (key, false))).min()
    }

    /// Returns the pages whose first entry is due by `horizon` and has fewer than `lookahead_max`
    /// resident entries before it, up to about `lookahead_max` entries in all.
    pub fn find_due_pages(&self, horizon: Timestamp, lookahead_max: usize) -> Vec<SchedulePage> {
        let mut schedule_pages = self
            .spilled_pages
            .values()
            .take_while(|schedule_page| schedule_page.first.due <= horizon)
            .peekable();
        let limit = schedule_pages.peek().and_then(|_| self.resident.keys().nth(lookahead_max));
        let mut remaining = lookahead_max as u64;
        let fits = |schedule_page: &&SchedulePage| {
            let has_capacity = remaining > 0;
            remaining = remaining.saturating_sub(schedule_page.page.ready.messages);
            has_capacity && limit.is_none_or(|&limit| schedule_page.first < limit)
        };
        schedule_pages.take_while(fits).cloned().collect()
    }
}

impl QueueStorage {
    pub fn get_scheduled_totals(&self) -> MessageTotals {
        self.schedule.as_ref().map(|schedule| schedule.totals).unwrap_or_default()
    }

    /// The totals of the dead letters that are not in flight.
    pub fn get_dead_letter_totals(&self) -> MessageTotals {
        self.dead_letters.as_ref().map(|schedule| schedule.totals).unwrap_or_default()
    }

    pub fn iter_schedules(&self) -> impl Iterator<Item = &Schedule> {
        [&self.schedule, &self.dead_letters].into_iter().filter_map(Option::as_deref)
    }

    #[inline]
    pub fn schedule_mut(&mut self, kind: ScheduleKind) -> &mut Option<Box<Schedule>> {
        match kind {
            ScheduleKind::Delayed => &mut self.schedule,
            ScheduleKind::DeadLetters => &mut self.dead_letters,
        }
    }

    /// Keeps an entry that the caller owns, and whose dead-letter reason is journaled, until it can
    /// be forwarded.
    pub fn add_dead_letter(&mut self, entry: Entry) {
        self.insert_resident(
            ScheduleKind::DeadLetters,
            ScheduleKey::for_dead_letter(entry.seq),
            entry,
        );
    }

    /// Schedules an entry that the caller owns, and journals that.
    pub fn add_scheduled(&mut self, entry: Entry, due: Timestamp) {
        self.journal.record_delay(&entry, due);
        self.restore_scheduled(entry, due);
    }

    pub fn restore_scheduled(&mut self, entry: Entry, due: Timestamp) {
        self.insert_resident(ScheduleKind::Delayed, ScheduleKey { due, seq: entry.seq }, entry);
    }

    fn insert_resident(&mut self, kind: ScheduleKind, key: ScheduleKey, entry: Entry) {
        self.memory_bytes += entry.memory_bytes();
        let schedule = self.schedule_mut(kind).get_or_insert_default();
        schedule.totals.add(&entry);
        schedule.resident.insert(key, entry);
    }

    pub fn restore_schedule_page(&mut self, schedule_page: SchedulePage) {
        let schedule = self.schedule_mut(schedule_page.kind).get_or_insert_default();
        schedule.totals.messages += schedule_page.page.ready.messages;
        schedule.totals.bytes += schedule_page.page.ready.bytes;
        schedule.spilled_pages.insert(schedule_page.first, schedule_page);
    }

    /// Removes a page with all its entries, whose removal the caller journals.
    pub fn remove_schedule_page(&mut self, schedule_page: &SchedulePage) {
        let Some(schedule) = self.schedule_mut(schedule_page.kind) else { return };
        if schedule.spilled_pages.remove(&schedule_page.first).is_some() {
            schedule.totals.messages -= schedule_page.page.ready.messages;
            schedule.totals.bytes -= schedule_page.page.ready.bytes;
            self.journal.record_schedule_page_load(schedule_page);
        }
    }

    /// The earliest key, if it is due by `now`.
    pub fn get_first_due(&self, now: Timestamp) -> Option<ScheduleKey> {
        self.schedule.as_ref()?.first().map(|(key, _)| key).filter(|key| key.due <= now)
    }

    /// Takes the scheduled entry at `key`, if it is in memory.
    pub fn take_scheduled(&mut self, key: ScheduleKey) -> Option<Entry> {
        self.take_resident(ScheduleKind::Delayed, key)
    }

    /// Takes the entry at `key` of the schedule of `kind`, if it is in memory.
    pub fn take_resident(&mut self, kind: ScheduleKind, key: ScheduleKey) -> Option<Entry> {
        let schedule = self.schedule_mut(kind).as_mut()?;
        let entry = schedule.resident.remove(&key)?;
        schedule.totals.subtract(&entry);
        self.memory_bytes -= entry.memory_bytes();
        Some(entry)
    }

    /// Replaces all but the earliest `resident_count` resident entries with the pages that `write`
    /// returns.
    pub fn spill_schedule(
        &mut self,
        kind: ScheduleKind,
        resident_count: usize,
        page_entries: usize,
        mut write: impl FnMut(&mut [(ScheduleKey, Entry)]) -> SchedulePage,
    ) {
        let Some(schedule) = self.schedule_mut(kind) else { return };
        let Some(&first) = schedule.resident.keys().nth(resident_count) else { return };
        let mut later = Vec::from_iter(schedule.resident.split_off(&first));
        let freed_bytes: u64 = later.iter().map(|(_, entry)| entry.memory_bytes()).sum();
        let schedule_pages = later.chunks_mut(page_entries).map(&mut write);
        schedule
            .spilled_pages
            .extend(schedule_pages.map(|schedule_page| (schedule_page.first, schedule_page)));
        self.memory_bytes -= freed_bytes;
    }

    /// Replaces `schedule_page` with its `entries`, unless it was removed while they were read.
    pub fn load_schedule_page(&mut self, schedule_page: &SchedulePage, entries: ScheduledEntries) {
        let Some(schedule) = self.schedule_mut(schedule_page.kind) else { return };
        if schedule
            .spilled_pages
            .get(&schedule_page.first)
            .is_some_and(|found| found.page.blob == schedule_page.page.blob)
        {
            schedule.spilled_pages.remove(&schedule_page.first);
            let added_bytes: u64 = entries.iter().map(|(_, entry)| entry.memory_bytes()).sum();
            schedule.resident.extend(entries);
            self.memory_bytes += added_bytes;
            self.journal.record_schedule_page_load(schedule_page);
        }
    }
}
