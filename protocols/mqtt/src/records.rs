//! The keys under which the core stores MQTT's durable state.
//!
//! A key is a type letter and names, separated by NUL, which no MQTT string contains. Keys are
//! recovered in sorted order, so a session precedes its other records, and groups follow all
//! members.

use std::fmt;

use trivium_broker::{Table, Value};

use crate::topic::Filter;

#[derive(Clone, Copy)]
pub enum RecordKey<'a> {
    /// A session's expiry and will.
    Session { vhost: &'a str, client_id: &'a str },
    /// The packet identifiers that a session has in use.
    InFlight { vhost: &'a str, client_id: &'a str },
    /// The options of one of a session's subscriptions.
    Subscription { vhost: &'a str, client_id: &'a str, filter: Filter<'a> },
    /// Marks that a shared subscription exists. Only data format 2 has this key.
    Group { vhost: &'a str, filter: Filter<'a> },
}

impl<'a> RecordKey<'a> {
    pub fn decode(bytes: &'a [u8]) -> Result<Self, RecordError> {
        let text = str::from_utf8(bytes).map_err(|_| RecordError::InvalidKey)?;
        let names: Vec<_> = text.split('\0').collect();
        Ok(match names[..] {
            ["a", vhost, client_id] => Self::Session { vhost, client_id },
            ["b", vhost, client_id] => Self::InFlight { vhost, client_id },
            ["c", vhost, client_id, filter] => {
                Self::Subscription { vhost, client_id, filter: Filter::new_unchecked(filter) }
            }
            ["d", vhost, filter] => Self::Group { vhost, filter: Filter::new_unchecked(filter) },
            _ => return Err(RecordError::InvalidKey),
        })
    }

    pub fn encode(self) -> String {
        match self {
            Self::Session { vhost, client_id } => ["a", vhost, client_id].join("\0"),
            Self::InFlight { vhost, client_id } => ["b", vhost, client_id].join("\0"),
            Self::Subscription { vhost, client_id, filter } => {
                ["c", vhost, client_id, filter.as_str()].join("\0")
            }
            Self::Group { vhost, filter } => ["d", vhost, filter.as_str()].join("\0"),
        }
    }
}

/// Why a record cannot be restored.
#[derive(Debug)]
pub enum RecordError {
    InvalidKey,
    InvalidTable(trivium_broker::Error),
    /// The field with this name is missing or has an invalid value.
    InvalidField(&'static str),
    InvalidInFlightState,
    MissingSession,
}

impl fmt::Display for RecordError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidKey => write!(formatter, "the key has an unknown format"),
            Self::InvalidTable(error) => write!(formatter, "the value is not a table: {error}"),
            Self::InvalidField(name) => {
                write!(formatter, "the field '{name}' is missing or invalid")
            }
            Self::InvalidInFlightState => {
                write!(formatter, "the packet identifiers are truncated or invalid")
            }
            Self::MissingSession => write!(formatter, "the client id has no session record"),
        }
    }
}

/// Returns the required integer field `name` of `record`.
pub fn get_integer_field(record: Table<'_>, name: &'static str) -> Result<i64, RecordError> {
    record.get(name).and_then(Value::as_int).ok_or(RecordError::InvalidField(name))
}
