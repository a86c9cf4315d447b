//! Streams a group's snapshot, in chunks, to a replica that is too far behind for the Raft log.
//!
//! The receiver builds staging queues, which page to disk like any other, and installs them in one
//! step. So neither side holds a backlog in memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use trivium_store as store;

use super::ReplicaHandle;
use crate::exchange::state::StoredKey;
use crate::model::ids::Id;
use crate::model::keyspace::KeyValueMap;
use crate::queue::Queue;
use crate::replication::GroupId;
use crate::replication::messages::{SnapshotChunk, SnapshotItem};
use crate::replication::publish_history::PublishKeys;
use crate::replication::queue::snapshot::{SnapshotReader, add_snapshot_entries, finish_snapshot};
use crate::replication::sessions::SessionRecords;
use crate::vhost::Vhost;
use crate::vhost::retained::transfer::StagedRetained;

/// Small enough to delay no heartbeat on the same connection, and large enough to saturate it.
const CHUNK_BYTES_TARGET: usize = 1 << 20;

/// The size of an item, excluding its values or messages.
const ITEM_OVERHEAD_BYTES: usize = 64;

/// A group's state at one moment, being sent.
pub struct SnapshotSender {
    broker_handle: ReplicaHandle,
    items: VecDeque<SnapshotItem>,
    queues: VecDeque<(Id, SnapshotReader)>,
    /// The vhosts whose retained messages remain to be sent, each with the next key.
    retained_cursors: Vec<(Arc<Vhost>, Vec<u8>)>,
    _snapshot_guard: Arc<()>,
}

/// A group's state, being received. With no chunks it is the state of an empty group.
pub struct SnapshotReceiver {
    broker_handle: ReplicaHandle,
    group: GroupId,
    values: BTreeMap<Vec<u8>, Vec<u8>>,
    staging_queues: BTreeMap<Id, Arc<Queue>>,
    keys: BTreeMap<Id, Vec<StoredKey>>,
    sessions: SessionRecords,
    publish_keys: Vec<PublishKeys>,
    /// By vhost.
    retained: BTreeMap<String, StagedRetained>,
    _snapshot_guard: Arc<()>,
}

impl ReplicaHandle {
    /// Takes a snapshot of `group`, to which nothing may be applied during the call. Blocks on disk
    /// I/O.
    pub fn create_snapshot_sender(&self, group: GroupId) -> store::Result<SnapshotSender> {
        let (replication, (items, queues, retained_cursors)) =
            (self.replication(), Default::default());
        let mut sender = SnapshotSender {
            broker_handle: self.clone(),
            items,
            queues,
            retained_cursors,
            _snapshot_guard: replication.snapshot_guards.clone(),
        };
        if group == GroupId::CATALOG {
            let values = self.read_catalog()?.0.into_iter();
            sender
                .items
                .extend(values.map(|(key, value)| SnapshotItem::Value(key.into(), value.into())));
            let vhosts = self.broker().list_vhosts().into_iter();
            sender.retained_cursors.extend(vhosts.map(|vhost| (vhost, Vec::new())));
            return Ok(sender);
        }
        self.apply_deferred_updates(group)?;
        for queue in replication.list_queues(group) {
            // Exchange state is stored before its message leaves the delay queue, so it is read
            // after the queue.
            sender
                .queues
                .push_back((queue.id, SnapshotReader::new(queue.take_snapshot(self.store()))));
            if let Some(exchange) =
                queue.vhost.upgrade().and_then(|vhost| vhost.find_exchange_by_id(queue.id))
            {
                let keys = exchange.state.lock().list_keys();
                sender.items.extend(keys.into_iter().map(|key| SnapshotItem::Key(queue.id, key)));
            }
        }
        let sessions = replication.shard(group).sessions.lock().clone().into_iter();
        sender.items.extend(
            sessions.map(|(session_key, session)| SnapshotItem::Session(session_key, session)),
        );
        let publish_history = replication.shard(group).publish_history.lock();
        sender.items.extend(publish_history.list_keys().map(SnapshotItem::PublishKeys));
        Ok(sender)
    }

    /// Starts receiving a snapshot of `group`. This node's catalog must be as recent as the
    /// sender's.
    pub fn create_snapshot_receiver(&self, group: GroupId) -> SnapshotReceiver {
        let (values, staging_queues, keys, sessions, publish_keys, retained) = Default::default();
        let _snapshot_guard = self.replication().snapshot_guards.clone();
        SnapshotReceiver {
            broker_handle: self.clone(),
            group,
            values,
            staging_queues,
            keys,
            sessions,
            publish_keys,
            retained,
            _snapshot_guard,
        }
    }
}

impl SnapshotSender {
    /// Returns the next chunk, or `None` after the last. Blocks on disk I/O.
    pub fn next_chunk(&mut self) -> store::Result<Option<SnapshotChunk>> {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while bytes < CHUNK_BYTES_TARGET
            && let Some(item) = self.next_item()?
        {
            bytes += ITEM_OVERHEAD_BYTES
                + match &item {
                    SnapshotItem::Value(key, value) => key.len() + value.len(),
                    SnapshotItem::Entries(_, entries) => {
                        entries.iter().map(|entry| entry.message.memory_bytes() as usize).sum()
                    }
                    SnapshotItem::NextSeqs(..) => 0,
                    SnapshotItem::PublishKeys(keys) => keys.payload_bytes(),
                    SnapshotItem::Key(_, key) => key.value.len(),
                    SnapshotItem::Session(_, session) => session.payload_bytes(),
                    SnapshotItem::Retained(_, part) => {
                        part.iter().map(|(message, _)| message.memory_bytes() as usize).sum()
                    }
                };
            chunk.push(item);
        }
        Ok((!chunk.is_empty()).then_some(SnapshotChunk(chunk)))
    }

    fn next_item(&mut self) -> store::Result<Option<SnapshotItem>> {
        if let Some((vhost, start)) = self.retained_cursors.pop() {
            let (part, next_key) = vhost.retained.read_part(&start, CHUNK_BYTES_TARGET)?;
            let item = SnapshotItem::Retained(vhost.name.to_string(), part);
            self.retained_cursors.extend(next_key.map(|key| (vhost, key)));
            return Ok(Some(item));
        }
        let Some((id, reader)) = self.queues.front_mut() else {
            return Ok(self.items.pop_front());
        };
        let entries = reader
            .read_entries(self.broker_handle.broker().context(), CHUNK_BYTES_TARGET as u64)?;
        if !entries.is_empty() {
            return Ok(Some(SnapshotItem::Entries(*id, entries)));
        }
        Ok(self
            .queues
            .pop_front()
            .map(|(id, reader)| SnapshotItem::NextSeqs(id, reader.into_next_seqs())))
    }
}

impl SnapshotReceiver {
    /// Adds the next chunk.
    pub fn add_chunk(&mut self, SnapshotChunk(items): SnapshotChunk) {
        for item in items {
            match item {
                SnapshotItem::Value(key, value) => {
                    self.values.insert(key.into(), Bytes::into(value));
                }
                SnapshotItem::Entries(id, entries) => {
                    self.get_staging_queue(id).and_then(|staging_queue| {
                        staging_queue.with_lock(|guard| add_snapshot_entries(guard, entries))
                    });
                }
                SnapshotItem::NextSeqs(id, next) => {
                    self.get_staging_queue(id).and_then(|staging_queue| {
                        staging_queue.with_lock(|guard| finish_snapshot(guard.storage_mut(), &next))
                    });
                }
                SnapshotItem::Retained(vhost, part) => self
                    .retained
                    .entry(vhost)
                    .or_default()
                    .add_part(self.broker_handle.store(), part),
                SnapshotItem::PublishKeys(keys) => self.publish_keys.push(keys),
                SnapshotItem::Key(id, key) => self.keys.entry(id).or_default().push(key),
                SnapshotItem::Session(session_key, session) => {
                    drop(self.sessions.insert(session_key, session))
                }
            }
        }
    }

    /// Replaces this node's state of the group, which it must not be leading. `record_applied` runs
    /// in the same atomic write. Blocks on disk I/O.
    pub fn install(mut self, record_applied: impl FnOnce()) -> store::Result<()> {
        let (broker_handle, replication) = (&self.broker_handle, self.broker_handle.replication());
        let old =
            (self.group == GroupId::CATALOG).then(|| broker_handle.read_catalog()).transpose()?;
        let _atomic_guard = broker_handle.store().begin_atomic_write();
        if let Some(old) = old {
            broker_handle.replace_catalog(&old, &KeyValueMap(std::mem::take(&mut self.values)));
            for vhost in broker_handle.broker().list_vhosts() {
                vhost
                    .retained
                    .replace(&vhost, self.retained.remove(&*vhost.name).unwrap_or_default());
            }
        } else {
            for queue in replication.list_queues(self.group) {
                queue.replace_storage(self.staging_queues.remove(&queue.id).as_ref());
                if let Some(vhost) = queue.vhost.upgrade()
                    && let Some(exchange) = vhost.find_exchange_by_id(queue.id)
                {
                    let keys = self.keys.remove(&queue.id).unwrap_or_default();
                    exchange.state.lock().replace(&vhost.context.store, keys);
                }
            }
            replication.replace_publish_history(
                broker_handle.store(),
                self.group,
                &self.publish_keys,
            );
            replication.replace_sessions(
                broker_handle.store(),
                self.group,
                std::mem::take(&mut self.sessions),
            );
        }
        record_applied();
        Ok(())
    }

    fn get_staging_queue(&mut self, id: Id) -> Option<&Arc<Queue>> {
        let queue = self.broker_handle.replication().find_queue(id)?;
        Some(self.staging_queues.entry(id).or_insert_with(|| queue.create_staging_queue()))
    }
}

impl Drop for SnapshotReceiver {
    fn drop(&mut self) {
        self.staging_queues.values().for_each(|staging_queue| staging_queue.clear_staging_queue());
    }
}
