use std::time::{Duration, Instant};

use trivium::Listener;
use trivium::broker::admin::NewPassword;

use crate::harness::TestBroker;
use crate::harness::stomp::StompClient;

on_every_transport!(
    the_highest_common_version_is_chosen,
    an_invalid_first_frame_gets_a_specific_error,
    local_host_names_select_the_default_vhost,
    heartbeats_are_swapped_raised_and_sent,
    a_client_that_sends_heartbeats_stays_connected,
    shutdown_sends_an_error_frame,
);

async fn the_highest_common_version_is_chosen(transport: Listener) {
    let broker = TestBroker::start().await;
    for (offer, version) in
        [("", "1.0"), ("accept-version:1.0,1.1", "1.1"), ("accept-version:1.2, 1.0,2.0", "1.2")]
    {
        let connected = StompClient::open(&broker, transport).await.send_connect(offer).await;
        assert_eq!(&connected["version"], version);
        assert!(connected["server"].starts_with("Trivium/"));
    }
}

async fn an_invalid_first_frame_gets_a_specific_error(transport: Listener) {
    let broker = TestBroker::start().await;
    for (head, title, detail) in [
        ("SEND\ndestination:q", "Illegal command", "You must log in using CONNECT first"),
        ("CONNECT\naccept-version:2.0", "Version mismatch", "are 1.0,1.1,1.2"),
        ("STOMP\nlogin:guest\npasscode:no", "Bad CONNECT", "Access refused for user 'guest'"),
        ("CONNECT\nlogin:guest", "Bad CONNECT", "Access refused for user 'guest'"),
        ("CONNECT\nlogin:a\\tb\npasscode:x", "Bad CONNECT", "for user 'a\\tb'"),
        ("CONNECT\nhost:elsewhere", "Bad CONNECT", "Virtual host 'elsewhere' access denied"),
        ("CONNECT\nheart-beat:soon", "Invalid header", "heart-beat"),
        ("CONNECT\nheart-beat:1,99999999999999", "Invalid header", "heart-beat"),
        ("CONNECT\nlogin:\npasscode:eyJ9.e30.x", "Bad CONNECT", "'passcode' is not a valid token"),
    ] {
        let error = StompClient::open(&broker, transport).await.send_expecting_error(head).await;
        assert_eq!(&error["message"], title);
        assert!(error.text().contains(detail), "{}", error.text());
    }
    let mut client = StompClient::open(&broker, transport).await;
    client.send_frame("CONNECT\ncontent-length:100000", [b'x'; 100_000]).await;
    let error = client.read_error().await;
    assert_eq!(&error["message"], "Frame too large");
    assert!(error.text().contains("16384"), "{}", error.text());
}

#[tokio::test]
async fn a_passcode_is_accepted_literal_or_escaped_in_both_connect_frames() {
    let broker = TestBroker::start().await;
    for (password, passcode, expected) in [
        (r"a\b", r"a\b", "CONNECTED"),
        (r"a\new\\one\", r"a\new\\one\", "CONNECTED"),
        (r"a\new", r"a\new", "CONNECTED"),
        (r"a\b:c", r"a\\b\cc", "CONNECTED"),
        (r"a\\b", r"a\\\\c", "ERROR"),
    ] {
        let admin = broker.server.broker().admin();
        admin.put_user("guest", NewPassword::Plain(password), None).unwrap();
        for command in ["STOMP", "CONNECT"] {
            let mut client = StompClient::open(&broker, Listener::Stomp).await;
            let head = format!("{command}\naccept-version:1.2\nlogin:guest\npasscode:{passcode}");
            client.send_frame(&head, "").await;
            assert_eq!(client.read_frame().await.command, expected, "{head}");
        }
    }
}

#[tokio::test]
async fn an_error_never_contains_the_passcode() {
    let broker = TestBroker::start().await;
    let mut client = StompClient::open(&broker, Listener::Stomp).await;
    client.send_frame("STOMP\nlogin:guest\npasscode:secret\\t", "").await;
    let error = client.read_error().await;
    assert_eq!(&error["message"], "Bad CONNECT");
    assert!(!error.text().contains("secret"));
}

async fn local_host_names_select_the_default_vhost(transport: Listener) {
    let broker = TestBroker::start_with(|config| config.host_names = vec!["mq.test".into()]).await;
    for host in ["/", "localhost", "127.0.0.1", "::1", "[::1]", r"\c\c1", "MQ.test"] {
        let headers = format!("accept-version:1.2\nlogin:guest\npasscode:guest\nhost:{host}");
        let response = StompClient::open(&broker, transport).await.send_connect(&headers).await;
        assert_eq!(response.command, "CONNECTED", "{host}");
    }
}

async fn heartbeats_are_swapped_raised_and_sent(transport: Listener) {
    let broker = TestBroker::start().await;
    let mut client = StompClient::open(&broker, transport).await;
    let connected = client.send_connect("accept-version:1.2\nheart-beat:60000,10").await;
    assert_eq!(&connected["heart-beat"], "1000,60000");
    client.read_heartbeat().await;
    client.read_heartbeat().await;
}

#[tokio::test]
async fn a_client_that_misses_heartbeats_is_disconnected() {
    let broker = TestBroker::start().await;
    let (mut client, start) = (StompClient::open(&broker, Listener::Stomp).await, Instant::now());
    client.send_connect("accept-version:1.2\nheart-beat:1000,0").await;
    assert_eq!(&client.read_error().await["message"], "Missed heart-beats");
    assert!(start.elapsed() >= Duration::from_secs(3));
}

async fn a_client_that_sends_heartbeats_stays_connected(transport: Listener) {
    let broker = TestBroker::start().await;
    let (mut client, start) = (StompClient::open(&broker, transport).await, Instant::now());
    client.send_connect("accept-version:1.2\nheart-beat:1000,1000").await;
    while start.elapsed() < Duration::from_secs(4) {
        client.read_heartbeat().await;
        client.write("\r\n").await;
    }
    client.send("/queue/q", "still here").await;
}

async fn shutdown_sends_an_error_frame(transport: Listener) {
    let broker = TestBroker::start().await;
    let client = StompClient::connect(&broker, transport).await;
    let (_broker, error) = tokio::join!(broker.restart(), client.read_error());
    assert_eq!(&error["message"], "connection_forced");
}
