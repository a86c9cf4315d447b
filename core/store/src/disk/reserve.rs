//! A preallocated file whose space is released to the store's writes when the disk is full.
//!
//! Freeing space takes a log write, a checkpoint and sometimes a pack, so without a reserve a full
//! disk would stay full. The file's contents are never read, and it may be missing or have any size.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Disk, DiskSpace, File};
use crate::error::is_out_of_space;

const FILE_NAME: &str = "reserve";

/// The least that is released at once, since a file system frees only whole blocks.
const BLOCK_BYTES: u64 = 4096;

/// The file grows to the required size plus that size divided by this, so that it seldom changes.
const MARGIN_DIVISOR: u64 = 4;

/// How long space that was released for a write outside the store is left unallocated.
const EXTERNAL_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// A [`Disk`] that shrinks its reserve and retries when an operation fails for lack of space.
pub(crate) struct ReservingDisk(Arc<Reserve>);

struct Reserve {
    disk: Arc<dyn Disk>,
    /// Held from a release until the retry ends, so that a refill cannot allocate the space first.
    state: Mutex<ReserveState>,
    /// Space has been released, and the file has not regained its required size.
    is_in_use: AtomicBool,
}

#[derive(Default)]
struct ReserveState {
    file: Option<Arc<dyn File>>,
    /// The file has grown since its last sync.
    needs_sync: bool,
    allocated_bytes: u64,
    /// 0 until the owner first resizes the reserve.
    required_bytes: u64,
    /// The file system cannot preallocate.
    is_unsupported: bool,
    /// The last refill ran out of space. With a quota, the file system still reports free space.
    is_exhausted: bool,
    refill_paused_until: Option<Instant>,
}

/// A disk's space, and the part of it that the store has reserved.
#[derive(Clone, Copy, Debug)]
pub struct ReservedSpace {
    /// The disk's capacity.
    pub total_bytes: u64,
    /// The bytes that can be written outside the reserve file.
    pub unallocated_bytes: u64,
    /// The size of the reserve file.
    pub allocated_bytes: u64,
    /// The space that the next checkpoint and compaction may need.
    pub required_bytes: u64,
}

impl ReservedSpace {
    /// The bytes that can be written in addition to `required_bytes`; `None` if not even those can.
    pub fn get_free_bytes(&self) -> Option<u64> {
        self.get_writable_bytes().checked_sub(self.required_bytes)
    }

    pub(crate) fn get_writable_bytes(&self) -> u64 {
        self.unallocated_bytes.saturating_add(self.allocated_bytes)
    }
}

impl ReservingDisk {
    /// Opens the reserve of `disk` if it has one, and changes nothing.
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        let mut state = ReserveState {
            file: disk.open(FILE_NAME).ok().map(Arc::from),
            ..ReserveState::default()
        };
        state.update_allocated_bytes();
        Self(Arc::new(Reserve { disk, state: Mutex::new(state), is_in_use: false.into() }))
    }

    pub fn is_reserve_in_use(&self) -> bool {
        self.0.is_in_use.load(Relaxed)
    }

    pub fn get_reserved_space(&self) -> io::Result<ReservedSpace> {
        let state = self.0.state.lock();
        let DiskSpace { free_bytes, total_bytes } = self.0.disk.get_space()?;
        Ok(ReservedSpace {
            total_bytes,
            unallocated_bytes: if state.is_exhausted { 0 } else { free_bytes },
            allocated_bytes: state.allocated_bytes,
            required_bytes: state.required_bytes,
        })
    }

    /// Grows the reserve to `required_bytes` as far as the disk allows, or shrinks an oversized one.
    pub fn resize_reserve(&self, required_bytes: u64) -> io::Result<()> {
        let mut state = self.0.state.lock();
        state.required_bytes = required_bytes;
        if state.allocated_bytes / 2 > required_bytes {
            let excess_bytes = state.allocated_bytes - add_margin(required_bytes);
            state.release_bytes(excess_bytes)?;
        }
        self.0.refill(&mut state)
    }

    /// Shrinks the reserve if less than `bytes` are free, for a write that bypasses this disk.
    pub fn release_for_external_write(&self, bytes: u64) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if state.is_exhausted || self.0.disk.get_space()?.free_bytes < bytes {
            state.refill_paused_until = Some(Instant::now() + EXTERNAL_WRITE_TIMEOUT);
            state.release_bytes(bytes)?;
        }
        Ok(())
    }

    fn wrap_file(&self, file: Box<dyn File>) -> Box<dyn File> {
        Box::new(ReservingFile { file, reserve: self.0.clone() })
    }
}

fn add_margin(bytes: u64) -> u64 {
    bytes + bytes / MARGIN_DIVISOR
}

impl Reserve {
    /// Runs the idempotent `operation`, which needs about `bytes` of space. While it fails for lack
    /// of space, releases that much of the reserve, and then twice as much each time.
    fn run_with_retry<T>(
        &self,
        bytes: u64,
        operation: impl Fn() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut result = operation();
        if !result.as_ref().is_err_and(is_out_of_space) {
            return result;
        }
        let (mut state, mut step_bytes) = (self.state.lock(), bytes.max(BLOCK_BYTES));
        while result.as_ref().is_err_and(is_out_of_space) && state.release_bytes(step_bytes)? {
            self.is_in_use.store(true, Relaxed);
            result = operation();
            step_bytes = step_bytes.saturating_mul(2);
        }
        result
    }

    /// Allocates the space of a file that was just deleted, before another process can use it.
    fn refill_if_in_use(&self) {
        if self.is_in_use.load(Relaxed) {
            // The owner's next resize repeats the refill and reports its error.
            let _ = self.refill(&mut self.state.lock());
        }
    }

    fn refill(&self, state: &mut ReserveState) -> io::Result<()> {
        if state.refill_paused_until.is_some_and(|deadline| Instant::now() < deadline) {
            return Ok(());
        }
        let mut has_failed = false;
        if state.allocated_bytes < state.required_bytes && !state.is_unsupported {
            let missing_bytes = add_margin(state.required_bytes) - state.allocated_bytes;
            let mut step_bytes = missing_bytes.min(self.disk.get_space()?.free_bytes);
            // Metadata or a quota can make less space available than the file system reports.
            while step_bytes > 0 && state.allocated_bytes < state.required_bytes {
                match state.allocate_bytes(&*self.disk, step_bytes) {
                    Ok(()) if !has_failed => break,
                    Ok(()) => {}
                    Err(error) if is_out_of_space(&error) => has_failed = true,
                    Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                        state.is_unsupported = true;
                        return Err(error);
                    }
                    Err(error) => return Err(error),
                }
                step_bytes = if step_bytes > BLOCK_BYTES { step_bytes / 2 } else { 0 };
            }
        }
        let is_complete = state.allocated_bytes >= state.required_bytes;
        state.is_exhausted = has_failed && !is_complete;
        self.is_in_use.fetch_and(!is_complete, Relaxed);
        Ok(())
    }
}

impl ReserveState {
    fn update_allocated_bytes(&mut self) {
        let allocated_bytes = self.file.as_ref().map(|file| file.get_allocated_bytes());
        self.allocated_bytes = allocated_bytes.and_then(Result::ok).unwrap_or(0);
    }

    fn allocate_bytes(&mut self, disk: &dyn Disk, bytes: u64) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(disk.create(FILE_NAME)?.into()),
        };
        let result = file.allocate(self.allocated_bytes + bytes);
        self.needs_sync = true;
        // A failed allocation may have allocated a part.
        self.update_allocated_bytes();
        result
    }

    /// Shrinks the file by up to `bytes`. Returns false if it was already empty.
    fn release_bytes(&mut self, bytes: u64) -> io::Result<bool> {
        let Some(file) = self.file.as_ref().filter(|_| self.allocated_bytes > 0) else {
            return Ok(false);
        };
        let len = self.allocated_bytes.saturating_sub(bytes);
        file.truncate(len)?;
        self.allocated_bytes = len;
        Ok(true)
    }
}

impl Disk for ReservingDisk {
    fn path(&self) -> &Path {
        self.0.disk.path()
    }

    fn list_files(&self) -> io::Result<Vec<(String, u64)>> {
        self.0.disk.list_files()
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(self.wrap_file(self.0.run_with_retry(0, || self.0.disk.create(name))?))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(self.wrap_file(self.0.disk.open(name)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.run_with_retry(0, || self.0.disk.rename(from, to))?;
        self.0.refill_if_in_use();
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.run_with_retry(0, || self.0.disk.remove(name))?;
        self.0.refill_if_in_use();
        Ok(())
    }

    /// Also syncs the reserve if it has grown, so that its size survives a power loss.
    fn sync(&self) -> io::Result<()> {
        let mut state = self.0.state.lock();
        let grown_file = std::mem::take(&mut state.needs_sync).then(|| state.file.clone());
        drop(state);
        // The file has no contents that a failed sync could lose.
        let _ = grown_file.flatten().map(|file| file.sync());
        self.0.disk.sync()
    }

    fn get_space(&self) -> io::Result<DiskSpace> {
        self.0.disk.get_space()
    }
}

struct ReservingFile {
    file: Box<dyn File>,
    reserve: Arc<Reserve>,
}

impl File for ReservingFile {
    fn size(&self) -> io::Result<u64> {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.reserve.run_with_retry(bytes.len() as u64, || self.file.write_at(bytes, offset))
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.reserve.run_with_retry(0, || self.file.truncate(len))
    }

    /// Never retried: the operating system may have dropped the data of a failed sync.
    fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn drop_cache(&self) {
        self.file.drop_cache();
    }

    fn prefetch(&self, offset: u64, len: u64) {
        self.file.prefetch(offset, len);
    }
}
