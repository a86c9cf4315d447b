//! Appends to the log's write buffer, and notifies waiters once the data is synced.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::Waker;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{MutexGuard, RecursiveRwLockReadGuard};

use crate::record::{GROUP_HEADER_BYTES, Record};
use crate::{BlobId, Store, SyncPosition};

/// Publishers pause when this many bytes are buffered, while the writer has as many in progress.
/// That keeps a fast disk busy and bounds memory use on a slow one.
const BACKPRESSURE_BYTES: usize = 2 << 20;

/// Appends that have no waiter are written once they total this many bytes.
const LAZY_COMMIT_BYTES: usize = 512 << 10;

/// Appends that have no waiter are written after this delay. Syncing them immediately would delay
/// the next append that has one.
const LAZY_DELAY: Duration = Duration::from_millis(10);

/// The latest value of each changed key; `None` if it was deleted.
pub(crate) type ValueChanges = HashMap<Box<[u8]>, Option<Box<[u8]>>>;

/// The records of the next commit group.
#[derive(Default)]
pub(crate) struct WriteBuffer {
    /// The log position of the first byte of `bytes`.
    pub position: u64,
    /// Empty, or space for the group header followed by the records.
    pub bytes: Vec<u8>,
    pub value_changes: ValueChanges,
    pub waiters: Vec<(SyncPosition, Waker)>,
    /// The end of the last record. It precedes `position` just after a segment is sealed.
    pub appended_position: SyncPosition,
    /// How many bytes have been appended since the last checkpoint began.
    pub bytes_since_checkpoint: u64,
    /// The part of `bytes_since_checkpoint` that is not blobs, by which the next checkpoint may be
    /// larger than the last.
    pub state_bytes_since_checkpoint: u64,
    /// The size of the last checkpoint.
    pub checkpoint_bytes: u64,
    pub is_wake_requested: bool,
    /// The writer is waiting without a timeout, so the next append must wake it.
    is_writer_asleep: bool,
    gc_guards: Arc<()>,
}

/// Exclusive access to the end of the log. Hold it briefly, and take no other lock meanwhile.
pub struct Appender<'a> {
    store: &'a Store,
    write_buffer: MutexGuard<'a, WriteBuffer>,
}

/// Prevents garbage collection of every blob that is appended, or still in use, after the guard's
/// creation.
pub struct GcGuard(#[expect(dead_code, reason = "only the reference count is used")] Arc<()>);

/// While this guard exists, all appends go into one commit group, which survives a crash entirely
/// or not at all. A thread that holds one must not call [`Store::begin_atomic_write`] or
/// [`Store::commit`].
pub struct AtomicWriteGuard<'a>(
    #[expect(dead_code, reason = "a guard")] RecursiveRwLockReadGuard<'a, ()>,
);

impl Appender<'_> {
    /// Appends a blob. Hold a [`GcGuard`] until the state that is checkpointed refers to it.
    pub fn write_blob(&mut self, bytes: &[u8]) -> BlobId {
        BlobId { position: self.push_record(Record::Blob(bytes)), len: bytes.len() as u32 }
    }

    /// Appends `bytes` to journal `id`.
    pub fn write_journal(&mut self, id: u64, bytes: &[u8]) {
        self.push_record(Record::Journal { id, bytes });
    }

    /// Discards the contents of journal `id`.
    pub fn restart_journal(&mut self, id: u64) {
        self.push_record(Record::Restart { id });
    }

    /// Sets `key` to `value`, or deletes `key` if `value` is `None`.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) {
        match value {
            Some(value) => self.put(key, value),
            None => self.delete(key),
        }
    }

    /// Sets `key` to `value`.
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        self.push_record(Record::Put { key, value });
        self.write_buffer.value_changes.insert(key.into(), Some(value.into()));
    }

    /// Deletes `key`.
    pub fn delete(&mut self, key: &[u8]) {
        self.push_record(Record::Delete { key });
        self.write_buffer.value_changes.insert(key.into(), None);
    }

    /// The position after everything appended so far.
    pub fn sync_position(&self) -> SyncPosition {
        self.write_buffer.appended_position
    }

    /// Creates a guard that prevents garbage collection of blobs.
    pub fn create_gc_guard(&self) -> GcGuard {
        GcGuard(self.write_buffer.gc_guards.clone())
    }

    #[inline]
    fn push_record(&mut self, record: Record<'_>) -> u64 {
        let write_buffer = &mut *self.write_buffer;
        if write_buffer.bytes.is_empty() {
            write_buffer.bytes.resize(GROUP_HEADER_BYTES, 0);
        }
        let offset = write_buffer.bytes.len();
        let is_blob = matches!(record, Record::Blob(_));
        record.write(&mut write_buffer.bytes);
        write_buffer.appended_position =
            SyncPosition(write_buffer.position + write_buffer.bytes.len() as u64);
        let record_bytes = (write_buffer.bytes.len() - offset) as u64;
        write_buffer.bytes_since_checkpoint += record_bytes;
        if !is_blob {
            write_buffer.state_bytes_since_checkpoint += record_bytes;
        }
        write_buffer.position + offset as u64
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        let buffered_bytes = self.write_buffer.bytes.len();
        if buffered_bytes >= BACKPRESSURE_BYTES {
            self.store.has_backpressure.store(true, Relaxed);
        }
        if buffered_bytes >= LAZY_COMMIT_BYTES
            || (buffered_bytes > 0 && self.write_buffer.is_writer_asleep)
        {
            self.write_buffer.is_writer_asleep = false;
            self.store.writer_signal.notify_one();
        }
    }
}

impl Store {
    /// Locks the end of the log.
    pub fn append(&self) -> Appender<'_> {
        Appender { store: self, write_buffer: self.write_buffer.lock() }
    }

    /// Begins a series of appends that survive a crash together or not at all.
    pub fn begin_atomic_write(&self) -> AtomicWriteGuard<'_> {
        drop(self.commit_priority.lock());
        self.begin_nested_atomic_write()
    }

    /// Begins an atomic write on a thread that may already be in one, or may hold a lock that
    /// another thread's atomic write needs. It does not yield to a waiting commit, so prefer
    /// [`Store::begin_atomic_write`].
    pub fn begin_nested_atomic_write(&self) -> AtomicWriteGuard<'_> {
        AtomicWriteGuard(self.group_boundary.read())
    }

    /// Whether everything up to `sync_position` is on disk.
    #[inline]
    pub fn is_synced(&self, sync_position: SyncPosition) -> bool {
        sync_position.0 <= self.synced_position.load(Acquire)
    }

    /// Requests an immediate sync, and wakes `waker` once `sync_position` is on disk.
    pub fn wake_when_synced(&self, sync_position: SyncPosition, waker: &Waker) {
        let mut write_buffer = self.write_buffer.lock();
        if self.is_synced(sync_position) {
            drop(write_buffer);
            return waker.wake_by_ref();
        }
        write_buffer.waiters.push((sync_position, waker.clone()));
        // An earlier position belongs to the group that is already being written.
        if sync_position.0 > write_buffer.position {
            drop(write_buffer);
            self.wake_writer();
        }
    }

    /// If the disk is falling behind, returns the position that a publisher should wait for before it
    /// appends more.
    #[inline]
    pub fn get_backpressure_position(&self) -> Option<SyncPosition> {
        self.has_backpressure.load(Relaxed).then(|| self.write_buffer.lock().appended_position)
    }

    /// Makes [`Store::wait_for_work`] return.
    pub fn wake_writer(&self) {
        self.write_buffer.lock().is_wake_requested = true;
        self.writer_signal.notify_one();
    }

    /// Blocks until a [`commit`](Store::commit) is due.
    pub fn wait_for_work(&self) {
        let is_urgent = |write_buffer: &WriteBuffer| {
            write_buffer.is_wake_requested || write_buffer.bytes.len() >= LAZY_COMMIT_BYTES
        };
        let mut write_buffer = self.write_buffer.lock();
        while !is_urgent(&write_buffer) {
            if !self.writer_signal.wait_for(&mut write_buffer, LAZY_DELAY).timed_out() {
                continue;
            }
            if !write_buffer.bytes.is_empty() {
                break;
            }
            write_buffer.is_writer_asleep = true;
            self.writer_signal.wait(&mut write_buffer);
            write_buffer.is_writer_asleep = false;
        }
        write_buffer.is_wake_requested = false;
    }

    /// Blocks until every existing [`GcGuard`] is dropped.
    pub(crate) fn wait_for_gc_guards(&self) {
        let gc_guards = std::mem::take(&mut self.write_buffer.lock().gc_guards);
        while Arc::strong_count(&gc_guards) > 1 {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
