//! The broker's time, in which all deadlines and durations are measured.
//!
//! Broker time advances with the monotonic clock, so setting the machine's clock expires nothing
//! and delays nothing. It starts at the wall-clock time, and differs from that by the sum of all
//! steps of the machine's clock since. That offset is [stored](crate::context::clock_offset), so deadlines
//! hold across a restart. Times that users read or give are converted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch, in broker time unless stated otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The deadline of something that never expires.
    pub const NEVER: Self = Self(u64::MAX);

    /// Returns the first timestamp at which `delay_ms` has certainly elapsed. `self` is rounded
    /// down, so for a nonzero delay the result is one millisecond more than the sum.
    pub fn after(self, delay_ms: u64) -> Self {
        Self(self.0.saturating_add(delay_ms).saturating_add((delay_ms > 0).into()))
    }

    /// Adds `offset_ms`, except to [`Timestamp::NEVER`].
    pub(crate) fn shift(self, offset_ms: i64) -> Self {
        if self == Self::NEVER { self } else { Self(self.0.saturating_add_signed(offset_ms)) }
    }

    /// The milliseconds from `earlier` to this timestamp, which may be negative.
    pub(crate) fn since(self, earlier: Self) -> i64 {
        self.0.wrapping_sub(earlier.0) as i64
    }
}

/// The broker's time source.
#[derive(Clone, Debug, Default)]
pub enum Clock {
    /// The machine's clock. A broker that is opened with it runs on [`Clock::Monotonic`].
    #[default]
    System,
    /// Milliseconds that a test sets.
    Manual(Arc<AtomicU64>),
    /// The clock of a running broker.
    Monotonic(Arc<MonotonicClock>),
}

/// Broker time, derived from the machine's monotonic clock.
#[derive(Debug)]
pub struct MonotonicClock {
    started: Instant,
    /// The broker time at `started`, in microseconds. Only a cluster corrects it.
    start_time_us: AtomicI64,
    /// Wall-clock time minus broker time, as last measured.
    wall_offset_ms: AtomicI64,
    /// The greatest `wall_offset_ms` so far.
    wall_offset_max_ms: AtomicI64,
    /// The clock has adopted the time of its cluster.
    pub(crate) is_synchronized: AtomicBool,
}

/// The offsets that a [`MonotonicClock`] resumes from after a restart.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct WallOffsets {
    pub current_ms: i64,
    pub max_ms: i64,
}

impl Clock {
    /// The broker time now.
    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp(read_wall_clock_us() as u64 / 1000),
            Self::Manual(now) => Timestamp(now.load(Relaxed)),
            Self::Monotonic(clock) => clock.now(),
        }
    }

    /// The wall-clock time now.
    pub fn get_wall_time(&self) -> Timestamp {
        match self {
            Self::Manual(_) => self.now(),
            Self::System | Self::Monotonic(_) => Self::System.now(),
        }
    }

    /// Converts a broker time to wall-clock time, to show it to a user.
    pub fn to_wall_time(&self, time: Timestamp) -> Timestamp {
        time.shift(self.get_wall_offset_ms())
    }

    /// Wall-clock time minus broker time. It changes only within a second after either clock steps.
    pub(crate) fn get_wall_offset_ms(&self) -> i64 {
        match self {
            Self::Monotonic(clock) => clock.wall_offset_ms.load(Relaxed),
            Self::System | Self::Manual(_) => 0,
        }
    }
}

impl MonotonicClock {
    /// Smaller changes of the offset are measurement noise, such as a thread being descheduled.
    pub(crate) const OFFSET_TOLERANCE_MS: u64 = 100;

    /// Starts a clock that is behind the wall clock by one of `offsets`, and not before `earliest`.
    ///
    /// A wall clock that has stepped back may have been corrected since, which must not count as
    /// downtime. So the greatest offset is preferred: if the offset is ambiguous, deadlines are
    /// late rather than early.
    pub(crate) fn start(offsets: WallOffsets, earliest: Timestamp) -> Self {
        let (started, wall_time_us) = (Instant::now(), read_wall_clock_us());
        let earliest_us = earliest.since(Timestamp(0)).saturating_mul(1000);
        let start_time_us = [offsets.max_ms, offsets.current_ms]
            .into_iter()
            .map(|offset_ms| wall_time_us.saturating_sub(offset_ms.saturating_mul(1000)))
            .find(|&time_us| time_us >= earliest_us)
            .unwrap_or(earliest_us);
        let wall_offset_ms = (wall_time_us - start_time_us) / 1000;
        Self {
            started,
            start_time_us: start_time_us.into(),
            wall_offset_ms: wall_offset_ms.into(),
            wall_offset_max_ms: offsets.max_ms.max(wall_offset_ms).into(),
            is_synchronized: false.into(),
        }
    }

    pub(crate) fn now(&self) -> Timestamp {
        let elapsed_us = self.started.elapsed().as_micros() as i64;
        Timestamp(self.start_time_us.load(Relaxed).saturating_add(elapsed_us) as u64 / 1000)
    }

    /// Sets broker time, to follow that of the cluster.
    pub(crate) fn set_time(&self, time: Timestamp) {
        let time_us = time.since(Timestamp(0)).saturating_mul(1000);
        self.start_time_us.store(time_us - self.started.elapsed().as_micros() as i64, Relaxed);
    }

    /// Updates the offsets of the wall clock, and returns them.
    pub(crate) fn measure_wall_offsets(&self) -> WallOffsets {
        let measured_ms = Clock::System.now().since(self.now());
        if measured_ms.abs_diff(self.wall_offset_ms.load(Relaxed)) > Self::OFFSET_TOLERANCE_MS {
            self.wall_offset_ms.store(measured_ms, Relaxed);
            self.wall_offset_max_ms.fetch_max(measured_ms, Relaxed);
        }
        WallOffsets {
            current_ms: self.wall_offset_ms.load(Relaxed),
            max_ms: self.wall_offset_max_ms.load(Relaxed),
        }
    }
}

fn read_wall_clock_us() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
