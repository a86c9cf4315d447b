//! Adds a batch of messages to a queue, and decides which bodies stay in memory.

use serde::{Deserialize, Serialize};
use trivium_store::{BlobId, GcGuard};

use super::cache_share::CacheShare;
use super::config::Overflow;
use super::guard::QueueGuard;
use super::storage::entry::{Entry, Flags, MessageTotals};
use crate::context::memory::BATCH_BYTES_MIN;
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::model::mqtt_names::is_mqtt_queue;
use crate::replication::state::ReplicaRole;

/// A published message, while its batch is enqueued in the queues that it was routed to.
pub(crate) struct StagedMessage {
    /// The last queue takes the message and earlier ones clone it, so a single queue needs no
    /// clone.
    pub message: Option<Message>,
    pub remaining_queue_count: u32,
    /// How many queues the message was routed to, less those found to be deleted.
    pub queue_count: u32,
    /// Set once the message is in the log, so that all its queues share one copy.
    pub blob: Option<BlobId>,
    /// The message's confirm waits for an fsync or for the response of a queue's owner. This is
    /// also set for a transient message that is forwarded.
    pub is_durable: bool,
    /// A queue was full or had a delete fence, or an exchange plugin failed.
    pub is_rejected: bool,
    /// Deduplication excluded every queue.
    pub is_duplicate: bool,
}

/// A reference from one queue to a message in a batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct MessageRef {
    pub index: u32,
    pub guarantee: Guarantee,
}

/// A queue's delivery guarantee for one message, from the weakest to the strongest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Guarantee {
    /// Published or subscribed at MQTT's QoS 0. A queue over its transient backlog limit drops it.
    BestEffort,
    /// Not persistent. A queue over its transient backlog limit drops it, unless the queue is
    /// MQTT's: that limit is meant for QoS 0, and this publisher may have been sent a confirm.
    #[default]
    Transient,
    /// Not persistent, and moved by an operator. No transient backlog limit applies.
    Moved,
    /// Persistent. A durable queue stores it on disk.
    Reliable,
}

impl StagedMessage {
    /// Wraps a message that has no target queue yet.
    #[inline]
    pub fn new(message: Message) -> Self {
        let (is_durable, is_rejected, is_duplicate) = Default::default();
        let message = Some(message);
        Self {
            message,
            remaining_queue_count: 0,
            queue_count: 0,
            blob: None,
            is_durable,
            is_rejected,
            is_duplicate,
        }
    }

    /// Whether all the message's queues were deleted between routing and enqueueing.
    /// `deleted_count` is how many of them remote owners reported as deleted.
    #[inline]
    pub fn are_all_queues_deleted(&self, deleted_count: u32) -> bool {
        self.queue_count == deleted_count && !self.is_duplicate
    }

    #[inline]
    pub(crate) fn take_message(&mut self) -> Option<Message> {
        self.remaining_queue_count -= 1;
        if self.remaining_queue_count == 0 { self.message.take() } else { self.message.clone() }
    }
}

/// What a queue does with one message, on a single node and as a cluster's leader.
pub(crate) enum EnqueueDecision {
    Accept(EntryAttributes),
    /// The transient backlog limit drops the message. Its publisher still gets a confirm.
    Drop,
    /// The queue is full. The publisher gets a nack.
    Reject,
    /// The queue is full, and dead-letters the message. The publisher gets a nack.
    RejectAndDeadLetter(EntryAttributes),
}

/// The properties of a new entry that depend on its queue's configuration and on the time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EntryAttributes {
    priority: u8,
    is_reliable: bool,
    deadline: Timestamp,
    is_own_deadline: bool,
}

impl QueueGuard<'_> {
    /// Enqueues the referenced `staged_messages` in a queue that is not replicated. Durable ones
    /// are already in the log. `gc_guard` is set if others must be written there for lack of
    /// memory.
    pub fn enqueue(
        &mut self,
        message_refs: &[MessageRef],
        staged_messages: &mut [StagedMessage],
        gc_guard: &mut Option<GcGuard>,
    ) {
        if let Some(replication) = &self.context.replication
            && replication.get_fence(self.queue.id).if_empty
        {
            for message_ref in message_refs {
                staged_messages[message_ref.index as usize].is_rejected = true;
            }
            return;
        }
        let (cache_share, is_durable) = (self.get_cache_share(), self.queue.is_durable());
        for &MessageRef { index, guarantee } in message_refs {
            let staged = &mut staged_messages[index as usize];
            let Some(message) = staged.take_message() else { continue };
            let flags = Flags::default()
                .with(Flags::DURABLE, is_durable && guarantee == Guarantee::Reliable);
            match self.decide_enqueue(&message, guarantee, MessageTotals::default()) {
                EnqueueDecision::Accept(attributes) => {
                    self.append_message(message, flags, attributes, staged, gc_guard, cache_share);
                }
                EnqueueDecision::Drop => {}
                EnqueueDecision::Reject => staged.is_rejected = true,
                EnqueueDecision::RejectAndDeadLetter(attributes) => {
                    staged.is_rejected = true;
                    let mut entry =
                        self.build_entry_with_attributes(message, staged, flags, attributes);
                    self.storage_mut().assign_seq(attributes.priority, &mut entry);
                    self.discard(entry, DiscardReason::MaxLength);
                }
            }
        }
        self.page_out_if_exhausted(cache_share);
    }

    /// Decides what to do with `message`, and counts it if it is discarded. `incoming` totals the
    /// messages that have been accepted and are not yet appended.
    #[inline(always)]
    pub fn decide_enqueue(
        &mut self,
        message: &Message,
        guarantee: Guarantee,
        incoming: MessageTotals,
    ) -> EnqueueDecision {
        if self.should_drop(guarantee) {
            self.count_discarded_message(message, DiscardReason::SlowSubscriber);
            return EnqueueDecision::Drop;
        }
        let (deadline, is_own_deadline) = self.get_deadline(message);
        let (priority, is_reliable) =
            (self.config.get_priority(message), guarantee == Guarantee::Reliable);
        let attributes = EntryAttributes { priority, is_reliable, deadline, is_own_deadline };
        if self.config.overflow == Overflow::DropHead
            || !self.would_overflow(incoming.with(message))
        {
            EnqueueDecision::Accept(attributes)
        } else if self.config.overflow == Overflow::RejectAndDeadLetter {
            EnqueueDecision::RejectAndDeadLetter(attributes)
        } else {
            self.count_discarded_message(message, DiscardReason::MaxLength);
            EnqueueDecision::Reject
        }
    }

    /// Appends an accepted `message`. Its body is evicted to the log if it exceeds `cache_share`.
    #[inline(always)]
    pub fn append_message(
        &mut self,
        message: Message,
        flags: Flags,
        attributes: EntryAttributes,
        staged: &mut StagedMessage,
        gc_guard: &mut Option<GcGuard>,
        cache_share: CacheShare,
    ) {
        let priority = attributes.priority;
        if self.context.tracer.is_on() && self.is_serving() {
            let seq = self.storage_mut().level_mut(priority).next_seq;
            self.context.tracer.record_location(self.queue, seq, Some(&message));
        }
        let entry = self.build_entry_with_attributes(message, staged, flags, attributes);
        self.counts.published += 1;
        if self.may_keep_in_memory(priority, &entry, cache_share) {
            self.storage_mut().enqueue(priority, entry, cache_share.get_head_len_max());
        } else {
            self.append_beyond_share(priority, entry, staged, gc_guard, cache_share);
        }
    }

    /// Whether a new `entry` fits in `cache_share`, and follows no page.
    #[inline(always)]
    fn may_keep_in_memory(&mut self, priority: u8, entry: &Entry, cache_share: CacheShare) -> bool {
        self.state.storage.memory_bytes + entry.memory_bytes() <= cache_share.memory_bytes
            && self.storage_mut().level_mut(priority).pages.is_empty()
    }

    #[inline(never)]
    fn append_beyond_share(
        &mut self,
        priority: u8,
        mut entry: Entry,
        staged: &mut StagedMessage,
        gc_guard: &mut Option<GcGuard>,
        cache_share: CacheShare,
    ) {
        if self.state.storage.memory_bytes + entry.memory_bytes() > cache_share.memory_bytes
            && self.role == ReplicaRole::Local
            && self.state.consumers.has_ready()
        {
            // With the earlier messages delivered, this one may not have to go through the disk.
            self.dispatch();
        }
        if !self.may_keep_in_memory(priority, &entry, cache_share) {
            self.evict_new_body(&mut entry, staged, gc_guard, cache_share);
        }
        self.storage_mut().enqueue(priority, entry, cache_share.get_head_len_max());
        self.page_out(priority, cache_share.page_entries);
    }

    #[inline(always)]
    fn build_entry_with_attributes(
        &self,
        message: Message,
        staged: &StagedMessage,
        flags: Flags,
        attributes: EntryAttributes,
    ) -> Entry {
        let flags = flags.with(Flags::RELIABLE, attributes.is_reliable);
        self.build_entry(message, staged, flags, (attributes.deadline, attributes.is_own_deadline))
    }

    /// Counts and traces a `message` that is discarded before it has an entry.
    fn count_discarded_message(&self, message: &Message, reason: DiscardReason) {
        let entry = Entry::new(Some(message.clone()), 0, Timestamp::NEVER, Flags::default());
        self.count_discard(&entry, reason);
    }

    /// Whether `incoming` would exceed a length limit. Ready entries are dispatched first, as they
    /// would have been had the messages arrived one at a time.
    fn would_overflow(&mut self, incoming: MessageTotals) -> bool {
        let is_full = |guard: &Self| {
            let forwarder = &guard.state.forwarder;
            let stalled =
                if forwarder.is_stalled() { forwarder.totals } else { MessageTotals::default() };
            let storage = &guard.state.storage;
            let MessageTotals { messages, bytes } = storage.ready
                + stalled
                + storage.get_dead_letter_totals()
                + guard.get_withheld_totals()
                + incoming;
            guard.config.is_over_length(messages, bytes)
        };
        is_full(self) && {
            self.dispatch();
            self.expire_entries();
            is_full(self)
        }
    }

    /// Whether publishing `message` now would get a nack.
    pub fn would_reject(&mut self, message: &Message) -> bool {
        self.config.overflow != Overflow::DropHead
            && self.would_overflow(MessageTotals::default().with(message))
    }

    /// Returns when a new `message` expires, and whether its own TTL rather than the queue's
    /// decides that.
    #[inline(always)]
    fn get_deadline(&mut self, message: &Message) -> (Timestamp, bool) {
        let (own_ttl, queue_ttl) = (message.ttl_ms(), self.config.message_ttl_ms);
        let own_ttl = own_ttl
            .filter(|&own_ttl_ms| queue_ttl.is_none_or(|queue_ttl_ms| own_ttl_ms < queue_ttl_ms));
        let deadline = own_ttl.or(queue_ttl).map_or(Timestamp::NEVER, |ttl| self.now().after(ttl));
        (deadline, own_ttl.is_some())
    }

    #[inline(always)]
    pub(crate) fn build_entry(
        &self,
        message: Message,
        staged: &StagedMessage,
        flags: Flags,
        (deadline, is_own_deadline): (Timestamp, bool),
    ) -> Entry {
        let storage = &self.state.storage;
        let is_out_of_order = deadline < storage.latest_deadline && !storage.is_empty();
        let flags = flags.with(Flags::OWN_DEADLINE, is_own_deadline || is_out_of_order);
        let body_len = message.parts().body.len() as u32;
        let mut entry = Entry::new(Some(message), body_len, deadline, flags);
        if let Some(blob) = staged.blob {
            entry.set_blob(blob);
        }
        entry
    }

    /// Writes the message of a new `entry` to the log, once for all its queues, and frees it. A
    /// message that a consumer is about to take stays in memory whatever its size. Unless it is
    /// small and the queue is within its share it is written too, so that it can be freed later.
    fn evict_new_body(
        &mut self,
        entry: &mut Entry,
        staged: &mut StagedMessage,
        gc_guard: &mut Option<GcGuard>,
        cache_share: CacheShare,
    ) {
        let is_next = self.ready_count() == 0 && self.state.consumers.has_ready();
        let is_within_share = self.state.storage.memory_bytes <= cache_share.memory_bytes;
        if is_next && is_within_share && entry.get_message_len() <= BATCH_BYTES_MIN {
            return;
        }
        if let Some(message) = entry.message.as_ref().filter(|_| staged.blob.is_none()) {
            let mut log = self.context.store.append();
            gc_guard.get_or_insert_with(|| log.create_gc_guard());
            entry.set_blob(*staged.blob.insert(log.write_blob(message.as_bytes())));
        }
        entry.message.take_if(|_| !is_next);
    }

    /// Whether a message with `guarantee` is dropped because consumers are absent or too slow.
    #[inline]
    fn should_drop(&self, guarantee: Guarantee) -> bool {
        guarantee <= Guarantee::Transient
            && self.is_over_transient_backlog()
            && (guarantee == Guarantee::BestEffort || !is_mqtt_queue(&self.queue.name))
    }

    /// Whether the queue has a transient backlog limit, and is over it or has no consumer.
    #[inline]
    fn is_over_transient_backlog(&self) -> bool {
        let ready = self.state.storage.ready;
        self.config.transient_backlog_bytes.is_some_and(|limit| {
            self.consumer_count() == 0
                || ready.bytes + ready.messages * size_of::<Entry>() as u64 > limit
        })
    }
}
