//! Initializes a data directory for a cluster, as its first node or as a joining node.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, FuturesUnordered, select_all};
use futures_util::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use trivium_broker::cluster::{GroupId, ReplicaHandle};

use crate::membership::ClusterMembership;
use crate::net::{self, Hello, HelloResponse};
use crate::{Error, Transport, decode, encode, raft, run_disk_io};

/// A member that has connected may stop before it admits this node. After this long, this node
/// joins through the next member that connects.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(15);
const JOIN_RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub const IDENTITY_KEY: &[u8] = b"i";
pub const MEMBERSHIP_KEY: &[u8] = b"r";

/// A node's name, address and role.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The name shown to operators, which never changes.
    pub name: String,
    /// Where its peers reach it, as `HOST:PORT`.
    pub address: String,
    /// A gateway holds no replicas.
    pub is_gateway: bool,
}

/// The cluster and the node that a data directory belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    /// Distinguishes clusters that have the same secret.
    pub cluster_id: u64,
    pub name: String,
    /// Counts the node's starts.
    pub boot_number: u64,
}

/// The node's stored values at the time it was opened.
pub struct StoredValues(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl StoredValues {
    pub fn get<T: DeserializeOwned>(&self, key: &[u8]) -> io::Result<Option<T>> {
        self.0.get(key).map(|value| decode(value)).transpose()
    }

    pub fn get_required<T: DeserializeOwned>(&self, key: &[u8]) -> io::Result<T> {
        self.get(key)?
            .ok_or_else(|| io::Error::other(format!("key '{}' is missing", key.escape_ascii())))
    }
}

/// Makes `broker_handle` the first member of a new cluster, with its existing data. Blocks on disk I/O.
pub fn bootstrap(broker_handle: &ReplicaHandle, node_info: &NodeInfo) -> Result<(), Error> {
    let (id, index) = (broker_handle.id(), broker_handle.broker().get_first_catalog_index());
    let records =
        GroupId::iter_all().flat_map(|group| raft::build_bootstrap_records(group, id, index));
    init_data_dir(
        broker_handle,
        node_info,
        id,
        &ClusterMembership::from_founder(id, node_info),
        records,
    )?;
    tracing::info!("founded a new cluster");
    Ok(())
}

/// Returns the name of the node that the data directory of `broker_handle` belongs to, until its
/// cluster is started.
pub fn get_stored_name(broker_handle: &ReplicaHandle) -> Option<String> {
    let identity: Identity = decode(&broker_handle.get_recovered(IDENTITY_KEY)?).ok()?;
    Some(identity.name)
}

/// Makes `broker_handle`, which must hold no data, a member of the cluster that has a node at any
/// address of `seeds`. Retries until it is admitted, or until a node proves to have another secret.
pub async fn join(
    broker_handle: &ReplicaHandle,
    node_info: &NodeInfo,
    transport: &dyn Transport,
    seeds: &[String],
) -> Result<(), Error> {
    let (cluster_id, membership) =
        request_admission(broker_handle, node_info, transport, seeds, JoinRole::Joiner).await?;
    init_data_dir(broker_handle, node_info, cluster_id, &membership, [])
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JoinRole {
    /// The node never creates a cluster, and lets its first seed do that.
    Joiner,
    /// The node may create a cluster itself. It only looks for an existing one: two such nodes, or one
    /// that dials itself, would otherwise each create their own.
    Candidate,
}

/// Asks all `seeds` to admit this node until one does, and returns the id and the membership of its
/// cluster.
async fn request_admission(
    broker_handle: &ReplicaHandle,
    node_info: &NodeInfo,
    transport: &dyn Transport,
    seeds: &[String],
    role: JoinRole,
) -> Result<(u64, Box<ClusterMembership>), Error> {
    loop {
        let mut attempts = select_all(seeds.iter().enumerate().map(|(index, seed)| {
            let (id, may_bootstrap) = (broker_handle.id(), index == 0 && role == JoinRole::Joiner);
            let build_hello =
                move || Hello::Join { id, node_info: node_info.clone(), may_bootstrap };
            dial_seed(transport, seed, build_hello)
        }));
        let mut reasons = BTreeMap::new();
        while let Some((address, result)) = attempts.next().await {
            let reason = match result {
                Ok(HelloResponse::Joined(cluster_id, membership)) => {
                    return Ok((cluster_id, membership));
                }
                Ok(HelloResponse::Rejected(reason)) => reason,
                Ok(_) => "unexpected handshake response".into(),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    return Err(Error::Join(address, error.to_string()));
                }
                Err(error) => error.to_string(),
            };
            reasons.insert(address, reason);
        }
        let reasons = reasons.iter().map(|(address, reason)| {
            format!("cannot join through {address} yet: {}", reason.escape_debug())
        });
        if role == JoinRole::Joiner {
            broker_handle.set_out_of_service(&Vec::from_iter(reasons).join("; "));
        }
        sleep(JOIN_RETRY_INTERVAL).await;
    }
}

/// Dials all addresses of `seed` at once, and yields each with its response.
fn dial_seed<'a>(
    transport: &'a dyn Transport,
    seed: &'a str,
    build_hello: impl Fn() -> Hello + Send + 'a,
) -> BoxStream<'a, (String, io::Result<HelloResponse>)> {
    let dial_all = move |resolved: io::Result<Vec<String>>| match resolved {
        Err(error) => stream::iter([(seed.into(), Err(error))]).boxed(),
        Ok(addresses) => {
            let attempts = addresses.into_iter().map(|address| {
                let hello = build_hello();
                async move {
                    let result = net::dial(transport, &address, hello).await;
                    (address, result.map(|(response, _)| response))
                }
            });
            FuturesUnordered::from_iter(attempts).boxed()
        }
    };
    transport.resolve(seed).map(dial_all).flatten_stream().boxed()
}

/// Initializes a node that has no data, and may be its cluster's first. It may be new, or have lost its
/// data directory, and only its peers know which. It creates a cluster when a new node asks to join,
/// unless a member of an existing cluster has connected or is among `seeds`: then it joins that cluster.
pub async fn bootstrap_or_join(
    broker_handle: &ReplicaHandle,
    node_info: &NodeInfo,
    transport: &dyn Transport,
    seeds: &[String],
) -> Result<(), Error> {
    tokio::select! {
        biased;
        result = request_admission(broker_handle, node_info, transport, seeds, JoinRole::Candidate), if !seeds.is_empty() => {
            let (cluster_id, membership) = result?;
            init_data_dir(broker_handle, node_info, cluster_id, &membership, [])
        }
        result = enroll_with_caller(broker_handle, node_info, transport) => result,
    }
}

/// Waits for a peer to connect, and bootstraps a cluster if that is new or joins its cluster otherwise.
async fn enroll_with_caller(
    broker_handle: &ReplicaHandle,
    node_info: &NodeInfo,
    transport: &dyn Transport,
) -> Result<(), Error> {
    broker_handle.set_out_of_service(
        "the data directory is empty, so this node waits for a peer to connect: it bootstraps a \
         cluster if the peer is also new, and joins the cluster of an existing member. To bootstrap \
         a cluster alone, start it with --bootstrap",
    );
    // A running member dials within this time, and takes precedence over a new node.
    let may_bootstrap_at = Instant::now() + net::REDIAL_INTERVAL_MAX;
    let mut has_seen_member = false;
    loop {
        let should_accept_hello = |hello: &Hello| match hello {
            Hello::Connect { .. } => true,
            Hello::Join { may_bootstrap, .. } => {
                *may_bootstrap && !has_seen_member && Instant::now() >= may_bootstrap_at
            }
            Hello::Relay { .. } | Hello::Unknown => false,
        };
        let Hello::Connect { address, .. } =
            net::wait_for_hello(transport, should_accept_hello).await
        else {
            return bootstrap(broker_handle, node_info);
        };
        has_seen_member = true;
        if let Ok(result) =
            timeout(CONTACT_TIMEOUT, join(broker_handle, node_info, transport, &[address])).await
        {
            return result;
        }
    }
}

fn init_data_dir(
    broker_handle: &ReplicaHandle,
    node_info: &NodeInfo,
    cluster_id: u64,
    membership: &ClusterMembership,
    extra_records: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>,
) -> Result<(), Error> {
    let identity = Identity { cluster_id, name: node_info.name.clone(), boot_number: 0 };
    let node_records =
        [(IDENTITY_KEY.into(), encode(&identity)), (MEMBERSHIP_KEY.into(), encode(membership))];
    Ok(run_disk_io(|| {
        broker_handle.enroll(node_records.into_iter().chain(extra_records).collect())
    })?)
}
