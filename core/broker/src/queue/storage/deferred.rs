//! The changes to paged entries that a follower has journaled, and has not applied to its pages yet.
//!
//! Applying one takes a read and a rewrite of its page, so they are applied many at a time. Until
//! then the follower's totals still count the removed entries.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::entry::Seq;
use super::journal::{self, Journal};
use super::schedule::ScheduleKey;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;

#[derive(Debug, Default)]
pub(crate) struct DeferredChanges {
    pub removed: RangeSet<Seq>,
    /// An upper bound for the entries in `removed` that the queue still has.
    pub removed_count: u64,
    pub changed: BTreeMap<Seq, EntryChange>,
}

/// What has happened to an entry that is still in its queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EntryChange {
    pub requeue_count: Option<u32>,
    pub dead_letter_reason: Option<DiscardReason>,
    pub due: Option<Timestamp>,
}

impl EntryChange {
    /// Returns the combined effect of this change and a `later` one.
    pub fn merge(self, later: Self) -> Self {
        Self {
            requeue_count: later.requeue_count.or(self.requeue_count),
            dead_letter_reason: later.dead_letter_reason.or(self.dead_letter_reason),
            due: later.due,
        }
    }

    /// Appends the journal commands that make this change to the entry `seq`.
    pub(super) fn encode(self, out: &mut Vec<u8>, seq: Seq) {
        self.requeue_count
            .into_iter()
            .for_each(|count| journal::put_requeue_count(out, seq, count));
        self.due.into_iter().for_each(|due| journal::put_delay(out, ScheduleKey { due, seq }));
        journal::put_dead_letter_reason(out, seq, self.dead_letter_reason);
    }
}

impl DeferredChanges {
    /// Whether any change concerns an entry within `seqs`.
    pub fn affects(&self, seqs: &Range<Seq>) -> bool {
        self.removed.overlaps(seqs) || self.has_changed_entry(seqs)
    }

    pub fn has_changed_entry(&self, seqs: &Range<Seq>) -> bool {
        self.changed.range(seqs.clone()).next().is_some()
    }

    /// Returns the changes as journal commands.
    pub fn encode(&self) -> Vec<u8> {
        let mut journal = Journal::default();
        self.removed.iter().for_each(|seqs| journal.record_range_removal(seqs.clone(), true));
        self.changed.iter().for_each(|(&seq, &change)| journal.record_change(seq, change));
        journal.take().unwrap_or_default()
    }
}
