//! Measures a phase: its rate, and the CPU and memory use of the broker and the generator.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use procfs_core::FromRead;
use procfs_core::process::{Stat, Status};
use serde::Serialize;

use super::args::Args;
use super::bystander::Bystander;
use super::scenario::Flow;

/// The unit of the CPU times in `/proc`, which is independent of the kernel's timer frequency.
const TICK: Duration = Duration::from_millis(10);

/// One row of results. Its fields are the JSON output.
#[derive(Debug, Default, Serialize)]
pub struct Measurement {
    pub scenario: &'static str,
    pub phase: &'static str,
    /// The number of deliveries, confirms, queues, bindings or devices, depending on the phase.
    pub count: u64,
    pub seconds: f64,
    pub per_second: f64,
    pub body_bytes: Option<usize>,
    pub window: Option<u64>,
    pub batch: Option<u64>,
    /// From a publisher's write to a consumer's read.
    pub latency_us: Option<Latency>,
    /// From the bystander's PINGREQ to its PINGRESP.
    pub bystander_latency_us: Option<Latency>,
    /// The fraction of one core that the generator used.
    pub generator_cpu_share: Option<f64>,
    /// The broker's CPU time divided by `seconds`; above 1 if it used several cores.
    pub broker_cpu_share: Option<f64>,
    pub broker_cpu_ns_each: Option<f64>,
    pub broker_memory_bytes: Option<i64>,
    pub broker_memory_growth_bytes: Option<i64>,
    pub broker_memory_bytes_each: Option<f64>,
    pub broker_peak_memory_bytes: Option<i64>,
}

/// A summary of latency samples, in microseconds.
#[derive(Debug, Serialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Latency {
    /// Returns `None` if `samples_ns` is empty.
    fn from_samples(samples_ns: &Histogram<u64>) -> Option<Self> {
        let get_quantile_us = |quantile| samples_ns.value_at_quantile(quantile) as f64 / 1e3;
        (!samples_ns.is_empty()).then(|| Self {
            mean: samples_ns.mean() / 1e3,
            p50: get_quantile_us(0.5),
            p99: get_quantile_us(0.99),
            p999: get_quantile_us(0.999),
            max: get_quantile_us(1.0),
        })
    }
}

impl Measurement {
    pub fn with_flow(self, flow: &Flow) -> Self {
        Self {
            body_bytes: Some(flow.size),
            window: Some(flow.window),
            batch: Some(flow.batch),
            ..self
        }
    }

    pub fn with_latency(self, samples_ns: &Histogram<u64>) -> Self {
        Self { latency_us: Latency::from_samples(samples_ns), ..self }
    }

    /// Divides the memory growth by `count`, for phases whose items stay in memory.
    pub fn with_memory_each(self) -> Self {
        let bytes_each =
            self.broker_memory_growth_bytes.map(|bytes| bytes as f64 / self.count as f64);
        Self { broker_memory_bytes_each: bytes_each, ..self }
    }
}

/// The readings at the start of a phase.
pub struct Meter {
    scenario: &'static str,
    phase: &'static str,
    broker: Option<Baseline>,
    /// `None` on systems without `/proc`.
    generator: Option<Baseline>,
    bystander: Option<Bystander>,
    started: Instant,
}

impl Meter {
    pub fn start(scenario: &'static str, phase: &'static str, args: &Args) -> Result<Self> {
        Ok(Self {
            scenario,
            phase,
            bystander: args.bystander.then(|| Bystander::start(&args.broker)).transpose()?,
            broker: args.pid.map(Baseline::from_pid).transpose()?,
            generator: Baseline::from_pid(std::process::id()).ok(),
            started: Instant::now(),
        })
    }

    /// Returns the results, given that `count` operations completed since the start.
    pub fn stop(&self, count: u64) -> Result<Measurement> {
        let seconds = self.started.elapsed().as_secs_f64();
        ensure!(count > 0, "the broker delivered nothing in the {seconds:.1}s that were measured");
        let cpu_seconds = |baseline: &Option<Baseline>| {
            baseline.as_ref().map(Baseline::cpu_seconds_since).transpose()
        };
        let broker_cpu_seconds = cpu_seconds(&self.broker)?;
        let mut measurement = Measurement {
            scenario: self.scenario,
            phase: self.phase,
            count,
            seconds,
            per_second: count as f64 / seconds,
            generator_cpu_share: cpu_seconds(&self.generator)?.map(|cpu| cpu / seconds),
            broker_cpu_share: broker_cpu_seconds.map(|cpu| cpu / seconds),
            broker_cpu_ns_each: broker_cpu_seconds.map(|cpu| cpu * 1e9 / count as f64),
            ..Measurement::default()
        };
        self.record_memory(&mut measurement)?;
        if let Some(bystander) = &self.bystander {
            measurement.bystander_latency_us = Latency::from_samples(&bystander.stop()?);
        }
        Ok(measurement)
    }

    /// Records the broker's current memory use in `measurement`.
    pub fn record_memory(&self, measurement: &mut Measurement) -> Result<()> {
        if let Some(broker) = &self.broker {
            let bytes = broker.process.memory_bytes()?;
            measurement.broker_memory_bytes = Some(bytes);
            measurement.broker_memory_growth_bytes = Some(bytes - broker.memory_bytes);
            measurement.broker_peak_memory_bytes = Some(broker.process.read_peak_memory_bytes()?);
        }
        Ok(())
    }
}

struct Baseline {
    process: Process,
    cpu_time: Duration,
    memory_bytes: i64,
}

impl Baseline {
    fn from_pid(pid: u32) -> Result<Self> {
        let process = Process::with_id(pid);
        Ok(Self { cpu_time: process.cpu_time()?, memory_bytes: process.memory_bytes()?, process })
    }

    fn cpu_seconds_since(&self) -> Result<f64> {
        Ok(self.process.cpu_time()?.saturating_sub(self.cpu_time).as_secs_f64())
    }
}

/// A process on this machine, seen through Linux's `/proc`.
pub struct Process(PathBuf);

impl Process {
    pub fn with_id(pid: u32) -> Self {
        Self(format!("/proc/{pid}").into())
    }

    /// User and system time, over all threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat: Stat = self.read("stat")?;
        Ok(TICK.mul_f64((stat.utime + stat.stime) as f64))
    }

    /// Anonymous resident memory. Mapped files are excluded, since the kernel can reclaim them.
    fn memory_bytes(&self) -> Result<i64> {
        let status: Status = self.read("status")?;
        let kib = status.rssanon.context("the kernel reports no memory for the process")?;
        Ok(kib as i64 * 1024)
    }

    /// The peak resident memory since the process started (`VmHWM`), including mapped files.
    fn read_peak_memory_bytes(&self) -> Result<i64> {
        let status: Status = self.read("status")?;
        let kib = status.vmhwm.context("the kernel reports no VmHWM for the process")?;
        Ok(kib as i64 * 1024)
    }

    fn read<T: FromRead>(&self, file: &str) -> Result<T> {
        T::from_file(self.0.join(file)).context("cannot read the process's statistics from /proc")
    }
}
