//! Stored data that this node has found to be unreadable.

use super::Admin;
use super::queues::QueueView;
use crate::auth::user::Tag;
use crate::model::error::Result;

/// A queue that delivers nothing from disk, because some of its stored data cannot be read.
#[derive(Clone, Debug)]
pub struct QuarantinedQueue {
    /// The name of its vhost.
    pub vhost: String,
    /// The name of the queue, or of the exchange whose delayed messages it holds.
    pub name: String,
    /// The read error.
    pub error: String,
}

/// The unreadable data that a node has found since its start, and still stores.
#[derive(Clone, Debug)]
pub struct StorageErrors {
    /// The quarantined queues.
    pub queues: Vec<QuarantinedQueue>,
    /// The read errors for which compaction has skipped files.
    pub compaction_errors: Vec<String>,
}

impl QueueView {
    /// The read error for which this node has quarantined the queue, if it has.
    pub fn get_storage_error(&self) -> Option<String> {
        self.vhost.context.load_queue.quarantine.get_error(&self.queue)
    }
}

impl Admin {
    /// The unreadable data that this node has found, in all vhosts.
    pub fn get_storage_errors(&self) -> Result<StorageErrors> {
        self.require(Tag::Monitoring)?;
        let context = self.broker.context();
        let queues =
            context.load_queue.quarantine.list_queues().into_iter().filter_map(|(queue, error)| {
                let vhost = queue.vhost.upgrade()?.name.to_string();
                Some(QuarantinedQueue { vhost, name: queue.name.to_string(), error })
            });
        let compaction_errors = context.store.list_compaction_errors().into_iter().collect();
        Ok(StorageErrors { queues: queues.collect(), compaction_errors })
    }
}
