//! Topic aliases, which last as long as their connection.

use foldhash::HashMap;

use crate::limits::TOPIC_ALIASES_MAX;
use crate::wire::{MqttError, ReasonCode};

/// The aliases that a client has set.
#[derive(Default)]
pub struct InboundAliases(HashMap<u16, Box<[u8]>>);

impl InboundAliases {
    /// Returns the topic of a PUBLISH with `alias`. A non-empty `topic` is stored under the alias;
    /// an empty one is replaced by the stored topic.
    pub fn resolve<'a>(&'a mut self, alias: u16, topic: &'a [u8]) -> Result<&'a [u8], MqttError> {
        if !(1..=TOPIC_ALIASES_MAX).contains(&alias) {
            return Err(MqttError::new(
                ReasonCode::TOPIC_ALIAS_INVALID,
                "the topic alias is out of range",
            ));
        }
        if !topic.is_empty() {
            self.0.insert(alias, topic.into());
        }
        self.0
            .get(&alias)
            .map(|topic| &**topic)
            .ok_or(MqttError::protocol("the topic alias is not set"))
    }
}

/// The aliases that the broker has set. The first topics sent get one each, and aliases are never
/// reassigned.
#[derive(Default)]
pub struct OutboundAliases(HashMap<Box<[u8]>, u16>);

#[derive(Clone, Copy)]
pub enum Alias {
    /// The client knows the alias, so the topic can be omitted.
    Known(u16),
    /// The alias is unused. Call [`OutboundAliases::assign`] if the packet is sent.
    New(u16),
}

impl OutboundAliases {
    /// Returns the alias of `topic`, or a new one if fewer than `max` are assigned.
    pub fn find(&self, topic: &[u8], max: u16) -> Option<Alias> {
        let next = self.0.len() as u16 + 1;
        let known = self.0.get(topic).copied().map(Alias::Known);
        known.or((next <= max).then_some(Alias::New(next)))
    }

    pub fn assign(&mut self, alias: u16, topic: &[u8]) {
        self.0.insert(topic.into(), alias);
    }
}
