//! `x-message-deduplication`: routes a message unless one with the same key was already routed.
//!
//! ```
//! use trivium_broker::TableBuf;
//! use trivium_broker::testing::TestExchange;
//! use trivium_deduplication::Deduplication;
//!
//! let arguments = TableBuf::default().with("x-cache-size", 1000);
//! let mut exchange = TestExchange::declare(Deduplication, arguments)?;
//! exchange.bind("payments", "")?;
//! let headers = TableBuf::default().with("x-deduplication-header", "order-17");
//! exchange.publish_with_headers("", headers.clone(), "first attempt");
//! exchange.crash();
//! exchange.publish_with_headers("", headers, "second attempt");
//! assert_eq!(exchange.bodies("payments"), ["first attempt"]);
//! # Ok::<(), trivium_broker::Error>(())
//! ```

use trivium_broker::exchange::{Binding, ExchangeType, Keep, Router, Routes, Types};
use trivium_broker::{Message, Table, Value};

const HEADER: &str = "x-deduplication-header";

/// An exchange argument, and a header that overrides it for one message.
const TTL: &str = "x-cache-ttl";

/// The exchange type.
pub struct Deduplication;

impl ExchangeType for Deduplication {
    fn name(&self) -> &str {
        "x-message-deduplication"
    }

    fn create(&self, arguments: Table<'_>, types: &Types<'_>) -> Result<Box<dyn Router>, String> {
        let number = |name| {
            let check =
                |value| parse_positive(value).ok_or(format!("'{name}' must be an integer above 0"));
            arguments.get(name).map(check).transpose()
        };
        let text = |name, default| match arguments.get(name) {
            Some(value) => value.as_str().ok_or(format!("'{name}' must be a string")),
            None => Ok(default),
        };
        let keys_max = number("x-cache-size")?.ok_or("'x-cache-size' is required")?;
        let is_by_message_id = match text("x-deduplication-key", "header")? {
            "header" => false,
            "message-id" => true,
            _ => return Err("'x-deduplication-key' must be 'header' or 'message-id'".into()),
        };
        Ok(Box::new(DeduplicationRouter {
            keep: Keep {
                ttl_ms: number(TTL)?,
                keys_max: keys_max.try_into().unwrap_or(usize::MAX),
            },
            is_by_message_id,
            router: types.create(text("x-deduplication-type", "fanout")?, arguments)?,
        }))
    }
}

struct DeduplicationRouter {
    keep: Keep,
    is_by_message_id: bool,
    router: Box<dyn Router>,
}

impl Router for DeduplicationRouter {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        self.router.bind(binding)
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.router.unbind(binding);
    }

    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes<'_>) {
        let properties = message.properties();
        let headers = properties.headers.unwrap_or_default();
        let id = match self.is_by_message_id {
            true => properties.message_id.map(Value::Text),
            false => headers.get(HEADER),
        };
        // Clients send an unset id as void or as empty, and such messages are not duplicates of
        // each other.
        if let Some(id) = id.filter(|id| !matches!(id, Value::Void | Value::Text([]))) {
            let ttl_ms = headers.get(TTL).and_then(parse_positive).or(self.keep.ttl_ms);
            routes.only_if_new(&id.to_bytes(), Keep { ttl_ms, ..self.keep });
        }
        self.router.route(key, message, routes);
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        self.router.statistics()
    }
}

fn parse_positive(value: Value<'_>) -> Option<u64> {
    value.to_int()?.try_into().ok().filter(|&number| number > 0)
}

#[cfg(test)]
mod tests {
    use trivium_broker::testing::Published::{self, Accepted, Refused, Returned};
    use trivium_broker::testing::TestExchange;
    use trivium_broker::{Properties, TableBuf};

    use super::*;

    fn build_arguments(keys: i64) -> TableBuf {
        TableBuf::default().with("x-cache-size", keys)
    }

    fn declare_and_bind(arguments: TableBuf) -> TestExchange {
        let mut exchange = TestExchange::declare(Deduplication, arguments).unwrap();
        exchange.bind("q", "k").unwrap();
        exchange
    }

    fn publish_with_id<'a>(exchange: &mut TestExchange, id: impl Into<Value<'a>>) -> Published {
        exchange.publish_with_headers("k", TableBuf::default().with(HEADER, id), "")
    }

    #[test]
    fn oldest_keys_are_evicted_first_even_after_crash() {
        let mut exchange = declare_and_bind(build_arguments(2));
        assert_eq!(
            ["a", "b", "a"].map(|id| publish_with_id(&mut exchange, id)),
            [Accepted, Accepted, Returned]
        );
        exchange.crash();
        assert_eq!(
            ["c", "b", "a"].map(|id| publish_with_id(&mut exchange, id)),
            [Accepted, Returned, Accepted]
        );
        assert_eq!(exchange.status().statistics, [("keys", 2), ("duplicates", 1)]);
    }

    #[test]
    fn keys_expire_by_exchange_or_message_ttl() {
        let mut exchange = declare_and_bind(build_arguments(9).with(TTL, 100));
        let headers = TableBuf::default().with(HEADER, "lasting").with(TTL, "1000");
        exchange.publish_with_headers("k", headers, "");
        publish_with_id(&mut exchange, "brief");
        exchange.advance(100);
        assert_eq!(publish_with_id(&mut exchange, "brief"), Returned);
        exchange.advance(1);
        assert_eq!(
            ["brief", "lasting"].map(|id| publish_with_id(&mut exchange, id)),
            [Accepted, Returned]
        );
    }

    #[test]
    fn number_equals_its_text_and_empty_id_is_ignored() {
        let mut exchange = declare_and_bind(build_arguments(9));
        assert_eq!(
            [Value::Int(7), "7".into()].map(|id| publish_with_id(&mut exchange, id)),
            [Accepted, Returned]
        );
        for id in [Value::Void, Value::Void, "".into(), "".into()] {
            assert_eq!(publish_with_id(&mut exchange, id), Accepted);
        }
        assert_eq!([exchange.publish("k", ""), exchange.publish("k", "")], [Accepted; 2]);
    }

    #[test]
    fn returned_or_rejected_message_stores_no_key() {
        let mut exchange = TestExchange::declare(Deduplication, build_arguments(9)).unwrap();
        assert_eq!(publish_with_id(&mut exchange, "a"), Returned);
        let limit =
            TableBuf::default().with("x-max-length", 1).with("x-overflow", "reject-publish");
        exchange.declare_queue("q", limit).unwrap();
        exchange.bind("q", "").unwrap();
        assert_eq!(["a", "b"].map(|id| publish_with_id(&mut exchange, id)), [Accepted, Refused]);
        exchange.take("q");
        assert_eq!(publish_with_id(&mut exchange, "b"), Accepted);
    }

    #[test]
    fn deduplicates_by_message_id_with_direct_routing() {
        let arguments = build_arguments(9).with("x-deduplication-key", "message-id");
        let mut exchange = declare_and_bind(arguments.with("x-deduplication-type", "direct"));
        let properties = Properties { message_id: Some(b"m"), ..Properties::default() };
        for (key, body) in [("other", "unroutable"), ("k", "first"), ("k", "second")] {
            exchange.publish_with(key, properties, body);
        }
        assert_eq!(exchange.bodies("q"), ["first"]);
    }

    #[test]
    fn invalid_arguments_are_rejected() {
        for arguments in [
            TableBuf::default(),
            build_arguments(0),
            build_arguments(1).with(TTL, "long"),
            build_arguments(1).with("x-deduplication-key", "body"),
            build_arguments(1).with("x-deduplication-type", "x-message-deduplication"),
        ] {
            assert!(TestExchange::declare(Deduplication, arguments).is_err());
        }
    }
}
