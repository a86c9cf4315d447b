//! Named references that keep a queue alive, such as the sessions of an MQTT shared subscription,
//! connected or not. The store has each under `m`, the vhost's name, the queue's name and its own,
//! separated by zero bytes.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use trivium_store::Store;

use super::{Vhost, build_key_prefix};
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::keyspace::KeyValueMap;

pub(super) const PREFIX: u8 = b'm';

pub(crate) struct QueueReferences {
    key_prefix: Vec<u8>,
    /// Pairs of a queue's name and a reference. Lock this before the bindings.
    pairs: Mutex<BTreeSet<(String, String)>>,
}

impl QueueReferences {
    pub(super) fn new(vhost_name: &str) -> Self {
        Self { key_prefix: build_key_prefix(PREFIX, vhost_name), pairs: Mutex::default() }
    }

    /// Returns each pair of a queue's name and a reference.
    pub fn list(&self) -> Vec<(String, String)> {
        self.pairs.lock().iter().cloned().collect()
    }

    /// Adds or removes a reference, and deletes `queue` from `vhost` if it has none left.
    pub(super) fn set(
        &self,
        vhost: &Vhost,
        queue: String,
        reference: String,
        is_added: bool,
    ) -> Result<CommitToken> {
        let (store, mut pairs) = (&vhost.context.store, self.pairs.lock());
        let (key, pair) = (self.build_key(&queue, &reference), (queue.clone(), reference));
        if is_added {
            vhost.check_not_deleted()?;
        }
        let is_changed = if is_added { pairs.insert(pair) } else { pairs.remove(&pair) };
        if is_changed {
            store.append().set(&key, is_added.then_some(&[]));
        }
        let first = pairs.range((queue.clone(), String::new())..).next();
        if first.is_none_or(|(other, _)| *other != queue)
            && !vhost.context.is_replacing_catalog()
            && let Ok(queue) = vhost.find_queue(&queue)
        {
            vhost.remove_queue(&queue);
        }
        Ok(store.append().sync_position().into())
    }

    pub(super) fn clear(&self, store: &Store) {
        for (queue, reference) in std::mem::take(&mut *self.pairs.lock()) {
            store.append().delete(&self.build_key(&queue, &reference));
        }
    }

    pub fn restore(&self, values: &KeyValueMap) {
        let pairs = values
            .scan_prefix(&self.key_prefix)
            .filter_map(|(key, _)| str::from_utf8(key).ok()?.split_once('\0'));
        self.pairs.lock().extend(pairs.map(|(queue, reference)| (queue.into(), reference.into())));
    }

    fn build_key(&self, queue: &str, reference: &str) -> Vec<u8> {
        [&self.key_prefix, queue.as_bytes(), &[0], reference.as_bytes()].concat()
    }
}
