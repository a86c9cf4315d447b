//! The retained messages that have been stored or read recently, so that most subscriptions need no
//! disk read.

use foldhash::HashMap;
use parking_lot::Mutex;
use trivium_store::BlobId;

use crate::model::message::Message;

/// A message is cached only if this many of its size would fit.
const MESSAGE_COUNT_MIN: u64 = 32;

/// The memory of a message's slot in the table.
const SLOT_BYTES: u64 = 32;

/// Approximates least-recently-used eviction with two generations. When the newer one is full, the
/// older one is dropped.
pub(crate) struct BodyCache {
    generation_bytes_max: u64,
    generations: Mutex<Generations>,
}

#[derive(Default)]
struct Generations {
    /// By the position of their blobs.
    newer: HashMap<u64, Message>,
    older: HashMap<u64, Message>,
    newer_bytes: u64,
}

impl BodyCache {
    pub fn new(bytes_max: u64) -> Self {
        Self { generation_bytes_max: bytes_max / 2, generations: Mutex::default() }
    }

    pub fn get(&self, blob: BlobId) -> Option<Message> {
        let mut generations = self.generations.lock();
        if let Some(message) = generations.newer.get(&blob.position) {
            return Some(message.clone());
        }
        let message = generations.older.remove(&blob.position)?;
        drop(generations);
        self.insert(blob, message.clone());
        Some(message)
    }

    pub fn insert(&self, blob: BlobId, message: Message) {
        let bytes = message.memory_bytes() + SLOT_BYTES;
        if bytes * MESSAGE_COUNT_MIN > self.generation_bytes_max {
            return;
        }
        let mut generations = self.generations.lock();
        if generations.newer.insert(blob.position, message).is_none() {
            generations.newer_bytes += bytes;
        }
        if generations.newer_bytes > self.generation_bytes_max {
            let older = std::mem::take(&mut generations.newer);
            let evicted = std::mem::replace(
                &mut *generations,
                Generations { older, ..Generations::default() },
            );
            drop((generations, evicted));
        }
    }

    pub fn remove(&self, blob: BlobId) {
        let mut generations = self.generations.lock();
        match generations.newer.remove(&blob.position) {
            Some(message) => generations.newer_bytes -= message.memory_bytes() + SLOT_BYTES,
            None => _ = generations.older.remove(&blob.position),
        }
    }
}
