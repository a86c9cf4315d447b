//! The settings of `trivium serve`.
//!
//! Each field of [`Options`] is a flag, an environment variable and a key in the config file. A
//! `PathBuf` from the file is relative to that file, and a [`Secret`](crate::Secret) is never
//! printed. A new field also needs a row in `docs/configuration.md`. Dependencies between settings
//! are checked in [`Options::build_config`], not by clap, which sees only the command line.

mod access;
mod address;
mod cluster;
mod file;
mod keys;
mod layers;
mod listeners;

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use tracing_subscriber::filter::LevelFilter;
use trivium_broker::{Settings, limits};

use self::address::Address;
pub use self::layers::Layered;
use super::log;
use crate::{ClientCert, Config, LoginFrom, TlsConfig};

#[derive(clap::Args)]
pub struct Options {
    /// The data directory, for messages and definitions
    #[arg(long, value_name = "DIR", default_value = super::DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// The IP address of listeners that are given only a port [default: 127.0.0.1 and ::1]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// The AMQP 0-9-1 listener: PORT, HOST:PORT or off [default: 5672]
    #[arg(long, value_name = "ADDR")]
    amqp: Option<Address>,
    /// The MQTT listener [default: 1883]
    #[arg(long, value_name = "ADDR")]
    mqtt: Option<Address>,
    /// The STOMP listener [default: 61613]
    #[arg(long, value_name = "ADDR")]
    stomp: Option<Address>,
    /// The STOMP over WebSocket listener, at the path /ws [default: 15674]
    #[arg(long, value_name = "ADDR")]
    web_stomp: Option<Address>,
    /// The MQTT over WebSocket listener, at any path [default: 15675]
    #[arg(long, value_name = "ADDR")]
    web_mqtt: Option<Address>,
    /// The listener of the management API and UI [default: 15672, or a free port if that is in use]
    #[arg(long, value_name = "ADDR")]
    http: Option<Address>,
    /// The Prometheus listener, which serves /metrics without authentication, such as 15692
    #[arg(long, value_name = "ADDR", default_value = "off")]
    metrics: Address,
    /// The AMQP 0-9-1 over TLS listener [default: 5671, with a certificate]
    #[arg(long, value_name = "ADDR")]
    amqps: Option<Address>,
    /// The MQTT over TLS listener [default: 8883, with a certificate]
    #[arg(long, value_name = "ADDR")]
    mqtts: Option<Address>,
    /// The STOMP over TLS listener [default: 61614, with a certificate]
    #[arg(long, value_name = "ADDR")]
    stomps: Option<Address>,
    /// The STOMP over secure WebSocket listener [default: 15673, with a certificate]
    #[arg(long, value_name = "ADDR")]
    web_stomp_tls: Option<Address>,
    /// The MQTT over secure WebSocket listener [default: 15676, with a certificate]
    #[arg(long, value_name = "ADDR")]
    web_mqtt_tls: Option<Address>,
    /// The TLS listener of the management API and UI [default: 15671, or a free port if that is in
    /// use, with a certificate]
    #[arg(long, value_name = "ADDR")]
    https: Option<Address>,
    /// The idle time before TCP keepalive probes a connection [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    tcp_keepalive: Option<Duration>,
    /// The server's certificate and any intermediates, as PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The CA certificates that verify client certificates, as PEM
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Whether TLS clients must have a certificate [default: required, with --tls-ca]
    #[arg(long, value_name = "NEED")]
    tls_client_cert: Option<ClientCert>,
    /// Authenticate clients as the user named in this part of their certificate
    #[arg(long, value_name = "PART", default_value = "off")]
    tls_login_from: LoginFrom,
    /// A definitions file to import, as exported by RabbitMQ or Trivium. A later start applies only
    /// changes
    #[arg(long, value_name = "FILE")]
    definitions: Option<PathBuf>,
    #[command(flatten)]
    pub access: access::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    /// An origin whose pages may log in as guest, such as https://example.com; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// An alias of the default vhost in STOMP's host header; may be repeated
    #[arg(long, value_name = "NAME")]
    host_name: Vec<String>,
    /// The maximum size of a message body, up to 512MiB
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_message_size)]
    max_message_size: usize,
    /// Block publishers while the process uses more memory [default: 60% of the machine or cgroup]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// Block publishers while less disk space is free [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    disk_free_limit: Option<ByteSize>,
    /// How long a consumer may leave a delivery unacknowledged, such as 30min [default: no timeout]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    consumer_timeout: Option<Duration>,
    /// The maximum expiry of an offline MQTT session, such as 30d [default: as the client requests]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    mqtt_max_session_expiry: Option<Duration>,
    /// The maximum number of queued messages per MQTT session; the oldest are dropped [default: no
    /// limit]
    #[arg(long, value_name = "COUNT")]
    mqtt_max_session_messages: Option<u32>,
    /// The TTL of a message in an MQTT session, such as 7d [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    mqtt_session_message_ttl: Option<Duration>,
    /// The maximum keep-alive of MQTT 5 clients [default: as the client requests]
    #[arg(long, value_name = "SECONDS")]
    mqtt_max_keep_alive: Option<NonZeroU16>,
    /// The minimum log level: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// The log format
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: log::Format,
}

impl Options {
    pub fn build_config(&self) -> Result<Config> {
        let mut config = Config::new(&self.data_dir, Vec::new());
        config.definitions = self.definitions.clone();
        config.tls = self.build_tls_config()?;
        self.add_listeners(&mut config);
        config.tcp_keepalive = self.tcp_keepalive.unwrap_or(config.tcp_keepalive);
        config.cluster = self.cluster.build_config()?;
        config.settings = Settings {
            node_name: self.cluster.node_name.clone().unwrap_or(config.settings.node_name),
            max_message_bytes: self.max_message_size,
            memory_limit_bytes: self.memory_limit.map(|size| size.as_u64()),
            disk_free_limit_bytes: self.disk_free_limit.map(|size| size.as_u64()),
            release_memory: || mimalloc::collect(true),
            consumer_timeout: self.consumer_timeout,
            allowed_origins: self.allow_origin.clone(),
            access: self.access.build_settings()?,
            ..config.settings
        };
        config.mqtt.session_messages_max = self.mqtt_max_session_messages;
        config.mqtt.session_message_ttl = self.mqtt_session_message_ttl;
        config.mqtt.keep_alive_max_s = self.mqtt_max_keep_alive;
        if let Some(expiry) = self.mqtt_max_session_expiry {
            config.mqtt.session_expiry_max_s = expiry.as_secs().try_into().unwrap_or(u32::MAX);
        }
        config.host_names = self.host_name.clone();
        Ok(config)
    }

    fn build_tls_config(&self) -> Result<Option<TlsConfig>> {
        let ca = self.tls_ca.clone();
        ensure!(ca.is_some() || self.tls_client_cert.is_none(), "tls-client-cert needs tls-ca");
        match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => Ok(Some(TlsConfig {
                ca,
                client_cert: self.tls_client_cert.unwrap_or_default(),
                login_from: self.tls_login_from,
                ..TlsConfig::new(cert, key)
            })),
            (None, None) if ca.is_none() => Ok(None),
            _ => bail!("TLS needs both tls-cert and tls-key"),
        }
    }
}

fn parse_message_size(text: &str) -> Result<usize> {
    let bytes = text.parse::<ByteSize>().map_err(anyhow::Error::msg)?.as_u64();
    ensure!(bytes <= limits::MESSAGE_BYTES_MAX as u64, "the maximum message size is 512MiB");
    Ok(bytes as usize)
}
