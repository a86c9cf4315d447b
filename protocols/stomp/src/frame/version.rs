//! The versions of STOMP, which differ mostly in how a header is escaped.

use std::borrow::Cow;

use crate::error::{Result, error};
use crate::scan::{self, Word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V1_0,
    V1_1,
    V1_2,
}

/// Each byte that can be escaped, and the letter that stands for it after a backslash.
const ESCAPES: [(u8, u8); 4] = [(b'\\', b'\\'), (b':', b'c'), (b'\n', b'n'), (b'\r', b'r')];

/// Returns the mask of the bytes in `word` that may need escaping or validation in a header.
#[inline]
pub fn mask_special_bytes(word: Word) -> u64 {
    word.mask_below(b' ') | word.mask_non_ascii() | word.mask_equal(b':') | word.mask_equal(b'\\')
}

impl Version {
    pub const ALL: [Self; 3] = [Self::V1_0, Self::V1_1, Self::V1_2];
    pub const SUPPORTED: &str = "1.0,1.1,1.2";

    /// The highest version in an `accept-version` header. Version 1.0 had no such header.
    pub fn negotiate(accepted: Option<&str>) -> Option<Self> {
        let is_accepted = |version: &Self| {
            accepted.unwrap_or("1.0").split(',').any(|name| name.trim() == version.name())
        };
        Self::ALL.into_iter().rfind(is_accepted)
    }

    pub fn to_numbers(self) -> [u8; 3] {
        [1, self as u8, 0]
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::V1_0 => "1.0",
            Self::V1_1 => "1.1",
            Self::V1_2 => "1.2",
        }
    }

    fn escapes(self) -> &'static [(u8, u8)] {
        match self {
            Self::V1_0 => &[],
            Self::V1_1 => &ESCAPES[..3],
            Self::V1_2 => &ESCAPES,
        }
    }

    /// Appends a header's escaped name or value. Returns false, possibly after appending part of
    /// `text`, if this version cannot represent it: a line break would inject a header, and a NUL a
    /// frame.
    #[inline]
    pub fn escape(self, text: &[u8], out: &mut Vec<u8>) -> bool {
        if !scan::any(text, mask_special_bytes) {
            out.extend_from_slice(text);
            return true;
        }
        for &byte in text {
            match self.escapes().iter().find(|(escaped, _)| *escaped == byte) {
                Some(&(_, letter)) => out.extend_from_slice(&[b'\\', letter]),
                None if matches!(byte, 0 | b'\n' | b'\r') => return false,
                None => out.push(byte),
            }
        }
        str::from_utf8(text).is_ok()
    }

    /// Undoes the escapes in a header's name or value.
    pub fn unescape(self, text: &mut Cow<'_, [u8]>) -> Result<()> {
        if self == Self::V1_0 || !text.contains(&b'\\') {
            return Ok(());
        }
        let mut plain = Vec::with_capacity(text.len());
        let mut bytes = text.iter().copied();
        while let Some(byte) = bytes.next() {
            if byte != b'\\' {
                plain.push(byte);
                continue;
            }
            let letter = bytes.next();
            let escape = self.escapes().iter().find(|(_, known)| Some(*known) == letter);
            let Some(&(escaped, _)) = escape else {
                // The text is not quoted, since it may be a passcode and errors are logged.
                let version = self.name();
                return Err(error!(
                    "Invalid header",
                    "A header has an escape that {version} lacks\n"
                ));
            };
            plain.push(escaped);
        }
        *text = plain.into();
        Ok(())
    }
}
