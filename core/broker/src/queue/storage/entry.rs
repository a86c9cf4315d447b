//! An entry: one queue's reference to a message.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use trivium_store::{BlobId, Corruption, Error, Result, Store};

use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;

/// An entry's sequence number: its priority in the top byte, then a counter per priority, so that
/// entries consumed in a row form a range.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct Seq(pub u64);

impl Seq {
    /// The value for an entry that has not been enqueued.
    pub const NONE: Self = Self(u64::MAX);

    pub fn first(priority: u8) -> Self {
        Self(u64::from(priority) << 56)
    }

    pub fn priority(self) -> u8 {
        (self.0 >> 56) as u8
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// An entry's flags. All but `TOMBSTONE` and `SUPERSEDED` are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Flags(u8);

bitflags::bitflags! {
    impl Flags: u8 {
        /// The message is persistent, and was not routed at best effort.
        const RELIABLE = 1;
        /// The entry is journaled: its queue is durable, and it is reliable or the queue is replicated.
        const DURABLE = 1 << 1;
        /// A client may have received the message.
        const REDELIVERED = 1 << 2;
        /// The entry may expire before those ahead of it.
        const OWN_DEADLINE = 1 << 3;
        /// The entry is in a delay queue only to be routed on the node that owns its exchange's state.
        const UNROUTED = 1 << 4;
        /// The entry has been removed from the middle of a deque, and is a placeholder.
        const TOMBSTONE = 1 << 5;
        /// The entry was being forwarded when this node lost leadership, and the new leader has since
        /// changed or removed it.
        const SUPERSEDED = 1 << 6;
    }
}

impl Flags {
    /// Returns these flags, plus `flag` if `is_set`.
    #[inline]
    pub fn with(self, flag: Self, is_set: bool) -> Self {
        if is_set { self | flag } else { self }
    }
}

/// A message in a queue. It has `message`, a blob, or both; a durable entry always has a blob.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub seq: Seq,
    /// `None` while the body is only on disk.
    pub message: Option<Message>,
    /// A [`BlobId`] in two fields, which keeps an entry at 48 bytes.
    blob_position: Option<NonZeroU64>,
    blob_len: u32,
    pub body_len: u32,
    pub deadline: Timestamp,
    /// How many times a consumer has requeued the entry.
    pub requeue_count: u32,
    pub flags: Flags,
    /// Set while the entry is being dead-lettered.
    pub dead_letter_reason: Option<DiscardReason>,
}

impl Entry {
    #[inline]
    pub fn new(message: Option<Message>, body_len: u32, deadline: Timestamp, flags: Flags) -> Self {
        Self { seq: Seq::NONE, message, body_len, deadline, flags, ..Self::default() }
    }

    #[inline]
    pub fn blob(&self) -> Option<BlobId> {
        self.blob_position.map(|position| BlobId { position: position.get(), len: self.blob_len })
    }

    /// No blob lies at position zero, since a group's header comes first.
    #[inline]
    pub fn set_blob(&mut self, blob: BlobId) {
        (self.blob_position, self.blob_len) = (NonZeroU64::new(blob.position), blob.len);
    }

    /// Frees the message, after writing it to the log if it has no blob. The caller holds the
    /// queue's lock, so no checkpoint can miss the blob.
    pub fn evict_body(&mut self, store: &Store) {
        if let Some(message) = self.message.take().filter(|_| self.blob().is_none()) {
            self.set_blob(store.append().write_blob(message.as_bytes()));
        }
    }

    /// The size of the message, whether it is in memory or on disk.
    #[inline]
    pub fn get_message_len(&self) -> usize {
        self.message.as_ref().map_or(self.blob_len as usize, |message| message.as_bytes().len())
    }

    /// The blob to read before the entry can be delivered.
    pub fn get_unloaded_blob(&self) -> Option<BlobId> {
        self.blob().filter(|_| self.message.is_none())
    }

    #[inline]
    pub fn is_durable(&self) -> bool {
        self.flags.contains(Flags::DURABLE)
    }

    /// The deadline if the entry has [`Flags::OWN_DEADLINE`], or else [`Timestamp::NEVER`].
    #[inline]
    pub fn own_deadline(&self) -> Timestamp {
        if self.flags.contains(Flags::OWN_DEADLINE) { self.deadline } else { Timestamp::NEVER }
    }

    /// The entry's memory use. A shared message counts in full for each of its queues.
    #[inline]
    pub fn memory_bytes(&self) -> u64 {
        size_of::<Self>() as u64 + self.message.as_ref().map_or(0, Message::memory_bytes)
    }

    /// A copy without the message.
    pub fn clone_without_message(&self) -> Self {
        Self { message: None, ..*self }
    }
}

/// A count of entries, and the total size of their bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MessageTotals {
    pub messages: u64,
    pub bytes: u64,
}

impl std::ops::Add for MessageTotals {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl MessageTotals {
    /// Returns these totals plus `message`.
    #[inline]
    pub fn with(self, message: &Message) -> Self {
        Self { messages: self.messages + 1, bytes: self.bytes + message.parts().body.len() as u64 }
    }

    pub fn from_entries<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        let mut totals = Self::default();
        entries.into_iter().for_each(|entry| totals.add(entry));
        totals
    }

    #[inline]
    pub fn add(&mut self, entry: &Entry) {
        self.messages += 1;
        self.bytes += u64::from(entry.body_len);
    }

    #[inline]
    pub fn subtract(&mut self, entry: &Entry) {
        self.messages -= 1;
        self.bytes -= u64::from(entry.body_len);
    }
}

/// Reads and decodes `blobs` in order. One that does not decode is corrupt, even if its checksum
/// matches.
pub(crate) fn for_each_message(
    store: &Store,
    blobs: &[BlobId],
    mut callback: impl FnMut(BlobId, Message),
) -> Result<()> {
    let mut remaining = blobs.iter();
    store.read_blobs(blobs, |bytes| {
        let blob = *remaining.next().expect("the store reads each blob once");
        let (offset, reason) = (blob.position, "the blob at this position is not a message");
        let to_error =
            || Error::Corrupt(Corruption { file: store.disk().path().into(), offset, reason });
        Message::from_stored(bytes).map(|message| callback(blob, message)).ok_or_else(to_error)
    })
}
