//! Metrics in Prometheus's text format, with the names of RabbitMQ's plugin where it has an
//! equivalent.

use std::fmt::{Display, Write};

use axum::http::header;
use trivium_broker::admin::{NodeStatus, QueueFigures, QueueView};
use trivium_broker::store::SyncTimes;
use trivium_broker::{Alarm, Counts, DiscardReason, Protocol};

use crate::context::{Reply, RequestContext};
use crate::error::Result;
use crate::protocols::get_protocol_info;
use crate::resources::cluster::NodeLoad;
use crate::resources::{nodes, parameters};
use crate::sampling::Totals;
use crate::{COMPATIBLE_VERSION, VERSION};

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A metric's name, help text and getter. A name that ends in `_total` denotes a counter.
type Metric<T> = (&'static str, &'static str, Getter<T>);
type Getter<T> = fn(&T) -> u64;

/// Each per-queue metric, with the getter of its sum over all queues.
#[rustfmt::skip]
const QUEUE_METRICS: &[(Metric<QueueFigures>, Getter<Totals>)] = &[
    (("rabbitmq_queue_messages", "Messages in queues", |stats| stats.messages()), |totals| totals.messages),
    (("rabbitmq_queue_messages_ready", "Messages ready for delivery", |stats| stats.ready), |totals| totals.ready),
    (("rabbitmq_queue_messages_unacked", "Messages delivered and unacknowledged", |stats| stats.unacked), |totals| totals.unacked),
    (("rabbitmq_queue_messages_ready_bytes", "Bytes of ready messages' bodies", |stats| stats.ready_bytes), |totals| totals.ready_bytes),
    (("rabbitmq_queue_consumers", "Consumers of queues", |stats| stats.consumers as u64), |totals| totals.consumers),
    (("trivium_queue_messages_delayed", "Messages delayed for a retry", |stats| stats.delayed), |totals| totals.delayed),
];

const PER_QUEUE_METRICS: &[Metric<QueueFigures>] = &[
    ("rabbitmq_queue_messages_published_total", "Messages enqueued", |stats| {
        stats.counts.published
    }),
    ("rabbitmq_queue_messages_delivered_total", "Messages delivered", |stats| {
        stats.counts.delivered
    }),
    ("rabbitmq_queue_messages_redelivered_total", "Messages redelivered", |stats| {
        stats.counts.redelivered
    }),
    ("rabbitmq_queue_messages_acked_total", "Messages acknowledged", |stats| stats.counts.acked),
];

const TOTAL_METRICS: &[Metric<Totals>] = &[
    ("rabbitmq_connections", "Open connections", |totals| totals.connections.iter().sum()),
    ("rabbitmq_channels", "Open channels", |totals| totals.channels),
    ("rabbitmq_consumers", "Consumers", |totals| totals.consumers),
    ("rabbitmq_queues", "Queues that this node serves", |totals| totals.queues_served),
    ("trivium_exchange_messages_held", "Messages delayed by exchanges", |totals| totals.held),
    (
        "rabbitmq_global_messages_unroutable_dropped_total",
        "Unroutable messages dropped",
        |totals| totals.discards[DiscardReason::Unroutable as usize],
    ),
];

const PROTOCOL_METRICS: &[Metric<Counts>] = &[
    ("rabbitmq_global_messages_received_total", "Messages published", |counts| counts.published),
    ("rabbitmq_global_messages_delivered_total", "Messages delivered", |counts| counts.delivered),
    ("rabbitmq_global_messages_redelivered_total", "Messages redelivered", |counts| {
        counts.redelivered
    }),
    ("rabbitmq_global_messages_acknowledged_total", "Messages acknowledged", |counts| counts.acked),
];

const NODE_METRICS: &[Metric<NodeStatus>] = &[
    ("rabbitmq_process_resident_memory_bytes", "Memory in use", |node| node.memory_bytes),
    (
        "rabbitmq_resident_memory_limit_bytes",
        "Memory limit above which publishers are blocked",
        |node| node.memory_limit_bytes,
    ),
    ("rabbitmq_disk_space_available_bytes", "Free disk space", |node| node.disk_free_bytes),
    (
        "rabbitmq_disk_space_available_limit_bytes",
        "Free disk space below which publishers are blocked",
        |node| node.disk_free_limit_bytes,
    ),
    ("trivium_message_cache_bytes", "Memory used by cached messages", |node| node.cached_bytes),
];

pub fn get_aggregated(context: &RequestContext) -> Result<Reply> {
    let (mut writer, totals) = render_common(context)?;
    for &((name, help, _), get_value) in QUEUE_METRICS {
        writer.write_single(name, help, get_value(&totals));
    }
    Reply::from_response(([(header::CONTENT_TYPE, CONTENT_TYPE)], writer.0))
}

/// Streams one metric, for all queues, per chunk.
pub fn get_per_object(context: &RequestContext) -> Result<Reply> {
    let mut common_metrics = Some(render_common(context)?.0);
    let mut queues = context.admin.queues(None)?;
    queues.retain(QueueView::is_served_here);
    let mut metrics = QUEUE_METRICS.iter().map(|(metric, _)| metric).chain(PER_QUEUE_METRICS);
    let chunks = move |_: &RequestContext| {
        let (&(name, help, get_value), mut writer) =
            (metrics.next()?, common_metrics.take().unwrap_or_default());
        writer.write_family_header(name, help);
        for queue in &queues {
            let labels = [("vhost", queue.vhost()), ("queue", queue.name())];
            writer.write_sample(name, &labels, get_value(&queue.figures()));
        }
        Some(writer.0.into_bytes())
    };
    Ok(Reply::Chunked(CONTENT_TYPE, Box::new(chunks)))
}

fn render_common(context: &RequestContext) -> Result<(MetricsWriter, Totals)> {
    let node = context.admin.node()?;
    let (mut writer, totals) =
        (MetricsWriter::default(), Totals::from_node(&context.admin, &context.shared.sampler));
    describe_node(context, &node, &mut writer);
    describe_cluster(context, &mut writer);
    describe_syncs(&node.syncs, &mut writer);
    for &(name, help, get_value) in TOTAL_METRICS {
        writer.write_single(name, help, get_value(&totals));
    }
    let label = |protocol| [("protocol", get_protocol_info(protocol).metric_label)];
    for &(name, help, get_value) in PROTOCOL_METRICS {
        writer.write_samples(
            name,
            help,
            Protocol::ALL
                .map(|protocol| (label(protocol), get_value(&totals.counts[protocol as usize]))),
        );
    }
    let connections =
        Protocol::ALL.map(|protocol| (label(protocol), totals.connections[protocol as usize]));
    writer.write_samples("trivium_connections", "Open connections by protocol", connections);
    let discards = DiscardReason::ALL
        .map(|reason| ([("reason", reason.name())], totals.discards[reason as usize]));
    writer.write_samples(
        "trivium_messages_discarded_total",
        "Messages dropped undelivered",
        discards,
    );
    Ok((writer, totals))
}

fn describe_node(context: &RequestContext, node: &NodeStatus, writer: &mut MetricsWriter) {
    let cluster = parameters::read_cluster_name(context);
    let identity = [("rabbitmq_node", context.node_name()), ("rabbitmq_cluster", &cluster)];
    writer.write_samples("rabbitmq_identity_info", "The node and its cluster", [(identity, 1)]);
    let versions = [("rabbitmq_version", COMPATIBLE_VERSION), ("trivium_version", VERSION)];
    writer.write_samples("rabbitmq_build_info", "Versions", [(versions, 1)]);
    let uptime_ms = context.admin.broker().now().0.saturating_sub(node.started_at.0);
    writer.write_single("rabbitmq_erlang_uptime_seconds", "Uptime", uptime_ms / 1000);
    for &(name, help, get_value) in NODE_METRICS {
        writer.write_single(name, help, get_value(node));
    }
    for (name, alarm) in [
        ("rabbitmq_alarms_memory_used_watermark", Alarm::Memory),
        ("rabbitmq_alarms_free_disk_space_watermark", Alarm::Disk),
    ] {
        writer.write_single(
            name,
            "1 while the alarm is on",
            context.admin.alarms().contains(&alarm).into(),
        );
    }
    for (name, help, value) in [
        ("rabbitmq_process_open_fds", "Open file descriptors", nodes::count_open_fds()),
        ("rabbitmq_process_max_fds", "File descriptor limit", nodes::get_fd_limit()),
    ] {
        if let Some(value) = value {
            writer.write_single(name, help, value);
        }
    }
}

fn describe_cluster(context: &RequestContext, writer: &mut MetricsWriter) {
    let Some(cluster) = context.cluster() else { return };
    let local_node =
        cluster.nodes.iter().find(|node| Some(node.id) == context.admin.broker().node_id());
    let load =
        local_node.map(|local_node| NodeLoad::compute(cluster, local_node)).unwrap_or_default();
    let down_count = context.peers().filter(|node| !node.is_running).count();
    let node_count = context.peers().count() + 1;
    let leaderless = cluster.groups.iter().filter(|group| group.leader.is_none()).count();
    for (name, help, value) in [
        ("trivium_cluster_nodes", "Nodes of the cluster", node_count),
        (
            "trivium_cluster_nodes_up",
            "Reachable nodes, including this one",
            node_count - down_count,
        ),
        ("rabbitmq_unreachable_cluster_peers_count", "Unreachable nodes", down_count),
        (
            "trivium_cluster_has_majority",
            "1 while this node reaches a quorum",
            cluster.has_majority.into(),
        ),
        ("trivium_cluster_shards_led", "Shards that this node leads", load.shards_led),
        ("trivium_cluster_shards_held", "Shards with a replica on this node", load.replica_count),
        ("trivium_cluster_shards_leaderless", "Shards with no known leader", leaderless),
    ] {
        writer.write_single(name, help, value as u64);
    }
    if let Some(lag) = load.lag {
        writer.write_single(
            "trivium_cluster_replica_lag_entries",
            "Maximum lag of this node's replicas",
            lag,
        );
    }
}

fn describe_syncs(syncs: &SyncTimes, writer: &mut MetricsWriter) {
    let name = "trivium_sync_duration_seconds";
    writer.write_header(name, "Duration of log syncs", "histogram");
    let bounds = SyncTimes::BOUNDS_US.iter().map(|&micros| (micros as f64 / 1e6).to_string());
    let mut count = 0;
    for (bound, bucket_count) in bounds.chain(["+Inf".into()]).zip(syncs.counts) {
        count += bucket_count;
        writer.write_sample(format_args!("{name}_bucket"), &[("le", &bound)], count);
    }
    writer.write_sample(format_args!("{name}_sum"), &[], syncs.total.as_secs_f64());
    writer.write_sample(format_args!("{name}_count"), &[], count);
}

/// Ignores write errors, since writing to a `String` cannot fail.
#[derive(Default)]
struct MetricsWriter(String);

impl MetricsWriter {
    fn write_single(&mut self, name: &str, help: &str, value: u64) {
        self.write_samples(name, help, [([], value)]);
    }

    fn write_samples<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = ([(&'a str, &'a str); N], u64)>,
    ) {
        self.write_family_header(name, help);
        samples.into_iter().for_each(|(labels, value)| self.write_sample(name, &labels, value));
    }

    fn write_family_header(&mut self, name: &str, help: &str) {
        self.write_header(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
    }

    fn write_header(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn write_sample(&mut self, name: impl Display, labels: &[(&str, &str)], value: impl Display) {
        let _ = write!(self.0, "{name}");
        for (index, (label, text)) in labels.iter().enumerate() {
            let _ = write!(self.0, "{}{label}=\"", if index == 0 { '{' } else { ',' });
            for character in text.chars() {
                match character {
                    '\\' | '"' | '\n' => self.0.extend(character.escape_default()),
                    _ => self.0.push(character),
                }
            }
            self.0.push('"');
        }
        let _ = writeln!(self.0, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}
