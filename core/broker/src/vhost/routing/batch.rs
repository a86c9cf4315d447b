//! The messages of one read, grouped by queue, so that each queue is locked once for all of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use trivium_store::GcGuard;

use super::state_transaction::StateTransaction;
use super::{RouteBuffer, RouteScope, RoutedMessage};
use crate::context::BrokerContext;
use crate::context::trace::EventRef;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::model::time_slice;
use crate::queue::Queue;
use crate::queue::enqueue::{Guarantee, MessageRef, StagedMessage};
use crate::queue::guard::DeferredWork;
use crate::replication::forward::SharedFailures;
use crate::replication::publish_history::PublishId;
use crate::replication::state::{ReplicaRole, ReplicationState};
use crate::vhost::Vhost;
use crate::vhost::exchanges::Exchange;

#[derive(Default)]
pub(crate) struct PublishBatch {
    /// The guarantee for the batch's non-persistent messages, which depends on the publisher's
    /// protocol.
    pub transient_guarantee: Guarantee,
    staged: Vec<StagedMessage>,
    /// The first `queue_count` elements are in use. The rest are kept for their allocations.
    queue_batches: Vec<QueueBatch>,
    queue_count: usize,
    index_by_queue: HashMap<Id, u32>,
    /// The latest message's indexes in `queue_batches`, and whether it reaches each only at best
    /// effort.
    cached_route: Vec<(u32, bool)>,
    /// Which other messages `cached_route` is valid for.
    route_scope: RouteScope,
    route_buffer: RouteBuffer,
    /// The messages from the first one that depends on exchange state. They are staged once that
    /// state is locked.
    pending_dedup: Vec<RoutedMessage>,
    /// The ids of the messages that a cluster must enqueue only once, by index.
    pub publish_ids: BTreeMap<u32, PublishId>,
    /// The total number of message references in `queue_batches`.
    ref_count: usize,
    has_durable: bool,
    /// The commit token and the failures of the requests to other owners.
    forwarded: Option<(CommitToken, SharedFailures)>,
    /// How many of `queue_batches` have been enqueued; `None` until the messages are in the log.
    enqueued_count: Option<usize>,
    /// Keeps the messages in the log until all their queues refer to them.
    gc_guard: Option<GcGuard>,
}

#[derive(Default)]
struct QueueBatch {
    queue: Option<Arc<Queue>>,
    is_durable: bool,
    message_refs: Vec<MessageRef>,
    /// For a delay queue, the due time of each referenced message.
    due_times: Vec<Timestamp>,
}

impl PublishBatch {
    /// A batch is full at this many message references: more would outgrow the processor's cache.
    pub const REFS_TARGET: usize = 16 << 10;

    /// A wide batch is full at this many references per queue. Its cost per reference would
    /// otherwise grow with the number of queues, each of which is locked once per batch.
    const REFS_PER_QUEUE: usize = 16;

    /// The work of enqueueing in one queue, in the units of a time slice.
    const WORK_PER_QUEUE: i32 = 8;

    #[inline]
    pub fn is_full(&self) -> bool {
        self.ref_count + self.pending_dedup.len() >= Self::REFS_TARGET
            && (!self.is_wide() || self.ref_count >= self.queue_count * Self::REFS_PER_QUEUE)
    }

    /// Whether the batch has so many queues that it may be
    /// [enqueued incrementally](Self::enqueue_incrementally). One that depends on exchange state is
    /// enqueued atomically.
    #[inline]
    pub fn is_wide(&self) -> bool {
        self.queue_count > Self::REFS_TARGET / Self::REFS_PER_QUEUE && self.pending_dedup.is_empty()
    }

    pub fn get_memory_bytes(&self) -> usize {
        let messages = self.staged.iter().filter_map(|staged| staged.message.as_ref());
        self.queue_count * 2 * size_of::<QueueBatch>()
            + self.ref_count * size_of::<MessageRef>()
            + messages.map(Message::memory_bytes).sum::<u64>() as usize
    }

    /// Routes `message` and adds it. Returns its index, or the message and the reason if it has no
    /// target.
    #[inline]
    pub fn route_and_add(
        &mut self,
        vhost: &Vhost,
        exchange: &Arc<Exchange>,
        message: Message,
    ) -> Result<usize, (Message, DiscardReason)> {
        if !self.has_route_for(&message) {
            self.route_scope = vhost.route(exchange, &message, &mut self.route_buffer);
            if self.route_buffer.effects.is_some() || !self.pending_dedup.is_empty() {
                let routed = vhost.resolve_targets(message, &mut self.route_buffer);
                return self.add_if_routed(routed);
            }
            self.cached_route.clear();
            for index in 0..self.route_buffer.destinations.len() {
                let destination = self.route_buffer.destinations[index];
                let queue_index = self.find_or_add_queue(destination.target, || {
                    vhost.find_queue_by_id(destination.target)
                });
                self.cached_route.extend(
                    queue_index.map(|queue_index| (queue_index, destination.is_best_effort)),
                );
            }
        }
        if self.cached_route.is_empty() {
            self.route_scope = RouteScope::Message;
            return Err((message, DiscardReason::Unroutable));
        }
        Ok(self.stage_message(message))
    }

    /// Like [`PublishBatch::route_and_add`], for a message that was routed earlier.
    pub fn add_if_routed(
        &mut self,
        routed: RoutedMessage,
    ) -> Result<usize, (Message, DiscardReason)> {
        self.route_scope = RouteScope::Message;
        match routed.targets.is_empty() {
            true => Err((routed.message, routed.discard_reason)),
            false => Ok(self.add_routed(routed)),
        }
    }

    /// Adds a message that was routed earlier, and returns its index.
    pub fn add_routed(&mut self, routed: RoutedMessage) -> usize {
        self.route_scope = RouteScope::Message;
        if routed.key_conditions.is_empty() && self.pending_dedup.is_empty() {
            return self.stage_routed(routed);
        }
        self.pending_dedup.push(routed);
        self.staged.len() + self.pending_dedup.len() - 1
    }

    /// The latest message, if its outcome depends on exchange state.
    pub fn get_latest_with_keys(&self) -> Option<&RoutedMessage> {
        self.pending_dedup.last().filter(|latest| !latest.key_conditions.is_empty())
    }

    /// Makes the next message be routed again, even if it has the same key.
    pub fn clear_cached_route(&mut self) {
        self.route_scope = RouteScope::Message;
    }

    /// Enqueues the messages in their queues, and stores their keys in their exchanges' state.
    #[inline]
    pub fn enqueue(&mut self, context: &BrokerContext, deferred: &mut DeferredWork) {
        self.forward_if_clustered(context, deferred);
        if self.pending_dedup.is_empty() {
            return self.enqueue_locally(context, deferred, || false);
        }
        let mut messages = std::mem::take(&mut self.pending_dedup);
        let exchanges = StateTransaction::list_exchanges(&messages);
        let mut transaction = StateTransaction::begin(&exchanges, context.settings.clock.now());
        let _atomic_guard = context.store.begin_nested_atomic_write();
        for mut message in messages.drain(..) {
            transaction.filter_duplicates(self.staged.len(), &mut message);
            let is_duplicate = message.targets.is_empty();
            if is_duplicate && let Some(exchange) = exchanges.first() {
                context.tracer.record(&exchange.delay_queue.vhost, || {
                    EventRef::discarded(Some(&message.message), DiscardReason::Duplicate)
                });
            }
            let index = self.stage_routed(message);
            self.staged[index].is_duplicate = is_duplicate;
        }
        self.enqueue_locally(context, deferred, || false);
        deferred.commit_token = transaction.commit(context, &mut self.staged);
    }

    /// Enqueues a [wide](Self::is_wide) batch until the time slice expires. Returns whether it has
    /// reached all queues. No message may be added to the batch after this call.
    pub fn enqueue_incrementally(
        &mut self,
        context: &BrokerContext,
        deferred: &mut DeferredWork,
    ) -> bool {
        self.forward_if_clustered(context, deferred);
        self.enqueue_locally(context, deferred, || time_slice::should_yield(Self::WORK_PER_QUEUE));
        self.enqueued_count == Some(self.queue_count)
    }

    #[inline]
    fn forward_if_clustered(&mut self, context: &BrokerContext, deferred: &mut DeferredWork) {
        if let Some(replication) = &context.replication
            && self.enqueued_count.is_none()
        {
            // An owner checks publish ids when it executes a request. So a batch that has any is
            // forwarded for all its queues, including this node's own.
            let has_publish_ids = !self.publish_ids.is_empty();
            self.forward_to_owners(replication, deferred, |queue| {
                has_publish_ids || replication.get_role(queue) != ReplicaRole::Local
            });
        }
    }

    /// Forwards the messages for the queues that satisfy `predicate` to their owners.
    #[inline(never)]
    pub fn forward_to_owners(
        &mut self,
        replication: &ReplicationState,
        deferred: &mut DeferredWork,
        predicate: impl Fn(&Queue) -> bool,
    ) {
        // In a cluster every durable queue is replicated, so no local queue needs the messages logged.
        self.has_durable = false;
        let mut forwarder = replication.create_forwarder();
        forwarder.publish_ids = std::mem::take(&mut self.publish_ids);
        for QueueBatch { queue, message_refs, due_times, .. } in
            &mut self.queue_batches[..self.queue_count]
        {
            if let Some(queue) = queue.take_if(|queue| predicate(queue)) {
                forwarder.add_queue(&queue, message_refs, due_times, &mut self.staged);
            }
        }
        self.forwarded =
            Some(forwarder.finish()).filter(|(commit_token, _)| *commit_token != CommitToken::DONE);
        deferred.commit_token = deferred
            .commit_token
            .merge(self.forwarded.as_ref().map_or(CommitToken::DONE, |forwarded| forwarded.0));
    }

    /// The commit token and the failures of the requests to other owners, if there were any.
    #[inline]
    pub fn get_forwarded(&self) -> Option<(CommitToken, SharedFailures)> {
        self.forwarded.clone()
    }

    /// Appends the durable messages to the log, and then enqueues in each local queue until
    /// `should_yield`. The next call continues there.
    fn enqueue_locally(
        &mut self,
        context: &BrokerContext,
        deferred: &mut DeferredWork,
        should_yield: fn() -> bool,
    ) {
        if self.enqueued_count.is_none() && self.has_durable {
            let mut log = context.store.append();
            for staged in self.staged.iter_mut().filter(|staged| staged.is_durable) {
                staged.blob =
                    staged.message.as_ref().map(|message| log.write_blob(message.as_bytes()));
            }
            self.gc_guard = Some(log.create_gc_guard());
        }
        let enqueued_count = self.enqueued_count.get_or_insert(0);
        for QueueBatch { queue, message_refs, due_times, .. } in
            &mut self.queue_batches[*enqueued_count..self.queue_count]
        {
            if should_yield() {
                return;
            }
            *enqueued_count += 1;
            if let Some(queue) = queue.take() {
                let result = queue.with_lock_deferred(context, deferred, |guard| {
                    match due_times.is_empty() {
                        true => guard.enqueue(message_refs, &mut self.staged, &mut self.gc_guard),
                        false => guard.enqueue_delayed(
                            message_refs,
                            &std::mem::take(due_times),
                            &mut self.staged,
                        ),
                    }
                });
                if result.is_none() {
                    // The queue was deleted after routing, which counts as purging these messages.
                    context.discards.add(DiscardReason::Purged, message_refs.len() as u64);
                    message_refs.iter().for_each(|message_ref| {
                        self.staged[message_ref.index as usize].queue_count -= 1
                    });
                }
            }
            message_refs.clear();
            due_times.clear();
            message_refs.shrink_to(Self::REFS_TARGET / self.queue_count + Self::REFS_PER_QUEUE);
        }
        self.gc_guard = None;
        time_slice::record_work(self.queue_count);
    }

    /// The message at `index`, which has its outcome once the batch is enqueued.
    #[inline]
    pub fn get_staged(&self, index: usize) -> &StagedMessage {
        &self.staged[index]
    }

    pub fn clear(&mut self) {
        self.staged.clear();
        self.staged.shrink_to(Self::REFS_TARGET);
        // Clearing a table takes time proportional to its capacity, which one broadcast can make
        // large.
        if self.index_by_queue.capacity() > 8 * self.queue_count.max(16) {
            self.index_by_queue = HashMap::default();
            self.queue_batches.truncate(self.queue_count);
        }
        self.index_by_queue.clear();
        self.pending_dedup.clear();
        (self.forwarded, self.enqueued_count) = (None, None);
        (self.queue_count, self.ref_count, self.has_durable, self.route_scope) =
            (0, 0, false, RouteScope::Message);
    }

    #[inline]
    fn has_route_for(&self, message: &Message) -> bool {
        let latest = self.staged.last().and_then(|staged| staged.message.as_ref());
        self.route_scope == RouteScope::Key
            && latest.is_some_and(|latest| latest.has_address_of(message))
    }

    #[inline]
    fn find_or_add_queue(
        &mut self,
        id: Id,
        find: impl FnOnce() -> Option<Arc<Queue>>,
    ) -> Option<u32> {
        if let Some(&index) = self.index_by_queue.get(&id) {
            return Some(index);
        }
        let queue = find()?;
        if self.queue_count == self.queue_batches.len() {
            self.queue_batches.push(QueueBatch::default());
        }
        let queue_batch = &mut self.queue_batches[self.queue_count];
        (queue_batch.is_durable, queue_batch.queue) = (queue.is_durable(), Some(queue));
        self.index_by_queue.insert(id, self.queue_count as u32);
        self.queue_count += 1;
        Some(self.queue_count as u32 - 1)
    }

    fn stage_routed(&mut self, RoutedMessage { message, targets, .. }: RoutedMessage) -> usize {
        self.cached_route.clear();
        for route_target in targets {
            if let Some(queue_index) =
                self.find_or_add_queue(route_target.queue.id, || Some(route_target.queue))
            {
                self.queue_batches[queue_index as usize]
                    .due_times
                    .extend(route_target.timing.to_due_time());
                self.cached_route.push((queue_index, route_target.is_best_effort));
            }
        }
        self.stage_message(message)
    }

    #[inline]
    fn stage_message(&mut self, message: Message) -> usize {
        let index = self.staged.len() as u32;
        let (mut queue_count, mut is_durable) = (0, false);
        let is_persistent = message.is_persistent();
        for &(queue_index, is_best_effort) in &self.cached_route {
            let queue_batch = &mut self.queue_batches[queue_index as usize];
            let guarantee = match (is_best_effort, is_persistent) {
                _ if !queue_batch.due_times.is_empty() => Guarantee::Reliable,
                (true, _) => Guarantee::BestEffort,
                (false, true) => Guarantee::Reliable,
                (false, false) => self.transient_guarantee,
            };
            is_durable |= guarantee == Guarantee::Reliable && queue_batch.is_durable;
            match queue_batch.message_refs.last_mut() {
                // Several bindings lead to this queue, and it gets one copy.
                Some(message_ref) if message_ref.index == index => {
                    message_ref.guarantee = message_ref.guarantee.max(guarantee)
                }
                _ => {
                    queue_batch.message_refs.push(MessageRef { index, guarantee });
                    queue_count += 1;
                }
            }
        }
        self.ref_count += queue_count as usize;
        if queue_count > 1 {
            time_slice::record_work(queue_count as usize / 8);
        }
        self.has_durable |= is_durable;
        self.staged.push(StagedMessage {
            remaining_queue_count: queue_count,
            queue_count,
            is_durable,
            ..StagedMessage::new(message)
        });
        index as usize
    }
}
