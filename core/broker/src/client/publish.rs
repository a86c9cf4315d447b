//! Publishing: validates a message, routes it and adds it to the client's batch.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Client;
use super::confirms::{BatchIndex, Confirm, ConfirmDependency};
use super::consume::DIRECT_REPLY_TO;
use super::flush::SuspendedFlush;
use super::settle::Settlement;
use crate::auth::allowed::AllowedAddresses;
use crate::auth::permissions::{Permission, Resource};
use crate::auth::user::Tag;
use crate::context::memory::pool::Charge;
use crate::context::trace::EventRef;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::error::{Result, broker_error};
use crate::model::ids::ChannelId;
use crate::model::message::properties::Properties;
use crate::model::message::table::Value;
use crate::model::message::{Message, Parts};
use crate::model::protocol::Protocol;
use crate::queue::enqueue::Guarantee;
use crate::queue::forward::delayed::RETAIN_WHEN_DUE;
use crate::replication::publish_history::PublishId;
use crate::vhost::exchanges::Exchange;
use crate::vhost::routing::batch::PublishBatch;
use crate::vhost::routing::{RouteReason, RoutedMessage, Timing};

/// A request to publish.
#[derive(Clone, Copy, Debug, Default)]
pub struct Publish<'a> {
    /// The message.
    pub parts: Parts<'a>,
    /// Returns the message to the publisher if it is unroutable. If its queues are deleted after
    /// routing, it is too late for that, and its confirm is a nack.
    pub mandatory: bool,
    /// Requests a [`Confirm`] with this token.
    pub confirm: Option<u64>,
}

/// A client's publishes and settlements since its last flush.
#[derive(Default)]
pub(crate) struct PendingWork {
    pub batch: PublishBatch,
    /// The latest publish's exchange, which is nearly always the next one's too.
    exchange: Option<CachedExchange>,
    /// The confirms that have been requested, in order.
    pub confirms: Vec<(ConfirmDependency, Confirm)>,
    pub settlements: Vec<Settlement>,
    /// The client's buffered input was received before a cluster's routing lease expired.
    pub is_covered_by_lease: bool,
    /// Addresses that topic permissions allow the client to publish to.
    pub allowed_addresses: AllowedAddresses,
    /// The id of the next publish that requests a confirm.
    next_publish_id: Option<PublishId>,
    /// An earlier flush, which must finish before this work is applied.
    pub(super) suspended: Option<SuspendedFlush>,
    /// Accounts for a wide batch that is kept between polls.
    pub(super) suspension_charge: Option<Charge>,
    /// The time slice expired before a buffered frame, which the next poll begins with.
    pub(super) is_awaiting_publishes: bool,
}

#[derive(Clone, Copy)]
pub(super) enum PublishMode {
    Plain,
    /// The message has just been retained, so being unroutable does not count as a discard.
    Retained,
    Delayed(Delay),
}

/// The arguments of [`Client::publish_delayed`].
#[derive(Clone, Copy)]
pub(super) struct Delay {
    delay_ms: u64,
    retain: bool,
}

/// An exchange, with the amounts that are added to its counters when this is dropped.
struct CachedExchange {
    exchange: Arc<Exchange>,
    published_count: u64,
    routed_count: u64,
}

impl Drop for CachedExchange {
    fn drop(&mut self) {
        self.exchange.published.fetch_add(self.published_count, Relaxed);
        self.exchange.routed.fetch_add(self.routed_count, Relaxed);
    }
}

thread_local! {
    /// A client takes this while it has pending work, so that an idle client owns no buffers.
    static SPARE_WORK: Cell<Option<Box<PendingWork>>> = const { Cell::new(None) };
}

impl PendingWork {
    pub fn take_spare() -> Box<Self> {
        SPARE_WORK.take().unwrap_or_default()
    }

    #[inline]
    fn cached_exchange_mut(&mut self) -> &mut CachedExchange {
        self.exchange.as_mut().expect("a publish caches its exchange first")
    }

    pub fn recycle(mut self: Box<Self>) {
        self.batch.clear();
        self.batch.transient_guarantee = Guarantee::default();
        self.allowed_addresses.clear();
        self.next_publish_id = None;
        (self.exchange, self.is_covered_by_lease) = (None, false);
        (self.suspension_charge, self.is_awaiting_publishes) = (None, false);
        // A client may be dropped while its thread's locals are being destroyed.
        let _ = SPARE_WORK.try_with(|spare| spare.set(Some(self)));
    }
}

impl Client {
    /// Routes a message, which is enqueued at the next flush. Returns it if it is unroutable. Call
    /// [`Client::may_publish`] first.
    #[inline]
    pub fn publish(&mut self, channel: ChannelId, publish: Publish<'_>) -> Result<Option<Message>> {
        self.publish_with_mode(channel, publish, PublishMode::Plain)
    }

    /// Gives an `id` to the publish that directly follows, which must request a confirm. A cluster does
    /// not enqueue that in the queues that have recently got a message with the same id.
    pub fn set_next_publish_id(&mut self, id: PublishId) {
        if self.vhost.context.replication.is_some() {
            self.pending_mut().next_publish_id = Some(id);
        }
    }

    /// Keeps a message in its exchange's delay queue for `delay_ms`, whatever the exchange's type,
    /// and routes it then. With `retain`, it then also becomes the retained message of its key, or
    /// clears that if its body is empty.
    pub fn publish_delayed(
        &mut self,
        channel: ChannelId,
        publish: Publish<'_>,
        delay_ms: u64,
        retain: bool,
    ) -> Result<()> {
        self.publish_with_mode(channel, publish, PublishMode::Delayed(Delay { delay_ms, retain }))
            .map(drop)
    }

    #[inline]
    pub(super) fn publish_with_mode(
        &mut self,
        channel: ChannelId,
        publish: Publish<'_>,
        mode: PublishMode,
    ) -> Result<Option<Message>> {
        let delay = if let PublishMode::Delayed(delay) = mode { Some(delay) } else { None };
        let is_retained = matches!(mode, PublishMode::Retained);
        let is_returnable = publish.mandatory || is_retained;
        let exchange_name = publish.parts.exchange;
        if !self
            .pending_mut()
            .exchange
            .as_ref()
            .is_some_and(|cached| cached.exchange.is_named(exchange_name))
        {
            let exchange = self.find_writable_exchange(exchange_name)?;
            self.pending_mut().exchange =
                Some(CachedExchange { exchange, published_count: 0, routed_count: 0 });
            if self.outbox.connection_info.protocol == Protocol::Mqtt {
                self.pending_mut().batch.transient_guarantee = Guarantee::BestEffort;
            }
        }
        let message = self.build_message(channel, publish.parts)?;
        self.update_counters(channel, |counters| counters.published.add(1));
        let add_result = if delay.is_some() || self.is_traced() {
            let exchange = self.pending_mut().cached_exchange_mut().exchange.clone();
            let routed = self.route_message(&exchange, message, delay);
            self.trace_publish(channel, &routed);
            self.pending_mut().batch.add_if_routed(routed)
        } else {
            let PendingWork { batch, exchange, .. } =
                &mut **self.pending.get_or_insert_with(PendingWork::take_spare);
            batch.route_and_add(
                &self.vhost,
                &exchange.as_ref().expect("the exchange was cached above").exchange,
                message,
            )
        };
        let pending = self.pending_mut();
        let cached = pending.cached_exchange_mut();
        cached.published_count += 1;
        cached.routed_count += u64::from(add_result.is_ok());
        if let Some(token) = publish.confirm {
            if let (Some(id), Ok(index)) = (pending.next_publish_id.take(), &add_result) {
                pending.batch.publish_ids.insert(*index as u32, id);
            }
            let needs_queue = publish.mandatory && !is_retained;
            let dependency = match add_result {
                Ok(index) => {
                    ConfirmDependency::Message(BatchIndex { index: index as u32, needs_queue })
                }
                Err(_) => ConfirmDependency::Commit(CommitToken::DONE),
            };
            let accepted = !matches!(add_result, Err((_, DiscardReason::PluginFailed)));
            pending.confirms.push((dependency, Confirm { channel, token, accepted }));
        }
        Ok(match add_result {
            Err((message, discard_reason)) => {
                self.count_unrouted(message, discard_reason, is_returnable)
            }
            Ok(index) if pending.batch.get_latest_with_keys().is_some() => {
                self.flush_if_required(index, is_returnable)
            }
            Ok(_) if pending.batch.is_full() => {
                self.flush_incrementally();
                None
            }
            Ok(_) => None,
        })
    }

    /// Routes a new message, or with `delay` targets its exchange's delay queue.
    #[inline(never)]
    pub(super) fn route_message(
        &self,
        exchange: &Arc<Exchange>,
        message: Message,
        delay: Option<Delay>,
    ) -> RoutedMessage {
        let message = self.assign_trace_id(message);
        let Some(Delay { delay_ms, retain }) = delay else {
            return self.vhost.route_to_targets(exchange, message, RouteReason::Publish);
        };
        let message = if retain {
            message.with_annotation(RETAIN_WHEN_DUE, Some(Value::Void))
        } else {
            message
        };
        RoutedMessage::for_queue(
            exchange.delay_queue.clone(),
            message,
            Timing::DelayUntil(self.vhost.context.settings.clock.now().after(delay_ms)),
        )
    }

    /// Flushes if the latest message depends on exchange state and cannot wait: the next message
    /// may read the values that it stores, it `is_returnable`, or the batch is full. Returns a
    /// returnable message that is a duplicate.
    #[inline(never)]
    fn flush_if_required(&mut self, index: usize, is_returnable: bool) -> Option<Message> {
        let batch = &self.pending_mut().batch;
        let latest = batch.get_latest_with_keys()?;
        let message = (is_returnable || latest.stores_values() || batch.is_full())
            .then(|| latest.message.clone())?;
        let mut is_duplicate = false;
        self.flush_and_inspect(|batch| is_duplicate = batch.get_staged(index).is_duplicate);
        (is_returnable && is_duplicate).then_some(message)
    }

    /// Rejects a body of `bytes` that exceeds the size limit, so that an adapter need not read all
    /// of it.
    #[inline]
    pub fn check_body_size(&self, bytes: u64) -> Result<()> {
        match self.vhost.context.settings.max_message_bytes as u64 {
            max if bytes > max => Err(broker_error!(
                PreconditionFailed,
                "message size {bytes} is larger than configured max size {max}"
            )),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn pending_mut(&mut self) -> &mut PendingWork {
        self.pending.get_or_insert_with(PendingWork::take_spare)
    }

    /// Counts a message that reaches no queue, and returns it unless its publisher gets a nack for
    /// it.
    pub(super) fn count_unrouted(
        &self,
        message: Message,
        discard_reason: DiscardReason,
        is_returnable: bool,
    ) -> Option<Message> {
        self.vhost
            .context
            .tracer
            .record(&self.vhost.weak_self, || EventRef::discarded(Some(&message), discard_reason));
        if !(is_returnable && discard_reason == DiscardReason::Unroutable) {
            self.vhost.context.discards.add(discard_reason, 1);
        }
        (discard_reason != DiscardReason::PluginFailed).then_some(message)
    }

    /// Validates `parts` and the publisher's permissions, and builds the message.
    #[inline]
    pub(super) fn build_message(
        &mut self,
        channel: ChannelId,
        parts: Parts<'_>,
    ) -> Result<Message> {
        self.check_body_size(parts.body.len() as u64)?;
        let mut message = Message::new(parts)?;
        if !self.permissions.allows_any_key(Permission::Write) {
            self.check_message_keys(&mut message)?;
        }
        if let Some(blocked) = &mut self.blocked {
            blocked.consume_allowance(message.memory_bytes());
        }
        if let Some(claimed) =
            message.user_id().filter(|&claimed| claimed != self.user().name().as_bytes())
            && !self.user().has(Tag::Impersonator)
        {
            let (claimed, user) = (Value::Text(claimed), self.user().name());
            return Err(broker_error!(
                PreconditionFailed,
                "user_id property set to '{claimed}' but authenticated user was '{user}'"
            ));
        }
        if message.reply_to() != Some(DIRECT_REPLY_TO.as_bytes()) {
            return Ok(message);
        }
        let reply_subscription = self.channel_mut(channel).reply_subscription();
        let reply_subscription = reply_subscription.ok_or_else(|| {
            broker_error!(PreconditionFailed, "fast reply consumer does not exist")
        })?;
        let reply_to = Some(self.subscriptions[reply_subscription.index()].queue.name.as_bytes());
        Ok(message.with_properties(&Properties { reply_to, ..message.properties() }))
    }

    /// Returns the exchange `name`, if this client may publish to it.
    pub(super) fn find_writable_exchange(&mut self, name: &[u8]) -> Result<Arc<Exchange>> {
        let name = &*String::from_utf8_lossy(name);
        self.check_resource(Permission::Write, Resource::Exchange(name))?;
        let exchange = self.vhost.find_exchange(name)?;
        if !exchange.is_default() {
            self.vhost.check_router(&exchange)?;
        }
        if exchange.options.internal {
            let exchange = self.vhost.describe("exchange", name);
            return Err(broker_error!(AccessRefused, "cannot publish to internal {exchange}"));
        }
        Ok(exchange)
    }
}
