//! A STOMP client that sends only the frames that a test specifies, over TCP or WebSocket.

use std::collections::VecDeque;

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::client::Response;
use tokio_tungstenite::{WebSocketStream, client_async};
use trivium::Listener;

use super::{HasListeners, with_timeout};

/// A frame from the broker. Its headers are not unescaped.
#[derive(Debug)]
pub struct Frame {
    pub command: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Frame {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        let mut values = self.headers.iter().filter(|(header_name, _)| header_name == name);
        let value = values.next().map(|(_, value)| value.as_str());
        assert!(values.next().is_none(), "'{name}' is repeated in {self:?}");
        value
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// Removes one complete frame from `input`. The broker sends `content-length` with every body.
    fn decode(input: &mut Vec<u8>) -> Option<Self> {
        let start = input.iter().position(|&byte| byte != b'\n')?;
        let body_start = start + input[start..].windows(2).position(|pair| pair == b"\n\n")? + 2;
        let mut lines = str::from_utf8(&input[start..body_start - 2]).unwrap().split('\n');
        let command = lines.next().unwrap().to_owned();
        let headers = lines.map(|line| line.split_once(':').unwrap());
        let headers = headers.map(|(name, value)| (name.into(), value.into())).collect();
        let mut frame = Self { command, headers, body: Vec::new() };
        let end =
            body_start + frame.get_header("content-length").map_or(0, |len| len.parse().unwrap());
        assert_eq!(input.get(end..end + 2)?, b"\0\n");
        frame.body = input[body_start..end].to_vec();
        input.drain(..end + 2);
        Some(frame)
    }
}

impl std::ops::Index<&str> for Frame {
    type Output = str;

    fn index(&self, name: &str) -> &str {
        self.get_header(name).unwrap_or_else(|| panic!("no '{name}' in {self:?}"))
    }
}

pub type WebSocket = WebSocketStream<TcpStream>;

/// Opens a WebSocket with extra request `headers`. The error is the HTTP status of a rejected
/// upgrade.
pub async fn open_web_socket(
    broker: &impl HasListeners,
    listener: Listener,
    path: &str,
    headers: &[(&'static str, &str)],
) -> Result<(WebSocket, Response), u16> {
    let address = broker.address(listener);
    let mut request = format!("ws://{address}{path}").into_client_request().unwrap();
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    with_timeout("an upgrade", client_async(request, stream)).await.map_err(|error| match error {
        tokio_tungstenite::tungstenite::Error::Http(response) => response.status().as_u16(),
        other => panic!("{other}"),
    })
}

enum Transport {
    Tcp(TcpStream),
    WebSocket(Box<WebSocket>),
}

pub struct StompClient {
    transport: Transport,
    input: Vec<u8>,
    /// Messages received while waiting for a receipt.
    messages: VecDeque<Frame>,
}

impl From<WebSocket> for StompClient {
    fn from(socket: WebSocket) -> Self {
        Self::from_transport(Transport::WebSocket(socket.into()))
    }
}

impl StompClient {
    /// Opens a connection without sending CONNECT.
    pub async fn open(broker: &impl HasListeners, listener: Listener) -> Self {
        if listener == Listener::WebStomp {
            return open_web_socket(broker, listener, "/ws", &[]).await.unwrap().0.into();
        }
        let stream = TcpStream::connect(broker.address(listener)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self::from_transport(Transport::Tcp(stream))
    }

    fn from_transport(transport: Transport) -> Self {
        Self { transport, input: Vec::new(), messages: VecDeque::new() }
    }

    /// Connects and logs in with STOMP 1.2.
    pub async fn connect(broker: &impl HasListeners, listener: Listener) -> Self {
        Self::connect_with_version(broker, listener, "1.2").await
    }

    pub async fn connect_with_version(
        broker: &impl HasListeners,
        listener: Listener,
        version: &str,
    ) -> Self {
        let mut client = Self::open(broker, listener).await;
        let connected = client.send_connect(&format!("accept-version:{version}")).await;
        assert_eq!((&*connected.command, &connected["version"]), ("CONNECTED", version));
        client
    }

    /// Sends CONNECT with `headers`, and returns the response.
    pub async fn send_connect(&mut self, headers: &str) -> Frame {
        self.send_frame(&format!("CONNECT\n{headers}"), "").await;
        self.read_frame().await
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        match &mut self.transport {
            Transport::Tcp(stream) => stream.write_all(bytes.as_ref()).await.unwrap(),
            Transport::WebSocket(socket) => {
                socket.send(Message::binary(bytes.as_ref().to_vec())).await.unwrap();
            }
        }
    }

    /// Sends a frame. `head` is its command and headers, one per line.
    pub async fn send_frame(&mut self, head: &str, body: impl AsRef<[u8]>) {
        self.write([head.trim_end().as_bytes(), b"\n\n", body.as_ref(), b"\0"].concat()).await;
    }

    /// Sends a frame, and waits for its receipt.
    pub async fn send_with_receipt(&mut self, head: &str, body: impl AsRef<[u8]>) {
        self.send_frame(&format!("{}\nreceipt:asked", head.trim_end()), body).await;
        assert_eq!(self.read_receipt().await, "asked");
    }

    pub async fn send(&mut self, destination: &str, body: &str) {
        self.send_with_receipt(&format!("SEND\ndestination:{destination}"), body).await;
    }

    /// Subscribes with `destination` as the id, unless `headers` contains an `id`.
    pub async fn subscribe(&mut self, destination: &str, headers: &str) {
        let head = format!("SUBSCRIBE\ndestination:{destination}\n{headers}");
        self.send_with_receipt(&format!("{}\nid:{destination}", head.trim_end()), "").await;
    }

    /// Sends a frame that the broker must reject, and returns the ERROR frame.
    pub async fn send_expecting_error(mut self, head: &str) -> Frame {
        self.send_frame(&format!("{head}\nreceipt:rejected"), "").await;
        let error = self.read_error().await;
        assert_eq!(&error["receipt-id"], "rejected");
        error
    }

    pub async fn read_receipt(&mut self) -> String {
        self.expect_frame("RECEIPT").await["receipt-id"].to_owned()
    }

    /// Waits for an ERROR, and for the close that must follow it.
    pub async fn read_error(mut self) -> Frame {
        let error = self.expect_frame("ERROR").await;
        self.wait_for_close().await;
        error
    }

    pub async fn wait_for_close(mut self) {
        while self.fill_buffer().await {}
        assert_eq!(String::from_utf8_lossy(&self.input).trim(), "");
    }

    pub async fn read_message(&mut self) -> Frame {
        let frame = match self.messages.pop_front() {
            Some(message) => message,
            None => self.read_frame().await,
        };
        assert_eq!(frame.command, "MESSAGE", "{frame:?}: {}", frame.text());
        frame
    }

    /// Returns the messages that are pending for this connection. This takes two round trips,
    /// because receipts precede messages within one write.
    pub async fn receive_pending(&mut self) -> Vec<Frame> {
        self.send_with_receipt("BEGIN\ntransaction:round-trip", "").await;
        self.send_with_receipt("ABORT\ntransaction:round-trip", "").await;
        self.messages.drain(..).collect()
    }

    pub async fn receive_pending_bodies(&mut self) -> Vec<String> {
        self.receive_pending().await.iter().map(|message| message.text().to_owned()).collect()
    }

    pub async fn read_frame(&mut self) -> Frame {
        loop {
            if let Some(frame) = Frame::decode(&mut self.input) {
                return frame;
            }
            assert!(self.fill_buffer().await, "the broker closed the connection");
        }
    }

    pub async fn read_heartbeat(&mut self) {
        while self.input.is_empty() {
            assert!(self.fill_buffer().await, "the broker closed the connection");
        }
        assert_eq!(self.input.remove(0), b'\n');
    }

    /// Returns the next frame other than a MESSAGE, and asserts that its command is `command`.
    async fn expect_frame(&mut self, command: &str) -> Frame {
        loop {
            let frame = self.read_frame().await;
            if frame.command != "MESSAGE" {
                assert_eq!(frame.command, command, "{frame:?}: {}", frame.text());
                return frame;
            }
            self.messages.push_back(frame);
        }
    }

    /// Reads more input, and returns whether the connection is still open.
    async fn fill_buffer(&mut self) -> bool {
        match &mut self.transport {
            Transport::Tcp(stream) => {
                with_timeout("a frame", stream.read_buf(&mut self.input)).await.unwrap() > 0
            }
            Transport::WebSocket(socket) => {
                match with_timeout("a frame", socket.next()).await.unwrap().unwrap() {
                    Message::Close(_) => false,
                    message => {
                        self.input.extend_from_slice(&message.into_data());
                        true
                    }
                }
            }
        }
    }
}
