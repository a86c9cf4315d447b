//! Serde implementations for cluster messages, which encode messages and tables as their raw bytes.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Message;
use super::table::{Table, TableBuf};

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Deserialize::deserialize(deserializer)?;
        Self::from_stored(bytes).ok_or_else(|| Error::custom("the message is truncated"))
    }
}

impl Serialize for TableBuf {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_table().as_bytes())
    }
}

impl<'de> Deserialize<'de> for TableBuf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Table::parse(Deserialize::deserialize(deserializer)?).map(Self::from).map_err(Error::custom)
    }
}

impl From<TableBuf> for bytes::Bytes {
    fn from(table: TableBuf) -> Self {
        Self::copy_from_slice(table.as_table().as_bytes())
    }
}
