//! A deduplication key blocks a message only on routes through its exchange, and is stored only
//! together with its message.

use std::sync::Arc;

use pollster::FutureExt;
use trivium_broker::exchange::{Binding, ExchangeType, Keep, Router, Routes, Types};
use trivium_broker::store::disk::SimulatedDisk;
use trivium_broker::*;

use crate::harness::{self, TestBroker};

/// A fanout that deduplicates messages by body.
struct DedupType;
struct DedupRouter(Box<dyn Router>);

impl ExchangeType for DedupType {
    fn name(&self) -> &str {
        "x-once"
    }

    fn create(&self, arguments: Table, types: &Types) -> Result<Box<dyn Router>, String> {
        Ok(Box::new(DedupRouter(types.create("fanout", arguments)?)))
    }
}

impl Router for DedupRouter {
    fn bind(&mut self, binding: Binding) -> Result<(), String> {
        self.0.bind(binding)
    }

    fn unbind(&mut self, binding: Binding) {
        self.0.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes) {
        routes.only_if_new(message.parts().body, Keep { ttl_ms: None, keys_max: 100 });
        self.0.route(key, message, routes);
    }
}

/// Opens a broker with the exchange `once` of type `x-once`, and the queue `out`.
fn open_fixture() -> TestBroker {
    let mut settings = harness::build_large_settings();
    settings.exchange_types.push(Arc::new(DedupType));
    let mut fixture = TestBroker::open(&SimulatedDisk::new(0), &settings).unwrap();
    declare_exchange(&mut fixture, "once", "x-once");
    fixture.declare_queue("out", TableBuf::default());
    fixture
}

fn declare_exchange(fixture: &mut TestBroker, exchange: &str, kind: &str) {
    let options = ExchangeOptions { kind: kind.into(), ..Default::default() };
    fixture.client.declare_exchange(exchange, options).block_on().unwrap();
}

fn add_binding(fixture: &mut TestBroker, source: &str, target: Target) {
    fixture
        .client
        .bind(Bind { source, target, key: "", arguments: Table::default() })
        .block_on()
        .unwrap();
}

#[test]
fn duplicate_still_follows_a_route_without_deduplication() {
    let mut fixture = open_fixture();
    ["in", "plain", "joint"]
        .into_iter()
        .for_each(|name| declare_exchange(&mut fixture, name, "fanout"));
    for (source, target) in [("in", "once"), ("in", "plain"), ("once", "joint"), ("plain", "joint")]
    {
        add_binding(&mut fixture, source, Target::Exchange(target));
    }
    add_binding(&mut fixture, "joint", Target::Queue("out"));
    let (properties, body) =
        (harness::build_persistent_properties().to_vec(), harness::build_body(7, 0));
    for _ in 0..2 {
        fixture
            .client
            .publish(fixture.channel, harness::build_publish("in", "", &properties, &body))
            .unwrap();
    }
    assert_eq!(fixture.drain_numbers("out"), [7, 7]);
}

#[test]
fn unroutable_dead_letter_stores_no_key() {
    let mut fixture = open_fixture();
    fixture.declare_queue(
        "source",
        TableBuf::default().with("x-max-length", 0).with("x-dead-letter-exchange", "once"),
    );
    fixture.publish_persistent("source", &harness::build_body(7, 0));
    add_binding(&mut fixture, "once", Target::Queue("out"));
    fixture.publish_persistent("source", &harness::build_body(7, 0));
    fixture.flush_and_load().unwrap();
    assert_eq!(fixture.drain_numbers("out"), [7]);
}
