//! Publishes and gets messages, and explains their routing.

use std::ffi::OsString;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use trivium_http::PAGE_ITEMS_MAX;

use super::api::Request;
use super::column::{as_items, build_columns};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::{Ctl, explain, policies, queues, read_stdin};

/// The page size and the body truncation of a message listing.
#[derive(clap::Args)]
pub struct PageArgs {
    /// Show this many messages
    #[arg(short, long, default_value_t = 50)]
    count: u64,
    /// Truncate bodies to this size; 0 disables truncation
    #[arg(long, value_name = "BYTES", default_value_t = 1000)]
    truncate: u64,
}

impl PageArgs {
    pub fn apply<'a>(&self, request: Request<'a>) -> Request<'a> {
        request.query("count", Some(self.count)).query("truncate", Some(self.truncate))
    }
}

/// The destination of a message, as an address of any protocol.
#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Address {
    /// The exchange [default: the default exchange, which routes by queue name]
    #[arg(short, long)]
    exchange: Option<String>,
    /// The routing key
    #[arg(short = 'k', long, visible_alias = "key", value_name = "KEY")]
    routing_key: Option<String>,
    /// An MQTT topic, instead of an exchange and a key
    #[arg(long, value_name = "TOPIC", conflicts_with_all = ["exchange", "routing_key"])]
    mqtt_topic: Option<String>,
    /// A STOMP destination, instead of an exchange and a key
    #[arg(long, value_name = "DESTINATION")]
    #[arg(conflicts_with_all = ["exchange", "routing_key", "mqtt_topic"])]
    stomp_destination: Option<String>,
}

/// The parts of a message that can affect its routing.
#[derive(clap::Args)]
pub struct Envelope {
    #[command(flatten)]
    address: Address,
    /// A header with a string value; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
    /// AMQP properties, such as '{"delivery_mode":2,"headers":{"x-delay":5000}}'
    #[arg(long, value_name = "JSON", default_value = "{}")]
    properties: String,
}

impl Envelope {
    fn into_json(self) -> Result<Value> {
        let invalid = |text: &str| CtlError::new(ExitStatus::BadData, text);
        let Value::Object(mut properties) = policies::parse_json_argument(&self.properties)? else {
            return Err(invalid("--properties takes a JSON object"));
        };
        for header in &self.headers {
            let pair = header.split_once('=');
            let (name, value) = pair.ok_or_else(|| invalid("--header takes NAME=VALUE"))?;
            let headers = properties.entry("headers").or_insert(Map::new().into()).as_object_mut();
            let headers = headers.ok_or_else(|| invalid("`headers` takes a JSON object"))?;
            headers.insert(name.to_owned(), value.into());
        }
        let mut json = match self.address {
            Address { mqtt_topic: Some(topic), .. } => json!({"mqtt_topic": topic}),
            Address { stomp_destination: Some(destination), .. } => {
                json!({"stomp_destination": destination})
            }
            Address { exchange, routing_key, .. } => json!({
                "exchange": exchange.unwrap_or_default(),
                "routing_key": routing_key.unwrap_or_default(),
            }),
        };
        json["properties"] = properties.into();
        Ok(json)
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Publish a message
    Publish {
        #[command(flatten)]
        envelope: Envelope,
        /// Keep the message across restarts, in durable queues; the default
        #[arg(long)]
        persistent: bool,
        /// Do not keep the message across restarts
        #[arg(long, conflicts_with = "persistent")]
        transient: bool,
        /// Keep the message as the retained message of its MQTT topic
        #[arg(long)]
        retain: bool,
        /// Read from standard input if omitted
        body: Option<OsString>,
    },
    /// Get messages from the head of a queue, and leave them there unless --ack is given
    Get {
        queue: String,
        /// Get up to this many
        #[arg(short, long, default_value_t = 1)]
        count: u64,
        /// Remove the messages from the queue
        #[arg(long)]
        ack: bool,
        /// Print only the bodies, byte for byte
        #[arg(long)]
        raw: bool,
    },
    /// Show how a message would be routed, without publishing it
    Explain(Envelope),
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::Publish { envelope, persistent, transient, retain, body } => {
                let mut message = envelope.into_json()?;
                let mode = &mut message["properties"]["delivery_mode"];
                if persistent || transient || mode.is_null() {
                    *mode = if transient { 1 } else { 2 }.into();
                }
                message["retain"] = retain.into();
                publish_message(ctl, message, body)
            }
            Self::Get { queue, count, ack, raw } => get_messages(ctl, &queue, count, ack, raw),
            Self::Explain(envelope) => {
                let route = ctl.request(&["explain", &ctl.vhost])?.post(envelope.into_json()?)?;
                ctl.out.print_result(&route, explain::describe_route(&route))
            }
        }
    }
}

fn publish_message(ctl: &Ctl, mut message: Value, body: Option<OsString>) -> Result {
    let request = ctl.request(&["publish", &ctl.vhost])?;
    let bytes = body.map_or_else(read_stdin, |body| Ok(body.into_encoded_bytes()))?;
    message["payload"] = BASE64_STANDARD.encode(bytes).into();
    message["payload_encoding"] = "base64".into();
    let response = request.post(message)?;
    let line = match response["routed"] == true {
        true => "Message published",
        false => "Message published, but it reached no queue",
    };
    ctl.out.print_result(&response, [line])
}

fn get_messages(ctl: &Ctl, queue: &str, count: u64, ack: bool, raw: bool) -> Result {
    let messages =
        if ack { consume_messages(ctl, queue, count) } else { peek_messages(ctl, queue, count) };
    let messages =
        messages.or_not_found(ExitStatus::BadData, queues::format_not_found(ctl, queue))?;
    if !raw {
        let names = "exchange routing_key redelivered properties payload_encoding payload";
        return ctl.out.print_records(&messages, &build_columns(names, &[]));
    }
    ctl.out.suppress_default_output();
    messages.iter().try_for_each(|message| ctl.out.print_bytes(&decode_body(message)?))
}

fn consume_messages(ctl: &Ctl, queue: &str, count: u64) -> Result<Vec<Value>> {
    let request = ctl.request(&["queues", &ctl.vhost, queue, "get"])?;
    Ok(as_items(&request.post(json!({"count": count, "ackmode": "ack_requeue_false"}))?).into())
}

/// Browses the queue, since getting and requeueing a message counts towards its delivery limit.
fn peek_messages(ctl: &Ctl, queue: &str, count: u64) -> Result<Vec<Value>> {
    let mut messages = Vec::new();
    while let remaining @ 1.. = count.saturating_sub(messages.len() as u64) {
        let page = PageArgs { count: remaining.min(PAGE_ITEMS_MAX as u64), truncate: 0 };
        let request = page.apply(ctl.request(&["queues", &ctl.vhost, queue, "messages"])?);
        match as_items(&request.query("offset", Some(messages.len())).get()?["items"]) {
            [] => break,
            batch => messages.extend_from_slice(batch),
        }
    }
    Ok(messages)
}

fn decode_body(message: &Value) -> Result<Vec<u8>> {
    let payload = message["payload"].as_str().unwrap_or_default();
    if message["payload_encoding"] != "base64" {
        return Ok(payload.into());
    }
    BASE64_STANDARD.decode(payload).map_err(|error| {
        CtlError::new(
            ExitStatus::Software,
            format!("the broker sent a body with invalid base64: {error}"),
        )
    })
}
