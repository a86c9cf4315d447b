//! Decodes frames from a byte stream.
//!
//! A complete frame is parsed in one pass. For an incomplete one, the decoder records what is
//! missing and scans only new bytes until that arrives, so decoding is linear however the input is
//! fragmented.

use foldhash::HashSet;
use memchr::{memchr, memchr2, memchr2_iter};
use trivium_broker::limits::HEADERS_MAX;

use super::{Frame, Version, build_header_error};
use crate::error::{Error, Result, error};
use crate::limits::{CONNECT_BYTES_MAX, HEAD_BYTES_MAX};
use crate::scan;

/// Up to this many headers, pairwise comparison is faster than hashing.
const LINEAR_DEDUP_MAX: usize = 32;

#[derive(Debug)]
pub struct Decoder {
    /// `None` before login.
    version: Option<Version>,
    head_bytes_max: usize,
    body_bytes_max: usize,
    state: DecodeState,
}

/// What the incomplete frame at the start of the input is missing. Offsets are from its first byte.
#[derive(Clone, Copy, Debug)]
enum DecodeState {
    Start,
    BlankLine { searched: usize },
    Nul { searched: usize, body_start: usize },
    Length(usize),
}

/// Counts the bytes before the next frame: heart-beats, and the extra NULs that some clients send.
#[inline]
pub fn count_padding(input: &[u8]) -> usize {
    input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r' | 0)).count()
}

impl Decoder {
    pub const BEFORE_LOGIN: Self = Self {
        version: None,
        head_bytes_max: CONNECT_BYTES_MAX,
        body_bytes_max: CONNECT_BYTES_MAX,
        state: DecodeState::Start,
    };

    /// The decoder for a client that has logged in.
    pub fn new(version: Version, body_bytes_max: usize) -> Self {
        let (version, state) = (Some(version), DecodeState::Start);
        Self { version, head_bytes_max: HEAD_BYTES_MAX, body_bytes_max, state }
    }

    /// Fills `frame` from the start of `input` and returns its length, or `None` if it is
    /// incomplete. In that case the next `input` must begin with this one. After an error, `frame`
    /// has the headers that could be parsed.
    #[inline]
    pub fn decode_next<'a>(
        &mut self,
        input: &'a [u8],
        frame: &mut Frame<'a>,
    ) -> Result<Option<usize>> {
        if self.is_still_incomplete(input) {
            return Ok(None);
        }
        self.state = DecodeState::Start;
        match self.decode_head(input, frame)? {
            Some(body_start) => self.decode_body(input, body_start, frame),
            None => Ok(None),
        }
    }

    /// The size to reserve for the incomplete frame of which `received_bytes` have arrived. Without a
    /// `content-length`, a frame that is longer than any head may reach the size limit.
    #[inline]
    pub fn estimate_frame_len(&self, received_bytes: usize) -> usize {
        match self.state {
            DecodeState::Start => 0,
            DecodeState::Length(len) => len,
            _ if received_bytes <= self.head_bytes_max => received_bytes.next_power_of_two(),
            _ => self.head_bytes_max + self.body_bytes_max,
        }
    }

    #[inline]
    fn is_still_incomplete(&mut self, input: &[u8]) -> bool {
        let advance_search = |searched: &mut usize| std::mem::replace(searched, input.len());
        match &mut self.state {
            DecodeState::Start => false,
            DecodeState::BlankLine { searched } => {
                let start = advance_search(searched);
                let ends_head = |offset: usize| {
                    let head = &input[..=start + offset];
                    matches!(head, [.., 0] | [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'])
                };
                input.len() < self.head_bytes_max
                    && !memchr2_iter(b'\n', 0, &input[start..]).any(ends_head)
            }
            DecodeState::Nul { searched, body_start } => {
                input.len() - *body_start <= self.body_bytes_max
                    && memchr(0, &input[advance_search(searched)..]).is_none()
            }
            DecodeState::Length(len) => input.len() < *len,
        }
    }

    /// Reads the command and the headers, and returns their length with the blank line.
    #[inline]
    fn decode_head<'a>(&mut self, input: &'a [u8], frame: &mut Frame<'a>) -> Result<Option<usize>> {
        let max = self.head_bytes_max;
        let allowed = &input[..input.len().min(max)];
        frame.headers.clear();
        let head = match split_head(allowed, frame) {
            Ok(rest) => &allowed[..allowed.len() - rest.len()],
            Err(HeadError::Incomplete) if allowed.len() < max => {
                self.state = DecodeState::BlankLine { searched: input.len() };
                return Ok(None);
            }
            Err(HeadError::Incomplete) => {
                return Err(error!("Frame too large", "The headers are over {max} bytes\n"));
            }
            Err(HeadError::TooManyHeaders) => {
                return Err(error!("Frame too large", "There are over {HEADERS_MAX} headers\n"));
            }
            Err(HeadError::Malformed) => {
                return Err(build_malformed_error(
                    "Expected lines of 'name:value', then a blank line",
                ));
            }
        };
        if scan::any(head, |word| word.mask_non_ascii() | word.mask_equal(b'\\')) {
            self.unescape(head, frame)?;
        }
        drop_repeated_headers(frame);
        Ok(Some(head.len()))
    }

    fn unescape(&self, head: &[u8], frame: &mut Frame<'_>) -> Result<()> {
        str::from_utf8(head).map_err(|_| build_malformed_error("The headers are not UTF-8"))?;
        // The first frame is not escaped, so that 1.0 can read it.
        frame.unescape_headers(self.version.unwrap_or(Version::V1_0))
    }

    #[inline]
    fn decode_body<'a>(
        &mut self,
        input: &'a [u8],
        body_start: usize,
        frame: &mut Frame<'a>,
    ) -> Result<Option<usize>> {
        let rest = &input[body_start..];
        // Only SEND has a body. Some clients copy a MESSAGE's `content-length` into its ACK.
        let len = match frame.header("content-length") {
            Some(value) if frame.command == b"SEND" => Some(parse_content_length(value)?),
            _ => memchr(0, rest),
        };
        let max = self.body_bytes_max;
        if len.unwrap_or(rest.len()) > max {
            return Err(error!("Frame too large", "The body is over {max} bytes\n"));
        }
        let Some(len) = len else {
            self.state = DecodeState::Nul { searched: input.len(), body_start };
            return Ok(None);
        };
        match rest.get(len) {
            Some(0) => {
                frame.body = &rest[..len];
                Ok(Some(body_start + len + 1))
            }
            Some(_) => {
                Err(build_malformed_error("The body does not end where 'content-length' says"))
            }
            None => {
                self.state = DecodeState::Length(body_start + len + 1);
                Ok(None)
            }
        }
    }
}

/// Why a frame's command and headers cannot be parsed.
enum HeadError {
    Incomplete,
    /// There are more than `HEADERS_MAX` headers.
    TooManyHeaders,
    /// A line has a NUL, or a header has no name or no colon.
    Malformed,
}

/// Parses the command and the headers into `frame`, and returns the input that follows them.
#[inline]
fn split_head<'a>(input: &'a [u8], frame: &mut Frame<'a>) -> Result<&'a [u8], HeadError> {
    let (mut input, command) = parse_line(input)?;
    frame.command = command;
    loop {
        if let [b'\n', after @ ..] | [b'\r', b'\n', after @ ..] = input {
            return Ok(after);
        }
        let (after, text) = parse_line(input)?;
        if frame.headers.len() == HEADERS_MAX {
            return Err(HeadError::TooManyHeaders);
        }
        let (name, value) = parse_header(text)?;
        frame.headers.push((name.into(), value.into()));
        input = after;
    }
}

/// Splits `line` at its first colon into a non-empty name and a value.
#[inline]
fn parse_header(line: &[u8]) -> Result<(&[u8], &[u8]), HeadError> {
    let len = scan::find(line, |word| word.mask_equal(b':')).filter(|&len| len > 0);
    let (name, rest) = line.split_at(len.ok_or(HeadError::Malformed)?);
    Ok((name, &rest[1..]))
}

/// Returns the input after its first line, and that line without its LF or CRLF.
#[inline(always)]
fn parse_line(input: &[u8]) -> Result<(&[u8], &[u8]), HeadError> {
    let len = memchr2(b'\n', 0, input).ok_or(HeadError::Incomplete)?;
    let (text, [b'\n', after @ ..]) = input.split_at(len) else { return Err(HeadError::Malformed) };
    Ok((after, text.strip_suffix(b"\r").unwrap_or(text)))
}

#[inline]
fn drop_repeated_headers(frame: &mut Frame<'_>) {
    if frame.headers.len() > LINEAR_DEDUP_MAX {
        return drop_repeated_headers_hashed(frame);
    }
    for index in (1..frame.headers.len()).rev() {
        let (earlier, later) = frame.headers.split_at(index);
        if earlier.iter().any(|(name, _)| *name == later[0].0) {
            frame.headers.remove(index);
        }
    }
}

#[cold]
fn drop_repeated_headers_hashed(frame: &mut Frame<'_>) {
    let mut seen = HashSet::default();
    frame.headers.retain(|(name, _)| seen.insert(name.clone()));
}

#[inline]
fn parse_content_length(value: &[u8]) -> Result<usize> {
    match nom::character::complete::usize::<_, ()>(value.trim_ascii()) {
        Ok(([], len)) => Ok(len),
        _ => Err(build_header_error(b"content-length", value, "a number of bytes")),
    }
}

#[cold]
fn build_malformed_error(detail: &str) -> Error {
    error!("Malformed frame", "{detail}\n")
}
