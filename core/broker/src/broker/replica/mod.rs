//! The interface through which the cluster driver calls a broker.

pub(crate) mod catalog;
pub(crate) mod clock_sync;
pub(crate) mod shard;
pub(crate) mod snapshot;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use trivium_store as store;
use trivium_store::Store;

use super::Broker;
use crate::context::alarms::{Alarm, BlockReason};
use crate::model::commit_token::CommitToken;
use crate::model::ids::{Id, Incarnation};
use crate::model::keyspace::{NODE_ID_KEY, NODE_PREFIX};
use crate::queue::Queue;
use crate::queue::guard::QueueGuard;
use crate::replication::consume::ConsumerMessage;
use crate::replication::consume::proxy_queue::reopen_proxy;
use crate::replication::messages::{Query, QueryKind, Response, ResponseKind};
use crate::replication::raft_log::RaftLogStore;
use crate::replication::state::{ReplicaRole, ReplicationState};
use crate::replication::status::ClusterAdmin;
use crate::replication::{Action, DriverHooks, GroupId, NodeId, Owner, Responder};
use catalog::INDEX_SHIFT;

/// A broker whose data directory belongs to a cluster.
#[derive(Clone)]
pub struct ReplicaHandle(Broker);

impl Broker {
    /// Returns a handle for the cluster driver, if the data directory belongs to a cluster.
    pub fn as_replica(&self) -> Option<ReplicaHandle> {
        self.context().replication.is_some().then(|| ReplicaHandle(self.clone()))
    }

    /// The lowest Raft index at which a catalog can begin with this broker's definitions.
    pub fn get_first_catalog_index(&self) -> u64 {
        (self.context().new_id().0 >> INDEX_SHIFT) + 1
    }
}

fn build_node_key(key: &[u8]) -> Vec<u8> {
    [&[NODE_PREFIX], key].concat()
}

impl ReplicaHandle {
    /// The broker.
    pub fn broker(&self) -> &Broker {
        &self.0
    }

    /// The id that the node was [enrolled](ReplicaHandle::enroll) with.
    pub fn id(&self) -> NodeId {
        self.replication().node_id
    }

    /// The node's store, which all groups share.
    pub fn store(&self) -> &Store {
        &self.0.context().store
    }

    /// The Raft log of `group`.
    pub fn raft_log(&self, group: GroupId) -> &RaftLogStore {
        &self.replication().raft_logs[group.index()]
    }

    /// Stores one of the driver's values for the next start, or with `None` removes it.
    pub fn put_value(&self, key: &[u8], value: Option<&[u8]>) -> CommitToken {
        let mut log = self.store().append();
        log.set(&build_node_key(key), value);
        log.sync_position().into()
    }

    /// Returns one of the values that [`ReplicaHandle::take_recovered`] has not taken yet.
    pub fn get_recovered(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.replication().recovered_values.lock().get(key).cloned()
    }

    /// Takes the driver's values as they were when the broker was opened. Later calls return none.
    pub fn take_recovered(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        std::mem::take(&mut self.replication().recovered_values.lock())
    }

    /// Connects the broker to its driver, once. Until then all its requests fail.
    pub fn connect(&self, hooks: DriverHooks) {
        self.replication().hooks.get_or_init(|| hooks);
    }

    /// The driver's implementation of the Admin API, whose calls do not block.
    pub fn get_cluster_admin(&self) -> Option<Arc<dyn ClusterAdmin>> {
        self.replication().get_cluster_admin()
    }

    /// A commit token that covers all the broker's requests so far.
    pub fn get_latest_commit_token(&self) -> CommitToken {
        self.replication().pending_requests.get_latest_token()
    }

    /// Whether this node has a memory or disk alarm.
    pub fn has_alarm(&self) -> bool {
        let alarms = &self.0.context().alarms;
        alarms.is_on(Alarm::Memory) || alarms.is_on(Alarm::Disk)
    }

    /// The free disk space above the limit of the disk alarm.
    pub fn get_spare_disk_bytes(&self) -> u64 {
        let gauge = &self.0.context().alarms.disk;
        gauge.bytes.load(SeqCst).saturating_sub(gauge.limit_bytes.load(SeqCst))
    }

    /// Blocks or unblocks this node's publishers for reasons that only the cluster knows.
    pub fn set_block_reasons(&self, has_no_quorum: bool, has_peer_alarm: bool) {
        let alarms = &self.0.context().alarms;
        alarms.set_block_reason(BlockReason::NoQuorum, has_no_quorum);
        alarms.set_block_reason(BlockReason::PeerAlarm, has_peer_alarm);
    }

    /// Sets the active incarnations, in the catalog's order. The transient queues of ended ones are
    /// deleted.
    pub fn set_incarnations(&self, incarnations: BTreeMap<Incarnation, NodeId>) {
        let replication = self.replication();
        let old = std::mem::replace(&mut *replication.incarnations.write(), incarnations);
        if old.keys().all(|&incarnation| replication.is_incarnation_active(incarnation)) {
            return;
        }
        if old.contains_key(&replication.incarnation()) && !replication.is_active() {
            let connections =
                self.0.list_vhosts().into_iter().flat_map(|vhost| vhost.connections.list());
            connections.for_each(|connection| {
                connection.close("this node has been cut off from its cluster")
            });
        }
        for queue in replication.list_queues(GroupId::CATALOG) {
            if let Some(vhost) =
                queue.vhost.upgrade().filter(|_| replication.get_owner(&queue).is_none())
            {
                vhost.remove_queue(&queue);
            }
        }
        self.reopen_proxies(None);
        GroupId::iter_shards()
            .filter(|&group| replication.is_leader(group))
            .for_each(|group| replication.schedule_session_timers(group));
    }

    /// Starts accepting clients, as `incarnation`, which the catalog must have.
    pub fn begin_incarnation(&self, incarnation: Incarnation) {
        self.0.context().start_client_ids(incarnation);
        self.replication().incarnation.store(incarnation.0, SeqCst);
    }

    /// Sets the leader of `group`. Call it again for the same node if it is re-elected or
    /// reconnects.
    pub fn set_leader(&self, group: GroupId, node: Option<NodeId>) {
        *self.replication().shard(group).leader.write() = node;
        self.reopen_proxies(Some(Owner::Group(group)));
    }

    /// Reports that the connection to `node` has opened or closed. Call it before passing on any
    /// message of a new connection.
    pub fn handle_connection_change(&self, node: NodeId) {
        self.replication().close_remote_consumers_of_node(node);
        self.reopen_proxies(Some(Owner::Node(node)));
    }

    /// Handles a proxy's or remote consumer's message from the node `from`.
    pub fn handle_consumer_message(&self, from: NodeId, message: ConsumerMessage) {
        self.replication().handle_consumer_message(from, message);
    }

    /// Handles a peer's query, and calls `responder` now or later.
    pub fn handle_query(&self, Query(query): Query, responder: Responder) {
        let replication = self.replication();
        let response = match query {
            QueryKind::Inspect(queue) => {
                self.get_counts_and_update_queue(queue, |guard| guard.restart_expiry_timeout())
            }
            QueryKind::Purge(queue) => {
                self.get_counts_and_update_queue(queue, |guard| _ = guard.purge())
            }
            QueryKind::Unknown => ResponseKind::Unsupported,
            QueryKind::Time => ResponseKind::Time(self.0.now()),
            QueryKind::Session(session_key) => replication.look_up_session(&session_key),
            QueryKind::SessionKeys(group, prefix) => replication.list_session_keys(group, &prefix),
            QueryKind::Evict(session_key) => {
                return replication.evict_session(session_key, RespondOnDrop(Some(responder)));
            }
            QueryKind::Service(request) => {
                let this = self.clone();
                return replication.send_action(Action::SpawnBlocking(Box::new(move || {
                    let response_bytes =
                        this.replication().service.get().map(|serve| serve(&request).into());
                    responder.send(Response(
                        response_bytes.map_or(ResponseKind::NotFound, ResponseKind::Service),
                    ));
                })));
            }
        };
        responder.send(Response(response));
    }

    pub(super) fn replication(&self) -> &ReplicationState {
        self.0.context().replication.as_ref().expect("a replica handle has replication state")
    }

    /// Applies `update` to the queue `id`, and returns its counts from before that.
    fn get_counts_and_update_queue(
        &self,
        id: Id,
        update: impl FnOnce(&mut QueueGuard<'_>),
    ) -> ResponseKind {
        let Some(queue) = self.replication().find_queue(id) else { return ResponseKind::NotFound };
        let response = queue.with_lock(|guard| {
            if guard.role == ReplicaRole::Follower {
                return ResponseKind::NotLeader;
            }
            let counts = guard.get_counts();
            update(guard);
            ResponseKind::Counts(counts)
        });
        response.unwrap_or(ResponseKind::NotFound)
    }

    /// Reopens the proxies of the queues of `owner`, if it is given, and of all queues that have no
    /// owner. That closes the proxies of deleted queues.
    fn reopen_proxies(&self, owner: Option<Owner>) {
        let replication = self.replication();
        let get_owner =
            |id| replication.find_queue(id).and_then(|queue| replication.get_owner(&queue));
        let proxies = replication.proxies.lock();
        let affected = proxies
            .iter()
            .filter(|(remote_id, _)| [owner, None].contains(&get_owner(remote_id.queue)));
        let affected: Vec<Arc<Queue>> = affected.map(|(_, proxy)| proxy.clone()).collect();
        drop(proxies);
        affected.iter().for_each(|proxy| _ = proxy.with_lock(reopen_proxy));
    }
}

/// Sends a successful response when it is dropped.
struct RespondOnDrop(Option<Responder>);

impl Drop for RespondOnDrop {
    fn drop(&mut self) {
        if let Some(responder) = self.0.take() {
            responder.send(Response::DONE);
        }
    }
}

impl ReplicaHandle {
    /// Gives the health check a reason why this node is out of service, and logs it if it is new.
    pub fn set_out_of_service(&self, reason: &str) {
        let previous =
            self.broker().context().alarms.out_of_service_reason.lock().replace(reason.into());
        if previous.as_deref() != Some(reason) {
            tracing::warn!("out of service: {reason}");
        }
    }

    /// Undoes [`ReplicaHandle::set_out_of_service`].
    pub fn clear_out_of_service(&self) {
        *self.broker().context().alarms.out_of_service_reason.lock() = None;
    }
}

impl ReplicaHandle {
    /// Converts the data directory of a [new node](Broker::open_as_new_node) to a cluster's, with
    /// these [values](ReplicaHandle::put_value), which [`ReplicaHandle::take_recovered`] then
    /// returns. Blocks on disk I/O.
    pub fn enroll(&self, values: BTreeMap<Vec<u8>, Vec<u8>>) -> store::Result<()> {
        let atomic_guard = self.store().begin_atomic_write();
        values.iter().for_each(|(key, value)| _ = self.put_value(key, Some(value)));
        self.store().append().put(NODE_ID_KEY, &self.id().to_le_bytes());
        drop(atomic_guard);
        let replication = self.broker().context().replication.as_ref().expect("a node has one");
        replication.recovered_values.lock().extend(values);
        self.store().commit()
    }
}
