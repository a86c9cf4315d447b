//! The per-protocol labels, version formats and listener aliases of the API and the metrics.

use trivium_broker::Protocol;

pub struct ProtocolInfo {
    /// The value of the `protocol` label in metrics.
    pub metric_label: &'static str,
    /// Whether a version with this major number is formatted with its revision, as in `3-1-1`.
    pub has_revision: fn(major: u8) -> bool,
    /// Each listener's name with RabbitMQ's aliases of it, all without dashes.
    listener_aliases: &'static [(&'static str, &'static [&'static str])],
}

/// The match is exhaustive, so a new `Protocol` variant does not compile without an entry.
pub fn get_protocol_info(protocol: Protocol) -> ProtocolInfo {
    match protocol {
        Protocol::Amqp => ProtocolInfo {
            metric_label: "amqp091",
            has_revision: |_| true,
            listener_aliases: &[("amqp", &["amqp091", "amqp0.9.1"]), ("amqp/ssl", &["amqps"])],
        },
        Protocol::Mqtt => ProtocolInfo {
            metric_label: "mqtt",
            has_revision: |major| major == 3,
            listener_aliases: &[
                ("mqtt", &["mqtt3.1", "mqtt3.1.1", "mqtt311", "mqtt31", "mqtt5"]),
                ("mqtt/ssl", &["mqtts"]),
                ("http/webmqtt", &["webmqtt"]),
                ("https/webmqtt", &["webmqtt/tls", "webmqtt/ssl"]),
            ],
        },
        Protocol::Stomp => ProtocolInfo {
            metric_label: "stomp",
            has_revision: |_| false,
            listener_aliases: &[
                ("stomp", &["stomp1.0", "stomp1.1", "stomp1.2"]),
                ("stomp/ssl", &["stomps"]),
                ("http/webstomp", &["webstomp"]),
                ("https/webstomp", &["webstomp/tls", "webstomp/ssl"]),
            ],
        },
        Protocol::Http => ProtocolInfo {
            metric_label: "http",
            has_revision: |_| false,
            listener_aliases: &[
                ("http", &["management", "ui"]),
                ("http/prometheus", &["prometheus"]),
            ],
        },
    }
}

/// Returns the name of the listener that has the alias `name`, or else `name`.
pub fn normalize_listener_name(name: &str) -> &str {
    Protocol::ALL
        .into_iter()
        .flat_map(|protocol| get_protocol_info(protocol).listener_aliases)
        .find(|(_, aliases)| aliases.contains(&name))
        .map_or(name, |&(listener_name, _)| listener_name)
}
