//! Keeps requests with large bodies or responses within a part of the broker's memory limit.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use trivium_broker::Broker;

use crate::error::{ApiError, Result};
use crate::limits::GET_BYTES_MAX;

/// Requests may use the memory limit divided by this. One that needs more runs alone.
const BUDGET_DIVISOR: u64 = 4;

/// A request of up to this size needs no reservation, and so never waits for a larger one.
const UNRESERVED_BYTES_MAX: usize = 64 << 10;

/// How many copies of its messages a publish or a `get` has in memory at once.
const MESSAGE_COPY_COUNT: usize = 4;

/// An import needs about this many times the size of its file.
const IMPORT_SIZE_FACTOR: u64 = 13;

pub struct RequestMemory {
    /// Has a permit for each KiB.
    semaphore: Arc<Semaphore>,
    capacity_kib: u32,
    limit_bytes: u64,
}

impl RequestMemory {
    pub fn new(broker: &Broker) -> Self {
        let limit_bytes = broker.memory().total_bytes();
        let capacity_kib = u32::try_from((limit_bytes / BUDGET_DIVISOR) >> 10).unwrap_or(u32::MAX);
        Self { semaphore: Semaphore::new(capacity_kib as usize).into(), capacity_kib, limit_bytes }
    }

    /// The size at which the response to a `get` ends early.
    pub fn get_response_bytes_max(&self) -> usize {
        GET_BYTES_MAX.min(((self.capacity_kib as usize) << 10) / MESSAGE_COPY_COUNT)
    }

    /// Waits until there is memory for a request whose body or response has `bytes`.
    pub async fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let needed_kib = ((bytes * MESSAGE_COPY_COUNT) >> 10).min(self.capacity_kib as usize);
        match bytes > UNRESERVED_BYTES_MAX {
            true => self.semaphore.clone().acquire_many_owned(needed_kib as u32).await.ok(),
            false => None,
        }
    }

    /// Rejects a definitions file of `file_bytes` if importing it would exceed the memory limit.
    pub fn check_import(&self, file_bytes: usize) -> Result<()> {
        let needed_bytes = file_bytes as u64 * IMPORT_SIZE_FACTOR;
        if needed_bytes > self.limit_bytes {
            return Err(ApiError::bad_request(format_args!(
                "importing {file_bytes} bytes of definitions needs a memory-limit of {needed_bytes} \
                 bytes, and it is {}. Raise it, or split the file",
                self.limit_bytes
            )));
        }
        Ok(())
    }
}
