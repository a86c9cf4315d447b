//! The key-value state that the broker keeps for each exchange, committed together with its
//! messages.
//!
//! For a durable exchange, the store key is `k`, the exchange's id and the key's digest. The stored
//! value is the key's serial number, its deadline, and then its value.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Buf;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use trivium_store::{Appender, Store};

use super::routes::KeyRequest;
use crate::model::clock::Timestamp;
use crate::model::ids::Id;
use crate::model::keyspace::KeyValueMap;

const PREFIX: u8 = b'k';

/// A collision-resistant digest that represents a key of any length.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Digest([u8; 16]);

impl Digest {
    pub fn from_key(key: &[u8]) -> Self {
        Self(*Sha256::digest(key).first_chunk().expect("a SHA-256 digest has 32 bytes"))
    }
}

/// One exchange's keys. Expired keys are never returned, and are removed when others are added.
#[derive(Default)]
pub(crate) struct ExchangeState {
    /// The id of a durable exchange, under which its keys are stored.
    stored_id: Option<Id>,
    entries: HashMap<Digest, StateEntry>,
    by_serial: BTreeMap<u64, Digest>,
    by_deadline: BTreeSet<(Timestamp, u64)>,
    /// How many messages were discarded because their key already existed.
    pub duplicates: u64,
    is_closed: bool,
}

struct StateEntry {
    serial: u64,
    deadline: Timestamp,
    value: Box<[u8]>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredKey {
    digest: Digest,
    deadline: Timestamp,
    pub value: Box<[u8]>,
}

impl ExchangeState {
    pub fn new(stored_id: Option<Id>) -> Self {
        Self { stored_id, ..Self::default() }
    }

    pub fn get(&self, digest: Digest, now: Timestamp) -> Option<&[u8]> {
        self.entries.get(&digest).filter(|entry| entry.deadline > now).map(|entry| &*entry.value)
    }

    pub fn len(&self, now: Timestamp) -> usize {
        self.entries.len() - self.by_deadline.range(..=(now, u64::MAX)).count()
    }

    /// Removes all keys and ignores later additions, because the exchange is deleted.
    pub fn close(&mut self, store: &Store) {
        self.replace(store, Vec::new());
        self.is_closed = true;
    }

    /// Returns a copy of each key, oldest first.
    pub fn list_keys(&self) -> Vec<StoredKey> {
        let to_stored_key = |&digest| {
            let StateEntry { deadline, value, .. } = &self.entries[&digest];
            StoredKey { digest, deadline: *deadline, value: value.clone() }
        };
        self.by_serial.values().map(to_stored_key).collect()
    }

    /// Replaces all keys with `new`.
    pub fn replace(&mut self, store: &Store, new: Vec<StoredKey>) {
        let old = std::mem::replace(
            self,
            Self { duplicates: self.duplicates, ..Self::new(self.stored_id) },
        );
        if let Some(id) = self.stored_id {
            for digest in old.by_serial.into_values() {
                store.append().delete(&build_store_key(id, digest));
            }
        }
        new.into_iter().for_each(|key| self.store(key, &mut store.append()));
    }

    pub fn add(&mut self, request: KeyRequest, now: Timestamp, log: &mut Appender<'_>) {
        if self.is_closed {
            return;
        }
        let KeyRequest { digest, value, keep, .. } = request;
        let deadline = keep.ttl_ms.map_or(Timestamp::NEVER, |ttl| now.after(ttl));
        self.store(StoredKey { digest, deadline, value }, log);
        while let Some(digest) = self.find_next_to_evict(now, keep.keys_max) {
            self.remove(digest);
            if let Some(id) = self.stored_id {
                log.delete(&build_store_key(id, digest));
            }
        }
    }

    fn store(&mut self, key: StoredKey, log: &mut Appender<'_>) {
        let StoredKey { digest, deadline, value } = key;
        let serial = self.by_serial.last_key_value().map_or(0, |(last, _)| last + 1);
        if let Some(id) = self.stored_id {
            let stored = [&serial.to_le_bytes(), &deadline.0.to_le_bytes(), &*value].concat();
            log.put(&build_store_key(id, digest), &stored);
        }
        self.insert(digest, StateEntry { serial, deadline, value });
    }

    fn find_next_to_evict(&self, now: Timestamp, keys_max: usize) -> Option<Digest> {
        match self.by_deadline.first() {
            Some((deadline, serial)) if *deadline <= now => self.by_serial.get(serial).copied(),
            _ => self.by_serial.values().next().copied().filter(|_| self.entries.len() > keys_max),
        }
    }

    fn insert(&mut self, digest: Digest, entry: StateEntry) {
        self.remove(digest);
        self.by_serial.insert(entry.serial, digest);
        if entry.deadline != Timestamp::NEVER {
            self.by_deadline.insert((entry.deadline, entry.serial));
        }
        self.entries.insert(digest, entry);
    }

    fn remove(&mut self, digest: Digest) {
        if let Some(old) = self.entries.remove(&digest) {
            self.by_serial.remove(&old.serial);
            self.by_deadline.remove(&(old.deadline, old.serial));
        }
    }
}

fn build_store_key(exchange: Id, digest: Digest) -> [u8; 25] {
    let mut key = [PREFIX; 25];
    key[1..9].copy_from_slice(&exchange.0.to_be_bytes());
    key[9..].copy_from_slice(&digest.0);
    key
}

/// Restores the stored keys of each exchange whose state `find_state` returns. Other keys remain from a
/// crash during a deletion, and are deleted before their exchange's id can be reused.
pub(crate) fn restore_keys<'a>(
    store: &Store,
    values: &KeyValueMap,
    find_state: impl Fn(Id) -> Option<&'a Mutex<ExchangeState>>,
) {
    for (mut key, mut value) in values.scan_prefix(&[PREFIX]) {
        let (Ok(id), Ok(digest)) = (key.try_get_u64().map(Id), key.try_into().map(Digest)) else {
            continue;
        };
        match (find_state(id), value.try_get_u64_le(), value.try_get_u64_le().map(Timestamp)) {
            (Some(state), Ok(serial), Ok(deadline)) => {
                state.lock().insert(digest, StateEntry { serial, deadline, value: value.into() });
            }
            _ => store.append().delete(&build_store_key(id, digest)),
        }
    }
}
