//! The drivers, one for each kind of workload.

mod churn;
mod declare;
mod fanout;
mod flow;
mod idle;
mod retained;
mod route;
mod stored_sessions;
mod ttl_backlog;

use anyhow::{Context, Result, anyhow};

use super::args::Args;
use super::meter::{Measurement, Meter};
use super::progress::{Interrupt, Progress};
use super::scenario::{Scenario, Workload};
use super::topology::Topology;

/// The state that a driver needs to run one scenario.
struct ScenarioRun<'a> {
    name: &'static str,
    args: &'a Args,
    topology: Topology<'a>,
    progress: Progress,
}

impl ScenarioRun<'_> {
    /// Starts measuring a phase that is `steps` long on the progress display.
    fn start_phase(&self, phase: &'static str, steps: u64) -> Result<Meter> {
        self.progress.begin_phase(phase, steps);
        Meter::start(self.name, phase, self.args)
    }
}

/// Runs one scenario, and deletes its queues and exchanges whether or not it succeeds.
pub fn run(scenario: &Scenario, args: &Args, interrupt: &Interrupt) -> Result<Vec<Measurement>> {
    let mut run = ScenarioRun {
        name: scenario.name,
        args,
        topology: Topology::new(&args.broker),
        progress: Progress::new(scenario.name, interrupt)?,
    };
    let result = match scenario.workload {
        Workload::Flow(flow) => flow::run_timed(&mut run, &flow),
        Workload::Backlog { flow, count } => flow::run_backlog(&mut run, &flow, count),
        Workload::Held { flow, count } => flow::run_delayed(&mut run, &flow, count),
        Workload::Idle { protocol, count } => idle::run(&run, protocol, count),
        Workload::Churn { protocol, count } => churn::run(&run, protocol, count),
        Workload::Fanout { flow, count, message_count } => {
            fanout::run(&mut run, &flow, count, message_count)
        }
        Workload::TtlBacklog { flow, count } => ttl_backlog::run(&mut run, &flow, count),
        Workload::Offline { flow, count, broadcast_count } => {
            stored_sessions::run_offline(&mut run, &flow, count, broadcast_count)
        }
        Workload::Reconnect { count } => stored_sessions::run_reconnect(&run, count),
        Workload::Retained { count } => retained::run(&run, count, retained::measure_lookups),
        Workload::RetainedScan { count } => {
            retained::run(&run, count, |run, _| retained::measure_scans(run))
        }
        Workload::Declare { count, durable } => declare::run(&mut run, count, durable),
    };
    run.progress.begin_phase("clean-up", 1);
    if result.is_err() {
        run.topology.disconnect();
    }
    let removal = run.topology.delete_all();
    let cleanup_warning =
        format!("queues named {} may be left behind", run.topology.build_name('*'));
    match (result, removal) {
        (Err(error), Err(_)) => Err(anyhow!("{error:#}; {cleanup_warning}")),
        (result, removal) => removal.context(cleanup_warning).and(result),
    }
}
