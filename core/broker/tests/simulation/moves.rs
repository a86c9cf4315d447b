//! Browsing and moving at any depth of a paged queue, across power cuts.

use fastrand::Rng;
use trivium_broker::admin::{Browsed, Moved, QueueView, Selection};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, get_seeds};

const MESSAGE_COUNT: u64 = 120;

fn get_queue_view(fixture: &TestBroker, queue: &str) -> QueueView {
    fixture.broker.admin().queue(DEFAULT_VHOST, queue).unwrap()
}

fn browse_queue(
    fixture: &TestBroker,
    queue: &str,
    offset: u64,
    count: usize,
) -> Result<Vec<Browsed>> {
    let mut messages = Vec::new();
    fixture.broker.admin().browse(
        &get_queue_view(fixture, queue),
        offset,
        count,
        |_, browsed| messages.push(browsed),
    )?;
    Ok(messages)
}

fn get_numbers(messages: &[Browsed]) -> Vec<u64> {
    messages.iter().map(|browsed| harness::get_message_number(&browsed.message)).collect()
}

/// Opens a broker with an empty queue `b`, and a queue `a` with three priorities, each of which has
/// a head, pages and a tail.
fn open_filled_fixture(disk: &SimulatedDisk) -> TestBroker {
    let mut fixture = TestBroker::open(disk, &harness::build_small_settings()).unwrap();
    fixture.declare_queue("a", TableBuf::default().with("x-max-priority", 2));
    fixture.declare_queue("b", TableBuf::default());
    for number in 0..MESSAGE_COUNT {
        let properties = Properties {
            priority: Some(number as u8 % 3),
            ..harness::build_persistent_properties()
        }
        .to_vec();
        fixture
            .client
            .publish(
                fixture.channel,
                harness::build_publish("", "a", &properties, &harness::build_body(number, 150)),
            )
            .unwrap();
    }
    fixture.flush_and_load().unwrap();
    fixture.broker.commit().unwrap();
    fixture
}

#[test]
fn browsing_returns_any_range_in_delivery_order_without_side_effects() {
    let mut fixture = open_filled_fixture(&SimulatedDisk::new(0));
    let taken = fixture.get_message("a", Ack::Manual).unwrap().unwrap();
    fixture.client.settle(fixture.channel, DeliveryTags::One(taken.tag), Outcome::Requeue).unwrap();
    fixture.flush_and_load().unwrap();
    let all = get_numbers(&browse_queue(&fixture, "a", 0, usize::MAX).unwrap());
    for offset in 0..=MESSAGE_COUNT as usize {
        let range = get_numbers(&browse_queue(&fixture, "a", offset as u64, 7).unwrap());
        assert_eq!(range, all[offset..all.len().min(offset + 7)]);
    }
    let delivered = fixture.drain_queue("a").unwrap();
    assert_eq!(Vec::from_iter(delivered.iter().map(harness::get_delivery_number)), all);
    assert_eq!(delivered.iter().filter(|delivery| delivery.redelivered).count(), 1);
}

/// Moves some messages from `a` to `b`, and checks that both queues keep their order.
fn move_random_messages(fixture: &mut TestBroker, rng: &mut Rng) -> Result<()> {
    let (a, b) = (
        browse_queue(fixture, "a", 0, usize::MAX)?,
        get_numbers(&browse_queue(fixture, "b", 0, usize::MAX)?),
    );
    let (first, is_by_id) = (rng.usize(..6), rng.bool());
    let is_chosen =
        |(index, _): &(usize, Browsed)| if is_by_id { rng.u32(..16) == 0 } else { *index < first };
    let (chosen, others): (Vec<_>, Vec<_>) = a.into_iter().enumerate().partition(is_chosen);
    let [chosen, others] = [chosen, others]
        .map(|messages| Vec::from_iter(messages.into_iter().map(|(_, browsed)| browsed)));
    let selection = match is_by_id {
        true => Selection::Ids(chosen.iter().map(|browsed| browsed.id).collect()),
        false => Selection::First(first as u64),
    };
    let moved =
        fixture.broker.admin().move_messages(&get_queue_view(fixture, "a"), "b", selection)?;
    assert_eq!(moved, Moved { moved: chosen.len() as u64, ..Moved::default() });
    assert_eq!(get_numbers(&browse_queue(fixture, "a", 0, usize::MAX)?), get_numbers(&others));
    assert_eq!(
        get_numbers(&browse_queue(fixture, "b", 0, usize::MAX)?),
        [b, get_numbers(&chosen)].concat()
    );
    fixture.flush_and_load()?;
    if rng.bool() { Ok(fixture.broker.checkpoint().map(drop)?) } else { Ok(()) }
}

#[test]
fn move_neither_loses_nor_duplicates_a_message_in_a_crash() {
    for seed in get_seeds(20) {
        let (disk, mut rng) = (SimulatedDisk::new(seed), Rng::with_seed(seed));
        drop(open_filled_fixture(&disk));
        for _ in 0..4 {
            disk.cut_power_after(rng.u32(..120));
            if let Ok(mut fixture) = TestBroker::open(&disk, &harness::build_small_settings()) {
                while move_random_messages(&mut fixture, &mut rng).is_ok() {}
            }
            disk.reboot();
        }
        let mut fixture = TestBroker::open(&disk, &harness::build_small_settings()).unwrap();
        let mut all = [fixture.drain_numbers("a"), fixture.drain_numbers("b")].concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..MESSAGE_COUNT), "seed {seed}");
    }
}

#[test]
fn messages_that_exceed_the_destination_limit_stay_in_the_source() {
    let mut fixture = open_filled_fixture(&SimulatedDisk::new(0));
    fixture.declare_queue(
        "small",
        TableBuf::default().with("x-max-length", 5).with("x-overflow", "reject-publish"),
    );
    let before = get_numbers(&browse_queue(&fixture, "a", 0, usize::MAX).unwrap());
    let moved = fixture
        .broker
        .admin()
        .move_messages(&get_queue_view(&fixture, "a"), "small", Selection::First(u64::MAX))
        .unwrap();
    assert_eq!(
        moved,
        Moved { moved: 5, left: MESSAGE_COUNT - 5, reason: Some("queue 'small' is full".into()) }
    );
    assert_eq!([fixture.drain_numbers("small"), fixture.drain_numbers("a")].concat(), before);
}

#[test]
fn unmoved_paged_messages_keep_their_position() {
    let mut fixture = open_filled_fixture(&SimulatedDisk::new(0));
    fixture.declare_queue(
        "small",
        TableBuf::default().with("x-max-length", 2).with("x-overflow", "reject-publish"),
    );
    let before = browse_queue(&fixture, "a", 0, usize::MAX).unwrap();
    let ids = Selection::Ids(before[20..30].iter().map(|browsed| browsed.id).collect());
    let moved =
        fixture.broker.admin().move_messages(&get_queue_view(&fixture, "a"), "small", ids).unwrap();
    assert_eq!((moved.moved, moved.left), (2, 8));
    assert_eq!(
        fixture.drain_numbers("a"),
        [get_numbers(&before[..20]), get_numbers(&before[22..])].concat()
    );
}
