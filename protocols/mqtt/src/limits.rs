//! MQTT's own limits. `docs/limits.md` lists them for users.

/// The largest packet that the protocol can encode: the type byte, four length bytes, and the body.
pub const PACKET_BYTES_MAX: u32 = 5 + (1 << 28) - 1;

/// The maximum CONNECT size, which bounds the memory of an unauthenticated client. It fits a JWT as
/// the password and a will of the maximum size, 64 KiB.
pub const CONNECT_BYTES_MAX: usize = 128 << 10;

/// The maximum unacknowledged deliveries at QoS 1 and 2, unless the client requests fewer. This
/// saturates a fast link; more would only unbalance a shared subscription.
pub const DELIVERIES_IN_FLIGHT_MAX: u16 = 1024;

/// The Receive Maximum sent to version 5 clients, and enforced at QoS 2.
pub const PUBLISHES_IN_FLIGHT_MAX: u16 = 1024;

/// The maximum topic aliases in each direction. Each keeps a topic in memory until the connection
/// closes.
pub const TOPIC_ALIASES_MAX: u16 = 64;

/// The maximum subscriptions of one session.
pub const SUBSCRIPTIONS_MAX: usize = 1 << 16;

/// The maximum shared subscriptions of one session. Each is a queue, and every delivery searches
/// them linearly.
pub const SHARED_SUBSCRIPTIONS_MAX: usize = 1024;

/// The maximum estimated memory of one session's filters.
pub const FILTER_BYTES_MAX: u32 = 32 << 20;

/// The estimated memory per filter level: one byte on the wire becomes a node in the exchange's
/// trie.
pub const FILTER_LEVEL_BYTES: usize = 64;

/// Messages at QoS 0 are dropped while their subscriber is this many bytes behind.
pub const QOS_0_BACKLOG_BYTES_MAX: i64 = 16 << 20;

/// The maximum characters of an operator's close reason that are sent to the client.
pub const REASON_CHARS_MAX: usize = 255;

/// While this much output waits for a sync, a connection is not read and gets no deliveries.
pub const PENDING_OUTPUT_BYTES_MAX: usize = 256 << 10;
