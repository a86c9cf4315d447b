//! Disk space is reclaimed.

use pollster::FutureExt;
use trivium_broker::store::Disk;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

const BODY_BYTES: u64 = 1000;

/// Space for the current segment, the tolerated garbage, and the checkpoint.
const ALLOWANCE_BYTES: u64 = 64 << 10;

fn build_small_file_settings() -> Settings {
    Settings {
        page_entries: 64,
        store: store::Options { segment_bytes: 32 << 10, garbage_allowance_bytes: 16 << 10 },
        ..harness::build_small_settings()
    }
}

fn build_body(number: u64) -> Vec<u8> {
    harness::build_body(number, BODY_BYTES as usize - 8)
}

fn open_with_queues(names: &[&str]) -> (SimulatedDisk, TestBroker) {
    let disk = SimulatedDisk::new(0);
    let mut fixture = TestBroker::open(&disk, &build_small_file_settings()).unwrap();
    for name in names {
        fixture.declare_queue(name, TableBuf::default());
    }
    (disk, fixture)
}

#[test]
fn stalled_queue_and_unacked_message_do_not_prevent_compaction() {
    let (disk, mut fixture) = open_with_queues(&["stalled", "busy"]);
    fixture.publish_persistent("busy", &build_body(0));
    let unacked = fixture.get_message("busy", Ack::Manual).unwrap().unwrap();
    for round in 0..300 {
        fixture.publish_persistent("stalled", &build_body(round));
        (0..30).for_each(|number| fixture.publish_persistent("busy", &build_body(number)));
        assert_eq!(fixture.drain_queue("busy").unwrap().len(), 30);
        fixture.flush_and_load().unwrap();
        fixture.broker.commit().unwrap();
        if round % 5 == 4 {
            fixture.broker.checkpoint().unwrap();
            assert!(
                disk.used_bytes() <= 2 * round * BODY_BYTES + ALLOWANCE_BYTES,
                "{} in round {round}",
                disk.used_bytes()
            );
        }
    }
    assert!(disk.list_files().unwrap().len() < 80, "too many small files");
    fixture
        .client
        .settle(fixture.channel, DeliveryTags::One(unacked.tag), Outcome::Requeue)
        .unwrap();
    assert_eq!(fixture.drain_numbers("busy"), [0]);
    fixture.close().unwrap();
    assert_eq!(
        TestBroker::open(&disk, &build_small_file_settings()).unwrap().drain_numbers("stalled"),
        Vec::from_iter(0..300)
    );
}

#[test]
fn space_is_reclaimed_after_consumption_purge_and_deletion() {
    let actions: [fn(&mut TestBroker); 3] = [
        |fixture| assert_eq!(fixture.drain_numbers("q"), Vec::from_iter(0..1000)),
        |fixture| assert_eq!(fixture.client.purge_queue("q").block_on().unwrap().0, 1000),
        |fixture| {
            assert_eq!(fixture.client.delete_queue("q", false, false).block_on().unwrap().0, 1000)
        },
    ];
    for (empty_queue, properties) in actions.into_iter().flat_map(|action| {
        [(action, harness::build_persistent_properties()), (action, Properties::default())]
    }) {
        let (disk, mut fixture) = open_with_queues(&["q"]);
        for number in 0..1000 {
            fixture
                .client
                .publish(
                    fixture.channel,
                    harness::build_publish("", "q", &properties.to_vec(), &build_body(number)),
                )
                .unwrap();
        }
        fixture.flush_and_load().unwrap();
        fixture.broker.checkpoint().unwrap();
        assert!(disk.used_bytes() > 900 * BODY_BYTES, "the backlog is not on disk");
        empty_queue(&mut fixture);
        fixture.flush_and_load().unwrap();
        fixture.broker.checkpoint().unwrap();
        assert!(disk.used_bytes() < ALLOWANCE_BYTES);
    }
}

#[test]
fn body_is_stored_once_for_any_number_of_queues() {
    let names: Vec<_> = (0..50).map(|number| format!("q{number}")).collect();
    let (disk, mut fixture) = open_with_queues(&Vec::from_iter(names.iter().map(String::as_str)));
    for name in &names {
        fixture
            .client
            .bind(Bind {
                source: "amq.fanout",
                target: Target::Queue(name),
                key: "",
                arguments: Table::default(),
            })
            .block_on()
            .unwrap();
    }
    fixture
        .client
        .publish(
            fixture.channel,
            harness::build_publish(
                "amq.fanout",
                "",
                &harness::build_persistent_properties().to_vec(),
                &harness::build_body(7, 1 << 20),
            ),
        )
        .unwrap();
    fixture.close().unwrap();
    assert!(disk.used_bytes() < (1 << 20) + ALLOWANCE_BYTES);
    let mut fixture = TestBroker::open(&disk, &build_small_file_settings()).unwrap();
    names.iter().for_each(|name| assert_eq!(fixture.drain_numbers(name), [7]));
}

#[test]
fn length_limit_is_enforced_without_disk_reads() {
    let (_, mut fixture) = open_with_queues(&[]);
    fixture.declare_queue("q", TableBuf::default().with("x-max-length", 500));
    (0..5000).for_each(|number| fixture.publish_persistent("q", &harness::build_body(number, 0)));
    assert!(fixture.count_messages("q") <= 500 + build_small_file_settings().page_entries as u64);
    fixture.flush_and_load().unwrap();
    assert_eq!(fixture.broker.discards().get(DiscardReason::MaxLength), 4500);
    assert_eq!(fixture.drain_numbers("q"), Vec::from_iter(4500..5000));
}
