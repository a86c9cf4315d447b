//! Removes the deliveries that a client's topic permissions deny.
//!
//! A queue that others may consume [withholds](ConsumerAuth) such messages itself. This is the
//! check on the client's side, for an MQTT session's own queue and for deliveries dispatched before
//! a permission change.

use std::sync::Arc;

use thin_vec::ThinVec;

use super::Client;
use super::unacked::UnackedDelivery;
use crate::auth::allowed::AllowedAddresses;
use crate::auth::permissions::{Permission, RequiredKeys};
use crate::auth::principal::Principal;
use crate::context::outbox::{PendingDelivery, Signal};
use crate::context::trace::EventRef;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::settlement::Outcome;
use crate::queue::withhold::ConsumerAuth;

impl Client {
    /// Returns the [`ConsumerAuth`] by which `queue` withholds messages from this client, if one is
    /// needed.
    pub(super) fn create_consumer_auth(&self, queue: &str) -> Option<Arc<ConsumerAuth>> {
        let is_needed = !self.permissions.allows_any_message() && !self.is_own_session_queue(queue);
        let get_auth_context = || self.vhost.get_client_auth_context(&self.outbox.connection_info);
        is_needed.then(|| ConsumerAuth::new(Principal::new(&get_auth_context())))
    }

    /// Removes the deliveries that the user may not read from the inbox.
    #[inline]
    pub(super) fn filter_inbox(&mut self) {
        if !self.permissions.allows_any_message() {
            while let Some(position) = self.find_forbidden_delivery() {
                if !self.discard_forbidden_deliveries(position) {
                    self.end_forbidden_subscription(position);
                }
            }
        }
    }

    #[inline(never)]
    fn find_forbidden_delivery(&mut self) -> Option<usize> {
        let auth_context = self.vhost.get_client_auth_context(&self.outbox.connection_info);
        // A user without permissions is about to be disconnected, which requeues all its
        // deliveries.
        let vhost_permissions = self.permissions.get_current(&auth_context)?;
        let (mut cache, mut cached_id) = (AllowedAddresses::default(), None);
        self.inbox.as_slice().iter().position(
            |PendingDelivery { subscription: id, message, .. }| {
                let subscription = &self.subscriptions[id.index()];
                if cached_id.replace(*id) != Some(*id) {
                    cache.clear();
                }
                !subscription.is_filtered_by_queue
                    && !vhost_permissions.allows_next_message_in(
                        &auth_context,
                        &subscription.queue.name,
                        message,
                        &mut cache,
                    )
            },
        )
    }

    /// If the delivery at `position` is from the client's own MQTT session, discards all forbidden
    /// deliveries of that subscription and returns true. No other consumer could take them.
    #[cold]
    fn discard_forbidden_deliveries(&mut self, position: usize) -> bool {
        let id = self.inbox.as_slice()[position].subscription;
        let queue = self.subscriptions[id.index()].queue.clone();
        if !self.is_own_session_queue(&queue.name) {
            return false;
        }
        let mut kept = ThinVec::new();
        for (index, pending_delivery) in
            std::mem::replace(&mut self.inbox, ThinVec::new().into_iter()).enumerate()
        {
            let is_forbidden = index == position
                || (index > position
                    && pending_delivery.subscription == id
                    && !self.may_receive(&queue.name, &pending_delivery.message));
            if !is_forbidden {
                kept.push(pending_delivery);
                continue;
            }
            let context = &self.vhost.context;
            context.discards.add(DiscardReason::Forbidden, 1);
            context.tracer.record(&self.vhost.weak_self, || EventRef {
                client: Some(&self.outbox.connection_info),
                location: Some((&queue, pending_delivery.seq)),
                ..EventRef::discarded(Some(&pending_delivery.message), DiscardReason::Forbidden)
            });
            if let Some(slot) = pending_delivery.slot {
                self.subscriptions[id.index()].unsettled_count += 1;
                let unacked_delivery = UnackedDelivery {
                    tag: 0,
                    subscription: id,
                    slot,
                    ack_deadline: Timestamp::NEVER,
                };
                self.add_settlement(unacked_delivery, Outcome::Ack);
            }
        }
        self.inbox = kept.into_iter();
        true
    }

    /// Ends the subscription of the delivery at `position`, which returns its deliveries to the
    /// queue.
    #[cold]
    fn end_forbidden_subscription(&mut self, position: usize) {
        let PendingDelivery { subscription: id, message, .. } = &self.inbox.as_slice()[position];
        let (id, exchange) = (*id, message.parts().exchange);
        let auth_context = self.vhost.get_client_auth_context(&self.outbox.connection_info);
        let error = auth_context.build_key_error(Permission::Read, exchange, RequiredKeys::All);
        let channel = self.subscriptions[id.index()].channel;
        self.unsubscribe(id);
        self.outbox.post_signal(Signal::Forbidden(channel, Box::new(error))).wake_by_ref();
    }
}
