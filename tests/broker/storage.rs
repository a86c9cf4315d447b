//! The data directory's lock, and stored messages that cannot be read.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::amqp::*;
use crate::harness::cluster::{TestCluster, configure_node};
use crate::harness::http::{HttpClient, Json, assert_json_contains, json};
use crate::harness::{BrokerProcess, TestBroker, expect_command_error, wait_until, with_timeout};

const HEALTH_CHECK: &str = "health/checks/storage";

/// Flips one bit of each occurrence of `marker` in the log. A second call undoes that.
fn toggle_corruption(data_dir: &Path, marker: &str) {
    let path = data_dir.join("0000000000000000.log");
    let bytes = fs::read(&path).unwrap();
    let offsets = Vec::from_iter(memchr::memmem::find_iter(&bytes, &marker[1..]));
    assert!(!offsets.is_empty(), "{marker} is not in {}", path.display());
    let file = File::options().write(true).open(path).unwrap();
    for offset in offsets.into_iter().map(|offset| offset - 1) {
        file.write_all_at(&[bytes[offset] ^ 1], offset as u64).unwrap();
    }
}

/// Returns a restarted broker whose queue `bad` has a corrupt message, and whose queue `good` has
/// none.
async fn start_with_damaged_queue() -> BrokerProcess {
    let mut broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    for (queue, bodies) in [("bad", ["marker", "last"]), ("good", ["first", "last"])] {
        amqp.declare_queue(queue, table! {}).await;
        amqp.publish_to_queue(queue, &bodies).await;
    }
    amqp.connection.close(200, "OK".into()).await.unwrap();
    broker.stop(Signal::TERM);
    toggle_corruption(broker.data_dir(), "marker");
    broker.start_again();
    broker
}

async fn assert_get_is_refused(amqp: &AmqpClient) {
    let channel = amqp.open_channel().await;
    let result = with_timeout("a get", channel.basic_get("bad".into(), Default::default())).await;
    let (code, text) = expect_amqp_error(result);
    assert!(code == 406 && text.contains("queue 'bad' is quarantined"), "{code} {text}");
}

/// Hard links simulate a second host's mount: the files are shared, the directory's inode is not.
#[tokio::test]
async fn a_second_mount_of_a_data_directory_is_refused() {
    let broker = BrokerProcess::start(&[]);
    let second_mount = TempDir::new().unwrap();
    for entry in fs::read_dir(broker.data_dir()).unwrap().map(Result::unwrap) {
        fs::hard_link(entry.path(), second_mount.path().join(entry.file_name())).unwrap();
    }
    let mut check = BrokerProcess::new_command();
    check.args(["store", "check", "--data-dir"]).arg(second_mount.path());
    for mut command in [check, BrokerProcess::build_serve_command(second_mount.path())] {
        assert!(expect_command_error(&mut command).contains("is in use by another broker"));
    }
    AmqpClient::connect(&broker).await.declare_queue("q", table! {}).await;
}

#[test]
fn a_lock_on_the_directory_as_the_first_release_takes_it_excludes_a_broker() {
    let data_dir = TempDir::new().unwrap();
    let directory = File::open(data_dir.path()).unwrap();
    directory.lock().unwrap();
    let error = expect_command_error(&mut BrokerProcess::build_serve_command(data_dir.path()));
    assert!(error.contains("is in use by another broker"), "{error}");
}

#[tokio::test]
async fn a_damaged_message_quarantines_only_its_queue_and_nothing_is_deleted() {
    let mut broker = start_with_damaged_queue().await;
    let (amqp, http) = (AmqpClient::connect(&broker).await, HttpClient::as_guest(&broker));
    let _consumer = amqp.consume("bad", 0).await;
    wait_until("the quarantine", async || http.get_status("GET", HEALTH_CHECK).await == 503).await;
    assert_get_is_refused(&amqp).await;
    amqp.publish_to_queue("bad", &["new"]).await;
    assert_eq!(amqp.drain_queue("good").await, ["first", "last"]);

    let queue = http.get("queues/%2F/bad").await;
    assert_json_contains(&queue, json!({"state": "quarantined", "messages": 3}));
    let problem = queue["problem"].as_str().unwrap();
    assert!(problem.contains("0000000000000000.log is damaged at offset "), "{problem}");
    assert!(broker.read_log().contains(problem), "{}", broker.read_log());
    let health = http.request("GET", HEALTH_CHECK, Json::Null).await.json();
    assert_json_contains(
        &health,
        json!({"queues": [{"vhost": "/", "name": "bad", "problem": problem}]}),
    );
    assert_json_contains(&http.get("queues/%2F/good").await, json!({"state": "running"}));
    assert_eq!(http.get_status("GET", "health/checks/is-in-service").await, 200);

    assert!(broker.stop(Signal::TERM).success());
    toggle_corruption(broker.data_dir(), "marker");
    broker.start_again();
    assert_eq!(
        AmqpClient::connect(&broker).await.drain_queue("bad").await,
        ["marker", "last", "new"]
    );
}

#[tokio::test]
async fn purging_or_deleting_a_queue_ends_its_quarantine() {
    for path in ["queues/%2F/bad/contents", "queues/%2F/bad"] {
        let broker = start_with_damaged_queue().await;
        let (amqp, http) = (AmqpClient::connect(&broker).await, HttpClient::as_guest(&broker));
        assert_get_is_refused(&amqp).await;
        http.delete(path).await;
        assert_eq!(http.get_status("GET", HEALTH_CHECK).await, 200);
        amqp.declare_queue("bad", table! {}).await;
        amqp.publish_to_queue("bad", &["new"]).await;
        assert_eq!(amqp.drain_queue("bad").await, ["new"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_a_damaged_replica_stops_and_another_delivers_the_message() {
    // Without a cache, a message is read from disk for its delivery.
    let first = TestBroker::start_with(|config| {
        configure_node(config, "n0", None);
        config.settings.cache_bytes = 0;
    });
    let mut cluster = TestCluster::from_first_node(first.await, 3).await;
    let amqp = AmqpClient::connect(&cluster[1]).await;
    let mut queue_names = (0..).map(|number| format!("q{number}"));
    let queue = loop {
        let name = queue_names.next().unwrap();
        amqp.declare_queue(&name, table! {}).await;
        AmqpClient::connect(&cluster[0]).await.get_ready_count(&name).await.unwrap();
        if cluster.find_queue_leader(&name) == 0 {
            break name;
        }
    };
    amqp.publish_to_queue(&queue, &["marker"]).await;
    let node = cluster.take_node(0);
    node.server.broker().commit().unwrap();
    toggle_corruption(node.server.data_dir(), "marker");

    let mut consumer = amqp.consume(&queue, 0).await;
    with_timeout("the node's failure", node.server.failed()).await;
    let error = node.server.stop().await.unwrap_err().to_string();
    assert!(error.contains("is damaged at offset"), "{error}");
    assert_eq!(get_body_text(&receive_delivery(&mut consumer).await), "marker");
}
