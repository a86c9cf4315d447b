//! Deletes a queue only if it is empty or unused, in two phases. The queue's owner checks the
//! condition and sets a *delete fence*, which rejects publishes or consumers. Then the catalog
//! deletes the queue.
//!
//! The requester may fail between the phases, so a fence expires. The deletion expires before it,
//! or a delayed deletion could remove what the queue has accepted since.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::messages::{Request, RequestKind, Response, ResponseKind};
use super::state::ReplicationState;
use super::{Action, GroupId, Owner, Responder};
use crate::context::catalog_command::CatalogCommand;
use crate::model::clock::Timestamp;
use crate::model::ids::Id;
use crate::queue::Queue;
use crate::queue::guard::QueueGuard;
use crate::queue::stats::QueueCounts;
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;

/// The catalog must accept a deletion this soon after its fence was requested, which covers an
/// election.
const DELETION_TIMEOUT_MS: u64 = 4000;

/// A fence lasts this much longer, to cover an election before the deletion is applied, and clock
/// skew.
const FENCE_MARGIN_MS: u64 = 3000;

/// A new leader considers no queue unused for this long. Consumers have yet to reconnect to it,
/// standby consumers last.
const LEADER_GRACE_MS: u64 = 1500;

/// The delay and the number of retries for a deletion that came too early or too late.
const RETRY_DELAY_MS: u64 = 100;
const RETRIES_MAX: u32 = 50;

/// The condition under which a queue is deleted. Its fence preserves that condition.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct DeleteCondition {
    pub if_empty: bool,
    pub if_unused: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct DeleteFence {
    pub queue: Id,
    pub condition: DeleteCondition,
    until: Timestamp,
}

/// Until when each queue rejects publishes, and consumers. Followers record this too, in case they
/// become the leader.
#[derive(Default)]
pub(super) struct DeleteFences(Mutex<BTreeMap<(Id, FenceState), (Timestamp, Timestamp)>>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FenceState {
    /// This node has proposed the fence as the leader, and may have been replaced before it
    /// commits.
    Proposed,
    Committed,
}

impl DeleteCondition {
    pub const UNUSED: Self = Self { if_empty: false, if_unused: true };

    pub(crate) fn is_met(self, counts: QueueCounts) -> bool {
        !(self.if_empty && counts.backlog > 0 || self.if_unused && counts.consumers > 0)
    }
}

impl ReplicationState {
    /// Deletes `queue` if `condition` is met. `responder` receives its counts, or that it was not
    /// found.
    pub fn delete_conditionally(
        &self,
        queue: &Arc<Queue>,
        condition: DeleteCondition,
        responder: Responder,
    ) {
        PendingDeletion {
            queue: queue.clone(),
            condition,
            predicate: None,
            retry_count: 0,
            responder,
        }
        .begin(self);
    }

    /// Deletes `queue` if `predicate` holds here, and still does once the replicas have confirmed
    /// that this node leads it. A leader that resumes after a pause may have been replaced long
    /// ago.
    pub fn delete_if(&self, queue: &Arc<Queue>, predicate: fn(&mut QueueGuard<'_>) -> bool) {
        let (queue, predicate, responder) = (queue.clone(), Some(predicate), Responder::none());
        PendingDeletion {
            queue,
            condition: DeleteCondition::UNUSED,
            predicate,
            retry_count: 0,
            responder,
        }
        .begin(self);
    }

    /// On the queue's owner, sets `fence` if its condition is met. `incoming_count` messages have
    /// been accepted for the queue and not yet applied.
    pub(crate) fn try_fence(&self, fence: DeleteFence, incoming_count: u64) -> ResponseKind {
        let Some(queue) = self.find_queue(fence.queue) else { return ResponseKind::NotFound };
        let led_since =
            Timestamp(self.shard(GroupId::from_queue_id(queue.id)).led_since.load(Relaxed));
        let is_in_grace_period =
            queue.is_durable() && self.now() < led_since.after(LEADER_GRACE_MS);
        let response = queue.with_lock(|guard| {
            let counts = QueueCounts {
                backlog: guard.backlog_count() + incoming_count,
                ..guard.get_counts()
            };
            match fence.condition.is_met(counts) {
                true if fence.condition.if_unused && is_in_grace_period => {
                    return ResponseKind::RetryLater;
                }
                true if queue.is_durable() => self.add_fence(fence, FenceState::Proposed),
                true => self.add_fence(fence, FenceState::Committed),
                false => {}
            }
            ResponseKind::Counts(counts)
        });
        response.unwrap_or(ResponseKind::NotFound)
    }

    pub(crate) fn add_fence(
        &self,
        DeleteFence { queue, condition, until }: DeleteFence,
        state: FenceState,
    ) {
        let mut fences = self.delete_fences.0.lock();
        let (publish_deadline, subscribe_deadline) =
            fences.entry((queue, state)).or_insert((Timestamp(0), Timestamp(0)));
        for (is_fenced, deadline) in
            [(condition.if_empty, publish_deadline), (condition.if_unused, subscribe_deadline)]
        {
            if is_fenced {
                *deadline = until.max(*deadline);
            }
        }
    }

    /// Returns which conditions are currently fenced for the queue `id`.
    pub fn get_fence(&self, id: Id) -> DeleteCondition {
        let fences = self.delete_fences.0.lock();
        let entries = fences.range((id, FenceState::Proposed)..=(id, FenceState::Committed));
        entries.fold(
            DeleteCondition::default(),
            |fenced, (_, &(publish_deadline, subscribe_deadline))| DeleteCondition {
                if_empty: fenced.if_empty || self.now() < publish_deadline,
                if_unused: fenced.if_unused || self.now() < subscribe_deadline,
            },
        )
    }

    pub(super) fn remove_fence(&self, id: Id) {
        let mut fences = self.delete_fences.0.lock();
        fences.remove(&(id, FenceState::Proposed));
        fences.remove(&(id, FenceState::Committed));
    }

    /// For a new leader of `group`: a fence that it proposed in an earlier term is committed by
    /// now, or never will be.
    pub(crate) fn remove_proposed_fences(&self, group: GroupId) {
        let mut fences = self.delete_fences.0.lock();
        fences.retain(|&(id, state), _| {
            state == FenceState::Committed || GroupId::from_queue_id(id) != group
        });
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.get_context().map_or(Timestamp::NEVER, |context| context.settings.clock.now())
    }
}

/// A conditional deletion in progress. No thread waits for it, and dropping it reports a failure.
struct PendingDeletion {
    queue: Arc<Queue>,
    condition: DeleteCondition,
    /// A further condition, which must hold on this node as the queue's owner.
    predicate: Option<fn(&mut QueueGuard<'_>) -> bool>,
    retry_count: u32,
    responder: Responder,
}

impl PendingDeletion {
    fn begin(self, replication: &ReplicationState) {
        let Some(owner) =
            replication.get_owner(&self.queue).filter(|_| self.is_predicate_met(replication))
        else {
            return self.responder.send(Response::NOT_FOUND);
        };
        let deadline = replication.now().after(DELETION_TIMEOUT_MS);
        let fence = DeleteFence {
            queue: self.queue.id,
            condition: self.condition,
            until: deadline.after(FENCE_MARGIN_MS),
        };
        self.send(
            replication,
            owner,
            RequestKind::Fence(fence),
            move |this, vhost, replication, response| match response {
                ResponseKind::Counts(counts)
                    if this.condition.is_met(counts) && this.is_predicate_met(replication) =>
                {
                    this.finish(vhost, replication, deadline, counts);
                }
                response => this.responder.send(Response(response)),
            },
        );
    }

    fn finish(
        self,
        vhost: &Vhost,
        replication: &ReplicationState,
        deadline: Timestamp,
        counts: QueueCounts,
    ) {
        let delete =
            CatalogCommand::Vhost(vhost.name.to_string(), VhostCommand::DeleteQueue(self.queue.id));
        let request = RequestKind::CatalogBefore(deadline, delete);
        self.send(
            replication,
            Owner::Group(GroupId::CATALOG),
            request,
            move |this, _, _, response| {
                let is_done = matches!(response, ResponseKind::Catalog(Ok(_)));
                this.responder.send(Response(if is_done {
                    ResponseKind::Counts(counts)
                } else {
                    response
                }));
            },
        );
    }

    fn is_predicate_met(&self, replication: &ReplicationState) -> bool {
        self.predicate.is_none_or(|predicate| {
            replication.get_owner_node(&self.queue) == Some(replication.node_id)
                && self.queue.with_lock(|guard| guard.is_serving() && predicate(guard))
                    == Some(true)
        })
    }

    /// Sends `request` and continues with `on_response`, or starts again if it is to be retried
    /// later.
    fn send(
        self,
        replication: &ReplicationState,
        owner: Owner,
        request: RequestKind,
        on_response: impl FnOnce(Self, &Vhost, &ReplicationState, ResponseKind) + Send + Sync + 'static,
    ) {
        let callback = move |Response(response)| {
            self.resume(|this, vhost, replication| match response {
                ResponseKind::RetryLater => this.retry(vhost),
                response => on_response(this, vhost, replication, response),
            });
        };
        replication.send_action(Action::Submit(owner, Request(request), Responder::new(callback)));
    }

    fn retry(mut self, vhost: &Vhost) {
        self.retry_count += 1;
        if self.retry_count <= RETRIES_MAX {
            let due = vhost.context.settings.clock.now().after(RETRY_DELAY_MS);
            vhost
                .context
                .timers
                .schedule(due, || self.resume(|this, _, replication| this.begin(replication)));
        }
    }

    fn resume(self, work: impl FnOnce(Self, &Vhost, &ReplicationState)) {
        if let Some(vhost) = self.queue.vhost.upgrade()
            && let Some(replication) = &vhost.context.replication
        {
            work(self, &vhost, replication);
        }
    }
}
