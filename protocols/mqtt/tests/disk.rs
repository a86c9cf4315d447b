//! Tests the adapter on a simulated disk that syncs only on request, and can lose power or fill up.

use std::sync::Arc;
use std::task::Waker;

use bytes::Buf;
use trivium_broker::adapter::{Adapter, Output, Peer, Phase};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::{Broker, DiscardReason, Settings};
use trivium_mqtt::Mqtt;

const CONNACK_NEW: &[u8] = b"\x20\x02\0\0";
const CONNACK_RESUMED: &[u8] = b"\x20\x02\x01\0";
const PUBLISH_QOS_2: &[u8] = b"\x34\x06\0\x01t\0\x01x";
const PUBREC: &[u8] = b"\x50\x02\0\x01";
const PUBREL: &[u8] = b"\x62\x02\0\x01";
const PUBCOMP: &[u8] = b"\x70\x02\0\x01";

struct TestBroker {
    disk: SimulatedDisk,
    broker: Broker,
    mqtt: Mqtt,
}

struct TestClient(Box<dyn Adapter>);

impl TestBroker {
    fn open(disk: SimulatedDisk) -> Self {
        let settings = Settings { disk_free_limit_bytes: Some(1 << 30), ..Settings::default() };
        let broker = Broker::open(Arc::new(disk.clone()), settings).unwrap();
        Self { disk, mqtt: Mqtt::new(broker.clone()), broker }
    }

    /// Opens a broker on the data that would survive a power loss now.
    fn simulate_power_loss(&self) -> Self {
        let disk = self.disk.fork();
        disk.reboot();
        Self::open(disk)
    }

    /// Connects a 3.1.1 client with a stored session, and returns it with the broker's first
    /// output.
    fn connect(&self, client_id: &str) -> (TestClient, Vec<u8>) {
        let peer = Peer::in_process(Waker::noop().clone());
        let mut client = TestClient(Box::new(self.mqtt.accept(peer)));
        let len = client_id.len() as u8;
        let connect =
            [&[0x10, 12 + len], &b"\0\x04MQTT\x04\0\0\0\0"[..], &[len], client_id.as_bytes()];
        let response = self.send_and_sync(&mut client, &connect.concat());
        (client, response)
    }

    fn connect_subscriber(&self, client_id: &str, qos: u8) -> TestClient {
        let (mut client, _) = self.connect(client_id);
        let suback =
            self.send_and_sync(&mut client, &[b"\x82\x06\0\x01\0\x01t", &[qos][..]].concat());
        assert_eq!(suback, [0x90, 3, 0, 1, qos]);
        client
    }

    /// Sends `packet` and returns the response, asserting that it arrives only after a sync.
    #[track_caller]
    fn send_and_sync(&self, client: &mut TestClient, packet: &[u8]) -> Vec<u8> {
        assert_eq!(client.exchange(packet), b"", "the response was sent before the sync");
        self.broker.commit().unwrap();
        while self.broker.run_load().unwrap() {}
        client.exchange(b"")
    }
}

impl TestClient {
    /// Runs one receive and send cycle, and returns the output.
    fn exchange(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Output::default();
        assert_eq!(self.0.receive(input, &mut output), input.len());
        self.0.send(&mut output);
        output.copy_to_bytes(output.len()).into()
    }
}

#[test]
fn acknowledged_message_survives_power_loss() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    drop(fixture.connect_subscriber("reader", 1));
    let (mut writer, _) = fixture.connect("writer");
    let publish = b"\x32\x06\0\x01t\0\x01x";
    assert_eq!(fixture.send_and_sync(&mut writer, publish), b"\x40\x02\0\x01");
    assert_eq!(
        fixture.simulate_power_loss().connect("reader").1,
        [CONNACK_RESUMED, publish].concat()
    );
}

#[test]
fn acknowledged_retained_message_survives_power_loss() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    let (mut writer, _) = fixture.connect("writer");
    let publish = b"\x33\x06\0\x01t\0\x01x";
    assert_eq!(fixture.send_and_sync(&mut writer, publish), b"\x40\x02\0\x01");

    let fixture = fixture.simulate_power_loss();
    let (mut reader, connack) = fixture.connect("reader");
    assert_eq!(connack, CONNACK_NEW);
    // The packet stays in the input while the message is read from disk.
    let subscribe = b"\x82\x06\0\x01\0\x01t\x01";
    assert_eq!(reader.0.receive(subscribe, &mut Output::default()), 0);
    assert!(fixture.broker.run_load().unwrap());
    let response = fixture.send_and_sync(&mut reader, subscribe);
    assert_eq!(response, [&b"\x90\x03\0\x01\x01"[..], publish].concat());
}

#[test]
fn each_qos_2_step_is_durable_before_its_response() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    let (mut reader, (mut writer, _)) =
        (fixture.connect_subscriber("reader", 2), fixture.connect("writer"));
    assert_eq!(fixture.send_and_sync(&mut writer, PUBLISH_QOS_2), PUBREC);
    let recovered = fixture.simulate_power_loss();
    assert_eq!(recovered.connect("writer").0.exchange(PUBLISH_QOS_2), PUBREC);
    let mut second_reader = recovered.connect("reader");
    recovered.broker.commit().unwrap();
    assert_eq!(
        [second_reader.1, second_reader.0.exchange(b"")].concat(),
        [CONNACK_RESUMED, PUBLISH_QOS_2].concat()
    );

    assert_eq!(fixture.send_and_sync(&mut reader, b""), PUBLISH_QOS_2);
    let repeated = [CONNACK_RESUMED, b"\x3c", &PUBLISH_QOS_2[1..]].concat();
    assert_eq!(fixture.simulate_power_loss().connect("reader").1, repeated);

    assert_eq!(fixture.send_and_sync(&mut reader, PUBREC), PUBREL);
    assert_eq!(
        fixture.simulate_power_loss().connect("reader").1,
        [CONNACK_RESUMED, PUBREL].concat()
    );

    assert_eq!(fixture.send_and_sync(&mut writer, PUBREL), PUBCOMP);
    let recovered = fixture.simulate_power_loss();
    assert_eq!(recovered.send_and_sync(&mut recovered.connect("writer").0, PUBLISH_QOS_2), PUBREC);
}

#[test]
fn a_broadcast_to_offline_sessions_is_stored_once() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    (0..500).for_each(|number| drop(fixture.connect_subscriber(&number.to_string(), 1)));
    let (mut writer, _) = fixture.connect("writer");
    let publish = [&b"\x32\x85\x80\x40\0\x01t\0\x01"[..], &[7; 1 << 20]].concat();
    let before = fixture.disk.used_bytes();
    fixture.send_and_sync(&mut writer, &publish);
    assert!(fixture.disk.used_bytes() - before < 10 << 20);

    let fixture = fixture.simulate_power_loss();
    for client_id in ["0", "499"] {
        assert!(fixture.connect(client_id).1 == [CONNACK_RESUMED, &publish].concat());
    }
}

#[test]
fn alarm_pauses_client_at_first_publish() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    let mut client = fixture.connect_subscriber("d", 0);
    let (ping, publish) = (&b"\xc0\0"[..], &b"\x30\x04\0\x01tx"[..]);
    fixture.disk.set_free_bytes(1 << 29);
    fixture.broker.poll_disk_alarm();
    assert_eq!(client.0.receive(&[ping, publish].concat(), &mut Output::default()), ping.len());
    assert_eq!(client.0.phase(), Phase::Paused);

    fixture.disk.set_free_bytes(1 << 31);
    fixture.broker.poll_disk_alarm();
    assert_eq!((&*client.exchange(publish), client.0.phase()), (publish, Phase::Open));
}

#[test]
fn retained_replays_are_limited_during_disk_alarm() {
    let fixture = TestBroker::open(SimulatedDisk::new(1));
    let mut client = fixture.connect_subscriber("d", 1);
    fixture.send_and_sync(&mut client, b"\x33\x06\0\x01r\0\x01x");
    fixture.disk.set_free_bytes(1 << 29);
    fixture.broker.poll_disk_alarm();
    client.exchange(&b"\x82\x06\0\x01\0\x01r\x01".repeat(5000));
    assert!(fixture.broker.discards().get(DiscardReason::SlowSubscriber) > 2500);
}
