//! The node: health, alarms, metrics, its listeners, and the limits on a request.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use trivium::Listener;

use super::start_broker;
use crate::harness::amqp::*;
use crate::harness::http::*;
use crate::harness::tls::CertificateAuthority;
use crate::harness::{BrokerProcess, HasListeners, TestBroker, with_timeout};

const GUEST_HEADERS: &str =
    "Host: localhost\r\nAuthorization: Basic Z3Vlc3Q6Z3Vlc3Q=\r\nConnection: close";

fn get_ephemeral_address() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// Sends `request`, and returns everything received. A connection reset after the response is not
/// an error.
async fn send_raw_request(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: String,
) -> String {
    let (_, mut response) = (stream.write_all(request.as_bytes()).await, Vec::new());
    let _ = with_timeout("the response", stream.read_to_end(&mut response)).await;
    String::from_utf8(response).unwrap()
}

#[tokio::test]
async fn an_alarm_fails_the_health_check_and_refuses_a_publish() {
    let (_broker, http) = start_broker().await;
    let node = format!(
        "nodes/{}",
        encode_path_segment(http.get("overview").await["node"].as_str().unwrap())
    );
    assert_eq!(http.get("health/checks/alarms").await, json!({"status": "ok"}));
    http.put(&format!("{node}/limits"), json!({"memory_bytes": 1})).await;
    let check = http.request("GET", "health/checks/local-alarms", Json::Null).await;
    assert_eq!(check.status, 503);
    assert_json_contains(
        &check.json(),
        json!({"status": "failed", "alarms": [{"resource": "memory"}]}),
    );
    assert_json_contains(&http.get(&node).await, json!({"mem_alarm": true, "mem_limit": 1}));
    let message = json!({"exchange": "", "payload": ""});
    assert_eq!(http.request("POST", "publish/%2F", message.clone()).await.status, 503);
    http.put(&format!("{node}/limits"), json!({"memory_fraction": 1})).await;
    http.post("publish/%2F", message).await;
    http.expect_bad_request("PUT", &format!("{node}/limits"), json!({"memory_fraction": 2})).await;
}

#[tokio::test]
async fn health_checks_cover_listeners_and_certificate_expiry() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| {
        authority.configure_tls(config);
        config.listeners.push((Listener::Https, get_ephemeral_address()));
    })
    .await;
    let (http, port) = (HttpClient::as_guest(&broker), broker.address(Listener::Mqtt).port());
    for (check, status) in [
        (&*format!("port-listener/{port}"), 200),
        ("port-listener/1", 503),
        ("protocol-listener/amqp091,mqtts,web-stomp,https", 200),
        ("protocol-listener/amqp,stream", 503),
        ("certificate-expiration/1/years", 200),
        ("certificate-expiration/5000/years", 503),
        ("certificate-expiration/1/ages", 400),
        ("ready-to-serve-clients", 200),
        ("virtual-hosts", 200),
    ] {
        assert_eq!(
            http.get_status("GET", &format!("health/checks/{check}")).await,
            status,
            "{check}"
        );
    }
    assert_eq!(http.get_status("GET", "aliveness-test/none").await, 404);

    let stream =
        authority.build_client(None).connect(broker.address(Listener::Https)).await.unwrap();
    let body = r#"{"username":"guest","password":"guest"}"#;
    let login = format!(
        "POST /api/login HTTP/1.1\r\n{GUEST_HEADERS}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    assert!(send_raw_request(stream, login).await.contains("SameSite=Strict; Secure"));
}

#[tokio::test]
async fn the_metrics_port_serves_only_metrics_and_escapes_labels() {
    let broker = TestBroker::start_with(|config| {
        config.listeners.push((Listener::Metrics, get_ephemeral_address()))
    })
    .await;
    let (amqp, name) = (AmqpClient::connect(&broker).await, "a\"} 1 \\");
    amqp.declare_queue(name, table! { "x-max-length" => 1 }).await;
    amqp.publish_to_queue(name, &["a", "b"]).await;
    let scraper = HttpClient::unauthenticated(&broker, Listener::Metrics);
    let mut text = scraper.request("GET", "/metrics", Json::Null).await.text;
    text +=
        &HttpClient::as_guest(&broker).request("GET", "/metrics/per-object", Json::Null).await.text;
    for line in [
        "rabbitmq_queue_messages_ready 1",
        "rabbitmq_connections 1",
        "# TYPE rabbitmq_global_messages_received_total counter",
        r#"rabbitmq_global_messages_received_total{protocol="amqp091"} 2"#,
        r#"trivium_messages_discarded_total{reason="maxlen"} 1"#,
        r#"rabbitmq_queue_messages{vhost="/",queue="a\"} 1 \\"} 1"#,
    ] {
        assert!(text.lines().any(|actual_line| actual_line == line), "{line} is not in {text}");
    }
    let syncs =
        text.lines().find_map(|line| line.strip_prefix("trivium_sync_duration_seconds_count "));
    assert!(
        text.contains(&format!("_bucket{{le=\"+Inf\"}} {}\n", syncs.unwrap()))
            && syncs != Some("0")
    );
    for path in ["/", "overview", "definitions"] {
        assert_eq!(scraper.as_user("guest", "guest").get_status("GET", path).await, 404);
    }
}

#[tokio::test]
async fn a_request_past_a_limit_is_refused_before_it_is_read() {
    let (broker, http) = start_broker().await;
    http.add_user("u", "management", None).await;
    let (huge, chunk) = ("Content-Length: 999999999\r\n\r\n", "x".repeat(40_000));
    for (request, status) in [
        (format!("PUT /api/queues/%2F/q HTTP/1.1\r\n{GUEST_HEADERS}\r\n{huge}"), 413),
        (format!("POST /api/definitions HTTP/1.1\r\n{GUEST_HEADERS}\r\n{huge}"), 413),
        (format!("POST /api/definitions HTTP/1.1\r\n{huge}"), 401),
        (format!("POST /api/definitions HTTP/1.1\r\nAuthorization: Basic dTp1\r\n{huge}"), 401),
        (
            format!(
                "POST /api/login HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n9c40\r\n{chunk}\r\n"
            ),
            413,
        ),
        (format!("GET / HTTP/1.1\r\nA: {chunk}{chunk}"), 431),
    ] {
        let stream = TcpStream::connect(broker.address(Listener::Http)).await.unwrap();
        let response = send_raw_request(stream, request).await;
        assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{status}: {response}");
    }
}

#[tokio::test]
async fn with_http_off_a_private_port_accepts_only_the_local_token() {
    struct ControlAddress(SocketAddr);
    impl HasListeners for ControlAddress {
        fn address(&self, _: Listener) -> SocketAddr {
            self.0
        }
    }
    let broker = TestBroker::start_with(|config| config.listeners.clear()).await;
    let path = broker.server.data_dir().join("ctl.json");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let file: Json = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let guest =
        HttpClient::as_guest(&ControlAddress(file["url"].as_str().unwrap()[7..].parse().unwrap()));
    assert_eq!(guest.get_status("GET", "whoami").await, 401);
    let local =
        guest.with_header("authorization", &format!("Bearer {}", file["token"].as_str().unwrap()));
    assert_eq!(local.get("whoami").await["tags"][0], "administrator");
    local.put("vhosts/v", Json::Null).await;
    local.put("queues/v/q", Json::Null).await;
    broker.server.stop().await.unwrap();
    assert!(!path.exists());
}

#[tokio::test]
async fn a_movable_listener_falls_back_when_its_port_is_in_use() {
    let occupant = TcpListener::bind(get_ephemeral_address()).unwrap();
    let used_address = occupant.local_addr().unwrap();
    let broker = TestBroker::start_with(|config| {
        (config.listeners, config.movable) =
            (vec![(Listener::Http, used_address)], vec![Listener::Http]);
    })
    .await;
    assert_ne!(broker.address(Listener::Http), used_address);
    assert_eq!(HttpClient::as_guest(&broker).get_status("GET", "whoami").await, 200);
}

#[tokio::test]
async fn log_lines_are_published_to_the_log_exchange() {
    let broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("log", "amq.rabbitmq.log", "warning").await;
    HttpClient::as_guest(&broker).as_user("nobody", "x").get_status("GET", "whoami").await;
    let line = get_body_text(&receive_delivery(&mut amqp.consume("log", 0).await).await);
    assert!(line.starts_with("login refused") && line.contains("nobody"), "{line}");
}

#[tokio::test]
async fn counters_keep_the_messages_of_a_deleted_vhost() {
    let (_broker, http) = start_broker().await;
    for count in 1..=2 {
        http.put("vhosts/v", Json::Null).await;
        http.post("publish/v", json!({"exchange": "", "payload": ""})).await;
        http.delete("vhosts/v").await;
        assert_eq!(http.get("overview").await["message_stats"]["publish"], count);
        let line = format!("received_total{{protocol=\"http\"}} {count}\n");
        assert!(http.request("GET", "/metrics", Json::Null).await.text.contains(&line));
    }
}
