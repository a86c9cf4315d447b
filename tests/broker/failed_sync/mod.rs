//! Recovery after a failed `fdatasync`, whose data is in the page cache but not on disk.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::amqp::*;
use crate::harness::{BrokerProcess, wait_until};

/// The body of the message whose sync fails.
const MARKER: &str = "body of the unsynced message";

/// Compiles `preload.c` into `output_directory`, and returns the library's path.
fn compile_preload_library(output_directory: &Path, failed: &Path, synced: &Path) -> PathBuf {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/failed_sync/preload.c");
    let library = output_directory.join("preload.so");
    let mut command = Command::new("cc");
    command.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library);
    command.arg(format!("-DMARKER=\"{MARKER}\""));
    command.arg(format!("-DFAILED_PATH=\"{}\"", failed.display()));
    command.arg(format!("-DSYNCED_PATH=\"{}\"", synced.display()));
    assert!(command.status().unwrap().success(), "{command:?} failed");
    library
}

/// Overwrites `MARKER` in the log with zeros, as a remount does by dropping the page cache.
fn discard_unsynced_bytes(data_dir: &Path) {
    let path = data_dir.join("0000000000000000.log");
    let mut bytes = fs::read(&path).unwrap();
    if let Some(offset) = memchr::memmem::find(&bytes, MARKER.as_bytes()) {
        bytes[offset..][..MARKER.len()].fill(0);
        fs::write(path, bytes).unwrap();
    }
}

#[tokio::test]
async fn messages_confirmed_after_a_failed_sync_and_a_restart_survive_a_remount() {
    let directory = TempDir::new().unwrap();
    let (failed, synced) = (directory.path().join("failed"), directory.path().join("synced"));
    let library = compile_preload_library(directory.path(), &failed, &synced);
    let variables = [("LD_PRELOAD", library.to_str().unwrap())];
    let mut broker = BrokerProcess::start_with_env(&[], &variables);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["before"]).await;
    let (exchange, key, body) = ("".into(), "q".into(), MARKER.as_bytes());
    // The broker may close the connection before this call returns.
    let _ =
        amqp.basic_publish(exchange, key, Default::default(), body, persistent_properties()).await;
    wait_until("the failed sync", async || failed.exists()).await;

    broker.crash_and_restart();
    AmqpClient::connect(&broker).await.publish_to_queue("q", &["after"]).await;
    broker.stop(Signal::KILL);
    if !synced.exists() {
        discard_unsynced_bytes(broker.data_dir());
    }

    broker.start_again();
    let mut bodies = AmqpClient::connect(&broker).await.drain_queue("q").await;
    // That message was never confirmed, so it may be kept or lost.
    bodies.retain(|body| body != MARKER);
    assert_eq!(bodies, ["before", "after"]);
}
