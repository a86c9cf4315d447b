//! Reads a queue's snapshot for another node, and installs a received one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trivium_store::Result;

use crate::context::BrokerContext;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::queue::Queue;
use crate::queue::config::QueueConfig;
use crate::queue::guard::QueueGuard;
use crate::queue::persistence::loader::load_bodies;
use crate::queue::storage::QueueStorage;
use crate::queue::storage::entry::{Entry, Flags, Seq};
use crate::queue::storage::page::Page;
use crate::queue::storage::schedule::SchedulePage;
use crate::queue::storage::snapshot::QueueSnapshot;

/// An entry with its message, as sent to another node.
#[derive(Serialize, Deserialize)]
pub(crate) struct WireEntry {
    pub message: Message,
    pub seq: Seq,
    pub flags: Flags,
    pub deadline: Timestamp,
    pub requeue_count: u32,
    pub dead_letter_reason: Option<DiscardReason>,
    /// The due time of a scheduled entry.
    pub due: Option<Timestamp>,
}

impl WireEntry {
    pub(crate) fn into_entry(self) -> Entry {
        let Self { message, seq, flags, deadline, requeue_count, dead_letter_reason, .. } = self;
        let body_len = message.parts().body.len() as u32;
        let mut entry = Entry::new(Some(message), body_len, deadline, flags);
        (entry.seq, entry.requeue_count, entry.dead_letter_reason) =
            (seq, requeue_count, dead_letter_reason);
        entry
    }
}

/// Reads a snapshot's entries: the priority levels in order, then the schedule pages.
pub(crate) struct SnapshotReader {
    entries: VecDeque<Entry>,
    pages: VecDeque<Page>,
    schedule_pages: Vec<SchedulePage>,
    due_times: BTreeMap<Seq, Timestamp>,
    /// The remaining entries of the page that was read last.
    buffered: VecDeque<(Option<Timestamp>, Entry)>,
    next_seqs: Vec<Seq>,
}

impl SnapshotReader {
    pub fn new(
        QueueSnapshot {
            mut entries,
            pages,
            delays: due_times,
            schedule_pages,
            next_seqs: next,
            ..
        }: QueueSnapshot,
    ) -> Self {
        entries.sort_unstable_by_key(|entry| entry.seq);
        let due_times = due_times.into_iter().map(|key| (key.seq, key.due)).collect();
        let (entries, pages) = (entries.into(), pages.into());
        Self {
            entries,
            pages,
            schedule_pages,
            due_times,
            buffered: VecDeque::new(),
            next_seqs: next,
        }
    }

    /// Returns about `bytes` of entries, or none at the end. Blocks on disk I/O.
    pub fn read_entries(
        &mut self,
        context: &BrokerContext,
        mut bytes: u64,
    ) -> Result<Vec<WireEntry>> {
        let (mut unloaded, mut entries) = (Vec::new(), Vec::new());
        while bytes > 0
            && let Some((due, entry)) = self.next_entry(context)?
        {
            bytes = bytes.saturating_sub(entry.blob().map_or(0, |blob| blob.len.into()));
            unloaded.push((due, entry));
        }
        load_bodies(context, unloaded.into_iter(), |due, entry| {
            let Entry { message, seq, flags, deadline, requeue_count, dead_letter_reason, .. } =
                entry;
            let to_wire_entry = |message| WireEntry {
                message,
                seq,
                flags,
                deadline,
                requeue_count,
                dead_letter_reason,
                due,
            };
            entries.extend(message.map(to_wire_entry));
        })?;
        Ok(entries)
    }

    /// The first unused sequence number of each priority level.
    pub fn into_next_seqs(self) -> Vec<Seq> {
        self.next_seqs
    }

    fn next_entry(
        &mut self,
        context: &BrokerContext,
    ) -> Result<Option<(Option<Timestamp>, Entry)>> {
        while self.buffered.is_empty() {
            let resident = self.entries.front().map_or(Seq::NONE, |entry| entry.seq);
            if let Some(page) = self.pages.pop_front_if(|page| page.seqs.start < resident) {
                self.buffered = page.read_as(&context.store, |_, entry| (None, entry))?.into();
            } else if let Some(entry) = self.entries.pop_front() {
                return Ok(Some((self.due_times.remove(&entry.seq), entry)));
            } else if let Some(schedule_page) = self.schedule_pages.pop() {
                self.buffered = schedule_page
                    .page
                    .read_as(&context.store, |due, entry| (Some(due), entry))?
                    .into();
            } else {
                return Ok(None);
            }
        }
        Ok(self.buffered.pop_front())
    }
}

impl Queue {
    /// Creates an empty queue in which to assemble a snapshot of this one. It has no journal and no
    /// consumers.
    pub fn create_staging_queue(&self) -> Arc<Self> {
        let (config, creator) =
            (QueueConfig { kind: self.config().kind, ..QueueConfig::default() }, Id(u64::MAX));
        Self::new(
            self.id,
            &self.name,
            config.into(),
            creator,
            CommitToken::DONE,
            self.vhost.clone(),
        )
    }

    /// Frees all entries of a staging queue.
    pub fn clear_staging_queue(self: &Arc<Self>) {
        self.take_storage();
    }

    /// Replaces a follower's entries with those of `staging_queue`, or with none, and restarts its
    /// journal.
    pub fn replace_storage(self: &Arc<Self>, staging_queue: Option<&Arc<Self>>) {
        let mut storage = staging_queue.and_then(Self::take_storage).unwrap_or_default();
        storage.level_mut(0);
        self.with_lock(|guard| {
            let mut log = guard.context.store.append();
            log.restart_journal(self.id.0);
            let append = |commands: &[u8]| {
                log.write_journal(self.id.0, commands);
                Ok(())
            };
            storage.take_snapshot().encode(append).expect("appending does not fail");
            drop(log);
            // Dead letters from when this node led the queue may still be in flight.
            storage.take_in_flight_from(guard.storage_mut());
            *guard.storage_mut() = storage;
        });
    }

    fn take_storage(self: &Arc<Self>) -> Option<QueueStorage> {
        self.with_lock(|guard| std::mem::take(guard.storage_mut()))
    }
}

/// Adds the next entries of a [`SnapshotReader`] to a staging queue.
pub(crate) fn add_snapshot_entries(guard: &mut QueueGuard<'_>, entries: Vec<WireEntry>) {
    let page_entries = guard.get_cache_share().page_entries;
    for wire_entry in entries {
        let (due, mut entry) =
            (wire_entry.due.or(guard.config.kind.default_due_time()), wire_entry.into_entry());
        entry.evict_body(&guard.context.store);
        let (priority, seq) = (entry.seq.priority(), entry.seq);
        if entry.dead_letter_reason.is_some() {
            guard.storage_mut().add_dead_letter(entry);
            guard.spill_schedule_excess();
        } else if let Some(due) = due {
            guard.storage_mut().restore_scheduled(entry, due);
            guard.spill_schedule_excess();
        } else if seq < guard.storage_mut().level_mut(priority).next_seq {
            guard.storage_mut().reinsert(entry);
        } else {
            guard.storage_mut().level_mut(priority).next_seq = seq.next();
            guard.storage_mut().push_back(entry, page_entries);
            guard.page_out(priority, page_entries);
        }
    }
}

/// Sets the first unused sequence number of each priority level of a staging queue's `storage`.
pub(crate) fn finish_snapshot(storage: &mut QueueStorage, next_seqs: &[Seq]) {
    next_seqs.iter().for_each(|&next| storage.level_mut(next.priority()).next_seq = next);
}
