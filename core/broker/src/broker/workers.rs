//! The threads that do a broker's blocking and timed work, so that no connection has to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use trivium_store as store;

use super::Broker;
use crate::context::alarms::{Alarm, MemoryReader};
use crate::context::clock_offset::OffsetRecorder;
use crate::model::clock::Timestamp;

/// The interval at which alarms and the checkpoint schedule are checked, and a write to a full disk
/// is retried.
const TICK: Duration = Duration::from_millis(1000 / TICKS_PER_SECOND);
const TICKS_PER_SECOND: u64 = 10;

/// Near its limit, memory is measured this often, since clients can add 100 MB in one tick.
const MEMORY_POLLS_PER_TICK: u32 = 10;

/// The interval between sweeps of a full cache. It is at least `SWEEP_TIME_FACTOR` times the
/// duration of a sweep.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_TIME_FACTOR: u32 = 5;

/// A checkpoint is due after this many bytes of log, which a restart replays in about 100 ms.
const CHECKPOINT_LOG_BYTES: u64 = 64 << 20;

/// A checkpoint is also due after this interval, to free the space of consumed messages.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);

/// A large state makes checkpoints rarer: the log between two is at least this many times their
/// size, or the time between two this many times their duration.
const CHECKPOINT_SIZE_FACTOR: u64 = 4;
const CHECKPOINT_TIME_FACTOR: u32 = 20;

/// These replace `CHECKPOINT_INTERVAL` and `CHECKPOINT_TIME_FACTOR` during a disk alarm, since
/// publishers then wait for the space that a checkpoint frees.
const ALARM_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
const ALARM_CHECKPOINT_TIME_FACTOR: u32 = 4;

/// The minimum interval between log messages about disk usage. Each visits every queue, and the
/// alarm may be raised every second.
const DISK_USAGE_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The background threads of one broker. Dropping it stops them, as a crash would.
pub struct Workers {
    broker: Broker,
    stop: Arc<StopSignal>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct StopSignal {
    is_requested: Mutex<bool>,
    requested: Condvar,
}

impl StopSignal {
    fn is_requested(&self) -> bool {
        *self.is_requested.lock()
    }

    fn sleep(&self, duration: Duration) {
        self.requested.wait_while_for(
            &mut self.is_requested.lock(),
            |is_requested| !*is_requested,
            duration,
        );
    }
}

type BackgroundTask = Box<dyn FnMut(&Broker, &StopSignal) -> store::Result<()> + Send>;

impl Workers {
    /// Starts the threads. `on_failure` is called when a thread fails permanently, and should stop
    /// the broker.
    pub fn start(
        broker: &Broker,
        on_failure: impl Fn(String) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let mut gauge = MemoryReader::new()?;
        let mut schedule = CheckpointSchedule::new();
        let mut recorder = OffsetRecorder::default();
        // A broker that starts on a full disk must block its first publisher.
        let mut disk_monitor = DiskMonitor::default();
        disk_monitor.poll_disk(broker);
        let tasks: [(&str, BackgroundTask); 7] = [
            ("log", Box::new(write_log)),
            ("loader", Box::new(run_loader)),
            ("timers", Box::new(move |broker, _| run_timers(broker, &mut recorder))),
            ("checkpoints", Box::new(move |broker, stop| schedule.checkpoint_if_due(broker, stop))),
            ("cache", Box::new(sweep_cache)),
            (
                "alarms",
                Box::new(move |broker, stop| {
                    poll_alarms(broker, stop, &mut gauge, &mut disk_monitor)
                }),
            ),
            ("disk-usage", Box::new(log_disk_usage_if_due)),
        ];
        let mut workers =
            Self { broker: broker.clone(), stop: Arc::default(), threads: Vec::new() };
        let on_failure = Arc::new(on_failure);
        for (name, task) in tasks {
            let (broker, stop, on_failure) =
                (broker.clone(), workers.stop.clone(), on_failure.clone());
            let run = move || match catch_unwind(AssertUnwindSafe(|| {
                run_until_stopped(task, &broker, &stop)
            })) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => on_failure(error.to_string()),
                Err(_) => on_failure(format!("the {name} thread panicked")),
            };
            workers.threads.push(thread::Builder::new().name(name.into()).spawn(run)?);
        }
        Ok(workers)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        *self.stop.is_requested.lock() = true;
        self.stop.requested.notify_all();
        let context = self.broker.context();
        context.store.wake_writer();
        context.timers.schedule(Timestamp(0), || ());
        context.load_queue.interrupt();
        // A panic has been reported already.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        context.tasks.close();
    }
}

fn run_until_stopped(
    mut task: BackgroundTask,
    broker: &Broker,
    stop: &StopSignal,
) -> store::Result<()> {
    let mut is_failing = false;
    while !stop.is_requested() {
        match task(broker, stop) {
            Ok(()) => is_failing = false,
            Err(error) if error.is_transient() => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("{error}; retrying until it succeeds");
                }
                stop.sleep(TICK);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn write_log(broker: &Broker, _: &StopSignal) -> store::Result<()> {
    let store = &broker.context().store;
    store.wait_for_work();
    let result = store.commit().inspect_err(|_| store.wake_writer());
    // Publishers could use up the reserve before the next tick.
    if store.is_reserve_in_use() {
        broker.poll_disk_alarm();
    }
    result
}

fn run_loader(broker: &Broker, _: &StopSignal) -> store::Result<()> {
    broker.context().load_queue.wait();
    broker.run_load().map(drop)
}

fn run_timers(broker: &Broker, recorder: &mut OffsetRecorder) -> store::Result<()> {
    recorder.update_record(broker.context());
    broker.timers().wait(&broker.settings().clock);
    broker.run_timers();
    Ok(())
}

fn poll_alarms(
    broker: &Broker,
    stop: &StopSignal,
    gauge: &mut MemoryReader,
    disk_monitor: &mut DiskMonitor,
) -> store::Result<()> {
    for tick in (0..TICKS_PER_SECOND).take_while(|_| !stop.is_requested()) {
        disk_monitor.poll_disk(broker);
        let is_near_limit = broker.is_near_memory_limit();
        if tick == 0 || is_near_limit {
            (broker.settings().release_memory)();
        }
        let poll_count = if is_near_limit { MEMORY_POLLS_PER_TICK } else { 1 };
        for _ in 0..poll_count {
            broker.poll_memory_alarm(gauge);
            stop.sleep(TICK / poll_count);
        }
    }
    Ok(())
}

#[derive(Default)]
struct DiskMonitor {
    is_resize_failing: bool,
}

impl DiskMonitor {
    /// A failure to resize the reserve is not fatal, since the alarm counts the missing part as used.
    fn poll_disk(&mut self, broker: &Broker) {
        let result = broker.resize_disk_reserve();
        let was_failing = std::mem::replace(&mut self.is_resize_failing, result.is_err());
        if let (Err(error), false) = (result, was_failing) {
            tracing::warn!("cannot preallocate the disk reserve: {error}");
        }
        broker.poll_disk_alarm();
    }
}

/// Has its own thread, because in a cluster the measurement waits for other nodes.
fn log_disk_usage_if_due(broker: &Broker, stop: &StopSignal) -> store::Result<()> {
    // Sleeping first lets the protocols register their sessions after a start.
    stop.sleep(TICK * 5);
    if broker.context().alarms.is_disk_usage_log_due.swap(false, Relaxed) {
        broker.log_disk_usage();
        stop.sleep(DISK_USAGE_LOG_INTERVAL);
    }
    Ok(())
}

fn sweep_cache(broker: &Broker, stop: &StopSignal) -> store::Result<()> {
    let start = Instant::now();
    broker.sweep_cache()?;
    stop.sleep(SWEEP_INTERVAL.max(start.elapsed() * SWEEP_TIME_FACTOR));
    Ok(())
}

struct CheckpointSchedule {
    interval_end: Instant,
    alarm_interval_end: Instant,
    /// The last checkpoint began during a disk alarm, so it allowed no garbage.
    had_disk_alarm: bool,
    log_bytes_threshold: u64,
    /// Removing a paged-out transient message writes nothing to the log, so while any file may hold
    /// one, elapsed time alone makes a checkpoint due.
    may_free_more: bool,
}

impl CheckpointSchedule {
    fn new() -> Self {
        Self {
            interval_end: Instant::now() + CHECKPOINT_INTERVAL,
            alarm_interval_end: Instant::now(),
            had_disk_alarm: false,
            log_bytes_threshold: CHECKPOINT_LOG_BYTES,
            may_free_more: true,
        }
    }

    fn checkpoint_if_due(&mut self, broker: &Broker, stop: &StopSignal) -> store::Result<()> {
        let (start, appended_bytes) =
            (Instant::now(), broker.context().store.bytes_since_checkpoint());
        let has_disk_alarm = broker.context().alarms.is_on(Alarm::Disk);
        let interval_end = if has_disk_alarm { self.alarm_interval_end } else { self.interval_end };
        let may_free_space =
            appended_bytes > 0 || self.may_free_more || has_disk_alarm != self.had_disk_alarm;
        if appended_bytes >= self.log_bytes_threshold || (start >= interval_end && may_free_space) {
            let stats = broker.checkpoint()?;
            self.had_disk_alarm = has_disk_alarm;
            self.alarm_interval_end = Instant::now()
                + ALARM_CHECKPOINT_INTERVAL.max(stats.save_time * ALARM_CHECKPOINT_TIME_FACTOR);
            self.may_free_more = stats.may_free_more;
            self.log_bytes_threshold =
                CHECKPOINT_LOG_BYTES.max(stats.size_bytes * CHECKPOINT_SIZE_FACTOR);
            self.interval_end =
                Instant::now() + CHECKPOINT_INTERVAL.max(stats.save_time * CHECKPOINT_TIME_FACTOR);
        } else {
            stop.sleep(TICK);
        }
        Ok(())
    }
}
