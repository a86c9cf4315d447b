//! Behaviour specific to STOMP over WebSocket, and the WebSocket transport itself.

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use trivium::Listener::{self, WebStomp};

use crate::harness::stomp::{StompClient, WebSocket, open_web_socket};
use crate::harness::{BrokerProcess, HasListeners, TestBroker, with_timeout};

async fn read_message(socket: &mut WebSocket) -> Message {
    with_timeout("a message", socket.next()).await.unwrap().unwrap()
}

async fn connect_socket(broker: &TestBroker, headers: &str) -> WebSocket {
    let (mut socket, _) = open_web_socket(broker, WebStomp, "/ws", &[]).await.unwrap();
    socket
        .send(Message::text(format!("CONNECT\naccept-version:1.2\n{headers}\n\0")))
        .await
        .unwrap();
    assert!(read_message(&mut socket).await.to_text().unwrap().starts_with("CONNECTED\n"));
    socket
}

#[tokio::test]
async fn the_first_known_subprotocol_is_echoed() {
    let broker = TestBroker::start().await;
    for (offer, chosen) in [("v12.stomp,v11.stomp", "v12.stomp"), ("chat, v10.stomp", "v10.stomp")]
    {
        let headers = [("sec-websocket-protocol", offer)];
        let (_, response) = open_web_socket(&broker, WebStomp, "/ws?a=b", &headers).await.unwrap();
        assert_eq!(response.headers()["sec-websocket-protocol"], chosen);
    }
}

#[tokio::test]
async fn other_requests_get_an_http_error() {
    let broker = TestBroker::start().await;
    assert!(open_web_socket(&broker, WebStomp, "/ws/", &[]).await.is_ok());
    assert_eq!(open_web_socket(&broker, WebStomp, "/", &[]).await.err(), Some(404));
    let oversized = format!("GET /ws HTTP/1.1\r\nCookie: {}", "x".repeat(32 << 10));
    for (request, status) in
        [("GET /ws HTTP/1.1\r\n\r\n", 400), ("\0\0\r\n\r\n", 400), (&oversized, 431)]
    {
        let mut stream = TcpStream::connect(broker.address(WebStomp)).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        with_timeout("a response", stream.read_to_string(&mut response)).await.unwrap();
        assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{response}");
    }
}

#[tokio::test]
async fn each_frame_is_a_message_of_text_unless_it_is_not_utf_8() {
    let broker = TestBroker::start().await;
    let mut socket = connect_socket(&broker, "").await;
    let send = "SEND\ndestination:/topic/t\n";
    let frames = format!("SUBSCRIBE\ndestination:/topic/t\n\n\0{send}\nžluť 🌡\0{send}\n");
    socket.feed(Message::text(frames)).await.unwrap();
    socket.send(Message::binary(&b"\xff\0"[..])).await.unwrap();
    let Message::Text(text) = read_message(&mut socket).await else { panic!("expected text") };
    assert!(text.starts_with("MESSAGE\n") && text.ends_with("content-length:11\n\nžluť 🌡\0\n"));
    let Message::Binary(bytes) = read_message(&mut socket).await else { panic!("expected binary") };
    assert!(bytes.starts_with(b"MESSAGE\n") && bytes.ends_with(b"content-length:1\n\n\xff\0\n"));
}

#[tokio::test]
async fn pings_and_closes_are_answered_and_nothing_before_them_is_lost() {
    let broker = TestBroker::start().await;
    let mut socket = connect_socket(&broker, "").await;
    socket.feed(Message::Ping("hello".into())).await.unwrap();
    socket.feed(Message::text("SEND\ndestination:q\n\nlast words\0")).await.unwrap();
    socket.send(Message::Close(None)).await.unwrap();
    assert_eq!(read_message(&mut socket).await, Message::Pong("hello".into()));
    assert!(read_message(&mut socket).await.is_close());

    let mut client = StompClient::connect(&broker, Listener::Stomp).await;
    client.subscribe("q", "").await;
    assert_eq!(client.read_message().await.text(), "last words");
}

/// Three pings span more than the heartbeat timeout of three seconds.
#[tokio::test]
async fn pongs_keep_a_client_that_misses_its_heartbeats() {
    let broker = TestBroker::start().await;
    let mut hidden_tab = connect_socket(&broker, "heart-beat:1000,0\n").await;
    let mut unresponsive = connect_socket(&broker, "heart-beat:1000,0\n").await;
    for _ in 0..3 {
        assert!(read_message(&mut hidden_tab).await.is_ping());
    }
    StompClient::from(hidden_tab).send("q", "still here").await;

    let mut unanswered = Vec::new();
    with_timeout("a close", unresponsive.get_mut().read_to_end(&mut unanswered)).await.unwrap();
    assert!(String::from_utf8_lossy(&unanswered).contains("Missed heart-beats"));
}

#[tokio::test]
async fn only_pages_of_this_machine_or_of_allowed_sites_log_in_as_guest() {
    let broker = BrokerProcess::start(&["--allow-origin", "https://app.test"]);
    for (origin, expected) in [
        ("http://localhost", "CONNECTED"),
        ("http://localhost:8000", "CONNECTED"),
        ("https://127.0.0.1:8443", "CONNECTED"),
        ("http://[::1]", "CONNECTED"),
        ("http://[::1]:8000", "CONNECTED"),
        ("https://app.test", "CONNECTED"),
        ("http://app.test", "ERROR"),
        ("https://app.test:8443", "ERROR"),
        ("https://app.test.other.test", "ERROR"),
        ("http://localhost.other.test", "ERROR"),
        ("http://127.0.0.1.other.test", "ERROR"),
        ("http://192.0.2.1", "ERROR"),
        ("null", "ERROR"),
        ("", "ERROR"),
    ] {
        for credentials in ["", "login:guest\npasscode:guest"] {
            let opened = open_web_socket(&broker, WebStomp, "/ws", &[("origin", origin)]).await;
            let frame = StompClient::from(opened.unwrap().0).send_connect(credentials).await;
            assert_eq!(frame.command, expected, "{origin}");
        }
    }
    assert!(broker.read_log().contains("cannot connect from a page of 'http://app.test'"));
}
