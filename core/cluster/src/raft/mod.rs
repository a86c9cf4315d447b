//! One group's replica on one node: an openraft instance that stores its entries in the node's log
//! and applies them to the broker.

mod leader;
mod log;
mod network;
mod reconcile;
mod snapshot;
pub mod state_machine;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use openraft::storage::RaftLogStorage;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::vote::RaftLeaderId;
use openraft::{Config, EmptyNode, Membership, SnapshotPolicy, TokioRuntime};
use openraft_rt::deterministic_rng::DeterministicRng;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use trivium_broker::cluster::{GroupId, NodeId};

use crate::bootstrap::StoredValues;
use crate::cluster::NodeContext;
use crate::encode;
use crate::forwarder::RequestBatch;
use crate::net::{RpcRequest, RpcResponse};
use log::{HardState, RaftLog};
pub use snapshot::SnapshotStep;
use state_machine::{AppliedState, ReplicaState, StateMachine};

openraft::declare_raft_types!(pub Types: D = Payload, R = (), Node = EmptyNode, AsyncRuntime = Runtime);

/// Election timeouts come from a seeded generator, so that a simulation is reproducible.
type Runtime = DeterministicRng<TokioRuntime>;

type Raft = openraft::Raft<Types, StateMachine>;
type Entry = EntryOf<Types>;
type LogId = LogIdOf<Types>;
type Vote = VoteOf<Types>;

/// A follower waits for the leader's lease, which is the longest election timeout, and then for its
/// own timeout. So a failed leader is replaced within 1.8 s, or 2.7 s after a split vote.
const HEARTBEAT_MS: u64 = 250;
const ELECTION_TIMEOUT_MS: (u64, u64) = (600, 900);

/// An encoded [`state_machine::Proposal`], which is sent and stored unchanged.
#[derive(Clone, Serialize, Deserialize)]
pub struct Payload(Bytes);

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// A payload contains messages and user records, which must not be logged.
impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub struct Replica {
    pub group: GroupId,
    raft: Raft,
    log: RaftLog,
    state: Arc<Mutex<ReplicaState>>,
    batch_sender: mpsc::UnboundedSender<(RequestBatch, oneshot::Sender<RpcResponse>)>,
    /// Notified when the broker has updates to propose.
    pub has_updates: Notify,
    incoming_snapshot: snapshot::IncomingSnapshot,
    stopping: CancellationToken,
}

/// Builds the records of a group whose only voter has applied and purged the log up to `index`. The
/// broker's existing data thus becomes the group's state, and every other node starts from a
/// snapshot.
pub fn build_bootstrap_records(
    group: GroupId,
    bootstrap_node: NodeId,
    index: u64,
) -> [(Vec<u8>, Vec<u8>); 2] {
    let leader = <Types as openraft::RaftTypeConfig>::LeaderId::new(1, bootstrap_node);
    let last = Some(LogId::new(leader.to_committed(), index));
    let voters = Membership::new_with_defaults(vec![[bootstrap_node].into()], []);
    let applied = AppliedState {
        last_log_id: last,
        raft_membership: StoredMembershipOf::<Types>::new(last, voters),
    };
    let hard_state = HardState {
        vote: Some(Vote::new_committed(1, bootstrap_node)),
        purged: last,
        min_electable_log_id: None,
    };
    [
        (HardState::build_key(group), encode(&hard_state)),
        (AppliedState::build_key(group), encode(&applied)),
    ]
}

impl Replica {
    /// Starts a replica from the node's `stored_values`, which may be empty.
    pub async fn start(
        context: &Arc<NodeContext>,
        group: GroupId,
        stored_values: &StoredValues,
    ) -> io::Result<Arc<Self>> {
        let config = Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_TIMEOUT_MS.0,
            election_timeout_max: ELECTION_TIMEOUT_MS.1,
            enable_pre_vote: Some(true),
            // A node that has just started should first catch up with the catalog.
            enable_leader_restore: Some(context.membership.borrow().nodes.len() == 1),
            // A node may drop a replica just as it is reassigned. `min_electable_log_id` keeps that
            // safe.
            allow_log_reversion: Some(true),
            broadcast_submitted_on_append: Some(true),
            backoff: Some("20ms 50ms 100ms ...200ms".into()),
            // Entry sizes vary too much to trim the log by entry count.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX,
            ..Config::default()
        };
        let config = Arc::new(config.validate().map_err(io::Error::other)?);
        let log = RaftLog::open(context, group, stored_values)?;
        let machine = StateMachine::open(context, group, stored_values)?;
        let (state, network) =
            (machine.state.clone(), network::RaftNetwork::new(context, &machine, &log));
        let raft = Raft::new(context.id, config, network, log.clone(), machine);
        let seed = context.id ^ (context.identity.boot_number << 8 | group.index() as u64);
        let raft = Runtime::scope(seed, raft).await.map_err(io::Error::other)?;
        let (batch_sender, batch_receiver) = mpsc::unbounded_channel();
        let (has_updates, incoming_snapshot, stopping) = Default::default();
        let replica = Arc::new(Self {
            group,
            raft,
            log,
            state,
            batch_sender,
            has_updates,
            incoming_snapshot,
            stopping,
        });
        let leader_task = leader::run_leader_loop(context.clone(), replica.clone(), batch_receiver);
        let leader_task = replica.stopping.clone().run_until_cancelled_owned(leader_task);
        context.spawn(async { _ = leader_task.await });
        Ok(replica)
    }

    /// Whether the node has stored state for `group`.
    pub fn is_stored(group: GroupId, stored_values: &StoredValues) -> bool {
        stored_values.0.contains_key(&HardState::build_key(group))
    }

    /// Stops the replica, and keeps its stored data.
    pub async fn stop(&self, context: &NodeContext) {
        self.stopping.cancel();
        let _ = self.raft.shutdown().await;
        let mut state = self.state.lock().await;
        state.step_down(context, self.group);
        state.is_stopped = true;
    }

    /// Stops the replica and deletes its data, except for the hard state, which is added to
    /// `stored_values`.
    pub async fn erase(
        &self,
        context: &NodeContext,
        stored_values: &mut StoredValues,
    ) -> io::Result<()> {
        self.stop(context).await;
        let last = self.log.clone().get_log_state().await?.last_log_id;
        let mut state = self.state.lock().await;
        let erase_state = || {
            self.log.erase(last);
            stored_values.0.extend([self.log.to_record()]);
            state.erase(&context.broker_handle, self.group);
        };
        crate::run_disk_io(|| {
            context.broker_handle.create_snapshot_receiver(self.group).install(erase_state)
        })
        .map_err(io::Error::other)
    }

    /// Returns the fatal error that has stopped the replica, if any.
    pub async fn check_failure(&self) -> Option<String> {
        // Only a call detects a panicked task. A timeout means that the task is busy.
        let probe = timeout(Duration::from_millis(HEARTBEAT_MS), self.raft.is_initialized());
        probe.await.ok()?.err().map(|fatal| format!("a replica has failed: {fatal}"))
    }

    /// Drops an abandoned snapshot transfer, and trims the log.
    pub async fn run_maintenance(&self, context: &NodeContext) {
        self.incoming_snapshot.drop_if_abandoned();
        self.trim_log(context).await;
    }
}

impl NodeContext {
    pub fn find_replica(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.replicas.read().get(&group).cloned()
    }

    /// Returns `None` if this node has no replica that can handle `call`.
    pub async fn handle_replica_call(&self, call: RpcRequest) -> Option<RpcResponse> {
        let find_raft = |group| self.find_replica(group).map(|replica| replica.raft.clone());
        let find_voter = |group, request: &_| {
            self.find_replica(group)
                .filter(|replica| replica.log.may_elect(request))
                .map(|replica| replica.raft.clone())
        };
        Some(match call {
            RpcRequest::Append(group, request) => {
                let replica = self.find_replica(group)?;
                if !request.entries.is_empty() {
                    replica.wait_for_apply_capacity().await;
                }
                RpcResponse::Append(
                    replica.raft.append_entries(request).await.ok()?.map_err(Into::into),
                )
            }
            RpcRequest::Vote(group, request) => {
                RpcResponse::Vote(find_voter(group, &request)?.vote(request).await.ok()?)
            }
            RpcRequest::PreVote(group, request) => {
                RpcResponse::Vote(find_voter(group, &request)?.pre_vote(request).await.ok()?)
            }
            RpcRequest::TransferLeader(group, request) => RpcResponse::TransferLeader(
                find_raft(group)?.handle_transfer_leader(request).await.ok()?,
            ),
            RpcRequest::Snapshot(group, id, step) => RpcResponse::Snapshot(
                self.find_replica(group)?.receive_snapshot_step(self, id, step).await?,
            ),
            RpcRequest::Submit(group, batch) => {
                let (sender, receiver) = oneshot::channel();
                self.find_replica(group?)?.batch_sender.send((batch, sender)).ok()?;
                receiver.await.ok()?
            }
            RpcRequest::Query(_) | RpcRequest::Unknown => return None,
        })
    }
}
