//! Versions 3.1.1 and 3.1.

use rumqttc::{AsyncClient, Event, EventLoop, Incoming, LastWill, MqttOptions, QoS};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use trivium::Listener;

use crate::harness::mqtt::{self, MqttClient, build_publish, clean_session};
use crate::harness::{BrokerProcess, HasListeners, TestBroker, with_timeout};

struct V3Client {
    client: AsyncClient,
    events: EventLoop,
}

impl V3Client {
    /// Connects, and returns the client and the Session Present flag.
    async fn connect(
        broker: &impl HasListeners,
        id: &str,
        configure: impl FnOnce(&mut MqttOptions),
    ) -> (Self, bool) {
        let mut options = MqttOptions::new(id, "127.0.0.1", broker.address(Listener::Mqtt).port());
        configure(&mut options);
        let (client, events) = AsyncClient::new(options, 4096);
        let mut device = Self { client, events };
        let Incoming::ConnAck(connack) = device.read_packet().await else { panic!("no CONNACK") };
        (device, connack.session_present)
    }

    async fn read_packet(&mut self) -> Incoming {
        loop {
            if let Event::Incoming(packet) =
                with_timeout("a packet", self.events.poll()).await.unwrap()
            {
                return packet;
            }
        }
    }

    async fn subscribe(&mut self, filter: &str, qos: QoS) {
        self.client.subscribe(filter, qos).await.unwrap();
        let Incoming::SubAck(ack) = self.read_packet().await else { panic!("no SUBACK") };
        assert_eq!(ack.return_codes, [rumqttc::SubscribeReasonCode::Success(qos)]);
    }

    async fn receive(&mut self) -> rumqttc::Publish {
        loop {
            if let Incoming::Publish(message) = self.read_packet().await {
                return message;
            }
        }
    }
}

fn keep_session(options: &mut MqttOptions) {
    options.set_clean_session(false);
}

#[tokio::test]
async fn messages_arrive_once_and_in_order_at_every_qos() {
    let broker = TestBroker::start().await;
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce] {
        let (mut device, _) = V3Client::connect(&broker, &format!("{qos:?}"), |_| ()).await;
        device.subscribe("count/+", qos).await;
        for number in 0..3000u32 {
            device.client.publish("count/up", qos, false, number.to_be_bytes()).await.unwrap();
        }
        for number in 0..3000u32 {
            let message = device.receive().await;
            assert_eq!((&*message.payload, message.qos), (&number.to_be_bytes()[..], qos));
        }
    }
}

#[tokio::test]
async fn a_session_survives_a_crash_until_a_clean_one_replaces_it() {
    let mut broker = BrokerProcess::start(&[]);
    let (mut device, was_present) = V3Client::connect(&broker, "meter", keep_session).await;
    assert!(!was_present);
    device.subscribe("tariff", QoS::AtLeastOnce).await;
    drop(device);
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(build_publish("tariff", "night", mqtt::AtLeastOnce))
        .await;
    broker.crash_and_restart();

    let (mut device, was_present) = V3Client::connect(&broker, "meter", keep_session).await;
    assert!(was_present);
    assert_eq!(device.receive().await.payload, "night");
    assert!(!V3Client::connect(&broker, "meter", |_| ()).await.1);
    assert!(!V3Client::connect(&broker, "meter", keep_session).await.1);
}

#[tokio::test]
async fn a_session_is_kept_for_years() {
    let broker = super::start_with_fixed_clock().await;
    drop(V3Client::connect(&broker, "meter", keep_session).await);
    let broker = broker.restart().await;
    super::advance_seconds(&broker, u32::MAX);
    assert!(V3Client::connect(&broker, "meter", keep_session).await.1);
}

#[tokio::test]
async fn a_takeover_publishes_the_will() {
    let broker = TestBroker::start().await;
    let mut observer = MqttClient::connect_and_subscribe(
        &broker,
        clean_session("watcher"),
        "gone",
        mqtt::AtLeastOnce,
    )
    .await;
    let will = LastWill::new("gone", "meter", QoS::AtLeastOnce, false);
    let (mut old, _) =
        V3Client::connect(&broker, "meter", |options| _ = options.set_last_will(will)).await;
    let _new = V3Client::connect(&broker, "meter", |_| ()).await;
    assert_eq!(observer.receive().await.payload, "meter");
    assert!(with_timeout("the connection to close", old.events.poll()).await.is_err());
}

#[tokio::test]
async fn version_3_1_is_served() {
    let broker = TestBroker::start().await;
    MqttClient::connect_anonymous(&broker)
        .await
        .publish(mqtt::build_retained("t", "hi", mqtt::AtMostOnce))
        .await;
    let mut device = MqttClient::open_socket(&broker).await;
    device.write(b"\x10\x0f\0\x06MQIsdp\x03\x02\0\x01\0\x01d").await;
    // A SUBSCRIBE with the DUP flag, which only 3.1 allows. The keep-alive timeout ends the test.
    device.write(b"\x8a\x06\0\x07\0\x01t\0").await;
    assert_eq!(device.read_to_end().await, b"\x20\x02\0\0\x90\x03\0\x07\0\x31\x05\0\x01thi");
}

#[tokio::test]
async fn version_3_1_ignores_unused_flags() {
    let broker = TestBroker::start().await;
    for (case, connect) in [
        ("QoS 1", &b"\x12\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01d"[..]),
        ("every header flag", b"\x1f\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01d"),
        ("reserved connect flag", b"\x10\x0f\0\x06MQIsdp\x03\x03\0\0\0\x01d"),
        ("credential flags without credentials", b"\x10\x0f\0\x06MQIsdp\x03\xc2\0\0\0\x01d"),
    ] {
        let mut device = MqttClient::open_socket(&broker).await;
        // SUBSCRIBE and PUBREL with QoS 0, then PINGREQ and DISCONNECT with QoS 1.
        device
            .write(&[connect, b"\x80\x06\0\x07\0\x01t\0\x60\x02\0\x01\xc2\0\xe2\0"].concat())
            .await;
        let expected = b"\x20\x02\0\0\x90\x03\0\x07\0\x70\x02\0\x01\xd0\0";
        assert_eq!(device.read_to_end().await, expected, "{case}");
    }
}

/// Connects with the CONNECT of a Mosquitto bridge, which has a stored session.
async fn connect_bridge(
    broker: &impl HasListeners,
    connect: &[u8],
    has_session: bool,
) -> TcpStream {
    let mut bridge = TcpStream::connect(broker.address(Listener::Mqtt)).await.unwrap();
    assert_response(&mut bridge, connect, &[0x20, 2, has_session.into(), 0]).await;
    bridge
}

async fn assert_response(stream: &mut TcpStream, request: &[u8], expected: &[u8]) {
    stream.write_all(request).await.unwrap();
    let mut response = vec![0; expected.len()];
    with_timeout("a response", stream.read_exact(&mut response)).await.unwrap();
    assert_eq!(response, expected);
}

#[tokio::test]
async fn a_bridge_gets_no_local_and_retain_as_published_also_after_a_crash() {
    // The CONNACK of 3.1 has no Session Present flag.
    for (connect, has_session_flag) in [
        (&b"\x10\x0d\0\x04MQTT\x84\0\0\0\0\x01b"[..], true),
        (b"\x10\x0f\0\x06MQIsdp\x83\0\0\0\0\x01b", false),
    ] {
        let mut broker = BrokerProcess::start(&[]);
        let mut bridge = connect_bridge(&broker, connect, false).await;
        assert_response(&mut bridge, b"\x82\x06\0\x01\0\x01t\x01", b"\x90\x03\0\x01\x01").await;
        for _ in 0..2 {
            assert_response(&mut bridge, b"\x32\x08\0\x01t\0\x02own", b"\x40\x02\0\x02").await;
            let mut publisher = MqttClient::connect_anonymous(&broker).await;
            publisher.publish(mqtt::build_retained("t", "kept", mqtt::AtMostOnce)).await;
            publisher.publish(build_publish("t", "live", mqtt::AtMostOnce)).await;
            assert_response(&mut bridge, b"", b"\x31\x07\0\x01tkept\x30\x07\0\x01tlive").await;
            broker.crash_and_restart();
            bridge = connect_bridge(&broker, connect, has_session_flag).await;
        }
    }
}

#[tokio::test]
async fn a_rejected_connect_gets_the_return_code_of_its_version() {
    let broker = TestBroker::start().await;
    for (description, connect, expected) in [
        ("level 6", &b"\x10\x0d\0\x04MQTT\x06\x02\0\0\0\x01d"[..], &b"\x20\x02\0\x01"[..]),
        ("level 0x85", b"\x10\x0e\0\x04MQTT\x85\x02\0\0\0\0\x01d", b"\x20\x02\0\x01"),
        ("QoS bits in 3.1.1", b"\x12\x0d\0\x04MQTT\x04\x02\0\0\0\x01d", b""),
        ("no id, not clean", b"\x10\x0c\0\x04MQTT\x04\0\0\0\0\0", b"\x20\x02\0\x02"),
        ("no id in 3.1", b"\x10\x0e\0\x06MQIsdp\x03\x02\0\0\0\0", b"\x20\x02\0\x02"),
        ("password", b"\x10\x13\0\x04MQTT\x04\xc2\0\0\0\x01d\0\x01u\0\x01\xff", b"\x20\x02\0\x04"),
        ("another name", b"\x10\x0d\0\x04MQTX\x04\x02\0\0\0\x01d", b""),
        ("reserved flag", b"\x10\x0d\0\x04MQTT\x04\x03\0\0\0\x01d", b""),
        ("will QoS, no will", b"\x10\x0d\0\x04MQTT\x04\x0a\0\0\0\x01d", b""),
        ("password, no user", b"\x10\x10\0\x04MQTT\x04\x42\0\0\0\x01d\0\x01p", b""),
        ("trailing byte", b"\x10\x0e\0\x04MQTT\x04\x02\0\0\0\x01d!", b""),
        ("not CONNECT", b"\xc0", b""),
        ("huge CONNECT", b"\x10\xff\xff\x7f", b""),
    ] {
        let mut device = MqttClient::open_socket(&broker).await;
        device.write(connect).await;
        assert_eq!(device.read_to_end().await, expected, "{description}");
    }
}
