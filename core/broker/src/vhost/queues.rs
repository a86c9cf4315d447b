//! Declaring and deleting queues.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::bindings::BindingTarget;
use super::{Vhost, check_name};
use crate::model::arguments::{QUEUE_TYPE, check_arguments, list_compared_arguments};
use crate::model::commit_token::CommitToken;
use crate::model::error::{Result, broker_error};
use crate::model::ids::Id;
use crate::model::message::table::{TableBuf, Value};
use crate::queue::guard::{DeferredWork, QueueGuard};
use crate::queue::{Queue, QueueOptions};

/// A queue that is hashed by its name, so that the set needs no second copy of the name.
pub(super) struct QueueByName(pub Arc<Queue>);

impl Borrow<str> for QueueByName {
    fn borrow(&self) -> &str {
        &self.0.name
    }
}

impl Hash for QueueByName {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.name.hash(hasher);
    }
}

impl PartialEq for QueueByName {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl Eq for QueueByName {}

impl Vhost {
    #[inline]
    pub fn find_queue(&self, name: &str) -> Result<Arc<Queue>> {
        self.queues
            .get(name)
            .map(|found| found.0.clone())
            .ok_or_else(|| self.build_not_found_error("queue", name))
    }

    /// Returns the queue `name`, unless it is exclusive to a client other than `client`.
    pub fn find_queue_for_client(&self, name: &str, client: Id) -> Result<Arc<Queue>> {
        let queue = self.find_queue(name)?;
        if queue.get_exclusive_client().is_some_and(|owner| owner != client) {
            return Err(self.build_locked_error(name));
        }
        Ok(queue)
    }

    #[inline]
    pub fn find_queue_by_id(&self, id: Id) -> Option<Arc<Queue>> {
        match &*self.targets.get(&id)? {
            BindingTarget::Queue(queue) => Some(queue.clone()),
            BindingTarget::Exchange(_) => None,
        }
    }

    /// The memory that the queues would need if all had a backlog.
    pub fn get_projected_backlog_bytes(&self) -> u64 {
        self.projected_backlog_bytes.load(Relaxed)
    }

    pub fn list_queues(&self) -> Vec<Arc<Queue>> {
        self.queues.iter().map(|queue| queue.0.clone()).collect()
    }

    /// Returns the queue `name` if it has equivalent `options`, or else creates it; and whether it
    /// is new.
    pub fn declare_queue(
        &self,
        name: &str,
        is_server_named: bool,
        mut options: QueueOptions,
        client: Id,
        author: Option<TableBuf>,
    ) -> Result<(Arc<Queue>, bool)> {
        // Some RabbitMQ releases export this value for a queue that was declared without a type.
        if options.arguments.as_table().get(QUEUE_TYPE) == Some("undefined".into()) {
            options.arguments = options.arguments.as_table().without(&[QUEUE_TYPE]);
        }
        let _bindings_guard = self.bindings.lock();
        if self.context.replication.as_ref().is_some_and(|replication| {
            !options.is_stored() && !replication.is_incarnation_active(client.incarnation())
        }) {
            return Err(broker_error!(NotAllowed, "this node has been cut off from its cluster"));
        }
        if is_server_named {
            return Ok((self.add_queue(None, name, options, client, author)?, true));
        }
        let existing = self.find_queue(name);
        let may_be_quorum = existing.as_ref().map_or(true, |queue| queue.options.is_quorum());
        let options = if may_be_quorum { self.with_default_type(options) } else { options };
        let Ok(existing) = existing else {
            check_name("queue", name)?;
            return Ok((self.add_queue(None, name, options, client, author)?, true));
        };
        if existing.get_exclusive_client() != options.exclusive.then_some(client) {
            return Err(self.build_locked_error(name));
        }
        self.check_options(name, &options)?;
        fn list_settings(
            options: &QueueOptions,
            is_quorum: bool,
        ) -> impl Iterator<Item = (&'static str, Option<Value<'_>>)> {
            let flags = [("durable", options.is_stored()), ("auto_delete", options.auto_delete)];
            let flags = flags.into_iter().map(|(name, flag)| (name, Some(flag.into())));
            flags.chain(list_compared_arguments(options.arguments.as_table(), is_quorum))
        }
        let is_quorum = existing.options.is_quorum();
        let pairs =
            list_settings(&options, is_quorum).zip(list_settings(&existing.options, is_quorum));
        self.check_equivalent(
            "queue",
            name,
            pairs.map(|((setting, new), (_, old))| (setting, new, old)),
        )?;
        Ok((existing, false))
    }

    /// Deletes `queue` on this node if `predicate`, which runs under the queue's lock, holds.
    pub fn delete_local_queue_if(
        &self,
        queue: &Arc<Queue>,
        predicate: impl FnOnce(&mut QueueGuard<'_>) -> bool,
    ) {
        let mut deferred = DeferredWork::default();
        let mut bindings = self.bindings.lock();
        let is_deleted = queue.with_lock_deferred(&self.context, &mut deferred, |guard| {
            if !predicate(guard) {
                return false;
            }
            // Under the queue's lock, or a checkpoint could find it empty and still declared.
            if self.context.should_store(queue.is_durable()) {
                self.delete_definition(&mut bindings, queue.id);
            }
            guard.delete();
            true
        }) == Some(true);
        if is_deleted {
            if let Some(replication) = &self.context.replication {
                replication.unregister_queue(queue);
            }
            self.queues.remove(&*queue.name);
            let backlog_bytes = queue.config().estimate_backlog_bytes();
            self.projected_backlog_bytes.fetch_sub(backlog_bytes, Relaxed);
            self.context.memory.record_deleted_queue(backlog_bytes);
            self.targets.remove(&queue.id);
            self.remove_bindings_of(&mut bindings, BindingTarget::Queue(queue.clone()));
        }
        drop(bindings);
        deferred.run(self);
        if is_deleted {
            self.queue_authors.remove(&queue.id);
        }
    }

    pub fn remove_queue(&self, queue: &Arc<Queue>) {
        self.delete_local_queue_if(queue, |_| true);
    }

    /// Deletes a `queue` that this node serves if `predicate` holds, without waiting for the
    /// cluster.
    pub fn delete_queue_if(&self, queue: &Arc<Queue>, predicate: fn(&mut QueueGuard<'_>) -> bool) {
        match &self.context.replication {
            Some(replication) => replication.delete_if(queue, predicate),
            None => self.delete_local_queue_if(queue, predicate),
        }
    }

    /// Creates a queue, or restores the one with `stored_id`.
    pub(super) fn add_queue(
        &self,
        stored_id: Option<Id>,
        name: &str,
        options: QueueOptions,
        client: Id,
        author: Option<TableBuf>,
    ) -> Result<Arc<Queue>> {
        self.check_options(name, &options)?;
        if stored_id.is_none() {
            self.check_queue_limit(name)?;
        }
        let id = stored_id.unwrap_or_else(|| self.context.new_id());
        let commit_token = if self.context.should_store(options.is_stored()) && stored_id.is_none()
        {
            self.create_definition_writer().write_queue(id, name, &options, client, author.as_ref())
        } else {
            CommitToken::DONE
        };
        if let Some(author) = author {
            self.queue_authors.insert(id, author);
        }
        let config = self.get_queue_config(name, &options);
        self.projected_backlog_bytes.fetch_add(config.estimate_backlog_bytes(), Relaxed);
        self.context.memory.record_new_queue(config.estimate_backlog_bytes());
        let queue = Queue::new(id, name, config, client, commit_token, self.weak_self.clone());
        queue.with_lock_in_vhost(self, |guard| guard.restart_expiry_timeout());
        if let Some(replication) = self.context.replication.as_ref() {
            replication.register_queue(&queue);
        }
        self.targets.insert(id, BindingTarget::Queue(queue.clone()));
        self.queues.insert(QueueByName(queue.clone()));
        Ok(queue)
    }

    fn with_default_type(&self, mut options: QueueOptions) -> QueueOptions {
        let is_untyped = options.arguments.as_table().get(QUEUE_TYPE).is_none();
        if self.options.read().defaults_to_quorum
            && is_untyped
            && options.is_stored()
            && !options.auto_delete
        {
            options.arguments.push(QUEUE_TYPE, "quorum");
        }
        options
    }

    fn check_queue_limit(&self, name: &str) -> Result<()> {
        self.check_not_deleted()?;
        match self.options.read().max_queues {
            Some(limit) if self.queues.len() as u64 >= limit => Err(broker_error!(
                PreconditionFailed,
                "cannot declare queue '{name}': queue limit in vhost '{}' ({limit}) is reached",
                self.name
            )),
            _ => Ok(()),
        }
    }

    fn check_options(&self, name: &str, options: &QueueOptions) -> Result<()> {
        // Devices' queues are declared alike, and the options of `last_config` have been validated.
        if *self.last_config.lock().options == *options {
            return Ok(());
        }
        let describe_queue = || self.describe("queue", name);
        check_arguments(options.arguments.as_table()).map_err(|invalid| {
            broker_error!(
                PreconditionFailed,
                "invalid arg '{}' for {}: {}",
                invalid.name,
                describe_queue(),
                invalid.reason
            )
        })?;
        let unsupported =
            [(options.exclusive, "exclusive-owner"), (!options.durable, "non-durable")];
        match unsupported.into_iter().find(|(is_set, _)| *is_set && options.is_quorum()) {
            Some((_, property)) => Err(broker_error!(
                PreconditionFailed,
                "invalid property '{property}' for {}",
                describe_queue()
            )),
            None => Ok(()),
        }
    }

    fn build_locked_error(&self, name: &str) -> crate::model::error::Error {
        broker_error!(
            ResourceLocked,
            "cannot obtain exclusive access to locked {}. It belongs to another connection, or was \
             declared with another value of 'exclusive'.",
            self.describe("queue", name)
        )
    }
}
