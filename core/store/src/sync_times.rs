//! A histogram of the log's sync durations, which determine confirm latency.

use std::time::Duration;

/// A histogram of sync durations since the store was opened.
#[derive(Clone, Debug, Default)]
pub struct SyncTimes {
    /// The number of syncs in each bucket of [`SyncTimes::BOUNDS_US`], not cumulative. The last
    /// element counts those above the highest bound.
    pub counts: [u64; Self::BOUNDS_US.len() + 1],
    /// The sum of all durations.
    pub total: Duration,
}

impl SyncTimes {
    /// The inclusive upper bounds of the buckets, in microseconds.
    pub const BOUNDS_US: [u64; 12] =
        [100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000];

    pub(crate) fn record(&mut self, duration: Duration) {
        self.counts
            [Self::BOUNDS_US.partition_point(|&bound| Duration::from_micros(bound) < duration)] +=
            1;
        self.total += duration;
    }
}
