//! Bootstrapping, joining and leaving a cluster.

use std::collections::BTreeMap;

use tempfile::TempDir;
use trivium::broker::admin::NodeAction;
use trivium::{Config, Server};

use super::{build_numbered_bodies, publish_batch, wait_until_in_service};
use crate::harness::amqp::*;
use crate::harness::cluster::{SECRET, TestCluster, configure_node};
use crate::harness::mqtt::{
    AtLeastOnce, MqttClient, build_publish, build_retained, get_payload_text, persistent_session,
};
use crate::harness::{BrokerProcess, TestBroker, expect_command_error, wait_until, with_timeout};

#[tokio::test(flavor = "multi_thread")]
async fn a_single_node_grows_into_a_cluster_that_survives_its_loss() {
    let single = TestBroker::start_with(|config| config.settings.page_entries = 16).await;
    let amqp = AmqpClient::connect(&single).await;
    amqp.declare_queue("q", table! {}).await;
    publish_batch(&amqp, "q", &build_numbered_bodies(0..1000)).await;
    amqp.declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "fanout" })
        .await;
    amqp.publish(
        "later",
        "",
        "held",
        persistent_properties().with_headers(table! { "x-delay" => 3_600_000 }),
    )
    .await;
    MqttClient::connect_and_subscribe(&single, persistent_session("d"), "t", AtLeastOnce)
        .await
        .disconnect()
        .await;
    let mut publisher = MqttClient::connect_anonymous(&single).await;
    publisher.publish(build_publish("t", "queued", AtLeastOnce)).await;
    publisher.publish(build_retained("r", "value", AtLeastOnce)).await;

    let mut cluster = TestCluster::from_first_node(
        single.restart_with(|config| configure_node(config, "n0", None)).await,
        3,
    )
    .await;
    drop(cluster.take_node(0));
    let amqp = AmqpClient::connect(&cluster[1]).await;
    assert_eq!(
        receive_bodies(&mut amqp.consume("q", 0).await, 1000).await,
        build_numbered_bodies(0..1000)
    );
    let mut device =
        MqttClient::connect_and_subscribe(&cluster[2], persistent_session("d"), "r", AtLeastOnce)
            .await;
    assert_eq!(
        [get_payload_text(&device.receive().await), get_payload_text(&device.receive().await)],
        ["queued", "value"]
    );
    let later = cluster[1].server.broker().admin().exchange("/", "later").unwrap();
    assert_eq!(later.status().held, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_bootstrap_node_starts_no_second_cluster() {
    let mut cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[1]).await;
    amqp.declare_queue("q", table! {}).await;
    amqp.publish_to_queue("q", &["kept"]).await;
    let address = cluster[0].server.cluster_address().unwrap().to_owned();
    cluster.take_node(0).server.stop().await.unwrap();
    let bootstrap_node = TestBroker::start_with(|config| {
        configure_node(config, "n0", None);
        let cluster = config.cluster.as_mut().unwrap();
        (cluster.address, cluster.bootstrap) = (address, false);
    });
    let bootstrap_node = bootstrap_node.await;
    wait_until_in_service(&bootstrap_node).await;
    assert_eq!(AmqpClient::connect(&bootstrap_node).await.drain_queue("q").await, ["kept"]);
}

/// Returns, for each node name, how many shards the node leads and how many it replicates.
fn count_shards_per_node(node: &TestBroker) -> BTreeMap<String, (usize, usize)> {
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    for group in node.get_cluster_status().groups.into_iter().skip(1) {
        counts.entry(group.leader.unwrap()).or_default().0 += 1;
        group.replicas.into_iter().for_each(|(name, _)| counts.entry(name).or_default().1 += 1);
    }
    counts
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_are_rebalanced_when_nodes_join_leave_or_are_replaced() {
    let mut cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[1]).await;
    let queues = build_numbered_bodies(0..20);
    for queue in &queues {
        amqp.declare_queue(queue, table! {}).await;
        publish_batch(&amqp, queue, &build_numbered_bodies(0..10)).await;
    }
    cluster.add_node(|_| ()).await;
    cluster.wait_until_stable().await;
    assert_eq!(Vec::from_iter(count_shards_per_node(&cluster[0]).into_values()), [(6, 18); 4]);

    let admin = cluster[1].server.broker().admin();
    admin.manage_node("n0", NodeAction::Forget).unwrap();
    let removed_node = cluster.take_node(0);
    with_timeout("the node's removal", removed_node.server.failed()).await;
    let error = removed_node.server.stop().await.unwrap_err().to_string();
    assert_eq!(error, "this node has been removed from its cluster");

    drop(cluster.take_node(2));
    cluster.replace_node(2, |_| ()).await;
    wait_until("the replaced node's removal", async || {
        cluster[1].get_cluster_status().nodes.len() == 3
    })
    .await;
    cluster.wait_until_stable().await;
    assert_eq!(Vec::from_iter(count_shards_per_node(&cluster[1]).into_values()), [(8, 24); 3]);

    admin.manage_node("n1", NodeAction::Drain).unwrap();
    let error = admin.manage_node("n3", NodeAction::Drain).unwrap_err().to_string();
    assert!(error.contains("on 1 running node"), "{error}");
    admin.manage_node("n3", NodeAction::ForceDrain).unwrap();
    assert!(
        admin
            .manage_node("n2", NodeAction::Drain)
            .unwrap_err()
            .to_string()
            .contains("no other node")
    );
    cluster.wait_until_stable().await;
    assert_eq!(count_shards_per_node(&cluster[1]), [("n2".into(), (24, 24))].into());
    for queue in &queues {
        assert_eq!(amqp.drain_queue(queue).await, build_numbered_bodies(0..10));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_misconfigured_node_fails_to_start() {
    let first = TestBroker::start_with(|config| configure_node(config, "n0", None)).await;
    let get_start_error = async |data_dir: &TempDir, configure: &dyn Fn(&mut Config)| {
        let mut config = Config::on_free_ports(data_dir.path());
        configure_node(&mut config, "n1", Some(&first));
        configure(&mut config);
        format!("{:#}", Server::start(config).await.err().expect("expected the start to fail"))
    };
    let with_secret = |secret: &'static str| {
        move |config: &mut Config| config.cluster.as_mut().unwrap().secret = secret.into()
    };
    let empty = TempDir::new().unwrap();
    assert!(
        get_start_error(&empty, &with_secret("another secret, as long"))
            .await
            .ends_with("it has another secret")
    );
    assert!(
        get_start_error(&empty, &with_secret("short")).await.contains("at least 16 characters")
    );

    let used = TestBroker::start().await;
    AmqpClient::connect(&used).await.declare_queue("own", table! {}).await;
    let used = used.stop().await;
    assert!(get_start_error(&used.data_dir, &|_| ()).await.contains("holds data of its own"));
    assert_eq!(
        AmqpClient::connect(&used.start().await).await.get_ready_count("own").await,
        Some(0)
    );

    let other_node =
        TestBroker::start_with(|config| configure_node(config, "other", None)).await.stop().await;
    assert!(
        get_start_error(&other_node.data_dir, &|_| ())
            .await
            .ends_with("belongs to the node 'other'")
    );
    assert!(
        get_start_error(&other_node.data_dir, &|config| config.cluster = None)
            .await
            .ends_with("needs --cluster")
    );

    let mut command = BrokerProcess::build_serve_command(empty.path());
    assert!(
        expect_command_error(command.args(["--cluster", "127.0.0.1:0"]))
            .contains("TRIVIUM_CLUSTER_SECRET")
    );
    let mut command = BrokerProcess::build_serve_command(empty.path());
    command.args(["--cluster", "0.0.0.0:0"]).env("TRIVIUM_CLUSTER_SECRET", SECRET);
    assert!(expect_command_error(&mut command).contains("that the other nodes can reach"));
}
