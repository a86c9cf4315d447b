//! Backlogs of any shape stay within the cache.

use std::collections::VecDeque;

use fastrand::Rng;
use pollster::FutureExt;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, build_body, get_seeds};

/// Full-sized pages, in files and a cache that a few hundred messages fill.
fn build_settings(cache_bytes: u64) -> Settings {
    Settings { cache_bytes, page_entries: 4096, ..harness::build_small_settings() }
}

#[test]
fn broadcasts_to_many_queues_take_flat_memory_and_their_space_is_reclaimed() {
    let (disk, mut settings) = (SimulatedDisk::new(0), build_settings(64 << 10));
    settings.store.segment_bytes = 256 << 10;
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    let queues = fixture.declare_fanout_queues(200);
    let mut checkpoint_sizes = Vec::new();
    for number in 0..600 {
        fixture.broadcast(&build_body(number, 8));
        fixture.flush_and_load().unwrap();
        // Each queue may keep a few entries that are not worth a write.
        assert!(
            fixture.get_cached_bytes() <= settings.cache_bytes + 200 * 200,
            "after message {number}"
        );
        if number % 100 == 99 {
            fixture.broker.checkpoint().unwrap();
            let files = store::Disk::list_files(&disk).unwrap();
            checkpoint_sizes
                .extend(files.iter().find(|file| file.0 == "checkpoint").map(|file| file.1));
        }
    }
    // A checkpoint has each resident entry and each page's metadata, so its size follows theirs.
    assert!(checkpoint_sizes[5] < checkpoint_sizes[0] * 3 / 2, "{checkpoint_sizes:?}");

    drop(fixture);
    disk.reboot();
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    fixture.broker.checkpoint().unwrap();
    for queue in &queues {
        assert_eq!(fixture.drain_numbers(queue), Vec::from_iter(0..600));
    }
    fixture.flush_and_load().unwrap();
    fixture.broker.checkpoint().unwrap();
    assert!(disk.used_bytes() < 200 << 10, "{}", disk.used_bytes());
}

/// Broadcasts, consumes, sweeps and compacts at random until the disk fails. `expected` has each
/// queue's confirmed messages that it has not delivered.
fn run_until_power_cut(
    fixture: &mut TestBroker,
    rng: &mut Rng,
    expected: &mut [VecDeque<u64>],
    next_number: &mut u64,
) -> store::Result<()> {
    loop {
        match rng.u32(..10) {
            0..5 => {
                let numbers = *next_number..*next_number + rng.u64(1..8);
                *next_number = numbers.end;
                numbers
                    .clone()
                    .for_each(|number| fixture.broadcast(&build_body(number, rng.usize(..50))));
                fixture.client.flush();
                fixture.broker.commit()?;
                expected.iter_mut().for_each(|queue| queue.extend(numbers.clone()));
            }
            5..7 => {
                let index = rng.usize(..expected.len());
                for _ in 0..rng.usize(..30) {
                    let Some(delivery) = fixture.get_message(&index.to_string(), Ack::Auto)? else {
                        break;
                    };
                    assert_next(&mut expected[index], harness::get_delivery_number(&delivery));
                }
            }
            7 => fixture.broker.sweep_cache()?,
            8 => _ = fixture.broker.checkpoint()?,
            _ => _ = fixture.flush_and_load()?,
        }
    }
}

/// A message before the first expected one is a redelivery, or was never confirmed.
fn assert_next(expected: &mut VecDeque<u64>, number: u64) {
    assert!(expected.front().is_none_or(|&first| number <= first), "{number} skips {expected:?}");
    expected.pop_front_if(|first| *first == number);
}

#[test]
fn chained_pages_lose_nothing_through_compaction_and_power_cuts() {
    for seed in get_seeds(20) {
        let (disk, mut rng) = (SimulatedDisk::new(seed), Rng::with_seed(seed));
        let settings = build_settings(rng.u64(..4000));
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        let queues = fixture.declare_fanout_queues(6);
        fixture.close().unwrap();
        let (mut expected, mut next_number) = (vec![VecDeque::new(); queues.len()], 0);
        for _ in 0..4 {
            disk.cut_power_after(rng.u32(..1500));
            if let Ok(mut fixture) = TestBroker::open(&disk, &settings) {
                let error =
                    run_until_power_cut(&mut fixture, &mut rng, &mut expected, &mut next_number);
                assert!(!error.unwrap_err().is_unreadable_data(), "seed {seed}");
            }
            disk.reboot();
        }
        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        for (queue, expected) in queues.iter().zip(&mut expected) {
            fixture
                .drain_numbers(queue)
                .into_iter()
                .for_each(|number| assert_next(expected, number));
            assert!(expected.is_empty(), "seed {seed} lost {expected:?}");
        }
    }
}

#[test]
fn a_sweep_frees_the_cache_of_stalled_queues_and_writes_a_shared_body_once() {
    let (disk, settings) = (
        SimulatedDisk::new(0),
        Settings { cache_bytes: 4 << 20, ..harness::build_large_settings() },
    );
    let mut fixture = TestBroker::open(&disk, &settings).unwrap();
    let queues = fixture.declare_fanout_queues(4);
    let mut consumer = TestBroker::connect(&fixture.broker);
    for queue in &queues {
        consumer
            .client
            .subscribe(consumer.channel, queue, Subscribe { prefetch: 1, ..Subscribe::default() })
            .block_on()
            .unwrap();
    }
    for number in 0..90 {
        let body = build_body(number, 10_000);
        fixture
            .client
            .publish(
                fixture.channel,
                harness::build_publish("amq.fanout", "", Properties::NONE, &body),
            )
            .unwrap();
    }
    fixture.flush_and_load().unwrap();
    assert!(fixture.get_cached_bytes() > 3 << 20);

    (0..2).for_each(|_| fixture.broker.sweep_cache().unwrap());
    fixture.broker.commit().unwrap();
    assert!(fixture.get_cached_bytes() < 1000, "{}", fixture.get_cached_bytes());
    assert!(disk.used_bytes() < 90 * 10_000 + (300 << 10), "{}", disk.used_bytes());
    drop(consumer);
    queues.iter().for_each(|queue| assert_eq!(fixture.drain_numbers(queue), Vec::from_iter(0..90)));
}

#[test]
fn paged_messages_with_different_ttls_expire_on_time_with_few_page_reads() {
    const COUNT: u64 = 20_000;
    let settings = Settings { cache_bytes: 8 << 20, ..harness::build_large_settings() };
    let mut fixture = TestBroker::open(&SimulatedDisk::new(0), &settings).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    let mut ttls = Vec::from_iter(0..COUNT);
    Rng::with_seed(0).shuffle(&mut ttls);
    for ttl_ms in ttls {
        let expiration = ttl_ms.to_string();
        let properties =
            Properties { expiration: Some(expiration.as_bytes()), ..Properties::default() }
                .to_vec();
        fixture
            .client
            .publish(fixture.channel, harness::build_publish("", "q", &properties, b""))
            .unwrap();
    }
    fixture.flush_and_load().unwrap();
    let mut load_count = 0;
    for elapsed_ms in 1..=COUNT {
        fixture.advance_clock(1);
        load_count += (0..).take_while(|_| fixture.broker.run_load().unwrap()).count();
        assert_eq!(fixture.get_queue_stats("q").ready, COUNT - elapsed_ms);
    }
    assert_eq!(fixture.broker.discards().get(DiscardReason::Expired), COUNT);
    assert!((4..400).contains(&load_count), "{load_count}");
}
