//! The packet identifiers that a session has in use, in both directions.

use std::collections::{BTreeSet, VecDeque};

use bytes::{Buf, BufMut};

use crate::wire::QoS;

/// The packet that the broker expects from the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "the variants are the names of MQTT packets")]
pub enum ExpectedPacket {
    PubAck,
    PubRec,
    /// PUBREL is due or sent, and the message has been removed from the queue.
    PubComp,
}

/// One delivery at QoS 1 or 2 that is not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InFlightPublish {
    pub id: u16,
    pub expected: ExpectedPacket,
    /// The message is from a shared subscription, whose queue requeues it when the connection
    /// closes.
    pub is_shared: bool,
    /// The message's sequence number in the session's queue.
    pub sequence: u64,
    /// The delivery's tag on this connection; zero if it was sent on an earlier one.
    pub tag: u64,
}

impl InFlightPublish {
    /// Whether the entry reserves an identifier for a message that the queue has yet to redeliver.
    fn is_awaiting_redelivery(&self) -> bool {
        self.tag == 0 && self.expected != ExpectedPacket::PubComp
    }

    pub fn qos(&self) -> QoS {
        if self.expected == ExpectedPacket::PubAck { QoS::AtLeastOnce } else { QoS::ExactlyOnce }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct InFlightState {
    /// `None` for an idle session.
    lists: Option<Box<IdLists>>,
    next_id: u16,
    awaiting_redelivery_count: u16,
    /// In a cluster, numbers the client's accepted QoS 2 publishes from a random start. It is zero on a
    /// single node.
    pub publish_sequence: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct IdLists {
    /// Ordered by each identifier's wrapping distance from `next_id`. The oldest is therefore
    /// first, and only the first can collide with `next_id`.
    outbound: VecDeque<InFlightPublish>,
    inbound: BTreeSet<u16>,
}

/// Precedes the publish sequence in the encoding, where a run has its [`ExpectedPacket`].
const PUBLISH_SEQUENCE_TAG: u8 = 0xff;

static EMPTY: IdLists = IdLists { outbound: VecDeque::new(), inbound: BTreeSet::new() };

impl InFlightState {
    /// The identifiers of the client's QoS 2 publishes that were accepted and not yet released.
    pub fn inbound(&self) -> &BTreeSet<u16> {
        &self.lists.as_deref().unwrap_or(&EMPTY).inbound
    }

    pub fn inbound_mut(&mut self) -> &mut BTreeSet<u16> {
        &mut self.lists.get_or_insert_default().inbound
    }

    /// How many deliveries count against the client's Receive Maximum.
    #[inline]
    pub fn active_count(&self) -> usize {
        self.outbound().len() - usize::from(self.awaiting_redelivery_count)
    }

    /// Adds a delivery, and returns the packet identifier assigned to it.
    #[inline]
    pub fn add_delivery(&mut self, entry: InFlightPublish) -> u16 {
        loop {
            let id = self.next_id;
            self.next_id = id.wrapping_add(1);
            if self.outbound().front().is_some_and(|oldest| oldest.id == id) {
                self.outbound_mut().rotate_left(1);
            } else if id != 0 {
                self.outbound_mut().push_back(InFlightPublish { id, ..entry });
                return id;
            }
        }
    }

    /// Finds the delivery with `id`, if it is waiting for the `expected` packet on this connection.
    #[inline]
    pub fn find_delivery(
        &mut self,
        id: u16,
        expected: ExpectedPacket,
    ) -> Option<&mut InFlightPublish> {
        self.index_of(id, expected).map(|index| &mut self.outbound_mut()[index])
    }

    /// Removes the delivery that [`InFlightState::find_delivery`] would return.
    #[inline]
    pub fn remove_delivery(
        &mut self,
        id: u16,
        expected: ExpectedPacket,
    ) -> Option<InFlightPublish> {
        match self.index_of(id, expected)? {
            0 => self.outbound_mut().pop_front(),
            index => self.outbound_mut().remove(index),
        }
    }

    #[inline]
    pub fn has_awaiting_redelivery(&self) -> bool {
        self.awaiting_redelivery_count > 0
    }

    /// Abandons the entries awaiting redelivery before `sequence`: the queue has passed them, so
    /// they were settled or have expired. The client may still hold the identifier of one at QoS 2,
    /// so that entry advances to PUBREL and its identifier is passed to `release`.
    pub fn abandon_before(&mut self, sequence: u64, mut release: impl FnMut(u16)) {
        self.lists.get_or_insert_default().outbound.retain_mut(|entry| {
            if !entry.is_awaiting_redelivery() || entry.sequence >= sequence {
                return true;
            }
            self.awaiting_redelivery_count -= 1;
            let is_kept = entry.expected == ExpectedPacket::PubRec;
            if is_kept {
                entry.expected = ExpectedPacket::PubComp;
                release(entry.id);
            }
            is_kept
        });
    }

    /// Assigns `tag` to the entry awaiting redelivery of the message at `sequence`, and returns it.
    pub fn resume_delivery(&mut self, sequence: u64, tag: u64) -> Option<InFlightPublish> {
        let is_match = |entry: &&mut InFlightPublish| {
            entry.is_awaiting_redelivery() && entry.sequence == sequence
        };
        let entry = self.lists.as_mut()?.outbound.iter_mut().find(is_match)?;
        entry.tag = tag;
        self.awaiting_redelivery_count -= 1;
        Some(*entry)
    }

    /// Yields the identifiers whose PUBREL must be resent to a reconnecting client, oldest first.
    pub fn iter_released_ids(&self) -> impl Iterator<Item = u16> {
        let released =
            self.outbound().iter().filter(|entry| entry.expected == ExpectedPacket::PubComp);
        released.map(|entry| entry.id)
    }

    /// Updates the state after the connection has closed and its deliveries were requeued.
    pub fn suspend(&mut self) {
        self.outbound_mut().retain(|entry| !entry.is_shared);
        self.outbound_mut().iter_mut().for_each(|entry| entry.tag = 0);
        self.awaiting_redelivery_count =
            self.outbound().iter().filter(|entry| entry.is_awaiting_redelivery()).count() as u16;
        self.outbound_mut().shrink_to_fit();
        self.shrink_to_fit();
    }

    /// Undoes the acceptance of the publishes with `ids`, which are the latest.
    pub fn forget_publishes(&mut self, ids: &[u16]) {
        ids.iter().for_each(|id| _ = self.inbound_mut().remove(id));
        self.publish_sequence = self.publish_sequence.wrapping_sub(ids.len() as u32);
    }

    /// Undoes the PUBREC for `id`, so that a redelivery of its message gets that identifier again.
    pub fn forget_pubrec(&mut self, id: u16) {
        if let Some(entry) = self.find_delivery(id, ExpectedPacket::PubComp) {
            entry.expected = ExpectedPacket::PubRec;
        }
    }

    /// Frees the lists if they are empty.
    #[inline]
    pub fn shrink_to_fit(&mut self) {
        self.lists.take_if(|lists| **lists == EMPTY);
    }

    /// Encodes the next identifier, the count and values of the inbound identifiers, then the
    /// deliveries as runs of consecutive identifiers and sequence numbers. There is rarely more
    /// than one run, so saving after each batch is cheap. A publish sequence comes last.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_u16_le(self.next_id);
        bytes.put_u16_le(self.inbound().len() as u16);
        self.inbound().iter().for_each(|&id| bytes.put_u16_le(id));
        let mut entries = self.outbound().iter().filter(|entry| !entry.is_shared).peekable();
        while let Some(first) = entries.next() {
            let mut len = 1;
            let is_consecutive = |next: &InFlightPublish, len| {
                InFlightPublish { tag: 0, ..*next } == get_nth_in_run(first, len)
            };
            while entries.next_if(|next| is_consecutive(next, len)).is_some() {
                len += 1;
            }
            bytes.put_u8(first.expected as u8);
            bytes.put_u16_le(first.id);
            bytes.put_u64_le(first.sequence);
            bytes.put_u16_le(len);
        }
        if self.publish_sequence != 0 {
            bytes.put_u8(PUBLISH_SEQUENCE_TAG);
            bytes.put_u32_le(self.publish_sequence);
        }
        bytes
    }

    /// Decodes the state as it would be after [`InFlightState::suspend`].
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut in_flight = Self { next_id: bytes.try_get_u16_le().ok()?, ..Self::default() };
        for _ in 0..bytes.try_get_u16_le().ok()? {
            in_flight.inbound_mut().insert(bytes.try_get_u16_le().ok()?);
        }
        while let Ok(expected) = bytes.try_get_u8() {
            if expected == PUBLISH_SEQUENCE_TAG {
                in_flight.publish_sequence = bytes.try_get_u32_le().ok()?;
                continue;
            }
            let expected =
                *[ExpectedPacket::PubAck, ExpectedPacket::PubRec, ExpectedPacket::PubComp]
                    .get(usize::from(expected))?;
            let (id, sequence) = (bytes.try_get_u16_le().ok()?, bytes.try_get_u64_le().ok()?);
            let first = InFlightPublish { id, expected, is_shared: false, sequence, tag: 0 };
            in_flight.outbound_mut().extend(
                (0..bytes.try_get_u16_le().ok()?).map(|offset| get_nth_in_run(&first, offset)),
            );
        }
        in_flight.suspend();
        Some(in_flight)
    }

    #[inline]
    fn outbound(&self) -> &VecDeque<InFlightPublish> {
        &self.lists.as_deref().unwrap_or(&EMPTY).outbound
    }

    #[inline]
    fn outbound_mut(&mut self) -> &mut VecDeque<InFlightPublish> {
        &mut self.lists.get_or_insert_default().outbound
    }

    #[inline]
    fn index_of(&self, id: u16, expected: ExpectedPacket) -> Option<usize> {
        let get_distance = |id: u16| id.wrapping_sub(self.next_id);
        let index = match self.outbound().front()?.id == id {
            true => 0,
            false => self
                .outbound()
                .binary_search_by_key(&get_distance(id), |entry| get_distance(entry.id))
                .ok()?,
        };
        let entry = &self.outbound()[index];
        (entry.expected == expected && !entry.is_awaiting_redelivery()).then_some(index)
    }
}

/// Returns the entry at `offset` in the run that begins with `first`.
fn get_nth_in_run(first: &InFlightPublish, offset: u16) -> InFlightPublish {
    InFlightPublish {
        id: first.id.wrapping_add(offset),
        sequence: first.sequence + u64::from(offset),
        tag: 0,
        ..*first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_entry(sequence: u64, expected: ExpectedPacket) -> InFlightPublish {
        InFlightPublish { id: 0, expected, is_shared: false, sequence, tag: sequence + 1 }
    }

    #[test]
    fn id_in_use_is_skipped_on_every_wraparound() {
        let mut in_flight = InFlightState::default();
        let unacked_ids = [0, 1]
            .map(|sequence| in_flight.add_delivery(build_entry(sequence, ExpectedPacket::PubAck)));
        for sequence in 2..200_000 {
            let id = in_flight.add_delivery(build_entry(sequence, ExpectedPacket::PubAck));
            assert!(id != 0 && !unacked_ids.contains(&id));
            assert_eq!(
                in_flight.remove_delivery(id, ExpectedPacket::PubAck).unwrap().sequence,
                sequence
            );
        }
        assert_eq!(
            unacked_ids
                .map(|id| in_flight.remove_delivery(id, ExpectedPacket::PubAck).unwrap().sequence),
            [0, 1]
        );
    }

    #[test]
    fn decoded_state_equals_suspended_state() {
        let mut in_flight =
            InFlightState { next_id: 65_000, publish_sequence: 77, ..InFlightState::default() };
        in_flight.inbound_mut().extend([7, 9]);
        for sequence in 0..1000 {
            in_flight.add_delivery(build_entry(
                sequence,
                if sequence < 900 { ExpectedPacket::PubAck } else { ExpectedPacket::PubRec },
            ));
        }
        in_flight.add_delivery(InFlightPublish {
            is_shared: true,
            ..build_entry(5, ExpectedPacket::PubAck)
        });
        in_flight.remove_delivery(65_100, ExpectedPacket::PubAck).unwrap();
        in_flight.find_delivery(400, ExpectedPacket::PubRec).unwrap().expected =
            ExpectedPacket::PubComp;
        let bytes = in_flight.encode();
        assert!(bytes.len() < 100, "{} bytes", bytes.len());
        in_flight.suspend();
        assert_eq!(InFlightState::decode(&bytes), Some(in_flight));
    }

    #[test]
    fn abandoned_redelivery_frees_its_id() {
        let mut in_flight = InFlightState::default();
        for (sequence, expected) in
            (0..).zip([ExpectedPacket::PubAck, ExpectedPacket::PubRec, ExpectedPacket::PubAck])
        {
            in_flight.add_delivery(build_entry(sequence, expected));
        }
        in_flight.suspend();
        let mut released = Vec::new();
        in_flight.abandon_before(2, |id| released.push(id));
        assert_eq!(released, [2]);
        assert_eq!(in_flight.resume_delivery(2, 1).map(|entry| entry.id), Some(3));
        assert_eq!((in_flight.active_count(), in_flight.has_awaiting_redelivery()), (2, false));
    }
}
