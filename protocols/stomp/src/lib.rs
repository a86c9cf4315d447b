//! STOMP 1.0, 1.1 and 1.2, with RabbitMQ's destinations and headers.
//!
//! [`Stomp::accept`] makes the [`Adapter`] for one connection, whatever its transport. It reads
//! frames, and after CONNECT hands each to a session, which turns it into calls on the broker's
//! [`Client`](trivium_broker::Client). `docs/stomp.md` describes what a client sees.

mod admin;
mod connect;
mod connection;
mod destination;
mod error;
mod frame;
mod limits;
mod properties;
mod scan;
mod session;

use std::net::IpAddr;
use std::sync::Arc;

use trivium_broker::adapter::{Adapter, Peer};
use trivium_broker::{Broker, Protocol};

/// A broker's STOMP service. Clones share it.
#[derive(Clone)]
pub struct Stomp {
    broker: Broker,
    host_names: Arc<[String]>,
}

impl Stomp {
    /// `host_names` are the broker's own names on the network. In a CONNECT frame's `host` header
    /// they mean the default vhost, as `localhost` and any IP address do.
    pub fn new(broker: Broker, host_names: &[String]) -> Self {
        broker.register_protocol(Protocol::Stomp, admin::Destinations);
        Self { broker, host_names: host_names.into() }
    }

    /// Creates the adapter for a new connection.
    pub fn accept(&self, peer: Peer) -> impl Adapter + use<> {
        connection::Connection::new(self.clone(), peer)
    }

    /// Whether `host` names this broker. Most clients send the host name that they connected to, as
    /// the specification recommends.
    fn is_own_name(&self, host: &str) -> bool {
        let mut names = self.host_names.iter().map(String::as_str).chain(["localhost"]);
        names.any(|name| name.eq_ignore_ascii_case(host))
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    }
}
