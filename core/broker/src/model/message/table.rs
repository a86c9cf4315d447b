//! Tables of typed values, for headers and arguments, stored in AMQP's wire format.
//!
//! Fields are decoded on demand, so order, duplicates and integer widths are preserved.

use std::borrow::Cow;
use std::fmt;

use bytes::{Buf, BufMut};

use crate::model::error::{Result, broker_error};
use crate::model::limits::TABLE_DEPTH_MAX;

/// The size of the headers that dead-lettering adds to a message, rounded up.
const APPENDED_BYTES_ESTIMATE: usize = 512;

/// A borrowed table whose bytes are known to be well formed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

/// A borrowed array whose bytes are known to be well formed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Array<'a>(&'a [u8]);

/// An owned [`Table`].
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableBuf(Vec<u8>);

/// An owned [`Array`].
#[derive(Clone, Default)]
pub struct ArrayBuf(Vec<u8>);

/// A value in a table or an array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// No value.
    Void,
    /// True or false.
    Bool(bool),
    /// An integer of any width. It is written as 64 bits.
    Int(i64),
    /// A floating-point number of either width. It is written as 64 bits.
    Float(f64),
    /// The number of decimal places, and the digits.
    Decimal(u8, u32),
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    /// A string, which is usually UTF-8.
    Text(&'a [u8]),
    /// Binary data.
    Bytes(&'a [u8]),
    /// A list of values.
    Array(Array<'a>),
    /// A nested table.
    Table(Table<'a>),
}

/// One name and value of a [`Table`].
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    /// The name, at most 255 bytes.
    pub name: &'a [u8],
    /// The value.
    pub value: Value<'a>,
    encoded: &'a [u8],
}

impl<'a> Table<'a> {
    /// Checks the fields of a table, given without their leading length.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match is_well_formed(Value::Table(Self(bytes)), TABLE_DEPTH_MAX) {
            true => Ok(Self(bytes)),
            false => Err(broker_error!(
                Malformed,
                "a table is malformed, or nested over {TABLE_DEPTH_MAX} deep"
            )),
        }
    }

    /// Wraps `bytes` that were validated before they were stored.
    pub(crate) fn new_unchecked(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The encoded fields.
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Whether there are no fields.
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The fields, in order.
    #[inline]
    pub fn fields(mut self) -> impl Iterator<Item = Field<'a>> {
        std::iter::from_fn(
            #[inline(always)]
            move || take_field(&mut self.0),
        )
    }

    /// Returns the first value called `name`.
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.fields().find(|field| field.name == name.as_ref()).map(|field| field.value)
    }

    /// Whether the value called `name` is `true`.
    pub fn is_set(self, name: &str) -> bool {
        self.get(name) == Some(Value::Bool(true))
    }

    /// Returns a copy without the fields in `names`.
    pub fn without(self, names: &[&str]) -> TableBuf {
        // Callers append replacement fields, which would otherwise reallocate several times.
        let mut bytes = Vec::with_capacity(self.0.len() + APPENDED_BYTES_ESTIMATE);
        let is_kept = |field: &Field<'_>| names.iter().all(|name| name.as_bytes() != field.name);
        self.fields().filter(is_kept).for_each(|field| bytes.extend_from_slice(field.encoded));
        TableBuf(bytes)
    }
}

impl<'a> Array<'a> {
    /// The values, in order.
    pub fn values(mut self) -> impl Iterator<Item = Value<'a>> {
        std::iter::from_fn(move || take_value(&mut self.0))
    }
}

impl TableBuf {
    /// Creates an empty table with a capacity of `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// Appends a field. `name` is truncated to 255 bytes.
    pub fn push<'a>(&mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'a>>) {
        put_short_string(&mut self.0, name.as_ref());
        value.into().write(&mut self.0);
    }

    /// This table with one more field.
    pub fn with<'a>(mut self, name: &str, value: impl Into<Value<'a>>) -> Self {
        self.push(name, value);
        self
    }

    /// Removes every field, and keeps the allocation.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Borrows the table.
    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0)
    }
}

impl ArrayBuf {
    /// Appends a value.
    pub fn push(&mut self, value: Value<'_>) {
        value.write(&mut self.0);
    }

    /// Borrows the array.
    pub fn as_array(&self) -> Array<'_> {
        Array(&self.0)
    }
}

impl<'a> Value<'a> {
    /// The integer, if this is one.
    pub fn as_int(self) -> Option<i64> {
        if let Self::Int(int) = self { Some(int) } else { None }
    }

    /// Returns bytes that identify the value. A number and its decimal text give the same bytes.
    pub fn to_bytes(self) -> Cow<'a, [u8]> {
        match self {
            Self::Text(bytes)
            | Self::Bytes(bytes)
            | Self::Array(Array(bytes))
            | Self::Table(Table(bytes)) => bytes.into(),
            Self::Timestamp(seconds) => seconds.to_string().into_bytes().into(),
            _ => self.to_string().into_bytes().into(),
        }
    }

    /// Returns the integer, or parses one from text. STOMP and MQTT can send a header only as text.
    pub fn to_int(self) -> Option<i64> {
        self.as_int().or_else(|| self.as_str()?.trim().parse().ok())
    }

    /// The bytes of the string, if this is one.
    pub fn as_text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The string, if this is one and is UTF-8.
    pub fn as_str(self) -> Option<&'a str> {
        str::from_utf8(self.as_text()?).ok()
    }

    /// The table, if this is one.
    pub fn as_table(self) -> Option<Table<'a>> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }

    /// The values of the array; none if this is not one.
    pub fn items(self) -> impl Iterator<Item = Value<'a>> {
        if let Self::Array(array) = self { array } else { Array::default() }.values()
    }

    fn write(self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, head: &[u8], payload: &[u8]| {
            out.push(kind);
            out.extend_from_slice(head);
            out.extend_from_slice(payload);
        };
        let len = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
        match self {
            Self::Void => put(b'V', &[], &[]),
            Self::Bool(bool) => put(b't', &[bool.into()], &[]),
            Self::Int(int) => put(b'l', &int.to_be_bytes(), &[]),
            Self::Float(float) => put(b'd', &float.to_be_bytes(), &[]),
            Self::Decimal(scale, digits) => put(b'D', &[scale], &digits.to_be_bytes()),
            Self::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes(), &[]),
            Self::Text(text) => put(b'S', &len(text), text),
            Self::Bytes(bytes) => put(b'x', &len(bytes), bytes),
            Self::Array(Array(bytes)) => put(b'A', &len(bytes), bytes),
            Self::Table(Table(bytes)) => put(b'F', &len(bytes), bytes),
        }
    }
}

#[inline]
pub(super) fn take_short_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = input.try_get_u8().ok()?;
    input.split_off(..len.into())
}

#[inline]
pub(super) fn take_long_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = input.try_get_u32().ok()?;
    input.split_off(..len as usize)
}

pub(super) fn put_short_string(out: &mut Vec<u8>, text: &[u8]) {
    let text = &text[..text.len().min(u8::MAX.into())];
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

#[inline(always)]
fn take_field<'a>(input: &mut &'a [u8]) -> Option<Field<'a>> {
    let start = *input;
    let (name, value) = (take_short_string(input)?, take_value(input)?);
    Some(Field { name, value, encoded: &start[..start.len() - input.len()] })
}

/// The type letters are RabbitMQ's, which clients follow where the specification differs.
#[inline(always)]
fn take_value<'a>(input: &mut &'a [u8]) -> Option<Value<'a>> {
    Some(match input.try_get_u8().ok()? {
        b'V' => Value::Void,
        b't' => Value::Bool(input.try_get_u8().ok()? != 0),
        b'b' => Value::Int(input.try_get_i8().ok()?.into()),
        b'B' => Value::Int(input.try_get_u8().ok()?.into()),
        b's' => Value::Int(input.try_get_i16().ok()?.into()),
        b'u' => Value::Int(input.try_get_u16().ok()?.into()),
        b'I' => Value::Int(input.try_get_i32().ok()?.into()),
        b'i' => Value::Int(input.try_get_u32().ok()?.into()),
        b'l' | b'L' => Value::Int(input.try_get_i64().ok()?),
        b'f' => Value::Float(input.try_get_f32().ok()?.into()),
        b'd' => Value::Float(input.try_get_f64().ok()?),
        b'D' => Value::Decimal(input.try_get_u8().ok()?, input.try_get_u32().ok()?),
        b'T' => Value::Timestamp(input.try_get_u64().ok()?),
        b'S' => Value::Text(take_long_string(input)?),
        b'x' => Value::Bytes(take_long_string(input)?),
        b'A' => Value::Array(Array(take_long_string(input)?)),
        b'F' => Value::Table(Table(take_long_string(input)?)),
        _ => return None,
    })
}

fn is_well_formed(value: Value<'_>, remaining_depth: usize) -> bool {
    let (mut remaining, has_names) = match value {
        Value::Table(Table(bytes)) => (bytes, true),
        Value::Array(Array(bytes)) => (bytes, false),
        _ => return true,
    };
    while !remaining.is_empty() {
        let is_valid = remaining_depth > 0
            && (!has_names || take_short_string(&mut remaining).is_some())
            && take_value(&mut remaining)
                .is_some_and(|inner| is_well_formed(inner, remaining_depth - 1));
        if !is_valid {
            return false;
        }
    }
    true
}

impl From<Table<'_>> for TableBuf {
    fn from(table: Table<'_>) -> Self {
        Self(table.0.to_vec())
    }
}

/// Copies fields byte for byte.
impl<'a> FromIterator<Field<'a>> for TableBuf {
    fn from_iter<I: IntoIterator<Item = Field<'a>>>(fields: I) -> Self {
        let mut table = Self::default();
        fields.into_iter().for_each(|field| table.0.extend_from_slice(field.encoded));
        table
    }
}

impl<'a> FromIterator<Value<'a>> for ArrayBuf {
    fn from_iter<I: IntoIterator<Item = Value<'a>>>(values: I) -> Self {
        let mut array = Self::default();
        values.into_iter().for_each(|value| value.write(&mut array.0));
        array
    }
}

impl From<bool> for Value<'_> {
    fn from(bool: bool) -> Self {
        Self::Bool(bool)
    }
}

impl From<i64> for Value<'_> {
    fn from(int: i64) -> Self {
        Self::Int(int)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.as_bytes())
    }
}

impl<'a> From<&'a TableBuf> for Value<'a> {
    fn from(table: &'a TableBuf) -> Self {
        Self::Table(table.as_table())
    }
}

impl<'a> From<&'a ArrayBuf> for Value<'a> {
    fn from(array: &'a ArrayBuf) -> Self {
        Self::Array(array.as_array())
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(bool) => bool.fmt(f),
            Self::Int(int) => int.fmt(f),
            Self::Float(float) => float.fmt(f),
            Self::Text(text) => String::from_utf8_lossy(text).fmt(f),
            other => write!(f, "{other:?}"),
        }
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.fields().map(|field| (String::from_utf8_lossy(field.name), field.value));
        f.debug_map().entries(fields).finish()
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values()).finish()
    }
}

impl fmt::Debug for TableBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_table().fmt(f)
    }
}
