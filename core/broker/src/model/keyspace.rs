//! The key-value pairs recovered from the store at startup. A key's first byte identifies its
//! namespace:
//!
//! | | | | |
//! |---|---|---|---|
//! | `c` | adapters' session state | `p` | policies |
//! | `d` | exchanges, queues, bindings | `r` | retained messages, in format 3 and in snapshots |
//! | `g` | global parameters | `u` | users |
//! | `i` | the marker of an initialized data directory | `v` | vhosts |
//! | `k` | exchange types' keys | `m` | queue references |
//! | `n` | a cluster node's id and its groups' records | `t` | session ownership |
//! | `o` | the offset of the wall clock | `e` | the keys of recent publishes in a shard |

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

/// The key of a node's id, which exists only in a cluster node's data directory. It is also the
/// prefix of the node's other local keys.
pub(crate) const NODE_ID_KEY: &[u8] = &[NODE_PREFIX];
pub(crate) const NODE_PREFIX: u8 = b'n';

/// The prefixes of the values that are the same on all nodes of a cluster.
pub(crate) const CATALOG_PREFIXES: &[u8] = b"dgmpuv";

pub(crate) struct KeyValueMap(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl KeyValueMap {
    /// Returns the entries that `other` lacks or has with a different value.
    pub fn difference(&self, other: &Self) -> Self {
        let differing = self.0.iter().filter(|(key, value)| other.0.get(*key) != Some(value));
        Self(differing.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    /// The values whose keys begin with `prefix`, in order, each with the rest of its key.
    pub fn scan_prefix<'a, 'p>(
        &'a self,
        prefix: &'p [u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a, 'p> {
        let range = self.0.range::<[u8], _>((Included(prefix), Unbounded));
        range.map_while(move |(key, value)| Some((key.strip_prefix(prefix)?, &value[..])))
    }
}
