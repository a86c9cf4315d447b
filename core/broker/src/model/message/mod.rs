//! A published message: one immutable, shared allocation, whose bytes are also its on-disk format.

pub(crate) mod dead_letter;
pub(crate) mod firehose;
pub(crate) mod properties;
pub(crate) mod serde_impls;
pub(crate) mod table;

use std::fmt;

use triomphe::{Arc, ThinArc};

use super::error::{Result, broker_error};
use super::limits::{
    HEADERS_MAX, KEY_BYTES_MAX, KEY_WORDS_MAX, NAME_BYTES_MAX, PROPERTIES_BYTES_MAX,
};
use dead_letter::is_dead_letter;
use firehose::TRACE_EXCHANGE;
pub use properties::Properties;
pub use table::{Field, Table, TableBuf, Value};

/// `flags u8, priority u8`, then the lengths of exchange `u8`, key `u16`, properties `u32` and
/// annotations `u32`. Those four parts follow, and the body takes the rest.
const HEADER_BYTES: usize = 13;

/// Flags that summarize the properties, so that the hot path never decodes them.
mod flag {
    pub const PERSISTENT: u8 = 1;
    pub const EXPIRES: u8 = 1 << 1;
    pub const HAS_EXTRA_KEYS: u8 = 1 << 2;
    pub const HAS_USER_ID: u8 = 1 << 3;
    pub const HAS_REPLY_TO: u8 = 1 << 4;
}

/// Headers that list additional routing keys. Consumers see `CC`, but never `BCC`.
const CC: &str = "CC";
const BCC: &str = "BCC";

/// The parts of a [`Message`], borrowed.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    /// The name of the exchange that the message was published to.
    pub exchange: &'a [u8],
    /// The routing key.
    pub key: &'a [u8],
    /// Encoded [`Properties`].
    pub properties: &'a [u8],
    /// Internal metadata of the broker and the adapters, never visible to clients.
    pub annotations: Table<'a>,
    /// The body.
    pub body: &'a [u8],
}

impl Default for Parts<'_> {
    fn default() -> Self {
        let properties = Properties::NONE;
        Self { exchange: b"", key: b"", properties, annotations: Table::default(), body: b"" }
    }
}

/// A message. Clones share one allocation.
#[derive(Clone, PartialEq, Eq)]
pub struct Message(ThinArc<(), u8>);

impl Message {
    /// Checks a publisher's parts and copies them.
    #[inline]
    pub fn new(parts: Parts<'_>) -> Result<Self> {
        check_len("exchange name", parts.exchange, NAME_BYTES_MAX)?;
        check_key("routing key", parts.key)?;
        if parts.properties == Properties::NONE || parts.properties == Properties::ONLY_TRANSIENT {
            return Ok(Self::assemble(parts, 0, 0));
        }
        if parts.properties == Properties::ONLY_PERSISTENT {
            return Ok(Self::assemble(parts, flag::PERSISTENT, 0));
        }
        check_len("header section", parts.properties, PROPERTIES_BYTES_MAX)?;
        let properties = Properties::parse(parts.properties)?;
        if let Some(text) = properties.expiration.filter(|_| properties.ttl_ms().is_none()) {
            return Err(broker_error!(
                PreconditionFailed,
                "invalid expiration '{}'",
                Value::Text(text)
            ));
        }
        let has_extra_keys = check_headers(properties.headers.unwrap_or_default())?;
        let message = Self::from_decoded_properties(parts, &properties, has_extra_keys);
        Ok(if has_extra_keys { message.move_bcc_to_annotations() } else { message })
    }

    /// Builds a message from the parts of a validated one. With `has_extra_keys`, it is also routed
    /// by its `CC` and `BCC` keys.
    pub(crate) fn from_checked_parts(
        parts: Parts<'_>,
        properties: &Properties<'_>,
        has_extra_keys: bool,
    ) -> Self {
        Self::from_decoded_properties(
            Parts { properties: &properties.to_vec(), ..parts },
            properties,
            has_extra_keys,
        )
    }

    /// A copy with other properties.
    pub(crate) fn with_properties(&self, properties: &Properties<'_>) -> Self {
        Self::from_checked_parts(self.parts(), properties, self.has_extra_keys())
    }

    /// A copy in which header `name` is `value`.
    pub(crate) fn with_header(&self, name: &str, value: Value<'_>) -> Self {
        self.with_headers(TableBuf::default().with(name, value).as_table())
    }

    /// A copy with the `added` headers, which replace any with the same names.
    pub(crate) fn with_headers(&self, added: Table<'_>) -> Self {
        let retained = self.headers().fields().filter(|old| added.get(old.name).is_none());
        let headers: TableBuf = retained.chain(added.fields()).collect();
        self.with_properties(&Properties { headers: Some(headers.as_table()), ..self.properties() })
    }

    /// A copy in which annotation `name` is `value`, or is removed if `value` is `None`.
    pub(crate) fn with_annotation(&self, name: &str, value: Option<Value<'_>>) -> Self {
        let mut annotations = self.parts().annotations.without(&[name]);
        if let Some(value) = value {
            annotations.push(name, value);
        }
        let parts = Parts { annotations: annotations.as_table(), ..self.parts() };
        Self::assemble(parts, self.as_bytes()[0], self.priority())
    }

    fn move_bcc_to_annotations(self) -> Self {
        let Some(keys) = self.headers().get(BCC) else { return self };
        let annotations = TableBuf::from(self.parts().annotations).with(BCC, keys);
        let headers = self.headers().without(&[BCC]);
        let properties = Properties { headers: Some(headers.as_table()), ..self.properties() };
        Self::from_checked_parts(
            Parts { annotations: annotations.as_table(), ..self.parts() },
            &properties,
            true,
        )
    }

    #[inline]
    fn from_decoded_properties(
        parts: Parts<'_>,
        properties: &Properties<'_>,
        has_extra_keys: bool,
    ) -> Self {
        let flag_if = |condition: bool, flag: u8| if condition { flag } else { 0 };
        let flags =
            flag_if(properties.delivery_mode == Some(Properties::PERSISTENT), flag::PERSISTENT)
                | flag_if(properties.expiration.is_some(), flag::EXPIRES)
                | flag_if(has_extra_keys, flag::HAS_EXTRA_KEYS)
                | flag_if(properties.user_id.is_some(), flag::HAS_USER_ID)
                | flag_if(properties.reply_to.is_some(), flag::HAS_REPLY_TO);
        Self::assemble(parts, flags, properties.priority.unwrap_or(0))
    }

    #[inline]
    fn assemble(parts: Parts<'_>, flags: u8, priority: u8) -> Self {
        let Parts { exchange, key, properties, annotations, body } = parts;
        let mut header = [0; HEADER_BYTES];
        header[..3].copy_from_slice(&[flags, priority, exchange.len() as u8]);
        header[3..5].copy_from_slice(&(key.len() as u16).to_le_bytes());
        header[5..9].copy_from_slice(&(properties.len() as u32).to_le_bytes());
        header[9..].copy_from_slice(&(annotations.as_bytes().len() as u32).to_le_bytes());
        let annotations = annotations.as_bytes();

        let len = exchange.len() + key.len() + properties.len() + annotations.len() + body.len();
        // Unlike `repeat_n`, this iterator compiles to a `memset`.
        let mut message = ThinArc::from_header_and_iter((), (0..HEADER_BYTES + len).map(|_| 0));
        message.with_arc_mut(|message| {
            let mut remaining =
                Arc::get_mut(message).expect("the allocation is not shared yet").slice_mut();
            // A loop over the sections would not be unrolled.
            let mut append = |section: &[u8]| {
                if !section.is_empty() {
                    let (destination, tail) =
                        std::mem::take(&mut remaining).split_at_mut(section.len());
                    destination.copy_from_slice(section);
                    remaining = tail;
                }
            };
            append(&header);
            append(exchange);
            append(key);
            append(properties);
            append(annotations);
            append(body);
        });
        Self(message)
    }

    /// Restores a message from the output of [`Message::as_bytes`].
    pub fn from_stored(bytes: &[u8]) -> Option<Self> {
        split_parts(bytes).map(|_| Self(ThinArc::from_header_and_slice((), bytes)))
    }

    /// The whole message, as it is stored.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.slice
    }

    /// The message's memory usage, including its reference count, its length and the allocator's
    /// rounding.
    #[inline]
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.as_bytes().len() as u64 + 32
    }

    /// The message's parts.
    #[inline]
    pub fn parts(&self) -> Parts<'_> {
        split_parts(self.as_bytes()).expect("the lengths were validated at construction")
    }

    /// The decoded properties.
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        Properties::decode(self.parts().properties).unwrap_or_default()
    }

    /// The headers; empty if there are none.
    pub fn headers(&self) -> Table<'_> {
        self.properties().headers.unwrap_or_default()
    }

    /// Whether durable queues store the message on disk.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.has_flag(flag::PERSISTENT)
    }

    /// Whether the message has its own TTL.
    #[inline]
    pub fn expires(&self) -> bool {
        self.has_flag(flag::EXPIRES)
    }

    #[inline]
    pub(crate) fn priority(&self) -> u8 {
        self.as_bytes()[1]
    }

    #[inline(always)]
    pub(crate) fn ttl_ms(&self) -> Option<u64> {
        if self.expires() { self.properties().ttl_ms() } else { None }
    }

    #[inline]
    pub(crate) fn user_id(&self) -> Option<&[u8]> {
        if self.has_flag(flag::HAS_USER_ID) { self.properties().user_id } else { None }
    }

    #[inline]
    pub(crate) fn reply_to(&self) -> Option<&[u8]> {
        if self.has_flag(flag::HAS_REPLY_TO) { self.properties().reply_to } else { None }
    }

    #[inline]
    pub(crate) fn has_extra_keys(&self) -> bool {
        self.has_flag(flag::HAS_EXTRA_KEYS)
    }

    /// Whether `other` has the same exchange and routing key, and no more keys than that.
    #[inline]
    pub(crate) fn has_address_of(&self, other: &Self) -> bool {
        !other.has_extra_keys() && self.get_address() == other.get_address()
    }

    /// The length of the exchange's name, and that name followed by the routing key.
    #[inline]
    pub(crate) fn get_address(&self) -> (usize, &[u8]) {
        let Parts { exchange, key, .. } = self.parts();
        (exchange.len(), &self.as_bytes()[HEADER_BYTES..][..exchange.len() + key.len()])
    }

    /// Whether the exchange and the routing key are the message's only address for permission
    /// checks: it has no other keys, has not been dead-lettered, and is not a firehose copy.
    #[inline]
    pub(crate) fn has_single_address(&self) -> bool {
        !self.has_extra_keys()
            && !is_dead_letter(self)
            && self.parts().exchange != TRACE_EXCHANGE.as_bytes()
    }

    /// The routing key, and then those of `CC` and `BCC`.
    #[inline]
    pub(crate) fn get_routing_keys(&self) -> impl Iterator<Item = &[u8]> {
        let extra_keys = self.has_extra_keys().then_some(self).into_iter();
        let extra_keys =
            extra_keys.flat_map(|message| message.iter_cc_keys().chain(message.iter_bcc_keys()));
        std::iter::once(self.parts().key).chain(extra_keys)
    }

    /// The routing keys in the `CC` header.
    pub(crate) fn iter_cc_keys(&self) -> impl Iterator<Item = &[u8]> {
        iter_keys(self.headers().get(CC).filter(|_| self.has_extra_keys()))
    }

    /// The routing keys that the `BCC` header had.
    pub(crate) fn iter_bcc_keys(&self) -> impl Iterator<Item = &[u8]> {
        iter_keys(self.parts().annotations.get(BCC))
    }

    #[inline]
    fn has_flag(&self, flag: u8) -> bool {
        self.as_bytes()[0] & flag != 0
    }
}

pub(crate) fn iter_keys(header: Option<Value<'_>>) -> impl Iterator<Item = &[u8]> {
    header.into_iter().flat_map(Value::items).filter_map(Value::as_text)
}

#[inline]
fn split_parts(bytes: &[u8]) -> Option<Parts<'_>> {
    let (header, mut remaining) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let [_, _, exchange, k0, k1, p0, p1, p2, p3, a0, a1, a2, a3] = *header;
    Some(Parts {
        exchange: remaining.split_off(..exchange.into())?,
        key: remaining.split_off(..u16::from_le_bytes([k0, k1]).into())?,
        properties: remaining.split_off(..u32::from_le_bytes([p0, p1, p2, p3]) as usize)?,
        annotations: Table::new_unchecked(
            remaining.split_off(..u32::from_le_bytes([a0, a1, a2, a3]) as usize)?,
        ),
        body: remaining,
    })
}

/// Validates `headers`, and returns whether they list additional routing keys.
#[inline]
fn check_headers(headers: Table<'_>) -> Result<bool> {
    let mut has_extra_keys = false;
    for (index, Field { name, value, .. }) in headers.fields().enumerate() {
        if index == HEADERS_MAX {
            return Err(broker_error!(
                PreconditionFailed,
                "a message has over {HEADERS_MAX} headers"
            ));
        }
        if name == CC.as_bytes() || name == BCC.as_bytes() {
            has_extra_keys = true;
            if !matches!(value, Value::Array(_)) {
                let name = Value::Text(name);
                return Err(broker_error!(
                    PreconditionFailed,
                    "invalid message: header '{name}' is not an array"
                ));
            }
            let mut keys = value.items().filter_map(Value::as_text);
            keys.try_for_each(|key| check_key("routing key", key))?;
        }
    }
    Ok(has_extra_keys)
}

/// Rejects a routing key or a binding key with too many bytes or words. A key shorter than
/// `KEY_WORDS_MAX` cannot exceed either limit.
#[inline]
pub(crate) fn check_key(label: &str, key: &[u8]) -> Result<()> {
    #[cold]
    fn check_long(label: &str, key: &[u8]) -> Result<()> {
        check_len(label, key, KEY_BYTES_MAX)?;
        match memchr::memchr_iter(b'.', key).count() + 1 {
            word_count if word_count > KEY_WORDS_MAX => Err(broker_error!(
                PreconditionFailed,
                "{label} of {word_count} words is deeper than the limit of {KEY_WORDS_MAX}"
            )),
            _ => Ok(()),
        }
    }
    if key.len() < KEY_WORDS_MAX { Ok(()) } else { check_long(label, key) }
}

#[inline]
pub(crate) fn check_len(label: &str, bytes: &[u8], max: usize) -> Result<()> {
    match bytes.len() {
        len if len > max => Err(broker_error!(
            PreconditionFailed,
            "{label} of {len} bytes is longer than the limit of {max}"
        )),
        _ => Ok(()),
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts();
        f.debug_struct("Message")
            .field("exchange", &String::from_utf8_lossy(parts.exchange))
            .field("key", &String::from_utf8_lossy(parts.key))
            .field("body_bytes", &parts.body.len())
            .finish_non_exhaustive()
    }
}
