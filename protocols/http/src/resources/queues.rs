//! Queues.

use pollster::FutureExt;
use serde::{Deserialize, Serialize};
use trivium_broker::admin::QueueView;
use trivium_broker::{Client, QueueOptions};

use super::queue_stats::RemoteQueueStats;
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Object};
use crate::list::Row;

pub const QUEUE_TYPE: &str = "x-queue-type";

/// A queue declaration. A `PUT` takes its name and vhost from the path.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Queue {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    /// Defaults to true in a definitions file and to false in a `PUT`, as in RabbitMQ.
    pub durable: Option<Flag>,
    pub auto_delete: Flag,
    pub arguments: Object,
    /// The type that `rabbitmqctl` exports. A `PUT` ignores it, as in RabbitMQ.
    #[serde(rename = "type", skip_serializing)]
    pub kind: Option<String>,
}

impl Queue {
    /// Declares the queue, and returns whether it is new.
    pub fn declare(&self, client: &mut Client) -> Result<bool> {
        let options = QueueOptions {
            durable: self.durable.is_none_or(|durable| durable.0),
            exclusive: false,
            auto_delete: self.auto_delete.0,
            arguments: self.arguments.0.clone(),
        };
        if self.name.is_empty() {
            return Err(ApiError::bad_request("a queue needs a name"));
        }
        Ok(client.declare_queue(&self.name, options).block_on()?.is_new)
    }
}

pub fn list_queues(context: &RequestContext) -> Result<Reply> {
    let (queues, mut remote_stats) =
        (context.admin.queues(context.find_segment("vhost"))?, RemoteQueueStats::gather(context));
    context.reply_with_list(queues.into_iter().map(|queue| remote_stats.take_row(queue)))
}

pub fn get_queue(context: &RequestContext) -> Result<Reply> {
    let queue = find_queue(context)?;
    let queue = RemoteQueueStats::gather(context).take_row(queue);
    context.reply_with_object(|out| {
        queue.describe(context, out);
        queue.describe_consumers(context, out);
    })
}

pub fn put_queue(context: &RequestContext) -> Result<Reply> {
    let (mut client, queue): (_, Queue) = (context.create_client()?, context.parse_body()?);
    let (name, durable) =
        (context.get_segment("queue").into(), queue.durable.or(Some(Flag(false))));
    Reply::for_put(Queue { name, durable, ..queue }.declare(&mut client)?)
}

pub fn delete_queue(context: &RequestContext) -> Result<Reply> {
    let (if_unused, if_empty) = (context.is_flag_set("if-unused"), context.is_flag_set("if-empty"));
    context
        .create_client()?
        .delete_queue(find_queue(context)?.name(), if_unused, if_empty)
        .block_on()?;
    Reply::no_content()
}

pub fn purge_queue(context: &RequestContext) -> Result<Reply> {
    context.create_client()?.purge_queue(context.get_segment("queue")).block_on()?;
    Reply::no_content()
}

pub fn find_queue(context: &RequestContext) -> Result<QueueView> {
    Ok(context.admin.queue(context.vhost(), context.get_segment("queue"))?)
}

pub fn get_type_name(is_quorum: bool) -> &'static str {
    if is_quorum { "quorum" } else { "classic" }
}

/// RabbitMQ also names a queue type by its Erlang module.
pub fn normalize_type_name(name: &str) -> &str {
    match name {
        "rabbit_classic_queue" => "classic",
        "rabbit_quorum_queue" => "quorum",
        "rabbit_stream_queue" => "stream",
        _ => name,
    }
}

pub fn has_single_active_consumer(queue: &QueueView) -> bool {
    queue.options().arguments.as_table().is_set("x-single-active-consumer")
}
