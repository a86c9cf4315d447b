//! Durable session state that protocol adapters keep for reconnecting clients, as opaque keys and
//! values.
//!
//! The store key is `c`, the adapter's namespace, a zero byte and the adapter's key. These values
//! share the log with messages and definitions, so one commit token covers all three.
//!
//! An adapter's key is a list of names separated by zero bytes, of which the second and third are a
//! vhost and a client id. A cluster stores each client's values together, and an adapter
//! [claims](SessionStore::claim) them before it changes any.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::BrokerContext;
use super::connection_info::ClientName;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::keyspace::KeyValueMap;
use crate::replication::sessions::{ClaimedSession, SessionKey, SessionLookup};

const PREFIX: u8 = b'c';

/// The session values recovered at startup, until their adapters take them.
#[derive(Default)]
pub(crate) struct RecoveredSessions(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

impl RecoveredSessions {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Retains the session values among the store's `values`.
    pub fn restore(&self, mut values: BTreeMap<Vec<u8>, Vec<u8>>) {
        values.retain(|key, _| key.first() == Some(&PREFIX));
        *self.0.lock() = values;
    }
}

/// Yields the values of all adapters, as `(namespace, key, value)`.
pub(crate) fn iter_session_values(
    values: &KeyValueMap,
) -> impl Iterator<Item = (&str, &[u8], &[u8])> {
    values.scan_prefix(&[PREFIX]).filter_map(|(key, value)| {
        let (namespace, key) = key.split_at(memchr::memchr(0, key)?);
        Some((str::from_utf8(namespace).ok()?, &key[1..], value))
    })
}

pub(crate) fn build_store_key(namespace: &str, key: &[u8]) -> Vec<u8> {
    [&[PREFIX], namespace.as_bytes(), &[0], key].concat()
}

/// One adapter's durable values. They are read only at startup, or in a cluster by a claim: the
/// adapter keeps its own in-memory representation.
#[derive(Clone, Copy)]
pub struct SessionStore<'a> {
    pub(crate) context: &'a BrokerContext,
    pub(crate) namespace: &'static str,
}

impl SessionStore<'_> {
    /// Sets `key` to `value`.
    pub fn put(self, key: &[u8], value: &[u8]) -> CommitToken {
        self.set(key, Some(value))
    }

    /// Deletes `key`, if it exists.
    pub fn delete(self, key: &[u8]) -> CommitToken {
        self.set(key, None)
    }

    /// Takes the keys and values recovered at startup, in key order. Later calls return nothing.
    pub fn take_recovered(self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let prefix = build_store_key(self.namespace, &[]);
        let mut recovered = self.context.recovered_sessions.0.lock();
        let entries = recovered.extract_if(.., |key, _| key.starts_with(&prefix));
        entries.map(|(key, value)| (key[prefix.len()..].to_vec(), value)).collect()
    }

    fn set(self, key: &[u8], value: Option<&[u8]>) -> CommitToken {
        if let Some(replication) = &self.context.replication {
            return replication.put_session_value(self.namespace, key, value);
        }
        let mut log = self.context.store.append();
        log.set(&build_store_key(self.namespace, key), value);
        log.sync_position().into()
    }
}

/// Cluster-only session ownership. `namespace` must equal `Protocol::name()`. On a single node, the
/// `async` methods return an empty result.
impl SessionStore<'_> {
    /// Returns the session values of the client `name`, whichever node owns them.
    pub async fn find_session(self, name: &ClientName) -> Result<SessionLookup> {
        let Some(replication) = &self.context.replication else { return Ok(Default::default()) };
        replication.find_session(self.build_session_key(name)).await
    }

    /// Whether the cluster confirms that this node owns the session `name`.
    pub async fn is_owner(self, name: &ClientName) -> bool {
        let Some(replication) = &self.context.replication else { return false };
        let incarnation = replication.incarnation();
        self.find_session(name).await.is_ok_and(|lookup| lookup.owner == Some(incarnation))
    }

    /// Lists the clients of `vhost` that have session values.
    pub async fn list_sessions(self, vhost: &str) -> Result<Vec<ClientName>> {
        let Some(replication) = &self.context.replication else { return Ok(Vec::new()) };
        replication.list_sessions(&self.build_session_key(&ClientName::new(vhost, ""))).await
    }

    /// Takes ownership of a client's session. On return, the previous owner has
    /// [evicted](crate::adapter::ProtocolHandler::evict) the client.
    pub async fn claim(self, name: &ClientName) -> Result<Option<ClaimedSession>> {
        let Some(replication) = &self.context.replication else { return Ok(None) };
        replication.claim_session(self.build_session_key(name)).await
    }

    /// Takes ownership of a session to [run its due tasks](crate::adapter::ProtocolHandler::run_due_tasks),
    /// unless a node already owns it.
    pub async fn claim_unowned(self, name: &ClientName) -> Result<Option<ClaimedSession>> {
        let Some(replication) = &self.context.replication else { return Ok(None) };
        replication.claim_unowned_session(self.build_session_key(name)).await
    }

    /// Sets `key` of the session `name` to `value`. Returns false if another node owns the session.
    pub async fn put_if_owner(self, name: &ClientName, key: &[u8], value: &[u8]) -> Result<bool> {
        let Some(replication) = &self.context.replication else { return Ok(false) };
        replication.put_session_value_if_owner(self.build_session_key(name), key, value).await
    }

    /// Releases ownership of a session. Some node runs its due tasks at `due`.
    pub fn release(self, name: &ClientName, due: Timestamp) {
        if let Some(replication) = self.context.replication.as_ref() {
            replication.release_session(self.build_session_key(name), due);
        }
    }

    fn build_session_key(self, name: &ClientName) -> SessionKey {
        SessionKey::new(self.namespace, name.vhost(), name.client_id())
    }
}
