//! Node failure and recovery.

use lapin::options::QueueDeclareOptions;
use serde_json::json;
use trivium::broker::DiscardReason;

use super::{
    build_numbered_bodies, publish_batch, start_with_pausable_node,
    wait_until_balanced_on_three_nodes,
};
use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::http::HttpClient;
use crate::harness::raw_amqp::{
    RawAmqpClient, TuneParams, encode_frame, encode_header_frame, encode_publish_frame, method,
};
use crate::harness::{wait_until, with_timeout};

#[tokio::test(flavor = "multi_thread")]
async fn clients_of_other_nodes_continue_after_a_leader_fails() {
    let mut cluster = TestCluster::start(3).await;
    AmqpClient::connect(&cluster[0]).await.declare_queue("q", table! {}).await;
    let failed_node = cluster.find_queue_leader("q");
    let (failed_node_client, survivor) = (
        AmqpClient::connect(&cluster[failed_node]).await,
        AmqpClient::connect(&cluster[(failed_node + 1) % 3]).await,
    );
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    failed_node_client.queue_declare("own".into(), exclusive, table! {}).await.unwrap();
    publish_batch(&survivor, "q", &build_numbered_bodies(0..3)).await;
    let _unacknowledged = failed_node_client.get_message("q").await.unwrap();
    let mut consumer = survivor.consume("q", 10).await;
    let (acked, unacked) =
        (receive_delivery(&mut consumer).await, receive_delivery(&mut consumer).await);
    ack(&acked).await;

    drop(cluster.take_node(failed_node));
    publish_batch(&survivor, "q", &build_numbered_bodies(3..5)).await;
    let redelivery = receive_delivery(&mut consumer).await;
    assert_eq!((get_body_text(&redelivery), redelivery.redelivered), ("0".into(), true));
    // The consumer does not receive acknowledged or still outstanding deliveries again.
    assert_eq!(receive_bodies(&mut consumer, 2).await, build_numbered_bodies(3..5));
    ack(&unacked).await;
    let leader_admin = cluster[cluster.find_queue_leader("q")].server.broker().admin();
    wait_until("the acknowledgement", async || {
        leader_admin.queue("/", "q").unwrap().figures().messages() == 3
    })
    .await;
    wait_until("the deletion of the failed node's exclusive queue", async || {
        leader_admin.queue("/", "own").is_err()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn deliveries_from_a_failed_leader_can_still_be_acknowledged() {
    let mut cluster = TestCluster::start(3).await;
    AmqpClient::connect(&cluster[0]).await.declare_queue("q", table! {}).await;
    let failed_node = cluster.find_queue_leader("q");
    let plain = AmqpClient::connect(&cluster[(failed_node + 1) % 3]).await;
    publish_batch(&plain, "q", &build_numbered_bodies(0..3)).await;
    let in_transaction = plain.open_channel().await;
    in_transaction.tx_select().await.unwrap();
    let deliveries =
        [plain.get_message("q").await.unwrap(), in_transaction.get_message("q").await.unwrap()];

    drop(cluster.take_node(failed_node));
    cluster.wait_until_stable().await;
    for delivery in &deliveries {
        ack(delivery).await;
    }
    in_transaction.tx_commit().await.unwrap();
    wait_until("both acknowledgements", async || plain.get_ready_count("q").await == Some(1)).await;
    assert_eq!(plain.drain_queue("q").await, ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_single_active_consumer_stays_active_after_leader_failover() {
    let mut cluster = TestCluster::start(3).await;
    AmqpClient::connect(&cluster[0])
        .await
        .declare_queue("q", table! { "x-single-active-consumer" => true })
        .await;
    let failed_node = cluster.find_queue_leader("q");
    let nodes = [(failed_node + 1) % 3, (failed_node + 2) % 3];
    let clients = [
        AmqpClient::connect(&cluster[nodes[0]]).await,
        AmqpClient::connect(&cluster[nodes[1]]).await,
    ];
    let (mut first, mut second) =
        (clients[0].consume("q", 1).await, clients[1].consume("q", 1).await);
    let get_active_flags = |cluster: &TestCluster| {
        let queues = nodes.map(|node| cluster[node].server.broker().admin().queue("/", "q"));
        let consumers = queues.into_iter().flat_map(|queue| queue.unwrap().consumers());
        Vec::from_iter(consumers.map(|consumer| consumer.is_active))
    };
    wait_until("one consumer on standby", async || get_active_flags(&cluster) == [true, false])
        .await;

    drop(cluster.take_node(failed_node));
    clients[1].publish_to_queue("q", &["to the first"]).await;
    let delivery = receive_delivery(&mut first).await;
    ack(&delivery).await;
    clients[0].basic_cancel(first.tag(), Default::default()).await.unwrap();
    wait_until("the standby consumer to become active", async || {
        get_active_flags(&cluster) == [true]
    })
    .await;
    clients[0].publish_to_queue("q", &["to the second"]).await;
    assert_eq!(
        [get_body_text(&delivery), get_body_text(&receive_delivery(&mut second).await)],
        ["to the first", "to the second"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_minority_confirms_nothing_and_reports_the_reason() {
    let mut cluster = TestCluster::start(3).await;
    let (publisher, declarer) =
        (AmqpClient::connect(&cluster[0]).await, AmqpClient::connect(&cluster[0]).await);
    publisher.declare_queue("q", table! {}).await;
    let stopped = cluster.take_node(1).stop().await;
    drop(cluster.take_node(2));
    wait_until("the loss of the majority", async || !cluster[0].get_cluster_status().has_majority)
        .await;

    let publish = publisher.basic_publish(
        "".into(),
        "q".into(),
        Default::default(),
        b"",
        persistent_properties(),
    );
    let confirm = tokio::spawn(publish.await.unwrap().into_future());
    wait_until("connection.blocked", async || publisher.connection.status().blocked()).await;
    let (code, text) =
        expect_amqp_error(declarer.queue_declare("r".into(), Default::default(), table! {}).await);
    assert!(code == 541 && text.contains("no majority"), "{code} {text}");
    assert!(!confirm.is_finished());

    cluster.restore_node(1, stopped.start().await);
    assert!(with_timeout("the confirm", confirm).await.unwrap().unwrap().is_ack());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resumed_leader_expires_no_queue_that_is_in_use() {
    let (cluster, pausable_node) = start_with_pausable_node().await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    let admins = [0, 1].map(|node| cluster[node].server.broker().admin());
    let mut pausable_node_queues = Vec::new();
    for name in (0..).map(|number| format!("q{number}")) {
        amqp.declare_queue(&name, table! { "x-expires" => 3000 }).await;
        if !admins.iter().any(|admin| admin.queue("/", &name).unwrap().is_served_here()) {
            pausable_node_queues.push(name);
        }
        if pausable_node_queues.len() == 2 {
            break;
        }
    }
    let (used, unused) = (&pausable_node_queues[0], &pausable_node_queues[1]);

    pausable_node.pause();
    let mut consumer = amqp.consume(used, 1).await;
    wait_until("the unused queue to expire", async || admins[0].queue("/", unused).is_err()).await;
    pausable_node.resume();
    wait_until_balanced_on_three_nodes(&cluster).await;
    amqp.publish_to_queue(used, &["still here"]).await;
    assert_eq!(get_body_text(&receive_delivery(&mut consumer).await), "still here");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resumed_node_routes_by_bindings_added_during_its_pause() {
    let (cluster, pausable_node) = start_with_pausable_node().await;
    let (amqp, publisher) =
        (AmqpClient::connect(&cluster[0]).await, AmqpClient::connect(&pausable_node).await);
    publisher.publish("amq.fanout", "", "unrouted", persistent_properties()).await;

    pausable_node.pause();
    amqp.declare_bound_queue("new", "amq.fanout", "").await;
    let (exchange, options) = ("amq.fanout".into(), Default::default());
    let publish =
        publisher.basic_publish(exchange, "".into(), options, b"routed", persistent_properties());
    let confirm = publish.await.unwrap();
    pausable_node.resume();
    // The node closes its client connections instead if the cluster has marked it down by now.
    if with_timeout("the confirm", confirm.into_future())
        .await
        .is_ok_and(|confirmation| confirmation.is_ack())
    {
        assert_eq!(amqp.drain_queue("new").await, ["routed"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_split_by_a_pause_reaches_a_queue_declared_during_the_pause() {
    let (cluster, pausable_node) = start_with_pausable_node().await;
    let (amqp, mut raw_client) = (
        AmqpClient::connect(&cluster[0]).await,
        RawAmqpClient::open(&pausable_node, TuneParams::default()).await,
    );
    raw_client.send_method(1, method!(Confirm, confirm::Select { nowait: true })).await;
    raw_client
        .write(&[encode_publish_frame(1, "new"), encode_header_frame(1, 4, &[0, 0])].concat())
        .await;
    // The `open-ok` shows that the broker has read the preceding frames.
    raw_client.open_channel(2).await;

    pausable_node.pause();
    amqp.declare_queue("new", table! {}).await;
    raw_client.write(&encode_frame(3, 1, b"rest")).await;
    pausable_node.resume();
    if let (1, method!(Basic, basic::Ack { .. })) = raw_client.read_method().await {
        assert_eq!(amqp.drain_queue("new").await, ["rest"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_to_the_transient_queue_of_a_frozen_node_is_not_confirmed() {
    let (cluster, frozen) = start_with_pausable_node().await;
    let owner = AmqpClient::connect(&frozen).await;
    owner.queue_declare("transient".into(), Default::default(), table! {}).await.unwrap();
    let (publisher, other) =
        (AmqpClient::connect(&cluster[0]).await, AmqpClient::connect(&cluster[0]).await);
    other.declare_queue("durable", table! {}).await;
    publisher.publish_to_queue("transient", &["delivered"]).await;

    frozen.pause();
    let (exchange, key) = ("".into(), "transient".into());
    let publish =
        publisher.basic_publish(exchange, key, Default::default(), b"", persistent_properties());
    let confirm = publish.await.unwrap();
    other.publish_to_queue("durable", &["confirmed meanwhile"]).await;
    assert!(with_timeout("the nack", confirm.into_future()).await.unwrap().is_nack());
    assert_eq!(cluster[0].get_discard_count(DiscardReason::Purged), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_or_an_http_publish_to_the_transient_queue_of_a_frozen_node_fails() {
    let (cluster, frozen) = start_with_pausable_node().await;
    let owner = AmqpClient::connect(&frozen).await;
    owner.queue_declare("transient".into(), Default::default(), table! {}).await.unwrap();
    let connection = AmqpClient::connect(&cluster[0]).await.connection;
    let channel = connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    let (exchange, key) = ("".into(), "transient".into());
    channel
        .basic_publish(exchange, key, Default::default(), b"", persistent_properties())
        .await
        .unwrap();
    let http = HttpClient::as_guest(&cluster[0]);
    let body = json!({
        "routing_key": "transient", "payload": "", "payload_encoding": "string", "properties": {},
    });

    frozen.pause();
    let publish = http.request("POST", "/api/exchanges/%2F/amq.default/publish", body);
    let (response, commit) = tokio::join!(publish, channel.tx_commit());
    assert_eq!((response.status, expect_amqp_error(commit).0), (400, 406));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_letter_is_not_repeated_while_another_of_its_queues_is_unreachable() {
    let (cluster, frozen) = start_with_pausable_node().await;
    let (owner, amqp) =
        (AmqpClient::connect(&frozen).await, AmqpClient::connect(&cluster[0]).await);
    owner.queue_declare("transient".into(), Default::default(), table! {}).await.unwrap();
    owner.bind_queue("transient", "amq.fanout", "", table! {}).await;
    amqp.declare_bound_queue("dead", "amq.fanout", "").await;
    let arguments = table! { "x-dead-letter-exchange" => "amq.fanout", "x-message-ttl" => 0 };
    amqp.declare_queue("source", arguments).await;

    frozen.pause();
    amqp.publish_to_queue("source", &["once"]).await;
    let count_purged = || {
        cluster
            .running_nodes()
            .map(|node| node.get_discard_count(DiscardReason::Purged))
            .sum::<u64>()
    };
    wait_until("the node to be marked down", async || count_purged() > 0).await;
    // Dead letters leave in order, so a repetition would precede this one.
    amqp.publish_to_queue("source", &["last"]).await;
    assert_eq!(receive_bodies(&mut amqp.consume("dead", 0).await, 2).await, ["once", "last"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_loses_and_repeats_nothing() {
    let mut cluster = TestCluster::start(3).await;
    cluster.add_node(|config| config.cluster.as_mut().unwrap().is_gateway = true).await;
    let amqp = AmqpClient::connect(&cluster[3]).await;
    amqp.declare_queue("q", table! {}).await;
    let mut consumer = amqp.open_channel().await.consume("q", 20).await;
    for node in 0..3 {
        let bodies = build_numbered_bodies(node * 1000..(node + 1) * 1000);
        let consuming = async {
            for body in &bodies {
                let delivery = receive_delivery(&mut consumer).await;
                assert_eq!(get_body_text(&delivery), *body);
                ack(&delivery).await;
            }
        };
        let restart = cluster.take_node(node as usize).restart();
        let ((), (), restarted) =
            tokio::join!(publish_batch(&amqp, "q", &bodies), consuming, restart);
        cluster.restore_node(node as usize, restarted);
        cluster.wait_until_stable().await;
    }
    let groups = cluster[3].get_cluster_status().groups;
    assert!(groups.iter().flat_map(|group| &group.replicas).all(|(name, _)| name != "n3"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_auto_delete_queue_is_deleted_when_its_last_consumer_fails_with_its_leader() {
    let mut cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    let options = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    for name in ["consumed", "unused"] {
        amqp.queue_declare(name.into(), options, table! {}).await.unwrap();
    }
    let leader = cluster.find_queue_leader("consumed");
    let consumer = AmqpClient::connect(&cluster[leader]).await;
    let _deliveries = consumer.consume("consumed", 1).await;
    // The confirm shows that the shard has replicated all earlier changes.
    consumer.publish_to_queue("consumed", &["unacknowledged"]).await;

    drop(cluster.take_node(leader));
    let admin = cluster[(leader + 1) % 3].server.broker().admin();
    wait_until("the deletion", async || admin.queue("/", "consumed").is_err()).await;
    assert!(admin.queue("/", "unused").is_ok());
}
