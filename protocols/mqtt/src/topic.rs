//! Topic names and filters, and their corresponding routing keys and bindings.
//!
//! A topic is converted to a key by swapping `/` and `.`, which is lossless and its own inverse.

use trivium_broker::adapter::KeyPattern;
use trivium_broker::exchange::BEST_EFFORT;
use trivium_broker::exchange::topic::{LITERAL_WORDS, SKIP_SYSTEM_KEYS};
use trivium_broker::{ArrayBuf, Bind, TableBuf, Target, Value};

use crate::wire::{MqttError, QoS, ReasonCode};

/// The exchange that all MQTT traffic goes through.
pub const EXCHANGE: &str = trivium_broker::adapter::MQTT_EXCHANGE;

pub const INVALID_NAME: MqttError = MqttError::new(
    ReasonCode::TOPIC_NAME_INVALID,
    "the topic is empty, has a wildcard or is not UTF-8",
);

pub const SHARE_PREFIX: &str = "$share/";

/// The prefix of the routing key for `$delayed/SECONDS/topic`.
pub const DELAYED_PREFIX: &[u8] = b"$delayed.";

/// Parses the part of a key after [`DELAYED_PREFIX`] into the delay in milliseconds and the target
/// key.
pub fn split_delay(rest: &[u8]) -> Option<(u64, &[u8])> {
    let (seconds, key) = rest.split_at(rest.iter().position(|byte| !byte.is_ascii_digit())?);
    let seconds: u64 = str::from_utf8(seconds).ok()?.parse().ok()?;
    Some((seconds.saturating_mul(1000), key.strip_prefix(b".").filter(|key| !key.is_empty())?))
}

/// Whether messages can be published to `topic`. The result is the same for a topic and its routing
/// key.
pub fn is_valid_name(topic: &[u8]) -> bool {
    (1..=u16::MAX.into()).contains(&topic.len())
        && crate::wire::is_utf8_without(topic, |byte| (byte == 0) | (byte == b'+') | (byte == b'#'))
}

/// Converts a topic to its routing key, or a routing key to its topic.
pub fn swap_separators(name: &[u8]) -> impl Iterator<Item = u8> {
    // `/` and `.` differ only in their lowest bit.
    name.iter().map(|&byte| byte ^ u8::from(byte | 1 == b'/'))
}

/// Converts between topics and routing keys. It caches the last name, since consecutive messages
/// often share one.
#[derive(Default)]
pub struct TopicTranslator {
    /// The last name, and then its translation.
    buffer: Vec<u8>,
}

impl TopicTranslator {
    /// Returns `None` unless `name` [is valid](is_valid_name).
    #[inline]
    pub fn translate(&mut self, name: &[u8]) -> Option<&[u8]> {
        if name.is_empty() || self.buffer[..self.buffer.len() / 2] != *name {
            return self.translate_uncached(name);
        }
        self.buffer.get(name.len()..)
    }

    #[inline(never)]
    fn translate_uncached(&mut self, name: &[u8]) -> Option<&[u8]> {
        if !is_valid_name(name) {
            return None;
        }
        self.buffer.clear();
        self.buffer.reserve(2 * name.len());
        self.buffer.extend_from_slice(name);
        self.buffer.extend(swap_separators(name));
        self.buffer.get(name.len()..)
    }
}

/// A valid topic filter, perhaps that of a shared subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter<'a>(&'a str);

impl<'a> Filter<'a> {
    pub fn parse(text: &'a str) -> Result<Self, MqttError> {
        let filter = Self(text);
        if let Some(share) = filter.share() {
            let group = share.split_once('/').map_or("", |(group, _)| group);
            if !is_valid_name(group.as_bytes()) {
                return Err(MqttError::malformed(
                    "a shared subscription lacks a group or a filter",
                ));
            }
        }
        let mut levels = filter.pattern().rsplit('/').enumerate();
        let is_valid = |(from_end, level): (usize, &str)| {
            level == "+" || (level == "#" && from_end == 0) || !level.contains(['+', '#'])
        };
        if filter.pattern().is_empty() || !levels.all(is_valid) {
            return Err(MqttError::malformed("a topic filter is empty or misplaces a wildcard"));
        }
        Ok(filter)
    }

    /// Wraps `text`, which must already have been validated.
    pub fn new_unchecked(text: &'a str) -> Self {
        Self(text)
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }

    /// The `group/filter` that names a shared subscription.
    pub fn share(self) -> Option<&'a str> {
        self.0.strip_prefix(SHARE_PREFIX)
    }

    pub fn is_shared(self) -> bool {
        self.share().is_some()
    }

    pub fn matches(self, topic: &[u8]) -> bool {
        if self.skips_system_topics() && topic.starts_with(b"$") {
            return false;
        }
        let mut levels = topic.split(|&byte| byte == b'/');
        for expected in self.pattern().split('/') {
            match (expected, levels.next()) {
                ("#", _) => return true,
                (_, Some(level)) if expected == "+" || expected.as_bytes() == level => {}
                _ => return false,
            }
        }
        levels.next().is_none()
    }

    /// The binding that routes this filter's messages to a subscriber at `qos`.
    pub fn to_binding(self, qos: QoS) -> Binding {
        let mut arguments = TableBuf::default();
        if qos == QoS::AtMostOnce {
            arguments.push(BEST_EFFORT, true);
        }
        if self.skips_system_topics() {
            arguments.push(SKIP_SYSTEM_KEYS, true);
        }
        let stars = || (0..).zip(self.pattern().split('/')).filter(|(_, level)| *level == "*");
        if stars().next().is_some() {
            let indexes: ArrayBuf = stars().map(|(index, _)| Value::Int(index)).collect();
            arguments.push(LITERAL_WORDS, &indexes);
        }
        Binding { key: String::from_utf8_lossy(&self.to_key()).into(), arguments }
    }

    /// The key of the filter's binding.
    pub fn to_key(self) -> Vec<u8> {
        swap_separators(self.pattern().as_bytes())
            .map(|byte| if byte == b'+' { b'*' } else { byte })
            .collect()
    }

    /// Calls `callback` with the pattern of the keys that this filter matches.
    pub fn with_keys<T>(self, callback: impl FnOnce(&KeyPattern<'_>) -> T) -> T {
        let key: Vec<_> = swap_separators(self.pattern().as_bytes()).collect();
        let words = key.split(|&byte| byte == b'.').filter(|word| word != b"#");
        callback(&KeyPattern {
            words: words.map(|word| (word != b"+").then_some(word)).collect(),
            is_open_ended: key.ends_with(b"#"),
            skips_system_keys: self.skips_system_topics(),
        })
    }

    /// The part that topics are matched against.
    fn pattern(self) -> &'a str {
        self.share().and_then(|share| share.split_once('/')).map_or(self.0, |(_, pattern)| pattern)
    }

    fn skips_system_topics(self) -> bool {
        self.pattern().starts_with(['+', '#'])
    }
}

/// A filter as a binding on the topic exchange.
#[derive(PartialEq, Eq)]
pub struct Binding {
    key: String,
    arguments: TableBuf,
}

impl Binding {
    pub fn for_queue<'a>(&'a self, queue: &'a str) -> Bind<'a> {
        let (key, arguments) = (&self.key, self.arguments.as_table());
        Bind { source: EXCHANGE, target: Target::Queue(queue), key, arguments }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slashes_and_dots_change() {
        let all: Vec<u8> = (0..=u8::MAX).collect();
        let changed: Vec<_> =
            all.iter().copied().zip(swap_separators(&all)).filter(|(a, b)| a != b).collect();
        assert_eq!(changed, [(b'.', b'/'), (b'/', b'.')]);
    }

    #[test]
    fn invalid_name_is_not_cached() {
        let mut translator = TopicTranslator::default();
        assert_eq!(translator.translate(b""), None);
        assert_eq!(translator.translate(b"v1.0/temp"), Some(&b"v1/0.temp"[..]));
        for name in [&b"a/+"[..], b"a/+", b"#", b"a\0", b"\xff", b""] {
            assert_eq!(translator.translate(name), None, "{name:?}");
        }
    }

    #[test]
    fn wildcard_must_be_entire_level() {
        for text in ["#", "+", "/", "a/#", "+/+/#", "a//b", "$share", "$share/g/#", "$share/g//"] {
            assert!(Filter::parse(text).is_ok(), "{text}");
        }
        for text in ["", "#/a", "a#", "a/+b", "$share/g", "$share/g/", "$share//a", "$share/+/a"] {
            assert!(Filter::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn filters_match_specification_examples() {
        for (filter, topic, expected) in [
            ("sport/#", "sport", true),
            ("sport/+", "sport", false),
            ("sport/+", "sport/", true),
            ("+/+", "/finance", true),
            ("+", "/finance", false),
            ("#", "$SYS/a", false),
            ("$SYS/#", "$SYS/a", true),
            ("$share/g/+/a", "$SYS/a", false),
            ("$share/g/é/*", "é/*", true),
            ("é/*", "é/x", false),
        ] {
            assert_eq!(Filter(filter).matches(topic.as_bytes()), expected, "{filter} {topic}");
        }
    }
}
