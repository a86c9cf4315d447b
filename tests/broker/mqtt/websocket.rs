//! MQTT over WebSocket.

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;
use trivium::Listener;

use crate::harness::mqtt::*;
use crate::harness::stomp::{WebSocket, open_web_socket};
use crate::harness::{TestBroker, with_timeout};

const CONNECT: &[u8] = b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01d";
const CONNACK: &[u8] = b"\x20\x02\0\0";

async fn open_socket(broker: &TestBroker, headers: &[(&'static str, &str)]) -> WebSocket {
    open_web_socket(broker, Listener::WebMqtt, "/mqtt", headers).await.unwrap().0
}

/// Reads the bytes of binary messages, until there are `len` or the socket closes.
async fn read_bytes(socket: &mut WebSocket, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        match with_timeout("a message", socket.next()).await.unwrap().unwrap() {
            Message::Binary(chunk) => bytes.extend(chunk),
            Message::Close(_) => break,
            other => panic!("{other:?}"),
        }
    }
    bytes
}

#[tokio::test]
async fn the_offered_subprotocol_is_echoed_on_both_paths() {
    let broker = TestBroker::start().await;
    for (path, offer) in [("/ws", "mqtt"), ("/mqtt", "mqtt"), ("/mqtt", "mqttv3.1")] {
        let headers = [("sec-websocket-protocol", offer)];
        let (_, response) =
            open_web_socket(&broker, Listener::WebMqtt, path, &headers).await.unwrap();
        assert_eq!(response.headers()["sec-websocket-protocol"], offer);
    }
}

#[tokio::test]
async fn every_path_is_served() {
    let broker = TestBroker::start().await;
    for path in ["/", "/ws/", "/mqtt/", "/behind/a/proxy?a=b"] {
        let (mut socket, _) = open_web_socket(&broker, Listener::WebMqtt, path, &[]).await.unwrap();
        socket.send(Message::binary(CONNECT)).await.unwrap();
        assert_eq!(read_bytes(&mut socket, CONNACK.len()).await, CONNACK, "{path}");
    }
}

#[tokio::test]
async fn packets_may_be_split_over_messages_at_any_offset() {
    let broker = TestBroker::start().await;
    let publish = [&b"\x30\xcb\x01\0\x01t"[..], &[0xff; 200]].concat();
    let sent = [CONNECT, b"\x82\x06\0\x01\0\x01t\0", &publish].concat();
    let expected = [CONNACK, b"\x90\x03\0\x01\0", &publish].concat();
    for step in [1, 2, 7, 100, sent.len()] {
        let mut socket = open_socket(&broker, &[]).await;
        for chunk in sent.chunks(step) {
            socket.send(Message::binary(chunk.to_vec())).await.unwrap();
        }
        assert_eq!(read_bytes(&mut socket, expected.len()).await, expected, "{step}");
    }
}

#[tokio::test]
async fn both_transports_have_the_same_sessions() {
    let broker = TestBroker::start().await;
    let mut by_tcp = MqttClient::connect(&broker, persistent_session("d")).await;
    let mut socket = open_socket(&broker, &[]).await;
    socket.send(Message::binary(&b"\x10\x0d\0\x04MQTT\x04\0\0\0\0\x01d"[..])).await.unwrap();
    assert_eq!(read_bytes(&mut socket, 4).await, b"\x20\x02\x01\0");
    assert_eq!(by_tcp.read_disconnect_reason().await, 0x8e);
}

#[tokio::test]
async fn a_text_message_ends_the_connection() {
    let broker = TestBroker::start().await;
    let mut socket = open_socket(&broker, &[]).await;
    socket.send(Message::text(str::from_utf8(CONNECT).unwrap())).await.unwrap();
    assert_eq!(read_bytes(&mut socket, usize::MAX).await, b"");
}

#[tokio::test]
async fn a_cross_origin_anonymous_connect_is_rejected() {
    let broker = TestBroker::start().await;
    let mut socket = open_socket(&broker, &[("origin", "https://example.com")]).await;
    socket.send(Message::binary(CONNECT)).await.unwrap();
    assert_eq!(read_bytes(&mut socket, usize::MAX).await, b"\x20\x02\0\x04");
}
