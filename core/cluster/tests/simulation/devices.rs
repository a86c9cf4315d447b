//! MQTT devices with persistent sessions that exchange messages at QoS 2. They outlive the nodes: a
//! device whose connection ends reconnects to any node, and resends what is unacknowledged.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use mqttbytes::QoS::ExactlyOnce;
use mqttbytes::v4::*;
use tokio::time::sleep;
use trivium_broker::adapter::{Adapter, Output, Peer, Phase};
use trivium_mqtt::Mqtt;

use crate::history::Stage;
use crate::host::Machine;

const TOPIC: &str = "once";
const DEVICE_COUNT: usize = 2;

/// Few identifiers, so that they are reused often.
const PACKET_ID_MAX: u16 = 4;

/// A device reconnects to another node when it has had no response for this long.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(4);

/// Each device publishes to all, itself included.
pub struct Devices(RefCell<[Device; DEVICE_COUNT]>);

#[derive(Default)]
struct Device {
    /// Identifies the current connection. An earlier one may still be open on its node.
    connection_serial: u64,
    /// The time after which any node may give the device a new connection.
    reconnect_at: Duration,
    is_subscribed: bool,
    published_count: u64,
    /// The publishes in their order: each packet identifier, with its payload until PUBREC.
    outbound: VecDeque<(u16, Option<String>)>,
    /// The identifiers of the deliveries that await PUBREL.
    inbound: BTreeSet<u16>,
    /// How many messages of each publisher have been received.
    received_counts: BTreeMap<String, u64>,
}

struct DeviceConnection<A> {
    index: usize,
    serial: u64,
    adapter: A,
    has_connack: bool,
    input: BytesMut,
}

impl Devices {
    pub fn new() -> Rc<Self> {
        Rc::new(Self(RefCell::default()))
    }

    /// Whether every device has received every message, of which there is at least one.
    pub fn have_received_all(&self) -> bool {
        let devices = self.0.borrow();
        let published_count: u64 = devices.iter().map(|device| device.published_count).sum();
        let has_all =
            |device: &Device| device.received_counts.values().sum::<u64>() == published_count;
        published_count > 0 && devices.iter().all(has_all)
    }
}

/// Connects the devices that need it to this node, and exchanges their packets.
pub async fn serve_devices(machine: Rc<Machine>, mqtt: Mqtt) {
    let mut connections = Vec::new();
    loop {
        sleep(Duration::from_millis(fastrand::u64(5..40))).await;
        if machine.has_ended.load(std::sync::atomic::Ordering::Relaxed) {
            return std::future::pending().await;
        }
        let (mut devices, now) = (machine.devices.0.borrow_mut(), turmoil::sim_elapsed().unwrap());
        let may_publish = machine.history.stage.get() == Stage::Faults
            && devices.iter().all(|device| device.is_subscribed);
        for (index, device) in devices.iter_mut().enumerate() {
            if device.reconnect_at <= now && fastrand::u32(..4) == 0 {
                device.connection_serial += 1;
                device.reconnect_at = now + RESPONSE_TIMEOUT;
                let adapter = mqtt.accept(Peer::in_process(Waker::noop().clone()));
                let mut input = BytesMut::new();
                Connect {
                    clean_session: false,
                    keep_alive: 0,
                    ..Connect::new(format!("device{index}"))
                }
                .write(&mut input)
                .unwrap();
                let serial = device.connection_serial;
                connections.push(DeviceConnection {
                    index,
                    serial,
                    adapter,
                    has_connack: false,
                    input,
                });
            }
        }
        connections.retain_mut(|connection| {
            connection.exchange_packets(&mut devices[connection.index], may_publish, now)
        });
    }
}

impl<A: Adapter> DeviceConnection<A> {
    /// Returns whether the connection stays open.
    fn exchange_packets(&mut self, device: &mut Device, may_publish: bool, now: Duration) -> bool {
        let mut output = Output::default();
        let consumed_bytes = self.adapter.receive(&self.input, &mut output);
        self.input.advance(consumed_bytes);
        self.adapter.send(&mut output);
        let is_open = self.adapter.phase() != Phase::Closed;
        // A node notices only later that a device has abandoned its connection.
        if self.serial != device.connection_serial {
            return is_open && fastrand::u32(..100) > 0;
        }
        let mut packets = BytesMut::from(output.copy_to_bytes(output.len()));
        while !packets.is_empty() {
            self.handle_packet(device, read(&mut packets, usize::MAX).unwrap());
            device.reconnect_at = now + RESPONSE_TIMEOUT;
        }
        if self.has_connack && may_publish {
            self.publish_next(device);
        }
        if self.has_connack && self.input.is_empty() {
            PingReq.write(&mut self.input).unwrap();
        }
        if !is_open || fastrand::u32(..500) == 0 {
            device.reconnect_at = now;
            return false;
        }
        true
    }

    fn publish_next(&mut self, device: &mut Device) {
        let is_free = |id: &u16| device.outbound.iter().all(|(used_id, _)| used_id != id);
        if let Some(id) = (1..=PACKET_ID_MAX).find(is_free).filter(|_| fastrand::u32(..4) == 0) {
            let payload = format!("{} {}", self.index, device.published_count);
            device.published_count += 1;
            self.write_publish(id, &payload, false);
            device.outbound.push_back((id, Some(payload)));
        }
    }

    fn write_publish(&mut self, pkid: u16, payload: &str, dup: bool) {
        Publish { pkid, dup, ..Publish::new(TOPIC, ExactlyOnce, payload) }
            .write(&mut self.input)
            .unwrap();
    }

    fn handle_packet(&mut self, device: &mut Device, packet: Packet) {
        match packet {
            Packet::ConnAck(connack) if connack.code == ConnectReturnCode::Success => {
                assert!(connack.session_present || !device.is_subscribed, "a session is lost");
                self.has_connack = true;
                if !device.is_subscribed {
                    Subscribe { pkid: u16::MAX, ..Subscribe::new(TOPIC, ExactlyOnce) }
                        .write(&mut self.input)
                        .unwrap();
                }
                for (id, payload) in &device.outbound {
                    match payload {
                        Some(payload) => self.write_publish(*id, payload, true),
                        None => _ = PubRel::new(*id).write(&mut self.input).unwrap(),
                    }
                }
            }
            Packet::SubAck(suback) => {
                device.is_subscribed = suback.return_codes != [SubscribeReasonCode::Failure];
                if !device.is_subscribed {
                    Disconnect.write(&mut self.input).unwrap();
                }
            }
            Packet::PubRec(PubRec { pkid }) => {
                device
                    .outbound
                    .iter_mut()
                    .filter(|(id, _)| *id == pkid)
                    .for_each(|entry| entry.1 = None);
                PubRel::new(pkid).write(&mut self.input).unwrap();
            }
            Packet::PubComp(PubComp { pkid }) => device.outbound.retain(|(id, _)| *id != pkid),
            Packet::Publish(publish) => {
                if device.inbound.insert(publish.pkid) {
                    let (publisher, number) =
                        str::from_utf8(&publish.payload).unwrap().split_once(' ').unwrap();
                    let count = device.received_counts.entry(publisher.into()).or_default();
                    assert_eq!(
                        number,
                        count.to_string(),
                        "device {} lost or repeated a message of {publisher}",
                        self.index
                    );
                    *count += 1;
                }
                PubRec::new(publish.pkid).write(&mut self.input).unwrap();
            }
            Packet::PubRel(PubRel { pkid }) => {
                device.inbound.remove(&pkid);
                PubComp::new(pkid).write(&mut self.input).unwrap();
            }
            _ => {}
        }
    }
}
