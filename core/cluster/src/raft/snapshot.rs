//! Sends a snapshot of a group to a replica. Each chunk waits until the previous one is
//! acknowledged.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use openraft::raft::SnapshotResponse;
use openraft::{Snapshot, SnapshotMeta};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use trivium_broker::cluster::{GroupId, NodeId, SnapshotChunk, SnapshotReceiver};

use super::state_machine::{AppliedState, ReplicaState, StateMachine};
use super::{Replica, Types, Vote};
use crate::cluster::{NodeContext, wait_for_commit};
use crate::forwarder::DedupRecord;
use crate::membership::ClusterMembership;
use crate::net::{RpcRequest, RpcResponse};
use crate::run_disk_io;

/// A transfer with no step for this long is dropped, since it prevents disk space from being
/// reclaimed.
const TRANSFER_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub enum SnapshotStep {
    Begin,
    /// A chunk, with the catalog index that its contents depend on.
    Chunk(u64, SnapshotChunk),
    End(Vote, Box<SnapshotSummary>),
}

/// A group's state other than the broker's data.
#[derive(Serialize, Deserialize)]
pub struct SnapshotSummary {
    applied: AppliedState,
    dedup_records: BTreeMap<NodeId, DedupRecord>,
    /// Set only for the catalog.
    membership: Option<ClusterMembership>,
}

/// A complete snapshot, ready to be installed.
pub struct ReceivedSnapshot(SnapshotReceiver, Box<SnapshotSummary>);

/// The transfer that a replica is receiving: its id, the time of its last step, and the data so
/// far.
#[derive(Default)]
pub struct IncomingSnapshot(Mutex<Option<(u64, Instant, SnapshotReceiver)>>);

/// Sends a snapshot to `target`. Returns `None` if the transfer fails.
pub async fn send_snapshot(
    context: &Arc<NodeContext>,
    machine: &StateMachine,
    target: NodeId,
    vote: Vote,
) -> Option<SnapshotResponse<Types>> {
    let group = machine.group;
    if !context.view.borrow().is_reachable(target) {
        return None;
    }
    // A shard's transfer may be waiting for the catalog's, which therefore needs no permit.
    let _permit = if group == GroupId::CATALOG {
        None
    } else {
        Some(context.snapshot_permits.acquire().await)
    };
    let id = context.id ^ context.snapshot_transfer_count.fetch_add(1, Relaxed);
    let send_step =
        async |step| match context.call(target, RpcRequest::Snapshot(group, id, step)).await? {
            RpcResponse::Snapshot(response) => Some(response),
            _ => None,
        };
    send_step(SnapshotStep::Begin).await?;
    let state = machine.state.lock().await;
    let membership = (group == GroupId::CATALOG).then(|| context.membership.borrow().clone());
    let summary = SnapshotSummary {
        applied: state.applied.clone(),
        dedup_records: state.dedup_records.clone(),
        membership,
    };
    let mut sender = context
        .check_storage(run_disk_io(|| context.broker_handle.create_snapshot_sender(group)))?;
    drop(state);
    let catalog_index =
        if group == GroupId::CATALOG { 0 } else { context.started_catalog_index.load(SeqCst) };
    while let Some(chunk) = context.check_storage(run_disk_io(|| sender.next_chunk()))? {
        send_step(SnapshotStep::Chunk(catalog_index, chunk)).await?;
    }
    send_step(SnapshotStep::End(vote, summary.into())).await?
}

impl Replica {
    /// Returns `None` if `step` does not belong to the transfer that this replica is receiving.
    pub(super) async fn receive_snapshot_step(
        &self,
        context: &NodeContext,
        id: u64,
        step: SnapshotStep,
    ) -> Option<Option<SnapshotResponse<Types>>> {
        let take_receiver = || {
            self.incoming_snapshot
                .0
                .lock()
                .take_if(|(current, ..)| *current == id)
                .map(|transfer| transfer.2)
        };
        let store_receiver =
            |receiver| *self.incoming_snapshot.0.lock() = Some((id, Instant::now(), receiver));
        match step {
            SnapshotStep::Begin => {
                store_receiver(context.broker_handle.create_snapshot_receiver(self.group))
            }
            SnapshotStep::Chunk(catalog_index, chunk) => {
                context.wait_until_catalog_applied(catalog_index).await;
                if let Some(position) = context.broker_handle.store().get_backpressure_position() {
                    wait_for_commit(context.broker_handle.broker(), position.into()).await;
                }
                let mut receiver = take_receiver()?;
                receiver.add_chunk(chunk);
                store_receiver(receiver);
            }
            SnapshotStep::End(vote, summary) => {
                let AppliedState { last_log_id: last, raft_membership: membership } =
                    summary.applied.clone();
                let meta = SnapshotMeta { last_log_id: last, last_membership: membership };
                let snapshot =
                    Snapshot { meta, snapshot: Some(ReceivedSnapshot(take_receiver()?, summary)) };
                let response = self.raft.install_full_snapshot(vote, snapshot).await.ok()?;
                // The response tells the leader that the snapshot is durable.
                let commit_token = context.broker_handle.store().append().sync_position().into();
                wait_for_commit(context.broker_handle.broker(), commit_token).await;
                return Some(Some(response));
            }
        }
        Some(None)
    }
}

impl ReceivedSnapshot {
    pub(super) fn install(
        self,
        context: &NodeContext,
        group: GroupId,
        state: &mut ReplicaState,
    ) -> io::Result<()> {
        let SnapshotSummary { applied, dedup_records, membership } = *self.1;
        let store_metadata = || {
            state.replace(&context.broker_handle, group, applied, dedup_records);
            if let Some(membership) = membership {
                context.set_membership(membership);
            }
        };
        run_disk_io(|| self.0.install(store_metadata)).map_err(io::Error::other)
    }
}

impl IncomingSnapshot {
    pub fn drop_if_abandoned(&self) {
        let abandoned = self
            .0
            .lock()
            .take_if(|(_, last_step_at, _)| last_step_at.elapsed() > TRANSFER_IDLE_TIMEOUT);
        drop(abandoned);
    }
}
