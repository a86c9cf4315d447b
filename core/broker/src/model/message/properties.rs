//! A message's properties, in the encoding of AMQP's content header: a word of flags, then each
//! property whose flag is set.

use bytes::{Buf, BufMut};

use super::table::{Table, TableBuf, Value, put_short_string, take_long_string, take_short_string};
use crate::model::error::{Result, broker_error};

/// Decoded properties. Strings are bytes, because clients put binary ids in them, and are truncated
/// to 255 bytes when encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "the fields are AMQP's basic properties, under their own names")]
pub struct Properties<'a> {
    pub content_type: Option<&'a [u8]>,
    pub content_encoding: Option<&'a [u8]>,
    pub headers: Option<Table<'a>>,
    pub delivery_mode: Option<u8>,
    pub priority: Option<u8>,
    pub correlation_id: Option<&'a [u8]>,
    pub reply_to: Option<&'a [u8]>,
    /// The time to live, as decimal milliseconds.
    pub expiration: Option<&'a [u8]>,
    pub message_id: Option<&'a [u8]>,
    /// Seconds since the Unix epoch.
    pub timestamp: Option<u64>,
    /// AMQP's `type`.
    pub kind: Option<&'a [u8]>,
    pub user_id: Option<&'a [u8]>,
    pub app_id: Option<&'a [u8]>,
    pub cluster_id: Option<&'a [u8]>,
}

impl<'a> Properties<'a> {
    /// The encoding of no properties at all.
    pub const NONE: &'static [u8] = &[0, 0];
    /// The `delivery_mode` of a message that may be lost in a restart.
    pub const TRANSIENT: u8 = 1;
    /// The `delivery_mode` of a message that durable queues keep on disk.
    pub const PERSISTENT: u8 = 2;
    /// The encoding of only a transient `delivery_mode`. Such a message is built without decoding.
    pub const ONLY_TRANSIENT: &'static [u8] = &[0x10, 0, Self::TRANSIENT];
    /// The encoding of only a persistent `delivery_mode`. Such a message is built without decoding.
    pub const ONLY_PERSISTENT: &'static [u8] = &[0x10, 0, Self::PERSISTENT];

    /// Decodes and checks `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let properties = Self::decode(bytes)
            .ok_or_else(|| broker_error!(Malformed, "the message's properties are malformed"))?;
        if let Some(headers) = properties.headers {
            Table::parse(headers.as_bytes())?;
        }
        Ok(properties)
    }

    /// Decodes `bytes` without looking inside the headers.
    #[inline]
    pub(super) fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Decoder { flags: bytes.try_get_u16().ok()?, remaining: bytes };
        let take_octet = |input: &mut &[u8]| input.try_get_u8().ok();
        let properties = Self {
            content_type: fields.decode_next(take_short_string)?,
            content_encoding: fields.decode_next(take_short_string)?,
            headers: fields.decode_next(take_long_string)?.map(Table::new_unchecked),
            delivery_mode: fields.decode_next(take_octet)?,
            priority: fields.decode_next(take_octet)?,
            correlation_id: fields.decode_next(take_short_string)?,
            reply_to: fields.decode_next(take_short_string)?,
            expiration: fields.decode_next(take_short_string)?,
            message_id: fields.decode_next(take_short_string)?,
            timestamp: fields.decode_next(|input| input.try_get_u64().ok())?,
            kind: fields.decode_next(take_short_string)?,
            user_id: fields.decode_next(take_short_string)?,
            app_id: fields.decode_next(take_short_string)?,
            cluster_id: fields.decode_next(take_short_string)?,
        };
        (fields.flags == 0 && fields.remaining.is_empty()).then_some(properties)
    }

    /// Returns the properties that are set, under the names that RabbitMQ's tools use.
    pub fn to_table(&self) -> TableBuf {
        let (text, octet) = (
            |text: Option<_>| text.map(Value::Text),
            |octet: Option<u8>| octet.map(|octet| Value::Int(octet.into())),
        );
        let properties = [
            ("content_type", text(self.content_type)),
            ("content_encoding", text(self.content_encoding)),
            ("headers", self.headers.map(Value::Table)),
            ("delivery_mode", octet(self.delivery_mode)),
            ("priority", octet(self.priority)),
            ("correlation_id", text(self.correlation_id)),
            ("reply_to", text(self.reply_to)),
            ("expiration", text(self.expiration)),
            ("message_id", text(self.message_id)),
            ("timestamp", self.timestamp.map(Value::Timestamp)),
            ("type", text(self.kind)),
            ("user_id", text(self.user_id)),
            ("app_id", text(self.app_id)),
            ("cluster_id", text(self.cluster_id)),
        ];
        let present = properties.into_iter().filter_map(|(name, value)| Some((name, value?)));
        present.fold(TableBuf::default(), |table, (name, value)| table.with(name, value))
    }

    /// Appends the encoding to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u16(0);
        let mut fields = Encoder { flags: 0, out };
        fields.encode_next(self.content_type, put_short_string);
        fields.encode_next(self.content_encoding, put_short_string);
        fields.encode_next(self.headers.map(Table::as_bytes), |out, headers| {
            out.put_u32(headers.len() as u32);
            out.put_slice(headers);
        });
        fields.encode_next(self.delivery_mode, Vec::push);
        fields.encode_next(self.priority, Vec::push);
        fields.encode_next(self.correlation_id, put_short_string);
        fields.encode_next(self.reply_to, put_short_string);
        fields.encode_next(self.expiration, put_short_string);
        fields.encode_next(self.message_id, put_short_string);
        fields.encode_next(self.timestamp, BufMut::put_u64);
        fields.encode_next(self.kind, put_short_string);
        fields.encode_next(self.user_id, put_short_string);
        fields.encode_next(self.app_id, put_short_string);
        fields.encode_next(self.cluster_id, put_short_string);
        let flags = fields.flags << 2;
        out[start..start + 2].copy_from_slice(&flags.to_be_bytes());
    }

    /// Returns the encoded properties.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes =
            Vec::with_capacity(self.headers.map_or(0, |table| table.as_bytes().len()) + 64);
        self.encode(&mut bytes);
        bytes
    }

    /// The time to live in milliseconds, if `expiration` is a valid one.
    pub fn ttl_ms(&self) -> Option<u64> {
        str::from_utf8(self.expiration?).ok()?.parse().ok()
    }
}

struct Decoder<'a> {
    /// The remaining flags, with the next one in the highest bit.
    flags: u16,
    remaining: &'a [u8],
}

impl<'a> Decoder<'a> {
    /// Decodes the next property, which may be absent. Returns `None` if the input is truncated.
    #[inline]
    fn decode_next<T>(
        &mut self,
        take: impl FnOnce(&mut &'a [u8]) -> Option<T>,
    ) -> Option<Option<T>> {
        let is_present = self.flags & 0x8000 != 0;
        self.flags <<= 1;
        if is_present { take(&mut self.remaining).map(Some) } else { Some(None) }
    }
}

struct Encoder<'a> {
    flags: u16,
    out: &'a mut Vec<u8>,
}

impl Encoder<'_> {
    #[inline]
    fn encode_next<T>(&mut self, property: Option<T>, put: impl FnOnce(&mut Vec<u8>, T)) {
        self.flags = self.flags << 1 | u16::from(property.is_some());
        if let Some(value) = property {
            put(self.out, value);
        }
    }
}
