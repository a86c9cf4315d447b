//! Alarms block publishers, do not affect consumers, and clear automatically.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use pollster::FutureExt;
use trivium_broker::adapter::ClientEvent;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

/// Opens a broker with a queue of ten messages and a raised disk alarm.
fn open_with_disk_alarm() -> (SimulatedDisk, TestBroker) {
    let disk = SimulatedDisk::new(0);
    let mut fixture = TestBroker::open(
        &disk,
        &Settings { disk_free_limit_bytes: Some(1 << 30), ..harness::build_large_settings() },
    )
    .unwrap();
    fixture.declare_queue("q", TableBuf::default());
    (0..10).for_each(|number| fixture.publish_persistent("q", &harness::build_body(number, 0)));
    fixture.client.flush();
    disk.set_free_bytes(1 << 29);
    fixture.broker.poll_disk_alarm();
    (disk, fixture)
}

#[test]
fn alarm_blocks_only_publishers_and_clears_automatically() {
    let (disk, mut publisher) = open_with_disk_alarm();
    assert!(!publisher.client.may_publish());
    assert_eq!(publisher.client.next_event(), Some(ClientEvent::Blocked("low on disk")));
    assert_eq!(publisher.client.next_event(), None);

    let mut consumer = TestBroker::connect(&publisher.broker);
    assert_eq!(consumer.drain_numbers("q"), Vec::from_iter(0..10));
    assert_eq!(consumer.client.next_event(), None);

    disk.set_free_bytes(1 << 31);
    publisher.broker.poll_disk_alarm();
    assert!(publisher.client.may_publish());
    assert_eq!(publisher.client.next_event(), Some(ClientEvent::Unblocked));
}

#[test]
fn blocked_client_with_unacked_deliveries_gets_an_allowance_and_then_is_closed() {
    let (_, mut fixture) = open_with_disk_alarm();
    fixture.get_message("q", Ack::Manual).unwrap();
    let mut published = 0;
    while fixture.client.may_publish() {
        fixture.publish_persistent("q", &harness::build_body(0, 100 << 10));
        published += 1;
    }
    assert_eq!(published, 11);
    assert_eq!(fixture.client.next_event(), Some(ClientEvent::Blocked("low on disk")));
    fixture.advance_clock(59_000);
    assert_eq!(fixture.client.next_event(), None);
    fixture.advance_clock(2_000);
    assert!(matches!(fixture.client.next_event(), Some(ClientEvent::Closed(_))));
}

#[test]
fn full_disk_delays_confirms_until_space_is_free() {
    let (disk, mut fixture) = open_with_disk_alarm();
    disk.set_free_bytes(0);
    let (properties, body) =
        (harness::build_persistent_properties().to_vec(), harness::build_body(10, 0));
    fixture
        .client
        .publish(
            fixture.channel,
            Publish { confirm: Some(1), ..harness::build_publish("", "q", &properties, &body) },
        )
        .unwrap();
    fixture.client.flush();
    assert!(fixture.broker.commit().unwrap_err().is_transient());
    assert_eq!(fixture.client.next_confirm(), None);

    disk.set_free_bytes(1 << 31);
    fixture.broker.commit().unwrap();
    assert_eq!(
        fixture.client.next_confirm(),
        Some(Confirm { channel: fixture.channel, token: 1, accepted: true })
    );
    disk.reboot();
    assert_eq!(
        TestBroker::open(&disk, &harness::build_large_settings()).unwrap().drain_numbers("q"),
        Vec::from_iter(0..=10)
    );
}

#[test]
fn a_publisher_pauses_while_the_log_is_behind() {
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    fixture.publish_persistent("q", &harness::build_body(0, 5 << 20));
    fixture.client.flush();
    assert!(!fixture.client.may_publish());
    fixture.broker.commit().unwrap();
    assert!(fixture.client.may_publish());
    assert_eq!(fixture.client.next_event(), None);
}

#[test]
fn stalled_consumer_gets_few_deliveries_and_does_not_block_others() {
    let mut stalled =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    let mut fast = TestBroker::connect(&stalled.broker);
    stalled.declare_queue("q", TableBuf::default());
    for fixture in [&mut stalled, &mut fast] {
        fixture
            .client
            .subscribe(fixture.channel, "q", Subscribe { ack: Ack::Auto, ..Subscribe::default() })
            .block_on()
            .unwrap();
    }
    let mut numbers = Vec::new();
    for number in 0..1000 {
        fast.publish_persistent("q", &harness::build_body(number, 10 << 10));
        fast.flush_and_load().unwrap();
        numbers.extend(
            std::iter::from_fn(|| fast.client.next_delivery())
                .map(|delivery| harness::get_delivery_number(&delivery)),
        );
    }
    assert!(numbers.len() > 940, "{}", numbers.len());

    // Messages that were never sent are not lost with the connection.
    drop(stalled);
    numbers.extend(
        std::iter::from_fn(|| fast.client.next_delivery())
            .map(|delivery| harness::get_delivery_number(&delivery)),
    );
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..1000));
}

#[test]
fn messages_requeued_by_the_last_consumer_do_not_exceed_the_cache() {
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(1), &harness::build_small_settings()).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    let mut consumer = TestBroker::connect(&fixture.broker);
    consumer.client.subscribe(consumer.channel, "q", Subscribe::default()).block_on().unwrap();
    fixture.publish_persistent("q", &harness::build_body(7, 20 << 10));
    fixture.client.flush();
    assert!(consumer.client.next_delivery().is_some());
    drop(consumer);
    assert!(matches!(
        fixture.client.get(fixture.channel, "q", Ack::Auto).block_on(),
        Ok(GetResponse::Loading)
    ));
    assert_eq!(fixture.drain_numbers("q"), [7]);
}

#[test]
fn cancelling_a_slow_consumer_requeues_its_messages_in_order() {
    let (_, mut slow) = open_with_disk_alarm();
    let mut next = TestBroker::connect(&slow.broker);
    let subscription =
        slow.client.subscribe(slow.channel, "q", Subscribe::default()).block_on().unwrap();
    slow.client.next_delivery().unwrap();
    next.client.subscribe(next.channel, "q", Subscribe::default()).block_on().unwrap();
    slow.client.unsubscribe_and_requeue(subscription);
    let deliveries = std::iter::from_fn(|| next.client.next_delivery());
    let seen: Vec<_> = deliveries
        .map(|delivery| (harness::get_delivery_number(&delivery), delivery.redelivered))
        .collect();
    assert_eq!(seen, Vec::from_iter((0..10).map(|number| (number, number == 0))));
}

#[test]
fn all_messages_on_a_full_disk_can_be_consumed() {
    let disk = SimulatedDisk::new(0);
    let mut fixture =
        TestBroker::open(&disk, &Settings { page_entries: 64, ..harness::build_small_settings() })
            .unwrap();
    fixture.declare_queue("q", TableBuf::default());
    (0..5).for_each(|number| fixture.publish_persistent("q", &harness::build_body(number, 2000)));
    fixture.client.flush();
    fixture.broker.commit().unwrap();
    disk.set_free_bytes(0);
    fixture.publish_persistent("q", &harness::build_body(5, 2000));
    for number in 0..5 {
        assert_eq!(
            harness::get_delivery_number(&fixture.get_message("q", Ack::Auto).unwrap().unwrap()),
            number
        );
    }
}

#[test]
fn a_get_that_waits_for_the_disk_is_woken_when_its_message_is_dropped() {
    struct WakeFlag(AtomicBool);
    impl Wake for WakeFlag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_small_settings()).unwrap();
    fixture.declare_queue("q", TableBuf::default());
    fixture.publish_persistent("q", &harness::build_body(0, 100_000));
    fixture.client.flush();
    let (wake_flag, user) = (Arc::new(WakeFlag(false.into())), fixture.client.user().clone());
    let peer = adapter::Peer::in_process(wake_flag.clone().into());
    let mut getter = fixture.broker.connect(user, DEFAULT_VHOST, &peer, <_>::default()).unwrap();
    let channel = getter.open_channel();
    assert!(matches!(getter.get(channel, "q", Ack::Auto).block_on(), Ok(GetResponse::Loading)));
    fixture.client.purge_queue("q").block_on().unwrap();
    assert!(wake_flag.0.load(Relaxed));
}

#[test]
fn blocked_consumers_resume_in_order_when_a_subscription_id_is_reused() {
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    let mut subscribe = |number: u64| {
        let queue = number.to_string();
        fixture.declare_queue(&queue, TableBuf::default());
        let options = Subscribe { ack: Ack::Auto, ..Subscribe::default() };
        let subscription =
            fixture.client.subscribe(fixture.channel, &queue, options).block_on().unwrap();
        fixture.publish_persistent(&queue, &harness::build_body(number, 100_000));
        fixture.client.flush();
        subscription
    };
    let subscriptions = Vec::from_iter((0..100).map(&mut subscribe));
    fixture.client.delete_queue("50", false, false).block_on().unwrap();
    fixture.client.unsubscribe(subscriptions[50]);
    fixture.declare_queue("new", TableBuf::default());
    let new_subscription =
        fixture.client.subscribe(fixture.channel, "new", Subscribe::default()).block_on().unwrap();
    assert_eq!((new_subscription, fixture.client.next_event()), (subscriptions[50], None));

    let delivered = std::iter::from_fn(|| {
        fixture.client.next_delivery().or_else(|| fixture.client.next_delivery())
    });
    assert!(
        delivered
            .map(|delivery| harness::get_delivery_number(&delivery))
            .eq((0..100).filter(|&number| number != 50))
    );
}
