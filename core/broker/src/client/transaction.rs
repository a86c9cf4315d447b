//! Transactions: publishes and settlements that take effect together, or not at all.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::publish::{PendingWork, Publish};
use super::settle::DeliveryTags;
use super::{Client, settle};
use crate::context::memory::pool::{Charge, MemoryPool};
use crate::context::memory::reservations::SMALL_BYTES_MAX;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::error::{Result, broker_error};
use crate::model::ids::ChannelId;
use crate::model::limits::TRANSACTION_BYTES_MAX;
use crate::model::message::Message;
use crate::model::settlement::Outcome;
use crate::model::time_slice;
use crate::queue::guard::DeferredWork;
use crate::replication::forward::ForwardFailures;
use crate::vhost::routing::RoutedMessage;

/// The work of an open transaction on one channel. End it with [`Client::commit`] or
/// [`Client::roll_back`]; it may simply be dropped when its channel is closed.
#[derive(Default)]
pub struct Transaction {
    /// Each message, routed when it was published, and whether it is mandatory.
    publishes: Vec<(RoutedMessage, bool)>,
    /// The outcome for each delivery tag that the channel keeps as claimed.
    settlements: Vec<(u64, Outcome)>,
    charge: Option<Charge>,
}

impl Transaction {
    /// Counts `added_bytes` toward the transaction's size. Small transactions may overdraw `pool`,
    /// so that another client's large one does not make them fail.
    fn grow(&mut self, pool: &Arc<MemoryPool>, added_bytes: usize) -> Result<()> {
        let charge = self.charge.get_or_insert_with(|| pool.charge(0));
        let bytes = charge.bytes() + added_bytes;
        let capacity = pool.capacity();
        let extra_bytes = if bytes <= SMALL_BYTES_MAX { capacity / 4 } else { 0 };
        if bytes > TRANSACTION_BYTES_MAX {
            return Err(broker_error!(
                PreconditionFailed,
                "the transaction is larger than the limit of {TRANSACTION_BYTES_MAX} bytes"
            ));
        }
        if pool.get_used_bytes() + added_bytes > capacity + extra_bytes {
            return Err(broker_error!(
                PreconditionFailed,
                "a transaction of {bytes} bytes does not fit: all open transactions together may \
                 use {capacity} bytes, a quarter of memory-limit"
            ));
        }
        charge.resize(bytes);
        Ok(())
    }
}

/// The result of committing a transaction.
#[derive(Debug)]
pub struct CommitResult {
    /// The mandatory messages that reached no queue.
    pub returned: Vec<Message>,
    /// False if a full queue rejected a message, or a plugin failed.
    pub accepted: bool,
    /// Covers the whole transaction.
    pub commit_token: CommitToken,
}

impl Client {
    /// Adds a publish to a transaction. Call [`Client::may_publish`] first.
    pub fn publish_in_transaction(
        &mut self,
        transaction: &mut Transaction,
        channel: ChannelId,
        publish: Publish<'_>,
    ) -> Result<()> {
        let exchange = self.find_writable_exchange(publish.parts.exchange)?;
        let message = self.build_message(channel, publish.parts)?;
        let routed = self.route_message(&exchange, message, None);
        self.update_counters(channel, |counters| counters.published.add(1));
        exchange.published.fetch_add(1, Relaxed);
        exchange.routed.fetch_add((!routed.targets.is_empty()).into(), Relaxed);
        let bytes = routed.message.memory_bytes() as usize
            + size_of_val(&*routed.targets)
            + size_of::<RoutedMessage>();
        self.extend_transaction(transaction, bytes)?;
        time_slice::record_work(routed.targets.len());
        transaction.publishes.push((routed, publish.mandatory));
        Ok(())
    }

    /// Counts `bytes` that the adapter keeps until `transaction` ends toward its size limits.
    pub fn extend_transaction(&self, transaction: &mut Transaction, bytes: usize) -> Result<()> {
        transaction.grow(&self.vhost.context.memory.transactions, bytes)
    }

    /// Adds a settlement to a transaction.
    pub fn settle_in_transaction(
        &mut self,
        transaction: &mut Transaction,
        channel: ChannelId,
        tags: DeliveryTags,
        outcome: Outcome,
    ) -> Result<()> {
        self.channel_mut(channel)
            .claim_for_transaction(tags, |tag| transaction.settlements.push((tag, outcome)))
    }

    /// Commits `transaction`. On a single node, a crash keeps all of it or none.
    pub async fn commit(&mut self, channel: ChannelId, transaction: Transaction) -> CommitResult {
        if self.is_traced() {
            transaction
                .publishes
                .iter()
                .for_each(|(routed, _)| self.trace_publish(channel, routed));
        }
        self.flush();
        let mut pending = PendingWork::take_spare();
        let (mut returned, mut added_messages, mut accepted) = (Vec::new(), Vec::new(), true);
        for (routed, mandatory) in transaction.publishes {
            let return_copy = mandatory.then(|| routed.message.clone());
            match pending.batch.add_if_routed(routed) {
                Ok(index) => added_messages.push((index, return_copy)),
                Err((message, discard_reason)) => {
                    accepted &= discard_reason != DiscardReason::PluginFailed;
                    returned.extend(
                        self.count_unrouted(message, discard_reason, mandatory).and(return_copy),
                    );
                }
            }
        }
        for (tag, outcome) in transaction.settlements {
            if let Some(unacked_delivery) =
                self.channel_mut(channel).extension_mut().claimed.remove(&tag)
            {
                pending.settlements.push(settle::Settlement::new(unacked_delivery, outcome));
            }
        }

        let vhost = self.vhost.clone();
        let mut deferred = DeferredWork::default();
        let (is_accepted_by_owners, failures) =
            if let Some(replication) = &vhost.context.replication {
                self.commit_in_cluster(replication, &mut pending, &mut deferred).await
            } else {
                let _atomic_guard = vhost.context.store.begin_atomic_write();
                pending.batch.enqueue(&vhost.context, &mut deferred);
                self.flush_settlements(&mut pending.settlements, &mut deferred);
                (true, ForwardFailures::default())
            };
        accepted &= is_accepted_by_owners;
        let commit_token = deferred.run(&vhost);
        self.record_flushed(commit_token);

        for (index, return_copy) in added_messages {
            let staged_message = pending.batch.get_staged(index);
            accepted &= !staged_message.is_rejected;
            let are_all_queues_deleted =
                staged_message.are_all_queues_deleted(failures.get_deleted_count(index as u32));
            returned.extend(
                return_copy.filter(|_| staged_message.is_duplicate || are_all_queues_deleted),
            );
        }
        pending.recycle();
        CommitResult { returned, accepted, commit_token }
    }

    /// Drops a transaction's publishes, and makes the deliveries that it settled outstanding again.
    pub fn roll_back(&mut self, channel: ChannelId, transaction: Transaction) {
        if !transaction.settlements.is_empty() {
            let state = self.channel_mut(channel);
            let tags = transaction.settlements.iter().map(|(tag, _)| tag);
            let claimed =
                Vec::from_iter(tags.filter_map(|tag| state.extension_mut().claimed.remove(tag)));
            state.unacked.reinsert(claimed);
        }
    }
}
