//! The driver that publishes to many queues that have no consumers.

use anyhow::{Result, ensure};

use super::ScenarioRun;
use super::flow::measure_publishing;
use super::route::Route;
use crate::meter::Measurement;
use crate::scenario::Flow;

/// Measures the copies enqueued until the last confirm, then checks the length of every queue.
pub fn run(
    run: &mut ScenarioRun,
    flow: &Flow,
    queue_count: u64,
    message_count: u64,
) -> Result<Vec<Measurement>> {
    // A route declares one queue per consumer. The consumers are never connected.
    let flow = Flow { consumers: queue_count as usize, ..*flow };
    run.progress.begin_phase("set-up", 1);
    let route = Route::declare(&mut run.topology, &flow, 0)?;
    let enqueue = measure_publishing(run, &route, "enqueue", message_count, queue_count)?;

    run.progress.begin_phase("check", queue_count);
    for queue in &route.queues {
        let length = run.topology.get_queue_length(queue)?;
        ensure!(length == message_count, "{queue} has {length} messages, expected {message_count}");
        run.progress.advance(1)?;
    }
    Ok(vec![enqueue.with_memory_each()])
}
