//! The types that describe a scenario.

use std::num::NonZero;

use anyhow::{Result, ensure};

use super::args::Overrides;

/// The maximum size of a write: sockets accept little more at once, and a batch of large bodies
/// would otherwise occupy gigabytes.
const MAX_WRITE_BYTES: usize = 1 << 20;

/// MQTT has this many packet identifiers, and each unacknowledged message uses one.
const MAX_MQTT_IN_FLIGHT: u64 = u16::MAX as u64;

/// A named workload.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub summary: &'static str,
    pub workload: Workload,
    /// Every connection is over TLS.
    pub is_tls: bool,
}

/// The driver that runs a scenario, and its parameters.
#[derive(Clone, Copy, Debug)]
pub enum Workload {
    /// Publish and consume concurrently, for a fixed time.
    Flow(Flow),
    /// Publish `count` messages, and only then consume them.
    Backlog { flow: Flow, count: u64 },
    /// Publish `count` messages with random delays, then consume those that become due.
    Held { flow: Flow, count: u64 },
    /// Hold `count` subscribed connections open.
    Idle { protocol: Protocol, count: u64 },
    /// Publish `message_count` messages to `count` queues that have no consumers.
    Fanout { flow: Flow, count: u64, message_count: u64 },
    /// Publish `count` messages with random TTLs, and let them expire in their queue.
    TtlBacklog { flow: Flow, count: u64 },
    /// Publish `broadcast_count` messages to `count` MQTT sessions while they are offline.
    Offline { flow: Flow, count: u64, broadcast_count: u64 },
    /// Connect, subscribe and disconnect `count` clients.
    Churn { protocol: Protocol, count: u64 },
    /// Disconnect `count` MQTT devices, and reconnect them all at once.
    Reconnect { count: u64 },
    /// Retain `count` MQTT messages, and look a few up at a time.
    Retained { count: u64 },
    /// Retain `count` MQTT messages, and subscribe to a filter that must be compared with them all.
    RetainedScan { count: u64 },
    /// Declare, bind and delete `count` queues.
    Declare { count: u64, durable: bool },
}

/// The protocols, routing and message parameters of a stream of messages.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub from: Protocol,
    pub to: Protocol,
    pub routing: Routing,
    pub feature: Feature,
    pub confirm_mode: ConfirmMode,
    pub consume_mode: ConsumeMode,
    /// Persistent messages on durable queues.
    pub persistent: bool,
    /// Bytes in a body.
    pub size: usize,
    /// The maximum number of a route's messages that are unconfirmed or not yet delivered to its
    /// slowest consumer.
    pub window: u64,
    /// The maximum number of messages in a write, and the exact number in a transaction.
    pub batch: u64,
    /// The number of independent routes, each with its own publishers, queues and consumers.
    pub routes: usize,
    /// Publishers on each route, which write in round-robin order.
    pub publishers: usize,
    /// Consumers on each route. They share a queue's messages, and each get all of a topic's.
    pub consumers: usize,
    pub prefetch: u16,
    /// Messages a second on each route; `None` for as many as the window allows.
    pub rate: Option<u64>,
    /// Use MQTT 5 instead of 3.1.1.
    pub is_mqtt_5: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Amqp,
    Mqtt,
    Stomp,
    /// STOMP over WebSocket.
    WebStomp,
    /// MQTT over WebSocket.
    WebMqtt,
}

/// How a message is routed to its consumers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// Straight to a queue, by its name.
    Queue,
    /// Through `amq.topic`, which all three protocols share.
    SharedTopic,
    /// Through a topic exchange that also has `extra_bindings` bindings which never match.
    Topic { extra_bindings: u64 },
    /// Through a headers exchange that also has `extra_bindings` bindings which never match.
    Headers { extra_bindings: u64 },
    /// Through an exchange of this type, with one binding per queue.
    Exchange(ExchangeKind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    ConsistentHash,
    Deduplication,
    Delayed,
}

/// The feature under test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    Plain,
    /// Messages cycle through this many priorities.
    Priorities(u8),
    /// The queue and each message have a TTL that never elapses during a run.
    Ttl,
    /// Messages expire in a first queue, and are consumed from its dead-letter queue.
    Expiry,
    /// Messages are rejected from a first queue, and consumed from its dead-letter queue.
    Rejection,
    /// Acknowledged MQTT messages use QoS 2.
    ExactlyOnce,
    /// Messages have properties and headers typical of an application.
    Properties,
    /// MQTT subscribers have stored sessions.
    StoredSession,
    /// MQTT subscribers share one subscription.
    SharedSubscription,
    /// One more consumer subscribes to the topic, and never reads.
    StalledConsumer,
    /// Each message has a different routing key, so that a broker cannot cache the route.
    DistinctKeys,
    /// Each message has a different `x-deduplication-header`.
    DistinctIds,
    /// Each message has an `x-delay` of a millisecond.
    ShortDelay,
    /// Each message is due at a random time: after `lead_ms` from the start, and within `span_ms` more.
    RandomDelay {
        lead_ms: u64,
        span_ms: u64,
    },
    /// Each message expires at a random time, chosen as for `RandomDelay`.
    RandomTtl {
        lead_ms: u64,
        span_ms: u64,
    },
}

/// How the broker confirms a publish.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfirmMode {
    None,
    /// AMQP confirms, or MQTT QoS 1.
    Confirm,
    /// One AMQP transaction for each write.
    Transaction,
}

/// How a consumer receives and acknowledges messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConsumeMode {
    AutoAck,
    /// One acknowledgement for each message.
    Ack,
    /// One rejection, without requeueing, for each message.
    Reject,
    /// `basic.get`, with this many requests outstanding.
    Get(usize),
}

impl Workload {
    /// Returns the workload's flow and count, if it has them.
    pub fn parts_mut(&mut self) -> (Option<&mut Flow>, Option<&mut u64>) {
        match self {
            Self::Flow(flow) => (Some(flow), None),
            Self::Backlog { flow, count }
            | Self::Held { flow, count }
            | Self::Fanout { flow, count, .. }
            | Self::TtlBacklog { flow, count }
            | Self::Offline { flow, count, .. } => (Some(flow), Some(count)),
            Self::Idle { count, .. }
            | Self::Churn { count, .. }
            | Self::Reconnect { count }
            | Self::Retained { count }
            | Self::RetainedScan { count }
            | Self::Declare { count, .. } => (None, Some(count)),
        }
    }
}

impl Scenario {
    /// Returns this scenario with the applicable `overrides` applied.
    pub fn with_overrides(mut self, overrides: &Overrides) -> Result<Self> {
        let (flow, count) = self.workload.parts_mut();
        if let Some(flow) = flow {
            flow.apply_overrides(overrides)?;
        }
        if let Some(count) = count {
            *count = overrides.count.map_or(*count, u64::from);
        }
        if let Workload::Offline { broadcast_count, .. } = &mut self.workload {
            *broadcast_count = overrides.broadcasts.map_or(*broadcast_count, u64::from);
        }
        Ok(self)
    }
}

impl Flow {
    fn apply_overrides(&mut self, overrides: &Overrides) -> Result<()> {
        self.size = overrides.size.unwrap_or(self.size);
        self.window = overrides.window.map_or(self.window, u64::from);
        let count = |override_value: Option<NonZero<u16>>, default| {
            override_value.map_or(default, |count| count.get().into())
        };
        (self.routes, self.publishers) =
            (count(overrides.routes, self.routes), count(overrides.publishers, self.publishers));
        self.consumers = count(overrides.consumers, self.consumers);
        self.prefetch = overrides.prefetch.map_or(self.prefetch, u16::from);
        self.rate = overrides.rate.map(u64::from);
        let max_batch = (MAX_WRITE_BYTES / self.size.max(1)).max(1) as u64;
        let requested = overrides.batch.map_or(self.batch, u64::from);
        self.batch = requested.min(self.window).min(max_batch);
        let needs_packet_ids = matches!(self.from, Protocol::Mqtt | Protocol::WebMqtt)
            && self.confirm_mode != ConfirmMode::None;
        ensure!(
            !needs_packet_ids || self.window <= MAX_MQTT_IN_FLIGHT,
            "MQTT allows a window of at most {MAX_MQTT_IN_FLIGHT} above QoS 0"
        );
        Ok(())
    }

    /// Whether each message goes to one of the consumers.
    pub fn is_shared(&self) -> bool {
        self.consumers > 1
            && (self.routing == Routing::Queue || self.feature == Feature::SharedSubscription)
    }

    /// The number of sequences that each publisher numbers separately, because the broker may
    /// reorder messages between them but not within one.
    pub fn streams_per_publisher(&self) -> usize {
        match self.feature {
            Feature::Priorities(levels) => levels.into(),
            _ => 1,
        }
    }
}
