//! Tests that accepted tables and properties can be fully read, and round-trip unchanged.

use trivium::broker::{ArrayBuf, Message, Parts, Properties, Table, TableBuf, Value};
use trivium_mutate::{Rng, fuzz, mutate, one_in, pick, pick_boundary_value};

use crate::generators;

/// The field names that the broker interprets, including those within `x-death`.
const NAMES: [&str; 8] = ["", "h", "CC", "BCC", "count", "queue", "reason", "routing-keys"];

pub fn generate_array(random: &mut Rng, depth: u8) -> ArrayBuf {
    generate_table(random, depth).as_table().fields().map(|field| field.value).collect()
}

fn generate_table(random: &mut Rng, depth: u8) -> TableBuf {
    let mut bytes = Vec::new();
    for _ in 0..random.u8(..4) {
        let name = pick(random, &NAMES);
        bytes.extend(
            [&[name.len() as u8], name.as_bytes(), &generate_value(random, depth)].concat(),
        );
    }
    Table::parse(&bytes).unwrap().into()
}

fn generate_value(random: &mut Rng, depth: u8) -> Vec<u8> {
    let long =
        |kind: u8, bytes: &[u8]| [&[kind][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat();
    match random.u8(..6) {
        0 | 1 if depth > 0 => long(b'F', generate_table(random, depth - 1).as_table().as_bytes()),
        2 if depth > 0 => long(b'A', &Value::from(&generate_array(random, depth - 1)).to_bytes()),
        3 => long(pick(random, b"SSx"), generators::generate_queue_name(random).as_bytes()),
        4 => long(b'S', pick(random, &["expired", "rejected", "maxlen"]).as_bytes()),
        _ => {
            let (kind, len) =
                pick(random, &Vec::from_iter(b"VtbBsuIifDlLdT".iter().zip(b"01112244458888")));
            [
                &[*kind][..],
                &pick_boundary_value(random).to_be_bytes()[8 - usize::from(len - b'0')..],
            ]
            .concat()
        }
    }
}

/// Checks that no byte is left over at any depth, and returns that depth.
fn check_depth(value: Value<'_>) -> usize {
    let inner: Vec<_> = match value.as_table() {
        Some(table) => {
            assert_eq!(TableBuf::from_iter(table.fields()).as_table(), table);
            table.fields().map(|field| field.value).collect()
        }
        None => value.items().collect(),
    };
    inner.into_iter().map(|value| 1 + check_depth(value)).max().unwrap_or(0)
}

#[test]
fn garbled_tables_and_properties() {
    fuzz(5000, |random| {
        let mut headers = generate_table(random, 3);
        for _ in 0..if one_in(random, 20) { random.u8(55..70) } else { 0 } {
            headers = TableBuf::default().with("n", &headers);
        }
        let mut text = || pick(random, &[None, Some(&b"5"[..]), Some(b"\xff"), Some(b"")]);
        let properties = Properties {
            content_type: text(),
            headers: Some(headers.as_table()),
            expiration: text(),
            user_id: text(),
            cluster_id: text(),
            priority: Some(1),
            timestamp: Some(pick_boundary_value(random)),
            ..Properties::default()
        };
        let mut bytes = properties.to_vec();
        if !one_in(random, 10) {
            mutate(random, &mut bytes);
        }
        let message = Message::new(Parts { properties: &bytes, ..Parts::default() });
        let Ok(properties) = Properties::parse(&bytes) else { return assert!(message.is_err()) };
        assert_eq!(properties.to_vec(), bytes);
        assert!(check_depth(Value::Table(properties.headers.unwrap_or_default())) <= 64);
        if let Ok(message) = message {
            let expected_headers = properties.headers.unwrap_or_default().without(&["BCC"]);
            assert_eq!(message.headers(), expected_headers.as_table());
            let mut stored = message.as_bytes().to_vec();
            assert_eq!(Message::from_stored(&stored), Some(message));
            mutate(random, &mut stored);
            if let Some(read) = Message::from_stored(&stored) {
                assert!(read.headers().fields().count() + read.parts().body.len() < stored.len());
            }
        }
    });
}
