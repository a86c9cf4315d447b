//! A node with an empty data directory never starts a second cluster by itself.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};
use trivium::Config;

use super::{IN_SERVICE_CHECK, wait_until_in_service};
use crate::harness::amqp::*;
use crate::harness::cluster::{SECRET, TestCluster, configure_node};
use crate::harness::http::{HttpClient, Json};
use crate::harness::{
    BrokerProcess, HasListeners, StoppedBroker, TestBroker, expect_command_error, wait_until,
    with_timeout,
};

const SECRET_VARIABLE: (&str, &str) = ("TRIVIUM_CLUSTER_SECRET", SECRET);

/// Starts a process with an empty data directory and the documented flags.
fn start_empty_node(
    name: &str,
    address: &str,
    seed_address: &str,
    extra_flags: &[&str],
) -> BrokerProcess {
    let flags = ["--node-name", name, "--cluster", address, "--join", seed_address];
    BrokerProcess::start_with_env(&[&flags, extra_flags].concat(), &[SECRET_VARIABLE])
}

fn get_cluster_address(node: &BrokerProcess) -> &str {
    node.startup_lines.iter().find_map(|line| line.strip_prefix("cluster ")).unwrap().trim()
}

/// Waits until `is-in-service` fails with a reason that contains `expected`.
async fn wait_for_out_of_service_reason(node: &impl HasListeners, expected: &str) {
    let http = HttpClient::as_guest(node);
    wait_until(expected, async || {
        let response = http.request("GET", IN_SERVICE_CHECK, Json::Null).await;
        response.status == 503 && response.json()["reason"].as_str().unwrap().contains(expected)
    })
    .await;
}

/// Starts a cluster on a loopback address that other tests' listeners do not use, so that the port
/// of a stopped node stays free.
async fn start_cluster(size: usize) -> TestCluster {
    let set_address = |config: &mut Config| {
        config.cluster.as_mut().unwrap().address = "127.0.0.11:0".into();
    };
    let first = TestBroker::start_with(|config| {
        configure_node(config, "n0", None);
        set_address(config);
    });
    let mut cluster = TestCluster::from_first_node(first.await, 1).await;
    for _ in 1..size {
        cluster.add_node(set_address).await;
    }
    cluster.wait_until_stable().await;
    cluster
}

/// Stops a three-node cluster whose queue `q` holds a message, and deletes the bootstrap node's
/// data. Returns the three peer addresses, and the other two nodes.
async fn wipe_bootstrap_node() -> (Vec<String>, [StoppedBroker; 2]) {
    let mut cluster = start_cluster(3).await;
    let amqp = AmqpClient::connect(&cluster[1]).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["kept"]).await;
    let addresses =
        cluster.running_nodes().map(|node| node.server.cluster_address().unwrap().to_owned());
    let addresses = addresses.collect();
    let (_bootstrap_node, second, third) = tokio::join!(
        cluster.take_node(0).stop(),
        cluster.take_node(1).stop(),
        cluster.take_node(2).stop()
    );
    (addresses, [second, third])
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_bootstrap_node_that_starts_first_waits_and_then_joins() {
    let (addresses, [second, third]) = wipe_bootstrap_node().await;
    let bootstrap_node = start_empty_node("n0", &addresses[0], &addresses[0], &[]);
    wait_for_out_of_service_reason(&bootstrap_node, "the data directory is empty").await;
    assert!(
        bootstrap_node.read_log().contains("the data directory is empty"),
        "{}",
        bootstrap_node.read_log()
    );
    assert!(AmqpClient::log_in(&bootstrap_node, "guest", "guest", "%2f").await.is_err());
    assert_eq!(HttpClient::as_guest(&bootstrap_node).get_status("PUT", "vhosts/new").await, 503);

    let _peers = tokio::join!(second.start_at(&addresses[1]), third.start_at(&addresses[2]));
    wait_until_in_service(&bootstrap_node).await;
    assert_eq!(AmqpClient::connect(&bootstrap_node).await.drain_queue("q").await, ["kept"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_empty_nodes_do_not_bootstrap_while_a_member_of_the_old_cluster_runs() {
    let (addresses, [_, third]) = wipe_bootstrap_node().await;
    let _survivor = third.start_at(&addresses[2]).await;
    let (address, seed_address) = (addresses[1].clone(), addresses[0].clone());
    let second = std::thread::spawn(move || start_empty_node("n1", &address, &seed_address, &[]));
    let bootstrap_node = start_empty_node("n0", &addresses[0], &addresses[0], &[]);
    // `start_empty_node` returns after the node has retried joining for its whole start timeout.
    let second = second.join().unwrap();
    wait_for_out_of_service_reason(&second, "cannot join").await;
    wait_for_out_of_service_reason(&bootstrap_node, "it waits for the majority of its cluster")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_cluster_stops_confirming_when_a_member_of_the_first_connects() {
    let (addresses, [_, third]) = wipe_bootstrap_node().await;
    let bootstrap_node = start_empty_node("n0", &addresses[0], &addresses[0], &["--bootstrap"]);
    let new_node = start_empty_node("n3", "127.0.0.11:0", &addresses[0], &[]);
    let amqp = AmqpClient::connect(&bootstrap_node).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["confirmed"]).await;

    let _survivor = third.start_at(&addresses[2]).await;
    wait_for_out_of_service_reason(&bootstrap_node, "belongs to a different cluster").await;
    wait_for_out_of_service_reason(&new_node, "belongs to a different cluster").await;
    assert!(
        bootstrap_node.read_log().contains("belongs to a different cluster"),
        "{}",
        bootstrap_node.read_log()
    );
    let publish =
        amqp.basic_publish("".into(), "q".into(), Default::default(), b"", persistent_properties());
    let confirm = tokio::spawn(publish.await.unwrap());
    wait_until("connection.blocked", async || amqp.connection.status().blocked()).await;
    assert!(!confirm.is_finished());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_from_another_cluster_for_another_node_name_is_ignored() {
    let mut old_cluster = start_cluster(2).await;
    let address = old_cluster[1].server.cluster_address().unwrap().to_owned();
    let seed_address = old_cluster[0].server.cluster_address().unwrap();
    let old_cluster_node = start_empty_node("caller", "127.0.0.1:0", seed_address, &[]);
    old_cluster.take_node(1).stop().await;
    let unrelated = TestBroker::start_with(|config| {
        configure_node(config, "unrelated", None);
        config.cluster.as_mut().unwrap().address = address;
    });
    let unrelated = unrelated.await;
    wait_until("the connection attempt", async || {
        old_cluster_node.read_log().contains("it is a node of another cluster")
    })
    .await;
    assert_eq!(HttpClient::as_guest(&unrelated).get_status("GET", IN_SERVICE_CHECK).await, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bootstrap_node_waits_across_restarts_for_a_new_peer_and_then_imports_its_definitions() {
    let definitions = NamedTempFile::new().unwrap();
    fs::write(&definitions, r#"{"queues": [{"vhost": "/", "name": "imported"}]}"#).unwrap();
    let flags = ["--definitions", definitions.path().to_str().unwrap()];
    let mut bootstrap_node = start_empty_node("n0", "127.0.0.1:0", "127.0.0.1:0", &flags);
    assert!(bootstrap_node.stop(Signal::TERM).success());
    bootstrap_node.start_again();
    wait_for_out_of_service_reason(&bootstrap_node, "--bootstrap").await;

    let second = start_empty_node("n1", "127.0.0.1:0", get_cluster_address(&bootstrap_node), &[]);
    wait_until_in_service(&bootstrap_node).await;
    let amqp = AmqpClient::connect(&second).await;
    wait_until("the import", async || amqp.get_ready_count("imported").await.is_some()).await;
    amqp.publish_to_queue("imported", &["confirmed"]).await;
    assert_eq!(
        AmqpClient::connect(&bootstrap_node).await.drain_queue("imported").await,
        ["confirmed"]
    );
}

#[test]
fn bootstrap_requires_a_cluster_address_and_excludes_join() {
    let data_dir = TempDir::new().unwrap();
    for (flags, expected) in [
        (&[][..], "bootstrap needs cluster"),
        (&["--cluster=127.0.0.1:0", "--join=localhost:0"], "bootstrap excludes join"),
    ] {
        let mut command = BrokerProcess::build_serve_command(data_dir.path());
        let error =
            expect_command_error(command.arg("--bootstrap").args(flags).envs([SECRET_VARIABLE]));
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_ends_a_node_that_is_joining() {
    let unresponsive_seed = TcpListener::bind("127.0.0.1:0").unwrap();
    let (data_dir, log) = (TempDir::new().unwrap(), NamedTempFile::new().unwrap());
    let mut command = BrokerProcess::build_serve_command(data_dir.path());
    command.arg("--cluster=127.0.0.1:0").envs([SECRET_VARIABLE]);
    command.arg(format!("--join={}", unresponsive_seed.local_addr().unwrap()));
    let mut child = command.stdout(Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap();
    let has_tried = async || fs::read_to_string(&log).unwrap().contains("cannot join");
    wait_until("an attempt to join", has_tried).await;

    let signalled_at = Instant::now();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let status = with_timeout("the exit", tokio::task::spawn_blocking(move || child.wait())).await;
    assert!(status.unwrap().unwrap().success());
    assert!(signalled_at.elapsed() < Duration::from_secs(10));
}

#[test]
fn ctl_and_store_check_read_a_cluster_config_without_its_secret() {
    let directory = TempDir::new().unwrap();
    let config = directory.path().join("trivium.toml");
    fs::write(&config, "data-dir = 'data'\ncluster = '127.0.0.1:0'\n").unwrap();
    let mut serve = BrokerProcess::build_serve_command(&directory.path().join("data"));
    serve.arg("--config").arg(&config).envs([SECRET_VARIABLE]);
    let mut node = BrokerProcess::from_command(serve, directory);
    let assert_success = |subcommand: [&str; 2]| {
        let output = BrokerProcess::new_command()
            .args(subcommand)
            .arg("--config")
            .arg(&config)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    assert_success(["ctl", "ping"]);
    node.stop(Signal::TERM);
    assert_success(["store", "check"]);
}

/// Every node has the same seeds, of which one is not listening, and the first is the address of `a`.
#[tokio::test(flavor = "multi_thread")]
async fn nodes_with_the_same_seed_list_form_one_cluster() {
    let addresses = [(); 3]
        .map(|()| TcpListener::bind("127.0.0.12:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().to_string());
    let seeds = format!("{},127.0.0.12:1", addresses.join(","));
    let nodes = std::thread::scope(|scope| {
        let starts = [("a", 0), ("b", 1), ("c", 2)].map(|(name, index)| {
            let (address, seeds) = (&addresses[index], &seeds);
            scope.spawn(move || start_empty_node(name, address, seeds, &[]))
        });
        starts.map(|start| start.join().unwrap())
    });
    for node in &nodes {
        wait_until_in_service(node).await;
    }
    let names = HttpClient::as_guest(&nodes[2]).get_field_values("nodes", "name").await;
    assert_eq!(names, serde_json::json!(["a", "b", "c"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_advertises_another_address_than_it_binds_and_keeps_its_stored_name() {
    let node = TestBroker::start_with(|config| {
        configure_node(config, "stored", None);
        let cluster = config.cluster.as_mut().unwrap();
        (cluster.address, cluster.bind) = ("node.invalid:7".into(), "127.0.0.1:0".parse().ok());
    });
    let node = node.await.restart_with(|config| {
        config.settings.node_name = "default".into();
        config.cluster.as_mut().unwrap().keeps_stored_name = true;
    });
    let node = node.await;
    let overview = HttpClient::as_guest(&node).get("cluster").await;
    assert_eq!(overview["node"], "stored");
    assert_eq!(overview["nodes"][0]["address"], "node.invalid:7");
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_each_list_themselves_first_create_no_cluster() {
    let [a, b] = [(); 2]
        .map(|()| TcpListener::bind("127.0.0.12:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().to_string());
    let nodes = std::thread::scope(|scope| {
        let starts = [("a", &a, &b), ("b", &b, &a)].map(|(name, own, other)| {
            scope.spawn(move || start_empty_node(name, own, &format!("{own},{other}"), &[]))
        });
        starts.map(|start| start.join().unwrap())
    });
    // A node prints that it is ready only after the time in which it would have created one.
    for node in &nodes {
        wait_for_out_of_service_reason(node, "waits for a peer").await;
    }
}
