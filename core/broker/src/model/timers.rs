//! Work that is due at a deadline.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::clock::{Clock, Timestamp};

/// A test or a cluster may move the clock while the timer thread sleeps, so it checks this often.
const SLEEP_MS_MAX: u64 = 1000;

type Job = Box<dyn FnOnce() + Send>;

/// Identifies a scheduled job, so that it can be cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    deadline: Timestamp,
    serial: u64,
}

impl Timer {
    /// When the job runs.
    pub fn deadline(self) -> Timestamp {
        self.deadline
    }
}

/// Jobs by deadline. They run one at a time, and must not block.
#[derive(Default)]
pub struct Timers {
    schedule: Mutex<Schedule>,
    changed: Condvar,
    /// Held while jobs run, so that all due jobs have finished when any call to `run_due` returns.
    run_lock: Mutex<()>,
}

#[derive(Default)]
struct Schedule {
    jobs: BTreeMap<Timer, Job>,
    next_serial: u64,
}

impl Timers {
    /// Runs `job` at `deadline`, and never before.
    pub fn schedule(&self, deadline: Timestamp, job: impl FnOnce() + Send + 'static) -> Timer {
        let mut schedule = self.schedule.lock();
        let timer = Timer { deadline, serial: schedule.next_serial };
        schedule.next_serial += 1;
        if schedule.jobs.first_key_value().is_none_or(|(first, _)| timer < *first) {
            self.changed.notify_one();
        }
        schedule.jobs.insert(timer, Box::new(job));
        timer
    }

    /// Drops a job, unless it has begun.
    pub fn cancel(&self, timer: Timer) {
        let job = self.schedule.lock().jobs.remove(&timer);
        drop(job);
    }

    pub(crate) fn run_due(&self, now: Timestamp) {
        let _run_guard = self.run_lock.lock();
        let pop_due = || {
            let mut schedule = self.schedule.lock();
            schedule
                .jobs
                .first_entry()
                .filter(|job| job.key().deadline <= now)
                .map(|job| job.remove())
        };
        std::iter::from_fn(pop_due).for_each(|job| job());
    }

    /// Blocks until a job may be due.
    pub(crate) fn wait(&self, clock: &Clock) {
        let mut schedule = self.schedule.lock();
        let next = schedule.jobs.keys().next().map_or(Timestamp::NEVER, |timer| timer.deadline);
        let sleep_ms = next.0.saturating_sub(clock.now().0).min(SLEEP_MS_MAX);
        self.changed.wait_for(&mut schedule, Duration::from_millis(sleep_ms));
    }

    /// Drops all jobs, and the values that they own.
    pub(crate) fn clear(&self) {
        let jobs = std::mem::take(&mut self.schedule.lock().jobs);
        drop(jobs);
    }
}
