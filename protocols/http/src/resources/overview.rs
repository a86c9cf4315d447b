//! `/api/overview`: the totals of all objects that are visible to the user.

use std::cell::LazyCell;

use serde_json::{Value as Json, json};
use trivium_broker::{DiscardReason, Protocol, Tag};

use super::nodes::{self, HealthReport};
use super::parameters;
use crate::context::{Reply, RequestContext};
use crate::error::Result;
use crate::json_writer::JsonObjectWriter;
use crate::sampling::{HISTORY_S, TimeSeries, Totals};
use crate::{COMPATIBLE_VERSION, PRODUCT, VERSION};

/// The fields for which each node must scan all its queues.
const AGGREGATED_FIELDS: [&str; 5] =
    ["message_stats", "queue_totals", "object_totals", "protocols", "discards"];

pub fn get_overview(context: &RequestContext) -> Result<Reply> {
    let totals = LazyCell::new(|| Totals::from_node(&context.admin, &context.shared.sampler));
    let peers = context
        .peers()
        .filter(|_| context.columns.has_matching(|name| AGGREGATED_FIELDS.contains(&name)));
    let remote_histories =
        Vec::from_iter(context.gather_reports_from(peers).into_iter().map(|(_, history)| history));
    let samples = context.shared.sampler.get_node_samples(&context.admin);
    let series = TimeSeries {
        context,
        get_current_totals: &|| *totals,
        samples,
        remote_histories: &remote_histories,
    };
    let may_monitor = context.admin.require(Tag::Monitoring).is_ok();
    let reports = HealthReport::gather_all(context)?;
    context.reply_with_object(|out| {
        describe_product(context, out);
        out.put_object("message_stats", |out| {
            series.write_message_stats(out, None);
            if may_monitor {
                series.write_counter(out, "drop_unroutable", |totals| {
                    totals.discards[DiscardReason::Unroutable as usize]
                });
            }
        });
        out.put_object("queue_totals", |out| series.write_queue_lengths(out));
        out.put_object("object_totals", |out| {
            out.put("connections", series.sum(|totals| totals.connections.iter().sum()));
            out.put("channels", series.sum(|totals| totals.channels));
            out.put("exchanges", totals.exchanges);
            out.put("queues", totals.queues);
            out.put("consumers", series.sum(|totals| totals.consumers));
        });
        out.put_object("protocols", |out| {
            for protocol in Protocol::ALL {
                out.put_object(protocol.name(), |out| {
                    series.write_gauge(out, "lengths", "connections", |totals| {
                        totals.connections[protocol as usize]
                    });
                    out.put_object("message_stats", |out| {
                        series.write_message_stats(out, Some(protocol))
                    });
                });
            }
        });
        out.put("alarms", Json::from_iter(reports.iter().flat_map(HealthReport::list_alarms)));
        if context.cluster().is_some() {
            out.put("has_majority", context.has_majority());
            out.put("missing_nodes", &*context.missing_nodes.lock());
        }
        if may_monitor {
            describe_node(context, &series, &reports, out);
        }
    })
}

pub fn get_version(_: &RequestContext) -> Result<Reply> {
    Reply::json(COMPATIBLE_VERSION)
}

fn describe_product(context: &RequestContext, out: &mut JsonObjectWriter) {
    out.put("product_name", PRODUCT);
    out.put("product_version", VERSION);
    out.put("trivium_version", VERSION);
    out.put("rabbitmq_version", COMPATIBLE_VERSION);
    out.put("management_version", COMPATIBLE_VERSION);
    // Typed clients require these two.
    out.put("erlang_version", "");
    out.put("erlang_full_version", "");
    out.put("cluster_name", parameters::read_cluster_name(context));
    out.put_with("cluster_tags", || parameters::get_cluster_tags(context));
    out.put("node_tags", json!({}));
    out.put("rates_mode", "basic");
    out.put(
        "sample_retention_policies",
        json!({"global": [HISTORY_S], "basic": [], "detailed": []}),
    );
    out.put("disable_stats", false);
    out.put("enable_queue_totals", false);
    out.put("is_op_policy_updating_enabled", true);
    out.put("default_queue_type", "classic");
    out.put("exchange_types", list_exchange_types(context));
}

pub fn list_exchange_types(context: &RequestContext) -> Json {
    let types = context.admin.broker().settings().exchange_types.iter().map(|kind| kind.name());
    types.map(|name| json!({"name": name, "description": name, "enabled": true})).collect()
}

fn describe_node(
    context: &RequestContext,
    series: &TimeSeries,
    reports: &[HealthReport],
    out: &mut JsonObjectWriter,
) {
    out.put("node", context.node_name());
    out.put_object("discards", |out| {
        for reason in DiscardReason::ALL {
            series.write_counter(out, reason.name(), |totals| totals.discards[reason as usize]);
        }
    });
    nodes::describe_resources(
        &TimeSeries { remote_histories: &[], samples: series.samples.clone(), ..*series },
        out,
    );
    out.put("listeners", Json::from_iter(reports.iter().flat_map(HealthReport::list_listeners)));
    out.put("contexts", Json::from_iter(reports.iter().flat_map(HealthReport::list_contexts)));
    out.put("statistics_db_event_queue", 0);
}
