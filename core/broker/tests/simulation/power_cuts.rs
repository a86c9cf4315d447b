//! The durability guarantee, on a disk that tears writes, fills up, fails to sync and loses power
//! at any call.
//!
//! The log is totally ordered, so the state after a crash must be the state after some step, no
//! earlier than the last confirmed one. `TRIVIUM_SEEDS` sets how many seeds are run.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use pollster::FutureExt;
use trivium_broker::adapter::Transaction;
use trivium_broker::store::Disk;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

const DEFAULT_SEED_COUNT: u64 = 60;
const CRASHES_PER_SEED: usize = 4;

/// Queues that are declared and deleted at random. Each is bound to `amq.fanout`, and dead-letters
/// into `DEAD_LETTER_QUEUE`.
const QUEUES: [&str; 3] = ["a", "b", "c"];
const DEAD_LETTER_QUEUE: &str = "dead";

/// The persistent messages of each queue, unacknowledged ones included.
type ExpectedState = BTreeMap<&'static str, Vec<u64>>;

fn build_dead_letter_arguments() -> TableBuf {
    TableBuf::default()
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", DEAD_LETTER_QUEUE)
}

/// One run of the broker, from a start to a power cut.
struct BrokerRun<'a> {
    rng: &'a mut Rng,
    disk: &'a SimulatedDisk,
    fixture: TestBroker,
    /// The state after each step; a confirm's token is an index into it.
    history: Vec<ExpectedState>,
    confirmed: usize,
    unacked: Vec<(&'static str, u64, u64)>,
    delivered: BTreeSet<(&'static str, u64)>,
}

impl BrokerRun<'_> {
    fn state_mut(&mut self) -> &mut ExpectedState {
        self.history.last_mut().unwrap()
    }

    fn run_random_step(&mut self) -> store::Result<()> {
        let state = self.state_mut().clone();
        let queue = *self.rng.choice(&QUEUES).unwrap();
        self.history.push(state.clone());
        let commit_token = match self.rng.u32(..100) {
            _ if !state.contains_key(DEAD_LETTER_QUEUE) => self.declare_queue(DEAD_LETTER_QUEUE),
            _ if !state.contains_key(queue) => self.declare_queue(queue),
            0..35 => self.publish_batch(queue),
            35..45 => self.commit_transaction(queue),
            45..60 => self.get_messages(queue)?,
            60..75 => self.settle_deliveries(queue),
            75..86 => self.fixture.broker.commit().map(|()| CommitToken::DONE)?,
            86..95 => self.fixture.broker.checkpoint().map(|_| CommitToken::DONE)?,
            95..98 => self.fill_disk(queue)?,
            98 => self.purge_queue(queue),
            _ => self.delete_queue(queue),
        };
        let commit_token = commit_token.merge(self.fixture.flush_and_load()?);
        if commit_token != CommitToken::DONE {
            self.fixture.client.confirm_after(
                commit_token,
                self.fixture.channel,
                self.history.len() as u64 - 1,
            );
        }
        self.take_confirms();
        Ok(())
    }

    fn take_confirms(&mut self) {
        self.fixture.client.flush();
        while let Some(confirm) = self.fixture.client.next_confirm() {
            self.confirmed = confirm.token as usize;
        }
    }

    fn declare_queue(&mut self, queue: &'static str) -> CommitToken {
        self.state_mut().insert(queue, Vec::new());
        if queue == DEAD_LETTER_QUEUE {
            return self.fixture.declare_queue(queue, TableBuf::default());
        }
        self.fixture.declare_queue(queue, build_dead_letter_arguments());
        let bind = Bind {
            source: "amq.fanout",
            target: Target::Queue(queue),
            key: "",
            arguments: Table::default(),
        };
        self.fixture.client.bind(bind).block_on().unwrap()
    }

    fn delete_queue(&mut self, queue: &'static str) -> CommitToken {
        self.state_mut().remove(queue);
        self.unacked.retain(|(other, ..)| *other != queue);
        self.fixture.client.delete_queue(queue, false, false).block_on().unwrap().1
    }

    fn purge_queue(&mut self, queue: &'static str) -> CommitToken {
        let unacked_numbers: Vec<_> = self
            .unacked
            .iter()
            .filter(|(other, ..)| *other == queue)
            .map(|(.., number)| *number)
            .collect();
        self.state_mut().get_mut(queue).unwrap().retain(|number| unacked_numbers.contains(number));
        self.fixture.client.purge_queue(queue).block_on().unwrap().1
    }

    /// Publishes to one queue or to all, mostly persistent messages.
    fn publish_batch(&mut self, queue: &'static str) -> CommitToken {
        let (exchange, token) =
            (if self.rng.bool() { "" } else { "amq.fanout" }, self.history.len() as u64 - 1);
        let (count, is_persistent) = (self.rng.usize(1..8), self.rng.u32(..4) > 0);
        let properties = if is_persistent {
            harness::build_persistent_properties()
        } else {
            Properties::default()
        }
        .to_vec();
        for index in 1..=count {
            let (number, confirm) =
                (self.rng.u64(..), (is_persistent && index == count).then_some(token));
            let body = harness::build_body(number, self.rng.usize(..300));
            self.fixture
                .client
                .publish(
                    self.fixture.channel,
                    Publish {
                        confirm,
                        ..harness::build_publish(exchange, queue, &properties, &body)
                    },
                )
                .unwrap();
            let is_target = |name: &str| {
                is_persistent
                    && (name == queue || (!exchange.is_empty() && name != DEAD_LETTER_QUEUE))
            };
            self.state_mut()
                .iter_mut()
                .filter(|(name, _)| is_target(name))
                .for_each(|(_, numbers)| numbers.push(number));
        }
        self.fixture.client.flush();
        CommitToken::DONE
    }

    /// Acknowledges a message and publishes to two queues, in one transaction.
    fn commit_transaction(&mut self, queue: &'static str) -> CommitToken {
        let (mut transaction, channel) = (Transaction::default(), self.fixture.channel);
        if let Some((source, tag, number)) = self.unacked.pop() {
            self.fixture
                .client
                .settle_in_transaction(
                    &mut transaction,
                    channel,
                    DeliveryTags::One(tag),
                    Outcome::Ack,
                )
                .unwrap();
            self.state_mut().get_mut(source).unwrap().retain(|other| *other != number);
        }
        for target in [queue, DEAD_LETTER_QUEUE] {
            let (number, properties) =
                (self.rng.u64(..), harness::build_persistent_properties().to_vec());
            self.fixture
                .client
                .publish_in_transaction(
                    &mut transaction,
                    channel,
                    harness::build_publish(
                        "",
                        target,
                        &properties,
                        &harness::build_body(number, 20),
                    ),
                )
                .unwrap();
            self.state_mut().get_mut(target).unwrap().push(number);
        }
        self.fixture.client.commit(channel, transaction).block_on().commit_token
    }

    fn get_messages(&mut self, queue: &'static str) -> store::Result<CommitToken> {
        for _ in 0..self.rng.usize(1..12) {
            let Some(delivery) = self.fixture.get_message(queue, Ack::Manual)? else { break };
            if delivery.message.is_persistent() {
                self.unacked.push((queue, delivery.tag, harness::get_delivery_number(&delivery)));
                self.delivered.insert((queue, harness::get_delivery_number(&delivery)));
            }
        }
        Ok(CommitToken::DONE)
    }

    /// Acknowledges most of a queue's deliveries, or else rejects one.
    fn settle_deliveries(&mut self, queue: &'static str) -> CommitToken {
        let outcome = if self.rng.u32(..4) == 0 { Outcome::Reject } else { Outcome::Ack };
        let chosen =
            self.unacked.extract_if(.., |(other, ..)| *other == queue && self.rng.u32(..8) > 0);
        let chosen: Vec<_> =
            chosen.take(if outcome == Outcome::Reject { 1 } else { usize::MAX }).collect();
        for (_, tag, number) in chosen {
            self.fixture
                .client
                .settle(self.fixture.channel, DeliveryTags::One(tag), outcome)
                .unwrap();
            self.state_mut().get_mut(queue).unwrap().retain(|other| *other != number);
            self.state_mut()
                .get_mut(DEAD_LETTER_QUEUE)
                .unwrap()
                .extend((outcome == Outcome::Reject).then_some(number));
        }
        self.fixture.client.flush()
    }

    /// Publishes, commits and checkpoints with almost no free space, and then restores the space.
    fn fill_disk(&mut self, queue: &'static str) -> store::Result<CommitToken> {
        self.disk.set_free_bytes(self.rng.u64(..1500));
        self.publish_batch(queue);
        let outcome = self.fixture.broker.commit().and_then(|()| self.fixture.broker.checkpoint());
        self.take_confirms();
        if self.rng.u32(..4) == 0 {
            self.disk.cut_power_after(0);
        }
        self.disk.set_free_bytes(1 << 30);
        match outcome {
            Err(error) if !error.is_transient() => Err(error),
            _ => Ok(CommitToken::DONE),
        }
    }
}

/// Recovers the state from a copy of `disk`. Every message in `delivered` must be marked as
/// redelivered.
fn recover_state(
    disk: &SimulatedDisk,
    delivered: &BTreeSet<(&str, u64)>,
) -> Result<ExpectedState, String> {
    let mut fixture = TestBroker::open(&disk.fork(), &harness::build_small_settings())
        .map_err(|error| error.to_string())?;
    fixture.flush_and_load().map_err(|error| error.to_string())?;
    let mut state = ExpectedState::new();
    for queue in QUEUES.into_iter().chain([DEAD_LETTER_QUEUE]) {
        let Ok(status) = fixture.client.inspect_queue(queue).block_on() else { continue };
        let deliveries = fixture.drain_queue(queue).map_err(|error| error.to_string())?;
        let is_unmarked = |delivery: &Delivery| {
            !delivery.redelivered
                && delivered.contains(&(queue, harness::get_delivery_number(delivery)))
        };
        if deliveries.iter().any(is_unmarked) || status.messages != deliveries.len() as u64 {
            return Err(format!(
                "queue {queue} has a wrong message count, or a redelivery that is not marked"
            ));
        }
        state.insert(queue, deliveries.iter().map(harness::get_delivery_number).collect());
    }
    Ok(state)
}

fn run_seed(seed: u64, disk: &SimulatedDisk) -> Result<(), String> {
    let (mut rng, mut state) = (Rng::with_seed(seed), ExpectedState::new());
    for _ in 0..CRASHES_PER_SEED {
        // Early cuts fall in the recovery, later ones in commits, checkpoints and compaction.
        let changes = if rng.u32(..4) == 0 { rng.u32(..12) } else { rng.u32(..500) };
        disk.cut_power_after(changes);
        let Ok(fixture) = TestBroker::open(disk, &harness::build_small_settings()) else {
            disk.reboot();
            continue;
        };
        let (history, unacked, delivered) = (vec![state], Vec::new(), BTreeSet::new());
        let mut broker_run =
            BrokerRun { rng: &mut rng, disk, fixture, history, confirmed: 0, unacked, delivered };
        let error = loop {
            if broker_run.rng.u32(..1000) == 0 {
                disk.fail_next_sync();
            }
            if let Err(error) = broker_run.run_random_step() {
                break error;
            }
        };
        if let store::Error::Corrupt(damage) = error {
            return Err(format!("while running: {damage}"));
        }
        // A retry must not turn a failed sync into a confirm.
        let _ = broker_run.fixture.broker.commit();
        broker_run.take_confirms();
        disk.cut_power_after(0);
        disk.reboot();
        state = recover_state(disk, &broker_run.delivered)?;
        if !broker_run.history[broker_run.confirmed..].contains(&state) {
            return Err(format!(
                "recovered {state:?}, but {:?} was confirmed",
                broker_run.history[broker_run.confirmed]
            ));
        }
    }
    Ok(())
}

#[test]
fn nothing_confirmed_is_lost() {
    for seed in harness::get_seeds(DEFAULT_SEED_COUNT) {
        assert_eq!(run_seed(seed, &SimulatedDisk::new(seed)), Ok(()), "seed {seed}");
    }
}

#[test]
fn simulation_detects_a_missing_sync() {
    let fails = |&seed: &u64| {
        let disk = SimulatedDisk::new(seed);
        TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        disk.ignore_syncs();
        run_seed(seed, &disk).is_err()
    };
    assert!((0..10).filter(fails).count() >= 8);
}

#[test]
fn transaction_is_atomic_at_any_power_cut() {
    for seed in 0..20 {
        let disk = SimulatedDisk::new(seed);
        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        for queue in QUEUES {
            fixture.declare_queue(queue, TableBuf::default());
        }
        fixture.broker.commit().unwrap();
        disk.cut_power_after(20 + seed as u32 * 3);
        let (broker, properties) =
            (fixture.broker.clone(), harness::build_persistent_properties().to_vec());
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| while broker.commit().is_ok() && disk.get_space().is_ok() {});
            scope.spawn(|| while broker.checkpoint().is_ok() {});
            for number in (0..).take_while(|_| !writer.is_finished()) {
                let mut transaction = Transaction::default();
                for queue in QUEUES {
                    let body = harness::build_body(number, 10);
                    fixture
                        .client
                        .publish_in_transaction(
                            &mut transaction,
                            fixture.channel,
                            harness::build_publish("", queue, &properties, &body),
                        )
                        .unwrap();
                }
                fixture.client.commit(fixture.channel, transaction).block_on();
            }
        });
        disk.reboot();
        let state = recover_state(&disk, &BTreeSet::new()).unwrap();
        let expected: Vec<_> = (0..state["a"].len() as u64).collect();
        assert_eq!(
            state,
            QUEUES.into_iter().map(|queue| (queue, expected.clone())).collect(),
            "seed {seed}"
        );
    }
}

#[test]
fn committed_reject_dead_letters_a_message_that_was_not_in_memory() {
    for checkpoints in 0..2 {
        let disk = SimulatedDisk::new(0);
        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        fixture.declare_queue("a", build_dead_letter_arguments());
        fixture.declare_queue(DEAD_LETTER_QUEUE, TableBuf::default());
        fixture.publish_persistent("a", &harness::build_body(1, 20_000));
        fixture.publish_persistent("a", &harness::build_body(2, 20_000));
        fixture.get_message("a", Ack::Manual).unwrap();
        fixture.publish_persistent("a", &harness::build_body(3, 20_000));
        fixture.get_message("a", Ack::Manual).unwrap();
        let mut transaction = Transaction::default();
        fixture
            .client
            .settle_in_transaction(
                &mut transaction,
                fixture.channel,
                DeliveryTags::All,
                Outcome::Reject,
            )
            .unwrap();
        fixture.client.commit(fixture.channel, transaction).block_on();
        assert!(fixture.count_messages(DEAD_LETTER_QUEUE) < 2, "both were in memory");
        fixture.broker.commit().unwrap();
        (0..checkpoints).for_each(|_| assert!(fixture.broker.checkpoint().is_ok()));
        disk.reboot();
        let state = recover_state(&disk, &BTreeSet::new()).unwrap();
        assert_eq!(state, ExpectedState::from([("a", vec![3]), (DEAD_LETTER_QUEUE, vec![1, 2])]));
    }
}

#[test]
fn purge_keeps_pending_dead_letters_and_waits_for_an_earlier_purge() {
    // The message that expires is in the head, in a page, or in the tail.
    for expiring in [1, 7, 13] {
        let (disk, settings) = (SimulatedDisk::new(0), harness::build_small_settings());
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        fixture.declare_queue("a", build_dead_letter_arguments());
        fixture.declare_queue(DEAD_LETTER_QUEUE, TableBuf::default());
        for number in 0..14 {
            let properties = Properties {
                expiration: (number == expiring).then_some(b"5"),
                ..harness::build_persistent_properties()
            };
            fixture
                .client
                .publish(
                    fixture.channel,
                    harness::build_publish(
                        "",
                        "a",
                        &properties.to_vec(),
                        &harness::build_body(number, 2000),
                    ),
                )
                .unwrap();
        }
        fixture.flush_and_load().unwrap();
        fixture.advance_clock(10);
        while fixture.count_messages("a") == 14 {
            assert!(fixture.broker.run_load().unwrap());
        }
        assert_eq!(
            (
                fixture.client.purge_queue("a").block_on().unwrap().0,
                fixture.count_messages(DEAD_LETTER_QUEUE)
            ),
            (13, 0)
        );
        let (_, second_purge) = fixture.client.purge_queue("a").block_on().unwrap();
        assert!(!fixture.client.is_done(second_purge));
        fixture.broker.commit().unwrap();
        disk.reboot();
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        fixture.flush_and_load().unwrap();
        assert_eq!(
            (fixture.drain_numbers("a"), fixture.drain_numbers(DEAD_LETTER_QUEUE)),
            (vec![], vec![expiring])
        );
    }
}
