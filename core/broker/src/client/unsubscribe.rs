//! Ends subscriptions, and returns their messages to their queues.

use thin_vec::ThinVec;

use super::Client;
use super::consume::Subscription;
use super::replicated::{Cancellation, CancelledQueues};
use super::unacked::UnackedDelivery;
use crate::context::outbox::PendingDelivery;
use crate::model::ids::SubscriptionId;
use crate::model::settlement::Outcome;
use crate::queue::Queue;
use crate::queue::guard::DeferredWork;

impl Client {
    /// Ends `subscription`. It gets no more deliveries; those that it has received can still be
    /// settled.
    pub fn unsubscribe(&mut self, subscription: SubscriptionId) -> Cancellation {
        self.flush();
        let cancelled = self.end_subscriptions(&[subscription], Vec::new());
        self.send_cancellations(cancelled)
    }

    /// Ends a subscription, and requeues the deliveries that it has not settled.
    pub fn unsubscribe_and_requeue(&mut self, subscription: SubscriptionId) -> Cancellation {
        self.flush();
        let channel = self.subscriptions[subscription.index()].channel;
        let mut outstanding = Vec::new();
        self.channel_mut(channel).unacked.take_for_subscription(
            subscription,
            u64::MAX,
            |unacked_delivery| outstanding.push(unacked_delivery),
        );
        let cancelled = self.end_subscriptions(&[subscription], outstanding);
        self.send_cancellations(cancelled)
    }

    /// Ends the subscriptions `ids`, returns their unsent deliveries, and requeues the
    /// `outstanding` ones. Each queue is locked once for all of that, so that its other consumers
    /// see the messages in their original order.
    pub(super) fn end_subscriptions(
        &mut self,
        ids: &[SubscriptionId],
        outstanding: Vec<UnackedDelivery>,
    ) -> CancelledQueues {
        let mut ending: Vec<_> =
            ids.iter().map(|&id| (self.subscriptions[id.index()].queue.clone(), id)).collect();
        ending.sort_by_key(|(queue, _)| queue.id);
        let mut requeued = foldhash::HashMap::<_, Vec<_>>::default();
        for unacked_delivery in outstanding {
            requeued.entry(unacked_delivery.subscription).or_default().push(unacked_delivery.slot);
        }
        // Withdrawn in one pass, so that only the latest deliveries are scanned under each queue's
        // lock.
        let (id_set, mut unsent) =
            (foldhash::HashSet::from_iter(ids), foldhash::HashMap::<_, Vec<_>>::default());
        for pending_delivery in self.withdraw_deliveries_if(|id, _| id_set.contains(&id)) {
            unsent
                .entry(self.subscriptions[pending_delivery.subscription.index()].queue.id)
                .or_default()
                .push(pending_delivery);
        }
        // A broker shutdown does not count as a failed delivery.
        let outcome = if self.vhost.context.is_stopping() { Outcome::Seen } else { Outcome::Fail };
        let (mut deferred, mut cancelled) = (DeferredWork::default(), CancelledQueues::default());
        for group in ending.chunk_by(|a, b| a.0.id == b.0.id) {
            let queue = &group[0].0;
            let consumer_ids: Vec<_> = group
                .iter()
                .filter_map(|(_, id)| self.subscriptions[id.index()].consumer_id.take())
                .collect();
            let context = self.vhost.context.clone();
            let source = context.replication.as_ref().and_then(|_| queue.get_proxy_source());
            let remaining_consumer_count =
                queue.with_lock_deferred(&context, &mut deferred, |guard| {
                    guard.unsubscribe(&consumer_ids);
                    let earlier = unsent.remove(&queue.id).unwrap_or_default();
                    guard.return_undelivered(
                        earlier.into_iter().chain(self.withdraw_deliveries(queue)),
                    );
                    let slots = group.iter().filter_map(|(_, id)| requeued.get(id)).flatten();
                    guard.settle(
                        Some(&self.outbox.connection_info),
                        slots.map(|&slot| (slot, outcome)),
                    );
                    guard.consumer_count()
                });
            if remaining_consumer_count.is_none() {
                self.withdraw_deliveries(queue);
            }
            cancelled.source_queues.extend(source.clone().filter(|_| !context.is_stopping()));
            let source = source.as_ref().unwrap_or(queue);
            let should_auto_delete = remaining_consumer_count == Some(0)
                && !consumer_ids.is_empty()
                && source.options.auto_delete;
            match &context.replication {
                _ if !should_auto_delete || context.is_stopping() => {}
                Some(_) => cancelled.auto_delete.push(source.clone()),
                None => self.vhost.delete_queue_if(queue, |guard| guard.consumer_count() == 0),
            }
        }
        self.prune_blocked_lists();
        for &id in ids {
            self.remove_consumer_info(id);
            self.record_settled(id, requeued.get(&id).map_or(0, Vec::len) as u32);
        }
        deferred.run(&self.vhost);
        self.resume_within_channel_credit();
        cancelled
    }

    /// Removes an ended subscription from its channel and from the connection's listed consumers.
    fn remove_consumer_info(&mut self, id: SubscriptionId) {
        let channel = self.subscriptions[id.index()].channel;
        if self.channel_mut(channel).reply_subscription() == Some(id) {
            self.channel_mut(channel).extension_mut().reply_subscription = None;
        }
        if let Some(mut details) = self.outbox.connection_info.get_details() {
            details.consumers.remove(&id);
        }
    }

    /// Whether the subscription `id` is active although its queue is deleted. The subscription that
    /// was signalled may have ended since, and its id been reused.
    pub(super) fn is_queue_deleted(&self, id: SubscriptionId) -> bool {
        self.subscriptions.get(id.index()).is_some_and(|subscription| {
            subscription.consumer_id.is_some() && subscription.queue.is_deleted()
        })
    }

    /// Removes ended subscriptions from the lists of blocked ones, once they may be half of a list.
    fn prune_blocked_lists(&self) {
        let is_subscribed = |id: &SubscriptionId| {
            self.subscriptions
                .get(id.index())
                .is_some_and(|subscription| subscription.consumer_id.is_some())
        };
        let outbox = &mut *self.outbox.lock();
        let channel_blocked_lists = outbox
            .channel_credits
            .iter_mut()
            .map(|channel_credit| &mut channel_credit.blocked_subscriptions);
        for blocked in channel_blocked_lists.chain([&mut outbox.blocked_subscriptions]) {
            if blocked.len() > 2 * self.subscriptions.len() {
                blocked.retain(is_subscribed);
            }
        }
    }

    /// Takes the deliveries for the ended subscriptions to `queue` out of the outbox and the inbox.
    fn withdraw_deliveries(&mut self, queue: &Queue) -> Vec<PendingDelivery> {
        self.withdraw_deliveries_if(|_, subscription| {
            subscription.consumer_id.is_none() && subscription.queue.id == queue.id
        })
    }

    fn withdraw_deliveries_if(
        &mut self,
        predicate: impl Fn(SubscriptionId, &Subscription) -> bool,
    ) -> Vec<PendingDelivery> {
        let subscriptions = &self.subscriptions;
        let has_ended = |id: SubscriptionId| predicate(id, &subscriptions[id.index()]);
        let mut inbox: ThinVec<_> = self.inbox.by_ref().collect();
        let mut pending_deliveries: Vec<_> = inbox
            .extract_if(.., |pending_delivery| has_ended(pending_delivery.subscription))
            .collect();
        self.inbox = inbox.into_iter();
        let mut outbox = self.outbox.lock();
        pending_deliveries.extend(
            outbox
                .deliveries
                .extract_if(.., |pending_delivery| has_ended(pending_delivery.subscription)),
        );
        for pending_delivery in
            pending_deliveries.iter().filter(|pending_delivery| pending_delivery.needs_ack)
        {
            outbox.add_channel_credit(
                subscriptions[pending_delivery.subscription.index()].channel,
                1,
            );
        }
        pending_deliveries
    }
}
