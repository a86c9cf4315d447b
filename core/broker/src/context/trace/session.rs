//! One trace session: the messages that it follows, and its unread events.
//!
//! All of its memory is bounded. Events that do not fit are counted and dropped, so nothing waits
//! for the reader.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::event::{Actor, Event, EventKind, Subject, TraceFilter};
use super::{EventRef, get_trace_id};
use crate::context::connection_info::ConnectionInfo;
use crate::exchange::topic::Matcher;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::ids::Id;
use crate::model::message::{Message, Parts};
use crate::queue::Queue;
use crate::queue::storage::entry::Seq;
use crate::vhost::Vhost;
use crate::vhost::routing::Timing;

/// The memory limit for unread events: several thousand of them.
const EVENT_BYTES_MAX: usize = 4 << 20;

/// The memory limit for messages tracked by location. The oldest are evicted first.
const LOCATION_BYTES_MAX: usize = 8 << 20;

/// The most messages that are followed at once. The oldest are evicted first.
const FOLLOWED_MAX: usize = 1 << 16;

const BODY_BYTES_MAX: usize = 16 << 10;
const QUEUES_NAMED_MAX: usize = 100;

/// The approximate size of an event or a location, excluding its key and its content.
const OVERHEAD_BYTES: usize = 400;

pub(crate) struct TraceSession {
    pub vhost: Weak<Vhost>,
    pub user: String,
    filter: TraceFilter,
    key_matcher: Option<Matcher>,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    events: Vec<Event>,
    event_bytes: usize,
    skipped: u64,
    followed: BTreeSet<u64>,
    /// Tracked messages by queue and sequence number, each with whether it is delivered to a
    /// consumer.
    locations: BTreeMap<(Id, Seq), (Arc<Subject>, bool)>,
    /// The keys of `locations` in insertion order, each with its size. Includes some that were
    /// removed.
    location_order: VecDeque<((Id, Seq), usize)>,
    location_bytes: usize,
}

impl TraceSession {
    pub fn new(vhost: Weak<Vhost>, user: &str, filter: TraceFilter) -> Self {
        let key_matcher = filter.key.as_deref().map(Matcher::new);
        Self { vhost, user: user.into(), filter, key_matcher, state: Mutex::default() }
    }

    /// Takes the events since the last call, and the number of later events that were dropped.
    pub fn take_events(&self) -> (Vec<Event>, u64) {
        let mut state = self.state.lock();
        state.event_bytes = 0;
        (std::mem::take(&mut state.events), std::mem::take(&mut state.skipped))
    }

    pub(super) fn record(&self, event_ref: &EventRef<'_>, time: Timestamp) {
        let &EventRef { kind, message, location, client, targets, reason, due } = event_ref;
        let (mut state, trace_id) = (self.state.lock(), message.and_then(get_trace_id));
        let location_key = location.map(|(queue, seq)| (queue.id, seq));
        let known_subject = location_key
            .and_then(|location_key| state.locations.remove(&location_key))
            .map(|(subject, _)| subject);
        let is_followed = known_subject.is_some()
            || trace_id.is_some_and(|trace_id| state.followed.contains(&trace_id));
        if !is_followed && !self.matches(event_ref) {
            return;
        }
        if state.event_bytes >= EVENT_BYTES_MAX {
            state.skipped += 1;
            return;
        }
        state.follow(trace_id);
        let subject = message.map(build_subject).or(known_subject);
        let remains_in_queue =
            matches!(kind, EventKind::Held | EventKind::Delivered | EventKind::Requeued);
        if let (Some(location_key), Some(subject), true) =
            (location_key, &subject, remains_in_queue)
        {
            state.insert_location(location_key, subject.clone(), kind == EventKind::Delivered);
        }
        let queues = targets
            .iter()
            .filter(|target| target.timing == Timing::Immediate)
            .take(QUEUES_NAMED_MAX);
        let is_shown =
            self.filter.bodies && matches!(kind, EventKind::Published | EventKind::Delivered);
        let involved = location.map(|(queue, _)| queue).into_iter();
        state.push(Event {
            exclusive_queues: list_exclusive_names(
                involved.chain(queues.clone().map(|target| &*target.queue)),
            ),
            queue: location.and_then(|(queue, _)| get_queue_name(queue)),
            queues: queues.map(|target| target.queue.name.clone()).collect(),
            client: client.map(build_actor),
            content: message.filter(|_| is_shown).map(truncate_body),
            reason,
            due,
            ..build_empty_event(time, kind, subject)
        });
    }

    pub(super) fn record_location(&self, queue: &Queue, seq: Seq, message: &Message) {
        let mut state = self.state.lock();
        if get_trace_id(message).is_some_and(|trace_id| state.followed.contains(&trace_id)) {
            state.insert_location((queue.id, seq), build_subject(message), false);
        }
    }

    pub(super) fn record_discards(
        &self,
        queue: &Queue,
        seqs: Range<Seq>,
        count: u64,
        reason: DiscardReason,
        time: Timestamp,
    ) {
        let mut state = self.state.lock();
        let build_event = |subject| Event {
            queue: get_queue_name(queue),
            exclusive_queues: list_exclusive_names([queue]),
            reason: Some(reason),
            ..build_empty_event(time, EventKind::Discarded, subject)
        };
        let location_keys = (queue.id, seqs.start)..(queue.id, seqs.end);
        let discarded: Vec<_> = state
            .locations
            .extract_if(location_keys, |_, (_, is_delivered)| !*is_delivered)
            .collect();
        let unknown_count = count.saturating_sub(discarded.len() as u64);
        discarded.into_iter().for_each(|(_, (subject, _))| state.push(build_event(Some(subject))));
        let unknown =
            EventRef { location: Some((queue, seqs.start)), ..EventRef::discarded(None, reason) };
        if unknown_count > 0 && self.matches(&unknown) {
            state.push(Event { messages: unknown_count, ..build_event(None) });
        }
    }

    fn matches(&self, &EventRef { message, location, client, targets, .. }: &EventRef<'_>) -> bool {
        let TraceFilter { exchange, queue, client: client_filter, message_id, .. } = &self.filter;
        let matches_filter = |expected: &Option<String>, predicate: &dyn Fn(&str) -> bool| {
            expected.as_deref().is_none_or(predicate)
        };
        let (parts, source_queue) = (message.map(Message::parts), location.map(|(queue, _)| queue));
        let queues = || source_queue.into_iter().chain(targets.iter().map(|target| &*target.queue));
        let get_message_id = || message?.properties().message_id;
        matches_filter(exchange, &|name| {
            parts.is_some_and(|parts| parts.exchange == name.as_bytes())
        }) && matches_filter(queue, &|name| {
            queues().any(|queue| *queue.name == *name && !queue.is_delay_queue())
        }) && matches_filter(message_id, &|expected| get_message_id() == Some(expected.as_bytes()))
            && matches_filter(client_filter, &|name| {
                client.is_some_and(|client| has_name(client, name))
            })
            && self
                .key_matcher
                .as_ref()
                .is_none_or(|key| parts.is_some_and(|parts| key.matches(parts.key)))
    }
}

impl SessionState {
    fn push(&mut self, event: Event) {
        if self.event_bytes >= EVENT_BYTES_MAX {
            self.skipped += 1;
            return;
        }
        let names = event.queues.iter().chain(&event.exclusive_queues);
        let name_bytes: usize = names.map(|name| name.len() + size_of_val(name)).sum();
        let content_bytes =
            event.content.as_ref().map_or(0, |content_bytes| content_bytes.as_bytes().len());
        let key_bytes = event.subject.as_ref().map_or(0, |subject| subject.key.len());
        self.event_bytes += OVERHEAD_BYTES + name_bytes + content_bytes + key_bytes;
        self.events.push(event);
    }

    fn follow(&mut self, trace_id: Option<u64>) {
        self.followed.extend(trace_id);
        if self.followed.len() > FOLLOWED_MAX {
            self.followed.pop_first();
        }
    }

    fn insert_location(
        &mut self,
        location_key: (Id, Seq),
        subject: Arc<Subject>,
        is_delivered: bool,
    ) {
        let bytes = OVERHEAD_BYTES + subject.key.len();
        self.locations.insert(location_key, (subject, is_delivered));
        self.location_order.push_back((location_key, bytes));
        self.location_bytes += bytes;
        while let Some((oldest, bytes)) =
            self.location_order.pop_front_if(|_| self.location_bytes > LOCATION_BYTES_MAX)
        {
            self.locations.remove(&oldest);
            self.location_bytes -= bytes;
        }
    }
}

fn build_empty_event(time: Timestamp, kind: EventKind, subject: Option<Arc<Subject>>) -> Event {
    let (queue, queues, client, reason, due, content, exclusive_queues) = Default::default();
    Event {
        time,
        kind,
        subject,
        messages: 1,
        queue,
        queues,
        client,
        reason,
        due,
        content,
        exclusive_queues,
    }
}

fn list_exclusive_names<'a>(queues: impl IntoIterator<Item = &'a Queue>) -> Vec<Box<str>> {
    queues
        .into_iter()
        .filter(|queue| queue.get_exclusive_client().is_some())
        .filter_map(get_queue_name)
        .collect()
}

fn get_queue_name(queue: &Queue) -> Option<Box<str>> {
    (!queue.is_delay_queue()).then(|| queue.name.clone())
}

fn build_subject(message: &Message) -> Arc<Subject> {
    let parts = message.parts();
    Arc::new(Subject {
        trace_id: get_trace_id(message),
        exchange: String::from_utf8_lossy(parts.exchange).into(),
        key: parts.key.into(),
        message_id: message.properties().message_id.map(Into::into),
        body_bytes: parts.body.len(),
    })
}

fn truncate_body(message: &Message) -> Message {
    let parts = message.parts();
    let body = &parts.body[..parts.body.len().min(BODY_BYTES_MAX)];
    Message::from_checked_parts(Parts { body, ..parts }, &message.properties(), false)
}

fn build_actor(client: &ConnectionInfo) -> Actor {
    let (name, user) = (client.name(), client.user.name().into());
    Actor { name, protocol: client.protocol, user, client_id: client.client_id().map(Into::into) }
}

fn has_name(client: &ConnectionInfo, name: &str) -> bool {
    client.user.name() == name
        || client.client_id() == Some(name)
        || (name.contains(" -> ") && client.name() == name)
}
