//! Keeps busy connections from delaying the others.
//!
//! The runtime polls all ready connections in rounds, so a connection's latency is the length of a
//! round. A connection whose poll was long must wait for a permit before its next, and each round has
//! only a few permits, which are given in FIFO order. While connections wait for one, any poll without
//! a permit is kept brief. So a round stays short however many connections are busy. A poll that cannot
//! be interrupted, such as the copy of a large message, postpones the round's other permits, and
//! such polls never occupy all of the runtime's threads unless it has only one.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// How many long polls each of the runtime's threads runs in one round.
const PERMITS_PER_THREAD: usize = 4;

/// A connection whose poll takes this long waits for a permit.
pub const LONG_POLL_TIME: Duration = Duration::from_micros(500);

/// A poll that takes this long has used the time of all its round's permits.
const OVERRUN_TIME: Duration = Duration::from_millis(4);

/// A connection with this much buffered input is receiving a large message, and its next poll may copy that.
pub const LARGE_INPUT_BYTES: usize = 4 << 20;

thread_local! {
    /// When this thread's latest poll of at least [`OVERRUN_TIME`] ended.
    static LAST_OVERRUN_END: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The limits of one poll.
#[derive(Clone, Copy)]
pub struct PollLimits {
    pub time_slice: Duration,
    pub read_bytes: usize,
    pub write_bytes: usize,
}

impl PollLimits {
    const FULL: Self = Self {
        time_slice: Duration::from_millis(2),
        read_bytes: usize::MAX,
        write_bytes: usize::MAX,
    };
    const BRIEF: Self =
        Self { time_slice: Duration::from_micros(50), read_bytes: 4 << 10, write_bytes: 32 << 10 };
}

pub struct Scheduler {
    permits: Semaphore,
    /// One for each thread that may poll a connection with [`LARGE_INPUT_BYTES`].
    large_input_permits: Arc<Semaphore>,
}

impl Scheduler {
    pub fn new() -> Self {
        let thread_count = Handle::current().metrics().num_workers();
        Self {
            permits: Semaphore::new(PERMITS_PER_THREAD * thread_count),
            large_input_permits: Arc::new(Semaphore::new((thread_count - 1).max(1))),
        }
    }

    /// Returns the permit to hold during one poll of a connection with [`LARGE_INPUT_BYTES`].
    pub async fn acquire_large_input_permit(&self) -> OwnedSemaphorePermit {
        let acquire = self.large_input_permits.clone().acquire_owned();
        acquire.await.expect("the semaphore is never closed")
    }

    /// The limits for a connection that has waited for a permit, if `has_permit`, or else for any other.
    #[inline]
    pub fn get_limits(&self, has_permit: bool) -> PollLimits {
        if has_permit || self.has_free_permit() { PollLimits::FULL } else { PollLimits::BRIEF }
    }

    #[inline]
    pub fn has_free_permit(&self) -> bool {
        self.permits.available_permits() > 0
    }

    /// Records that a poll which has just ended on this thread took `duration`.
    #[inline]
    pub fn record_poll(&self, duration: Duration) {
        if duration >= OVERRUN_TIME {
            LAST_OVERRUN_END.set(Some(Instant::now()));
        }
    }

    /// Occupies a permit until a round in which no earlier poll has overrun. The number of rounds is
    /// bounded, so no connection starves.
    pub async fn wait_for_permit(&self) {
        let _permit = self.permits.acquire().await;
        for _ in 0..2 * PERMITS_PER_THREAD {
            let yielded_at = Instant::now();
            tokio::task::yield_now().await;
            if LAST_OVERRUN_END.get().is_none_or(|end| end <= yielded_at) {
                break;
            }
        }
    }
}
