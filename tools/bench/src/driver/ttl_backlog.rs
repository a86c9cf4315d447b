//! The driver that measures the expiry of messages with random TTLs from a long queue.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::ScenarioRun;
use super::flow::{compute_deadline_range, measure_publishing};
use super::route::Route;
use crate::meter::{Measurement, Meter};
use crate::scenario::{Feature, Flow};
use crate::traffic::MAX_TTL_MS;

/// Fills a queue that has no consumers, waits for the first deadline, and measures the decrease of
/// the queue's length for `--duration` or until the last deadline.
pub fn run(run: &mut ScenarioRun, flow: &Flow, count: u64) -> Result<Vec<Measurement>> {
    let (lead_ms, span_ms) = compute_deadline_range(count);
    ensure!(lead_ms + span_ms <= MAX_TTL_MS, "--count {count} needs TTLs above {MAX_TTL_MS} ms");
    let flow = Flow { feature: Feature::RandomTtl { lead_ms, span_ms }, ..*flow };
    let route = Route::declare(&mut run.topology, &flow, 0)?;
    let queue = &route.queues[0];

    let first_deadline = Instant::now() + Duration::from_millis(lead_ms);
    let last_deadline = first_deadline + Duration::from_millis(span_ms);
    let fill = measure_publishing(run, &route, "fill", count, 1)?;
    if Instant::now() > first_deadline {
        run.progress
            .warn(&format!("messages expired during the fill, which exceeded {lead_ms} ms"));
    }
    run.progress.sleep("wait", first_deadline.saturating_duration_since(Instant::now()))?;

    let initial_length = run.topology.get_queue_length(queue)?;
    let meter = Meter::start(run.name, "expire", run.args)?;
    let duration = run.args.duration.min(last_deadline.saturating_duration_since(Instant::now()));
    run.progress.sleep("measure", duration)?;
    let expired_count = initial_length.saturating_sub(run.topology.get_queue_length(queue)?);
    ensure!(expired_count > 0, "none of {initial_length} messages expired in {duration:.1?}");
    Ok(vec![fill.with_memory_each(), meter.stop(expired_count)?])
}
