//! Clustering: membership, peer connections, and the Raft groups that replicate the definitions and
//! the queues. Consensus is implemented by openraft.
//!
//! A new [`ReplicaHandle`](trivium_broker::cluster::ReplicaHandle) becomes a member through
//! [`bootstrap()`], [`join`] or [`bootstrap_or_join`]. After that, each start runs a [`Cluster`]
//! for it, over a [`Transport`] such as [`Tls`]. The replicated commands and their semantics are in
//! [`trivium_broker::cluster`].

mod bootstrap;
mod cluster;
mod disk_health;
mod error;
mod forwarder;
mod membership;
mod net;
mod placement;
mod raft;
mod status;
mod supervisor;
mod view;

pub use bootstrap::{NodeInfo, bootstrap, bootstrap_or_join, get_stored_name, join};
pub use cluster::Cluster;
pub use error::Error;
pub use net::{Connection, Handshake, Stream, Tls, Transport};

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs an `operation` that blocks on disk I/O. On a multi-threaded runtime, another thread runs the
/// tasks meanwhile. Each Raft group does this on at most a few threads.
fn run_disk_io<T>(operation: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::CurrentThread => operation(),
        _ => tokio::task::block_in_place(operation),
    }
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every serialized value has a known length")
}

fn decode<'a, T: serde::Deserialize<'a>>(bytes: &'a [u8]) -> std::io::Result<T> {
    postcard::from_bytes(bytes).map_err(std::io::Error::other)
}
