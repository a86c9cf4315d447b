//! Divides the cache among the queues.

use std::sync::atomic::Ordering::Relaxed;

use super::ActiveState;
use super::config::{QueueConfig, QueueKind};
use crate::context::BrokerContext;

/// One queue may use the cache size divided by `CONSUMED_CACHE_DIVISOR` if it has consumers, and by
/// `UNCONSUMED_CACHE_DIVISOR` otherwise. At the default size that is 32 MiB and 4 MiB.
const CONSUMED_CACHE_DIVISOR: u64 = 4;
const UNCONSUMED_CACHE_DIVISOR: u64 = 32;

/// When the cache is full, a queue whose consumer can take a delivery may still use its size divided
/// by this. Otherwise a few stalled queues would send all traffic through the disk.
const GUARANTEED_CACHE_DIVISOR: u64 = 2048;

/// While the cache is full, a queue keeps this many times fewer entries in memory.
const SMALL_PAGE_DIVISOR: usize = 128;

/// How much of the cache a queue may currently use.
#[derive(Clone, Copy)]
pub(crate) struct CacheShare {
    pub memory_bytes: u64,
    /// How many entries each end of a priority level may have in memory.
    pub page_entries: usize,
    pub pressure: CachePressure,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CachePressure {
    Normal,
    /// The part of the cache that this queue may use is full.
    Full,
    /// The cache is nearly all in use, and no consumer of this queue can take a delivery.
    Exhausted,
}

impl CacheShare {
    /// How long a level's head may grow with entries whose bodies are on disk. Later ones go to the
    /// tail, which can be paged out.
    #[inline]
    pub fn get_head_len_max(self) -> usize {
        if self.pressure == CachePressure::Exhausted { 1 } else { self.page_entries }
    }

    /// Computes the share of the queue with `config` and `state` from the current cache usage.
    #[inline]
    pub(super) fn compute(
        context: &BrokerContext,
        config: &QueueConfig,
        state: &ActiveState,
    ) -> Self {
        use CachePressure::{Exhausted, Full, Normal};
        let settings = &context.settings;
        let (cache_bytes, used_bytes) = (settings.cache_bytes, context.cached_bytes.load(Relaxed));
        let is_delay_queue = config.kind == QueueKind::Delay;
        // Queues without consumers leave half of the cache to queues with consumers.
        let (pressure, memory_bytes) = match !state.consumers.is_empty() || is_delay_queue {
            false if used_bytes < cache_bytes / 2 => {
                (Normal, cache_bytes / UNCONSUMED_CACHE_DIVISOR)
            }
            false if used_bytes < cache_bytes / 4 * 3 => (Full, 0),
            true if used_bytes < cache_bytes => (Normal, cache_bytes / CONSUMED_CACHE_DIVISOR),
            true if state.consumers.has_ready() || is_delay_queue => {
                (Full, cache_bytes / GUARANTEED_CACHE_DIVISOR)
            }
            _ => (Exhausted, 0),
        };
        let divisor = if pressure == Normal { 1 } else { SMALL_PAGE_DIVISOR };
        Self { memory_bytes, page_entries: settings.page_entries.div_ceil(divisor), pressure }
    }
}
