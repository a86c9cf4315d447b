//! Tests that arbitrary bytes from a peer are rejected, or decode to a value that can be
//! re-encoded.

use serde::Serialize;
use serde::de::DeserializeOwned;
use trivium_broker::{Message, Parts, Properties, TableBuf};
use trivium_mutate::{Rng, fuzz, mutate, one_in, pick, pick_boundary_value};

use super::wire::{Frame, Hello, HelloResponse, VERSION, parse_frame};
use crate::raft::state_machine::Proposal;
use crate::{decode, encode};

/// Generates small integers and length-prefixed bytes. The encoding has no tags, so such a sequence
/// is often valid.
fn generate_bytes(random: &mut Rng) -> Vec<u8> {
    let (table, properties) = (TableBuf::default().with("key", 1), Properties::ONLY_PERSISTENT);
    let message =
        Message::new(Parts { key: b"key", properties, body: b"body", ..Parts::default() });
    let message = message.unwrap();
    let generate_field = |random: &mut Rng| match random.u8(..16) {
        0 => encode(&message),
        1 => encode(&table),
        2 => encode(&"name"),
        3 => encode(&pick_boundary_value(random)),
        4..8 => vec![random.u8(..24)],
        _ => vec![pick(random, &[0, 0, 1, 1, 2, 3])],
    };
    (0..60).flat_map(|_| generate_field(random)).collect()
}

/// Generates input until it decodes as a `T`, then decodes mutations of that.
fn fuzz_decoding<T: Serialize + DeserializeOwned>(random: &mut Rng) {
    let mut attempts = std::iter::repeat_with(|| decode::<T>(&generate_bytes(random)).ok());
    let valid = encode(
        &attempts.by_ref().take(100_000).flatten().next().expect("no generated input decodes"),
    );
    for _ in 0..20 {
        let mut frame = [&[VERSION], &valid[..]].concat();
        if !one_in(random, 20) {
            mutate(random, &mut frame);
        }
        if let Ok(decoded) = parse_frame::<T>(&frame) {
            let reencoded = encode(&decoded);
            assert!(reencoded.len() < frame.len(), "{frame:?} has grown");
            assert_eq!(encode(&decode::<T>(&reencoded).unwrap()).len(), reencoded.len());
        }
    }
}

#[test]
fn garbled_frames() {
    fuzz(200, |random| {
        fuzz_decoding::<Hello>(random);
        fuzz_decoding::<HelloResponse>(random);
        fuzz_decoding::<Proposal>(random);
        (0..10).for_each(|_| fuzz_decoding::<Frame>(random));
    });
}
