//! The clients of one node: a publisher and consumers, which reconnect when they are disconnected.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use pollster::FutureExt;
use tokio::time::sleep;
use trivium_broker::adapter::{ClientEvent, Peer};
use trivium_broker::{
    Bind, Broker, ChannelId, Client, DEFAULT_VHOST, Delivery, DeliveryTags, Introduction, Outcome,
    Parts, Properties, Publish, QueueOptions, Subscribe, SubscriptionId, Table, TableBuf, Target,
    User,
};

use crate::history::{HistoryChecker, MessageId, Stage};
use crate::host::Machine;

/// Not consumed until the end, so it is paged out, and copied to each new replica.
pub const BACKLOG: &str = "kept";
/// Every node consumes it, and holds, requeues and acknowledges in any order.
pub const WORK: &str = "work";
/// Its consumers reject each message, which after a retry goes to [`DEAD`].
pub const RETRIED: &str = "retried";
pub const DEAD: &str = "dead";
/// Receives delayed messages.
pub const DELAYED: &str = "later";

/// Has no consumer. Each message goes to [`DEAD`] after its own TTL, and so leaves the middle of a page.
const EXPIRING: &str = "expiring";

/// The queues that are consumed.
pub const QUEUES: [&str; 5] = [BACKLOG, WORK, RETRIED, DEAD, DELAYED];

/// Declares the queues on a single node, and leaves messages in them for its cluster to inherit.
pub fn populate_broker(broker: &Broker, history: &HistoryChecker) {
    let mut clients = Clients::connect(broker, history).unwrap();
    for queue in QUEUES.into_iter().chain([EXPIRING]) {
        let dead_lettering = TableBuf::default()
            .with("x-dead-letter-exchange", "")
            .with("x-dead-letter-routing-key", DEAD);
        let arguments = match queue {
            RETRIED => {
                dead_lettering.with("x-delayed-retry-type", "all").with("x-delayed-retry-min", 300)
            }
            EXPIRING => dead_lettering,
            _ => TableBuf::default(),
        };
        let options = QueueOptions { durable: true, arguments, ..QueueOptions::default() };
        clients.client.declare_queue(queue, options).block_on().unwrap();
    }
    for queue in [BACKLOG, WORK] {
        let (target, arguments) = (Target::Queue(queue), Table::default());
        clients
            .client
            .bind(Bind { source: "amq.fanout", target, key: "", arguments })
            .block_on()
            .unwrap();
    }
    (0..40).for_each(|_| clients.publish(history));
    clients.client.flush();
    broker.commit().unwrap();
    clients.process_confirms(history);
}

/// Serves clients until the node is asked to stop.
pub async fn serve_clients(machine: &Machine, broker: &Broker) {
    let mut clients = None;
    while !machine.is_stop_requested.get() {
        sleep(Duration::from_millis(fastrand::u64(10..60))).await;
        // A process that has ended sends nothing more to its clients.
        if machine.has_ended.load(Relaxed) {
            return std::future::pending().await;
        }
        clients = clients.or_else(|| Clients::connect(broker, &machine.history));
        if let Some(connected) = &mut clients
            && (!connected.run_step(machine).await || fastrand::u32(..300) == 0)
        {
            clients = None;
        }
    }
    broker.begin_stop();
}

struct Clients {
    client: Client,
    channel: ChannelId,
    /// The next message's id.
    next_id: MessageId,
    subscriptions: BTreeMap<SubscriptionId, &'static str>,
    /// Each delivery's tag, and the outcome to settle it with.
    unsettled: Vec<(u64, Outcome)>,
    /// Each message's queues, and when it was published.
    unconfirmed: BTreeMap<u64, (&'static [&'static str], Duration)>,
}

impl Clients {
    fn connect(broker: &Broker, history: &HistoryChecker) -> Option<Self> {
        let peer = Peer::in_process(Waker::noop().clone());
        let client = broker.connect(User::broker(), DEFAULT_VHOST, &peer, Introduction::default());
        let (mut client, (subscriptions, unsettled, unconfirmed)) =
            (client.ok()?, Default::default());
        let (channel, next_id) = (client.open_channel(), (history.new_publisher(), 0));
        Some(Self { client, channel, next_id, subscriptions, unsettled, unconfirmed })
    }

    /// Publishes, consumes and settles once. Returns whether the connection stays open.
    async fn run_step(&mut self, machine: &Machine) -> bool {
        let (history, stage) = (&*machine.history, machine.history.stage.get());
        for queue in
            QUEUES.into_iter().filter(|&queue| queue != BACKLOG || stage == Stage::Draining)
        {
            let options = Subscribe {
                prefetch: if stage == Stage::Faults { 10 } else { 200 },
                ..Default::default()
            };
            if !self.subscriptions.values().any(|&known| known == queue)
                && let Ok(id) = self.client.subscribe(self.channel, queue, options).await
            {
                self.subscriptions.insert(id, queue);
            }
        }
        if machine.has_ended.load(Relaxed) {
            return std::future::pending().await;
        }
        if stage == Stage::Faults && self.client.may_publish() && self.unconfirmed.len() < 30 {
            (0..fastrand::u32(..4)).for_each(|_| self.publish(history));
        }
        while let Some(delivery) = self.client.next_delivery() {
            self.receive(&delivery, history);
        }
        for (tag, result) in
            self.unsettled.extract_if(.., |_| stage > Stage::Faults || fastrand::bool())
        {
            self.client.settle(self.channel, DeliveryTags::One(tag), result).unwrap();
        }
        self.client.flush();
        self.process_confirms(history)
            .into_iter()
            .for_each(|time| machine.confirmed_until.set(time));
        let events = std::iter::from_fn(|| self.client.next_event());
        events
            .filter(|event| !matches!(event, ClientEvent::Blocked(_) | ClientEvent::Unblocked))
            .count()
            == 0
    }

    fn publish(&mut self, history: &HistoryChecker) {
        let (exchange, key, target_queues): (_, _, &[_]) = match fastrand::u32(..8) {
            0 => ("", RETRIED, &[DEAD]),
            1 => ("", DELAYED, &[DELAYED]),
            2 | 3 => ("", EXPIRING, &[DEAD]),
            _ => ("amq.fanout", "", &[BACKLOG, WORK]),
        };
        let (body, number) = (history.record_publish(self.next_id), self.next_id.1);
        let ttl_ms = fastrand::u32(..10_000).to_string();
        let properties = Properties {
            delivery_mode: Some(Properties::PERSISTENT),
            expiration: (key == EXPIRING).then_some(ttl_ms.as_bytes()),
            ..Properties::default()
        };
        let (exchange, properties) = (exchange.as_bytes(), &properties.to_vec());
        let parts =
            Parts { exchange, key: key.as_bytes(), properties, body: &body, ..Parts::default() };
        let publish = Publish { parts, mandatory: false, confirm: Some(number) };
        match key {
            DELAYED => self
                .client
                .publish_delayed(self.channel, publish, fastrand::u64(..6000), false)
                .unwrap(),
            _ => assert_eq!(self.client.publish(self.channel, publish).unwrap(), None),
        }
        self.unconfirmed.insert(number, (target_queues, turmoil::sim_elapsed().unwrap()));
        self.next_id.1 += 1;
    }

    /// Returns when the last accepted message was published.
    fn process_confirms(&mut self, history: &HistoryChecker) -> Option<Duration> {
        let mut last_publish_time = None;
        while let Some(confirm) = self.client.next_confirm() {
            let (target_queues, publish_time) = self.unconfirmed.remove(&confirm.token).unwrap();
            if confirm.accepted {
                history.record_confirm((self.next_id.0, confirm.token), target_queues);
                last_publish_time = Some(publish_time);
            }
        }
        last_publish_time
    }

    fn receive(&mut self, delivery: &Delivery, history: &HistoryChecker) {
        let queue = self.subscriptions[&delivery.subscription];
        let result = match queue {
            RETRIED if delivery.redelivered => Outcome::Reject,
            RETRIED => Outcome::Requeue,
            WORK if fastrand::u32(..10) == 0 => Outcome::Requeue,
            _ => Outcome::Ack,
        };
        history.record_delivery(queue, delivery, result == Outcome::Ack);
        self.unsettled.push((delivery.tag, result));
    }
}
