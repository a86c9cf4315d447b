//! Reading a live trace.

use std::sync::Arc;

use super::Admin;
use crate::auth::permissions::Permission;
use crate::auth::user::Tag;
use crate::broker::Broker;
use crate::client::Client;
use crate::context::trace::event::{Event, Subject, TraceFilter};
use crate::context::trace::session::TraceSession;
use crate::model::error::Result;
use crate::vhost::{RESERVED_PREFIX, Vhost};

/// An active trace, which stops when this value is dropped.
pub struct Trace {
    broker: Broker,
    vhost: Arc<Vhost>,
    session: Arc<TraceSession>,
    /// A client that has the reader's current permissions.
    reader: Client,
}

impl Admin {
    /// Begins to trace the messages in a vhost that match `filter`.
    pub fn trace(&self, vhost: &str, filter: TraceFilter) -> Result<Trace> {
        let key = filter.key.as_deref().unwrap_or_default();
        crate::model::message::check_key("key pattern", key.as_bytes())?;
        let reader = self.client(vhost)?;
        let vhost = self.find_vhost(vhost)?;
        let session = TraceSession::new(vhost.weak_self.clone(), self.user.name(), filter);
        Ok(Trace {
            session: self.broker.context().tracer.start(session)?,
            broker: self.broker.clone(),
            vhost,
            reader,
        })
    }
}

impl Trace {
    /// Whether the vhost still exists, and the user still has permissions in it.
    pub fn is_permitted(&self) -> bool {
        self.vhost.check_not_deleted().is_ok()
            && self.reader.user().may_access_vhost(&self.vhost.name)
    }

    /// Returns the events since the last call that the user may read, and how many more were
    /// dropped because the buffer was full. Call it 10 to 20 times per second; it does not block.
    pub fn take(&mut self) -> (Vec<Event>, u64) {
        let (mut events, skipped) = self.session.take_events();
        events.retain_mut(|event| self.redact_event(event));
        (events, skipped)
    }

    /// Removes from `event` what the user may not read, and returns whether the event may be shown.
    ///
    /// An exclusive queue is private to its connection, so a permission for its name reveals
    /// nothing. An administrator sees that a message passes through it, but not the message's
    /// content.
    fn redact_event(&mut self, event: &mut Event) -> bool {
        let (reader, queue) = (&mut self.reader, event.queue.as_deref().unwrap_or_default());
        let is_readable =
            (event.subject.as_deref()).is_none_or(|subject| {
                reader.may_receive_key(subject.exchange.as_bytes(), &subject.key)
            }) && event.content.as_ref().is_none_or(|content| reader.may_receive(queue, content));
        if !is_readable {
            return false;
        }
        let missing_queue = Self::get_missing_queue(event);
        event.queues.retain(|queue| self.may_read(queue));
        if event
            .queue
            .as_deref()
            .or(missing_queue.as_deref())
            .is_some_and(|queue| !self.may_read(queue))
        {
            return false;
        }
        let mut queues = event.queue.iter().chain(&event.queues);
        // Only the broker can create a queue with the reserved prefix, and each belongs to one
        // connection.
        let is_public = queues.clone().any(|queue| !event.exclusive_queues.contains(queue))
            || missing_queue.as_ref().is_some_and(|name| !name.starts_with(RESERVED_PREFIX))
            || event.subject.as_deref().is_some_and(|subject| self.could_bind_to(subject));
        if is_public {
            return true;
        }
        event.content = None;
        self.reader.user().has(Tag::Administrator)
            && (missing_queue.is_some() || queues.next().is_some())
    }

    /// Returns the queue that a message to the default exchange was addressed to, if it reached no
    /// queue.
    fn get_missing_queue(event: &Event) -> Option<String> {
        let subject = event.subject.as_ref().filter(|subject| subject.exchange.is_empty())?;
        let is_unrouted = event.queue.is_none() && event.queues.is_empty();
        is_unrouted.then(|| String::from_utf8_lossy(&subject.key).into())
    }

    fn could_bind_to(&mut self, Subject { exchange, key, .. }: &Subject) -> bool {
        !exchange.is_empty() && self.reader.check_topic(Permission::Read, exchange, key).is_ok()
    }

    fn may_read(&mut self, queue: &str) -> bool {
        self.reader.check_queue(Permission::Read, queue).is_ok()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.broker.context().tracer.stop(&self.session);
    }
}
