//! A client that waits for the cluster occupies no thread. These tests run their in-process nodes and
//! their clients on one thread, so a node that blocked it would get no response.

use futures_util::future::join_all;
use trivium::Listener;

use super::{build_numbered_bodies, start_with_pausable_node};
use crate::harness::amqp::*;
use crate::harness::mqtt::*;
use crate::harness::stomp::StompClient;

#[tokio::test]
async fn clients_that_wait_for_a_frozen_node_delay_no_other_client() {
    let (cluster, frozen) = start_with_pausable_node().await;
    let node = &cluster[0];
    let client_ids = build_numbered_bodies(0..200);
    let connect = |client_id: &String| MqttClient::connect(node, persistent_session(client_id));
    let mut devices = join_all(client_ids.iter().map(connect)).await;
    let (amqp, mut stomp) =
        (AmqpClient::connect(node).await, StompClient::connect(node, Listener::Stomp).await);
    let mut bystander = MqttClient::connect_anonymous(node).await;

    frozen.pause();
    let subscribe = async |device: &mut MqttClient| {
        assert_eq!(device.subscribe("news", options_with_qos(AtLeastOnce), 0).await, 1);
    };
    let mut waiting = Box::pin(async {
        tokio::join!(
            join_all(devices.iter_mut().map(subscribe)),
            amqp.declare_bound_queue("q", "amq.topic", "news"),
            stomp.subscribe("/topic/news", ""),
        )
    });
    tokio::select! {
        biased;
        _ = &mut waiting => panic!("the catalog did not wait for the frozen node"),
        () = async { for _ in 0..10 { bystander.ping().await } } => {}
    }
    waiting.await;

    bystander.publish(build_publish("news", "extra", AtLeastOnce)).await;
    for device in &mut devices {
        assert_eq!(get_payload_text(&device.receive().await), "extra");
    }
    assert_eq!(stomp.read_message().await.text(), "extra");
    assert_eq!(amqp.drain_queue("q").await, ["extra"]);
}

#[tokio::test]
async fn connects_with_one_client_id_take_turns_while_a_node_is_frozen() {
    let (cluster, frozen) = start_with_pausable_node().await;
    frozen.pause();
    let client_ids = build_numbered_bodies(0..12);
    let connect = |client_id: &String| MqttClient::connect(&cluster[0], clean_session(client_id));
    let mut attempts = join_all(client_ids.iter().flat_map(|id| [id; 3]).map(connect)).await;
    for same_client in attempts.chunks_mut(3) {
        let mut open_count = 0;
        for client in same_client {
            assert_eq!(client.connack.reason_code as u8, 0);
            client.send(Packet::PingRequest).await;
            open_count += u32::from(client.read_packet().await == Some(Packet::PingResponse));
        }
        assert_eq!(open_count, 1);
    }
}
