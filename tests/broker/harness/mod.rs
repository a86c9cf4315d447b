//! In-process test brokers, and wait helpers.

pub mod amqp;
pub mod cluster;
pub mod http;
pub mod mqtt;
mod process;
pub mod raw_amqp;
pub mod stomp;
pub mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tempfile::TempDir;
use trivium::broker::{Clock, DiscardReason};
use trivium::{Config, Listener, Server};

pub use process::{BrokerProcess, expect_command_error};

/// The timeout of every wait. A passing test stays far below it, even on a loaded machine.
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A broker or tunnel that clients can connect to.
pub trait HasListeners {
    fn address(&self, listener: Listener) -> SocketAddr;
}

/// An in-process broker with its own temporary data directory.
pub struct TestBroker {
    pub server: Server,
    config: Config,
    data_dir: TempDir,
}

/// The configuration and data directory of a stopped broker.
pub struct StoppedBroker {
    config: Config,
    pub data_dir: TempDir,
}

impl StoppedBroker {
    pub async fn start_with(mut self, configure: impl FnOnce(&mut Config)) -> TestBroker {
        configure(&mut self.config);
        self.start().await
    }

    pub async fn start(self) -> TestBroker {
        let Self { config, data_dir } = self;
        TestBroker { server: Server::start(config.clone()).await.unwrap(), config, data_dir }
    }
}

impl TestBroker {
    pub async fn start() -> Self {
        Self::start_with(|_| ()).await
    }

    /// Starts a broker whose clock moves only through [`TestBroker::advance_clock`].
    pub async fn with_manual_clock() -> Self {
        let now = Arc::new(AtomicU64::new(Clock::System.now().0));
        Self::start_with(|config| config.settings.clock = Clock::Manual(now)).await
    }

    /// Advances the manual clock by `duration_ms`, and runs the timers that are due.
    pub fn advance_clock(&self, duration_ms: u64) {
        let Clock::Manual(now) = &self.config.settings.clock else {
            panic!("advance_clock requires a manual clock")
        };
        now.fetch_add(duration_ms, Ordering::Relaxed);
        self.server.broker().run_timers();
    }

    pub async fn start_with(configure: impl FnOnce(&mut Config)) -> Self {
        let data_dir = TempDir::new().unwrap();
        let mut config = Config::on_free_ports(data_dir.path());
        configure(&mut config);
        StoppedBroker { config, data_dir }.start().await
    }

    /// Stops gracefully, and starts again with the same data directory and new ports.
    pub async fn restart(self) -> Self {
        self.restart_with(|_| ()).await
    }

    pub async fn restart_with(self, configure: impl FnOnce(&mut Config)) -> Self {
        self.stop().await.start_with(configure).await
    }

    pub async fn stop(self) -> StoppedBroker {
        self.server.stop().await.unwrap();
        StoppedBroker { config: self.config, data_dir: self.data_dir }
    }

    pub fn get_discard_count(&self, reason: DiscardReason) -> u64 {
        self.server.broker().discards().get(reason)
    }
}

impl HasListeners for TestBroker {
    fn address(&self, listener: Listener) -> SocketAddr {
        self.server.address(listener)
    }
}

/// Awaits `future`, and panics with `description` after [`TEST_TIMEOUT`].
pub async fn with_timeout<T>(description: &str, future: impl IntoFuture<Output = T>) -> T {
    let result = tokio::time::timeout(TEST_TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("timed out waiting for {description}"))
}

/// Polls `condition` until it is true, and panics with `description` after [`TEST_TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let mut poll_interval = tokio::time::interval(Duration::from_millis(5));
    with_timeout(description, async {
        while !condition().await {
            poll_interval.tick().await;
        }
    })
    .await;
}
