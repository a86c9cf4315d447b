//! Trivium's storage: one checksummed log with group commit. It stores ids and bytes, and has no
//! notion of messages.
//!
//! A [`Store`] holds three kinds of data, all written through one [`Appender`] so that they become
//! durable in one order:
//!
//! - **blobs**, immutable bytes that are read by [`BlobId`];
//! - **values**, bytes under a key, returned when the store is opened;
//! - **journals**, byte streams that their owner replays when the store is opened.
//!
//! A [`SyncPosition`] tracks when an append is on disk. A [`Checkpoint`] replaces each journal with
//! a snapshot, after which [`Store::collect_garbage`] frees the blobs that no snapshot refers to.
//!
//! The store starts no threads. Its owner calls [`Store::commit`] whenever [`Store::wait_for_work`]
//! returns; a test calls it at any time, on a simulated [`Disk`].

mod append;
mod checkpoint;
mod commit;
mod compaction;
pub mod disk;
mod error;
mod file_index;
mod position;
mod read;
mod record;
mod recovery;
mod space;
mod sync_times;

use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Condvar, Mutex, RecursiveRwLock};

pub use append::{Appender, AtomicWriteGuard, GcGuard};
pub use checkpoint::Checkpoint;
pub use compaction::LiveSet;
pub use disk::Disk;
pub use error::{Corruption, Error, Result};
pub use position::{BlobId, RangeUsage, RangeUsageBuilder, SpaceUsage, SyncPosition};
pub use recovery::{FORMAT_VERSION, Recovered};
pub use sync_times::SyncTimes;

/// Size parameters of a store. Tests reduce them to reach every code path with little data.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A segment is sealed at this length. Space is reclaimed one file at a time, so smaller
    /// segments free it sooner and larger ones need fewer files.
    pub segment_bytes: u64,
    /// How many garbage bytes are tolerated before sparse files are rewritten. Without this
    /// allowance, the head of a draining backlog would be copied just before it is consumed.
    pub garbage_allowance_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { segment_bytes: 32 << 20, garbage_allowance_bytes: 64 << 20 }
    }
}

/// The contents of one data directory.
pub struct Store {
    disk: disk::ReservingDisk,
    options: Options,
    /// A random value in each group header, so that a message body cannot be mistaken for a header.
    salt: u64,
    write_buffer: Mutex<append::WriteBuffer>,
    /// Wakes the writer thread, which waits on `write_buffer`.
    writer_signal: Condvar,
    /// Everything before this position is on disk.
    synced_position: AtomicU64,
    has_backpressure: AtomicBool,
    is_space_low: AtomicBool,
    /// Read-locked by each [`AtomicWriteGuard`], and write-locked to end a group.
    group_boundary: RecursiveRwLock<()>,
    /// Held by a commit that waits for `group_boundary`, so that new atomic writes do not starve
    /// it.
    commit_priority: Mutex<()>,
    /// `None` if the store is open for reading only.
    writer: Mutex<Option<commit::Writer>>,
    file_index: Mutex<file_index::FileIndex>,
    unsaved_values: Mutex<checkpoint::UnsavedValues>,
    sync_times: Mutex<SyncTimes>,
}

impl Store {
    /// The disk that holds this store.
    pub fn disk(&self) -> &dyn Disk {
        &self.disk
    }

    /// Returns the histogram of the log's sync durations.
    pub fn sync_times(&self) -> SyncTimes {
        self.sync_times.lock().clone()
    }
}
