//! Runs a server as a cluster node: enrolls its data directory, and starts and stops its Raft
//! groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::lookup_host;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use trivium_broker::Broker;
use trivium_broker::cluster::ReplicaHandle;
use trivium_cluster::{Cluster, Error, NodeInfo, Tls};
use trivium_common::{Secret, crypto};
use trivium_mqtt::Mqtt;

use super::Config;

/// How long a start waits for a quorum. It is short, since the nodes of a stopped cluster may be
/// started one after another.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a newly enrolled node waits for a quorum and for a copy of the definitions.
const FIRST_START_TIMEOUT: Duration = Duration::from_secs(60);

/// `JOIN_TIMEOUT` bounds the wait to be admitted through the join address, and `PEER_TIMEOUT` the
/// wait for a peer to connect if there is none. The server then opens its listeners, and keeps
/// waiting out of service.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// Bounds the shutdown, since a node whose disk has failed cannot stop its groups cleanly.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Debian and Ubuntu map a machine's own name to this address, which no other machine can reach.
const OWN_HOST_NAME_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// The cluster configuration of a [`Server`](crate::Server). The node's name is the `node_name` of
/// its settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClusterConfig {
    /// The `HOST:PORT` at which the node's peers reach it.
    pub address: String,
    /// The address on which the node listens, if that is not `address`.
    pub bind: Option<SocketAddr>,
    /// The secret shared by all nodes.
    pub secret: Secret,
    /// Addresses of nodes of the cluster to join, separated by commas, if the data directory belongs to
    /// none yet. Without any, or if the first is `address`, a node that has data bootstraps a cluster,
    /// and an empty one waits for a peer to connect.
    pub join: Option<String>,
    /// If the data directory belongs to no cluster yet, create one without waiting for a peer.
    pub bootstrap: bool,
    /// The node serves client connections, but stores no replicas.
    pub is_gateway: bool,
    /// If the data directory has a node name, use that instead of the `node_name` setting.
    pub keeps_stored_name: bool,
}

impl ClusterConfig {
    /// Configures a node that stores replicas and has no join address.
    pub fn new(address: impl Into<String>, secret: Secret) -> Self {
        let (bind, join, bootstrap, is_gateway, keeps_stored_name) = Default::default();
        Self {
            address: address.into(),
            bind,
            secret,
            join,
            bootstrap,
            is_gateway,
            keeps_stored_name,
        }
    }
}

/// How a node that is in no cluster yet becomes a member.
enum Enrollment {
    Bootstrap,
    Join,
    BootstrapOrJoin,
}

/// A server's part in its cluster.
pub struct ClusterNode {
    pub node_info: NodeInfo,
    /// The join addresses of other nodes.
    seeds: Vec<String>,
    /// The node has no join address, or the first is its own.
    may_bootstrap: bool,
    bootstrap: bool,
    transport: Arc<Tls>,
    /// `None` for a node that is a member already.
    enrollment: Option<Enrollment>,
    /// Enrolls the node and starts its groups. Yields `None` if `stopping` ends the enrollment.
    startup: Option<JoinHandle<Result<Option<Cluster>, Error>>>,
    cluster: Option<Cluster>,
    stopping: CancellationToken,
    /// Cancelled when the node first serves clients.
    in_service: CancellationToken,
}

impl ClusterNode {
    /// Starts listening for peers.
    pub async fn listen(config: &ClusterConfig, name: &str) -> Result<Self> {
        let ClusterConfig { mut address, bind, secret, join, bootstrap, is_gateway, .. } =
            config.clone();
        let mut seeds =
            Vec::from_iter(join.iter().flat_map(|list| list.split(',')).map(str::to_owned));
        let may_bootstrap = seeds.first().is_none_or(|first| *first == address);
        seeds.retain(|seed| *seed != address);
        ensure!(!bootstrap || may_bootstrap, "bootstrap excludes join with another node's address");
        let host = address.parse::<SocketAddr>().ok().map(|address| address.ip());
        ensure!(
            !host.as_ref().is_some_and(IpAddr::is_unspecified),
            "cluster needs an address that the other nodes can reach, which {address} is not"
        );
        let bind_addresses = match bind {
            Some(bind) => vec![bind],
            None => resolve_bind_addresses(&address).await?,
        };
        let transport =
            Arc::new(Tls::listen(&bind_addresses, secret.reveal(), crypto::provider()).await?);
        if let Some(host) = address.strip_suffix(":0") {
            address = format!("{host}:{}", transport.address()?.port());
        }
        let node_info = NodeInfo { name: name.into(), address, is_gateway };
        Ok(Self {
            node_info,
            seeds,
            may_bootstrap,
            bootstrap,
            transport,
            enrollment: None,
            startup: None,
            cluster: None,
            stopping: CancellationToken::new(),
            in_service: CancellationToken::new(),
        })
    }

    /// Decides how `broker`, a single node, becomes a member, and closes it. Its data directory must
    /// then be [opened as a new node](Broker::open_as_new_node).
    pub async fn plan_enrollment(&mut self, broker: Broker, config: &Config) -> Result<()> {
        let is_empty = broker.is_empty();
        ensure!(is_empty || self.may_bootstrap, Error::HasData);
        ensure!(
            !self.may_bootstrap || !self.node_info.is_gateway,
            "a gateway needs a cluster to join"
        );
        self.enrollment = Some(match self.may_bootstrap {
            false => Enrollment::Join,
            true if is_empty && !self.bootstrap => Enrollment::BootstrapOrJoin,
            true => Enrollment::Bootstrap,
        });
        let mqtt = config.mqtt;
        let close = move || {
            // Only a single node recovers the MQTT session state that a crash or an older release
            // has left.
            drop(Mqtt::with_settings(broker.clone(), mqtt));
            broker.close()
        };
        Ok(spawn_blocking(close).await??)
    }

    /// Enrolls the node if it is new and runs its groups, in the background. Waits until it is in
    /// service, a timeout elapses or `interrupt` is cancelled. Returns whether it is in service.
    pub async fn start(
        &mut self,
        broker: &Broker,
        on_failure: impl Fn(String) + Clone + Send + Sync + 'static,
        interrupt: &CancellationToken,
    ) -> Result<bool> {
        let broker_handle =
            broker.as_replica().context("the data directory does not belong to a cluster")?;
        let (startup_timeout, service_timeout) = match self.enrollment {
            None => (Duration::MAX, QUORUM_TIMEOUT),
            Some(Enrollment::Bootstrap) => (Duration::MAX, FIRST_START_TIMEOUT),
            Some(Enrollment::Join) => (JOIN_TIMEOUT, FIRST_START_TIMEOUT),
            Some(Enrollment::BootstrapOrJoin) => (PEER_TIMEOUT, FIRST_START_TIMEOUT),
        };
        let mut startup = self.spawn_startup(broker_handle, on_failure);
        match interrupt.run_until_cancelled(timeout(startup_timeout, &mut startup)).await {
            Some(Ok(outcome)) => self.cluster = outcome??,
            Some(Err(_)) | None => {
                self.startup = Some(startup);
                return Ok(false);
            }
        }
        let in_service = timeout(service_timeout, self.in_service.cancelled());
        if let Some(Err(_)) = interrupt.run_until_cancelled(in_service).await {
            tracing::warn!("clients are refused until a majority of the cluster is reached");
        }
        Ok(self.in_service.is_cancelled())
    }

    /// Waits until the node first serves clients.
    pub fn wait_until_in_service(&self) -> impl Future<Output = ()> + Send + use<> {
        self.in_service.clone().cancelled_owned()
    }

    /// The task's error also goes to `on_failure`, since the start may no longer be waiting for it.
    fn spawn_startup(
        &mut self,
        broker_handle: ReplicaHandle,
        on_failure: impl Fn(String) + Clone + Send + Sync + 'static,
    ) -> JoinHandle<Result<Option<Cluster>, Error>> {
        let (enrollment, node_info, transport) =
            (self.enrollment.take(), self.node_info.clone(), self.transport.clone());
        let (stopping, in_service) = (self.stopping.clone(), self.in_service.clone());
        let (seeds, report_failure) = (self.seeds.clone(), on_failure.clone());
        let startup = async move {
            if let Some(enrollment) = enrollment {
                let enrolling = enrollment.run(&broker_handle, &node_info, &transport, &seeds);
                let Some(outcome) = stopping.run_until_cancelled(enrolling).await else {
                    return Ok(None);
                };
                outcome?;
            }
            let cluster =
                Cluster::start(broker_handle, node_info, transport, Box::new(on_failure)).await?;
            let ready = cluster.wait_until_ready();
            tokio::spawn(stopping.run_until_cancelled_owned(async move {
                ready.await;
                in_service.cancel();
            }));
            Ok(Some(cluster))
        };
        tokio::spawn(async move {
            startup.await.inspect_err(|error: &Error| report_failure(error.to_string()))
        })
    }

    /// Transfers leadership where possible, stops the groups, and releases the broker.
    pub async fn stop(mut self) {
        self.stopping.cancel();
        if let Some(startup) = &mut self.startup
            && let Ok(Ok(Ok(cluster))) = timeout(SHUTDOWN_TIMEOUT, startup).await
        {
            self.cluster = cluster;
        }
        if let Some(cluster) = self.cluster.take() {
            let _ = timeout(SHUTDOWN_TIMEOUT, cluster.stop()).await;
        }
    }
}

/// Returns the addresses that `address`, which is `HOST:PORT`, resolves to. If the name does not resolve
/// yet, or only to [`OWN_HOST_NAME_ADDRESS`], returns those for all interfaces.
async fn resolve_bind_addresses(address: &str) -> Result<Vec<SocketAddr>> {
    let port = address.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    let port: u16 = port.with_context(|| format!("cluster must be HOST:PORT, and is {address}"))?;
    let mut resolved = Vec::from_iter(lookup_host(address).await.into_iter().flatten());
    if address.parse::<SocketAddr>().is_err() {
        resolved.retain(|resolved| resolved.ip() != OWN_HOST_NAME_ADDRESS);
    }
    let all_interfaces =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    Ok(if resolved.is_empty() { all_interfaces.into() } else { resolved })
}

impl Enrollment {
    async fn run(
        self,
        broker_handle: &ReplicaHandle,
        node_info: &NodeInfo,
        transport: &Tls,
        seeds: &[String],
    ) -> Result<(), Error> {
        match self {
            Self::Bootstrap => trivium_cluster::bootstrap(broker_handle, node_info),
            Self::Join => trivium_cluster::join(broker_handle, node_info, transport, seeds).await,
            Self::BootstrapOrJoin => {
                trivium_cluster::bootstrap_or_join(broker_handle, node_info, transport, seeds).await
            }
        }
    }
}

impl Drop for ClusterNode {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.startup.iter().for_each(JoinHandle::abort);
    }
}
