//! Finds retained messages by pattern, and reads them from the cache or the disk.

use trivium_store::{self as store, BlobId, Corruption};

use super::index::{RetainedEntry, iter_records};
use super::{KeyPattern, RetainedMessages};
use crate::model::clock::Timestamp;
use crate::model::message::Message;
use crate::queue::storage::entry::for_each_message;

/// How many keys one step of a lookup examines, which takes some tens of microseconds.
const KEYS_PER_STEP: usize = 256;

/// The retained messages that one step of a lookup has found, in key order.
pub(crate) struct FoundMessages(Vec<FoundMessage>);

struct FoundMessage {
    key: Box<[u8]>,
    entry: RetainedEntry,
    /// `None` until it is read from disk.
    message: Option<Message>,
}

impl RetainedMessages {
    /// Finds about `bytes_max` of messages that match `pattern`, from the key `start` on. Also returns
    /// the key at which to continue.
    pub fn find_matching(
        &self,
        pattern: &KeyPattern<'_>,
        start: &[u8],
        mut bytes_max: usize,
    ) -> (FoundMessages, Option<Vec<u8>>) {
        let mut found = Vec::new();
        let next_key = self.state.read().index.scan(pattern, start, KEYS_PER_STEP, |key, entry| {
            if !self.has_expired(entry) {
                let message = self.context.retained_bodies.get(entry.blob);
                found.push(FoundMessage { key: key.into(), entry, message });
                bytes_max = bytes_max.saturating_sub(entry.blob.len as usize);
            }
            bytes_max > 0
        });
        (FoundMessages(found), next_key)
    }

    /// Passes the current message of each `found` key to `callback` with its deadline, and replaces
    /// none until that returns. A message that is newer than the found one and not cached is skipped.
    pub fn with_current<T>(
        &self,
        found: FoundMessages,
        callback: impl FnOnce(Vec<(Message, Timestamp)>) -> T,
    ) -> T {
        let state = self.state.read();
        let get_current = |FoundMessage { key, entry: found_entry, message }| {
            let message = message?;
            match state.index.get(&key).filter(|&entry| !self.has_expired(entry))? {
                entry if entry == found_entry => Some((message, entry.deadline)),
                entry => Some((self.context.retained_bodies.get(entry.blob)?, entry.deadline)),
            }
        };
        callback(found.0.into_iter().filter_map(get_current).collect())
    }

    /// Reads every message, and removes each one that is corrupt after passing the corruption to
    /// `on_loss`. Blocks on disk I/O.
    pub fn verify(&self, mut on_loss: impl FnMut(Corruption)) -> store::Result<()> {
        let store = &self.context.store;
        self.for_each_chunk(|records| {
            for (key, entry) in
                iter_records(records).filter(|(_, entry)| store.is_on_disk(entry.blob))
            {
                match for_each_message(store, &[entry.blob], |_, _| ()) {
                    Err(store::Error::Corrupt(corruption)) => {
                        on_loss(corruption);
                        self.remove(key);
                    }
                    other => other?,
                }
            }
            Ok(())
        })
    }

    /// Passes the blob of each message to `callback`.
    pub fn for_each_blob(&self, mut callback: impl FnMut(BlobId)) {
        let process_chunk = |records: &[u8]| {
            iter_records(records).for_each(|(_, entry)| callback(entry.blob));
            Ok(())
        };
        self.for_each_chunk(process_chunk).expect("the callback does not fail");
    }
}

impl FoundMessages {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_loaded(&self) -> bool {
        self.0.iter().all(|found| found.message.is_some())
    }

    /// Reads the messages that are not cached. An unreadable one is logged and left out, so that it
    /// does not fail every subscription that matches it. Blocks on disk I/O.
    pub fn load(&mut self, retained: &RetainedMessages) -> store::Result<()> {
        // A blob is safe from garbage collection only if it is looked up after creating the guard.
        let (context, mut missing) = (&retained.context, Vec::new());
        let _gc_guard = context.store.append().create_gc_guard();
        for found in self.0.iter_mut().filter(|found| found.message.is_none()) {
            if let Some(entry) = retained.state.read().index.get(&found.key) {
                found.entry = entry;
                missing.push(found);
            }
        }
        missing.sort_unstable_by_key(|found| found.entry.blob);
        let blobs = Vec::from_iter(missing.iter().map(|found| found.entry.blob));
        let mut read_count = 0;
        while read_count < blobs.len() {
            let result = for_each_message(&context.store, &blobs[read_count..], |blob, message| {
                context.retained_bodies.insert(blob, message.clone());
                missing[read_count].message = Some(message);
                read_count += 1;
            });
            match result {
                Err(error) if error.is_unreadable_data() => {
                    tracing::error!("a retained message is unreadable: {error}");
                    read_count += 1;
                }
                other => other?,
            }
        }
        Ok(())
    }

    /// Yields the messages that are in memory, with their deadlines.
    pub fn into_messages(self) -> impl Iterator<Item = (Message, Timestamp)> {
        self.0.into_iter().filter_map(|found| Some((found.message?, found.entry.deadline)))
    }
}
