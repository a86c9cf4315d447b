//! The identifiers of definitions, clients, channels and subscriptions.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

/// Identifies a queue, an exchange, a binding or a client. No id is reused while the log can still
/// refer to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Id(pub u64);

impl Id {
    /// A client's id is this bit, its node's incarnation, and a counter in the lower bits.
    pub(crate) const CLIENT: u64 = 1 << 63;
    pub(crate) const INCARNATION_SHIFT: u32 = 40;

    /// The incarnation of the node that a client is connected to.
    pub fn incarnation(self) -> Incarnation {
        Incarnation(((self.0 & !Self::CLIENT) >> Self::INCARNATION_SHIFT) as u32)
    }
}

/// One period in which a node serves clients. It ends when the node stops or has no quorum for too
/// long, and the node's transient queues end with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Incarnation(pub u32);

/// Identifies one of a client's channels. An id is reused after its channel is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) u32);

impl ChannelId {
    /// The channel id of every remote consumer.
    pub(crate) const REMOTE_CONSUMER: Self = Self(u32::MAX);
}

/// Identifies one of a client's subscriptions. An id is reused after its subscription has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriptionId(pub(crate) u32);

impl SubscriptionId {
    /// The subscription id of every remote consumer, each of which has its own outbox.
    pub(crate) const REMOTE_CONSUMER: Self = Self(0);

    /// A small number, for an adapter to index its own list with.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// `prefix` followed by 128 random bits, for a queue, a consumer or a session.
pub fn generate_unique_name(prefix: &str) -> String {
    let mut bits = [0; 16];
    getrandom::fill(&mut bits).expect("the system has a source of random numbers");
    prefix.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(bits)
}

/// The name of the vhost that a new broker has.
pub const DEFAULT_VHOST: &str = "/";
