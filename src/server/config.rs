//! The configuration of a server.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use trivium_broker::Settings;
use trivium_broker::exchange::{ExchangeType, standard_types};

use super::{ClusterConfig, Listener, TlsConfig};

/// The data directory, the listeners and the broker settings of a [`Server`](crate::Server).
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The data directory. It is created if it does not exist.
    pub data_dir: PathBuf,
    /// The listeners and their addresses. With port 0 the operating system chooses a port.
    pub listeners: Vec<(Listener, SocketAddr)>,
    /// The listeners that fall back to a free port if theirs is in use.
    pub movable: Vec<Listener>,
    /// The listeners that also accept connections at their port on `[::1]`, if that can be bound.
    pub ipv6_loopback: Vec<Listener>,
    /// How long a connection is idle before TCP keepalive probes it.
    pub tcp_keepalive: Duration,
    /// A definitions file to import at start-up.
    pub definitions: Option<PathBuf>,
    /// The certificates for the listeners that [need them](Listener::TLS).
    pub tls: Option<TlsConfig>,
    /// The cluster configuration; `None` for a single node.
    pub cluster: Option<ClusterConfig>,
    /// The broker's limits and exchange types.
    pub settings: Settings,
    /// The limits on what MQTT clients may request.
    pub mqtt: trivium_mqtt::Settings,
    /// The server's host names. A STOMP client whose `host` header has one gets the default vhost.
    pub host_names: Vec<String>,
}

impl Config {
    /// Default settings, with `listeners`.
    pub fn new(data_dir: impl Into<PathBuf>, listeners: Vec<(Listener, SocketAddr)>) -> Self {
        Self {
            data_dir: data_dir.into(),
            listeners,
            movable: Vec::new(),
            ipv6_loopback: Vec::new(),
            tcp_keepalive: Duration::from_secs(60),
            definitions: None,
            tls: None,
            cluster: None,
            settings: Settings { exchange_types: build_bundled_types(), ..Settings::default() },
            mqtt: Default::default(),
            host_names: Vec::new(),
        }
    }

    /// Default settings, with every plain listener on a free loopback port.
    pub fn on_free_ports(data_dir: impl Into<PathBuf>) -> Self {
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        Self::new(data_dir, Listener::ALL.iter().map(|&listener| (listener, any_port)).collect())
    }
}

/// Returns the standard exchange types and the plugins bundled with Trivium.
fn build_bundled_types() -> Vec<Arc<dyn ExchangeType>> {
    let mut types = standard_types();
    types.push(Arc::new(trivium_consistent_hash::ConsistentHash));
    types.push(Arc::new(trivium_deduplication::Deduplication));
    types.push(Arc::new(trivium_delayed::Delayed));
    types
}
