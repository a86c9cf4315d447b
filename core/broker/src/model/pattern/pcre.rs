//! Translation from PCRE, as Erlang's `re` module runs it, to the syntax of Rust's regex crates.

use super::byte_set::{ByteSet, FIRST_RESERVED_BYTE};
use super::escape::{ParseResult, Scanner, Symbol};
use crate::model::error::{Result, broker_error};

/// Bounds the parser's recursion, below the limit of `fancy_regex`.
const GROUP_DEPTH_MAX: usize = 48;

/// PCRE's limit on the bounds of `{min,max}`.
const REPEAT_COUNT_MAX: u32 = 65_535;

/// Translates a PCRE pattern into one that matches the same names. The error names the construct
/// that is invalid or unsupported.
///
/// RabbitMQ matches bytes, not Unicode characters, and so does the result:
/// - `regex_automata` must compile it with `syntax::Config::new().unicode(false).utf8(false)`. It
///   accepts the result unless that has look-around, an atomic group or a back-reference.
/// - `fancy_regex` must be given one character for each byte, as [`crate::model::pattern::Pattern`] does.
///
/// The bytes 0xfd to 0xff are matched only by the literal escapes `\xfd` to `\xff`, and never by a
/// class or by `.`. A caller can substitute those escapes for its placeholders before this call.
pub(crate) fn translate_pcre(text: &str) -> Result<String> {
    let scanner = Scanner { input: text.as_bytes(), is_quoting: false };
    let mut parser = Parser { scanner, flags: Flags::default(), groups: Vec::new(), depth: 0 };
    let translated = parser.parse_alternation().and_then(|fragment| match parser.scanner.input {
        [] => Ok(fragment.at_end),
        _ => Err("an unmatched ')'".into()),
    });
    translated.map_err(|reason| {
        broker_error!(PreconditionFailed, "'{text}' is not a regular expression: {reason}")
    })
}

/// The translation of a part of a pattern, in two forms that differ only for `$`. That also matches
/// before a final newline, which takes look-ahead unless nothing follows it.
#[derive(Default)]
struct Fragment {
    anywhere: String,
    at_end: String,
    is_repeatable: bool,
}

impl Fragment {
    fn from_atom(text: impl ToString) -> Self {
        Self { is_repeatable: true, ..Self::from_non_repeatable(text) }
    }

    fn from_non_repeatable(text: impl ToString) -> Self {
        Self { anywhere: text.to_string(), at_end: text.to_string(), is_repeatable: false }
    }

    fn from_end_anchor() -> Self {
        Self { at_end: r"\n?\z".into(), ..Self::from_non_repeatable(r"(?=\n?\z)") }
    }
}

#[derive(Clone, Copy, Default)]
struct Flags {
    is_caseless: bool,
    is_multiline: bool,
    is_dot_all: bool,
    is_extended: bool,
    is_ungreedy: bool,
}

struct CaptureGroup<'a> {
    name: Option<&'a str>,
    is_closed: bool,
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    flags: Flags,
    groups: Vec<CaptureGroup<'a>>,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Parses up to a `)` or the end of the input.
    fn parse_alternation(&mut self) -> ParseResult<Fragment> {
        let mut result = self.parse_sequence()?;
        while self.scanner.skip_prefix("|") {
            let alternative = self.parse_sequence()?;
            result.anywhere.extend(["|", &alternative.anywhere]);
            result.at_end.extend(["|", &alternative.at_end]);
        }
        Ok(result)
    }

    fn parse_sequence(&mut self) -> ParseResult<Fragment> {
        let (mut prefix, mut last) = (String::new(), Fragment::default());
        loop {
            self.skip_ignored()?;
            let atom = match self.scanner.input.first() {
                None => break,
                Some(b'|' | b')') if !self.scanner.is_quoting => break,
                Some(_) => match self.parse_quantifier()? {
                    Some(quantifier) if last.is_repeatable => {
                        last = self.apply_quantifier(&last.anywhere, &quantifier);
                        continue;
                    }
                    Some(quantifier) => {
                        return Err(format!("'{quantifier}' does not follow a repeatable item"));
                    }
                    None => self.parse_atom()?,
                },
            };
            prefix += &std::mem::replace(&mut last, atom).anywhere;
        }
        let at_end = prefix.clone() + &last.at_end;
        Ok(Fragment { anywhere: prefix + &last.anywhere, at_end, is_repeatable: false })
    }

    /// Skips comments, quote markers, and whitespace in extended mode.
    fn skip_ignored(&mut self) -> ParseResult<()> {
        let scanner = &mut self.scanner;
        loop {
            if scanner.skip_operator("(?#") {
                scanner.read_until(b')')?;
                continue;
            }
            match scanner.input.first().filter(|_| self.flags.is_extended && !scanner.is_quoting) {
                Some(b'\t'..=b'\r' | b' ') => scanner.input = &scanner.input[1..],
                Some(b'#') => while scanner.read_byte().is_some_and(|byte| byte != b'\n') {},
                _ => return Ok(()),
            }
        }
    }

    /// A `{` that does not start `{n}`, `{n,}` or `{n,m}` is a literal.
    fn parse_quantifier(&mut self) -> ParseResult<Option<String>> {
        if let Some(operator) =
            ["*", "+", "?"].into_iter().find(|operator| self.scanner.skip_operator(operator))
        {
            return Ok(Some(operator.into()));
        }
        let mut lookahead = self.scanner.clone();
        let min = lookahead.skip_operator("{").then(|| lookahead.read_number(10, usize::MAX));
        let Some(Some(min)) = min else { return Ok(None) };
        let max = match lookahead.skip_prefix(",") {
            true => lookahead.read_number(10, usize::MAX),
            false => Some(min),
        };
        if !lookahead.skip_prefix("}") {
            return Ok(None);
        }
        self.scanner = lookahead;
        let quantifier =
            format!("{{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default());
        match (min..=REPEAT_COUNT_MAX).contains(&max.unwrap_or(min)) {
            true => Ok(Some(quantifier)),
            false => Err(format!("the bounds of '{quantifier}' are out of order or too large")),
        }
    }

    /// Also reads the suffix that makes `quantifier` possessive or lazy.
    fn apply_quantifier(&mut self, atom: &str, quantifier: &str) -> Fragment {
        Fragment::from_non_repeatable(if self.scanner.skip_prefix("+") {
            format!("(?>{atom}{quantifier})")
        } else {
            let is_lazy = self.scanner.skip_prefix("?") != self.flags.is_ungreedy;
            format!("{atom}{quantifier}{}", if is_lazy { "?" } else { "" })
        })
    }

    fn parse_atom(&mut self) -> ParseResult<Fragment> {
        let Flags { is_caseless, is_multiline, is_dot_all, .. } = self.flags;
        Ok(match self.scanner.read_byte().ok_or("an unexpected end")? {
            byte if self.scanner.is_quoting => self.translate_literal(byte),
            b'.' => translate_wildcard(is_dot_all),
            b'^' if is_multiline => Fragment::from_non_repeatable(r"(?:\A|(?<=\n)(?!\z))"),
            b'^' => Fragment::from_non_repeatable(r"\A"),
            b'$' if is_multiline => Fragment::from_non_repeatable("(?m:$)"),
            b'$' => Fragment::from_end_anchor(),
            b'[' => Fragment::from_atom(self.scanner.read_class(is_caseless)?),
            b'(' => self.parse_group()?,
            b'\\' => self.parse_escape()?,
            byte => self.translate_literal(byte),
        })
    }

    fn translate_literal(&self, byte: u8) -> Fragment {
        if self.flags.is_caseless && byte < FIRST_RESERVED_BYTE {
            Fragment::from_atom(ByteSet::from_range(byte, byte).fold_case_if(true))
        } else if byte.is_ascii_alphanumeric() {
            Fragment::from_atom(char::from(byte))
        } else {
            Fragment::from_atom(format_args!(r"\x{byte:02x}"))
        }
    }

    fn parse_escape(&mut self) -> ParseResult<Fragment> {
        let before_letter = self.scanner.clone();
        Ok(match self.scanner.read_byte() {
            Some(b'A' | b'G') => Fragment::from_non_repeatable(r"\A"),
            Some(b'z') => Fragment::from_non_repeatable(r"\z"),
            Some(b'Z') => Fragment::from_end_anchor(),
            Some(b'N') if !self.scanner.input.starts_with(b"{") => translate_wildcard(false),
            Some(letter @ (b'b' | b'B')) => {
                let word = ByteSet::from_escape(b'w').ok_or(r"'\w' is not defined")?;
                let (after_word, after_other) =
                    if letter == b'b' { ('!', '=') } else { ('=', '!') };
                Fragment::from_non_repeatable(format_args!(
                    "(?:(?<={word})(?{after_word}{word})|(?<!{word})(?{after_other}{word}))"
                ))
            }
            Some(b'k') => {
                let name = self.read_group_name()?.ok_or(r"'\k' without a group name")?;
                self.translate_back_reference(name)?
            }
            Some(b'g') if self.scanner.skip_prefix("{") => {
                let reference = self.scanner.read_until(b'}')?;
                self.translate_back_reference(reference)?
            }
            Some(letter @ (b'1'..=b'9' | b'g')) => {
                if letter != b'g' {
                    self.scanner = before_letter;
                }
                let number = self.scanner.read_number(10, usize::MAX);
                self.translate_back_reference(
                    &number.ok_or(r"this '\g' is not supported")?.to_string(),
                )?
            }
            _ => {
                self.scanner = before_letter;
                match self.scanner.read_escape()? {
                    Symbol::Byte(byte) => self.translate_literal(byte),
                    Symbol::Set(set) => Fragment::from_atom(set),
                }
            }
        })
    }

    /// `reference` is a group's number, a negative offset from the next group, or a name.
    fn translate_back_reference(&self, reference: &str) -> ParseResult<Fragment> {
        let index = match reference.parse::<isize>() {
            Ok(offset @ ..0) => self.groups.len().checked_add_signed(offset),
            Ok(number) => number.unsigned_abs().checked_sub(1),
            Err(_) => self.groups.iter().position(|group| group.name == Some(reference)),
        };
        match index.filter(|&index| self.groups.get(index).is_some_and(|group| group.is_closed)) {
            None => Err(format!("the back-reference '{reference}' is not to an earlier group")),
            Some(_) if self.flags.is_caseless => {
                Err("a case-insensitive back-reference is not supported".into())
            }
            Some(index) => Ok(Fragment::from_atom(format_args!(r"\k<{}>", index + 1))),
        }
    }

    fn read_group_name(&mut self) -> ParseResult<Option<&'a str>> {
        let delimiters = [("<", b'>'), ("'", b'\''), ("{", b'}')];
        let delimiter =
            delimiters.into_iter().find(|(opening, _)| self.scanner.skip_prefix(opening));
        delimiter.map(|(_, closing)| self.scanner.read_until(closing)).transpose()
    }

    /// Parses what follows a `(`.
    fn parse_group(&mut self) -> ParseResult<Fragment> {
        let outer_flags = self.flags;
        if self.scanner.input.starts_with(b"*") {
            return Err("'(*', a control verb, is not supported".into());
        }
        if !self.scanner.skip_prefix("?") {
            return self.parse_capture_group(None);
        }
        let mut operators = ["=", "!", "<=", "<!", ">"].into_iter();
        if let Some(operator) = operators.find(|operator| self.scanner.skip_prefix(operator)) {
            let text = self.parse_group_body(&format!("?{operator}"), outer_flags)?.anywhere;
            return Ok(Fragment { is_repeatable: operator == ">", ..Fragment::from_atom(text) });
        }
        if self.scanner.skip_prefix("P=") {
            let name = self.scanner.read_until(b')')?;
            return self.translate_back_reference(name);
        }
        if let [b'P', b'<', ..] | [b'<' | b'\'', ..] = self.scanner.input {
            self.scanner.skip_prefix("P");
            let name = self.read_group_name()?;
            return self.parse_capture_group(name);
        }
        let mut is_enabled = true;
        loop {
            match self.scanner.read_byte().ok_or("missing ')'")? {
                b'i' => self.flags.is_caseless = is_enabled,
                b'm' => self.flags.is_multiline = is_enabled,
                b's' => self.flags.is_dot_all = is_enabled,
                b'x' => self.flags.is_extended = is_enabled,
                b'U' => self.flags.is_ungreedy = is_enabled,
                b'-' => is_enabled = false,
                b':' => return self.parse_group_body("?:", outer_flags),
                // The flags hold until the enclosing group ends.
                b')' => return Ok(Fragment::default()),
                other => return Err(format!("'(?{}' is not supported", other.escape_ascii())),
            }
        }
    }

    fn parse_capture_group(&mut self, name: Option<&'a str>) -> ParseResult<Fragment> {
        let index = self.groups.len();
        self.groups.push(CaptureGroup { name, is_closed: false });
        let group = self.parse_group_body("", self.flags)?;
        self.groups[index].is_closed = true;
        Ok(group)
    }

    fn parse_group_body(&mut self, operator: &str, outer_flags: Flags) -> ParseResult<Fragment> {
        if self.depth == GROUP_DEPTH_MAX {
            return Err(format!("groups are nested more than {GROUP_DEPTH_MAX} deep"));
        }
        self.depth += 1;
        let body = self.parse_alternation()?;
        self.depth -= 1;
        self.flags = outer_flags;
        if !self.scanner.skip_prefix(")") {
            return Err("missing ')'".into());
        }
        let [anywhere, at_end] =
            [body.anywhere, body.at_end].map(|text| format!("({operator}{text})"));
        Ok(Fragment { anywhere, at_end, is_repeatable: true })
    }
}

fn translate_wildcard(matches_newline: bool) -> Fragment {
    Fragment::from_atom(ByteSet::from_predicate(|byte| matches_newline || byte != b'\n'))
}
