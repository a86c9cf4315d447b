//! The messages between brokers. The cluster driver carries them as opaque values.
//!
//! Peers and stored Raft entries identify a variant by its index, so a new one goes at the end,
//! but before an `Unknown` variant, which is never sent.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::GroupId;
use super::conditional_delete::DeleteFence;
use super::forward::{EnqueueRequest, RejectedMessage};
use super::publish_history::PublishKeys;
use super::queue::replica::PreparedEntry;
use super::queue::snapshot::WireEntry;
use super::sessions::{ClaimedSession, SessionCommand, SessionKey, SessionLookup, SessionRecord};
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::exchange::routes::KeyRequest;
use crate::exchange::state::StoredKey;
use crate::model::clock::Timestamp;
use crate::model::error::Error;
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::queue::stats::QueueCounts;
use crate::queue::storage::entry::Seq;
use crate::vhost::retained::transfer::RetainedPart;

/// A request that an [`Owner`](crate::replication::Owner) executes exactly once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request(pub(crate) RequestKind);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum RequestKind {
    Catalog(CatalogCommand),
    Enqueue(EnqueueRequest),
    Session(SessionKey, SessionCommand),
    /// Changes nothing. The response is sent once the leader's earlier updates are committed.
    Barrier,
    /// [`QueryKind::Evict`], for a node that did not respond to that query.
    Evict(SessionKey),
    Fence(DeleteFence),
    /// Acknowledgements whose remote consumer may be closed. The response is sent as for a barrier.
    Acked(Id, Vec<Seq>),
    /// A catalog command that is rejected once that deadline has passed.
    CatalogBefore(Timestamp, CatalogCommand),
}

/// A request with its leader's decisions, which every replica applies identically.
#[derive(Serialize, Deserialize)]
pub struct Command(pub(crate) CommandKind);

#[derive(Serialize, Deserialize)]
pub(crate) enum CommandKind {
    Catalog(CatalogCommand),
    Enqueue(PreparedEnqueue),
    Session(SessionKey, SessionCommand),
    Noop,
    /// Only a response, which is valid only if the entry commits.
    Respond(ResponseKind),
    /// A delete fence whose condition is met, and the queue's counts.
    Fence(DeleteFence, QueueCounts),
    /// [`CommandKind::Enqueue`], with keys for the history of that shard.
    EnqueueOnce(PreparedEnqueue, GroupId, PublishKeys),
}

/// An [`EnqueueRequest`] with each queue's decisions.
#[derive(Serialize, Deserialize)]
pub(crate) struct PreparedEnqueue {
    pub messages: Vec<Message>,
    pub queues: Vec<(Id, Vec<PreparedEntry>)>,
    pub rejected: Vec<RejectedMessage>,
}

/// A change that a shard's leader has already made, for its followers to apply.
#[derive(Serialize, Deserialize)]
pub struct LeaderUpdate(pub(crate) LeaderUpdateKind);

#[derive(Serialize, Deserialize)]
pub(crate) enum LeaderUpdateKind {
    /// Commands of a queue's journal.
    Journal(Id, Bytes),
    /// The keys that the plugin of the exchange with this id stored, and when.
    ExchangeState(Id, Timestamp, Vec<KeyRequest>),
    /// Whether the auto-delete queue with this id has a consumer.
    Consumed(Id, bool),
}

/// A query to an [`Owner`](crate::replication::Owner), which may be repeated.
#[derive(Clone, Serialize, Deserialize)]
pub struct Query(pub(crate) QueryKind);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum QueryKind {
    Inspect(Id),
    Purge(Id),
    Session(SessionKey),
    /// Lists a shard's session keys that begin with this one.
    SessionKeys(GroupId, SessionKey),
    /// Another node has claimed this session.
    Evict(SessionKey),
    /// For [`Broker::serve_peers`](crate::Broker::serve_peers).
    Service(Bytes),
    /// Reads the broker time of the responding node.
    Time,
    /// A query of a later release.
    #[serde(other)]
    Unknown,
}

/// The response to a [`Request`] or a [`Query`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Response(pub(crate) ResponseKind);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum ResponseKind {
    Done,
    /// The outcome is unknown.
    Unavailable,
    /// The responding node is no longer the owner.
    NotLeader,
    /// The subject does not exist, or the requester does not own it.
    NotFound,
    Catalog(Result<CatalogResult, Error>),
    Rejected(Vec<RejectedMessage>),
    Counts(QueueCounts),
    Claimed(ClaimedSession),
    Session(SessionLookup),
    SessionKeys(Vec<SessionKey>),
    Service(Bytes),
    /// The request came too early or too late, and had no effect.
    RetryLater,
    Time(Timestamp),
    /// The query is of a later release than the responding node.
    Unsupported,
}

impl Response {
    /// The response on behalf of a node that has left the cluster with all its transient state.
    pub const NOT_FOUND: Self = Self(ResponseKind::NotFound);

    /// Success, with no result.
    pub const DONE: Self = Self(ResponseKind::Done);

    /// Rejects an operator's request with `reason`.
    pub fn from_rejection(reason: &str) -> Self {
        Self(ResponseKind::Catalog(Err(Error::PreconditionFailed(reason.into()))))
    }

    /// The error text, if the request was rejected or its outcome is unknown.
    pub fn get_error(&self) -> Option<String> {
        match &self.0 {
            ResponseKind::Catalog(Err(error)) => Some(error.to_string()),
            ResponseKind::Unavailable => {
                Some(crate::replication::calls::build_unavailable_error().to_string())
            }
            _ => None,
        }
    }

    /// Whether the query must be sent to another node.
    pub fn is_not_leader(&self) -> bool {
        matches!(self.0, ResponseKind::NotLeader)
    }
}

impl Request {
    /// Whether the request changes nothing, and only waits for earlier ones.
    pub fn is_barrier(&self) -> bool {
        matches!(self.0, RequestKind::Barrier)
    }

    /// Whether the request changes a session's owner or values.
    pub fn is_session_change(&self) -> bool {
        matches!(self.0, RequestKind::Session(..))
    }

    /// Whether the request claims or releases a session, as each connect and disconnect does.
    pub fn is_ownership_change(&self) -> bool {
        matches!(
            self.0,
            RequestKind::Session(_, SessionCommand::Claim { .. } | SessionCommand::Release { .. })
        )
    }

    /// The request's approximate size.
    pub fn estimate_bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 128;
        OVERHEAD_BYTES
            + match &self.0 {
                RequestKind::Catalog(command) | RequestKind::CatalogBefore(_, command) => {
                    command.payload_bytes()
                }
                RequestKind::Enqueue(request) => request.estimate_bytes(),
                RequestKind::Session(_, command) => command.payload_bytes(),
                RequestKind::Acked(_, seqs) => size_of_val(&**seqs),
                RequestKind::Barrier | RequestKind::Evict(_) | RequestKind::Fence(..) => 0,
            }
    }
}

/// Part of a group's snapshot, for a replica that is too far behind for the Raft log.
#[derive(Serialize, Deserialize)]
pub struct SnapshotChunk(pub(crate) Vec<SnapshotItem>);

#[derive(Serialize, Deserialize)]
pub(crate) enum SnapshotItem {
    /// One of the catalog's stored values.
    Value(Bytes, Bytes),
    /// The next entries of a queue.
    Entries(Id, Vec<WireEntry>),
    /// The end of a queue, with its next sequence numbers.
    NextSeqs(Id, Vec<Seq>),
    Key(Id, StoredKey),
    Session(SessionKey, SessionRecord),
    /// The next retained messages of a vhost.
    Retained(String, RetainedPart),
    PublishKeys(PublishKeys),
}
