//! Publishes a message, and gets messages from a queue.

use std::time::Duration;

use axum::http::StatusCode;
use pollster::FutureExt;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use trivium_broker::adapter::ClientEvent;
use trivium_broker::limits::UNACKED_MAX;
use trivium_broker::{
    Ack, Address, ChannelId, Client, Delivery, DeliveryTags, GetResponse, Outcome, Parts, Protocol,
    Publish,
};

use crate::context::{Reply, RequestContext, build_json_response};
use crate::error::{ApiError, Result};
use crate::json::{Flag, Int};
use crate::json_writer::{JsonObjectWriter, append_separator};
use crate::limits::BODY_BYTES_MAX;
use crate::message::{self, BodyFormat, Encoding, PropertiesInput};

/// How often a wait for a disk read checks whether the node is stopping.
const DISK_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A message to publish, without its address.
#[derive(Deserialize)]
struct OutgoingMessage {
    payload: String,
    #[serde(default)]
    payload_encoding: Encoding,
    #[serde(default)]
    properties: PropertiesInput,
    #[serde(default)]
    retain: Flag,
}

pub fn publish_to_exchange(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        routing_key: String,
    }
    let (exchange, key) = (
        context.get_exchange_name("exchange").into(),
        context.parse_body::<Request>()?.routing_key,
    );
    publish_message(context, &Address { exchange, key: key.into(), delay_ms: None })
}

/// Rejects oversized properties before they are parsed, which takes many times their size.
fn check_properties_size(context: &RequestContext) -> Result<()> {
    #[derive(Deserialize)]
    struct Request {
        properties: Option<Box<RawValue>>,
    }
    if context.body.len() > BODY_BYTES_MAX
        && let Some(properties) = context.parse_body::<Request>()?.properties
        && properties.get().len() > BODY_BYTES_MAX
    {
        return Err(ApiError::bad_request(format_args!(
            "properties has {} bytes of JSON, and the limit is {BODY_BYTES_MAX}",
            properties.get().len()
        )));
    }
    Ok(())
}

/// Publishes the message in the request's body to `address`.
pub fn publish_message(context: &RequestContext, address: &Address) -> Result<Reply> {
    check_properties_size(context)?;
    let message: OutgoingMessage = context.parse_body()?;
    let parts = Parts {
        exchange: address.exchange.as_bytes(),
        key: &address.key,
        properties: &message.properties.as_properties().to_vec(),
        body: &message.payload_encoding.decode(message.payload)?,
        ..Parts::default()
    };
    let mut client = context.create_client()?;
    // A request waits for disk back-pressure to end, but not for an alarm to clear or a quorum to
    // return.
    while !client.may_publish() {
        if let Some(ClientEvent::Blocked(reason)) = client.next_event() {
            return Err(ApiError::unavailable(format!("publishers are blocked: {reason}")));
        }
        context.admin.sync()?;
    }
    let (channel, publish) =
        (client.open_channel(), Publish { parts, mandatory: true, confirm: Some(0) });
    let Flag(is_retained) = message.retain;
    if is_retained && address.exchange != context.admin.locate(Protocol::Mqtt, "any")?.exchange {
        return Err(ApiError::bad_request(format_args!(
            "only a message to an MQTT topic can be retained, not one to exchange '{}'",
            address.exchange
        )));
    }
    let is_routed = match address.delay_ms {
        Some(delay_ms) => {
            client.publish_delayed(channel, publish, delay_ms, is_retained).map(|()| true)?
        }
        None if is_retained => client.publish_retained(channel, publish).block_on()?.0.is_none(),
        None => client.publish(channel, publish)?.is_none(),
    };
    client.flush();
    client.wait_for_confirm_outcomes().block_on()?;
    match client.iter_rejected_tokens().next() {
        Some(_) => Err(ApiError::bad_request("Unable to publish message. Check queue limits.")),
        None => Reply::json(json!({"routed": is_routed})),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum AckMode {
    AckRequeueTrue,
    AckRequeueFalse,
    RejectRequeueTrue,
    RejectRequeueFalse,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum RequestedEncoding {
    #[default]
    Auto,
    Base64,
}

pub fn get_messages(context: &RequestContext) -> Result<Reply> {
    #[derive(Deserialize)]
    struct Request {
        count: Int<u64>,
        ackmode: AckMode,
        #[serde(default)]
        encoding: RequestedEncoding,
        truncate: Option<Int<usize>>,
    }
    let (mut client, request): (_, Request) = (context.create_client()?, context.parse_body()?);
    let bytes_max = request.truncate.map(|bytes| bytes.0);
    let body_format =
        BodyFormat { bytes_max, as_base64: request.encoding == RequestedEncoding::Base64 };
    let (channel, mut text) = (client.open_channel(), vec![b'[']);
    // Each message stays in memory in full until the request ends, even if its payload is
    // truncated.
    let mut buffered_bytes = 0;
    for _ in 0..request.count.0.min(UNACKED_MAX.into()) {
        let next = get_next_message(context, &mut client, channel);
        if next.is_err() {
            // Requeue the messages now. Dropping the client would count them as failed deliveries.
            client.settle(channel, DeliveryTags::All, Outcome::Seen)?;
        }
        let Some((delivery, remaining_count)) = next? else { break };
        append_separator(&mut text);
        JsonObjectWriter::write(&mut text, &context.columns, |out| {
            message::describe_message(&delivery.message, body_format, out);
            out.put("redelivered", delivery.redelivered);
            out.put("message_count", remaining_count);
        });
        buffered_bytes += delivery.message.parts().body.len();
        if text.len().max(buffered_bytes) >= context.shared.memory.get_response_bytes_max() {
            break;
        }
    }
    text.push(b']');
    let outcome = match request.ackmode {
        AckMode::AckRequeueTrue | AckMode::RejectRequeueTrue => Outcome::Seen,
        AckMode::AckRequeueFalse => Outcome::Ack,
        AckMode::RejectRequeueFalse => Outcome::Reject,
    };
    client.settle(channel, DeliveryTags::All, outcome)?;
    client.flush();
    Reply::from_response(build_json_response(StatusCode::OK, text))
}

fn get_next_message(
    context: &RequestContext,
    client: &mut Client,
    channel: ChannelId,
) -> Result<Option<(Delivery, u64)>> {
    while !context.admin.broker().is_stopping() {
        match client.get(channel, context.get_segment("queue"), Ack::Manual).block_on()? {
            GetResponse::Message(delivery, remaining_count) => {
                return Ok(Some((delivery, remaining_count)));
            }
            GetResponse::Empty => return Ok(None),
            GetResponse::Loading => std::thread::park_timeout(DISK_POLL_INTERVAL),
        }
    }
    Err(ApiError::unavailable("the node is stopping"))
}
