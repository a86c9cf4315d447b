//! Cooperative scheduling: how long one poll of a connection may run.
//!
//! The driver begins a slice on its thread before it calls an adapter. Work that can be resumed
//! stops once the slice has expired, and the driver polls again after other connections. Outside a
//! slice nothing expires, so all other callers run to completion.

use std::cell::Cell;
use std::time::Instant;

/// The clock is read after this many units of work. A unit is about one small publish.
const UNITS_PER_CLOCK_READ: i32 = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SliceState {
    Unlimited,
    RunningUntil(Instant),
    Expired,
}

thread_local! {
    static STATE: Cell<SliceState> = const { Cell::new(SliceState::Unlimited) };
    static REMAINING_UNITS: Cell<i32> = const { Cell::new(0) };
}

/// The time slice of the current thread, which ends when this is dropped.
pub struct TimeSlice(());

impl TimeSlice {
    /// Begins a slice that expires at `deadline`. Some work is done even if that has passed.
    #[inline]
    pub fn begin(deadline: Instant) -> Self {
        STATE.set(SliceState::RunningUntil(deadline));
        REMAINING_UNITS.set(UNITS_PER_CLOCK_READ);
        Self(())
    }

    /// Whether work has stopped early, and must be resumed by another poll.
    #[inline]
    pub fn has_interrupted_work(&self) -> bool {
        STATE.get() == SliceState::Expired
    }
}

impl Drop for TimeSlice {
    #[inline]
    fn drop(&mut self) {
        STATE.set(SliceState::Unlimited);
    }
}

/// Records that `unit_count` units of work have been done.
#[inline]
pub(crate) fn record_work(unit_count: usize) {
    let remaining = REMAINING_UNITS.get() - unit_count.min(UNITS_PER_CLOCK_READ as usize) as i32;
    REMAINING_UNITS.set(remaining.max(0));
}

/// Returns whether the slice has expired. If not, records the `unit_count` units that the caller
/// does next.
#[inline]
pub(crate) fn should_yield(unit_count: i32) -> bool {
    let remaining = REMAINING_UNITS.get();
    if remaining > 0 {
        REMAINING_UNITS.set(remaining - unit_count);
        return false;
    }
    check_deadline(unit_count)
}

#[cold]
fn check_deadline(unit_count: i32) -> bool {
    if matches!(STATE.get(), SliceState::RunningUntil(deadline) if deadline <= Instant::now()) {
        STATE.set(SliceState::Expired);
    }
    let is_expired = STATE.get() == SliceState::Expired;
    REMAINING_UNITS.set(if is_expired { 0 } else { UNITS_PER_CLOCK_READ - unit_count });
    is_expired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overdue_slice_allows_some_work_and_then_stays_expired_until_it_ends() {
        let slice = TimeSlice::begin(Instant::now());
        assert_eq!((0..).take_while(|_| !should_yield(1)).count(), UNITS_PER_CLOCK_READ as usize);
        assert!(should_yield(1) && slice.has_interrupted_work());
        drop(slice);
        assert!((0..1000).all(|_| !should_yield(1)));
    }
}
