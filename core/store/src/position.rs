//! Log positions, and accounting of the bytes that are in use.
//!
//! A position is a byte offset from the start of the log and is never reused. Positions are grouped
//! in fixed-size *ranges*. Every file covers whole ranges, so a sum per range stays valid when
//! files are merged.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::record;

const RANGE_BYTES: u64 = 1 << 26;

/// Returns the first position of the range that contains `position`.
pub(crate) fn get_range_start(position: u64) -> u64 {
    position - position % RANGE_BYTES
}

/// Returns the first position of the segment after the one that ends at `end`.
pub(crate) fn get_next_segment_start(end: u64) -> u64 {
    end.next_multiple_of(RANGE_BYTES)
}

/// A position in the log. Everything before it is durable once [`Store::is_synced`](crate::Store::is_synced)
/// returns true for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncPosition(pub u64);

impl SyncPosition {
    /// The position that is always synced.
    pub const DONE: Self = Self(0);
}

/// Identifies a blob. The id stays valid when compaction moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlobId {
    /// The position at which the blob's record was appended.
    pub position: u64,
    /// The blob's length in bytes.
    pub len: u32,
}

impl BlobId {
    pub(crate) fn record_len(self) -> usize {
        record::HEADER_BYTES + self.len as usize
    }

    pub(crate) fn end(self) -> u64 {
        self.position.saturating_add(self.record_len() as u64)
    }
}

/// The bytes that a set of blobs uses in each range, as `(range start, bytes)`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RangeUsage(pub Box<[(u64, u64)]>);

/// Sums the bytes that any number of blobs use in each range.
#[derive(Clone, Debug, Default)]
pub struct RangeUsageBuilder(BTreeMap<u64, u64>);

impl RangeUsageBuilder {
    /// Counts `blob`.
    pub fn add_blob(&mut self, blob: BlobId) {
        *self.0.entry(get_range_start(blob.position)).or_default() += blob.record_len() as u64;
    }

    /// Counts the blobs of `other`.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&start, bytes)| *self.0.entry(start).or_default() += bytes);
    }

    /// Returns the sums.
    pub fn build(self) -> RangeUsage {
        RangeUsage(self.0.into_iter().collect())
    }
}

impl FromIterator<BlobId> for RangeUsage {
    fn from_iter<I: IntoIterator<Item = BlobId>>(blobs: I) -> Self {
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for blob in blobs {
            let range_start = get_range_start(blob.position);
            match ranges.iter_mut().rfind(|(start, _)| *start == range_start) {
                Some((_, bytes)) => *bytes += blob.record_len() as u64,
                None => ranges.push((range_start, blob.record_len() as u64)),
            }
        }
        Self(ranges.into())
    }
}

/// Bounds on the bytes in use. Owners may share blobs, so the exact value lies between the largest
/// owner's usage and the sum over all owners.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bounds {
    pub min_bytes: u64,
    pub max_bytes: u64,
}

/// The [`RangeUsage`] of all owners of blobs.
#[derive(Clone, Debug, Default)]
pub struct SpaceUsage(BTreeMap<u64, Bounds>);

impl SpaceUsage {
    /// Adds the `range_usages` of one owner, which must not count any blob twice.
    pub fn add_owner<'a>(&mut self, range_usages: impl IntoIterator<Item = &'a RangeUsage>) {
        let mut bytes_by_range = BTreeMap::<u64, u64>::new();
        for &(range_start, bytes) in range_usages.into_iter().flat_map(|range_usage| &range_usage.0)
        {
            *bytes_by_range.entry(range_start).or_default() += bytes;
        }
        for (range_start, bytes) in bytes_by_range {
            let bounds = self.0.entry(range_start).or_default();
            bounds.min_bytes = bounds.min_bytes.max(bytes);
            bounds.max_bytes += bytes;
        }
    }

    pub(crate) fn get_bounds(&self, positions: Range<u64>) -> Bounds {
        self.0.range(positions).fold(Bounds::default(), |sum, (_, bounds)| Bounds {
            min_bytes: sum.min_bytes + bounds.min_bytes,
            max_bytes: sum.max_bytes + bounds.max_bytes,
        })
    }

    pub(crate) fn iter_range_starts(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }
}
