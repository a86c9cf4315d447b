//! Measures memory and disk space, and raises and clears their alarms.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use trivium_store as store;

use super::Broker;
use crate::context::alarms::{Alarm, MemoryReader};

/// How many queues the memory alarm's log message lists.
const LARGEST_QUEUE_COUNT: usize = 5;

impl Broker {
    /// Resizes the file that reserves disk space for checkpoints and compaction, creating it on the
    /// first call. From then on, any part of it that is missing counts as used space.
    pub fn resize_disk_reserve(&self) -> store::Result<()> {
        self.context().store.resize_reserve()
    }

    /// On a full disk, releases `bytes` of the reserve for a file that the caller writes next.
    pub fn release_disk_reserve(&self, bytes: u64) -> store::Result<()> {
        self.context().store.release_reserve(bytes)
    }

    /// Raises or clears the disk alarm.
    pub fn poll_disk_alarm(&self) {
        let Ok(space) = self.context().store.get_reserved_space() else { return };
        let (alarms, free_bytes) = (&self.context().alarms, space.get_free_bytes());
        alarms.disk.bytes.store(free_bytes.unwrap_or(0), Relaxed);
        alarms.is_reserve_incomplete.store(free_bytes.is_none(), Relaxed);
        self.evaluate_alarm(Alarm::Disk);
    }

    pub(crate) fn poll_memory_alarm(&self, gauge: &mut MemoryReader) {
        let (context, used_bytes) = (self.context(), gauge.read_used_bytes());
        context.alarms.memory.bytes.store(used_bytes, Relaxed);
        self.evaluate_alarm(Alarm::Memory);

        let limit_bytes = context.alarms.memory.limit_bytes.load(Relaxed);
        let projected_backlog_bytes =
            self.list_vhosts().iter().map(|vhost| vhost.get_projected_backlog_bytes()).sum();
        context.memory.record_usage(used_bytes, projected_backlog_bytes, limit_bytes);
    }

    /// Whether the process uses so much of its memory limit that it must be measured more often.
    pub(crate) fn is_near_memory_limit(&self) -> bool {
        let gauge = &self.context().alarms.memory;
        gauge.bytes.load(Relaxed) > gauge.limit_bytes.load(Relaxed) / 2
    }

    /// Raises or clears `alarm` according to its gauge.
    pub(crate) fn evaluate_alarm(&self, alarm: Alarm) {
        let alarms = &self.context().alarms;
        let gauge = alarms.get_gauge(alarm);
        let (bytes, limit) = (gauge.bytes.load(Relaxed), gauge.limit_bytes.load(Relaxed));
        let (is_on, state) = match alarm {
            Alarm::Memory => (bytes > limit, "memory are in use"),
            Alarm::Disk if alarms.is_reserve_incomplete.load(Relaxed) => {
                (true, "disk are free, the reserve is incomplete")
            }
            Alarm::Disk => (bytes < limit, "disk are free"),
        };
        let details = format_args!("{bytes} bytes of {state}, and the limit is {limit}");
        match (alarms.set_bit(alarm as u8, is_on), is_on) {
            (false, _) => {}
            (true, false) => tracing::info!("{alarm:?} alarm cleared: {details}"),
            (true, true) if alarm == Alarm::Disk => {
                tracing::warn!("{alarm:?} alarm, publishers are blocked: {details}");
                alarms.is_disk_usage_log_due.store(true, Relaxed);
            }
            (true, true) => {
                let largest = self.describe_largest_queues();
                tracing::warn!(
                    "{alarm:?} alarm, publishers are blocked: {details}. Largest queues: {largest}"
                );
            }
        }
    }

    fn describe_largest_queues(&self) -> String {
        let mut queues: Vec<_> =
            self.list_queues().into_iter().map(|queue| (queue.get_stats(), queue)).collect();
        queues.sort_by_key(|(stats, _)| Reverse(stats.memory_bytes));
        let descriptions = queues.iter().take(LARGEST_QUEUE_COUNT).map(|(stats, queue)| {
            format!("{:?} ({} messages, {} bytes)", queue.name, stats.ready, stats.ready_bytes)
        });
        Some(descriptions.collect::<Vec<_>>().join(", "))
            .filter(|list| !list.is_empty())
            .unwrap_or("none".into())
    }
}
