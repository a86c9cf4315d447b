//! The reserve lets the broker free space on a full disk.

use std::ops::Range;

use pollster::FutureExt;
use trivium_broker::store::Disk;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

const BODY_BYTES: u64 = 1000;
const BACKLOG_COUNT: u64 = 400;

fn build_settings() -> Settings {
    Settings {
        page_entries: 64,
        // The allowance exceeds every backlog here, so only a disk alarm causes compaction.
        store: store::Options { segment_bytes: 32 << 10, garbage_allowance_bytes: 1 << 30 },
        ..harness::build_small_settings()
    }
}

fn open_broker(disk: &SimulatedDisk) -> TestBroker {
    let fixture = TestBroker::open(disk, &build_settings()).unwrap();
    poll_disk(&fixture);
    fixture
}

/// Does the work of the alarm thread, and returns whether publishers are blocked.
fn poll_disk(fixture: &TestBroker) -> bool {
    fixture.broker.resize_disk_reserve().unwrap();
    fixture.broker.poll_disk_alarm();
    fixture.broker.is_blocking_publishers()
}

fn publish_numbers(fixture: &mut TestBroker, queue: &str, numbers: Range<u64>) {
    for number in numbers {
        fixture.publish_persistent(queue, &harness::build_body(number, BODY_BYTES as usize - 8));
        fixture.flush_and_load().unwrap();
        fixture.broker.commit().unwrap();
    }
}

/// Opens a broker with a backlog in the queue `q`, and a checkpoint of over `value_bytes`.
fn open_with_backlog(disk: &SimulatedDisk, value_bytes: usize) -> TestBroker {
    let mut fixture = TestBroker::open(disk, &build_settings()).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    fixture.broker.admin().set_parameter("large", &vec![1; value_bytes]).unwrap();
    publish_numbers(&mut fixture, "q", 0..BACKLOG_COUNT);
    fixture.broker.checkpoint().unwrap();
    fixture
}

/// Lets another file take all free space. A file system reuses a deleted file's blocks only once the
/// deletion is durable.
fn fill_disk(disk: &SimulatedDisk) {
    disk.sync().unwrap();
    disk.set_free_bytes(0);
}

fn get_file_len(disk: &SimulatedDisk, name: &str) -> u64 {
    disk.list_files().unwrap().iter().find(|file| file.0 == name).map_or(0, |file| file.1)
}

fn consume_numbers(fixture: &mut TestBroker, queue: &str, numbers: Range<u64>) {
    for number in numbers {
        let delivery = fixture.get_message(queue, Ack::Auto).unwrap().unwrap();
        assert_eq!(harness::get_delivery_number(&delivery), number);
    }
    fixture.flush_and_load().unwrap();
}

#[test]
fn deleting_a_queue_frees_space_when_the_checkpoint_exceeds_the_free_space() {
    for seed in harness::get_seeds(10) {
        let (disk, mut rng) = (SimulatedDisk::new(seed), fastrand::Rng::with_seed(seed));
        let mut fixture = open_with_backlog(&disk, rng.usize(100_000..300_000));
        poll_disk(&fixture);
        disk.set_free_bytes(rng.u64(..50_000));
        fixture.client.delete_queue("q", false, false).block_on().unwrap();
        fixture.broker.commit().unwrap();
        if seed % 2 == 1 {
            drop(fixture);
            disk.reboot();
            fixture = open_broker(&disk);
        }
        fixture.broker.checkpoint().unwrap();
        assert!(!poll_disk(&fixture), "seed {seed}");
        let free_bytes = fixture.broker.admin().node().unwrap().disk_free_bytes;
        assert!(free_bytes > BACKLOG_COUNT * BODY_BYTES * 9 / 10, "seed {seed}: {free_bytes}");
    }
}

#[test]
fn the_reserve_covers_values_written_since_the_last_checkpoint() {
    let disk = SimulatedDisk::new(0);
    let fixture = open_with_backlog(&disk, 0);
    fixture.broker.admin().set_parameter("large", &vec![1; 200_000]).unwrap();
    fixture.broker.commit().unwrap();
    drop(fixture);
    let fixture = open_broker(&disk);
    disk.set_free_bytes(0);
    fixture.broker.checkpoint().unwrap();
    assert!(get_file_len(&disk, "checkpoint") > 200_000);
}

#[test]
fn consuming_frees_space_while_another_file_takes_all_free_space() {
    for seed in harness::get_seeds(10) {
        let (disk, mut rng) = (SimulatedDisk::new(seed), fastrand::Rng::with_seed(seed));
        let mut fixture = open_with_backlog(&disk, rng.usize(..20_000));
        poll_disk(&fixture);
        fixture.broker.checkpoint().unwrap();
        for start in (0..BACKLOG_COUNT).step_by(50) {
            fill_disk(&disk);
            let used_bytes = disk.used_bytes() - get_file_len(&disk, "reserve");
            match rng.u8(..3) {
                0 => {
                    fixture.close().unwrap();
                    fill_disk(&disk);
                    fixture = open_broker(&disk);
                }
                1 => {
                    drop(fixture);
                    disk.reboot();
                    fixture = open_broker(&disk);
                }
                _ => {}
            }
            consume_numbers(&mut fixture, "q", start..start + 50);
            fixture.broker.checkpoint().unwrap();
            poll_disk(&fixture);
            let remaining_bytes = disk.used_bytes() - get_file_len(&disk, "reserve");
            assert!(remaining_bytes < used_bytes, "seed {seed}, message {start}");
        }
        assert!(!poll_disk(&fixture), "seed {seed}");
        assert_eq!(fixture.count_messages("q"), 0);
    }
}

#[test]
fn a_power_cut_while_the_reserve_is_in_use_loses_no_message() {
    let mut interrupted_count = 0;
    for (seed, change_count) in
        harness::get_seeds(2).flat_map(|seed| (0..45).map(move |count| (seed, count)))
    {
        let disk = SimulatedDisk::new(seed << 8 | u64::from(change_count));
        let mut fixture = open_with_backlog(&disk, 20_000);
        poll_disk(&fixture);
        fill_disk(&disk);
        consume_numbers(&mut fixture, "q", 0..210);
        fixture.broker.commit().unwrap();
        fixture.broker.admin().set_limit(Alarm::Disk, 100_000).unwrap();
        assert!(poll_disk(&fixture));
        disk.cut_power_after(change_count);
        interrupted_count += u32::from(fixture.broker.checkpoint().is_err());
        drop(fixture);
        disk.reboot();

        let mut fixture = open_broker(&disk);
        assert_eq!(fixture.drain_numbers("q"), Vec::from_iter(210..BACKLOG_COUNT));
        fixture.flush_and_load().unwrap();
        fixture.broker.checkpoint().unwrap();
        assert!(!poll_disk(&fixture), "seed {seed}, {change_count} changes");
        fixture.close().unwrap();
        let report = Broker::check(std::sync::Arc::new(disk), build_settings()).unwrap();
        assert_eq!(report.corruptions, []);
    }
    assert!(interrupted_count > 20, "only {interrupted_count} checkpoints were interrupted");
}

#[test]
fn a_checkpoint_makes_the_size_of_the_reserve_durable() {
    for seed in harness::get_seeds(10) {
        let disk = SimulatedDisk::new(seed);
        let fixture = open_broker(&disk);
        fixture.broker.checkpoint().unwrap();
        let reserve_bytes = get_file_len(&disk, "reserve");
        assert!(reserve_bytes >= build_settings().store.segment_bytes);
        disk.reboot();
        assert_eq!(get_file_len(&disk, "reserve"), reserve_bytes, "seed {seed}");
    }
}

#[test]
fn a_disk_alarm_compacts_sparse_files_and_seals_a_small_segment() {
    let disk = SimulatedDisk::new(0);
    let mut fixture = open_broker(&disk);
    for queue in ["stalled", "busy"] {
        fixture.declare_queue(queue, TableBuf::default());
    }
    for round in 0..40 {
        publish_numbers(&mut fixture, "stalled", round..round + 1);
        publish_numbers(&mut fixture, "busy", round * 9..round * 9 + 9);
    }
    consume_numbers(&mut fixture, "busy", 0..360);
    fixture.broker.checkpoint().unwrap();
    disk.set_free_bytes(0);
    fixture.broker.admin().set_limit(Alarm::Disk, 300 * BODY_BYTES).unwrap();
    assert!(poll_disk(&fixture));
    publish_numbers(&mut fixture, "busy", 0..1);
    consume_numbers(&mut fixture, "busy", 0..1);
    fixture.broker.checkpoint().unwrap();
    assert!(!poll_disk(&fixture));
    let files = disk.list_files().unwrap();
    assert!(files.iter().all(|(name, len)| !name.ends_with(".log") || *len == 0), "{files:?}");
    assert_eq!(fixture.drain_numbers("stalled"), Vec::from_iter(0..40));
}

#[test]
fn an_incomplete_reserve_raises_the_alarm_with_a_limit_of_zero() {
    let limit_writes: [fn(&SimulatedDisk, u64); 2] = [
        |disk, bytes| disk.set_free_bytes(bytes),
        |disk, bytes| disk.set_quota_bytes(disk.used_bytes() + bytes),
    ];
    for set_writable_bytes in limit_writes {
        let disk = SimulatedDisk::new(0);
        let fixture = open_with_backlog(&disk, 0);
        set_writable_bytes(&disk, 20_000);
        assert!(poll_disk(&fixture));
        assert!(get_file_len(&disk, "reserve") > 10_000);
        set_writable_bytes(&disk, 100_000);
        assert!(!poll_disk(&fixture));
    }
}

#[test]
fn without_preallocation_the_alarm_keeps_space_for_a_checkpoint() {
    let disk = SimulatedDisk::new(0);
    disk.disable_allocation();
    let mut fixture = open_with_backlog(&disk, 100_000);
    assert!(fixture.broker.resize_disk_reserve().is_err());
    disk.set_free_bytes(300_000);
    while !poll_disk(&fixture) {
        publish_numbers(&mut fixture, "q", 0..1);
    }
    assert!(disk.get_space().unwrap().free_bytes > 200_000);
    fixture.client.purge_queue("q").block_on().unwrap();
    fixture.flush_and_load().unwrap();
    fixture.broker.checkpoint().unwrap();
    assert!(!poll_disk(&fixture));
}

#[test]
fn space_released_for_an_external_write_is_not_reallocated_at_once() {
    let disk = SimulatedDisk::new(0);
    let fixture = open_with_backlog(&disk, 0);
    poll_disk(&fixture);
    disk.set_free_bytes(0);
    fixture.broker.release_disk_reserve(20_000).unwrap();
    poll_disk(&fixture);
    disk.create("external").unwrap().write_at(&[1; 20_000], 0).unwrap();
    assert_eq!(get_file_len(&disk, "external"), 20_000);
}
