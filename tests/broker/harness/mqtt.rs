//! An MQTT 5 client that sends only the packets that a test specifies. It uses an independent codec
//! (rmqtt).

use std::collections::VecDeque;
use std::num::{NonZeroU16, NonZeroU32};

use bytes::BytesMut;
pub use rmqtt_codec::types::Publish;
pub use rmqtt_codec::types::QoS::{self, AtLeastOnce, AtMostOnce, ExactlyOnce};
use rmqtt_codec::v5::{Codec, PublishAck, PublishAck2, Subscribe, Unsubscribe};
pub use rmqtt_codec::v5::{
    Connect, ConnectAck, Disconnect, LastWill, Packet, PublishProperties, RetainHandling,
    SubscriptionOptions,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::codec::{Decoder, Encoder};
use trivium::Listener;

use super::{HasListeners, with_timeout};

/// The session expiry interval of [`persistent_session`].
pub const HOUR_S: u32 = 3600;

/// Builds a CONNECT for a new session that ends with its connection.
pub fn clean_session(client_id: &str) -> Connect {
    Connect { client_id: client_id.into(), clean_start: true, ..Connect::default() }
}

/// Builds a CONNECT that resumes any existing session, with a session expiry of one hour.
pub fn persistent_session(client_id: &str) -> Connect {
    Connect { clean_start: false, session_expiry_interval_secs: HOUR_S, ..clean_session(client_id) }
}

/// Builds a QoS 1 will whose only property is its delay.
pub fn build_will(topic: &str, body: &str, delay_s: u32) -> LastWill {
    LastWill {
        qos: AtLeastOnce,
        retain: false,
        topic: topic.into(),
        message: body.to_owned().into(),
        will_delay_interval_sec: Some(delay_s),
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: vec![],
        is_utf8_payload: None,
        response_topic: None,
    }
}

pub fn build_publish(topic: &str, body: impl AsRef<[u8]>, qos: QoS) -> Publish {
    let (topic, payload) = (topic.into(), body.as_ref().to_vec().into());
    Publish { dup: false, retain: false, qos, topic, packet_id: None, payload, properties: None }
}

pub fn build_retained(topic: &str, body: &str, qos: QoS) -> Publish {
    Publish { retain: true, ..build_publish(topic, body, qos) }
}

pub fn options_with_qos(qos: QoS) -> SubscriptionOptions {
    SubscriptionOptions { qos, ..SubscriptionOptions::default() }
}

pub fn get_payload_text(message: &Publish) -> &str {
    str::from_utf8(&message.payload).unwrap()
}

pub fn get_payload_texts(messages: &[Publish]) -> Vec<&str> {
    messages.iter().map(get_payload_text).collect()
}

pub fn get_properties(message: &Publish) -> PublishProperties {
    message.properties.clone().unwrap_or_default()
}

pub fn to_packet_id(number: u16) -> NonZeroU16 {
    number.try_into().unwrap()
}

pub fn puback(packet_id: NonZeroU16) -> Packet {
    Packet::PublishAck(PublishAck { packet_id, ..Default::default() })
}

pub fn pubrec(packet_id: NonZeroU16) -> Packet {
    Packet::PublishReceived(PublishAck { packet_id, ..Default::default() })
}

pub fn pubrel(packet_id: NonZeroU16) -> Packet {
    Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() })
}

pub fn pubcomp(packet_id: NonZeroU16) -> Packet {
    Packet::PublishComplete(PublishAck2 { packet_id, ..Default::default() })
}

pub struct MqttClient {
    pub connack: ConnectAck,
    socket: TcpStream,
    input: BytesMut,
    codec: Codec,
    /// Deliveries received while waiting for a response.
    buffered_deliveries: VecDeque<Publish>,
    last_packet_id: u16,
}

impl MqttClient {
    /// Opens a socket and sends nothing.
    pub async fn open_socket(broker: &impl HasListeners) -> Self {
        let socket = TcpStream::connect(broker.address(Listener::Mqtt)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (connack, input, buffered_deliveries) = Default::default();
        Self {
            connack,
            socket,
            input,
            codec: Codec::new(0, 0),
            buffered_deliveries,
            last_packet_id: 0,
        }
    }

    /// Sends `connect` and stores the CONNACK, whatever its reason code.
    pub async fn connect(broker: &impl HasListeners, connect: Connect) -> Self {
        let mut client = Self::open_socket(broker).await;
        client.send(Packet::Connect(connect.into())).await;
        let Packet::ConnectAck(connack) = client.read_response().await else {
            panic!("no CONNACK")
        };
        Self { connack: *connack, ..client }
    }

    /// Connects with a clean session and a broker-assigned client id.
    pub async fn connect_anonymous(broker: &impl HasListeners) -> Self {
        Self::connect(broker, clean_session("")).await
    }

    /// Connects and subscribes to `filter`.
    pub async fn connect_and_subscribe(
        broker: &impl HasListeners,
        connect: Connect,
        filter: &str,
        qos: QoS,
    ) -> Self {
        let mut client = Self::connect(broker, connect).await;
        assert_eq!(client.subscribe(filter, options_with_qos(qos), 0).await, qos as u8);
        client
    }

    /// Returns the socket, for a test that stops following the protocol.
    pub fn into_socket(self) -> TcpStream {
        self.socket
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).await.unwrap();
    }

    pub async fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        self.codec.encode(packet, &mut bytes).unwrap();
        self.write(&bytes).await;
    }

    /// Sends a PUBLISH with `packet_id`, without waiting for an acknowledgement.
    pub async fn send_publish(&mut self, message: Publish, packet_id: NonZeroU16) {
        let packet_id = (message.qos != AtMostOnce).then_some(packet_id);
        self.send(Packet::Publish(Publish { packet_id, ..message }.into())).await;
    }

    /// Publishes `message`, waits until the broker has processed it, and returns the reason code.
    pub async fn publish(&mut self, message: Publish) -> u8 {
        let (id, qos) = (self.next_packet_id(), message.qos);
        self.send_publish(message, id).await;
        if qos == AtMostOnce {
            self.ping().await;
            return 0;
        }
        let (Packet::PublishAck(ack) | Packet::PublishReceived(ack)) = self.read_response().await
        else {
            panic!("the publish was not acknowledged")
        };
        assert_eq!(ack.packet_id, id);
        if qos == ExactlyOnce && (ack.reason_code as u8) < 0x80 {
            self.send(pubrel(id)).await;
            assert_eq!(self.read_response().await, pubcomp(id));
        }
        ack.reason_code as u8
    }

    /// Subscribes with an `identifier` unless that is zero, and returns the reason code.
    pub async fn subscribe(
        &mut self,
        filter: &str,
        options: SubscriptionOptions,
        identifier: u32,
    ) -> u8 {
        let (packet_id, id) = (self.next_packet_id(), NonZeroU32::new(identifier));
        let topic_filters = vec![(filter.into(), options)];
        self.send(Packet::Subscribe(Subscribe {
            packet_id,
            id,
            user_properties: vec![],
            topic_filters,
        }))
        .await;
        let Packet::SubscribeAck(ack) = self.read_response().await else { panic!("no SUBACK") };
        ack.status[0] as u8
    }

    pub async fn unsubscribe(&mut self, filter: &str) -> u8 {
        let (packet_id, topic_filters) = (self.next_packet_id(), vec![filter.into()]);
        self.send(Packet::Unsubscribe(Unsubscribe {
            packet_id,
            user_properties: vec![],
            topic_filters,
        }))
        .await;
        let Packet::UnsubscribeAck(ack) = self.read_response().await else { panic!("no UNSUBACK") };
        ack.status[0] as u8
    }

    pub async fn ping(&mut self) {
        self.send(Packet::PingRequest).await;
        assert_eq!(self.read_response().await, Packet::PingResponse);
    }

    /// Whether a delivery arrives before the responses to two pings. One ping is not enough,
    /// because the broker writes deliveries after the responses to a read.
    pub async fn has_delivery(&mut self) -> bool {
        self.ping().await;
        self.ping().await;
        !self.buffered_deliveries.is_empty()
    }

    /// Returns the next packet other than a PUBLISH.
    pub async fn read_response(&mut self) -> Packet {
        loop {
            match self.read_packet().await.expect("the broker closed the connection") {
                Packet::Publish(message) => self.buffered_deliveries.push_back(*message),
                other => return other,
            }
        }
    }

    /// Returns the next delivery without acknowledging it.
    pub async fn receive_unacked(&mut self) -> Publish {
        match self.buffered_deliveries.pop_front() {
            Some(message) => message,
            None => match self.read_packet().await {
                Some(Packet::Publish(message)) => *message,
                other => panic!("expected a delivery, got {other:?}"),
            },
        }
    }

    /// Returns the next delivery, after completing its acknowledgement flow.
    pub async fn receive(&mut self) -> Publish {
        let message = self.receive_unacked().await;
        match (message.qos, message.packet_id) {
            (AtLeastOnce, Some(id)) => self.send(puback(id)).await,
            (ExactlyOnce, Some(id)) => {
                self.send(pubrec(id)).await;
                assert_eq!(self.read_response().await, pubrel(id));
                self.send(pubcomp(id)).await;
            }
            _ => {}
        }
        message
    }

    /// Receives all messages in the session's queue, using a marker message to detect the end.
    pub async fn drain(&mut self) -> Vec<Publish> {
        let marker = format!("$marker/{}", self.socket.local_addr().unwrap().port());
        self.subscribe(&marker, options_with_qos(AtLeastOnce), 0).await;
        self.publish(build_publish(&marker, "", AtLeastOnce)).await;
        let mut messages = Vec::new();
        loop {
            match self.receive().await {
                last if last.topic == marker => return messages,
                message => messages.push(message),
            }
        }
    }

    /// Sends DISCONNECT, and waits for the broker to close the connection.
    pub async fn disconnect(self) {
        self.disconnect_with(Disconnect::default()).await;
    }

    pub async fn disconnect_with(mut self, disconnect: Disconnect) {
        self.send(Packet::Disconnect(disconnect)).await;
        self.read_to_end().await;
    }

    /// Shuts the socket down without DISCONNECT, and waits for the broker to close its side.
    pub async fn drop_connection(mut self) {
        self.socket.shutdown().await.unwrap();
        self.read_to_end().await;
    }

    /// Returns the reason code of the broker's DISCONNECT, and waits for the connection to close.
    pub async fn read_disconnect_reason(&mut self) -> u8 {
        let Packet::Disconnect(disconnect) = self.read_response().await else {
            panic!("no DISCONNECT")
        };
        assert_eq!(self.read_to_end().await, b"");
        disconnect.reason_code as u8
    }

    /// Returns the undecoded bytes up to the end of the connection.
    pub async fn read_to_end(&mut self) -> Vec<u8> {
        while self.fill_buffer().await {}
        self.input.split().into()
    }

    /// Returns the next packet from the socket, or `None` if the broker closed the connection.
    pub async fn read_packet(&mut self) -> Option<Packet> {
        loop {
            if let Some((packet, _)) = self.codec.decode(&mut self.input).unwrap() {
                return Some(packet);
            }
            if !self.fill_buffer().await {
                return None;
            }
        }
    }

    async fn fill_buffer(&mut self) -> bool {
        self.input.reserve(4096);
        with_timeout("data from the broker", self.socket.read_buf(&mut self.input))
            .await
            .is_ok_and(|len| len > 0)
    }

    fn next_packet_id(&mut self) -> NonZeroU16 {
        self.last_packet_id += 1;
        to_packet_id(self.last_packet_id)
    }
}
