//! A node's memory, in the categories of RabbitMQ's breakdown.

use serde_json::{Map, Value as Json, json};

use super::nodes;
use crate::context::{Reply, RequestContext};
use crate::error::Result;

/// Typed clients require these. Trivium has no such category, or counts it in `other_system`.
const UNUSED_CATEGORIES: &[&str] = &[
    "allocated_unused",
    "atom",
    "binary",
    "code",
    "connection_channels",
    "connection_other",
    "connection_readers",
    "connection_writers",
    "metadata_store",
    "metadata_store_ets",
    "metrics",
    "mgmt_db",
    "mnesia",
    "msg_index",
    "other_ets",
    "other_proc",
    "plugins",
    "quorum_ets",
    "quorum_queue_dlx_procs",
    "reserved_unallocated",
    "stream_queue_coordinator_procs",
    "stream_queue_procs",
    "stream_queue_replica_reader_procs",
];

pub fn get_bytes(context: &RequestContext) -> Result<Reply> {
    context.admin.node()?;
    nodes::run_on_node(context, |context| Reply::json(json!({"memory": describe_bytes(context)?})))
}

pub fn get_percentages(context: &RequestContext) -> Result<Reply> {
    context.admin.node()?;
    nodes::run_on_node(context, |context| {
        let (total_bytes, categories) = measure_categories(context)?;
        let to_percentage = |bytes: u64| json!((bytes * 100).div_ceil(total_bytes.max(1)));
        let fields = categories.into_iter().chain([("total", total_bytes)]);
        let memory = Json::from_iter(fields.map(|(name, bytes)| (name, to_percentage(bytes))));
        Reply::json(json!({"memory": memory}))
    })
}

/// Returns this node's memory breakdown, in bytes.
pub fn describe_bytes(context: &RequestContext) -> Result<Json> {
    let (total_bytes, categories) = measure_categories(context)?;
    let mut memory =
        Map::from_iter(categories.into_iter().map(|(name, bytes)| (name.into(), bytes.into())));
    memory.insert("strategy".into(), "rss".into());
    let totals = ["erlang", "allocated", "rss"].map(|name| (name, total_bytes));
    memory.insert("total".into(), Json::from_iter(totals));
    Ok(memory.into())
}

/// Returns the process's resident bytes, and the bytes of each category.
fn measure_categories(context: &RequestContext) -> Result<(u64, Vec<(&'static str, u64)>)> {
    let total_bytes = context.admin.node()?.memory_bytes;
    let (mut classic_bytes, mut quorum_bytes) = (0, 0);
    for queue in context.admin.queues(None)? {
        let sum = if queue.options().is_quorum() { &mut quorum_bytes } else { &mut classic_bytes };
        *sum += queue.figures().memory_bytes;
    }
    // A message in several queues counts for each, so their sum can exceed the total.
    let classic_bytes = classic_bytes.min(total_bytes);
    let quorum_bytes = quorum_bytes.min(total_bytes - classic_bytes);
    let mut categories = vec![
        ("queue_procs", classic_bytes),
        ("quorum_queue_procs", quorum_bytes),
        ("other_system", total_bytes - classic_bytes - quorum_bytes),
    ];
    categories.extend(UNUSED_CATEGORIES.iter().map(|&name| (name, 0)));
    Ok((total_bytes, categories))
}
