//! MQTT sessions move between nodes with their clients.

use futures_util::future::join_all;
use trivium::broker::Protocol;

use super::{build_numbered_bodies, start_with_pausable_node, wait_until_in_service};
use crate::harness::amqp::{AmqpClient, table};
use crate::harness::cluster::TestCluster;
use crate::harness::mqtt::*;
use crate::harness::wait_until;

#[tokio::test(flavor = "multi_thread")]
async fn sessions_move_between_nodes_with_their_clients() {
    let mut cluster = TestCluster::start(3).await;
    let mut publisher = MqttClient::connect_anonymous(&cluster[0]).await;
    verify_resume_on_another_node(&cluster, &mut publisher).await;
    verify_takeover_keeps_in_flight_messages(&cluster, &mut publisher).await;
    verify_concurrent_connects_are_each_accepted(&cluster).await;
    verify_qos2_state_is_replicated(&cluster).await;
    verify_retained_messages_are_replicated(&cluster, &mut publisher).await;
    verify_shared_subscription_spans_nodes(&cluster, &mut publisher).await;
    verify_wills_and_expiry_survive_node_failure(&mut cluster).await;
}

async fn verify_resume_on_another_node(cluster: &TestCluster, publisher: &mut MqttClient) {
    MqttClient::connect_and_subscribe(&cluster[1], persistent_session("away"), "a/#", AtLeastOnce)
        .await
        .disconnect()
        .await;
    publisher.publish(build_publish("a/b", "kept", AtLeastOnce)).await;
    let admin = cluster[0].server.broker().admin();
    assert_eq!(
        admin.session(Protocol::Mqtt, "/", "away").unwrap().subscriptions,
        [("a/#".into(), 1)]
    );
    let mut device = MqttClient::connect(&cluster[2], persistent_session("away")).await;
    assert!(device.connack.session_present);
    assert_eq!(get_payload_text(&device.receive().await), "kept");
    admin.delete_session(Protocol::Mqtt, "/", "away").unwrap();
    assert_eq!(device.read_disconnect_reason().await, 0x8e);
    assert!(
        !MqttClient::connect(&cluster[1], persistent_session("away")).await.connack.session_present
    );
}

async fn verify_takeover_keeps_in_flight_messages(
    cluster: &TestCluster,
    publisher: &mut MqttClient,
) {
    let mut old = MqttClient::connect_and_subscribe(
        &cluster[1],
        persistent_session("twin"),
        "t",
        AtLeastOnce,
    )
    .await;
    publisher.publish(build_publish("t", "1", AtLeastOnce)).await;
    let unacknowledged = old.receive_unacked().await;
    // The SUBACK is sent after the packet identifier has been stored.
    old.subscribe("other", options_with_qos(AtLeastOnce), 0).await;
    let mut new = MqttClient::connect(&cluster[2], persistent_session("twin")).await;
    assert_eq!(old.read_disconnect_reason().await, 0x8e);
    publisher.publish(build_publish("t", "2", AtLeastOnce)).await;
    let redelivery = new.receive().await;
    assert_eq!(
        (get_payload_text(&redelivery), redelivery.dup, redelivery.packet_id),
        ("1", true, unacknowledged.packet_id)
    );
    assert_eq!(get_payload_text(&new.receive().await), "2");

    let mut old =
        MqttClient::connect_and_subscribe(&cluster[0], clean_session("clean"), "c", AtMostOnce)
            .await;
    let mut new =
        MqttClient::connect_and_subscribe(&cluster[1], clean_session("clean"), "c", AtMostOnce)
            .await;
    assert_eq!(old.read_disconnect_reason().await, 0x8e);
    publisher.publish(build_publish("c", "live", AtMostOnce)).await;
    assert_eq!(get_payload_text(&new.receive().await), "live");
}

async fn verify_concurrent_connects_are_each_accepted(cluster: &TestCluster) {
    let connects =
        (0..20).map(|_| MqttClient::connect(&cluster[1], persistent_session("contended")));
    let competing_clients = futures_util::future::join_all(connects).await;
    let _last = MqttClient::connect(&cluster[1], persistent_session("contended")).await;
    for mut competing_client in competing_clients {
        assert_eq!(competing_client.read_disconnect_reason().await, 0x8e);
    }
}

async fn verify_qos2_state_is_replicated(cluster: &TestCluster) {
    let mut reader = MqttClient::connect_and_subscribe(
        &cluster[0],
        persistent_session("reader"),
        "once",
        ExactlyOnce,
    )
    .await;
    for node in [1, 2] {
        let mut writer = MqttClient::connect(&cluster[node], persistent_session("writer")).await;
        writer.send_publish(build_publish("once", "single", ExactlyOnce), to_packet_id(7)).await;
        assert_eq!(writer.read_response().await, pubrec(to_packet_id(7)));
    }
    MqttClient::connect_anonymous(&cluster[1])
        .await
        .publish(build_publish("once", "next", ExactlyOnce))
        .await;
    assert_eq!(
        get_payload_texts(&[reader.receive().await, reader.receive().await]),
        ["single", "next"]
    );
}

async fn verify_retained_messages_are_replicated(
    cluster: &TestCluster,
    publisher: &mut MqttClient,
) {
    publisher.publish(build_retained("r/1", "old", AtLeastOnce)).await;
    MqttClient::connect_anonymous(&cluster[1])
        .await
        .publish(build_retained("r/1", "new", AtLeastOnce))
        .await;
    let mut late = MqttClient::connect_and_subscribe(
        &cluster[2],
        persistent_session("late"),
        "r/+",
        AtLeastOnce,
    )
    .await;
    let value = late.receive().await;
    assert_eq!((get_payload_text(&value), value.retain), ("new", true));
}

async fn verify_shared_subscription_spans_nodes(cluster: &TestCluster, publisher: &mut MqttClient) {
    let filter = "$share/g/jobs";
    let mut first =
        MqttClient::connect_and_subscribe(&cluster[1], clean_session("w1"), filter, AtLeastOnce)
            .await;
    let mut second = MqttClient::connect_and_subscribe(
        &cluster[2],
        persistent_session("w2"),
        filter,
        AtLeastOnce,
    )
    .await;
    for job in ["1", "2"] {
        publisher.publish(build_publish("jobs", job, AtLeastOnce)).await;
    }
    assert_eq!(get_payload_texts(&[first.receive().await, second.receive().await]), ["1", "2"]);
    first.unsubscribe(filter).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    assert!(amqp.get_ready_count("mqtt-share-g/jobs").await.is_some());
    second.unsubscribe(filter).await;
    assert_eq!(amqp.get_ready_count("mqtt-share-g/jobs").await, None);
}

async fn verify_wills_and_expiry_survive_node_failure(cluster: &mut TestCluster) {
    let mut observer = MqttClient::connect_and_subscribe(
        &cluster[0],
        persistent_session("watcher"),
        "gone",
        AtLeastOnce,
    )
    .await;
    let will = |name: &str, delay_s| Some(build_will("gone", name, delay_s));
    let short_session = Connect {
        last_will: will("brief", 1),
        session_expiry_interval_secs: 2,
        ..persistent_session("brief")
    };
    MqttClient::connect_and_subscribe(&cluster[1], short_session, "x", AtLeastOnce)
        .await
        .drop_connection()
        .await;
    assert_eq!(get_payload_text(&observer.receive().await), "brief");
    let amqp = AmqpClient::connect(&cluster[0]).await;
    wait_until("the session's expiry", async || {
        amqp.get_ready_count("mqtt-subscription-brief").await.is_none()
    })
    .await;

    let connect_with_will = Connect { last_will: will("orphaned", 0), ..clean_session("orphaned") };
    let _client_with_will =
        MqttClient::connect_and_subscribe(&cluster[2], connect_with_will, "x", AtMostOnce).await;
    let _reconnecting_client =
        MqttClient::connect_and_subscribe(&cluster[2], clean_session("hasty"), "x", AtMostOnce)
            .await;
    drop(cluster.take_node(2));
    // Reconnecting does not wait until the previous node is marked down.
    MqttClient::connect_and_subscribe(&cluster[1], clean_session("hasty"), "x", AtMostOnce).await;
    assert_eq!(get_payload_text(&observer.receive().await), "orphaned");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_will_is_published_once_when_its_client_reconnects_to_another_node() {
    const DEVICE_COUNT: usize = 60;
    let cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    amqp.declare_bound_queue("wills", "amq.topic", "gone").await;
    let client_ids = build_numbered_bodies(0..DEVICE_COUNT as u32);
    let reconnect = async |client_id: &String| {
        let last_will = Some(build_will("gone", client_id, 0));
        let connect = Connect { last_will, ..clean_session(client_id) };
        drop(MqttClient::connect(&cluster[1], connect).await);
        MqttClient::connect(&cluster[2], clean_session(client_id)).await
    };
    let _clients = join_all(client_ids.iter().map(reconnect)).await;
    let has_all = async || amqp.get_ready_count("wills").await >= Some(DEVICE_COUNT as u32);
    wait_until("the wills", has_all).await;
    let mut wills = amqp.drain_queue("wills").await;
    wills.sort_by_key(|client_id| client_id.parse::<usize>().unwrap());
    assert_eq!(wills, client_ids);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_will_is_enqueued_once_if_its_node_fails_while_publishing_it() {
    const DEVICE_COUNT: u32 = 300;
    let mut cluster = TestCluster::start(3).await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    amqp.declare_bound_queue("wills", "amq.topic", "gone").await;
    let mut observer =
        MqttClient::connect_and_subscribe(&cluster[0], clean_session(""), "gone", AtMostOnce).await;
    let client_ids = build_numbered_bodies(0..DEVICE_COUNT);
    let connect = async |client_id: &String| {
        let last_will = Some(build_will("gone", client_id, 0));
        MqttClient::connect(&cluster[2], Connect { last_will, ..clean_session(client_id) }).await
    };
    drop(join_all(client_ids.iter().map(connect)).await);
    observer.receive().await;
    drop(cluster.take_node(2));

    // A CONNACK follows the session's will, whichever node has published it.
    let reconnect = |client_id: &String| MqttClient::connect(&cluster[1], clean_session(client_id));
    let _clients = join_all(client_ids.iter().map(reconnect)).await;
    let mut wills = amqp.drain_queue("wills").await;
    wills.sort_by_key(|client_id| client_id.parse::<usize>().unwrap());
    assert_eq!(wills, client_ids);
}

#[tokio::test(flavor = "multi_thread")]
async fn pipelined_retained_publishes_keep_their_order() {
    let cluster = TestCluster::start(3).await;
    let mut live =
        MqttClient::connect_and_subscribe(&cluster[1], clean_session("live"), "#", AtLeastOnce)
            .await;
    let mut publisher = MqttClient::connect_anonymous(&cluster[0]).await;
    let bodies = build_numbered_bodies(1..101);
    for (body, number) in bodies.iter().zip(1..) {
        let mut message = build_retained(&format!("topic/{}", number % 7), body, AtLeastOnce);
        message.retain = number % 30 != 0;
        publisher.send_publish(message, to_packet_id(number)).await;
    }
    for (body, number) in bodies.iter().zip(1..) {
        assert_eq!(publisher.read_response().await, puback(to_packet_id(number)));
        assert_eq!(get_payload_text(&live.receive().await), body);
    }
    let mut late = MqttClient::connect_and_subscribe(
        &cluster[2],
        clean_session("late"),
        "topic/2",
        AtLeastOnce,
    )
    .await;
    assert_eq!(get_payload_text(&late.receive().await), "100");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_completed_qos_2_delivery_is_not_repeated_after_a_node_fails() {
    let mut cluster = TestCluster::start(3).await;
    let client_ids = build_numbered_bodies(0..24);
    let subscribe = |client_id: &String| {
        MqttClient::connect_and_subscribe(
            &cluster[1],
            persistent_session(client_id),
            "once",
            ExactlyOnce,
        )
    };
    let mut subscribers = join_all(client_ids.iter().map(subscribe)).await;
    let mut publisher = MqttClient::connect_anonymous(&cluster[0]).await;
    publisher.publish(build_publish("once", "first", ExactlyOnce)).await;
    join_all(subscribers.iter_mut().map(MqttClient::receive)).await;

    drop(cluster.take_node(1));
    publisher.publish(build_publish("once", "second", ExactlyOnce)).await;
    let verify_resume = async |client_id: &String| {
        let mut subscriber = MqttClient::connect(&cluster[2], persistent_session(client_id)).await;
        // A PUBREL comes first if the failure has lost the record of the PUBCOMP.
        loop {
            if let Packet::Publish(message) = subscriber.read_packet().await.unwrap() {
                return assert_eq!(get_payload_text(&message), "second");
            }
        }
    };
    join_all(client_ids.iter().map(verify_resume)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_qos_2_publish_is_not_repeated_after_its_node_fails() {
    let (mut cluster, frozen) = start_with_pausable_node().await;
    let amqp = AmqpClient::connect(&cluster[0]).await;
    // Publishing to this queue must not wait for an election.
    let mut queue_names = (0..).map(|number| format!("q{number}"));
    let queue = loop {
        let name = queue_names.next().unwrap();
        amqp.declare_queue(&name, table! {}).await;
        if cluster[0].server.broker().admin().queue("/", &name).unwrap().is_served_here() {
            break name;
        }
    };
    amqp.bind_queue(&queue, "amq.topic", "once", table! {}).await;
    let _frozen_reader =
        MqttClient::connect_and_subscribe(&frozen, clean_session("reader"), "once", ExactlyOnce)
            .await;
    let mut writer = MqttClient::connect(&cluster[1], persistent_session("writer")).await;
    writer.publish(build_publish("other", "", ExactlyOnce)).await;

    // The packet identifier is recorded only once the frozen node has the message too.
    frozen.pause();
    let message = build_publish("once", "single", ExactlyOnce);
    writer.send_publish(message.clone(), to_packet_id(7)).await;
    wait_until("the message", async || amqp.get_ready_count(&queue).await == Some(1)).await;
    drop(cluster.take_node(1));
    frozen.resume();

    wait_until_in_service(&cluster[0]).await;
    let mut writer = MqttClient::connect(&cluster[0], persistent_session("writer")).await;
    writer.send_publish(Publish { dup: true, ..message.clone() }, to_packet_id(7)).await;
    assert_eq!(writer.read_response().await, pubrec(to_packet_id(7)));
    writer.send(pubrel(to_packet_id(7))).await;
    assert_eq!(writer.read_response().await, pubcomp(to_packet_id(7)));
    assert_eq!(amqp.get_ready_count(&queue).await, Some(1));

    // An equal message with the same identifier is a new one now.
    writer.send_publish(Publish { dup: true, ..message }, to_packet_id(7)).await;
    assert_eq!(writer.read_response().await, pubrec(to_packet_id(7)));
    assert_eq!(amqp.drain_queue(&queue).await, ["single", "single"]);
}
