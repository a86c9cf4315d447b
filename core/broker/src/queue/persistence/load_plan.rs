//! Decides what a queue needs from disk next.

use trivium_store::BlobId;

use super::loader::{LoadPriority, LoaderState};
use crate::context::BrokerContext;
use crate::queue::ActiveState;
use crate::queue::cache_share::{CachePressure, CacheShare};
use crate::queue::config::QueueConfig;
use crate::queue::guard::QueueGuard;
use crate::queue::storage::entry::Entry;
use crate::queue::storage::page::Page;
use crate::queue::storage::priority_level::PriorityLevel;
use crate::queue::storage::schedule::SchedulePage;

/// A load reads at most the queue's share of the cache divided by this. It may always read
/// [`READ_AHEAD_BYTES_MIN`], unless connections are short of memory for that much output.
pub(super) const READ_AHEAD_DIVISOR: u64 = 8;

pub(crate) const READ_AHEAD_BYTES_MIN: u64 = 32 << 10;

pub(super) enum LoadTask {
    /// Reads these blobs. The `usize` is how many leading entries are searched for their owners, in
    /// each of the forwarded, upcoming and scheduled entries.
    Messages(Vec<BlobId>, usize),
    /// Reads the large message at the front, which has been [admitted](crate::queue::admission).
    LargeMessage(BlobId),
    /// Appends up to this many entries of the first page of a priority level to its head.
    PageIn(Page, usize),
    /// Removes the expired entries of this page.
    RemoveExpired(Page),
    /// Loads these schedule pages, which have entries that are nearly due or are the next dead letters.
    SchedulePages(Vec<SchedulePage>),
}

/// A read-only view of a locked queue that selects the bodies and pages to read ahead.
struct LoadPlanner<'a> {
    state: &'a ActiveState,
    config: &'a QueueConfig,
    context: &'a BrokerContext,
}

impl<'a> LoadPlanner<'a> {
    #[inline]
    fn new(guard: &'a QueueGuard<'_>) -> Self {
        Self { state: guard.state, config: guard.config, context: guard.context }
    }

    /// Expiry must not read pages faster than their entries are dead-lettered, unless
    /// dead-lettering is waiting for a retry.
    fn is_paging_paused(&self) -> bool {
        !self.state.forwarder.waiting.is_empty() && !self.state.forwarder.is_stalled()
    }

    /// Whether to read ahead. While the cache is exhausted, blocked consumers do not count.
    #[inline]
    fn has_readers(&self) -> bool {
        self.has_waiting_reader()
            || !self.state.consumers.is_empty()
                && self.get_cache_share().pressure != CachePressure::Exhausted
    }

    #[inline]
    fn has_waiting_reader(&self) -> bool {
        self.state.consumers.has_ready() || !self.state.get_waiters.is_empty()
    }

    /// The entries that wait to be forwarded, unless they wait for a retry.
    #[inline]
    fn iter_forwardable(&self) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let ActiveState { forwarder, storage, .. } = self.state;
        let count = if forwarder.is_retry_pending() { 0 } else { usize::MAX };
        forwarder.waiting.iter().take(count).map(|&slot| storage.get_in_flight(slot))
    }

    /// Whether the message of `entry` is on disk, and is small enough to be read ahead.
    #[inline]
    fn may_read_ahead(&self, entry: &Entry) -> bool {
        entry
            .get_unloaded_blob()
            .is_some_and(|blob| u64::from(blob.len) <= self.get_read_ahead_bytes())
    }

    /// The blob of the front message, if a reader waits for it and it is too large to read ahead.
    #[inline]
    fn get_large_front_blob(&self) -> Option<BlobId> {
        let front = self.state.storage.levels.iter().rfind(|level| !level.is_empty())?.front()?;
        front
            .get_unloaded_blob()
            .filter(|_| self.has_waiting_reader() && !self.may_read_ahead(front))
    }

    /// The page with the next parked dead letter, once all earlier ones have been forwarded.
    #[inline]
    fn get_needed_dead_letter_page(&self) -> Option<&'a SchedulePage> {
        let schedule = self.state.storage.dead_letters.as_ref()?;
        schedule
            .spilled_pages
            .get(&schedule.first()?.0)
            .filter(|_| self.state.forwarder.is_drained())
    }

    /// Whether an entry that is needed soon has no body in memory. Only a few entries are sampled;
    /// any other is found when it reaches the front.
    #[inline]
    fn needs_bodies(&self) -> bool {
        let state = self.state;
        if self.iter_forwardable().next().is_some_and(|entry| entry.get_unloaded_blob().is_some()) {
            return true;
        }
        let Some(level) = state.storage.levels.iter().rfind(|level| !level.is_empty()) else {
            return false;
        };
        let Some(front) = level.front().filter(|_| self.has_readers()) else { return false };
        // Samples a quarter of a load ahead, assuming that entries are the size of the first.
        let get_sample_entry = || {
            let read_ahead_count =
                self.get_read_ahead_bytes() / front.blob().map_or(u64::MAX, get_load_bytes);
            level
                .head
                .get_near((read_ahead_count as usize).min(self.context.settings.page_entries) / 4)
        };
        self.may_read_ahead(front)
            || (level.requeued.is_empty()
                && get_sample_entry().is_some_and(|entry| self.may_read_ahead(entry))
                && state.loader != LoaderState::CaughtUp)
    }

    /// The page to read next. A level's head is never left empty, so that TTLs and length limits
    /// can act on it.
    #[inline]
    fn get_needed_page(&self) -> Option<&'a Page> {
        let mut levels =
            self.state.storage.levels.iter().rev().filter(|level| !level.pages.is_empty());
        let get_target_len =
            || if self.has_readers() { self.get_cache_share().page_entries } else { 1 };
        let is_short = |level: &&PriorityLevel| level.head.len() < get_target_len();
        levels.find(is_short).filter(|_| !self.is_paging_paused())?.pages.front()
    }

    /// How many entries of a page to keep. A full cache has no room for whole pages of many queues.
    fn get_page_in_count(&self) -> usize {
        match self.get_cache_share() {
            CacheShare { pressure: CachePressure::Normal, .. } => usize::MAX,
            CacheShare { page_entries, .. } if self.has_readers() => page_entries * 4,
            CacheShare { page_entries, .. } => page_entries.div_ceil(4),
        }
    }

    fn get_read_ahead_bytes(&self) -> u64 {
        let bytes_min = READ_AHEAD_BYTES_MIN.min(self.context.memory.get_output_bytes_max() as u64);
        (self.get_cache_share().memory_bytes / READ_AHEAD_DIVISOR).max(bytes_min)
    }

    #[inline]
    fn get_cache_share(&self) -> CacheShare {
        CacheShare::compute(self.context, self.config, self.state)
    }

    /// Plans a read of the bodies that forwarding or a reader needs next, or else of the next page.
    fn plan_read_ahead(&self) -> Option<LoadTask> {
        let (storage, mut count) = (&self.state.storage, 0);
        let mut blobs = Vec::new();
        let mut add_blobs = |entries: &mut dyn Iterator<Item = &Entry>| {
            let mut remaining_bytes = self.get_read_ahead_bytes();
            for (entry, examined_count) in entries.take(self.context.settings.page_entries).zip(1..)
            {
                blobs.extend(entry.get_unloaded_blob());
                count = count.max(examined_count);
                remaining_bytes =
                    remaining_bytes.saturating_sub(entry.blob().map_or(0, get_load_bytes));
                if remaining_bytes == 0 {
                    break;
                }
            }
        };
        add_blobs(&mut self.iter_forwardable());
        if self.has_readers() {
            let is_available =
                |entry: &&Entry| entry.message.is_some() || self.may_read_ahead(entry);
            add_blobs(&mut storage.iter_upcoming().take_while(is_available));
        }
        (!blobs.is_empty()).then_some(LoadTask::Messages(blobs, count)).or_else(|| {
            Some(LoadTask::PageIn(self.get_needed_page()?.clone(), self.get_page_in_count()))
        })
    }
}

/// Adds the queue to the load queue if it needs a disk read and has none outstanding.
#[inline]
pub(crate) fn request_load(guard: &mut QueueGuard<'_>) {
    if !guard.state.get_waiters.is_empty() {
        wake_get_waiters(guard);
    }
    if guard.state.loader == LoaderState::Loading {
        guard.context.load_queue.quarantine.end_if_empty(guard.queue, guard.state);
    } else if needs_load(guard) {
        let has_reader = LoadPlanner::new(guard).has_waiting_reader();
        let priority = if has_reader { LoadPriority::Reader } else { LoadPriority::Background };
        guard.state.loader = LoaderState::Loading;
        guard.context.load_queue.add_queue(guard.queue, priority);
    }
}

#[inline]
fn needs_load(guard: &mut QueueGuard<'_>) -> bool {
    !guard.state.storage.is_empty()
        && (LoadPlanner::new(guard).needs_bodies()
            || LoadPlanner::new(guard).get_needed_page().is_some()
            || needs_page_expiry(guard)
            || guard.needs_preload()
            || plan_large_message(guard).is_some()
            || plan_dead_letter_page(guard).is_some())
}

#[inline]
fn plan_large_message(guard: &mut QueueGuard<'_>) -> Option<LoadTask> {
    let blob = LoadPlanner::new(guard).get_large_front_blob()?;
    guard.request_admission().may_load(blob).then_some(LoadTask::LargeMessage(blob))
}

#[inline]
fn plan_dead_letter_page(guard: &QueueGuard<'_>) -> Option<LoadTask> {
    let schedule_page = LoadPlanner::new(guard).get_needed_dead_letter_page()?;
    guard.is_serving().then(|| LoadTask::SchedulePages(vec![schedule_page.clone()]))
}

#[inline]
fn needs_page_expiry(guard: &mut QueueGuard<'_>) -> bool {
    !LoadPlanner::new(guard).is_paging_paused()
        && guard.is_serving()
        && guard.state.storage.get_paged_deadline().is_some_and(|deadline| deadline <= guard.now())
}

fn plan_page_expiry(guard: &mut QueueGuard<'_>) -> Option<LoadTask> {
    let now = needs_page_expiry(guard).then(|| guard.now())?;
    guard.storage_mut().find_expired_page(now).cloned().map(LoadTask::RemoveExpired)
}

fn plan_preload(guard: &mut QueueGuard<'_>) -> Option<LoadTask> {
    let schedule_pages = guard.needs_preload().then(|| guard.find_schedule_pages_to_load())?;
    if !schedule_pages.is_empty() {
        return Some(LoadTask::SchedulePages(schedule_pages));
    }
    let read_ahead_bytes = LoadPlanner::new(guard).get_read_ahead_bytes();
    let (blobs, count) = guard.find_blobs_to_preload(read_ahead_bytes);
    (!blobs.is_empty()).then_some(LoadTask::Messages(blobs, count))
}

pub(super) fn plan_load(guard: &mut QueueGuard<'_>) -> Option<LoadTask> {
    let task = plan_large_message(guard)
        .or_else(|| LoadPlanner::new(guard).plan_read_ahead())
        .or_else(|| plan_dead_letter_page(guard))
        .or_else(|| plan_page_expiry(guard))
        .or_else(|| plan_preload(guard));
    if task.is_none() {
        finish_load(guard);
        guard.state.loader = LoaderState::CaughtUp;
    }
    task
}

pub(super) fn finish_load(guard: &mut QueueGuard<'_>) {
    guard.state.loader = LoaderState::Idle;
    guard.expire_entries();
}

/// Wakes the clients whose `get` can complete: the front entry has been loaded, or has been
/// removed.
fn wake_get_waiters(guard: &mut QueueGuard<'_>) {
    let is_loaded = guard.storage_mut().front().is_some_and(|entry| entry.message.is_some());
    let is_waiting = guard.state.admission.as_ref().is_some_and(|admission| admission.is_waiting());
    if guard.ready_count() == 0 || is_loaded && !is_waiting {
        guard.deferred.wakers.extend(guard.state.get_waiters.drain(..));
    }
}

pub(super) fn get_load_bytes(blob: BlobId) -> u64 {
    u64::from(blob.len) + size_of::<Entry>() as u64
}
