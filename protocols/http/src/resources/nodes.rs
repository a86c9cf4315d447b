//! Nodes: their resources, their limits, and stopping them.

use std::net::SocketAddr;

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};
use trivium_broker::admin::{ClusterNode, ClusterStatus, NodeStatus};
use trivium_broker::{Alarm, Tag};

use super::overview::list_exchange_types;
use super::{cluster, health, memory};
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json_writer::{Columns, JsonObjectWriter};
use crate::list::Row;
use crate::peers::NodeReport;
use crate::routes::Handler;
use crate::sampling::{TimeSeries, Totals};
use crate::{COMPATIBLE_VERSION, VERSION};

pub fn list_nodes(context: &RequestContext) -> Result<Reply> {
    let local_node = context.admin.node()?;
    match context.cluster() {
        Some(cluster) => context.reply_with_list(describe_nodes(
            context,
            cluster,
            &Vec::from_iter(&cluster.nodes),
        )?),
        None => context.reply_with_list([local_node]),
    }
}

pub fn get_node(context: &RequestContext) -> Result<Reply> {
    let (local_node, name) = (context.admin.node()?, context.get_segment("node"));
    match context.cluster() {
        Some(cluster) => {
            let node = cluster::find_node(cluster, name).ok_or_else(ApiError::not_found)?;
            context.reply_with_row(describe_nodes(context, cluster, &[node])?.remove(0))
        }
        None if name == context.node_name() => context.reply_with_row(local_node),
        None => Err(ApiError::not_found()),
    }
}

/// Merges each node's own description, if it responds, with this node's view of it.
fn describe_nodes(
    context: &RequestContext,
    cluster: &ClusterStatus,
    nodes: &[&ClusterNode],
) -> Result<Vec<Json>> {
    let is_local = |node: &ClusterNode| Some(node.id) == context.admin.broker().node_id();
    let mut descriptions = context.gather_reports_from(
        context.peers().filter(|peer| nodes.iter().any(|node| node.id == peer.id)),
    );
    if let Some(local_node) = nodes.iter().find(|node| is_local(node)) {
        descriptions.push((local_node, NodeDescription::collect(context)?));
    }
    let describe = |node: &&ClusterNode| {
        let description = descriptions.iter().find(|(other, _)| other.id == node.id);
        let description =
            description.and_then(|(_, NodeDescription(text))| serde_json::from_slice(text).ok());
        let mut fields: Map<_, _> = description.unwrap_or_default();
        let known = cluster::describe_node(context, cluster, node);
        fields.extend(known.as_object().cloned().unwrap_or_default());
        Json::Object(fields)
    };
    Ok(nodes.iter().map(describe).collect())
}

/// A node's description of itself, as JSON.
#[derive(Serialize, Deserialize)]
pub struct NodeDescription(Vec<u8>);

impl NodeReport for NodeDescription {
    const REPORT_NAME: &'static str = "node";

    fn collect(context: &RequestContext) -> Result<Self> {
        let (node, mut text) = (context.admin.node()?, Vec::new());
        JsonObjectWriter::write(&mut text, &Columns::default(), |out| {
            node.describe(context, out);
            out.put("has_majority", context.has_majority());
        });
        Ok(Self(text))
    }
}

/// Runs the in-service check on the node in the path.
pub fn check_health(context: &RequestContext) -> Result<Reply> {
    run_on_node(context, health::check_in_service)
}

pub fn set_limits(context: &RequestContext) -> Result<Reply> {
    run_as_administrator(context, set_local_limits)
}

pub fn stop_node(context: &RequestContext) -> Result<Reply> {
    run_as_administrator(context, |context| {
        tracing::info!(user = context.admin.user().name(), "shutdown requested");
        context.admin.broker().begin_stop();
        context.shared.server.stopping.cancel();
        Reply::no_content()
    })
}

/// Runs `handler` on the node in the path, if the user is an administrator.
fn run_as_administrator(context: &RequestContext, handler: Handler) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    run_on_node(context, handler)
}

/// Runs `handler` on the node in the path.
pub fn run_on_node(context: &RequestContext, handler: Handler) -> Result<Reply> {
    if context.get_segment("node") == context.node_name() {
        return handler(context);
    }
    let node = context
        .cluster()
        .and_then(|cluster| cluster::find_node(cluster, context.get_segment("node")));
    context.relay(node.ok_or_else(ApiError::not_found)?)
}

fn set_local_limits(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Limits {
        memory_fraction: Option<f64>,
        memory_bytes: Option<u64>,
        disk_free_bytes: Option<u64>,
    }
    let (node, limits): (_, Limits) = (context.admin.node()?, context.parse_body()?);
    let memory_bytes = match (limits.memory_fraction, limits.memory_bytes) {
        (None, bytes) => bytes,
        (Some(fraction @ 0.0..=1.0), None) => {
            Some((node.machine_memory_bytes as f64 * fraction) as u64)
        }
        (Some(fraction), None) => {
            return Err(ApiError::bad_request(format_args!(
                "give a memory_fraction from 0 to 1, not {fraction}"
            )));
        }
        (Some(_), Some(_)) => {
            return Err(ApiError::bad_request("give a memory_fraction or memory_bytes, not both"));
        }
    };
    for (alarm, bytes) in [(Alarm::Memory, memory_bytes), (Alarm::Disk, limits.disk_free_bytes)] {
        bytes.map(|bytes| context.admin.set_limit(alarm, bytes)).transpose()?;
    }
    Reply::no_content()
}

impl Row for NodeStatus {
    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let alarms = context.admin.alarms();
        out.put("name", context.node_name());
        out.put("type", "disc");
        out.put("running", true);
        out.put("being_drained", false);
        out.put("partitions", json!([]));
        out.put("os_pid", std::process::id().to_string());
        out.put("uptime", context.admin.broker().now().0.saturating_sub(self.started_at.0));
        out.put_with("processors", || std::thread::available_parallelism().ok());
        out.put("rabbitmq_version", COMPATIBLE_VERSION);
        out.put("trivium_version", VERSION);
        out.put("db_dir", context.shared.server.data_dir.to_string_lossy());
        out.put("mem_limit", self.memory_limit_bytes);
        out.put("mem_alarm", alarms.contains(&Alarm::Memory));
        out.put("mem_calculation_strategy", "rss");
        out.put("disk_free_limit", self.disk_free_limit_bytes);
        out.put("disk_free_alarm", alarms.contains(&Alarm::Disk));
        out.put_with("fd_used", count_open_fds);
        out.put("fd_total", get_fd_limit());
        out.put("rates_mode", "basic");
        out.put("exchange_types", list_exchange_types(context));
        out.put("enabled_plugins", json!([]));
        out.put_with("contexts", || {
            HealthReport::collect(context)
                .ok()
                .map(|report| Json::from_iter(report.list_contexts()))
        });
        if context.is_flag_set("memory") {
            out.put_with("memory", || memory::describe_bytes(context).ok());
        }
        // These fields are specific to Erlang, but typed clients require them.
        for name in ["proc_used", "proc_total", "run_queue"] {
            out.put(name, 0);
        }
        let current_totals = Totals {
            memory_bytes: self.memory_bytes,
            disk_free_bytes: self.disk_free_bytes,
            ..Totals::default()
        };
        let samples = context.shared.sampler.get_node_samples(&context.admin);
        describe_resources(
            &TimeSeries {
                context,
                get_current_totals: &|| current_totals,
                samples,
                remote_histories: &[],
            },
            out,
        );
    }
}

pub fn describe_resources(series: &TimeSeries, out: &mut JsonObjectWriter) {
    series.write_gauge(out, "node_stats", "mem_used", |totals| totals.memory_bytes);
    series.write_gauge(out, "node_stats", "disk_free", |totals| totals.disk_free_bytes);
}

/// A node's active alarms and its listeners.
#[derive(Serialize, Deserialize)]
pub struct HealthReport {
    node: String,
    alarms: Vec<String>,
    listeners: Vec<(String, SocketAddr)>,
}

impl NodeReport for HealthReport {
    const REPORT_NAME: &'static str = "notices";

    fn collect(context: &RequestContext) -> Result<Self> {
        let resource = |alarm| if alarm == Alarm::Memory { "memory" } else { "disk" }.into();
        let listeners = context.shared.server.listeners.iter();
        Ok(Self {
            node: context.node_name().into(),
            alarms: context.admin.alarms().into_iter().map(resource).collect(),
            listeners: listeners.map(|&(protocol, address)| (protocol.into(), address)).collect(),
        })
    }
}

impl HealthReport {
    pub fn gather_all(context: &RequestContext) -> Result<Vec<Self>> {
        let others = context.gather_reports().into_iter().map(|(_, report)| report);
        Ok([Self::collect(context)?].into_iter().chain(others).collect())
    }

    pub fn list_alarms(&self) -> impl Iterator<Item = Json> {
        self.alarms.iter().map(|resource| json!({"node": self.node, "resource": resource}))
    }

    /// Lists the HTTP and WebSocket listeners. RabbitMQ reports their ports as strings.
    pub fn list_contexts(&self) -> impl Iterator<Item = Json> {
        let web_listeners =
            self.listeners.iter().filter(|(protocol, _)| protocol.starts_with("http"));
        web_listeners.map(|(protocol, address)| {
            json!({
                "node": self.node,
                "description": protocol,
                "path": "/",
                "ip": address.ip(),
                "port": address.port().to_string(),
            })
        })
    }

    pub fn list_listeners(&self) -> impl Iterator<Item = Json> {
        self.listeners.iter().map(|(protocol, address)| {
            json!({
                "node": self.node,
                "protocol": protocol,
                "ip_address": address.ip(),
                "port": address.port(),
                "tls": protocol.contains("ssl") || protocol.starts_with("https"),
            })
        })
    }
}

pub fn count_open_fds() -> Option<u64> {
    std::fs::read_dir("/dev/fd").ok().map(|entries| entries.count() as u64)
}

pub fn get_fd_limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}
