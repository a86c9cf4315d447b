//! Conversion between a frame's headers and a message's properties.

use trivium_broker::limits::NAME_BYTES_MAX;
use trivium_broker::{Field, Properties, TableBuf, Value};

use crate::destination::{self, REPLY_QUEUE};
use crate::error::{Result, error};
use crate::frame::{Frame, FrameWriter, parse_flag, parse_number, to_text};

/// Buffers that are reused for the messages of one read.
#[derive(Default)]
pub struct MessageBuffers {
    headers: TableBuf,
    pub properties: Vec<u8>,
    pub annotations: TableBuf,
}

/// Whether a header describes the frame, and so is never part of a message.
#[inline(always)]
fn is_frame_header(name: &[u8]) -> bool {
    const NAMES: [&[u8]; 8] = [
        b"destination",
        b"content-length",
        b"receipt",
        b"transaction",
        b"subscription",
        b"message-id",
        b"ack",
        b"redelivered",
    ];
    NAMES.into_iter().any(|known| known == name)
}

/// Returns the string property that corresponds to the header `name`.
fn find_text_property<'p, 'a>(
    properties: &'p mut Properties<'a>,
    name: &[u8],
) -> Option<&'p mut Option<&'a [u8]>> {
    Some(match name {
        b"content-type" => &mut properties.content_type,
        b"content-encoding" => &mut properties.content_encoding,
        b"correlation-id" => &mut properties.correlation_id,
        b"reply-to" => &mut properties.reply_to,
        b"expiration" => &mut properties.expiration,
        b"amqp-message-id" => &mut properties.message_id,
        b"type" => &mut properties.kind,
        b"user-id" => &mut properties.user_id,
        b"app-id" => &mut properties.app_id,
        _ => return None,
    })
}

impl MessageBuffers {
    /// Encodes the properties of a SEND frame, with `reply_queue` in place of its `reply-to`.
    #[inline]
    pub fn encode_properties(
        &mut self,
        frame: &Frame<'_>,
        reply_queue: Option<&[u8]>,
    ) -> Result<()> {
        if frame.header("message-id").is_some() {
            return Err(error!("Invalid header", "'message-id' is not allowed on 'SEND'.\n"));
        }
        self.headers.clear();
        self.properties.clear();
        self.annotations.clear();
        if frame.headers().all(|(name, _)| is_frame_header(name)) {
            self.properties.extend_from_slice(Properties::NONE);
            return Ok(());
        }
        let mut properties = Properties::default();
        for (name, value) in frame.headers().filter(|(name, _)| !is_frame_header(name)) {
            match name {
                b"persistent" => {
                    properties.delivery_mode =
                        parse_flag(name, value)?.then_some(Properties::PERSISTENT);
                }
                b"priority" => properties.priority = Some(parse_number(name, value)?),
                b"timestamp" => properties.timestamp = Some(parse_number(name, value)?),
                _ => match find_text_property(&mut properties, name) {
                    Some(property) => *property = Some(check_short_string(name, value)?),
                    None => self
                        .headers
                        .push(check_short_string(b"a header's name", name)?, Value::Text(value)),
                },
            }
        }
        properties.reply_to = reply_queue.or(properties.reply_to);
        properties.headers = Some(self.headers.as_table()).filter(|headers| !headers.is_empty());
        properties.encode(&mut self.properties);
        Ok(())
    }
}

/// Rejects a `text` that is too long for an AMQP short string.
fn check_short_string<'a>(label: &[u8], text: &'a [u8]) -> Result<&'a [u8]> {
    if text.len() > NAME_BYTES_MAX {
        let label = to_text(label);
        return Err(error!("Invalid header", "{label} may have at most {NAME_BYTES_MAX} bytes\n"));
    }
    Ok(text)
}

/// Adds a message's properties to its MESSAGE frame.
pub fn write_properties(mut properties: Properties<'_>, frame: &mut FrameWriter<'_>) {
    let mut write_text = |name: &[u8], value: Option<&[u8]>| {
        if let Some(value) = value {
            frame.write_header(name, value);
        }
    };
    write_text(b"content-type", properties.content_type);
    write_text(b"content-encoding", properties.content_encoding);
    write_text(b"correlation-id", properties.correlation_id);
    write_text(b"expiration", properties.expiration);
    write_text(b"amqp-message-id", properties.message_id);
    write_text(b"type", properties.kind);
    write_text(b"user-id", properties.user_id);
    write_text(b"app-id", properties.app_id);
    if properties.delivery_mode == Some(Properties::PERSISTENT) {
        frame.write_raw(b"persistent:true\n");
    }
    if let Some(priority) = properties.priority {
        frame.write_number(b"priority", priority);
    }
    if let Some(timestamp) = properties.timestamp {
        frame.write_number(b"timestamp", timestamp);
    }
    if let Some(reply_to) = properties.reply_to {
        let prefix = if destination::has_kind(reply_to) { b"" } else { REPLY_QUEUE };
        frame.write_header_with_prefix(b"reply-to", prefix, reply_to);
    }
    for Field { name, value, .. } in properties.headers.unwrap_or_default().fields() {
        match value {
            _ if is_reserved_header(&mut properties, trim_name(name)) => {}
            Value::Text(text) => frame.write_header(name, text),
            Value::Int(int) => frame.write_number(name, int),
            _ => {}
        }
    }
}

/// Whether a message's own header `name` would be mistaken for one that the broker sets.
fn is_reserved_header(properties: &mut Properties<'_>, name: &[u8]) -> bool {
    match name {
        // Subscribers trust these even where the message lacks the property.
        b"user-id" | b"persistent" => true,
        b"priority" => properties.priority.is_some(),
        b"timestamp" => properties.timestamp.is_some(),
        _ => {
            is_frame_header(name)
                || find_text_property(properties, name).is_some_and(|property| property.is_some())
        }
    }
}

/// Trims `name` as stompjs does: of the characters that JavaScript treats as white space.
#[inline]
fn trim_name(name: &[u8]) -> &[u8] {
    if [name.first(), name.last()].into_iter().flatten().all(u8::is_ascii_graphic) {
        return name;
    }
    let is_padding = |character: char| character.is_whitespace() || character == '\u{feff}';
    str::from_utf8(name).map_or(name, |name| name.trim_matches(is_padding).as_bytes())
}
