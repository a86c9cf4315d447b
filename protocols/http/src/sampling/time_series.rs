//! Totals as JSON, each with its rate and, on request, its recent samples.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trivium_broker::{Counts, Protocol, Timestamp};

use super::{Totals, round_rate};
use crate::context::RequestContext;
use crate::error::Result;
use crate::json_writer::JsonObjectWriter;
use crate::peers::NodeReport;

type Sample = (Timestamp, Totals);

/// Another node's totals.
#[derive(Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    pub samples: Vec<Sample>,
    pub now: Sample,
}

impl NodeReport for History {
    const REPORT_NAME: &'static str = "totals";

    fn collect(context: &RequestContext) -> Result<Self> {
        let RequestContext { admin, shared, query, .. } = context;
        let mut samples = shared.sampler.get_node_samples(admin);
        if !query.keys().any(|name| name.ends_with("_age")) {
            samples.drain(..samples.len().saturating_sub(2));
        }
        Ok(Self { samples, now: (admin.broker().now(), Totals::from_node(admin, &shared.sampler)) })
    }
}

impl History {
    /// Returns a value as it was `age_ms` ago. Nodes sample at different times and their clocks may
    /// differ, so it is interpolated linearly between the two nearest samples.
    fn interpolate(&self, age_ms: u64, get_value: &dyn Fn(&Totals) -> u64) -> u64 {
        let time = self.now.0.0.saturating_sub(age_ms);
        let next_index = self.samples.partition_point(|(sample_time, _)| sample_time.0 <= time);
        let (end, after) = self.samples.get(next_index).unwrap_or(&self.now);
        let Some((start, before)) = self.samples[..next_index].last() else {
            return get_value(after);
        };
        let fraction = (time - start.0) as f64 / end.0.saturating_sub(start.0).max(1) as f64;
        (get_value(before) as f64 + (get_value(after) as f64 - get_value(before) as f64) * fraction)
            .round() as u64
    }
}

pub struct TimeSeries<'a> {
    pub context: &'a RequestContext,
    /// Called only if a total is requested, since it scans every queue.
    pub get_current_totals: &'a dyn Fn() -> Totals,
    /// Oldest first.
    pub samples: Vec<Sample>,
    /// The other nodes' totals, which are added to this node's.
    pub remote_histories: &'a [History],
}

impl TimeSeries<'_> {
    /// Returns the current value, summed over all nodes.
    pub fn sum(&self, get_value: impl Fn(&Totals) -> u64) -> u64 {
        get_value(&(self.get_current_totals)())
            + self.remote_histories.iter().map(|other| get_value(&other.now.1)).sum::<u64>()
    }

    /// Writes a gauge. The query parameter `{group}_age` requests its samples.
    pub fn write_gauge(
        &self,
        out: &mut JsonObjectWriter,
        group: &str,
        name: &str,
        get_value: impl Fn(&Totals) -> u64,
    ) {
        self.write_series(out, (group, name), f64::MIN, &get_value);
    }

    /// Writes a counter, which decreases only when the user loses access to a vhost.
    pub fn write_counter(
        &self,
        out: &mut JsonObjectWriter,
        name: &str,
        get_value: impl Fn(&Totals) -> u64,
    ) {
        self.write_series(out, ("msg_rates", name), 0.0, &get_value);
    }

    pub fn write_message_stats(&self, out: &mut JsonObjectWriter, protocol: Option<Protocol>) {
        let mut count = |name, get_value: fn(Counts) -> u64| {
            self.write_counter(out, name, |totals| get_value(totals.get_counts(protocol)));
        };
        count("publish", |counts| counts.published);
        count("deliver", |counts| counts.delivered);
        count("deliver_get", |counts| counts.delivered);
        count("redeliver", |counts| counts.redelivered);
        count("ack", |counts| counts.acked);
    }

    pub fn write_queue_lengths(&self, out: &mut JsonObjectWriter) {
        self.write_gauge(out, "lengths", "messages", |totals| totals.messages);
        self.write_gauge(out, "lengths", "messages_ready", |totals| totals.ready);
        self.write_gauge(out, "lengths", "messages_unacknowledged", |totals| totals.unacked);
        self.write_gauge(out, "lengths", "messages_delayed", |totals| totals.delayed);
        self.write_gauge(out, "lengths", "messages_held", |totals| totals.held);
    }

    fn write_series(
        &self,
        out: &mut JsonObjectWriter,
        (group, name): (&str, &str),
        rate_min: f64,
        get_value: &dyn Fn(&Totals) -> u64,
    ) {
        let rate = |(end, newer): (Timestamp, u64), (start, older): (Timestamp, u64)| {
            let elapsed_ms = end.0.checked_sub(start.0).filter(|&elapsed_ms| elapsed_ms > 0);
            elapsed_ms.map_or(0.0, |elapsed_ms| {
                ((newer as f64 - older as f64) * 1000.0 / elapsed_ms as f64).max(rate_min)
            })
        };
        out.put_with(name, || self.sum(get_value));
        out.put_details(name, |out| {
            let nodes = self.remote_histories.iter().map(|other| &other.samples).chain([&self.samples]);
            let latest = nodes.filter_map(|samples| samples.last_chunk());
            let rates = latest.map(|[a, b]| rate((b.0, get_value(&b.1)), (a.0, get_value(&a.1))));
            out.put("rate", round_rate(rates.fold(0.0, |sum, rate| sum + rate)));
            let now = self.context.admin.broker().now();
            let selected = Vec::from_iter(self.select_samples(group).into_iter().map(|(time, totals)| {
                let remote_values = self.remote_histories.iter().map(|history| history.interpolate(now.0.saturating_sub(time.0), get_value));
                (*time, get_value(totals) + remote_values.sum::<u64>())
            }));
            if let (Some(&newest), Some(&oldest)) = (selected.first(), selected.last()) {
                let sum: f64 = selected.iter().map(|&(_, sample)| sample as f64).sum();
                out.put("avg", round_rate(sum / selected.len() as f64));
                out.put("avg_rate", round_rate(rate(newest, oldest)));
                let samples =
                    selected.iter().map(|&(time, sample)| json!({"sample": sample, "timestamp": self.context.admin.broker().to_wall_time(time).0}));
                out.put_with("samples", || Vec::from_iter(samples));
            }
        });
    }

    /// Returns the first sample of every `{group}_incr` seconds within `{group}_age`, newest first.
    fn select_samples(&self, group: &str) -> Vec<&Sample> {
        let parse_millis = |name| {
            let seconds: u64 =
                self.context.parse_query_number(&format!("{group}_{name}")).ok()??;
            Some(seconds.saturating_mul(1000))
        };
        let (Some(age_ms), Some((newest, _))) = (parse_millis("age"), self.samples.last()) else {
            return Vec::new();
        };
        let step_ms = parse_millis("incr").unwrap_or_default().max(1);
        let mut selected = Vec::from_iter(&self.samples);
        selected.dedup_by_key(|(time, _)| time.0 / step_ms);
        selected.retain(|(time, _)| newest.0.saturating_sub(time.0) <= age_ms);
        selected.reverse();
        selected
    }
}
