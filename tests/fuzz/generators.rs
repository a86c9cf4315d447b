//! Generators of names and values for all protocols' clients. The sets are small, so that clients
//! use the same resources.

use trivium_mutate::{Rng, one_in, pick, pick_boundary_value};

pub const QUEUES: [&str; 4] = ["q", "r", "dead", "é"];

/// Each exchange that clients declare, with its type.
pub const EXCHANGES: [(&str, &str); 6] = [
    ("direct", "direct"),
    ("topic", "topic"),
    ("headers", "headers"),
    ("delayed", "x-delayed-message"),
    ("hash", "x-consistent-hash"),
    ("once", "x-message-deduplication"),
];

/// A value of an argument or a header.
#[derive(Clone)]
pub enum FieldValue {
    Number(i64),
    Flag(bool),
    Text(String),
}

pub type Fields = Vec<(&'static str, FieldValue)>;

/// Nearly always returns `usual`, and otherwise a name that may be rejected.
pub fn maybe_replace_name(random: &mut Rng, usual: &str) -> String {
    let unusual =
        ["", "amq.x", "a\nb", "a:b", "%", "\0", "#", "mqtt-subscription-a", "mqtt-share-g/a"];
    match random.u8(..60) {
        0 | 1 => pick(random, &unusual).into(),
        2 => "é".repeat(127),
        _ => usual.into(),
    }
}

pub fn generate_queue_name(random: &mut Rng) -> String {
    let usual = pick(random, &QUEUES);
    maybe_replace_name(random, usual)
}

pub fn generate_exchange_name(random: &mut Rng) -> String {
    let declared = pick(random, &EXCHANGES).0;
    let usual = pick(random, &["amq.topic", "amq.fanout", declared, declared]);
    maybe_replace_name(random, usual)
}

/// A routing key, or with `wildcards` a binding key.
pub fn generate_key(random: &mut Rng, separator: &str, wildcards: &[&str]) -> String {
    let words = [&["a", "a", "b", "1", "", "$s", "é"], wildcards, wildcards].concat();
    Vec::from_iter((0..pick(random, &[1, 1, 2, 3])).map(|_| pick(random, &words))).join(separator)
}

pub fn generate_body(random: &mut Rng) -> Vec<u8> {
    let len = if one_in(random, 100) { 300_000 } else { pick(random, &[0, 1, 20, 20, 900, 5000]) };
    vec![pick(random, b"xx\0\xff"); len]
}

/// Generates a count or a duration: usually small, occasionally extreme.
pub fn generate_number(random: &mut Rng) -> i64 {
    if one_in(random, 10) {
        pick_boundary_value(random) as i64
    } else {
        pick(random, &[0, 1, 1, 2, 5, 100, 3000])
    }
}

fn pick_text(random: &mut Rng, choices: &[&str]) -> FieldValue {
    FieldValue::Text(pick(random, choices).into())
}

pub fn generate_queue_arguments(random: &mut Rng) -> Fields {
    let counts = [
        "x-message-ttl",
        "x-expires",
        "x-max-length",
        "x-max-length-bytes",
        "x-max-priority",
        "x-delivery-limit",
        "x-consumer-timeout",
        "x-transient-backlog-bytes",
        "x-delayed-retry-multiplier",
    ];
    let dead_letters = |exchange| ("x-dead-letter-exchange", FieldValue::Text(exchange));
    let mut generate = || match random.u8(..10) {
        0 => vec![dead_letters(generate_exchange_name(random))],
        1 => vec![
            dead_letters(String::new()),
            ("x-dead-letter-routing-key", FieldValue::Text(generate_queue_name(random))),
            ("x-dead-letter-strategy", pick_text(random, &["at-most-once", "at-least-once"])),
        ],
        2 => vec![("x-overflow", pick_text(random, &["reject-publish", "reject-publish-dlx"]))],
        3 => vec![("x-single-active-consumer", FieldValue::Flag(true))],
        4 => vec![
            ("x-delayed-retry-type", pick_text(random, &["all", "failed", "returned"])),
            ("x-delayed-retry-min", FieldValue::Number(generate_number(random))),
        ],
        5 | 6 => Vec::new(),
        _ => vec![(pick(random, &counts), FieldValue::Number(generate_number(random)))],
    };
    [generate(), generate(), generate()].concat()
}

pub fn generate_headers(random: &mut Rng) -> Fields {
    let mut generate = || match random.u8(..12) {
        0 | 1 => Some(("x-delay", FieldValue::Number(generate_number(random)))),
        2 | 3 => Some(("x-deduplication-header", pick_text(random, &["a", "b"]))),
        4 => Some(("x-cache-ttl", FieldValue::Number(generate_number(random)))),
        5 => Some(("h", FieldValue::Text(maybe_replace_name(random, "v")))),
        6 => {
            let reserved =
                ["x-death", "x-delivery-count", "x-reply-to-topic", "x-correlation-id", "CC"];
            Some((pick(random, &reserved), FieldValue::Text(generate_key(random, ".", &["#"]))))
                .filter(|_| random.bool())
        }
        _ => None,
    };
    [generate(), generate()].into_iter().flatten().collect()
}

impl std::fmt::Display for FieldValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Flag(flag) => flag.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
