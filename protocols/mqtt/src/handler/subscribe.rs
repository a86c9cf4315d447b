//! Handles SUBSCRIBE and UNSUBSCRIBE. The packet stays in the input until it is acknowledged: a
//! [continuation](super::continuation) changes the subscriptions, and later polls replay retained messages.

use std::collections::VecDeque;
use std::task::Poll;

use trivium_broker::Result;
use trivium_broker::adapter::RetainedReplay;

use super::subscription_change::SubscriptionChanger;
use super::{HandlerOutcome, PacketHandler};
use crate::message;
use crate::topic::Filter;
use crate::wire::{
    MqttError, QoS, ReasonCode, RetainHandling, Subscribe, SubscriptionOptions, Unsubscribe, kind,
};

/// A filter, with its options unless it is to be removed.
type RequestedChange = (Box<str>, Option<(SubscriptionOptions, RetainHandling)>);

/// How far a SUBSCRIBE or an UNSUBSCRIBE has been handled.
#[derive(Default)]
pub struct SubscriptionChanges {
    unapplied: VecDeque<RequestedChange>,
    /// The result for each filter so far.
    reasons: Vec<ReasonCode>,
    /// The indexes of the filters whose retained messages are still to be sent.
    replay_indexes: VecDeque<usize>,
    /// The replay for the first of those.
    replay: RetainedReplay,
}

impl SubscriptionChanges {
    pub(super) fn has_unapplied(&self) -> bool {
        !self.unapplied.is_empty()
    }

    pub(super) async fn apply_next(&mut self, changer: &mut SubscriptionChanger<'_>) {
        let Some((filter, requested)) = self.unapplied.pop_front() else { return };
        let filter = Filter::new_unchecked(&filter);
        let Some((mut options, retain_handling)) = requested else {
            return self.reasons.push(changer.unsubscribe(filter).await);
        };
        let old = changer.session.subscriptions.get(filter);
        if filter.is_shared() {
            // A disconnected member's messages are redelivered to other members, which QoS 2 forbids.
            options.qos = options.qos.min(QoS::AtLeastOnce);
        }
        let reason = changer.subscribe(filter, options, old).await;
        let sends_retained = match retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => old.is_none(),
            RetainHandling::Never => false,
        };
        if sends_retained && !reason.is_failure() && !filter.is_shared() {
            self.replay_indexes.push_back(self.reasons.len());
        }
        self.reasons.push(reason);
    }
}

impl PacketHandler<'_> {
    /// The SUBACK waits for the replay of retained messages, so a client that is disconnected before
    /// its end subscribes again.
    pub(super) fn on_subscribe(
        &mut self,
        packet: Subscribe<'_>,
    ) -> Result<HandlerOutcome, MqttError> {
        let requested = packet.filters.iter().map(|&(filter, options, retain_handling)| {
            (filter.as_str().into(), Some((options, retain_handling)))
        });
        let Some(mut changes) = self.take_applied_changes(requested) else {
            return Ok(self.request_subscription_changes());
        };
        if !self.replay_retained(&packet, &mut changes)? {
            self.attachment.subscription_changes = Some(changes);
            return Ok(HandlerOutcome::Paused);
        }
        let out = &mut self.output.bytes;
        self.codec.write_filter_ack(out, kind::SUBACK, packet.id, &changes.reasons);
        Ok(HandlerOutcome::Continue)
    }

    pub(super) fn on_unsubscribe(&mut self, packet: Unsubscribe<'_>) -> HandlerOutcome {
        let requested = packet.filters.iter().map(|filter| (filter.as_str().into(), None));
        let Some(changes) = self.take_applied_changes(requested) else {
            return self.request_subscription_changes();
        };
        let out = &mut self.output.bytes;
        self.codec.write_filter_ack(out, kind::UNSUBACK, packet.id, &changes.reasons);
        HandlerOutcome::Continue
    }

    /// Takes the current packet's changes if all are applied. The first call for a packet records them.
    fn take_applied_changes(
        &mut self,
        requested: impl Iterator<Item = RequestedChange>,
    ) -> Option<Box<SubscriptionChanges>> {
        let changes = &mut self.attachment.subscription_changes;
        changes.get_or_insert_with(|| {
            Box::new(SubscriptionChanges { unapplied: requested.collect(), ..Default::default() })
        });
        changes.take_if(|changes| !changes.has_unapplied())
    }

    fn request_subscription_changes(&mut self) -> HandlerOutcome {
        self.changes_subscriptions = self.attachment.client.may_continue();
        if self.changes_subscriptions {
            HandlerOutcome::Interrupted
        } else {
            HandlerOutcome::Paused
        }
    }

    /// Returns whether all replays are complete. Retained messages go through the session's queue,
    /// which orders them with live messages and pages them if they are many.
    fn replay_retained(
        &mut self,
        packet: &Subscribe<'_>,
        changes: &mut SubscriptionChanges,
    ) -> Result<bool> {
        while let Some(&index) = changes.replay_indexes.front() {
            let (filter, options, _) = packet.filters[index];
            let (queue, client_id) = (self.session.queue_name(), self.session.name.client_id());
            let build_copy = |retained: &_, remaining_ms| {
                message::build_replay(retained, remaining_ms, client_id, options)
            };
            let client = &mut self.attachment.client;
            let replay = &mut changes.replay;
            let Poll::Ready(commit_token) = filter
                .with_keys(|keys| client.replay_retained(replay, keys, &queue, build_copy))?
            else {
                return Ok(false);
            };
            self.defer_output_until(commit_token);
            changes.replay_indexes.pop_front();
            changes.replay = RetainedReplay::default();
        }
        Ok(true)
    }
}
