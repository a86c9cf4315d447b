//! A virtual host: a namespace of exchanges, queues and the bindings between them.
//!
//! Publishers look things up in concurrent maps. Changes take the `bindings` lock first, so they
//! happen one at a time, in the order that the log records them.

pub(crate) mod auth;
pub(crate) mod authors;
pub(crate) mod bindings;
pub(crate) mod command;
pub(crate) mod connections;
pub(crate) mod definitions;
pub(crate) mod exchanges;
pub(crate) mod options;
pub(crate) mod policies;
pub(crate) mod queue_references;
pub(crate) mod queues;
pub(crate) mod retained;
pub(crate) mod routing;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use dashmap::{DashMap, DashSet};
use foldhash::fast::RandomState;
use parking_lot::{Mutex, RwLock};

use crate::context::BrokerContext;
use crate::context::outbox::Outbox;
use crate::model::error::{Error, Result, broker_error};
use crate::model::ids::Id;
use crate::model::message::table::{TableBuf, Value};
use crate::model::policy::Policies;
use crate::queue::config::QueueConfig;
use bindings::BindingTarget;
use connections::{ConnectionKey, Connections};
use exchanges::Exchange;
pub use options::VhostOptions;
use queue_references::QueueReferences;
use retained::RetainedMessages;

/// Names with this prefix are reserved for the broker.
pub(crate) const RESERVED_PREFIX: &str = "amq.";

pub(crate) struct Vhost {
    pub name: Box<str>,
    pub context: Arc<BrokerContext>,
    pub retained: RetainedMessages,
    /// A copy of [`VhostOptions::is_tracing`] that the publish path reads without a lock.
    is_tracing: AtomicBool,
    /// Checked before anything is stored, under the same lock that deleting the vhost takes to
    /// remove it.
    is_deleted: AtomicBool,
    pub weak_self: Weak<Self>,
    options: RwLock<VhostOptions>,
    policies: RwLock<Policies>,
    pub connections: Connections,
    exchanges: DashMap<Arc<str>, Arc<Exchange>, RandomState>,
    queues: DashSet<queues::QueueByName, RandomState>,
    /// The sum of the queues' estimated memory for a backlog.
    projected_backlog_bytes: AtomicU64,
    targets: DashMap<Id, BindingTarget, RandomState>,
    bindings: Mutex<bindings::Bindings>,
    /// The record of the user who declared a queue, for those with a dead-letter exchange.
    queue_authors: DashMap<Id, TableBuf, RandomState>,
    pub queue_references: QueueReferences,
    /// The configuration of the most recently created queue. Devices' queues are declared alike,
    /// and share one.
    last_config: Mutex<Arc<QueueConfig>>,
}

impl Vhost {
    pub fn new(name: &str, options: VhostOptions, context: Arc<BrokerContext>) -> Arc<Self> {
        Arc::new_cyclic(|weak_self| Self {
            name: name.into(),
            retained: RetainedMessages::new(name, &context),
            context,
            is_tracing: options.is_tracing.into(),
            is_deleted: false.into(),
            weak_self: weak_self.clone(),
            options: options.into(),
            policies: RwLock::default(),
            connections: Connections::default(),
            exchanges: DashMap::default(),
            queues: DashSet::default(),
            projected_backlog_bytes: 0.into(),
            targets: DashMap::default(),
            bindings: Mutex::default(),
            queue_authors: DashMap::default(),
            queue_references: QueueReferences::new(name),
            last_config: Mutex::default(),
        })
    }

    /// Stores a new vhost, and creates its predeclared exchanges.
    pub fn initialize(&self) -> Result<()> {
        self.configure(VhostOptions::default())?;
        self.add_predeclared_exchanges()
    }

    /// Whether the vhost has only what it was created with.
    pub fn is_empty(&self) -> bool {
        let is_predeclared = |name: &str| name.is_empty() || name.starts_with(RESERVED_PREFIX);
        let exchanges = self.list_exchanges();
        exchanges.iter().all(|exchange| {
            is_predeclared(&exchange.name) && exchange.delay_queue.get_stats().messages() == 0
        }) && self.queues.is_empty()
            && self.list_bindings().is_empty()
            && self.list_policies().is_empty()
            && self.retained.is_empty()
    }

    /// Rejects all further declarations. Returns false if the deletion has already begun.
    pub fn begin_deletion(&self) -> bool {
        !self.is_deleted.swap(true, SeqCst)
    }

    /// Removes all the vhost's contents. The caller makes that one atomic write.
    pub fn delete(&self) -> Result<()> {
        let reason = format!("vhost '{}' is deleted", self.name);
        self.connections.list().iter().for_each(|outbox| outbox.close(&reason));
        self.delete_exchanges();
        self.list_queues().iter().for_each(|queue| self.remove_queue(queue));
        self.queue_references.clear(&self.context.store);
        for policy in self.list_policies() {
            self.store_policy(policy.kind, &policy.name, None)?;
        }
        self.retained.clear();
        self.delete_options();
        Ok(())
    }

    /// Registers a connection, within the vhost's connection limit.
    pub fn add_connection(&self, outbox: &Arc<Outbox>) -> Result<ConnectionKey> {
        let limit = self.options.read().max_connections;
        self.connections.add(outbox, |open_count| {
            self.check_not_deleted()?;
            let Some(limit) = limit.filter(|&limit| open_count as u64 >= limit) else {
                return Ok(());
            };
            let (vhost, user) = (&self.name, outbox.connection_info.user.name());
            Err(broker_error!(
                NotAllowed,
                "access to vhost '{vhost}' refused for user '{user}': connection limit ({limit}) is reached"
            ))
        })
    }

    pub fn check_not_deleted(&self) -> Result<()> {
        match self.is_deleted.load(SeqCst) {
            true => Err(broker_error!(NotAllowed, "vhost {} not found", self.name)),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn is_tracing(&self) -> bool {
        self.is_tracing.load(Relaxed)
    }

    /// The prefix of the store's keys for this vhost's values of `kind`.
    pub fn build_key_prefix(&self, kind: u8) -> Vec<u8> {
        build_key_prefix(kind, &self.name)
    }

    /// Formats a resource for error messages, as in `queue 'orders' in vhost '/'`.
    pub fn describe(&self, kind: &str, name: &str) -> String {
        format!("{kind} '{name}' in vhost '{}'", self.name)
    }

    pub fn build_not_found_error(&self, kind: &str, name: &str) -> Error {
        broker_error!(NotFound, "no {}", self.describe(kind, name))
    }

    /// Rejects a redeclaration if any of `settings` differs from the existing value.
    fn check_equivalent<'a>(
        &self,
        kind: &str,
        name: &str,
        mut settings: impl Iterator<Item = (&'a str, Option<Value<'a>>, Option<Value<'a>>)>,
    ) -> Result<()> {
        let Some((setting, received, current)) =
            settings.find(|(_, received, current)| received != current)
        else {
            return Ok(());
        };
        let format_value =
            |value: Option<Value<'_>>| value.map_or("none".into(), |value| format!("'{value}'"));
        Err(broker_error!(
            PreconditionFailed,
            "inequivalent arg '{setting}' for {}: received {} but current is {}",
            self.describe(kind, name),
            format_value(received),
            format_value(current)
        ))
    }
}

/// The prefix of the store's keys for the values of `kind` in the vhost `vhost_name`.
fn build_key_prefix(kind: u8, vhost_name: &str) -> Vec<u8> {
    [&[kind], vhost_name.as_bytes(), &[0]].concat()
}

/// Rejects a `name` that a client may not give to a new queue or exchange.
fn check_name(kind: &str, name: &str) -> Result<()> {
    if name.starts_with(RESERVED_PREFIX) {
        return Err(broker_error!(
            AccessRefused,
            "{kind} name '{name}' contains reserved prefix 'amq.*'"
        ));
    }
    crate::model::message::check_len("name", name.as_bytes(), crate::model::limits::NAME_BYTES_MAX)
}
