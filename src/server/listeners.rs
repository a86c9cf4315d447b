//! The table of listeners, from which their names, default ports and dispatch derive.
//!
//! To add a protocol:
//!
//! 1. In `protocols.rs`, add its shared state to `Protocols`, and a `serve_*` method for each of
//!    TCP and WebSocket that it supports. The same method serves the TLS listener.
//! 2. Add a row to the table below for each listener.
//! 3. Add each listener's flag to `Options` in `cli/config/mod.rs`, and map it in
//!    `cli/config/listeners.rs`, which does not compile until then. The flag is also the
//!    environment variable and the TOML key, and needs a row in `docs/configuration.md`.
//!
//! The broker labels connections and counters by its own `Protocol` enum, which needs a variant
//! too.

use std::fmt;

use tokio::net::TcpStream;

use self::Handler::{Adapter, Management, Prometheus};
use self::Transport::{Plain, Tls};
use super::driver::AcceptedConnection;
use super::protocols::Protocols;

/// The properties of a [`Listener`].
struct ListenerSpec {
    /// The name in flags, TOML keys and logs.
    name: &'static str,
    /// The name in RabbitMQ's HTTP API.
    api_name: &'static str,
    /// `None` if the listener is off unless it is configured.
    default_port: Option<u16>,
    transport: Transport,
    handler: Handler,
}

#[derive(Clone, Copy)]
enum Transport {
    Plain,
    Tls,
}

/// How a listener's connections are served.
#[derive(Clone, Copy)]
pub(super) enum Handler {
    /// By a protocol adapter. The function is called once per connection, and spawns the task that
    /// drives the boxed adapter.
    Adapter(fn(&Protocols, Listener, TcpStream, AcceptedConnection)),
    /// By the management API and UI.
    Management,
    /// By the `/metrics` endpoint alone.
    Prometheus,
}

/// Defines [`Listener`] and `SPECS` from the same rows, so that a variant's discriminant is the
/// index of its [`ListenerSpec`].
macro_rules! define_listeners {
    ($(
        $(#[$doc:meta])*
        $variant:ident: $name:literal, $api_name:literal, $port:expr, $transport:expr, $handler:expr;
    )*) => {
        /// A protocol over a transport, with its own port.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Listener {
            $($(#[$doc])* $variant,)*
        }

        impl Listener {
            /// Every variant, in the order of the table.
            pub(crate) const VARIANTS: &[Self] = &[$(Self::$variant),*];
        }

        const SPECS: &[ListenerSpec] = &[$(ListenerSpec {
            name: $name,
            api_name: $api_name,
            default_port: $port,
            transport: $transport,
            handler: $handler,
        }),*];
    };
}

// Variant: name, API name, default port, transport, handler.
// `trivium serve` binds and reports the listeners in this order.
define_listeners! {
    /// AMQP 0-9-1 over TCP.
    Amqp: "amqp", "amqp", Some(5672), Plain, Adapter(Protocols::serve_amqp);
    /// MQTT over TCP.
    Mqtt: "mqtt", "mqtt", Some(1883), Plain, Adapter(Protocols::serve_mqtt);
    /// STOMP over TCP.
    Stomp: "stomp", "stomp", Some(61613), Plain, Adapter(Protocols::serve_stomp);
    /// STOMP over WebSocket, at `/ws`.
    WebStomp: "web-stomp", "http/web-stomp", Some(15674), Plain,
        Adapter(Protocols::serve_web_stomp);
    /// MQTT over WebSocket, at any path.
    WebMqtt: "web-mqtt", "http/web-mqtt", Some(15675), Plain, Adapter(Protocols::serve_web_mqtt);
    /// The management API and UI.
    Http: "http", "http", Some(15672), Plain, Management;
    /// Prometheus's `/metrics` over HTTP, without authentication.
    Metrics: "metrics", "http/prometheus", None, Plain, Prometheus;
    /// AMQP 0-9-1 over TLS.
    Amqps: "amqps", "amqp/ssl", Some(5671), Tls, Adapter(Protocols::serve_amqp);
    /// MQTT over TLS.
    Mqtts: "mqtts", "mqtt/ssl", Some(8883), Tls, Adapter(Protocols::serve_mqtt);
    /// STOMP over TLS.
    Stomps: "stomps", "stomp/ssl", Some(61614), Tls, Adapter(Protocols::serve_stomp);
    /// STOMP over WebSocket over TLS.
    WebStompTls: "web-stomp-tls", "https/web-stomp", Some(15673), Tls,
        Adapter(Protocols::serve_web_stomp);
    /// MQTT over WebSocket over TLS.
    WebMqttTls: "web-mqtt-tls", "https/web-mqtt", Some(15676), Tls,
        Adapter(Protocols::serve_web_mqtt);
    /// The management API and UI over TLS.
    Https: "https", "https", Some(15671), Tls, Management;
}

impl Listener {
    /// Every listener that needs no certificate, except [`Listener::Metrics`].
    pub const ALL: &[Self] = ListenerSubset::select_listeners(Plain).as_slice();

    /// Every listener that needs [`Config::tls`](crate::Config::tls).
    pub const TLS: &[Self] = ListenerSubset::select_listeners(Tls).as_slice();

    /// Whether the listener is one of [`Listener::TLS`].
    pub fn is_tls(self) -> bool {
        matches!(self.spec().transport, Tls)
    }

    /// The port of `trivium serve` if the listener is not configured; `None` if it is then off.
    pub(crate) fn default_port(self) -> Option<u16> {
        self.spec().default_port
    }

    /// Whether the listener serves the management API and UI.
    pub(crate) fn is_management(self) -> bool {
        matches!(self.handler(), Management)
    }

    /// The listener's name in RabbitMQ's HTTP API.
    pub(super) fn api_name(self) -> &'static str {
        self.spec().api_name
    }

    pub(super) fn handler(self) -> Handler {
        self.spec().handler
    }

    fn spec(self) -> &'static ListenerSpec {
        &SPECS[self as usize]
    }
}

/// Writes the listener's name as in the command-line flags.
impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.spec().name)
    }
}

/// A list of listeners that is built at compile time, where `Vec` and iterators are unavailable.
struct ListenerSubset {
    listeners: [Listener; SPECS.len()],
    len: usize,
}

impl ListenerSubset {
    /// Selects the listeners on `transport`, except plain ones that are off by default.
    const fn select_listeners(transport: Transport) -> Self {
        let mut subset = Self { listeners: [Listener::VARIANTS[0]; SPECS.len()], len: 0 };
        let mut index = 0;
        while index < SPECS.len() {
            let spec = &SPECS[index];
            if let (Tls, Tls, _) | (Plain, Plain, Some(_)) =
                (transport, spec.transport, spec.default_port)
            {
                subset.listeners[subset.len] = Listener::VARIANTS[index];
                subset.len += 1;
            }
            index += 1;
        }
        subset
    }

    const fn as_slice(&self) -> &[Listener] {
        self.listeners.split_at(self.len).0
    }
}
