//! Publishers and subscribers for each protocol and transport.

use std::any::Any;
use std::net::SocketAddr;
use std::ops::Range;

use lapin::options::BasicAckOptions;
use trivium::Listener;

use super::LimitedBroker;
use crate::harness::HasListeners;
use crate::harness::amqp::*;
use crate::harness::mqtt::*;
use crate::harness::raw_amqp::*;
use crate::harness::stomp::StompClient;

/// A protocol and a transport to a broker.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    listener: Listener,
    address: SocketAddr,
}

impl HasListeners for Endpoint {
    fn address(&self, _: Listener) -> SocketAddr {
        self.address
    }
}

impl LimitedBroker {
    /// Each protocol, with and without TLS, and STOMP over WebSocket.
    pub fn list_endpoints(&self) -> Vec<Endpoint> {
        let listeners = [Listener::Amqp, Listener::Mqtt, Listener::Stomp, Listener::WebStomp];
        let list_transports = |listener| {
            [self.process.address(listener), self.tunnel.address(listener)]
                .map(|address| Endpoint { listener, address })
        };
        listeners.into_iter().flat_map(list_transports).collect()
    }
}

/// Builds a body of `len` ASCII bytes that begins with `number`.
pub fn build_body(number: usize, len: usize) -> Vec<u8> {
    let mut body = format!("{number:08}").into_bytes();
    body.resize(len, b'a' + (number % 26) as u8);
    body
}

/// Verifies all of `body`, and returns its number.
pub fn get_body_number(body: &[u8]) -> usize {
    let number = str::from_utf8(&body[..8]).unwrap().parse().unwrap();
    assert!(body == build_body(number, body.len()), "message {number} is corrupt");
    number
}

impl Endpoint {
    pub async fn connect_publisher(self) -> Publisher {
        match self.listener {
            Listener::Amqp => Publisher::Amqp(AmqpClient::connect(&self).await),
            Listener::Mqtt => Publisher::Mqtt(Box::new(MqttClient::connect_anonymous(&self).await)),
            listener => Publisher::Stomp(StompClient::connect(&self, listener).await),
        }
    }

    /// Calls [`Publisher::publish`] on a new connection.
    pub async fn publish(self, topic: &str, numbers: Range<usize>, len: usize) {
        self.connect_publisher().await.publish(topic, numbers, len).await;
    }

    /// Subscribes to `topic` of `amq.topic`, and reads nothing until [`Subscriber::receive_body`].
    pub async fn subscribe(self, topic: &str) -> Subscriber {
        match self.listener {
            Listener::Amqp => {
                let amqp = AmqpClient::connect(&self).await;
                let options =
                    lapin::options::QueueDeclareOptions { auto_delete: true, ..Default::default() };
                let queue = amqp.queue_declare("".into(), options, table! {}).await.unwrap();
                amqp.bind_queue(queue.name().as_str(), "amq.topic", topic, table! {}).await;
                let mut raw_client = RawAmqpClient::open(&self, TuneParams::default()).await;
                raw_client.consume(queue.name().as_str()).await;
                Subscriber::Amqp(raw_client)
            }
            Listener::Mqtt => {
                let mqtt =
                    MqttClient::connect_and_subscribe(&self, clean_session(""), topic, AtLeastOnce);
                Subscriber::Mqtt(Box::new(mqtt.await))
            }
            listener => {
                let mut stomp = StompClient::connect(&self, listener).await;
                stomp.subscribe(&format!("/topic/{topic}"), "").await;
                Subscriber::Stomp(stomp)
            }
        }
    }

    /// Sends the first `sent_len` bytes of a message of `len` bytes. The connection stays open until
    /// the result is dropped.
    pub async fn begin_upload(self, sent_len: usize, len: usize) -> Box<dyn Any + Send> {
        let part = vec![b'a'; sent_len];
        match self.listener {
            Listener::Amqp => {
                let mut raw_client = RawAmqpClient::open(&self, TuneParams::default()).await;
                let head =
                    [encode_publish_frame(1, "none"), encode_header_frame(1, len as u64, &[0, 0])];
                let body = part.chunks(100_000).map(|chunk| encode_frame(3, 1, chunk));
                raw_client.write(&Vec::from_iter(head.into_iter().chain(body)).concat()).await;
                Box::new(raw_client)
            }
            Listener::Mqtt => {
                let mut mqtt = MqttClient::connect_anonymous(&self).await;
                let [a, b, c, d] = [0, 7, 14, 21].map(|shift| (len >> shift) as u8 & 0x7f);
                mqtt.write(&[&[0x30, a | 0x80, b | 0x80, c | 0x80, d][..], &part].concat()).await;
                Box::new(mqtt)
            }
            listener => {
                let mut stomp = StompClient::connect(&self, listener).await;
                stomp
                    .write(
                        [
                            format!("SEND\ndestination:/topic/none\ncontent-length:{len}\n\n")
                                .as_bytes(),
                            &part,
                        ]
                        .concat(),
                    )
                    .await;
                Box::new(stomp)
            }
        }
    }
}

pub enum Publisher {
    Amqp(AmqpClient),
    Mqtt(Box<MqttClient>),
    Stomp(StompClient),
}

impl Publisher {
    /// Publishes persistent messages of `len` bytes to `topic` of `amq.topic`, and waits for each confirm.
    pub async fn publish(mut self, topic: &str, numbers: Range<usize>, len: usize) {
        let stomp_head =
            format!("SEND\ndestination:/topic/{topic}\npersistent:true\ncontent-length:{len}");
        for body in numbers.map(|number| build_body(number, len)) {
            match &mut self {
                Self::Amqp(amqp) => assert!(
                    amqp.publish("amq.topic", topic, body, persistent_properties()).await.is_ack()
                ),
                Self::Mqtt(mqtt) => {
                    assert!(mqtt.publish(build_publish(topic, body, AtLeastOnce)).await < 0x80)
                }
                Self::Stomp(stomp) => stomp.send_with_receipt(&stomp_head, body).await,
            }
        }
    }
}

pub enum Subscriber {
    Amqp(RawAmqpClient),
    Mqtt(Box<MqttClient>),
    Stomp(StompClient),
}

impl Subscriber {
    pub async fn receive_body(&mut self) -> Vec<u8> {
        match self {
            Self::Amqp(raw_client) => {
                raw_client.read_method().await;
                let header = raw_client.read_frame().await;
                let (len, mut body) =
                    (u64::from_be_bytes(header[11..19].try_into().unwrap()), Vec::new());
                while (body.len() as u64) < len {
                    let frame = raw_client.read_frame().await;
                    body.extend_from_slice(&frame[7..frame.len() - 1]);
                }
                body
            }
            Self::Mqtt(mqtt) => mqtt.receive().await.payload.into(),
            Self::Stomp(stomp) => stomp.read_message().await.body,
        }
    }
}

/// Consumes `count` messages from `queue`, and returns their numbers.
pub async fn consume_numbers(broker: &impl HasListeners, queue: &str, count: usize) -> Vec<usize> {
    let amqp = AmqpClient::connect(broker).await;
    let (mut consumer, mut numbers) = (amqp.consume(queue, 500).await, Vec::new());
    for index in 1..=count {
        let delivery = receive_delivery(&mut consumer).await;
        numbers.push(get_body_number(&delivery.data));
        if index % 100 == 0 || index == count || delivery.data.len() > 10_000 {
            delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
        }
    }
    amqp.close(200, "".into()).await.unwrap();
    numbers
}
