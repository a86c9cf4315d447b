//! A queue's consumers, and their round-robin order.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::withhold::ConsumerAuth;
use crate::context::outbox::Outbox;
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::settlement::Ack;

/// Identifies a consumer within its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConsumerId(u32);

#[derive(Clone)]
pub(crate) struct Consumer {
    pub outbox: Arc<Outbox>,
    /// Set if topic permissions may deny the consumer some messages.
    pub auth: Option<Arc<ConsumerAuth>>,
    pub channel: ChannelId,
    pub subscription: SubscriptionId,
    pub ack: Ack,
    pub priority: i32,
    /// The consumer requires exclusive use of the queue.
    pub is_exclusive: bool,
    /// How many more unacknowledged deliveries the consumer may have.
    pub credit: u32,
    /// The consumer's outbox or channel is at capacity. Its connection [resumes](Consumers::resume)
    /// it later.
    pub is_blocked: bool,
}

struct ConsumerSlot {
    consumer: Consumer,
    /// Orders consumers by when they subscribed, to choose the single active consumer.
    subscription_order: u64,
    is_ready: bool,
    /// When the consumer last entered `ready_queue`, which is searched by this value.
    ready_order: u64,
}

#[derive(Default)]
pub(super) struct Consumers {
    slots: Slab<ConsumerSlot>,
    /// The consumers that may have capacity for a delivery, by priority and then round-robin. A
    /// consumer without capacity is removed, so that dispatch skips it at no cost.
    ready_queue: VecDeque<ConsumerId>,
    /// The only consumer that gets deliveries, with `x-single-active-consumer`.
    active: Option<ConsumerId>,
    /// The counter for `subscription_order` and `ready_order`.
    next_order: u64,
}

impl Consumers {
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Whether any consumer may have capacity for a delivery.
    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready_queue.is_empty()
    }

    /// Whether there is no consumer, or only one with id zero.
    #[inline]
    pub fn has_only_first_slot(&self) -> bool {
        self.len() == usize::from(self.slots.contains(0))
    }

    /// Removes the consumer with id zero. [`Consumers::add`] gives it the same id again.
    #[inline]
    pub fn take_single(&mut self) -> Option<Consumer> {
        self.ready_queue.clear();
        self.active = None;
        self.slots.try_remove(0).map(|slot| slot.consumer)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.slots.iter().map(|(_, slot)| &slot.consumer)
    }

    /// Yields a copy of each consumer, and whether it is active.
    pub fn iter_with_status(&self) -> impl Iterator<Item = (Consumer, bool)> {
        let is_active = |index| !self.is_standby(ConsumerId(index as u32));
        self.slots.iter().map(move |(index, slot)| (slot.consumer.clone(), is_active(index)))
    }

    /// Yields the consumers that are not on standby.
    pub fn iter_active(&self) -> impl Iterator<Item = &Consumer> {
        let slots =
            self.slots.iter().filter(|(index, _)| !self.is_standby(ConsumerId(*index as u32)));
        slots.map(|(_, slot)| &slot.consumer)
    }

    /// The single active consumer, if the queue has one.
    pub fn get_single_active(&self) -> Option<&Consumer> {
        self.active.map(|consumer_id| &self.slots[consumer_id.0 as usize].consumer)
    }

    /// Whether the queue has a single active consumer other than `consumer_id`.
    pub fn is_standby(&self, consumer_id: ConsumerId) -> bool {
        self.active.is_some_and(|active| active != consumer_id)
    }

    pub fn add(&mut self, consumer: Consumer, single_active: bool) -> ConsumerId {
        if self.is_empty() {
            // Clearing the slab's free list gives a single consumer id zero.
            self.slots.clear();
        }
        self.next_order += 1;
        let slot = ConsumerSlot {
            consumer,
            subscription_order: self.next_order,
            is_ready: false,
            ready_order: 0,
        };
        let consumer_id = ConsumerId(self.slots.insert(slot) as u32);
        if single_active && self.active.is_none() {
            self.active = Some(consumer_id);
        }
        self.mark_ready_if_eligible(consumer_id);
        consumer_id
    }

    pub fn remove(&mut self, consumer_ids: &[ConsumerId]) {
        for consumer_id in consumer_ids {
            let get_sort_key = |consumer_id: &ConsumerId| {
                let slot = &self.slots[consumer_id.0 as usize];
                (std::cmp::Reverse(slot.consumer.priority), slot.ready_order)
            };
            if let Ok(index) =
                self.ready_queue.binary_search_by_key(&get_sort_key(consumer_id), get_sort_key)
            {
                self.ready_queue.remove(index);
            }
            self.slots.remove(consumer_id.0 as usize);
        }
        let is_subscribed = |consumer_id: &ConsumerId| self.slots.contains(consumer_id.0 as usize);
        if self.active.is_some_and(|active| !is_subscribed(&active)) {
            let get_rank = |(_, slot): &(_, &ConsumerSlot)| {
                (std::cmp::Reverse(slot.consumer.priority), slot.subscription_order)
            };
            self.active =
                self.slots.iter().min_by_key(get_rank).map(|(index, _)| ConsumerId(index as u32));
            if let Some(next) = self.active {
                self.mark_ready_if_eligible(next);
            }
        }
    }

    pub fn resume(&mut self, consumer_id: ConsumerId) {
        self.slots[consumer_id.0 as usize].consumer.is_blocked = false;
        self.mark_ready_if_eligible(consumer_id);
    }

    /// Adds `credit` to a consumer, and puts it in the ready queue if it can take a delivery.
    #[inline]
    pub fn add_credit(&mut self, consumer_id: ConsumerId, credit: u32) {
        self.slots[consumer_id.0 as usize].consumer.credit += credit;
        self.mark_ready_if_eligible(consumer_id);
    }

    /// Puts a consumer in the ready queue, if it can take a delivery and is not there already.
    #[inline]
    pub fn mark_ready_if_eligible(&mut self, consumer_id: ConsumerId) {
        let slot = &mut self.slots[consumer_id.0 as usize];
        if slot.is_ready
            || slot.consumer.credit == 0
            || slot.consumer.is_blocked
            || self.active.is_some_and(|active| active != consumer_id)
        {
            return;
        }
        self.next_order += 1;
        (slot.is_ready, slot.ready_order) = (true, self.next_order);
        let priority = slot.consumer.priority;
        let has_precedence =
            |other: &ConsumerId| self.slots[other.0 as usize].consumer.priority >= priority;
        match self.ready_queue.back() {
            Some(last) if !has_precedence(last) => self
                .ready_queue
                .insert(self.ready_queue.partition_point(has_precedence), consumer_id),
            _ => self.ready_queue.push_back(consumer_id),
        }
    }

    /// Removes the next consumer from the ready queue. The flag is true if another consumer of the
    /// same priority is ready, so that deliveries must alternate.
    #[inline]
    pub fn pop_ready(&mut self) -> Option<(ConsumerId, &mut Consumer, bool)> {
        let consumer_id = self.ready_queue.pop_front()?;
        let next_priority =
            self.ready_queue.front().map(|next| self.slots[next.0 as usize].consumer.priority);
        let slot = &mut self.slots[consumer_id.0 as usize];
        slot.is_ready = false;
        let has_same_priority = next_priority == Some(slot.consumer.priority);
        Some((consumer_id, &mut slot.consumer, has_same_priority))
    }
}
