//! Vhosts.

use std::borrow::Cow;
use std::cell::LazyCell;

use axum::http::{Method, StatusCode};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use trivium_broker::admin::{Admin, VhostView};
use trivium_broker::{Error, Tag, VhostOptions};

use super::queues::get_type_name;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Tags};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;
use crate::peers::NodeReport;
use crate::sampling::{History, TimeSeries, Totals};

/// A vhost's metadata. Omitted fields keep their values.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Metadata {
    pub description: Option<String>,
    pub tags: Option<Tags>,
    #[serde(alias = "defaultqueuetype")]
    pub default_queue_type: Option<String>,
    #[serde(skip_serializing)]
    pub tracing: Option<Flag>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protected_from_deletion: Option<Flag>,
}

impl Metadata {
    pub fn from_options(options: &VhostOptions) -> Self {
        Self {
            description: Some(options.description.clone()),
            tags: Some(Tags(options.tags.clone())),
            default_queue_type: Some(get_type_name(options.defaults_to_quorum).into()),
            tracing: None,
            protected_from_deletion: options.is_protected_from_deletion.then_some(Flag(true)),
        }
    }

    /// Creates or updates the vhost `name`, and returns whether it is new.
    pub fn put(self, admin: &Admin, name: &str) -> Result<bool> {
        let is_quorum = match self.default_queue_type.as_deref() {
            // RabbitMQ exports `undefined` for a vhost that has no default type.
            None | Some("undefined" | "") => None,
            Some(kind @ ("classic" | "quorum")) => Some(kind == "quorum"),
            Some(kind) => {
                return Err(ApiError::bad_request(format_args!(
                    "default_queue_type is 'classic' or 'quorum', not '{kind}'"
                )));
            }
        };
        let is_new = admin.add_vhost(name)?;
        admin.configure_vhost(name, |options| {
            if let Some(description) = self.description {
                options.description = description;
            }
            if let Some(tags) = self.tags {
                options.tags = tags.0;
            }
            if let Some(is_quorum) = is_quorum {
                options.defaults_to_quorum = is_quorum;
            }
            if let Some(Flag(is_tracing)) = self.tracing {
                options.is_tracing = is_tracing;
            }
            if let Some(Flag(is_protected)) = self.protected_from_deletion {
                options.is_protected_from_deletion = is_protected;
            }
        })?;
        Ok(is_new)
    }
}

pub fn list_vhosts(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(gather_vhost_rows(context, context.admin.vhosts()))
}

pub fn get_vhost(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(
        gather_vhost_rows(context, vec![context.admin.vhost(context.vhost())?]).remove(0),
    )
}

pub fn put_vhost(context: &RequestContext) -> Result<Reply> {
    context.admin.require(Tag::Administrator)?;
    Reply::for_put(context.parse_body::<Metadata>()?.put(&context.admin, context.vhost())?)
}

pub fn delete_vhost(context: &RequestContext) -> Result<Reply> {
    // The update before the deletion adds the vhost's last messages to the node's counters. The one
    // after it removes the vhost's entry, so that its name can be reused.
    let update_counts = || context.shared.sampler.update_counts(context.admin.broker());
    update_counts();
    context.admin.delete_vhost(context.vhost()).map_err(|error| match error {
        Error::PreconditionFailed(reason) => {
            ApiError::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", reason)
        }
        error => error.into(),
    })?;
    update_counts();
    Reply::no_content()
}

/// A `POST` enables deletion protection, and a `DELETE` disables it.
pub fn set_deletion_protection(context: &RequestContext) -> Result<Reply> {
    let is_protected = context.method == Method::POST;
    context.admin.configure_vhost(context.vhost(), |options| {
        options.is_protected_from_deletion = is_protected
    })?;
    Reply::no_content()
}

/// A node's totals of each of the path's vhosts.
#[derive(Serialize, Deserialize)]
pub struct VhostHistories(Vec<(String, History)>);

impl NodeReport for VhostHistories {
    const REPORT_NAME: &'static str = "vhosts";

    fn collect(context: &RequestContext) -> Result<Self> {
        let mut vhosts = context.admin.vhosts();
        vhosts
            .retain(|vhost| context.find_segment("vhost").is_none_or(|name| name == vhost.name()));
        let history = |vhost: &VhostView| History {
            samples: context.shared.sampler.get_vhost_samples(&[vhost.name()]),
            now: (
                context.admin.broker().now(),
                Totals::from_vhost(&context.admin, vhost, |_, _| ()),
            ),
        };
        Ok(Self(vhosts.iter().map(|vhost| (vhost.name().into(), history(vhost))).collect()))
    }
}

/// A vhost, with its totals from the other nodes.
struct VhostRow(VhostView, Vec<History>);

fn gather_vhost_rows(context: &RequestContext, vhosts: Vec<VhostView>) -> Vec<VhostRow> {
    let needs_totals = context.columns.has_matching(|name| name.starts_with("message"))
        || context.get_query_param("sort").is_some();
    let mut remote_histories = HashMap::<_, Vec<_>>::default();
    for (_, VhostHistories(histories)) in
        context.gather_reports_from(context.peers().filter(|_| needs_totals))
    {
        histories
            .into_iter()
            .for_each(|(name, history)| remote_histories.entry(name).or_default().push(history));
    }
    let to_row = |vhost: VhostView| {
        let histories = remote_histories.remove(vhost.name()).unwrap_or_default();
        VhostRow(vhost, histories)
    };
    vhosts.into_iter().map(to_row).collect()
}

impl Row for VhostRow {
    fn name(&self) -> Cow<'_, str> {
        self.0.name().into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let Self(vhost, remote_histories) = self;
        let options = vhost.options();
        out.put("name", vhost.name());
        out.put("description", &options.description);
        out.put("tags", &options.tags);
        out.put("default_queue_type", get_type_name(options.defaults_to_quorum));
        out.put("metadata", Metadata::from_options(&options));
        out.put("tracing", options.is_tracing);
        out.put("protected_from_deletion", options.is_protected_from_deletion);
        out.put_object("cluster_state", |out| {
            out.put(context.node_name(), "running");
            for node in context.peers().filter(|node| node.name != context.node_name()) {
                out.put(&node.name, if node.is_running { "running" } else { "nodedown" });
            }
        });
        let totals = LazyCell::new(|| Totals::from_vhost(&context.admin, vhost, |_, _| ()));
        let samples = context.shared.sampler.get_vhost_samples(&[vhost.name()]);
        let series =
            TimeSeries { context, get_current_totals: &|| *totals, samples, remote_histories };
        series.write_queue_lengths(out);
        out.put_object("message_stats", |out| series.write_message_stats(out, None));
    }
}
