//! Routes a message from an exchange to its queues, through other exchanges if need be.

pub(crate) mod batch;
pub(crate) mod state_transaction;
pub(crate) mod write_permissions;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::{SmallVec, smallvec};

use super::Vhost;
use super::authors::BindingFilter;
use super::exchanges::Exchange;
use crate::exchange::Router;
use crate::exchange::destination::Destination;
use crate::exchange::routes::{Decision, KeyRequest, Routes};
use crate::exchange::types::catch_plugin_panic;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::model::message::table::Value;
use crate::queue::Queue;

/// An annotation: the id of the exchange that stored the message's keys when it delayed the
/// message. Without it, the message would be a duplicate of itself when it is due.
const STATE_STORED_BY: &str = "keys-kept-by";

/// Why a message is routed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum RouteReason {
    #[default]
    Publish,
    /// The message's exchange has delayed it until now.
    DelayElapsed,
    /// The message has been forwarded to the node that owns its exchange's state, and is routed
    /// there for the first time.
    AtStateOwner,
    /// An operator or a permission check asks where the message would go.
    DryRun,
    /// A dry run of where the message would go once each exchange that delays it has released it.
    DryRunAfterDelay,
}

impl RouteReason {
    fn is_dry_run(self) -> bool {
        matches!(self, Self::DryRun | Self::DryRunAfterDelay)
    }
}

/// What a routing result depends on, from the most reusable result to the least.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RouteScope {
    /// The result holds for every message with the same exchange and routing key.
    Key,
    /// The result holds only for this message.
    #[default]
    Message,
}

impl RouteScope {
    #[inline]
    fn narrow_if(self, is_per_message: bool) -> Self {
        if is_per_message { Self::Message } else { self }
    }
}

/// An exchange's router has panicked, or its plugin is missing.
struct RouterFailure;

/// When a message that has reached a [`RouteTarget`] is available.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// The target is a normal queue.
    Immediate,
    /// The target is a delay queue, which routes the message at this time.
    DelayUntil(Timestamp),
    /// The target is a delay queue, which routes the message at once on the node that owns the
    /// exchange's state.
    AtStateOwner,
}

impl Timing {
    /// The due time by which a delay queue stores and replicates [`Timing::AtStateOwner`].
    pub const STATE_OWNER_DUE_TIME: Timestamp = Timestamp(0);

    /// The due time in a delay queue; `None` for a normal queue.
    pub fn to_due_time(self) -> Option<Timestamp> {
        match self {
            Self::Immediate => None,
            Self::DelayUntil(due) => Some(due),
            Self::AtStateOwner => Some(Self::STATE_OWNER_DUE_TIME),
        }
    }
}

/// The exchanges' results for one message. It is reused for its allocations.
#[derive(Default)]
pub(crate) struct RouteBuffer {
    pub route_reason: RouteReason,
    /// The destination queues, possibly with duplicates.
    pub destinations: Vec<Destination>,
    /// The results that only plugins produce.
    pub effects: Option<Box<PluginEffects>>,
    /// In a dry run, each exchange's result.
    pub steps: Vec<RouteStep>,
}

#[derive(Default)]
pub(crate) struct PluginEffects {
    rewritten: Option<Message>,
    delay_targets: SmallVec<[RouteTarget; 1]>,
    key_conditions: Vec<KeyCondition>,
    joins: Vec<ConditionJoin>,
    is_discarded: bool,
    has_failed: bool,
}

pub(crate) struct RouteStep {
    pub exchange: Id,
    pub destinations: Vec<Destination>,
    pub delay_until: Option<Timestamp>,
    pub is_discarded: bool,
    pub has_failed: bool,
}

/// A message and its targets.
pub(crate) struct RoutedMessage {
    pub message: Message,
    pub targets: SmallVec<[RouteTarget; 1]>,
    pub key_conditions: Vec<KeyCondition>,
    pub joins: Vec<ConditionJoin>,
    /// Why `targets` is empty, if it is.
    pub discard_reason: DiscardReason,
}

/// A queue or delay queue that a message is routed to.
pub(crate) struct RouteTarget {
    pub queue: Arc<Queue>,
    pub is_best_effort: bool,
    pub timing: Timing,
    /// The last condition on the path to this target: zero for none, a [`KeyCondition`]'s index
    /// plus one, or a [`ConditionJoin`]. All conditions on the path must hold.
    pub condition: u32,
}

pub(crate) struct KeyCondition {
    pub exchange: Arc<Exchange>,
    pub request: KeyRequest,
    /// The previous condition on the path.
    pub condition: u32,
}

/// The conditions of all paths into one exchange. It holds if any of them does.
pub(crate) struct ConditionJoin(pub SmallVec<[u32; 2]>);

impl ConditionJoin {
    /// The condition that denotes a message's first join. Later joins count up from it.
    pub const FIRST_CONDITION: u32 = 1 << 31;
}

impl RouteBuffer {
    /// Returns the condition of an exchange that is first reached through `path_condition`.
    fn add_join(&mut self, path_condition: u32) -> u32 {
        if path_condition == 0 {
            return 0;
        }
        let joins = &mut self.effects.get_or_insert_default().joins;
        joins.push(ConditionJoin(smallvec![path_condition]));
        ConditionJoin::FIRST_CONDITION + joins.len() as u32 - 1
    }

    /// Adds another path into the exchange whose condition is `exchange_condition`.
    fn extend_join(&mut self, exchange_condition: u32, path_condition: u32) {
        if let Some(index) = exchange_condition.checked_sub(ConditionJoin::FIRST_CONDITION) {
            self.effects.get_or_insert_default().joins[index as usize].0.push(path_condition);
        }
    }
}

impl RoutedMessage {
    /// Routes `message` to `queue` alone, whatever its address.
    pub fn for_queue(queue: Arc<Queue>, message: Message, timing: Timing) -> Self {
        let targets = [RouteTarget { queue, is_best_effort: false, timing, condition: 0 }].into();
        Self { targets, ..Self::unrouted(message) }
    }

    pub fn unrouted(message: Message) -> Self {
        let (targets, key_conditions, joins) = Default::default();
        Self { message, targets, key_conditions, joins, discard_reason: DiscardReason::Unroutable }
    }

    /// Whether a router stores a value that it may read for the next message.
    pub fn stores_values(&self) -> bool {
        self.key_conditions.iter().any(|key_condition| !key_condition.request.must_be_new)
    }

    /// Whether an exchange's plugin has panicked or is missing, so that the targets are unknown.
    pub fn has_failed(&self) -> bool {
        self.discard_reason == DiscardReason::PluginFailed
    }
}

impl Vhost {
    /// Routes `message` at `exchange` and at each exchange that it leads to, once each, so that
    /// cycles end. Returns which other messages the result holds for.
    #[inline]
    pub fn route(
        &self,
        exchange: &Arc<Exchange>,
        message: &Message,
        buffer: &mut RouteBuffer,
    ) -> RouteScope {
        buffer.destinations.clear();
        let mut scope = self.route_at_exchange(exchange, message, 0, buffer);
        if buffer.destinations.iter().any(|destination| destination.is_exchange) {
            scope = scope.max(self.follow_exchange_bindings(exchange.id, message, buffer));
        }
        scope.narrow_if(message.has_extra_keys() || buffer.effects.is_some())
    }

    /// Routes `message`, to be enqueued later.
    pub fn route_to_targets(
        &self,
        exchange: &Arc<Exchange>,
        message: Message,
        route_reason: RouteReason,
    ) -> RoutedMessage {
        let mut buffer = RouteBuffer { route_reason, ..RouteBuffer::default() };
        self.route(exchange, &message, &mut buffer);
        self.resolve_targets(message, &mut buffer)
    }

    /// Converts the destinations in `buffer` to the targets of `message`.
    pub fn resolve_targets(&self, message: Message, buffer: &mut RouteBuffer) -> RoutedMessage {
        let effects = buffer.effects.take().map(|effects| *effects).unwrap_or_default();
        if effects.has_failed {
            return RoutedMessage {
                discard_reason: DiscardReason::PluginFailed,
                ..RoutedMessage::unrouted(message)
            };
        }
        buffer.destinations.sort_unstable_by_key(|destination| {
            (destination.target, destination.condition, destination.is_best_effort)
        });
        buffer.destinations.dedup_by_key(|destination| (destination.target, destination.condition));
        let to_target = |&Destination { target, is_best_effort, condition, .. }: &Destination| {
            Some(RouteTarget {
                queue: self.find_queue_by_id(target)?,
                is_best_effort,
                timing: Timing::Immediate,
                condition,
            })
        };
        let mut targets = effects.delay_targets;
        targets.extend(buffer.destinations.iter().filter_map(to_target));
        let discard_reason =
            if effects.is_discarded { DiscardReason::Dropped } else { DiscardReason::Unroutable };
        let message = effects.rewritten.unwrap_or(message);
        RoutedMessage {
            message,
            targets,
            key_conditions: effects.key_conditions,
            joins: effects.joins,
            discard_reason,
        }
    }

    /// Replaces the exchanges in `buffer` with their own destinations. Unconditional paths are
    /// followed first and conditional ones are joined, so a duplicate key stops no message that has
    /// another path.
    fn follow_exchange_bindings(
        &self,
        origin: Id,
        message: &Message,
        buffer: &mut RouteBuffer,
    ) -> RouteScope {
        let mut conditions_by_exchange = HashMap::from_iter([(origin, 0)]);
        let (mut scope, mut next_index) = (RouteScope::Key, 0);
        let route_reason = buffer.route_reason;
        if matches!(route_reason, RouteReason::DelayElapsed | RouteReason::AtStateOwner) {
            buffer.route_reason = RouteReason::Publish;
        }
        let mut pending_exchanges = BinaryHeap::new();
        loop {
            let added = buffer.destinations[next_index..]
                .iter()
                .zip(next_index..)
                .filter(|(destination, _)| destination.is_exchange);
            pending_exchanges
                .extend(added.map(|(destination, index)| Reverse((destination.condition, index))));
            next_index = buffer.destinations.len();
            let Some(Reverse((_, index))) = pending_exchanges.pop() else { break };
            let destination = buffer.destinations[index];
            if let Some(&condition) = conditions_by_exchange.get(&destination.target) {
                buffer.extend_join(condition, destination.condition);
            } else if let Some(exchange) = self.find_exchange_by_id(destination.target) {
                let condition = buffer.add_join(destination.condition);
                conditions_by_exchange.insert(destination.target, condition);
                let rewritten =
                    buffer.effects.as_ref().and_then(|effects| effects.rewritten.clone());
                let message = rewritten.as_ref().unwrap_or(message);
                scope = scope.max(self.route_at_exchange(&exchange, message, condition, buffer));
            }
        }
        buffer.route_reason = route_reason;
        buffer.destinations.retain(|destination| !destination.is_exchange);
        scope
    }

    /// Adds the destinations of one `exchange`, or its alternate exchange if it has none.
    #[inline]
    fn route_at_exchange(
        &self,
        exchange: &Arc<Exchange>,
        message: &Message,
        mut condition: u32,
        buffer: &mut RouteBuffer,
    ) -> RouteScope {
        let start = buffer.destinations.len();
        let routing = (!exchange.is_default()).then(|| exchange.routing.read());
        let mut routes = Routes {
            destinations: &mut buffer.destinations,
            state: &exchange.state,
            clock: &self.context.settings.clock,
            wall_offset_ms: Default::default(),
            was_held: matches!(
                buffer.route_reason,
                RouteReason::DelayElapsed | RouteReason::DryRunAfterDelay
            ),
            is_rehearsal: buffer.route_reason.is_dry_run(),
            has_read_state: false.into(),
            decision: None,
        };
        let result = match routing.as_ref().map(|routing| &routing.router) {
            None => Ok(route_each_key(&ByQueueName(self), message, &mut routes)),
            Some(Ok(router)) => {
                catch_plugin_panic(|| route_each_key(&**router, message, &mut routes))
                    .map_err(|_| RouterFailure)
            }
            Some(Err(_)) => Err(RouterFailure),
        };
        let decision = routes.decision;
        let uses_keys = routes.has_read_state.get()
            || decision.as_ref().is_some_and(|decision| !decision.keys.is_empty());
        if uses_keys
            && self.context.replication.is_some()
            && buffer.route_reason == RouteReason::Publish
        {
            buffer.destinations.truncate(start);
            let (queue, timing) = (exchange.delay_queue.clone(), Timing::AtStateOwner);
            let target = RouteTarget { queue, is_best_effort: false, timing, condition };
            buffer.effects.get_or_insert_default().delay_targets.push(target);
            return RouteScope::Message;
        }
        let (delay_until, is_discarded) = decision
            .as_ref()
            .map_or((None, false), |decision| (decision.delay_until, decision.is_discarded));
        if result.is_err() {
            buffer.effects.get_or_insert_default().has_failed = true;
        }
        let filters =
            routing.as_ref().map(|routing| &routing.filters).filter(|filters| !filters.is_empty());
        if let Some(filters) = filters {
            self.apply_filters(filters, exchange, message, &mut buffer.destinations, start);
        }
        let is_per_message = filters.is_some() && !message.has_single_address();
        if delay_until.is_some() || is_discarded || result.is_err() {
            buffer.destinations.truncate(start);
        } else if buffer.destinations.len() == start {
            let alternate =
                routing.and_then(|routing| self.exchanges.get(routing.alternate.as_deref()?));
            buffer
                .destinations
                .extend(alternate.map(|alternate| Destination::implicit(alternate.id, true)));
        }
        if let Some(decision) = decision {
            condition = self.apply_decision(exchange, message, *decision, condition, buffer);
        }
        if condition != 0 {
            buffer.destinations[start..]
                .iter_mut()
                .for_each(|destination| destination.condition = condition);
        }
        if buffer.route_reason.is_dry_run() {
            let (destinations, has_failed) = (buffer.destinations[start..].into(), result.is_err());
            buffer.steps.push(RouteStep {
                exchange: exchange.id,
                destinations,
                delay_until,
                is_discarded,
                has_failed,
            });
        }
        result.unwrap_or(RouteScope::Message).narrow_if(is_per_message)
    }

    /// Removes the destinations from `start` on whose binding filters deny `message`.
    #[inline(never)]
    fn apply_filters(
        &self,
        filters: &HashMap<Id, BindingFilter>,
        exchange: &Exchange,
        message: &Message,
        destinations: &mut Vec<Destination>,
        start: usize,
    ) {
        let is_denied = |destination: &mut Destination| {
            let filter = filters.get(&destination.binding);
            filter.is_some_and(|filter| !filter.allows(self, &exchange.name, message))
        };
        destinations.extract_if(start.., is_denied).for_each(drop);
    }

    /// Adds a plugin's `decision` to the effects, and returns the condition of its destinations.
    #[inline(never)]
    fn apply_decision(
        &self,
        exchange: &Arc<Exchange>,
        message: &Message,
        decision: Decision,
        mut condition: u32,
        buffer: &mut RouteBuffer,
    ) -> u32 {
        let Decision { delay_until, is_discarded, headers, keys: mut key_requests } = decision;
        let effects = buffer.effects.get_or_insert_default();
        if is_discarded {
            effects.is_discarded = true;
            return condition;
        }
        let (exchange_id, is_release) =
            (Value::Int(exchange.id.0 as i64), buffer.route_reason == RouteReason::DelayElapsed);
        if is_release && message.parts().annotations.get(STATE_STORED_BY) == Some(exchange_id) {
            key_requests.retain(|request| !request.must_be_new);
        }
        if !headers.as_table().is_empty() {
            effects.rewritten = Some(message.with_headers(headers.as_table()));
        }
        if delay_until.is_some() && key_requests.iter().any(|request| request.must_be_new) {
            let latest = effects.rewritten.as_ref().unwrap_or(message);
            effects.rewritten = Some(latest.with_annotation(STATE_STORED_BY, Some(exchange_id)));
        }
        for request in key_requests {
            effects.key_conditions.push(KeyCondition {
                exchange: exchange.clone(),
                request,
                condition,
            });
            condition = effects.key_conditions.len() as u32;
        }
        if let Some(due_time) = delay_until {
            // A router that delays a message repeatedly must not keep a thread spinning.
            let earliest = if is_release {
                self.context.settings.clock.now()
            } else {
                Timing::STATE_OWNER_DUE_TIME
            };
            let timing = Timing::DelayUntil(due_time.max(earliest.after(1)));
            effects.delay_targets.push(RouteTarget {
                queue: exchange.delay_queue.clone(),
                is_best_effort: false,
                timing,
                condition,
            });
        }
        condition
    }
}

/// Routes `message` with its routing key and its `CC` and `BCC` keys.
#[inline]
fn route_each_key<R: Router + ?Sized>(
    router: &R,
    message: &Message,
    routes: &mut Routes<'_>,
) -> RouteScope {
    router.route(message.parts().key, message, routes);
    if message.has_extra_keys() {
        // Without these sets, many keys and many bindings would multiply.
        let (mut keys, mut seen_bindings) = (HashSet::default(), HashSet::default());
        for key in
            message.iter_cc_keys().chain(message.iter_bcc_keys()).filter(|&key| keys.insert(key))
        {
            let start = routes.destinations.len();
            router.route(key, message, routes);
            routes
                .destinations
                .extract_if(start.., |destination| !seen_bindings.insert(destination.binding))
                .for_each(drop);
        }
    }
    RouteScope::Key.narrow_if(!router.routes_by_key())
}

/// The default exchange's router. Its bindings are the vhost's queues.
struct ByQueueName<'a>(&'a Vhost);

impl Router for ByQueueName<'_> {
    fn bind(&mut self, _: crate::exchange::Binding<'_>) -> Result<(), String> {
        Err("the default exchange takes no bindings".into())
    }

    fn unbind(&mut self, _: crate::exchange::Binding<'_>) {}

    #[inline]
    fn route(&self, key: &[u8], _: &Message, routes: &mut Routes<'_>) {
        let queue = str::from_utf8(key).ok().and_then(|name| self.0.queues.get(name));
        routes.destinations.extend(queue.map(|queue| Destination::implicit(queue.0.id, false)));
    }

    fn routes_by_key(&self) -> bool {
        true
    }
}
