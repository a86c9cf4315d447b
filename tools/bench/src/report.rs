//! Prints results and the scenario list.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{HumanBytes, HumanCount};

use super::meter::Measurement;
use super::scenario::Scenario;

/// Above this share of a core, the generator may be the bottleneck.
const BUSY_GENERATOR_SHARE: f64 = 0.9;

/// A column's heading, and the function that formats its cells.
type Column = (&'static str, fn(&Measurement) -> Option<String>);

const COLUMNS: &[Column] = &[
    ("scenario", |result| Some(result.scenario.to_owned())),
    ("phase", |result| Some(result.phase.to_owned())),
    ("per second", |result| Some(format_count(result.per_second.round() as u64))),
    ("mean", |result| Some(format_duration(result.latency_us.as_ref()?.mean))),
    ("p50", |result| Some(format_duration(result.latency_us.as_ref()?.p50))),
    ("p99", |result| Some(format_duration(result.latency_us.as_ref()?.p99))),
    ("p99.9", |result| Some(format_duration(result.latency_us.as_ref()?.p999))),
    ("bystander p50", |result| Some(format_duration(result.bystander_latency_us.as_ref()?.p50))),
    ("bystander p99", |result| Some(format_duration(result.bystander_latency_us.as_ref()?.p99))),
    ("bystander max", |result| Some(format_duration(result.bystander_latency_us.as_ref()?.max))),
    ("CPU", |result| Some(format_percentage(result.broker_cpu_share?))),
    ("CPU each", |result| Some(format_duration(result.broker_cpu_ns_each? / 1e3))),
    ("memory", |result| Some(format_bytes(result.broker_memory_bytes?))),
    ("growth", |result| Some(format_bytes(result.broker_memory_growth_bytes?))),
    ("growth each", |result| Some(format_bytes(result.broker_memory_bytes_each? as i64))),
    ("peak memory", |result| Some(format_bytes(result.broker_peak_memory_bytes?))),
    ("generator", |result| Some(format_percentage(result.generator_cpu_share?))),
];

/// Prints the results, leaving out columns that would be empty.
pub fn print_table(results: &[Measurement]) -> Result<()> {
    let is_used = |(_, cell): &&Column| results.iter().any(|result| cell(result).is_some());
    let columns: Vec<&Column> = COLUMNS.iter().filter(is_used).collect();
    let row = |result| columns.iter().map(|(_, cell)| cell(result).unwrap_or_default()).collect();
    print_rows(columns.iter().map(|(heading, _)| *heading), results.iter().map(row))?;

    for result in results {
        if result.generator_cpu_share > Some(BUSY_GENERATOR_SHARE) {
            let Measurement { scenario, phase, .. } = result;
            writeln!(
                io::stdout(),
                "{scenario} ({phase}): the generator was busy, so the broker may be faster"
            )?;
        }
    }
    Ok(())
}

pub fn print_json(results: &[Measurement]) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(results)?)?)
}

pub fn print_catalog(scenarios: &[Scenario]) -> Result<()> {
    let row = |scenario: &Scenario| {
        let mut workload = scenario.workload;
        let (flow, count) = workload.parts_mut();
        let (flow, count) = (flow.copied(), count.copied());
        let parameters = [
            flow.map(|flow| flow.size as u64),
            flow.map(|flow| flow.window),
            flow.map(|flow| flow.batch.min(flow.window)),
            count,
        ];
        let parameters =
            parameters.map(|parameter| parameter.map(format_count).unwrap_or_default());
        [scenario.name, scenario.summary].map(String::from).into_iter().chain(parameters).collect()
    };
    print_rows(["scenario", "load", "size", "window", "batch", "count"], scenarios.iter().map(row))
}

/// Prints a table whose first two columns are text, and the rest right-aligned numbers.
fn print_rows(
    headings: impl IntoIterator<Item = &'static str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(headings).add_rows(rows);
    for column in table.column_iter_mut().skip(2) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    Ok(writeln!(io::stdout(), "{}", table.trim_fmt())?)
}

fn format_count(number: u64) -> String {
    HumanCount(number).to_string()
}

fn format_percentage(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

fn format_bytes(bytes: i64) -> String {
    let sign = if bytes < 0 { "-" } else { "" };
    format!("{sign}{}", HumanBytes(bytes.unsigned_abs()))
}

fn format_duration(microseconds: f64) -> String {
    match microseconds {
        ..1.0 => format!("{:.0} ns", microseconds * 1e3),
        ..1e3 => format!("{microseconds:.1} µs"),
        ..1e6 => format!("{:.2} ms", microseconds / 1e3),
        _ => format!("{:.2} s", microseconds / 1e6),
    }
}
