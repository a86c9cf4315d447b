//! Recognizes a publish that a client repeats through another node.
//!
//! An MQTT QoS 2 message and the record of its packet identifier go to different shards. If the
//! publisher's node fails between the two, the next node cannot know which queues have the message. So
//! such a publish has a [`PublishId`], and each owner keeps a *key* for each recent pair of id and queue.
//!
//! Only a node's last publishes can lack their record, so the history keeps the last keys of each
//! incarnation. The store has a shard's keys under `e`, the shard, the incarnation and a chunk number.

use std::collections::{BTreeMap, VecDeque};

use bytes::Buf;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use trivium_store::Store;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::GroupId;
use super::forward::{EnqueueRequest, RejectedMessage};
use super::state::ReplicationState;
use crate::model::ids::{Id, Incarnation};
use crate::model::keyspace::KeyValueMap;

const STORE_PREFIX: u8 = b'e';

/// The last chunk is rewritten for each command, so it is small.
const KEYS_PER_CHUNK: usize = 32;

/// A shard keeps this many chunks per incarnation: the keys of its last 16,384 enqueues with a publish id.
const CHUNKS_MAX: usize = 512;

/// How many ended incarnations keep their keys.
const ENDED_INCARNATIONS_MAX: usize = 8;

/// Identifies one message of one publisher, and is the same each time that the message is sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PublishId(u64);

impl PublishId {
    /// Derives an id from `parts`, which together must differ for different messages.
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        Self(parts.iter().fold(0, |seed, part| xxh3_64_with_seed(part, seed)))
    }

    /// Stored data depends on the hash function.
    fn to_key(self, queue: Id) -> u64 {
        xxh3_64([self.0.to_le_bytes(), queue.0.to_le_bytes()].as_flattened())
    }
}

/// Keys of publishes that went through the node with incarnation `origin`, oldest first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PublishKeys {
    origin: Incarnation,
    keys: Vec<u64>,
}

/// The keys of an [`EnqueueRequest`], each with its message's index and its queue.
pub(crate) struct NewKeys {
    origin: Incarnation,
    keys: Vec<((u32, Id), u64)>,
}

#[derive(Default)]
pub(crate) struct PublishHistory {
    /// Each incarnation's chunks with their numbers, oldest first.
    chunks: BTreeMap<Incarnation, VecDeque<(u64, Vec<u64>)>>,
    keys: HashSet<u64>,
}

impl PublishKeys {
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.keys.iter().copied()
    }

    pub fn payload_bytes(&self) -> usize {
        size_of_val(&*self.keys)
    }
}

impl NewKeys {
    /// Returns the keys of the enqueues that were not `rejected`, if there are any.
    pub fn exclude_rejected(self, rejected: &[RejectedMessage]) -> Option<PublishKeys> {
        let rejected = rejected.iter().take_while(|_| !self.keys.is_empty());
        let rejected = HashSet::from_iter(rejected.map(|message| (message.index, message.queue)));
        let accepted = self.keys.iter().filter(|(enqueue, _)| !rejected.contains(enqueue));
        let keys = Vec::from_iter(accepted.map(|&(_, key)| key));
        (!keys.is_empty()).then_some(PublishKeys { origin: self.origin, keys })
    }
}

impl PublishHistory {
    /// Returns all keys, for a snapshot.
    pub fn list_keys(&self) -> impl Iterator<Item = PublishKeys> {
        self.chunks.iter().map(|(&origin, chunks)| PublishKeys {
            origin,
            keys: chunks.iter().flat_map(|(_, keys)| keys).copied().collect(),
        })
    }

    /// Removes the oldest chunks of `origin` until it has `kept_count`.
    fn trim(&mut self, store: HistoryStore<'_>, origin: Incarnation, kept_count: usize) {
        let Some(chunks) = self.chunks.get_mut(&origin) else { return };
        for (number, keys) in chunks.drain(..chunks.len().saturating_sub(kept_count)) {
            keys.iter().for_each(|key| _ = self.keys.remove(key));
            store.set_chunk(origin, number, None);
        }
        if chunks.is_empty() {
            self.chunks.remove(&origin);
        }
    }
}

/// Where the history of `group` is stored. That of a node's transient queues is not.
#[derive(Clone, Copy)]
struct HistoryStore<'a> {
    store: &'a Store,
    group: GroupId,
}

impl HistoryStore<'_> {
    fn set_chunk(self, origin: Incarnation, number: u64, keys: Option<&[u64]>) {
        if self.group != GroupId::CATALOG {
            let prefix = [STORE_PREFIX, self.group.into()];
            let store_key = [&prefix[..], &origin.0.to_be_bytes(), &number.to_be_bytes()].concat();
            let value =
                keys.map(|keys| Vec::from_iter(keys.iter().flat_map(|key| key.to_be_bytes())));
            self.store.append().set(&store_key, value.as_deref());
        }
    }
}

/// In these methods the catalog's `group` stands for this node's transient queues.
impl ReplicationState {
    /// Removes from `request` the enqueues that `group` has made before, or whose keys are in
    /// `unapplied_keys`. Returns the keys of the others.
    pub fn remove_repeated_enqueues(
        &self,
        group: GroupId,
        request: &mut EnqueueRequest,
        unapplied_keys: &HashSet<u64>,
    ) -> NewKeys {
        let mut new_keys = NewKeys { origin: request.origin, keys: Vec::new() };
        if request.publish_ids.is_empty() {
            return new_keys;
        }
        let history = self.shard(group).publish_history.lock();
        for enqueue in &mut request.queues {
            let mut due_times = std::mem::take(&mut enqueue.due_times).into_iter();
            enqueue.message_refs.retain(|message_ref| {
                let due_time = due_times.next();
                if let Some(id) = request.publish_ids.get(&message_ref.index) {
                    let key = id.to_key(enqueue.queue);
                    if history.keys.contains(&key) || unapplied_keys.contains(&key) {
                        return false;
                    }
                    new_keys.keys.push(((message_ref.index, enqueue.queue), key));
                }
                enqueue.due_times.extend(due_time);
                true
            });
        }
        new_keys
    }

    pub fn record_publish_keys(&self, store: &Store, group: GroupId, new: &PublishKeys) {
        let store = HistoryStore { store, group };
        let history = &mut *self.shard(group).publish_history.lock();
        let (chunks, mut remaining) =
            (history.chunks.entry(new.origin).or_default(), &new.keys[..]);
        while !remaining.is_empty() {
            let last = chunks.pop_back().unwrap_or_default();
            let (number, mut keys) = if last.1.len() < KEYS_PER_CHUNK {
                last
            } else {
                let next_number = last.0 + 1;
                chunks.push_back(last);
                (next_number, Vec::new())
            };
            let added_count = remaining.len().min(KEYS_PER_CHUNK - keys.len());
            keys.extend(remaining.split_off(..added_count).unwrap_or_default());
            store.set_chunk(new.origin, number, Some(&keys));
            chunks.push_back((number, keys));
        }
        history.keys.extend(new.iter());
        history.trim(store, new.origin, CHUNKS_MAX);
        let ended =
            history.chunks.keys().rev().filter(|&&origin| !self.is_incarnation_active(origin));
        for origin in Vec::from_iter(ended.skip(ENDED_INCARNATIONS_MAX).copied()) {
            history.trim(store, origin, 0);
        }
    }

    /// Replaces the history of `group` with that of a snapshot.
    pub fn replace_publish_history(&self, store: &Store, group: GroupId, new: &[PublishKeys]) {
        let mut history = self.shard(group).publish_history.lock();
        for origin in Vec::from_iter(history.chunks.keys().copied()) {
            history.trim(HistoryStore { store, group }, origin, 0);
        }
        drop(history);
        new.iter().for_each(|keys| self.record_publish_keys(store, group, keys));
    }

    pub fn restore_publish_histories(&self, values: &KeyValueMap) {
        for group in GroupId::iter_shards() {
            let history = &mut *self.shard(group).publish_history.lock();
            for (mut key, mut value) in values.scan_prefix(&[STORE_PREFIX, group.into()]) {
                if let (Ok(origin), Ok(number)) = (key.try_get_u32(), key.try_get_u64()) {
                    let keys = Vec::from_iter(std::iter::from_fn(|| value.try_get_u64().ok()));
                    history.keys.extend(&keys);
                    history
                        .chunks
                        .entry(Incarnation(origin))
                        .or_default()
                        .push_back((number, keys));
                }
            }
        }
    }
}
