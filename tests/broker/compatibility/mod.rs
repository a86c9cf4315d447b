//! Data directories written by a released binary open with all their content.
//!
//! `tests/fixtures/generate.py` writes the archives, and `content.py` there defines the content.

mod definitions;
mod mqtt;
mod queues;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::join_all;
use serde::Deserialize;
use tempfile::TempDir;
use trivium::broker::Clock;
use trivium::{ClusterConfig, Config, Listener, Server};

use crate::harness::amqp::AmqpClient;
use crate::harness::http::Json;
use crate::harness::{BrokerProcess, HasListeners, wait_until};

const DAY_MS: u64 = 86_400_000;

/// How far ahead of its creation each deadline in a fixture is.
const DELAY_MS: u64 = 50 * 365 * DAY_MS;

#[derive(Deserialize)]
struct Manifest {
    created_ms: u64,
    /// Empty for a single node.
    #[serde(default)]
    peer_addresses: Vec<String>,
    #[serde(default)]
    cluster_secret: String,
    /// The released binary's export.
    definitions: Json,
    /// The routing keys that the released binary's consistent hash sent to each queue.
    hashed_keys: BTreeMap<String, Vec<String>>,
}

/// The running nodes of an extracted archive. Their clock starts a day after its creation.
struct Fixture {
    servers: Vec<Server>,
    manifest: Manifest,
    now_ms: Arc<AtomicU64>,
    data_dirs: Vec<PathBuf>,
    _directory: TempDir,
}

impl Fixture {
    async fn start(name: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let archive = format!("{}/tests/fixtures/0.1.0/{name}.tar.xz", env!("CARGO_MANIFEST_DIR"));
        let mut tar = Command::new("tar");
        assert!(
            tar.args(["-xf", &archive, "-C"]).arg(directory.path()).status().unwrap().success()
        );
        let manifest = fs::read(directory.path().join("manifest.json")).unwrap();
        let manifest: Manifest = serde_json::from_slice(&manifest).unwrap();
        let now_ms = Arc::new(AtomicU64::new(manifest.created_ms + DAY_MS));
        let indexes = 0..manifest.peer_addresses.len().max(1);
        let data_dirs =
            Vec::from_iter(indexes.map(|index| directory.path().join(format!("n{index}"))));
        data_dirs.iter().for_each(|data_dir| assert_store_check_passes(data_dir));

        let start_node = async |(index, data_dir): (usize, &PathBuf)| {
            let mut config = Config::on_free_ports(data_dir);
            config.settings.node_name = format!("n{index}");
            config.settings.clock = Clock::Manual(now_ms.clone());
            let secret = manifest.cluster_secret.as_str();
            let address = manifest.peer_addresses.get(index);
            config.cluster = address.map(|address| ClusterConfig::new(address, secret.into()));
            Server::start(config).await.unwrap()
        };
        let servers = join_all(data_dirs.iter().enumerate().map(start_node)).await;
        let is_in_service = |server: &Server| {
            server.broker().admin().cluster().is_none_or(|status| {
                let is_stable =
                    status.groups.iter().all(|group| group.leader.is_some() && !group.is_moving);
                status.has_majority && is_stable && status.nodes.iter().all(|node| node.is_running)
            })
        };
        wait_until("all nodes to be in service", async || servers.iter().all(is_in_service)).await;
        Self { servers, manifest, now_ms, data_dirs, _directory: directory }
    }

    /// Sets the clock to `elapsed_ms` after the fixture's creation, and runs the due timers.
    fn set_clock(&self, elapsed_ms: u64) {
        self.now_ms.store(self.manifest.created_ms + elapsed_ms, Ordering::Relaxed);
        self.servers.iter().for_each(|server| server.broker().run_timers());
    }

    async fn stop(self) {
        for server in self.servers {
            server.stop().await.unwrap();
        }
        self.data_dirs.iter().for_each(|data_dir| assert_store_check_passes(data_dir));
    }
}

impl HasListeners for Fixture {
    fn address(&self, listener: Listener) -> SocketAddr {
        self.servers[0].address(listener)
    }
}

fn assert_store_check_passes(data_dir: &Path) {
    let mut command = BrokerProcess::new_command();
    let output = command.args(["store", "check", "--data-dir"]).arg(data_dir).output().unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"no damage found\n"), "{output:?}");
}

async fn verify_fixture(name: &str) {
    // A cluster's fixture has fixed peer addresses, so concurrent test runs use it one at a time.
    let lock = File::create(std::env::temp_dir().join(format!("trivium-{name}.lock"))).unwrap();
    lock.lock().unwrap();

    let fixture = Fixture::start(name).await;
    definitions::verify_export(&fixture).await;
    definitions::verify_users(&fixture).await;
    fixture.set_clock(DELAY_MS - DAY_MS);
    let amqp = AmqpClient::connect(&fixture).await;
    definitions::verify_routing(&amqp).await;
    queues::verify_messages(&amqp).await;
    queues::verify_plugin_state(&amqp, &fixture.manifest).await;
    queues::verify_before_deadlines(&amqp).await;
    mqtt::verify_subscriptions(&fixture).await;
    mqtt::verify_in_flight_packets(&fixture).await;
    mqtt::verify_before_deadlines(&fixture).await;

    fixture.set_clock(DELAY_MS + 2 * DAY_MS);
    queues::verify_after_deadlines(&amqp).await;
    mqtt::verify_after_deadlines(&fixture).await;
    // The will delay of a session that was connected counts from when the broker next loads it.
    fixture.set_clock(2 * DELAY_MS + 3 * DAY_MS);
    queues::verify_wills(&amqp).await;
    fixture.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_single_node_opens_after_a_kill() {
    verify_fixture("single-killed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_single_node_opens_after_an_orderly_stop() {
    verify_fixture("single-stopped").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_cluster_opens_after_a_kill() {
    verify_fixture("cluster-killed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_cluster_opens_after_an_orderly_stop() {
    verify_fixture("cluster-stopped").await;
}
