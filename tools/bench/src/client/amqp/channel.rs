//! An AMQP connection with a single channel, for synchronous requests.

use amq_protocol::frame::{AMQPFrame, ProtocolVersion};
use amq_protocol::protocol::connection::{self, AMQPMethod as Connection};
use amq_protocol::protocol::constants::{FRAME_MIN_SIZE, REPLY_SUCCESS};
use amq_protocol::protocol::{AMQPClass, channel, queue};
use amq_protocol::types::{AMQPValue, ShortString};
use anyhow::{Context, Result, bail};

use super::build_table;
use super::frame::{self, CHANNEL, FRAME_MAX_BYTES, Frame};
use crate::args::BrokerArgs;
use crate::scenario::Protocol;
use crate::transport::Transport;

pub struct Channel {
    pub(super) connection: Transport,
    pub(super) frame_max: usize,
}

impl Channel {
    /// Logs in with heartbeats disabled, since a connection that is idle during set-up would miss
    /// them.
    pub fn open(broker: &BrokerArgs) -> Result<Self> {
        Self::handshake(broker)
            .with_context(|| format!("AMQP at {}", broker.get_address(Protocol::Amqp)))
    }

    fn handshake(broker: &BrokerArgs) -> Result<Self> {
        let mut connection = Transport::connect(broker, Protocol::Amqp)?;
        connection.send(&frame::encode_frame(&AMQPFrame::ProtocolHeader(
            ProtocolVersion::amqp_0_9_1(),
        ))?)?;
        read_method(&mut connection)?;
        connection.send(&frame::encode_method(AMQPClass::Connection(Connection::StartOk(
            build_start_ok(broker),
        )))?)?;
        let AMQPClass::Connection(Connection::Tune(tune)) = read_method(&mut connection)? else {
            bail!("the broker did not accept a PLAIN login");
        };
        let frame_max = match tune.frame_max as usize {
            0 => FRAME_MAX_BYTES,
            limit => limit.clamp(FRAME_MIN_SIZE as usize, FRAME_MAX_BYTES),
        };
        let tune_ok =
            connection::TuneOk { channel_max: CHANNEL, frame_max: frame_max as u32, heartbeat: 0 };
        connection
            .send(&frame::encode_method(AMQPClass::Connection(Connection::TuneOk(tune_ok)))?)?;

        let mut channel = Self { connection, frame_max };
        let virtual_host = ShortString::try_new(broker.vhost.as_str()).context("--vhost")?;
        channel.call(AMQPClass::Connection(Connection::Open(connection::Open { virtual_host })))?;
        channel.call(AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})))?;
        Ok(channel)
    }

    /// Sends `request`, and waits for a successful response.
    pub fn call(&mut self, request: AMQPClass) -> Result<()> {
        self.call_all(vec![request])
    }

    /// Sends `requests` in one write, and waits for a successful response to each.
    pub fn call_all(&mut self, requests: Vec<AMQPClass>) -> Result<()> {
        let frames = requests.into_iter().map(frame::encode_method).collect::<Result<Vec<_>>>()?;
        self.connection.send(&frames.concat())?;
        frames.iter().try_for_each(|_| read_method(&mut self.connection).map(drop))
    }

    /// Returns the number of ready messages in the queue `name`, from a passive declare.
    pub fn get_queue_length(&mut self, name: &str) -> Result<u64> {
        let declare = queue::Declare { queue: name.into(), passive: true, ..Default::default() };
        let request = AMQPClass::Queue(queue::AMQPMethod::Declare(declare));
        self.connection.send(&frame::encode_method(request)?)?;
        match read_method(&mut self.connection)? {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(response)) => {
                Ok(response.message_count.into())
            }
            other => bail!("the broker answered queue.declare with {other:?}"),
        }
    }

    pub fn close(mut self) -> Result<()> {
        close_connection(&mut self.connection)
    }
}

/// Closes `connection`, skipping responses to requests that were still outstanding.
pub(super) fn close_connection(connection: &mut Transport) -> Result<()> {
    let close = connection::Close {
        reply_code: REPLY_SUCCESS,
        reply_text: "OK".into(),
        ..Default::default()
    };
    connection.send(&frame::encode_method(AMQPClass::Connection(Connection::Close(close)))?)?;
    wait_for_method(connection, |method| {
        matches!(method, AMQPClass::Connection(Connection::CloseOk(_)))
    })
    .map(drop)
}

fn read_method(connection: &mut Transport) -> Result<AMQPClass> {
    wait_for_method(connection, |_| true)
}

/// Skips frames until a method matches `predicate`. One timeout covers the whole wait, so other
/// frames cannot extend it.
fn wait_for_method(
    connection: &mut Transport,
    predicate: fn(&AMQPClass) -> bool,
) -> Result<AMQPClass> {
    connection.wait_for_reply(|input| {
        let mut consumed = 0;
        while let Some(frame) = Frame::parse_first(&input[consumed..])? {
            consumed += frame.0.len();
            if let Some(method) = frame.parse_method()?.filter(predicate) {
                return Ok(Some((method, consumed)));
            }
        }
        Ok(None)
    })
}

/// Builds `connection.start-ok`. Its capabilities make the broker report a rejected login or a
/// deleted queue explicitly.
fn build_start_ok(broker: &BrokerArgs) -> connection::StartOk {
    let capabilities = build_table([
        ("authentication_failure_close", AMQPValue::Boolean(true)),
        ("consumer_cancel_notify", AMQPValue::Boolean(true)),
    ]);
    connection::StartOk {
        client_properties: build_table([
            ("product", AMQPValue::LongString("trivium bench".into())),
            ("capabilities", AMQPValue::FieldTable(capabilities)),
        ]),
        mechanism: "PLAIN".into(),
        response: format!("\0{}\0{}", broker.user, broker.password.reveal()).into(),
        locale: "en_US".into(),
    }
}
