//! The data types that packets are made of, read and written.

use bytes::BufMut;
use nom::Parser;
use nom::bytes::complete::take;

use super::MqttError;

const TRUNCATED: MqttError = MqttError::malformed("the packet ends in the middle of a field");
pub const INVALID_STRING: MqttError =
    MqttError::malformed("a string is not UTF-8, or contains NUL");

/// A variable byte integer has at most this many digits, of seven bits each.
const VARINT_DIGITS_MAX: usize = 4;
const CONTINUATION_BIT: u8 = 0x80;

/// The unread bytes of one packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Reads the bytes of a number. The number parsers of `nom` would make a call that is not inlined.
    #[inline(always)]
    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], MqttError> {
        self.read_bytes(N)?.try_into().map_err(|_| TRUNCATED)
    }

    #[inline(always)]
    pub fn read_u8(&mut self) -> Result<u8, MqttError> {
        self.read_array().map(u8::from_be_bytes)
    }

    #[inline(always)]
    pub fn read_u16(&mut self) -> Result<u16, MqttError> {
        self.read_array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn read_u32(&mut self) -> Result<u32, MqttError> {
        self.read_array().map(u32::from_be_bytes)
    }

    #[inline(always)]
    pub fn read_bytes(&mut self, len: usize) -> Result<&'a [u8], MqttError> {
        let (rest, bytes) = take::<_, _, ()>(len).parse(self.0).map_err(|_| TRUNCATED)?;
        self.0 = rest;
        Ok(bytes)
    }

    #[inline]
    pub fn read_varint(&mut self) -> Result<u32, MqttError> {
        let (value, digits) = peek_varint(self.0)?.ok_or(TRUNCATED)?;
        self.0 = &self.0[digits..];
        Ok(value)
    }

    #[inline(always)]
    pub fn read_binary(&mut self) -> Result<&'a [u8], MqttError> {
        let len = self.read_u16()?;
        self.read_bytes(len.into())
    }

    pub fn read_string(&mut self) -> Result<&'a str, MqttError> {
        let bytes = self.read_binary()?;
        str::from_utf8(bytes).ok().filter(|_| is_string(bytes)).ok_or(INVALID_STRING)
    }

    #[inline]
    pub fn read_packet_id(&mut self) -> Result<u16, MqttError> {
        match self.read_u16()? {
            0 => Err(MqttError::protocol("a packet identifier is zero")),
            id => Ok(id),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn finish(self) -> Result<(), MqttError> {
        match self.is_empty() {
            true => Ok(()),
            false => Err(MqttError::malformed("the packet has bytes after its last field")),
        }
    }
}

/// Whether a packet may carry `bytes` as a string.
#[inline]
pub fn is_string(bytes: &[u8]) -> bool {
    bytes.len() <= u16::MAX.into() && is_utf8_without(bytes, |byte| byte == 0)
}

/// Whether `bytes` is UTF-8, and has no ASCII character that `is_forbidden`. Most text is ASCII, for which
/// this takes one pass without branches.
#[inline]
pub fn is_utf8_without(bytes: &[u8], is_forbidden: impl Fn(u8) -> bool) -> bool {
    let has_non_ascii_or_forbidden =
        bytes.iter().fold(false, |found, &byte| found | !byte.is_ascii() | is_forbidden(byte));
    !has_non_ascii_or_forbidden
        || !bytes.iter().any(|&byte| is_forbidden(byte)) && str::from_utf8(bytes).is_ok()
}

/// Returns the variable byte integer at the start of `input` and its length, or `None` if it is
/// incomplete.
#[inline]
pub fn peek_varint(input: &[u8]) -> Result<Option<(u32, usize)>, MqttError> {
    let mut value = 0;
    for index in 0..VARINT_DIGITS_MAX {
        let Some(&digit) = input.get(index) else { return Ok(None) };
        value |= u32::from(digit & !CONTINUATION_BIT) << (7 * index);
        if digit & CONTINUATION_BIT == 0 {
            return Ok(Some((value, index + 1)));
        }
    }
    Err(MqttError::malformed("a variable byte integer has over four bytes"))
}

#[inline]
pub fn varint_len(value: usize) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= CONTINUATION_BIT.into() {
        out.push(value as u8 | CONTINUATION_BIT);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Writes a string or binary data, which the caller knows to be under 64 KiB.
#[inline]
pub fn put_binary(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u16(bytes.len() as u16);
    out.extend_from_slice(bytes);
}
