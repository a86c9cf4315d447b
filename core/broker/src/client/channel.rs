//! Channels: each numbers its own deliveries, and requeues them when it closes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::replicated::{Cancellation, CancelledQueues};
use super::settle::DeliveryTags;
use super::unacked::{UnackedDeliveries, UnackedDelivery};
use super::{Client, ClientEvent, settle};
use crate::context::connection_info::{ChannelInfo, ChannelSettings};
use crate::context::outbox::{ChannelCredit, Signal};
use crate::model::clock::Timestamp;
use crate::model::counts::Counters;
use crate::model::error::{Result, broker_error};
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::settlement::Outcome;
use crate::model::timers::Timer;

/// Checking for an overdue acknowledgement scans all deliveries, so it is done at most this often.
const ACK_CHECK_INTERVAL_MS: u64 = 100;

#[derive(Default)]
pub(super) struct Channel {
    pub last_tag: u64,
    pub unacked: UnackedDeliveries,
    /// The limit on unacknowledged deliveries that the channel's subscriptions share; zero for
    /// none.
    pub prefetch_limit: u32,
    extension: Option<Box<ChannelExtension>>,
}

/// The state that most channels never need.
#[derive(Default)]
pub(super) struct ChannelExtension {
    /// Deliveries that an open transaction has settled, by tag.
    pub claimed: BTreeMap<u64, UnackedDelivery>,
    /// The subscription to this channel's direct replies.
    pub reply_subscription: Option<SubscriptionId>,
    ack_timer: Option<Timer>,
    info: Option<Arc<ChannelInfo>>,
}

impl Channel {
    pub fn extension_mut(&mut self) -> &mut ChannelExtension {
        self.extension.get_or_insert_default()
    }

    /// Moves the deliveries in `tags` to `claimed`, and passes each one's tag to `callback`.
    pub fn claim_for_transaction(
        &mut self,
        tags: DeliveryTags,
        mut callback: impl FnMut(u64),
    ) -> Result<()> {
        let claimed = &mut self.extension.get_or_insert_default().claimed;
        settle::take_unacked_deliveries(&mut self.unacked, tags, |unacked_delivery| {
            claimed.insert(unacked_delivery.tag, unacked_delivery);
            callback(unacked_delivery.tag);
        })
    }

    pub fn reply_subscription(&self) -> Option<SubscriptionId> {
        self.extension.as_ref()?.reply_subscription
    }

    /// Yields the deliveries that are still in flight in their queues.
    pub fn iter_outstanding(&self) -> impl Iterator<Item = UnackedDelivery> {
        let claimed = self.extension.iter().flat_map(|extension| extension.claimed.values());
        self.unacked.iter().chain(claimed.copied())
    }
}

impl Client {
    /// Opens a channel.
    pub fn open_channel(&mut self) -> ChannelId {
        ChannelId(self.channels.insert(Channel::default()) as u32)
    }

    /// Lists `channel` for operators, or updates its listed `settings`.
    pub fn describe_channel(&mut self, channel: ChannelId, settings: ChannelSettings) {
        let info =
            self.channels[channel.0 as usize].extension_mut().info.get_or_insert_with(|| {
                self.outbox
                    .connection_info
                    .details_mut()
                    .channels
                    .entry(channel)
                    .or_default()
                    .clone()
            });
        *info.settings.lock() = settings;
    }

    /// The protocol's number for `channel`; zero if it has none.
    pub(super) fn get_channel_number(&self, channel: ChannelId) -> u16 {
        let extension = self.channels[channel.0 as usize].extension.as_ref();
        extension
            .and_then(|extension| extension.info.as_ref())
            .map_or(0, |info| info.settings.lock().number)
    }

    /// Updates the counters of `channel` if it is listed, and otherwise those of the connection.
    #[inline]
    pub(super) fn update_counters(&self, channel: ChannelId, update: impl FnOnce(&Counters)) {
        let state = &self.channels[channel.0 as usize];
        match state.extension.as_ref().and_then(|extension| extension.info.as_ref()) {
            Some(info) => {
                update(&info.counters);
                info.unacked.set(state.unacked.len() as u64);
            }
            None => update(&self.outbox.connection_info.counters),
        }
    }

    /// Ends a channel's subscriptions, requeues its deliveries and drops its pending confirms.
    pub fn close_channel(&mut self, channel: ChannelId) -> Cancellation {
        let cancelled = self.close_channels(&[channel]);
        self.send_cancellations(cancelled)
    }

    /// Closes all channels and deletes the exclusive queues. It waits until other cluster nodes know,
    /// so that the adapter can confirm the close. Dropping the client does the same without waiting.
    pub async fn close(&mut self) {
        let cancelled = self.close_all_channels();
        self.send_cancellations(cancelled).wait().await;
        self.delete_exclusive_queues().await;
    }

    pub(super) fn close_all_channels(&mut self) -> CancelledQueues {
        let channel_ids =
            Vec::from_iter(self.channels.iter().map(|(index, _)| ChannelId(index as u32)));
        self.close_channels(&channel_ids)
    }

    /// Limits how many deliveries all of a channel's subscriptions together may have
    /// unacknowledged; zero for no limit.
    pub fn set_channel_prefetch(&mut self, channel: ChannelId, limit: u32) {
        self.flush();
        self.channel_mut(channel).prefetch_limit = limit;
        let state = &self.channels[channel.0 as usize];
        let is_counted = |subscription: SubscriptionId| {
            let subscription = &self.subscriptions[subscription.index()];
            subscription.channel == channel && !subscription.is_get
        };
        let mut outbox = self.outbox.lock();
        let undelivered = self
            .inbox
            .as_slice()
            .iter()
            .chain(&outbox.deliveries)
            .filter(|pending_delivery| pending_delivery.needs_ack);
        let delivered =
            state.iter_outstanding().map(|unacked_delivery| unacked_delivery.subscription);
        let used = delivered
            .chain(undelivered.map(|pending_delivery| pending_delivery.subscription))
            .filter(|&id| is_counted(id))
            .count();
        let old = outbox.take_channel_credit(channel);
        if limit > 0 {
            let credit =
                (i64::from(limit) - used as i64).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
            outbox.channel_credits.push(ChannelCredit {
                channel,
                credit,
                blocked_subscriptions: Default::default(),
            });
        }
        drop(outbox);
        self.resume_subscriptions(
            old.into_iter().flat_map(|channel_credit| channel_credit.blocked_subscriptions),
        );
        self.send_prefetch_to_proxies(channel);
    }

    /// Requeues all of a channel's unacknowledged deliveries.
    pub fn recover(&mut self, channel: ChannelId) {
        while let Some(unacked_delivery) = self.channel_mut(channel).unacked.take_first_if(|_| true)
        {
            self.add_settlement(unacked_delivery, Outcome::Requeue);
        }
        self.flush();
    }

    #[inline]
    pub(super) fn channel_mut(&mut self, channel: ChannelId) -> &mut Channel {
        &mut self.channels[channel.0 as usize]
    }

    /// Ends all subscriptions of `channels` before the first requeue, so that none receives
    /// another's requeued messages.
    fn close_channels(&mut self, channels: &[ChannelId]) -> CancelledQueues {
        self.flush();
        let is_closing = |channel: &ChannelId| {
            channels.len() == self.channels.len() || channels.contains(channel)
        };
        let subscriptions =
            self.subscriptions.iter().filter(|(_, subscription)| is_closing(&subscription.channel));
        let subscriptions: Vec<_> =
            subscriptions.map(|(index, _)| SubscriptionId(index as u32)).collect();
        self.pending_confirms
            .iter_mut()
            .for_each(|pending_confirms| pending_confirms.remove_closed(is_closing));
        let states = channels.iter().map(|channel| &self.channels[channel.0 as usize]);
        let outstanding = states.flat_map(Channel::iter_outstanding).collect();
        let cancelled = self.end_subscriptions(&subscriptions, outstanding);
        for &channel in channels {
            if let Some(timer) = self
                .channels
                .remove(channel.0 as usize)
                .extension
                .and_then(|extension| extension.ack_timer)
            {
                self.vhost.context.timers.cancel(timer);
            }
            self.outbox.lock().take_channel_credit(channel);
            self.outbox.connection_info.remove_channel(channel);
        }
        cancelled
    }

    /// Schedules an acknowledgement timeout check for `due`, unless one is scheduled earlier.
    pub(super) fn schedule_ack_check(&mut self, channel: ChannelId, due: Timestamp) {
        let timers = &self.vhost.context.timers;
        let timer = &mut self.channels[channel.0 as usize].extension_mut().ack_timer;
        if timer.as_ref().is_none_or(|timer| due < timer.deadline()) {
            let outbox = Arc::downgrade(&self.outbox);
            let job = move || {
                if let Some(outbox) = outbox.upgrade() {
                    outbox.post_signal(Signal::CheckAcks(channel)).wake_by_ref();
                }
            };
            if let Some(later) = timer.replace(timers.schedule(due, job)) {
                timers.cancel(later);
            }
        }
    }

    pub(super) fn check_ack_timeout(&mut self, channel: ChannelId) -> Option<ClientEvent> {
        let now = self.vhost.context.settings.clock.now();
        let state = self.channels.get_mut(channel.0 as usize)?;
        state.extension_mut().ack_timer.take_if(|timer| timer.deadline() <= now)?;
        let first = state
            .unacked
            .iter()
            .min_by_key(|unacked_delivery| unacked_delivery.ack_deadline)
            .filter(|unacked_delivery| unacked_delivery.ack_deadline != Timestamp::NEVER)?;
        if first.ack_deadline > now {
            self.schedule_ack_check(
                channel,
                first.ack_deadline.max(now.after(ACK_CHECK_INTERVAL_MS)),
            );
            return None;
        }
        let subscription = &self.subscriptions[first.subscription.index()];
        let error = broker_error!(
            PreconditionFailed,
            "delivery acknowledgement timed out: a consumer of {} kept a message for over {} ms",
            self.vhost.describe("queue", &subscription.queue.name),
            subscription.ack_timeout_ms?
        );
        Some(ClientEvent::AckTimeout(channel, error))
    }
}
