//! Messages whose queues are deleted between routing and enqueueing.

use pollster::FutureExt;
use trivium_broker::adapter::Transaction;
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

/// Opens a broker with a publisher, and queues `a` and `b` bound to `amq.fanout`.
fn open_fanout_fixture() -> TestBroker {
    let mut fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    for queue in ["a", "b"] {
        fixture.declare_queue(queue, TableBuf::default());
        let (target, arguments) = (Target::Queue(queue), Table::default());
        fixture
            .client
            .bind(Bind { source: "amq.fanout", target, key: "", arguments })
            .block_on()
            .unwrap();
    }
    fixture
}

fn delete_queues(fixture: &TestBroker, queues: &[&str]) {
    let mut other = TestBroker::connect(&fixture.broker);
    for queue in queues {
        other.client.delete_queue(queue, false, true).block_on().unwrap();
    }
}

fn build_publish(mandatory: bool) -> Publish<'static> {
    Publish {
        mandatory,
        ..harness::build_publish("amq.fanout", "", Properties::ONLY_PERSISTENT, b"x")
    }
}

#[test]
fn only_a_mandatory_message_whose_queues_are_all_deleted_is_rejected() {
    let cases = [(true, &["a", "b"][..], true), (true, &["a"], false), (false, &["a", "b"], false)];
    for (mandatory, deleted, is_rejected) in cases {
        let mut fixture = open_fanout_fixture();
        fixture.publish_with_confirm(build_publish(mandatory));
        delete_queues(&fixture, deleted);
        assert_eq!(fixture.is_rejected(), is_rejected, "{mandatory} {deleted:?}");
    }
}

#[test]
fn retained_message_is_not_rejected() {
    let mut fixture = open_fanout_fixture();
    let publish = Publish { confirm: Some(0), ..build_publish(true) };
    fixture.client.publish_retained(fixture.channel, publish).block_on().unwrap();
    delete_queues(&fixture, &["a", "b"]);
    assert!(!fixture.is_rejected());
}

#[test]
fn transaction_returns_a_mandatory_message_whose_queues_are_all_deleted() {
    for (deleted, returned) in [(&["a", "b"][..], 1), (&["b"], 0)] {
        let (mut fixture, mut transaction) = (open_fanout_fixture(), Transaction::default());
        fixture
            .client
            .publish_in_transaction(&mut transaction, fixture.channel, build_publish(true))
            .unwrap();
        delete_queues(&fixture, deleted);
        let committed = fixture.client.commit(fixture.channel, transaction).block_on();
        assert_eq!((committed.accepted, committed.returned.len()), (true, returned));
    }
}
