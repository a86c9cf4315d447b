//! Applies a leader's journal commands to a follower's replica.
//!
//! The replica has the same entries in different states: an entry that is in flight on the leader
//! is ready here, possibly in a page. A command for a missing entry has no effect.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use rangemap::RangeSet;
use trivium_store::{BlobId, Result};

use crate::context::BrokerContext;
use crate::queue::Queue;
use crate::queue::guard::QueueGuard;
use crate::queue::storage::QueueStorage;
use crate::queue::storage::deferred::{DeferredChanges, EntryChange};
use crate::queue::storage::entry::{Entry, Seq};
use crate::queue::storage::journal::{JournalCommand, decode_commands};
use crate::queue::storage::page::Page;
use crate::queue::storage::schedule::{ScheduleKey, ScheduleKind, SchedulePage};
use crate::replication::state::ReplicationState;

/// Deferred changes are applied once they concern the ready entries divided by this. A change then
/// costs at most this many rewritten entries, however the changes are spread.
const DEFERRED_DIVISOR: u64 = 8;

/// Bounds the memory of a queue's deferred changes, and the work left for a new leader.
const DEFERRED_COUNT_MAX: u64 = 256 << 10;

/// What must be done without the queue's lock before a command can be applied.
enum Prerequisite {
    LoadSchedulePage(Box<SchedulePage>),
    /// Rewrite the pages that deferred changes or a purge affect.
    RewritePages(Vec<Page>),
}

/// The state of one call that applies commands or deferred changes.
#[derive(Default)]
struct RewriteProgress {
    /// The entries that the current command purges.
    purged: Range<Seq>,
    /// The pages that have no affected entry left, although their ranges may span one.
    rewritten_pages: HashSet<BlobId>,
}

impl Queue {
    /// Applies the commands in `journal`. May block on disk I/O.
    pub fn apply_journal(
        self: &Arc<Self>,
        replication: &ReplicationState,
        journal: &[u8],
    ) -> Result<()> {
        let mut remaining = decode_commands(journal).peekable();
        self.run_as_follower(replication, |follower| {
            while let Some(command) = remaining.peek() {
                follower.apply_command(command)?;
                remaining.next();
            }
            if follower.are_deferred_changes_due() { follower.apply_deferred() } else { Ok(()) }
        })
    }

    /// Applies all deferred changes, as this node must before it leads the queue. May block on disk
    /// I/O.
    pub fn apply_deferred_changes(self: &Arc<Self>, replication: &ReplicationState) -> Result<()> {
        if self.read_state(|state| state.storage.deferred_changes.is_some()) != Some(true) {
            return Ok(());
        }
        self.run_as_follower(replication, |follower| follower.apply_deferred())
    }

    /// Runs `work` under the lock, and again after meeting each prerequisite that it returns.
    fn run_as_follower(
        self: &Arc<Self>,
        replication: &ReplicationState,
        mut work: impl FnMut(&mut Follower<'_, '_>) -> Result<(), Prerequisite>,
    ) -> Result<()> {
        let Some(vhost) = self.vhost.upgrade() else { return Ok(()) };
        let (BrokerContext { store, .. }, progress) = (&*vhost.context, &mut Default::default());
        loop {
            let _gc_guard = store.append().create_gc_guard();
            let result = self.with_lock(|guard| {
                work(&mut Follower { guard, progress }).inspect(|()| guard.spill_schedule_excess())
            });
            match result.and_then(Result::err) {
                None => return Ok(()),
                Some(Prerequisite::RewritePages(pages)) => {
                    for page in pages {
                        let entries = replication.run_disk_io(|| page.read(store))?;
                        self.with_lock(|guard| {
                            Follower { guard, progress }.rewrite_page(&page, entries)
                        });
                    }
                }
                Some(Prerequisite::LoadSchedulePage(schedule_page)) => {
                    let entries = replication.run_disk_io(|| schedule_page.read(store))?;
                    self.with_lock(|guard| {
                        guard.storage_mut().load_schedule_page(&schedule_page, entries)
                    });
                }
            }
        }
    }
}

fn covers(outer: &Range<Seq>, inner: &Range<Seq>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlaps(a: &Range<Seq>, b: &Range<Seq>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Applies journal commands to a locked replica.
struct Follower<'a, 'g> {
    guard: &'a mut QueueGuard<'g>,
    progress: &'a mut RewriteProgress,
}

impl Follower<'_, '_> {
    fn apply_command(&mut self, command: &JournalCommand) -> Result<(), Prerequisite> {
        let no_change = EntryChange::default();
        match *command {
            JournalCommand::Remove(ref seqs) if !seqs.is_empty() => self.remove(seqs)?,
            JournalCommand::Purge(ref seqs) if !seqs.is_empty() => {
                self.progress.purged = seqs.clone();
                self.apply_deferred()?;
                self.guard.storage_mut().journal.record_purge(seqs);
            }
            JournalCommand::Requeued(seq, count) => {
                self.change_entry(seq, EntryChange { requeue_count: Some(count), ..no_change })
            }
            JournalCommand::DeadLetterPending(seq, reason) => self
                .change_entry(seq, EntryChange { dead_letter_reason: Some(reason), ..no_change }),
            JournalCommand::Delayed(ScheduleKey { due, seq }) => {
                self.change_entry(seq, EntryChange { due: Some(due), ..no_change })
            }
            JournalCommand::Due(key) => self.make_ready(key)?,
            // Each replica pages independently, and a purge also journals a removal.
            _ => {}
        }
        Ok(())
    }

    /// Removes the entries in `seqs`, or defers that for those in a page that keeps other entries.
    fn remove(&mut self, seqs: &Range<Seq>) -> Result<(), Prerequisite> {
        let storage = self.guard.storage_mut();
        let (mut extended, ready_count_before) = (seqs.clone(), storage.ready.messages);
        if let Some(deferred) = &mut storage.deferred_changes {
            deferred.changed.extract_if(seqs.clone(), |_, _| true).for_each(drop);
            // Consecutive removals can together cover a page, which is then never read.
            let previous = deferred.removed.get(&Seq(seqs.start.0.wrapping_sub(1)));
            extended.start = previous.map_or(seqs.start, |previous| previous.start);
        }
        remove_ready(storage, &extended);
        let removed_count = ready_count_before - storage.ready.messages;
        let missing_count = (seqs.end.0 - seqs.start.0).saturating_sub(removed_count);
        if missing_count > 0 || extended != *seqs {
            remove_dead_letters(storage, seqs)?;
            if has_pages(storage) || storage.deferred_changes.is_some() {
                let deferred = storage.deferred_changes.get_or_insert_default();
                deferred.removed.insert(seqs.clone());
                deferred.removed_count = deferred.removed_count.saturating_add(missing_count);
            } else {
                remove_scheduled(storage, &RangeSet::from_iter([seqs.clone()]), missing_count)?;
            }
        }
        storage.supersede_in_flight(seqs);
        storage.journal.record_range_removal(seqs.clone(), true);
        Ok(())
    }

    fn change_entry(&mut self, seq: Seq, change: EntryChange) {
        let storage = self.guard.storage_mut();
        let deferred = storage.deferred_changes.as_mut();
        let earlier = deferred.and_then(|deferred| deferred.changed.remove(&seq));
        let change = earlier.map_or(change, |earlier| earlier.merge(change));
        if let Some(entry) = storage.take_ready(seq) {
            storage.journal.record_change(seq, change);
            self.insert_changed(entry, change);
        } else if has_pages(storage) {
            storage.journal.record_change(seq, change);
            storage.deferred_changes.get_or_insert_default().changed.insert(seq, change);
        }
    }

    fn insert_changed(&mut self, mut entry: Entry, change: EntryChange) {
        entry.requeue_count = change.requeue_count.unwrap_or(entry.requeue_count);
        entry.dead_letter_reason = change.dead_letter_reason.or(entry.dead_letter_reason);
        match change.due {
            _ if change.dead_letter_reason.is_some() => {
                self.guard.storage_mut().add_dead_letter(entry)
            }
            Some(due) => self.guard.schedule_entry(entry, due),
            None => self.guard.storage_mut().reinsert(entry),
        }
    }

    /// Moves the entry at `key` from the schedule back to its priority level.
    fn make_ready(&mut self, key: ScheduleKey) -> Result<(), Prerequisite> {
        let storage = self.guard.storage_mut();
        let deferred = storage.deferred_changes.as_mut();
        if let Some(change) = deferred.and_then(|deferred| deferred.changed.get_mut(&key.seq)) {
            change.due = None;
        } else if let Some(entry) = storage.take_scheduled(key) {
            storage.reinsert(entry);
        } else if let Some(schedule) = &storage.schedule
            && let Some((_, schedule_page)) =
                schedule.spilled_pages.range(..=key).rfind(|(_, candidate)| key <= candidate.last)
        {
            return Err(Prerequisite::LoadSchedulePage(schedule_page.clone().into()));
        }
        Ok(())
    }

    fn are_deferred_changes_due(&self) -> bool {
        let storage = &self.guard.state.storage;
        storage.deferred_changes.as_ref().is_some_and(|deferred| {
            let count = deferred.removed_count.saturating_add(deferred.changed.len() as u64);
            count >= DEFERRED_COUNT_MAX.min(storage.ready.messages / DEFERRED_DIVISOR)
                || !has_pages(storage)
        })
    }

    /// Applies the deferred changes, and then the purge in progress if there is one.
    fn apply_deferred(&mut self) -> Result<(), Prerequisite> {
        let (storage, purged) = (self.guard.storage_mut(), self.progress.purged.clone());
        let mut deferred = storage.deferred_changes.take().unwrap_or_default();
        let result = self.apply_changes(&mut deferred, &purged);
        match result {
            Ok(()) => *self.progress = RewriteProgress::default(),
            Err(_) => self.guard.storage_mut().deferred_changes = Some(deferred),
        }
        result
    }

    fn apply_changes(
        &mut self,
        deferred: &mut DeferredChanges,
        purged: &Range<Seq>,
    ) -> Result<(), Prerequisite> {
        let storage = self.guard.storage_mut();
        let pages = storage.levels.iter().flat_map(|level| &level.pages);
        let mut affected_pages = Vec::from_iter(
            pages
                .filter(|page| deferred.affects(&page.seqs) || overlaps(purged, &page.seqs))
                .filter(|page| !self.progress.rewritten_pages.contains(&page.blob))
                .cloned(),
        );
        affected_pages.retain(|page| {
            let is_purged = covers(purged, &page.seqs) && !deferred.has_changed_entry(&page.seqs);
            !(is_purged && storage.remove_page(page))
        });
        if !affected_pages.is_empty() {
            return Err(Prerequisite::RewritePages(affected_pages));
        }
        for (seq, change) in std::mem::take(&mut deferred.changed) {
            if let Some(entry) = self.guard.storage_mut().take_ready(seq) {
                self.insert_changed(entry, change);
            }
        }
        let (storage, mut removed) = (self.guard.storage_mut(), deferred.removed.clone());
        removed.extend(Some(purged.clone()).filter(|purged| !purged.is_empty()));
        removed.iter().for_each(|seqs| remove_ready(storage, seqs));
        remove_scheduled(storage, &removed, u64::MAX)
    }

    /// Replaces `page`, which has `entries`, by one without the removed and the changed entries. The
    /// changes are applied at once, so that those entries need not all be in memory together.
    fn rewrite_page(&mut self, page: &Page, entries: Vec<Entry>) {
        let (store, storage) = (&self.guard.context.store, self.guard.storage_mut());
        let Some(mut deferred) = storage.deferred_changes.take() else { return };
        let (extracted, retained): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| {
            deferred.affects(&(entry.seq..entry.seq.next()))
                || self.progress.purged.contains(&entry.seq)
        });
        let write = || {
            let new_page = match extracted.is_empty() {
                true => Some(page.clone()),
                false => (!retained.is_empty())
                    .then(|| Page::write(store, retained.iter().map(|entry| (None, entry)))),
            };
            new_page.inspect(|page| _ = self.progress.rewritten_pages.insert(page.blob))
        };
        if storage.replace_page(page, write, &extracted) {
            for entry in extracted {
                if let Some(change) = deferred.changed.remove(&entry.seq) {
                    self.insert_changed(entry, change);
                }
            }
        }
        self.guard.storage_mut().deferred_changes = Some(deferred);
        self.guard.spill_schedule_excess();
    }
}

fn has_pages(storage: &QueueStorage) -> bool {
    storage.levels.iter().any(|level| !level.pages.is_empty())
}

/// Removes the resident ready entries in `seqs`, and the pages that lie within it.
fn remove_ready(storage: &mut QueueStorage, seqs: &Range<Seq>) {
    let Some(level) = storage.levels.get(usize::from(seqs.start.priority())) else { return };
    let first_index = level.pages.partition_point(|page| page.seqs.start < seqs.start);
    let pages = level.pages.range(first_index..).take_while(|page| covers(seqs, &page.seqs));
    let (pages, resident) =
        (Vec::from_iter(pages.cloned()), Vec::from_iter(level.iter_resident_seqs(seqs)));
    pages.iter().for_each(|page| _ = storage.remove_page(page));
    resident.into_iter().for_each(|seq| drop(storage.take_ready(seq)));
}

fn remove_dead_letters(storage: &mut QueueStorage, seqs: &Range<Seq>) -> Result<(), Prerequisite> {
    let Some(schedule) = &storage.dead_letters else { return Ok(()) };
    let keys = ScheduleKey::for_dead_letter(seqs.start)..ScheduleKey::for_dead_letter(seqs.end);
    let resident = Vec::from_iter(schedule.resident.range(keys.clone()).map(|(&key, _)| key));
    let candidates = schedule.spilled_pages.range(..keys.end).map(|(_, candidate)| candidate);
    let overlapping =
        Vec::from_iter(candidates.filter(|candidate| keys.start <= candidate.last).cloned());
    for key in resident {
        storage.take_resident(ScheduleKind::DeadLetters, key);
    }
    remove_schedule_pages(storage, &RangeSet::from_iter([seqs.clone()]), overlapping)
}

/// Removes up to `count_max` entries of `seqs` from the schedule. They are there after a purge, or
/// after a restart since they became due.
fn remove_scheduled(
    storage: &mut QueueStorage,
    seqs: &RangeSet<Seq>,
    count_max: u64,
) -> Result<(), Prerequisite> {
    let Some(schedule) = &storage.schedule else { return Ok(()) };
    let resident = schedule.resident.keys().filter(|key| seqs.contains(&key.seq));
    let resident = Vec::from_iter(resident.take(count_max as usize).copied());
    let candidates =
        schedule.spilled_pages.values().filter(|_| (resident.len() as u64) < count_max);
    let overlapping =
        Vec::from_iter(candidates.filter(|candidate| seqs.overlaps(&candidate.page.seqs)).cloned());
    resident.into_iter().for_each(|key| drop(storage.take_scheduled(key)));
    remove_schedule_pages(storage, seqs, overlapping)
}

/// Removes the `schedule_pages` that lie within `seqs`. One that does only in part must be loaded.
fn remove_schedule_pages(
    storage: &mut QueueStorage,
    seqs: &RangeSet<Seq>,
    schedule_pages: Vec<SchedulePage>,
) -> Result<(), Prerequisite> {
    for schedule_page in schedule_pages {
        if seqs.gaps(&schedule_page.page.seqs).next().is_some() {
            return Err(Prerequisite::LoadSchedulePage(schedule_page.into()));
        }
        storage.remove_schedule_page(&schedule_page);
    }
    Ok(())
}
