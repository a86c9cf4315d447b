//! Retries, delays, moves and policies combined, on transient and persistent messages.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use trivium_broker::admin::Selection;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, get_seeds};

const QUEUES: [&str; 2] = ["a", "b"];

/// The persistent messages that must remain at the end, and those that must not.
#[derive(Default)]
struct ExpectedState {
    last_number: u64,
    outstanding: BTreeSet<u64>,
    acked: BTreeSet<u64>,
}

impl ExpectedState {
    fn run_random_step(&mut self, fixture: &mut TestBroker, rng: &mut Rng) -> Result<()> {
        let (admin, index) = (fixture.broker.admin(), rng.usize(..2));
        let (queue, other) = (QUEUES[index], QUEUES[1 - index]);
        let view = admin.queue(DEFAULT_VHOST, queue)?;
        match rng.u32(..100) {
            0..25 => self.publish_batch(fixture, rng, queue)?,
            25..55 => self.consume_batch(fixture, rng, queue)?,
            55..70 => fixture.advance_clock(rng.u64(..3000)),
            70..80 => _ = fixture.broker.checkpoint()?,
            80..92 => {
                let mut ids = Vec::new();
                admin.browse(&view, rng.u64(..40), 30, |_, browsed| ids.push(browsed.id))?;
                ids.retain(|_| rng.bool());
                admin.move_messages(&view, other, Selection::Ids(ids))?;
            }
            92..94 => _ = admin.release_held(&admin.exchange(DEFAULT_VHOST, "")?, None)?,
            _ => _ = admin.set_policy(DEFAULT_VHOST, build_retry_policy(rng)?)?,
        }
        if rng.bool() {
            fixture.flush_and_load()?;
        }
        Ok(())
    }

    fn publish_batch(
        &mut self,
        fixture: &mut TestBroker,
        rng: &mut Rng,
        queue: &str,
    ) -> Result<()> {
        let mut persistent = Vec::new();
        for _ in 0..rng.usize(..40) {
            self.last_number += 1;
            let mut properties = Properties { priority: Some(rng.u8(..2)), ..Default::default() };
            if rng.bool() {
                properties.delivery_mode = Some(Properties::PERSISTENT);
                persistent.push(self.last_number);
            }
            let (properties, body) =
                (properties.to_vec(), harness::build_body(self.last_number, rng.usize(..150)));
            let publish = harness::build_publish("", queue, &properties, &body);
            match rng.bool() {
                true => _ = fixture.client.publish(fixture.channel, publish)?,
                false => fixture.client.publish_delayed(
                    fixture.channel,
                    publish,
                    rng.u64(..20_000),
                    false,
                )?,
            }
        }
        fixture.client.flush();
        fixture.broker.commit()?;
        self.outstanding.extend(persistent);
        Ok(())
    }

    fn consume_batch(
        &mut self,
        fixture: &mut TestBroker,
        rng: &mut Rng,
        queue: &str,
    ) -> Result<()> {
        let mut acked = Vec::new();
        for _ in 0..rng.usize(..60) {
            let Some(delivery) = fixture.get_message(queue, Ack::Manual)? else { break };
            let number = harness::get_delivery_number(&delivery);
            assert!(
                !self.acked.contains(&number),
                "message {number} was delivered after its acknowledgement"
            );
            let outcome = if rng.u32(..5) == 0 { Outcome::Ack } else { Outcome::Requeue };
            if outcome == Outcome::Ack {
                self.outstanding.remove(&number);
                acked.push(number);
            }
            fixture.client.settle(fixture.channel, DeliveryTags::One(delivery.tag), outcome)?;
        }
        fixture.client.flush();
        fixture.broker.commit()?;
        self.acked.extend(acked);
        Ok(())
    }
}

fn build_retry_policy(rng: &mut Rng) -> Result<Policy> {
    let definition = TableBuf::default()
        .with("delayed-retry-type", if rng.u32(..4) == 0 { "disabled" } else { "all" })
        .with("delayed-retry-min", rng.i64(0..20_000))
        .with("delayed-retry-max", 20_000);
    Ok(Policy {
        name: "retries".into(),
        kind: PolicyKind::User,
        pattern: Pattern::new("")?,
        apply_to: ApplyTo::Queues,
        priority: 0,
        definition,
    })
}

#[test]
fn no_persistent_message_is_lost_or_duplicated() {
    for seed in get_seeds(10) {
        let (disk, settings, mut rng) =
            (SimulatedDisk::new(seed), harness::build_small_settings(), Rng::with_seed(seed));
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        for queue in QUEUES {
            fixture.declare_queue(queue, TableBuf::default().with("x-max-priority", 1));
        }
        fixture
            .broker
            .admin()
            .set_policy(DEFAULT_VHOST, build_retry_policy(&mut rng).unwrap())
            .unwrap();
        fixture.close().unwrap();
        let mut expected = ExpectedState::default();
        for _ in 0..4 {
            disk.cut_power_after(rng.u32(..500));
            if let Ok(mut fixture) = TestBroker::open(&disk, &settings) {
                let error =
                    std::iter::repeat_with(|| expected.run_random_step(&mut fixture, &mut rng))
                        .find_map(Result::err)
                        .unwrap();
                assert!(
                    matches!(&error, Error::Storage(text) if !text.contains("damage")),
                    "{error}"
                );
            }
            disk.reboot();
        }
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        fixture.advance_clock(30_000);
        let mut delivery_counts = BTreeMap::<u64, u32>::new();
        while fixture.flush_and_load().is_ok()
            && fixture.count_messages("a") + fixture.count_messages("b") > 0
        {
            for number in QUEUES.map(|queue| fixture.drain_numbers(queue)).concat() {
                *delivery_counts.entry(number).or_default() += 1;
            }
        }
        assert!(
            delivery_counts
                .iter()
                .all(|(number, &count)| count == 1 && !expected.acked.contains(number)),
            "seed {seed}"
        );
        assert!(
            expected.outstanding.iter().all(|number| delivery_counts.contains_key(number)),
            "seed {seed}"
        );
        assert_eq!(fixture.broker.admin().node().unwrap().cached_bytes, 0, "seed {seed}");
    }
}
