//! MQTT's sessions and retained messages.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::sync::Arc;

use serde_json::{Value as Json, json};
use trivium_broker::Protocol::Mqtt;

use super::queue_stats::RemoteQueueStats;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;
use crate::message::{self, MessageListWriter};

pub fn list_sessions(context: &RequestContext) -> Result<Reply> {
    let ids = context.admin.session_ids(Mqtt, context.find_segment("vhost"))?.into_iter();
    let remote_stats = Arc::new(RemoteQueueStats::gather(context));
    context.reply_with_list(ids.map(|(vhost, client_id)| SessionRow {
        vhost,
        client_id,
        remote_stats: remote_stats.clone(),
    }))
}

pub fn get_session(context: &RequestContext) -> Result<Reply> {
    context.admin.session(Mqtt, context.vhost(), context.get_segment("client"))?;
    let remote_stats = Arc::new(RemoteQueueStats::gather(context));
    context.reply_with_row(SessionRow {
        vhost: context.vhost().into(),
        client_id: context.get_segment("client").into(),
        remote_stats,
    })
}

pub fn delete_session(context: &RequestContext) -> Result<Reply> {
    let (vhost, client_id) = (context.vhost(), context.get_segment("client"));
    context.admin.session(Mqtt, vhost, client_id)?;
    let deleted = context.run_on_any_node(|| {
        context.admin.delete_session(Mqtt, vhost, client_id)?;
        Reply::no_content()
    });
    deleted.map_err(|error| match error.is_not_found() && !context.is_relayed {
        true => ApiError::unavailable(format_args!(
            "the node that client '{client_id}' is connected to does not respond"
        )),
        false => error,
    })
}

pub fn list_retained(context: &RequestContext) -> Result<Reply> {
    let (mut listing, filter) =
        (MessageListWriter::new(context)?, context.get_query_param("filter").unwrap_or("#"));
    let (count, after) = (listing.count, context.get_query_param("after"));
    let found = context.admin.retained(Mqtt, context.vhost(), filter, after, count + 1)?;
    let listed_count = found.iter().take(count).take_while(|(topic, message, deadline)| {
        listing.add(|body_format, out| {
            out.put("topic", topic);
            out.put(
                "expires",
                message::deadline_to_millis(context.admin.broker().to_wall_time(*deadline)),
            );
            message::describe_message(message, body_format, out);
        })
    });
    let listed_count = listed_count.count();
    let next = (listed_count < found.len()).then(|| &found[listed_count - 1].0);
    listing.finish(json!({"next": next}))
}

pub fn delete_retained(context: &RequestContext) -> Result<Reply> {
    context.admin.delete_retained(Mqtt, context.vhost(), context.get_segment("topic"))?;
    Reply::no_content()
}

struct SessionRow {
    vhost: String,
    client_id: String,
    remote_stats: Arc<RemoteQueueStats>,
}

impl Row for SessionRow {
    fn vhost(&self) -> &str {
        &self.vhost
    }

    fn name(&self) -> Cow<'_, str> {
        self.client_id.as_str().into()
    }

    /// For a session that has ended since it was listed, only `vhost` and `name` have values.
    fn describe(&self, context: &RequestContext, out: &mut JsonObjectWriter) {
        let session =
            LazyCell::new(|| context.admin.session(Mqtt, &self.vhost, &self.client_id).ok());
        out.put("vhost", &self.vhost);
        out.put("name", &self.client_id);
        out.put_with("connected", || session.as_ref().is_some_and(|session| session.is_connected));
        out.put_with("queue", || session.as_ref().map(|session| &session.queue));
        out.put_with("messages", || {
            let queue = session
                .as_ref()
                .and_then(|session| context.admin.queue(&self.vhost, &session.queue).ok());
            queue.map_or(0, |queue| self.remote_stats.get_stats(context, &queue).messages())
        });
        // In MQTT, `u32::MAX` means that the session never expires.
        out.put_with("expiry_interval", || {
            session.as_ref().map(|session| session.expiry_s.unwrap_or(u32::MAX))
        });
        out.put_with("subscriptions", || {
            let subscriptions = session.iter().flat_map(|session| &session.subscriptions);
            Json::from_iter(
                subscriptions.map(|(filter, qos)| json!({"filter": filter, "qos": qos})),
            )
        });
    }
}
