//! Delayed messages, their keys, and retries, across power cuts: each message is delivered once,
//! and never early.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use pollster::FutureExt;
use trivium_broker::adapter::KeyPattern;
use trivium_broker::admin::{ExchangeView, HeldId};
use trivium_broker::exchange::{Binding, ExchangeType, Keep, Router, Routes, Types};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, get_message_number, get_seeds};

const CRASHES_PER_SEED: usize = 4;
const DELAY_MS_MAX: u64 = 30_000;

/// A message's number is its deadline, and then a serial number in these bits.
const SERIAL_BITS: u32 = 24;

/// A fanout that deduplicates by number, and delays each message until its deadline.
struct DedupDelayType;
struct DedupDelayRouter(Box<dyn Router>);

impl ExchangeType for DedupDelayType {
    fn name(&self) -> &str {
        "x-test"
    }

    fn create(&self, arguments: Table, types: &Types) -> Result<Box<dyn Router>, String> {
        Ok(Box::new(DedupDelayRouter(types.create("fanout", arguments)?)))
    }
}

impl Router for DedupDelayRouter {
    fn bind(&mut self, binding: Binding) -> Result<(), String> {
        self.0.bind(binding)
    }

    fn unbind(&mut self, binding: Binding) {
        self.0.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes) {
        let number = get_message_number(message);
        routes.only_if_new(&number.to_le_bytes(), Keep { ttl_ms: None, keys_max: usize::MAX });
        match routes.was_held() {
            true => self.0.route(key, message, routes),
            false => routes.hold_until(Timestamp(number >> SERIAL_BITS)),
        }
    }
}

fn build_settings() -> Settings {
    let mut settings = harness::build_small_settings();
    settings.exchange_types.push(Arc::new(DedupDelayType));
    settings
}

fn declare_topology(fixture: &mut TestBroker) {
    let options = ExchangeOptions { kind: "x-test".into(), durable: true, ..Default::default() };
    fixture.client.declare_exchange("later", options).block_on().unwrap();
    fixture.declare_queue("out", TableBuf::default());
    let target = Target::Queue("out");
    fixture
        .client
        .bind(Bind { source: "later", target, key: "", arguments: Table::default() })
        .block_on()
        .unwrap();
    fixture.broker.commit().unwrap();
}

fn get_exchange_view(fixture: &TestBroker) -> ExchangeView {
    fixture.broker.admin().exchange(DEFAULT_VHOST, "later").unwrap()
}

/// Lists all delayed messages, one page at a time.
fn list_held_messages(fixture: &TestBroker) -> Result<Vec<(HeldId, u64)>> {
    let (mut messages, mut after) = (Vec::new(), None);
    loop {
        after = fixture.broker.admin().list_held(
            &get_exchange_view(fixture),
            after,
            23,
            |id, message| messages.push((id, get_message_number(message))),
        )?;
        if after.is_none() {
            return Ok(messages);
        }
    }
}

/// The actions of a publisher and an operator, across all runs of the broker.
#[derive(Default)]
struct ExpectedState {
    sent: BTreeSet<u64>,
    unconfirmed: BTreeSet<u64>,
    /// Each cancelled number, with whether its cancellation was synced.
    cancelled: BTreeMap<u64, bool>,
    released: BTreeSet<u64>,
}

impl ExpectedState {
    fn run_random_step(&mut self, fixture: &mut TestBroker, rng: &mut Rng) -> Result<()> {
        match rng.u32(..100) {
            0..45 => {
                for _ in 0..rng.usize(1..30) {
                    let due = fixture.broker.now().0 + rng.u64(..DELAY_MS_MAX);
                    self.publish_number(fixture, due << SERIAL_BITS | self.sent.len() as u64);
                }
            }
            45..50 => rng
                .choice(self.sent.clone())
                .into_iter()
                .for_each(|number| self.publish_number(fixture, number)),
            50..70 => fixture.advance_clock(rng.u64(..1500)),
            70..82 => fixture.broker.commit()?,
            82..90 => _ = fixture.broker.checkpoint()?,
            90..99 => self.release_or_cancel_one(fixture, rng)?,
            _ => self.release_or_cancel_all(fixture, rng.bool())?,
        }
        fixture.flush_and_load()?;
        while let Some(confirm) = fixture.client.next_confirm() {
            assert!(confirm.accepted);
            self.unconfirmed.remove(&confirm.token);
        }
        let is_allowed = |number: &&u64| {
            *number >> SERIAL_BITS <= fixture.broker.now().0 || self.released.contains(number)
        };
        let allowed = self.sent.iter().filter(is_allowed).count() as u64;
        assert!(fixture.count_messages("out") <= allowed, "a message was delivered early or twice");
        Ok(())
    }

    fn publish_number(&mut self, fixture: &mut TestBroker, number: u64) {
        self.sent.insert(number);
        self.unconfirmed.insert(number);
        let (properties, body) = (
            harness::build_persistent_properties().to_vec(),
            harness::build_body(number, number as usize % 100),
        );
        let publish = Publish {
            confirm: Some(number),
            ..harness::build_publish("later", "", &properties, &body)
        };
        fixture.client.publish(fixture.channel, publish).unwrap();
    }

    fn release_or_cancel_one(&mut self, fixture: &TestBroker, rng: &mut Rng) -> Result<()> {
        let messages = list_held_messages(fixture)?;
        assert!(messages.is_sorted());
        assert_eq!(messages.len() as u64, get_exchange_view(fixture).status().held);
        let Some((id, number)) = rng.choice(messages) else { return Ok(()) };
        if rng.bool() {
            self.released.insert(number);
            return fixture
                .broker
                .admin()
                .release_held(&get_exchange_view(fixture), Some(id))
                .map(drop);
        }
        self.cancel_messages(fixture, Some(id), vec![number])
    }

    fn release_or_cancel_all(&mut self, fixture: &TestBroker, is_release: bool) -> Result<()> {
        let numbers: Vec<_> =
            list_held_messages(fixture)?.into_iter().map(|(_, number)| number).collect();
        if is_release {
            self.released.extend(&numbers);
            assert_eq!(
                fixture.broker.admin().release_held(&get_exchange_view(fixture), None)?,
                numbers.len() as u64
            );
            return Ok(());
        }
        self.cancel_messages(fixture, None, numbers)
    }

    fn cancel_messages(
        &mut self,
        fixture: &TestBroker,
        id: Option<HeldId>,
        numbers: Vec<u64>,
    ) -> Result<()> {
        self.cancelled.extend(numbers.iter().map(|&number| (number, false)));
        assert_eq!(
            fixture.broker.admin().cancel_held(&get_exchange_view(fixture), id)?,
            numbers.len() as u64
        );
        fixture.broker.admin().sync()?;
        self.cancelled.extend(numbers.iter().map(|&number| (number, true)));
        Ok(())
    }

    /// Publishes again every message that has no confirm.
    fn resend_unconfirmed(&mut self, fixture: &mut TestBroker) {
        self.unconfirmed
            .clone()
            .into_iter()
            .for_each(|number| self.publish_number(fixture, number));
    }
}

/// Starts the broker repeatedly, ending each run with a power cut. `workload` runs until the disk
/// fails.
fn crash_repeatedly(
    disk: &SimulatedDisk,
    settings: &Settings,
    rng: &mut Rng,
    mut workload: impl FnMut(&mut TestBroker, &mut Rng) -> Result<()>,
) {
    for _ in 0..CRASHES_PER_SEED {
        disk.cut_power_after(rng.u32(..300));
        if let Ok(mut fixture) = TestBroker::open(disk, settings) {
            let error = workload(&mut fixture, rng).unwrap_err();
            assert!(matches!(&error, Error::Storage(text) if !text.contains("damage")), "{error}");
        }
        disk.reboot();
    }
}

#[test]
fn delayed_message_is_delivered_once_and_never_early() {
    for seed in get_seeds(20) {
        let (disk, settings, mut rng) =
            (SimulatedDisk::new(seed), build_settings(), Rng::with_seed(seed));
        declare_topology(&mut TestBroker::open(&disk, &settings).unwrap());
        let mut expected_state = ExpectedState::default();
        crash_repeatedly(&disk, &settings, &mut rng, |fixture, rng| {
            expected_state.resend_unconfirmed(fixture);
            // A message that was due at the start is counted as held until it has been loaded.
            fixture.flush_and_load()?;
            loop {
                expected_state.run_random_step(fixture, rng)?;
            }
        });
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        expected_state.resend_unconfirmed(&mut fixture);
        fixture.advance_clock(DELAY_MS_MAX);
        fixture.flush_and_load().unwrap();
        let mut received = fixture.drain_numbers("out");
        received.retain(|number| expected_state.cancelled.get(number) != Some(&false));
        received.sort_unstable();
        let expected = expected_state
            .sent
            .into_iter()
            .filter(|number| !expected_state.cancelled.contains_key(number));
        assert!(received == Vec::from_iter(expected), "seed {seed}");
        assert_eq!(get_exchange_view(&fixture).status().held, 0);
    }
}

#[test]
fn delayed_retry_is_never_early_or_lost() {
    const WAIT_MS: u64 = 5000;
    const MESSAGE_COUNT: u64 = 150;
    for seed in get_seeds(20) {
        let (disk, settings, mut rng) =
            (SimulatedDisk::new(seed), build_settings(), Rng::with_seed(seed));
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        let retry = TableBuf::default().with("x-delayed-retry-type", "returned");
        fixture.declare_queue(
            "q",
            retry.with("x-delayed-retry-min", WAIT_MS as i64).with("x-delayed-retry-multiplier", 1),
        );
        (0..MESSAGE_COUNT)
            .for_each(|number| fixture.publish_persistent("q", &harness::build_body(number, 30)));
        fixture.close().unwrap();
        // The earliest redelivery time of each message, according to synced state.
        let mut not_before = BTreeMap::new();
        crash_repeatedly(&disk, &settings, &mut rng, |fixture, rng| {
            loop {
                let mut returned = Vec::new();
                for _ in 0..rng.usize(..60) {
                    let Some(delivery) = fixture.get_message("q", Ack::Manual)? else { break };
                    let (number, now) =
                        (harness::get_delivery_number(&delivery), fixture.broker.now().0);
                    assert!(not_before.get(&number).is_none_or(|&time| time <= now), "seed {seed}");
                    fixture
                        .client
                        .settle(fixture.channel, DeliveryTags::One(delivery.tag), Outcome::Requeue)
                        .unwrap();
                    returned.push((number, now + WAIT_MS));
                }
                fixture.flush_and_load()?;
                if rng.u32(..4) == 0 {
                    fixture.broker.checkpoint()?;
                } else {
                    fixture.broker.commit()?;
                }
                not_before.extend(returned);
                fixture.advance_clock(rng.u64(..1500));
                fixture.flush_and_load()?;
            }
        });
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        fixture.advance_clock(WAIT_MS + 1);
        let mut received = Vec::new();
        while fixture.flush_and_load().is_ok() && fixture.count_messages("q") > 0 {
            received.extend(fixture.drain_numbers("q"));
        }
        received.sort_unstable();
        assert_eq!(received, Vec::from_iter(0..MESSAGE_COUNT), "seed {seed}");
    }
}

#[test]
fn startup_loads_few_delayed_messages_and_their_space_is_reclaimed() {
    let (disk, settings) = (SimulatedDisk::new(0), build_settings());
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    let mut rng = Rng::with_seed(0);
    for number in 0..3000 {
        let (properties, body) =
            (harness::build_persistent_properties().to_vec(), harness::build_body(number, 200));
        let publish = harness::build_publish("", "q", &properties, &body);
        fixture
            .client
            .publish_delayed(fixture.channel, publish, rng.u64(60_000..120_000), false)
            .unwrap();
    }
    fixture.close().unwrap();
    let full_bytes = disk.used_bytes();

    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    fixture.flush_and_load().unwrap();
    let resident_max = settings.page_entries as u64 * 16;
    assert!(fixture.broker.admin().node().unwrap().cached_bytes <= resident_max * 48);
    let mut received = 0;
    for _ in 0..120 {
        fixture.advance_clock(1001);
        fixture.flush_and_load().unwrap();
        received += fixture.drain_numbers("q").len();
        fixture.broker.checkpoint().unwrap();
    }
    (0..20).for_each(|_| _ = fixture.broker.checkpoint().unwrap());
    assert_eq!(received, 3000);
    assert!(disk.used_bytes() < full_bytes / 20, "{} of {full_bytes}", disk.used_bytes());
}

#[test]
fn releasing_all_continues_past_messages_for_a_full_queue() {
    const BLOCKED_COUNT: u64 = 1500;
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    fixture.declare_queue(
        "full",
        TableBuf::default().with("x-max-length", 0).with("x-overflow", "reject-publish"),
    );
    fixture.declare_queue("open", TableBuf::default());
    for number in 0..BLOCKED_COUNT + 10 {
        let (queue, body) =
            (if number < BLOCKED_COUNT { "full" } else { "open" }, harness::build_body(number, 0));
        fixture
            .client
            .publish_delayed(
                fixture.channel,
                harness::build_publish(
                    "",
                    queue,
                    &harness::build_persistent_properties().to_vec(),
                    &body,
                ),
                3_600_000,
                false,
            )
            .unwrap();
    }
    fixture.flush_and_load().unwrap();
    let admin = fixture.broker.admin();
    let exchange = admin.exchange(DEFAULT_VHOST, "").unwrap();
    assert_eq!(admin.release_held(&exchange, None).unwrap(), BLOCKED_COUNT + 10);
    assert_eq!(fixture.drain_numbers("open"), Vec::from_iter(BLOCKED_COUNT..BLOCKED_COUNT + 10));
    assert_eq!(exchange.status().held, BLOCKED_COUNT);
}

#[test]
fn blocked_delayed_message_does_not_replace_a_later_retained_one() {
    let (disk, settings, properties) = (
        SimulatedDisk::new(0),
        harness::build_large_settings(),
        harness::build_persistent_properties().to_vec(),
    );
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    fixture.declare_queue(
        "full",
        TableBuf::default().with("x-max-length", 0).with("x-overflow", "reject-publish"),
    );
    let (old, new) = (harness::build_body(1, 0), harness::build_body(2, 0));
    fixture
        .client
        .publish_delayed(
            fixture.channel,
            harness::build_publish("", "full", &properties, &old),
            10,
            true,
        )
        .unwrap();
    fixture.flush_and_load().unwrap();
    fixture.advance_clock(11);
    fixture
        .client
        .publish_retained(fixture.channel, harness::build_publish("", "full", &properties, &new))
        .block_on()
        .unwrap();
    fixture.broker.commit().unwrap();
    drop(fixture);
    disk.reboot();

    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    fixture.advance_clock(1001);
    fixture.flush_and_load().unwrap();
    fixture.declare_queue("q", TableBuf::default());
    let all = KeyPattern { is_open_ended: true, ..KeyPattern::default() };
    fixture.replay_retained(&all, "q");
    assert_eq!(fixture.drain_numbers("q"), [2]);
}
