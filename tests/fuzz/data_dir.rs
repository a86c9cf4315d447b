//! Tests that a corrupt data directory is opened or rejected without a panic.

use std::sync::Arc;

use pollster::FutureExt;
use trivium::broker::store::disk::SimulatedDisk;
use trivium::broker::store::{self, Disk};
use trivium::broker::{Ack, Broker, GetResponse};
use trivium_mutate::{Rng, fuzz, mutate, one_in, overwrite};

use crate::adapters::{FuzzCase, create_any_client};
use crate::harness::{self, FuzzHarness};

/// Creating a data directory takes longer than testing one corruption.
const TRIES_PER_DATA_DIR: usize = 30;

/// `length u32, checksum u32, kind u8`.
const RECORD_HEADER_BYTES: usize = 9;

/// The kinds of record that make up queues: blobs, journals and snapshots.
const QUEUE_KINDS: [u8; 3] = [2, 3, 8];

/// Changes one file of a data directory that clients of all protocols have used, and passes the
/// disk to `check`.
fn corrupt_and_check<T>(
    random: &mut Rng,
    change: fn(&mut Rng, &str, &mut Vec<u8>) -> T,
    check: fn(SimulatedDisk, T),
) {
    let fuzz_case = FuzzCase::run(random, create_any_client, false, 120);
    let names = fuzz_case.harness.disk.list_files().unwrap();
    for _ in 0..TRIES_PER_DATA_DIR {
        let disk = fuzz_case.harness.disk.fork();
        let files = names.iter().filter(|(name, len)| *len > 0 && name != "format");
        let (name, len) = random.choice(Vec::from_iter(files)).unwrap();
        let mut bytes = vec![0; *len as usize];
        disk.open(name).unwrap().read_at(&mut bytes, 0).unwrap();
        let changed = change(random, name, &mut bytes);
        disk.create(name).unwrap().write_at(&bytes, 0).unwrap();
        check(disk, changed);
    }
    fuzz_case.finish();
}

/// Mutates one record and recomputes its checksum, which exercises the decoders of journals, pages,
/// messages and definitions. Returns whether the record belongs to a queue.
fn forge_record(random: &mut Rng, name: &str, bytes: &mut [u8]) -> bool {
    let is_pack = name.ends_with(".pack");
    let start = name.strip_suffix(".log").map_or(0, |hex| u64::from_str_radix(hex, 16).unwrap());
    let (mut records, mut offset) = (Vec::new(), if is_pack { 8 } else { 0 });
    while let Some(len) = bytes.get(offset..).and_then(<[u8]>::first_chunk) {
        let end = offset + RECORD_HEADER_BYTES + u32::from_le_bytes(*len) as usize;
        records.extend(Some(offset..end).filter(|record| record.len() > RECORD_HEADER_BYTES));
        offset = end + if is_pack { 8 } else { 0 };
    }
    let Some(record) = random.choice(records) else { return false };
    let read_position = || u64::from_le_bytes(*bytes[..record.start].last_chunk().unwrap());
    let position = if is_pack { read_position() } else { start + record.start as u64 };
    let record = &mut bytes[record];
    let kind = record[8];
    // After its first bytes, a long record is mostly a message body.
    let end = record.len().min(if one_in(random, 4) { usize::MAX } else { 200 });
    overwrite(random, &mut record[8..end]);
    let checksum = crc32fast::hash(&record[8..]) ^ position as u32 ^ (position >> 32) as u32;
    record[4..8].copy_from_slice(&checksum.to_le_bytes());
    QUEUE_KINDS.contains(&kind) || QUEUE_KINDS.contains(&record[8])
}

/// Runs the broker's timers and a checkpoint, and consumes every message.
fn run_and_drain(broker: Broker, disk: SimulatedDisk) -> store::Result<()> {
    let harness = FuzzHarness::from_broker(broker, disk);
    let admin = harness.broker.admin();
    harness.advance(10_000);
    harness.complete_pending_io()?;
    harness.broker.checkpoint()?;
    for queue in admin.queues(None).unwrap() {
        let mut client = admin.client(queue.vhost()).unwrap();
        let channel = client.open_channel();
        loop {
            match client.get(channel, queue.name(), Ack::Auto).block_on() {
                Ok(GetResponse::Message(delivery, _)) => {
                    drop(delivery.message.properties().to_table())
                }
                Ok(GetResponse::Loading) => {
                    assert!(harness.broker.run_load()?, "nothing is being loaded")
                }
                Ok(GetResponse::Empty) | Err(_) => break,
            }
        }
    }
    harness.broker.close()
}

#[test]
fn corrupt_data_dir_can_always_be_repaired() {
    let check = |disk: SimulatedDisk, ()| {
        let shared = || Arc::new(disk.clone());
        let report = Broker::check(shared(), harness::build_settings()).unwrap();
        if !report.corruptions.is_empty() {
            Broker::repair(shared(), harness::build_settings()).unwrap();
            assert_eq!(Broker::check(shared(), harness::build_settings()).unwrap().corruptions, []);
        }
        run_and_drain(Broker::open(shared(), harness::build_settings()).unwrap(), disk).unwrap();
    };
    fuzz(3, |random| corrupt_and_check(random, |random, _, bytes| mutate(random, bytes), check));
}

/// A queue's records are only decoded. Their mutual consistency, such as a page's with its entry
/// count, relies on the checksums.
#[test]
fn forged_record_is_read_or_rejected() {
    let check = |disk: SimulatedDisk, is_queue_record: bool| {
        let _ = Broker::check(Arc::new(disk.clone()), harness::build_settings());
        if !is_queue_record
            && let Ok(broker) = Broker::open(Arc::new(disk.clone()), harness::build_settings())
        {
            let _ = run_and_drain(broker, disk);
        }
    };
    fuzz(3, |random| {
        corrupt_and_check(random, |random, name, bytes| forge_record(random, name, bytes), check)
    });
}
