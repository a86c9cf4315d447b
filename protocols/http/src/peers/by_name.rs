//! Encodes an array that is indexed by an enum as pairs of variant name and value, so that nodes
//! with different sets of variants can decode each other's reports.

use std::marker::PhantomData;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use trivium_broker::{DiscardReason, Protocol};

/// An enum with `N` variants that indexes an array.
pub trait ArrayKey<const N: usize> {
    /// Returns the variants' names in index order.
    fn list_names() -> [&'static str; N];
}

impl ArrayKey<{ Protocol::ALL.len() }> for Protocol {
    fn list_names() -> [&'static str; Protocol::ALL.len()] {
        Self::ALL.map(Self::name)
    }
}

impl ArrayKey<{ DiscardReason::ALL.len() }> for DiscardReason {
    fn list_names() -> [&'static str; DiscardReason::ALL.len()] {
        Self::ALL.map(Self::name)
    }
}

/// The serde adapter for an array indexed by `K`: `#[serde(with = "ByName::<Protocol>")]`.
pub struct ByName<K>(PhantomData<K>);

impl<K> ByName<K> {
    /// Omits default values, because a history repeats the names in each of its samples.
    pub fn serialize<S, T, const N: usize>(
        values: &[T; N],
        serializer: S,
    ) -> Result<S::Ok, S::Error>
    where
        K: ArrayKey<N>,
        S: Serializer,
        T: Default + PartialEq + Serialize,
    {
        let entries = K::list_names().into_iter().zip(values);
        // Postcard requires the entry count before the entries.
        Vec::from_iter(entries.filter(|(_, value)| **value != T::default())).serialize(serializer)
    }

    /// Skips unknown names, and uses `T::default()` for missing names.
    pub fn deserialize<'de, D, T, const N: usize>(deserializer: D) -> Result<[T; N], D::Error>
    where
        K: ArrayKey<N>,
        D: Deserializer<'de>,
        T: Copy + Default + Deserialize<'de>,
    {
        let entries = Vec::<(&str, T)>::deserialize(deserializer)?;
        Ok(K::list_names().map(|name| {
            let entry = entries.iter().find(|(entry_name, _)| *entry_name == name);
            entry.map(|&(_, value)| value).unwrap_or_default()
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peers::{decode, encode};

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Report {
        #[serde(with = "ByName::<Protocol>")]
        connections: [u64; Protocol::ALL.len()],
        #[serde(with = "ByName::<DiscardReason>")]
        discards: [u64; DiscardReason::ALL.len()],
    }

    fn build_report() -> Report {
        let mut report = Report::default();
        report.connections[Protocol::Amqp as usize] = 1;
        report.connections[Protocol::Stomp as usize] = 2;
        report.discards[DiscardReason::MaxLength as usize] = 3;
        report
    }

    #[test]
    fn encodes_nonzero_values_by_name() {
        let expected = (vec![("amqp", 1_u64), ("stomp", 2)], vec![("maxlen", 3_u64)]);
        assert_eq!(encode(&build_report()), encode(&expected));
    }

    #[test]
    fn skips_unknown_names_and_decodes_missing_names_as_zero() {
        let connections = vec![("stomp", 2_u64), ("unknown", 300), ("amqp", 1)];
        let discards = vec![("maxlen", 3_u64), ("unknown", 4)];
        assert_eq!(decode(&encode(&(connections, discards))).ok(), Some(build_report()));
    }

    #[test]
    fn round_trips_every_variant() {
        let report = Report {
            connections: Protocol::ALL.map(|protocol| protocol as u64 + 1),
            discards: DiscardReason::ALL.map(|reason| reason as u64 + 1),
        };
        assert_eq!(decode(&encode(&report)).ok(), Some(report));
    }
}
