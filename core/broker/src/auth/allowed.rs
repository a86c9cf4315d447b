//! Caches the result of a key pattern's search, so that most messages need no full search.
//!
//! A key's prefix usually decides the match: `^devices\.ann\.` allows every key with that prefix.
//! For a pattern that ends in `$`, the cache keeps the automaton's state after the prefix that
//! recent keys share, and only the remaining bytes of each key are searched.

use smallvec::SmallVec;

use super::automaton::{SearchPosition, SuffixMatcher};
use crate::model::message::Message;

/// A successful match of one key, and the other keys that it holds for.
#[derive(Clone, Copy)]
pub(crate) struct KeyMatch<'a> {
    /// How many leading bytes another key must share. More than the key's length requires equality.
    pub(super) prefix_len: usize,
    /// If set, the search must also succeed when it resumes here, at or before `prefix_len`.
    pub(super) resume_at: Option<SearchPosition<'a>>,
}

impl KeyMatch<'_> {
    pub const ANY_KEY: Self = Self::from_prefix_len(0);
    pub const WHOLE_KEY: Self = Self::from_prefix_len(usize::MAX);

    pub const fn from_prefix_len(prefix_len: usize) -> Self {
        Self { prefix_len, resume_at: None }
    }

    /// Returns a match that holds only for keys that both `self` and `other` hold for.
    pub fn intersect(self, other: Self) -> Self {
        if self.resume_at.is_some() && other.resume_at.is_some() {
            return Self::WHOLE_KEY;
        }
        let prefix_len = self.prefix_len.max(other.prefix_len);
        Self { prefix_len, resume_at: self.resume_at.or(other.resume_at) }
    }
}

/// A set of keys of one exchange that are known to be allowed. It is empty by default.
#[derive(Default)]
pub(crate) struct AllowedAddresses {
    exchange_len: Option<usize>,
    /// The exchange's name, followed by the prefix of the keys.
    prefix: SmallVec<[u8; 64]>,
    suffix: Suffix,
}

/// The bytes that may follow the prefix of an [`AllowedAddresses`].
#[derive(Default)]
enum Suffix {
    #[default]
    Empty,
    Any,
    Matching(SuffixMatcher),
}

impl AllowedAddresses {
    /// Whether the set has the exchange and the routing key of `message`.
    #[inline]
    pub fn contains(&self, message: &Message) -> bool {
        let (exchange_len, address) = message.get_address();
        self.contains_address(exchange_len, address)
    }

    /// `address` is the exchange's name, of `exchange_len` bytes, followed by the key.
    #[inline]
    pub(super) fn contains_address(&self, exchange_len: usize, address: &[u8]) -> bool {
        self.exchange_len == Some(exchange_len)
            && address.strip_prefix(&self.prefix[..]).is_some_and(|suffix| match &self.suffix {
                Suffix::Empty => suffix.is_empty(),
                Suffix::Any => true,
                Suffix::Matching(matcher) => matcher.matches(suffix),
            })
    }

    #[inline]
    pub fn clear(&mut self) {
        self.exchange_len = None;
    }

    /// Replaces the set with the keys that `key_match`, a match of `key`, holds for.
    pub(crate) fn set(&mut self, exchange: &[u8], key: &[u8], key_match: KeyMatch<'_>) {
        let mut shared_len = key.len();
        if self.exchange_len == Some(exchange.len()) {
            let previous = &self.prefix[exchange.len()..];
            let equal_len = key.iter().zip(previous).take_while(|(a, b)| a == b).count();
            // Keys differ by whole words, so ending at a separator saves later cache misses.
            shared_len = memchr::memrchr(b'.', &key[..equal_len]).map_or(0, |index| index + 1);
        }
        self.set_with_shared_len(exchange, key, key_match, shared_len);
    }

    /// Like [`AllowedAddresses::set`], where later keys will begin with `key[..shared_len]`.
    pub(super) fn set_with_shared_len(
        &mut self,
        exchange: &[u8],
        key: &[u8],
        KeyMatch { prefix_len, resume_at }: KeyMatch<'_>,
        shared_len: usize,
    ) {
        let (prefix, suffix) = match (key.get(..prefix_len), resume_at) {
            (None, _) => (key, Suffix::Empty),
            (Some(prefix), None) => (prefix, Suffix::Any),
            (Some(_), Some(position)) => {
                let prefix = &key[..prefix_len.max(shared_len)];
                (prefix, Suffix::Matching(position.advance_to_end(prefix)))
            }
        };
        (self.exchange_len, self.suffix) = (Some(exchange.len()), suffix);
        self.prefix.clear();
        self.prefix.extend_from_slice(exchange);
        self.prefix.extend_from_slice(prefix);
    }
}
