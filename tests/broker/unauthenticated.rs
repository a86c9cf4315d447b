//! Any number of unauthenticated sockets cannot prevent a client from connecting.

use std::process::Command;

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::MqttClient;
use crate::harness::stomp::StompClient;
use crate::harness::tls::CertificateAuthority;
use crate::harness::{BrokerProcess, HasListeners, TestBroker, wait_until, with_timeout};

const EVICTION_WARNING: &str = "evicting unauthenticated connections";

/// Starts a broker with every listener, and an open-file limit that allows 64 connections.
fn start_with_low_file_limit(authority: &CertificateAuthority) -> BrokerProcess {
    let data_dir = TempDir::new().unwrap();
    let (serve, mut command) =
        (BrokerProcess::build_serve_command(data_dir.path()), Command::new("sh"));
    command.args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh"]);
    command.arg(serve.get_program()).args(serve.get_args()).arg("--metrics=0");
    command.args(Listener::TLS.iter().map(|listener| format!("--{listener}=0")));
    command.arg("--tls-cert").arg(authority.file_path("server.pem"));
    command.arg("--tls-key").arg(authority.file_path("server.key"));
    BrokerProcess::from_command(command, data_dir)
}

async fn open_sockets(
    broker: &impl HasListeners,
    listener: Listener,
    count: usize,
    initial_bytes: &[u8],
) -> Vec<TcpStream> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(broker.address(listener)).await.unwrap();
        // The broker may evict the connection during this write.
        let _ = socket.write_all(initial_bytes).await;
        sockets.push(socket);
    }
    sockets
}

/// Counts the sockets that the broker has neither closed nor written to.
fn count_pending(sockets: &[TcpStream]) -> usize {
    let is_waiting = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    sockets.iter().filter(|socket| socket.try_read(&mut [0]).is_err_and(is_waiting)).count()
}

#[tokio::test]
async fn only_unauthenticated_connections_are_evicted_at_the_open_file_limit() {
    let authority = CertificateAuthority::new();
    let broker = start_with_low_file_limit(&authority);
    let (amqp, http) = (AmqpClient::connect(&broker).await, HttpClient::as_guest(&broker));
    let mut device = MqttClient::connect_anonymous(&broker).await;
    let mut trace = http.stream_lines("trace/%2F").await;
    trace.read_line().await;
    amqp.declare_queue("q", table! {}).await;

    for &listener in [Listener::ALL, Listener::TLS, &[Listener::Metrics]].concat().iter() {
        let partial_handshake: &[u8] = match listener {
            Listener::Amqp => b"AMQ",
            Listener::Mqtt => b"\x10\x7f",
            _ if listener.is_tls() => b"\x16\x03\x01",
            _ => b"GET",
        };
        let mut sockets = open_sockets(&broker, listener, 50, b"").await;
        sockets.extend(open_sockets(&broker, listener, 50, partial_handshake).await);
        wait_until("the limit", async || count_pending(&sockets) <= 62).await;
        let mut new_client = StompClient::connect(&broker, Listener::Stomp).await;
        new_client.send("/queue/q", "in").await;
        // If the new client had waited for the login timeout, all sockets would be closed.
        assert!(count_pending(&sockets) > 0, "{listener}");
        assert_eq!(amqp.drain_queue("q").await, ["in"]);
    }
    device.ping().await;
    assert!(trace.read_line().await.is_some() && broker.read_log().contains(EVICTION_WARNING));
    assert_eq!(http.get_field_values("connections", "user").await.as_array().unwrap()[0], "guest");
}

#[tokio::test]
async fn unauthenticated_input_is_bounded_per_connection_and_in_total() {
    let broker = TestBroker::start().await;
    let earlier = open_sockets(&broker, Listener::Stomp, 1, b"").await;
    let mut oversized =
        open_sockets(&broker, Listener::Stomp, 1, &[b'\n'; 2 << 20]).await.remove(0);
    let _ = with_timeout("the connection to close", oversized.read(&mut [0])).await;
    assert_eq!(count_pending(&earlier), 1, "the login timeout has not elapsed");

    let partial_connect = [&b"\x10\xf0\xff\x07"[..], &[0; 127 << 10]].concat();
    let sockets = open_sockets(&broker, Listener::Mqtt, 300, &partial_connect).await;
    wait_until("some connections to be evicted", async || {
        count_pending(&sockets) <= (32 << 10) / 127
    })
    .await;
    assert!(count_pending(&sockets) > 0);
    MqttClient::connect_anonymous(&broker).await.ping().await;
}
