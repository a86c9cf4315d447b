//! Delivers entries to consumers, and applies their acknowledgements.

use std::sync::Arc;
use std::task::Waker;

use super::ActiveState;
use super::admission::AdmissionRequest;
use super::config::QueueConfig;
use super::consumers::{Consumer, ConsumerId};
use super::guard::QueueGuard;
use super::storage::entry::{Entry, Flags, Seq};
use super::storage::{InFlightSlot, QueueStorage};
use super::withhold::{ConsumerAuth, Denial};
use crate::context::connection_info::ConnectionInfo;
use crate::context::memory::large_bodies::BodyPermit;
use crate::context::memory::{BATCH_BYTES_MIN, MemoryBudget};
use crate::context::outbox::PendingDelivery;
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::counts::Counts;
use crate::model::discards::DiscardReason;
use crate::model::ids::SubscriptionId;
use crate::model::settlement::{Ack, Outcome};
use crate::replication::consume::proxy_queue::settle_proxy_entries;
use crate::replication::state::ReplicaRole;

pub(crate) enum GetResult {
    /// The message, and how many ready messages remain.
    Message(PendingDelivery, u64),
    Empty,
    /// The next message is being read from disk.
    Loading,
}

impl QueueGuard<'_> {
    /// Adds a consumer. Returns `None` if it, or an existing consumer, requires exclusive use.
    pub fn subscribe(&mut self, consumer: Consumer) -> Option<ConsumerId> {
        if consumer.auth.is_none() {
            self.offer_withheld(usize::MAX);
        }
        let consumers = &mut self.state.consumers;
        let is_exclusive_conflict = consumers
            .iter()
            .next()
            .is_some_and(|other| other.is_exclusive || consumer.is_exclusive);
        if is_exclusive_conflict {
            return None;
        }
        let consumer_id = consumers.add(consumer, self.config.single_active_consumer);
        self.replicate_consumer_presence();
        Some(consumer_id)
    }

    pub fn unsubscribe(&mut self, consumer_ids: &[ConsumerId]) {
        if !consumer_ids.is_empty() {
            self.state.consumers.remove(consumer_ids);
            self.replicate_consumer_presence();
            // A remote consumer that becomes active must tell its proxy, even with nothing to
            // deliver.
            let active = self.state.consumers.get_single_active();
            self.deferred.wakers.extend(active.map(|consumer| consumer.outbox.waker.clone()));
            self.restart_expiry_timeout();
        }
    }

    /// Whether the queue has a single active consumer other than `consumer_id`.
    pub fn is_standby(&self, consumer_id: ConsumerId) -> bool {
        self.state.consumers.is_standby(consumer_id)
    }

    /// Lets a consumer have `credit` more deliveries.
    #[inline]
    pub fn add_credit(&mut self, consumer_id: ConsumerId, credit: u32) {
        self.state.consumers.add_credit(consumer_id, credit);
    }

    /// Returns a blocked consumer to the ready queue.
    pub fn resume(&mut self, consumer_id: ConsumerId) {
        self.state.consumers.resume(consumer_id);
    }

    /// Takes the next message without a consumer.
    pub fn get_message(
        &mut self,
        subscription: SubscriptionId,
        ack: Ack,
        consumer_auth: Option<&ConsumerAuth>,
        waker: &Waker,
    ) -> GetResult {
        self.restart_expiry_timeout();
        if consumer_auth.is_none() {
            self.offer_withheld(1);
        }
        if consumer_auth.is_some_and(|consumer_auth| !self.withhold_until_readable(consumer_auth))
            || self.ready_count() == 0
        {
            return GetResult::Empty;
        }
        let (share_bytes, memory) = (self.get_cache_share().memory_bytes, &self.context.memory);
        let ActiveState { storage, admission, .. } = &mut *self.state;
        let request =
            AdmissionRequest { queue: self.queue, large_bodies: &memory.large_bodies, admission };
        let (config, counts) = (&**self.config, &mut *self.counts);
        let mut dispatcher = Dispatcher { storage, config, counts, share_bytes, memory, request };
        // The client takes its own permit for a large message.
        match dispatcher.take_delivery(subscription, ack, drop) {
            Some(pending_delivery) => GetResult::Message(pending_delivery, self.ready_count()),
            None => {
                self.state.get_waiters.retain(|waiter| !waiter.will_wake(waker));
                self.state.get_waiters.push(waker.clone());
                GetResult::Loading
            }
        }
    }

    /// Applies an outcome to each in-flight entry. `client` is `None` if the broker settles them.
    pub fn settle(
        &mut self,
        client: Option<&ConnectionInfo>,
        slots: impl IntoIterator<Item = (InFlightSlot, Outcome)>,
    ) {
        if self.role == ReplicaRole::Proxy {
            return settle_proxy_entries(self, client, slots);
        }
        for (slot, outcome) in slots {
            let entry = self.storage_mut().remove_in_flight(slot);
            match outcome {
                Outcome::Ack => {
                    if client.is_some() {
                        self.trace(&entry, || EventRef {
                            client,
                            ..EventRef::new(EventKind::Acked, entry.message.as_ref())
                        });
                    }
                    self.storage_mut().journal_removal(&entry);
                }
                Outcome::Reject => self.discard(entry, DiscardReason::Rejected),
                Outcome::Requeue | Outcome::Fail | Outcome::Seen => {
                    self.requeue(entry, outcome, client)
                }
            }
        }
        self.expire_entries();
    }

    /// Removes entries that were acknowledged after their remote consumer was closed, unless they
    /// have been delivered again.
    pub fn ack_ready_entries(&mut self, seqs: &[Seq]) {
        if !self.is_serving() {
            return;
        }
        for &seq in seqs {
            if let Some(entry) = self.storage_mut().take_ready(seq) {
                self.counts.acked += 1;
                self.storage_mut().journal_removal(&entry);
            }
        }
    }

    /// Reinserts deliveries that were never written to a client, without marking them as
    /// redelivered.
    pub fn return_undelivered(
        &mut self,
        pending_deliveries: impl IntoIterator<Item = PendingDelivery>,
    ) {
        for PendingDelivery { message, seq, deadline, slot, requeue_count, flags, .. } in
            pending_deliveries
        {
            let body_len = message.parts().body.len() as u32;
            let mut entry = match slot {
                Some(slot) => self.storage_mut().remove_in_flight(slot),
                None => Entry::new(None, body_len, deadline, flags),
            };
            (entry.seq, entry.requeue_count, entry.message) = (seq, requeue_count, Some(message));
            self.reinsert(entry);
        }
        self.expire_entries();
    }

    fn requeue(&mut self, mut entry: Entry, outcome: Outcome, client: Option<&ConnectionInfo>) {
        let config = self.config;
        let is_attempt = outcome != Outcome::Seen;
        entry.requeue_count = entry.requeue_count.saturating_add(is_attempt.into());
        entry.flags |= Flags::REDELIVERED;
        if is_attempt
            && config.delivery_limit.is_some_and(|limit| u64::from(entry.requeue_count) > limit)
        {
            return self.discard(entry, DiscardReason::DeliveryLimit);
        }
        if is_attempt && config.counts_deliveries {
            self.storage_mut().journal.record_requeue(&entry);
        }
        let retry = config.retry.filter(|_| is_attempt);
        let delay_ms = retry
            .and_then(|retry| retry.get_delay_ms(outcome, entry.requeue_count, fastrand::f64()));
        let due = delay_ms.map(|delay_ms| self.now().after(delay_ms).min(entry.deadline));
        self.trace(&entry, || EventRef {
            client,
            due,
            ..EventRef::new(EventKind::Requeued, entry.message.as_ref())
        });
        match due {
            Some(due) => self.schedule_entry(entry, due),
            None => self.reinsert(entry),
        }
    }

    /// Makes an entry ready again. If the queue has no consumer and is over its share of the cache,
    /// evicts a body that is on disk, since the entry may not be delivered for a long time.
    fn reinsert(&mut self, mut entry: Entry) {
        let memory_bytes = self.state.storage.memory_bytes + entry.memory_bytes();
        if self.consumer_count() == 0
            && entry.blob().is_some()
            && memory_bytes > self.get_cache_share().memory_bytes
        {
            entry.message = None;
        }
        self.storage_mut().reinsert(entry);
    }

    /// Delivers ready entries round-robin. A consumer that is alone at its priority takes as many
    /// as it can at once.
    pub(super) fn dispatch(&mut self) {
        let share_bytes = self.get_cache_share().memory_bytes;
        if let Some(denial) = self.dispatch_until_denied(share_bytes) {
            self.dispatch_after_denial(denial, share_bytes);
        }
        if self.state.storage.memory_bytes > share_bytes {
            self.evict_oversized_front(share_bytes);
        }
    }

    /// Dispatches until topic permissions deny a consumer the front message. That consumer is
    /// returned, and is not in the ready queue.
    #[inline]
    pub(super) fn dispatch_until_denied(&mut self, share_bytes: u64) -> Option<Denial> {
        let (ActiveState { storage, admission, consumers, .. }, memory) =
            (&mut *self.state, &self.context.memory);
        let request =
            AdmissionRequest { queue: self.queue, large_bodies: &memory.large_bodies, admission };
        let (config, counts) = (&**self.config, &mut *self.counts);
        let mut dispatcher = Dispatcher { storage, config, counts, share_bytes, memory, request };
        let mut is_front_available = true;
        while is_front_available
            && dispatcher.storage.front().is_some_and(|entry| entry.message.is_some())
            && let Some((consumer_id, consumer, has_same_priority)) = consumers.pop_ready()
        {
            let mut filter = consumer
                .auth
                .as_ref()
                .and_then(|consumer_auth| consumer_auth.create_filter(self.queue));
            let mut denied_seq = None;
            let mut outbox = consumer.outbox.lock();
            let available_channel_credit = outbox
                .find_channel_credit(consumer.channel)
                .map(|channel_credit| channel_credit.credit.max(0) as u32);
            let granted_credit = consumer.credit.min(available_channel_credit.unwrap_or(u32::MAX));
            let mut credit = granted_credit;
            if !has_same_priority {
                let count = dispatcher.storage.ready.messages.min(granted_credit.into());
                outbox.reserve(count, memory.get_output_bytes_max());
            }
            while credit > 0 && outbox.ensure_capacity(memory) {
                if let Some(filter) = &mut filter {
                    denied_seq = filter.check_front(dispatcher.storage);
                    if denied_seq.is_some() {
                        break;
                    }
                }
                let add_permit = |permit| outbox.add_body_permit(memory, permit);
                let Some(pending_delivery) =
                    dispatcher.take_delivery(consumer.subscription, consumer.ack, add_permit)
                else {
                    is_front_available = false;
                    break;
                };
                credit -= u32::from(pending_delivery.needs_ack);
                outbox.push(pending_delivery);
                if has_same_priority {
                    break;
                }
            }
            drop(filter);
            consumer.credit -= granted_credit - credit;
            consumer.is_blocked =
                consumer.credit > 0 && (credit == 0 || !outbox.ensure_capacity(memory));
            if let Some(channel_credit) = outbox.find_channel_credit(consumer.channel) {
                channel_credit.credit -= (granted_credit - credit) as i32;
                if consumer.is_blocked && credit == 0 {
                    channel_credit.blocked_subscriptions.push(consumer.subscription);
                }
            }
            if consumer.is_blocked && credit > 0 {
                outbox.blocked_subscriptions.push(consumer.subscription);
            }
            if !outbox.deliveries.is_empty() && outbox.claim_wake() {
                self.deferred.wakers.push(consumer.outbox.waker.clone());
            }
            drop(outbox);
            if let (Some(seq), Some(consumer_auth)) = (denied_seq, &consumer.auth) {
                return Some(Denial { consumer_id, seq, consumer_auth: consumer_auth.clone() });
            }
            consumers.mark_ready_if_eligible(consumer_id);
        }
        None
    }
}

/// The parts of a [`QueueGuard`] that build deliveries.
struct Dispatcher<'a> {
    storage: &'a mut QueueStorage,
    config: &'a QueueConfig,
    counts: &'a mut Counts,
    /// Above this memory use, an in-flight entry does not keep a body that is on disk.
    share_bytes: u64,
    memory: &'a MemoryBudget,
    request: AdmissionRequest<'a>,
}

impl Dispatcher<'_> {
    /// Takes the next entry if its message is in memory, and is small or gets a permit. A durable
    /// entry stays in flight even without acknowledgements, until the connection takes the delivery.
    #[inline(always)]
    fn take_delivery(
        &mut self,
        subscription: SubscriptionId,
        ack: Ack,
        add_permit: impl FnOnce(Arc<BodyPermit>),
    ) -> Option<PendingDelivery> {
        let is_deliverable = |entry: &Entry| {
            let Some(message) = &entry.message else { return false };
            let len = message.as_bytes().len();
            len <= BATCH_BYTES_MIN
                || len <= self.memory.get_output_bytes_max()
                || self.request.take_permit(message, entry.blob()).map(add_permit).is_some()
        };
        let mut entry = self.storage.take_front(is_deliverable)?;
        let Entry { seq, deadline, requeue_count, flags, .. } = entry;
        let needs_ack = match ack {
            Ack::Auto => false,
            Ack::Manual => true,
            Ack::IfReliable => flags.contains(Flags::RELIABLE),
        };
        let keeps_message = needs_ack
            && (entry.blob().is_none()
                || self.storage.memory_bytes + entry.memory_bytes() <= self.share_bytes);
        let message = if keeps_message { entry.message.clone() } else { entry.message.take() }?;
        self.counts.delivered += 1;
        self.counts.redelivered += u64::from(flags.contains(Flags::REDELIVERED));
        Some(PendingDelivery {
            message,
            seq,
            deadline,
            slot: (needs_ack || entry.is_durable()).then(|| self.storage.insert_in_flight(entry)),
            subscription,
            requeue_count,
            flags,
            needs_ack,
            has_delivery_count: requeue_count > 0 && self.config.counts_deliveries,
            ack_timeout_ms: self.config.ack_timeout_ms,
        })
    }
}
