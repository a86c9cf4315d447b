//! Moves messages from one queue to others: dead letters, delayed messages that are due, and an
//! operator's moves.
//!
//! Each entry stays in flight in its source until its targets have the message. On a single node
//! that is immediate. In a cluster it is when the targets' owners have responded, so a leader
//! change may repeat a message.

use std::sync::Arc;

use crate::context::BrokerContext;
use crate::exchange::routes::KeyRequest;
use crate::queue::Queue;
use crate::queue::enqueue::Guarantee;
use crate::queue::guard::{DeferredWork, QueueGuard};
use crate::queue::storage::InFlightSlot;
use crate::queue::storage::entry::Seq;
use crate::replication::forward::SharedFailures;
use crate::replication::messages::LeaderUpdateKind;
use crate::replication::state::ReplicationState;
use crate::vhost::Vhost;
use crate::vhost::routing::batch::PublishBatch;
use crate::vhost::routing::state_transaction::StateTransaction;
use crate::vhost::routing::{RouteTarget, RoutedMessage};

pub(crate) struct Transfer<'a> {
    vhost: &'a Vhost,
    source: &'a Arc<Queue>,
    batch: PublishBatch,
    result: TransferResult,
    /// In a cluster, the messages that [`Transfer::finish`] sends. `sent` has their source entries.
    messages: Vec<RoutedMessage>,
    sent: Vec<SentEntry>,
}

/// The source entries of a [`Transfer`] by outcome, each list in the original order.
#[derive(Default)]
pub(crate) struct TransferResult {
    pub moved: Vec<InFlightSlot>,
    pub rejected: Vec<InFlightSlot>,
}

struct SentEntry {
    slot: InFlightSlot,
    seq: Seq,
    needs_all: bool,
    /// The exchange stores these keys once the message has been enqueued.
    keys: Vec<KeyRequest>,
}

impl<'a> Transfer<'a> {
    pub fn new(vhost: &'a Vhost, source: &'a Arc<Queue>) -> Self {
        let (batch, result, messages, sent) = Default::default();
        Self { vhost, source, batch, result, messages, sent }
    }

    /// A transfer for an operator's move, whose transient messages no backlog limit drops.
    pub fn for_move(vhost: &'a Vhost, source: &'a Arc<Queue>) -> Self {
        let mut transfer = Self::new(vhost, source);
        transfer.batch.transient_guarantee = Guarantee::Moved;
        transfer
    }

    /// Records an entry as moved, so that its source removes it.
    pub fn mark_moved(&mut self, slot: InFlightSlot) {
        self.result.moved.push(slot);
    }

    /// Records an entry as rejected, so that its source keeps it.
    pub fn mark_rejected(&mut self, slot: InFlightSlot) {
        self.result.rejected.push(slot);
    }

    /// Adds a routed message. With `needs_all`, the source keeps the entry if any target is full.
    /// Returns true if the entry was rejected at once, which happens only on a single node.
    pub fn send(
        &mut self,
        (slot, seq): (InFlightSlot, Seq),
        mut routed: RoutedMessage,
        needs_all: bool,
        deferred: &mut DeferredWork,
    ) -> bool {
        let context = &*self.vhost.context;
        if let Some(replication) = &context.replication {
            if let Some(remaining) =
                replication.remaining_targets.lock().get(&(self.source.id, seq))
            {
                routed.targets.retain(|target| remaining.contains(&target.queue.id));
            }
            self.messages.push(routed);
            self.sent.push(SentEntry { slot, seq, needs_all, keys: Vec::new() });
        } else if !needs_all {
            self.batch.add_routed(routed);
            self.mark_moved(slot);
        } else if self.enqueue_if_all_accept(routed, context, deferred) {
            self.mark_moved(slot);
        } else {
            self.mark_rejected(slot);
            return true;
        }
        false
    }

    /// Calls `on_finished` under the source queue's lock, once every message has an outcome.
    pub fn finish(
        mut self,
        deferred: &mut DeferredWork,
        on_finished: impl FnOnce(&mut QueueGuard<'_>, TransferResult) + Send + 'static,
    ) {
        let context = &*self.vhost.context;
        self.filter_duplicates(context);
        let Some(replication) = &context.replication else {
            self.batch.enqueue(context, deferred);
            self.source
                .with_lock_deferred(context, deferred, |guard| on_finished(guard, self.result));
            return;
        };
        // Local queues are forwarded to as well, so that all rejections are reported the same way.
        self.batch.forward_to_owners(replication, deferred, |_| true);
        let (commit_token, failures) = self.batch.get_forwarded().unwrap_or_default();
        let mut pending_transfer =
            PendingTransfer { source: self.source.clone(), sent: self.sent, result: self.result };
        if replication.pending_requests.is_done(commit_token) && failures.is_complete() {
            pending_transfer.apply_result(self.vhost, replication, &failures);
            self.source.with_lock_deferred(context, deferred, |guard| {
                on_finished(guard, pending_transfer.result)
            });
            return;
        }
        let shared_failures = failures.clone();
        let finish = move || {
            if let Some(vhost) = pending_transfer.source.vhost.upgrade()
                && let Some(replication) = &vhost.context.replication
            {
                pending_transfer.apply_result(&vhost, replication, &failures);
                pending_transfer.source.with_lock_in_vhost(&vhost, |guard| {
                    on_finished(guard, pending_transfer.result)
                });
            }
        };
        // A retry for an unreachable node would repeat the message in all of its other queues.
        replication.run_when_done(
            commit_token,
            Box::new(move || shared_failures.when_complete(Box::new(finish))),
        );
    }

    /// Enqueues a message, after those before it, unless a target is full. All targets are checked
    /// first, or each retry would leave another copy in those that accept.
    fn enqueue_if_all_accept(
        &mut self,
        routed: RoutedMessage,
        context: &BrokerContext,
        deferred: &mut DeferredWork,
    ) -> bool {
        let is_full = |target: &RouteTarget| {
            target
                .queue
                .with_lock_deferred(context, deferred, |guard| guard.would_reject(&routed.message))
                == Some(true)
        };
        if routed.targets.iter().any(is_full) {
            return false;
        }
        let index = self.batch.add_routed(routed);
        self.batch.enqueue(context, deferred);
        let is_rejected = self.batch.get_staged(index).is_rejected;
        self.batch.clear();
        !is_rejected
    }

    /// Moves `messages` into the batch, without the targets that a duplicate key excludes.
    fn filter_duplicates(&mut self, context: &BrokerContext) {
        let exchanges = StateTransaction::list_exchanges(&self.messages);
        let mut transaction = StateTransaction::begin(&exchanges, context.settings.clock.now());
        for (index, mut message) in self.messages.drain(..).enumerate() {
            transaction.filter_duplicates(index, &mut message);
            self.batch.add_routed(message);
        }
        transaction
            .into_pending_keys(context)
            .for_each(|(index, key)| self.sent[index].keys.push(key));
    }
}

/// A transfer that waits for responses from other nodes.
struct PendingTransfer {
    source: Arc<Queue>,
    sent: Vec<SentEntry>,
    result: TransferResult,
}

impl PendingTransfer {
    fn apply_result(
        &mut self,
        vhost: &Vhost,
        replication: &ReplicationState,
        failures: &SharedFailures,
    ) {
        let (id, mut rejections) = (self.source.id, failures.take().rejections);
        let (mut rejected, mut stored_keys) = (Vec::new(), Vec::new());
        let mut remaining_targets = replication.remaining_targets.lock();
        for (index, SentEntry { slot, seq, needs_all, keys }) in (0..).zip(self.sent.drain(..)) {
            match rejections.remove(&index) {
                Some(rejection) if rejection.is_outcome_unknown => rejected.push(slot),
                Some(rejection) if needs_all || rejection.is_fenced => {
                    remaining_targets.insert((id, seq), rejection.queues);
                    rejected.push(slot);
                }
                _ => {
                    remaining_targets.remove(&(id, seq));
                    stored_keys.extend(keys);
                    self.result.moved.push(slot);
                }
            }
        }
        drop(remaining_targets);
        self.result.rejected.splice(..0, rejected);
        if let Some(exchange) = vhost.find_exchange_by_id(id).filter(|_| !stored_keys.is_empty()) {
            let now = vhost.context.settings.clock.now();
            exchange.store_keys(&vhost.context, stored_keys.iter().cloned(), now);
            replication.propose_update(id, LeaderUpdateKind::ExchangeState(id, now, stored_keys));
        }
    }
}
