//! Decides when a queue's entries and bodies leave memory.

use std::sync::Arc;

use foldhash::HashMap;
use trivium_store::{BlobId, GcGuard, Store};

use super::Queue;
use super::cache_share::{CachePressure, CacheShare};
use super::config::QueueKind;
use super::guard::QueueGuard;
use super::persistence::loader::LoaderState;
use super::storage::entry::Entry;
use super::storage::page::Page;
use super::storage::schedule::ScheduleKind;
use crate::context::alarms::Alarm;
use crate::model::message::Message;

/// Fewer entries than this are not worth a write. A deque allocates for as many anyway.
const LINK_ENTRIES_MIN: usize = 4;

/// A queue with a TTL or a length limit reads its first page whenever it drops a few messages, so
/// its chained pages are this many times shorter.
const LIMITED_PAGE_DIVISOR: usize = 16;

/// A sweep skips a queue that has no more than this in memory, and no more unused capacity.
const SWEPT_BYTES_MIN: u64 = (LINK_ENTRIES_MIN * size_of::<Entry>()) as u64;

/// The transient messages that one sweep has written to the log, so that queues share them there as
/// they did in memory.
pub(crate) struct WrittenBodies<'a> {
    store: &'a Store,
    /// By address. Keeping the message prevents that from being reused.
    blobs: HashMap<usize, (Message, BlobId)>,
    _gc_guard: GcGuard,
}

impl<'a> WrittenBodies<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, blobs: HashMap::default(), _gc_guard: store.append().create_gc_guard() }
    }

    fn evict_body(&mut self, entry: &mut Entry) {
        if let Some(message) = entry.message.take().filter(|_| entry.blob().is_none()) {
            let (_, blob) =
                self.blobs.entry(message.as_bytes().as_ptr().addr()).or_insert_with(|| {
                    let blob = self.store.append().write_blob(message.as_bytes());
                    (message, blob)
                });
            entry.set_blob(*blob);
        }
    }
}

impl Queue {
    /// Pages out all that can be, if the queue has delivered nothing since the last call.
    pub fn page_out_if_stalled(self: &Arc<Self>, written_bodies: &mut WrittenBodies<'_>) {
        let uses_memory = self.read_state(|state| {
            state.storage.memory_bytes.max(state.storage.get_spare_bytes()) > SWEPT_BYTES_MIN
                || state.admission.is_some()
        });
        if uses_memory == Some(true) {
            self.with_lock(|guard| {
                let delivered_count = guard.counts.delivered as u16;
                if std::mem::replace(&mut guard.state.swept_delivered_count, delivered_count)
                    == delivered_count
                {
                    guard.page_out_all(written_bodies);
                }
            });
        }
    }
}

impl QueueGuard<'_> {
    #[inline]
    pub(crate) fn get_cache_share(&self) -> CacheShare {
        CacheShare::compute(self.context, self.config, self.state)
    }

    /// Writes a level's tail to disk if it has at least `entry_count_min` entries.
    #[inline(always)]
    pub(crate) fn page_out(&mut self, priority: u8, entry_count_min: usize) {
        if self.storage_mut().level_mut(priority).tail.len() >= entry_count_min {
            self.page_out_tail(priority);
        }
    }

    /// Ends a batch of new entries. While the cache is exhausted they go to disk at once, since one
    /// broadcast can add more than the whole cache.
    #[inline]
    pub(crate) fn page_out_if_exhausted(&mut self, cache_share: CacheShare) {
        if cache_share.pressure == CachePressure::Exhausted {
            let level_count = self.state.storage.levels.len();
            (0..level_count).for_each(|priority| self.page_out(priority as u8, LINK_ENTRIES_MIN));
        }
    }

    fn page_out_all(&mut self, written_bodies: &mut WrittenBodies<'_>) {
        if self.config.kind != QueueKind::Normal || !self.state.get_waiters.is_empty() {
            return;
        }
        self.storage_mut().evict_bodies(|entry| written_bodies.evict_body(entry));
        // A page must not span the sequence number of an entry that may be ready again.
        let storage = &self.state.storage;
        let has_only_ready = storage.in_flight_count() == 0 && storage.schedule.is_none();
        // Each priority level has a tail, and together they may be what keeps an alarm on.
        let has_alarm = self.context.alarms.is_on(Alarm::Memory);
        let tail_entries_min = if has_alarm { 1 } else { LINK_ENTRIES_MIN };
        for priority in (0..storage.levels.len()).map(|index| index as u8) {
            let level = self.storage_mut().level_mut(priority);
            if has_only_ready {
                level.merge_requeued();
            }
            if level.head.len() > LINK_ENTRIES_MIN {
                self.page_out_head(priority);
            } else {
                level.head.shrink_to_fit();
            }
            self.page_out(priority, tail_entries_min);
        }
        // Spilling a few dead letters at each sweep would make pages that are larger than they are.
        let dead_letters = self.state.storage.dead_letters.as_ref();
        if dead_letters
            .is_some_and(|schedule| schedule.resident.len() > self.get_cache_share().page_entries)
        {
            self.spill_schedule(ScheduleKind::DeadLetters, 0);
        }
    }

    fn page_out_head(&mut self, priority: u8) {
        let (context, page_entries) = (self.context, self.context.settings.page_entries);
        self.storage_mut().page_out_head(priority, page_entries, |entries| {
            match entries.len() == page_entries {
                true => write_flat_page(&context.store, entries),
                false => Page::write_link(&context.store, &context.chain_usage, None, entries),
            }
        });
    }

    fn page_out_tail(&mut self, priority: u8) {
        let (context, config) = (self.context, self.config);
        let page_entries = context.settings.page_entries;
        let is_limited = config.message_ttl_ms.or(config.max_length).or(config.max_bytes).is_some();
        let chained_entries_max = match self.state.loader {
            // Extending a page that is being read would make the read useless.
            LoaderState::Loading => 0,
            _ if is_limited => page_entries / LIMITED_PAGE_DIVISOR,
            _ => page_entries,
        };
        self.storage_mut().page_out_tail(priority, |last_page, entries| {
            if entries.len() >= page_entries {
                return write_flat_page(&context.store, entries);
            }
            let previous = last_page.filter(|page| {
                page.accepts_link(entries[0].seq)
                    && page.ready.messages as usize + entries.len() <= chained_entries_max
            });
            Page::write_link(&context.store, &context.chain_usage, previous, entries)
        });
    }
}

fn write_flat_page(store: &Store, entries: &[Entry]) -> Page {
    Page::write(store, entries.iter().map(|entry| (None, entry)))
}
