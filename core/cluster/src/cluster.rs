//! One node of a running cluster: startup, the state that its tasks share, and shutdown.

use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use trivium_broker::admin::ClusterAdmin;
use trivium_broker::cluster::{
    Action, DriverHooks, GroupId, Incarnation, NodeId, Owner, ReplicaHandle,
};
use trivium_broker::{Broker, CommitToken, store};

use crate::bootstrap::{IDENTITY_KEY, Identity, MEMBERSHIP_KEY, StoredValues};
use crate::forwarder::{BatchItem, Forwarders};
use crate::membership::{ClusterMembership, MembershipCommand};
use crate::net::{self, Peers};
use crate::raft::Replica;
use crate::status::AdminHandle;
use crate::view::{ClusterView, PeerStatus};
use crate::{Error, NodeInfo, Transport, disk_health, encode, supervisor};

/// The maximum snapshots that a node sends concurrently. More would only delay heartbeats.
const SNAPSHOT_TRANSFERS_MAX: usize = 2;

/// The timeout for each shutdown step: completing the last requests, and transferring leadership.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// A node's tasks. [Stop](Cluster::stop) it before its broker's workers.
pub struct Cluster {
    context: Arc<NodeContext>,
    _admin: Arc<dyn ClusterAdmin>,
}

/// The state shared by a node's tasks. Lock order: `own_status`, then `view`; no other watch is
/// held while another is read.
pub struct NodeContext {
    pub broker_handle: ReplicaHandle,
    pub id: NodeId,
    pub identity: Identity,
    pub transport: Arc<dyn Transport>,
    pub membership: watch::Sender<ClusterMembership>,
    /// The index up to which this node has applied the catalog. `peer_catalog_indexes` has that of
    /// each connected peer.
    pub catalog_index: watch::Sender<u64>,
    pub peer_catalog_indexes: watch::Sender<BTreeMap<NodeId, u64>>,
    /// The index of the catalog entry that is being applied, or was applied last. The broker may
    /// already have its declarations, so a node that is sent the broker's queues must apply it
    /// first.
    pub started_catalog_index: AtomicU64,
    pub own_status: watch::Sender<PeerStatus>,
    pub view: watch::Sender<ClusterView>,
    pub incarnation: watch::Sender<Option<Incarnation>>,
    pub isolated: watch::Sender<bool>,
    pub replicas: RwLock<BTreeMap<GroupId, Arc<Replica>>>,
    pub peers: Peers,
    pub forwarders: Forwarders,
    pub snapshot_permits: Semaphore,
    pub snapshot_transfer_count: AtomicU64,
    pub on_failure: Box<dyn Fn(String) + Send + Sync>,
    /// Cancelled when this node begins to stop and transfers its leaderships.
    pub shutdown_started: CancellationToken,
    /// Ends the node's tasks, and the waits of openraft's.
    pub stopping: CancellationToken,
    tasks: TaskTracker,
    runtime: Handle,
    /// Held by all that refers to the broker or the transport, including openraft's tasks. As the last
    /// field, it is dropped after those references.
    pub resource_token: TaskTrackerToken,
}

impl Cluster {
    /// Starts a node's tasks on the current runtime. The broker's workers must be running.
    /// `on_failure` is called on a fatal error, and should stop the node.
    ///
    /// The future is boxed so that openraft is compiled in this crate, and not again in each caller.
    pub fn start(
        broker_handle: ReplicaHandle,
        node_info: NodeInfo,
        transport: Arc<dyn Transport>,
        on_failure: Box<dyn Fn(String) + Send + Sync>,
    ) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(Self::start_tasks(broker_handle, node_info, transport, on_failure))
    }

    async fn start_tasks(
        broker_handle: ReplicaHandle,
        node_info: NodeInfo,
        transport: Arc<dyn Transport>,
        on_failure: Box<dyn Fn(String) + Send + Sync>,
    ) -> Result<Self, Error> {
        let stored_values = StoredValues(broker_handle.take_recovered());
        let mut identity: Identity = stored_values.get_required(IDENTITY_KEY)?;
        if identity.name != node_info.name {
            return Err(Error::NameMismatch(identity.name));
        }
        // Batch serials restart at each boot, so every boot needs a unique number.
        identity.boot_number += 1;
        wait_for_commit(
            broker_handle.broker(),
            broker_handle.put_value(IDENTITY_KEY, Some(&encode(&identity))),
        )
        .await;
        let membership: ClusterMembership = stored_values.get_required(MEMBERSHIP_KEY)?;
        broker_handle.set_incarnations(membership.get_incarnations());
        broker_handle.set_block_reasons(true, false);
        let context =
            Arc::new(NodeContext::new(broker_handle, identity, membership, transport, on_failure));
        context.update_view(|view| drop(view.statuses.insert(context.id, PeerStatus::default())));

        let admin: Arc<dyn ClusterAdmin> = Arc::new(AdminHandle(context.clone()));
        let (sender, actions) = mpsc::unbounded_channel();
        context.broker_handle.connect(DriverHooks {
            send_action: Box::new(move |action| drop(sender.send(action))),
            run_disk_io: |operation| crate::run_disk_io(operation),
            cluster_admin: Arc::downgrade(&admin),
        });
        context.broker_handle.clear_out_of_service();
        for group in GroupId::iter_all()
            .filter(|&group| group == GroupId::CATALOG || Replica::is_stored(group, &stored_values))
        {
            let replica = Replica::start(&context, group, &stored_values).await?;
            context.replicas.write().insert(group, replica);
        }
        context.spawn(context.clone().run_actions(actions));
        context.spawn(net::listen(context.clone()));
        context.spawn(supervisor::run_maintenance(context.clone()));
        context.spawn(disk_health::monitor_disk(context.clone()));
        context.spawn(supervisor::monitor_quorum(context.clone()));
        let (node_context, incarnation_task) =
            (context.clone(), supervisor::maintain_incarnation(context.clone(), node_info));
        context.spawn(async move {
            _ = node_context.shutdown_started.run_until_cancelled(incarnation_task).await
        });
        let (node_context, reconcile_task) =
            (context.clone(), supervisor::reconcile_replicas(context.clone()));
        context.spawn(async move {
            reconcile_task
                .await
                .unwrap_or_else(|error| (node_context.on_failure)(error.to_string()))
        });
        Ok(Self { context, _admin: admin })
    }

    /// Waits until the node has a quorum, has caught up with the catalog, and serves clients.
    pub fn wait_until_ready(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut isolated = self.context.isolated.subscribe();
        async move { _ = isolated.wait_for(|is_isolated| !is_isolated).await }
    }

    /// Ends the node's incarnation, transfers its leaderships if possible, and stops. All clients
    /// must have been closed. On return, no task refers to the broker or the transport.
    pub fn stop(self) -> BoxFuture<'static, ()> {
        let resource_holders = self.context.resource_token.task_tracker().clone();
        Box::pin(async move {
            self.stop_tasks().await;
            resource_holders.close();
            resource_holders.wait().await;
        })
    }

    async fn stop_tasks(self) {
        let (context, mut isolated) = (&self.context, self.context.isolated.subscribe());
        let shutdown = async {
            let _ = timeout(SHUTDOWN_TIMEOUT, context.end_incarnation()).await;
            let _ = timeout(SHUTDOWN_TIMEOUT, context.wait_for_leader_transfer()).await;
        };
        tokio::select! {
            biased;
            _ = isolated.wait_for(|is_isolated| *is_isolated) => {}
            () = shutdown => {}
        }
        context.stopping.cancel();
        context.tasks.close();
        context.tasks.wait().await;
        let replicas = std::mem::take(&mut *context.replicas.write());
        for replica in replicas.into_values() {
            replica.stop(context).await;
        }
    }
}

impl Drop for Cluster {
    /// The replicas and the context form a reference cycle, which would keep the data directory
    /// open.
    fn drop(&mut self) {
        self.context.stopping.cancel();
        self.context.replicas.write().clear();
    }
}

impl NodeContext {
    fn new(
        broker_handle: ReplicaHandle,
        identity: Identity,
        membership: ClusterMembership,
        transport: Arc<dyn Transport>,
        on_failure: Box<dyn Fn(String) + Send + Sync>,
    ) -> Self {
        Self {
            id: broker_handle.id(),
            snapshot_transfer_count: (identity.boot_number << 32).into(),
            broker_handle,
            identity,
            transport,
            on_failure,
            membership: watch::Sender::new(membership),
            catalog_index: Default::default(),
            peer_catalog_indexes: Default::default(),
            started_catalog_index: 0.into(),
            own_status: Default::default(),
            view: Default::default(),
            incarnation: Default::default(),
            isolated: watch::Sender::new(true),
            replicas: RwLock::default(),
            peers: Peers::default(),
            forwarders: Forwarders::default(),
            snapshot_permits: Semaphore::new(SNAPSHOT_TRANSFERS_MAX),
            shutdown_started: CancellationToken::new(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
            runtime: Handle::current(),
            resource_token: TaskTracker::new().token(),
        }
    }

    /// Runs a task until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn_on(self.stopping.clone().run_until_cancelled_owned(task), &self.runtime);
    }

    pub fn is_isolated(&self) -> bool {
        *self.isolated.borrow()
    }

    pub fn get_node_name(&self, node: NodeId) -> Option<String> {
        self.membership.borrow().nodes.get(&node).map(|node| node.name.clone())
    }

    /// Waits until the catalog is applied up to `index`.
    pub async fn wait_until_catalog_applied(&self, index: u64) {
        if *self.catalog_index.borrow() < index {
            let _ = self.catalog_index.subscribe().wait_for(|&applied| applied >= index).await;
        }
    }

    /// Only the catalog's state machine calls this.
    pub fn apply_membership_command(&self, command: MembershipCommand) -> Result<(), String> {
        let mut membership = self.membership.borrow().clone();
        membership.apply(command).map(|()| self.set_membership(membership))
    }

    pub fn set_membership(&self, membership: ClusterMembership) {
        self.broker_handle.put_value(MEMBERSHIP_KEY, Some(&encode(&membership)));
        self.broker_handle.set_incarnations(membership.get_incarnations());
        self.membership.send_replace(membership);
    }

    pub fn fail_as_removed(&self) {
        (self.on_failure)("this node has been removed from its cluster".into());
    }

    /// Returns the value of `result`, and stops the node on an error that is not transient.
    pub fn check_storage<T>(&self, result: store::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !error.is_transient()
        {
            (self.on_failure)(error.to_string());
        }
        result.ok()
    }

    async fn run_actions(self: Arc<Self>, mut actions: mpsc::UnboundedReceiver<Action>) {
        while let Some(action) = actions.recv().await {
            match action {
                Action::Submit(owner, request, responder) => {
                    self.submit_item(owner, BatchItem::Broker(request), responder)
                }
                Action::Query(owner, query, responder) => {
                    self.spawn(self.clone().send_query(owner, query, responder))
                }
                Action::Send(node, message) => self.send_message(node, message),
                Action::Propose(group) => {
                    if let Some(replica) = self.find_replica(group) {
                        replica.has_updates.notify_one();
                    }
                }
                Action::Defer(job) => job(),
                Action::SpawnBlocking(job) => drop(self.tasks.spawn_blocking(job)),
            }
        }
    }

    /// Marks this node as down, so that its transient queues and its clients' sessions are released
    /// without waiting for failure detection.
    async fn end_incarnation(self: &Arc<Self>) {
        wait_for_commit(self.broker_handle.broker(), self.broker_handle.get_latest_commit_token())
            .await;
        self.shutdown_started.cancel();
        let incarnation = *self.incarnation.borrow();
        if let Some(incarnation) = incarnation {
            self.change_membership(MembershipCommand::Down(self.id, incarnation)).await;
        }
    }

    /// Waits until another node leads each group that has a reachable successor.
    async fn wait_for_leader_transfer(&self) {
        let membership = self.membership.borrow().clone();
        let is_transferred = |view: &ClusterView, group| {
            let others =
                membership.placement(group).desired_voters.iter().filter(|&&node| node != self.id);
            let has_successor =
                others.filter(|&&node| membership.is_up(node) && view.is_healthy(node)).count() > 0;
            !has_successor
                || view
                    .find_leader(Owner::Group(group))
                    .is_some_and(|leader| leader.node != self.id)
        };
        self.wait_for_view(|view| GroupId::iter_all().all(|group| is_transferred(view, group)))
            .await;
    }
}

pub async fn wait_for_commit(broker: &Broker, commit_token: CommitToken) {
    poll_fn(|cx| {
        if broker.is_done(commit_token) {
            return Poll::Ready(());
        }
        broker.wake_when_done(commit_token, cx.waker());
        Poll::Pending
    })
    .await;
}
