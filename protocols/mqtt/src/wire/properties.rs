//! The version 5 properties: one table of their types and of the packets in which a client may send
//! them.

use bytes::BufMut;

use super::MqttError;
pub use super::primitives::is_string;
use super::primitives::{INVALID_STRING, Reader, put_binary, put_varint};

pub const PAYLOAD_FORMAT: u8 = 0x01;
pub const MESSAGE_EXPIRY: u8 = 0x02;
pub const CONTENT_TYPE: u8 = 0x03;
pub const RESPONSE_TOPIC: u8 = 0x08;
pub const CORRELATION_DATA: u8 = 0x09;
pub const SUBSCRIPTION_IDENTIFIER: u8 = 0x0b;
pub const SESSION_EXPIRY: u8 = 0x11;
pub const ASSIGNED_CLIENT_IDENTIFIER: u8 = 0x12;
pub const SERVER_KEEP_ALIVE: u8 = 0x13;
pub const AUTHENTICATION_METHOD: u8 = 0x15;
pub const AUTHENTICATION_DATA: u8 = 0x16;
pub const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
pub const WILL_DELAY: u8 = 0x18;
pub const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
pub const SERVER_REFERENCE: u8 = 0x1c;
pub const REASON_STRING: u8 = 0x1f;
pub const RECEIVE_MAXIMUM: u8 = 0x21;
pub const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
pub const TOPIC_ALIAS: u8 = 0x23;
pub const USER_PROPERTY: u8 = 0x26;
pub const MAXIMUM_PACKET_SIZE: u8 = 0x27;

/// The packet, or the will, that contains a property list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PropertyContext {
    Connect,
    Will,
    Publish,
    Ack,
    Subscribe,
    Unsubscribe,
    Disconnect,
}

#[derive(Clone, Copy)]
enum PropertyType {
    /// A byte that is 0 or 1.
    Flag,
    TwoBytes,
    FourBytes,
    Varint,
    String,
    Binary,
    Pair,
}

/// Returns a property's type, and the contexts in which a client may send it.
#[inline]
fn get_definition(id: u8) -> Option<(PropertyType, &'static [PropertyContext])> {
    use PropertyContext::*;
    Some(match id {
        PAYLOAD_FORMAT => (PropertyType::Flag, &[Publish, Will]),
        MESSAGE_EXPIRY => (PropertyType::FourBytes, &[Publish, Will]),
        CONTENT_TYPE | RESPONSE_TOPIC => (PropertyType::String, &[Publish, Will]),
        CORRELATION_DATA => (PropertyType::Binary, &[Publish, Will]),
        SUBSCRIPTION_IDENTIFIER => (PropertyType::Varint, &[Subscribe]),
        SESSION_EXPIRY => (PropertyType::FourBytes, &[Connect, Disconnect]),
        ASSIGNED_CLIENT_IDENTIFIER => (PropertyType::String, &[]),
        SERVER_KEEP_ALIVE => (PropertyType::TwoBytes, &[]),
        AUTHENTICATION_METHOD => (PropertyType::String, &[Connect]),
        AUTHENTICATION_DATA => (PropertyType::Binary, &[Connect]),
        REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION => {
            (PropertyType::Flag, &[Connect])
        }
        WILL_DELAY => (PropertyType::FourBytes, &[Will]),
        SERVER_REFERENCE => (PropertyType::String, &[Disconnect]),
        REASON_STRING => (PropertyType::String, &[Ack, Disconnect]),
        RECEIVE_MAXIMUM | TOPIC_ALIAS_MAXIMUM => (PropertyType::TwoBytes, &[Connect]),
        TOPIC_ALIAS => (PropertyType::TwoBytes, &[Publish]),
        USER_PROPERTY => {
            (PropertyType::Pair, &[Connect, Will, Publish, Ack, Subscribe, Unsubscribe, Disconnect])
        }
        MAXIMUM_PACKET_SIZE => (PropertyType::FourBytes, &[Connect]),
        _ => return None,
    })
}

/// A property's value. Its identifier says how wide a number is, and whether bytes are text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Number(u32),
    Bytes(&'a [u8]),
    Pair(&'a [u8], &'a [u8]),
}

/// A validated property list, without its length prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a>(pub &'a [u8]);

impl<'a> Properties<'a> {
    #[inline]
    pub(super) fn read(
        reader: &mut Reader<'a>,
        context: PropertyContext,
    ) -> Result<Self, MqttError> {
        let len = reader.read_varint()?;
        let properties = Self(reader.read_bytes(len as usize)?);
        if !properties.is_empty() {
            properties.validate(context)?;
        }
        Ok(properties)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Each identifier and value, in order.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (u8, Value<'a>)> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let id = reader.read_u8().ok()?;
                Some((id, get_definition(id)?.0.read(&mut reader).ok()?))
            },
        )
    }

    #[inline]
    pub fn get_number(self, id: u8) -> Option<u32> {
        if let Value::Number(number) = self.get(id)? { Some(number) } else { None }
    }

    pub fn get_bytes(self, id: u8) -> Option<&'a [u8]> {
        if let Value::Bytes(bytes) = self.get(id)? { Some(bytes) } else { None }
    }

    #[inline]
    fn get(self, property_id: u8) -> Option<Value<'a>> {
        if self.is_empty() {
            return None;
        }
        self.iter().find(|(id, _)| *id == property_id).map(|(_, value)| value)
    }

    fn validate(self, context: PropertyContext) -> Result<(), MqttError> {
        let mut reader = Reader(self.0);
        let mut seen = 0u64;
        while !reader.is_empty() {
            let id = reader.read_u8()?;
            let (kind, contexts) =
                get_definition(id).ok_or(MqttError::malformed("a property is unknown"))?;
            let value = kind.read(&mut reader)?;
            kind.validate(value)?;
            match (id, value) {
                (SUBSCRIPTION_IDENTIFIER, _) if context == PropertyContext::Publish => Err(
                    MqttError::protocol("only a server publishes with a subscription identifier"),
                ),
                _ if !contexts.contains(&context) => {
                    Err(MqttError::malformed("a property is invalid for the packet type"))
                }
                _ if id != USER_PROPERTY && seen & 1 << id != 0 => {
                    Err(MqttError::protocol("a property is given twice"))
                }
                (
                    SUBSCRIPTION_IDENTIFIER | RECEIVE_MAXIMUM | MAXIMUM_PACKET_SIZE,
                    Value::Number(0),
                ) => Err(MqttError::protocol("a property that must be positive is zero")),
                (RESPONSE_TOPIC, Value::Bytes(topic)) if !crate::topic::is_valid_name(topic) => {
                    Err(MqttError::protocol("the response topic is not a topic name"))
                }
                _ => Ok(()),
            }?;
            seen |= 1 << id;
        }
        Ok(())
    }
}

impl PropertyType {
    #[inline(always)]
    fn read<'a>(self, reader: &mut Reader<'a>) -> Result<Value<'a>, MqttError> {
        Ok(match self {
            Self::Flag => Value::Number(reader.read_u8()?.into()),
            Self::TwoBytes => Value::Number(reader.read_u16()?.into()),
            Self::FourBytes => Value::Number(reader.read_u32()?),
            Self::Varint => Value::Number(reader.read_varint()?),
            Self::String | Self::Binary => Value::Bytes(reader.read_binary()?),
            Self::Pair => Value::Pair(reader.read_binary()?, reader.read_binary()?),
        })
    }

    /// Validation is separate from reading, since a list is validated once and read several times.
    #[inline]
    fn validate(self, value: Value<'_>) -> Result<(), MqttError> {
        match (self, value) {
            (Self::Flag, Value::Number(2..)) => {
                Err(MqttError::protocol("a property must be 0 or 1"))
            }
            (Self::String, Value::Bytes(text)) if !is_string(text) => Err(INVALID_STRING),
            (_, Value::Pair(name, text)) if !is_string(name) || !is_string(text) => {
                Err(INVALID_STRING)
            }
            _ => Ok(()),
        }
    }
}

/// Appends a property to a list. The value must fit the property's type.
pub fn put_property(out: &mut Vec<u8>, id: u8, value: Value<'_>) {
    out.push(id);
    match (value, get_definition(id)) {
        (Value::Number(number), Some((PropertyType::Flag, _))) => out.put_u8(number as u8),
        (Value::Number(number), Some((PropertyType::TwoBytes, _))) => out.put_u16(number as u16),
        (Value::Number(number), Some((PropertyType::Varint, _))) => {
            put_varint(out, number as usize)
        }
        (Value::Number(number), _) => out.put_u32(number),
        (Value::Bytes(bytes), _) => put_binary(out, bytes),
        (Value::Pair(name, value), _) => {
            put_binary(out, name);
            put_binary(out, value);
        }
    }
}
