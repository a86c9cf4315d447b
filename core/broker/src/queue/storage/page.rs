//! A page: consecutive entries of a long queue, written to the log.
//!
//! A *flat* page is one blob. A *chained* page is written a few entries at a time: each blob is a
//! *link* that refers to the previous one. A queue that may keep almost nothing in memory then needs
//! only one [`Page`] for thousands of entries.

use std::ops::Range;
use std::sync::Arc;

use trivium_store::{BlobId, RangeUsage, Store};

use super::chain_usage::ChainUsage;
use super::entry::{Entry, Flags, MessageTotals, Seq};
use super::journal;
use super::journal::JournalCommand;
use super::schedule::ScheduleKey;
use crate::model::clock::Timestamp;

/// The most links of one page. Each takes its own disk read.
const LINK_COUNT_MAX: u16 = 256;

/// The in-memory metadata of a page.
#[derive(Clone, Debug)]
pub(crate) struct Page {
    /// The page's blob, or its last link.
    pub blob: BlobId,
    /// Entries before this range have been paged in. That does not rewrite the blob.
    pub seqs: Range<Seq>,
    /// The totals of the page's entries that are in the queue.
    pub ready: MessageTotals,
    /// The totals of those entries that survive a restart.
    pub durable: MessageTotals,
    pub layout: PageLayout,
    /// Entries whose own deadline is not after this time have expired. Expiry does not rewrite the
    /// blob.
    pub expired_until: Timestamp,
    /// The earliest own deadline of the remaining entries.
    pub next_deadline: Timestamp,
    /// Copies of the entries that expire next, by deadline, so that expiry seldom reads the page.
    pub expiring_entries: Option<Arc<Vec<Entry>>>,
    /// The page was written before a restart, which removed its transient entries.
    pub is_recovered: bool,
    /// The page was written before a crash, so a client may have received any of its entries.
    pub is_redelivered: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum PageLayout {
    /// With the log ranges that hold the page and its entries' messages.
    Flat(Arc<RangeUsage>),
    /// The log ranges are counted for all chained pages together, in the [`ChainUsage`].
    Chained { link_count: u16 },
}

/// The contents of a flat page's blob, or of one link.
pub(super) struct Link {
    /// Each entry, with its due time if it is scheduled.
    pub entries: Vec<(Timestamp, Entry)>,
    /// The previous link, unless all its entries have been paged in.
    pub previous: Option<BlobId>,
}

impl Page {
    /// Appends a flat page of `entries`, whose bodies are on disk, to the log. Entries of a schedule
    /// page have a due time.
    pub fn write<'a>(
        store: &Store,
        entries: impl ExactSizeIterator<Item = (Option<Timestamp>, &'a Entry)> + Clone,
    ) -> Self {
        let (blob, seqs) = write_entries(store, None, entries.clone());
        let entries = entries.map(|(_, entry)| entry);
        Self::from_entries(blob, seqs, build_flat_layout(blob, entries.clone()), entries)
    }

    /// Appends `entries`, whose bodies are on disk, to the log as a link. Returns the page that has
    /// the entries of `previous` and then these.
    pub fn write_link(
        store: &Store,
        chain_usage: &ChainUsage,
        previous: Option<&Self>,
        entries: &[Entry],
    ) -> Self {
        let previous_blob = previous.map(|page| page.blob);
        let (blob, seqs) =
            write_entries(store, previous_blob, entries.iter().map(|entry| (None, entry)));
        chain_usage.record_link(blob, entries);
        let link_count = previous.and_then(Self::get_link_count).unwrap_or(0) + 1;
        let mut page =
            Self::from_entries(blob, seqs, PageLayout::Chained { link_count }, entries.iter());
        if let Some(previous) = previous {
            page.seqs.start = previous.seqs.start;
            (page.ready, page.durable) =
                (page.ready + previous.ready, page.durable + previous.durable);
            page.next_deadline = page.next_deadline.min(previous.next_deadline);
        }
        page
    }

    /// Whether a link that begins with `seq` may be added to the page.
    pub fn accepts_link(&self, seq: Seq) -> bool {
        self.get_link_count().is_some_and(|link_count| link_count < LINK_COUNT_MAX)
            && self.seqs.end == seq
            && self.expired_until == Timestamp(0)
            && !self.is_redelivered
    }

    /// `None` for a chained page.
    pub fn get_range_usage(&self) -> Option<&RangeUsage> {
        if let PageLayout::Flat(range_usage) = &self.layout { Some(range_usage) } else { None }
    }

    fn get_link_count(&self) -> Option<u16> {
        if let PageLayout::Chained { link_count } = self.layout { Some(link_count) } else { None }
    }

    /// Whether the page is unchanged since `other` was cloned from it.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.blob, self.seqs.start, self.expired_until, self.is_redelivered)
            == (other.blob, other.seqs.start, other.expired_until, other.is_redelivered)
    }

    /// Returns this page with only `entries` left in it.
    pub(super) fn with_entries(&self, entries: &[Entry]) -> Self {
        let layout = match self.layout {
            PageLayout::Flat(_) => build_flat_layout(self.blob, entries.iter()),
            PageLayout::Chained { .. } => self.layout.clone(),
        };
        let Self { expired_until, is_recovered, is_redelivered, .. } = *self;
        let page = Self::from_entries(self.blob, self.seqs.clone(), layout, entries.iter());
        Self { expired_until, is_recovered, is_redelivered, ..page }
    }

    fn from_entries<'a>(
        blob: BlobId,
        seqs: Range<Seq>,
        layout: PageLayout,
        entries: impl Iterator<Item = &'a Entry> + Clone,
    ) -> Self {
        Self {
            blob,
            seqs,
            ready: MessageTotals::from_entries(entries.clone()),
            durable: MessageTotals::from_entries(
                entries.clone().filter(|entry| entry.is_durable()),
            ),
            layout,
            expired_until: Timestamp(0),
            next_deadline: entries.map(Entry::own_deadline).min().unwrap_or(Timestamp::NEVER),
            expiring_entries: None,
            is_recovered: false,
            is_redelivered: false,
        }
    }

    /// Reads the entries that are still in the queue. Blocks on disk I/O.
    pub fn read(&self, store: &Store) -> trivium_store::Result<Vec<Entry>> {
        self.read_as(store, |_, entry| entry)
    }

    /// Reads the entries that are still in the queue, and maps each with `convert`, which also gets
    /// the due time of a scheduled entry.
    pub fn read_as<T>(
        &self,
        store: &Store,
        convert: impl Fn(Timestamp, Entry) -> T,
    ) -> trivium_store::Result<Vec<T>> {
        let (mut links, mut next_blob) = (Vec::new(), Some(self.blob));
        while let Some(blob) = next_blob {
            store.read_blobs(&[blob], |bytes| {
                let link = self.decode_link(blob, bytes);
                next_blob = link.previous;
                links.push(link.entries);
                Ok(())
            })?;
        }
        let mut entries = Vec::with_capacity(links.iter().map(Vec::len).sum());
        entries.extend(links.into_iter().rev().flatten().map(|(due, entry)| convert(due, entry)));
        Ok(entries)
    }

    /// Decodes the `bytes` of one of this page's blobs, without the entries that have left the page.
    pub(super) fn decode_link(&self, blob: BlobId, bytes: &[u8]) -> Link {
        let entries = Vec::with_capacity(
            (bytes.len() / journal::ENTRY_BYTES_MIN).min(self.ready.messages as usize),
        );
        let (mut link, mut due) = (Link { entries, previous: None }, Timestamp(0));
        for command in journal::decode_commands(bytes) {
            match command {
                // A link that did not precede this one could make a cycle.
                JournalCommand::PreviousLink(previous) => {
                    link.previous = Some(previous).filter(|_| previous.position < blob.position)
                }
                JournalCommand::Delayed(key) => due = key.due,
                JournalCommand::Enqueue(mut entry) => {
                    link.previous.take_if(|_| entry.seq <= self.seqs.start);
                    if self.contains(&entry) {
                        entry.flags = entry.flags.with(Flags::REDELIVERED, self.is_redelivered);
                        link.entries.push((due, entry));
                    }
                }
                JournalCommand::DeadLetterPending(seq, reason) => {
                    if let Some((_, entry)) =
                        link.entries.last_mut().filter(|last| last.1.seq == seq)
                    {
                        entry.dead_letter_reason = Some(reason);
                    }
                }
                _ => {}
            }
        }
        link
    }

    fn contains(&self, entry: &Entry) -> bool {
        (entry.is_durable() || !self.is_recovered)
            && entry.own_deadline() > self.expired_until
            && entry.seq >= self.seqs.start
    }
}

/// Returns the new blob, and the range of the sequence numbers of `entries`.
fn write_entries<'a>(
    store: &Store,
    previous_link: Option<BlobId>,
    entries: impl ExactSizeIterator<Item = (Option<Timestamp>, &'a Entry)>,
) -> (BlobId, Range<Seq>) {
    let mut bytes = Vec::with_capacity((entries.len() + 1) * size_of::<Entry>());
    if let Some(blob) = previous_link {
        journal::put_previous_link(&mut bytes, blob);
    }
    let (mut first, mut last) = (Seq(u64::MAX), Seq(0));
    for (due, entry @ &Entry { seq, .. }) in entries {
        if let Some(due) = due {
            journal::put_delay(&mut bytes, ScheduleKey { due, seq });
        }
        journal::put_entry(&mut bytes, entry);
        (first, last) = (first.min(seq), last.max(seq));
    }
    (store.append().write_blob(&bytes), first..last.next())
}

fn build_flat_layout<'a>(blob: BlobId, entries: impl Iterator<Item = &'a Entry>) -> PageLayout {
    PageLayout::Flat(Arc::new(entries.filter_map(Entry::blob).chain([blob]).collect()))
}
