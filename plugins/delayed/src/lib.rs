//! `x-delayed-message`: holds a message for the milliseconds in its `x-delay` header, then routes it
//! as the type that the exchange's `x-delayed-type` argument names.
//!
//! ```
//! use trivium_broker::TableBuf;
//! use trivium_broker::testing::TestExchange;
//! use trivium_delayed::Delayed;
//!
//! let arguments = TableBuf::default().with("x-delayed-type", "direct");
//! let mut exchange = TestExchange::declare(Delayed, arguments)?;
//! exchange.bind("reminders", "tea")?;
//! exchange.publish_with_headers("tea", TableBuf::default().with("x-delay", 180_000), "ready");
//! assert!(exchange.take("reminders").is_empty());
//! exchange.advance(180_001);
//! assert_eq!(exchange.bodies("reminders"), ["ready"]);
//! # Ok::<(), trivium_broker::Error>(())
//! ```

use trivium_broker::exchange::{Binding, ExchangeType, Router, Routes, Types};
use trivium_broker::{Message, Table, Value};

const DELAY: &str = "x-delay";

/// The exchange type.
pub struct Delayed;

impl ExchangeType for Delayed {
    fn name(&self) -> &str {
        "x-delayed-message"
    }

    fn create(&self, arguments: Table<'_>, types: &Types<'_>) -> Result<Box<dyn Router>, String> {
        let kind = arguments.get("x-delayed-type").and_then(Value::as_str);
        let kind = kind.ok_or("'x-delayed-type' must name an exchange type")?;
        Ok(Box::new(DelayedRouter(types.create(kind, arguments)?)))
    }
}

struct DelayedRouter(Box<dyn Router>);

impl Router for DelayedRouter {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        self.0.bind(binding)
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.0.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes<'_>) {
        if let Some(delay_ms @ 1..) = message.headers().get(DELAY).and_then(parse_milliseconds) {
            if !routes.was_held() {
                return routes.hold_until(routes.now().after(delay_ms.unsigned_abs()));
            }
            // A negative value shows consumers that the message was delayed, and stops a later
            // exchange from delaying it again.
            routes.set_header(DELAY, -delay_ms);
        }
        self.0.route(key, message, routes);
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        self.0.statistics()
    }
}

/// JavaScript clients send large numbers as floats, and may send a number as a string.
fn parse_milliseconds(value: Value<'_>) -> Option<i64> {
    let parse_float = || match value {
        Value::Float(number) => Some(number),
        _ => value.as_str()?.trim().parse().ok().filter(|number: &f64| number.is_finite()),
    };
    value.to_int().or_else(|| Some(parse_float()?.ceil() as i64))
}

#[cfg(test)]
mod tests {
    use trivium_broker::TableBuf;
    use trivium_broker::testing::{Published, TestExchange};

    use super::*;

    const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;

    fn declare_with_type(kind: &str) -> trivium_broker::Result<TestExchange> {
        TestExchange::declare(Delayed, TableBuf::default().with("x-delayed-type", kind))
    }

    fn declare_and_bind() -> TestExchange {
        let mut exchange = declare_with_type("topic").unwrap();
        exchange.bind("q", "#").unwrap();
        exchange
    }

    fn publish_delayed<'a>(exchange: &mut TestExchange, delay: impl Into<Value<'a>>, body: &str) {
        let headers = TableBuf::default().with(DELAY, delay);
        assert_eq!(exchange.publish_with_headers("k", headers, body), Published::Accepted);
    }

    #[test]
    fn messages_arrive_in_deadline_order_and_never_early() {
        let mut exchange = declare_and_bind();
        for delay in [6000, 1000, 3000] {
            publish_delayed(&mut exchange, delay, &delay.to_string());
        }
        for (wait, body) in [(1000, "1000"), (1999, "3000"), (2999, "6000")] {
            exchange.advance(wait);
            assert!(exchange.take("q").is_empty());
            exchange.advance(1);
            assert_eq!(exchange.bodies("q"), [body]);
        }
    }

    #[test]
    fn a_delay_is_any_number_or_its_text_and_arrives_negated() {
        let mut exchange = declare_and_bind();
        for delay in [Value::Int(500), "500".into(), " 499.5".into(), Value::Float(500.0)] {
            publish_delayed(&mut exchange, delay, "");
            exchange.advance(500);
            assert!(exchange.take("q").is_empty());
            exchange.advance(1);
            assert_eq!(exchange.take("q")[0].headers().get(DELAY), Some(Value::Int(-500)));
        }
    }

    #[test]
    fn non_positive_or_invalid_delay_is_ignored() {
        let mut exchange = declare_and_bind();
        for delay in [Value::Int(0), Value::Int(-5), "soon".into(), "inf".into(), Value::Void] {
            publish_delayed(&mut exchange, delay, "");
            assert_eq!(exchange.take("q")[0].headers().get(DELAY), Some(delay));
        }
    }

    #[test]
    fn long_delays_survive_crashes() {
        let mut exchange = declare_and_bind();
        publish_delayed(&mut exchange, YEAR_MS, "year");
        publish_delayed(&mut exchange, i64::MAX, "never");
        exchange.crash();
        exchange.advance(YEAR_MS as u64);
        exchange.crash();
        assert_eq!((exchange.status().held, exchange.take("q").len()), (2, 0));
        exchange.advance(1);
        exchange.crash();
        assert_eq!((exchange.status().held, exchange.bodies("q")), (1, vec!["year".into()]));
    }

    #[test]
    fn routing_uses_bindings_at_deadline() {
        let mut exchange = declare_with_type("direct").unwrap();
        publish_delayed(&mut exchange, 10, "m");
        exchange.bind("late", "k").unwrap();
        exchange.advance(11);
        assert_eq!(exchange.bodies("late"), ["m"]);
    }

    #[test]
    fn a_full_queue_keeps_a_message_held() {
        let mut exchange = declare_with_type("fanout").unwrap();
        let limit =
            TableBuf::default().with("x-max-length", 1).with("x-overflow", "reject-publish");
        exchange.declare_queue("small", limit).unwrap();
        ["small", "large"].into_iter().for_each(|queue| exchange.bind(queue, "").unwrap());
        ["a", "b"].into_iter().for_each(|body| publish_delayed(&mut exchange, 10, body));
        exchange.advance(11);
        assert_eq!((exchange.status().held, exchange.bodies("small")), (1, vec!["a".into()]));
        exchange.advance(1001);
        assert_eq!(exchange.bodies("small"), ["b"]);
        assert_eq!(exchange.bodies("large"), ["a", "b"]);
    }

    #[test]
    fn delayed_type_must_be_another_existing_type() {
        assert!(TestExchange::declare(Delayed, TableBuf::default()).is_err());
        assert!(declare_with_type("nonsense").is_err());
        assert!(declare_with_type("x-delayed-message").is_err());
    }
}
