//! `x-consistent-hash`: sends each message to one of its bindings, the same one for the same key.
//!
//! A binding's key is its weight. The choice depends only on the names and weights of the bindings,
//! so it is the same after a restart, and on another broker with the same definitions. Adding or
//! removing a queue moves only the keys that it gains or loses.
//!
//! ```
//! use trivium_broker::TableBuf;
//! use trivium_broker::testing::TestExchange;
//! use trivium_consistent_hash::ConsistentHash;
//!
//! let mut exchange = TestExchange::declare(ConsistentHash, TableBuf::default())?;
//! exchange.bind("left", "1")?;
//! exchange.bind("right", "1")?;
//! exchange.publish("customer-7", "ordered");
//! exchange.publish("customer-7", "paid");
//! let mut counts = [exchange.take("left").len(), exchange.take("right").len()];
//! counts.sort();
//! assert_eq!(counts, [0, 2]);
//! # Ok::<(), trivium_broker::Error>(())
//! ```

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use trivium_broker::exchange::{Binding, Destination, ExchangeType, Router, Routes, Types};
use trivium_broker::{Message, Table, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Keys fall into this many slots, and each slot has an owner. With a hundred equal owners, their
/// shares differ by about 4%. Changing it, or either hash, would move every user's keys.
const SLOTS: usize = 1 << 16;

/// The exchange type.
pub struct ConsistentHash;

impl ExchangeType for ConsistentHash {
    fn name(&self) -> &str {
        "x-consistent-hash"
    }

    fn create(&self, arguments: Table<'_>, _: &Types<'_>) -> Result<Box<dyn Router>, String> {
        let text = |name| arguments.get(name).map(Value::as_str);
        let source = match (text("hash-header"), text("hash-property")) {
            (None, None) => HashSource::Key,
            (Some(Some(name)), None) => HashSource::Header(name.into()),
            (None, Some(Some("correlation_id"))) => HashSource::CorrelationId,
            (None, Some(Some("message_id"))) => HashSource::MessageId,
            (None, Some(Some("timestamp"))) => HashSource::Timestamp,
            (Some(_), Some(_)) => {
                return Err("hash-header and hash-property exclude each other".into());
            }
            (Some(None), None) => return Err("hash-header must be a string".into()),
            (None, Some(_)) => {
                return Err("hash-property must be correlation_id, message_id or timestamp".into());
            }
        };
        Ok(Box::new(HashRouter { source, bindings: Vec::new(), owners: OnceLock::new() }))
    }
}

/// The part of a message that is hashed. All messages without it go to the same binding.
enum HashSource {
    Key,
    Header(String),
    CorrelationId,
    MessageId,
    Timestamp,
}

impl HashSource {
    fn get_value<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Key => Some(message.parts().key.into()),
            Self::Header(name) => message.headers().get(name).map(Value::to_bytes),
            Self::CorrelationId => message.properties().correlation_id.map(Cow::from),
            Self::MessageId => message.properties().message_id.map(Cow::from),
            Self::Timestamp => {
                message.properties().timestamp.map(|time| Value::Timestamp(time).to_bytes())
            }
        }
    }
}

struct HashRouter {
    source: HashSource,
    bindings: Vec<WeightedBinding>,
    /// Each slot's index in `bindings`, plus one; zero until it is first computed.
    owners: OnceLock<Box<[AtomicU32]>>,
}

struct WeightedBinding {
    destination: Destination,
    name_hash: u64,
    weight: f64,
}

impl WeightedBinding {
    /// Rendezvous hashing: the score for `slot` is exponentially distributed with the weight as its
    /// rate, and the lowest score wins. It is independent of the other bindings.
    fn compute_score(&self, slot: usize) -> f64 {
        let bits = xxh3_64_with_seed(&(slot as u32).to_le_bytes(), self.name_hash);
        -((bits as f64 + 1.0) / u64::MAX as f64).ln() / self.weight
    }
}

impl HashRouter {
    fn find_owner(&self, slot: usize) -> Option<&WeightedBinding> {
        let cached = &self.owners.get_or_init(|| (0..SLOTS).map(|_| 0.into()).collect())[slot];
        if cached.load(Relaxed) == 0 {
            let scores = self
                .bindings
                .iter()
                .map(|weighted_binding| weighted_binding.compute_score(slot))
                .zip(1..);
            cached.store(scores.min_by(|a, b| a.0.total_cmp(&b.0))?.1, Relaxed);
        }
        self.bindings.get(cached.load(Relaxed) as usize - 1)
    }
}

impl Router for HashRouter {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        let weight = binding.key.parse::<u64>().ok().filter(|&weight| weight > 0);
        let weight = weight.ok_or_else(|| {
            format!("The binding key must be an integer above 0: '{}'", binding.key)
        })?;
        let name_hash = xxh3_64(binding.target.as_bytes());
        self.bindings.push(WeightedBinding {
            destination: binding.destination,
            name_hash,
            weight: weight as f64,
        });
        self.owners.take();
        Ok(())
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.bindings
            .retain(|weighted_binding| weighted_binding.destination != binding.destination);
        self.owners.take();
    }

    fn route(&self, _: &[u8], message: &Message, routes: &mut Routes<'_>) {
        let hash = xxh3_64(&self.source.get_value(message).unwrap_or_default());
        if let Some(weighted_binding) = self.find_owner(hash as usize % SLOTS) {
            routes.push(weighted_binding.destination);
        }
    }

    fn routes_by_key(&self) -> bool {
        matches!(self.source, HashSource::Key)
    }

    fn statistics(&self) -> Vec<(&'static str, u64)> {
        vec![(
            "weight",
            self.bindings.iter().map(|weighted_binding| weighted_binding.weight).sum::<f64>()
                as u64,
        )]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use trivium_broker::testing::TestExchange;
    use trivium_broker::{Properties, TableBuf};

    use super::*;

    const KEYS: usize = 1200;

    fn declare_with_bindings(arguments: TableBuf, weights: &[(&str, &str)]) -> TestExchange {
        let mut exchange = TestExchange::declare(ConsistentHash, arguments).unwrap();
        weights.iter().for_each(|(queue, weight)| exchange.bind(queue, weight).unwrap());
        exchange
    }

    /// The queue that each key goes to.
    fn route_keys(
        exchange: &mut TestExchange,
        queues: &[&'static str],
    ) -> BTreeMap<String, &'static str> {
        (0..KEYS).map(|key| key.to_string()).for_each(|key| _ = exchange.publish(&key, &key));
        let take_keys =
            |&queue: &&'static str| exchange.bodies(queue).into_iter().map(move |key| (key, queue));
        let assignments: Vec<_> = queues.iter().flat_map(take_keys).collect();
        assert_eq!(assignments.len(), KEYS);
        assignments.into_iter().collect()
    }

    #[test]
    fn key_distribution_follows_weights() {
        let mut exchange =
            declare_with_bindings(TableBuf::default(), &[("a", "100"), ("b", "200"), ("c", "300")]);
        let assignments = route_keys(&mut exchange, &["a", "b", "c"]);
        for (queue, share) in [("a", 200), ("b", 400), ("c", 600)] {
            let count = assignments.values().filter(|&&other| other == queue).count();
            assert!(count.abs_diff(share) < 50, "{queue} has {count}");
        }
    }

    #[test]
    fn only_keys_of_added_or_removed_queue_move() {
        let mut exchange = declare_with_bindings(TableBuf::default(), &[("a", "1"), ("b", "1")]);
        let before = route_keys(&mut exchange, &["a", "b"]);
        exchange.bind("c", "1").unwrap();
        let with_c = route_keys(&mut exchange, &["a", "b", "c"]);
        assert!(with_c.iter().all(|(key, &queue)| queue == "c" || queue == before[key]));
        exchange.unbind("a", "1").unwrap();
        let without_a = route_keys(&mut exchange, &["b", "c"]);
        assert!(with_c.iter().all(|(key, &queue)| queue == "a" || queue == without_a[key]));
    }

    #[test]
    fn assignment_is_stable_across_restart_binding_order_and_releases() {
        let mut exchange = declare_with_bindings(TableBuf::default(), &[("a", "1"), ("b", "2")]);
        let first = route_keys(&mut exchange, &["a", "b"]);
        exchange.crash();
        assert_eq!(route_keys(&mut exchange, &["a", "b"]), first);
        assert_eq!(
            route_keys(
                &mut declare_with_bindings(TableBuf::default(), &[("b", "2"), ("a", "1")]),
                &["a", "b"]
            ),
            first
        );
        assert_eq!(String::from_iter(first.into_values().take(24)), "bbabbaaaabbbbbbbabababbb");
    }

    #[test]
    fn header_or_property_can_replace_routing_key() {
        let headers = TableBuf::default().with("user", 7);
        let constant_properties = Properties {
            headers: Some(headers.as_table()),
            correlation_id: Some(b"c"),
            message_id: Some(b"m"),
            timestamp: Some(9),
            ..Properties::default()
        };
        let properties =
            ["correlation_id", "message_id", "timestamp"].map(|name| ("hash-property", name));
        for (argument, name) in properties.into_iter().chain([("hash-header", "user")]) {
            let mut exchange = declare_with_bindings(
                TableBuf::default().with(argument, name),
                &[("a", "1"), ("b", "1")],
            );
            (0..20).for_each(|key| {
                _ = exchange.publish_with(&key.to_string(), constant_properties, "")
            });
            assert_eq!(exchange.take("a").len().abs_diff(exchange.take("b").len()), 20);
        }
    }

    #[test]
    fn invalid_weights_and_arguments_are_rejected() {
        let mut exchange = declare_with_bindings(TableBuf::default(), &[]);
        assert!(
            ["", "0", "-1", "1.5", "a"].iter().all(|weight| exchange.bind("q", weight).is_err())
        );
        let by_type = TableBuf::default().with("hash-property", "type");
        let both = TableBuf::default().with("hash-property", "timestamp").with("hash-header", "h");
        assert!(
            [by_type, both].into_iter().all(|arguments| TestExchange::declare(
                ConsistentHash,
                arguments
            )
            .is_err())
        );
    }
}
