//! RabbitMQ's firehose: a copy of each publish and delivery, on `amq.rabbitmq.trace`.

use crate::context::connection_info::ConnectionInfo;
use crate::model::message::firehose::TRACE_EXCHANGE;
use crate::model::message::properties::Properties;
use crate::model::message::table::{ArrayBuf, TableBuf, Value};
use crate::model::message::{Message, Parts};
use crate::vhost::Vhost;
use crate::vhost::routing::{RouteTarget, Timing};

/// An event that the firehose reports.
#[derive(Clone, Copy)]
pub(crate) enum FirehoseEvent<'a> {
    Publish { targets: &'a [RouteTarget] },
    Delivery { queue: &'a str, redelivered: bool },
}

impl FirehoseEvent<'_> {
    /// Builds the firehose copy of `message`. A copy is never copied again, since delivering it
    /// would cause an endless loop.
    pub fn build_copy(
        self,
        message: &Message,
        vhost: &Vhost,
        client: &ConnectionInfo,
        channel: u16,
    ) -> Option<Message> {
        let parts =
            Some(message.parts()).filter(|parts| parts.exchange != TRACE_EXCHANGE.as_bytes())?;
        let keys: ArrayBuf =
            [parts.key].into_iter().chain(message.iter_cc_keys()).map(Value::Text).collect();
        let mut headers = TableBuf::default()
            .with("exchange_name", Value::Text(parts.exchange))
            .with("routing_keys", &keys)
            .with("properties", Value::Table(message.properties().to_table().as_table()))
            .with("node", vhost.context.settings.node_name.as_str())
            .with("vhost", &*vhost.name)
            .with("connection", client.name().as_str())
            .with("channel", i64::from(channel))
            .with("user", client.user.name());
        let key = match self {
            Self::Publish { targets } => {
                let queues = targets.iter().filter(|target| target.timing == Timing::Immediate);
                let queues: ArrayBuf =
                    queues.map(|target| Value::from(&*target.queue.name)).collect();
                headers.push("routed_queues", &queues);
                [b"publish.", parts.exchange].concat()
            }
            Self::Delivery { queue, redelivered } => {
                headers.push("redelivered", i64::from(redelivered));
                [b"deliver.", queue.as_bytes()].concat()
            }
        };
        let copy = Parts {
            exchange: TRACE_EXCHANGE.as_bytes(),
            key: &key,
            body: parts.body,
            ..Parts::default()
        };
        Some(Message::from_checked_parts(
            copy,
            &Properties { headers: Some(headers.as_table()), ..Properties::default() },
            false,
        ))
    }
}
