//! Leads a group, from election until leadership is lost or transferred.
//!
//! One entry is in flight at a time, with all batches and updates queued meanwhile. So the broker
//! prepares each request after all earlier entries are applied, and entries grow with the load.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, Fatal, RaftError};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use trivium_broker::cluster::{GroupId, NodeId};

use super::state_machine::{Proposal, ProposalCommand};
use super::{LogId, Payload, Replica, Types, Vote};
use crate::cluster::NodeContext;
use crate::encode;
use crate::forwarder::{BatchItem, RequestBatch};
use crate::net::RpcResponse;
use crate::view::LeaderClaim;

/// An entry takes no more batches once it is this large.
const ENTRY_BYTES_TARGET: usize = 2 << 20;

/// How long a successor has to take over before this node tries to lead again.
const LEADER_TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a leader whose disk is faulty waits for each of its last two entries.
const FAULTY_DISK_TIMEOUT: Duration = Duration::from_millis(200);

/// The delay before a leader retries after a failed write.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

type SubmittedBatch = (RequestBatch, oneshot::Sender<RpcResponse>);

/// Why an operation of a group's leader failed. The caller retries while this node is the leader.
#[derive(Debug, thiserror::Error)]
pub(super) enum LeaderError {
    #[error("cannot write a log entry: {0}")]
    Write(Box<RaftError<Types, ClientWriteError<Types>>>),
    #[error("cannot change the group's membership: {0}")]
    ChangeMembership(Box<RaftError<Types, ClientWriteError<Types>>>),
    #[error("cannot transfer leadership to node {0}: {1}")]
    Transfer(NodeId, Box<Fatal<Types>>),
    #[error("the last applied entry is not from the leader that wrote entry {0}")]
    Superseded(LogId),
    #[error("cannot read the replica's pages")]
    Storage,
    #[error("the replica has no applied entry")]
    NoAppliedEntry,
    #[error("reconciliation ended without a successor: {0}")]
    NoSuccessor(#[from] oneshot::error::RecvError),
}

pub async fn run_leader_loop(
    context: Arc<NodeContext>,
    replica: Arc<Replica>,
    mut batches: mpsc::UnboundedReceiver<SubmittedBatch>,
) {
    loop {
        let reject_batches = async { while batches.recv().await.is_some() {} };
        let vote = tokio::select! {
            biased;
            vote = replica.wait_for_leadership(&context, |vote| vote.is_some()) => vote,
            () = reject_batches => return,
        };
        tokio::select! {
            biased;
            _ = replica.wait_for_leadership(&context, |current| current != vote) => {}
            result = replica.lead(&context, &mut batches) => {
                if let Err(error) = result {
                    tracing::debug!(group = replica.group.index(), "stepping down: {error}");
                }
                sleep(RETRY_INTERVAL).await;
            }
        }
        replica.state.lock().await.step_down(&context, replica.group);
    }
}

impl Replica {
    /// Waits until `predicate` accepts this node's leadership: its vote if it leads and reaches a
    /// quorum, otherwise `None`.
    async fn wait_for_leadership(
        &self,
        context: &NodeContext,
        predicate: impl Fn(Option<Vote>) -> bool,
    ) -> Option<Vote> {
        let (mut metrics, mut view) = (self.raft.server_metrics(), context.view.subscribe());
        loop {
            let current = metrics.borrow_watched().clone();
            let voters = current.membership_config.voter_ids();
            let is_leader =
                current.state.is_leader() && view.borrow_and_update().has_quorum(voters);
            let leadership = is_leader.then_some(current.vote);
            if predicate(leadership) {
                return leadership;
            }
            tokio::select! {
                biased;
                Ok(()) = metrics.changed() => {}
                _ = view.changed() => {}
            }
        }
    }

    async fn lead(
        &self,
        context: &Arc<NodeContext>,
        batches: &mut mpsc::UnboundedReceiver<SubmittedBatch>,
    ) -> Result<(), LeaderError> {
        let leader_epoch = self.become_leader(context).await?;
        let (successor_sender, successor_receiver) = oneshot::channel();
        let reconcile_task = async {
            let successor = self.reconcile(context).await;
            let _ = successor_sender.send(successor);
            self.wait_until_disk_stalls(context).await;
            successor
        };
        let successor = tokio::select! {
            biased;
            successor = self.propose_until_transfer(context, leader_epoch, batches, successor_receiver) => successor?,
            successor = reconcile_task => successor,
            never = self.detect_failed_nodes(context) => match never {},
        };
        let step_down = async {
            self.state.lock().await.step_down(context, self.group);
            // Without this entry, the latest acknowledgements would be lost and their messages
            // redelivered.
            self.propose(context, leader_epoch, Vec::new()).await
        };
        tokio::select! {
            biased;
            result = step_down => result?,
            () = self.wait_until_disk_stalls(context) => {}
        }
        self.raft
            .trigger()
            .transfer_leader(successor)
            .await
            .map_err(|error| LeaderError::Transfer(successor, error.into()))?;
        sleep(LEADER_TRANSFER_TIMEOUT).await;
        Ok(())
    }

    /// Ends the wait for an entry that a faulty disk may never complete.
    async fn wait_until_disk_stalls(&self, context: &NodeContext) {
        context.wait_for_view(|view| !view.is_healthy(context.id)).await;
        sleep(FAULTY_DISK_TIMEOUT).await;
    }

    /// Writes an empty entry and starts leading. Once that is applied, so is every entry that
    /// earlier leaders committed.
    async fn become_leader(&self, context: &NodeContext) -> Result<LogId, LeaderError> {
        let leader_epoch = self.write_proposal(Proposal::default()).await?;
        let mut state = self.state.lock().await;
        if state.applied.last_log_id.is_none_or(|last| last.leader_id != leader_epoch.leader_id) {
            return Err(LeaderError::Superseded(leader_epoch));
        }
        let result = context.broker_handle.apply_deferred_updates(self.group);
        context.check_storage(result).ok_or(LeaderError::Storage)?;
        state.leader_epoch = Some(leader_epoch);
        context.broker_handle.become_leader(self.group);
        let claim = LeaderClaim { leader_epoch: leader_epoch.index, lags: self.get_voter_lags() };
        context.update_status(|status| drop(status.leader_claims.insert(self.group, claim)));
        tracing::debug!(group = self.group.index(), "leading");
        Ok(leader_epoch)
    }

    /// Proposes batches and updates until a successor is chosen, and returns the successor.
    async fn propose_until_transfer(
        &self,
        context: &NodeContext,
        leader_epoch: LogId,
        batches: &mut mpsc::UnboundedReceiver<SubmittedBatch>,
        successor_receiver: oneshot::Receiver<NodeId>,
    ) -> Result<NodeId, LeaderError> {
        let mut successor_receiver = pin!(successor_receiver);
        loop {
            let mut next = tokio::select! {
                biased;
                successor = &mut successor_receiver => return Ok(successor?),
                submitted = batches.recv() => submitted,
                () = self.has_updates.notified() => None,
            };
            let (mut submitted_batches, mut bytes) = (Vec::new(), 0);
            while let Some(submitted) = next.take() {
                bytes += submitted.0.items.iter().map(BatchItem::estimate_bytes).sum::<usize>();
                submitted_batches.push(submitted);
                next = (bytes < ENTRY_BYTES_TARGET).then(|| batches.try_recv().ok()).flatten();
            }
            self.propose(context, leader_epoch, submitted_batches).await?;
        }
    }

    /// Writes one entry with the broker's updates and `submitted`, and responds to each batch once
    /// it is applied.
    async fn propose(
        &self,
        context: &NodeContext,
        leader_epoch: LogId,
        submitted: Vec<SubmittedBatch>,
    ) -> Result<(), LeaderError> {
        let is_shard = self.group != GroupId::CATALOG;
        context
            .wait_until_catalog_applied(
                submitted
                    .iter()
                    .map(|submitted_batch| submitted_batch.0.catalog_index)
                    .max()
                    .unwrap_or(0),
            )
            .await;
        let mut proposal = Proposal { leader_epoch: leader_epoch.index, ..Proposal::default() };
        let (state, mut pending_responses) = (self.state.lock().await, Vec::new());
        let mut entry_builder = context.broker_handle.begin_entry();
        for (RequestBatch { origin, serial, items, .. }, response_sender) in submitted {
            if !state.is_duplicate(origin, serial) {
                let prepare_item = |item| match item {
                    BatchItem::Broker(request) => {
                        ProposalCommand::Broker(entry_builder.prepare_command(request))
                    }
                    BatchItem::Membership(membership_command) => {
                        ProposalCommand::Membership(membership_command)
                    }
                };
                proposal.batches.push((
                    origin,
                    serial,
                    items.into_iter().map(prepare_item).collect(),
                ));
            }
            pending_responses.push((origin, serial, response_sender));
        }
        drop(state);
        proposal.updates = context.broker_handle.take_updates(self.group);
        proposal.catalog_index =
            if is_shard { context.started_catalog_index.load(SeqCst) } else { 0 };
        if !proposal.updates.is_empty() || !proposal.batches.is_empty() {
            self.write_proposal(proposal).await?;
        }
        let state = self.state.lock().await;
        for (origin, serial, response_sender) in pending_responses {
            if let Some(dedup_record) =
                state.dedup_records.get(&origin).filter(|record| record.serial == serial)
            {
                let _ = response_sender.send(RpcResponse::Submit(
                    dedup_record.responses.clone(),
                    state.applied.last_log_id.ok_or(LeaderError::NoAppliedEntry)?.index,
                ));
            }
        }
        Ok(())
    }

    pub(super) async fn write_proposal(&self, proposal: Proposal) -> Result<LogId, LeaderError> {
        let payload = Payload(encode(&proposal).into());
        drop(proposal);
        let result = self.raft.client_write(payload).await;
        Ok(result.map_err(|error| LeaderError::Write(error.into()))?.log_id)
    }
}
