//! Copies a vhost's retained messages to another node, a part at a time.
//!
//! The copy may be newer than the catalog snapshot that it belongs to. Each later command sets a key
//! to an absolute value, so the receiver converges as it applies them.

use trivium_store::{Result, Store};

use super::index::{RetainedEntry, RetainedIndex};
use super::{KeyPattern, RetainedMessages, journal};
use crate::model::clock::Timestamp;
use crate::model::message::Message;
use crate::vhost::Vhost;

/// Retained messages, each with its deadline.
pub(crate) type RetainedPart = Vec<(Message, Timestamp)>;

/// The retained messages that have been received so far. Their bodies are in the log.
#[derive(Default)]
pub(crate) struct StagedRetained(RetainedIndex);

impl StagedRetained {
    pub fn add_part(&mut self, store: &Store, part: RetainedPart) {
        for (message, deadline) in part {
            let blob = store.append().write_blob(message.as_bytes());
            self.0.set(message.parts().key, Some(RetainedEntry { blob, deadline }));
        }
    }
}

impl RetainedMessages {
    /// Reads about `bytes_max` of messages from the key `start` on. Also returns the key at which to
    /// continue. Blocks on disk I/O.
    pub fn read_part(
        &self,
        start: &[u8],
        bytes_max: usize,
    ) -> Result<(RetainedPart, Option<Vec<u8>>)> {
        let all = KeyPattern { is_open_ended: true, ..KeyPattern::default() };
        let (mut found, next_key) = self.find_matching(&all, start, bytes_max);
        found.load(self)?;
        Ok((found.into_messages().collect(), next_key))
    }

    /// Replaces all messages with `staged`. `vhost` is their owner.
    pub fn replace(&self, vhost: &Vhost, StagedRetained(index): StagedRetained) {
        let mut state = self.state.write();
        state.index = index;
        self.write_command(journal::CLEAR, &[]);
        let mut next_key = Some(Box::default());
        while let Some(start) = next_key {
            let mut records = Vec::new();
            next_key = state.index.copy_records(&start, &mut records);
            self.write_command(journal::SET, &records);
        }
        drop(state);
        self.remove_expired(vhost);
    }
}
