//! What a client waits for in a cluster: its forwarded publishes, its transactions and the end of
//! its subscriptions. Publishing, taking deliveries and settling never wait.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Client;
use super::publish::PendingWork;
use super::settle::Settlement;
use crate::model::error::Result;
use crate::model::ids::{ChannelId, Id};
use crate::model::settlement::{Ack, Outcome};
use crate::queue::Queue;
use crate::queue::guard::DeferredWork;
use crate::queue::storage::entry::Seq;
use crate::replication::calls::PendingResponse;
use crate::replication::conditional_delete::DeleteCondition;
use crate::replication::forward::ForwardFailures;
use crate::replication::messages::{Query, QueryKind, RequestKind};
use crate::replication::state::ReplicationState;
use crate::replication::{Action, Owner, Responder};

/// How long a client waits for the owners of queues that it has unsubscribed from. A failed owner
/// has no consumers to remove, so waiting longer would gain nothing.
const UNSUBSCRIBE_TIMEOUT_MS: u64 = 1000;

/// The end of subscriptions, which has taken effect on this node and is being sent to the others.
pub struct Cancellation(Option<PendingResponse>);

impl Cancellation {
    /// The cancellation of no subscription.
    pub const NONE: Self = Self(None);

    /// Waits briefly for the owners of the queues. Until then, a client of another node may still see
    /// the consumers and their unacknowledged deliveries.
    pub async fn wait(self) {
        if let Some(response) = self.0 {
            // A failure leaves nothing to retry.
            let _ = response.await;
        }
    }
}

type AcksBySource = BTreeMap<(Owner, Id), Vec<Seq>>;

/// The queues that a client in a cluster has just unsubscribed from.
#[derive(Default)]
#[must_use]
pub(crate) struct CancelledQueues {
    /// The queues that the client had proxies of.
    pub source_queues: Vec<Arc<Queue>>,
    /// The auto-delete queues, which may have no other consumer.
    pub auto_delete: Vec<Arc<Queue>>,
}

impl CancelledQueues {
    fn is_empty(&self) -> bool {
        self.source_queues.is_empty() && self.auto_delete.is_empty()
    }

    /// Requests the deletion of each auto-delete queue that has no consumer.
    pub fn delete_unused(
        &self,
        replication: &ReplicationState,
        create_responder: impl Fn() -> Responder,
    ) {
        self.auto_delete.iter().for_each(|queue| {
            replication.delete_conditionally(queue, DeleteCondition::UNUSED, create_responder())
        });
    }
}

impl Client {
    /// Waits until other nodes have responded to everything that has been flushed.
    pub async fn wait_for_forwarded(&self) -> Result<()> {
        let Some(replication) = &self.vhost.context.replication else { return Ok(()) };
        replication.wait_until_done(self.flushed_token).await
    }

    /// Sends the prefetch of `channel` to its proxies, so that messages beyond it go to other
    /// consumers.
    pub(super) fn send_prefetch_to_proxies(&self, channel: ChannelId) {
        if self.vhost.context.replication.is_some() {
            let channel_prefetch = self.channels[channel.0 as usize].prefetch_limit;
            for (_, subscription) in &self.subscriptions {
                if subscription.channel == channel && subscription.ack != Ack::Auto {
                    subscription.queue.with_lock(|guard| {
                        if let Some(proxy) = &mut guard.state.proxy {
                            proxy.set_prefetch(channel_prefetch);
                        }
                    });
                }
            }
        }
    }

    /// Commits a transaction's publishes and only then its settlements, so that no failure between
    /// the two loses a message. Returns whether everything was accepted, and the failures.
    pub(super) async fn commit_in_cluster(
        &mut self,
        replication: &ReplicationState,
        pending: &mut PendingWork,
        deferred: &mut DeferredWork,
    ) -> (bool, ForwardFailures) {
        pending.batch.enqueue(&self.vhost.context, deferred);
        let (commit_token, shared_failures) = pending.batch.get_forwarded().unwrap_or_default();
        let has_responses = replication.wait_until_done(commit_token).await.is_ok()
            && shared_failures.wait_until_complete(replication).await.is_ok();
        let failures = shared_failures.take();
        let get_queue_count = |index| pending.batch.get_staged(index as usize).queue_count;
        let is_enqueued = has_responses && !failures.has_lost_message(get_queue_count);
        if !is_enqueued
            || failures.rejections.values().any(|rejection| rejection.is_outcome_unknown)
        {
            pending
                .settlements
                .iter_mut()
                .for_each(|settlement| settlement.outcome = Outcome::Requeue);
        }
        let acked = self.group_acks_by_source(replication, &pending.settlements);
        self.flush_settlements(&mut pending.settlements, deferred);
        let is_accepted = is_enqueued && failures.rejections.is_empty();
        (is_accepted && commit_acks(replication, acked).await.is_ok(), failures)
    }

    /// Flushes. In a cluster, waits until the acknowledgements that were pending are on a majority of
    /// their queues' replicas, and fails if that times out.
    pub async fn flush_and_replicate_acks(&mut self) -> Result<()> {
        let replication = self.vhost.context.replication.as_deref();
        let acked = replication.zip(self.pending.as_ref()).map(|(replication, pending)| {
            self.group_acks_by_source(replication, &pending.settlements)
        });
        self.flush();
        match (&self.vhost.context.replication, acked) {
            (Some(replication), Some(acked)) => commit_acks(replication, acked).await,
            _ => Ok(()),
        }
    }

    /// Returns the entries that `settlements` acknowledge through a proxy, by source queue.
    fn group_acks_by_source(
        &self,
        replication: &ReplicationState,
        settlements: &[Settlement],
    ) -> AcksBySource {
        let mut acked = BTreeMap::<_, Vec<_>>::new();
        for run in settlements.chunk_by(|a, b| a.subscription == b.subscription) {
            let proxy = &self.subscriptions[run[0].subscription.index()].queue;
            if let Some(source) = proxy.get_proxy_source()
                && let Some(owner) = replication.get_owner(&source)
            {
                let slots = run
                    .iter()
                    .filter(|settlement| settlement.outcome == Outcome::Ack)
                    .map(|settlement| settlement.slot);
                acked
                    .entry((owner, source.id))
                    .or_default()
                    .extend(proxy.get_in_flight_seqs(slots));
            }
        }
        acked
    }

    /// Deletes the unused auto-delete queues in `cancelled`, and queries the owners of all.
    pub(super) fn send_cancellations(&self, cancelled: CancelledQueues) -> Cancellation {
        let Some(replication) =
            self.vhost.context.replication.as_ref().filter(|_| !cancelled.is_empty())
        else {
            return Cancellation::NONE;
        };
        let response = replication.begin_call_with_timeout(UNSUBSCRIBE_TIMEOUT_MS, |responder| {
            // The wait ends when the last clone is dropped.
            let responder = Arc::new(responder);
            let create_responder = || {
                let responder = responder.clone();
                Responder::new(move |_| drop(responder))
            };
            cancelled.delete_unused(replication, create_responder);
            let owners = cancelled
                .source_queues
                .iter()
                .filter_map(|queue| Some((replication.get_owner(queue)?, queue.id)));
            for (owner, queue) in BTreeMap::from_iter(owners) {
                replication.send_action(Action::Query(
                    owner,
                    Query(QueryKind::Inspect(queue)),
                    create_responder(),
                ));
            }
        });
        Cancellation(Some(response))
    }
}

/// Waits until `acked` are committed. The proxies also send them, but a
/// leader may fail before it commits those.
async fn commit_acks(replication: &ReplicationState, acked: AcksBySource) -> Result<()> {
    let send = |((owner, id), seqs)| replication.call_owner(owner, RequestKind::Acked(id, seqs));
    for response in Vec::from_iter(acked.into_iter().map(send)) {
        response.await?;
    }
    Ok(())
}
