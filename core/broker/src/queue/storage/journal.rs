//! The commands that change a durable queue's entries, as the log records them.
//!
//! Snapshots and pages use the same encoding. Integers are little-endian.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut, TryGetError};
use trivium_store::{BlobId, RangeUsage};

use super::deferred::EntryChange;
use super::entry::{Entry, Flags, MessageTotals, Seq};
use super::page::{Page, PageLayout};
use super::schedule::{ScheduleKey, ScheduleKind, SchedulePage};
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;

/// The first byte of a command. A value below `REMOVE` begins an entry, and contains its flags.
mod tag {
    pub const ENTRY_FLAGS: u8 = 0x1f;
    pub const HAS_DEADLINE: u8 = 0x20;
    pub const HAS_REQUEUE_COUNT: u8 = 0x40;
    pub const REMOVE: u8 = 0x80;
    pub const REQUEUED: u8 = 0x81;
    pub const PAGE: u8 = 0x82;
    pub const NEXT_SEQ: u8 = 0x83;
    pub const DEAD_LETTER_PENDING: u8 = 0x84;
    pub const DELAYED: u8 = 0x85;
    pub const SCHEDULE_PAGE: u8 = 0x86;
    pub const SCHEDULE_PAGE_LOADED: u8 = 0x87;
    pub const SCHEDULE_CLEARED: u8 = 0x88;
    pub const DUE: u8 = 0x89;
    pub const PREVIOUS_LINK: u8 = 0x8a;
    pub const DEAD_LETTER_PAGE: u8 = 0x8b;
    pub const PURGE: u8 = 0x8c;
}

/// The size of an entry that has no deadline and no requeue count.
pub(super) const ENTRY_BYTES_MIN: usize = 25;

/// The reasons for dead-lettering, which are stored as their index here.
const DEAD_LETTER_REASONS: [DiscardReason; 4] = [
    DiscardReason::Rejected,
    DiscardReason::Expired,
    DiscardReason::MaxLength,
    DiscardReason::DeliveryLimit,
];

pub(crate) enum JournalCommand {
    Enqueue(Entry),
    Remove(Range<Seq>),
    /// The entry has been requeued this many times.
    Requeued(Seq, u32),
    /// The entry is to be dead-lettered, which may have to wait for a disk read or for its target.
    DeadLetterPending(Seq, DiscardReason),
    /// In a snapshot: the durable entries of this page are in the queue.
    Page(Page),
    /// In a snapshot: no lower sequence number of this priority is assigned again.
    NextSeq(Seq),
    /// The entry is not ready before its due time.
    Delayed(ScheduleKey),
    /// In a snapshot: the durable entries of this page are on the schedule, or wait to be
    /// dead-lettered.
    SchedulePage(SchedulePage),
    /// The schedule page at this log position has been loaded. No command refers to an entry of an
    /// unloaded one.
    SchedulePageLoaded(u64),
    /// The unloaded schedule pages have been removed.
    ScheduleCleared,
    /// The entry has left the schedule. Only a follower needs this, since it runs no timers.
    Due(ScheduleKey),
    /// Begins a link of a chained page: the entries of this blob precede the link's own.
    PreviousLink(BlobId),
    /// Removes the entries in this range, except those that wait to be dead-lettered.
    Purge(Range<Seq>),
}

/// The commands produced while a queue is locked once, which are written as one record.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    bytes: Vec<u8>,
    /// The latest range of consecutive removals. It is written only if it includes a durable entry;
    /// transient entries only extend it.
    removed: Range<Seq>,
    has_durable_removal: bool,
}

impl Journal {
    #[inline]
    pub fn record_enqueue(&mut self, entry: &Entry) {
        if entry.is_durable() {
            put_entry(&mut self.bytes, entry);
        }
    }

    #[inline]
    pub fn record_removal(&mut self, entry: &Entry) {
        self.record_range_removal(entry.seq..entry.seq.next(), entry.is_durable());
    }

    #[inline]
    pub fn record_range_removal(&mut self, seqs: Range<Seq>, any_durable: bool) {
        if seqs.start != self.removed.end {
            self.flush_removal();
            self.removed.start = seqs.start;
        }
        self.removed.end = seqs.end;
        self.has_durable_removal |= any_durable;
    }

    pub fn record_purge(&mut self, seqs: &Range<Seq>) {
        self.bytes.put_u8(tag::PURGE);
        put_seqs(&mut self.bytes, seqs);
    }

    pub fn record_requeue(&mut self, entry: &Entry) {
        if entry.is_durable() {
            put_requeue_count(&mut self.bytes, entry.seq, entry.requeue_count);
        }
    }

    pub fn record_change(&mut self, seq: Seq, change: EntryChange) {
        change.encode(&mut self.bytes, seq);
    }

    pub fn record_dead_letter(&mut self, entry: &Entry) {
        if entry.is_durable() {
            put_dead_letter_reason(&mut self.bytes, entry.seq, entry.dead_letter_reason);
        }
    }

    pub fn record_delay(&mut self, entry: &Entry, due: Timestamp) {
        if entry.is_durable() {
            put_delay(&mut self.bytes, ScheduleKey { due, seq: entry.seq });
        }
    }

    pub fn record_due(&mut self, key: ScheduleKey) {
        self.bytes.put_u8(tag::DUE);
        put_schedule_key(&mut self.bytes, key);
    }

    pub fn record_schedule_page_load(&mut self, schedule_page: &SchedulePage) {
        if schedule_page.page.durable.messages > 0 {
            self.bytes.put_u8(tag::SCHEDULE_PAGE_LOADED);
            self.bytes.put_u64_le(schedule_page.page.blob.position);
        }
    }

    pub fn record_schedule_cleared(&mut self) {
        self.bytes.put_u8(tag::SCHEDULE_CLEARED);
    }

    /// Takes the encoded commands, if there are any.
    #[inline]
    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.flush_removal();
        (!self.bytes.is_empty()).then(|| std::mem::take(&mut self.bytes))
    }

    #[inline]
    fn flush_removal(&mut self) {
        if std::mem::take(&mut self.has_durable_removal) {
            self.bytes.put_u8(tag::REMOVE);
            put_seqs(&mut self.bytes, &self.removed);
        }
        self.removed.start = self.removed.end;
    }
}

#[inline(always)]
pub(super) fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    let blob = entry.blob().expect("an entry is stored only after its message");
    let (has_deadline, has_requeue_count) =
        (entry.deadline != Timestamp::NEVER, entry.requeue_count > 0);
    let mut fixed = [0; ENTRY_BYTES_MIN];
    fixed[0] = entry.flags.bits() & tag::ENTRY_FLAGS
        | if has_deadline { tag::HAS_DEADLINE } else { 0 }
        | if has_requeue_count { tag::HAS_REQUEUE_COUNT } else { 0 };
    fixed[1..9].copy_from_slice(&entry.seq.0.to_le_bytes());
    fixed[9..17].copy_from_slice(&blob.position.to_le_bytes());
    fixed[17..21].copy_from_slice(&blob.len.to_le_bytes());
    fixed[21..].copy_from_slice(&entry.body_len.to_le_bytes());
    out.extend_from_slice(&fixed);
    if has_deadline {
        out.put_u64_le(entry.deadline.0);
    }
    if has_requeue_count {
        out.put_u32_le(entry.requeue_count);
    }
    put_dead_letter_reason(out, entry.seq, entry.dead_letter_reason);
}

#[inline]
pub(super) fn put_dead_letter_reason(out: &mut Vec<u8>, seq: Seq, reason: Option<DiscardReason>) {
    if let Some(index) =
        reason.and_then(|reason| DEAD_LETTER_REASONS.iter().position(|&known| known == reason))
    {
        out.put_u8(tag::DEAD_LETTER_PENDING);
        out.put_u64_le(seq.0);
        out.put_u8(index as u8);
    }
}

pub(super) fn put_requeue_count(out: &mut Vec<u8>, seq: Seq, requeue_count: u32) {
    out.put_u8(tag::REQUEUED);
    out.put_u64_le(seq.0);
    out.put_u32_le(requeue_count);
}

pub(super) fn put_delay(out: &mut Vec<u8>, key: ScheduleKey) {
    out.put_u8(tag::DELAYED);
    put_schedule_key(out, key);
}

pub(super) fn put_schedule_page(out: &mut Vec<u8>, schedule_page: &SchedulePage) {
    out.put_u8(match schedule_page.kind {
        ScheduleKind::Delayed => tag::SCHEDULE_PAGE,
        ScheduleKind::DeadLetters => tag::DEAD_LETTER_PAGE,
    });
    put_schedule_key(out, schedule_page.first);
    put_schedule_key(out, schedule_page.last);
    put_page_metadata(out, &schedule_page.page);
}

pub(super) fn put_page(out: &mut Vec<u8>, page: &Page) {
    out.put_u8(tag::PAGE);
    put_page_metadata(out, page);
}

pub(super) fn put_previous_link(out: &mut Vec<u8>, blob: BlobId) {
    out.put_u8(tag::PREVIOUS_LINK);
    put_blob(out, blob);
}

fn put_blob(out: &mut Vec<u8>, blob: BlobId) {
    out.put_u64_le(blob.position);
    out.put_u32_le(blob.len);
}

fn put_schedule_key(out: &mut Vec<u8>, key: ScheduleKey) {
    out.put_u64_le(key.due.0);
    out.put_u64_le(key.seq.0);
}

fn put_page_metadata(out: &mut Vec<u8>, page: &Page) {
    put_blob(out, page.blob);
    put_seqs(out, &page.seqs);
    out.put_u64_le(page.durable.messages);
    out.put_u64_le(page.durable.bytes);
    out.put_u64_le(page.expired_until.0);
    out.put_u64_le(page.next_deadline.0);
    out.put_u8(page.is_redelivered.into());
    // A chained page has no ranges, and any other has at least its own.
    let ranges = page.get_range_usage().map_or(&[][..], |range_usage| &range_usage.0);
    out.put_u32_le(ranges.len() as u32);
    for &(range_start, bytes) in ranges {
        out.put_u64_le(range_start);
        out.put_u64_le(bytes);
    }
}

pub(super) fn put_next_seq(out: &mut Vec<u8>, next: Seq) {
    out.put_u8(tag::NEXT_SEQ);
    out.put_u64_le(next.0);
}

fn put_seqs(out: &mut Vec<u8>, seqs: &Range<Seq>) {
    out.put_u64_le(seqs.start.0);
    out.put_u64_le(seqs.end.0);
}

/// Decodes bytes that have passed the store's checksum.
pub(crate) fn decode_commands(mut bytes: &[u8]) -> impl Iterator<Item = JournalCommand> {
    std::iter::from_fn(move || take_command(&mut bytes).ok())
}

fn take_command(input: &mut &[u8]) -> Result<JournalCommand, TryGetError> {
    Ok(match input.try_get_u8()? {
        tag::REMOVE => JournalCommand::Remove(take_seq(input)?..take_seq(input)?),
        tag::REQUEUED => JournalCommand::Requeued(take_seq(input)?, input.try_get_u32_le()?),
        tag::DEAD_LETTER_PENDING => JournalCommand::DeadLetterPending(
            take_seq(input)?,
            DEAD_LETTER_REASONS[usize::from(input.try_get_u8()?) % DEAD_LETTER_REASONS.len()],
        ),
        tag::PAGE => JournalCommand::Page(take_page(input)?),
        tag::DELAYED => JournalCommand::Delayed(take_schedule_key(input)?),
        tag::SCHEDULE_PAGE => take_schedule_page(input, ScheduleKind::Delayed)?,
        tag::DEAD_LETTER_PAGE => take_schedule_page(input, ScheduleKind::DeadLetters)?,
        tag::PREVIOUS_LINK => JournalCommand::PreviousLink(take_blob(input)?),
        tag::PURGE => JournalCommand::Purge(take_seq(input)?..take_seq(input)?),
        tag::SCHEDULE_PAGE_LOADED => JournalCommand::SchedulePageLoaded(input.try_get_u64_le()?),
        tag::SCHEDULE_CLEARED => JournalCommand::ScheduleCleared,
        tag::DUE => JournalCommand::Due(take_schedule_key(input)?),
        tag::NEXT_SEQ => JournalCommand::NextSeq(take_seq(input)?),
        tag => {
            let (seq, blob, body_len) =
                (take_seq(input)?, take_blob(input)?, input.try_get_u32_le()?);
            let mut entry = Entry::new(
                None,
                body_len,
                Timestamp::NEVER,
                Flags::from_bits_retain(tag & tag::ENTRY_FLAGS),
            );
            entry.seq = seq;
            entry.set_blob(blob);
            if tag & tag::HAS_DEADLINE != 0 {
                entry.deadline = Timestamp(input.try_get_u64_le()?);
            }
            if tag & tag::HAS_REQUEUE_COUNT != 0 {
                entry.requeue_count = input.try_get_u32_le()?;
            }
            JournalCommand::Enqueue(entry)
        }
    })
}

fn take_page(input: &mut &[u8]) -> Result<Page, TryGetError> {
    let (blob, seqs) = (take_blob(input)?, take_seq(input)?..take_seq(input)?);
    let durable =
        MessageTotals { messages: input.try_get_u64_le()?, bytes: input.try_get_u64_le()? };
    let expired_until = Timestamp(input.try_get_u64_le()?);
    let next_deadline = Timestamp(input.try_get_u64_le()?);
    let is_redelivered = input.try_get_u8()? != 0;
    let ranges = (0..input.try_get_u32_le()?)
        .map(|_| Ok((input.try_get_u64_le()?, input.try_get_u64_le()?)));
    let layout = match RangeUsage(ranges.collect::<Result<_, _>>()?) {
        range_usage if range_usage.0.is_empty() => PageLayout::Chained { link_count: u16::MAX },
        range_usage => PageLayout::Flat(Arc::new(range_usage)),
    };
    Ok(Page {
        blob,
        seqs,
        ready: durable,
        durable,
        layout,
        expiring_entries: None,
        expired_until,
        next_deadline,
        is_recovered: true,
        is_redelivered,
    })
}

fn take_schedule_page(
    input: &mut &[u8],
    kind: ScheduleKind,
) -> Result<JournalCommand, TryGetError> {
    let (first, last) = (take_schedule_key(input)?, take_schedule_key(input)?);
    Ok(JournalCommand::SchedulePage(SchedulePage { kind, first, last, page: take_page(input)? }))
}

fn take_schedule_key(input: &mut &[u8]) -> Result<ScheduleKey, TryGetError> {
    Ok(ScheduleKey { due: Timestamp(input.try_get_u64_le()?), seq: take_seq(input)? })
}

fn take_seq(input: &mut &[u8]) -> Result<Seq, TryGetError> {
    input.try_get_u64_le().map(Seq)
}

/// Decodes position 0 as 1, because an [`Entry`] uses 0 for "no blob". No blob starts at position 1
/// either, so reading it reports the corruption.
fn take_blob(input: &mut &[u8]) -> Result<BlobId, TryGetError> {
    Ok(BlobId { position: input.try_get_u64_le()?.max(1), len: input.try_get_u32_le()? })
}
