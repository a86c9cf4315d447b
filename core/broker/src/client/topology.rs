//! Declaring, binding, purging and deleting.

use std::borrow::Cow;
use std::sync::Arc;

use super::Client;
use super::consume::DIRECT_REPLY_TO;
use super::queue_ref::QueueRef;
use crate::auth::permissions::Permission::{Configure, Read, Write};
use crate::auth::permissions::{RequiredKeys, Resource};
use crate::auth::user::Tag;
use crate::model::commit_token::CommitToken;
use crate::model::error::{Error, Result, broker_error};
use crate::model::message::table::{Table, Value};
use crate::queue::stats::QueueCounts;
use crate::queue::{Queue, QueueOptions};
use crate::replication::conditional_delete::DeleteCondition;
use crate::vhost::command::{BindingSpec, VhostCommand, ignore_not_found};
use crate::vhost::exchanges::{ExchangeOptions, LOG_EXCHANGE};

/// A queue's current status.
#[derive(Clone, Debug)]
pub struct QueueStatus {
    /// The queue's name, which the broker may have generated.
    pub name: Box<str>,
    /// How many messages are ready.
    pub messages: u64,
    /// How many consumers the queue has.
    pub consumers: usize,
    /// Whether this call created the queue.
    pub is_new: bool,
    /// Completes when the declaration is durable.
    pub commit_token: CommitToken,
}

/// The destination of a binding, by name.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// A queue.
    Queue(&'a str),
    /// Another exchange.
    Exchange(&'a str),
}

/// A binding to add or remove.
#[derive(Clone, Copy, Debug)]
pub struct Bind<'a> {
    /// The source exchange.
    pub source: &'a str,
    /// The destination.
    pub target: Target<'a>,
    /// The binding key.
    pub key: &'a str,
    /// Arguments for the source's exchange type. They are part of the binding's identity.
    pub arguments: Table<'a>,
}

impl Client {
    /// Creates the exchange `name`, or checks that the existing one has equivalent `options`.
    pub async fn declare_exchange(
        &mut self,
        name: &str,
        options: ExchangeOptions,
    ) -> Result<CommitToken> {
        self.flush();
        let name = &*normalize_exchange_name(name)?;
        self.check_resource(Configure, Resource::Exchange(name))?;
        if let Some(alternate) = options.get_alternate().and_then(Value::as_str) {
            self.check_forwarding(Resource::Exchange(name), alternate, RequiredKeys::All)?;
        }
        if self.vhost.find_exchange(name).is_err() {
            self.vhost.context.memory.check_new_definition("exchange")?;
            // Only this node checks that the exchange type exists.
            if self.vhost.context.replication.is_some() {
                self.vhost.create_router(name, &options)?;
            }
        }
        self.submit_command(VhostCommand::DeclareExchange { name: name.into(), options }).await
    }

    /// Checks that an exchange exists.
    pub fn inspect_exchange(&mut self, name: &str) -> Result<()> {
        self.vhost.find_exchange(&normalize_exchange_name(name)?).map(drop)
    }

    /// Deletes the exchange `name` if it exists; with `if_unused`, only if it is the source of no
    /// binding.
    pub async fn delete_exchange(&mut self, name: &str, if_unused: bool) -> Result<CommitToken> {
        self.flush();
        let name = &*normalize_exchange_name(name)?;
        self.check_resource(Configure, Resource::Exchange(name))?;
        self.submit_command(VhostCommand::DeleteExchange { name: name.into(), if_unused }).await
    }

    /// Creates the queue `name`, or checks that the existing one has equivalent `options`. For an
    /// empty `name` the broker generates one.
    pub async fn declare_queue(
        &mut self,
        name: &str,
        options: QueueOptions,
    ) -> Result<QueueStatus> {
        self.flush();
        let (name, is_server_named) = match strip_line_breaks(name) {
            name if name == DIRECT_REPLY_TO => return self.inspect_queue(&name).await,
            name if name.is_empty() => {
                (crate::model::ids::generate_unique_name("amq.gen-").into(), true)
            }
            name => (name, false),
        };
        self.check_resource(Configure, Resource::Queue(&name))?;
        if let Some(exchange) = options.get_dead_letter_exchange() {
            let key = options.arguments.as_table().get("x-dead-letter-routing-key");
            let keys = key.and_then(Value::as_text).map_or(RequiredKeys::Any, RequiredKeys::One);
            self.check_forwarding(Resource::Queue(&name), exchange, keys)?;
        }
        loop {
            // If the queue was deleted concurrently, it is declared again.
            if let Some((queue, is_new)) =
                self.create_queue(&name, is_server_named, options.clone()).await?
                && let Some(status) = self.get_queue_status(&queue, is_new).await?
            {
                return Ok(status);
            }
        }
    }

    /// Whether the queue `name` exists, whichever client it belongs to.
    pub fn has_queue(&self, name: &str) -> bool {
        self.vhost.find_queue(name).is_ok()
    }

    /// Returns the status of the existing queue `name`.
    pub async fn inspect_queue(&mut self, name: &str) -> Result<QueueStatus> {
        self.flush();
        let name = &*strip_line_breaks(name);
        let queue = match name.strip_prefix(DIRECT_REPLY_TO) {
            // Frameworks declare this name passively to detect support for direct reply-to.
            Some("") => {
                return Ok(QueueStatus {
                    name: name.into(),
                    messages: 0,
                    consumers: 1,
                    is_new: false,
                    commit_token: CommitToken::DONE,
                });
            }
            // An RPC server declares a caller's reply queue passively to learn whether it is still
            // connected.
            Some(_) => self.vhost.find_queue(name),
            None => self.vhost.find_queue_for_client(name, self.id()),
        }?;
        self.get_queue_status(&queue, false)
            .await?
            .ok_or_else(|| self.vhost.build_not_found_error("queue", name))
    }

    /// Removes the ready messages of the queue `name`, and returns their count.
    pub async fn purge_queue(&mut self, name: &str) -> Result<(u64, CommitToken)> {
        self.flush();
        let queue = self.find_readable_queue(&strip_line_breaks(name))?;
        QueueRef::new(self, queue)
            .purge()
            .await?
            .ok_or_else(|| self.vhost.build_not_found_error("queue", name))
    }

    /// Deletes the queue `name` if it exists, and returns how many messages were ready.
    pub async fn delete_queue(
        &mut self,
        name: &str,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<(u64, CommitToken)> {
        self.flush();
        self.check_resource(Configure, Resource::Queue(&strip_line_breaks(name)))?;
        let Some(queue) = ignore_not_found(
            self.vhost.find_queue_for_client(&strip_line_breaks(name), self.id()),
        )?
        else {
            return Ok((0, self.vhost.get_last_change_token()));
        };
        let reject = |state| {
            Err(broker_error!(PreconditionFailed, "{} {state}", self.vhost.describe("queue", name)))
        };
        match QueueRef::new(self, queue).delete(DeleteCondition { if_empty, if_unused }).await? {
            (QueueCounts { backlog: 1.., .. }, _) if if_empty => reject("not empty"),
            (QueueCounts { consumers: 1.., .. }, _) if if_unused => reject("in use"),
            (counts, commit_token) => Ok((counts.backlog, commit_token)),
        }
    }

    /// Adds a binding, unless it exists.
    pub async fn bind(&mut self, bind: Bind<'_>) -> Result<CommitToken> {
        self.flush();
        let spec = self.authorize_binding(bind)?;
        if spec.is_to_exchange {
            self.check_keys(Write, spec.target.as_bytes(), RequiredKeys::Any)?;
        }
        let memory_check = self.vhost.context.memory.check_new_definition("binding");
        memory_check.or_else(|error| self.vhost.has_binding(&spec).then_some(()).ok_or(error))?;
        // An MQTT session's bindings are checked again whenever it resumes or permissions change.
        let is_own_session = !spec.is_to_exchange && self.is_own_session_queue(&spec.target);
        match (!is_own_session).then(|| self.get_author_record()).flatten() {
            Some(author) => self.submit_command(VhostCommand::BindAs(spec, author)).await,
            None => self.submit_command(VhostCommand::Bind(spec)).await,
        }
    }

    /// Removes a binding, if it exists.
    pub async fn unbind(&mut self, bind: Bind<'_>) -> Result<CommitToken> {
        self.flush();
        let spec = self.authorize_binding(bind)?;
        self.submit_command(VhostCommand::Unbind(spec)).await
    }

    /// Declares the queue `name`. Returns it and whether it is new, or `None` if it has already
    /// been deleted again. An exclusive queue is deleted with this client.
    pub(super) async fn create_queue(
        &mut self,
        name: &str,
        is_server_named: bool,
        options: QueueOptions,
    ) -> Result<Option<(Arc<Queue>, bool)>> {
        let memory_check = self.vhost.context.memory.check_new_definition("queue");
        memory_check.or_else(|error| self.vhost.find_queue(name).map(drop).or(Err(error)))?;
        let (client, is_exclusive) = (self.id(), options.exclusive);
        let declare = match options
            .get_dead_letter_exchange()
            .and_then(|_| self.get_author_record())
        {
            Some(author) => VhostCommand::DeclareQueueAs {
                name: name.into(),
                is_server_named,
                options,
                client,
                author,
            },
            None => {
                VhostCommand::DeclareQueue { name: name.into(), is_server_named, options, client }
            }
        };
        let result = self.vhost.submit_command(declare).await.inspect_err(|error| {
            // A cluster that has not responded may still create the queue.
            if is_exclusive && matches!(error, Error::Storage(_)) {
                self.vhost.post_command(VhostCommand::DeleteExclusiveQueue {
                    queue: name.into(),
                    client,
                });
            }
        })?;
        let Some(queue) = self.vhost.find_declared_queue(result) else { return Ok(None) };
        if result.is_created_or_removed && queue.options.exclusive {
            let owned = &mut self.exclusive_queues;
            if owned.len() == owned.capacity() {
                owned.retain(|queue| !queue.is_deleted());
                owned.reserve(owned.len());
            }
            owned.push(queue.clone());
        }
        Ok(Some((queue, result.is_created_or_removed)))
    }

    /// Deletes the client's exclusive queues. Dropping the client does the same without waiting for
    /// other cluster nodes.
    pub async fn delete_exclusive_queues(&mut self) {
        self.flush();
        let begin_deletion =
            |queue: &Arc<Queue>| self.vhost.begin_command(VhostCommand::DeleteQueue(queue.id));
        let mut are_deleted = true;
        for mut deletion in Vec::from_iter(self.exclusive_queues.iter().map(begin_deletion)) {
            are_deleted &= deletion.wait().await.is_ok();
        }
        if are_deleted {
            self.exclusive_queues.clear();
        }
    }

    async fn submit_command(&self, command: VhostCommand) -> Result<CommitToken> {
        Ok(self.vhost.submit_command(command).await?.commit_token)
    }

    /// Returns the specification of a binding, if this client may add or remove it.
    fn authorize_binding(
        &mut self,
        Bind { source, target, key, arguments }: Bind<'_>,
    ) -> Result<BindingSpec> {
        let source = normalize_exchange_name(source)?;
        let (target, is_to_exchange) = match target {
            Target::Queue(name) => (strip_line_breaks(name), false),
            Target::Exchange(name) => (normalize_exchange_name(name)?, true),
        };
        let resource = if is_to_exchange { Resource::Exchange } else { Resource::Queue };
        self.check_resource(Write, resource(&target))?;
        self.check_resource(Read, Resource::Exchange(&source))?;
        // The log covers all vhosts.
        if source == LOG_EXCHANGE && !self.user().has(Tag::Monitoring) {
            return Err(broker_error!(
                AccessRefused,
                "only a user with the monitoring tag can read {LOG_EXCHANGE}"
            ));
        }
        self.check_key(Read, source.as_bytes(), key.as_bytes())?;
        let (source, target, key, arguments) =
            (source.into(), target.into(), key.into(), arguments.into());
        Ok(BindingSpec { source, target, is_to_exchange, key, arguments, client: self.id() })
    }

    /// Checks a dead-letter or alternate exchange, which is a way to read `source` and write
    /// `exchange`.
    fn check_forwarding(
        &mut self,
        source: Resource<'_>,
        exchange: &str,
        keys: RequiredKeys<'_>,
    ) -> Result<()> {
        self.check_resource(Read, source)?;
        self.check_resource(Write, Resource::Exchange(exchange))?;
        self.check_keys(Write, exchange.as_bytes(), keys)
    }

    /// Returns `None` for a deleted queue.
    async fn get_queue_status(
        &self,
        queue: &Arc<Queue>,
        is_new: bool,
    ) -> Result<Option<QueueStatus>> {
        let counts = if is_new {
            Some(QueueCounts::default())
        } else {
            QueueRef::new(self, queue.clone()).inspect().await?
        };
        Ok(counts.map(|QueueCounts { ready: messages, consumers, .. }| QueueStatus {
            name: queue.name.clone(),
            messages,
            consumers,
            is_new,
            commit_token: queue.commit_token,
        }))
    }
}

/// Line breaks are dropped from names, as in RabbitMQ.
fn strip_line_breaks(name: &str) -> Cow<'_, str> {
    if name.contains(['\n', '\r']) { name.replace(['\n', '\r'], "").into() } else { name.into() }
}

/// Strips line breaks from `exchange`, and rejects the default exchange, which clients may not
/// change.
fn normalize_exchange_name(exchange: &str) -> Result<Cow<'_, str>> {
    let name = Some(strip_line_breaks(exchange)).filter(|name| !name.is_empty());
    name.ok_or_else(|| {
        broker_error!(AccessRefused, "operation not permitted on the default exchange")
    })
}
