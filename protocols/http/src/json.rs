//! RabbitMQ-compatible JSON: field tables, and the values that it accepts in several forms.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Unexpected, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value as Json;
use trivium_broker::limits::NAME_BYTES_MAX;
use trivium_broker::{ArrayBuf, Table, TableBuf, Value};

use crate::error::{ApiError, Result};

/// Parses a JSON object. An error names the field and the line.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if !text.trim_ascii_start().starts_with(b"{") || text.get(1) == Some(&0) {
        return Err(ApiError::bad_request("expected a JSON object, in UTF-8"));
    }
    let mut reader = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(ApiError::bad_request)?;
    reader.end().map(|()| value).map_err(ApiError::bad_request)
}

/// Replaces an array of `[name, value]` pairs, which is how RabbitMQ exports an Erlang property
/// list, with an object.
pub fn convert_pairs_to_object(value: &mut Json) {
    let to_field = |pair: &Json| match pair.as_array()?.as_slice() {
        [Json::String(name), value] => Some((name.clone(), value.clone())),
        _ => None,
    };
    if let Some(fields) = value.as_array().and_then(|pairs| pairs.iter().map(to_field).collect()) {
        *value = Json::Object(fields);
    }
}

/// Serializes a field table's value as JSON.
pub struct JsonValue<'a>(pub Value<'a>);

pub fn table_to_json(table: Table<'_>) -> JsonValue<'_> {
    JsonValue(Value::Table(table))
}

impl Serialize for JsonValue<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Void => out.serialize_none(),
            Value::Bool(bool) => out.serialize_bool(bool),
            Value::Int(int) => out.serialize_i64(int),
            Value::Float(float) => out.serialize_f64(float),
            Value::Decimal(scale, digits) => {
                out.serialize_f64(f64::from(digits) / 10f64.powi(scale.into()))
            }
            Value::Timestamp(seconds) => out.serialize_u64(seconds),
            Value::Text(bytes) | Value::Bytes(bytes) => match str::from_utf8(bytes) {
                Ok(text) => out.serialize_str(text),
                // RabbitMQ's wording, which tools match on.
                Err(_) => out.collect_str(&format_args!(
                    "Not UTF-8, base64 is: {}",
                    BASE64_STANDARD.encode(bytes)
                )),
            },
            Value::Array(array) => out.collect_seq(array.values().map(JsonValue)),
            Value::Table(table) => out.collect_map(
                table
                    .fields()
                    .map(|field| (String::from_utf8_lossy(field.name), JsonValue(field.value))),
            ),
        }
    }
}

/// A table as a JSON object, in the order given. `null` and `[]` are read as an empty one.
#[derive(Clone, Default)]
pub struct Object(pub TableBuf);

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        table_to_json(self.0.as_table()).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_with(input, "an object", |value| match value {
            Value::Table(table) => {
                Table::parse(table.as_bytes()).ok().map(|parsed| Self(parsed.into()))
            }
            Value::Array(array) if array.values().next().is_none() => Some(Self::default()),
            Value::Void => Some(Self::default()),
            _ => None,
        })
    }
}

/// A boolean, which may be in quotes.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_with(input, "true or false", |value| match value {
            Value::Bool(bool) => Some(Self(bool)),
            Value::Void => Some(Self(false)),
            _ => value.as_str()?.parse().ok().map(Self),
        })
    }
}

/// An integer, which may be in quotes.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Int<T>(pub T);

impl<'de, T: TryFrom<i128>> Deserialize<'de> for Int<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_with(input, "an integer within its range", |value| {
            let int = match value {
                Value::Float(float) if float.fract() == 0.0 => Some(float as i128),
                _ => value.as_int().map(i128::from).or_else(|| value.as_str()?.parse().ok()),
            };
            int?.try_into().ok().map(Self)
        })
    }
}

/// Tags, as an array or as one comma-separated string.
#[derive(Clone, Default, Serialize)]
pub struct Tags(pub Vec<String>);

impl<'de> Deserialize<'de> for Tags {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_with(input, "tags, as an array or with commas between them", |value| {
            let tags = match value {
                Value::Array(array) => array.values().map(Value::as_str).collect::<Option<_>>()?,
                _ => Vec::from_iter(value.as_str()?.split(',')),
            };
            let tags = tags.into_iter().map(str::trim).filter(|tag| !tag.is_empty());
            Some(Self(tags.map(Into::into).collect()))
        })
    }
}

fn deserialize_with<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: &str,
    convert: impl FnOnce(Value<'_>) -> Option<T>,
) -> Result<T, D::Error> {
    let converted = ValueVisitor(convert).deserialize(input)?;
    converted.ok_or_else(|| de::Error::custom(format_args!("expected {expected}")))
}

/// Deserializes any JSON as a field table's value, and passes it by reference to a callback.
struct ValueVisitor<F>(F);

impl<'de, T, F: FnOnce(Value<'_>) -> T> DeserializeSeed<'de> for ValueVisitor<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<T, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de, T, F: FnOnce(Value<'_>) -> T> Visitor<'de> for ValueVisitor<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that a table can hold")
    }

    fn visit_unit<E>(self) -> Result<T, E> {
        Ok(self.0(Value::Void))
    }

    fn visit_bool<E>(self, bool: bool) -> Result<T, E> {
        Ok(self.0(Value::Bool(bool)))
    }

    fn visit_i64<E>(self, int: i64) -> Result<T, E> {
        Ok(self.0(Value::Int(int)))
    }

    fn visit_u64<E: de::Error>(self, int: u64) -> Result<T, E> {
        let int = int.try_into().map_err(|_| E::invalid_value(Unexpected::Unsigned(int), &self))?;
        self.visit_i64(int)
    }

    fn visit_f64<E>(self, float: f64) -> Result<T, E> {
        Ok(self.0(Value::Float(float)))
    }

    fn visit_str<E>(self, text: &str) -> Result<T, E> {
        Ok(self.0(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<T, A::Error> {
        let mut array = ArrayBuf::default();
        while items.next_element_seed(erase_visitor(&mut |item| array.push(item)))?.is_some() {}
        Ok(self.0((&array).into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<T, A::Error> {
        let mut table = TableBuf::default();
        while let Some(name) = fields.next_key::<String>()? {
            if name.len() > NAME_BYTES_MAX {
                return Err(de::Error::invalid_length(name.len(), &"a name of up to 255 bytes"));
            }
            fields.next_value_seed(erase_visitor(&mut |value| table.push(&name, value)))?;
        }
        Ok(self.0((&table).into()))
    }
}

/// Erases the type of `callback`. Otherwise each level of nesting would instantiate a new type.
fn erase_visitor(callback: &mut dyn FnMut(Value<'_>)) -> ValueVisitor<&mut dyn FnMut(Value<'_>)> {
    ValueVisitor(callback)
}
