//! The handshake from `connection.start` to `connection.open-ok`: authentication and negotiation of
//! limits.

use std::task::Poll;

use amq_protocol::protocol::connection;
use amq_protocol::types::{AMQPValue, FieldTable};
use trivium_broker::adapter::Peer;
use trivium_broker::{
    Broker, Client, Credentials, Introduction, Login, Table, TableBuf, User, Value,
};

use crate::error::{AmqpError, ReplyCode, Result};
use crate::frame::Frame;
use crate::method::{self, class};

/// The limits that `connection.tune` proposes, which are RabbitMQ's defaults.
const CHANNEL_MAX: u16 = 2047;
const FRAME_MAX: u32 = 128 << 10;
const HEARTBEAT_SECONDS: u16 = 60;

/// The minimum `frame_max` that the specification allows.
const FRAME_MIN: u32 = 4096;

/// The maximum frame size before `connection.tune-ok`. It is large enough for a JWT as the
/// password.
const HANDSHAKE_FRAME_MAX: usize = 32 << 10;

const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// The limits and capabilities negotiated in the handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NegotiatedParams {
    pub channel_max: u16,
    pub frame_max: usize,
    pub heartbeat_seconds: u16,
    pub supports_cancel_notify: bool,
    pub supports_blocked: bool,
    /// A client without this capability expects a failed login to close the socket with no
    /// `connection.close`.
    pub supports_auth_failure_close: bool,
}

impl Default for NegotiatedParams {
    fn default() -> Self {
        Self {
            channel_max: CHANNEL_MAX,
            frame_max: HANDSHAKE_FRAME_MAX,
            heartbeat_seconds: 0,
            supports_cancel_notify: false,
            supports_blocked: false,
            supports_auth_failure_close: false,
        }
    }
}

/// The method that the server waits for.
pub(crate) enum Handshake {
    StartOk,
    /// No method is expected: authentication is pending.
    Login(Box<Login>, ClientDetails),
    TuneOk(User, ClientDetails),
    Open(User, ClientDetails),
}

/// The client's mechanism and properties, which are shown to operators.
#[derive(Default)]
pub(crate) struct ClientDetails {
    mechanism: String,
    client_properties: TableBuf,
}

impl Handshake {
    pub fn begin(broker: &Broker, peer: &Peer, out: &mut Vec<u8>) -> Self {
        let text = |text: &str| AMQPValue::LongString(text.into());
        let mut capabilities = FieldTable::default();
        for capability in CAPABILITIES {
            capabilities.insert(capability.into(), AMQPValue::Boolean(true));
        }
        let mut server_properties = FieldTable::default();
        server_properties
            .insert("capabilities".into(), AMQPValue::FieldTable(capabilities))
            .insert("cluster_name".into(), text(&broker.get_cluster_name()))
            .insert("platform".into(), text("Rust"))
            .insert("product".into(), text("Trivium"))
            .insert("version".into(), text(trivium_broker::adapter::COMPATIBLE_VERSION))
            .insert("trivium_version".into(), text(env!("CARGO_PKG_VERSION")));
        // Some clients choose EXTERNAL whenever it is offered, even if they have a password.
        let external = if broker.accepts_certificate(peer) { " EXTERNAL" } else { "" };
        let mechanisms = format!("AMQPLAIN ANONYMOUS PLAIN{external}").into();
        let locales = "en_US".into();
        let start = class!(connection::Start {
            version_major: 0,
            version_minor: 9,
            server_properties,
            mechanisms,
            locales
        });
        method::write_method(out, 0, &start);
        Self::StartOk
    }

    /// Handles the client's next handshake method. Returns the connected client after
    /// `connection.open`.
    pub fn advance(
        &mut self,
        frame: Frame<'_>,
        params: &mut NegotiatedParams,
        broker: &Broker,
        peer: &Peer,
        out: &mut Vec<u8>,
    ) -> Result<Option<Client>> {
        match (&mut *self, method::parse_method(frame)?) {
            (Self::StartOk, class!(connection::StartOk(start))) => {
                params.record_capabilities(&start.client_properties);
                let login = broker.log_in(parse_credentials(&start)?, peer);
                let client_properties =
                    parse_leading_table(frame.split_method()?.1).unwrap_or_default().into();
                let details =
                    ClientDetails { mechanism: start.mechanism.to_string(), client_properties };
                *self = Self::Login(Box::new(login), details);
            }
            (Self::TuneOk(user, details), class!(connection::TuneOk(tune))) => {
                params.apply_tune(&tune)?;
                *self = Self::Open(user.clone(), std::mem::take(details));
            }
            (Self::Open(user, details), class!(connection::Open(open))) => {
                let details = details.build_table(params);
                let details = details.as_table();
                let introduction =
                    Introduction { version: [0, 9, 1], details, ..Introduction::default() };
                let client =
                    broker.connect(user.clone(), open.virtual_host.as_str(), peer, introduction)?;
                method::write_method(out, 0, &class!(connection::OpenOk {}));
                return Ok(Some(client));
            }
            _ => {
                let (method_id, _) = frame.split_method()?;
                return Err(ReplyCode::COMMAND_INVALID.with_reason(format_args!(
                    "unexpected method {method_id} in the connection's handshake"
                )));
            }
        }
        Ok(None)
    }

    /// Replies to `connection.start-ok` if authentication has completed.
    pub fn poll_login(&mut self, peer: &Peer, out: &mut Vec<u8>) -> Result<()> {
        if let Self::Login(login, details) = self
            && let Poll::Ready(outcome) = login.poll_with(&peer.waker)
        {
            let user = outcome.map_err(|_| build_login_error(&details.mechanism))?;
            *self = Self::TuneOk(user, std::mem::take(details));
            let tune = class!(connection::Tune {
                channel_max: CHANNEL_MAX,
                frame_max: FRAME_MAX,
                heartbeat: HEARTBEAT_SECONDS
            });
            method::write_method(out, 0, &tune);
        }
        Ok(())
    }
}

impl ClientDetails {
    fn build_table(&self, params: &NegotiatedParams) -> TableBuf {
        TableBuf::default()
            .with("auth_mechanism", self.mechanism.as_str())
            .with("client_properties", &self.client_properties)
            .with("timeout", i64::from(params.heartbeat_seconds))
            .with("frame_max", params.frame_max as i64)
            .with("channel_max", i64::from(params.channel_max))
    }
}

/// Parses the table at the start of a method's `arguments`.
fn parse_leading_table(arguments: &[u8]) -> Option<Table<'_>> {
    let (len, rest) = arguments.split_first_chunk()?;
    Table::parse(rest.get(..u32::from_be_bytes(*len) as usize)?).ok()
}

impl NegotiatedParams {
    fn record_capabilities(&mut self, client_properties: &FieldTable) {
        let capabilities =
            client_properties.inner().get("capabilities").and_then(AMQPValue::as_field_table);
        let has_capability = |name: &str| {
            capabilities.and_then(|table| table.inner().get(name)?.as_bool()).unwrap_or(false)
        };
        self.supports_cancel_notify = has_capability("consumer_cancel_notify");
        self.supports_blocked = has_capability("connection.blocked");
        self.supports_auth_failure_close = has_capability("authentication_failure_close");
    }

    fn apply_tune(&mut self, tune: &connection::TuneOk) -> Result<()> {
        let reject = |name, value: u32, min: u32, max: u32| {
            Err(ReplyCode::NOT_ALLOWED.with_reason(format_args!(
                "negotiated {name} = {value} is not from {min} to {max}"
            )))
        };
        if !(FRAME_MIN..=FRAME_MAX).contains(&tune.frame_max) {
            return reject("frame_max", tune.frame_max, FRAME_MIN, FRAME_MAX);
        }
        if !(1..=CHANNEL_MAX).contains(&tune.channel_max) {
            return reject("channel_max", tune.channel_max.into(), 1, CHANNEL_MAX.into());
        }
        (self.channel_max, self.frame_max, self.heartbeat_seconds) =
            (tune.channel_max, tune.frame_max as usize, tune.heartbeat);
        Ok(())
    }
}

fn parse_credentials(start: &connection::StartOk) -> Result<Credentials<'_>> {
    let (mechanism, response) = (start.mechanism.as_str(), start.response.as_bytes());
    let credentials = match mechanism {
        "PLAIN" => parse_plain(response),
        "AMQPLAIN" => parse_amqplain(response),
        "ANONYMOUS" => Some(Credentials::Anonymous),
        "EXTERNAL" => Some(Credentials::Certificate),
        _ => {
            return Err(ReplyCode::COMMAND_INVALID
                .with_reason(format_args!("unknown authentication mechanism '{mechanism}'")));
        }
    };
    credentials.ok_or_else(|| build_login_error(mechanism))
}

fn build_login_error(mechanism: &str) -> AmqpError {
    ReplyCode::ACCESS_REFUSED.with_reason(format_args!(
        "Login was refused using authentication mechanism {mechanism}. For details see the broker logfile."
    ))
}

/// Parses a SASL PLAIN `response`: an authorization identity, which is ignored, the user name and
/// the password, separated by NULs.
fn parse_plain(response: &[u8]) -> Option<Credentials<'_>> {
    let mut fields = response.splitn(3, |&byte| byte == 0).skip(1);
    Some(Credentials::Password {
        user: str::from_utf8(fields.next()?).ok()?,
        password: fields.next()?,
    })
}

fn parse_amqplain(response: &[u8]) -> Option<Credentials<'_>> {
    let fields = Table::parse(response).ok()?;
    Some(Credentials::Password {
        user: fields.get("LOGIN")?.as_str()?,
        password: fields.get("PASSWORD").and_then(Value::as_text)?,
    })
}
