//! AMQP 0-9-1 publishers and consumers.

mod channel;
mod frame;
mod session;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, confirm, queue, tx};
use amq_protocol::types::{AMQPValue, FieldTable};
use anyhow::Result;

use super::{Address, CONTENT_TYPE, Client, HEADERS};
use crate::args::BrokerArgs;
use crate::scenario::{ConfirmMode, ConsumeMode, Feature, Flow, Routing};
use crate::traffic::{Batch, PLACEHOLDER, PayloadHeader, Template};
pub use channel::Channel;
use frame::{CHANNEL, HEADER_BYTES, OVERHEAD_BYTES};
use session::AmqpSession;

/// A TTL longer than any message stays queued during a run.
pub const LONG_TTL_MS: i32 = 3_600_000;

const PERSISTENT_DELIVERY: u8 = 2;

pub fn connect_publisher(
    broker: &BrokerArgs,
    flow: &Flow,
    address: &Address,
) -> Result<(Client, Batch)> {
    let mut channel = Channel::open(broker)?;
    let mut trailer = Vec::new();
    match flow.confirm_mode {
        ConfirmMode::None => {}
        ConfirmMode::Confirm => {
            channel.call(AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default())))?;
        }
        ConfirmMode::Transaction => {
            channel.call(AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {})))?;
            trailer = frame::encode_method(AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {})))?;
        }
    }
    let templates = (0..flow.streams_per_publisher())
        .map(|stream| {
            build_template(address, flow, build_properties(flow, stream), channel.frame_max)
        })
        .collect::<Result<Vec<_>>>()?;
    let client = Client::new(channel.connection, AmqpSession::for_publisher(flow.batch));
    Ok((client, Batch::new(&templates, flow.batch, &trailer)))
}

pub fn connect_consumer(broker: &BrokerArgs, flow: &Flow, queue: &str) -> Result<Client> {
    start_consumer(Channel::open(broker)?, flow, queue)
}

/// Connects a consumer to a new exclusive queue, which is bound to `exchange` with `key`.
pub fn connect_exclusive_consumer(
    broker: &BrokerArgs,
    flow: &Flow,
    Address { exchange, key }: &Address,
) -> Result<Client> {
    let (mut channel, name) = (Channel::open(broker)?, || key.as_str().into());
    let declare = queue::Declare { queue: name(), exclusive: true, ..Default::default() };
    let bind = queue::Bind {
        queue: name(),
        exchange: exchange.as_str().into(),
        routing_key: name(),
        ..Default::default()
    };
    channel.call(AMQPClass::Queue(queue::AMQPMethod::Declare(declare)))?;
    channel.call(AMQPClass::Queue(queue::AMQPMethod::Bind(bind)))?;
    start_consumer(channel, flow, key)
}

fn start_consumer(mut channel: Channel, flow: &Flow, queue: &str) -> Result<Client> {
    let consume_mode = flow.consume_mode;
    let get = basic::Get { queue: queue.into(), no_ack: true };
    let get = frame::encode_method(AMQPClass::Basic(basic::AMQPMethod::Get(get)))?;
    if let ConsumeMode::Get(outstanding) = consume_mode {
        channel.connection.send(&get.repeat(outstanding))?;
    } else {
        let no_ack = consume_mode == ConsumeMode::AutoAck;
        if !no_ack {
            let qos = basic::Qos { prefetch_count: flow.prefetch, global: false };
            channel.call(AMQPClass::Basic(basic::AMQPMethod::Qos(qos)))?;
        }
        let consume = basic::Consume {
            queue: queue.into(),
            consumer_tag: "bench".into(),
            no_ack,
            ..Default::default()
        };
        channel.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consume)))?;
    }
    Ok(Client::new(channel.connection, AmqpSession::for_consumer(consume_mode, get)?))
}

/// Builds the headers that a headers exchange routes on. Messages carry `variant` 0. The other
/// variants share one of its two values, so a broker must compare both.
pub fn build_routing_headers(variant: u64) -> FieldTable {
    let to_long_string = |text: String| AMQPValue::LongString(text.into());
    build_table([
        ("format", to_long_string("json".into())),
        ("region", to_long_string(format!("r{variant}"))),
    ])
}

pub fn build_table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (key, value) in entries {
        table.insert(key.into(), value);
    }
    table
}

fn build_properties(flow: &Flow, stream: usize) -> BasicProperties {
    let mut properties = BasicProperties::default();
    if flow.persistent {
        properties = properties.with_delivery_mode(PERSISTENT_DELIVERY);
    }
    if let Routing::Headers { .. } = flow.routing {
        properties = properties.with_headers(build_routing_headers(0));
    }
    let delay = |delay_ms| build_table([("x-delay", AMQPValue::LongLongInt(delay_ms))]);
    match flow.feature {
        Feature::Priorities(_) => properties.with_priority(stream as u8),
        Feature::Ttl => properties.with_expiration(LONG_TTL_MS.to_string().into()),
        Feature::RandomTtl { .. } => properties.with_expiration(PLACEHOLDER.into()),
        Feature::DistinctIds => properties.with_headers(build_table([(
            "x-deduplication-header",
            AMQPValue::LongString(PLACEHOLDER.into()),
        )])),
        Feature::Properties => properties
            .with_content_type(CONTENT_TYPE.into())
            .with_message_id("5f0c1b9e-8d47-4c1a-9a36-2e7d1f0b6c84".into())
            .with_correlation_id("b81d2a77-03c5-4e9f-8f10-6a4c9d3e2b15".into())
            .with_timestamp(1_800_000_000)
            .with_type("OrderLineAdded".into())
            .with_app_id("checkout".into())
            .with_headers(build_table(
                HEADERS.map(|(name, value)| (name, AMQPValue::LongString(value.into()))),
            )),
        Feature::ShortDelay => properties.with_headers(delay(1)),
        Feature::RandomDelay { .. } => {
            properties.with_headers(delay(i64::from_be_bytes([b'?'; PLACEHOLDER.len()])))
        }
        _ => properties,
    }
}

fn build_template(
    address: &Address,
    flow: &Flow,
    properties: BasicProperties,
    frame_max: usize,
) -> Result<Template> {
    let publish = basic::Publish {
        exchange: address.exchange.as_str().into(),
        routing_key: address.build_routing_key(flow).into(),
        ..Default::default()
    };
    let header = AMQPContentHeader {
        class_id: publish.get_amqp_class_id(),
        body_size: flow.size as u64,
        properties,
    };
    let mut bytes = frame::encode_method(AMQPClass::Basic(basic::AMQPMethod::Publish(publish)))?;
    bytes.extend(frame::encode_frame(&AMQPFrame::Header(CHANNEL, header))?);
    let header_offset = bytes.len() + HEADER_BYTES;
    for part in PayloadHeader::build_blank_body(flow.size).chunks(frame_max - OVERHEAD_BYTES) {
        bytes.extend(frame::encode_frame(&AMQPFrame::Body(CHANNEL, part.to_vec()))?);
    }
    Ok(Template { bytes, header_offset, packet_id_offset: None })
}
