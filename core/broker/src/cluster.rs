//! The API for the cluster driver, `trivium-cluster`.
//!
//! The driver runs the Raft groups and the peer connections. It executes the broker's [`Action`]s,
//! carries its [`Request`]s, [`Query`]s and [`Response`]s as opaque values, and calls it through a
//! [`ReplicaHandle`].

pub use crate::broker::replica::ReplicaHandle;
pub use crate::broker::replica::clock_sync::ClockReading;
pub use crate::broker::replica::shard::EntryBuilder;
pub use crate::broker::replica::snapshot::{SnapshotReceiver, SnapshotSender};
pub use crate::model::ids::Incarnation;
pub use crate::replication::consume::ConsumerMessage;
pub use crate::replication::messages::{
    Command, LeaderUpdate, Query, Request, Response, SnapshotChunk,
};
pub use crate::replication::raft_log::RaftLogStore;
pub use crate::replication::sessions::{ClaimedSession, SessionLookup, SessionValues};
pub use crate::replication::{Action, DriverHooks, GroupId, Job, NodeId, Owner, Responder};
