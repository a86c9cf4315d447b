//! The definitions of all scenarios.

use anyhow::{Context, Result};

use super::scenario::{
    ConfirmMode, ConsumeMode, ExchangeKind, Feature, Flow, Protocol, Routing, Scenario, Workload,
};

/// The base flow that the others derive from: one publisher, one queue and one consumer.
pub const AMQP: Flow = Flow {
    from: Protocol::Amqp,
    to: Protocol::Amqp,
    routing: Routing::Queue,
    feature: Feature::Plain,
    confirm_mode: ConfirmMode::None,
    consume_mode: ConsumeMode::AutoAck,
    persistent: false,
    size: 16,
    window: 2_000,
    batch: 500,
    routes: 1,
    publishers: 1,
    consumers: 1,
    prefetch: 1_000,
    rate: None,
    is_mqtt_5: false,
};

const ACKED: Flow =
    Flow { confirm_mode: ConfirmMode::Confirm, consume_mode: ConsumeMode::Ack, ..AMQP };

const DURABLE: Flow = Flow { persistent: true, size: 256, ..ACKED };

const TX: Flow = Flow { confirm_mode: ConfirmMode::Transaction, batch: 100, ..AMQP };

const DELAYED: Flow = build_exchange_flow(ExchangeKind::Delayed, Feature::Plain);

const FANOUT: Flow = Flow {
    confirm_mode: ConfirmMode::Confirm,
    publishers: 2,
    window: 1_000,
    ..build_exchange_flow(ExchangeKind::Fanout, Feature::Plain)
};

const SHARED: Flow = Flow { routing: Routing::SharedTopic, ..AMQP };

/// One MQTT publisher and one subscriber, at QoS 0.
pub const MQTT: Flow = Flow { from: Protocol::Mqtt, to: Protocol::Mqtt, ..SHARED };

const MQTT_ACKED: Flow = Flow {
    confirm_mode: ConfirmMode::Confirm,
    consume_mode: ConsumeMode::Ack,
    window: 500,
    batch: 100,
    ..MQTT
};

/// The body is large enough that a copy per session would be visible in time and memory.
const BROADCAST: Flow = Flow { size: 64 << 10, window: 16, batch: 16, ..MQTT_ACKED };

const STOMP: Flow = Flow { from: Protocol::Stomp, to: Protocol::Stomp, ..AMQP };

/// All scenarios, in the order in which they are listed and run.
#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    build_timed_scenario("amqp-16B", "one queue, auto-ack",
        Flow { window: 10_000, ..AMQP }),
    build_timed_scenario("amqp-1KB", "one queue, auto-ack",
        Flow { size: 1 << 10, batch: 100, ..AMQP }),
    build_timed_scenario("amqp-unbatched", "one message in each write",
        Flow { size: 256, window: 2_000, batch: 1, ..AMQP }),
    build_timed_scenario("amqp-1MB", "one queue, auto-ack",
        Flow { size: 1 << 20, window: 16, batch: 1, ..AMQP }),
    build_timed_scenario("amqp-properties", "six properties and five headers",
        Flow { feature: Feature::Properties, size: 256, ..AMQP }),
    build_timed_scenario("amqp-workers", "100 consumers of one queue, one ack per message",
        Flow { consumers: 100, prefetch: 10, ..ACKED }),
    build_timed_scenario("amqp-stalled", "a topic that a second consumer does not read",
        Flow { feature: Feature::StalledConsumer, ..SHARED }),
    build_timed_scenario("amqp-acked", "confirms, and one ack per message",
        ACKED),
    build_timed_scenario("amqp-durable", "confirms and acks, persistent",
        DURABLE),
    build_timed_scenario("amqp-durable-50q", "50 durable pairs, each with its own queue",
        Flow { routes: 50, window: 20, ..DURABLE }),
    build_timed_scenario("amqp-pairs-200", "200 durable pairs, each with one message in flight",
        Flow { routes: 200, size: 1 << 10, window: 1, batch: 1, ..DURABLE }),
    build_timed_scenario("amqp-durable-sync", "durable, one message at a time",
        Flow { window: 1, ..DURABLE }),
    build_timed_scenario("amqp-fanout-100", "100 queues on one topic",
        Flow { routing: Routing::Topic { extra_bindings: 0 }, consumers: 100,
            window: 500, batch: 100, ..AMQP }),
    build_timed_scenario("amqp-topic-10k", "a topic beside 10,000 wildcard bindings",
        Flow { routing: Routing::Topic { extra_bindings: 10_000 }, ..AMQP }),
    build_timed_scenario("amqp-headers", "a match on two headers, beside 20 other bindings",
        Flow { routing: Routing::Headers { extra_bindings: 20 }, ..AMQP }),
    build_timed_scenario("amqp-topic-keys", "amqp-topic-10k with another routing key each time",
        Flow { routing: Routing::Topic { extra_bindings: 10_000 }, feature: Feature::DistinctKeys, ..AMQP }),
    build_timed_scenario("amqp-direct", "a direct exchange",
        build_exchange_flow(ExchangeKind::Direct, Feature::Plain)),
    build_timed_scenario("amqp-consistent-hash", "x-consistent-hash, and another routing key each time",
        build_exchange_flow(ExchangeKind::ConsistentHash, Feature::DistinctKeys)),
    build_timed_scenario("amqp-deduplication", "x-message-deduplication, durable, and another id each time",
        Flow { routing: Routing::Exchange(ExchangeKind::Deduplication),
            feature: Feature::DistinctIds, ..DURABLE }),
    build_timed_scenario("amqp-undelayed", "x-delayed-message as a direct exchange, with no x-delay",
        DELAYED),
    build_timed_scenario("amqp-delayed", "x-delayed-message, durable, each message held for 1 ms",
        Flow { routing: DELAYED.routing, feature: Feature::ShortDelay, window: 10_000, ..DURABLE }),
    build_timed_scenario("amqp-priority", "10 priorities, one ack per message",
        Flow { feature: Feature::Priorities(10), consume_mode: ConsumeMode::Ack, ..AMQP }),
    build_timed_scenario("amqp-ttl", "queue and message TTLs that never run out, one ack per message",
        Flow { feature: Feature::Ttl, consume_mode: ConsumeMode::Ack, ..AMQP }),
    build_timed_scenario("amqp-ttl-expiry", "expired after 1 ms, then consumed as a dead letter",
        Flow { feature: Feature::Expiry, window: 10_000, ..AMQP }),
    build_timed_scenario("amqp-dead-letter", "rejected, then consumed as a dead letter",
        Flow { feature: Feature::Rejection, ..AMQP }),
    build_timed_scenario("amqp-tx", "one transaction per write",
        TX),
    build_timed_scenario("amqp-tx-durable", "one transaction per write, persistent, one ack per message",
        Flow { persistent: true, size: 256, consume_mode: ConsumeMode::Ack, ..TX }),
    build_timed_scenario("amqp-get", "basic.get, one request at a time",
        Flow { consume_mode: ConsumeMode::Get(1), ..AMQP }),
    build_timed_scenario("amqp-get-pipelined", "basic.get, 100 requests outstanding",
        Flow { consume_mode: ConsumeMode::Get(100), ..AMQP }),
    build_timed_scenario("amqp-ping", "one message in flight",
        Flow { window: 1, ..AMQP }),
    build_timed_scenario("mqtt-qos0", "one to one",
        Flow { window: 10_000, ..MQTT }),
    build_timed_scenario("mqtt-1KB", "one to one, QoS 0",
        Flow { size: 1 << 10, batch: 100, ..MQTT }),
    build_timed_scenario("mqtt-qos1", "one to one, clean sessions",
        MQTT_ACKED),
    build_timed_scenario("mqtt-qos2", "one to one, clean sessions",
        Flow { feature: Feature::ExactlyOnce, ..MQTT_ACKED }),
    build_timed_scenario("mqtt-topics", "QoS 0, and another topic each time",
        Flow { feature: Feature::DistinctKeys, window: 10_000, ..MQTT }),
    build_timed_scenario("mqtt-stalled", "QoS 0, beside a subscriber that does not read",
        Flow { feature: Feature::StalledConsumer, window: 10_000, ..MQTT }),
    build_timed_scenario("mqtt5-qos0", "one to one",
        Flow { is_mqtt_5: true, window: 10_000, ..MQTT }),
    build_timed_scenario("mqtt5-properties", "QoS 0, a content type and five user properties",
        Flow { is_mqtt_5: true, feature: Feature::Properties, size: 256, ..MQTT }),
    build_timed_scenario("mqtt5-stored", "QoS 1 to a stored session",
        Flow { is_mqtt_5: true, feature: Feature::StoredSession, ..MQTT_ACKED }),
    build_timed_scenario("mqtt5-shared", "QoS 1 to ten members of a shared subscription",
        Flow { is_mqtt_5: true, feature: Feature::SharedSubscription, consumers: 10, ..MQTT_ACKED }),
    build_timed_scenario("mqtt-fanout-100", "100 subscribers to one topic",
        Flow { consumers: 100, window: 150, batch: 50, ..MQTT }),
    build_timed_scenario("mqtt-unbatched", "one message in each write",
        Flow { size: 256, window: 2_000, batch: 1, ..MQTT }),
    build_timed_scenario("mqtt-fanin-1000", "1,000 publishers, one subscriber",
        Flow { publishers: 1_000, window: 1_000, batch: 1, ..MQTT }),
    build_timed_scenario("mqtt-pairs-1000", "1,000 pairs, each with one QoS 0 message in flight",
        Flow { routes: 1_000, size: 128, window: 1, batch: 1, ..MQTT }),
    build_timed_scenario("mqtt-ping", "one message in flight",
        Flow { window: 1, ..MQTT }),
    build_timed_scenario("web-mqtt-qos0", "one to one, both over WebSocket",
        Flow { from: Protocol::WebMqtt, to: Protocol::WebMqtt, window: 10_000, ..MQTT }),
    build_timed_scenario("stomp", "one /queue, ack auto",
        STOMP),
    build_timed_scenario("stomp-acked", "a receipt and one ack per message",
        Flow { confirm_mode: ConfirmMode::Confirm, consume_mode: ConsumeMode::Ack, ..STOMP }),
    build_timed_scenario("stomp-headers", "a content type and five headers",
        Flow { feature: Feature::Properties, size: 256, ..STOMP }),
    build_timed_scenario("web-stomp-fanout-1000", "1,000 WebSocket subscribers to one topic",
        Flow { from: Protocol::Stomp, to: Protocol::WebStomp, consumers: 1_000,
            window: 100, batch: 50, ..SHARED }),
    build_timed_scenario("stomp-ping", "one message in flight",
        Flow { window: 1, ..STOMP }),
    build_timed_scenario("mqtt-to-amqp", "QoS 0 to a queue bound to amq.topic",
        Flow { from: Protocol::Mqtt, ..SHARED }),
    build_timed_scenario("amqp-to-stomp", "amq.topic to a /topic subscription",
        Flow { to: Protocol::Stomp, ..SHARED }),
    build_tls_scenario("amqp-tls", "amqp-16B over TLS",
        Flow { window: 10_000, ..AMQP }),
    build_tls_scenario("amqp-1KB-tls", "amqp-1KB over TLS",
        Flow { size: 1 << 10, batch: 100, ..AMQP }),
    build_tls_scenario("mqtt-tls", "mqtt-qos0 over TLS",
        Flow { window: 10_000, ..MQTT }),
    build_tls_scenario("stomp-tls", "stomp over TLS",
        STOMP),
    build_scenario("amqp-backlog", "fill a durable queue with confirms, then drain it with acks",
        Workload::Backlog { flow: Flow { window: 10_000, ..DURABLE }, count: 5_000_000 }),
    build_scenario("amqp-held-10M", "hold messages for random times, then take them as 10,000 a second fall due",
        Workload::Held { flow: Flow { routing: DELAYED.routing, ..DURABLE }, count: 10_000_000 }),
    build_scenario("amqp-ttl-backlog", "fill a durable queue with random TTLs, of which 10,000 a second expire",
        Workload::TtlBacklog { flow: Flow { size: 16, window: 10_000, ..DURABLE }, count: 2_000_000 }),
    build_scenario("amqp-fanout-5000", "1,000 messages with confirms to queues that have no consumers",
        Workload::Fanout { flow: FANOUT, count: 5_000, message_count: 1_000 }),
    build_scenario("amqp-declare", "declare queues, bind each to a topic, delete them",
        Workload::Declare { count: 100_000, durable: false }),
    build_scenario("amqp-declare-durable", "amqp-declare with durable queues",
        Workload::Declare { count: 100_000, durable: true }),
    build_scenario("amqp-churn", "one client after another connects, declares a queue, consumes and leaves",
        Workload::Churn { protocol: Protocol::Amqp, count: 10_000 }),
    build_scenario("mqtt-churn", "one device after another connects, subscribes and leaves",
        Workload::Churn { protocol: Protocol::Mqtt, count: 10_000 }),
    build_scenario("mqtt-idle-10k", "memory per idle device with a subscription; needs --pid",
        Workload::Idle { protocol: Protocol::Mqtt, count: 10_000 }),
    build_scenario("web-stomp-idle-10k", "memory per idle WebSocket client with a subscription; needs --pid",
        Workload::Idle { protocol: Protocol::WebStomp, count: 10_000 }),
    build_scenario("mqtt-reconnect-10k", "devices with stored sessions, all coming back at once",
        Workload::Reconnect { count: 10_000 }),
    build_scenario("mqtt-offline-100k", "a broadcast to stored sessions, which then return for it",
        Workload::Offline { flow: BROADCAST, count: 100_000, broadcast_count: 1 }),
    build_scenario("mqtt-retained-1M", "retain messages, then subscribe to ten of them at a time",
        Workload::Retained { count: 1_000_000 }),
    build_scenario("mqtt-retained-scan", "retain messages, then 200 clients subscribe to a filter that matches none",
        Workload::RetainedScan { count: 500_000 }),
];

const fn build_exchange_flow(kind: ExchangeKind, feature: Feature) -> Flow {
    Flow { routing: Routing::Exchange(kind), feature, ..AMQP }
}

const fn build_scenario(name: &'static str, summary: &'static str, workload: Workload) -> Scenario {
    Scenario { name, summary, workload, is_tls: false }
}

const fn build_timed_scenario(name: &'static str, summary: &'static str, flow: Flow) -> Scenario {
    build_scenario(name, summary, Workload::Flow(flow))
}

const fn build_tls_scenario(name: &'static str, summary: &'static str, flow: Flow) -> Scenario {
    Scenario { is_tls: true, ..build_timed_scenario(name, summary, flow) }
}

/// Finds the scenario called `name`, ignoring case.
pub fn find_scenario(name: &str) -> Result<&'static Scenario> {
    SCENARIOS
        .iter()
        .find(|scenario| scenario.name.eq_ignore_ascii_case(name))
        .with_context(|| format!("no scenario is named '{name}'; --list shows them all"))
}
