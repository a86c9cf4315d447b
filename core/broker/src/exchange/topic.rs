//! The topic exchange: the routing key's words, split at dots, match a pattern.
//!
//! In a binding key the word `*` matches one word, and `#` any number of words. Two binding
//! arguments let other protocols express what that syntax cannot.

use super::destination::Destination;
use super::routes::Routes;
use super::trie::{Token, Trie};
use super::{Binding, Router};
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::model::message::table::{Table, Value};

/// A binding argument: an array of the indexes of words that match literally, although they look
/// like wildcards.
pub const LITERAL_WORDS: &str = "x-literal-words";

/// A boolean binding argument: routing keys that begin with `$` do not match.
pub const SKIP_SYSTEM_KEYS: &str = "x-skip-system-keys";

#[derive(Default)]
pub(super) struct Topic {
    for_all_keys: Trie,
    for_ordinary_keys: Trie,
}

impl Topic {
    fn select_trie(&mut self, binding: Binding<'_>) -> &mut Trie {
        match binding.arguments.is_set(SKIP_SYSTEM_KEYS) {
            true => &mut self.for_ordinary_keys,
            false => &mut self.for_all_keys,
        }
    }
}

/// The empty key has no words, while `.` has two empty ones.
fn split_words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|&byte| byte == b'.').skip(key.is_empty().into())
}

fn parse_pattern(binding: Binding<'_>) -> Vec<Token<'_>> {
    let literals = binding.arguments.get(LITERAL_WORDS).into_iter().flat_map(Value::items);
    let mut literals: Vec<_> = literals.filter_map(Value::as_int).collect();
    literals.sort_unstable();
    let numbered = (0..).zip(split_words(binding.key.as_bytes()));
    let tokens = numbered.map(|(index, word)| match (word, literals.binary_search(&index)) {
        (b"*", Err(_)) => Token::OneWord,
        (b"#", Err(_)) => Token::AnyWords,
        _ => Token::Literal(word),
    });
    tokens.collect()
}

/// Matches routing keys against one binding key.
pub(crate) struct Matcher(Trie);

impl Matcher {
    pub fn new(key: &str) -> Self {
        let (mut trie, destination) = (Trie::default(), Destination::implicit(Id(0), false));
        trie.insert(
            &parse_pattern(Binding { key, arguments: Table::default(), target: "", destination }),
            destination,
        );
        Self(trie)
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        let mut destinations = Vec::new();
        self.0.route(split_words(key), &mut destinations);
        !destinations.is_empty()
    }
}

impl Router for Topic {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        self.select_trie(binding).insert(&parse_pattern(binding), binding.destination);
        Ok(())
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.select_trie(binding).remove(&parse_pattern(binding), binding.destination);
    }

    fn route(&self, key: &[u8], _: &Message, routes: &mut Routes<'_>) {
        self.for_all_keys.route(split_words(key), routes.destinations);
        if !key.starts_with(b"$") {
            self.for_ordinary_keys.route(split_words(key), routes.destinations);
        }
    }

    fn routes_by_key(&self) -> bool {
        true
    }
}
