//! `trivium bench`: a load generator for any broker that speaks AMQP 0-9-1, MQTT or STOMP.
//!
//! [`run`] executes the scenarios that [`Args`] selects. A `Scenario` is an entry in the `catalog`.
//! A `driver` reads it, opens a `client` for each publisher and consumer, and passes them to the
//! event loop in `traffic`, which moves the messages and checks every one.
//!
//! This crate shares no protocol code with the broker, so a bug in one of the broker's codecs
//! cannot cancel out. The Python programs in `scripts/` compare brokers and run the failover and
//! soak tests.

mod args;
mod bystander;
mod catalog;
mod client;
mod driver;
mod meter;
mod progress;
mod report;
mod scenario;
mod tls;
mod topology;
mod traffic;
mod transport;
mod websocket;

use anyhow::{Context, Result, ensure};

pub use args::Args;
use meter::Process;
use scenario::{Scenario, Workload};

/// Runs the selected scenarios in order and prints their results.
///
/// The first failure ends the run, after the earlier results have been printed.
pub fn run(mut args: Args) -> Result<()> {
    if args.list {
        return report::print_catalog(catalog::SCENARIOS);
    }
    let scenarios = select_scenarios(&args)?;
    let tls = tls::build_config(&args.tls)?;
    if let Some(pid) = args.pid {
        Process::with_id(pid).cpu_time()?;
    }
    // The default soft limit is often 1,024 descriptors, and each connection needs one.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
    let interrupt = progress::Interrupt::install()?;

    let mut results = Vec::new();
    let result = scenarios.iter().try_for_each(|scenario| {
        args.broker.tls = tls.clone().filter(|_| scenario.is_tls);
        results.extend(driver::run(scenario, &args, &interrupt).context(scenario.name)?);
        Ok(())
    });
    if args.json {
        report::print_json(&results)?;
    } else if !results.is_empty() {
        report::print_table(&results)?;
    }
    result
}

/// Resolves every name and override up front, so that a typo does not surface minutes into a run.
fn select_scenarios(args: &Args) -> Result<Vec<Scenario>> {
    let selected: Vec<&Scenario> = if args.scenarios.is_empty() {
        let is_timed = |scenario: &&Scenario| matches!(scenario.workload, Workload::Flow(_));
        // With --tls, the `*-tls` scenarios would only duplicate others.
        let includes_tls_variants = args.tls.ca.is_some() && !args.tls.everywhere;
        let is_included = |scenario: &&Scenario| !scenario.is_tls || includes_tls_variants;
        catalog::SCENARIOS.iter().filter(is_timed).filter(is_included).collect()
    } else {
        let find = |name: &String| catalog::find_scenario(name);
        args.scenarios.iter().map(find).collect::<Result<_>>()?
    };
    let apply_overrides = |scenario: &Scenario| {
        ensure!(
            args.pid.is_some() || !matches!(scenario.workload, Workload::Idle { .. }),
            "{} measures the broker's memory, so it needs --pid",
            scenario.name
        );
        let is_tls = scenario.is_tls || args.tls.everywhere;
        ensure!(!is_tls || args.tls.ca.is_some(), "{} over TLS needs --tls-ca", scenario.name);
        Scenario { is_tls, ..*scenario }.with_overrides(&args.overrides).context(scenario.name)
    };
    selected.into_iter().map(apply_overrides).collect()
}
