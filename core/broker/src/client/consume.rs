//! Subscribing, and taking deliveries.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::Client;
use super::queue_ref::QueueRef;
use super::unacked::UnackedDelivery;
use crate::auth::permissions::{Permission, Resource};
use crate::context::connection_info::ConsumerInfo;
use crate::context::outbox::{MemoryGrant, PendingDelivery};
use crate::model::arguments::CONSUMER_TIMEOUT;
use crate::model::clock::Timestamp;
use crate::model::error::{Result, broker_error};
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::limits::{SUBSCRIPTIONS_MAX, UNACKED_MAX};
use crate::model::message::Message;
use crate::model::message::table::{Table, Value};
use crate::model::settlement::{Ack, Outcome};
use crate::queue::config::to_ack_timeout;
use crate::queue::consumers::{Consumer, ConsumerId};
use crate::queue::dispatch::GetResult;
use crate::queue::storage::entry::Flags;
use crate::queue::{Queue, QueueOptions};

/// Subscribing to this name creates a private queue for the channel. When the channel publishes a
/// message with this name as its `reply_to`, that queue's name is substituted.
pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

const DELIVERY_COUNT: &str = "x-delivery-count";

/// How to subscribe.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subscribe<'a> {
    /// The consumer tag, which operators see.
    pub tag: &'a str,
    /// Which deliveries are acknowledged.
    pub ack: Ack,
    /// How many deliveries may be unacknowledged at once; zero for [`UNACKED_MAX`].
    pub prefetch: u32,
    /// The consumer requires exclusive use of the queue.
    pub exclusive: bool,
    /// `x-priority` and `x-consumer-timeout`.
    pub arguments: Table<'a>,
}

/// A message for a client.
#[derive(Debug)]
pub struct Delivery {
    /// The message.
    pub message: Message,
    /// The subscription that the message is for.
    pub subscription: SubscriptionId,
    /// The delivery tag, which counts the channel's deliveries from 1.
    pub tag: u64,
    /// The message stays in its queue until it is [settled](Client::settle).
    pub needs_ack: bool,
    /// A client may have received the message before.
    pub redelivered: bool,
    /// Identifies the message within its queue, across redeliveries and restarts.
    pub sequence: u64,
    /// When the message expires.
    pub deadline: Timestamp,
}

/// The result of [`Client::get`].
#[derive(Debug)]
pub enum GetResponse {
    /// The next message, and how many ready messages remain.
    Message(Delivery, u64),
    /// The queue has no message ready.
    Empty,
    /// The next message is being read from disk. Call again when the client is woken.
    Loading,
}

/// A subscription. It outlives unsubscribing for as long as any of its deliveries is unsettled.
pub(super) struct Subscription {
    pub queue: Arc<Queue>,
    pub channel: ChannelId,
    /// `None` once the subscription has ended.
    pub consumer_id: Option<ConsumerId>,
    pub ack: Ack,
    /// It represents one `get`, and never had a consumer.
    pub is_get: bool,
    pub unsettled_count: u32,
    pub ack_timeout_ms: Option<NonZeroU32>,
    /// `ack_timeout_ms` is the subscriber's argument, and not the queue's current setting.
    pub has_own_timeout: bool,
    /// The queue applies the user's topic permissions, which have not changed since subscribing.
    pub is_filtered_by_queue: bool,
}

impl Client {
    /// Starts consuming from a queue.
    pub async fn subscribe(
        &mut self,
        channel: ChannelId,
        queue: &str,
        options: Subscribe<'_>,
    ) -> Result<SubscriptionId> {
        self.flush();
        self.check_subscription_limit()?;
        let get_argument = |name| {
            let value = options.arguments.get(name);
            let build_error = || {
                broker_error!(
                    PreconditionFailed,
                    "invalid arg '{name}' for {}: expected an integer",
                    self.vhost.describe("queue", queue)
                )
            };
            value.map(|value| value.as_int().ok_or_else(build_error)).transpose()
        };
        let priority =
            get_argument("x-priority")?.unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        let timeout_ms = get_argument(CONSUMER_TIMEOUT)?.and_then(|ms| u64::try_from(ms).ok());
        let is_for_replies = queue == DIRECT_REPLY_TO;
        let source = if is_for_replies {
            self.create_reply_queue(channel, options.ack).await
        } else {
            self.find_readable_queue(queue)
        }?;

        let subscription = SubscriptionId(self.subscriptions.vacant_key() as u32);
        let credit =
            if options.prefetch == 0 { UNACKED_MAX } else { options.prefetch.min(UNACKED_MAX) };
        let consumer_auth = self.create_consumer_auth(&source.name);
        let is_filtered_by_queue = consumer_auth.is_some();
        let consumer = Consumer {
            outbox: self.outbox.clone(),
            auth: consumer_auth,
            channel,
            subscription,
            ack: options.ack,
            priority,
            credit,
            is_exclusive: options.exclusive,
            is_blocked: false,
        };
        let subscribed = QueueRef::new(self, source).subscribe(consumer).await?;
        let (delivery_queue, consumer_id) =
            subscribed.ok_or_else(|| self.vhost.build_not_found_error("queue", queue))?;
        let consumer_id = consumer_id.ok_or_else(|| {
            broker_error!(AccessRefused, "{} in exclusive use", self.vhost.describe("queue", queue))
        })?;
        self.add_subscription(delivery_queue, channel, Some(consumer_id), options.ack, timeout_ms);
        self.subscriptions[subscription.index()].is_filtered_by_queue = is_filtered_by_queue;
        if !options.tag.is_empty() {
            let Subscribe { tag, prefetch, arguments, .. } = options;
            let info = ConsumerInfo {
                tag: tag.into(),
                channel: Some(channel),
                prefetch,
                arguments: arguments.into(),
            };
            self.outbox.connection_info.details_mut().consumers.insert(subscription, info);
        }
        if is_for_replies {
            self.channel_mut(channel).extension_mut().reply_subscription = Some(subscription);
        }
        Ok(subscription)
    }

    /// Takes one message without subscribing.
    pub async fn get(&mut self, channel: ChannelId, queue: &str, ack: Ack) -> Result<GetResponse> {
        self.flush();
        self.check_subscription_limit()?;
        if self.inbox.as_slice().is_empty() {
            self.inbox_grant = None;
        }
        let source = self.find_readable_queue(queue)?;
        self.vhost.context.load_queue.quarantine.check_readable(&source)?;
        let subscription = SubscriptionId(self.subscriptions.vacant_key() as u32);
        let consumer_auth = self.create_consumer_auth(&source.name);
        let result =
            QueueRef::new(self, source).get(subscription, ack, consumer_auth.as_deref()).await?;
        let (delivery_queue, result) =
            result.ok_or_else(|| self.vhost.build_not_found_error("queue", queue))?;
        Ok(match result {
            GetResult::Empty => GetResponse::Empty,
            GetResult::Loading => {
                // A quarantine that began after the first check has not woken this client.
                self.vhost.context.load_queue.quarantine.check_readable(&delivery_queue)?;
                GetResponse::Loading
            }
            GetResult::Message(pending_delivery, remaining_count) => {
                self.account_for_large_body(&pending_delivery.message);
                self.add_subscription(delivery_queue, channel, None, ack, None);
                let delivery = self.build_delivery(pending_delivery);
                self.remove_if_ended(subscription);
                GetResponse::Message(delivery, remaining_count)
            }
        })
    }

    /// The next delivery of any subscription. Flush after the last.
    #[inline]
    pub fn next_delivery(&mut self) -> Option<Delivery> {
        let pending_delivery = self.inbox.next().or_else(|| self.refill_inbox())?;
        Some(self.build_delivery(pending_delivery))
    }

    /// Returns the queue `name`, if this client may consume or browse it.
    pub(crate) fn find_readable_queue(&mut self, name: &str) -> Result<Arc<Queue>> {
        self.check_resource(Permission::Read, Resource::Queue(name))?;
        self.vhost.find_queue_for_client(name, self.id())
    }

    /// Takes over the memory that the queue of a `get` had reserved for `message`.
    fn account_for_large_body(&mut self, message: &Message) {
        let memory = &self.vhost.context.memory;
        if message.as_bytes().len() > memory.get_output_bytes_max() {
            let permit = memory.large_bodies.get_or_add_permit(message, None, None);
            let grant = self.inbox_grant.get_or_insert_with(|| MemoryGrant::new(memory));
            grant.body_permits.push(permit);
        }
    }

    fn check_subscription_limit(&self) -> Result<()> {
        if self.subscriptions.len() < SUBSCRIPTIONS_MAX {
            return Ok(());
        }
        let resources = "consumers and unacknowledged gets";
        Err(broker_error!(
            PreconditionFailed,
            "a connection can have {SUBSCRIPTIONS_MAX} {resources}"
        ))
    }

    fn refill_inbox(&mut self) -> Option<PendingDelivery> {
        self.inbox_grant = None;
        let mut outbox = self.outbox.lock();
        if outbox.needs_access_review() {
            return None;
        }
        if !outbox.deliveries.is_empty() && self.has_excess_unacked() {
            outbox.release_body_permits();
            return None;
        }
        let (deliveries, grant) = outbox.take_deliveries();
        let blocked = std::mem::take(&mut outbox.blocked_subscriptions);
        drop(outbox);
        (self.inbox, self.inbox_grant) = (deliveries.into_iter(), grant);
        self.filter_inbox();
        if !blocked.is_empty() {
            // Subscriptions that do not fit again keep their order, without locking their queues.
            let mut blocked = blocked.into_iter();
            let has_capacity = || self.outbox.lock().ensure_capacity(&self.vhost.context.memory);
            self.resume_subscriptions(std::iter::from_fn(|| {
                has_capacity().then(|| blocked.next())?
            }));
            self.outbox.lock().blocked_subscriptions.splice(..0, blocked);
        }
        self.inbox.next()
    }

    #[inline]
    fn build_delivery(&mut self, pending_delivery: PendingDelivery) -> Delivery {
        let PendingDelivery {
            mut message,
            seq,
            deadline,
            slot,
            subscription: id,
            requeue_count,
            flags,
            needs_ack,
            has_delivery_count,
            ack_timeout_ms,
        } = pending_delivery;
        let subscription = &mut self.subscriptions[id.index()];
        let channel = subscription.channel;
        let channel_state = &mut self.channels[channel.0 as usize];
        channel_state.last_tag += 1;
        let tag = channel_state.last_tag;
        if has_delivery_count {
            message = message.with_header(DELIVERY_COUNT, Value::Int(requeue_count.into()));
        }
        if let Some(slot) = slot {
            subscription.unsettled_count += 1;
            if !subscription.has_own_timeout {
                subscription.ack_timeout_ms = ack_timeout_ms.or(self.vhost.context.ack_timeout_ms);
            }
            let timeout_ms = subscription.ack_timeout_ms.filter(|_| needs_ack);
            let ack_deadline = timeout_ms.map_or(Timestamp::NEVER, |ms| {
                self.vhost.context.settings.clock.now().after(ms.get().into())
            });
            let unacked_delivery = UnackedDelivery { tag, subscription: id, slot, ack_deadline };
            if needs_ack {
                channel_state.unacked.push(unacked_delivery)
            } else {
                self.add_settlement(unacked_delivery, Outcome::Ack)
            }
            if timeout_ms.is_some() {
                self.schedule_ack_check(channel, ack_deadline);
            }
        }
        let redelivered = flags.contains(Flags::REDELIVERED);
        if self.is_traced() {
            let queue = self.subscriptions[id.index()].queue.clone();
            self.trace_delivery(channel, (&queue, seq), &message, redelivered);
        }
        self.update_counters(channel, |counters| {
            counters.delivered.add(1);
            counters.redelivered.add(redelivered.into());
        });
        Delivery {
            message,
            subscription: id,
            tag,
            needs_ack,
            redelivered,
            sequence: seq.0,
            deadline,
        }
    }

    /// Returns blocked subscriptions to their queues' dispatch. Some may have ended since they were
    /// blocked.
    #[inline]
    pub(super) fn resume_subscriptions(&self, blocked: impl IntoIterator<Item = SubscriptionId>) {
        for subscription in blocked.into_iter().filter_map(|id| self.subscriptions.get(id.index()))
        {
            if let Some(consumer_id) = subscription.consumer_id {
                subscription
                    .queue
                    .with_lock_in_vhost(&self.vhost, |guard| guard.resume(consumer_id));
            }
        }
    }

    /// Resumes the subscriptions that wait for channel credit, one at a time while credit remains.
    pub(super) fn resume_within_channel_credit(&self) {
        self.resume_subscriptions(std::iter::from_fn(|| self.outbox.lock().pop_resumable()));
    }

    pub(super) fn remove_if_ended(&mut self, id: SubscriptionId) {
        let subscription = &self.subscriptions[id.index()];
        if subscription.consumer_id.is_none() && subscription.unsettled_count == 0 {
            self.subscriptions.remove(id.index());
        }
    }

    fn add_subscription(
        &mut self,
        queue: Arc<Queue>,
        channel: ChannelId,
        consumer_id: Option<ConsumerId>,
        ack: Ack,
        timeout_ms: Option<u64>,
    ) {
        let is_get = consumer_id.is_none();
        self.subscriptions.insert(Subscription {
            queue,
            channel,
            consumer_id,
            ack,
            is_get,
            unsettled_count: 0,
            ack_timeout_ms: timeout_ms.and_then(to_ack_timeout),
            has_own_timeout: timeout_ms.is_some(),
            is_filtered_by_queue: false,
        });
    }

    async fn create_reply_queue(&mut self, channel: ChannelId, ack: Ack) -> Result<Arc<Queue>> {
        if ack != Ack::Auto {
            return Err(broker_error!(PreconditionFailed, "reply consumer cannot acknowledge"));
        }
        if self.channel_mut(channel).reply_subscription().is_some() {
            return Err(broker_error!(PreconditionFailed, "reply consumer already set"));
        }
        let options =
            QueueOptions { exclusive: true, auto_delete: true, ..QueueOptions::default() };
        let name = crate::model::ids::generate_unique_name(&format!("{DIRECT_REPLY_TO}."));
        let declared = self.create_queue(&name, true, options).await?;
        declared
            .map(|(queue, _)| queue)
            .ok_or_else(|| self.vhost.build_not_found_error("queue", &name))
    }
}
