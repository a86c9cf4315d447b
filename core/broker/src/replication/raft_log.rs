//! A group's Raft log within the node's store: each entry is a blob, and a journal lists them.
//!
//! The journal's commands are 21 bytes each, little-endian: `kind u8, index u64, position u64,
//! length u32`.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use trivium_store::{BlobId, Checkpoint, Result, Store};

use super::GroupId;
use crate::model::commit_token::CommitToken;

const COMMAND_BYTES: usize = 21;

/// The entry with this index is that blob. It replaces all entries from that index on.
const APPEND: u8 = 1;
/// Removes the entries from this index on.
const TRUNCATE: u8 = 2;
/// Removes the entries before this index.
const PURGE: u8 = 3;

const NO_BLOB: BlobId = BlobId { position: 0, len: 0 };

/// A Raft log: opaque entries with consecutive indexes.
pub struct RaftLogStore {
    /// The journal's id. These count down from `u64::MAX`, while queue ids count up.
    id: u64,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    first: u64,
    blobs: VecDeque<BlobId>,
    bytes: u64,
}

impl Entries {
    fn apply(&mut self, kind: u8, index: u64, blob: BlobId) {
        let before = (index.saturating_sub(self.first) as usize).min(self.blobs.len());
        let removed = if kind == PURGE { 0..before } else { before..self.blobs.len() };
        self.first += if kind == PURGE { before as u64 } else { 0 };
        self.bytes -= self.blobs.drain(removed).map(|blob| u64::from(blob.len)).sum::<u64>();
        if kind == APPEND {
            self.first = index - self.blobs.len() as u64;
            self.blobs.push_back(blob);
            self.bytes += u64::from(blob.len);
        }
    }
}

impl RaftLogStore {
    /// Recovers every group's log from the journals that `take_journal` returns.
    pub(crate) fn recover(
        mut take_journal: impl FnMut(u64) -> Option<Vec<u8>>,
    ) -> [Self; GroupId::COUNT] {
        std::array::from_fn(|group| {
            let (id, mut entries) = (u64::MAX - group as u64, Entries::default());
            for mut bytes in take_journal(id).unwrap_or_default().chunks_exact(COMMAND_BYTES) {
                let (kind, index) = (bytes.get_u8(), bytes.get_u64_le());
                entries.apply(
                    kind,
                    index,
                    BlobId { position: bytes.get_u64_le(), len: bytes.get_u32_le() },
                );
            }
            Self { id, entries: entries.into() }
        })
    }

    /// Whether `id` is the journal id of a Raft log.
    pub(crate) fn has_id(id: u64) -> bool {
        u64::MAX - id < GroupId::COUNT as u64
    }

    /// Appends `entry`. Its `index` must follow the last one, unless the log is empty.
    pub fn append(&self, store: &Store, index: u64, entry: &[u8]) -> CommitToken {
        self.write_command(store, APPEND, index, Some(entry))
    }

    /// Removes the entries from `index` on.
    pub fn truncate_from(&self, store: &Store, index: u64) {
        self.write_command(store, TRUNCATE, index, None);
    }

    /// Removes the entries before `index`.
    pub fn purge_before(&self, store: &Store, index: u64) {
        self.write_command(store, PURGE, index, None);
    }

    /// The range of indexes in the log.
    pub fn indexes(&self) -> Range<u64> {
        let entries = self.entries.lock();
        entries.first..entries.first + entries.blobs.len() as u64
    }

    /// The lowest index from which the remaining entries total at most `bytes`.
    pub fn find_tail_start(&self, bytes: u64) -> u64 {
        let entries = self.entries.lock();
        let mut remaining = entries.bytes;
        let excess = entries.blobs.iter().take_while(|blob| {
            let is_over = remaining > bytes;
            remaining -= u64::from(blob.len);
            is_over
        });
        entries.first + excess.count() as u64
    }

    /// The end of the shortest prefix of `indexes` whose entries total at least `bytes`.
    pub fn find_batch_end(&self, indexes: Range<u64>, mut bytes: u64) -> u64 {
        let fitting = self.get_blobs(indexes.clone()).into_iter().take_while(|blob| {
            let remaining = bytes.saturating_sub(blob.len.into());
            std::mem::replace(&mut bytes, remaining) > 0
        });
        indexes.start + fitting.count() as u64
    }

    /// Passes the entries within `indexes` to `callback`, in order. Blocks on disk I/O.
    pub fn read(
        &self,
        store: &Store,
        indexes: Range<u64>,
        callback: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let _gc_guard = store.append().create_gc_guard();
        store.read_blobs(&self.get_blobs(indexes), callback)
    }

    /// Adds the log to `checkpoint`, and returns the blobs that it refers to.
    pub(crate) fn save(
        &self,
        store: &Store,
        checkpoint: &mut Checkpoint<'_>,
    ) -> Result<Vec<BlobId>> {
        let entries = self.entries.lock();
        let (taken_at, mut bytes) = (store.append().sync_position(), Vec::new());
        for (index, &blob) in (entries.first..).zip(&entries.blobs) {
            put_command(&mut bytes, APPEND, index, blob);
        }
        let blobs = entries.blobs.iter().copied().collect();
        drop(entries);
        checkpoint.add_snapshot(self.id, taken_at, &bytes).map(|()| blobs)
    }

    fn get_blobs(&self, indexes: Range<u64>) -> Vec<BlobId> {
        let entries = self.entries.lock();
        let to_offset =
            |index: u64| (index.saturating_sub(entries.first) as usize).min(entries.blobs.len());
        let start = to_offset(indexes.start);
        entries.blobs.range(start..to_offset(indexes.end).max(start)).copied().collect()
    }

    fn write_command(
        &self,
        store: &Store,
        kind: u8,
        index: u64,
        entry: Option<&[u8]>,
    ) -> CommitToken {
        let (mut entries, mut command) = (self.entries.lock(), Vec::with_capacity(COMMAND_BYTES));
        let mut log = store.append();
        let blob = entry.map_or(NO_BLOB, |entry| log.write_blob(entry));
        put_command(&mut command, kind, index, blob);
        log.write_journal(self.id, &command);
        entries.apply(kind, index, blob);
        log.sync_position().into()
    }
}

fn put_command(out: &mut Vec<u8>, kind: u8, index: u64, blob: BlobId) {
    out.put_u8(kind);
    out.put_u64_le(index);
    out.put_u64_le(blob.position);
    out.put_u32_le(blob.len);
}
