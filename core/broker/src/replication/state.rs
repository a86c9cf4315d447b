//! A broker's replication state, and its requests to other nodes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};

use parking_lot::{Mutex, RwLock};

use super::conditional_delete::DeleteFences;
use super::consume::remote_consumer::{RemoteConsumerId, RemoteConsumers};
use super::lease::Lease;
use super::messages::{Request, RequestKind, Response, ResponseKind};
use super::pending::PendingRequests;
use super::raft_log::RaftLogStore;
use super::sessions::DueTaskWorkers;
use super::shard::Shard;
use super::status::ClusterAdmin;
use super::{Action, DriverHooks, GroupId, Job, NodeId, Owner, Responder};
use crate::context::BrokerContext;
use crate::model::commit_token::CommitToken;
use crate::model::ids::{Id, Incarnation};
use crate::queue::Queue;
use crate::queue::storage::entry::Seq;

type Service = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// This node's role for a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplicaRole {
    /// This node has the only copy of the queue.
    Local,
    /// This node serves the queue, and replicates its changes.
    Leader,
    /// This node has a replica or only the definition, and makes no change of its own.
    Follower,
    /// The queue is one consumer's proxy of another queue.
    Proxy,
}

pub(crate) struct ReplicationState {
    pub node_id: NodeId,
    pub pending_requests: Arc<PendingRequests>,
    pub(crate) context: Weak<BrokerContext>,
    pub hooks: OnceLock<DriverHooks>,
    pub service: OnceLock<Service>,
    /// This node's current incarnation; zero while it has none.
    pub(crate) incarnation: AtomicU32,
    /// The active incarnations of all nodes.
    pub(crate) incarnations: RwLock<BTreeMap<Incarnation, NodeId>>,
    /// Indexed by group. The catalog's element lists the queues that are in no shard.
    pub(super) shards: [Shard; GroupId::COUNT],
    pub raft_logs: [RaftLogStore; GroupId::COUNT],
    /// The proxy queues of this node's consumers.
    pub proxies: Mutex<BTreeMap<RemoteConsumerId, Arc<Queue>>>,
    pub(super) remote_consumers: RemoteConsumers,
    pub(super) due_task_workers: DueTaskWorkers,
    pub(super) lease: Lease,
    pub(super) delete_fences: DeleteFences,
    /// For a dead letter or delayed message that only some of its target queues have accepted, the
    /// other targets.
    pub remaining_targets: Mutex<BTreeMap<(Id, Seq), Vec<Id>>>,
    /// Cloned by each snapshot transfer in progress, whose blobs no queue refers to.
    pub(crate) snapshot_guards: Arc<()>,
    /// The catalog is being replaced by a snapshot, so deletions must not cascade.
    pub is_replacing_catalog: AtomicBool,
    /// The cluster driver's stored values, until it takes them.
    pub recovered_values: Mutex<BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl ReplicationState {
    pub fn new(
        node_id: NodeId,
        context: Weak<BrokerContext>,
        raft_logs: [RaftLogStore; GroupId::COUNT],
    ) -> Self {
        Self {
            node_id,
            context,
            raft_logs,
            pending_requests: Arc::default(),
            hooks: OnceLock::new(),
            service: OnceLock::new(),
            incarnation: 0.into(),
            incarnations: RwLock::default(),
            shards: Default::default(),
            proxies: Mutex::default(),
            remote_consumers: RemoteConsumers::default(),
            due_task_workers: DueTaskWorkers::default(),
            lease: Lease::default(),
            delete_fences: DeleteFences::default(),
            remaining_targets: Mutex::default(),
            snapshot_guards: Arc::default(),
            is_replacing_catalog: false.into(),
            recovered_values: Mutex::default(),
        }
    }

    pub fn incarnation(&self) -> Incarnation {
        Incarnation(self.incarnation.load(SeqCst))
    }

    /// Whether this node has an active incarnation, and so has caught up with the catalog.
    pub fn is_active(&self) -> bool {
        self.is_incarnation_active(self.incarnation())
    }

    pub fn is_incarnation_active(&self, incarnation: Incarnation) -> bool {
        self.incarnations.read().contains_key(&incarnation)
    }

    pub fn has_snapshot_in_progress(&self) -> bool {
        Arc::strong_count(&self.snapshot_guards) > 1
    }

    pub fn get_role(&self, queue: &Queue) -> ReplicaRole {
        match queue.is_durable() {
            true if self.is_leader(GroupId::from_queue_id(queue.id)) => ReplicaRole::Leader,
            false if queue.creator.incarnation() == self.incarnation() => ReplicaRole::Local,
            _ => ReplicaRole::Follower,
        }
    }

    /// Returns the owner of `queue`; `None` for a transient queue whose node's incarnation has
    /// ended.
    pub fn get_owner(&self, queue: &Queue) -> Option<Owner> {
        match queue.is_durable() {
            true => Some(Owner::Group(GroupId::from_queue_id(queue.id))),
            false => {
                self.incarnations.read().get(&queue.creator.incarnation()).copied().map(Owner::Node)
            }
        }
    }

    /// The node that currently serves `queue`.
    pub fn get_owner_node(&self, queue: &Queue) -> Option<NodeId> {
        match self.get_owner(queue)? {
            Owner::Group(group) => *self.shard(group).leader.read(),
            Owner::Node(node) => Some(node),
        }
    }

    pub(crate) fn is_leader(&self, group: GroupId) -> bool {
        self.shard(group).is_local_leader.load(Relaxed)
    }

    pub(crate) fn shard(&self, group: GroupId) -> &Shard {
        &self.shards[group.index()]
    }

    pub(super) fn get_context(&self) -> Option<Arc<BrokerContext>> {
        self.context.upgrade()
    }

    pub fn get_cluster_admin(&self) -> Option<Arc<dyn ClusterAdmin>> {
        self.hooks.get()?.cluster_admin.upgrade()
    }

    pub fn list_proxies(&self, queue: Id) -> Vec<Arc<Queue>> {
        let ids =
            RemoteConsumerId { queue, serial: 0 }..=RemoteConsumerId { queue, serial: u64::MAX };
        self.proxies.lock().range(ids).map(|(_, proxy)| proxy.clone()).collect()
    }

    pub fn send_action(&self, action: Action) {
        if let Some(hooks) = self.hooks.get() {
            (hooks.send_action)(action);
        }
    }

    /// Sends `request`. Its commit token is done once `on_response` has been called and has dropped
    /// its [`CompletionGuard`].
    pub(super) fn submit_request(
        &self,
        owner: Owner,
        request: RequestKind,
        on_response: impl FnOnce(ResponseKind, CompletionGuard) + Send + Sync + 'static,
    ) -> CommitToken {
        let request = Request(request);
        let (commit_token, completion_guard) = self.issue_commit_token(owner, &request);
        self.send_action(Action::Submit(
            owner,
            request,
            Responder::new(|Response(response)| on_response(response, completion_guard)),
        ));
        commit_token
    }

    /// Returns a commit token for `request`, which is done once the [`CompletionGuard`] is dropped.
    pub(super) fn issue_commit_token(
        &self,
        owner: Owner,
        request: &Request,
    ) -> (CommitToken, CompletionGuard) {
        let commit_token =
            self.pending_requests.issue_token(owner, request.estimate_bytes() as u64);
        (commit_token, CompletionGuard(self.pending_requests.clone(), commit_token))
    }

    /// Sends `request` and ignores the response.
    pub fn post_request(&self, owner: Owner, request: RequestKind) {
        self.send_action(Action::Submit(owner, Request(request), Responder::none()));
    }

    /// Runs `job` once `commit_token` is done, on the thread that completes it.
    pub fn run_when_done(&self, commit_token: CommitToken, job: Job) {
        self.pending_requests
            .wake_when_done(commit_token, &Waker::from(Arc::new(JobWaker(Some(job).into()))));
    }

    /// Runs `read`, which blocks on the disk, without blocking the thread's other tasks.
    pub fn run_disk_io<T>(&self, read: impl FnOnce() -> T) -> T {
        let Some(hooks) = self.hooks.get() else { return read() };
        let (mut read, mut result) = (Some(read), None);
        (hooks.run_disk_io)(&mut || result = read.take().map(|read| read()));
        result.expect("the hook calls its argument once")
    }
}

/// Completes a commit token when it is dropped.
pub(super) struct CompletionGuard(Arc<PendingRequests>, CommitToken);

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        self.0.complete_request(self.1);
    }
}

struct JobWaker(Mutex<Option<Job>>);

impl Wake for JobWaker {
    fn wake(self: Arc<Self>) {
        let job = self.0.lock().take();
        if let Some(job) = job {
            job();
        }
    }
}
