//! Exchanges.

use std::borrow::Cow;

use foldhash::HashMap;
use pollster::FutureExt;
use serde::{Deserialize, Serialize};
use trivium_broker::admin::{ExchangeStatus, ExchangeView};
use trivium_broker::{Client, ExchangeOptions};

use super::policies;
use crate::context::{Reply, RequestContext};
use crate::error::Result;
use crate::json::{Flag, Object, table_to_json};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;
use crate::peers::NodeReport;
use crate::sampling::{SeriesKey, round_rate};

/// An exchange declaration. A `PUT` takes its name and vhost from the path.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Exchange {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// Defaults to true in a definitions file and to false in a `PUT`, as in RabbitMQ.
    pub durable: Option<Flag>,
    pub auto_delete: Flag,
    pub internal: Flag,
    pub arguments: Object,
}

impl Exchange {
    pub fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or("direct")
    }

    pub fn declare(&self, client: &mut Client) -> Result<()> {
        let options = ExchangeOptions {
            kind: self.kind().into(),
            durable: self.durable.is_none_or(|durable| durable.0),
            auto_delete: self.auto_delete.0,
            internal: self.internal.0,
            arguments: self.arguments.0.clone(),
        };
        Ok(client.declare_exchange(&self.name, options).block_on().map(drop)?)
    }
}

pub fn list_exchanges(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(gather_exchange_rows(context)?)
}

pub fn get_exchange(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(gather_exchange_rows(context)?.remove(0))
}

pub fn put_exchange(context: &RequestContext) -> Result<Reply> {
    let (mut client, is_new) = (context.create_client()?, find_exchange(context).is_err());
    let exchange: Exchange = context.parse_body()?;
    let (name, durable) =
        (context.get_exchange_name("exchange").into(), exchange.durable.or(Some(Flag(false))));
    Exchange { name, durable, ..exchange }.declare(&mut client)?;
    Reply::for_put(is_new)
}

pub fn delete_exchange(context: &RequestContext) -> Result<Reply> {
    context
        .create_client()?
        .delete_exchange(find_exchange(context)?.name(), context.is_flag_set("if-unused"))
        .block_on()?;
    Reply::no_content()
}

pub fn find_exchange(context: &RequestContext) -> Result<ExchangeView> {
    Ok(context.admin.exchange(context.vhost(), context.get_exchange_name("exchange"))?)
}

/// Returns the exchanges that match the path. If the path names an exchange, the result has exactly
/// one, or is a 404.
fn find_exchanges(context: &RequestContext) -> Result<Vec<ExchangeView>> {
    match context.find_segment("exchange") {
        Some(_) => Ok(vec![find_exchange(context)?]),
        None => Ok(context.admin.exchanges(context.find_segment("vhost"))?),
    }
}

/// A node's statistics of the path's exchanges, by exchange id. Idle exchanges are omitted.
#[derive(Serialize, Deserialize)]
pub struct ExchangeReport(Vec<(u64, ExchangeStats)>);

impl NodeReport for ExchangeReport {
    const REPORT_NAME: &'static str = "exchanges";

    fn collect(context: &RequestContext) -> Result<Self> {
        let all_stats = find_exchanges(context)?.into_iter().map(|exchange| {
            (exchange.id(), ExchangeStats::from_status(context, &exchange, &exchange.status()))
        });
        Ok(Self(all_stats.filter(|(_, stats)| *stats != ExchangeStats::default()).collect()))
    }
}

/// Each node counts what its own clients publish. The other fields come from the node that serves
/// the exchange.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct ExchangeStats {
    published: (u64, f64),
    routed: (u64, f64),
    pub held: u64,
    pub held_bytes: u64,
    pub next_due: Option<u64>,
    statistics: Vec<(Cow<'static, str>, u64)>,
}

impl ExchangeStats {
    fn from_status(
        context: &RequestContext,
        exchange: &ExchangeView,
        status: &ExchangeStatus,
    ) -> Self {
        let [published, routed, ..] = context.rates.get_rates(SeriesKey::from_id(exchange.id()));
        let (published, routed) = ((status.published, published), (status.routed, routed));
        if !exchange.is_served_here() {
            return Self { published, routed, ..Self::default() };
        }
        Self {
            published,
            routed,
            held: status.held,
            held_bytes: status.held_bytes,
            next_due: status.next_due.map(|due| due.0),
            statistics: status
                .statistics
                .iter()
                .map(|&(name, value)| (name.into(), value))
                .collect(),
        }
    }

    fn merge(mut self, other: &Self) -> Self {
        let sum = |a: (u64, f64), b: (u64, f64)| (a.0 + b.0, round_rate(a.1 + b.1));
        self.published = sum(self.published, other.published);
        self.routed = sum(self.routed, other.routed);
        // During a leader change, two nodes may report the same delayed messages.
        if self.held < other.held {
            (self.held, self.held_bytes, self.next_due) =
                (other.held, other.held_bytes, other.next_due);
        }
        if self.statistics.is_empty() {
            self.statistics.clone_from(&other.statistics);
        }
        self
    }
}

/// An exchange, with its statistics from the other nodes.
pub struct ExchangeRow(pub ExchangeView, Vec<ExchangeStats>);

pub fn gather_exchange_rows(context: &RequestContext) -> Result<Vec<ExchangeRow>> {
    let (exchanges, mut remote_stats) = (find_exchanges(context)?, HashMap::<_, Vec<_>>::default());
    for (id, stats) in
        context.gather_reports().into_iter().flat_map(|(_, ExchangeReport(reports))| reports)
    {
        remote_stats.entry(id).or_default().push(stats);
    }
    let to_row = |exchange: ExchangeView| {
        let stats = remote_stats.remove(&exchange.id()).unwrap_or_default();
        ExchangeRow(exchange, stats)
    };
    Ok(exchanges.into_iter().map(to_row).collect())
}

impl ExchangeRow {
    pub fn sum_stats(&self, context: &RequestContext, status: &ExchangeStatus) -> ExchangeStats {
        self.1
            .iter()
            .fold(ExchangeStats::from_status(context, &self.0, status), ExchangeStats::merge)
    }
}

impl Row for ExchangeRow {
    fn vhost(&self) -> &str {
        self.0.vhost()
    }

    fn name(&self) -> Cow<'_, str> {
        self.0.name().into()
    }

    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let (options, status) = (self.0.options(), self.0.status());
        let ExchangeStats { published, routed, held, statistics, .. } =
            self.sum_stats(context, &status);
        out.put("name", self.0.name());
        out.put("vhost", self.vhost());
        out.put("type", &options.kind);
        out.put("durable", options.durable);
        out.put("auto_delete", options.auto_delete);
        out.put("internal", options.internal);
        out.put("arguments", table_to_json(options.arguments.as_table()));
        policies::describe_applied(|| status.policies.clone(), out);
        out.put_object("message_stats", |out| {
            out.put_with_rate("publish_in", published.0, published.1);
            out.put_with_rate("publish_out", routed.0, routed.1);
        });
        out.put("messages_held", held);
        out.put_object("statistics", |out| {
            statistics.iter().for_each(|(name, value)| out.put(name, value));
        });
        out.put_optional("problem", status.problem.as_ref());
    }
}
