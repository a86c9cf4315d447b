//! The AMQP 0-9-1 adapter, with RabbitMQ's extensions.
//!
//! [`Amqp::accept`] creates the adapter for one connection. Publishes, deliveries, acknowledgements
//! and content frames use this crate's zero-copy codec; every other method uses `amq-protocol`.

mod connection;
mod error;
mod final_replies;
mod frame;
mod handshake;
mod message;
mod method;
mod session;

use trivium_broker::Broker;
use trivium_broker::adapter::{Adapter, Peer};

/// Serves AMQP connections.
#[derive(Clone)]
pub struct Amqp {
    broker: Broker,
}

impl Amqp {
    /// Creates the AMQP service for `broker`.
    pub fn new(broker: Broker) -> Self {
        Self { broker }
    }

    /// Creates the adapter for a new connection.
    pub fn accept(&self, peer: Peer) -> impl Adapter + use<> {
        connection::Connection::new(self.broker.clone(), peer)
    }
}
