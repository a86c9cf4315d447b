//! The size of the reserve, and the store's behaviour while disk space is low.

use std::sync::atomic::Ordering::Relaxed;

use crate::disk::{Disk, ReservedSpace};
use crate::{Error, Result, Store};

/// The reserve for a pack and the log is at most the disk's capacity divided by this.
const DISK_FRACTION_DIVISOR: u64 = 8;

impl Store {
    /// Resizes the reserve for two copies of the next checkpoint, and one segment for a pack and the
    /// log. Call it periodically; a store on which it is never called creates no reserve.
    pub fn resize_reserve(&self) -> Result<()> {
        let total_bytes = self.get_reserved_space()?.total_bytes;
        let checkpoint_bytes = {
            let write_buffer = self.write_buffer.lock();
            write_buffer.checkpoint_bytes + write_buffer.state_bytes_since_checkpoint
        };
        let segment_bytes = self.options.segment_bytes.min(total_bytes / DISK_FRACTION_DIVISOR);
        let result = self.disk.resize_reserve(2 * checkpoint_bytes + segment_bytes);
        result.map_err(Error::io(self.disk.path()))
    }

    /// Measures the disk and the reserve.
    pub fn get_reserved_space(&self) -> Result<ReservedSpace> {
        self.disk.get_reserved_space().map_err(Error::io(self.disk.path()))
    }

    /// Whether a write has found the disk full, and the reserve has not been refilled since.
    pub fn is_reserve_in_use(&self) -> bool {
        self.disk.is_reserve_in_use()
    }

    /// On a full disk, releases `bytes` of the reserve for a file that the caller writes next.
    pub fn release_reserve(&self, bytes: u64) -> Result<()> {
        self.disk.release_for_external_write(bytes).map_err(Error::io(self.disk.path()))
    }

    /// While `is_space_low`, each checkpoint seals the current segment, garbage collection allows no
    /// garbage in sparse files, and the log is not padded.
    pub fn set_space_low(&self, is_space_low: bool) {
        self.is_space_low.store(is_space_low, Relaxed);
    }

    pub(crate) fn is_space_low(&self) -> bool {
        self.is_space_low.load(Relaxed) || self.is_reserve_in_use()
    }
}
