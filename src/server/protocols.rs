//! Creates the protocol adapter of each connection. The table in `listeners.rs` selects the
//! `serve_*` method.

use tokio::net::TcpStream;
use trivium_amqp::Amqp;
use trivium_broker::Broker;
use trivium_broker::adapter::{Adapter, Peer};
use trivium_mqtt::Mqtt;
use trivium_stomp::Stomp;

use super::driver::AcceptedConnection;
use super::tls::TlsLayer;
use super::websocket::{Endpoint, MessageFraming, WebSocket};
use super::{Config, Listener};

const WEB_STOMP: Endpoint = Endpoint {
    paths: Some(&["/ws", "/ws/"]),
    subprotocols: &["v12.stomp", "v11.stomp", "v10.stomp"],
    framing: MessageFraming::OnePerFrame,
};

const WEB_MQTT: Endpoint = Endpoint {
    // Mosquitto ignores the path, so its clients use any.
    paths: None,
    subprotocols: &["mqtt", "mqttv3.1"],
    framing: MessageFraming::BinaryChunks,
};

/// The state that each protocol shares among its connections, across all listeners.
pub struct Protocols {
    amqp: Amqp,
    mqtt: Mqtt,
    stomp: Stomp,
}

impl Protocols {
    pub fn new(broker: &Broker, config: &Config) -> Self {
        Self {
            amqp: Amqp::new(broker.clone()),
            mqtt: Mqtt::with_settings(broker.clone(), config.mqtt),
            stomp: Stomp::new(broker.clone(), &config.host_names),
        }
    }

    pub fn serve_amqp(
        &self,
        listener: Listener,
        stream: TcpStream,
        connection: AcceptedConnection,
    ) {
        let amqp = self.amqp.clone();
        spawn_connection(listener, stream, connection, move |peer| amqp.accept(peer));
    }

    pub fn serve_mqtt(
        &self,
        listener: Listener,
        stream: TcpStream,
        connection: AcceptedConnection,
    ) {
        let mqtt = self.mqtt.clone();
        spawn_connection(listener, stream, connection, move |peer| mqtt.accept(peer));
    }

    pub fn serve_stomp(
        &self,
        listener: Listener,
        stream: TcpStream,
        connection: AcceptedConnection,
    ) {
        let stomp = self.stomp.clone();
        spawn_connection(listener, stream, connection, move |peer| stomp.accept(peer));
    }

    pub fn serve_web_stomp(
        &self,
        listener: Listener,
        stream: TcpStream,
        connection: AcceptedConnection,
    ) {
        let stomp = self.stomp.clone();
        let accept = move |peer| stomp.accept(peer);
        spawn_connection(listener, stream, connection, |peer| {
            WebSocket::new(&WEB_STOMP, peer, accept)
        });
    }

    pub fn serve_web_mqtt(
        &self,
        listener: Listener,
        stream: TcpStream,
        connection: AcceptedConnection,
    ) {
        let mqtt = self.mqtt.clone();
        let accept = move |peer| mqtt.accept(peer);
        spawn_connection(listener, stream, connection, |peer| {
            WebSocket::new(&WEB_MQTT, peer, accept)
        });
    }
}

/// Serves `connection` on its own task with the adapter that `accept` returns, inside TLS if
/// `listener` requires it.
fn spawn_connection<A: Adapter + 'static>(
    listener: Listener,
    stream: TcpStream,
    connection: AcceptedConnection,
    accept: impl FnOnce(Peer) -> A + Send + 'static,
) {
    let tls = connection.server_state.tls.as_ref().filter(|_| listener.is_tls()).cloned();
    match tls {
        Some(tls) => connection.spawn(stream, move |peer| TlsLayer::new(&tls, peer, accept)),
        None => connection.spawn(stream, accept),
    }
}
