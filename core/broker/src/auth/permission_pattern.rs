//! A permission's regular expression, in which `{username}`, `{vhost}` and `{client_id}` match a
//! client's own values.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::allowed::KeyMatch;
use super::automaton::{Matcher, get_placeholder};
use super::users::UserRegistry;
use crate::model::error::Result;
use crate::model::limits::NAME_BYTES_MAX;
use crate::model::pattern::Pattern;
use crate::model::pattern::pcre::translate_pcre;

const VARIABLES: [&str; 3] = ["{username}", "{vhost}", "{client_id}"];

/// The index of `{username}` in [`VARIABLES`].
const USERNAME: usize = 0;

/// The most offsets in one name at which a variable's value is tried. Typical names contain it
/// once.
pub(super) const BRANCHES_MAX: usize = 32;

/// The most cached expansions of a pattern that has variables and needs backtracking.
const EXPANSIONS_MAX: usize = 256;

/// The values of [`VARIABLES`] for one client. A value of `None` matches nothing.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a> {
    pub values: [Option<&'a str>; 3],
    /// The name has `.` where a value has `/`, and the reverse, as the key of an MQTT topic does.
    pub is_swapped: bool,
    /// A value with `*` or `#` matches nothing: in a binding key, the client id `#` would match
    /// every client's keys.
    pub rejects_wildcards: bool,
    /// Set if another user's name begins with this user's, as `ann.lee` does with `ann`.
    /// `{username}` does not match where the longer name occurs.
    pub other_users: Option<&'a UserRegistry>,
}

impl Variables<'_> {
    /// The bound on a value's length keeps a search linear in the name's.
    fn get_value_bytes(&self, variable: usize) -> Option<impl ExactSizeIterator<Item = u8>> {
        let has_wildcard = |value: &str| value.bytes().any(|byte| matches!(byte, b'*' | b'#'));
        let value = self.values[variable].filter(|value| {
            value.len() <= NAME_BYTES_MAX && !(self.rejects_wildcards && has_wildcard(value))
        })?;
        Some(value.bytes().map(|byte| if self.is_swapped { swap_separator(byte) } else { byte }))
    }

    /// Returns the length of the value of `variable`, if `name` begins with that value.
    pub(super) fn match_value(&self, variable: usize, name: &[u8]) -> Option<usize> {
        let value = self.get_value_bytes(variable)?;
        let len = value.len();
        let is_match = value.eq(name.get(..len)?.iter().copied())
            && (variable != USERNAME || self.find_longer_username(name, len).is_none());
        is_match.then_some(len)
    }

    /// The length of another user's name that `name` begins with, in whole words, after the
    /// `own_len` bytes of this user's. MQTT clients spell that name with separators swapped.
    fn find_longer_username(&self, name: &[u8], own_len: usize) -> Option<usize> {
        let users = self.other_users?;
        let is_boundary = |index: &usize| name.get(*index).is_none_or(|&byte| is_separator(byte));
        let is_user =
            |name: &[u8]| str::from_utf8(name).is_ok_and(|name| users.get(name).is_some());
        if !is_boundary(&own_len) {
            return None;
        }
        (own_len + 1..=name.len().min(NAME_BYTES_MAX)).filter(is_boundary).find(|&len| {
            is_user(&name[..len])
                || is_user(&Vec::from_iter(name[..len].iter().copied().map(swap_separator)))
        })
    }

    /// Builds a look-ahead that prevents `{username}`, whose value is `own_name`, from matching the
    /// longer user names in `name`.
    fn exclude_longer_usernames(&self, name: &[u8], own_name: &[u8]) -> String {
        let starts = (0..name.len()).filter(|&start| name[start..].starts_with(own_name));
        let suffixes = starts.take(BRANCHES_MAX).filter_map(|start| {
            let len = self.find_longer_username(&name[start..], own_name.len())?;
            let suffix = String::from_utf8_lossy(&name[start + own_name.len()..start + len]);
            Some(format!("(?!{})", fancy_regex::escape(&suffix)))
        });
        suffixes.collect()
    }
}

/// Whether `byte` ends a word of a user's name.
pub(crate) fn is_separator(byte: u8) -> bool {
    byte.is_ascii() && !byte.is_ascii_alphanumeric()
}

/// Swaps `.` and `/`, which differ in their lowest bit alone.
fn swap_separator(byte: u8) -> u8 {
    byte ^ u8::from(byte | 1 == b'/')
}

/// A permission's pattern. It is compiled on first use, so that startup with many users is fast.
#[derive(Clone)]
pub(crate) struct PermissionPattern(Arc<PatternInner>);

struct PatternInner {
    text: Box<str>,
    engine: OnceLock<Engine>,
}

enum Engine {
    Automaton(Box<Matcher>),
    /// An automaton cannot match back-references and most look-around.
    Backtracking(Pattern),
    /// For backtracking patterns with variables: a cache keyed by the text after substitution.
    Expanding(Mutex<HashMap<String, Arc<Pattern>>>),
}

impl PermissionPattern {
    /// Fails if `text` is not a valid pattern.
    pub fn check(text: &str) -> Result<()> {
        Pattern::new(&substitute_variables(text, |variable| format!("(?:{variable})"))).map(drop)
    }

    /// An invalid `text` matches nothing.
    pub(super) fn new(text: &str) -> Self {
        Self(Arc::new(PatternInner { text: text.into(), engine: OnceLock::new() }))
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    pub(super) fn matches_all(&self) -> bool {
        matches!(self.as_str(), ".*" | "^.*")
    }

    pub(super) fn is_unused(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Whether the pattern matches anywhere in `name`. An empty pattern never matches.
    pub(super) fn matches(&self, name: &[u8], variables: &Variables<'_>) -> bool {
        self.find_match(name, variables).is_some()
    }

    /// If the pattern [matches](PermissionPattern::matches) `name`, returns the other names that
    /// the match holds for.
    pub(super) fn find_match(
        &self,
        name: &[u8],
        variables: &Variables<'_>,
    ) -> Option<KeyMatch<'_>> {
        let text = self.as_str();
        if text.is_empty() || self.matches_all() {
            return (!text.is_empty()).then_some(KeyMatch::ANY_KEY);
        }
        let is_match = match self.0.engine.get_or_init(|| Engine::new(text)) {
            // The text after `{username}` may make it part of another user's name.
            Engine::Automaton(matcher) if variables.other_users.is_some() => {
                matcher.find_match(name, variables).is_some()
            }
            Engine::Automaton(matcher) => return matcher.find_match(name, variables),
            Engine::Backtracking(pattern) => pattern.matches(&String::from_utf8_lossy(name)),
            Engine::Expanding(cache) => {
                expand_pattern(text, name, variables, cache).matches(&String::from_utf8_lossy(name))
            }
        };
        is_match.then_some(KeyMatch::WHOLE_KEY)
    }
}

impl Engine {
    fn new(text: &str) -> Self {
        let with_placeholders =
            substitute_variables(text, |variable| format!(r"\x{:x}", get_placeholder(variable)));
        if let Some(matcher) =
            translate_pcre(&with_placeholders).ok().and_then(|translated| Matcher::new(&translated))
        {
            return Self::Automaton(Box::new(matcher));
        }
        if VARIABLES.iter().any(|variable| text.contains(variable)) {
            Self::Expanding(Mutex::default())
        } else {
            Self::Backtracking(Pattern::from_stored(text))
        }
    }
}

/// Substitutes in one pass, so that a value is never interpreted as a variable.
fn substitute_variables(text: &str, get_value: impl Fn(usize) -> String) -> String {
    let (mut output, mut remaining) = (String::new(), text);
    let find_first_variable = |remaining: &str| {
        (0..VARIABLES.len())
            .filter_map(|index| Some((remaining.find(VARIABLES[index])?, index)))
            .min()
    };
    while let Some((offset, variable)) = find_first_variable(remaining) {
        output.extend([&remaining[..offset], &get_value(variable)]);
        remaining = &remaining[offset + VARIABLES[variable].len()..];
    }
    output + remaining
}

fn expand_pattern(
    text: &str,
    name: &[u8],
    variables: &Variables<'_>,
    cache: &Mutex<HashMap<String, Arc<Pattern>>>,
) -> Arc<Pattern> {
    let text = substitute_variables(text, |variable| {
        match variables.get_value_bytes(variable).map(Vec::from_iter) {
            Some(value) => {
                let exclusions = match variable {
                    USERNAME => variables.exclude_longer_usernames(name, &value),
                    _ => String::new(),
                };
                format!("(?:{}{exclusions})", fancy_regex::escape(&String::from_utf8_lossy(&value)))
            }
            None => r"[^\s\S]".into(),
        }
    });
    if let Some(pattern) = cache.lock().get(&text) {
        return pattern.clone();
    }
    let pattern = Arc::new(Pattern::from_stored(&text));
    let mut cache = cache.lock();
    if cache.len() >= EXPANSIONS_MAX {
        cache.clear();
    }
    cache.insert(text, pattern.clone());
    pattern
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::auth::allowed::AllowedAddresses;

    fn build_variables(client_id: Option<&str>) -> Variables<'_> {
        let values = [Some("ann"), Some("/"), client_id];
        Variables { values, is_swapped: false, rejects_wildcards: false, other_users: None }
    }

    #[test]
    fn variable_values_match_literally() {
        for text in [r"^d\.{client_id}\.", r"^(?!x)d\.{client_id}\.", r"^d(?!x)\.{client_id}\."] {
            let pattern = PermissionPattern::new(text);
            assert!(pattern.matches(b"d.a|.+.t", &build_variables(Some("a|.+"))));
            assert!(!pattern.matches(b"d.abc.t", &build_variables(Some("a|.+"))));
            assert!(!pattern.matches(b"d.ann.t", &build_variables(Some("{username}"))));
            assert!(!pattern.matches(b"d..t", &build_variables(None)));
            assert!(!pattern.matches(b"d.\xff.t", &build_variables(Some("a"))));
            assert!(pattern.matches(
                b"d.v1/2.t",
                &Variables { is_swapped: true, ..build_variables(Some("v1.2")) }
            ));
        }
    }

    #[test]
    fn patterns_with_variables_compile_to_a_shared_automaton() {
        for text in [
            r"^(devices\.{client_id}|users\.{username})\.\w+$",
            r"^(?!secret\.)",
            r"^(?!(a|[)])\.)(?!b)(x|y)\.{username}",
        ] {
            assert!(matches!(Engine::new(text), Engine::Automaton(_)), "{text}");
        }
    }

    proptest! {
        #[test]
        fn automaton_matches_like_textual_substitution(
            start in prop::sample::select(&["", "^(?!a)", r"^(?!(n|\.)a)(?!an)", "^(?!a$)", "^(?!{client_id})"][..]),
            parts in prop::collection::vec(
                prop::sample::select(&[
                    "a", "n", r"\.", ".", ".*", "^", "$", "|", "[^.]+", "{client_id}", "{username}",
                    "(a|{client_id})", "(?m:$)", "{client_id}?",
                ][..]),
                1..6,
            ),
            client_id in "[an.]{1,3}",
            name in "[an.]{0,7}",
            suffix in "[an.\n]{0,3}",
        ) {
            let (text, variables) = (start.to_owned() + &parts.concat(), build_variables(Some(&client_id)));
            let expanded = expand_pattern(&text, name.as_bytes(), &variables, &Mutex::default());
            prop_assert_eq!(PermissionPattern::new(&text).matches(name.as_bytes(), &variables), expanded.matches(&name));
            if let Some(key_match) = PermissionPattern::new(&text).find_match(name.as_bytes(), &variables) {
                let mut cache = AllowedAddresses::default();
                for shared_len in 0..=name.len() {
                    cache.set_with_shared_len(b"", name.as_bytes(), key_match, shared_len);
                    prop_assert!(cache.contains_address(0, name.as_bytes()));
                    for key in (0..=name.len()).map(|len| [&name[..len], &suffix].concat()) {
                        prop_assert!(!cache.contains_address(0, key.as_bytes()) || expanded.matches(&key));
                    }
                }
            }
        }
    }
}
