//! Callbacks from the broker into a protocol: address parsing and session management.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::connection_info::ClientName;
use super::tasks::BoxFuture;
use crate::model::error::{Result, broker_error};
use crate::model::protocol::Protocol;
use crate::vhost::retained::pattern::KeyPattern;

/// Where a message is published.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The exchange's name.
    pub exchange: String,
    /// The routing key.
    pub key: Vec<u8>,
    /// The delay with which the message is [published](crate::Client::publish_delayed), if any.
    pub delay_ms: Option<u64>,
}

/// A protocol's state for one client id, which may outlive a connection.
#[derive(Clone, Debug)]
pub struct Session {
    /// The session has a connection.
    pub is_connected: bool,
    /// The name of the queue for the session's messages, which may not exist.
    pub queue: String,
    /// How many seconds the session is kept without a connection; `None` for no limit.
    pub expiry_s: Option<u32>,
    /// Each filter, with its quality of service.
    pub subscriptions: Vec<(String, u8)>,
}

/// A protocol's interface to the Admin API and the cluster. Its methods check no permissions.
/// Those for the Admin API may block.
pub trait ProtocolHandler: Send + Sync {
    /// Returns the exchange and the key that `address` maps to.
    fn parse_address(&self, address: &str) -> Result<Address>;

    /// Returns the protocol's address for the key of a retained message, if there is one.
    fn format_address(&self, _key: &[u8]) -> Option<String> {
        None
    }

    /// Calls the callback with the pattern of the keys that `filter` matches.
    fn with_key_pattern(
        &self,
        filter: &str,
        _callback: &mut dyn FnMut(&KeyPattern<'_>),
    ) -> Result<()> {
        Err(broker_error!(PreconditionFailed, "'{filter}' is not a filter"))
    }

    /// Lists the client ids of a vhost's sessions, in unspecified order.
    fn list_session_ids(&self, _vhost: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns [`Session::queue`] for a client id, without looking up its session.
    fn get_session_queue_name(&self, _client_id: &str) -> Option<String> {
        None
    }

    /// Returns the session of a client id, if it exists.
    fn find_session(&self, _vhost: &str, _client_id: &str) -> Result<Option<Session>> {
        Ok(None)
    }

    /// Ends a session and its connection, if there is one.
    fn end_session(&self, _vhost: &str, _client_id: &str) -> Result<()> {
        Ok(())
    }

    /// Drops the protocol's state for a deleted vhost, before the vhost's name can be reused.
    fn remove_vhost(&self, _vhost: &str) {}

    /// In a cluster: disconnects a client whose session this node no longer owns, and stops storing
    /// its state. With `_unless_owned`, nothing changes if this node has claimed the session again.
    fn evict(&self, _client: ClientName, _unless_owned: bool) -> BoxFuture<()> {
        Box::pin(async {})
    }

    /// In a cluster: runs the due tasks, such as the will and expiry, of a session that no node
    /// owns.
    fn run_due_tasks(&self, _client: ClientName) -> BoxFuture<()> {
        Box::pin(async {})
    }
}

/// The handler of each enabled protocol.
#[derive(Default)]
pub(crate) struct ProtocolHandlers(RwLock<BTreeMap<Protocol, Arc<dyn ProtocolHandler>>>);

impl ProtocolHandlers {
    pub fn insert(&self, protocol: Protocol, handler: Arc<dyn ProtocolHandler>) {
        self.0.write().insert(protocol, handler);
    }

    pub fn get(&self, protocol: Protocol) -> Result<Arc<dyn ProtocolHandler>> {
        self.0.read().get(&protocol).cloned().ok_or_else(|| {
            broker_error!(NotFound, "protocol {} is not enabled on this broker", protocol.name())
        })
    }

    /// Removes every protocol's sessions in the deleted `vhost`.
    pub fn remove_sessions(&self, vhost: &str) {
        let handlers = Vec::from_iter(self.0.read().values().cloned());
        handlers.iter().for_each(|handler| handler.remove_vhost(vhost));
    }
}
