//! Trivium's MQTT adapter: versions 3.1, 3.1.1 and 5.0 on the broker's exchanges and queues.
//!
//! A topic is a routing key on `amq.topic`, a subscription is a binding, and a session is one
//! queue and a little protocol state. [`Mqtt`] holds the sessions, and makes an [`Adapter`] for
//! each connection.

mod admin;
mod aliases;
mod attachment;
mod connection;
mod handler;
mod handshake;
mod limits;
mod message;
mod operations;
mod pending_output;
mod queues;
mod records;
mod registry;
mod session;
mod shared_subscriptions;
mod store;
mod topic;
mod wire;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use trivium_broker::adapter::{Adapter, Peer};
use trivium_broker::{Broker, Client, Introduction, Protocol, User};

use crate::connection::Connection;
use crate::registry::Registry;

/// Upper limits on what clients may request. By default there are none.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// No session is kept longer than this after its connection has ended.
    pub session_expiry_max_s: u32,
    /// A version 5 client that requests a longer keep-alive, or none, is assigned this one. Older
    /// versions have no Server Keep Alive property and keep their own value.
    pub keep_alive_max_s: Option<NonZeroU16>,
    /// The `x-max-length` of each new session's queue, beyond which its oldest messages are dropped.
    pub session_messages_max: Option<u32>,
    /// The `x-message-ttl` of each new session's queue.
    pub session_message_ttl: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            session_expiry_max_s: session::NEVER_EXPIRES,
            keep_alive_max_s: None,
            session_messages_max: None,
            session_message_ttl: None,
        }
    }
}

/// A broker's MQTT sessions. Create one per broker, and clone it for each listener.
#[derive(Clone)]
pub struct Mqtt(Arc<Registry>);

impl Mqtt {
    /// Recovers the sessions that `broker` has stored.
    pub fn new(broker: Broker) -> Self {
        Self::with_settings(broker, Settings::default())
    }

    /// Recovers the sessions that `broker` has stored, and applies the limits in `settings`.
    pub fn with_settings(broker: Broker, settings: Settings) -> Self {
        let registry = Registry::new(broker, settings);
        registry
            .broker
            .register_protocol(Protocol::Mqtt, admin::MqttHandler(Arc::downgrade(&registry)));
        Self(registry)
    }

    /// Creates the adapter for a new connection.
    pub fn accept(&self, peer: Peer) -> impl Adapter + use<> {
        Connection::new(self.0.clone(), peer)
    }
}

/// Creates a client for the cleanup after a disconnected one, regardless of its user's current
/// permissions.
fn connect_as_broker(broker: &Broker, vhost: &str) -> Option<Client> {
    broker.has_vhost(vhost).then(|| connect_as_user(broker, vhost, User::broker(), None))?
}

/// Creates a client that acts as `user` for a disconnected one. An error is logged, since that client
/// cannot receive it.
fn connect_as_user(
    broker: &Broker,
    vhost: &str,
    user: User,
    client_id: Option<&str>,
) -> Option<Client> {
    let introduction = Introduction { protocol: Protocol::Mqtt, client_id, ..Default::default() };
    let client = broker.create_internal_client(user, vhost, introduction);
    client.map_err(|error| log_cleanup_error::<()>(Err(error))).ok()
}

fn log_cleanup_error<T>(result: trivium_broker::Result<T>) {
    if let Err(error) = result {
        let error = error.to_string();
        tracing::warn!("cleanup for a disconnected MQTT client failed: {}", error.escape_debug());
    }
}
