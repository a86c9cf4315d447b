//! Retained messages are on disk, and only their keys are in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use pollster::FutureExt;
use trivium_broker::adapter::{KeyPattern, RetainedReplay, TimeSlice};
use trivium_broker::store::Disk;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, build_body, get_seeds};

fn retain(fixture: &mut TestBroker, key: &str, body: &[u8]) -> Result<CommitToken> {
    let publish = harness::build_publish("amq.topic", key, Properties::NONE, body);
    Ok(fixture.client.publish_retained(fixture.channel, publish).block_on()?.1)
}

/// Returns the number of each retained message, by key.
fn read_all(fixture: &mut TestBroker) -> BTreeMap<String, u64> {
    fixture.declare_queue("q", TableBuf::default());
    fixture.replay_retained(&KeyPattern { is_open_ended: true, ..KeyPattern::default() }, "q");
    let deliveries = fixture.drain_queue("q").unwrap();
    let get_key =
        |delivery: &Delivery| String::from_utf8(delivery.message.parts().key.into()).unwrap();
    deliveries
        .iter()
        .map(|delivery| (get_key(delivery), harness::get_delivery_number(delivery)))
        .collect()
}

#[test]
fn confirmed_changes_survive_compaction_and_power_cuts() {
    for seed in get_seeds(20) {
        let (disk, settings, mut rng) =
            (SimulatedDisk::new(seed), harness::build_small_settings(), Rng::with_seed(seed));
        let mut expected = BTreeMap::new();
        for _ in 0..4 {
            let mut fixture = TestBroker::open(&disk, &settings).unwrap();
            disk.cut_power_after(rng.u32(..1500));
            let unconfirmed_key = loop {
                let (key, number) = (format!("device.{}", rng.u32(..200)), rng.u64(..));
                let is_cleared = number % 5 == 0;
                match is_cleared {
                    true => retain(&mut fixture, &key, b"").unwrap(),
                    false => {
                        retain(&mut fixture, &key, &build_body(number, rng.usize(..200))).unwrap()
                    }
                };
                if fixture.broker.commit().is_err()
                    || rng.u32(..30) == 0 && fixture.broker.checkpoint().is_err()
                {
                    break key;
                }
                if is_cleared {
                    expected.remove(&key)
                } else {
                    expected.insert(key, number)
                };
            };
            drop(fixture);
            disk.reboot();

            let mut fixture = TestBroker::open(&disk, &settings).unwrap();
            let recovered = read_all(&mut fixture);
            expected.remove(&unconfirmed_key);
            expected
                .extend(recovered.get(&unconfirmed_key).map(|&number| (unconfirmed_key, number)));
            assert_eq!(recovered, expected, "seed {seed}");
            fixture.close().unwrap();
        }
    }
}

#[test]
fn replaced_messages_free_their_space_and_a_checkpoint_has_no_bodies() {
    let (disk, settings) = (SimulatedDisk::new(0), harness::build_small_settings());
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    for number in 0..1000 {
        retain(&mut fixture, &(number % 20).to_string(), &build_body(number, 1000)).unwrap();
        fixture.broker.commit().unwrap();
        if number % 10 == 9 {
            fixture.broker.checkpoint().unwrap();
        }
    }
    let files = BTreeMap::from_iter(disk.list_files().unwrap());
    assert!(disk.used_bytes() < 60_000 && files["checkpoint"] < 5000, "{files:?}");
    assert!(
        read_all(&mut fixture)
            .into_iter()
            .all(|(key, number)| number == 980 + key.parse::<u64>().unwrap())
    );
}

#[test]
fn a_corrupt_message_is_skipped_and_a_repair_reports_it() {
    let (disk, settings) = (SimulatedDisk::new(0), harness::build_small_settings());
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    (1..4).for_each(|number| {
        _ = retain(&mut fixture, &number.to_string(), &build_body(number, 1000)).unwrap()
    });
    fixture.close().unwrap();
    let segment = disk.open("0000000000000000.log").unwrap();
    let mut bytes = vec![0; segment.size().unwrap() as usize];
    segment.read_at(&mut bytes, 0).unwrap();
    segment.write_at(b"x", memchr::memmem::find(&bytes, &[2; 100]).unwrap() as u64).unwrap();

    let expected = BTreeMap::from([("1".to_owned(), 1), ("3".to_owned(), 3)]);
    assert_eq!(read_all(&mut TestBroker::open(&disk.fork(), &settings).unwrap()), expected);
    let report = Broker::repair(Arc::new(disk.clone()), settings.clone()).unwrap();
    assert_eq!(
        report.losses,
        [LostMessages { queue: "retained messages of vhost '/'".into(), messages: 1 }]
    );
    assert_eq!(read_all(&mut TestBroker::open(&disk, &settings).unwrap()), expected);
}

#[test]
fn a_long_scan_yields_and_resumes() {
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    for number in 0..10_000 {
        let key = format!("{number:05}.{}", if number % 2000 == 1999 { "rare" } else { "usual" });
        retain(&mut fixture, &key, &build_body(number, 0)).unwrap();
    }
    let pattern = KeyPattern { words: vec![None, Some(b"rare")], ..KeyPattern::default() };
    let mut replay = RetainedReplay::default();
    let mut poll = || {
        let _time_slice = TimeSlice::begin(Instant::now());
        fixture
            .client
            .replay_retained(&mut replay, &pattern, "q", |message, _| Some(message.clone()))
            .unwrap()
    };
    let poll_count = (0..).take_while(|_| poll().is_pending()).count();
    assert!(poll_count > 10, "{poll_count}");
    assert_eq!(fixture.drain_numbers("q"), [1999, 3999, 5999, 7999, 9999]);
}

#[test]
fn a_new_topic_is_rejected_when_the_index_has_half_of_the_memory_limit() {
    let settings =
        Settings { memory_limit_bytes: Some(64 << 20), ..harness::build_large_settings() };
    let mut fixture = TestBroker::open(&SimulatedDisk::new(0), &settings).unwrap();
    let build_key = |number: usize| format!("{number:060000}");
    let count =
        (0..).take_while(|&number| retain(&mut fixture, &build_key(number), b"x").is_ok()).count();
    assert_eq!(count, (32_usize << 20).div_ceil(60_142));
    assert!(retain(&mut fixture, "new", b"x").unwrap_err().to_string().contains("memory-limit"));
    retain(&mut fixture, &build_key(0), b"replaced").unwrap();
    retain(&mut fixture, &build_key(0), b"").unwrap();
    retain(&mut fixture, "new", b"x").unwrap();
}
