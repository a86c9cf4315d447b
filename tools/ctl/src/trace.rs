//! The live trace.

use std::io::{BufRead, BufReader};
use std::num::NonZeroU64;

use serde_json::Value;

use super::column::{as_items, format_plain, format_time, join};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::output::print_warning;
use super::{Ctl, vhosts};

/// The optional fields of an event's line: a label, and the JSON pointer of its value.
const FIELDS: &[(&str, &str)] = &[
    ("node", "/node"),
    ("exchange", "/exchange"),
    ("key", "/routing_key"),
    ("queue", "/queue"),
    ("queues", "/queues"),
    ("reason", "/reason"),
    ("message_id", "/message_id"),
    ("bytes", "/payload_bytes"),
    ("protocol", "/client/protocol"),
    ("user", "/client/user"),
    ("client_id", "/client/client_id"),
    ("connection", "/client/name"),
    ("properties", "/properties"),
];

#[derive(clap::Args)]
pub struct Trace {
    /// Only messages published to this exchange
    #[arg(short, long)]
    exchange: Option<String>,
    /// Only routing keys that match this pattern, with * and # as in a topic binding
    #[arg(short, long, value_name = "PATTERN")]
    key: Option<String>,
    /// Only messages that pass through this queue
    #[arg(long)]
    queue: Option<String>,
    /// Only messages of this connection name, user or MQTT client id
    #[arg(long)]
    client: Option<String>,
    /// Only messages with this message id
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// Show properties and bodies too
    #[arg(long)]
    bodies: bool,
    /// End after this many events
    #[arg(short, long)]
    count: Option<NonZeroU64>,
}

impl Trace {
    pub fn run(self, ctl: &Ctl) -> Result {
        let (api, vhost) = (ctl.get_api()?, &ctl.vhost);
        let stream = (api.request(&["trace", vhost])?)
            .query("exchange", self.exchange)
            .query("key", self.key)
            .query("queue", self.queue)
            .query("client", self.client)
            .query("message_id", self.message_id)
            .query("bodies", self.bodies.then_some(true))
            .stream()
            .or_not_found(ExitStatus::BadData, vhosts::format_not_found(vhost))?;
        ctl.out.suppress_default_output();
        let mut printed_count = 0;
        for line in BufReader::new(stream).lines() {
            let event: Value = match line.map_err(|error| api.to_transport_error(error)) {
                Ok(heartbeat) if heartbeat.is_empty() => continue,
                Ok(line) => api.parse_json(line.as_bytes())?,
                Err(CtlError { exit_status: ExitStatus::Timeout, .. }) => return Ok(()),
                Err(error) => return Err(error),
            };
            if event["event"] == "started" {
                if !ctl.out.is_quiet() {
                    print_warning(format!("Tracing vhost {vhost} ..."));
                }
                continue;
            }
            ctl.out.print_result(&event, [describe_event(&event)])?;
            printed_count += u64::from(event["event"] != "skipped" && event["event"] != "missing");
            if self.count.is_some_and(|count| count.get() == printed_count) {
                return Ok(());
            }
        }
        Err(CtlError::new(ExitStatus::Unavailable, "the broker ended the trace"))
    }
}

fn describe_event(event: &Value) -> String {
    let kind = format_plain(&event["event"]);
    if kind == "skipped" {
        return format!("skipped {} events, which came faster than they were read", event["count"]);
    }
    if kind == "missing" {
        return match as_items(&event["nodes"]) {
            [] => "all nodes are traced again".into(),
            nodes => format!("missing the events of {}", join(nodes, ", ", format_token)),
        };
    }
    let id =
        if event["trace_id"].is_null() { "?".to_owned() } else { format_plain(&event["trace_id"]) };
    let mut tokens = vec![format_time(&event["time"]), format!("#{id}"), format!("{kind:<13}")];
    for (label, pointer) in FIELDS {
        if let Some(value) = event.pointer(pointer).filter(|value| !value.is_null()) {
            tokens.push(format!("{label}={}", format_token(value)));
        }
    }
    if !event["due"].is_null() {
        tokens.push(format!("due={}", format_time(&event["due"])));
    }
    if !event["payload"].is_null() {
        let label = if event["payload_encoding"] == "base64" { "body_base64" } else { "body" };
        tokens.push(format!("{label}={}", event["payload"]));
    }
    tokens.join(" ")
}

/// Formats `value`, in quotes if it is empty or has a character that could be read as a separator.
fn format_token(value: &Value) -> String {
    let is_bare = |character: char| character.is_alphanumeric() || "-_./:$@".contains(character);
    match value.as_str() {
        Some(text) if !text.is_empty() && text.chars().all(is_bare) => text.to_owned(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::describe_event;

    #[test]
    fn event_is_one_line_with_quoted_fields() {
        let published = json!({
            "time": 0, "event": "published", "trace_id": 7, "exchange": "",
            "routing_key": "a user=root", "queues": ["q"], "message_id": null,
            "client": {"protocol": "mqtt", "user": "sensor"},
            "payload": "1\n2", "payload_encoding": "string",
        });
        assert_eq!(
            describe_event(&published),
            concat!(
                r#"1970-01-01T00:00:00.000Z #7 published     exchange="" key="a user=root" "#,
                r#"queues=["q"] protocol=mqtt user=sensor body="1\n2""#
            )
        );
        let acked = json!({"time": 0, "event": "acked", "trace_id": null, "queue": "q"});
        assert_eq!(describe_event(&acked), "1970-01-01T00:00:00.000Z #? acked         queue=q");
    }
}
