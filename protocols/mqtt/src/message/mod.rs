//! Conversion between PUBLISH packets and the core's messages.

mod annotations;
mod properties;

use trivium_broker::adapter::RetainedPublish;
use trivium_broker::{
    Broker, ChannelId, Client, Error, Message, Parts, Properties, Publish, Result, Table,
};

pub use annotations::{MqttAnnotations, Replay};
use properties::PublishProperties;
pub use properties::write_properties;

use crate::topic::{DELAYED_PREFIX, EXCHANGE, split_delay};
use crate::wire::{self, QoS, SubscriptionOptions};

/// A message received from a client.
#[derive(Clone, Copy)]
pub struct IncomingPublish<'a> {
    pub packet: &'a wire::Publish<'a>,
    /// The topic, translated to a routing key.
    pub key: &'a [u8],
    /// The publisher's client id, if a subscription with No Local may need it.
    pub origin: Option<&'a str>,
    /// The confirm token of the PUBACK or PUBREC; `None` at QoS 0.
    pub confirm_token: Option<u64>,
}

/// The immediate result of publishing an [`IncomingPublish`].
pub enum PublishResult {
    Routed,
    Unroutable,
    /// The message is being retained, and is published by [`Client::finish_retained_publish`].
    Retaining(Box<RetainedPublish>),
}

impl PublishResult {
    #[inline]
    fn from_returned(unroutable_message: Option<Message>) -> Self {
        if unroutable_message.is_some() { Self::Unroutable } else { Self::Routed }
    }
}

impl IncomingPublish<'_> {
    #[inline]
    pub fn publish(
        self,
        broker: &Broker,
        client: &mut Client,
        channel: ChannelId,
    ) -> Result<PublishResult> {
        let Self { packet, origin, confirm_token, .. } = self;
        let is_plain = packet.properties.is_empty() && packet.qos != QoS::ExactlyOnce;
        if !is_plain || packet.retain || origin.is_some() || self.key.starts_with(DELAYED_PREFIX) {
            return self.publish_with_annotations(broker, client, channel);
        }
        let properties = match packet.qos {
            QoS::AtMostOnce => Properties::ONLY_TRANSIENT,
            _ => Properties::ONLY_PERSISTENT,
        };
        let parts = self.build_parts(properties, Table::default());
        let publish = Publish { parts, mandatory: false, confirm: confirm_token };
        client.publish(channel, publish).map(PublishResult::from_returned)
    }

    fn publish_with_annotations(
        self,
        broker: &Broker,
        client: &mut Client,
        channel: ChannelId,
    ) -> Result<PublishResult> {
        let Self { packet, key, origin, confirm_token } = self;
        let published_properties = PublishProperties::new(packet.properties);
        let properties = published_properties.encode_core_properties(packet.qos, broker);
        let forwarded_properties = published_properties.filter_forwarded();
        let annotations =
            MqttAnnotations::from_publish(packet, origin, &forwarded_properties).encode();
        let parts = self.build_parts(&properties, annotations.as_table());
        if let Some(rest) = key.strip_prefix(DELAYED_PREFIX) {
            let build_error =
                || Error::Malformed("a delayed topic is $delayed/SECONDS/topic".into());
            let (delay_ms, key) = split_delay(rest).ok_or_else(build_error)?;
            let publish =
                Publish { parts: Parts { key, ..parts }, mandatory: false, confirm: confirm_token };
            client.publish_delayed(channel, publish, delay_ms, packet.retain)?;
            return Ok(PublishResult::Routed);
        }
        let publish = Publish { parts, mandatory: false, confirm: confirm_token };
        match packet.retain {
            true => Ok(PublishResult::Retaining(
                client.begin_retained_publish(channel, publish)?.into(),
            )),
            false => client.publish(channel, publish).map(PublishResult::from_returned),
        }
    }

    #[inline]
    fn build_parts<'p>(&'p self, properties: &'p [u8], annotations: Table<'p>) -> Parts<'p> {
        let (exchange, body) = (EXCHANGE.as_bytes(), self.packet.payload);
        Parts { exchange, key: self.key, properties, annotations, body }
    }
}

/// Builds the copy of a `retained` message for a new subscription of `client_id`. Returns `None` if
/// No Local excludes it.
///
/// The copy is persistent at any QoS, so that the backlog limit for slow subscribers does not
/// truncate a large replay.
pub fn build_replay(
    retained: &Message,
    remaining_ms: Option<u64>,
    client_id: &str,
    options: SubscriptionOptions,
) -> Option<Message> {
    let mqtt_annotations = MqttAnnotations::decode(retained.parts().annotations);
    if options.no_local && mqtt_annotations.origin == Some(client_id) {
        return None;
    }
    let published_qos = if retained.is_persistent() {
        mqtt_annotations.get_persistent_qos()
    } else {
        QoS::AtMostOnce
    };
    let replay = Replay { qos: published_qos.min(options.qos), identifier: options.identifier };
    let annotations =
        MqttAnnotations { replay: Some(replay), origin: None, ..mqtt_annotations }.encode();
    let expiration = remaining_ms.map(|ms| ms.to_string());
    let properties = Properties {
        delivery_mode: Some(Properties::PERSISTENT),
        expiration: expiration.as_ref().map(String::as_bytes),
        ..retained.properties()
    };
    let (properties, annotations) = (&properties.to_vec(), annotations.as_table());
    Message::new(Parts { properties, annotations, ..retained.parts() }).ok()
}
