//! Browses a queue's messages, and moves them to other queues.

use serde::Deserialize;
use serde_json::json;
use trivium_broker::admin::{Moved, QueueView, Selection};

use super::queues;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::Int;
use crate::message::{self, MessageListWriter};

pub fn browse_messages(context: &RequestContext) -> Result<Reply> {
    let queue = queues::find_queue(context)?;
    context.run_on_owner(queue.node(), || browse_local_queue(context, &queue))
}

fn browse_local_queue(context: &RequestContext, queue: &QueueView) -> Result<Reply> {
    let mut listing = MessageListWriter::new(context)?;
    let offset: u64 = context.parse_query_number("offset")?.unwrap_or(0);
    context.admin.browse(queue, offset, listing.count, |position, browsed| {
        listing.add(|body_format, out| {
            out.put("id", browsed.id.to_string());
            out.put("position", position);
            out.put("redelivered", browsed.redelivered);
            out.put("delivery_count", browsed.returns);
            out.put(
                "expires",
                message::deadline_to_millis(context.admin.broker().to_wall_time(browsed.deadline)),
            );
            message::describe_message(&browsed.message, body_format, out);
        });
    })?;
    listing.finish(json!({"total": queue.figures().ready}))
}

pub fn move_messages(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        destination: String,
    }
    let (queue, Request { destination }) = (queues::find_queue(context)?, context.parse_body()?);
    context.run_on_owner(queue.node(), || {
        build_move_reply(context.admin.move_messages(
            &queue,
            &destination,
            parse_selection(context)?,
        )?)
    })
}

pub fn replay_messages(context: &RequestContext) -> Result<Reply> {
    let queue = queues::find_queue(context)?;
    context.run_on_owner(queue.node(), || {
        build_move_reply(context.admin.replay(&queue, parse_selection(context)?)?)
    })
}

/// Rejects unknown fields, since a misspelt `count` or `ids` would select all messages.
fn parse_selection(context: &RequestContext) -> Result<Selection> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Request {
        #[serde(rename = "destination")]
        _destination: Option<String>,
        count: Option<Int<u64>>,
        ids: Option<Vec<Int<u64>>>,
    }
    let Request { count, ids, .. } = context.parse_body()?;
    match (count, ids) {
        (count, None) => Ok(Selection::First(count.map_or(u64::MAX, |count| count.0))),
        (None, Some(ids)) => Ok(Selection::Ids(ids.iter().map(|id| id.0).collect())),
        _ => Err(ApiError::bad_request("give count or ids, not both")),
    }
}

fn build_move_reply(Moved { moved, left, reason }: Moved) -> Result<Reply> {
    Reply::json(json!({"moved": moved, "left": left, "reason": reason}))
}
