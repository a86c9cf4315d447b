//! Message tracing: the live trace, and RabbitMQ's firehose.
//!
//! While no trace is active, each trace point checks only one flag. While one is, each published
//! message gets a trace id as an annotation, which it keeps through delays and dead-lettering. A
//! trace that has matched a message once then recognizes it in all later events.

pub(crate) mod event;
pub(crate) mod firehose;
pub(crate) mod session;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::connection_info::ConnectionInfo;
use crate::model::clock::{Clock, Timestamp};
use crate::model::discards::DiscardReason;
use crate::model::error::{Result, broker_error};
use crate::model::message::Message;
use crate::model::message::table::Value;
use crate::queue::Queue;
use crate::queue::storage::entry::Seq;
use crate::vhost::Vhost;
use crate::vhost::routing::RouteTarget;
pub use event::EventKind;
use session::TraceSession;

/// The annotation that holds a message's trace id.
const TRACE_ID: &str = "trace";

/// The most concurrent traces per user. Each trace adds work for every message in its vhost.
const TRACES_PER_USER_MAX: usize = 8;

/// The active traces.
pub(crate) struct Tracer {
    is_on: AtomicBool,
    sessions: RwLock<Vec<Arc<TraceSession>>>,
    next_id: AtomicU64,
    clock: Clock,
}

/// A trace event that borrows its data.
pub(crate) struct EventRef<'a> {
    pub kind: EventKind,
    /// `None` if the message is on disk.
    pub message: Option<&'a Message>,
    pub location: Option<(&'a Queue, Seq)>,
    pub client: Option<&'a ConnectionInfo>,
    /// The queues that the message was routed to.
    pub targets: &'a [RouteTarget],
    pub reason: Option<DiscardReason>,
    pub due: Option<Timestamp>,
}

impl<'a> EventRef<'a> {
    pub fn new(kind: EventKind, message: Option<&'a Message>) -> Self {
        Self { kind, message, location: None, client: None, targets: &[], reason: None, due: None }
    }

    pub fn discarded(message: Option<&'a Message>, reason: DiscardReason) -> Self {
        Self { reason: Some(reason), ..Self::new(EventKind::Discarded, message) }
    }
}

impl Tracer {
    pub fn new(clock: Clock) -> Self {
        // Trace ids are stored with their messages, so new ids start above those of an earlier run.
        let next_id = (clock.now().0 * 1000).into();
        Self { is_on: false.into(), sessions: RwLock::default(), next_id, clock }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn start(&self, session: TraceSession) -> Result<Arc<TraceSession>> {
        let (mut sessions, session) = (self.sessions.write(), Arc::new(session));
        if sessions.iter().filter(|other| other.user == session.user).count() >= TRACES_PER_USER_MAX
        {
            return Err(broker_error!(
                PreconditionFailed,
                "a user can have at most {TRACES_PER_USER_MAX} concurrent traces"
            ));
        }
        sessions.push(session.clone());
        self.is_on.store(true, Relaxed);
        Ok(session)
    }

    pub fn stop(&self, session: &Arc<TraceSession>) {
        let mut sessions = self.sessions.write();
        sessions.retain(|other| !Arc::ptr_eq(other, session));
        self.is_on.store(!sessions.is_empty(), Relaxed);
    }

    /// Assigns a trace id to a new message, if its vhost has an active trace.
    pub fn assign_id(&self, vhost: &Weak<Vhost>, message: Message) -> Message {
        if !self.sessions.read().iter().any(|session| session.vhost.ptr_eq(vhost)) {
            return message;
        }
        message
            .with_annotation(TRACE_ID, Some(Value::Int(self.next_id.fetch_add(1, Relaxed) as i64)))
    }

    /// Passes an event to the active traces of `vhost`, if there are any.
    #[inline]
    pub fn record<'a>(&self, vhost: &Weak<Vhost>, build_event: impl FnOnce() -> EventRef<'a>) {
        if self.is_on() {
            let mut event = build_event();
            event.due = event.due.map(|due| self.clock.to_wall_time(due));
            self.for_each_session(vhost, &|session| {
                session.record(&event, self.clock.get_wall_time())
            });
        }
    }

    /// Records the queue and sequence number of `message`, so that traces recognize later events
    /// while it is on disk.
    pub fn record_location(&self, queue: &Queue, seq: Seq, message: Option<&Message>) {
        if let Some(message) = message {
            self.for_each_session(&queue.vhost, &|session| {
                session.record_location(queue, seq, message)
            });
        }
    }

    /// Records that the `count` undelivered messages in `seqs` were discarded without being read.
    pub fn record_discards(
        &self,
        queue: &Queue,
        seqs: Range<Seq>,
        count: u64,
        reason: DiscardReason,
    ) {
        if self.is_on() && count > 0 {
            self.for_each_session(&queue.vhost, &|session| {
                session.record_discards(
                    queue,
                    seqs.clone(),
                    count,
                    reason,
                    self.clock.get_wall_time(),
                )
            });
        }
    }

    #[cold]
    fn for_each_session(&self, vhost: &Weak<Vhost>, callback: &dyn Fn(&TraceSession)) {
        self.sessions
            .read()
            .iter()
            .filter(|session| session.vhost.ptr_eq(vhost))
            .for_each(|session| callback(session));
    }
}

fn get_trace_id(message: &Message) -> Option<u64> {
    Some(message.parts().annotations.get(TRACE_ID)?.as_int()? as u64)
}
