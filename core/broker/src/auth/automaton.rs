//! Matching a permission's pattern with deterministic automata that all clients share.
//!
//! Each variable is a placeholder byte that no UTF-8 text has, and a search takes that transition
//! wherever the name continues with the variable's value.

use std::sync::Arc;

use fancy_regex::Expr;
use regex_automata::dfa::{Automaton as _, StartKind, dense};
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};
use smallvec::{SmallVec, smallvec};

use super::allowed::KeyMatch;
use super::permission_pattern::{BRANCHES_MAX, Variables};

/// The placeholder of the first variable. The others follow it, up to 0xff.
const FIRST_PLACEHOLDER: u8 = 0xfd;

/// The size limit of an automaton. Typical patterns need a few KiB.
const AUTOMATON_BYTES_MAX: usize = 1 << 20;

/// The most `)` that a look-ahead's end is searched among, which bounds the time to compile.
const PARENTHESES_MAX: usize = 16;

pub(super) fn get_placeholder(variable: usize) -> u8 {
    FIRST_PLACEHOLDER + variable as u8
}

/// A pattern whose only look-around is negative look-ahead at its start, as in `^(?!secret\.)`.
pub(super) struct Matcher {
    required: Arc<Automaton>,
    excluded: Vec<Arc<Automaton>>,
}

impl Matcher {
    /// Compiles the result of [`translate_pcre`](crate::model::pattern::pcre::translate_pcre).
    /// `None` if it needs backtracking.
    pub fn new(pattern: &str) -> Option<Self> {
        let Some(mut remaining) =
            pattern.strip_prefix(r"\A").filter(|remaining| remaining.starts_with("(?!"))
        else {
            return Some(Self { required: Automaton::new(pattern)?, excluded: Vec::new() });
        };
        // The look-ahead would belong to the first alternative alone.
        if matches!(Expr::parse_tree(pattern).ok()?.expr, Expr::Alt(_)) {
            return None;
        }
        let mut excluded = Vec::new();
        while let Some(text) = remaining.strip_prefix("(?!") {
            // The look-ahead ends at the first `)` that follows a complete pattern.
            let mut ends = text.match_indices(')').map(|(end, _)| end).take(PARENTHESES_MAX);
            let end = ends.find(|&end| Expr::parse_tree(&text[..end]).is_ok())?;
            // A search that exceeds `BRANCHES_MAX` finds no match, which here would grant access.
            let automaton = Automaton::new_anchored(&text[..end])
                .filter(|automaton| automaton.variables.is_empty());
            excluded.push(automaton?);
            remaining = &text[end + 1..];
        }
        Some(Self { required: Automaton::new_anchored(remaining)?, excluded })
    }

    /// `None` if the pattern does not match `name`.
    pub fn find_match(&self, name: &[u8], variables: &Variables<'_>) -> Option<KeyMatch<'_>> {
        let mut key_match = self.required.search(name, variables).ok()?;
        for automaton in &self.excluded {
            key_match = key_match.intersect(automaton.search(name, variables).err()?);
        }
        Some(key_match)
    }
}

/// The state of an automaton after the first `offset` bytes of a key.
#[derive(Clone, Copy)]
pub(super) struct SearchPosition<'a> {
    automaton: &'a Arc<Automaton>,
    state: StateID,
    offset: usize,
}

impl SearchPosition<'_> {
    /// Continues the search to the end of `prefix`, which is a prefix of the same key.
    pub fn advance_to_end(self, prefix: &[u8]) -> SuffixMatcher {
        let advance = |state, &byte| self.automaton.get_next_state(state, byte);
        let state = prefix[self.offset..].iter().fold(self.state, advance);
        SuffixMatcher { automaton: self.automaton.clone(), state }
    }
}

/// Matches the bytes that follow a known prefix.
pub(super) struct SuffixMatcher {
    automaton: Arc<Automaton>,
    state: StateID,
}

impl SuffixMatcher {
    /// May return false for a `suffix` that matches only through a variable or before its end.
    #[inline]
    pub fn matches(&self, suffix: &[u8]) -> bool {
        let advance = |state, &byte| self.automaton.get_next_state(state, byte);
        self.automaton.matches_at_end(suffix.iter().fold(self.state, advance))
    }
}

struct Automaton {
    dfa: dense::DFA<Vec<u32>>,
    start: StateID,
    /// The indexes of the variables that the pattern has.
    variables: SmallVec<[usize; 3]>,
    /// The pattern has a multi-line `$`, so a match may depend on the byte that follows it.
    has_line_anchor: bool,
}

impl Automaton {
    fn new(pattern: &str) -> Option<Arc<Self>> {
        let config = dense::Config::new()
            .start_kind(StartKind::Unanchored)
            .dfa_size_limit(Some(AUTOMATON_BYTES_MAX))
            .determinize_size_limit(Some(AUTOMATON_BYTES_MAX));
        let syntax = syntax::Config::new().unicode(false).utf8(false);
        let dfa = dense::Builder::new().configure(config).syntax(syntax).build(pattern).ok()?;
        let start = dfa.start_state(&start::Config::new()).ok()?;
        let placeholders = (FIRST_PLACEHOLDER..=u8::MAX).enumerate();
        let used = placeholders.filter(|(_, byte)| pattern.contains(&format!(r"\x{byte:x}")));
        let variables = used.map(|(variable, _)| variable).collect();
        Some(Arc::new(Self { dfa, start, variables, has_line_anchor: pattern.contains("(?m:$)") }))
    }

    /// An automaton that matches `pattern` only at the start of a name.
    fn new_anchored(pattern: &str) -> Option<Arc<Self>> {
        Self::new(&format!(r"\A(?:{pattern})"))
    }

    /// A key need not be UTF-8, so `byte` is clamped to keep it from matching as a placeholder.
    #[inline]
    fn get_next_state(&self, state: StateID, byte: u8) -> StateID {
        self.dfa.next_state(state, byte.min(FIRST_PLACEHOLDER - 1))
    }

    #[inline]
    fn matches_at_end(&self, state: StateID) -> bool {
        self.dfa.is_match_state(self.dfa.next_eoi_state(state))
    }

    /// Returns `Ok` for a match and `Err` for none, each with the other names that have the same
    /// result. Those of an `Err` are valid only for a pattern without variables.
    fn search<'a>(
        self: &'a Arc<Self>,
        name: &[u8],
        variables: &Variables<'_>,
    ) -> Result<KeyMatch<'a>, KeyMatch<'a>> {
        let dfa = &self.dfa;
        let mut branches: SmallVec<[_; 4]> = smallvec![(self.start, 0)];
        let (mut tried_count, mut mismatch) = (0, KeyMatch::WHOLE_KEY);
        'branches: while let Some(&(mut state, start)) = branches.get(tried_count) {
            tried_count += 1;
            let position = SearchPosition { automaton: self, state, offset: start };
            for index in start..name.len() {
                for &variable in &self.variables {
                    let next = dfa.next_state(state, get_placeholder(variable));
                    if !dfa.is_dead_state(next)
                        && branches.len() < BRANCHES_MAX
                        && let Some(len) = variables.match_value(variable, &name[index..])
                        && !branches.contains(&(next, index + len))
                    {
                        branches.push((next, index + len));
                    }
                }
                state = self.get_next_state(state, name[index]);
                if !dfa.is_special_state(state) {
                    continue;
                }
                // The DFA reports a match one byte after its end.
                if dfa.is_match_state(state) {
                    return Ok(KeyMatch::from_prefix_len(
                        index + usize::from(self.has_line_anchor),
                    ));
                }
                if dfa.is_dead_state(state) {
                    mismatch = KeyMatch::from_prefix_len(index + 1);
                    continue 'branches;
                }
            }
            if self.matches_at_end(state) {
                return Ok(KeyMatch { prefix_len: start, resume_at: Some(position) });
            }
        }
        Err(mismatch)
    }
}
