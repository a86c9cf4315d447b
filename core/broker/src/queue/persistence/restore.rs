//! Takes the snapshot of a queue for a checkpoint, and fills a queue at recovery.

use std::sync::Arc;

use trivium_store::Store;

use crate::context::BrokerContext;
use crate::queue::Queue;
use crate::queue::cache_share::CacheShare;
use crate::queue::guard::{DeferredWork, QueueGuard};
use crate::queue::idle::QueueState;
use crate::queue::storage::entry::Entry;
use crate::queue::storage::page::Page;
use crate::queue::storage::replay::{ReplayedQueue, keep_latest_delays};
use crate::queue::storage::snapshot::QueueSnapshot;

impl Queue {
    pub fn take_snapshot(&self, store: &Store) -> QueueSnapshot {
        let locked = self.locked.lock();
        let taken_at = store.append().sync_position();
        match &locked.state {
            QueueState::Active(state) => {
                QueueSnapshot { taken_at, ..state.storage.take_snapshot() }
            }
            QueueState::Idle { next_seq: next, .. } => {
                QueueSnapshot { taken_at, next_seqs: vec![*next], ..QueueSnapshot::default() }
            }
            QueueState::Deleted => QueueSnapshot { taken_at, ..QueueSnapshot::default() },
        }
    }

    /// Fills a new queue. Nothing expires or is dispatched until the queue is next locked.
    pub fn restore(self: &Arc<Self>, context: &BrokerContext, replayed: ReplayedQueue) {
        let (mut locked, deferred) = (self.locked.lock(), &mut DeferredWork::default());
        let Some(mut guard) = QueueGuard::new(self, &mut locked, context, deferred) else { return };
        restore_entries(&mut guard, replayed);
        guard.update_memory_usage();
        locked.state.compact_if_idle();
    }
}

fn restore_entries(guard: &mut QueueGuard<'_>, ReplayedQueue(mut snapshot): ReplayedQueue) {
    let cache_share @ CacheShare { page_entries, .. } = guard.get_cache_share();
    snapshot
        .next_seqs
        .iter()
        .for_each(|&next| guard.storage_mut().level_mut(next.priority()).next_seq = next);
    snapshot.entries.sort_unstable_by_key(|entry| entry.seq);
    keep_latest_delays(&mut snapshot.delays);
    let kind = guard.config.kind;
    let get_due_time =
        |entry: &Entry| match snapshot.delays.binary_search_by_key(&entry.seq, |key| key.seq) {
            Ok(index) => Some(snapshot.delays[index].due),
            Err(_) => kind.default_due_time(),
        };
    snapshot
        .schedule_pages
        .into_iter()
        .for_each(|schedule_page| guard.storage_mut().restore_schedule_page(schedule_page));
    let mut pages = snapshot.pages.into_iter().peekable();
    for entry in snapshot.entries.into_iter().map(Some).chain([None]) {
        let is_earlier =
            |page: &Page| entry.as_ref().is_none_or(|entry| page.seqs.start < entry.seq);
        while let Some(page) = pages.next_if(is_earlier) {
            guard.page_out(page.seqs.start.priority(), 1);
            guard.storage_mut().restore_page(page);
        }
        match entry {
            Some(entry @ Entry { dead_letter_reason: Some(_), .. }) => {
                guard.storage_mut().add_dead_letter(entry);
                guard.spill_schedule_excess();
            }
            Some(entry) if let Some(due) = get_due_time(&entry) => {
                guard.storage_mut().restore_scheduled(entry, due);
                guard.spill_schedule_excess();
            }
            Some(entry) => {
                let priority = entry.seq.priority();
                guard.storage_mut().push_back(entry, cache_share.get_head_len_max());
                guard.page_out(priority, page_entries);
            }
            None => {}
        }
    }
    guard.page_out_if_exhausted(cache_share);
}
