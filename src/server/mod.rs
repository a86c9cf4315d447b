//! A broker with its listeners: starting it, accepting connections, and stopping it.

mod buffer_pool;
mod cluster;
mod config;
mod connections;
mod driver;
mod http;
mod keepalive;
mod listeners;
mod protocols;
pub(crate) mod reload;
mod sockets;
mod startup;
mod tls;
mod websocket;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use trivium_broker::store::Disk;
use trivium_broker::store::disk::LocalDisk;
use trivium_broker::{Broker, DiscardReason, Workers};

pub use cluster::ClusterConfig;
use cluster::ClusterNode;
pub use config::Config;
use connections::ConnectionTable;
use driver::{AcceptedConnection, Scheduler, Ticker};
use keepalive::Keepalive;
use listeners::Handler;
pub use listeners::Listener;
use protocols::Protocols;
use tls::Tls;
pub use tls::{ClientCert, LoginFrom, TlsConfig};

/// File descriptors reserved for the store, so that connections cannot exhaust them.
const RESERVED_DESCRIPTORS: u64 = 64;

/// The delay after `accept` has failed.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A running broker. Call [`Server::stop`] for a graceful shutdown: dropping it guarantees only
/// that confirmed messages are kept.
pub struct Server {
    server_state: Arc<ServerState>,
    cluster_node: Option<ClusterNode>,
    workers: Workers,
    addresses: Vec<(Listener, SocketAddr)>,
    data_dir: PathBuf,
    failure: Arc<OnceLock<String>>,
    shutdown_guard: ShutdownGuard,
    /// Ends after all other tasks.
    timer_task: JoinHandle<()>,
    ctl_file: http::CtlFile,
}

/// The state shared by all of a server's tasks.
struct ServerState {
    broker: Broker,
    protocols: Protocols,
    /// Present if any listener uses TLS.
    tls: Option<Arc<Tls>>,
    keepalive: Keepalive,
    connections: ConnectionTable,
    scheduler: Scheduler,
    ticker: Ticker,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

/// Starts the shutdown, which disconnects all clients, when it is dropped.
struct ShutdownGuard(Arc<ServerState>);

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        self.0.broker.begin_stop();
        self.0.stopping.cancel();
    }
}

impl Server {
    /// Opens the data directory and starts listening.
    pub async fn start(config: Config) -> Result<Self> {
        Self::start_interruptibly(config, &CancellationToken::new()).await
    }

    /// Like [`Server::start`], but stops waiting for its cluster when `interrupt` is cancelled.
    pub(crate) async fn start_interruptibly(
        config: Config,
        interrupt: &CancellationToken,
    ) -> Result<Self> {
        let (tls, tls_watcher) = config.tls.clone().map(Tls::open).transpose()?.unzip();
        let disk = Arc::new(LocalDisk::open(&config.data_dir)?);
        let data_dir = disk.path().to_owned();
        let keepalive = Keepalive::new(config.tcp_keepalive)?;
        let ticker = Ticker::new().context("cannot create a timer")?;
        let (sockets, mut addresses) = sockets::bind_all(&config, keepalive)?;
        let name = &config.settings.node_name;
        let mut cluster_node = match &config.cluster {
            Some(cluster) => Some(ClusterNode::listen(cluster, name).await?),
            None => None,
        };
        let (broker, definitions) =
            startup::open_broker(disk, &config, cluster_node.as_mut()).await?;

        let (stopping, failure) = (CancellationToken::new(), Arc::new(OnceLock::new()));
        let (stop, first_failure, failing_broker) =
            (stopping.clone(), failure.clone(), broker.clone());
        let on_failure = move |reason| {
            first_failure.get_or_init(|| reason);
            failing_broker.begin_stop();
            stop.cancel();
        };
        let protocols = Protocols::new(&broker, &config);
        let workers = Workers::start(&broker, on_failure.clone())?;
        let is_in_service = match &mut cluster_node {
            Some(cluster_node) => {
                cluster_node.start(&broker, on_failure.clone(), interrupt).await?
            }
            None => true,
        };
        let tasks = TaskTracker::new();
        match (definitions, cluster_node.as_ref().filter(|_| !is_in_service)) {
            (Some(definitions), None) => definitions.import(broker.clone()).await?,
            (Some(definitions), Some(cluster_node)) => {
                let in_service = cluster_node.wait_until_in_service();
                let (in_service, broker) =
                    (stopping.clone().run_until_cancelled_owned(in_service), broker.clone());
                tasks.spawn(async move {
                    if in_service.await.is_some()
                        && let Err(error) = definitions.import(broker).await
                    {
                        on_failure(format!("{error:#}"));
                    }
                });
            }
            (None, _) => {}
        }

        let descriptors = rlimit::Resource::NOFILE.get_soft()?;
        let connections_max = descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(descriptors / 2);
        let server_state = Arc::new(ServerState {
            protocols,
            broker,
            tls,
            keepalive,
            connections: ConnectionTable::new(connections_max as usize),
            scheduler: Scheduler::new(),
            ticker,
            stopping: stopping.clone(),
            tasks,
        });
        let shutdown_guard = ShutdownGuard(server_state.clone());
        let timer_task = tokio::spawn(run_timers(server_state.clone()));
        if let Some(watcher) = tls_watcher {
            server_state.tasks.spawn(stopping.clone().run_until_cancelled_owned(watcher));
        }
        let (http, ctl_file) = http::start(&server_state, &addresses, &data_dir)?;
        for (socket, &(listener, _)) in sockets.into_iter().zip(&addresses) {
            let (accept_state, http) = (server_state.clone(), http.clone());
            server_state.spawn_accept_loop(listener, socket, move |stream, connection| {
                match listener.handler() {
                    Handler::Adapter(serve) => {
                        serve(&accept_state.protocols, listener, stream, connection)
                    }
                    Handler::Management | Handler::Prometheus => {
                        http::serve(&http, Some(listener), stream, connection);
                    }
                }
            });
        }
        addresses.truncate(config.listeners.len());
        Ok(Self {
            server_state,
            cluster_node,
            workers,
            addresses,
            data_dir,
            failure,
            shutdown_guard,
            timer_task,
            ctl_file,
        })
    }

    /// The address of each listener, without the additional sockets of [`Config::ipv6_loopback`].
    pub fn addresses(&self) -> &[(Listener, SocketAddr)] {
        &self.addresses
    }

    /// The address of `listener`.
    ///
    /// # Panics
    ///
    /// If the config did not include `listener`.
    pub fn address(&self, listener: Listener) -> SocketAddr {
        let found = self.addresses.iter().find(|(other, _)| *other == listener);
        found.unwrap_or_else(|| panic!("the server has no {listener} listener")).1
    }

    /// The address at which peers reach this node; `None` on a single node.
    pub fn cluster_address(&self) -> Option<&str> {
        self.cluster_node.as_ref().map(|cluster_node| &*cluster_node.node_info.address)
    }

    /// The absolute path of the data directory.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// The broker behind the listeners.
    pub fn broker(&self) -> &Broker {
        &self.server_state.broker
    }

    /// Reloads the TLS files now. Changes to them are also detected automatically within a second.
    pub fn reload_tls(&self) {
        if let Some(tls) = &self.server_state.tls {
            tls.reload();
        }
    }

    /// Waits until the broker has failed, in which case [`Server::stop`] returns the error, or
    /// until an administrator has requested a shutdown.
    pub async fn failed(&self) {
        self.server_state.stopping.cancelled().await;
    }

    /// Closes each client as its protocol requires, syncs, and releases the data directory.
    pub async fn stop(self) -> Result<()> {
        let Self {
            server_state,
            cluster_node,
            workers,
            failure,
            shutdown_guard,
            timer_task,
            ctl_file,
            ..
        } = self;
        tracing::info!("stopping");
        drop(shutdown_guard);
        timer_task.await?;
        if let Some(cluster_node) = cluster_node {
            cluster_node.stop().await;
        }
        let closed = spawn_blocking(move || {
            drop(workers);
            log_discards(&server_state.broker);
            if let Some(reason) = failure.get() {
                bail!("{reason}");
            }
            Ok(server_state.broker.close()?)
        })
        .await;
        drop(ctl_file);
        closed?
    }
}

impl ServerState {
    /// Passes each accepted connection to `serve`, until the server stops.
    fn spawn_accept_loop(
        self: &Arc<Self>,
        listener: Listener,
        socket: TcpListener,
        serve: impl Fn(TcpStream, AcceptedConnection) + Send + 'static,
    ) {
        let accepting = run_accept_loop(listener, socket, self.clone(), serve);
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(accepting));
    }
}

async fn run_accept_loop(
    listener: Listener,
    socket: TcpListener,
    server_state: Arc<ServerState>,
    serve: impl Fn(TcpStream, AcceptedConnection),
) {
    loop {
        let (stream, address) = match socket.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection for {listener}: {error}");
                server_state.connections.handle_accept_error(&error);
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        // This fails only if the peer has already disconnected.
        if stream.set_nodelay(true).is_ok() {
            let connection_id = server_state.connections.register(address).await;
            tracing::debug!(peer = %address, "{listener} connection");
            serve(
                stream,
                AcceptedConnection { address, server_state: server_state.clone(), connection_id },
            );
        }
    }
}

/// Wakes connections at their deadlines and ticks, and all of them at shutdown, until the last has ended.
async fn run_timers(server_state: Arc<ServerState>) {
    let stop = async {
        server_state.stopping.cancelled().await;
        server_state.connections.wake_all();
        server_state.tasks.close();
        server_state.tasks.wait().await;
    };
    tokio::select! {
        () = stop => {}
        () = server_state.connections.run_timers() => {}
        () = server_state.ticker.run() => {}
    }
}

fn log_discards(broker: &Broker) {
    for reason in DiscardReason::ALL {
        if let count @ 1.. = broker.discards().get(reason) {
            tracing::info!(reason = reason.name(), count, "messages discarded since the start");
        }
    }
}
