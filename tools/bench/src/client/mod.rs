//! Minimal AMQP, MQTT and STOMP clients for the load generator.

pub mod amqp;
pub mod mqtt;
pub mod stomp;

use anyhow::Result;

use super::args::BrokerArgs;
use super::scenario::{Feature, Flow, Protocol};
use super::traffic::{Batch, DeliveryChecker, PLACEHOLDER};
use super::transport::Transport;

/// The content type and the headers of [`Feature::Properties`].
const CONTENT_TYPE: &str = "application/json";
const HEADERS: [(&str, &str); 5] = [
    ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
    ("tenant", "eu-west-retail"),
    ("event", "order.line.added"),
    ("schema-version", "3"),
    ("locale", "en-GB"),
];

/// A connection that has logged in and is ready for traffic.
pub struct Client {
    pub connection: Transport,
    pub session: Box<dyn Session>,
}

/// The protocol state of a connection after its handshake.
pub trait Session {
    /// Handles every complete frame in `input`, appends any responses to `output`, and returns the
    /// number of bytes consumed.
    ///
    /// This is called once per read, so there is no dynamic dispatch per message.
    fn decode(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        checker: &mut DeliveryChecker,
    ) -> Result<usize>;

    /// Closes the connection gracefully, so that the broker does not log a lost client.
    fn close(&self, connection: &mut Transport) -> Result<()>;
}

/// The exchange and routing key of a route's messages. MQTT topics and STOMP destinations are
/// derived from them.
pub struct Address {
    pub exchange: String,
    pub key: String,
}

impl Address {
    /// Returns the routing key of `flow`'s messages.
    pub fn build_routing_key(&self, flow: &Flow) -> String {
        self.build_pattern(PLACEHOLDER, flow)
    }

    /// Returns a pattern that matches `flow`'s routing keys. `wildcard` is the protocol's
    /// single-word wildcard.
    pub fn build_pattern(&self, wildcard: &str, flow: &Flow) -> String {
        match flow.feature {
            Feature::DistinctKeys => format!("{}.{wildcard}", self.key),
            _ => self.key.clone(),
        }
    }
}

impl Client {
    fn new(connection: Transport, session: impl Session + 'static) -> Self {
        Self { connection, session: Box::new(session) }
    }

    /// Connects a publisher, and encodes its batch of messages.
    pub fn connect_publisher(
        broker: &BrokerArgs,
        flow: &Flow,
        address: &Address,
    ) -> Result<(Self, Batch)> {
        let (client, batch) = match flow.from {
            Protocol::Amqp => amqp::connect_publisher(broker, flow, address),
            Protocol::Mqtt | Protocol::WebMqtt => mqtt::connect_publisher(broker, flow, address),
            Protocol::Stomp | Protocol::WebStomp => stomp::connect_publisher(broker, flow, address),
        }?;
        Ok((client, batch.for_flow(flow)))
    }

    /// Connects a consumer. AMQP consumes from `queue`; the other protocols subscribe to `address`.
    pub fn connect_consumer(
        broker: &BrokerArgs,
        flow: &Flow,
        address: &Address,
        queue: &str,
    ) -> Result<Self> {
        match flow.to {
            Protocol::Amqp => amqp::connect_consumer(broker, flow, queue),
            Protocol::Mqtt | Protocol::WebMqtt => mqtt::connect_consumer(broker, flow, address),
            Protocol::Stomp | Protocol::WebStomp => stomp::connect_consumer(broker, flow, address),
        }
    }
}

/// Feeds `input` to `session` one byte at a time, and returns the delivery count and the session's
/// output.
#[cfg(test)]
fn decode_bytewise(mut session: impl Session, flow: &Flow, input: &[u8]) -> Result<(u64, Vec<u8>)> {
    let (mut checker, mut output, mut consumed) = (DeliveryChecker::new(flow), Vec::new(), 0);
    for end in 1..=input.len() {
        consumed += session.decode(&input[consumed..end], &mut output, &mut checker)?;
    }
    Ok((checker.delivered, output))
}
