//! A group's state machine: the broker, and the applied log position.
//!
//! An entry's effects and its applied marker are one write to the node's log, after the entry
//! itself. So nothing here waits for a sync, and the two are consistent after a crash.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::sleep;
use trivium_broker::cluster::{Command, GroupId, LeaderUpdate, NodeId, ReplicaHandle, Response};

use super::snapshot::ReceivedSnapshot;
use super::{Entry, LogId, Types};
use crate::bootstrap::StoredValues;
use crate::cluster::NodeContext;
use crate::forwarder::DedupRecord;
use crate::membership::MembershipCommand;
use crate::{decode, encode};

/// The retry interval while the disk is full.
const DISK_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The payload of one Raft entry.
#[derive(Default, Serialize, Deserialize)]
pub struct Proposal {
    /// A shard's entry may refer to the catalog's declarations up to this index.
    pub catalog_index: u64,
    /// The index of the first entry of the proposer's leadership.
    pub leader_epoch: u64,
    pub updates: Vec<LeaderUpdate>,
    /// Each batch's origin, serial and commands.
    pub batches: Vec<(NodeId, (u64, u64), Vec<ProposalCommand>)>,
    /// The commands that the catalog's leader generated itself.
    pub membership_commands: Vec<MembershipCommand>,
}

#[derive(Serialize, Deserialize)]
pub enum ProposalCommand {
    Broker(Command),
    Membership(MembershipCommand),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AppliedState {
    pub last_log_id: Option<LogId>,
    pub raft_membership: StoredMembershipOf<Types>,
}

impl AppliedState {
    pub fn build_key(group: GroupId) -> Vec<u8> {
        vec![b'a', group.into()]
    }
}

fn build_dedup_key(group: GroupId, node: NodeId) -> Vec<u8> {
    [&[b'b', group.into()][..], &node.to_be_bytes()].concat()
}

/// Locked while an entry is applied, and while the broker's state is copied or replaced.
pub struct ReplicaState {
    pub applied: AppliedState,
    pub dedup_records: BTreeMap<NodeId, DedupRecord>,
    /// The first entry of this node's leadership, if the broker leads the group.
    pub leader_epoch: Option<LogId>,
    /// Openraft's worker may outlive its group, and must then change nothing.
    pub is_stopped: bool,
}

impl ReplicaState {
    pub fn step_down(&mut self, context: &NodeContext, group: GroupId) {
        if self.leader_epoch.take().is_some() {
            context.update_status(|status| drop(status.leader_claims.remove(&group)));
            context.broker_handle.step_down(group);
        }
    }

    /// Replaces the applied state and the deduplication records, in memory and in the store.
    pub fn replace(
        &mut self,
        broker_handle: &ReplicaHandle,
        group: GroupId,
        applied: AppliedState,
        dedup_records: BTreeMap<NodeId, DedupRecord>,
    ) {
        self.erase(broker_handle, group);
        broker_handle.put_value(&AppliedState::build_key(group), Some(&encode(&applied)));
        for (&origin, dedup_record) in &dedup_records {
            broker_handle.put_value(&build_dedup_key(group, origin), Some(&encode(dedup_record)));
        }
        (self.applied, self.dedup_records) = (applied, dedup_records);
    }

    pub fn erase(&mut self, broker_handle: &ReplicaHandle, group: GroupId) {
        broker_handle.put_value(&AppliedState::build_key(group), None);
        for origin in std::mem::take(&mut self.dedup_records).into_keys() {
            broker_handle.put_value(&build_dedup_key(group, origin), None);
        }
    }

    pub fn is_duplicate(&self, origin: NodeId, serial: (u64, u64)) -> bool {
        self.dedup_records.get(&origin).is_some_and(|dedup_record| serial <= dedup_record.serial)
    }
}

#[derive(Clone)]
pub struct StateMachine {
    context: Arc<NodeContext>,
    pub group: GroupId,
    pub state: Arc<Mutex<ReplicaState>>,
}

impl StateMachine {
    pub fn open(
        context: &Arc<NodeContext>,
        group: GroupId,
        stored_values: &StoredValues,
    ) -> io::Result<Self> {
        let applied: AppliedState =
            stored_values.get(&AppliedState::build_key(group))?.unwrap_or_default();
        let stored =
            stored_values.0.range(build_dedup_key(group, 0)..=build_dedup_key(group, NodeId::MAX));
        let parse_origin = |key: &[u8]| key.last_chunk().copied().map_or(0, NodeId::from_be_bytes);
        let dedup_records = stored.map(|(key, value)| Ok((parse_origin(key), decode(value)?)));
        let state = ReplicaState {
            dedup_records: dedup_records.collect::<io::Result<_>>()?,
            applied,
            leader_epoch: None,
            is_stopped: false,
        };
        let machine = Self { context: context.clone(), group, state: Arc::new(state.into()) };
        if let Ok(state) = machine.state.try_lock() {
            machine.publish_catalog_index(&state);
        }
        Ok(machine)
    }

    async fn apply_entry(&self, Entry { log_id, payload }: Entry) -> io::Result<()> {
        let (context, broker_handle) = (&self.context, &self.context.broker_handle);
        let proposal = match &payload {
            EntryPayload::Normal(payload) => decode(&payload.0)?,
            _ => Proposal::default(),
        };
        context.wait_until_catalog_applied(proposal.catalog_index).await;
        let mut state = self.lock_for_update().await?;
        if state.leader_epoch.is_some_and(|leader_epoch| leader_epoch.leader_id != log_id.leader_id)
        {
            state.step_down(context, self.group);
        }
        // A leader has already applied its own updates.
        if state.leader_epoch.is_none_or(|leader_epoch| leader_epoch.index != proposal.leader_epoch)
        {
            for update in &proposal.updates {
                self.apply_update(update).await?;
            }
        }
        self.mark_catalog_entry_started(log_id);
        let atomic_guard = broker_handle.store().begin_atomic_write();
        self.apply_proposal(&mut state, log_id.index, proposal);
        state.applied.last_log_id = Some(log_id);
        if let EntryPayload::Membership(membership) = payload {
            state.applied.raft_membership =
                StoredMembershipOf::<Types>::new(Some(log_id), membership);
        }
        broker_handle
            .put_value(&AppliedState::build_key(self.group), Some(&encode(&state.applied)));
        drop(atomic_guard);
        self.publish_catalog_index(&state);
        Ok(())
    }

    async fn lock_for_update(&self) -> io::Result<MutexGuard<'_, ReplicaState>> {
        Some(self.state.lock().await)
            .filter(|state| !state.is_stopped)
            .ok_or(io::ErrorKind::Interrupted.into())
    }

    async fn apply_update(&self, update: &LeaderUpdate) -> io::Result<()> {
        loop {
            match self.context.broker_handle.apply_update(update) {
                Err(error) if error.is_transient() => sleep(DISK_RETRY_INTERVAL).await,
                result => return result.map_err(io::Error::other),
            }
        }
    }

    fn apply_proposal(&self, state: &mut ReplicaState, index: u64, proposal: Proposal) {
        let (context, mut command_index) = (&self.context, 0);
        proposal.membership_commands.into_iter().for_each(|membership_command| {
            drop(context.apply_membership_command(membership_command))
        });
        for (origin, serial, commands) in proposal.batches {
            if state.is_duplicate(origin, serial) {
                continue;
            }
            let apply_command = |proposal_command| {
                command_index += 1;
                match proposal_command {
                    ProposalCommand::Broker(command) => {
                        context.broker_handle.apply_command(command, (index, command_index))
                    }
                    ProposalCommand::Membership(membership_command) => {
                        context.apply_membership_command(membership_command).map_or_else(
                            |reason| Response::from_rejection(&reason),
                            |()| Response::DONE,
                        )
                    }
                }
            };
            let dedup_record = DedupRecord {
                serial,
                responses: commands.into_iter().map(apply_command).collect(),
            };
            context
                .broker_handle
                .put_value(&build_dedup_key(self.group, origin), Some(&encode(&dedup_record)));
            state.dedup_records.insert(origin, dedup_record);
        }
    }

    fn mark_catalog_entry_started(&self, log_id: LogId) {
        if self.group == GroupId::CATALOG {
            self.context.started_catalog_index.store(log_id.index, SeqCst);
        }
    }

    fn publish_catalog_index(&self, state: &ReplicaState) {
        if let (GroupId::CATALOG, Some(last)) = (self.group, state.applied.last_log_id) {
            self.mark_catalog_entry_started(last);
            self.context.catalog_index.send_replace(last.index);
        }
    }

    /// The broker's state is its own snapshot, so a snapshot is only a log position until it is
    /// sent.
    async fn get_snapshot_position(&self) -> SnapshotOf<Types, Option<ReceivedSnapshot>> {
        let AppliedState { last_log_id: last, raft_membership: membership } =
            self.state.lock().await.applied.clone();
        let meta = SnapshotMeta { last_log_id: last, last_membership: membership };
        Snapshot { meta, snapshot: None }
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Option<ReceivedSnapshot>;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let AppliedState { last_log_id: last, raft_membership: membership } =
            self.state.lock().await.applied.clone();
        Ok((last, membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            tokio::select! {
                biased;
                result = self.apply_entry(entry) => result?,
                () = self.context.stopping.cancelled() => return Err(io::ErrorKind::Interrupted.into()),
            }
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        received: Option<ReceivedSnapshot>,
    ) -> io::Result<()> {
        let received = received.ok_or_else(|| io::Error::other("a snapshot has no contents"))?;
        let mut state = self.lock_for_update().await?;
        state.step_down(&self.context, self.group);
        if let Some(last_log_id) = meta.last_log_id {
            self.mark_catalog_entry_started(last_log_id);
        }
        received.install(&self.context, self.group, &mut state)?;
        self.publish_catalog_index(&state);
        Ok(())
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<Types, Option<ReceivedSnapshot>>>> {
        Ok(Some(self.get_snapshot_position().await)
            .filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Option<ReceivedSnapshot>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Option<ReceivedSnapshot>>> {
        Ok(self.get_snapshot_position().await)
    }
}
