//! The operations on one queue that differ between a local queue and a replicated or remote one.
//!
//! For the latter, each waits until the queue's owner has responded.

use std::sync::Arc;

use super::Client;
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::ids::SubscriptionId;
use crate::model::settlement::Ack;
use crate::queue::Queue;
use crate::queue::consumers::{Consumer, ConsumerId};
use crate::queue::dispatch::GetResult;
use crate::queue::stats::QueueCounts;
use crate::queue::withhold::ConsumerAuth;
use crate::replication::conditional_delete::DeleteCondition;
use crate::replication::consume::ConsumeRequest;
use crate::replication::consume::proxy_queue::{OpenResult, finish_opening, open_proxy};
use crate::replication::messages::{QueryKind, ResponseKind};
use crate::replication::state::{ReplicaRole, ReplicationState};
use crate::vhost::command::VhostCommand;

/// A queue as one client uses it, whether it is local, replicated or on another node.
///
/// Each method returns `None` if the queue has been deleted.
pub(super) struct QueueRef<'a> {
    client: &'a Client,
    queue: Arc<Queue>,
    /// `None` if the queue exists only on this node.
    replication: Option<&'a ReplicationState>,
}

/// A result of consuming, and the queue in which its deliveries are settled: the queue itself, or
/// the client's proxy of it.
pub(super) type Consumed<T> = Option<(Arc<Queue>, T)>;

impl<'a> QueueRef<'a> {
    pub fn new(client: &'a Client, queue: Arc<Queue>) -> Self {
        let replication = client.vhost.context.replication.as_deref();
        let replication =
            replication.filter(|replication| replication.get_role(&queue) != ReplicaRole::Local);
        Self { client, queue, replication }
    }

    /// Returns the queue's counts, and restarts its `x-expires` timeout.
    pub async fn inspect(&self) -> Result<Option<QueueCounts>> {
        match self.prepare_remote_call().await? {
            Some(replication) => replication.query_queue(&self.queue, QueryKind::Inspect).await,
            None => Ok(self.queue.with_lock(|guard| {
                guard.restart_expiry_timeout();
                guard.get_counts()
            })),
        }
    }

    /// Removes the ready and scheduled messages, and returns their count.
    pub async fn purge(&self) -> Result<Option<(u64, CommitToken)>> {
        if let Some(replication) = self.prepare_remote_call().await? {
            let Some(counts) = replication.query_queue(&self.queue, QueryKind::Purge).await? else {
                return Ok(None);
            };
            replication.wait_for_queue_commit(&self.queue).await?;
            return Ok(Some((counts.backlog, CommitToken::DONE)));
        }
        let Some(count) = self.queue.with_lock(|guard| guard.purge()) else { return Ok(None) };
        // Other clients' removals may not be synced yet, and must not reappear after a crash.
        let position = self
            .queue
            .is_durable()
            .then(|| self.client.vhost.context.store.append().sync_position());
        Ok(Some((count, position.map_or(CommitToken::DONE, CommitToken::from))))
    }

    /// Deletes the queue if `condition` is met, and returns its counts either way. A queue that is
    /// already deleted has counts of zero.
    pub async fn delete(&self, condition: DeleteCondition) -> Result<(QueueCounts, CommitToken)> {
        let (vhost, queue) = (&self.client.vhost, &self.queue);
        // In a cluster even a local queue is deleted through the catalog.
        let Some(replication) = &vhost.context.replication else {
            let mut counts = QueueCounts::default();
            vhost.delete_local_queue_if(queue, |guard| {
                counts = guard.get_counts();
                condition.is_met(counts)
            });
            let commit_token =
                if queue.is_durable() { vhost.get_last_change_token() } else { CommitToken::DONE };
            return Ok((counts, commit_token));
        };
        if !condition.if_empty && !condition.if_unused {
            // A queue that has lost its replicas can still be deleted.
            let counts = self.inspect().await.unwrap_or_default().unwrap_or_default();
            return Ok((
                counts,
                vhost.submit_command(VhostCommand::DeleteQueue(queue.id)).await?.commit_token,
            ));
        }
        self.client.wait_for_forwarded().await?;
        let request = |responder| replication.delete_conditionally(queue, condition, responder);
        match replication.begin_call(request).await? {
            ResponseKind::Counts(counts) => Ok((counts, CommitToken::DONE)),
            ResponseKind::Catalog(Err(error)) => Err(error),
            _ => Ok(Default::default()),
        }
    }

    /// Adds `consumer`. Its id is `None` if it, or an existing consumer, requires exclusive use. If
    /// a replicated queue has no leader, deliveries begin once it has.
    pub async fn subscribe(self, mut consumer: Consumer) -> Result<Consumed<Option<ConsumerId>>> {
        let Some(replication) = self.prepare_remote_call().await? else {
            let result = self.queue.with_lock(|guard| guard.subscribe(consumer));
            return Ok(result.map(|consumer_id| (self.queue, consumer_id)));
        };
        let Client { vhost, channels, .. } = self.client;
        let auth_record = consumer.auth.take().map(|auth| auth.to_record(vhost));
        let Consumer { ack, credit, priority, is_exclusive, channel, .. } = consumer;
        let channel_prefetch =
            if ack == Ack::Auto { 0 } else { channels[channel.0 as usize].prefetch_limit };
        let request =
            ConsumeRequest::Consume { ack, credit, channel_prefetch, priority, is_exclusive };
        let (proxy, mut consumer_id) = (self.queue.create_proxy(vhost, self.client.id()), None);
        let response = replication
            .begin_call(|responder| {
                proxy.with_lock(|guard| {
                    consumer_id = guard.subscribe(consumer);
                    open_proxy(guard, &self.queue, request, auth_record, responder);
                });
            })
            .await;
        if consumer_id.is_none() {
            return response.map(|_| None);
        }
        let result = proxy.with_lock(|guard| {
            let result = finish_opening(guard);
            if matches!(result, OpenResult::ExclusiveConflict | OpenResult::Deleted) {
                guard.unsubscribe(consumer_id.take().as_slice());
            }
            result
        });
        Ok(match result {
            None | Some(OpenResult::Deleted) => None,
            Some(_) => Some((proxy, consumer_id)),
        })
    }

    /// Takes one message for `subscription`, skipping those that `auth` may not read.
    pub async fn get(
        self,
        subscription: SubscriptionId,
        ack: Ack,
        auth: Option<&ConsumerAuth>,
    ) -> Result<Consumed<GetResult>> {
        let (vhost, waker) = (&self.client.vhost, &self.client.outbox.waker);
        let Some(replication) = self.prepare_remote_call().await? else {
            let result =
                self.queue.with_lock(|guard| guard.get_message(subscription, ack, auth, waker));
            return Ok(result.map(|result| (self.queue, result)));
        };
        let auth_record = auth.map(|auth| auth.to_record(vhost));
        let proxy = self.queue.create_proxy(vhost, self.client.id());
        let response = replication
            .begin_call(|responder| {
                proxy.with_lock(|guard| {
                    open_proxy(guard, &self.queue, ConsumeRequest::Get, auth_record, responder)
                });
            })
            .await;
        let result = proxy.with_lock(|guard| match finish_opening(guard) {
            OpenResult::Open(remaining_count) => {
                Ok(Some(match guard.get_message(subscription, ack, None, waker) {
                    GetResult::Message(pending_delivery, _) => {
                        GetResult::Message(pending_delivery, remaining_count)
                    }
                    other => other,
                }))
            }
            _ => response.map(|_| None),
        });
        Ok(result.transpose()?.flatten().map(|result| (proxy, result)))
    }

    /// Returns `None` for a local queue. Otherwise waits until the client's earlier publishes have
    /// reached their owners, so that the call observes them.
    async fn prepare_remote_call(&self) -> Result<Option<&'a ReplicationState>> {
        if self.replication.is_some() {
            self.client.wait_for_forwarded().await?;
        }
        Ok(self.replication)
    }
}
