//! Stores a session's QoS 2 state.
//!
//! A single node does that in the same atomic write as the messages and the settlements. In a cluster
//! those go to other shards, so the state is stored after them. If the node fails in between, the
//! client sends its publishes again, and their [ids](PublishId) keep them from being enqueued twice.

use trivium_broker::adapter::PublishId;
use trivium_broker::{Client, CommitToken, Error, Result};

use super::publish::split_confirm_token;
use crate::registry::Registry;
use crate::session::Session;
use crate::store::SessionStore;
use crate::wire::{Publish, kind};

/// The changes at QoS 2 that a handler in a cluster has made, and that are not stored yet.
#[derive(Default)]
pub struct ExactlyOnceChanges {
    /// The identifiers of the client's publishes that have been accepted.
    accepted_ids: Vec<u16>,
    /// The identifiers of the deliveries whose PUBREC has arrived.
    pub pubrec_ids: Vec<u16>,
}

impl ExactlyOnceChanges {
    /// Returns the id of a new publish with the routing `key`. A client resends its publishes in their
    /// original order, so each gets the same sequence number again.
    pub fn assign_publish_id(
        &mut self,
        session: &mut Session,
        packet: &Publish<'_>,
        key: &[u8],
    ) -> PublishId {
        let sequence = &mut session.in_flight.publish_sequence;
        *sequence = sequence.wrapping_add(1);
        self.accepted_ids.push(packet.id);
        let (client_id, numbers) =
            (session.name.client_id(), (sequence.to_le_bytes(), packet.id.to_le_bytes()));
        PublishId::from_parts(&[client_id.as_bytes(), &numbers.0, &numbers.1, key, packet.payload])
    }

    /// Waits until the queues' owners have committed the publishes and acknowledgements, and then stores
    /// the packet identifiers. If an outcome is unknown, reverts the identifiers in `session` and fails:
    /// the connection must close, so that the client resends its packets.
    pub async fn commit(
        self,
        session: &mut Session,
        client: &mut Client,
        registry: &Registry,
    ) -> Result<CommitToken> {
        let replicate = async {
            client.flush_and_replicate_acks().await?;
            client.wait_for_confirm_outcomes().await
        };
        let result = registry.evictions.run_interruptibly(&session.name, replicate).await;
        let build_eviction_error = || Error::Storage("this node has lost the session".into());
        if let Err(error) = result.unwrap_or_else(|| Err(build_eviction_error())) {
            session.in_flight.forget_publishes(&self.accepted_ids);
            self.pubrec_ids.iter().for_each(|&id| session.in_flight.forget_pubrec(id));
            return Err(error);
        }
        Ok(save_state(session, client, &registry.store))
    }
}

/// Stores the packet identifiers of `session`, whose `client` has been flushed. Those of messages that a
/// full queue rejected are freed first, so that a resend is not treated as a duplicate.
pub(super) fn save_state(
    session: &mut Session,
    client: &mut Client,
    store: &SessionStore,
) -> CommitToken {
    for (kind, id) in client.iter_rejected_tokens().map(split_confirm_token) {
        if kind == kind::PUBREC {
            session.in_flight.inbound_mut().remove(&id);
        }
    }
    session.save_in_flight(store)
}
