//! The delayed messages of exchanges, which the API calls held messages.

use serde_json::json;
use trivium_broker::admin::{Admin, ExchangeView, HeldId};

use super::exchanges::{self, ExchangeRow};
use crate::context::{Reply, RequestContext};
use crate::error::Result;
use crate::message::{self, MessageListWriter};

pub fn get_summary(context: &RequestContext) -> Result<Reply> {
    let to_summary = |row: &ExchangeRow| {
        let exchange = &row.0;
        let stats =
            Some(row.sum_stats(context, &exchange.status())).filter(|stats| stats.held > 0)?;
        Some(json!({
            "vhost": exchange.vhost(),
            "name": exchange.name(),
            "exchange": exchange.name(),
            "messages": stats.held,
            "bytes": stats.held_bytes,
            "next_due": stats.next_due,
        }))
    };
    context.reply_with_list(exchanges::gather_exchange_rows(context)?.iter().filter_map(to_summary))
}

pub fn list_messages(context: &RequestContext) -> Result<Reply> {
    let exchange = exchanges::find_exchange(context)?;
    context.run_on_owner(exchange.node(), || list_local_messages(context, &exchange))
}

fn list_local_messages(context: &RequestContext, exchange: &ExchangeView) -> Result<Reply> {
    let mut listing = MessageListWriter::new(context)?;
    let after = context.get_query_param("after").map(str::parse).transpose()?;
    let mut last = None;
    let next = context.admin.list_held(exchange, after, listing.count, |id, message| {
        let is_added = listing.add(|body_format, out| {
            out.put("id", id.to_string());
            out.put("due", context.admin.broker().to_wall_time(id.due()).0);
            message::describe_message(message, body_format, out);
        });
        last = is_added.then_some(id).or(last);
    })?;
    let next = if listing.is_full() { last } else { next };
    listing.finish(json!({"total": exchange.status().held, "next": next.map(|id| id.to_string())}))
}

pub fn cancel_messages(context: &RequestContext) -> Result<Reply> {
    apply_operation(context, Admin::cancel_held)
}

pub fn release_messages(context: &RequestContext) -> Result<Reply> {
    apply_operation(context, Admin::release_held)
}

type HeldOperation = fn(&Admin, &ExchangeView, Option<HeldId>) -> trivium_broker::Result<u64>;

fn apply_operation(context: &RequestContext, operation: HeldOperation) -> Result<Reply> {
    let (exchange, id) = (
        exchanges::find_exchange(context)?,
        context.find_segment("id").map(str::parse).transpose()?,
    );
    context.run_on_owner(exchange.node(), || {
        Reply::json(json!({"messages": operation(&context.admin, &exchange, id)?}))
    })
}
