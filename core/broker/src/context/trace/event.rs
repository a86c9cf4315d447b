//! The filter and the events of a trace.

use std::sync::Arc;

use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::model::protocol::Protocol;

/// Which messages to trace. A message is followed from the first event that matches all fields that
/// are set.
#[derive(Clone, Debug, Default)]
pub struct TraceFilter {
    /// The exchange that the message was published to. The default exchange's name is empty.
    pub exchange: Option<String>,
    /// A pattern for the routing key, as in a binding to a topic exchange.
    pub key: Option<String>,
    /// A queue that the message is in, or is routed to.
    pub queue: Option<String>,
    /// The connection name, user name or client id of the publisher or consumer.
    pub client: Option<String>,
    /// The message's `message_id` property.
    pub message_id: Option<String>,
    /// Whether events include the message's properties and the start of its body.
    pub bodies: bool,
}

/// What has happened to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// A client published the message.
    Published,
    /// An exchange is delaying the message.
    Held,
    /// An exchange routed the message after its delay, or an operator moved it.
    Released,
    /// The message was delivered to a client.
    Delivered,
    /// The client acknowledged the message.
    Acked,
    /// The message was returned to its queue, possibly with a retry delay.
    Requeued,
    /// The message left its queue for the dead-letter exchange.
    DeadLettered,
    /// The message was discarded.
    Discarded,
}

impl EventKind {
    /// The event's name in lower case.
    pub fn name(self) -> &'static str {
        [
            "published",
            "held",
            "released",
            "delivered",
            "acked",
            "requeued",
            "dead_lettered",
            "discarded",
        ][self as usize]
    }
}

/// One event in a message's lifecycle.
#[derive(Clone, Debug)]
pub struct Event {
    /// When the event happened.
    pub time: Timestamp,
    /// What happened.
    pub kind: EventKind,
    /// The message; `None` for messages that were on disk and that the trace had not seen.
    pub subject: Option<Arc<Subject>>,
    /// How many messages the event covers. More than one only if `subject` is `None`.
    pub messages: u64,
    /// The queue in which the event happened.
    pub queue: Option<Box<str>>,
    /// The queues that the message has been routed to, or the first hundred of them.
    pub queues: Vec<Box<str>>,
    /// The publisher or the consumer.
    pub client: Option<Actor>,
    /// Why the message was discarded or dead-lettered.
    pub reason: Option<DiscardReason>,
    /// When the message's delay or retry delay ends.
    pub due: Option<Timestamp>,
    /// If the filter requests bodies, the message as it was published or delivered, with its body
    /// truncated.
    pub content: Option<Message>,
    /// The exclusive queues among `queue` and `queues`.
    pub(crate) exclusive_queues: Vec<Box<str>>,
}

/// The fields that identify a traced message.
#[derive(Debug)]
pub struct Subject {
    /// The same in all events of the message; `None` if it was published before the trace began.
    pub trace_id: Option<u64>,
    /// The exchange that the message was published or dead-lettered to.
    pub exchange: Box<str>,
    /// The message's routing key.
    pub key: Box<[u8]>,
    /// The message's `message_id` property.
    pub message_id: Option<Box<[u8]>>,
    /// The length of the message's body.
    pub body_bytes: usize,
}

/// A client that is involved in an event.
#[derive(Clone, Debug)]
pub struct Actor {
    /// The name of the client's connection.
    pub name: String,
    /// The client's protocol.
    pub protocol: Protocol,
    /// The name of the client's user.
    pub user: String,
    /// The id that identifies the client across connections.
    pub client_id: Option<Box<str>>,
}
