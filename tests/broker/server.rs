//! The `trivium` command: startup, shutdown, and data directory maintenance.

use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use rustix::process::Signal;
use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::http::HttpClient;
use crate::harness::mqtt::MqttClient;
use crate::harness::raw_amqp::{
    RawAmqpClient, TuneParams, encode_header_frame, encode_publish_frame, method,
};
use crate::harness::stomp::{StompClient, open_web_socket};
use crate::harness::{
    BrokerProcess, HasListeners, TestBroker, expect_command_error, wait_until, with_timeout,
};

fn run_store_check(broker: &BrokerProcess, flags: &[&str]) -> (bool, String) {
    let output = BrokerProcess::new_command()
        .args(["store", "check", "--data-dir"])
        .arg(broker.data_dir())
        .args(flags)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_broker_listens_on_loopback_and_prints_its_addresses() {
    let broker = BrokerProcess::start(&[]);
    assert!(Listener::ALL.iter().all(|&listener| broker.address(listener).ip().is_loopback()));
    assert_eq!(
        broker.startup_lines.last().unwrap(),
        &format!("data           {}", broker.data_dir().display())
    );
}

/// A broker's ports on `[::1]`.
struct Ipv6Loopback<'a>(&'a BrokerProcess);

impl HasListeners for Ipv6Loopback<'_> {
    fn address(&self, listener: Listener) -> SocketAddr {
        (Ipv6Addr::LOCALHOST, self.0.address(listener).port()).into()
    }
}

#[tokio::test]
async fn default_listeners_also_serve_ipv6_loopback() {
    let process = BrokerProcess::start(&[]);
    if TcpListener::bind("[::1]:0").is_err() {
        // This machine has no IPv6, so the broker must serve IPv4 alone.
        return RawAmqpClient::open(&process, TuneParams::default()).await.open_channel(2).await;
    }
    let broker = Ipv6Loopback(&process);
    RawAmqpClient::open(&broker, TuneParams::default()).await;
    assert_eq!(MqttClient::connect_anonymous(&broker).await.connack.reason_code as u8, 0);
    StompClient::connect(&broker, Listener::Stomp).await;
    StompClient::connect(&broker, Listener::WebStomp).await;
    assert!(open_web_socket(&broker, Listener::WebMqtt, "/mqtt", &[]).await.is_ok());
    assert_eq!(HttpClient::as_guest(&broker).get_status("GET", "whoami").await, 200);

    // The test can bind a port on [::1] only if the broker has not.
    for flag in ["--bind=127.0.0.1", "--amqp=127.0.0.1:0"] {
        let process = BrokerProcess::start(&[flag]);
        TcpListener::bind(Ipv6Loopback(&process).address(Listener::Amqp)).unwrap();
    }
}

/// On a machine without IPv6 the bind fails for the test as it does for the broker.
#[tokio::test]
async fn the_broker_starts_when_it_cannot_bind_ipv6_loopback() {
    let occupant = TcpListener::bind("[::1]:0");
    let port = occupant.as_ref().map_or(0, |socket| socket.local_addr().unwrap().port());
    let broker = BrokerProcess::start(&[&format!("--amqp={port}")]);
    RawAmqpClient::open(&broker, TuneParams::default()).await;
    let warning = format!("cannot listen for amqp on [::1]:{port}");
    assert_eq!(broker.read_log().contains(&warning), occupant.is_ok());
}

/// Makes the kernel drop every packet that `stream` receives, as if its host had lost power.
#[cfg(target_os = "linux")]
fn drop_incoming_packets(stream: &tokio::net::TcpStream) {
    const BPF_RETURN_CONSTANT: u16 = 0x06;
    let accept_zero_bytes = socket2::SockFilter::new(BPF_RETURN_CONSTANT, 0, 0, 0);
    socket2::SockRef::from(stream).attach_filter(&[accept_zero_bytes]).unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn tcp_keepalive_requeues_the_messages_of_an_unreachable_consumer() {
    let broker = BrokerProcess::start_with_env(&[], &[("TRIVIUM_TCP_KEEPALIVE", "1s")]);
    let amqp = AmqpClient::connect(&broker).await;
    let mut consumers = Vec::new();
    // The first consumer is within its heartbeat timeout, like a device that has its radio off.
    let cases = [("asleep", 600, false), ("idle", 0, true), ("unreachable", 0, false)];
    for (queue, heartbeat, is_reachable) in cases {
        amqp.declare_queue(queue, table! {}).await;
        amqp.publish_to_queue(queue, &["unacknowledged"]).await;
        let mut consumer =
            RawAmqpClient::open(&broker, TuneParams { heartbeat, ..TuneParams::default() }).await;
        consumer.consume(queue).await;
        for _ in ["deliver", "header", "body"] {
            consumer.read_frame().await;
        }
        // Keepalive starts only when all that the broker sent is acknowledged.
        socket2::SockRef::from(&consumer.0).set_tcp_quickack(true).unwrap();
        if !is_reachable {
            drop_incoming_packets(&consumer.0);
        }
        consumers.push(consumer);
    }
    wait_until("the requeue", async || amqp.get_ready_count("unreachable").await == Some(1)).await;
    assert_eq!(
        (amqp.get_ready_count("idle").await, amqp.get_ready_count("asleep").await),
        (Some(0), Some(0))
    );
}

#[test]
fn a_port_or_data_directory_in_use_gives_a_one_line_error() {
    let (broker, other_data_dir) = (BrokerProcess::start(&[]), tempfile::tempdir().unwrap());
    assert!(
        expect_command_error(&mut BrokerProcess::build_serve_command(broker.data_dir()))
            .contains("is in use by another broker")
    );
    let address = broker.address(Listener::Amqp);
    let error = expect_command_error(
        BrokerProcess::build_serve_command(other_data_dir.path()).arg(format!("--amqp={address}")),
    );
    assert!(error.starts_with(&format!("error: cannot listen for amqp on {address}: ")), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_closes_clients_properly_and_keeps_what_they_sent() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = BrokerProcess::start(&[]);
        let amqp = AmqpClient::connect(&broker).await;
        amqp.declare_queue("q", table! {}).await;
        amqp.publish_to_queue("q", &["held"]).await;
        amqp.get_message("q").await.unwrap();
        amqp.open_channel().await.publish_to_queue("q", &["unconfirmed"]).await;
        assert_eq!(amqp.get_ready_count("q").await, Some(1));
        let mut raw_client = RawAmqpClient::open(&broker, TuneParams::default()).await;
        let close_code = tokio::spawn(async move { raw_client.read_close().await.1 });
        assert!(broker.stop(signal).success());
        assert_eq!(close_code.await.unwrap(), 320);

        broker.start_again();
        let amqp = AmqpClient::connect(&broker).await;
        for expected in [("held", true), ("unconfirmed", false)] {
            let delivery = amqp.get_message("q").await.unwrap();
            assert_eq!((&*get_body_text(&delivery), delivery.redelivered), expected);
        }
    }
}

#[tokio::test]
async fn an_unresponsive_client_does_not_block_shutdown() {
    let broker = TestBroker::start().await;
    let _unresponsive =
        RawAmqpClient::open(&broker, TuneParams { heartbeat: 2, ..TuneParams::default() }).await;
    with_timeout("the stop", broker.server.stop()).await.unwrap();
}

#[tokio::test]
async fn corruption_prevents_startup_until_the_data_directory_is_repaired() {
    let mut broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["first", "the unlucky one", "last"]).await;
    amqp.connection.close(200, "OK".into()).await.unwrap();
    broker.stop(Signal::TERM);
    assert_eq!(
        run_store_check(&broker, &[]),
        (true, "readable: 3 messages in 1 durable queues\nno damage found\n".into())
    );

    let log = broker.data_dir().join("0000000000000000.log");
    let mut bytes = std::fs::read(&log).unwrap();
    let corrupt_offset = memchr::memmem::find(&bytes, b"unlucky").unwrap();
    bytes[corrupt_offset] ^= 1;
    std::fs::write(&log, bytes).unwrap();
    // A message before the checkpoint only quarantines its queue. The checkpoint stops the start.
    let checkpoint = broker.data_dir().join("checkpoint");
    let mut bytes = std::fs::read(&checkpoint).unwrap();
    bytes[20] ^= 1;
    std::fs::write(&checkpoint, bytes).unwrap();
    assert!(
        expect_command_error(&mut BrokerProcess::build_serve_command(broker.data_dir()))
            .contains("checkpoint is damaged at offset ")
    );
    for (flags, succeeds) in [(&[][..], false), (&["--repair"], true)] {
        let (succeeded, report) = run_store_check(&broker, flags);
        assert!(
            succeeded == succeeds && report.contains("lost from queue \"q\": 1 messages"),
            "{report}"
        );
    }
    assert!(log.with_extension("log.damaged").exists());
    broker.start_again();
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["first", "last"]);
}

#[tokio::test]
async fn the_memory_alarm_blocks_publishers_and_is_logged() {
    let broker = BrokerProcess::start(&["--memory-limit=1MB"]);
    wait_until("the alarm", async || broker.read_log().contains("Memory alarm")).await;
    let mut publisher = RawAmqpClient::open(&broker, TuneParams::default()).await;
    publisher
        .write(&[encode_publish_frame(1, "q"), encode_header_frame(1, 0, &[0, 0])].concat())
        .await;
    assert_eq!(
        publisher.read_method().await,
        (0, method!(Connection, connection::Blocked { reason: "low on memory".into() }))
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn running_out_of_file_descriptors_stops_nothing() {
    let broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    let low_limit = rustix::process::Rlimit { current: Some(40), maximum: Some(40) };
    rustix::process::prlimit(Some(broker.pid()), rustix::process::Resource::Nofile, low_limit)
        .unwrap();
    let mut sockets = Vec::new();
    for _ in 0..60 {
        sockets.push(RawAmqpClient::connect(&broker).await);
    }
    wait_until("the limit", async || broker.read_log().contains("cannot accept a connection"))
        .await;
    amqp.publish_to_queue("q", &["meanwhile"]).await;
    drop(sockets);
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["meanwhile"]);
}
