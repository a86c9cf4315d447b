//! Turns a flow's description into exchanges, queues, bindings and connected clients.

use amq_protocol::types::{AMQPValue, FieldTable};
use anyhow::Result;

use super::ScenarioRun;
use crate::client::amqp::{self, LONG_TTL_MS, build_routing_headers, build_table};
use crate::client::{Address, Client};
use crate::scenario::{ConsumeMode, ExchangeKind, Feature, Flow, Protocol, Routing};
use crate::topology::Topology;
use crate::traffic::EventLoop;

/// The shortest TTL with which a message is enqueued before it expires.
const SHORT_TTL_MS: i32 = 1;

/// How many ids a deduplicating exchange keeps. A run soon fills the cache, and then each new id
/// evicts one.
const DEDUP_CACHE_SIZE: i32 = 100_000;

/// One path through the broker, from an address to its consumers.
pub struct Route<'a> {
    pub flow: &'a Flow,
    index: usize,
    pub address: Address,
    /// The queue of each AMQP consumer.
    pub queues: Vec<String>,
}

impl<'a> Route<'a> {
    /// Declares the route's queues, exchange and bindings. MQTT and STOMP subscriptions create
    /// their own queues.
    pub fn declare(topology: &mut Topology, flow: &'a Flow, index: usize) -> Result<Self> {
        let key = topology.build_name(index);
        let exchange = match flow.routing {
            Routing::Queue => String::new(),
            Routing::SharedTopic => "amq.topic".to_owned(),
            Routing::Topic { .. } | Routing::Headers { .. } | Routing::Exchange(_) => key.clone(),
        };
        let queues = match (flow.routing, flow.feature) {
            (_, Feature::Expiry | Feature::Rejection) => vec![format!("{key}.dead")],
            (Routing::Queue, _) => vec![key.clone()],
            (_, Feature::StalledConsumer) => {
                (0..=flow.consumers).map(|consumer| format!("{key}.{consumer}")).collect()
            }
            _ => (0..flow.consumers).map(|consumer| format!("{key}.{consumer}")).collect(),
        };
        let route = Self { flow, index, address: Address { exchange, key }, queues };
        if flow.to == Protocol::Amqp {
            route.declare_queues(topology)?;
            route.declare_routing(topology)?;
        }
        Ok(route)
    }

    fn declare_queues(&self, topology: &mut Topology) -> Result<()> {
        let durable = self.flow.persistent;
        let mut arguments = match self.flow.feature {
            Feature::Priorities(levels) => {
                build_table([("x-max-priority", AMQPValue::LongInt(i32::from(levels) - 1))])
            }
            Feature::Ttl => build_table([("x-message-ttl", AMQPValue::LongInt(LONG_TTL_MS))]),
            Feature::Expiry => build_table([("x-message-ttl", AMQPValue::LongInt(SHORT_TTL_MS))]),
            _ => build_table([]),
        };
        if !matches!(self.flow.feature, Feature::Expiry | Feature::Rejection) {
            return topology.declare_queues(&self.queues, durable, &arguments);
        }
        let text = |text: &str| AMQPValue::LongString(text.into());
        arguments.insert("x-dead-letter-exchange".into(), text(""));
        arguments.insert("x-dead-letter-routing-key".into(), text(&self.queues[0]));
        topology.declare_queues(&self.queues, durable, &build_table([]))?;
        topology.declare_queues(std::slice::from_ref(&self.address.key), durable, &arguments)
    }

    fn declare_routing(&self, topology: &mut Topology) -> Result<()> {
        let Address { exchange, key } = &self.address;
        let extra_bindings = match self.flow.routing {
            Routing::Queue => return Ok(()),
            Routing::SharedTopic => 0,
            Routing::Topic { extra_bindings } => {
                topology.declare_exchange(
                    exchange,
                    "topic",
                    self.flow.persistent,
                    build_table([]),
                )?;
                extra_bindings
            }
            Routing::Headers { extra_bindings } => {
                topology.declare_exchange(
                    exchange,
                    "headers",
                    self.flow.persistent,
                    build_table([]),
                )?;
                extra_bindings
            }
            Routing::Exchange(kind) => {
                let (kind, arguments) = get_exchange_declaration(kind);
                topology.declare_exchange(exchange, kind, self.flow.persistent, arguments)?;
                0
            }
        };
        let binding = |queue, variant| {
            let (key, arguments) = self.build_binding(variant);
            (queue, key, arguments)
        };
        let unused_queue = [format!("{key}.decoy")];
        if extra_bindings > 0 {
            topology.declare_queues(&unused_queue, self.flow.persistent, &build_table([]))?;
        }
        let matching = self.queues.iter().map(|queue| binding(queue, 0));
        let non_matching = (1..=extra_bindings).map(|variant| binding(&unused_queue[0], variant));
        topology.bind(exchange, matching.chain(non_matching))
    }

    /// Returns a binding's key and arguments. Only `variant` 0 matches the route's messages.
    fn build_binding(&self, variant: u64) -> (String, FieldTable) {
        if let Routing::Headers { .. } = self.flow.routing {
            let mut arguments = build_routing_headers(variant);
            arguments.insert("x-match".into(), AMQPValue::LongString("all".into()));
            return (String::new(), arguments);
        }
        let key = match variant {
            0 if self.flow.routing == Routing::Exchange(ExchangeKind::ConsistentHash) => "1".into(),
            0 => self.address.build_pattern("*", self.flow),
            _ if variant.is_multiple_of(2) => format!("*.other{variant}.#"),
            _ => format!("other{variant}.*"),
        };
        (key, build_table([]))
    }

    pub fn add_publishers(&self, run: &ScenarioRun, event_loop: &mut EventLoop) -> Result<()> {
        for _ in 0..self.flow.publishers {
            let (client, batch) =
                Client::connect_publisher(&run.args.broker, self.flow, &self.address)?;
            event_loop.add_publisher(self.index, client, batch)?;
            run.progress.advance(1)?;
        }
        Ok(())
    }

    pub fn add_consumers(&self, run: &mut ScenarioRun, event_loop: &mut EventLoop) -> Result<()> {
        let broker = &run.args.broker;
        let key = &self.address.key;
        let mut queues = self.queues.iter().cycle();
        for queue in queues.by_ref().take(self.flow.consumers) {
            event_loop.add_consumer(
                self.index,
                Client::connect_consumer(broker, self.flow, &self.address, queue)?,
            )?;
            run.progress.advance(1)?;
        }
        if let Some(queue) = queues.next().filter(|_| self.flow.feature == Feature::StalledConsumer)
        {
            event_loop.add_stalled_consumer(Client::connect_consumer(
                broker,
                self.flow,
                &self.address,
                queue,
            )?);
        }
        if self.flow.feature == Feature::Rejection {
            event_loop.add_intermediate_consumer(
                self.index,
                amqp::connect_consumer(
                    broker,
                    &Flow { consume_mode: ConsumeMode::Reject, ..*self.flow },
                    key,
                )?,
            )?;
        }
        if (self.flow.to, self.flow.routing) == (Protocol::Stomp, Routing::Queue)
            && let Err(error) = run.topology.adopt_queue(key)
        {
            run.progress.warn(&format!("/queue/{key} will be left behind: {error:#}"));
        }
        Ok(())
    }
}

/// Returns the type name and arguments for an exchange of `kind`.
fn get_exchange_declaration(kind: ExchangeKind) -> (&'static str, FieldTable) {
    match kind {
        ExchangeKind::Direct => ("direct", build_table([])),
        ExchangeKind::Fanout => ("fanout", build_table([])),
        ExchangeKind::ConsistentHash => ("x-consistent-hash", build_table([])),
        ExchangeKind::Deduplication => (
            "x-message-deduplication",
            build_table([("x-cache-size", AMQPValue::LongInt(DEDUP_CACHE_SIZE))]),
        ),
        ExchangeKind::Delayed => (
            "x-delayed-message",
            build_table([("x-delayed-type", AMQPValue::LongString("direct".into()))]),
        ),
    }
}
