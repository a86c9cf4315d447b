//! Every queue operation works through any node.

use futures_util::StreamExt;
use lapin::options::*;
use lapin::{BasicProperties, Confirmation};
use trivium::Listener;
use trivium::broker::admin::{NewPassword, Permissions};

use super::{build_numbered_bodies, publish_batch};
use crate::harness::amqp::*;
use crate::harness::cluster::TestCluster;
use crate::harness::stomp::StompClient;
use crate::harness::{wait_until, with_timeout};

/// The checks share one cluster, since it takes seconds to form.
#[tokio::test(flavor = "multi_thread")]
async fn any_node_serves_any_queue() {
    let cluster = TestCluster::start(3).await;
    let nodes = [
        AmqpClient::connect(&cluster[0]).await,
        AmqpClient::connect(&cluster[1]).await,
        AmqpClient::connect(&cluster[2]).await,
    ];
    verify_order_and_counts(&nodes).await;
    verify_dispatch_and_requeue(&nodes).await;
    verify_cancel_is_visible_on_all_nodes(&nodes).await;
    verify_channel_prefetch(&nodes).await;
    verify_limits_and_dead_lettering(&nodes).await;
    verify_only_the_full_target_is_retried(&nodes).await;
    verify_exclusive_queues_and_direct_replies(&cluster, &nodes).await;
    verify_delay_and_deduplication(&nodes).await;
    verify_transactions(&nodes).await;
    verify_deletion_cancels_consumers(&nodes).await;
    verify_delete_if_empty_loses_no_confirmed_message(&nodes).await;
    verify_stomp_and_amqp_interoperate(&cluster, &nodes).await;
    verify_users_are_replicated(&cluster).await;
}

async fn verify_order_and_counts([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a.declare_queue("plain", table! {}).await;
    publish_batch(node_b, "plain", &build_numbered_bodies(0..500)).await;
    assert_eq!(node_c.get_ready_count("plain").await, Some(500));
    let first = node_a.get_message("plain").await.unwrap();
    assert_eq!(get_body_text(&first), "0");
    requeue(&first).await;
    assert!(node_a.get_message("plain").await.unwrap().redelivered);
    assert_eq!(node_b.queue_purge("plain".into(), Default::default()).await.unwrap(), 499);
    publish_batch(node_c, "plain", &build_numbered_bodies(0..20)).await;
    assert_eq!(node_b.drain_queue("plain").await, build_numbered_bodies(0..20));
    let other = node_c.open_channel().await;
    let inequivalent = other.queue_declare("plain".into(), Default::default(), table! {}).await;
    assert_eq!(expect_amqp_error(inequivalent).0, 406);
}

async fn verify_dispatch_and_requeue([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a.declare_queue("work", table! {}).await;
    let (leaving, staying) = (node_a.open_channel().await, node_b.open_channel().await);
    let (mut first, mut second) =
        (leaving.consume("work", 1).await, staying.consume("work", 1).await);
    let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
    let exclusive_result = node_c
        .open_channel()
        .await
        .basic_consume("work".into(), "".into(), exclusive, table! {})
        .await;
    assert_eq!(expect_amqp_error(exclusive_result).0, 403);
    node_c.publish_to_queue("work", &["1", "2", "3"]).await;
    let (unacked, acked) =
        (receive_delivery(&mut first).await, receive_delivery(&mut second).await);
    assert_eq!([get_body_text(&unacked), get_body_text(&acked)], ["1", "2"]);
    leaving.close(200, "".into()).await.unwrap();
    assert_eq!(node_c.get_ready_count("work").await, Some(2));
    ack(&acked).await;
    let redelivery = receive_delivery(&mut second).await;
    assert_eq!((get_body_text(&redelivery), redelivery.redelivered), ("1".into(), true));
}

async fn verify_cancel_is_visible_on_all_nodes(nodes: &[AmqpClient; 3]) {
    nodes[0].declare_queue("baton", table! {}).await;
    let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
    for node in nodes.iter().cycle().take(300) {
        let consumer = node.basic_consume("baton".into(), "".into(), exclusive, table! {}).await;
        let consumer = consumer.unwrap();
        node.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    }
}

async fn verify_channel_prefetch([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a.declare_queue("tasks", table! {}).await;
    let (worker, global) = (node_b.open_channel().await, BasicQosOptions { global: true });
    worker.basic_qos(1, global).await.unwrap();
    let mut tasks = worker.consume("tasks", 0).await;
    publish_batch(node_a, "tasks", &build_numbered_bodies(0..10)).await;
    let first = receive_delivery(&mut tasks).await;
    assert_eq!(node_c.get_ready_count("tasks").await, Some(9));
    worker.basic_qos(3, global).await.unwrap();
    let (second, third) = (receive_delivery(&mut tasks).await, receive_delivery(&mut tasks).await);
    assert_eq!(node_c.get_ready_count("tasks").await, Some(7));
    worker.basic_qos(1, global).await.unwrap();
    for task in [first, second, third] {
        ack(&task).await;
    }
    assert_eq!(get_body_text(&receive_delivery(&mut tasks).await), "3");
    assert_eq!(node_c.get_ready_count("tasks").await, Some(6));
}

async fn verify_only_the_full_target_is_retried([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a
        .declare_exchange("both", "x-delayed-message", table! { "x-delayed-type" => "fanout" })
        .await;
    node_a
        .declare_queue("narrow", table! { "x-max-length" => 1, "x-overflow" => "reject-publish" })
        .await;
    node_a
        .queue_bind("narrow".into(), "both".into(), "".into(), Default::default(), table! {})
        .await
        .unwrap();
    node_a.declare_bound_queue("wide", "both", "").await;
    node_b.publish_to_queue("narrow", &["in the way"]).await;
    node_b
        .publish(
            "both",
            "",
            "held",
            persistent_properties().with_headers(table! { "x-delay" => 1 }),
        )
        .await;
    wait_until("the first forwarding attempt", async || {
        node_c.get_ready_count("wide").await == Some(1)
    })
    .await;
    assert_eq!(
        receive_bodies(&mut node_c.open_channel().await.consume("narrow", 0).await, 2).await,
        ["in the way", "held"]
    );
    assert_eq!(node_c.drain_queue("wide").await, ["held"]);
}

async fn verify_limits_and_dead_lettering([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a
        .declare_queue("full", table! { "x-max-length" => 1, "x-overflow" => "reject-publish" })
        .await;
    node_b.publish_to_queue("full", &["fits"]).await;
    assert!(node_c.publish("", "full", "refused", persistent_properties()).await.is_nack());
    node_a.declare_queue("morgue", table! {}).await;
    let dead_letter_arguments = table! {
        "x-message-ttl" => 1,
        "x-dead-letter-exchange" => "",
        "x-dead-letter-routing-key" => "morgue",
    };
    node_b.declare_queue("fleeting", dead_letter_arguments).await;
    publish_batch(node_c, "fleeting", &build_numbered_bodies(0..50)).await;
    assert_eq!(
        receive_bodies(&mut node_a.open_channel().await.consume("morgue", 0).await, 50).await,
        build_numbered_bodies(0..50)
    );
}

async fn verify_exclusive_queues_and_direct_replies(
    cluster: &TestCluster,
    [_, node_b, node_c]: &[AmqpClient; 3],
) {
    let owner = AmqpClient::connect(&cluster[0]).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    owner.queue_declare("own".into(), exclusive, table! {}).await.unwrap();
    let locked =
        node_b.open_channel().await.queue_declare("own".into(), exclusive, table! {}).await;
    assert_eq!(expect_amqp_error(locked).0, 405);

    let (no_ack, direct) =
        (BasicConsumeOptions { no_ack: true, ..Default::default() }, "amq.rabbitmq.reply-to");
    let mut replies =
        node_c.basic_consume(direct.into(), "".into(), no_ack, table! {}).await.unwrap();
    node_c
        .publish("", "own", "ping", BasicProperties::default().with_reply_to(direct.into()))
        .await;
    let request = owner.get_message("own").await.unwrap();
    let reply_to = request.properties.reply_to().as_ref().unwrap().as_str();
    owner.publish("", reply_to, "pong", BasicProperties::default()).await;
    assert_eq!(get_body_text(&receive_delivery(&mut replies).await), "pong");

    owner.connection.close(200, "".into()).await.unwrap();
    wait_until("the exclusive queue's deletion", async || {
        node_b.open_channel().await.queue_declare("own".into(), exclusive, table! {}).await.is_ok()
    })
    .await;
}

async fn verify_delay_and_deduplication([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a
        .declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "direct" })
        .await;
    node_b.declare_bound_queue("due", "later", "k").await;
    node_c
        .publish(
            "later",
            "k",
            "second",
            persistent_properties().with_headers(table! { "x-delay" => 300 }),
        )
        .await;
    node_a.publish("later", "k", "first", persistent_properties()).await;
    let mut due = receive_bodies(&mut node_b.open_channel().await.consume("due", 0).await, 2).await;
    due.sort();
    assert_eq!(due, ["first", "second"]);

    node_a
        .declare_exchange("once", "x-message-deduplication", table! { "x-cache-size" => 100 })
        .await;
    node_a.declare_bound_queue("unique", "once", "").await;
    for (node, key) in
        [(node_a, "x"), (node_b, "x"), (node_c, "y"), (node_c, "x"), (node_a, "y"), (node_b, "end")]
    {
        let headers = table! { "x-deduplication-header" => key };
        assert!(
            node.publish("once", "", key, persistent_properties().with_headers(headers))
                .await
                .is_ack()
        );
    }
    assert_eq!(
        receive_bodies(&mut node_c.open_channel().await.consume("unique", 0).await, 3).await,
        ["x", "y", "end"]
    );
}

async fn verify_transactions([node_a, node_b, _]: &[AmqpClient; 3]) {
    for queue in ["from", "to"] {
        node_a.declare_queue(queue, table! {}).await;
    }
    node_a.publish_to_queue("from", &["moved"]).await;
    let mover = node_b.open_channel().await;
    mover.tx_select().await.unwrap();
    let delivery = mover.get_message("from").await.unwrap();
    assert_eq!(
        mover.publish("", "to", &delivery.data, persistent_properties()).await,
        Confirmation::NotRequested
    );
    ack(&delivery).await;
    assert_eq!(node_a.get_ready_count("to").await, Some(0));
    mover.tx_commit().await.unwrap();
    mover.close(200, "".into()).await.unwrap();
    assert_eq!(
        (node_a.get_ready_count("from").await, node_a.get_ready_count("to").await),
        (Some(0), Some(1))
    );
}

async fn verify_delete_if_empty_loses_no_confirmed_message([node_a, node_b, _]: &[AmqpClient; 3]) {
    let if_empty = QueueDeleteOptions { if_empty: true, ..Default::default() };
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    for (name, durable) in
        build_numbered_bodies(100..140).iter().zip([true, false].into_iter().cycle())
    {
        let (deleter, name) = (node_a.open_channel().await, &**name);
        let options = QueueDeclareOptions { durable, ..Default::default() };
        deleter.queue_declare(name.into(), options, table! {}).await.unwrap();
        let publish = async {
            let sent = node_b
                .basic_publish("".into(), name.into(), mandatory, b"x", persistent_properties())
                .await;
            sent.unwrap().await.unwrap()
        };
        let (deleted, confirmed) =
            tokio::join!(deleter.queue_delete(name.into(), if_empty), publish);
        assert!(deleted.is_err() || confirmed != Confirmation::Ack(None), "{name} is lost");
    }
}

async fn verify_deletion_cancels_consumers([node_a, node_b, node_c]: &[AmqpClient; 3]) {
    node_a.declare_queue("deleted", table! {}).await;
    let mut consumer = node_b.open_channel().await.consume("deleted", 0).await;
    let if_unused = QueueDeleteOptions { if_unused: true, ..Default::default() };
    assert_eq!(
        expect_amqp_error(
            node_c.open_channel().await.queue_delete("deleted".into(), if_unused).await
        )
        .0,
        406
    );
    node_c.queue_delete("deleted".into(), Default::default()).await.unwrap();
    assert!(with_timeout("the cancellation", consumer.next()).await.is_none());

    let auto_delete = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    node_a.queue_declare("passing".into(), auto_delete, table! {}).await.unwrap();
    let consumer = node_b.consume("passing", 0).await;
    node_b.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    assert_eq!(node_c.get_ready_count("passing").await, None);
}

async fn verify_stomp_and_amqp_interoperate(cluster: &TestCluster, [node_a, ..]: &[AmqpClient; 3]) {
    let mut listener = StompClient::connect(&cluster[1], Listener::Stomp).await;
    listener.subscribe("/topic/news", "").await;
    node_a.publish("amq.topic", "news", "from AMQP", persistent_properties()).await;
    StompClient::connect(&cluster[2], Listener::Stomp)
        .await
        .send("/topic/news", "from STOMP")
        .await;
    assert_eq!(listener.read_message().await.text(), "from AMQP");
    assert_eq!(listener.read_message().await.text(), "from STOMP");
}

async fn verify_users_are_replicated(cluster: &TestCluster) {
    let admin = cluster[0].server.broker().admin();
    admin.add_vhost("shop").unwrap();
    admin.put_user("ada", NewPassword::Plain("secret"), None).unwrap();
    let [user, vhost, configure, write, read] = ["ada", "shop", ".*", ".*", ".*"].map(String::from);
    admin.set_permissions(&Permissions { user, vhost, configure, write, read }).unwrap();
    let ada = AmqpClient::log_in(&cluster[1], "ada", "secret", "shop").await.unwrap();
    ada.declare_queue("orders", table! {}).await;
    cluster[2].server.broker().admin().delete_user("ada").unwrap();
    wait_until("the deleted user's connection to close", async || {
        !ada.connection.status().connected()
    })
    .await;
    assert!(AmqpClient::log_in(&cluster[0], "ada", "secret", "shop").await.is_err());
}
