//! Handles a client's publishes, and acknowledges them once they are durable.
//!
//! At QoS 2 a message is routed immediately, and its packet identifier is kept until PUBREL.
//! [`exactly_once`](super::exactly_once) explains why a PUBLISH that is resent after a failure is
//! enqueued only once.

use trivium_broker::CommitToken;

use super::{HandlerOutcome, InFlightChange, PacketHandler};
use crate::limits::PUBLISHES_IN_FLIGHT_MAX;
use crate::message::{IncomingPublish, PublishResult};
use crate::topic::{INVALID_NAME, TopicTranslator};
use crate::wire::properties::TOPIC_ALIAS;
use crate::wire::{MqttError, Publish, QoS, ReasonCode, Version, kind};

/// Builds a confirm token from the type and the identifier of the acknowledgement packet.
#[inline]
fn build_confirm_token(kind: u8, id: u16) -> u64 {
    u64::from(kind) << 16 | u64::from(id)
}

#[inline]
pub(super) fn split_confirm_token(token: u64) -> (u8, u16) {
    ((token >> 16) as u8, token as u16)
}

impl PacketHandler<'_> {
    #[inline]
    pub(super) fn on_publish(
        &mut self,
        packet: &Publish<'_>,
        topic_translator: &mut TopicTranslator,
    ) -> Result<HandlerOutcome, MqttError> {
        let topic = match packet.properties.get_number(TOPIC_ALIAS) {
            None => packet.topic,
            Some(alias) => {
                let aliases =
                    &mut self.attachment.optional_state.get_or_insert_default().inbound_aliases;
                aliases.resolve(alias as u16, packet.topic)?
            }
        };
        let key = topic_translator.translate(topic).ok_or(INVALID_NAME)?;
        if self.retained_batch.as_ref().is_some_and(|batch| !batch.accepts(packet, key)) {
            return Ok(HandlerOutcome::Interrupted);
        }
        let mut publish_id = None;
        let confirm_token = match packet.qos {
            QoS::AtMostOnce => None,
            QoS::AtLeastOnce => Some(build_confirm_token(kind::PUBACK, packet.id)),
            QoS::ExactlyOnce if self.accept_exactly_once(packet.id)? => {
                if self.session.is_stored && self.registry.store.is_replicated() {
                    let changes = self.exactly_once_changes.get_or_insert_default();
                    let id =
                        *publish_id.insert(changes.assign_publish_id(self.session, packet, key));
                    self.attachment.client.set_next_publish_id(id);
                }
                Some(build_confirm_token(kind::PUBREC, packet.id))
            }
            QoS::ExactlyOnce => return Ok(HandlerOutcome::Continue),
        };
        // A retained message may match a No Local subscription that is created later.
        let needs_origin = packet.retain || self.session.subscriptions.has_no_local_option();
        let origin = needs_origin.then(|| self.session.name.client_id());
        let attachment = &mut *self.attachment;
        let incoming = IncomingPublish { packet, key, origin, confirm_token };
        match incoming.publish(&self.registry.broker, &mut attachment.client, attachment.channel)? {
            PublishResult::Unroutable if confirm_token.is_some() => {
                attachment.record_unmatched(packet.id, self.codec.version)
            }
            PublishResult::Routed | PublishResult::Unroutable => {}
            PublishResult::Retaining(publish) => {
                let batch = self.retained_batch.get_or_insert_default();
                batch.add(publish, packet, publish_id);
                if self.registry.store.is_replicated() {
                    batch.add_key(key);
                } else if let Some(batch) = self.retained_batch.take() {
                    let version = self.codec.version;
                    batch.publish(self.session, attachment, version, &mut self.commit_token)?;
                }
                return Ok(HandlerOutcome::Continue);
            }
        }
        if packet.qos == QoS::ExactlyOnce {
            self.session.in_flight.inbound_mut().insert(packet.id);
        }
        Ok(HandlerOutcome::Continue)
    }

    /// If PUBCOMP were sent before the identifier's removal is durable, a crash could make the
    /// client's next message with that identifier look like a duplicate.
    pub(super) fn on_pubrel(&mut self, id: u16) {
        let was_known = self.session.in_flight.inbound_mut().remove(&id);
        self.in_flight_change = InFlightChange::ExactlyOnce;
        let reason =
            if was_known { ReasonCode::SUCCESS } else { ReasonCode::PACKET_IDENTIFIER_NOT_FOUND };
        self.write_ack(kind::PUBCOMP, id, reason);
    }

    #[inline]
    pub(super) fn send_confirms(&mut self) {
        while let Some(confirm) = self.attachment.client.next_confirm() {
            let (kind, id) = split_confirm_token(confirm.token);
            let unmatched_packet_ids = self
                .attachment
                .optional_state
                .as_mut()
                .map(|optional_state| &mut optional_state.unmatched_packet_ids);
            let reason =
                match unmatched_packet_ids.and_then(|ids| ids.pop_front_if(|first| *first == id)) {
                    Some(_) => ReasonCode::NO_MATCHING_SUBSCRIBERS,
                    None if confirm.accepted => ReasonCode::SUCCESS,
                    None if self.codec.version == Version::V5 => {
                        ReasonCode::IMPLEMENTATION_SPECIFIC_ERROR
                    }
                    // Older versions have no negative acknowledgement, and a positive one would be
                    // false.
                    None => continue,
                };
            self.write_ack(kind, id, reason);
        }
    }

    /// Returns whether the QoS 2 publish with `id` is new. A duplicate is only acknowledged, after
    /// the original.
    fn accept_exactly_once(&mut self, id: u16) -> Result<bool, MqttError> {
        let inbound = self.session.in_flight.inbound();
        if inbound.contains(&id) {
            self.attachment.client.confirm_after(
                CommitToken::DONE,
                self.attachment.channel,
                build_confirm_token(kind::PUBREC, id),
            );
            return Ok(false);
        }
        if self.codec.version == Version::V5 && inbound.len() >= PUBLISHES_IN_FLIGHT_MAX.into() {
            return Err(MqttError::new(
                ReasonCode::RECEIVE_MAXIMUM_EXCEEDED,
                "too many QoS 2 publishes are awaiting PUBREL",
            ));
        }
        // The atomic write is needed even if the session is not stored: a sync between the message's
        // delivery and its append to the log could make a subscriber's identifier outlive the message.
        self.begin_atomic_write();
        self.in_flight_change = InFlightChange::ExactlyOnce;
        Ok(true)
    }
}
