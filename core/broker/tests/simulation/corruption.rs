//! Corruption in any file is detected, reported and repaired.

use std::sync::Arc;

use pollster::FutureExt;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::store::{Disk, Error};
use trivium_broker::*;

use crate::harness::{self, TestBroker};

const MESSAGE_COUNT: u64 = 60;

/// Builds a stopped broker's data directory with a checkpoint, packs, pages, sealed segments and a
/// log to replay.
fn build_data_dir() -> SimulatedDisk {
    let disk = SimulatedDisk::new(0);
    let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
    fixture.declare_queue("kept", TableBuf::default());
    fixture.declare_queue("busy", TableBuf::default());
    for number in 0..MESSAGE_COUNT {
        fixture.publish_persistent("kept", &harness::build_body(number, 100));
        if number < 20 {
            fixture.publish_persistent("busy", &harness::build_body(number, 800));
            fixture.drain_queue("busy").unwrap();
        }
        fixture.flush_and_load().unwrap();
        fixture.broker.commit().unwrap();
        if number == 40 {
            fixture.broker.checkpoint().unwrap();
        }
    }
    // A later group proves that the last message's group was not torn.
    fixture.declare_queue("last", TableBuf::default());
    fixture.broker.commit().unwrap();
    let names = disk.list_files().unwrap();
    assert!(
        [".pack", ".log"].iter().all(|kind| names.iter().any(|(name, _)| name.ends_with(kind)))
    );
    disk
}

fn list_data_files(disk: &SimulatedDisk) -> Vec<(String, u64)> {
    disk.list_files().unwrap().into_iter().filter(|(name, _)| name != "format").collect()
}

fn flip_bit(disk: &SimulatedDisk, name: &str, offset: u64) {
    let (file, mut byte) = (disk.open(name).unwrap(), [0]);
    file.read_at(&mut byte, offset).unwrap();
    file.write_at(&[byte[0] ^ 0x10], offset).unwrap();
}

/// Opens a copy of `disk` and reads the queue `kept`. Returns the error that reports corruption, or
/// `None` after reading every message.
fn find_corruption_by_consuming(disk: &SimulatedDisk) -> Option<String> {
    let mut fixture = match TestBroker::open(&disk.fork(), &harness::build_small_settings()) {
        Ok(fixture) => fixture,
        Err(OpenError::Store(Error::Corrupt(corruption))) => return Some(corruption.to_string()),
        Err(error) => panic!("{error}"),
    };
    let mut numbers = Vec::new();
    let error = loop {
        match fixture.client.get(fixture.channel, "kept", Ack::Manual).block_on() {
            Ok(GetResponse::Message(delivery, _)) => {
                numbers.push(harness::get_delivery_number(&delivery))
            }
            Ok(GetResponse::Loading) => assert!(fixture.broker.run_load().unwrap()),
            Ok(GetResponse::Empty) => break None,
            Err(error) => break Some(error.to_string()),
        }
    };
    fixture.broker.checkpoint().unwrap();
    assert_eq!(numbers, Vec::from_iter(0..numbers.len() as u64));
    assert_eq!(numbers.len() as u64 + fixture.count_messages("kept"), MESSAGE_COUNT);
    error
}

/// Asserts that a check reports corruption in the file `name`, and that a running broker does too
/// unless no message is lost. Returns the corruption, and the messages that a repair recovers.
fn check_and_repair(disk: &SimulatedDisk, name: &str) -> (store::Corruption, Vec<u64>) {
    let serving_error = find_corruption_by_consuming(disk);
    let share_disk = || Arc::new(disk.clone());
    let before = disk.list_files().unwrap();
    let report = Broker::check(share_disk(), harness::build_small_settings()).unwrap();
    assert_eq!(disk.list_files().unwrap(), before);
    let corruption = match serving_error {
        Some(error) => {
            report.corruptions.iter().find(|corruption| error.contains(&corruption.to_string()))
        }
        None => report.corruptions.first().filter(|_| report.messages == MESSAGE_COUNT),
    };
    let corruption =
        corruption.unwrap_or_else(|| panic!("undetected corruption in {name}: {report:?}")).clone();
    let has_losses = !report.losses.is_empty() || report.lost_records > 0;
    assert_eq!(has_losses, !name.starts_with("checkpoint"), "{report:?}");
    assert_eq!(
        Broker::repair(share_disk(), harness::build_small_settings()).unwrap().messages,
        report.messages
    );
    assert_eq!(
        Broker::check(share_disk(), harness::build_small_settings()).unwrap().corruptions,
        [],
        "after repairing {corruption}"
    );

    let mut fixture = TestBroker::open(disk, &harness::build_small_settings()).unwrap();
    // If its declaration was lost, the repair recreates the queue under another name.
    let names = report.recreated_queues.iter().map(String::as_str).chain(["kept"]);
    let names: Vec<_> =
        names.filter(|name| fixture.client.inspect_queue(name).block_on().is_ok()).collect();
    let saved: Vec<_> = names.into_iter().flat_map(|name| fixture.drain_numbers(name)).collect();
    assert!(saved.is_sorted_by(|a, b| a < b), "{corruption} left {saved:?}");
    (corruption, saved)
}

#[test]
fn flipped_bit_is_reported_with_file_and_offset_and_loses_at_most_one_page() {
    let intact = build_data_dir();
    let files = list_data_files(&intact);
    let last = files.iter().rfind(|(name, len)| name.ends_with(".log") && *len > 0).unwrap();
    for (name, len) in &files {
        // Corruption in the last group is indistinguishable from a torn write.
        let len = if *name == last.0 { len.saturating_sub(150) } else { *len };
        for offset in (0..len).step_by(37) {
            let disk = intact.fork();
            flip_bit(&disk, name, offset);
            let (corruption, saved) = check_and_repair(&disk, name);
            assert!(
                corruption.file.ends_with(name)
                    && (corruption.offset..corruption.offset + 1000).contains(&offset),
                "{corruption} for {offset}"
            );
            assert!(disk.open(&format!("{name}.damaged")).is_ok());
            let page = if name.starts_with("checkpoint") {
                0
            } else {
                harness::build_small_settings().page_entries
            };
            assert!(saved.len() + page >= MESSAGE_COUNT as usize, "{corruption} left {saved:?}");
        }
    }
}

#[test]
fn missing_or_truncated_file_is_reported() {
    let intact = build_data_dir();
    let files = list_data_files(&intact);
    let newest = &files.iter().rfind(|(name, _)| name.ends_with(".log")).unwrap().0;
    for (name, len) in &files {
        let disk = intact.fork();
        disk.remove(name).unwrap();
        assert_eq!(check_and_repair(&disk, name).0.reason, "the file is missing");
        if name != newest {
            let disk = intact.fork();
            disk.open(name).unwrap().truncate(len / 2).unwrap();
            assert!(check_and_repair(&disk, name).0.file.ends_with(name));
        }
    }
}

#[test]
fn compaction_keeps_a_file_with_unreadable_data_and_compacts_the_others() {
    let intact = SimulatedDisk::new(0);
    let mut fixture = TestBroker::open(&intact, &harness::build_small_settings()).unwrap();
    fixture.declare_queue("kept", TableBuf::default());
    fixture.declare_queue("garbage", TableBuf::default());
    for number in 0..MESSAGE_COUNT {
        fixture.publish_persistent("kept", &harness::build_body(number, 100));
        fixture.publish_persistent("garbage", &harness::build_body(number, 800));
        fixture.flush_and_load().unwrap();
        fixture.broker.commit().unwrap();
    }
    fixture.close().unwrap();
    let (name, len) = list_data_files(&intact).swap_remove(8);
    let mut skipped_count = 0;
    // The offsets fall in messages, pages and garbage.
    for offset in (0..len).step_by(37) {
        let disk = intact.fork();
        flip_bit(&disk, &name, offset);
        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        fixture.client.purge_queue("garbage").block_on().unwrap();
        (0..4).for_each(|_| _ = fixture.broker.checkpoint().unwrap());
        assert!(disk.used_bytes() < intact.used_bytes() / 2, "offset {offset}");
        let errors = fixture.broker.admin().get_storage_errors().unwrap().compaction_errors;
        if errors.is_empty() {
            assert_eq!(fixture.drain_numbers("kept"), Vec::from_iter(0..MESSAGE_COUNT));
            continue;
        }
        skipped_count += 1;
        assert!(errors[0].contains(&name), "{errors:?}");
        fixture.close().unwrap();
        // Nothing was deleted, so reverting the bit restores every message.
        flip_bit(&disk, &name, offset);
        let numbers = TestBroker::open(&disk, &harness::build_small_settings())
            .unwrap()
            .drain_numbers("kept");
        assert_eq!(numbers, Vec::from_iter(0..MESSAGE_COUNT));
    }
    assert!(skipped_count > 0);
}

#[test]
fn a_restart_after_a_failed_sync_does_not_rely_on_the_page_cache() {
    for seed in harness::get_seeds(50) {
        let disk = SimulatedDisk::new(seed);
        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        fixture.declare_queue("q", TableBuf::default());
        fixture.broker.commit().unwrap();
        // The larger messages make the failed group seal its segment.
        fixture.publish_persistent("q", &harness::build_body(0, 200 * (seed as usize % 25)));
        fixture.client.flush();
        disk.fail_next_sync();
        assert!(matches!(fixture.broker.commit(), Err(Error::Sync(_))));
        drop(fixture);

        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        let recovered_count = fixture.count_messages("q");
        fixture.publish_persistent("q", &harness::build_body(1, 200));
        fixture.client.flush();
        fixture.broker.commit().unwrap();
        drop(fixture);

        disk.reboot();
        let numbers =
            TestBroker::open(&disk, &harness::build_small_settings()).unwrap().drain_numbers("q");
        assert_eq!(numbers, Vec::from_iter(1 - recovered_count..2), "seed {seed}");
    }
}

#[test]
fn torn_tail_is_truncated_without_error() {
    let disk = build_data_dir();
    let (name, len) =
        list_data_files(&disk).into_iter().rfind(|(name, _)| name.ends_with(".log")).unwrap();
    disk.open(&name).unwrap().write_at(&[0x55; 100], len).unwrap();
    assert_eq!(
        Broker::check(Arc::new(disk.clone()), harness::build_small_settings()).unwrap().corruptions,
        []
    );
    assert_eq!(
        TestBroker::open(&disk, &harness::build_small_settings()).unwrap().drain_numbers("kept"),
        Vec::from_iter(0..MESSAGE_COUNT)
    );
}

#[test]
fn newer_format_version_is_rejected() {
    let disk = build_data_dir();
    disk.create("format").unwrap().write_at(b"5\n", 0).unwrap();
    let error =
        TestBroker::open(&disk, &harness::build_small_settings()).err().unwrap().to_string();
    assert!(error.contains("has format version 5, and this release reads up to 4"), "{error}");
}

#[test]
fn format_version_1_opens_without_loss_and_is_upgraded() {
    let disk = build_data_dir();
    disk.create("format").unwrap().write_at(b"1\n", 0).unwrap();
    let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
    assert_eq!(fixture.drain_numbers("kept"), Vec::from_iter(0..MESSAGE_COUNT));
    let mut version = [0; 2];
    disk.open("format").unwrap().read_at(&mut version, 0).unwrap();
    assert_eq!(&version, b"4\n");
}
