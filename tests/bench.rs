//! `trivium bench` against a minimal MQTT relay with fault injection.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Output};
use std::thread;
use std::time::Duration;

const CONNACK: [u8; 4] = [0x20, 2, 0, 0];
const CONNACK_BAD_PASSWORD: [u8; 4] = [0x20, 2, 0, 4];
const SUBACK: [u8; 5] = [0x90, 3, 0, 1, 0];
const PINGREQ: [u8; 2] = [0xc0, 0];
const PINGRESP: [u8; 2] = [0xd0, 0];

/// How long the relay delays each PINGRESP.
const PINGRESP_DELAY: Duration = Duration::from_millis(20);

/// Maps a message's number to how many copies of it the relay forwards.
type CopyCountFn = fn(u64) -> usize;

/// Serves one subscriber, one publisher and an optional bystander, the order in which the generator
/// connects.
fn start_relay(copy_count: CopyCountFn) -> SocketAddr {
    spawn_server(move |listener| {
        let mut subscriber = accept_client(&listener, &[&CONNACK, &SUBACK])?;
        let mut publisher = BufReader::new(accept_client(&listener, &[&CONNACK])?);
        thread::spawn(move || serve_bystander(&listener));
        for number in 0.. {
            let packet = read_packet(&mut publisher)?;
            subscriber.write_all(&packet.repeat(copy_count(number)))?;
        }
        Ok(())
    })
}

fn serve_bystander(listener: &TcpListener) -> io::Result<()> {
    let mut bystander = accept_client(listener, &[&CONNACK])?;
    while read_packet(&mut bystander)? == PINGREQ {
        thread::sleep(PINGRESP_DELAY);
        bystander.write_all(&PINGRESP)?;
    }
    Ok(())
}

fn spawn_server(server: impl FnOnce(TcpListener) -> io::Result<()> + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(|| server(listener));
    address
}

/// Accepts a connection, and replies to its first packets with `responses`, in order.
fn accept_client(listener: &TcpListener, responses: &[&[u8]]) -> io::Result<TcpStream> {
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    for response in responses {
        read_packet(&mut socket)?;
        socket.write_all(response)?;
    }
    Ok(socket)
}

/// Every packet in these tests is short enough for a one-byte length.
fn read_packet(socket: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; 2];
    socket.read_exact(&mut packet)?;
    packet.resize(2 + usize::from(packet[1]), 0);
    socket.read_exact(&mut packet[2..])?;
    Ok(packet)
}

fn run_bench(broker: SocketAddr, arguments: &str) -> Output {
    let listeners = ["amqp", "mqtt", "stomp"].map(|protocol| format!("--{protocol}={broker}"));
    Command::new(env!("CARGO_BIN_EXE_trivium"))
        .args(["bench", "--warmup=0", "--duration=1s"])
        .args(listeners)
        .args(arguments.split(' '))
        .output()
        .unwrap()
}

#[track_caller]
fn assert_fails(output: Output, reason: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(stderr.contains(reason) && stderr.lines().count() == 1, "{stderr}");
}

#[test]
fn a_correct_broker_is_measured() {
    let output = run_bench(start_relay(|_| 1), "mqtt-qos0 --json --size=32 --window=100");
    assert!(output.status.success(), "{output:?}");
    let results: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(results[0]["scenario"], "mqtt-qos0");
    assert_eq!(results[0]["body_bytes"], 32);
    assert!(results[0]["per_second"].as_f64() > Some(0.0));
    assert!(results[0]["latency_us"]["p50"].as_f64() > Some(0.0));
    assert!(results[0]["latency_us"]["mean"].as_f64() > Some(0.0));
    assert!(results[0]["bystander_latency_us"].is_null());
}

#[test]
fn the_bystander_reports_the_ping_round_trip() {
    let output = run_bench(start_relay(|_| 1), "mqtt-ping --json --bystander");
    assert!(output.status.success(), "{output:?}");
    let results: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    for statistic in ["p50", "p99", "max"] {
        let round_trip_us = results[0]["bystander_latency_us"][statistic].as_f64();
        assert!(round_trip_us >= Some(PINGRESP_DELAY.as_micros() as f64), "{results}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_pid_adds_the_peak_memory() {
    let arguments = format!("mqtt-ping --json --pid={}", std::process::id());
    let output = run_bench(start_relay(|_| 1), &arguments);
    assert!(output.status.success(), "{output:?}");
    let results: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(results[0]["broker_peak_memory_bytes"].as_i64() > Some(0), "{results}");
}

#[test]
fn a_lost_message_fails_the_run() {
    let broker = start_relay(|number| usize::from(number != 7));
    assert_fails(run_bench(broker, "mqtt-qos0"), "message 7 was lost");
}

#[test]
fn a_repeated_message_fails_the_run() {
    let broker = start_relay(|number| if number == 7 { 2 } else { 1 });
    assert_fails(run_bench(broker, "mqtt-qos0"), "message 7 arrived twice");
}

#[test]
fn a_stall_fails_the_run() {
    let broker = start_relay(|number| usize::from(number < 3));
    assert_fails(run_bench(broker, "mqtt-ping --timeout=1s"), "4 sent, 3 delivered");
}

#[test]
fn a_refused_login_gives_the_reason() {
    let broker =
        spawn_server(|listener| accept_client(&listener, &[&CONNACK_BAD_PASSWORD]).map(drop));
    assert_fails(run_bench(broker, "mqtt-ping"), "BadUserNamePassword");
}

#[test]
fn a_silent_listener_times_out_on_every_protocol() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for protocol in ["amqp", "mqtt", "stomp"] {
        let arguments = format!("{protocol}-ping --timeout=100ms");
        assert_fails(run_bench(listener.local_addr().unwrap(), &arguments), "did not answer");
    }
}

#[test]
fn a_scenario_that_cannot_run_is_refused_before_any_other_starts() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for (arguments, reason) in [
        ("mqtt-ping kafka", "no scenario is named 'kafka'"),
        ("mqtt-ping mqtt-idle-10k", "needs --pid"),
        ("mqtt-ping mqtt-tls", "needs --tls-ca"),
        ("mqtt-ping mqtt-qos1 --window=70000", "at most 65535"),
    ] {
        assert_fails(run_bench(listener.local_addr().unwrap(), arguments), reason);
    }
}
