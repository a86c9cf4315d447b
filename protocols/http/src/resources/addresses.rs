//! Publishes a message, or explains its routing, for an address of any protocol.

use serde::Deserialize;
use serde_json::json;
use trivium_broker::admin::{Hop, Verdict};
use trivium_broker::{Address, Parts, Protocol};

use super::bindings::DestinationType;
use super::messages::publish_message;
use crate::context::{Reply, RequestContext, resolve_exchange_name};
use crate::error::{ApiError, Result};
use crate::json::table_to_json;
use crate::json_writer::JsonObjectWriter;
use crate::message::PropertiesInput;

pub fn publish(context: &RequestContext) -> Result<Reply> {
    publish_message(context, &parse_address(context)?)
}

pub fn explain_route(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        #[serde(default)]
        properties: PropertiesInput,
    }
    let Address { exchange, key, delay_ms } = parse_address(context)?;
    let properties = &context.parse_body::<Request>()?.properties.as_properties().to_vec();
    let parts = Parts { exchange: exchange.as_bytes(), key: &key, properties, ..Parts::default() };
    let mut explanation = context.admin.explain(context.vhost(), parts)?;
    if let Some(delay_ms) = delay_ms {
        let delayed = Verdict::Held(context.admin.broker().now().after(delay_ms));
        explanation.verdicts.insert(0, (exchange.clone(), delayed));
        explanation.queues.clear();
    }
    context.reply_with_object(|out| {
        out.put("exchange", &exchange);
        out.put("routing_key", String::from_utf8_lossy(&key));
        out.put("queues", &explanation.queues);
        out.put_array("steps", &explanation.hops, describe_hop);
        out.put_array("outcomes", &explanation.verdicts, |(exchange, outcome), out| {
            out.put("exchange", exchange);
            out.put_fields(&match outcome {
                Verdict::Held(due) => {
                    json!({"outcome": "held", "due": context.admin.broker().to_wall_time(*due).0})
                }
                Verdict::Dropped => json!({"outcome": "dropped"}),
                Verdict::Duplicate => json!({"outcome": "duplicate"}),
                Verdict::Failed => json!({"outcome": "failed"}),
            });
        });
        out.put("hidden", explanation.hidden);
    })
}

fn describe_hop(hop: &Hop, out: &mut JsonObjectWriter) {
    let (kind, key, arguments) = match &hop.binding {
        Some((key, arguments)) => ("binding", key.as_str(), arguments.as_table()),
        None if hop.is_to_exchange => ("alternate", "", Default::default()),
        None => ("default", hop.target.as_str(), Default::default()),
    };
    out.put("source", &hop.source);
    out.put("destination", &hop.target);
    out.put(
        "destination_type",
        if hop.is_to_exchange { DestinationType::Exchange } else { DestinationType::Queue },
    );
    out.put("kind", kind);
    out.put("routing_key", key);
    out.put("arguments", table_to_json(arguments));
}

fn parse_address(context: &RequestContext) -> Result<Address> {
    #[derive(Deserialize)]
    struct Request {
        exchange: Option<String>,
        #[serde(default)]
        routing_key: String,
        mqtt_topic: Option<String>,
        stomp_destination: Option<String>,
    }
    let Request { exchange, routing_key, mqtt_topic, stomp_destination } = context.parse_body()?;
    Ok(match (exchange, mqtt_topic, stomp_destination) {
        (Some(name), None, None) => Address {
            exchange: resolve_exchange_name(&name).into(),
            key: routing_key.into(),
            delay_ms: None,
        },
        (None, Some(topic), None) => context.admin.locate(Protocol::Mqtt, &topic)?,
        (None, None, Some(destination)) => context.admin.locate(Protocol::Stomp, &destination)?,
        _ => {
            return Err(ApiError::bad_request(
                "give one of exchange, mqtt_topic and stomp_destination",
            ));
        }
    })
}
