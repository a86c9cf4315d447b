//! Dead letters that wait for their target are paged to disk like any backlog.

use pollster::FutureExt;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, build_body};

const COUNT: u64 = 3000;

/// Opens a broker whose queue `q` has `COUNT` dead letters for the missing queue `dead`, and then
/// ten ready messages.
fn open_with_waiting_dead_letters(disk: &SimulatedDisk, settings: &Settings) -> TestBroker {
    let mut fixture = TestBroker::open(disk, settings).unwrap();
    let arguments = TableBuf::default()
        .with("x-queue-type", "quorum")
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", "dead")
        .with("x-dead-letter-strategy", "at-least-once");
    fixture.declare_queue("q", arguments);
    for number in 0..COUNT {
        fixture.publish_persistent("q", &build_body(number, 100));
        let delivery = fixture.get_message("q", Ack::Manual).unwrap().unwrap();
        fixture
            .client
            .settle(fixture.channel, DeliveryTags::One(delivery.tag), Outcome::Reject)
            .unwrap();
        if number == COUNT / 2 {
            fixture.broker.checkpoint().unwrap();
        }
    }
    (COUNT..COUNT + 10)
        .for_each(|number| fixture.publish_persistent("q", &build_body(number, 100)));
    fixture.flush_and_load().unwrap();
    fixture
}

fn build_settings() -> Settings {
    Settings { page_entries: 32, ..harness::build_small_settings() }
}

fn assert_all_are_forwarded_in_order(fixture: &mut TestBroker) {
    assert_eq!(fixture.get_queue_stats("q").dying, COUNT);
    assert!(
        fixture.get_cached_bytes() < 2 * build_settings().cache_bytes,
        "{}",
        fixture.get_cached_bytes()
    );
    fixture.declare_queue("dead", TableBuf::default());
    fixture.flush_and_load().unwrap();
    fixture.advance_clock(5001);
    fixture.flush_and_load().unwrap();
    assert_eq!(fixture.drain_numbers("dead"), Vec::from_iter(0..COUNT));
    assert_eq!(fixture.get_queue_stats("q").dying, 0);
}

#[test]
fn waiting_dead_letters_stay_within_the_cache_and_keep_their_order() {
    let mut fixture = open_with_waiting_dead_letters(&SimulatedDisk::new(0), &build_settings());
    assert_all_are_forwarded_in_order(&mut fixture);
    assert_eq!(fixture.drain_numbers("q"), Vec::from_iter(COUNT..COUNT + 10));
}

#[test]
fn waiting_dead_letters_survive_a_purge_and_a_crash() {
    for has_checkpoint in [false, true] {
        let (disk, settings) = (SimulatedDisk::new(0), build_settings());
        let mut fixture = open_with_waiting_dead_letters(&disk, &settings);
        assert_eq!(fixture.client.purge_queue("q").block_on().unwrap().0, 10);
        fixture.broker.commit().unwrap();
        if has_checkpoint {
            fixture.broker.checkpoint().unwrap();
        }
        drop(fixture);
        disk.reboot();

        let mut fixture = TestBroker::open(&disk, &settings).unwrap();
        assert_all_are_forwarded_in_order(&mut fixture);
        fixture.broker.commit().unwrap();
        drop(fixture);
        disk.reboot();
        assert_eq!(TestBroker::open(&disk, &settings).unwrap().get_queue_stats("q").messages(), 0);
    }
}
