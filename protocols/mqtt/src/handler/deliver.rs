//! Converts deliveries to PUBLISH packets.

use trivium_broker::{Delivery, DiscardReason, Timestamp};

use super::{InFlightChange, PacketHandler};
use crate::aliases::Alias;
use crate::message::{self, MqttAnnotations};
use crate::session::{ExpectedPacket, InFlightPublish};
use crate::topic::TopicTranslator;
use crate::wire::properties::{SUBSCRIPTION_IDENTIFIER, TOPIC_ALIAS, Value, put_property};
use crate::wire::{
    MqttError, Properties, Publish, QoS, ReasonCode, SubscriptionOptions, Version, kind,
};

/// A message with an expiry of zero must still reach a subscriber that is ready for it, which takes
/// some time. MQTT's expiry has a resolution of one second.
const EXPIRY_GRACE_MS: u64 = 1000;

/// Buffers that are reused across one batch of deliveries.
#[derive(Default)]
struct DeliveryBuffers {
    topics: TopicTranslator,
    identifiers: Vec<u32>,
    properties: Vec<u8>,
}

impl PacketHandler<'_> {
    /// Writes deliveries. The core frees prefetch credit when a message is settled, which at QoS 2
    /// is one step before the client's Receive Maximum does, so in-flight deliveries are also
    /// counted here.
    #[inline]
    pub(super) fn send_deliveries(&mut self) -> Result<(), MqttError> {
        let mut buffers = DeliveryBuffers::default();
        while !self.output.is_full() {
            if self.session.in_flight.active_count()
                >= self.attachment.deliveries_in_flight_max.into()
            {
                self.attachment.client.suspend_deliveries();
                break;
            }
            let Some(delivery) = self.attachment.client.next_delivery() else { break };
            if self.deliver(&delivery, &mut buffers) == QoS::AtMostOnce && delivery.needs_ack {
                self.settle(delivery.tag)?;
            }
        }
        self.attachment.client.finish_deliveries(self.output);
        Ok(())
    }

    /// Returns the QoS that the message was sent at, or QoS 0 if it was not sent.
    #[inline]
    fn deliver(&mut self, delivery: &Delivery, buffers: &mut DeliveryBuffers) -> QoS {
        if self.has_expired(delivery) {
            self.attachment.client.count_discard(delivery, DiscardReason::Expired);
            return QoS::AtMostOnce;
        }
        let parts = delivery.message.parts();
        let Some(topic) = buffers.topics.translate(parts.key) else {
            return self.discard_unrepresentable(delivery);
        };
        let mqtt_annotations = MqttAnnotations::decode(parts.annotations);
        let Some(options) =
            self.get_delivery_options(delivery, &mqtt_annotations, topic, &mut buffers.identifiers)
        else {
            return QoS::AtMostOnce;
        };
        let mut packet = Publish {
            qos: if delivery.needs_ack {
                mqtt_annotations.get_persistent_qos().min(options.qos)
            } else {
                QoS::AtMostOnce
            },
            retain: mqtt_annotations.retain && options.retain_as_published,
            topic,
            payload: parts.body,
            ..Publish::default()
        };
        let mut alias = None;
        if self.codec.version == Version::V5 {
            let list = &mut buffers.properties;
            list.clear();
            message::write_properties(list, delivery, &mqtt_annotations, &self.registry.broker);
            let own_identifier = Some(options.identifier).filter(|&identifier| identifier != 0);
            for identifier in buffers.identifiers.drain(..).chain(own_identifier) {
                put_property(list, SUBSCRIPTION_IDENTIFIER, Value::Number(identifier));
            }
            alias = self.apply_topic_alias(&mut packet, list);
        }
        if !self.codec.fits(&packet) {
            return self.discard_unrepresentable(delivery);
        }
        if let (Some(Alias::New(alias)), Some(optional_state)) =
            (alias, &mut self.attachment.optional_state)
        {
            optional_state.outbound_aliases.assign(alias, topic);
        }
        if delivery.needs_ack {
            self.assign_packet_id(delivery, &mut packet);
        }
        self.codec.write_publish_head(&mut self.output.bytes, &packet);
        self.output.write_body(&delivery.message, packet.payload);
        packet.qos
    }

    /// A message can expire after leaving its queue, while it waits for the client's window or
    /// socket.
    #[inline]
    fn has_expired(&self, delivery: &Delivery) -> bool {
        delivery.deadline != Timestamp::NEVER
            && delivery.deadline.after(EXPIRY_GRACE_MS) <= self.registry.broker.now()
    }

    /// Returns the subscription options for a delivery, or `None` if it must not be sent. Routing
    /// has decided everything except QoS 2 and the version 5 options, so filters are matched again
    /// only for those.
    #[inline]
    fn get_delivery_options(
        &self,
        delivery: &Delivery,
        mqtt_annotations: &MqttAnnotations<'_>,
        topic: &[u8],
        identifiers: &mut Vec<u32>,
    ) -> Option<SubscriptionOptions> {
        let subscriptions = &self.session.subscriptions;
        let is_own =
            mqtt_annotations.origin.is_some_and(|origin| origin == self.session.name.client_id());
        if Some(delivery.subscription) != self.attachment.consumer {
            self.attachment.get_shared_options(delivery.subscription)
        } else if self.session.filters_deliveries && !subscriptions.has_match(topic) {
            self.attachment.client.count_discard(delivery, DiscardReason::Purged);
            None
        } else if let Some(message::Replay { qos, identifier }) = mqtt_annotations.replay {
            Some(SubscriptionOptions {
                qos,
                identifier,
                retain_as_published: true,
                no_local: false,
            })
        } else if mqtt_annotations.is_exactly_once
            || mqtt_annotations.retain
            || is_own
            || subscriptions.has_identifier()
        {
            identifiers.clear();
            subscriptions.merge_options(topic, is_own, identifiers)
        } else {
            Some(SubscriptionOptions { qos: QoS::AtLeastOnce, ..SubscriptionOptions::default() })
        }
    }

    /// Sets the properties of `packet` to `list`, and adds a topic alias if one is available and
    /// the packet still fits.
    #[inline]
    fn apply_topic_alias<'p>(
        &mut self,
        packet: &mut Publish<'p>,
        list: &'p mut Vec<u8>,
    ) -> Option<Alias> {
        let (max, len_without_alias) = (self.attachment.outbound_aliases_max, list.len());
        let aliases = (max > 0)
            .then(|| &self.attachment.optional_state.get_or_insert_default().outbound_aliases);
        let alias = aliases.and_then(|aliases| aliases.find(packet.topic, max));
        if let Some(Alias::Known(number) | Alias::New(number)) = alias {
            put_property(list, TOPIC_ALIAS, Value::Number(number.into()));
        }
        let topic = if let Some(Alias::Known(_)) = alias { &[] } else { packet.topic };
        let aliased = Publish { topic, properties: Properties(list), ..*packet };
        if alias.is_some() && self.codec.fits(&aliased) {
            *packet = aliased;
            return alias;
        }
        packet.properties = Properties(&list[..len_without_alias]);
        None
    }

    /// Assigns `packet` the identifier and QoS that it had on an earlier connection, or a new
    /// identifier.
    #[inline]
    fn assign_packet_id(&mut self, delivery: &Delivery, packet: &mut Publish<'_>) {
        let Delivery { sequence, tag, .. } = *delivery;
        let is_shared = Some(delivery.subscription) != self.attachment.consumer;
        let in_flight = &mut self.session.in_flight;
        if in_flight.has_awaiting_redelivery() && !is_shared {
            let (codec, out) = (self.codec, &mut self.output.bytes);
            in_flight.abandon_before(sequence, |id| {
                codec.write_ack(out, kind::PUBREL, id, ReasonCode::SUCCESS)
            });
            if let Some(entry) = in_flight.resume_delivery(sequence, tag) {
                (packet.id, packet.qos, packet.duplicate) = (entry.id, entry.qos(), true);
                return;
            }
        }
        let (expected, change) = match packet.qos {
            QoS::AtMostOnce => return,
            QoS::AtLeastOnce => (ExpectedPacket::PubAck, InFlightChange::AtLeastOnce),
            QoS::ExactlyOnce => (ExpectedPacket::PubRec, InFlightChange::ExactlyOnce),
        };
        packet.id =
            in_flight.add_delivery(InFlightPublish { id: 0, expected, is_shared, sequence, tag });
        self.in_flight_change = self.in_flight_change.max(change);
    }

    #[cold]
    fn discard_unrepresentable(&self, delivery: &Delivery) -> QoS {
        self.attachment.client.count_discard(delivery, DiscardReason::Unrepresentable);
        QoS::AtMostOnce
    }
}
