//! A wrapper around a lapin channel, with helpers for common test operations.

use std::ops::Deref;
use std::sync::Arc;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer, ErrorKind,
    ExchangeKind,
};
use trivium::Listener;

use super::{HasListeners, TestBroker, with_timeout};

/// Builds a `FieldTable`: `table! { "x-max-length" => 3, "x-overflow" => "reject-publish" }`.
macro_rules! table {
    ($($name:expr => $value:expr),* $(,)?) => {
        lapin::types::FieldTable::from(std::collections::BTreeMap::from([
            $(($name.into(), $crate::harness::amqp::IntoAmqpValue::into_amqp_value($value))),*
        ]))
    };
}

pub(crate) use table;

pub trait IntoAmqpValue {
    fn into_amqp_value(self) -> AMQPValue;
}

impl IntoAmqpValue for &str {
    fn into_amqp_value(self) -> AMQPValue {
        AMQPValue::LongString(self.into())
    }
}

impl IntoAmqpValue for i64 {
    fn into_amqp_value(self) -> AMQPValue {
        AMQPValue::LongLongInt(self)
    }
}

impl IntoAmqpValue for bool {
    fn into_amqp_value(self) -> AMQPValue {
        AMQPValue::Boolean(self)
    }
}

impl IntoAmqpValue for AMQPValue {
    fn into_amqp_value(self) -> AMQPValue {
        self
    }
}

pub fn persistent_properties() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

pub struct AmqpClient {
    pub connection: Arc<Connection>,
    channel: Channel,
}

impl Deref for AmqpClient {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl AmqpClient {
    /// Connects as `guest`, and opens a channel in confirm mode.
    pub async fn connect(broker: &impl HasListeners) -> Self {
        Self::log_in(broker, "guest", "guest", "%2f").await.unwrap()
    }

    /// Connects and opens a channel in confirm mode. `user`, `password` and `vhost` must be
    /// percent-encoded.
    pub async fn log_in(
        broker: &impl HasListeners,
        user: &str,
        password: &str,
        vhost: &str,
    ) -> lapin::Result<Self> {
        let uri = format!("amqp://{user}:{password}@{}/{vhost}", broker.address(Listener::Amqp));
        let connection =
            with_timeout("a login", Connection::connect(&uri, ConnectionProperties::default()));
        Ok(Self::open(Arc::new(connection.await?)).await.enable_confirms().await)
    }

    /// Opens another channel on this connection, without confirms or transactions.
    pub async fn open_channel(&self) -> Self {
        Self::open(self.connection.clone()).await
    }

    async fn open(connection: Arc<Connection>) -> Self {
        Self { channel: connection.create_channel().await.unwrap(), connection }
    }

    async fn enable_confirms(self) -> Self {
        self.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        self
    }

    /// Declares a durable queue.
    pub async fn declare_queue(&self, name: &str, arguments: FieldTable) {
        self.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
    }

    /// Declares a durable exchange.
    pub async fn declare_exchange(&self, name: &str, exchange_type: &str, arguments: FieldTable) {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.exchange_declare(
            name.into(),
            ExchangeKind::Custom(exchange_type.into()),
            options,
            arguments,
        )
        .await
        .unwrap();
    }

    /// Declares a durable queue, and binds it.
    pub async fn declare_bound_queue(&self, name: &str, exchange: &str, key: &str) {
        self.declare_queue(name, table! {}).await;
        self.bind_queue(name, exchange, key, table! {}).await;
    }

    pub async fn bind_queue(&self, queue: &str, exchange: &str, key: &str, arguments: FieldTable) {
        self.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), arguments)
            .await
            .unwrap();
    }

    /// Publishes a mandatory message, and waits for its confirm if the channel is in confirm mode.
    pub async fn publish(
        &self,
        exchange: &str,
        key: &str,
        body: impl AsRef<[u8]>,
        properties: BasicProperties,
    ) -> Confirmation {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let confirm = self
            .basic_publish(exchange.into(), key.into(), options, body.as_ref(), properties)
            .await
            .unwrap();
        with_timeout("a confirm", confirm).await.unwrap()
    }

    /// Publishes with routing key `q` on a new channel, and returns the reply code and text of the
    /// resulting `channel.close`.
    pub async fn publish_expecting_error(
        &self,
        exchange: &str,
        properties: BasicProperties,
    ) -> (u16, String) {
        let channel = self.open_channel().await.enable_confirms().await;
        let confirm =
            channel.basic_publish(exchange.into(), "q".into(), Default::default(), b"", properties);
        expect_amqp_error(with_timeout("a channel error", confirm.await.unwrap()).await)
    }

    /// Publishes persistent messages to a queue.
    pub async fn publish_to_queue(&self, queue: &str, bodies: &[&str]) {
        for body in bodies {
            assert!(!self.publish("", queue, body, persistent_properties()).await.is_nack());
        }
    }

    /// Returns the number of ready messages in `queue`, or `None` if it does not exist.
    pub async fn get_ready_count(&self, queue: &str) -> Option<u32> {
        let (probe, options) = (
            self.open_channel().await,
            QueueDeclareOptions { passive: true, ..Default::default() },
        );
        probe
            .queue_declare(queue.into(), options, table! {})
            .await
            .ok()
            .map(|queue| queue.message_count())
    }

    /// Fetches the next message from `queue` without acknowledging it.
    pub async fn get_message(&self, queue: &str) -> Option<Delivery> {
        self.basic_get(queue.into(), Default::default())
            .await
            .unwrap()
            .map(|message| message.delivery)
    }

    /// Removes all ready messages from `queue`, and returns their bodies.
    pub async fn drain_queue(&self, queue: &str) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(message) =
            self.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap()
        {
            bodies.push(get_body_text(&message.delivery));
        }
        bodies
    }

    /// Starts a consumer with manual acknowledgements.
    pub async fn consume(&self, queue: &str, prefetch: u16) -> Consumer {
        self.basic_qos(prefetch, Default::default()).await.unwrap();
        self.basic_consume(queue.into(), "".into(), Default::default(), table! {}).await.unwrap()
    }
}

/// Starts a broker with a manual clock, connects to it, and declares the durable queue `q`.
pub async fn start_with_queue(arguments: FieldTable) -> (TestBroker, AmqpClient) {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", arguments).await;
    (broker, amqp)
}

pub async fn ack(delivery: &Delivery) {
    delivery.ack(Default::default()).await.unwrap();
}

pub async fn requeue(delivery: &Delivery) {
    delivery.nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
}

pub async fn reject(delivery: &Delivery) {
    delivery.reject(Default::default()).await.unwrap();
}

/// Returns the bodies of the next `count` deliveries.
pub async fn receive_bodies(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let bodies = consumer.take(count).map(|delivery| get_body_text(&delivery.unwrap()));
    with_timeout("deliveries", bodies.collect()).await
}

pub async fn receive_delivery(consumer: &mut Consumer) -> Delivery {
    with_timeout("a delivery", consumer.next()).await.unwrap().unwrap()
}

pub fn get_body_text(delivery: &Delivery) -> String {
    String::from_utf8(delivery.data.clone()).unwrap()
}

pub fn get_header<'a>(delivery: &'a Delivery, name: &str) -> Option<&'a AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name)
}

/// Returns the reply code and text of the protocol error in `result`. Panics on any other result.
#[track_caller]
pub fn expect_amqp_error<T>(result: lapin::Result<T>) -> (u16, String) {
    match result.err().expect("expected an error, but the operation succeeded").kind() {
        ErrorKind::ProtocolError(error) => (error.get_id(), error.get_message().to_string()),
        other => panic!("expected a protocol error, got {other:?}"),
    }
}
