//! What an operator with narrow permissions can see and change through the Admin API.

use pollster::FutureExt;
use trivium_broker::admin::{Admin, Permissions, TopicPermissions, TraceFilter};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

fn open_with_guest_admin() -> (TestBroker, Admin) {
    let fixture =
        TestBroker::open(&SimulatedDisk::new(0), &harness::build_large_settings()).unwrap();
    let guest = fixture.broker.admin_for(fixture.client.user().clone()).unwrap();
    (fixture, guest)
}

#[test]
fn default_exchange_read_permission_does_not_trace_unreadable_queues() {
    let (mut fixture, guest) = open_with_guest_admin();
    let permissions = Permissions {
        user: "guest".into(),
        vhost: DEFAULT_VHOST.into(),
        configure: ".*".into(),
        write: ".*".into(),
        read: r"^(amq\.default|mine.*)$".into(),
    };
    fixture.broker.admin().set_permissions(&permissions).unwrap();
    fixture.declare_queue("mine", TableBuf::default());
    fixture.declare_queue("theirs", TableBuf::default());
    let mut trace = guest.trace(DEFAULT_VHOST, TraceFilter::default()).unwrap();
    ["theirs", "mine", "mine-gone"]
        .into_iter()
        .for_each(|queue| fixture.publish_persistent(queue, b"private"));
    let keys = trace.take().0.into_iter().map(|event| event.subject.unwrap().key.to_vec());
    assert_eq!(Vec::from_iter(keys), [&b"mine"[..], b"mine-gone", b"mine-gone"]);
}

#[test]
fn changing_all_held_messages_requires_permission_for_every_key() {
    let (mut fixture, guest) = open_with_guest_admin();
    let properties = harness::build_persistent_properties().to_vec();
    let publish = harness::build_publish("amq.topic", "secret.plan", &properties, b"");
    fixture.client.publish_delayed(fixture.channel, publish, 60_000, false).unwrap();
    fixture.flush_and_load().unwrap();
    let restrict = |exchange: &str| {
        let permissions = TopicPermissions {
            user: "guest".into(),
            vhost: DEFAULT_VHOST.into(),
            exchange: exchange.into(),
            write: "^(?!secret)".into(),
            read: "^(?!secret)".into(),
        };
        fixture.broker.admin().set_topic_permissions(&permissions).unwrap();
    };
    let exchange = guest.exchange(DEFAULT_VHOST, "amq.topic").unwrap();
    restrict("amq.topic");
    assert!(matches!(guest.cancel_held(&exchange, None), Err(Error::AccessRefused(_))));
    assert!(matches!(guest.release_held(&exchange, None), Err(Error::AccessRefused(_))));
    // An access error would reveal the key of the next message.
    assert!(matches!(guest.cancel_held(&exchange, "0-0".parse().ok()), Err(Error::NotFound(_))));

    fixture.broker.admin().clear_topic_permissions(DEFAULT_VHOST, "guest", None).unwrap();
    restrict("another");
    assert_eq!(guest.cancel_held(&exchange, None).unwrap(), 1);
}

#[test]
fn trace_does_not_reveal_an_exclusive_queue() {
    let broker = Broker::in_memory(harness::build_large_settings()).unwrap();
    let admin = broker.admin();
    admin.put_user("guest", admin::NewPassword::Keep, Some(vec!["management".into()])).unwrap();
    let mut fixture = TestBroker::connect(&broker);
    let private = QueueOptions { exclusive: true, ..QueueOptions::default() };
    fixture.client.declare_queue("private", private).block_on().unwrap();
    let (target, arguments) = (Target::Queue("private"), Table::default());
    fixture
        .client
        .bind(Bind { source: "amq.topic", target, key: "#", arguments })
        .block_on()
        .unwrap();
    let reader = broker.admin_for(fixture.client.user().clone()).unwrap();
    let filter = TraceFilter { bodies: true, ..TraceFilter::default() };
    let mut trace = reader.trace(DEFAULT_VHOST, filter).unwrap();
    let mut publish_and_list_body_flags = |exchange, key| {
        fixture
            .client
            .publish(fixture.channel, harness::build_publish(exchange, key, Properties::NONE, b"x"))
            .unwrap();
        fixture.drain_queue("private").unwrap();
        Vec::from_iter(trace.take().0.iter().map(|event| event.content.is_some()))
    };
    assert_eq!(publish_and_list_body_flags("amq.topic", "for.all"), [true, true]);
    assert_eq!(publish_and_list_body_flags("", "private"), [false; 0]);
    assert_eq!(publish_and_list_body_flags("", "amq.gen-gone"), [false; 0]);
    admin.put_user("guest", admin::NewPassword::Keep, Some(vec!["administrator".into()])).unwrap();
    assert_eq!(publish_and_list_body_flags("", "private"), [false, false]);
    assert_eq!(publish_and_list_body_flags("", "amq.gen-gone"), [false, false]);
}
