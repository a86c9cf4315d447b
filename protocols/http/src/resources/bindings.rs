//! Bindings, including the default exchange's implicit binding to each queue.

use std::borrow::Cow;
use std::collections::BTreeMap;

use axum::http::{StatusCode, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use pollster::FutureExt;
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};
use trivium_broker::admin::{BindingView, QueueView};
use trivium_broker::{Bind, Table, Target};

use super::{exchanges, queues};
use crate::context::{Reply, RequestContext};
use crate::error::{ApiError, Result};
use crate::json::{JsonValue, Object, table_to_json};
use crate::json_writer::JsonObjectWriter;
use crate::list::Row;

const ESCAPED_IN_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_KEY.remove(b'~');

/// A binding in a definitions file.
#[derive(Deserialize, Serialize)]
pub struct Binding {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    pub source: String,
    pub destination: String,
    pub destination_type: DestinationType,
    #[serde(default, deserialize_with = "deserialize_routing_key")]
    pub routing_key: String,
    #[serde(default)]
    pub arguments: Object,
}

/// RabbitMQ exports null for a binding that was created with that over HTTP.
fn deserialize_routing_key<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DestinationType {
    Queue,
    Exchange,
}

impl DestinationType {
    pub fn from_target(target: Target<'_>) -> (Self, &str) {
        match target {
            Target::Queue(name) => (Self::Queue, name),
            Target::Exchange(name) => (Self::Exchange, name),
        }
    }

    pub fn to_target(self, name: &str) -> Target<'_> {
        if self == Self::Queue { Target::Queue(name) } else { Target::Exchange(name) }
    }
}

pub fn list_bindings(context: &RequestContext) -> Result<Reply> {
    let vhost = context.find_segment("vhost");
    let implicit = context.admin.queues(vhost)?.into_iter().map(BindingRow::Implicit);
    context.reply_with_list(implicit.chain(to_explicit_rows(context.admin.bindings(vhost)?)))
}

pub fn list_from_exchange(context: &RequestContext) -> Result<Reply> {
    let exchange = exchanges::find_exchange(context)?;
    match exchange.name() {
        "" => context.reply_with_list(
            context.admin.queues(Some(context.vhost()))?.into_iter().map(BindingRow::Implicit),
        ),
        _ => context.reply_with_list(to_explicit_rows(exchange.bindings_from())),
    }
}

pub fn list_to_exchange(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(to_explicit_rows(exchanges::find_exchange(context)?.bindings_to()))
}

pub fn list_to_queue(context: &RequestContext) -> Result<Reply> {
    context.reply_with_list(iter_queue_bindings(queues::find_queue(context)?))
}

pub fn list_between(context: &RequestContext) -> Result<Reply> {
    context.admin.vhost(context.vhost())?;
    parse_target(context)?;
    // As in RabbitMQ, a missing queue or exchange has no bindings.
    match find_all_between(context) {
        Err(error) if error.is_not_found() => context.reply_with_list(Vec::<BindingRow>::new()),
        bindings => context.reply_with_list(bindings?),
    }
}

pub fn get_binding(context: &RequestContext) -> Result<Reply> {
    context.reply_with_row(find_binding(context)?)
}

pub fn create_binding(context: &RequestContext) -> Result<Reply> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Request {
        routing_key: String,
        arguments: Object,
    }
    let (mut client, Request { routing_key, arguments }) =
        (context.create_client()?, context.parse_body()?);
    let (source, arguments) = (context.get_exchange_name("exchange"), arguments.0.as_table());
    let bind = Bind { source, target: parse_target(context)?, key: &routing_key, arguments };
    client.bind(bind).block_on()?;
    let [destination, key] = [context.get_segment("destination"), &build_properties_key(bind)]
        .map(|segment| utf8_percent_encode(segment, ESCAPED_IN_PATH).to_string());
    Reply::from_response((
        StatusCode::CREATED,
        [(header::LOCATION, format!("{destination}/{key}"))],
    ))
}

pub fn delete_binding(context: &RequestContext) -> Result<Reply> {
    context.create_client()?.unbind(find_binding(context)?.as_bind()).block_on()?;
    Reply::no_content()
}

fn parse_target(context: &RequestContext) -> Result<Target<'_>> {
    match context.get_segment("kind") {
        "q" => Ok(Target::Queue(context.get_segment("destination"))),
        "e" => Ok(Target::Exchange(context.get_exchange_name("destination"))),
        _ => Err(ApiError::not_found()),
    }
}

fn find_all_between(context: &RequestContext) -> Result<Vec<BindingRow>> {
    let source = exchanges::find_exchange(context)?;
    let mut bindings: Vec<_> = match parse_target(context)? {
        Target::Queue(name) => {
            iter_queue_bindings(context.admin.queue(context.vhost(), name)?).collect()
        }
        Target::Exchange(name) => {
            to_explicit_rows(context.admin.exchange(context.vhost(), name)?.bindings_to()).collect()
        }
    };
    bindings.retain(|binding| binding.as_bind().source == source.name());
    Ok(bindings)
}

/// Finds the binding whose `properties_key` is the path's `key` segment. Tools encode that key
/// twice, as RabbitMQ lists it, or only once, or send the routing key itself.
fn find_binding(context: &RequestContext) -> Result<BindingRow> {
    let (mut bindings, path_key) = (find_all_between(context)?, context.get_segment("key"));
    let (key, hash) = path_key.split_at(path_key.find('~').unwrap_or(path_key.len()));
    let decoded = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned();
    let find = |expected: String| {
        bindings.iter().position(|binding| build_properties_key(binding.as_bind()) == expected)
    };
    let index = find(encode_key(&decoded) + hash).or_else(|| find(encode_key(path_key)));
    Ok(bindings.swap_remove(index.ok_or_else(ApiError::not_found)?))
}

fn encode_key(routing_key: &str) -> String {
    utf8_percent_encode(routing_key, ESCAPED_IN_KEY).to_string().replace("%20", "+")
}

/// Builds the key that distinguishes `bind` from other bindings with the same source and
/// destination. Tools compute it themselves for a binding without arguments, so that form is
/// exactly RabbitMQ's.
fn build_properties_key(bind: Bind<'_>) -> String {
    let key = encode_key(bind.key);
    if bind.arguments.is_empty() {
        return if key.is_empty() { "~".into() } else { key };
    }
    let fields = bind
        .arguments
        .fields()
        .map(|field| (String::from_utf8_lossy(field.name), JsonValue(field.value)));
    let sorted = serde_json::to_vec(&BTreeMap::from_iter(fields)).unwrap_or_default();
    format!("{key}~{}", BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(sorted)[..9]))
}

enum BindingRow {
    Implicit(QueueView),
    Explicit(BindingView),
}

fn to_explicit_rows(bindings: Vec<BindingView>) -> impl Iterator<Item = BindingRow> {
    bindings.into_iter().map(BindingRow::Explicit)
}

fn iter_queue_bindings(queue: QueueView) -> impl Iterator<Item = BindingRow> {
    to_explicit_rows(queue.bindings()).chain([BindingRow::Implicit(queue)])
}

impl BindingRow {
    fn as_bind(&self) -> Bind<'_> {
        match self {
            Self::Explicit(binding) => binding.as_bind(),
            Self::Implicit(queue) => Bind {
                source: "",
                target: Target::Queue(queue.name()),
                key: queue.name(),
                arguments: Table::default(),
            },
        }
    }
}

impl Row for BindingRow {
    fn vhost(&self) -> &str {
        match self {
            Self::Implicit(queue) => queue.vhost(),
            Self::Explicit(binding) => binding.vhost(),
        }
    }

    fn name(&self) -> Cow<'_, str> {
        let bind = self.as_bind();
        [bind.source, DestinationType::from_target(bind.target).1, bind.key].join("\n").into()
    }

    fn describe(&self, _: &RequestContext, out: &mut JsonObjectWriter) {
        let bind = self.as_bind();
        let (kind, destination) = DestinationType::from_target(bind.target);
        out.put("source", bind.source);
        out.put("vhost", self.vhost());
        out.put("destination", destination);
        out.put("destination_type", kind);
        out.put("routing_key", bind.key);
        out.put("arguments", table_to_json(bind.arguments));
        out.put_with("properties_key", || build_properties_key(bind));
    }
}
