//! The regular expressions of policies and permissions.

pub(crate) mod byte_set;
pub(crate) mod escape;
pub(crate) mod pcre;

use std::fmt;

use fancy_regex::{Regex, RegexBuilder};

use super::error::{Result, broker_error};
use pcre::translate_pcre;

/// The maximum length of a pattern. Typical patterns list a few dozen names at most.
const PATTERN_BYTES_MAX: usize = 16 << 10;

/// Only look-around and back-references backtrack. A name is short, so this is never reached by a
/// pattern that is not exponential.
const BACKTRACKS_MAX: usize = 100_000;

/// A regular expression that may match anywhere in a name. It has the meaning that it has in
/// RabbitMQ, which runs PCRE over the bytes of the name.
#[derive(Clone)]
pub struct Pattern {
    text: Box<str>,
    engine: Engine,
}

#[derive(Clone)]
enum Engine {
    /// The output of [`translate_pcre`], which expects one character for each byte of the name.
    Pcre(Regex),
    /// A stored pattern that is valid only in `fancy_regex`'s own syntax, over Unicode characters.
    Native(Regex),
    /// A stored pattern that is valid in neither syntax. It matches nothing.
    Invalid,
}

impl Pattern {
    /// Compiles `text`. The error names the construct that is invalid or unsupported.
    pub fn new(text: &str) -> Result<Self> {
        crate::model::message::check_len("pattern", text.as_bytes(), PATTERN_BYTES_MAX)?;
        let regex = compile_regex(&translate_pcre(text)?).map_err(|error| {
            broker_error!(PreconditionFailed, "'{text}' is not a regular expression: {error}")
        })?;
        Ok(Self { text: text.into(), engine: Engine::Pcre(regex) })
    }

    /// Compiles a pattern from the data directory, which must never stop a start. One that
    /// [`Pattern::new`] refuses is read in `fancy_regex`'s syntax, in which it was stored.
    pub fn from_stored(text: &str) -> Self {
        Self::new(text).unwrap_or_else(|error| {
            tracing::warn!("a stored pattern is not valid PCRE: {:?}", error.to_string());
            let engine = compile_regex(text).map_or(Engine::Invalid, Engine::Native);
            Self { text: text.into(), engine }
        })
    }

    /// The pattern's source text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether the pattern matches `name`. Exceeding the backtracking limit counts as no match.
    pub fn matches(&self, name: &str) -> bool {
        let is_match = match &self.engine {
            Engine::Pcre(regex) if !name.is_ascii() => {
                regex.is_match(&String::from_iter(name.bytes().map(char::from)))
            }
            Engine::Pcre(regex) | Engine::Native(regex) => regex.is_match(name),
            Engine::Invalid => Ok(false),
        };
        is_match.unwrap_or(false)
    }
}

fn compile_regex(text: &str) -> fancy_regex::Result<Regex> {
    RegexBuilder::new(text).backtrack_limit(BACKTRACKS_MAX).build()
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use regex_automata::dfa::{Automaton, dense};
    use regex_automata::util::syntax;

    use super::*;

    /// A pattern, a name that it matches and one that it does not, by Erlang's `re:run`.
    const CASES: &[(&str, &str, &str)] = &[
        (r"^app[\w-.]*$", "app-a.b", "app/a"),
        (r"^a\hb", "a b", "a1b"),
        (r"^a\vb", "a\nb", "avb"),
        (r"^\<a\>", "<a>", "a"),
        (r"^\Qa.*\E+$", "a.**", "abc"),
        (r"^[a&&b]$", "&", "c"),
        (r"^[a[b]]$", "[]", "b"),
        (r"^[+--]$", ",", "."),
        (r"^[]\b]$", "\x08", "b"),
        (r"^a{,2}$", "a{,2}", "aa"),
        (r"^a$", "a\n", "a\n\n"),
        (r"^a\Z", "a\n", "a\n\n"),
        (r"^(a$|b)\n", "a\n", "a\nb"),
        (r"^\w+$", "ê", "é"),
        (r"^\d$", "7", "٧"),
        (r"^..$", "é", "éé"),
        (r"^é+$", "é", "éé"),
        (r"(?i)^éa$", "éA", "Éa"),
        (r"^((?i)a)b$", "Ab", "AB"),
        (r"(?x) ^a \  b # comment", "a b", "ab"),
        (r"^\x41\012\cA\o{102}", "A\n\x01B", "A"),
        (r"^[[:upper:][:^alpha:]]+$", "A1", "a"),
        (r"^\p{Lu}\PL$", "A1", "AA"),
        (r"^(?<n>a|b)\k<n>\1\g{-1}$", "bbbb", "abab"),
        (r"^(?!amq\.)\b", "a", "amq.a"),
        (r"^a++a|^b", "b", "aa"),
    ];

    #[test]
    fn patterns_match_as_in_pcre() {
        for (text, matching, other) in CASES {
            let pattern = Pattern::new(text).unwrap();
            assert!(pattern.matches(matching), "{text} must match {matching:?}");
            assert!(!pattern.matches(other), "{text} must not match {other:?}");
        }
    }

    #[test]
    fn a_translation_without_look_around_compiles_to_a_byte_dfa() {
        let mut builder = dense::Builder::new();
        builder.syntax(syntax::Config::new().unicode(false).utf8(false));
        let dfa = builder.build(&translate_pcre(r"^(é|[\w-.]+$)|^b.$").unwrap()).unwrap();
        let is_match = |name: &str| dfa.try_search_fwd(&name.into()).unwrap().is_some();
        assert_eq!(["é!", "a-ê\n", "aé", "bé"].map(is_match), [true, true, false, false]);
    }

    #[test]
    fn errors_name_the_construct() {
        for (text, construct) in [
            (r"a\R", r"\R"),
            (r"\u0041", r"\u"),
            ("(a)(?1)", "(?1"),
            ("(*UTF8)a", "(*"),
            ("[[:letter:]]", "[:letter:]"),
            (r"\p{Greek}", "Greek"),
            ("[z-a]", "range"),
            ("(a", "missing ')'"),
        ] {
            let error = Pattern::new(text).unwrap_err().to_string();
            assert!(error.split_once(": ").unwrap().1.contains(construct), "{error}");
        }
    }

    #[test]
    fn a_stored_pattern_that_is_not_pcre_keeps_its_meaning() {
        let pattern = Pattern::from_stored(r"^\p{Greek}\u0041$");
        assert!(pattern.matches("αA") && !pattern.matches("aA"));
        assert!(!Pattern::from_stored("(").matches("("));
    }
}
