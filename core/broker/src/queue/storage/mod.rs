//! A queue's messages. The methods here read no clock, wake no task and do no I/O, so the same
//! calls always give the same state and the same journal.

pub(crate) mod blob_references;
pub(crate) mod chain_usage;
pub(crate) mod deferred;
pub(crate) mod entry;
pub(crate) mod entry_deque;
pub(crate) mod journal;
pub(crate) mod page;
pub(crate) mod paged_expiry;
pub(crate) mod paging;
pub(crate) mod priority_level;
pub(crate) mod replay;
pub(crate) mod schedule;
pub(crate) mod snapshot;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::RangeBounds;

use rangemap::RangeSet;
use slab::Slab;
use smallvec::SmallVec;

use crate::model::clock::Timestamp;
use crate::model::message::Message;
use deferred::DeferredChanges;
use entry::{Entry, Flags, MessageTotals, Seq};
use entry_deque::EntryDeque;
use journal::Journal;
use paged_expiry::PageDeadlines;
use priority_level::PriorityLevel;
use schedule::Schedule;

/// Identifies an entry that is delivered and unacknowledged, or is being forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct InFlightSlot(u32);

/// A queue's entries. Until [`QueueStorage::journal_removal`] is called for it, an entry is *ready*
/// in a priority level, *scheduled* for a later time, *in flight* in a slot, or owned by the caller
/// between two calls.
#[derive(Debug, Default)]
pub(crate) struct QueueStorage {
    /// Indexed by priority, up to the highest that has been used.
    pub levels: SmallVec<[PriorityLevel; 1]>,
    /// No level above this priority has entries.
    top_priority: usize,
    /// `None` while no entry is scheduled.
    pub schedule: Option<Box<Schedule>>,
    /// The dead letters that wait behind those in flight; `None` while there are none.
    pub dead_letters: Option<Box<Schedule>>,
    in_flight: Slab<Entry>,
    /// The total body size of the in-flight entries.
    pub in_flight_bytes: u64,
    pub ready: MessageTotals,
    /// The memory that the resident entries use.
    pub memory_bytes: u64,
    /// The resident ready entries with [`Flags::OWN_DEADLINE`], and stale keys of removed ones. All
    /// other entries expire in the order of their level.
    deadlines: BinaryHeap<Reverse<(Timestamp, Seq)>>,
    /// `None` while no paged entry has an [own deadline](Entry::own_deadline).
    page_deadlines: Option<Box<PageDeadlines>>,
    /// The latest deadline among entries without [`Flags::OWN_DEADLINE`]. A new entry with an
    /// earlier deadline expires out of order, as after a policy has shortened the TTL.
    pub latest_deadline: Timestamp,
    /// `None` except on a follower.
    pub deferred_changes: Option<Box<DeferredChanges>>,
    pub journal: Journal,
}

impl QueueStorage {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ready.messages == 0
            && self.in_flight.is_empty()
            && self.schedule.is_none()
            && self.dead_letters.is_none()
    }

    #[inline]
    pub fn level_mut(&mut self, priority: u8) -> &mut PriorityLevel {
        let index = usize::from(priority);
        if self.levels.len() <= index {
            self.add_levels(priority);
        }
        &mut self.levels[index]
    }

    #[cold]
    fn add_levels(&mut self, max_priority: u8) {
        self.levels.reserve_exact(usize::from(max_priority) + 1 - self.levels.len());
        self.levels.extend((self.levels.len() as u8..=max_priority).map(PriorityLevel::new));
    }

    /// Assigns a sequence number to a new entry, and appends it to the level of `priority`.
    #[inline(always)]
    pub fn enqueue(&mut self, priority: u8, mut entry: Entry, head_len_max: usize) {
        self.assign_seq(priority, &mut entry);
        self.push_back(entry, head_len_max);
    }

    /// Assigns a sequence number to a new entry and journals it. The caller keeps the entry.
    #[inline(always)]
    pub fn assign_seq(&mut self, priority: u8, entry: &mut Entry) {
        let level = self.level_mut(priority);
        entry.seq = level.next_seq;
        level.next_seq = entry.seq.next();
        self.journal.record_enqueue(entry);
    }

    /// Appends an entry that has a sequence number to its level.
    #[inline(always)]
    pub fn push_back(&mut self, entry: Entry, head_len_max: usize) {
        self.account_ready(&entry);
        self.level_mut(entry.seq.priority()).push(entry, head_len_max);
    }

    /// Makes a taken entry ready again, at its original position.
    pub fn reinsert(&mut self, entry: Entry) {
        self.account_ready(&entry);
        self.level_mut(entry.seq.priority()).requeued.insert(entry.seq, entry);
    }

    /// The next entry to deliver; `None` if there is none, or it is in a page.
    #[inline(always)]
    pub fn front(&mut self) -> Option<&Entry> {
        while self.top_priority > 0 && self.levels[self.top_priority].is_empty() {
            self.top_priority -= 1;
        }
        self.levels.get(self.top_priority)?.front()
    }

    /// Takes the next entry if it is in memory and satisfies `predicate`.
    #[inline(always)]
    pub fn take_front(&mut self, predicate: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        self.front().filter(|entry| predicate(entry))?;
        let entry = self.levels[self.top_priority].pop()?;
        Some(self.unaccount_ready(entry))
    }

    /// Takes a ready entry that is in memory.
    pub fn take_ready(&mut self, seq: Seq) -> Option<Entry> {
        let entry = self.levels.get_mut(usize::from(seq.priority()))?.remove(seq)?;
        Some(self.unaccount_ready(entry))
    }

    /// Takes an entry whose deadline is not after `now`.
    pub fn take_expired(&mut self, now: Timestamp) -> Option<Entry> {
        while let Some(&Reverse((deadline, seq))) = self.deadlines.peek()
            && deadline <= now
        {
            self.deadlines.pop();
            if let Some(entry) = self.take_ready(seq) {
                return Some(entry);
            }
        }
        let is_due =
            |level: &&mut PriorityLevel| level.front().is_some_and(|entry| entry.deadline <= now);
        let entry = self.levels.iter_mut().find(is_due)?.pop()?;
        Some(self.unaccount_ready(entry))
    }

    /// The earliest time at which a resident entry may expire.
    #[inline]
    pub fn next_deadline(&self) -> Timestamp {
        let fronts =
            self.levels.iter().filter_map(PriorityLevel::front).map(|entry| entry.deadline);
        let own_deadline = self.deadlines.peek().map(|Reverse((deadline, _))| *deadline);
        fronts.chain(own_deadline).min().unwrap_or(Timestamp::NEVER)
    }

    #[inline]
    pub fn insert_in_flight(&mut self, entry: Entry) -> InFlightSlot {
        self.memory_bytes += entry.memory_bytes();
        self.in_flight_bytes += u64::from(entry.body_len);
        InFlightSlot(self.in_flight.insert(entry) as u32)
    }

    #[inline]
    pub fn remove_in_flight(&mut self, slot: InFlightSlot) -> Entry {
        let entry = self.in_flight.remove(slot.0 as usize);
        self.in_flight_bytes -= u64::from(entry.body_len);
        self.memory_bytes -= entry.memory_bytes();
        entry
    }

    /// How many messages are ready or scheduled.
    #[inline]
    pub fn get_backlog_count(&self) -> u64 {
        self.ready.messages + self.get_scheduled_totals().messages
    }

    /// Makes in-flight entries that no client has received ready again.
    pub fn reinsert_in_flight(&mut self, slots: impl Iterator<Item = InFlightSlot>) {
        for slot in slots {
            let entry = self.remove_in_flight(slot);
            self.reinsert(entry);
        }
    }

    pub fn get_in_flight(&self, slot: InFlightSlot) -> &Entry {
        &self.in_flight[slot.0 as usize]
    }

    pub fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    pub fn iter_in_flight(&self) -> impl Iterator<Item = &Entry> {
        self.in_flight.iter().map(|(_, entry)| entry)
    }

    /// Journals the removal of an entry that the caller has taken.
    #[inline]
    pub fn journal_removal(&mut self, entry: &Entry) {
        self.journal.record_removal(entry);
    }

    /// Removes all ready and scheduled entries, and returns their count.
    pub fn purge(&mut self, is_durable: bool) -> u64 {
        let count = std::mem::take(&mut self.ready).messages + self.get_scheduled_totals().messages;
        let mut purged = RangeSet::new();
        for level in &mut self.levels {
            let used = Seq::first(level.next_seq.priority())..level.next_seq;
            purged.extend(Some(used).filter(|used| count > 0 && !used.is_empty()));
            *level = PriorityLevel { next_seq: level.next_seq, ..PriorityLevel::default() };
        }
        self.in_flight.iter().for_each(|(_, entry)| purged.remove(entry.seq..entry.seq.next()));
        for seqs in purged {
            // The sequence numbers of paged dead letters are not known here.
            match self.dead_letters.is_some() && is_durable {
                true => self.journal.record_purge(&seqs),
                false => self.journal.record_range_removal(seqs, is_durable),
            }
        }
        if self.schedule.take().is_some() && is_durable {
            self.journal.record_schedule_cleared();
        }
        let dead_letters = self.iter_schedules().flat_map(|schedule| schedule.resident.values());
        self.memory_bytes =
            self.iter_in_flight().chain(dead_letters).map(Entry::memory_bytes).sum();
        self.deadlines = BinaryHeap::new();
        count
    }

    /// Sets the redelivered flag on all ready entries.
    pub fn mark_redelivered(&mut self) {
        let mark = |entry: &mut Entry| entry.flags |= Flags::REDELIVERED;
        for level in &mut self.levels {
            level.iter_leading_mut().for_each(mark);
            level.tail.iter_mut().for_each(mark);
            level.pages.iter_mut().for_each(|page| page.is_redelivered = true);
        }
    }

    /// Sets [`Flags::SUPERSEDED`] on the in-flight entries in `seqs`, so that they are not
    /// requeued.
    pub fn supersede_in_flight(&mut self, seqs: &impl RangeBounds<Seq>) {
        for (_, entry) in self.in_flight.iter_mut().filter(|(_, entry)| seqs.contains(&entry.seq)) {
            entry.flags |= Flags::SUPERSEDED;
        }
    }

    /// Moves the in-flight entries from `old`, which this storage replaces. Their slots stay valid.
    pub fn take_in_flight_from(&mut self, old: &mut Self) {
        old.supersede_in_flight(&..);
        (self.in_flight, self.in_flight_bytes) =
            (std::mem::take(&mut old.in_flight), old.in_flight_bytes);
        self.memory_bytes += self.iter_in_flight().map(Entry::memory_bytes).sum::<u64>();
    }

    /// The ready entries that can be delivered before a page must be read, in order.
    pub fn iter_upcoming(&self) -> impl Iterator<Item = &Entry> {
        self.levels[self.find_highest_paged_level()..]
            .iter()
            .rev()
            .flat_map(PriorityLevel::iter_leading)
    }

    /// Sets the messages that `find` returns on the in-flight entries in `slots`, and on the first
    /// `count` upcoming and scheduled entries.
    pub fn attach_bodies(
        &mut self,
        slots: impl Iterator<Item = InFlightSlot>,
        count: usize,
        mut find: impl FnMut(&Entry) -> Option<Message>,
    ) {
        let first_index = self.find_highest_paged_level();
        let mut attach = |entry: &mut Entry| {
            if entry.message.is_none() {
                entry.message = find(entry);
                self.memory_bytes += entry.message.as_ref().map_or(0, Message::memory_bytes);
            }
        };
        let scheduled =
            self.schedule.iter_mut().flat_map(|schedule| schedule.resident.values_mut());
        scheduled.take(count).for_each(&mut attach);
        slots.for_each(|slot| attach(&mut self.in_flight[slot.0 as usize]));
        self.levels[first_index..]
            .iter_mut()
            .rev()
            .flat_map(PriorityLevel::iter_leading_mut)
            .take(count)
            .for_each(attach);
    }

    /// Passes each resident entry that has its message in memory to `evict`, which may remove that.
    pub fn evict_bodies(&mut self, mut evict: impl FnMut(&mut Entry)) {
        let schedules = [&mut self.schedule, &mut self.dead_letters].into_iter().flatten();
        let entries = self
            .levels
            .iter_mut()
            .flat_map(PriorityLevel::iter_leading_mut)
            .chain(self.in_flight.iter_mut().map(|(_, entry)| entry))
            .chain(schedules.flat_map(|schedule| schedule.resident.values_mut()));
        for entry in entries.filter(|entry| entry.message.is_some()) {
            self.memory_bytes -= entry.memory_bytes();
            evict(entry);
            self.memory_bytes += entry.memory_bytes();
        }
    }

    /// Frees the message of the next entry, if it is also on disk.
    pub fn evict_front_body(&mut self) {
        self.front();
        let front = self
            .levels
            .get_mut(self.top_priority)
            .and_then(|level| level.iter_leading_mut().next());
        if let Some(message) =
            front.filter(|entry| entry.blob().is_some()).and_then(|entry| entry.message.take())
        {
            self.memory_bytes -= message.memory_bytes();
        }
    }

    /// Frees the capacity left by a burst of messages.
    #[inline]
    pub fn shrink_to_fit(&mut self) {
        self.schedule.take_if(|schedule| schedule.totals.messages == 0);
        self.dead_letters.take_if(|schedule| schedule.totals.messages == 0);
        self.prune_page_deadlines();
        if self.in_flight.is_empty() && self.in_flight.capacity() > 64 {
            self.in_flight = Slab::new();
        }
        self.levels.iter_mut().for_each(|level| level.head.shrink());
        if !self.deadlines.is_empty()
            && self.deadlines.len()
                > 2 * self.levels.iter().map(PriorityLevel::resident_len).sum::<usize>()
        {
            let resident = self.levels.iter().flat_map(PriorityLevel::iter_resident);
            self.deadlines = resident.filter_map(get_deadline_key).collect();
        }
    }

    /// The memory that the levels have allocated for further entries. It is not part of
    /// `memory_bytes`, and many short backlogs have as much of it.
    #[inline]
    pub fn get_spare_bytes(&self) -> u64 {
        if self.ready.messages == 0 {
            return 0;
        }
        let deques = self.levels.iter().flat_map(|level| [&level.head, &level.tail]);
        (deques.map(EntryDeque::get_spare_capacity).sum::<usize>() * size_of::<Entry>()) as u64
    }

    /// The highest level with pages. No lower level is delivered before those are read.
    fn find_highest_paged_level(&self) -> usize {
        self.levels.iter().rposition(|level| !level.pages.is_empty()).unwrap_or(0)
    }

    #[inline]
    fn account_ready(&mut self, entry: &Entry) {
        self.top_priority = self.top_priority.max(entry.seq.priority().into());
        if self.is_empty() {
            self.latest_deadline = Timestamp(0);
        }
        if !entry.flags.contains(Flags::OWN_DEADLINE) {
            self.latest_deadline = self.latest_deadline.max(entry.deadline);
        }
        self.ready.add(entry);
        self.account_resident(entry);
    }

    #[inline]
    fn account_resident(&mut self, entry: &Entry) {
        self.memory_bytes += entry.memory_bytes();
        if let Some(deadline) = get_deadline_key(entry) {
            self.deadlines.push(deadline);
        }
    }

    #[inline]
    fn unaccount_ready(&mut self, entry: Entry) -> Entry {
        self.ready.subtract(&entry);
        self.memory_bytes -= entry.memory_bytes();
        entry
    }
}

#[inline]
fn get_deadline_key(entry: &Entry) -> Option<Reverse<(Timestamp, Seq)>> {
    entry.flags.contains(Flags::OWN_DEADLINE).then_some(Reverse((entry.deadline, entry.seq)))
}
