//! The session store: the only module that tests whether the broker is in a cluster.
//!
//! | | `Local` | `Replicated` |
//! |---|---|---|
//! | Sessions that have records | stored sessions | all sessions |
//! | Records are read | at startup | when a node claims the session |
//! | An offline session is | in memory, with a timer | only in its records |

use trivium_broker::cluster::{ClaimedSession, SessionLookup};
use trivium_broker::{Broker, CommitToken, Protocol, Result, Timestamp};

use crate::records::RecordKey;
use crate::session::{Name, Session};

/// Stores the [records](crate::records) of sessions, and tracks which node owns each session.
pub enum SessionStore {
    /// A single node, which owns every session.
    Local(Broker),
    /// A cluster, in which a node claims a session before it changes the session's records.
    Replicated(Broker),
}

/// Which component handles the will and the expiry of an offline session.
pub enum OfflineOwner {
    /// The registry keeps the entry and schedules a timer.
    Registry,
    /// The registry removes the entry, and the cluster selects a node at the deadline.
    Cluster,
}

impl SessionStore {
    pub fn new(broker: Broker) -> Self {
        if broker.is_clustered() { Self::Replicated(broker) } else { Self::Local(broker) }
    }

    /// Whether changes to sessions and queues wait for other nodes.
    #[inline]
    pub fn is_replicated(&self) -> bool {
        matches!(self, Self::Replicated(_))
    }

    #[inline]
    pub fn broker(&self) -> &Broker {
        let (Self::Local(broker) | Self::Replicated(broker)) = self;
        broker
    }

    pub fn put_record(&self, key: RecordKey<'_>, value: &[u8]) -> CommitToken {
        self.get_broker_store().put(key.encode().as_bytes(), value)
    }

    pub fn delete_record(&self, key: RecordKey<'_>) -> CommitToken {
        self.get_broker_store().delete(key.encode().as_bytes())
    }

    /// Whether `session` has records. In a cluster every session has them, so that another node can
    /// end the session if this one fails.
    pub fn has_records(&self, session: &Session) -> bool {
        match self {
            Self::Local(_) => session.is_stored,
            Self::Replicated(_) => true,
        }
    }

    /// Saves a connected `session` whose will was just removed, if its client may reconnect to
    /// another node before this one detaches the session.
    pub fn save_will_removal(&self, session: &Session) {
        match self {
            Self::Local(_) => {}
            Self::Replicated(_) => _ = session.save_connected(self),
        }
    }

    /// Returns whether this node may publish the will of `session`: not if another node has claimed that,
    /// and may have cancelled the will. Only a write proves that this node is still the owner.
    pub async fn may_publish_will(&self, session: &Session) -> bool {
        let Self::Replicated(_) = self else { return true };
        let (vhost, client_id) = session.name.split();
        let (key, record) =
            (RecordKey::Session { vhost, client_id }.encode(), session.encode(None));
        // If the outcome is unknown, the will's publish id still keeps it from being enqueued twice.
        self.get_broker_store()
            .put_if_owner(&session.name, key.as_bytes(), record.as_table().as_bytes())
            .await
            .unwrap_or(true)
    }

    /// Takes the records to recover at startup, in key order. Returns `None` in a cluster, which
    /// has no recovery at startup.
    pub fn take_recovered(&self) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        match self {
            Self::Local(_) => Some(self.get_broker_store().take_recovered()),
            Self::Replicated(_) => None,
        }
    }

    /// Lists the sessions of `vhost`. `list_in_memory` lists this node's sessions in all vhosts.
    pub async fn list_sessions(
        &self,
        vhost: &str,
        list_in_memory: impl FnOnce() -> Vec<Name>,
    ) -> Result<Vec<Name>> {
        match self {
            Self::Local(_) => {
                Ok(list_in_memory().into_iter().filter(|name| name.vhost() == vhost).collect())
            }
            Self::Replicated(_) => self.get_broker_store().list_sessions(vhost).await,
        }
    }

    /// Returns the records of the session `name` in a cluster, and no records on a single node.
    pub async fn find_session(&self, name: &Name) -> Result<SessionLookup> {
        self.get_broker_store().find_session(name).await
    }

    /// Claims the session `name` for this node. A single node already owns it, and returns `None`.
    pub async fn claim_session(&self, name: &Name) -> Result<Option<ClaimedSession>> {
        self.get_broker_store().claim(name).await
    }

    /// Whether the cluster confirms that this node owns the session `name`.
    pub async fn is_owner(&self, name: &Name) -> bool {
        self.get_broker_store().is_owner(name).await
    }

    /// Claims the session `name` for this node. Returns `None` if a node already owns it.
    pub async fn claim_unowned_session(&self, name: &Name) -> Result<Option<ClaimedSession>> {
        self.get_broker_store().claim_unowned(name).await
    }

    /// Releases the offline session `name`, whose will or expiry is due at `due_at`.
    pub fn release_offline_session(&self, name: &Name, due_at: Timestamp) -> OfflineOwner {
        match self {
            Self::Local(_) => OfflineOwner::Registry,
            Self::Replicated(_) => {
                self.get_broker_store().release(name, due_at);
                OfflineOwner::Cluster
            }
        }
    }

    /// Releases the session `name`, whose records have been deleted.
    pub fn release_ended_session(&self, name: &Name) {
        self.get_broker_store().release(name, Timestamp::NEVER);
    }

    fn get_broker_store(&self) -> trivium_broker::adapter::SessionStore<'_> {
        self.broker().session_store(Protocol::Mqtt.name())
    }
}
