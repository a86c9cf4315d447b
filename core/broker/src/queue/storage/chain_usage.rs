//! The log space that chained pages use, for garbage collection.
//!
//! A chained page refers to blobs all over the log, and listing their ranges in each page would take
//! nearly as much memory as its entries. So one total is kept for all pages. It grows with each link
//! that is written, and is an upper bound until a scan of the links makes it exact again.

use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::HashSet;
use parking_lot::Mutex;
use trivium_store::{BlobId, LiveSet, RangeUsage, RangeUsageBuilder, Result, Store};

use super::entry::{Entry, MessageTotals};
use super::journal::ENTRY_BYTES_MIN;
use super::page::Page;

/// The links are scanned when less than this percentage of the counted bytes is left in the queues.
const RESCAN_PERCENT: u64 = 75;

/// How many recent messages are remembered, so that one that many queues share counts once.
const RECENT_BLOBS_MAX: usize = 16 << 10;

/// How many links a scan reads at once, in the order of their positions.
const LINKS_PER_READ: usize = 4096;

#[derive(Default)]
pub(crate) struct ChainUsage {
    /// The links that have been written since the last checkpoint began.
    recent: Mutex<UsageCounter>,
    /// All earlier links; `None` until the first scan.
    earlier: Mutex<Option<UsageCounter>>,
}

#[derive(Default)]
struct UsageCounter {
    ranges: RangeUsageBuilder,
    /// The entries that have been counted.
    totals: MessageTotals,
    recent_blobs: HashSet<BlobId>,
}

impl UsageCounter {
    fn add_link<'a>(&mut self, blob: BlobId, entries: impl Iterator<Item = &'a Entry>) {
        if self.recent_blobs.len() >= RECENT_BLOBS_MAX {
            self.recent_blobs.clear();
        }
        self.ranges.add_blob(blob);
        for entry in entries {
            self.totals.add(entry);
            if let Some(blob) = entry.blob().filter(|&blob| self.recent_blobs.insert(blob)) {
                self.ranges.add_blob(blob);
            }
        }
    }
}

impl ChainUsage {
    /// Counts a new link. The caller holds its queue's lock.
    pub(super) fn record_link(&self, blob: BlobId, entries: &[Entry]) {
        self.recent.lock().add_link(blob, entries.iter());
    }

    /// Call this before taking the snapshots of a checkpoint.
    pub fn begin_checkpoint(&self) {
        let recent = std::mem::take(&mut *self.recent.lock());
        if let Some(earlier) = &mut *self.earlier.lock() {
            earlier.ranges.merge(&recent.ranges);
            earlier.totals = earlier.totals + recent.totals;
        }
    }

    /// Returns an upper bound for the chained `pages` of the checkpoint's snapshots. With
    /// `is_space_low`, it includes no entry that had left its page when the checkpoint began.
    /// Blocks on disk I/O.
    pub(super) fn estimate(
        &self,
        store: &Store,
        pages: &[Page],
        is_space_low: bool,
    ) -> Result<RangeUsage> {
        let get_size =
            |totals: MessageTotals| totals.bytes + totals.messages * ENTRY_BYTES_MIN as u64;
        let live_bytes: u64 = pages.iter().map(|page| get_size(page.ready)).sum();
        let percent = if is_space_low { 100 } else { RESCAN_PERCENT };
        let is_current =
            |counter: &&mut UsageCounter| live_bytes * 100 >= get_size(counter.totals) * percent;
        let mut earlier = self.earlier.lock();
        let mut ranges = match earlier.as_mut().filter(is_current) {
            Some(counter) => counter.ranges.clone(),
            None => {
                let mut counter = UsageCounter::default();
                scan_links(store, pages, 0, |blob, entries| {
                    counter.add_link(blob, entries.iter())
                })?;
                counter.recent_blobs = HashSet::default();
                earlier.insert(counter).ranges.clone()
            }
        };
        ranges.merge(&self.recent.lock().ranges);
        Ok(ranges.build())
    }
}

/// Marks the blobs of one checkpoint's chained pages as live. Finding those in any file takes a scan
/// of all later links, so each scan also keeps the blobs of the files that follow.
pub(super) struct ChainMarker<'a> {
    pages: &'a [Page],
    /// All live blobs within `positions`.
    blobs: Vec<BlobId>,
    positions: Range<u64>,
    /// How many live blobs beyond the files being compacted one scan keeps for the next files.
    cached_count_max: usize,
}

impl<'a> ChainMarker<'a> {
    /// Creates a marker that uses about `memory_bytes`.
    pub fn new(pages: &'a [Page], memory_bytes: u64) -> Self {
        let cached_count_max = memory_bytes as usize / (2 * size_of::<BlobId>());
        Self { pages, blobs: Vec::new(), positions: 0..0, cached_count_max }
    }

    pub fn mark_live(&mut self, store: &Store, live_set: &mut LiveSet) -> Result<()> {
        let requested = live_set.positions();
        if requested.start < self.positions.start || requested.end > self.positions.end {
            (self.blobs, self.positions) = (Vec::new(), 0..0);
            let mut trim_len = 2 * self.cached_count_max;
            let (mut blobs, mut positions) = (Vec::new(), requested.start..u64::MAX);
            scan_links(store, self.pages, requested.start, |blob, entries| {
                let live = entries.iter().filter_map(Entry::blob).chain([blob]);
                blobs.extend(live.filter(|blob| positions.contains(&blob.position)));
                if blobs.len() >= trim_len {
                    positions.end = trim_marks(&mut blobs, requested.end, self.cached_count_max)
                        .unwrap_or(positions.end);
                    trim_len = trim_len.max(2 * blobs.len());
                }
            })?;
            (self.blobs, self.positions) = (blobs, positions);
        }
        self.blobs.iter().for_each(|&blob| live_set.mark(blob));
        Ok(())
    }
}

/// Keeps the distinct `blobs` before `required_end`, and more up to `count_max` in all. Returns the
/// position of the first that was dropped.
fn trim_marks(blobs: &mut Vec<BlobId>, required_end: u64, count_max: usize) -> Option<u64> {
    blobs.sort_unstable();
    blobs.dedup();
    let len = blobs.partition_point(|blob| blob.position < required_end).max(count_max);
    let end = blobs.get(len)?.position;
    blobs.truncate(len);
    Some(end)
}

/// Passes each link of `pages` at or after the position `start` to `callback` with its entries, going
/// backward through the log. An unreadable link has no entries, and ends its chain as it does for a
/// queue that reads it.
fn scan_links(
    store: &Store,
    pages: &[Page],
    start: u64,
    mut callback: impl FnMut(BlobId, &[Entry]),
) -> Result<()> {
    let mut unread = BinaryHeap::from_iter(pages.iter().map(|page| page.blob).zip(0..));
    loop {
        let newest = std::iter::from_fn(|| unread.pop().filter(|(blob, _)| blob.position >= start));
        let (mut blobs, mut page_indexes): (Vec<_>, Vec<usize>) =
            newest.take(LINKS_PER_READ).unzip();
        if blobs.is_empty() {
            return Ok(());
        }
        blobs.reverse();
        page_indexes.reverse();
        let mut read_count = 0;
        while read_count < blobs.len() {
            let result = store.read_blobs(&blobs[read_count..], |bytes| {
                let (blob, page_index) = (blobs[read_count], page_indexes[read_count]);
                let link = pages[page_index].decode_link(blob, bytes);
                unread.extend(link.previous.map(|previous| (previous, page_index)));
                callback(blob, &Vec::from_iter(link.entries.into_iter().map(|(_, entry)| entry)));
                read_count += 1;
                Ok(())
            });
            match result {
                Err(error) if error.is_unreadable_data() => {
                    callback(blobs[read_count], &[]);
                    read_count += 1;
                }
                other => other?,
            }
        }
    }
}
