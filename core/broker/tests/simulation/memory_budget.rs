//! Large messages wait for memory, and wide fan-outs yield.

use std::time::Instant;

use pollster::FutureExt;
use trivium_broker::adapter::{ClientEvent, IncompleteInput, Output, TimeSlice};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker, build_body};

/// Two messages of this size fit a reservation pool of 8 MiB, and three do not.
const LARGE_BYTES: usize = 3 << 20;

fn open_broker() -> TestBroker {
    let settings =
        Settings { memory_limit_bytes: Some(64 << 20), ..harness::build_large_settings() };
    TestBroker::open(&SimulatedDisk::new(0), &settings).unwrap()
}

fn connect_consumer(fixture: &TestBroker, queue: &str) -> TestBroker {
    let mut consumer = TestBroker::connect(&fixture.broker);
    let options = Subscribe { ack: Ack::Auto, ..Subscribe::default() };
    consumer.client.subscribe(consumer.channel, queue, options).block_on().unwrap();
    consumer
}

fn run_background_tasks(fixture: &mut TestBroker) {
    for _ in 0..10 {
        fixture.flush_and_load().unwrap();
        fixture.advance_clock(0);
    }
}

#[test]
fn distinct_large_messages_wait_until_a_stalled_consumer_is_closed() {
    let mut fixture = open_broker();
    let mut consumers = ["a", "b", "c"].map(|queue| {
        fixture.declare_queue(queue, TableBuf::default());
        fixture.publish_persistent(queue, &build_body(0, LARGE_BYTES));
        fixture.client.flush();
        connect_consumer(&fixture, queue)
    });
    run_background_tasks(&mut fixture);
    assert_eq!(
        consumers.each_mut().map(|consumer| consumer.client.next_delivery().is_some()),
        [true, true, false]
    );
    assert!(fixture.get_cached_bytes() < 1000);

    let mut output = Output::default();
    output.is_stalled = true;
    let [mut stalled, _reading, mut waiting] = consumers;
    waiting.client.finish_deliveries(&output);
    stalled.client.finish_deliveries(&output);
    assert_eq!(waiting.client.next_event(), None);
    assert!(matches!(stalled.client.next_event(), Some(ClientEvent::Closed(_))));
    drop(stalled);
    run_background_tasks(&mut fixture);
    assert!(waiting.client.next_delivery().is_some());
}

#[test]
fn queues_share_a_large_message_that_they_read_from_disk() {
    let mut fixture = open_broker();
    let queues = fixture.declare_fanout_queues(20);
    fixture.broadcast(&build_body(0, 2 * LARGE_BYTES));
    fixture.client.flush();
    let mut consumers =
        Vec::from_iter(queues.iter().map(|queue| connect_consumer(&fixture, queue)));
    run_background_tasks(&mut fixture);
    let deliveries = Vec::from_iter(
        consumers.iter_mut().map(|consumer| consumer.client.next_delivery().unwrap()),
    );
    let get_address = |delivery: &Delivery| delivery.message.as_bytes().as_ptr();
    assert!(deliveries.iter().all(|delivery| get_address(delivery) == get_address(&deliveries[0])));
}

#[test]
fn a_sender_that_does_not_fill_its_reservation_is_closed_only_if_another_waits() {
    let fixture = open_broker();
    let reserve = |sender: &mut TestBroker, received_bytes| {
        let input =
            IncompleteInput { received_bytes, total_bytes: LARGE_BYTES, is_new_publish: true };
        sender.client.reserve_input(input).unwrap()
    };
    let [mut silent, mut sending, mut waiting] =
        [(); 3].map(|()| TestBroker::connect(&fixture.broker));
    assert!(reserve(&mut silent, 100) && reserve(&mut sending, 100));
    fixture.advance_clock(6000);
    assert_eq!((silent.client.next_event(), sending.client.next_event()), (None, None));

    assert!(!reserve(&mut waiting, 100) && reserve(&mut sending, 1 << 20));
    fixture.advance_clock(6000);
    assert_eq!((sending.client.next_event(), waiting.client.next_event()), (None, None));
    assert!(matches!(silent.client.next_event(), Some(ClientEvent::Closed(_))));
    drop(silent);
    assert!(reserve(&mut waiting, 100));
}

#[test]
fn a_wide_fan_out_yields_and_is_confirmed_only_when_every_queue_has_it() {
    let mut fixture = open_broker();
    let queues = fixture.declare_fanout_queues(2000);
    let publish = |fixture: &mut TestBroker, number| {
        let body = build_body(number, 0);
        fixture.publish_with_confirm(harness::build_publish(
            "amq.fanout",
            "",
            Properties::NONE,
            &body,
        ));
    };
    publish(&mut fixture, 0);
    let mut poll_count = 0;
    while fixture.client.next_confirm().is_none() {
        let _time_slice = TimeSlice::begin(Instant::now());
        fixture.client.flush_incrementally();
        poll_count += 1;
    }
    assert!(poll_count > 10, "{poll_count}");
    assert!(queues.iter().all(|queue| fixture.get_queue_stats(queue).ready == 1));

    // A full flush finishes the suspended one first.
    publish(&mut fixture, 1);
    let time_slice = TimeSlice::begin(Instant::now());
    fixture.client.flush_incrementally();
    assert!(!fixture.client.may_publish());
    publish(&mut fixture, 2);
    fixture.client.flush();
    drop(time_slice);
    queues.iter().for_each(|queue| assert_eq!(fixture.drain_numbers(queue), [0, 1, 2]));
}
