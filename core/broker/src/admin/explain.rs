//! Reports how a message would be routed, without publishing it.

use super::Admin;
use crate::auth::permissions::{Permission, Resource};
use crate::client::Client;
use crate::exchange::destination::Destination;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::message::table::TableBuf;
use crate::model::message::{Message, Parts};
use crate::vhost::Vhost;
use crate::vhost::bindings::BindingTarget;
use crate::vhost::exchanges::Exchange;
use crate::vhost::routing::state_transaction::StateTransaction;
use crate::vhost::routing::{RouteBuffer, RouteReason, RouteStep, Timing};

/// The route that a message would take, limited to what the user may see.
#[derive(Clone, Debug, Default)]
pub struct Explanation {
    /// The names of the queues that would receive the message now, sorted.
    pub queues: Vec<String>,
    /// Each routing step, nearest first.
    pub hops: Vec<Hop>,
    /// The exchanges that would not forward the message, for a reason other than a missing binding.
    pub verdicts: Vec<(String, Verdict)>,
    /// How many steps are omitted, because the user may not read their source or target.
    pub hidden: usize,
}

/// One routing step from an exchange.
#[derive(Clone, Debug)]
pub struct Hop {
    /// The exchange's name.
    pub source: String,
    /// The name of the target queue or exchange.
    pub target: String,
    /// The target is an exchange.
    pub is_to_exchange: bool,
    /// The key and the arguments of the binding. `None` for a step from the default exchange to a
    /// queue, or from an exchange to its alternate exchange.
    pub binding: Option<(String, TableBuf)>,
}

/// What an exchange would do instead of forwarding a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Delay the message until this time.
    Held(Timestamp),
    /// Discard the message deliberately.
    Dropped,
    /// Discard the message because its key was seen before.
    Duplicate,
    /// Reject the message, because the exchange type panics or is missing.
    Failed,
}

impl Admin {
    /// Routes a message without side effects. The user must have read permission for its exchange.
    pub fn explain(&self, vhost: &str, parts: Parts<'_>) -> Result<Explanation> {
        let (mut client, vhost) = (self.client(vhost)?, self.find_vhost(vhost)?);
        let name = &*String::from_utf8_lossy(parts.exchange);
        client.check_resource(Permission::Read, Resource::Exchange(name))?;
        client.check_key(Permission::Read, parts.exchange, parts.key)?;
        let (exchange, message) = (vhost.find_exchange(name)?, Message::new(parts)?);
        let mut buffer =
            RouteBuffer { route_reason: RouteReason::DryRun, ..RouteBuffer::default() };
        vhost.route(&exchange, &message, &mut buffer);
        let mut routed = [vhost.resolve_targets(message, &mut buffer)];
        let exchanges = StateTransaction::list_exchanges(&routed);
        let mut transaction = StateTransaction::begin(&exchanges, self.broker.now());
        transaction.filter_duplicates(0, &mut routed[0]);
        let duplicate_exchange_ids = transaction.roll_back();

        let mut explanation = Explanation::default();
        let mut reached = foldhash::HashSet::from_iter([exchange.id]);
        for step in &buffer.steps {
            let Some(source) = vhost
                .find_exchange_by_id(step.exchange)
                .filter(|_| reached.contains(&step.exchange))
            else {
                continue;
            };
            let outcome = duplicate_exchange_ids
                .contains(&source.id)
                .then_some(Verdict::Duplicate)
                .or(get_outcome(step));
            if outcome.is_none() {
                reached.extend(step.destinations.iter().map(|destination| destination.target));
                step.destinations.iter().for_each(|&destination| {
                    explanation.add_hop(&vhost, &mut client, &source, destination)
                });
            } else if client
                .check_resource(Permission::Read, Resource::Exchange(&source.name))
                .is_ok()
            {
                explanation
                    .verdicts
                    .extend(outcome.map(|outcome| (source.name.to_string(), outcome)));
            }
        }
        let queues = routed[0]
            .targets
            .iter()
            .filter(|target| target.timing == Timing::Immediate)
            .map(|target| &*target.queue.name);
        let readable = queues.filter(|queue| {
            client.check_resource(Permission::Read, Resource::Queue(queue)).is_ok()
        });
        explanation.queues = readable.map(Into::into).collect();
        explanation.queues.sort_unstable();
        explanation.queues.dedup();
        Ok(explanation)
    }
}

fn get_outcome(step: &RouteStep) -> Option<Verdict> {
    let dropped = step.is_discarded.then_some(Verdict::Dropped);
    step.has_failed.then_some(Verdict::Failed).or(dropped).or(step.delay_until.map(Verdict::Held))
}

impl Explanation {
    fn add_hop(
        &mut self,
        vhost: &Vhost,
        client: &mut Client,
        source: &Exchange,
        destination: Destination,
    ) {
        let Some(target) = vhost.find_target(destination.target) else { return };
        let target_resource = match &target {
            BindingTarget::Queue(queue) => Resource::Queue(&queue.name),
            BindingTarget::Exchange(exchange) => Resource::Exchange(&exchange.name),
        };
        if [Resource::Exchange(&source.name), target_resource]
            .into_iter()
            .any(|resource| client.check_resource(Permission::Read, resource).is_err())
        {
            self.hidden += 1;
            return;
        }
        self.hops.push(Hop {
            source: source.name.to_string(),
            target: target.name().into(),
            is_to_exchange: destination.is_exchange,
            binding: vhost
                .find_binding(source.id, destination)
                .map(|binding_key| (binding_key.key().into(), binding_key.arguments().into())),
        });
    }
}
