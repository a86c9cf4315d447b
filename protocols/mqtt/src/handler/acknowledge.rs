//! Handles a client's acknowledgements of deliveries. An acknowledgement of an unused identifier
//! changes nothing.

use trivium_broker::{DeliveryTags, Outcome};

use super::{InFlightChange, PacketHandler};
use crate::session::ExpectedPacket;
use crate::wire::{MqttError, ReasonCode, kind};

impl PacketHandler<'_> {
    #[inline]
    pub(super) fn on_puback(&mut self, id: u16) -> Result<(), MqttError> {
        match self.session.in_flight.remove_delivery(id, ExpectedPacket::PubAck) {
            Some(entry) => self.settle(entry.tag),
            None => Ok(()),
        }
    }

    /// Atomically settles the message and records that `id` now expects PUBCOMP. PUBREL waits until
    /// that is durable, because after PUBREL the client would treat a resent PUBLISH as a new
    /// message.
    pub(super) fn on_pubrec(&mut self, id: u16, reason: ReasonCode) -> Result<(), MqttError> {
        let in_flight = &mut self.session.in_flight;
        let Some(entry) = in_flight.find_delivery(id, ExpectedPacket::PubRec) else {
            if in_flight.find_delivery(id, ExpectedPacket::PubComp).is_some() {
                self.write_ack(kind::PUBREL, id, ReasonCode::SUCCESS);
            } else if !reason.is_failure() && !in_flight.has_awaiting_redelivery() {
                // An entry awaiting redelivery gets its PUBREL after its PUBLISH is resent and
                // acknowledged.
                self.write_ack(kind::PUBREL, id, ReasonCode::PACKET_IDENTIFIER_NOT_FOUND);
            }
            return Ok(());
        };
        entry.expected = ExpectedPacket::PubComp;
        let tag = entry.tag;
        if reason.is_failure() {
            in_flight.remove_delivery(id, ExpectedPacket::PubComp);
        } else {
            self.write_ack(kind::PUBREL, id, ReasonCode::SUCCESS);
        }
        if self.session.is_stored {
            self.begin_atomic_write();
            self.in_flight_change = InFlightChange::ExactlyOnce;
            if self.registry.store.is_replicated() {
                self.exactly_once_changes.get_or_insert_default().pubrec_ids.push(id);
            }
        }
        self.settle(tag)
    }

    /// If a crash loses this change, PUBREL is resent, which is harmless.
    pub(super) fn on_pubcomp(&mut self, id: u16) {
        if self.session.in_flight.remove_delivery(id, ExpectedPacket::PubComp).is_some() {
            self.in_flight_change = self.in_flight_change.max(InFlightChange::AtLeastOnce);
        }
    }

    #[inline]
    pub(super) fn settle(&mut self, tag: u64) -> Result<(), MqttError> {
        Ok(self.attachment.client.settle(
            self.attachment.channel,
            DeliveryTags::One(tag),
            Outcome::Ack,
        )?)
    }
}
