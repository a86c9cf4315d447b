//! The protocols that clients speak.

/// The protocol that a client uses to reach the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    /// AMQP 0-9-1.
    #[default]
    Amqp,
    /// MQTT.
    Mqtt,
    /// STOMP.
    Stomp,
    /// The Admin API, which HTTP serves.
    Http,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 4] = [Self::Amqp, Self::Mqtt, Self::Stomp, Self::Http];

    /// The protocol's name in lower case.
    pub fn name(self) -> &'static str {
        ["amqp", "mqtt", "stomp", "http"][self as usize]
    }
}
