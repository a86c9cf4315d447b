//! Queues whose stored messages cannot be read.
//!
//! A quarantined queue stays `Loading`, so it requests no further load. It keeps its messages
//! and accepts new ones. The quarantine ends when it is purged or deleted, or the broker restarts.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use trivium_store as store;

use super::loader::LoaderState;
use crate::context::BrokerContext;
use crate::model::error::broker_error;
use crate::model::ids::Id;
use crate::queue::{ActiveState, Queue};
use crate::replication::GroupId;

/// Each quarantined queue, with its read error. Lock no queue while holding this lock.
#[derive(Default)]
pub(crate) struct Quarantine(Mutex<BTreeMap<Id, (Weak<Queue>, String)>>);

impl Quarantine {
    pub fn get_error(&self, queue: &Queue) -> Option<String> {
        self.0.lock().get(&queue.id).map(|(_, error)| error.clone())
    }

    pub fn list_queues(&self) -> Vec<(Arc<Queue>, String)> {
        let entries = Vec::from_iter(self.0.lock().values().cloned());
        let queues =
            entries.into_iter().filter_map(|(queue, error)| Some((queue.upgrade()?, error)));
        queues.filter(|(queue, _)| !queue.is_deleted()).collect()
    }

    /// Rejects a `get` from a quarantined queue, which would otherwise wait forever for a load.
    pub fn check_readable(&self, queue: &Queue) -> crate::model::error::Result<()> {
        self.get_error(queue).map_or(Ok(()), |error| {
            Err(broker_error!(PreconditionFailed, "queue '{}' is quarantined: {error}", queue.name))
        })
    }

    /// Ends the quarantine of `queue`, if it has one, once `state` has no entry left to load.
    #[inline]
    pub(super) fn end_if_empty(&self, queue: &Queue, state: &mut ActiveState) {
        if state.storage.get_backlog_count() == 0
            && state.forwarder.waiting.is_empty()
            && state.storage.dead_letters.is_none()
            && self.0.lock().remove(&queue.id).is_some()
        {
            state.loader = LoaderState::Idle;
        }
    }
}

impl Queue {
    /// Quarantines the queue if `error` is about unreadable data. Otherwise returns `error`.
    pub(super) fn handle_load_error(
        self: &Arc<Self>,
        context: &BrokerContext,
        error: store::Error,
    ) -> store::Result<()> {
        if !error.is_unreadable_data() {
            return Err(error);
        }
        let vhost = self.vhost.upgrade();
        let (vhost, queue) = (vhost.as_ref().map(|vhost| &*vhost.name), &*self.name);
        // Stopping the node makes a replica with an intact copy the leader.
        if self.has_other_replicas(context) {
            tracing::error!(
                vhost,
                queue,
                "this node's replica is unreadable, so the node stops; replace it by one with an \
                 empty data directory"
            );
            return Err(error);
        }
        tracing::error!(vhost, queue, "the queue is quarantined: {error}");
        self.with_lock(|guard| {
            let entry = (Arc::downgrade(self), error.to_string());
            context.load_queue.quarantine.0.lock().insert(self.id, entry);
            guard.deferred.wakers.extend(guard.state.get_waiters.drain(..));
        });
        Ok(())
    }

    fn has_other_replicas(&self, context: &BrokerContext) -> bool {
        let replication = context.replication.as_ref().filter(|_| self.is_durable());
        replication.and_then(|replication| replication.get_cluster_admin()).is_some_and(
            |cluster_admin| {
                cluster_admin.get_status().groups[GroupId::from_queue_id(self.id).index()]
                    .replicas
                    .len()
                    > 1
            },
        )
    }
}
