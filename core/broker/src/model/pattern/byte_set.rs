//! Character classes as sets of bytes. Erlang builds PCRE with ISO 8859-1 tables, so the bytes above
//! 0x7f are classified as the Latin-1 characters with the same values.

use std::fmt;

/// Bytes from this value up never occur in UTF-8, and no class contains them, so a caller can use
/// them as placeholders.
pub(super) const FIRST_RESERVED_BYTE: u8 = 0xfd;

/// The distance from an uppercase letter to its lowercase form.
const CASE_OFFSET: u8 = 0x20;

#[derive(Clone, Copy)]
pub(super) struct ByteSet([u128; 2]);

impl ByteSet {
    pub const EMPTY: Self = Self([0; 2]);

    pub fn from_predicate(predicate: impl Fn(u8) -> bool) -> Self {
        let mut set = Self::EMPTY;
        for byte in (0..=u8::MAX).filter(|&byte| predicate(byte)) {
            set.0[usize::from(byte / 128)] |= 1 << (byte % 128);
        }
        set
    }

    pub fn from_range(first: u8, last: u8) -> Self {
        Self::from_predicate(|byte| (first..=last).contains(&byte))
    }

    /// The class `\d`, `\h`, `\s`, `\v` or `\w`, or its complement for an uppercase `letter`.
    pub fn from_escape(letter: u8) -> Option<Self> {
        let set = match letter.to_ascii_lowercase() {
            b'd' => Self::from_posix_name("digit")?,
            b'h' => Self::from_predicate(|byte| matches!(byte, b'\t' | b' ' | 0xa0)),
            b's' => Self::from_posix_name("space")?,
            b'v' => Self::from_predicate(|byte| matches!(byte, b'\n'..=b'\r' | 0x85)),
            b'w' => Self::from_posix_name("word")?,
            _ => return None,
        };
        Some(set.negate_if(letter.is_ascii_uppercase()))
    }

    pub fn from_posix_name(name: &str) -> Option<Self> {
        let predicate: fn(u8) -> bool = match name {
            "alnum" => is_alphanumeric,
            "alpha" => |byte| char::from(byte).is_alphabetic(),
            // PCRE defines it as the union of `print` and `cntrl`.
            "ascii" => |_| true,
            "blank" => |byte| matches!(byte, b'\t' | b' '),
            "cntrl" => |byte| char::from(byte).is_control(),
            "digit" => |byte| byte.is_ascii_digit(),
            "graph" => is_graphic,
            "lower" => |byte| char::from(byte).is_lowercase(),
            "print" => |byte| !char::from(byte).is_control(),
            "punct" => |byte| is_graphic(byte) && !is_alphanumeric(byte),
            "space" => |byte| matches!(byte, b'\t'..=b'\r' | b' '),
            "upper" => is_uppercase,
            "word" => |byte| byte == b'_' || is_alphanumeric(byte),
            "xdigit" => |byte| byte.is_ascii_hexdigit(),
            _ => return None,
        };
        Some(Self::from_predicate(predicate))
    }

    /// A Unicode general category, such as `L` or `Nd`.
    pub fn from_category(name: &str) -> Option<Self> {
        let is_abbreviation = matches!(name.as_bytes(), [b'A'..=b'Z'] | [b'A'..=b'Z', b'a'..=b'z']);
        let regex =
            fancy_regex::Regex::new(&format!(r"\p{{gc={}}}", is_abbreviation.then_some(name)?));
        let regex = regex.ok()?;
        Some(Self::from_predicate(|byte| {
            regex.is_match(char::from(byte).encode_utf8(&mut [0; 2])).unwrap_or(false)
        }))
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 128)] >> (byte % 128) & 1 == 1
    }

    pub fn union(self, other: Self) -> Self {
        Self::from_predicate(|byte| self.contains(byte) || other.contains(byte))
    }

    pub fn negate_if(self, is_negated: bool) -> Self {
        if is_negated { Self(self.0.map(|bits| !bits)) } else { self }
    }

    /// Adds the other case of each letter.
    pub fn fold_case_if(self, is_caseless: bool) -> Self {
        Self::from_predicate(|byte| {
            let is_cased = is_caseless && is_uppercase(byte & !CASE_OFFSET);
            self.contains(byte) || is_cased && self.contains(byte ^ CASE_OFFSET)
        })
    }
}

fn is_uppercase(byte: u8) -> bool {
    char::from(byte).is_uppercase()
}

fn is_alphanumeric(byte: u8) -> bool {
    byte.is_ascii_digit() || char::from(byte).is_alphabetic()
}

fn is_graphic(byte: u8) -> bool {
    byte != b' ' && !char::from(byte).is_control()
}

/// Formats it as a bracketed class of hexadecimal ranges.
impl fmt::Display for ByteSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = Vec::from_iter((0..FIRST_RESERVED_BYTE).filter(|&byte| self.contains(byte)));
        if members.is_empty() {
            return f.write_str(r"[^\s\S]");
        }
        f.write_str("[")?;
        for range in members.chunk_by(|previous, next| previous + 1 == *next) {
            write!(f, r"\x{:02x}-\x{:02x}", range[0], range[range.len() - 1])?;
        }
        f.write_str("]")
    }
}
