//! Topic patterns in a trie.
//!
//! Matching follows all patterns at once, as the set of nodes that the words so far can reach. A
//! word costs at most one step per node, however many `#` the patterns have.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use super::destination::{Destination, DestinationSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Literal(&'a [u8]),
    OneWord,
    AnyWords,
}

type NodeId = u32;
type NodeSet = SmallVec<[NodeId; 16]>;

const ROOT: NodeId = 0;

pub(super) struct Trie {
    nodes: Slab<Node>,
    /// Every node that a literal leads to, found by its parent and its word. One table for the
    /// whole trie, because most nodes have one child or none.
    literals: HashTable<NodeId>,
    hasher: RandomState,
}

#[derive(Default)]
struct Node {
    parent: NodeId,
    word: Box<[u8]>,
    /// Whether `#` leads here, so that any further word leads here too.
    is_any_words: bool,
    literal_children: u32,
    one_word: Child,
    any_words: Child,
    destinations: DestinationSet,
}

/// A child's id, or `ROOT` for none, which is half the size of an `Option`.
#[derive(Clone, Copy, Default)]
struct Child(NodeId);

impl Child {
    #[inline]
    fn get(self) -> Option<NodeId> {
        Some(self.0).filter(|&id| id != ROOT)
    }
}

impl Node {
    fn is_unused(&self) -> bool {
        self.destinations.is_empty()
            && self.literal_children == 0
            && self.one_word.get().or(self.any_words.get()).is_none()
    }
}

impl Default for Trie {
    fn default() -> Self {
        let nodes = Slab::from_iter([(ROOT as usize, Node::default())]);
        Self { nodes, literals: HashTable::new(), hasher: RandomState::default() }
    }
}

impl Trie {
    pub fn insert(&mut self, pattern: &[Token<'_>], destination: Destination) {
        let end = pattern.iter().fold(ROOT, |node, &token| {
            self.find_child(node, token).unwrap_or_else(|| self.add_child(node, token))
        });
        self.nodes[end as usize].destinations.insert(destination);
    }

    pub fn remove(&mut self, pattern: &[Token<'_>], destination: Destination) {
        let end = pattern.iter().try_fold(ROOT, |node, &token| self.find_child(node, token));
        let Some(mut node) = end else { return };
        self.nodes[node as usize].destinations.remove(destination);
        for &token in pattern.iter().rev() {
            if !self.get_node(node).is_unused() {
                break;
            }
            node = self.remove_child(node, token);
        }
    }

    pub fn route<'a>(
        &self,
        words: impl Iterator<Item = &'a [u8]>,
        destinations: &mut Vec<Destination>,
    ) {
        if self.get_node(ROOT).is_unused() {
            return;
        }
        let (mut reached, mut next) = (&mut NodeSet::new(), &mut NodeSet::new());
        self.add_reachable(ROOT, reached);
        for word in words {
            let mut has_any_words = false;
            for &id in reached.iter() {
                let node = self.get_node(id);
                if node.is_any_words {
                    next.push(id);
                    has_any_words = true;
                }
                if let Some(child) = node.one_word.get() {
                    self.add_reachable(child, next);
                }
                if let Some(child) = self.find_child(id, Token::Literal(word)) {
                    self.add_reachable(child, next);
                }
            }
            // A node has one parent, so only a `#` node can be reached twice.
            if has_any_words && next.len() > 1 {
                next.sort_unstable();
                next.dedup();
            }
            if next.is_empty() {
                return;
            }
            std::mem::swap(&mut reached, &mut next);
            next.clear();
        }
        reached.iter().for_each(|&id| self.get_node(id).destinations.add_to(destinations));
    }

    /// Adds `node` and, since `#` can match zero words, the chain of `#` nodes below it.
    #[inline]
    fn add_reachable(&self, node: NodeId, reached: &mut NodeSet) {
        let mut next = Some(node);
        while let Some(node) = next {
            reached.push(node);
            next = self.get_node(node).any_words.get();
        }
    }

    #[inline]
    fn get_node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn find_child(&self, parent: NodeId, token: Token<'_>) -> Option<NodeId> {
        match token {
            Token::OneWord => self.get_node(parent).one_word.get(),
            Token::AnyWords => self.get_node(parent).any_words.get(),
            Token::Literal(_) if self.get_node(parent).literal_children == 0 => None,
            Token::Literal(word) => {
                let is_match = |&id: &NodeId| {
                    self.get_node(id).parent == parent && *self.get_node(id).word == *word
                };
                self.literals.find(self.hasher.hash_one((parent, word)), is_match).copied()
            }
        }
    }

    fn add_child(&mut self, parent: NodeId, token: Token<'_>) -> NodeId {
        let node = Node { parent, is_any_words: token == Token::AnyWords, ..Node::default() };
        let child = self.nodes.insert(node) as NodeId;
        match token {
            Token::OneWord => self.nodes[parent as usize].one_word = Child(child),
            Token::AnyWords => self.nodes[parent as usize].any_words = Child(child),
            Token::Literal(word) => {
                self.nodes[parent as usize].literal_children += 1;
                self.nodes[child as usize].word = word.into();
                let hash = |&id: &NodeId| {
                    let node = &self.nodes[id as usize];
                    self.hasher.hash_one((node.parent, &*node.word))
                };
                self.literals.insert_unique(hash(&child), child, hash);
            }
        }
        child
    }

    /// Removes `child`, which `token` leads to, and returns its parent.
    fn remove_child(&mut self, child: NodeId, token: Token<'_>) -> NodeId {
        let parent = self.nodes.remove(child as usize).parent;
        let node = &mut self.nodes[parent as usize];
        match token {
            Token::OneWord => node.one_word = Child(ROOT),
            Token::AnyWords => node.any_words = Child(ROOT),
            Token::Literal(word) => {
                node.literal_children -= 1;
                let hash = self.hasher.hash_one((parent, word));
                if let Ok(entry) = self.literals.find_entry(hash, |&id| id == child) {
                    entry.remove();
                }
            }
        }
        parent
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::model::ids::Id;

    const WORDS: [&[u8]; 3] = [b"a", b"b", b""];

    fn build_destination(index: usize) -> Destination {
        let id = Id(index as u64);
        Destination::implicit(id, false)
    }

    fn matches(pattern: &[Token<'_>], words: &[&[u8]]) -> bool {
        match pattern.split_first() {
            None => words.is_empty(),
            Some((Token::AnyWords, remaining)) => {
                (0..=words.len()).any(|skip| matches(remaining, &words[skip..]))
            }
            Some((token, remaining)) => words.split_first().is_some_and(|(word, words)| {
                [Token::OneWord, Token::Literal(word)].contains(token) && matches(remaining, words)
            }),
        }
    }

    fn route_words(trie: &Trie, words: &[&[u8]]) -> Vec<usize> {
        let mut destinations = Vec::new();
        trie.route(words.iter().copied(), &mut destinations);
        let mut indexes: Vec<_> =
            destinations.iter().map(|destination| destination.target.0 as usize).collect();
        indexes.sort_unstable();
        indexes
    }

    fn generate_pattern() -> impl Strategy<Value = Vec<Token<'static>>> {
        let tokens = [&WORDS.map(Token::Literal)[..], &[Token::OneWord, Token::AnyWords]].concat();
        prop::collection::vec(prop::sample::select(tokens), 0..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn trie_matches_like_the_reference_implementation(
            patterns in prop::collection::vec((generate_pattern(), any::<bool>()), 0..20),
            words in prop::collection::vec(prop::sample::select(&WORDS[..]), 0..6),
        ) {
            let mut trie = Trie::default();
            let numbered = || patterns.iter().enumerate();
            numbered().for_each(|(index, (pattern, _))| trie.insert(pattern, build_destination(index)));
            for (index, (pattern, _)) in numbered().filter(|(_, (_, is_retained))| !is_retained) {
                trie.remove(pattern, build_destination(index));
            }
            let expected = numbered().filter(|(_, (pattern, is_retained))| *is_retained && matches(pattern, &words));
            prop_assert_eq!(route_words(&trie, &words), expected.map(|(index, _)| index).collect::<Vec<_>>());

            numbered().for_each(|(index, (pattern, _))| trie.remove(pattern, build_destination(index)));
            prop_assert_eq!((trie.nodes.len(), trie.literals.len()), (1, 0));
        }
    }

    #[test]
    fn repeated_multi_word_wildcards_do_not_take_exponential_time() {
        let mut trie = Trie::default();
        trie.insert(&[Token::AnyWords, Token::Literal(b"a")].repeat(60), build_destination(7));
        assert_eq!(route_words(&trie, &[WORDS[0]; 120]), [7]);
        assert_eq!(route_words(&trie, &[WORDS[0]; 59]), [] as [usize; 0]);
    }
}
