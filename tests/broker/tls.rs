//! TLS on every listener: traffic, client certificates, invalid files and reloading.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use rustix::process::{Signal, kill_process};
use rustls::version::{TLS12, TLS13};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use trivium::broker::admin::NewPassword;
use trivium::{ClientCert, Listener};

use crate::harness::amqp::*;
use crate::harness::mqtt::{AtLeastOnce, Connect, MqttClient, build_publish, clean_session};
use crate::harness::raw_amqp::{RawAmqpClient, TuneParams, method};
use crate::harness::stomp::{StompClient, open_web_socket};
use crate::harness::tls::{CertificateAuthority, LISTENER_PAIRS, TlsClient};
use crate::harness::{
    BrokerProcess, HasListeners, TestBroker, expect_command_error, wait_until, with_timeout,
};

const CONNECT: &str = "CONNECT\naccept-version:1.2\n\n\0";

/// Starts `trivium serve` with the files of a [`CertificateAuthority`] in `cert_dir`, which may be
/// a symlink.
fn start_tls_broker(cert_dir: &Path) -> BrokerProcess {
    start_tls_broker_with_flags(cert_dir, &[])
}

fn start_tls_broker_with_flags(cert_dir: &Path, flags: &[&str]) -> BrokerProcess {
    let files = [("cert", "server.pem"), ("key", "server.key"), ("ca", "ca.pem")];
    let files = files.map(|(flag, name)| format!("--tls-{flag}={}", cert_dir.join(name).display()));
    let ports = LISTENER_PAIRS.map(|(_, tls)| format!("--{tls}=0"));
    let tls_flags = files.iter().chain(&ports).map(String::as_str);
    BrokerProcess::start(&Vec::from_iter(tls_flags.chain(flags.iter().copied())))
}

/// Sends `frames` and a TLS `close_notify`, and returns everything received before the broker's
/// `close_notify`.
async fn exchange_frames(
    broker: &impl HasListeners,
    client: &TlsClient,
    frames: &str,
) -> io::Result<String> {
    let (mut stream, mut response) =
        (client.connect(broker.address(Listener::Stomps)).await?, String::new());
    stream.write_all(frames.as_bytes()).await?;
    stream.get_mut().1.send_close_notify();
    stream.flush().await?;
    with_timeout("close_notify", stream.read_to_string(&mut response)).await?;
    Ok(response)
}

async fn is_accepted(broker: &impl HasListeners, client: &TlsClient) -> bool {
    exchange_frames(broker, client, CONNECT)
        .await
        .is_ok_and(|response| response.starts_with("CONNECTED"))
}

async fn is_external_offered(broker: &impl HasListeners) -> bool {
    let mut raw_client = RawAmqpClient::connect(broker).await;
    raw_client.write(b"AMQP\0\0\x09\x01").await;
    let (_, method!(Connection, connection::Start { mechanisms, .. })) =
        raw_client.read_method().await
    else {
        panic!("expected connection.start")
    };
    mechanisms.to_string().contains("EXTERNAL")
}

#[tokio::test(flavor = "multi_thread")]
async fn small_and_large_messages_cross_every_listener() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    for version in [&TLS12, &TLS13] {
        let tunnel =
            authority.build_client_with_versions(&[version], None).open_tunnel(&broker).await;
        let amqp = AmqpClient::connect(&tunnel).await;
        let mut mqtt =
            MqttClient::connect_and_subscribe(&tunnel, clean_session(""), "out", AtLeastOnce).await;
        for listener in [Listener::Stomp, Listener::WebStomp] {
            let mut stomp = StompClient::connect(&tunnel, listener).await;
            stomp.subscribe("/topic/in", "").await;
            for len in [1, 16 << 10, 3 << 20] {
                let body =
                    String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(len));
                assert!(
                    amqp.publish("amq.topic", "in", &body, persistent_properties()).await.is_ack()
                );
                assert!(stomp.read_message().await.text() == body);
                stomp.send("/topic/out", &body).await;
                assert!(mqtt.receive().await.payload == body);
                mqtt.publish(build_publish("in", &body, AtLeastOnce)).await;
                assert!(stomp.read_message().await.text() == body);
            }
        }
        assert!(open_web_socket(&tunnel, Listener::WebMqtt, "/mqtt", &[]).await.is_ok());
    }
}

#[tokio::test]
async fn frames_sent_with_close_notify_are_processed_and_answered() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let send = "SEND\ndestination:/queue/q\npersistent:true\n\nlast\0DISCONNECT\nreceipt:bye\n\n\0";
    let response =
        exchange_frames(&broker, &authority.build_client(None), &[CONNECT, send].concat())
            .await
            .unwrap();
    assert!(response.contains("receipt-id:bye"), "{response}");
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["last"]);
}

#[tokio::test]
async fn a_client_certificate_is_verified_whether_or_not_it_is_required() {
    let (authority, untrusted_ca) = (CertificateAuthority::new(), CertificateAuthority::new());
    for cert_mode in [ClientCert::Required, ClientCert::Optional] {
        let broker = TestBroker::start_with(|config| {
            authority.configure_tls(config);
            config.tls.as_mut().unwrap().client_cert = cert_mode;
        })
        .await;
        for (identity, expected) in [
            (Some(authority.issue_certificate("guest")), true),
            (Some(untrusted_ca.issue_certificate("guest")), false),
            (None, cert_mode == ClientCert::Optional),
        ] {
            for version in [&TLS12, &TLS13] {
                let client = authority.build_client_with_versions(&[version], identity.as_ref());
                assert_eq!(
                    is_accepted(&broker, &client).await,
                    expected,
                    "{cert_mode:?} {version:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn login_by_certificate_is_off_until_tls_login_from_is_set() {
    let authority = CertificateAuthority::new();
    let client = authority.build_client(Some(&authority.issue_certificate("admin")));
    for (extra_flag, expected) in [(None, false), (Some("--tls-login-from=common-name"), true)] {
        let mut flags = vec!["--admin-user=admin", "--admin-password=secret"];
        flags.extend(extra_flag);
        let broker = start_tls_broker_with_flags(authority.directory.path(), &flags);
        let tunnel = client.open_tunnel(&broker).await;
        assert_eq!(is_external_offered(&tunnel).await, expected);
        let (_, reply) = RawAmqpClient::log_in(&tunnel, "EXTERNAL", b"").await.read_method().await;
        assert_eq!(matches!(reply, method!(Connection, connection::Tune { .. })), expected);
        for username in [None, Some("admin".into())] {
            let mqtt =
                MqttClient::connect(&tunnel, Connect { username, ..clean_session("") }).await;
            assert_eq!(mqtt.connack.reason_code as u8 == 0, expected);
        }
        for listener in [Listener::Stomp, Listener::WebStomp] {
            let reply = StompClient::open(&tunnel, listener).await.send_connect("").await;
            assert_eq!(reply.command == "CONNECTED", expected);
        }
        assert!(AmqpClient::log_in(&tunnel, "admin", "secret", "%2f").await.is_ok());
    }
}

#[tokio::test]
async fn external_is_offered_only_for_a_certificate_that_names_a_user() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let tunnel = authority
        .build_client(Some(&authority.issue_certificate("device")))
        .open_tunnel(&broker)
        .await;
    assert!(!is_external_offered(&tunnel).await);
    let error =
        StompClient::open(&tunnel, Listener::Stomp).await.send_expecting_error("CONNECT").await;
    assert_eq!(error.text(), "Access refused for the client certificate");
    broker.server.broker().admin().put_user("device", NewPassword::Clear, None).unwrap();
    assert!(is_external_offered(&tunnel).await);
    assert!(!is_external_offered(&authority.build_client(None).open_tunnel(&broker).await).await);
}

#[tokio::test]
async fn an_expired_client_certificate_cannot_resume_a_session() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let check_version = async |version| {
        // A client caches its sessions. On a slow machine the certificate may expire before use.
        let mut accepted = None;
        wait_until("a login before the expiry", async || {
            let expiry = SystemTime::now() + Duration::from_secs(2);
            let identity = authority.issue_with_expiry("guest", expiry);
            let client = authority.build_client_with_versions(&[version], Some(&identity));
            accepted = is_accepted(&broker, &client).await.then_some((client, identity, expiry));
            accepted.is_some()
        })
        .await;
        let (client, identity, expiry) = accepted.unwrap();
        let create_client = || authority.build_client_with_versions(&[version], Some(&identity));
        wait_until("the expiry", async || {
            SystemTime::now() > expiry && !is_accepted(&broker, &create_client()).await
        })
        .await;
        assert!(!is_accepted(&broker, &client).await, "{version:?}");
    };
    tokio::join!(check_version(&TLS12), check_version(&TLS13));
}

#[tokio::test]
async fn a_certificate_of_a_removed_ca_cannot_resume_a_session() {
    let (authority, removed) = (CertificateAuthority::new(), CertificateAuthority::new());
    let [kept_pem, removed_pem] =
        [&authority, &removed].map(|ca| fs::read_to_string(ca.file_path("ca.pem")).unwrap());
    fs::write(authority.file_path("ca.pem"), kept_pem.clone() + &removed_pem).unwrap();
    let broker = start_tls_broker(authority.directory.path());
    let identity = removed.issue_certificate("guest");
    let clients = [&TLS12, &TLS13]
        .map(|version| authority.build_client_with_versions(&[version], Some(&identity)));
    for client in &clients {
        assert!(is_accepted(&broker, client).await);
    }
    fs::write(authority.file_path("ca.pem"), kept_pem).unwrap();
    let create_client = || authority.build_client(Some(&identity));
    wait_until("the reload", async || !is_accepted(&broker, &create_client()).await).await;
    for client in &clients {
        assert!(!is_accepted(&broker, client).await);
    }
}

#[tokio::test]
async fn the_server_chain_is_completed_from_tls_ca() {
    let root = CertificateAuthority::new();
    let upper = root.create_intermediate("upper");
    let (lower, same_name) =
        (upper.create_intermediate("lower"), upper.create_intermediate("lower"));
    let bundle = [&same_name, &root, &upper, &lower]
        .map(|ca| fs::read_to_string(ca.file_path("ca.pem")).unwrap());
    fs::write(lower.file_path("ca.pem"), bundle.concat()).unwrap();
    let broker = TestBroker::start_with(|config| lower.configure_tls(config)).await;
    let stream = root.build_client(None).connect(broker.address(Listener::Amqps)).await.unwrap();
    assert_eq!(stream.get_ref().1.peer_certificates().unwrap().len(), 3);
}

#[test]
fn required_client_certificates_keep_unconfigured_plain_listeners_on_loopback() {
    let authority = CertificateAuthority::new();
    let start = |extra_flags: &[&str]| {
        let data_dir = TempDir::new().unwrap();
        let mut command = BrokerProcess::new_command();
        command
            .arg("serve")
            .arg("--data-dir")
            .arg(data_dir.path())
            .current_dir(&authority.directory);
        command.args(["--tls-cert=server.pem", "--tls-key=server.key", "--tls-ca=ca.pem"]);
        command.args(Listener::TLS.iter().map(|listener| format!("--{listener}=0")));
        command.args(["--bind=0.0.0.0", "--amqp=0"]).args(extra_flags);
        BrokerProcess::from_command(command, data_dir)
    };
    // The second broker finds the default ports in use.
    for broker in [start(&[]), start(&[])] {
        for &listener in Listener::ALL.iter().chain(Listener::TLS) {
            let expected = !listener.is_tls() && listener != Listener::Amqp;
            assert_eq!(broker.address(listener).ip().is_loopback(), expected, "{listener}");
        }
    }
    let ports = ["--mqtt=off", "--stomp=off", "--web-stomp=off", "--web-mqtt=off"];
    let broker = start(&[&ports[..], &["--tls-client-cert=optional"]].concat());
    assert!(broker.address(Listener::Http).ip().is_unspecified());
}

#[tokio::test]
async fn a_plain_client_gets_an_alert_and_a_stalled_handshake_times_out() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let (alert, partial_hello) = (Some(&21), b"\x16\x03\x01\x02\x00\x01");
    for (first_bytes, expected) in [(&b"AMQP\0\0\x09\x01"[..], alert), (partial_hello, None)] {
        let mut stream = TcpStream::connect(broker.address(Listener::Amqps)).await.unwrap();
        stream.write_all(first_bytes).await.unwrap();
        let mut response = Vec::new();
        with_timeout("the connection to close", stream.read_to_end(&mut response)).await.unwrap();
        assert_eq!(response.first(), expected);
    }
}

#[tokio::test]
async fn shutdown_sends_connection_close_over_tls() {
    let authority = CertificateAuthority::new();
    let broker = TestBroker::start_with(|config| authority.configure_tls(config)).await;
    let tunnel = authority.build_client(None).open_tunnel(&broker).await;
    let mut raw_client = RawAmqpClient::open(&tunnel, TuneParams::default()).await;
    let (stopped, (_, code, ..)) = tokio::join!(broker.server.stop(), raw_client.read_close());
    assert_eq!((stopped.ok(), code), (Some(()), 320));
}

#[tokio::test]
async fn valid_certificate_files_are_reloaded_and_invalid_ones_ignored() {
    let (old, new, mount) =
        (CertificateAuthority::new(), CertificateAuthority::new(), TempDir::new().unwrap());
    let [old_client, new_client] =
        [&old, &new].map(|ca| ca.build_client(Some(&ca.issue_certificate("guest"))));
    let link = mount.path().join("current");
    symlink(&old.directory, &link).unwrap();
    let broker = start_tls_broker(&link);
    let mut connected =
        StompClient::connect(&old_client.open_tunnel(&broker).await, Listener::Stomp).await;
    let old_ca_client = new.build_client(Some(&old.issue_certificate("guest")));

    fs::copy(new.file_path("server.key"), old.file_path("server.key")).unwrap();
    wait_until("a warning", async || broker.read_log().contains("is not the key of the first"))
        .await;
    assert!(is_accepted(&broker, &old_client).await);

    symlink(&new.directory, mount.path().join("next")).unwrap();
    fs::rename(mount.path().join("next"), &link).unwrap();
    wait_until("the new certificate", async || is_accepted(&broker, &new_client).await).await;
    assert!(
        !is_accepted(&broker, &old_client).await && !is_accepted(&broker, &old_ca_client).await
    );
    connected.send("/topic/still", "here").await;

    kill_process(broker.pid(), Signal::HUP).unwrap();
    wait_until("a third load", async || broker.read_log().matches("loaded the TLS").count() == 3)
        .await;
}

#[test]
fn an_error_names_the_invalid_file() {
    let authority = CertificateAuthority::new();
    let read = |name| fs::read_to_string(authority.file_path(name)).unwrap();
    let write = |name, bytes: &[u8]| fs::write(authority.file_path(name), bytes).unwrap();
    write("der", authority.issue_certificate("server").certificate.der());
    write("cut", &read("server.pem").as_bytes()[..200]);
    write("locked", read("server.key").replace("PRIVATE", "ENCRYPTED PRIVATE").as_bytes());
    write("windows", format!("\u{feff}{}", read("ca.pem").replace('\n', "\r\n")).as_bytes());
    for (flag, expected) in [
        ("--tls-cert=none", "tls-cert needs a PEM file: cannot read none: No such file"),
        ("--tls-cert=der", "tls-cert needs a PEM file: der is UTF-16 or binary"),
        ("--tls-cert=server.key", "tls-cert server.key: it has no BEGIN CERTIFICATE line"),
        ("--tls-cert=windows", "server.key is not the key of the first certificate in tls-cert"),
        ("--tls-key=server.pem", "tls-key server.pem: it has no complete private key"),
        ("--tls-key=locked", "tls-key locked: the key is encrypted"),
        ("--tls-ca=cut", "tls-ca cut: a certificate in it is damaged or cut short"),
        ("--tls-client-cert=required", "tls-client-cert needs tls-ca"),
    ] {
        let mut command = BrokerProcess::build_serve_command(&authority.file_path("data"));
        command.current_dir(&authority.directory);
        let error = expect_command_error(command.args([
            "--tls-cert=server.pem",
            "--tls-key=server.key",
            flag,
        ]));
        assert!(error.contains(expected), "{error}");
    }
    for flag in ["--amqps=0", "--tls-cert=server.pem", "--tls-ca=ca.pem"] {
        let error = expect_command_error(
            BrokerProcess::build_serve_command(&authority.file_path("data")).arg(flag),
        );
        assert!(error.ends_with("tls-cert and tls-key\n"), "{error}");
    }
}

/// The load generator checks count and order, so a short run of it is a test of both sides.
#[test]
fn the_load_generator_runs_over_every_listener() {
    let authority = CertificateAuthority::new();
    let broker = start_tls_broker(authority.directory.path());
    let mut bench = BrokerProcess::new_command();
    bench.args(["bench", "amqp-tls", "amqp-1MB", "mqtt-qos1", "stomp-acked", "web-mqtt-qos0"]);
    bench.args(["mqtt-reconnect-10k", "--count=20", "--tls"]);
    if cfg!(target_os = "linux") {
        bench.arg("web-stomp-idle-10k").arg(format!("--pid={}", broker.pid().as_raw_nonzero()));
    }
    bench.args(["--warmup=0", "--duration=100ms", "--timeout=30s", "--window=20"]);
    bench.args(["--tls-ca=ca.pem", "--tls-cert=server.pem", "--tls-key=server.key"]);
    // The plaintext flags also point at this broker, so that a bug cannot reach another one.
    let listeners = LISTENER_PAIRS.iter().flat_map(|&(plain, tls)| [(plain, tls), (tls, tls)]);
    bench.args(listeners.map(|(flag, listener)| format!("--{flag}={}", broker.address(listener))));
    let output = bench.current_dir(&authority.directory).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
