//! Matches a pattern against keys in sorted order.
//!
//! Keys with the same leading words are adjacent, so a key that does not match determines how far
//! to skip. A lookup then examines the same keys as in a trie, without a trie's memory.

/// Which routing keys to look up.
#[derive(Clone, Debug, Default)]
pub struct KeyPattern<'a> {
    /// The key's first words; `None` matches any one word.
    pub words: Vec<Option<&'a [u8]>>,
    /// Any number of words may follow `words`.
    pub is_open_ended: bool,
    /// Keys that begin with `$` do not match.
    pub skips_system_keys: bool,
}

/// How the search continues after examining one key.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum SearchStep {
    Match,
    /// The key does not match, but the next one may.
    Next,
    /// No key matches before this later one.
    SkipTo(Vec<u8>),
    /// Neither this key nor any later one matches.
    End,
}

impl KeyPattern<'_> {
    pub(super) fn get_step(&self, key: &[u8]) -> SearchStep {
        if self.skips_system_keys && key.starts_with(b"$") {
            return skip_prefix(b"$");
        }
        let mut expected_words = self.words.iter();
        let mut start = 0;
        for word in key.split(|&byte| byte == b'.') {
            let parent = &key[..start];
            match expected_words.next() {
                None if self.is_open_ended => return SearchStep::Match,
                None => return skip_prefix(parent),
                Some(&Some(literal)) if literal != word => {
                    // Other words can sort between a word alone and that word with a dot.
                    let candidates = [[parent, literal].concat(), [parent, literal, b"."].concat()];
                    let next_key =
                        candidates.into_iter().find(|candidate| candidate.as_slice() > key);
                    return next_key.map_or_else(|| skip_prefix(parent), SearchStep::SkipTo);
                }
                Some(_) => start += word.len() + 1,
            }
        }
        if expected_words.len() == 0 { SearchStep::Match } else { SearchStep::Next }
    }
}

/// Skips all keys that begin with `prefix`, which is empty or ends in ASCII.
fn skip_prefix(prefix: &[u8]) -> SearchStep {
    match prefix.split_last() {
        Some((last, head)) => SearchStep::SkipTo([head, &[last + 1]].concat()),
        None => SearchStep::End,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_cannot_match_are_skipped_together() {
        let words = vec![Some(&b"site"[..]), None, Some(b"temp")];
        let pattern = KeyPattern { words, ..KeyPattern::default() };
        assert_eq!(pattern.get_step(b"a.b"), SearchStep::SkipTo(b"site".into()));
        assert_eq!(pattern.get_step(b"site.7.door"), SearchStep::SkipTo(b"site.7.temp".into()));
        assert_eq!(pattern.get_step(b"site.7.temp"), SearchStep::Match);
        assert_eq!(pattern.get_step(b"site.7.wind"), SearchStep::SkipTo(b"site.7/".into()));
        assert_eq!(pattern.get_step(b"zone"), SearchStep::End);
    }
}
