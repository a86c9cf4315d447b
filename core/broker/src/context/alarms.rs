//! Resource alarms: while memory or disk space is low, publishers are blocked and consumers
//! continue.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::task::Waker;

use foldhash::HashMap;
use parking_lot::Mutex;
use sysinfo::{MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};
use trivium_store::Disk;

use super::settings::Settings;
use crate::model::ids::Id;

/// The default limit of the free space, which excludes the store's reserve.
const DISK_FREE_DEFAULT_BYTES: u64 = 256 << 20;

const MEMORY_DEFAULT_PERCENT: u64 = 60;

/// A resource that is low.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// The process uses more memory than its limit.
    Memory = 1,
    /// The free disk space is below its limit, or the store's reserve does not fit on the disk.
    Disk = 2,
}

/// A reason other than a local alarm for which a cluster node blocks publishers. The values are
/// bits that do not overlap those of [`Alarm`].
#[derive(Clone, Copy)]
pub(crate) enum BlockReason {
    NoQuorum = 4,
    PeerAlarm = 8,
}

/// A measurement and its limit: the memory in use, or the free disk space.
pub(crate) struct Gauge {
    pub bytes: AtomicU64,
    pub limit_bytes: AtomicU64,
}

pub(crate) struct Alarms {
    pub(crate) memory: Gauge,
    pub(crate) disk: Gauge,
    /// The store's reserve does not fit on the disk, which raises the alarm whatever its limit.
    pub(crate) is_reserve_incomplete: AtomicBool,
    /// The disk alarm has been raised since the disk usage was last logged.
    pub(crate) is_disk_usage_log_due: AtomicBool,
    /// A bit for each raised [`Alarm`] and each [`BlockReason`].
    raised: AtomicU8,
    blocked: Mutex<HashMap<Id, Waker>>,
    /// Why a cluster node is out of service, other than a lost quorum.
    pub out_of_service_reason: Mutex<Option<String>>,
}

impl Alarms {
    pub fn new(settings: &Settings, machine_memory_bytes: u64, disk: &dyn Disk) -> Self {
        let disk_bytes = disk.get_space().map_or(u64::MAX, |space| space.total_bytes);
        let build_gauge = |bytes: u64, limit: Option<u64>, default| Gauge {
            bytes: bytes.into(),
            limit_bytes: limit.unwrap_or(default).into(),
        };
        Self {
            memory: build_gauge(
                0,
                settings.memory_limit_bytes,
                machine_memory_bytes / 100 * MEMORY_DEFAULT_PERCENT,
            ),
            disk: build_gauge(
                disk_bytes,
                settings.disk_free_limit_bytes,
                DISK_FREE_DEFAULT_BYTES.min(disk_bytes / 8),
            ),
            is_reserve_incomplete: false.into(),
            is_disk_usage_log_due: false.into(),
            raised: 0.into(),
            blocked: Mutex::default(),
            out_of_service_reason: Mutex::default(),
        }
    }

    pub fn get_gauge(&self, alarm: Alarm) -> &Gauge {
        if alarm == Alarm::Memory { &self.memory } else { &self.disk }
    }

    pub fn is_on(&self, alarm: Alarm) -> bool {
        self.raised.load(Relaxed) & alarm as u8 != 0
    }

    /// Whether `alarm` is the only reason that publishers are blocked.
    pub fn is_only_on(&self, alarm: Alarm) -> bool {
        self.raised.load(Relaxed) == alarm as u8
    }

    pub fn is_blocked(&self, client: Id) -> bool {
        self.blocked.lock().contains_key(&client)
    }

    /// Returns why publishers are blocked, if they are.
    #[inline]
    pub fn get_reason(&self) -> Option<&'static str> {
        match self.raised.load(Relaxed) {
            0 => None,
            1 => Some("low on memory"),
            2 => Some("low on disk"),
            3 => Some("low on disk & memory"),
            bits if bits & BlockReason::NoQuorum as u8 != 0 => {
                Some("cut off from the majority of its cluster")
            }
            _ => Some("low on disk or memory on a node of its cluster"),
        }
    }

    /// Wakes `client` when the alarms clear.
    pub fn add_waiter(&self, client: Id, waker: &Waker) {
        self.blocked.lock().insert(client, waker.clone());
        if self.get_reason().is_none() {
            waker.wake_by_ref();
        }
    }

    pub fn remove_waiter(&self, client: Id) {
        self.blocked.lock().remove(&client);
    }

    pub fn set_block_reason(&self, reason: BlockReason, is_on: bool) {
        self.set_bit(reason as u8, is_on);
    }

    pub fn has_no_quorum(&self) -> bool {
        self.raised.load(Relaxed) & BlockReason::NoQuorum as u8 != 0
    }

    /// Sets or clears `bit`, and returns whether it changed.
    pub(crate) fn set_bit(&self, bit: u8, is_on: bool) -> bool {
        let previous = if is_on {
            self.raised.fetch_or(bit, Relaxed)
        } else {
            self.raised.fetch_and(!bit, Relaxed)
        };
        if previous == bit && !is_on {
            let blocked = std::mem::take(&mut *self.blocked.lock());
            blocked.into_values().for_each(Waker::wake);
        }
        (previous & bit != 0) != is_on
    }
}

/// Measures the process's memory.
pub(crate) struct MemoryReader {
    system: System,
    pid: Pid,
}

impl MemoryReader {
    pub fn new() -> std::io::Result<Self> {
        let system = System::new().map_err(std::io::Error::other)?;
        Ok(Self { system, pid: Pid::from_u32(std::process::id()) })
    }

    /// The memory of the machine, or of the process's control group.
    pub fn read_machine_bytes(mut self) -> u64 {
        self.system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let cgroup_limit = self
            .refresh_process()
            .and_then(Process::cgroup_limits)
            .map(|cgroup_limit| cgroup_limit.total_memory);
        self.system.total_memory().min(cgroup_limit.unwrap_or(u64::MAX))
    }

    pub(crate) fn read_used_bytes(&mut self) -> u64 {
        self.refresh_process().map_or(0, Process::memory)
    }

    fn refresh_process(&mut self) -> Option<&Process> {
        let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        self.system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[self.pid]),
            false,
            only_memory,
        );
        self.system.process(self.pid)
    }
}
