//! The checkpoint: all values and a snapshot of each journal, in one file that replaces the
//! previous one.
//!
//! Appends continue while it is written. Each snapshot records its own position, and replay skips
//! that journal's earlier records.

use std::collections::BTreeMap;

use parking_lot::MutexGuard;

use crate::append::ValueChanges;
use crate::disk::{self, AtomicFileWriter, Disk, FileHandle};
use crate::record::{self, Record};
use crate::{Corruption, Error, Result, Store, SyncPosition};

pub(crate) const FILE_NAME: &str = "checkpoint";

/// A copy of the checkpoint for repairs: without a checkpoint, older live blobs cannot be
/// distinguished from garbage. The mirror is renamed first, so it is never the older of the two.
pub(crate) const MIRROR_NAME: &str = "checkpoint.mirror";

/// A marker file that exists only between a clean stop and the next start.
pub(crate) const CLEAN_STOP_FILE: &str = "stopped";

/// How many bytes of a checkpoint are read at once.
const WINDOW_BYTES: u64 = 1 << 20;

/// Value changes that have left the write buffer and are not yet in a finished checkpoint.
#[derive(Default)]
pub(crate) struct UnsavedValues {
    changes: ValueChanges,
    /// `changes` contains every value, so the last checkpoint need not be read.
    pub is_complete: bool,
}

/// A checkpoint in progress. Dropping it leaves the previous checkpoint in effect.
pub struct Checkpoint<'a> {
    store: &'a Store,
    unsaved: MutexGuard<'a, UnsavedValues>,
    start: SyncPosition,
    /// How many bytes of log need no replay once this checkpoint is finished.
    replaced_bytes: u64,
    /// The part of `replaced_bytes` that is not blobs.
    replaced_state_bytes: u64,
    file: CheckpointWriter<'a>,
}

impl Store {
    /// How many bytes of log a restart would have to replay now.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.write_buffer.lock().bytes_since_checkpoint
    }

    /// Begins a checkpoint. List the journals only after this call: a journal that is not
    /// [added](Checkpoint::add_snapshot) loses everything appended before it.
    pub fn begin_checkpoint(&self) -> Result<Checkpoint<'_>> {
        let mut unsaved = self.unsaved_values.lock();
        // Only a sealed segment can be freed, so the current one is sealed early unless it is
        // small and the disk has space.
        let segment_bytes = if self.is_space_low() { 1 } else { self.options.segment_bytes / 8 };
        self.commit_and_seal_at(segment_bytes)?;
        let file = CheckpointWriter::new(self.disk())?;
        let mut write_buffer = self.write_buffer.lock();
        let start = SyncPosition(write_buffer.position + write_buffer.bytes.len() as u64);
        let (buffered_changes, replaced_bytes) =
            (std::mem::take(&mut write_buffer.value_changes), write_buffer.bytes_since_checkpoint);
        let replaced_state_bytes = write_buffer.state_bytes_since_checkpoint;
        drop(write_buffer);
        unsaved.changes.extend(buffered_changes);
        self.wait_for_gc_guards();
        Ok(Checkpoint { store: self, unsaved, start, replaced_bytes, replaced_state_bytes, file })
    }

    /// Returns the current values of the keys that match `predicate`. Blocks on disk I/O, and on a
    /// checkpoint in progress.
    pub fn read_values(
        &self,
        predicate: impl Fn(&[u8]) -> bool,
    ) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let (unsaved, mut values) = (self.unsaved_values.lock(), BTreeMap::new());
        let mut apply_change = |key: &[u8], value: Option<&[u8]>| match value {
            Some(value) if predicate(key) => drop(values.insert(key.into(), value.into())),
            _ => drop(values.remove(key)),
        };
        unsaved.for_each_value(self, |key, value| {
            apply_change(key, Some(value));
            Ok(())
        })?;
        self.write_buffer
            .lock()
            .value_changes
            .iter()
            .for_each(|(key, value)| apply_change(key, value.as_deref()));
        Ok(values)
    }

    /// Records that nothing follows the last checkpoint. This must be the last call on the store.
    pub fn mark_clean_stop(&self) -> Result<()> {
        self.commit()?;
        FileHandle::create(self.disk(), CLEAN_STOP_FILE)?;
        disk::sync_directory(self.disk())
    }
}

impl Checkpoint<'_> {
    /// Adds a snapshot that replaces the contents of journal `id` up to `taken_at`. Add a large
    /// snapshot in self-contained chunks, since corruption loses a whole `chunk`.
    pub fn add_snapshot(&mut self, id: u64, taken_at: SyncPosition, chunk: &[u8]) -> Result<()> {
        self.file.write(Record::Snapshot { id, taken_at: taken_at.0, bytes: chunk })
    }

    /// Makes the checkpoint take effect, and returns its size in bytes.
    pub fn finish(mut self) -> Result<u64> {
        let store = self.store;
        // A snapshot may contain part of an atomic write, or refer to a blob that is not written
        // yet.
        let synced = store.append().sync_position();
        store.commit()?;
        self.unsaved
            .for_each_value(store, |key, value| self.file.write(Record::Put { key, value }))?;
        let files: Vec<_> = store.file_index.lock().files.values().cloned().collect();
        for (name, len) in files.iter().filter_map(|file| Some((file.name.to_string(), file.len?)))
        {
            self.file.write(Record::File { name: name.as_bytes(), len })?;
        }
        let size = self.file.finish(store.salt, self.start, synced)?;
        *self.unsaved = UnsavedValues::default();
        store.file_index.lock().replay_start = self.start.0;
        let mut write_buffer = store.write_buffer.lock();
        write_buffer.bytes_since_checkpoint -= self.replaced_bytes;
        write_buffer.state_bytes_since_checkpoint -= self.replaced_state_bytes;
        write_buffer.checkpoint_bytes = size;
        Ok(size)
    }
}

impl UnsavedValues {
    /// Passes each value of the last checkpoint, with `changes` applied, to `callback`.
    fn for_each_value(
        &self,
        store: &Store,
        mut callback: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        if !self.is_complete {
            read_records(&FileHandle::open(store.disk(), FILE_NAME)?, |record| {
                match record.map_err(Error::Corrupt)? {
                    Record::Put { key, value } if !self.changes.contains_key(key) => {
                        callback(key, value)
                    }
                    _ => Ok(()),
                }
            })?;
        }
        let mut updated =
            self.changes.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        updated.try_for_each(|(key, value)| callback(key, value))
    }
}

struct CheckpointWriter<'a> {
    file: AtomicFileWriter<'a>,
    mirror: AtomicFileWriter<'a>,
}

impl<'a> CheckpointWriter<'a> {
    fn new(disk: &'a dyn Disk) -> Result<Self> {
        Ok(Self {
            file: AtomicFileWriter::new(disk, FILE_NAME)?,
            mirror: AtomicFileWriter::new(disk, MIRROR_NAME)?,
        })
    }

    fn write(&mut self, record: Record<'_>) -> Result<()> {
        let (offset, start) = (self.file.len(), self.file.buffer.len());
        record.write(&mut self.file.buffer);
        record::write_checksums(&mut self.file.buffer[start..], offset);
        self.mirror.buffer.extend_from_slice(&self.file.buffer[start..]);
        self.mirror.flush_if_full()?;
        self.file.flush_if_full()
    }

    fn finish(mut self, salt: u64, start: SyncPosition, synced: SyncPosition) -> Result<u64> {
        self.write(Record::Checkpoint { salt, start: start.0, synced: synced.0 })?;
        let size = self.file.len();
        self.mirror.commit()?;
        self.file.commit().map(|()| size)
    }
}

/// Writes the checkpoint of an empty store.
pub(crate) fn write_initial(disk: &dyn Disk, salt: u64) -> Result<()> {
    CheckpointWriter::new(disk)?.finish(salt, SyncPosition::DONE, SyncPosition::DONE).map(drop)
}

/// Passes each record of a checkpoint to `callback`, or an error for each corrupt part.
pub(crate) fn read_records(
    file: &FileHandle,
    mut callback: impl FnMut(Result<Record<'_>, Corruption>) -> Result<()>,
) -> Result<()> {
    let size = file.size()?;
    let mut buffer = Vec::new();
    let mut offset = 0;
    let mut is_complete = false;
    while offset < size {
        let window = (size - offset).min(WINDOW_BYTES);
        let bytes = file.read(offset, window as usize, &mut buffer)?;
        // For a value larger than the window, or a corrupt length, read the rest of the file.
        let bytes = match record::get_valid_len(bytes, offset) {
            0 => file.read(offset, (size - offset) as usize, &mut buffer)?,
            len => &bytes[..len],
        };
        for (record_offset, record) in record::scan_records(bytes, offset) {
            is_complete = matches!(record, Some(Record::Checkpoint { .. }) | None);
            callback(record.ok_or_else(|| {
                file.build_corruption(offset + record_offset as u64, Corruption::CHECKSUM)
            }))?;
        }
        offset += bytes.len() as u64;
    }
    if is_complete {
        Ok(())
    } else {
        callback(Err(file.build_corruption(size, Corruption::TRUNCATED)))
    }
}
