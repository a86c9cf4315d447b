//! Migrates the retained messages of format 3, which are key-value pairs. The key is `r`, the vhost's
//! name, a zero byte and the routing key; the value is the deadline followed by the message.

use super::RetainedMessages;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::keyspace::KeyValueMap;
use crate::model::message::Message;
use crate::vhost::{Vhost, build_key_prefix};

const PREFIX: u8 = b'r';

fn decode_value(value: &[u8]) -> Option<(Message, Timestamp)> {
    let (deadline, message) = value.split_first_chunk()?;
    Some((Message::from_stored(message)?, Timestamp(u64::from_le_bytes(*deadline))))
}

impl RetainedMessages {
    /// Moves the messages of `vhost` that the store has as `values` to blobs.
    pub fn migrate_values(&self, vhost: &Vhost, values: &KeyValueMap) -> Result<()> {
        let prefix = build_key_prefix(PREFIX, &self.vhost_name);
        for (key, value) in values.scan_prefix(&prefix) {
            if let Some((message, deadline)) = decode_value(value) {
                self.insert(vhost, message, deadline)?;
            }
            self.context.store.append().delete(&[&prefix, key].concat());
        }
        Ok(())
    }
}
