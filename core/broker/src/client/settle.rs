//! Acknowledging, requeueing and rejecting deliveries.

use super::Client;
use super::publish::PendingWork;
use super::unacked::{UnackedDeliveries, UnackedDelivery};
use crate::model::error::{Result, broker_error};
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::settlement::{Ack, Outcome};
use crate::queue::guard::DeferredWork;
use crate::queue::storage::InFlightSlot;
use crate::vhost::routing::batch::PublishBatch;

/// Which deliveries a settlement is for, by tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryTags {
    /// This delivery.
    One(u64),
    /// This delivery and all earlier ones on the channel.
    UpTo(u64),
    /// This delivery and all earlier ones of the same subscription.
    UpToInSubscription(u64),
    /// All deliveries on the channel.
    All,
}

#[derive(Clone, Copy)]
pub(crate) struct Settlement {
    pub subscription: SubscriptionId,
    pub slot: InFlightSlot,
    pub outcome: Outcome,
}

impl Settlement {
    #[inline]
    pub fn new(
        UnackedDelivery { subscription, slot, .. }: UnackedDelivery,
        outcome: Outcome,
    ) -> Self {
        Self { subscription, slot, outcome }
    }
}

impl Client {
    /// Settles the deliveries in `tags`, effective at the next flush.
    #[inline]
    pub fn settle(
        &mut self,
        channel: ChannelId,
        tags: DeliveryTags,
        outcome: Outcome,
    ) -> Result<()> {
        let settlements = &mut self.pending.get_or_insert_with(PendingWork::take_spare).settlements;
        take_unacked_deliveries(
            &mut self.channels[channel.0 as usize].unacked,
            tags,
            |unacked_delivery| {
                settlements.push(Settlement::new(unacked_delivery, outcome));
            },
        )
    }

    #[inline]
    pub(super) fn add_settlement(&mut self, unacked_delivery: UnackedDelivery, outcome: Outcome) {
        self.pending_mut().settlements.push(Settlement::new(unacked_delivery, outcome));
    }

    /// Locks each queue once, and applies its settlements in the order that they were made.
    pub(super) fn flush_settlements(
        &mut self,
        settlements: &mut Vec<Settlement>,
        deferred: &mut DeferredWork,
    ) {
        let get_subscription =
            |settlement: &Settlement| &self.subscriptions[settlement.subscription.index()];
        let is_same_subscription =
            |a: &Settlement, b: &Settlement| a.subscription == b.subscription;
        if settlements.chunk_by(is_same_subscription).nth(1).is_some() {
            settlements.sort_by_key(|settlement| get_subscription(settlement).queue.id);
        }
        // Deliveries that need no acknowledgement have used no credit.
        let get_credit = |run: &[Settlement]| {
            if get_subscription(&run[0]).ack == Ack::Auto { 0 } else { run.len() as u32 }
        };
        let count_acked = |run: &[Settlement]| {
            let acks = run.iter().filter(|settlement| settlement.outcome == Outcome::Ack);
            if get_subscription(&run[0]).ack == Ack::Auto { 0 } else { acks.count() as u64 }
        };
        for group in settlements.chunk_by(|a, b| {
            is_same_subscription(a, b)
                || get_subscription(a).queue.id == get_subscription(b).queue.id
        }) {
            get_subscription(&group[0]).queue.with_lock_deferred(
                &self.vhost.context,
                deferred,
                |guard| {
                    let is_client_ack = get_subscription(&group[0]).ack != Ack::Auto;
                    let outcomes =
                        group.iter().map(|settlement| (settlement.slot, settlement.outcome));
                    guard.settle(is_client_ack.then_some(&self.outbox.connection_info), outcomes);
                    for run in group.chunk_by(is_same_subscription) {
                        let acked_count = count_acked(run);
                        guard.counts.acked += acked_count;
                        self.update_counters(get_subscription(&run[0]).channel, |counters| {
                            counters.acked.add(acked_count)
                        });
                        if let Some(consumer_id) = get_subscription(&run[0]).consumer_id {
                            guard.add_credit(consumer_id, get_credit(run));
                        }
                    }
                },
            );
        }
        let mut has_added_credit = false;
        for run in settlements.chunk_by(is_same_subscription) {
            has_added_credit |= self.record_settled(run[0].subscription, run.len() as u32);
        }
        settlements.clear();
        settlements.shrink_to(PublishBatch::REFS_TARGET);
        if has_added_credit {
            self.resume_within_channel_credit();
        }
    }

    /// Records that `settled_count` deliveries of the subscription `id` are settled. Returns
    /// whether that added channel credit.
    pub(super) fn record_settled(&mut self, id: SubscriptionId, settled_count: u32) -> bool {
        let subscription = &mut self.subscriptions[id.index()];
        let channel = &mut self.channels[subscription.channel.0 as usize];
        channel.unacked.shrink();
        let adds_credit =
            channel.prefetch_limit > 0 && subscription.ack != Ack::Auto && !subscription.is_get;
        if adds_credit {
            self.outbox.lock().add_channel_credit(subscription.channel, settled_count);
        }
        subscription.unsettled_count -= settled_count;
        self.remove_if_ended(id);
        adds_credit
    }
}

/// Removes the deliveries in `tags` from `unacked`, and passes them to `callback` in order.
#[inline]
pub(super) fn take_unacked_deliveries(
    unacked: &mut UnackedDeliveries,
    tags: DeliveryTags,
    callback: impl FnMut(UnackedDelivery),
) -> Result<()> {
    let build_error = |tag| broker_error!(PreconditionFailed, "unknown delivery tag {tag}");
    let last_tag = match tags {
        DeliveryTags::One(tag) => {
            return unacked.take(tag).map(callback).ok_or_else(|| build_error(tag));
        }
        DeliveryTags::All => u64::MAX,
        DeliveryTags::UpTo(tag) => unacked.get(tag).ok_or_else(|| build_error(tag))?.tag,
        DeliveryTags::UpToInSubscription(tag) => {
            let subscription = unacked.get(tag).ok_or_else(|| build_error(tag))?.subscription;
            unacked.take_for_subscription(subscription, tag, callback);
            return Ok(());
        }
    };
    std::iter::from_fn(|| {
        unacked.take_first_if(|unacked_delivery| unacked_delivery.tag <= last_tag)
    })
    .for_each(callback);
    Ok(())
}
