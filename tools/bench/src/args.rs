//! The command-line arguments of `trivium bench`.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use rustls::ClientConfig;
use trivium_common::Secret;

use super::scenario::Protocol;

/// The maximum body size: half of MQTT's maximum packet size, which leaves space for the topic.
pub const MAX_BODY_BYTES: usize = 128 << 20;

/// The scenarios to run, and the broker to run them against.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Scenarios to run [default: every timed one]
    #[arg(value_name = "SCENARIO")]
    pub(super) scenarios: Vec<String>,

    /// List the scenarios and exit
    #[arg(long)]
    pub(super) list: bool,

    /// Print the results as JSON
    #[arg(long)]
    pub(super) json: bool,

    /// How long to run before measuring
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    pub(super) warmup: Duration,

    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "4s", value_parser = parse_positive_duration)]
    pub(super) duration: Duration,

    /// The broker's process id, to report its CPU time and memory (Linux)
    #[arg(long)]
    pub(super) pid: Option<u32>,

    /// Ping the broker every 2 ms on a separate MQTT connection, and report the round-trip times
    #[arg(long)]
    pub(super) bystander: bool,

    #[command(flatten)]
    pub(super) broker: BrokerArgs,

    #[command(flatten)]
    pub(super) tls: TlsArgs,

    #[command(flatten)]
    pub(super) overrides: Overrides,
}

/// The broker's listener addresses and credentials.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerArgs {
    /// Address of the AMQP 0-9-1 listener
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5672")]
    pub amqp: String,

    /// Address of the MQTT listener
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:1883")]
    pub mqtt: String,

    /// Address of the STOMP listener
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:61613")]
    pub stomp: String,

    /// Address of the listener for STOMP over WebSocket
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15674")]
    pub web_stomp: String,

    /// Address of the listener for MQTT over WebSocket
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15675")]
    pub web_mqtt: String,

    /// Address of the listener for AMQP 0-9-1 over TLS
    #[arg(long, value_name = "ADDR", default_value = "localhost:5671")]
    pub amqps: String,

    /// Address of the listener for MQTT over TLS
    #[arg(long, value_name = "ADDR", default_value = "localhost:8883")]
    pub mqtts: String,

    /// Address of the listener for STOMP over TLS
    #[arg(long, value_name = "ADDR", default_value = "localhost:61614")]
    pub stomps: String,

    /// Address of the listener for STOMP over secure WebSocket
    #[arg(long, value_name = "ADDR", default_value = "localhost:15673")]
    pub web_stomp_tls: String,

    /// Address of the listener for MQTT over secure WebSocket
    #[arg(long, value_name = "ADDR", default_value = "localhost:15676")]
    pub web_mqtt_tls: String,

    /// User name
    #[arg(long, default_value = "guest")]
    pub user: String,

    /// Password
    #[arg(long, default_value = "guest")]
    pub password: Secret,

    /// Virtual host
    #[arg(long, default_value = "/")]
    pub vhost: String,

    /// Fail when the broker makes no progress for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_positive_duration)]
    pub timeout: Duration,

    /// `Some` for a scenario that runs over TLS.
    #[arg(skip)]
    pub tls: Option<Arc<ClientConfig>>,
}

impl BrokerArgs {
    pub fn get_address(&self, protocol: Protocol) -> &str {
        let (plain, tls) = match protocol {
            Protocol::Amqp => (&self.amqp, &self.amqps),
            Protocol::Mqtt => (&self.mqtt, &self.mqtts),
            Protocol::Stomp => (&self.stomp, &self.stomps),
            Protocol::WebStomp => (&self.web_stomp, &self.web_stomp_tls),
            Protocol::WebMqtt => (&self.web_mqtt, &self.web_mqtt_tls),
        };
        if self.tls.is_some() { tls } else { plain }
    }
}

/// The trusted CA and the client certificate.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsArgs {
    /// Run every scenario over TLS
    #[arg(long = "tls")]
    pub everywhere: bool,

    /// The CA that signed the broker's certificate, as PEM
    #[arg(long = "tls-ca", value_name = "FILE")]
    pub ca: Option<PathBuf>,

    /// A client certificate, as PEM
    #[arg(long = "tls-cert", value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,

    /// The client certificate's private key, as PEM
    #[arg(long = "tls-key", value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
}

/// Overrides for a scenario's parameters.
#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Overrides")]
pub struct Overrides {
    /// Body size in bytes; under 16, order and latency are not checked
    #[arg(long, value_name = "BYTES", value_parser = build_body_size_parser())]
    pub size: Option<usize>,

    /// Maximum number of messages published but not yet delivered and confirmed
    #[arg(long, value_name = "N")]
    pub window: Option<NonZero<u64>>,

    /// Maximum number of messages in one write
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZero<u64>>,

    /// Number of independent routes, each with its own publishers, queues and consumers
    #[arg(long, value_name = "N")]
    pub routes: Option<NonZero<u16>>,
    /// Publishers on each route
    #[arg(long, value_name = "N")]
    pub publishers: Option<NonZero<u16>>,
    /// Consumers on each route
    #[arg(long, value_name = "N")]
    pub consumers: Option<NonZero<u16>>,
    /// Deliveries that an AMQP or STOMP consumer may leave unacknowledged
    #[arg(long, value_name = "N")]
    pub prefetch: Option<NonZero<u16>>,
    /// Publish this many messages a second on each route, and measure latency from the scheduled
    /// send time
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZero<u64>>,
    /// Messages, devices or queues in a counted scenario
    #[arg(long, value_name = "N")]
    pub count: Option<NonZero<u64>>,
    /// Messages to publish to the offline sessions of mqtt-offline-100k
    #[arg(long, value_name = "N")]
    pub broadcasts: Option<NonZero<u64>>,
}

fn build_body_size_parser() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(..=MAX_BODY_BYTES as u64)
}

/// Parses a bare number as seconds, and anything else as a duration with a unit, such as `500ms`.
fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    Ok(match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    })
}

fn parse_positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = parse_duration(text)?;
    anyhow::ensure!(!duration.is_zero(), "must be greater than zero");
    Ok(duration)
}
