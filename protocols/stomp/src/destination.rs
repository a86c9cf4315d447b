//! Destinations: STOMP's names for queues, and for exchanges with their keys.

use std::borrow::Cow;

use trivium_broker::{Parts, TableBuf, Value};

use crate::error::{Result, error};
use crate::frame::{Frame, Version, mask_special_bytes, to_text};
use crate::scan;

const TOPIC_EXCHANGE: &[u8] = b"amq.topic";
pub const TEMP_QUEUE: &[u8] = b"/temp-queue/";
pub const REPLY_QUEUE: &[u8] = b"/reply-queue/";

/// The annotation that stores the original destination of a topic that contains slashes, which
/// cannot be derived from its routing key.
const ORIGINAL_DESTINATION: &str = "stomp-destination";

type Name<'a> = Cow<'a, [u8]>;

#[derive(Debug, PartialEq, Eq)]
pub enum Destination<'a> {
    /// `/queue/name`, or just `name`: a queue that is declared if it does not exist.
    Queue(Name<'a>),
    /// `/amq/queue/name` or `/reply-queue/name`: a queue that must already exist.
    ExistingQueue(Name<'a>),
    /// `/topic/key`.
    Topic(Name<'a>),
    /// `/exchange/name/key`, or `/exchange/name` for the empty key.
    Exchange(Name<'a>, Name<'a>),
}

#[derive(Clone, Copy)]
enum Kind {
    Queue,
    Topic,
    Exchange,
    AmqQueue,
    ReplyQueue,
    TempQueue,
}

const KINDS: [(&str, Kind); 6] = [
    ("/queue", Kind::Queue),
    ("/topic", Kind::Topic),
    ("/exchange", Kind::Exchange),
    ("/amq/queue", Kind::AmqQueue),
    ("/reply-queue", Kind::ReplyQueue),
    ("/temp-queue", Kind::TempQueue),
];

impl<'a> Destination<'a> {
    /// Returns a frame's parsed destination and the header's text.
    #[inline(always)]
    pub fn from_frame(frame: &'a Frame<'_>) -> Result<(Self, &'a [u8])> {
        let text = frame.get_required("destination", "Missing destination")?;
        Ok((Self::parse(text)?, text))
    }

    #[inline]
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        let Some((content, kind)) = split_kind(text) else {
            return match text {
                [] | [b'/', ..] => Err(error!(
                    "Unknown destination",
                    "'{}' is not a valid destination.\nValid destination types are: /queue, \
                     /topic, /exchange, /amq/queue, /temp-queue, /reply-queue.\n",
                    to_text(text)
                )),
                _ => Ok(Self::Queue(decode_name(text))),
            };
        };
        let invalid = |reason: &str| {
            let kind = to_text(&text[1..text.len() - content.len()]);
            let content = to_text(content);
            Err(error!(
                "Invalid destination",
                "'{content}' is not a valid {kind} destination\n{reason}"
            ))
        };
        let [b'/', path @ ..] = content else { return invalid("") };
        match kind {
            Kind::TempQueue => invalid("A /temp-queue can only be named in 'reply-to'\n"),
            _ if path.is_empty() => invalid(""),
            Kind::Queue | Kind::AmqQueue if has_slash(path) => invalid(""),
            Kind::Queue => Ok(Self::Queue(decode_name(path))),
            Kind::AmqQueue => Ok(Self::ExistingQueue(decode_name(path))),
            Kind::ReplyQueue => Ok(Self::ExistingQueue(path.into())),
            Kind::Topic => Ok(Self::Topic(decode_name(path))),
            Kind::Exchange => {
                let mut names = path.split(|&byte| byte == b'/');
                match (names.next(), names.next().unwrap_or_default(), names.next()) {
                    (Some(exchange @ [_, ..]), key, None) => {
                        Ok(Self::Exchange(decode_name(exchange), decode_name(key)))
                    }
                    _ => invalid(""),
                }
            }
        }
    }

    /// The exchange and the routing key that messages to this destination are published with.
    #[inline]
    pub fn address(&self) -> (&[u8], &[u8]) {
        match self {
            Self::Queue(name) | Self::ExistingQueue(name) => (b"", name),
            Self::Topic(key) => (TOPIC_EXCHANGE, key),
            Self::Exchange(exchange, key) => (exchange, key),
        }
    }

    /// Adds the annotation that subscribers need to see this destination as `text`, if any.
    #[inline]
    pub fn annotate(&self, text: &[u8], annotations: &mut TableBuf) {
        if matches!(self, Self::Topic(_)) && has_slash(&text[b"/topic/".len()..]) {
            annotations.push(ORIGINAL_DESTINATION, Value::Text(text));
        }
    }
}

/// Whether `text` has a destination prefix, as opposed to being a bare queue name.
pub fn has_kind(text: &[u8]) -> bool {
    split_kind(text).is_some()
}

#[inline]
fn split_kind(text: &[u8]) -> Option<(&[u8], Kind)> {
    KINDS.into_iter().find_map(|(prefix, kind)| {
        let content = text.strip_prefix(prefix.as_bytes())?;
        matches!(content, [] | [b'/', ..]).then_some((content, kind))
    })
}

#[inline]
fn has_slash(path: &[u8]) -> bool {
    scan::any(path, |word| word.mask_equal(b'/'))
}

/// Appends a message's destination, escaped for a header of `version`.
#[inline]
pub fn write_destination(parts: Parts<'_>, version: Version, out: &mut Vec<u8>) {
    match parts.exchange {
        b"" => out.extend_from_slice(b"/queue/"),
        TOPIC_EXCHANGE if write_original(parts, version, out) => return,
        TOPIC_EXCHANGE => out.extend_from_slice(b"/topic/"),
        exchange => {
            out.extend_from_slice(b"/exchange/");
            encode_name(exchange, version, out);
            if !parts.key.is_empty() {
                out.push(b'/');
            }
        }
    }
    encode_name(parts.key, version, out);
}

/// Appends the destination as the publisher sent it. Returns false if there is none, or if the
/// message was dead-lettered with a different key.
#[inline]
fn write_original(parts: Parts<'_>, version: Version, out: &mut Vec<u8>) -> bool {
    let Some(text) = parts.annotations.get(ORIGINAL_DESTINATION).and_then(Value::as_text) else {
        return false;
    };
    let start = out.len();
    let is_written = Destination::parse(text).is_ok_and(|sent| sent.address().1 == parts.key)
        && version.escape(text, out);
    if !is_written {
        out.truncate(start);
    }
    is_written
}

/// Whether `byte` is encoded as `%XX` in a name. Other `%XX` sequences are literal, as in RabbitMQ.
#[inline]
fn is_reserved(byte: u8) -> bool {
    matches!(byte, b'/' | b'%' | ..b' ')
}

#[inline(always)]
fn encode_name(name: &[u8], version: Version, out: &mut Vec<u8>) {
    if !scan::any(name, |word| {
        word.mask_equal(b'/') | word.mask_equal(b'%') | mask_special_bytes(word)
    }) {
        return out.extend_from_slice(name);
    }
    encode_escaped(name, version, out);
}

#[cold]
fn encode_escaped(name: &[u8], version: Version, out: &mut Vec<u8>) {
    let hex = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
    for segment in to_text(name).as_bytes().split_inclusive(|&byte| is_reserved(byte)) {
        match *segment {
            [ref text @ .., byte] if is_reserved(byte) => {
                version.escape(text, out);
                out.extend_from_slice(&[b'%', hex(byte >> 4), hex(byte & 15)]);
            }
            _ => _ = version.escape(segment, out),
        }
    }
}

#[inline(always)]
fn decode_name(text: &[u8]) -> Name<'_> {
    if !scan::any(text, |word| word.mask_equal(b'%')) {
        return text.into();
    }
    decode_escaped(text).into()
}

#[cold]
fn decode_escaped(mut text: &[u8]) -> Vec<u8> {
    let nibble = |digit: u8| char::from(digit).to_digit(16).map(|nibble| nibble as u8);
    let mut name = Vec::with_capacity(text.len());
    while let [first, rest @ ..] = text {
        let decoded = match *text {
            [b'%', high, low, ..] => {
                nibble(high).zip(nibble(low)).map(|(high, low)| high << 4 | low)
            }
            _ => None,
        };
        let decoded = decoded.filter(|&byte| is_reserved(byte));
        name.push(decoded.unwrap_or(*first));
        text = if decoded.is_some() { &rest[2..] } else { rest };
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_destination_parses_to_same_address() {
        let keys = ["k", "a.b", "a/b", "100%", "%2F", "%20", "é:\\", "line\r\nbreak\0"];
        for (exchange, key) in
            ["", "amq.topic", "x/%"].iter().flat_map(|exchange| keys.map(|key| (exchange, key)))
        {
            let (exchange, key) = (exchange.as_bytes(), key.as_bytes());
            for version in Version::ALL {
                let mut text = Vec::new();
                write_destination(Parts { exchange, key, ..Parts::default() }, version, &mut text);
                assert!(text.iter().all(|&byte| byte >= b' '));
                let mut text = Cow::from(text);
                version.unescape(&mut text).unwrap();
                assert_eq!(Destination::parse(&text).unwrap().address(), (exchange, key));
            }
        }
    }
}
