//! Conversion between MQTT 5 properties and the core's properties, which AMQP and STOMP share.
//!
//! The core's format cannot hold repeated or very long user properties, so the original list is
//! also stored for MQTT subscribers.

use std::borrow::Cow;
use std::collections::BTreeSet;

use smallvec::SmallVec;
use trivium_broker::limits::{HEADERS_MAX, NAME_BYTES_MAX, PROPERTIES_BYTES_MAX};
use trivium_broker::{Broker, Delivery, Properties, TableBuf, Value as Header};

use super::MqttAnnotations;
use crate::topic;
use crate::wire::properties::{
    CONTENT_TYPE, CORRELATION_DATA, MESSAGE_EXPIRY, RESPONSE_TOPIC, TOPIC_ALIAS, USER_PROPERTY,
    Value, WILL_DELAY, is_string, put_property,
};
use crate::wire::{self, QoS};

/// The header for the Response Topic, as a routing key.
const REPLY_TO_TOPIC: &str = "x-reply-to-topic";

/// The header for Correlation Data that is not a short string.
const CORRELATION_ID: &str = "x-correlation-id";

/// The maximum size of the headers, which leaves space for the other properties.
const HEADERS_BYTES_MAX: usize = PROPERTIES_BYTES_MAX - 1024;

/// The maximum headers from user properties, which leaves two for [`REPLY_TO_TOPIC`] and
/// [`CORRELATION_ID`].
const USER_HEADERS_MAX: usize = HEADERS_MAX - 2;

/// The encoded size of a table field, excluding its name and value.
const FIELD_OVERHEAD_BYTES: usize = 6;

/// The properties of a PUBLISH, with those that occur at most once already looked up.
#[derive(Default)]
pub struct PublishProperties<'a> {
    list: wire::Properties<'a>,
    content_type: Option<&'a [u8]>,
    correlation_data: Option<&'a [u8]>,
    response_topic: Option<&'a [u8]>,
    expiry_s: Option<u32>,
    has_unforwarded_property: bool,
}

impl<'a> PublishProperties<'a> {
    pub fn new(list: wire::Properties<'a>) -> Self {
        let mut properties = Self { list, ..Self::default() };
        for (id, value) in list.iter() {
            properties.has_unforwarded_property |= !is_forwarded(id);
            match (id, value) {
                (CONTENT_TYPE, Value::Bytes(text)) => properties.content_type = Some(text),
                (CORRELATION_DATA, Value::Bytes(data)) => properties.correlation_data = Some(data),
                (RESPONSE_TOPIC, Value::Bytes(topic)) => properties.response_topic = Some(topic),
                (MESSAGE_EXPIRY, Value::Number(seconds)) => properties.expiry_s = Some(seconds),
                _ => {}
            }
        }
        properties
    }

    /// Returns the properties that subscribers receive unchanged.
    pub fn filter_forwarded(&self) -> Cow<'a, [u8]> {
        if !self.has_unforwarded_property {
            return self.list.0.into();
        }
        let mut list = Vec::with_capacity(self.list.0.len());
        let forwarded = self.list.iter().filter(|&(id, _)| is_forwarded(id));
        forwarded.for_each(|(id, value)| put_property(&mut list, id, value));
        list.into()
    }

    /// Returns the encoded core properties of a message that is published at `qos`.
    pub fn encode_core_properties(&self, qos: QoS, broker: &Broker) -> Vec<u8> {
        let is_short = |text: &&[u8]| text.len() <= NAME_BYTES_MAX && is_string(text);
        let headers = self.build_headers(self.correlation_data.filter(|data| !is_short(data)));
        let expiration = self.expiry_s.map(|seconds| (u64::from(seconds) * 1000).to_string());
        let properties = Properties {
            content_type: self.content_type.filter(is_short),
            headers: Some(headers.as_table()).filter(|headers| !headers.is_empty()),
            delivery_mode: Some(match qos {
                QoS::AtMostOnce => Properties::TRANSIENT,
                _ => Properties::PERSISTENT,
            }),
            correlation_id: self.correlation_data.filter(is_short),
            expiration: expiration.as_ref().map(String::as_bytes),
            timestamp: self.expiry_s.map(|_| broker.settings().clock.get_wall_time().0 / 1000),
            ..Properties::default()
        };
        properties.to_vec()
    }

    /// Converts properties to headers. Of user properties with the same name, only the first is kept.
    /// Those that exceed a size limit are omitted.
    fn build_headers(&self, long_correlation: Option<&[u8]>) -> TableBuf {
        // A user property is one byte longer as a header.
        let mut headers = TableBuf::with_capacity(self.list.0.len() * 5 / 4);
        let mut add_header = |name: &[u8], text: &[u8]| {
            let len = headers.as_table().as_bytes().len() + name.len() + text.len();
            if name.len() <= NAME_BYTES_MAX && len + FIELD_OVERHEAD_BYTES <= HEADERS_BYTES_MAX {
                headers.push(name, Header::Text(text));
            }
        };
        if let Some(topic) = self.response_topic {
            add_header(REPLY_TO_TOPIC.as_bytes(), &Vec::from_iter(topic::swap_separators(topic)));
        }
        if let Some(data) = long_correlation {
            add_header(CORRELATION_ID.as_bytes(), data);
        }
        let mut names = NameSet::default();
        for (_, value) in self.list.iter() {
            if let Value::Pair(name, value) = value
                && !is_reserved(name)
                && names.len() < USER_HEADERS_MAX
                && names.insert(name)
            {
                add_header(name, value);
            }
        }
        headers
    }
}

/// A set that needs no allocation or hashing for its first few names.
#[derive(Default)]
struct NameSet<'a> {
    first_names: SmallVec<[&'a [u8]; 8]>,
    later_names: BTreeSet<&'a [u8]>,
}

impl<'a> NameSet<'a> {
    fn len(&self) -> usize {
        self.first_names.len() + self.later_names.len()
    }

    /// Returns whether `name` is new.
    fn insert(&mut self, name: &'a [u8]) -> bool {
        if self.first_names.contains(&name) {
            return false;
        }
        if self.first_names.len() == self.first_names.inline_size() {
            return self.later_names.insert(name);
        }
        self.first_names.push(name);
        true
    }
}

fn is_forwarded(id: u8) -> bool {
    !matches!(id, MESSAGE_EXPIRY | TOPIC_ALIAS | WILL_DELAY)
}

/// Whether a header with this `name` has a special meaning, and so cannot represent a user
/// property.
fn is_reserved(name: &[u8]) -> bool {
    [REPLY_TO_TOPIC, CORRELATION_ID, "CC", "BCC"].iter().any(|reserved| reserved.as_bytes() == name)
}

/// Appends the properties that a subscriber of version 5 gets with a message.
#[inline]
pub fn write_properties(
    list: &mut Vec<u8>,
    delivery: &Delivery,
    mqtt_annotations: &MqttAnnotations<'_>,
    broker: &Broker,
) {
    list.extend_from_slice(mqtt_annotations.properties.0);
    if delivery.message.parts().properties.len() <= Properties::ONLY_TRANSIENT.len() {
        return;
    }
    if delivery.message.expires() {
        // The core adds 1 ms to each deadline, which is subtracted here.
        let remaining_ms = delivery.deadline.0.saturating_sub(broker.now().0 + 1);
        let remaining_s = remaining_ms.div_ceil(1000).try_into().unwrap_or(u32::MAX);
        put_property(list, MESSAGE_EXPIRY, Value::Number(remaining_s));
    }
    if mqtt_annotations.properties.is_empty() {
        write_core_properties(list, &delivery.message.properties());
    }
}

/// Appends the `properties` of another protocol's message that MQTT can represent.
fn write_core_properties(list: &mut Vec<u8>, properties: &Properties<'_>) {
    let headers = properties.headers.unwrap_or_default();
    let get_bytes = |name| match headers.get(name)? {
        Header::Text(bytes) | Header::Bytes(bytes) if bytes.len() <= u16::MAX.into() => Some(bytes),
        _ => None,
    };
    if let Some(content_type) = properties.content_type.filter(|text| is_string(text)) {
        put_property(list, CONTENT_TYPE, Value::Bytes(content_type));
    }
    if let Some(key) = get_bytes(REPLY_TO_TOPIC).filter(|key| topic::is_valid_name(key)) {
        put_property(
            list,
            RESPONSE_TOPIC,
            Value::Bytes(&Vec::from_iter(topic::swap_separators(key))),
        );
    }
    if let Some(data) = get_bytes(CORRELATION_ID).or(properties.correlation_id) {
        put_property(list, CORRELATION_DATA, Value::Bytes(data));
    }
    for field in headers.fields() {
        let text = match field.value {
            Header::Void => Cow::default(),
            Header::Text(_) | Header::Bool(_) | Header::Int(_) | Header::Float(_) => {
                field.value.to_bytes()
            }
            _ => continue,
        };
        if is_string(field.name) && !is_reserved(field.name) && is_string(&text) {
            put_property(list, USER_PROPERTY, Value::Pair(field.name, &text));
        }
    }
}
