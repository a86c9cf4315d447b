//! The memory budget: a fixed part of the memory limit for each thing that clients can make the
//! broker hold.
//!
//! | Part | Size | When it is used up |
//! |---|---|---|
//! | Queue cache | 1/4 | Messages are paged to disk |
//! | Buffered input | 1/16 | Reads get smaller |
//! | Incomplete messages | 1/8 | A connection waits for a reservation before it reads more |
//! | Transactions | 1/4 | The transaction is rejected |
//! | Suspended fan-outs | 1/16 | A fan-out runs to its end without yielding |
//! | Outboxes and output | 1/8 | Batches get smaller, and messages stay in their queues |
//! | Large bodies being delivered | 1/8 | A queue waits for a reservation |
//! | Index of retained messages | 1/2 | A new topic is rejected |
//!
//! The parts are seldom all full, so they add up to more than the limit. The memory alarm, which
//! measures the process, covers that case and everything that is not counted here.

pub(crate) mod large_bodies;
pub(crate) mod pool;
pub(crate) mod reservations;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::task::Waker;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::model::error::{Result, broker_error};
use crate::model::ids::Id;
use crate::model::output::OUTPUT_BYTES_MAX;
use large_bodies::LargeBodies;
use pool::MemoryPool;
use reservations::ReservationPool;

/// The broker cannot work in less. A lower limit still raises the alarm, which is how operators
/// block publishers on purpose.
const BUDGET_BYTES_MIN: u64 = 64 << 20;

/// An alarm stops only publishers. Above these percentages of the memory limit, consumers with many
/// unacknowledged deliveries get no more, new definitions are rejected, and so are new connections.
const UNACKED_PERCENT: u64 = 75;
const DEFINITIONS_PERCENT: u64 = 110;
const CONNECTIONS_PERCENT: u64 = 115;

/// Incomplete messages and large bodies may each use the free memory divided by this, if that is more
/// than their part.
const SPARE_DIVISOR: u64 = 3;

/// This many clients may always connect, so that consumers can drain the queues.
const CLIENT_COUNT_MIN: usize = 256;

/// The size of one read. Each read may wake the peer, which costs more than copying the bytes.
/// With a quarter of this size, 1 KiB messages are a third slower; with twice this size, a sixth
/// slower.
const READ_BYTES_MAX: usize = 512 << 10;

/// The smallest read and the smallest batch of deliveries, about what an idle connection uses.
pub(crate) const BATCH_BYTES_MIN: usize = 2 << 10;

/// The memory that connections may use for input and output.
pub struct MemoryBudget {
    /// The memory limit at startup, or [`BUDGET_BYTES_MIN`].
    total_bytes: u64,
    /// The input that connections have read and cannot process yet, and their unused buffer space.
    pub buffered_input: Arc<MemoryPool>,
    /// The deliveries in outboxes, and the output that sockets have not accepted.
    pub output: Arc<MemoryPool>,
    pub(crate) incomplete_messages: Arc<ReservationPool>,
    pub(crate) transactions: Arc<MemoryPool>,
    pub(crate) suspended_batches: Arc<MemoryPool>,
    pub(crate) large_bodies: Arc<LargeBodies>,
    pub(crate) retained_index: Arc<MemoryPool>,
    pub(crate) client_count: AtomicUsize,
    pub(crate) limits_unacked: AtomicBool,
    /// The clients to wake when `limits_unacked` ends.
    pub(crate) throttled_consumers: Mutex<HashMap<Id, Waker>>,
    /// What new queues may add to the projected memory use. Definitions are rejected while it is negative.
    definition_headroom_bytes: AtomicI64,
    rejects_connections: AtomicBool,
}

impl MemoryBudget {
    pub(crate) fn new(limit_bytes: u64) -> Self {
        let total_bytes = limit_bytes.max(BUDGET_BYTES_MIN);
        let get_part = |divisor: u64| (total_bytes / divisor) as usize;
        Self {
            total_bytes,
            buffered_input: MemoryPool::new(get_part(16)),
            output: MemoryPool::new(get_part(8)),
            incomplete_messages: ReservationPool::new(get_part(8)),
            transactions: MemoryPool::new(get_part(4)),
            suspended_batches: MemoryPool::new(get_part(16)),
            large_bodies: LargeBodies::new(get_part(8)),
            retained_index: MemoryPool::new(get_part(2)),
            client_count: 0.into(),
            limits_unacked: false.into(),
            throttled_consumers: Mutex::default(),
            definition_headroom_bytes: i64::MAX.into(),
            rejects_connections: false.into(),
        }
    }

    /// The memory that the parts divide among themselves.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// How many bytes a connection may read at once now.
    #[inline]
    pub fn get_read_bytes_max(&self) -> usize {
        self.get_share(&self.buffered_input, 4, READ_BYTES_MAX)
    }

    /// How many bytes a connection may now have in each of its outbox, the deliveries that it has
    /// taken from there, and its output.
    #[inline]
    pub fn get_output_bytes_max(&self) -> usize {
        self.get_share(&self.output, 16, OUTPUT_BYTES_MAX)
    }

    /// Decides what to limit, from the `used_bytes` of the process, and the `projected_backlog_bytes` that
    /// its queues would need if all had a backlog. Nothing is limited if
    /// `limit_bytes` is too low to be a bound, or an operator has lowered it since the start.
    pub(crate) fn record_usage(
        &self,
        used_bytes: u64,
        projected_backlog_bytes: u64,
        limit_bytes: u64,
    ) {
        let get_threshold = |percent: u64| match limit_bytes >= self.total_bytes {
            true => (limit_bytes / 100).saturating_mul(percent).min(i64::MAX as u64),
            false => i64::MAX as u64,
        };
        let headroom_bytes = get_threshold(DEFINITIONS_PERCENT) as i64
            - (used_bytes + projected_backlog_bytes) as i64;
        self.definition_headroom_bytes.store(headroom_bytes, Relaxed);
        self.rejects_connections.store(used_bytes > get_threshold(CONNECTIONS_PERCENT), Relaxed);
        let spare_bytes = self.total_bytes.saturating_sub(used_bytes) / SPARE_DIVISOR;
        self.incomplete_messages.set_spare_bytes(spare_bytes as usize);
        self.large_bodies.reservations.set_spare_bytes(spare_bytes as usize);
        let limits_unacked = used_bytes > get_threshold(UNACKED_PERCENT);
        self.limits_unacked.store(limits_unacked, Relaxed);
        if !limits_unacked {
            let throttled = std::mem::take(&mut *self.throttled_consumers.lock());
            throttled.into_values().for_each(Waker::wake);
        }
    }

    /// The largest message for which memory can be reserved.
    pub(crate) fn get_message_bytes_max(&self) -> usize {
        self.incomplete_messages.capacity()
    }

    /// Counts the `projected_backlog_bytes` of a new queue until the next [`Self::record_usage`] includes them.
    pub(crate) fn record_new_queue(&self, projected_backlog_bytes: u64) {
        self.definition_headroom_bytes.fetch_sub(projected_backlog_bytes as i64, Relaxed);
    }

    /// Reverts [`Self::record_new_queue`].
    pub(crate) fn record_deleted_queue(&self, projected_backlog_bytes: u64) {
        let add = |bytes: i64| Some(bytes.saturating_add_unsigned(projected_backlog_bytes));
        let _ = self.definition_headroom_bytes.fetch_update(Relaxed, Relaxed, add);
    }

    /// Rejects a new queue, exchange or binding if the broker is far over its memory limit.
    pub(crate) fn check_new_definition(&self, kind: &str) -> Result<()> {
        if self.definition_headroom_bytes.load(Relaxed) < 0 {
            return Err(broker_error!(
                PreconditionFailed,
                "cannot add a new {kind}: the memory in use, and that reserved for the backlogs of \
                 queues, has reached the memory-limit"
            ));
        }
        Ok(())
    }

    /// Rejects a new connection if the broker is far over its memory limit. The error is one that
    /// clients retry, unlike a refused login.
    pub(crate) fn check_new_connection(&self) -> Result<()> {
        if self.rejects_connections.load(Relaxed)
            && self.client_count.load(Relaxed) > CLIENT_COUNT_MIN
        {
            return Err(broker_error!(
                Storage,
                "cannot accept a new connection: the broker has reached its memory-limit"
            ));
        }
        Ok(())
    }

    /// A connection gets the free space divided by `divisor`, so stalled connections never take all
    /// of it. It gets at least its equal part, so they cannot starve the others either.
    #[inline]
    fn get_share(&self, pool: &MemoryPool, divisor: usize, bytes_max: usize) -> usize {
        let share_bytes = pool.get_free_bytes() / divisor;
        if share_bytes >= bytes_max {
            return bytes_max;
        }
        let equal_bytes = pool.capacity() / (4 * self.client_count.load(Relaxed).max(1));
        share_bytes.max(equal_bytes).clamp(BATCH_BYTES_MIN, bytes_max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::error::Error;

    #[test]
    fn connections_beyond_the_first_get_a_temporary_error_while_memory_is_far_over_its_limit() {
        let limit_bytes = 100 << 20;
        let budget = MemoryBudget::new(limit_bytes);
        budget.record_usage(120 << 20, 0, limit_bytes);
        assert_eq!(budget.check_new_connection(), Ok(()));
        budget.client_count.store(CLIENT_COUNT_MIN + 1, Relaxed);
        assert!(matches!(budget.check_new_connection(), Err(Error::Storage(_))));
        budget.record_usage(110 << 20, 0, limit_bytes);
        assert_eq!(budget.check_new_connection(), Ok(()));
    }
}
