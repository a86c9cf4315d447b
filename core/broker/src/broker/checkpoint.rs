//! Checkpoints the contents of every queue, and frees the log before the checkpoint.

use std::time::{Duration, Instant};

use trivium_store::Result;

use super::Broker;
use crate::context::BrokerContext;
use crate::context::alarms::Alarm;
use crate::queue::storage::blob_references::BlobReferences;
use crate::replication::state::ReplicationState;
use crate::vhost::retained;

/// The cost of a checkpoint, for scheduling the next.
pub struct CheckpointStats {
    pub(crate) size_bytes: u64,
    pub(crate) save_time: Duration,
    /// Another checkpoint may free space even if nothing is appended first.
    pub(crate) may_free_more: bool,
}

pub(crate) struct SavedCheckpoint {
    size_bytes: u64,
    pub references: BlobReferences,
    /// A snapshot transfer to or from another node was in progress, and `references` may not include
    /// its blobs.
    may_miss_blobs: bool,
}

impl Broker {
    /// Writes a checkpoint, and then collects garbage.
    pub fn checkpoint(&self) -> Result<CheckpointStats> {
        let BrokerContext { store, chain_usage, alarms, settings, .. } = self.context();
        let (start, is_space_low) = (Instant::now(), alarms.is_on(Alarm::Disk));
        store.set_space_low(is_space_low);
        let SavedCheckpoint { size_bytes, references, may_miss_blobs } = self.write_checkpoint()?;
        let save_time = start.elapsed();
        if may_miss_blobs {
            return Ok(CheckpointStats { size_bytes, save_time, may_free_more: true });
        }
        let usage = references.estimate_usage(store, chain_usage, is_space_low)?;
        let known_errors = store.list_compaction_errors();
        let is_finished = store
            .collect_garbage(&usage, references.create_live_marker(store, settings.cache_bytes))?;
        for error in store.list_compaction_errors().difference(&known_errors) {
            tracing::error!("compaction skips a file with unreadable data: {error}");
        }
        let may_free_more = !is_finished || references.has_transient;
        Ok(CheckpointStats { size_bytes, save_time, may_free_more })
    }

    /// Writes a checkpoint without collecting garbage.
    pub(crate) fn write_checkpoint(&self) -> Result<SavedCheckpoint> {
        let store = &self.context().store;
        let mut checkpoint = store.begin_checkpoint()?;
        self.context().chain_usage.begin_checkpoint();
        let replication = self.context().replication.as_deref();
        let has_transfer = || replication.is_some_and(ReplicationState::has_snapshot_in_progress);
        let had_transfer = has_transfer();
        let mut references = BlobReferences::default();
        for raft_log in replication.iter().flat_map(|replication| &replication.raft_logs) {
            references.add_blobs(raft_log.save(store, &mut checkpoint)?);
        }
        let mut queues = self.list_queues_and_delay_queues();
        queues.sort_unstable_by_key(|queue| queue.id);
        for queue in queues {
            let snapshot = queue.take_snapshot(store);
            if queue.is_durable() {
                snapshot.encode(|bytes| {
                    checkpoint.add_snapshot(queue.id.0, snapshot.taken_at, bytes)
                })?;
            }
            references.add_queue(&snapshot);
        }
        let list_vhosts = || self.list_vhosts();
        references.add_blobs(retained::journal::save_snapshot(
            store,
            &mut checkpoint,
            list_vhosts,
        )?);
        let may_miss_blobs = had_transfer || has_transfer();
        Ok(SavedCheckpoint { size_bytes: checkpoint.finish()?, references, may_miss_blobs })
    }
}
