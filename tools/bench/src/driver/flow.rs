//! The drivers that move messages: for a fixed time, or through a backlog or a delay queue.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::ScenarioRun;
use super::route::Route;
use crate::meter::{Measurement, Meter};
use crate::scenario::{Feature, Flow};
use crate::traffic::EventLoop;

/// How many messages become due, or expire, per second.
const DUE_PER_SECOND: u64 = 10_000;

/// At this many publishes per second or more, all messages are published before the first is due.
const MIN_PUBLISH_RATE: u64 = 250_000;

/// Warms up, measures, and then waits for every message in flight.
pub fn run_timed(run: &mut ScenarioRun, flow: &Flow) -> Result<Vec<Measurement>> {
    let mut event_loop = EventLoop::new(flow, u64::MAX, run.args.broker.timeout)?;
    run.progress.begin_phase("set-up", (flow.routes * (flow.publishers + flow.consumers)) as u64);
    for index in 0..flow.routes {
        let route = Route::declare(&mut run.topology, flow, index)?;
        route.add_consumers(run, &mut event_loop)?;
        route.add_publishers(run, &mut event_loop)?;
    }

    run.progress.repeat_for("warm-up", run.args.warmup, || event_loop.poll_once())?;
    event_loop.take_latency();

    let before = event_loop.delivered();
    let meter = Meter::start(run.name, "deliver", run.args)?;
    run.progress.repeat_for("measure", run.args.duration, || event_loop.poll_once())?;
    // A short duration can be over before the first delivery.
    while event_loop.delivered() == before {
        event_loop.poll_once()?;
    }
    let measurement = meter.stop(event_loop.delivered() - before)?;
    let measurement = measurement.with_flow(flow).with_latency(&event_loop.take_latency());

    event_loop.stop_publishing();
    run.progress.begin_phase("settle", 1);
    poll_until_complete(run, &mut event_loop, |_| 0)?;
    event_loop.close()?;
    Ok(vec![measurement])
}

/// Fills a queue that has no consumers, then drains it.
pub fn run_backlog(run: &mut ScenarioRun, flow: &Flow, count: u64) -> Result<Vec<Measurement>> {
    let mut event_loop = EventLoop::new(flow, count, run.args.broker.timeout)?;
    let route = Route::declare(&mut run.topology, flow, 0)?;
    route.add_publishers(run, &mut event_loop)?;

    let meter = run.start_phase("fill", count)?;
    poll_until_complete(run, &mut event_loop, EventLoop::confirmed)?;
    let fill = meter.stop(event_loop.confirmed())?;

    // Deliveries start with the subscription, so the meter must be started first.
    let meter = run.start_phase("drain", count)?;
    route.add_consumers(run, &mut event_loop)?;
    poll_until_complete(run, &mut event_loop, EventLoop::delivered)?;
    let drain = meter.stop(event_loop.delivered())?;

    event_loop.close()?;
    Ok(vec![fill.with_flow(flow), drain.with_flow(flow)])
}

/// Publishes messages with random delays, and measures how late those that become due are
/// delivered. The rest are deleted with their exchange.
pub fn run_delayed(run: &mut ScenarioRun, flow: &Flow, count: u64) -> Result<Vec<Measurement>> {
    let (lead_ms, span_ms) = compute_deadline_range(count);
    let (flow, lead_time) = (
        &Flow { feature: Feature::RandomDelay { lead_ms, span_ms }, ..*flow },
        Duration::from_millis(lead_ms),
    );
    let mut event_loop = EventLoop::new(flow, count, run.args.broker.timeout + lead_time)?;
    let route = Route::declare(&mut run.topology, flow, 0)?;
    route.add_publishers(run, &mut event_loop)?;

    let meter = run.start_phase("hold", count)?;
    poll_until_complete(run, &mut event_loop, EventLoop::confirmed)?;
    let hold = meter.stop(event_loop.confirmed())?;

    route.add_consumers(run, &mut event_loop)?;
    ensure!(
        event_loop.elapsed() < lead_time,
        "the broker accepted fewer than {MIN_PUBLISH_RATE} messages per second"
    );
    run.progress.repeat_for("wait", lead_time - event_loop.elapsed(), || event_loop.poll_once())?;
    let meter = Meter::start(run.name, "due", run.args)?;
    run.progress.repeat_for("measure", run.args.duration, || event_loop.poll_once())?;
    let due = meter
        .stop(event_loop.delivered())?
        .with_flow(flow)
        .with_latency(&event_loop.take_latency());
    event_loop.close()?;
    Ok(vec![hold.with_flow(flow), due])
}

/// Returns the time until the first of `count` deadlines, and from the first to the last, in
/// milliseconds.
pub fn compute_deadline_range(count: u64) -> (u64, u64) {
    (count * 1000 / MIN_PUBLISH_RATE + 1000, count * 1000 / DUE_PER_SECOND)
}

/// Publishes `message_count` messages on `route`, and measures until the last confirm. Each message
/// counts as `copy_count` operations.
pub fn measure_publishing(
    run: &ScenarioRun,
    route: &Route,
    phase: &'static str,
    message_count: u64,
    copy_count: u64,
) -> Result<Measurement> {
    let flow = Flow { routes: 1, ..*route.flow };
    let mut event_loop = EventLoop::new(&flow, message_count, run.args.broker.timeout)?;
    route.add_publishers(run, &mut event_loop)?;
    let meter = run.start_phase(phase, message_count)?;
    poll_until_complete(run, &mut event_loop, EventLoop::confirmed)?;
    let measurement = meter.stop(event_loop.confirmed() * copy_count)?;
    event_loop.close()?;
    Ok(measurement.with_flow(&flow))
}

fn poll_until_complete(
    run: &ScenarioRun,
    event_loop: &mut EventLoop,
    position: fn(&EventLoop) -> u64,
) -> Result<()> {
    while !event_loop.is_complete() {
        run.progress.set_position(position(event_loop))?;
        event_loop.poll_once()?;
    }
    Ok(())
}
