//! A broker with one client, whose background tasks run only when a test calls them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use pollster::FutureExt;
use trivium_broker::adapter::{KeyPattern, Peer, RetainedReplay};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

/// Sizes so small that a few dozen messages fill pages, segments and the cache.
pub fn build_small_settings() -> Settings {
    Settings {
        cache_bytes: 32 << 10,
        page_entries: 4,
        disk_free_limit_bytes: Some(0),
        store: store::Options { segment_bytes: 4 << 10, garbage_allowance_bytes: 2 << 10 },
        ..build_large_settings()
    }
}

pub fn build_large_settings() -> Settings {
    let clock = Clock::Manual(Arc::new(AtomicU64::new(1)));
    Settings { clock, memory_limit_bytes: Some(u64::MAX), ..Settings::default() }
}

/// Builds a body that begins with `number`, and whose every byte can be verified.
pub fn build_body(number: u64, padding: usize) -> Vec<u8> {
    [&number.to_be_bytes()[..], &vec![number as u8; padding]].concat()
}

pub fn get_delivery_number(delivery: &Delivery) -> u64 {
    get_message_number(&delivery.message)
}

pub fn get_message_number(message: &Message) -> u64 {
    let bytes = message.parts().body;
    let number = u64::from_be_bytes(*bytes.first_chunk().unwrap());
    assert_eq!(bytes, build_body(number, bytes.len() - 8));
    number
}

/// Returns the seeds to run: `TRIVIUM_SEEDS` many if that is set, and otherwise `default_count`.
pub fn get_seeds(default_count: u64) -> std::ops::Range<u64> {
    0..std::env::var("TRIVIUM_SEEDS").map_or(default_count, |seeds| seeds.parse().unwrap())
}

pub fn build_persistent_properties() -> Properties<'static> {
    Properties { delivery_mode: Some(Properties::PERSISTENT), ..Properties::default() }
}

pub fn build_publish<'a>(
    exchange: &'a str,
    key: &'a str,
    properties: &'a [u8],
    body: &'a [u8],
) -> Publish<'a> {
    let parts = Parts {
        exchange: exchange.as_bytes(),
        key: key.as_bytes(),
        properties,
        body,
        ..Parts::default()
    };
    Publish { parts, ..Publish::default() }
}

pub struct TestBroker {
    pub client: Client,
    pub channel: ChannelId,
    pub broker: Broker,
}

impl TestBroker {
    pub fn open(disk: &SimulatedDisk, settings: &Settings) -> Result<Self, OpenError> {
        Ok(Self::connect(&Broker::open(Arc::new(disk.clone()), settings.clone())?))
    }

    pub fn connect(broker: &Broker) -> Self {
        let peer = Peer::in_process(Waker::noop().clone());
        let login = broker.log_in(Credentials::Anonymous, &peer).poll_with(&peer.waker);
        let Poll::Ready(Ok(user)) = login else {
            panic!("expected the guest login to succeed immediately")
        };
        let mut client =
            broker.connect(user, DEFAULT_VHOST, &peer, Introduction::default()).unwrap();
        Self { channel: client.open_channel(), client, broker: broker.clone() }
    }

    pub fn close(self) -> store::Result<()> {
        self.broker.begin_stop();
        drop(self.client);
        self.broker.close()
    }

    pub fn declare_queue(&mut self, queue: &str, arguments: TableBuf) -> CommitToken {
        let options = QueueOptions { durable: true, arguments, ..QueueOptions::default() };
        self.client.declare_queue(queue, options).block_on().unwrap().commit_token
    }

    /// Publishes a persistent message to a queue.
    pub fn publish_persistent(&mut self, queue: &str, body: &[u8]) {
        self.client
            .publish(
                self.channel,
                build_publish("", queue, &build_persistent_properties().to_vec(), body),
            )
            .unwrap();
    }

    /// Publishes a message that has a route, and asks for a confirm.
    pub fn publish_with_confirm(&mut self, publish: Publish<'_>) {
        let publish = Publish { confirm: Some(0), ..publish };
        assert!(self.client.publish(self.channel, publish).unwrap().is_none());
    }

    /// Whether a requested confirm will be a nack.
    pub fn is_rejected(&mut self) -> bool {
        self.client.flush();
        self.client.wait_for_confirm_outcomes().block_on().unwrap();
        let is_rejected = self.client.iter_rejected_tokens().next().is_some();
        while self.client.next_confirm().is_some() {}
        is_rejected
    }

    /// The memory that the entries of all queues use.
    pub fn get_cached_bytes(&self) -> u64 {
        self.broker.admin().node().unwrap().cached_bytes
    }

    pub fn get_queue_stats(&self, queue: &str) -> admin::QueueFigures {
        self.broker.admin().queue(DEFAULT_VHOST, queue).unwrap().figures()
    }

    /// Declares `count` durable queues, named by their index, that are bound to `amq.fanout`.
    pub fn declare_fanout_queues(&mut self, count: usize) -> Vec<String> {
        let names = Vec::from_iter((0..count).map(|index| index.to_string()));
        for name in &names {
            self.declare_queue(name, TableBuf::default());
            let (target, arguments) = (Target::Queue(name), Table::default());
            self.client
                .bind(Bind { source: "amq.fanout", target, key: "", arguments })
                .block_on()
                .unwrap();
        }
        names
    }

    /// Publishes a persistent message to `amq.fanout`.
    pub fn broadcast(&mut self, body: &[u8]) {
        let properties = build_persistent_properties().to_vec();
        self.client
            .publish(self.channel, build_publish("amq.fanout", "", &properties, body))
            .unwrap();
    }

    pub fn count_messages(&mut self, queue: &str) -> u64 {
        self.client.inspect_queue(queue).block_on().unwrap().messages
    }

    pub fn advance_clock(&self, ms: u64) {
        let Clock::Manual(now) = &self.broker.settings().clock else { unreachable!() };
        now.fetch_add(ms, Relaxed);
        self.broker.run_timers();
    }

    /// Flushes the client, and runs all resulting disk reads.
    pub fn flush_and_load(&mut self) -> store::Result<CommitToken> {
        let commit_token = self.client.flush();
        while self.broker.run_load()? {}
        Ok(commit_token)
    }

    pub fn get_message(&mut self, queue: &str, ack: Ack) -> store::Result<Option<Delivery>> {
        loop {
            match self.client.get(self.channel, queue, ack).block_on().unwrap() {
                GetResponse::Message(delivery, _) => return Ok(Some(delivery)),
                GetResponse::Empty => return Ok(None),
                GetResponse::Loading => {
                    assert!(
                        self.broker.run_load()?,
                        "a get is waiting for a load, but none is queued"
                    )
                }
            }
        }
    }

    /// Copies the retained messages that match `pattern` to `queue`.
    pub fn replay_retained(&mut self, pattern: &KeyPattern<'_>, queue: &str) {
        let (mut replay, build_copy) =
            (RetainedReplay::default(), |message: &Message, _| Some(message.clone()));
        while self
            .client
            .replay_retained(&mut replay, pattern, queue, build_copy)
            .unwrap()
            .is_pending()
        {
            self.broker.commit().unwrap();
            self.broker.run_load().unwrap();
        }
    }

    pub fn drain_queue(&mut self, queue: &str) -> store::Result<Vec<Delivery>> {
        std::iter::from_fn(|| self.get_message(queue, Ack::Auto).transpose()).collect()
    }

    pub fn drain_numbers(&mut self, queue: &str) -> Vec<u64> {
        self.drain_queue(queue).unwrap().iter().map(get_delivery_number).collect()
    }
}
