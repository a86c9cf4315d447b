//! The blobs that a checkpoint refers to, which the compaction that follows it must keep.

use trivium_store::{BlobId, LiveSet, RangeUsageBuilder, Result, SpaceUsage, Store};

use super::chain_usage::{ChainMarker, ChainUsage};
use super::entry::Entry;
use super::page::Page;
use super::snapshot::QueueSnapshot;

/// Marking the blobs of chained pages uses the cache size divided by this.
const MARKER_CACHE_DIVISOR: u64 = 16;

/// Duplicates are removed from the queues' blobs each time they have doubled, from this count on.
const DEDUPLICATED_BLOBS_MIN: usize = 64 << 10;

/// Holds a message that many queues share once, so it stays far smaller than their snapshots.
#[derive(Default)]
pub(crate) struct BlobReferences {
    /// The messages of the queues' resident entries.
    queue_blobs: Vec<BlobId>,
    /// The length of `queue_blobs` when it last had no duplicates.
    deduplicated_len: usize,
    /// The blobs of Raft logs and retained messages.
    other_blobs: Vec<Vec<BlobId>>,
    flat_pages: Vec<Page>,
    chained_pages: Vec<Page>,
    /// The space that all but the chained pages use.
    usage: SpaceUsage,
    /// Whether any entry is transient. Removing one frees space without writing to the log.
    pub has_transient: bool,
}

impl BlobReferences {
    pub fn add_queue(&mut self, snapshot: &QueueSnapshot) {
        snapshot.add_usage_to(&mut self.usage);
        self.has_transient |= !snapshot.entries.iter().all(Entry::is_durable);
        for page in snapshot.iter_pages() {
            self.has_transient |= page.ready != page.durable;
            match page.get_range_usage() {
                Some(_) => self.flat_pages.push(page.clone()),
                None => self.chained_pages.push(page.clone()),
            }
        }
        self.queue_blobs.extend(snapshot.entries.iter().filter_map(Entry::blob));
        if self.queue_blobs.len() >= DEDUPLICATED_BLOBS_MIN.max(2 * self.deduplicated_len) {
            self.queue_blobs.sort_unstable();
            self.queue_blobs.dedup();
            self.deduplicated_len = self.queue_blobs.len();
        }
    }

    /// Adds distinct `blobs` that belong to no queue.
    pub fn add_blobs(&mut self, blobs: Vec<BlobId>) {
        let mut range_usage = RangeUsageBuilder::default();
        blobs.iter().for_each(|&blob| range_usage.add_blob(blob));
        self.usage.add_owner([&range_usage.build()]);
        self.other_blobs.push(blobs);
    }

    /// Returns bounds on the space that the blobs use. Blocks on disk I/O.
    pub fn estimate_usage(
        &self,
        store: &Store,
        chain_usage: &ChainUsage,
        is_space_low: bool,
    ) -> Result<SpaceUsage> {
        let mut usage = self.usage.clone();
        usage.add_owner([&chain_usage.estimate(store, &self.chained_pages, is_space_low)?]);
        Ok(usage)
    }

    /// Returns a function that marks the referenced blobs in a [`LiveSet`]. It blocks on disk I/O.
    pub fn create_live_marker(
        &self,
        store: &Store,
        cache_bytes: u64,
    ) -> impl FnMut(&mut LiveSet) -> Result<()> {
        let memory_bytes = cache_bytes / MARKER_CACHE_DIVISOR;
        let mut chain_marker = ChainMarker::new(&self.chained_pages, memory_bytes);
        move |live_set| {
            let blobs = self.queue_blobs.iter().chain(self.other_blobs.iter().flatten());
            blobs.for_each(|&blob| live_set.mark(blob));
            for page in &self.flat_pages {
                if page.get_range_usage().is_some_and(|usage| live_set.overlaps(usage)) {
                    live_set.mark(page.blob);
                    let entries = page.read(store)?;
                    entries.iter().filter_map(Entry::blob).for_each(|blob| live_set.mark(blob));
                }
            }
            chain_marker.mark_live(store, live_set)
        }
    }
}
