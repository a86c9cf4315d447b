//! Rebuilds a queue's entries from its journal. Only the pages that the journal changes are read,
//! so recovery time depends on the work since the last checkpoint and not on the backlog.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::{RangeMap, RangeSet};
use trivium_store::{Corruption, Error, Result, SpaceUsage, Store};

use super::entry::{Entry, Flags, Seq, for_each_message};
use super::journal;
use super::journal::JournalCommand;
use super::page::Page;
use super::schedule::{ScheduleKey, ScheduleKind, SchedulePage};
use super::snapshot::QueueSnapshot;
use crate::model::discards::DiscardReason;

/// A queue's entries after its journal has been replayed.
pub(crate) struct ReplayedQueue(pub QueueSnapshot);

/// Receives a corruption and how many messages it lost. Returning an error aborts the replay.
pub(crate) type OnLoss<'a> = &'a mut dyn FnMut(Corruption, u64) -> Result<()>;

/// The changes that a journal makes to entries after enqueueing them.
#[derive(Default)]
struct JournalChanges {
    removed: RangeSet<Seq>,
    /// Removed, unless they wait to be dead-lettered.
    purged: RangeSet<Seq>,
    dead_letter_reasons: RangeMap<Seq, DiscardReason>,
    requeue_counts: BTreeMap<Seq, u32>,
    /// Each entry's latest delay, sorted by sequence number.
    delays: Vec<ScheduleKey>,
    loaded_page_positions: BTreeSet<u64>,
    is_schedule_cleared: bool,
    /// The first unused sequence number of each priority.
    next_seqs: BTreeMap<u8, Seq>,
}

impl JournalChanges {
    fn from_journal(journal: &[u8]) -> Self {
        let mut changes = Self::default();
        for command in journal::decode_commands(journal) {
            match command {
                JournalCommand::Enqueue(entry) => changes.advance_next_seq(entry.seq.next()),
                JournalCommand::Remove(seqs) | JournalCommand::Purge(seqs) if seqs.is_empty() => {}
                JournalCommand::Purge(seqs) => {
                    changes.advance_next_seq(seqs.end);
                    changes.purged.insert(seqs);
                }
                JournalCommand::Remove(seqs) => {
                    changes.advance_next_seq(seqs.end);
                    changes.removed.insert(seqs);
                }
                JournalCommand::Requeued(seq, count) => {
                    changes.requeue_counts.insert(seq, count);
                }
                JournalCommand::DeadLetterPending(Seq::NONE, _) => {}
                JournalCommand::DeadLetterPending(seq, reason) => {
                    changes.dead_letter_reasons.insert(seq..seq.next(), reason)
                }
                JournalCommand::Page(page) => changes.advance_next_seq(page.seqs.end),
                JournalCommand::NextSeq(seq) => changes.advance_next_seq(seq),
                JournalCommand::Delayed(key) => changes.delays.push(key),
                JournalCommand::SchedulePage(_)
                | JournalCommand::Due(_)
                | JournalCommand::PreviousLink(_) => {}
                JournalCommand::SchedulePageLoaded(position) => {
                    changes.loaded_page_positions.insert(position);
                }
                JournalCommand::ScheduleCleared => changes.is_schedule_cleared = true,
            }
        }
        keep_latest_delays(&mut changes.delays);
        changes
    }

    fn advance_next_seq(&mut self, seq: Seq) {
        let next = self.next_seqs.entry(seq.priority()).or_insert(seq);
        *next = seq.max(*next);
    }

    fn affects(&self, page: &Page) -> bool {
        self.removed.overlaps(&page.seqs)
            || self.purged.overlaps(&page.seqs)
            || self.dead_letter_reasons.overlaps(&page.seqs)
            || self.requeue_counts.range(page.seqs.clone()).next().is_some()
            || self
                .delays
                .get(self.delays.partition_point(|key| key.seq < page.seqs.start))
                .is_some_and(|key| key.seq < page.seqs.end)
    }

    fn apply(&self, mut entry: Entry, after_crash: bool) -> Option<Entry> {
        entry.requeue_count =
            self.requeue_counts.get(&entry.seq).copied().unwrap_or(entry.requeue_count);
        entry.flags = entry.flags.with(Flags::REDELIVERED, after_crash);
        entry.dead_letter_reason =
            self.dead_letter_reasons.get(&entry.seq).copied().or(entry.dead_letter_reason);
        let is_purged = entry.dead_letter_reason.is_none() && self.purged.contains(&entry.seq);
        (!is_purged && !self.removed.contains(&entry.seq)).then_some(entry)
    }
}

/// Sorts `delays` by sequence number, and keeps the last one of each entry.
pub(crate) fn keep_latest_delays(delays: &mut Vec<ScheduleKey>) {
    delays.reverse();
    delays.sort_by_key(|key| key.seq);
    delays.dedup_by_key(|key| key.seq);
}

impl ReplayedQueue {
    /// Replays `journal`. With `after_crash`, all entries are marked as redelivered, since it is
    /// unknown which were sent to clients.
    pub fn new(
        journal: &[u8],
        store: &Store,
        after_crash: bool,
        on_loss: OnLoss<'_>,
    ) -> Result<Self> {
        let changes = JournalChanges::from_journal(journal);
        let mut snapshot = QueueSnapshot {
            next_seqs: changes.next_seqs.values().copied().collect(),
            ..QueueSnapshot::default()
        };
        let mut keep = |entry| snapshot.entries.extend(changes.apply(entry, after_crash));
        for command in journal::decode_commands(journal) {
            match command {
                JournalCommand::Enqueue(entry) => keep(entry),
                JournalCommand::Page(page) if changes.removed.gaps(&page.seqs).next().is_none() => {
                }
                JournalCommand::Page(page) if changes.affects(&page) => {
                    let entries =
                        report_corruption(page.read(store), page.ready.messages, on_loss)?;
                    entries.into_iter().flatten().for_each(&mut keep);
                }
                JournalCommand::Page(page) => {
                    let is_redelivered = page.is_redelivered || after_crash;
                    snapshot.pages.push(Page { is_redelivered, ..page });
                }
                JournalCommand::SchedulePage(schedule_page)
                    if changes
                        .loaded_page_positions
                        .contains(&schedule_page.page.blob.position) =>
                {
                    let entries = report_corruption(
                        schedule_page.read(store),
                        schedule_page.page.ready.messages,
                        on_loss,
                    )?;
                    for (key, entry) in entries.into_iter().flatten() {
                        snapshot.delays.push(key);
                        keep(entry);
                    }
                }
                JournalCommand::SchedulePage(schedule_page)
                    if !changes.is_schedule_cleared
                        || schedule_page.kind == ScheduleKind::DeadLetters =>
                {
                    snapshot.schedule_pages.push(schedule_page)
                }
                _ => {}
            }
        }
        snapshot.delays.extend(changes.delays);
        Ok(Self(snapshot))
    }

    pub fn add_usage_to(&self, usage: &mut SpaceUsage) {
        self.0.add_usage_to(usage);
    }

    /// Reads every message, and removes the unreadable ones. Returns how many remain.
    pub fn verify(&mut self, store: &Store, on_loss: OnLoss<'_>) -> Result<u64> {
        let QueueSnapshot { entries, pages, delays, schedule_pages, .. } = &mut self.0;
        *entries = filter_readable(std::mem::take(entries), store, on_loss)?;
        for page in std::mem::take(pages) {
            let Some(page_entries) =
                report_corruption(page.read(store), page.ready.messages, on_loss)?
            else {
                continue;
            };
            match filter_readable(page_entries, store, on_loss)? {
                readable if readable.len() as u64 == page.ready.messages => pages.push(page),
                readable => entries.extend(readable),
            }
        }
        for schedule_page @ SchedulePage { page: Page { ready, .. }, .. } in
            std::mem::take(schedule_pages)
        {
            let Some(page_entries) =
                report_corruption(schedule_page.read(store), ready.messages, on_loss)?
            else {
                continue;
            };
            let (keys, page_entries): (Vec<_>, Vec<_>) = page_entries.into_iter().unzip();
            match filter_readable(page_entries, store, on_loss)? {
                readable if readable.len() as u64 == ready.messages => {
                    schedule_pages.push(schedule_page)
                }
                readable => {
                    entries.extend(readable);
                    delays.extend(keys);
                }
            }
        }
        Ok(entries.len() as u64 + self.0.iter_pages().map(|page| page.ready.messages).sum::<u64>())
    }
}

fn filter_readable(entries: Vec<Entry>, store: &Store, on_loss: OnLoss<'_>) -> Result<Vec<Entry>> {
    let read = |entries: &[Entry]| {
        for_each_message(store, &Vec::from_iter(entries.iter().filter_map(Entry::blob)), |_, _| ())
    };
    if read(&entries).is_ok() {
        return Ok(entries);
    }
    let mut readable = Vec::new();
    for entry in entries {
        readable.extend(
            report_corruption(read(std::slice::from_ref(&entry)), 1, on_loss)?.map(|()| entry),
        );
    }
    Ok(readable)
}

fn report_corruption<T>(
    outcome: Result<T>,
    messages: u64,
    on_loss: OnLoss<'_>,
) -> Result<Option<T>> {
    match outcome {
        Err(Error::Corrupt(corruption)) => on_loss(corruption, messages).map(|()| None),
        other => other.map(Some),
    }
}
