//! Declaring and deleting exchanges.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::authors::BindingFilter;
use super::bindings::{BindingTarget, Bindings};
use super::{RESERVED_PREFIX, Vhost, check_name};
use crate::context::BrokerContext;
use crate::exchange::Router;
use crate::exchange::routes::KeyRequest;
use crate::exchange::state::ExchangeState;
use crate::exchange::types::Types;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::error::{Error, Result, broker_error};
use crate::model::ids::{DEFAULT_VHOST, Id};
use crate::model::message::firehose::TRACE_EXCHANGE;
use crate::model::message::table::{TableBuf, Value};
use crate::model::policy::{ALTERNATE_EXCHANGE_KEY, AppliedPolicies, ApplyTo};
use crate::queue::Queue;
use crate::queue::config::{QueueConfig, QueueKind};
use crate::queue::guard::DeferredWork;

/// Only the default vhost has it.
pub(crate) const LOG_EXCHANGE: &str = "amq.rabbitmq.log";

/// The exchanges that every vhost is created with: name, type, and whether it is internal.
const PREDECLARED: [(&str, &str, bool); 8] = [
    ("", "direct", false),
    ("amq.direct", "direct", false),
    ("amq.fanout", "fanout", false),
    ("amq.topic", "topic", false),
    ("amq.headers", "headers", false),
    ("amq.match", "headers", false),
    (TRACE_EXCHANGE, "topic", true),
    (LOG_EXCHANGE, "topic", true),
];

/// How an exchange is declared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExchangeOptions {
    /// The name of the exchange's [type](crate::exchange::ExchangeType).
    pub kind: String,
    /// The exchange survives a restart.
    pub durable: bool,
    /// The exchange is deleted when the last binding from it is removed.
    pub auto_delete: bool,
    /// Only other exchanges can publish to the exchange.
    pub internal: bool,
    /// `alternate-exchange`, and the arguments of the exchange's type.
    pub arguments: TableBuf,
}

pub(crate) struct Exchange {
    pub id: Id,
    pub name: Arc<str>,
    pub options: ExchangeOptions,
    pub commit_token: CommitToken,
    pub routing: RwLock<Routing>,
    /// The exchange's delayed messages. The queue has the exchange's id and lifetime.
    pub delay_queue: Arc<Queue>,
    pub state: Mutex<ExchangeState>,
    /// How many messages clients have published to the exchange. `routed` counts those that had a
    /// destination.
    pub published: AtomicU64,
    pub routed: AtomicU64,
}

pub(crate) struct Routing {
    /// The router, or why there is none: a stored exchange is kept even if this broker lacks its
    /// plugin.
    pub router: Result<Box<dyn Router>, String>,
    /// Gets the messages that no binding matches.
    pub alternate: Option<Box<str>>,
    pub policies: AppliedPolicies,
    /// By binding id, for the bindings that do not route every message.
    pub filters: HashMap<Id, BindingFilter>,
}

impl ExchangeOptions {
    /// The options of the exchange `name`, if the vhost named `vhost` has it from its creation.
    pub fn get_predeclared(vhost: &str, name: &str) -> Option<Self> {
        let (_, kind, internal) = PREDECLARED.into_iter().find(|(other, ..)| *other == name)?;
        let options = Self { kind: kind.into(), durable: true, internal, ..Self::default() };
        (name != LOG_EXCHANGE || vhost == DEFAULT_VHOST).then_some(options)
    }

    pub(crate) fn get_alternate(&self) -> Option<Value<'_>> {
        self.arguments.as_table().get(ALTERNATE_EXCHANGE_KEY)
    }
}

impl Exchange {
    pub(super) fn apply_policies(&self, policies: AppliedPolicies) {
        if !self.is_default() {
            let alternate = policies.get_effective_value(
                ALTERNATE_EXCHANGE_KEY.as_bytes(),
                self.options.get_alternate(),
            );
            let mut routing = self.routing.write();
            routing.alternate = alternate.and_then(Value::as_str).map(Into::into);
            routing.policies = policies;
        }
    }

    /// Whether the exchange is named `name`. An empty name is not compared: `memcmp` of zero bytes
    /// at a dangling address takes some processors as long as the rest of a publish.
    #[inline]
    pub fn is_named(&self, name: &[u8]) -> bool {
        if name.is_empty() { self.is_default() } else { self.name.as_bytes() == name }
    }

    /// Whether this is the nameless exchange, to which every queue is bound by its own name.
    #[inline]
    pub fn is_default(&self) -> bool {
        self.name.is_empty()
    }
}

impl Vhost {
    pub fn find_exchange(&self, name: &str) -> Result<Arc<Exchange>> {
        self.exchanges
            .get(name)
            .map(|found| found.clone())
            .ok_or_else(|| self.build_not_found_error("exchange", name))
    }

    /// Rejects an `exchange` that is out of service.
    pub fn check_router(&self, exchange: &Exchange) -> Result<()> {
        match &exchange.routing.read().router {
            Ok(_) => Ok(()),
            Err(reason) => {
                let exchange = self.describe("exchange", &exchange.name);
                Err(broker_error!(PreconditionFailed, "{exchange} is out of service: {reason}"))
            }
        }
    }

    /// Stops a stored exchange from routing, and keeps its bindings, state and delayed messages.
    pub(super) fn put_out_of_service(&self, exchange: &Exchange, reason: String) {
        tracing::warn!(
            vhost = ?self.name,
            exchange = ?exchange.name,
            "the exchange is out of service, and keeps its bindings and delayed messages: \
                 {reason:?}"
        );
        exchange.routing.write().router = Err(reason);
        exchange
            .delay_queue
            .update_config(QueueConfig::for_delay_queue(QueueKind::SuspendedDelay, true));
    }

    pub fn list_exchanges(&self) -> Vec<Arc<Exchange>> {
        self.exchanges.iter().map(|exchange| exchange.clone()).collect()
    }

    pub fn declare_exchange(&self, name: &str, options: ExchangeOptions) -> Result<CommitToken> {
        let _bindings_guard = self.bindings.lock();
        let Ok(existing) = self.find_exchange(name) else {
            self.check_not_deleted()?;
            check_name("exchange", name)?;
            return Ok(self.add_exchange(None, name, options)?.commit_token);
        };
        fn list_settings(options: &ExchangeOptions) -> [(&'static str, Option<Value<'_>>); 5] {
            [
                ("type", Some(options.kind.as_str().into())),
                ("durable", Some(options.durable.into())),
                ("auto_delete", Some(options.auto_delete.into())),
                ("internal", Some(options.internal.into())),
                (ALTERNATE_EXCHANGE_KEY, options.get_alternate()),
            ]
        }
        let pairs = list_settings(&options).into_iter().zip(list_settings(&existing.options));
        self.check_equivalent(
            "exchange",
            name,
            pairs.map(|((setting, new), (_, old))| (setting, new, old)),
        )?;
        Ok(existing.commit_token)
    }

    pub fn delete_exchange(&self, name: &str, if_unused: bool) -> Result<CommitToken> {
        if name.starts_with(RESERVED_PREFIX) {
            return Err(broker_error!(
                AccessRefused,
                "deletion of system {} not allowed",
                self.describe("exchange", name)
            ));
        }
        let mut bindings = self.bindings.lock();
        if let Ok(exchange) = self.find_exchange(name) {
            if if_unused && bindings.has_any_from(exchange.id) {
                return Err(broker_error!(
                    PreconditionFailed,
                    "{} in use",
                    self.describe("exchange", name)
                ));
            }
            self.remove_exchange(&mut bindings, &exchange);
            self.remove_bindings_of(&mut bindings, BindingTarget::Exchange(exchange));
        }
        Ok(bindings.last_change_token)
    }

    pub(super) fn delete_exchanges(&self) {
        let mut bindings = self.bindings.lock();
        for exchange in self.list_exchanges() {
            self.remove_exchange(&mut bindings, &exchange);
            self.remove_bindings_of(&mut bindings, BindingTarget::Exchange(exchange));
        }
    }

    /// Adds the exchanges of [`PREDECLARED`] that the vhost does not have yet.
    pub fn add_predeclared_exchanges(&self) -> Result<()> {
        for (name, ..) in PREDECLARED {
            if let Some(options) = ExchangeOptions::get_predeclared(&self.name, name)
                && !self.exchanges.contains_key(name)
            {
                self.add_exchange(None, name, options)?;
            }
        }
        Ok(())
    }

    /// Creates the router for a new exchange.
    pub fn create_router(&self, name: &str, options: &ExchangeOptions) -> Result<Box<dyn Router>> {
        let types = Types::new(&self.context.settings.exchange_types);
        types.create(&options.kind, options.arguments.as_table()).map_err(|reason| {
            match types.contains(&options.kind) {
                true => self.build_invalid_arguments_error(name, &reason),
                false => broker_error!(PreconditionFailed, "{reason}"),
            }
        })
    }

    fn build_invalid_arguments_error(&self, name: &str, reason: &str) -> Error {
        broker_error!(
            PreconditionFailed,
            "invalid arguments for {}: {reason}",
            self.describe("exchange", name)
        )
    }

    /// Creates an exchange, or restores the one with `stored_id`. One that another node has
    /// accepted is created even if this node lacks its type.
    pub(super) fn add_exchange(
        &self,
        stored_id: Option<Id>,
        name: &str,
        options: ExchangeOptions,
    ) -> Result<Arc<Exchange>> {
        let router = match stored_id.is_some() || self.context.replication.is_some() {
            true => Types::new(&self.context.settings.exchange_types)
                .create(&options.kind, options.arguments.as_table()),
            false => Ok(self.create_router(name, &options)?),
        };
        if options.get_alternate().is_some_and(|name| name.as_str().is_none()) {
            return Err(
                self.build_invalid_arguments_error(name, "alternate-exchange is not a string")
            );
        }
        let reason = router.as_ref().err().cloned();

        let id = stored_id.unwrap_or_else(|| self.context.new_id());
        let commit_token = if self.context.should_store(options.durable) && stored_id.is_none() {
            self.create_definition_writer().write_exchange(id, name, &options)
        } else {
            CommitToken::DONE
        };
        let config = QueueConfig::for_delay_queue(
            QueueKind::Delay,
            self.context.should_store(options.durable),
        );
        let state_store_id = config.options.durable.then_some(id);
        let exchange = Arc::new(Exchange {
            id,
            name: name.into(),
            options,
            commit_token,
            routing: RwLock::new(Routing {
                router,
                alternate: None,
                policies: AppliedPolicies::default(),
                filters: HashMap::default(),
            }),
            delay_queue: Queue::new(id, name, config, id, commit_token, self.weak_self.clone()),
            state: Mutex::new(ExchangeState::new(state_store_id)),
            published: 0.into(),
            routed: 0.into(),
        });
        if let Some(reason) = reason {
            self.put_out_of_service(&exchange, reason);
        }
        exchange.apply_policies(self.policies.read().find_applicable(ApplyTo::Exchanges, name));
        if let Some(replication) = self.context.replication.as_ref() {
            replication.register_queue(&exchange.delay_queue);
        }
        self.targets.insert(id, BindingTarget::Exchange(exchange.clone()));
        self.exchanges.insert(exchange.name.clone(), exchange.clone());
        Ok(exchange)
    }

    /// Removes an exchange, and leaves its bindings to the caller.
    pub(super) fn remove_exchange(&self, bindings: &mut Bindings, exchange: &Exchange) {
        let mut deferred = DeferredWork::default();
        exchange.delay_queue.with_lock_deferred(&self.context, &mut deferred, |guard| {
            // Under the delay queue's lock, or a checkpoint could find it empty and still declared.
            if exchange.delay_queue.is_durable() {
                self.delete_definition(bindings, exchange.id);
            }
            guard.delete();
        });
        deferred.run(self);
        exchange.state.lock().close(&self.context.store);
        if let Some(replication) = self.context.replication.as_ref() {
            replication.unregister_queue(&exchange.delay_queue);
        }
        self.exchanges.remove(&exchange.name);
        self.targets.remove(&exchange.id);
    }
}

impl Exchange {
    /// Stores the keys of messages that were enqueued on other nodes.
    pub fn store_keys(
        &self,
        context: &BrokerContext,
        keys: impl Iterator<Item = KeyRequest>,
        now: Timestamp,
    ) {
        let mut state = self.state.lock();
        keys.for_each(|request| state.add(request, now, &mut context.store.append()));
    }
}
