//! What a protocol needs to keep sessions that outlive their connections.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Waker;

use trivium_store::AtomicWriteGuard;

use super::Broker;
use crate::context::protocol_handler::ProtocolHandler;
use crate::context::session_store::SessionStore;
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::protocol::Protocol;
use crate::vhost::command::VhostCommand;

impl Broker {
    /// Returns the session store of the adapter that uses `namespace`.
    pub fn session_store(&self, namespace: &'static str) -> SessionStore<'_> {
        SessionStore { context: self.context(), namespace }
    }

    /// Begins an atomic write: everything flushed, declared and put until the guard is dropped
    /// survives a crash together or not at all. No sync can begin meanwhile, and a thread must not
    /// hold two guards or commit a transaction under one. Returns `None` in a cluster, where those
    /// writes go to different Raft groups.
    pub fn begin_atomic_write(&self) -> Option<AtomicWriteGuard<'_>> {
        (!self.is_clustered()).then(|| self.context().store.begin_atomic_write())
    }

    /// Runs `future` in an [atomic write](Broker::begin_atomic_write). On a single node it must not wait, or it
    /// would be split over several.
    pub async fn run_atomically<T>(&self, mut future: Pin<&mut impl Future<Output = T>>) -> T {
        poll_fn(|cx| {
            let _atomic_guard = self.begin_atomic_write();
            future.as_mut().poll(cx)
        })
        .await
    }

    /// Whether everything up to `commit_token` is durable.
    #[inline]
    pub fn is_done(&self, commit_token: CommitToken) -> bool {
        self.context().is_done(commit_token)
    }

    /// Requests a sync, and wakes `waker` once `commit_token` [is done](Broker::is_done).
    pub fn wake_when_done(&self, commit_token: CommitToken, waker: &Waker) {
        self.context().wake_when_done(commit_token, waker);
    }
}

impl Broker {
    /// Adds `reference` to `queue`, which the caller then declares. Neither name may contain a zero
    /// byte. No permission is checked.
    pub async fn add_queue_reference(
        &self,
        vhost: &str,
        queue: &str,
        reference: &str,
    ) -> Result<CommitToken> {
        self.update_queue_reference(vhost, queue, reference, true).await
    }

    /// Removes `reference` from `queue`, and deletes the queue if that was its last.
    pub async fn remove_queue_reference(
        &self,
        vhost: &str,
        queue: &str,
        reference: &str,
    ) -> Result<CommitToken> {
        self.update_queue_reference(vhost, queue, reference, false).await
    }

    /// Lists all references, each as its vhost, its queue and its name.
    pub fn list_queue_references(&self) -> Vec<[String; 3]> {
        let mut all = Vec::new();
        for vhost in self.list_vhosts() {
            let references = vhost.queue_references.list().into_iter();
            all.extend(
                references.map(|(queue, reference)| [vhost.name.to_string(), queue, reference]),
            );
        }
        all
    }

    /// Deletes `queue`, even if it is exclusive. No permission is checked.
    pub async fn drop_queue(&self, vhost: &str, queue: &str) -> Result<CommitToken> {
        let Some(vhost) = self.find_vhost(vhost) else { return Ok(CommitToken::DONE) };
        let Ok(queue) = vhost.find_queue(queue) else { return Ok(vhost.get_last_change_token()) };
        Ok(vhost.submit_command(VhostCommand::DeleteQueue(queue.id)).await?.commit_token)
    }

    async fn update_queue_reference(
        &self,
        vhost: &str,
        queue: &str,
        reference: &str,
        is_added: bool,
    ) -> Result<CommitToken> {
        let Some(vhost) = self.find_vhost(vhost) else { return Ok(CommitToken::DONE) };
        let command = VhostCommand::SetQueueReference {
            queue: queue.into(),
            reference: reference.into(),
            is_added,
        };
        Ok(vhost.submit_command(command).await?.commit_token)
    }
}

impl Broker {
    /// Enables `protocol` for the Admin API and for cluster-wide session handling.
    pub fn register_protocol(&self, protocol: Protocol, handler: impl ProtocolHandler + 'static) {
        self.context().protocol_handlers.insert(protocol, Arc::new(handler));
    }
}
