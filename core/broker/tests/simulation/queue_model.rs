//! Random commands against a queue and against a sorted map: nothing is lost, duplicated or
//! reordered, whether the queue is in memory or mostly on disk.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use pollster::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

#[derive(Clone, Debug)]
struct ModelConfig {
    /// The size of a page, if the queue is mostly on disk.
    page_entries: Option<usize>,
    max_priority: u8,
    max_length: Option<usize>,
    ttl_ms: Option<u64>,
    delivery_limit: Option<u32>,
}

#[derive(Clone, Debug)]
enum Command {
    Publish { count: u8, priority: u8, ttl_ms: Option<u64>, is_persistent: bool },
    Get,
    Subscribe { prefetch: u32 },
    Unsubscribe,
    Settle(prop::sample::Index, Outcome),
    CloseChannel,
    Purge,
    Wait(u64),
    Checkpoint,
    SweepCache,
    Restart,
}

#[derive(Clone, Copy, Debug)]
struct ModelMessage {
    number: u64,
    priority: u8,
    deadline: u64,
    requeue_count: u32,
    is_persistent: bool,
}

/// The reference model of the queue.
struct Model {
    config: ModelConfig,
    now: u64,
    published: u64,
    ready: BTreeMap<(Reverse<u8>, u64), ModelMessage>,
    /// `(delivery tag, message, whether the current consumer has it)`.
    unacked: Vec<(u64, ModelMessage, bool)>,
    prefetch: Option<usize>,
    dead_letters: Vec<ModelMessage>,
}

impl Model {
    fn add(&mut self, item: ModelMessage) {
        self.ready.insert((Reverse(item.priority), item.number), item);
    }

    fn requeue(&mut self, mut item: ModelMessage) {
        item.requeue_count += 1;
        if self.config.delivery_limit.is_some_and(|limit| item.requeue_count > limit) {
            self.dead_letters.push(item)
        } else {
            self.add(item)
        }
    }

    fn requeue_all(&mut self) {
        self.prefetch = None;
        std::mem::take(&mut self.unacked).into_iter().for_each(|(_, item, _)| self.requeue(item));
    }

    fn expire(&mut self) {
        self.dead_letters.extend(
            self.ready.extract_if(.., |_, item| item.deadline <= self.now).map(|(_, item)| item),
        );
    }

    fn enforce_length_limit(&mut self) {
        while self.config.max_length.is_some_and(|max| self.ready.len() > max) {
            self.dead_letters.push(self.ready.pop_first().unwrap().1);
        }
    }

    fn has_credit(&self) -> bool {
        self.prefetch.is_some_and(|limit| {
            self.unacked.iter().filter(|(.., is_for_consumer)| *is_for_consumer).count() < limit
        })
    }

    fn assert_delivery(&mut self, delivery: Option<Delivery>, is_for_consumer: bool) {
        let item = self.ready.pop_first().map(|(_, item)| item);
        let actual = delivery
            .as_ref()
            .map(|delivery| (harness::get_delivery_number(delivery), delivery.redelivered));
        assert_eq!(actual, item.map(|item| (item.number, item.requeue_count > 0)));
        self.unacked.extend(
            delivery.zip(item).map(|(delivery, item)| (delivery.tag, item, is_for_consumer)),
        );
    }
}

struct ModelTest {
    disk: SimulatedDisk,
    fixture: TestBroker,
    subscription: Option<SubscriptionId>,
    model: Model,
}

impl ModelTest {
    fn new(config: ModelConfig) -> Self {
        let disk = SimulatedDisk::new(0);
        let mut fixture = TestBroker::open(
            &disk,
            &match config.page_entries {
                None => harness::build_large_settings(),
                Some(4) => harness::build_small_settings(),
                // A cache this small is always exhausted, so pages are chained.
                Some(page_entries) => {
                    Settings { page_entries, cache_bytes: 256, ..harness::build_small_settings() }
                }
            },
        )
        .unwrap();
        let mut arguments = TableBuf::default()
            .with("x-dead-letter-exchange", "")
            .with("x-dead-letter-routing-key", "dead");
        let limits = [
            ("x-max-priority", Some(config.max_priority.into())),
            ("x-max-length", config.max_length.map(|max| max as i64)),
            ("x-message-ttl", config.ttl_ms.map(|ms| ms as i64)),
            ("x-delivery-limit", config.delivery_limit.map(i64::from)),
        ];
        limits
            .into_iter()
            .filter_map(|(name, limit)| Some((name, limit?)))
            .for_each(|(name, limit)| arguments.push(name, limit));
        fixture.declare_queue("q", arguments);
        fixture.declare_queue("dead", TableBuf::default());
        let model = Model {
            config,
            now: 0,
            published: 0,
            ready: BTreeMap::new(),
            unacked: Vec::new(),
            prefetch: None,
            dead_letters: Vec::new(),
        };
        Self { disk, fixture, subscription: None, model }
    }

    fn publish(&mut self, priority: u8, ttl_ms: Option<u64>, is_persistent: bool) {
        let Self { fixture, model, .. } = self;
        model.published += 1;
        let expiration = ttl_ms.map(|ms| ms.to_string());
        let properties = Properties {
            priority: Some(priority),
            expiration: expiration.as_deref().map(str::as_bytes),
            delivery_mode: Some(1 + u8::from(is_persistent)),
            ..Properties::default()
        };
        fixture
            .client
            .publish(
                fixture.channel,
                harness::build_publish(
                    "",
                    "q",
                    &properties.to_vec(),
                    &harness::build_body(model.published, 150),
                ),
            )
            .unwrap();
        let deadline = ttl_ms
            .into_iter()
            .chain(model.config.ttl_ms)
            .min()
            .map_or(u64::MAX, |ms| model.now + ms + 1);
        model.add(ModelMessage {
            number: model.published,
            priority: priority.min(model.config.max_priority),
            deadline,
            requeue_count: 0,
            is_persistent,
        });
    }

    fn apply(mut self, command: Command) -> Self {
        let Self { fixture, model, subscription, .. } = &mut self;
        match command {
            Command::Publish { count, priority, ttl_ms, is_persistent } => {
                (0..count).for_each(|_| self.publish(priority, ttl_ms, is_persistent));
            }
            Command::Get => {
                model.assert_delivery(fixture.get_message("q", Ack::Manual).unwrap(), false)
            }
            Command::Subscribe { prefetch } if subscription.is_none() => {
                let options = Subscribe { prefetch, ..Subscribe::default() };
                *subscription = Some(
                    fixture.client.subscribe(fixture.channel, "q", options).block_on().unwrap(),
                );
                model.prefetch = Some(prefetch as usize);
            }
            Command::Unsubscribe if subscription.is_some() => {
                fixture.client.unsubscribe(subscription.take().unwrap());
                model.prefetch = None;
                model.unacked.iter_mut().for_each(|(.., is_for_consumer)| *is_for_consumer = false);
            }
            Command::Settle(index, outcome) if !model.unacked.is_empty() => {
                let (tag, item, _) = model.unacked.remove(index.index(model.unacked.len()));
                fixture.client.settle(fixture.channel, DeliveryTags::One(tag), outcome).unwrap();
                match outcome {
                    Outcome::Ack => {}
                    Outcome::Requeue | Outcome::Fail => model.requeue(item),
                    Outcome::Reject => model.dead_letters.push(item),
                    Outcome::Seen => unreachable!("the test never generates Outcome::Seen"),
                }
            }
            Command::CloseChannel => {
                fixture.client.close_channel(fixture.channel);
                (fixture.channel, *subscription) = (fixture.client.open_channel(), None);
                model.requeue_all();
            }
            Command::Purge => {
                fixture.client.purge_queue("q").block_on().unwrap();
                model.ready.clear();
            }
            Command::Wait(ms) => {
                fixture.advance_clock(ms);
                model.now += ms;
            }
            Command::Checkpoint => drop(fixture.broker.checkpoint().unwrap()),
            Command::SweepCache => fixture.broker.sweep_cache().unwrap(),
            Command::Restart => return self.apply(Command::CloseChannel).restart(),
            Command::Subscribe { .. } | Command::Unsubscribe | Command::Settle(..) => {}
        }
        self.assert_matches_model()
    }

    fn restart(mut self) -> Self {
        let settings = self.fixture.broker.settings().clone();
        self.fixture.close().unwrap();
        self.fixture = TestBroker::open(&self.disk, &settings).unwrap();
        self.model.ready.retain(|_, item| item.is_persistent);
        self.model.dead_letters.retain(|item| item.is_persistent);
        self.assert_matches_model()
    }

    fn assert_matches_model(mut self) -> Self {
        let Self { fixture, model, .. } = &mut self;
        fixture.flush_and_load().unwrap();
        model.expire();
        while model.has_credit() && !model.ready.is_empty() {
            model.assert_delivery(fixture.client.next_delivery(), true);
        }
        model.enforce_length_limit();
        assert!(fixture.client.next_delivery().is_none());
        assert_eq!(
            (fixture.count_messages("q"), fixture.count_messages("dead")),
            (model.ready.len() as u64, model.dead_letters.len() as u64)
        );
        self
    }

    fn finish(mut self) {
        self = self.apply(Command::CloseChannel);
        assert_eq!(
            self.fixture.drain_numbers("q"),
            self.model.ready.values().map(|item| item.number).collect::<Vec<_>>()
        );
        let (mut dead, mut expected) = (
            self.fixture.drain_numbers("dead"),
            Vec::from_iter(self.model.dead_letters.iter().map(|item| item.number)),
        );
        dead.sort_unstable();
        expected.sort_unstable();
        assert_eq!(dead, expected);
    }
}

fn generate_config() -> impl Strategy<Value = ModelConfig> {
    let option = prop::option::of;
    (
        prop::sample::select(&[None, Some(4), Some(256)][..]),
        0..3u8,
        option(0..60u64),
        option(1..100u64),
        option(0..3u64),
    )
        .prop_map(|(page_entries, max_priority, max_length, ttl_ms, limit)| ModelConfig {
            page_entries,
            max_priority,
            max_length: max_length.map(|max| max as usize),
            ttl_ms,
            delivery_limit: limit.map(|limit| limit as u32),
        })
}

fn generate_command() -> impl Strategy<Value = Command> {
    let outcome = prop::sample::select(&[Outcome::Ack, Outcome::Requeue, Outcome::Reject][..]);
    let publish =
        (1..20u8, 0..4u8, prop::option::weighted(0.3, 1..100u64), prop::bool::weighted(0.7));
    prop_oneof![
        8 => publish.prop_map(|(count, priority, ttl_ms, is_persistent)| Command::Publish { count, priority, ttl_ms, is_persistent }),
        6 => Just(Command::Get),
        2 => (1..30u32).prop_map(|prefetch| Command::Subscribe { prefetch }),
        1 => Just(Command::Unsubscribe),
        12 => (any::<prop::sample::Index>(), outcome).prop_map(|(index, outcome)| Command::Settle(index, outcome)),
        1 => Just(Command::CloseChannel),
        1 => prop_oneof![Just(Command::Purge), Just(Command::Restart)],
        3 => (1..30u64).prop_map(Command::Wait),
        2 => Just(Command::Checkpoint),
        2 => Just(Command::SweepCache),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn queue_matches_the_model(config in generate_config(), commands in prop::collection::vec(generate_command(), 0..120)) {
        commands.into_iter().fold(ModelTest::new(config), ModelTest::apply).finish();
    }
}
