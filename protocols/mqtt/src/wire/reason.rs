//! Reason codes, and the errors that close a connection.

use trivium_broker::Error;

/// A version 5 reason code. Older clients receive the closest equivalent in their version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasonCode(pub u8);

impl ReasonCode {
    pub const SUCCESS: Self = Self(0x00);
    pub const NO_MATCHING_SUBSCRIBERS: Self = Self(0x10);
    pub const NO_SUBSCRIPTION_EXISTED: Self = Self(0x11);
    pub const UNSPECIFIED_ERROR: Self = Self(0x80);
    pub const MALFORMED_PACKET: Self = Self(0x81);
    pub const PROTOCOL_ERROR: Self = Self(0x82);
    pub const IMPLEMENTATION_SPECIFIC_ERROR: Self = Self(0x83);
    pub const UNSUPPORTED_PROTOCOL_VERSION: Self = Self(0x84);
    pub const CLIENT_IDENTIFIER_NOT_VALID: Self = Self(0x85);
    pub const BAD_USER_NAME_OR_PASSWORD: Self = Self(0x86);
    pub const NOT_AUTHORIZED: Self = Self(0x87);
    pub const SERVER_SHUTTING_DOWN: Self = Self(0x8b);
    pub const BAD_AUTHENTICATION_METHOD: Self = Self(0x8c);
    pub const KEEP_ALIVE_TIMEOUT: Self = Self(0x8d);
    pub const SESSION_TAKEN_OVER: Self = Self(0x8e);
    pub const TOPIC_NAME_INVALID: Self = Self(0x90);
    pub const PACKET_IDENTIFIER_NOT_FOUND: Self = Self(0x92);
    pub const RECEIVE_MAXIMUM_EXCEEDED: Self = Self(0x93);
    pub const TOPIC_ALIAS_INVALID: Self = Self(0x94);
    pub const PACKET_TOO_LARGE: Self = Self(0x95);
    pub const QUOTA_EXCEEDED: Self = Self(0x97);
    pub const ADMINISTRATIVE_ACTION: Self = Self(0x98);

    #[inline]
    pub fn is_failure(self) -> bool {
        self.0 >= Self::UNSPECIFIED_ERROR.0
    }

    /// The CONNACK return code of 3.1 and 3.1.1. If there is none, the server closes the socket
    /// without a CONNACK.
    pub fn return_code(self) -> Option<u8> {
        match self {
            Self::SUCCESS => Some(0),
            Self::UNSUPPORTED_PROTOCOL_VERSION => Some(1),
            Self::CLIENT_IDENTIFIER_NOT_VALID => Some(2),
            Self::IMPLEMENTATION_SPECIFIC_ERROR => Some(3),
            Self::BAD_USER_NAME_OR_PASSWORD => Some(4),
            Self::NOT_AUTHORIZED => Some(5),
            _ => None,
        }
    }
}

/// Why the broker ends a connection.
pub type MqttError = DisconnectReason<'static>;

/// A reason code and its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DisconnectReason<'a> {
    pub reason: ReasonCode,
    /// For the log, and for the client's Reason String.
    pub text: &'a str,
}

impl MqttError {
    pub const fn new(reason: ReasonCode, text: &'static str) -> Self {
        Self { reason, text }
    }

    /// The packet cannot be parsed.
    pub const fn malformed(text: &'static str) -> Self {
        Self::new(ReasonCode::MALFORMED_PACKET, text)
    }

    /// The packet can be parsed, and breaks a rule.
    pub const fn protocol(text: &'static str) -> Self {
        Self::new(ReasonCode::PROTOCOL_ERROR, text)
    }
}

/// The core's error text refers to queues and exchanges, so it is logged instead of being sent to
/// the client.
impl From<Error> for MqttError {
    #[cold]
    fn from(error: Error) -> Self {
        tracing::warn!("refused an MQTT client: {:?}", error.to_string());
        match error {
            Error::AccessRefused(_) | Error::NotAllowed(_) => {
                Self::new(ReasonCode::NOT_AUTHORIZED, "access refused")
            }
            _ => Self::new(
                ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR,
                "refused; see the broker's log",
            ),
        }
    }
}
