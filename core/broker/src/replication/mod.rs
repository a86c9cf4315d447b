//! The broker's side of replication, with no consensus, network or threads of its own.
//!
//! Every node has all definitions, and routes its own clients' messages. A change to a definition
//! is ordered by the *catalog* Raft group and applied on each node. A durable queue's messages
//! belong to one of the other groups, a *shard*, whose leader serves the queue. Any other queue
//! lives on the node where it was declared. That leader or node is the queue's [`Owner`].
//!
//! - A publish is forwarded to the owner as a [`Request`]. A shard's leader decides on it, and each
//!   replica enqueues it once the resulting [`Command`] is committed.
//! - A consumer reads from a *proxy queue* on its own node, which a *remote consumer* on the owner
//!   fills through [`ConsumerMessage`]s.
//! - The leader makes every other change to a queue immediately, and replicates its journal as
//!   [`LeaderUpdate`]s. So a follower may still have a removed message, but never lacks one.
//!
//! The cluster driver, `trivium-cluster`, executes the broker's [`Action`]s and calls it through a
//! [`ReplicaHandle`].

pub(crate) mod calls;
pub(crate) mod conditional_delete;
pub(crate) mod consume;
pub(crate) mod forward;
pub(crate) mod lease;
pub(crate) mod messages;
pub(crate) mod pending;
pub(crate) mod publish_history;
pub(crate) mod queue;
pub(crate) mod raft_log;
pub(crate) mod session_ownership;
pub(crate) mod sessions;
pub(crate) mod shard;
pub(crate) mod state;
pub(crate) mod status;

use std::sync::Weak;

use serde::{Deserialize, Serialize};

use consume::ConsumerMessage;
use messages::{Query, Request, Response, ResponseKind};
use status::ClusterAdmin;

/// Identifies a node, even among nodes that have had the same name and address.
pub type NodeId = u64;

/// Identifies a Raft group: the catalog of definitions, or a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
pub struct GroupId(u8);

impl GroupId {
    /// Enough shards to spread evenly over 2, 3, 4, 6, 8 or 12 nodes, and few enough for their
    /// heartbeats to cost nothing. Stored data depends on the number.
    pub const SHARDS: usize = 24;

    /// How many groups there are.
    pub const COUNT: usize = Self::SHARDS + 1;

    /// The group of the definitions.
    pub const CATALOG: Self = Self(0);

    /// The catalog, and then the shards.
    pub fn iter_all() -> impl Iterator<Item = Self> + Clone {
        (0..Self::COUNT as u8).map(Self)
    }

    /// The shards, which are numbered from 1.
    pub fn iter_shards() -> impl Iterator<Item = Self> + Clone {
        Self::iter_all().skip(1)
    }

    /// The group's index in [`GroupId::iter_all`].
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The shard for `name`. Stored data depends on the hash function.
    fn from_name(name: &[u8]) -> Self {
        Self(1 + (xxhash_rust::xxh3::xxh3_64(name) % Self::SHARDS as u64) as u8)
    }

    pub(crate) fn from_queue_id(id: crate::model::ids::Id) -> Self {
        Self::from_name(&id.0.to_le_bytes())
    }
}

impl TryFrom<u8> for GroupId {
    type Error = &'static str;

    fn try_from(index: u8) -> Result<Self, Self::Error> {
        Self::iter_all().nth(index.into()).ok_or("the Raft group id is out of range")
    }
}

impl From<GroupId> for u8 {
    fn from(group: GroupId) -> Self {
        group.0
    }
}

/// The destination of a request about a queue, a session or the catalog. For a session this is the
/// leader of its shard, and not the node that has claimed the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// The leader of a group.
    Group(GroupId),
    /// One node.
    Node(NodeId),
}

/// Work for one of the cluster driver's threads.
pub type Job = Box<dyn FnOnce() + Send>;

/// What the broker needs the cluster driver to do. Actions for one node take effect there in order.
pub enum Action {
    /// Executes a request exactly once, after the earlier requests to that owner.
    Submit(Owner, Request, Responder),
    /// Sends a query to the current owner, and repeats it if the response is lost.
    Query(Owner, Query, Responder),
    /// Sends a message, which is lost if the peer connection fails.
    Send(NodeId, ConsumerMessage),
    /// A shard that this node leads [has updates](ReplicaHandle::take_updates) to propose.
    Propose(GroupId),
    /// Runs a job that does not block.
    Defer(Job),
    /// Runs a job that may block.
    SpawnBlocking(Job),
}

/// Receives a response. Dropping it reports that the cluster could not be reached.
pub struct Responder {
    callback: Option<Box<dyn FnOnce(Response) + Send + Sync>>,
    /// Set if the requester needs the real response even from a node that is temporarily
    /// unreachable.
    on_unreachable: Option<Box<dyn FnMut() + Send + Sync>>,
}

impl Responder {
    /// Creates a responder that calls `callback`, which must not block.
    pub fn new(callback: impl FnOnce(Response) + Send + Sync + 'static) -> Self {
        Self { callback: Some(Box::new(callback)), on_unreachable: None }
    }

    /// Creates a responder that ignores the response.
    pub fn none() -> Self {
        Self { callback: None, on_unreachable: None }
    }

    /// Reports that the request's node is unreachable, and that the request is buffered for it. A
    /// requester that does not need the real response is told that it succeeded.
    pub fn report_unreachable(&mut self) {
        match &mut self.on_unreachable {
            Some(on_unreachable) => on_unreachable(),
            None => std::mem::replace(self, Self::none()).send(Response::DONE),
        }
    }

    /// Delivers `response`.
    pub fn send(mut self, response: Response) {
        if let Some(callback) = self.callback.take() {
            callback(response);
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some(callback) = self.callback.take() {
            callback(Response(ResponseKind::Unavailable));
        }
    }
}

/// The callbacks through which a broker reaches the cluster driver.
pub struct DriverHooks {
    /// Queues an action. It must not block or call back into the broker.
    pub send_action: Box<dyn Fn(Action) + Send + Sync>,
    /// Calls its argument once. That blocks on the disk, and must not block the thread's other tasks.
    pub run_disk_io: fn(&mut dyn FnMut()),
    /// Implements the cluster part of the Admin API.
    pub cluster_admin: Weak<dyn ClusterAdmin>,
}
