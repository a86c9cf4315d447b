//! Repeated SIGKILL under load from every protocol. `TRIVIUM_KILLS` sets the number of kills.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lapin::options::BasicConsumeOptions;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use trivium::Listener;

use crate::harness::amqp::{
    AmqpClient, ack, get_body_text, persistent_properties, receive_delivery,
};
use crate::harness::mqtt::{self, MqttClient, Packet, QoS};
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, HasListeners, with_timeout};

const DEFAULT_KILL_COUNT: u64 = 5;

/// How many messages a publisher sends before it waits for their confirms.
const BURST_SIZE: u64 = 40;

const SOURCES: [&str; 5] = ["amqp", "transaction", "qos1", "qos2", "stomp"];

/// State that the clients of one broker run share with the test.
#[derive(Clone)]
struct Workload {
    addresses: Vec<(Listener, SocketAddr)>,
    first_number: u64,
    /// Gets a permit whenever a burst has just been sent.
    bursts: Arc<Semaphore>,
    confirmed: Arc<Mutex<BTreeSet<String>>>,
    consumed: Arc<Mutex<Vec<String>>>,
}

impl HasListeners for Workload {
    fn address(&self, listener: Listener) -> SocketAddr {
        self.addresses.iter().find(|(other, _)| *other == listener).unwrap().1
    }
}

fn build_body(source: &str, number: u64) -> String {
    format!("{source} {number:0200}")
}

impl Workload {
    fn iter_bursts(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        (self.first_number..).step_by(BURST_SIZE as usize).map(|first| first..first + BURST_SIZE)
    }

    fn record_confirm(&self, source: &str, number: u64) {
        self.confirmed.lock().unwrap().insert(build_body(source, number));
    }

    async fn publish_with_confirms(self) {
        let amqp = AmqpClient::connect(&self).await;
        for burst in self.iter_bursts() {
            let mut confirms = Vec::new();
            for body in burst.clone().map(|number| build_body("amqp", number)) {
                let publish = amqp.basic_publish(
                    "amq.topic".into(),
                    "load".into(),
                    Default::default(),
                    body.as_bytes(),
                    persistent_properties(),
                );
                confirms.push(publish.await.unwrap());
            }
            self.bursts.add_permits(1);
            for (number, confirm) in burst.zip(confirms) {
                assert!(confirm.await.unwrap().is_ack());
                self.record_confirm("amqp", number);
            }
        }
    }

    async fn publish_in_transactions(self) {
        let amqp = AmqpClient::connect(&self).await.open_channel().await;
        amqp.tx_select().await.unwrap();
        for burst in self.iter_bursts() {
            for number in burst.clone() {
                amqp.publish(
                    "amq.topic",
                    "load",
                    build_body("transaction", number),
                    persistent_properties(),
                )
                .await;
            }
            amqp.tx_commit().await.unwrap();
            burst.for_each(|number| self.record_confirm("transaction", number));
        }
    }

    async fn publish_over_mqtt(self, source: &str, qos: QoS) {
        let mut device = MqttClient::connect_anonymous(&self).await;
        let id = |number| mqtt::to_packet_id((number % 60_000) as u16 + 1);
        for burst in self.iter_bursts() {
            for number in burst.clone() {
                device
                    .send_publish(
                        mqtt::build_publish("load", build_body(source, number), qos),
                        id(number),
                    )
                    .await;
            }
            self.bursts.add_permits(1);
            for number in burst.clone() {
                let expected = if qos == QoS::ExactlyOnce { mqtt::pubrec } else { mqtt::puback };
                assert_eq!(device.read_response().await, expected(id(number)));
                self.record_confirm(source, number);
            }
            for number in burst.filter(|_| qos == QoS::ExactlyOnce) {
                device.send(mqtt::pubrel(id(number))).await;
                assert!(matches!(device.read_response().await, Packet::PublishComplete(_)));
            }
        }
    }

    async fn publish_over_stomp(self) {
        let mut stomp = StompClient::connect(&self, Listener::Stomp).await;
        for burst in self.iter_bursts() {
            for number in burst.clone() {
                let head =
                    format!("SEND\ndestination:/topic/load\npersistent:true\nreceipt:{number}");
                stomp.send_frame(&head, build_body("stomp", number)).await;
            }
            self.bursts.add_permits(1);
            for number in burst {
                assert_eq!(stomp.read_receipt().await, number.to_string());
                self.record_confirm("stomp", number);
            }
        }
    }

    async fn consume(self) {
        let mut consumer = AmqpClient::connect(&self).await.consume("worked", 200).await;
        loop {
            let delivery = receive_delivery(&mut consumer).await;
            self.consumed.lock().unwrap().push(get_body_text(&delivery));
            ack(&delivery).await;
        }
    }

    fn spawn_clients(&self) -> JoinSet<()> {
        let mut clients = JoinSet::new();
        clients.spawn(self.clone().publish_with_confirms());
        clients.spawn(self.clone().publish_in_transactions());
        clients.spawn(self.clone().publish_over_mqtt("qos1", QoS::AtLeastOnce));
        clients.spawn(self.clone().publish_over_mqtt("qos2", QoS::ExactlyOnce));
        clients.spawn(self.clone().publish_over_stomp());
        clients.spawn(self.clone().consume());
        clients
    }
}

async fn consume_all(amqp: &AmqpClient, queue: &str) -> Vec<String> {
    let count = amqp.get_ready_count(queue).await.unwrap() as usize;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut consumer =
        amqp.basic_consume(queue.into(), "".into(), options, Default::default()).await.unwrap();
    let mut bodies = Vec::new();
    while bodies.len() < count {
        bodies.push(get_body_text(&receive_delivery(&mut consumer).await));
    }
    bodies
}

/// Asserts that every confirmed message was received, in each publisher's order.
fn assert_complete_and_ordered(confirmed: &BTreeSet<String>, received: &[&String]) {
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for body in received {
        by_source.entry(body.split_once(' ').unwrap().0).or_default().push(body);
    }
    for source in SOURCES {
        assert!(by_source[source].is_sorted_by(|a, b| a < b), "{source} is repeated or reordered");
    }
    let received = BTreeSet::from_iter(received.iter().copied());
    assert_eq!(
        confirmed.iter().filter(|body| !received.contains(body)).count(),
        0,
        "confirmed messages were lost"
    );
}

#[tokio::test]
async fn no_confirmed_message_is_lost() {
    let kill_count = std::env::var("TRIVIUM_KILLS")
        .map_or(DEFAULT_KILL_COUNT, |kill_count| kill_count.parse().unwrap());
    let mut broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    for queue in ["worked", "untouched"] {
        amqp.declare_bound_queue(queue, "amq.topic", "load").await;
    }
    let (confirmed, consumed) =
        (Arc::<Mutex<BTreeSet<_>>>::default(), Arc::<Mutex<Vec<_>>>::default());
    let mut rng = fastrand::Rng::with_seed(1);
    for run_index in 0..kill_count {
        let load = Workload {
            addresses: Listener::ALL
                .iter()
                .map(|&listener| (listener, broker.address(listener)))
                .collect(),
            first_number: run_index * BURST_SIZE * 1_000_000,
            bursts: Arc::new(Semaphore::new(0)),
            confirmed: confirmed.clone(),
            consumed: consumed.clone(),
        };
        let mut clients = load.spawn_clients();
        tokio::select! {
            _ = with_timeout("the load", load.bursts.acquire_many(rng.u32(40..200))) => {}
            failed = clients.join_next() => panic!("a client failed: {failed:?}"),
        }
        // The test has one thread, so the clients are stopped before they can see the kill.
        broker.crash_and_restart();
        clients.shutdown().await;
    }

    let amqp = AmqpClient::connect(&broker).await;
    let (untouched, remaining) =
        (consume_all(&amqp, "untouched").await, consume_all(&amqp, "worked").await);
    let (confirmed, consumed) = (confirmed.lock().unwrap(), consumed.lock().unwrap());
    assert_complete_and_ordered(&confirmed, &Vec::from_iter(&untouched));
    // A crash may cause an acknowledged message to be redelivered, so only first deliveries count.
    let mut seen = BTreeSet::new();
    assert_complete_and_ordered(
        &confirmed,
        &Vec::from_iter(consumed.iter().chain(&remaining).filter(|body| seen.insert(*body))),
    );
    let in_transactions = untouched.iter().filter(|body| body.starts_with("transaction"));
    assert_eq!(
        in_transactions.count() as u64 % BURST_SIZE,
        0,
        "a transaction was applied partially"
    );
    println!("{} messages confirmed through {kill_count} kills", confirmed.len());
}
