//! A plugin that panics, and one that is missing.

use std::sync::Arc;

use trivium::broker::exchange::{Binding, ExchangeType, Router, Routes, Types};
use trivium::broker::{DEFAULT_VHOST, DiscardReason, Message, Table};

use super::{bind_exchanges, with_headers};
use crate::harness::amqp::{AmqpClient, expect_amqp_error, persistent_properties, table};
use crate::harness::{TestBroker, wait_until};

/// A fanout exchange type that panics on an argument, binding key or body equal to `panic`.
struct PanickingExchange;
struct PanickingRouter(Box<dyn Router>);

impl ExchangeType for PanickingExchange {
    fn name(&self) -> &str {
        "x-brittle"
    }

    fn create(&self, arguments: Table, types: &Types) -> Result<Box<dyn Router>, String> {
        assert!(arguments.get("panic").is_none());
        Ok(Box::new(PanickingRouter(types.create("fanout", arguments)?)))
    }
}

impl Router for PanickingRouter {
    fn bind(&mut self, binding: Binding) -> Result<(), String> {
        assert_ne!(binding.key, "panic");
        self.0.bind(binding)
    }

    fn unbind(&mut self, binding: Binding) {
        self.0.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes) {
        self.0.route(key, message, routes);
        assert_ne!(message.parts().body, b"panic");
    }
}

#[tokio::test]
async fn a_panic_fails_one_operation_and_nothing_else() {
    let broker = TestBroker::start_with(|config| {
        config.settings.exchange_types.push(Arc::new(PanickingExchange))
    })
    .await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_exchange("x", "x-brittle", table! {}).await;
    amqp.declare_bound_queue("q", "x", "").await;
    let mut acks = Vec::new();
    for body in ["before", "panic", "after"] {
        acks.push(amqp.publish("x", "", body, persistent_properties()).await.is_ack());
    }
    assert_eq!(acks, [true, false, true]);
    assert_eq!(amqp.drain_queue("q").await, ["before", "after"]);
    assert_eq!(broker.get_discard_count(DiscardReason::PluginFailed), 1);

    let (channel, exchange_type) =
        (amqp.open_channel().await, lapin::ExchangeKind::Custom("x-brittle".into()));
    let declare = channel.exchange_declare(
        "y".into(),
        exchange_type,
        Default::default(),
        table! { "panic" => true },
    );
    assert_eq!(expect_amqp_error(declare.await).0, 406);
    let channel = amqp.open_channel().await;
    let bind =
        channel.queue_bind("q".into(), "x".into(), "panic".into(), Default::default(), table! {});
    assert_eq!(expect_amqp_error(bind.await).0, 406);
}

#[tokio::test]
async fn an_exchange_whose_plugin_is_missing_keeps_its_state_and_reports_the_problem() {
    let broker = TestBroker::with_manual_clock().await;
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_exchange("later", "x-delayed-message", table! { "x-delayed-type" => "fanout" })
        .await;
    amqp.declare_bound_queue("q", "later", "").await;
    bind_exchanges(&amqp, "amq.fanout", "later", "").await;
    amqp.publish("later", "", "held", with_headers(table! { "x-delay" => 10 })).await;

    let mut all_types = Vec::new();
    let broker = broker.restart_with(|config| {
        all_types = config.settings.exchange_types.clone();
        config
            .settings
            .exchange_types
            .retain(|exchange_type| exchange_type.name() != "x-delayed-message");
    });
    let broker = broker.await;
    broker.advance_clock(1000);
    let status = broker.server.broker().admin().exchange(DEFAULT_VHOST, "later").unwrap().status();
    assert_eq!(
        (status.held, status.problem.as_deref()),
        (1, Some("unknown exchange type 'x-delayed-message'"))
    );
    let amqp = AmqpClient::connect(&broker).await;
    let (code, text) = amqp.publish_expecting_error("later", persistent_properties()).await;
    assert!(code == 406 && text.contains("out of service"), "{text}");
    assert!(amqp.publish("amq.fanout", "", "indirect", persistent_properties()).await.is_nack());

    let broker = broker.restart_with(|config| config.settings.exchange_types = all_types).await;
    let amqp = AmqpClient::connect(&broker).await;
    wait_until("the held message", async || amqp.get_ready_count("q").await == Some(1)).await;
    assert_eq!(amqp.drain_queue("q").await, ["held"]);
}
