//! A live trace, as one line of JSON for each event.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;
use trivium_broker::admin::{ClusterNode, Event, EventKind, Trace, TraceFilter};

use crate::context::{Reply, RequestContext, resolve_exchange_name};
use crate::error::Result;
use crate::json_writer::{Columns, JsonObjectWriter};
use crate::message::{self, BodyFormat};
use crate::peers::{Cursor, encode};

/// An empty line at this interval keeps proxies from closing an idle stream, and detects a
/// disconnected reader.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);

/// How often nodes that have joined or reconnected are added to the trace.
const ATTACH_INTERVAL: Duration = Duration::from_secs(1);

pub fn stream_trace(context: &RequestContext) -> Result<Reply> {
    let get_param = |name| context.get_query_param(name).map(String::from);
    let filter = TraceFilter {
        exchange: context
            .get_query_param("exchange")
            .map(|name| resolve_exchange_name(name).into()),
        key: get_param("key"),
        queue: get_param("queue"),
        client: get_param("client"),
        message_id: get_param("message_id"),
        bodies: context.is_flag_set("bodies"),
    };
    let (body_format, trace) =
        (BodyFormat::from_query(context)?, context.admin.trace(context.vhost(), filter)?);
    let mut local = LocalTrace { trace, body_format };
    if context.is_relayed {
        let fetch_page =
            move |context: &RequestContext, _: &[usize]| Some(encode(&local.take_lines(context)?));
        return Ok(Reply::Cursor(encode(&()), Box::new(fetch_page)));
    }
    let mut remote = RemoteTraces::default();
    remote.attach_new_nodes(context);
    let (mut start_line, mut last_write) =
        (Some(b"{\"event\":\"started\"}\n".to_vec()), Instant::now());
    let chunks = move |context: &RequestContext| {
        let mut text = start_line.take().unwrap_or_default();
        let mut lines = remote.take_lines(context);
        lines.extend(local.take_lines(context)?);
        if context.cluster().is_some() {
            lines.sort_by_key(|&(order, _)| order);
        }
        lines.iter().for_each(|(_, line)| text.extend_from_slice(line));
        if text.is_empty() && last_write.elapsed() >= KEEPALIVE_INTERVAL {
            text.push(b'\n');
        }
        last_write = if text.is_empty() { last_write } else { Instant::now() };
        Some(text)
    };
    Ok(Reply::Live("application/x-ndjson", Box::new(chunks)))
}

/// A sort key and a line. Lines sort by time; within a millisecond a publish comes first.
type Line = ((u64, bool), Bytes);

fn build_line(order: (u64, bool), describe: impl FnOnce(&mut JsonObjectWriter)) -> Line {
    let mut text = Vec::new();
    JsonObjectWriter::write(&mut text, &Columns::default(), describe);
    text.push(b'\n');
    (order, text.into())
}

/// The sort key of a line about the trace itself, which sorts last.
const STATUS_LINE_ORDER: (u64, bool) = (u64::MAX, true);

/// This node's events.
struct LocalTrace {
    trace: Trace,
    body_format: BodyFormat,
}

impl LocalTrace {
    /// Returns the new lines, or `None` once the trace must end.
    fn take_lines(&mut self, context: &RequestContext) -> Option<Vec<Line>> {
        let node = context.cluster().map(|_| context.node_name());
        let is_allowed = context.check_authentication().is_ok() && self.trace.is_permitted();
        if !is_allowed || context.admin.broker().is_stopping() {
            return None;
        }
        let (events, skipped) = self.trace.take();
        let lines = events.iter().map(|event| {
            build_line((event.time.0, event.kind != EventKind::Published), |out| {
                describe_event(event, self.body_format, out);
                out.put_optional("node", node);
            })
        });
        let skipped = (skipped > 0).then(|| {
            build_line(STATUS_LINE_ORDER, |out| {
                out.put("event", "skipped");
                out.put("count", skipped);
                out.put_optional("node", node);
            })
        });
        Some(lines.chain(skipped).collect())
    }
}

/// The other nodes' events.
#[derive(Default)]
struct RemoteTraces {
    cursors: Vec<Cursor>,
    attached_at: Option<Instant>,
    /// The untraced nodes, as last reported to the reader.
    reported_missing: BTreeSet<String>,
}

impl RemoteTraces {
    /// Starts tracing the nodes that are not traced yet.
    fn attach_new_nodes(&mut self, context: &RequestContext) {
        // The cluster status cached in `context` dates from the start of the trace.
        let Some(cluster) = context.admin.cluster() else { return };
        let is_traced =
            |node: &ClusterNode| self.cursors.iter().any(|cursor| cursor.node.id == node.id);
        context.missing_nodes.lock().clear();
        let opened =
            context.open_cursors(context.peers_in(&cluster).filter(|node| !is_traced(node)));
        self.cursors.extend(opened.into_iter().map(|(cursor, ())| cursor));
        self.attached_at = Some(Instant::now());
    }

    fn take_lines(&mut self, context: &RequestContext) -> Vec<Line> {
        if self.attached_at.is_some_and(|time| time.elapsed() > ATTACH_INTERVAL) {
            self.attach_new_nodes(context);
        }
        let pages = context
            .fetch_next_pages::<Vec<Line>>(self.cursors.iter().map(|cursor| (cursor, Vec::new())));
        let mut responded = pages.iter().map(Option::is_some);
        self.cursors.retain(|_| responded.next() == Some(true));
        let mut lines = Vec::from_iter(pages.into_iter().flatten().flatten());
        let missing = context.missing_nodes.lock();
        if self.reported_missing != *missing {
            self.reported_missing.clone_from(&missing);
            lines.push(build_line(STATUS_LINE_ORDER, |out| {
                out.put("event", "missing");
                out.put("nodes", &*missing);
            }));
        }
        lines
    }
}

fn describe_event(event: &Event, body_format: BodyFormat, out: &mut JsonObjectWriter) {
    out.put("time", event.time.0);
    out.put("event", event.kind.name());
    out.put("trace_id", event.subject.as_ref().and_then(|subject| subject.trace_id));
    match &event.subject {
        Some(subject) => {
            out.put("exchange", &subject.exchange);
            out.put("routing_key", String::from_utf8_lossy(&subject.key));
            out.put_optional(
                "message_id",
                subject.message_id.as_deref().map(String::from_utf8_lossy),
            );
            out.put("payload_bytes", subject.body_bytes);
        }
        None => out.put("count", event.messages),
    }
    out.put_optional("queue", event.queue.as_ref());
    let is_routing = matches!(event.kind, EventKind::Published | EventKind::Released);
    out.put_optional(
        "queues",
        Some(&event.queues).filter(|queues| is_routing || !queues.is_empty()),
    );
    if let Some(client) = &event.client {
        out.put_object("client", |out| {
            out.put("name", &client.name);
            out.put("protocol", client.protocol.name());
            out.put("user", &client.user);
            out.put_optional("client_id", client.client_id.as_ref());
        });
    }
    out.put_optional("reason", event.reason.map(|reason| reason.name()));
    out.put_optional("due", event.due.map(|due| due.0));
    if let Some(content) = &event.content {
        let bytes = event.subject.as_ref().map_or(0, |subject| subject.body_bytes);
        message::describe_contents(content, bytes, body_format, out);
    }
}
