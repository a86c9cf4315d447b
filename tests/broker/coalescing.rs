//! Clients that write each message separately, and so are read once per tick.

use tokio::io::AsyncWriteExt;

use crate::harness::BrokerProcess;
use crate::harness::mqtt::*;

const BURST_COUNT: usize = 20;
const BURST_LENGTH: usize = 1000;

async fn send_burst(publisher: &mut MqttClient) {
    for number in 0..BURST_LENGTH {
        let message = build_publish("numbers", number.to_string(), AtMostOnce);
        publisher.send_publish(message, to_packet_id(1)).await;
    }
}

async fn receive_burst(subscriber: &mut MqttClient) {
    for number in 0..BURST_LENGTH {
        assert_eq!(get_payload_text(&subscriber.receive().await), number.to_string());
    }
}

async fn connect_subscriber(broker: &BrokerProcess) -> MqttClient {
    MqttClient::connect_and_subscribe(broker, clean_session(""), "numbers", AtMostOnce).await
}

#[tokio::test]
async fn the_end_of_a_burst_and_a_later_request_are_read_without_further_input() {
    let broker = BrokerProcess::start(&[]);
    let mut subscriber = connect_subscriber(&broker).await;
    let mut publisher = MqttClient::connect_anonymous(&broker).await;
    for _ in 0..BURST_COUNT {
        send_burst(&mut publisher).await;
        receive_burst(&mut subscriber).await;
        publisher.ping().await;
    }
}

#[tokio::test]
async fn a_burst_that_ends_with_a_close_is_delivered_whole() {
    let broker = BrokerProcess::start(&[]);
    let mut subscriber = connect_subscriber(&broker).await;
    for _ in 0..BURST_COUNT {
        let mut publisher = MqttClient::connect_anonymous(&broker).await;
        send_burst(&mut publisher).await;
        publisher.into_socket().shutdown().await.unwrap();
        receive_burst(&mut subscriber).await;
    }
}
