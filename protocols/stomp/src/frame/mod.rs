//! Frames: a command, headers, a blank line, a body and a NUL.

mod decoder;
#[cfg(test)]
mod tests;
mod version;
mod writer;

use std::borrow::Cow;
use std::str::FromStr;

pub use decoder::{Decoder, count_padding};
pub use version::{Version, mask_special_bytes};
pub use writer::FrameWriter;

use crate::error::{Error, Result, error};

/// A name and a value.
type Header<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

/// A frame from a client. Its command and headers are UTF-8, and are borrowed from the input
/// unless they were escaped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame<'a> {
    pub command: &'a [u8],
    /// In the order sent. Only the first header with each name is kept.
    headers: Vec<Header<'a>>,
    pub body: &'a [u8],
}

impl Frame<'_> {
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers.iter().map(|(name, value)| (&**name, &**value))
    }

    #[inline]
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().find(|(other, _)| *other == name.as_bytes()).map(|(_, value)| value)
    }

    #[inline]
    pub fn receipt(&self) -> Option<&[u8]> {
        self.header("receipt")
    }

    pub fn get_text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.header(name)?).ok()
    }

    /// Returns the mandatory header `name`, or an error with `title`.
    #[inline]
    pub fn get_required(&self, name: &str, title: &'static str) -> Result<&[u8]> {
        self.header(name).ok_or_else(|| {
            error!(title, "\"{}\" must include the '{name}' header\n", to_text(self.command))
        })
    }

    pub fn unescape_headers(&mut self, version: Version) -> Result<()> {
        self.headers.iter_mut().try_for_each(|(name, value)| {
            version.unescape(name)?;
            version.unescape(value)
        })
    }

    pub fn get_number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.header(name).map(|value| parse_number(name.as_bytes(), value)).transpose()
    }

    pub fn get_flag(&self, name: &str) -> Result<Option<bool>> {
        self.header(name).map(|value| parse_flag(name.as_bytes(), value)).transpose()
    }
}

pub fn parse_number<T: FromStr>(name: &[u8], value: &[u8]) -> Result<T> {
    let number = str::from_utf8(value.trim_ascii()).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| build_header_error(name, value, "a whole number in range"))
}

/// Case is ignored, because Python clients send `True`.
#[inline]
pub fn parse_flag(name: &[u8], value: &[u8]) -> Result<bool> {
    match value.trim_ascii() {
        word if word.eq_ignore_ascii_case(b"true") => Ok(true),
        word if word.eq_ignore_ascii_case(b"false") => Ok(false),
        _ => Err(build_header_error(name, value, "true or false")),
    }
}

#[cold]
pub fn build_header_error(name: &[u8], value: &[u8], expected: &str) -> Error {
    error!("Invalid header", "'{}' must be {expected}, not '{}'\n", to_text(name), to_text(value))
}

/// Converts part of a frame to text, replacing invalid UTF-8.
pub fn to_text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}
