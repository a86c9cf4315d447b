//! Messages as JSON.

use std::borrow::Cow;

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value as Json;
use trivium_broker::{Message, Properties, Timestamp};

use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::json::{Int, Object, table_to_json};
use crate::json_writer::{Columns, JsonObjectWriter, append_separator};
use crate::limits::{GET_BYTES_MAX, PAGE_ITEMS_MAX};

/// How a message body is rendered.
#[derive(Clone, Copy, Default)]
pub struct BodyFormat {
    pub bytes_max: Option<usize>,
    /// Use base64 even for a body that is valid UTF-8.
    pub as_base64: bool,
}

const COUNT_DEFAULT: usize = 50;
const TRUNCATE_DEFAULT: usize = 50_000;

impl BodyFormat {
    /// Reads the `truncate` query parameter.
    pub fn from_query(context: &RequestContext) -> Result<Self> {
        let bytes_max = context.parse_query_number("truncate")?.unwrap_or(TRUNCATE_DEFAULT);
        Ok(Self { bytes_max: Some(bytes_max).filter(|&bytes| bytes > 0), as_base64: false })
    }
}

/// Writes a response whose `items` are messages.
pub struct MessageListWriter<'a> {
    /// The requested number of messages.
    pub count: usize,
    body_format: BodyFormat,
    columns: &'a Columns,
    text: Vec<u8>,
}

impl<'a> MessageListWriter<'a> {
    pub fn new(context: &'a RequestContext) -> Result<Self> {
        let count = context.parse_query_number("count")?.unwrap_or(COUNT_DEFAULT);
        if !(1..=PAGE_ITEMS_MAX).contains(&count) {
            return Err(ApiError::bad_request(format_args!(
                "count must be from 1 to {PAGE_ITEMS_MAX}"
            )));
        }
        let (body_format, text) = (BodyFormat::from_query(context)?, br#"{"items":["#.into());
        Ok(Self { count, body_format, columns: &context.columns, text })
    }

    pub fn is_full(&self) -> bool {
        self.text.len() >= GET_BYTES_MAX
    }

    /// Adds a message unless the response is full. Returns whether it was added.
    pub fn add(&mut self, describe: impl FnOnce(BodyFormat, &mut JsonObjectWriter)) -> bool {
        let has_capacity = !self.is_full();
        if has_capacity {
            append_separator(&mut self.text);
            JsonObjectWriter::write(&mut self.text, self.columns, |out| {
                describe(self.body_format, out)
            });
        }
        has_capacity
    }

    /// `extra_fields` is an object with at least one field, which is written beside `items`.
    pub fn finish(mut self, extra_fields: Json) -> Result<Reply> {
        self.text.extend_from_slice(b"],");
        self.text.extend_from_slice(&extra_fields.to_string().as_bytes()[1..]);
        Reply::from_response(build_json_response(StatusCode::OK, self.text))
    }
}

pub fn describe_message(message: &Message, body_format: BodyFormat, out: &mut JsonObjectWriter) {
    let parts = message.parts();
    out.put("exchange", String::from_utf8_lossy(parts.exchange));
    out.put("routing_key", String::from_utf8_lossy(parts.key));
    out.put("payload_bytes", parts.body.len());
    describe_contents(message, parts.body.len(), body_format, out);
}

/// `original_len` is the length of the body before any truncation.
pub fn describe_contents(
    message: &Message,
    original_len: usize,
    body_format: BodyFormat,
    out: &mut JsonObjectWriter,
) {
    out.put("properties", table_to_json(message.properties().to_table().as_table()));
    let body = message.parts().body;
    let len = body_format.bytes_max.map_or(body.len(), |max| max.min(body.len()));
    // A body that is truncated within a UTF-8 character still counts as text.
    let text = match str::from_utf8(&body[..len]) {
        Err(error) if len < original_len && error.error_len().is_none() => {
            str::from_utf8(&body[..error.valid_up_to()])
        }
        other => other,
    };
    let (payload, encoding) = match text {
        Ok(text) if !body_format.as_base64 => (Cow::from(text), "string"),
        _ => (BASE64_STANDARD.encode(&body[..len]).into(), "base64"),
    };
    out.put("payload", payload);
    out.put("payload_encoding", encoding);
}

pub fn deadline_to_millis(time: Timestamp) -> Option<u64> {
    (time != Timestamp::NEVER).then_some(time.0)
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    String,
    Base64,
}

impl Encoding {
    pub fn decode(self, payload: String) -> Result<Vec<u8>> {
        match self {
            Self::String => Ok(payload.into_bytes()),
            Self::Base64 => {
                let mut encoded = payload.into_bytes();
                encoded.retain(|byte| !byte.is_ascii_whitespace());
                BASE64_STANDARD
                    .decode(encoded)
                    .map_err(|error| ApiError::bad_request(error).with_context("payload"))
            }
        }
    }
}

/// The properties of a message to publish. Unknown ones are ignored, as in RabbitMQ.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PropertiesInput {
    content_type: Option<ShortString>,
    content_encoding: Option<ShortString>,
    headers: Option<Object>,
    delivery_mode: Option<Int<u8>>,
    priority: Option<Int<u8>>,
    correlation_id: Option<ShortString>,
    reply_to: Option<ShortString>,
    expiration: Option<ShortString>,
    message_id: Option<ShortString>,
    timestamp: Option<Int<u64>>,
    r#type: Option<ShortString>,
    user_id: Option<ShortString>,
    app_id: Option<ShortString>,
    cluster_id: Option<ShortString>,
}

impl PropertiesInput {
    pub fn as_properties(&self) -> Properties<'_> {
        fn to_bytes(text: &Option<ShortString>) -> Option<&[u8]> {
            text.as_ref().map(|text| text.0.as_bytes())
        }
        Properties {
            content_type: to_bytes(&self.content_type),
            content_encoding: to_bytes(&self.content_encoding),
            headers: self.headers.as_ref().map(|headers| headers.0.as_table()),
            delivery_mode: self.delivery_mode.map(|mode| mode.0),
            priority: self.priority.map(|priority| priority.0),
            correlation_id: to_bytes(&self.correlation_id),
            reply_to: to_bytes(&self.reply_to),
            expiration: to_bytes(&self.expiration),
            message_id: to_bytes(&self.message_id),
            timestamp: self.timestamp.map(|seconds| seconds.0),
            kind: to_bytes(&self.r#type),
            user_id: to_bytes(&self.user_id),
            app_id: to_bytes(&self.app_id),
            cluster_id: to_bytes(&self.cluster_id),
        }
    }
}

/// A string of at most 255 bytes, the limit of a message property.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct ShortString(String);

impl TryFrom<String> for ShortString {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.len() {
            0..=255 => Ok(Self(text)),
            length => Err(format!("the property is longer than 255 bytes: it has {length}")),
        }
    }
}
