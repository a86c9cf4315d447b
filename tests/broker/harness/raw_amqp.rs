//! An AMQP client that sends raw frames, including ones that no client library would send.

use amq_protocol::frame::{AMQPFrame, WriteContext, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use trivium::Listener;

use super::amqp::table;
use super::{HasListeners, with_timeout};

/// `method!(Basic, basic::Ack { .. })` is an [`AMQPClass`], as an expression or as a pattern.
macro_rules! method {
    ($class:ident, $module:ident::$method:ident { $($fields:tt)* }) => {
        amq_protocol::protocol::AMQPClass::$class(amq_protocol::protocol::$module::AMQPMethod::$method(
            amq_protocol::protocol::$module::$method { $($fields)* }
        ))
    };
}

pub(crate) use method;

pub struct TuneParams {
    pub frame_max: u32,
    pub channel_max: u16,
    pub heartbeat: u16,
}

impl Default for TuneParams {
    fn default() -> Self {
        Self { frame_max: 128 << 10, channel_max: 2047, heartbeat: 0 }
    }
}

pub fn encode_frame(frame_type: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    [
        &[frame_type][..],
        &channel.to_be_bytes(),
        &(payload.len() as u32).to_be_bytes(),
        payload,
        &[0xCE],
    ]
    .concat()
}

pub fn encode_method_frame(channel: u16, method: AMQPClass) -> Vec<u8> {
    gen_frame(&AMQPFrame::Method(channel, method))(WriteContext::from(Vec::new())).unwrap().write
}

pub fn encode_publish_frame(channel: u16, queue: &str) -> Vec<u8> {
    encode_method_frame(
        channel,
        method!(
            Basic,
            basic::Publish {
                exchange: "".into(),
                routing_key: queue.into(),
                mandatory: false,
                immediate: false
            }
        ),
    )
}

pub fn encode_header_frame(channel: u16, body_size: u64, properties: &[u8]) -> Vec<u8> {
    encode_frame(2, channel, &[&[0, 60, 0, 0][..], &body_size.to_be_bytes(), properties].concat())
}

pub struct RawAmqpClient(pub TcpStream);

impl RawAmqpClient {
    pub async fn connect(broker: &impl HasListeners) -> Self {
        let stream = TcpStream::connect(broker.address(Listener::Amqp)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// Connects and sends `connection.start-ok`.
    pub async fn log_in(broker: &impl HasListeners, mechanism: &str, response: &[u8]) -> Self {
        let mut raw_client = Self::connect(broker).await;
        raw_client.write(b"AMQP\0\0\x09\x01").await;
        raw_client.read_method().await;
        let capabilities = table! {
            "authentication_failure_close" => true,
            "connection.blocked" => true,
            "consumer_cancel_notify" => true,
        };
        let client_properties =
            table! { "capabilities" => lapin::types::AMQPValue::FieldTable(capabilities) };
        let (mechanism, response, locale) = (mechanism.into(), response.into(), "en_US".into());
        raw_client
            .send_method(
                0,
                method!(
                    Connection,
                    connection::StartOk { client_properties, mechanism, response, locale }
                ),
            )
            .await;
        raw_client
    }

    /// Logs in, tunes, and sends `connection.open` for `vhost`.
    pub async fn request_vhost(
        broker: &impl HasListeners,
        TuneParams { frame_max, channel_max, heartbeat }: TuneParams,
        vhost: &str,
    ) -> Self {
        let mut raw_client = Self::log_in(broker, "PLAIN", b"\0guest\0guest").await;
        raw_client.read_method().await;
        raw_client
            .send_method(
                0,
                method!(Connection, connection::TuneOk { channel_max, frame_max, heartbeat }),
            )
            .await;
        raw_client
            .send_method(0, method!(Connection, connection::Open { virtual_host: vhost.into() }))
            .await;
        raw_client
    }

    /// Opens a connection and channel 1.
    pub async fn open(broker: &impl HasListeners, tune_params: TuneParams) -> Self {
        let mut raw_client = Self::request_vhost(broker, tune_params, "/").await;
        raw_client.read_method().await;
        raw_client.open_channel(1).await;
        raw_client
    }

    pub async fn open_channel(&mut self, number: u16) {
        self.send_method(number, method!(Channel, channel::Open {})).await;
        assert_eq!(self.read_method().await, (number, method!(Channel, channel::OpenOk {})));
    }

    pub async fn consume(&mut self, queue: &str) {
        let consume = basic::Consume {
            queue: queue.into(),
            consumer_tag: "tag".into(),
            ..Default::default()
        };
        self.send_method(1, AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).await;
        assert_eq!(
            self.read_method().await,
            (1, method!(Basic, basic::ConsumeOk { consumer_tag: "tag".into() }))
        );
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    pub async fn send_method(&mut self, channel: u16, method: AMQPClass) {
        self.write(&encode_method_frame(channel, method)).await;
    }

    /// Returns the bytes of the next complete frame.
    pub async fn read_frame(&mut self) -> Vec<u8> {
        let mut frame = vec![0; 7];
        with_timeout("a frame", self.0.read_exact(&mut frame)).await.unwrap();
        frame.resize(8 + u32::from_be_bytes(frame[3..].try_into().unwrap()) as usize, 0);
        with_timeout("the rest of a frame", self.0.read_exact(&mut frame[7..])).await.unwrap();
        frame
    }

    pub async fn read_method(&mut self) -> (u16, AMQPClass) {
        match parse_frame(&*self.read_frame().await).unwrap().1 {
            AMQPFrame::Method(channel, method) => (channel, method),
            other => panic!("expected a method frame, got {other:?}"),
        }
    }

    /// Reads a close method, and returns its channel, reply code, reply text, and class and method
    /// ids.
    pub async fn read_close(&mut self) -> (u16, u16, String, (u16, u16)) {
        match self.read_method().await {
            (number, AMQPClass::Connection(connection::AMQPMethod::Close(close))) => (
                number,
                close.reply_code,
                close.reply_text.into(),
                (close.class_id, close.method_id),
            ),
            (number, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => (
                number,
                close.reply_code,
                close.reply_text.into(),
                (close.class_id, close.method_id),
            ),
            other => panic!("expected a close method, got {other:?}"),
        }
    }

    /// Returns all bytes received until the broker closes the connection.
    pub async fn read_to_end(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        with_timeout("the connection to close", self.0.read_to_end(&mut bytes)).await.unwrap();
        bytes
    }
}
