//! A test harness for an exchange type: a real broker in memory, with no sockets or threads, and a
//! clock that the test advances.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pollster::FutureExt;
use trivium_store::disk::SimulatedDisk;

use crate::admin::exchanges::ExchangeStatus;
use crate::broker::Broker;
use crate::client::Client;
use crate::client::consume::GetResponse;
use crate::client::publish::Publish;
use crate::client::topology::{Bind, Target};
use crate::context::settings::Settings;
use crate::exchange::ExchangeType;
use crate::model::clock::Clock;
use crate::model::error::Result;
use crate::model::ids::{ChannelId, DEFAULT_VHOST};
use crate::model::message::properties::Properties;
use crate::model::message::table::{Table, TableBuf};
use crate::model::message::{Message, Parts};
use crate::model::settlement::Ack;
use crate::queue::QueueOptions;
use crate::vhost::exchanges::ExchangeOptions;

const NAME: &str = "under-test";

/// Where the clock starts: midnight on 1 January 2030, UTC.
const START_MS: u64 = 1_893_456_000_000;

/// The result of a publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// A queue has the message, or the exchange is delaying it.
    Accepted,
    /// The message was returned: it was unroutable, discarded or a duplicate.
    Returned,
    /// A nack: the router panicked, or a queue was full.
    Refused,
}

/// A durable exchange of the type under test, and durable queues to bind to it.
///
/// Its methods panic on errors that would fail the test anyway.
pub struct TestExchange {
    client: Client,
    channel: ChannelId,
    broker: Broker,
    disk: SimulatedDisk,
    now_ms: Arc<AtomicU64>,
}

impl TestExchange {
    /// Declares an exchange of `kind`, on a broker that has that type and the standard ones.
    pub fn declare(kind: impl ExchangeType + 'static, arguments: TableBuf) -> Result<Self> {
        Self::declare_among(Vec::new(), kind, arguments)
    }

    /// Declares an exchange of `kind`, on a broker that also has the types in `others`.
    pub fn declare_among(
        others: Vec<Arc<dyn ExchangeType>>,
        kind: impl ExchangeType + 'static,
        arguments: TableBuf,
    ) -> Result<Self> {
        let options = ExchangeOptions {
            kind: kind.name().into(),
            durable: true,
            arguments,
            ..Default::default()
        };
        let now_ms = Arc::new(AtomicU64::new(START_MS));
        let mut settings = Settings { clock: Clock::Manual(now_ms.clone()), ..Settings::default() };
        settings.exchange_types.extend(others);
        settings.exchange_types.push(Arc::new(kind));
        let mut exchange = Self::open(SimulatedDisk::new(0), settings, now_ms);
        exchange.client.declare_exchange(NAME, options).block_on()?;
        exchange.run_pending_work();
        Ok(exchange)
    }

    /// Binds a queue, which is declared if it is new.
    pub fn bind(&mut self, queue: &str, key: &str) -> Result<()> {
        self.bind_with(queue, key, Table::default())
    }

    /// Binds a queue with binding `arguments`, declaring the queue if it is new.
    pub fn bind_with(&mut self, queue: &str, key: &str, arguments: Table<'_>) -> Result<()> {
        if self.client.inspect_queue(queue).block_on().is_err() {
            self.declare_queue(queue, TableBuf::default())?;
        }
        self.client
            .bind(Bind { source: NAME, target: Target::Queue(queue), key, arguments })
            .block_on()?;
        self.run_pending_work();
        Ok(())
    }

    /// Removes a binding that has no arguments.
    pub fn unbind(&mut self, queue: &str, key: &str) -> Result<()> {
        self.client
            .unbind(Bind {
                source: NAME,
                target: Target::Queue(queue),
                key,
                arguments: Table::default(),
            })
            .block_on()?;
        self.run_pending_work();
        Ok(())
    }

    /// Declares a queue with arguments, such as a length limit.
    pub fn declare_queue(&mut self, queue: &str, arguments: TableBuf) -> Result<()> {
        self.client
            .declare_queue(queue, QueueOptions { durable: true, arguments, ..Default::default() })
            .block_on()
            .map(drop)
    }

    /// Publishes a persistent message, and waits for its confirm.
    pub fn publish(&mut self, key: &str, body: impl AsRef<[u8]>) -> Published {
        self.publish_with(key, Properties::default(), body)
    }

    /// Publishes a persistent message with `headers`, and waits for its confirm.
    pub fn publish_with_headers(
        &mut self,
        key: &str,
        headers: TableBuf,
        body: impl AsRef<[u8]>,
    ) -> Published {
        self.publish_with(
            key,
            Properties { headers: Some(headers.as_table()), ..Properties::default() },
            body,
        )
    }

    /// Publishes a message with `properties`, persistent by default, and waits for its confirm.
    pub fn publish_with(
        &mut self,
        key: &str,
        properties: Properties<'_>,
        body: impl AsRef<[u8]>,
    ) -> Published {
        let delivery_mode = properties.delivery_mode.or(Some(Properties::PERSISTENT));
        let properties = &Properties { delivery_mode, ..properties }.to_vec();
        let parts = Parts {
            exchange: NAME.as_bytes(),
            key: key.as_bytes(),
            properties,
            body: body.as_ref(),
            ..Parts::default()
        };
        let publish = Publish { parts, mandatory: true, confirm: Some(0) };
        let returned = self.client.publish(self.channel, publish).expect("the message is valid");
        self.run_pending_work();
        match (self.client.next_confirm().expect("the log was just synced").accepted, returned) {
            (false, _) => Published::Refused,
            (true, Some(_)) => Published::Returned,
            (true, None) => Published::Accepted,
        }
    }

    /// Takes all the messages that a queue has.
    pub fn take(&mut self, queue: &str) -> Vec<Message> {
        let mut messages = Vec::new();
        loop {
            let fetched = self
                .client
                .get(self.channel, queue, Ack::Auto)
                .block_on()
                .expect("the queue exists");
            self.run_pending_work();
            match fetched {
                GetResponse::Message(delivery, _) => messages.push(delivery.message),
                GetResponse::Loading => {}
                GetResponse::Empty => return messages,
            }
        }
    }

    /// Takes all messages from `queue`, and returns their bodies as text.
    pub fn bodies(&mut self, queue: &str) -> Vec<String> {
        let to_text = |message: &Message| String::from_utf8_lossy(message.parts().body).into();
        self.take(queue).iter().map(to_text).collect()
    }

    /// Advances the clock by `ms`, and runs all work that is then due. A delay of `ms` ends one
    /// millisecond later: see [`Timestamp::after`](crate::Timestamp::after).
    pub fn advance(&mut self, ms: u64) {
        self.now_ms.fetch_add(ms, Relaxed);
        self.run_pending_work();
    }

    /// Simulates a power loss, and starts a new broker on the surviving data. The router is
    /// recreated.
    pub fn crash(&mut self) {
        let disk = self.disk.fork();
        disk.reboot();
        *self = Self::open(disk, self.broker.settings().clone(), self.now_ms.clone());
        self.run_pending_work();
    }

    /// The exchange's counts, and its type's statistics.
    pub fn status(&self) -> ExchangeStatus {
        self.broker
            .admin()
            .exchange(DEFAULT_VHOST, NAME)
            .expect("the exchange was declared")
            .status()
    }

    fn open(disk: SimulatedDisk, settings: Settings, now_ms: Arc<AtomicU64>) -> Self {
        let broker = Broker::open(Arc::new(disk.clone()), settings)
            .expect("the simulated disk has no faults");
        let mut client = broker.admin().client(DEFAULT_VHOST).expect("a new broker has that vhost");
        Self { channel: client.open_channel(), client, broker, disk, now_ms }
    }

    /// Runs the work that a running broker's background threads would.
    fn run_pending_work(&mut self) {
        self.client.flush();
        self.broker.run_timers();
        while self.broker.run_load().expect("the simulated disk has no faults") {
            self.broker.run_timers();
        }
        self.broker.commit().expect("the simulated disk has no faults");
    }
}
