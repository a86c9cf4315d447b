//! Queue rows, with the statistics from the node that serves each queue and the consumers of all
//! nodes.

use std::borrow::Cow;
use std::net::SocketAddr;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use trivium_broker::admin::{ClusterNode, ConsumerView, QueueFigures, QueueView};

use super::connections::{describe_address, describe_peer};
use super::queues::{find_queue, get_type_name, has_single_active_consumer};
use super::{cluster, policies};
use crate::context::RequestContext;
use crate::error::Result;
use crate::json::table_to_json;
use crate::json_writer::{Columns, JsonObjectWriter};
use crate::list::Row;
use crate::peers::NodeReport;
use crate::sampling::{SeriesKey, describe_counts};

const HEAD_TIMESTAMP: &str = "head_message_timestamp";

/// A node's reports on the path's queues, by queue id. Idle queues are omitted.
#[derive(Serialize, Deserialize)]
pub struct QueueReports(Vec<(u64, QueueReport)>);

#[derive(Default, Serialize, Deserialize)]
struct QueueReport {
    /// From the node that serves the queue. The rates are `None` if all are zero.
    stats: Option<(QueueFigures, Option<[f64; 6]>)>,
    /// `owner` and the consumer tags come from the nodes that those clients are connected to.
    owner: Option<(String, SocketAddr)>,
    exclusive_tag: Option<String>,
    active_tag: Option<String>,
    /// Each consumer as JSON, if the path names the queue.
    consumers: Vec<Vec<u8>>,
    /// From the node that serves the queue.
    head: QueueHead,
}

/// The state of the front of a queue.
#[derive(Default, Serialize, Deserialize)]
struct QueueHead {
    timestamp: Option<u64>,
    has_consumer_capacity: bool,
}

impl NodeReport for QueueReports {
    const REPORT_NAME: &'static str = "queues";

    fn collect(context: &RequestContext) -> Result<Self> {
        let queues = match context.find_segment("queue") {
            Some(_) => vec![find_queue(context)?],
            None => context.admin.queues(context.find_segment("vhost"))?,
        };
        Ok(Self(
            queues
                .iter()
                .filter_map(|queue| Some((queue.id(), QueueReport::from_queue(context, queue)?)))
                .collect(),
        ))
    }
}

impl QueueReport {
    fn from_queue(context: &RequestContext, queue: &QueueView) -> Option<Self> {
        let rates = Some(context.rates.get_rates(SeriesKey::from_id(queue.id())))
            .filter(|rates| *rates != [0.0; 6]);
        let stats = queue.is_served_here().then(|| (queue.figures(), rates));
        let owner = queue.owner().and_then(|owner| context.find_connection(owner));
        let consumers = queue.consumers();
        let described =
            consumers.iter().filter(|_| context.find_segment("queue").is_some()).map(|consumer| {
                let mut text = Vec::new();
                JsonObjectWriter::write(&mut text, &Columns::default(), |out| {
                    consumer.describe(context, out)
                });
                text
            });
        let report = Self {
            stats: stats.filter(|stats| *stats != Default::default()),
            owner: owner.map(|owner| (owner.name(), owner.address())),
            exclusive_tag: find_exclusive_tag(&consumers),
            active_tag: find_active_tag(&consumers),
            consumers: described.collect(),
            head: QueueHead {
                timestamp: (queue.is_served_here() && needs_head_timestamp(context))
                    .then(|| queue.read_head_timestamp())
                    .flatten(),
                has_consumer_capacity: queue.is_served_here() && queue.has_consumer_capacity(),
            },
        };
        (report.stats.is_some() || owner.is_some() || !consumers.is_empty()).then_some(report)
    }

    fn merge(&mut self, mut other: Self) {
        self.stats = self.stats.or(other.stats);
        self.owner = self.owner.take().or(other.owner);
        self.exclusive_tag = self.exclusive_tag.take().or(other.exclusive_tag);
        self.active_tag = self.active_tag.take().or(other.active_tag);
        self.head.timestamp = self.head.timestamp.or(other.head.timestamp);
        self.head.has_consumer_capacity |= other.head.has_consumer_capacity;
        self.consumers.append(&mut other.consumers);
    }
}

/// Reading the head timestamp may need disk I/O, so it is skipped unless the request's columns or
/// sort order use it.
fn needs_head_timestamp(context: &RequestContext) -> bool {
    context.columns.has_matching(|name| name == HEAD_TIMESTAMP)
        || context.get_query_param("sort") == Some(HEAD_TIMESTAMP)
}

fn find_exclusive_tag(consumers: &[ConsumerView]) -> Option<String> {
    consumers.iter().find(|consumer| consumer.is_exclusive).map(|consumer| consumer.tag.clone())
}

fn find_active_tag(consumers: &[ConsumerView]) -> Option<String> {
    consumers
        .iter()
        .find(|consumer| consumer.is_active && has_single_active_consumer(&consumer.queue))
        .map(|consumer| consumer.tag.clone())
}

/// The merged reports of all other nodes, by queue id.
pub struct RemoteQueueStats(HashMap<u64, Box<QueueReport>>);

impl RemoteQueueStats {
    pub fn gather(context: &RequestContext) -> Self {
        let mut by_queue = HashMap::<_, Box<QueueReport>>::default();
        for (id, report) in
            context.gather_reports().into_iter().flat_map(|(_, QueueReports(reports))| reports)
        {
            by_queue.entry(id).or_default().merge(report);
        }
        Self(by_queue)
    }

    pub fn take_row(&mut self, queue: QueueView) -> QueueRow {
        QueueRow { report: self.0.remove(&queue.id()), queue }
    }

    pub fn get_stats(&self, context: &RequestContext, queue: &QueueView) -> QueueFigures {
        get_stats_and_rates(context, queue, self.0.get(&queue.id()).map(Box::as_ref)).0
    }
}

/// Returns the node that served `queue` when the request began. A node that has become leader since
/// was queried too early, so its missing report does not mean that the queue is empty.
fn find_serving_node<'a>(
    context: &'a RequestContext,
    queue: &QueueView,
) -> Option<&'a ClusterNode> {
    let (cluster, location) = (context.cluster()?, queue.node()?);
    match location.shard.filter(|_| !location.is_here) {
        Some(shard) => cluster::find_node(cluster, cluster.groups[shard.index()].leader.as_ref()?),
        None => cluster.nodes.iter().find(|node| Some(node.id) == location.node),
    }
}

/// Whether no node has responded for `queue`.
fn is_down(context: &RequestContext, queue: &QueueView) -> bool {
    let has_responded = |node: &ClusterNode| {
        node.name != context.node_name() && !context.missing_nodes.lock().contains(&node.name)
    };
    !queue.is_served_here() && !find_serving_node(context, queue).is_some_and(has_responded)
}

/// For a queue that is down, falls back to this node's replica.
fn get_stats_and_rates(
    context: &RequestContext,
    queue: &QueueView,
    report: Option<&QueueReport>,
) -> (QueueFigures, [f64; 6]) {
    match report.and_then(|report| report.stats) {
        Some((stats, rates)) => (stats, rates.unwrap_or_default()),
        None if queue.is_served_here() || is_down(context, queue) => {
            (queue.figures(), context.rates.get_rates(SeriesKey::from_id(queue.id())))
        }
        None => Default::default(),
    }
}

pub struct QueueRow {
    queue: QueueView,
    report: Option<Box<QueueReport>>,
}

impl QueueRow {
    pub fn describe_consumers(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let local =
            self.queue.consumers().into_iter().map(|consumer| Box::new(consumer) as Box<dyn Row>);
        let remote = self.report.iter().flat_map(|report| &report.consumers);
        let remote = remote.flat_map(|text| serde_json::from_slice::<Json>(text));
        let consumers = Vec::from_iter(local.chain(remote.map(|consumer| Box::new(consumer) as _)));
        out.put_array("consumer_details", &consumers, |consumer, out| {
            consumer.describe(context, out)
        });
    }

    fn describe_location(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let storage_error = self.queue.get_storage_error();
        let state = if storage_error.is_some() { "quarantined" } else { "running" };
        out.put_optional("problem", storage_error);
        let (Some(cluster), Some(location)) = (context.cluster(), self.queue.node()) else {
            if self.queue.options().is_quorum() {
                out.put("leader", context.node_name());
                out.put("members", [context.node_name()]);
                out.put("online", [context.node_name()]);
            }
            out.put("node", context.node_name());
            return out.put("state", state);
        };
        let serving_node = find_serving_node(context, &self.queue).map(|node| &node.name);
        // Typed clients require a name.
        out.put("node", serving_node.map_or("", String::as_str));
        out.put_with("state", || if is_down(context, &self.queue) { "down" } else { state });
        let Some(shard) = location.shard else { return };
        let members = || cluster.groups[shard.index()].replicas.iter().map(|(name, _)| name);
        out.put("shard", shard.index());
        out.put_optional("leader", serving_node);
        out.put_with("members", || Vec::from_iter(members()));
        out.put_with("online", || {
            Vec::from_iter(members().filter(|name| cluster::is_running(cluster, name)))
        });
    }

    fn describe_stats(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let (stats, rates) = get_stats_and_rates(context, &self.queue, self.report.as_deref());
        let [.., ready, unacked] = rates;
        out.put_with_rate("messages", stats.messages(), ready + unacked);
        out.put_with_rate("messages_ready", stats.ready, ready);
        out.put_with_rate("messages_unacknowledged", stats.unacked, unacked);
        out.put("messages_delayed", stats.delayed);
        out.put("message_bytes_ready", stats.ready_bytes);
        out.put("message_bytes_unacknowledged", stats.unacked_bytes);
        let bytes = stats.ready_bytes + stats.unacked_bytes + stats.delayed_bytes;
        out.put("message_bytes", bytes);
        out.put("consumers", stats.consumers);
        out.put("memory", stats.memory_bytes);
        out.put("messages_dlx", stats.dying);
        let (queue, report) = (&self.queue, self.report.as_deref());
        out.put_with(HEAD_TIMESTAMP, || match queue.is_served_here() {
            true => queue.read_head_timestamp(),
            false => report?.head.timestamp,
        });
        let has_capacity = || match queue.is_served_here() {
            true => queue.has_consumer_capacity(),
            false => report.is_some_and(|report| report.head.has_consumer_capacity),
        };
        for name in ["consumer_capacity", "consumer_utilisation"] {
            out.put_with(name, || f64::from(u8::from(has_capacity())));
        }
        describe_counts(stats.counts, || rates, out);
    }
}

impl Row for QueueRow {
    fn vhost(&self) -> &str {
        self.queue.vhost()
    }

    fn name(&self) -> Cow<'_, str> {
        self.queue.name().into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let (queue, report) = (&self.queue, self.report.as_deref());
        let options = queue.options();
        out.put("name", queue.name());
        out.put("vhost", queue.vhost());
        out.put_with("type", || get_type_name(options.is_quorum()));
        out.put("durable", options.durable);
        out.put("auto_delete", options.auto_delete);
        out.put("exclusive", options.exclusive);
        out.put("arguments", table_to_json(options.arguments.as_table()));
        out.put_optional("delivery_limit", queue.get_delivery_limit());
        self.describe_location(context, out);
        policies::describe_applied(|| queue.policies(), out);
        self.describe_stats(context, out);
        out.put_with("exclusive_consumer_tag", || {
            find_exclusive_tag(&queue.consumers()).or_else(|| report?.exclusive_tag.clone())
        });
        out.put_with("single_active_consumer_tag", || {
            find_active_tag(&queue.consumers()).or_else(|| report?.active_tag.clone())
        });
        if let Some(owner) = queue.owner() {
            out.put_object("owner_pid_details", |out| {
                match report.and_then(|report| report.owner.as_ref()) {
                    Some((name, address)) => describe_address(|| name.clone(), *address, out),
                    None => {
                        if let Some(connection) = context.find_connection(owner) {
                            describe_peer(connection, out);
                        }
                    }
                }
            });
        }
    }
}
