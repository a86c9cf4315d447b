//! The cluster's nodes and groups, and access to the Admin APIs of other nodes.
//!
//! Definitions are the same on every node. Connections, traces and counters are local to each node,
//! and a queue's statistics and messages are on [the node that serves it](QueueView::node).

use bytes::Bytes;
use pollster::FutureExt;

use super::Admin;
use super::exchanges::ExchangeView;
use super::queues::QueueView;
use crate::auth::user::Tag;
use crate::broker::Broker;
use crate::model::error::{Result, broker_error};
use crate::model::message::table::Table;
use crate::queue::Queue;
use crate::replication::messages::ResponseKind;
use crate::replication::state::{ReplicaRole, ReplicationState};
use crate::replication::status::{ClusterStatus, NodeAction};
use crate::replication::{GroupId, NodeId};
use crate::vhost::Vhost;

impl Admin {
    /// Returns the cluster's status, or `None` on a single node. Any user may see where queues are.
    pub fn cluster(&self) -> Option<ClusterStatus> {
        Some(self.broker.context().replication.as_ref()?.get_cluster_admin()?.get_status())
    }

    /// Why this node is out of service: it is not a member of a cluster yet, or two clusters list it.
    pub fn get_out_of_service_reason(&self) -> Option<String> {
        self.broker.context().alarms.out_of_service_reason.lock().clone()
    }

    /// Serializes the user, so that another node can [act for it](Broker::admin_from_record).
    pub fn to_record(&self) -> Vec<u8> {
        if self.is_program {
            Vec::new()
        } else {
            self.user.to_record().as_table().as_bytes().into()
        }
    }

    /// Begins to drain, revive or remove a node.
    pub fn manage_node(&self, name: &str, action: NodeAction) -> Result<()> {
        self.require(Tag::Administrator)?;
        let replication = self.broker.get_replication()?;
        let manage = |responder| {
            replication.get_cluster_admin().into_iter().zip([responder]).for_each(
                |(cluster_admin, responder)| cluster_admin.manage_node(name, action, responder),
            )
        };
        match replication.begin_call(manage).block_on()? {
            ResponseKind::Catalog(Err(error)) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Broker {
    /// Sets the handler for other nodes' [`Broker::query_peer`] calls. Only the first call has an
    /// effect. `serve` may block. The broker owns it, so it must not own the broker. Peers are
    /// trusted to state which user a request is for.
    pub fn serve_peers(&self, serve: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) {
        self.context()
            .replication
            .as_ref()
            .map(|replication| replication.service.set(Box::new(serve)));
    }

    /// Sends `request` to `node`, and blocks until the response. If the connection is lost
    /// meanwhile, the request may be handled twice.
    pub fn query_peer(&self, node: NodeId, request: Vec<u8>) -> Result<Vec<u8>> {
        self.get_replication()?.query_service(node, request.into()).block_on().map(Bytes::into)
    }

    /// Returns the Admin API for the user of a [record](Admin::to_record), which must come from a
    /// peer.
    pub fn admin_from_record(&self, record: &[u8]) -> Result<Admin> {
        match record {
            [] => Ok(self.admin()),
            _ => self.admin_for(self.user_from_record(Table::parse(record)?)),
        }
    }

    /// The broker's node id in its cluster.
    pub fn node_id(&self) -> Option<NodeId> {
        self.context().replication.as_ref().map(|replication| replication.node_id)
    }

    /// Whether the broker is a node of a cluster.
    #[inline]
    pub fn is_clustered(&self) -> bool {
        self.context().replication.is_some()
    }

    fn get_replication(&self) -> Result<&ReplicationState> {
        let replication = self.context().replication.as_deref();
        replication
            .ok_or_else(|| broker_error!(PreconditionFailed, "this broker is not in a cluster"))
    }
}

/// The location of a queue, or of an exchange's delayed messages and keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whereabouts {
    /// The node that serves the queue or the exchange, if any.
    pub node: Option<NodeId>,
    /// Whether `node` is this node.
    pub is_here: bool,
    /// The shard of the queue or the exchange, if it is replicated.
    pub shard: Option<GroupId>,
}

impl QueueView {
    /// Returns where the queue is served, or `None` on a single node.
    pub fn node(&self) -> Option<Whereabouts> {
        get_location(&self.vhost, &self.queue)
    }

    /// Whether the queue's statistics and messages are on this node.
    pub fn is_served_here(&self) -> bool {
        is_queue_served_here(&self.vhost, &self.queue)
    }
}

impl ExchangeView {
    /// Returns where the exchange's delayed messages and keys are served, or `None` on a single
    /// node.
    pub fn node(&self) -> Option<Whereabouts> {
        get_location(&self.vhost, &self.exchange.delay_queue)
    }

    /// Whether the exchange's delayed messages and keys are on this node.
    pub fn is_served_here(&self) -> bool {
        is_queue_served_here(&self.vhost, &self.exchange.delay_queue)
    }
}

fn is_queue_served_here(vhost: &Vhost, queue: &Queue) -> bool {
    vhost
        .context
        .replication
        .as_ref()
        .is_none_or(|replication| replication.get_role(queue) != ReplicaRole::Follower)
}

fn get_location(vhost: &Vhost, queue: &Queue) -> Option<Whereabouts> {
    let replication = vhost.context.replication.as_ref()?;
    Some(Whereabouts {
        node: replication.get_owner_node(queue),
        is_here: is_queue_served_here(vhost, queue),
        shard: queue.is_durable().then(|| GroupId::from_queue_id(queue.id)),
    })
}

/// Fails if another node serves `queue`.
pub(super) fn check_served_here(vhost: &Vhost, queue: &Queue) -> Result<()> {
    match is_queue_served_here(vhost, queue) {
        true => Ok(()),
        false => Err(broker_error!(Storage, "this node does not currently serve '{}'", queue.name)),
    }
}
