//! Trivium's HTTP service: RabbitMQ's management API with some additions, Prometheus metrics, and
//! the files of the management UI.
//!
//! It translates between JSON and the core's [`Admin`](trivium_broker::admin::Admin), which
//! authorizes each operation. [`Http`] serves connections. Each route handler is a blocking
//! function from a `RequestContext` to a `Reply`, and `routes.rs` lists them all.

mod connection;
mod context;
mod csrf;
mod definitions;
mod dispatch;
mod error;
mod json;
mod json_writer;
mod limits;
mod list;
mod login;
mod memory;
mod message;
mod metrics;
mod peers;
mod protocols;
mod resources;
mod routes;
mod sampling;
mod sessions;
mod ui;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use trivium_broker::Broker;
use trivium_broker::adapter::COMPATIBLE_VERSION;

pub use crate::definitions::DefinitionsFile;
pub use crate::error::{ApiError, DETAIL_HEADER};
pub use crate::limits::{
    DEFINITIONS_BYTES_MAX, IDLE_TIMEOUT, PAGE_ITEMS_MAX, REQUEST_BYTES_BEFORE_LOGIN,
};
pub use crate::peers::MISSING_HEADER;
use crate::peers::RelayCache;
pub use crate::routes::list_routes;
use crate::sampling::Sampler;
use crate::sessions::Sessions;

const PRODUCT: &str = "Trivium";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Information about the server process that runs the broker.
pub struct ServerInfo {
    /// Each listener, under RabbitMQ's name for its protocol, such as `amqp/ssl`.
    pub listeners: Vec<(&'static str, SocketAddr)>,
    /// The data directory.
    pub data_dir: PathBuf,
    /// The bearer token that grants all permissions to local clients.
    pub local_token: String,
    /// When the listeners' certificate expires, in seconds since the Unix epoch.
    pub certificate_expiry: Box<dyn Fn() -> Option<i64> + Send + Sync>,
    /// Whether the server can accept another connection.
    pub has_connection_capacity: Box<dyn Fn() -> bool + Send + Sync>,
    /// Cancelled when the process must shut down. A shutdown request also cancels it.
    pub stopping: CancellationToken,
    /// Tracks all tasks that use the broker, so that shutdown can wait for them.
    pub tasks: TaskTracker,
}

/// Selects the routes and the authentication of a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    /// The API, the metrics and the UI, for authenticated users.
    Public,
    /// The API, the metrics and the UI, only for the [local token](ServerInfo::local_token).
    Local,
    /// Only the metrics, without authentication.
    Metrics,
}

/// A broker's HTTP service. Create one per broker, and clone it for each connection.
#[derive(Clone)]
pub struct Http {
    shared: Arc<SharedState>,
    router: Router,
}

struct SharedState {
    broker: Broker,
    server: ServerInfo,
    sessions: Sessions,
    sampler: Sampler,
    relay_cache: RelayCache,
    runtime: Handle,
    /// Limits the number of concurrently running handlers.
    permits: Arc<Semaphore>,
    memory: memory::RequestMemory,
}

impl Http {
    /// Starts sampling the broker's counters and serving requests from peers, until the node stops.
    ///
    /// On a full disk, it releases enough of the broker's reserve for the caller to write
    /// `server.local_token` to the data directory, without which `trivium ctl` cannot connect.
    pub fn start(broker: Broker, server: ServerInfo) -> Self {
        const TOKEN_FILE_BYTES: u64 = 64 << 10;
        if let Err(error) = broker.release_disk_reserve(TOKEN_FILE_BYTES) {
            tracing::warn!("cannot release disk space for the local token: {error}");
        }
        let shared = Arc::new(SharedState {
            memory: memory::RequestMemory::new(&broker),
            broker,
            server,
            sessions: Sessions::default(),
            sampler: Sampler::default(),
            relay_cache: RelayCache::default(),
            runtime: Handle::current(),
            permits: Arc::new(Semaphore::new(limits::CONCURRENT_REQUESTS_MAX)),
        });
        let this = Arc::downgrade(&shared);
        shared.broker.serve_peers(move |request| {
            this.upgrade()
                .map(|this| peers::handle_peer_request(&this, request))
                .unwrap_or_default()
        });
        let this = shared.clone();
        shared.server.tasks.spawn(async move {
            this.server.stopping.run_until_cancelled(sampling::run_sampler(this.clone())).await;
            this.relay_cache.close_all();
        });
        Self { router: dispatch::build_router(shared.clone()), shared }
    }
}

impl SharedState {
    /// Waits for a permit, and runs `work` on a blocking thread.
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> error::Result<T> {
        let permit = self.permits.clone().acquire_owned().await;
        let task = self.server.tasks.spawn_blocking(move || (work(), permit).0);
        task.await.map_err(ApiError::internal)
    }
}
