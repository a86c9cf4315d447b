//! The parts of PCRE's syntax that match one byte: escape sequences and bracketed classes.

use super::byte_set::ByteSet;

/// The error is a description of the construct that is invalid or unsupported.
pub(super) type ParseResult<T> = Result<T, String>;

pub(super) enum Symbol {
    Byte(u8),
    Set(ByteSet),
}

/// The unread input of a pattern.
#[derive(Clone)]
pub(super) struct Scanner<'a> {
    pub input: &'a [u8],
    /// Between `\Q` and `\E`, where every byte is a literal.
    pub is_quoting: bool,
}

impl<'a> Scanner<'a> {
    pub fn read_byte(&mut self) -> Option<u8> {
        self.input.split_off_first().copied()
    }

    /// Skips `prefix` if the input starts with it, and returns whether it did.
    pub fn skip_prefix(&mut self, prefix: &str) -> bool {
        self.input.strip_prefix(prefix.as_bytes()).map(|remaining| self.input = remaining).is_some()
    }

    /// Reads the text before `terminator`, and skips the terminator.
    pub fn read_until(&mut self, terminator: u8) -> ParseResult<&'a str> {
        let end = memchr::memchr(terminator, self.input);
        let end = end.ok_or_else(|| format!("missing '{}'", char::from(terminator)))?;
        let text = str::from_utf8(&self.input[..end]).map_err(|error| error.to_string())?;
        self.input = &self.input[end + 1..];
        Ok(text)
    }

    /// Reads a number of 1 to `digit_count_max` digits. It saturates.
    pub fn read_number(&mut self, radix: u32, digit_count_max: usize) -> Option<u32> {
        let digits = self.input.iter().map_while(|&byte| char::from(byte).to_digit(radix));
        let (digit_count, number) = digits.take(digit_count_max).fold((0, 0_u32), |sum, digit| {
            (sum.0 + 1, sum.1.saturating_mul(radix).saturating_add(digit))
        });
        self.input = &self.input[digit_count..];
        (digit_count > 0).then_some(number)
    }

    pub fn skip_quote_markers(&mut self) {
        loop {
            if self.skip_prefix(r"\E") {
                self.is_quoting = false;
            } else if !self.is_quoting && self.skip_prefix(r"\Q") {
                self.is_quoting = true;
            } else {
                return;
            }
        }
    }

    /// Like [`Self::skip_prefix`], for a metacharacter, which has no meaning in quoted text.
    pub fn skip_operator(&mut self, operator: &str) -> bool {
        self.skip_quote_markers();
        !self.is_quoting && self.skip_prefix(operator)
    }

    /// Reads what follows a backslash. Assertions and back-references are the caller's.
    pub fn read_escape(&mut self) -> ParseResult<Symbol> {
        if let Some(value) = self.read_number(8, 3) {
            return to_byte_symbol(value);
        }
        let letter = self.read_byte().ok_or(r"a '\' at the end")?;
        if let Some(set) = ByteSet::from_escape(letter) {
            return Ok(Symbol::Set(set));
        }
        Ok(Symbol::Byte(match letter {
            b'a' => 0x07,
            b'b' => 0x08,
            b'e' => 0x1b,
            b'f' => 0x0c,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'c' => {
                let control = self.read_byte().filter(u8::is_ascii);
                control.ok_or(r"'\c' without an ASCII character")?.to_ascii_uppercase() ^ 0x40
            }
            b'o' | b'x' if self.skip_prefix("{") => {
                let value = self.read_number(if letter == b'o' { 8 } else { 16 }, usize::MAX);
                let value = value.filter(|_| self.skip_prefix("}"));
                return to_byte_symbol(value.ok_or("an invalid character code in braces")?);
            }
            b'x' => return to_byte_symbol(self.read_number(16, 2).unwrap_or(0)),
            b'p' | b'P' => return self.read_property(letter == b'P').map(Symbol::Set),
            _ if b"CKLNRUXgklou".contains(&letter) => {
                return Err(format!(r"'\{}' is not supported", char::from(letter)));
            }
            _ => letter,
        }))
    }

    fn read_property(&mut self, is_negated: bool) -> ParseResult<ByteSet> {
        let (is_negated, name) = match self.read_byte() {
            Some(b'{') => (is_negated != self.skip_prefix("^"), self.read_until(b'}')?.to_owned()),
            letter => (is_negated, String::from_iter(letter.map(char::from))),
        };
        let set = ByteSet::from_category(&name).map(|set| set.negate_if(is_negated));
        set.ok_or_else(|| format!("the Unicode property '{name}' is not supported"))
    }

    /// Reads what follows the `[` of a class.
    pub fn read_class(&mut self, is_caseless: bool) -> ParseResult<ByteSet> {
        if let Some(name) = self.clone().read_posix_name() {
            return Err(format!("'[{name}]' is outside a class"));
        }
        let (is_negated, mut class) = (self.skip_operator("^"), ByteSet::EMPTY);
        // A `]` is a literal in the first position.
        loop {
            class = class.union(match self.read_class_member(is_caseless)? {
                Symbol::Set(set) => set,
                Symbol::Byte(first) => self.read_range(first)?.fold_case_if(is_caseless),
            });
            if self.skip_operator("]") {
                return Ok(class.negate_if(is_negated));
            }
        }
    }

    fn read_class_member(&mut self, is_caseless: bool) -> ParseResult<Symbol> {
        self.skip_quote_markers();
        match self.read_byte().ok_or("missing ']'")? {
            byte if self.is_quoting => Ok(Symbol::Byte(byte)),
            b'\\' => self.read_escape(),
            b'[' => {
                let Some(text) = self.read_posix_name() else { return Ok(Symbol::Byte(b'[')) };
                let name = text.trim_matches(':');
                let (name, is_negated) =
                    name.strip_prefix('^').map_or((name, false), |name| (name, true));
                let is_folded = is_caseless && matches!(name, "lower" | "upper");
                let set = ByteSet::from_posix_name(if is_folded { "alpha" } else { name });
                let set = set.ok_or_else(|| format!("'[{text}]' is not a POSIX class"))?;
                Ok(Symbol::Set(set.negate_if(is_negated)))
            }
            byte => Ok(Symbol::Byte(byte)),
        }
    }

    /// Reads the rest of a range that starts at `first`. If there is none, the set has one member.
    fn read_range(&mut self, first: u8) -> ParseResult<ByteSet> {
        let mut lookahead = self.clone();
        if lookahead.skip_operator("-")
            && !lookahead.skip_operator("]")
            && let Symbol::Byte(last) = lookahead.read_class_member(false)?
        {
            *self = lookahead;
            let range = (first <= last).then(|| ByteSet::from_range(first, last));
            return range.ok_or_else(|| "a range in a class is out of order".into());
        }
        Ok(ByteSet::from_range(first, first))
    }

    /// After a `[`, reads `:name:]`, `.name.]` or `=name=]`, and returns it without the bracket.
    fn read_posix_name(&mut self) -> Option<&'a str> {
        let mut lookahead = self.clone();
        let text = lookahead.read_until(b']').ok()?;
        let [first @ (b':' | b'.' | b'='), name @ .., last] = text.as_bytes() else { return None };
        if first != last || name.windows(2).any(|pair| pair == [b'[', *first]) {
            return None;
        }
        *self = lookahead;
        Some(text)
    }
}

fn to_byte_symbol(value: u32) -> ParseResult<Symbol> {
    let byte = u8::try_from(value);
    byte.map(Symbol::Byte).map_err(|_| format!("the character code {value:#x} is above 0xff"))
}
