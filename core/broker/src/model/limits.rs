//! The limits that apply to every protocol. `docs/limits.md` lists them for users.

/// The default for [`Settings::max_message_bytes`](crate::Settings), as in RabbitMQ.
pub const MESSAGE_BYTES_DEFAULT: usize = 16 << 20;

/// The upper bound for [`Settings::max_message_bytes`](crate::Settings).
pub const MESSAGE_BYTES_MAX: usize = 512 << 20;

/// The maximum size of a message's encoded properties. AMQP sends them in one frame, and this is
/// the most that fits the frame size that the broker offers.
pub const PROPERTIES_BYTES_MAX: usize = (128 << 10) - 20;

/// The maximum length of a queue or exchange name: AMQP's short string, so that every protocol can
/// represent it.
pub const NAME_BYTES_MAX: usize = 255;

/// The maximum length of a routing key or a binding key: MQTT's longest topic.
pub const KEY_BYTES_MAX: usize = u16::MAX as usize;

/// The most words, or topic levels, in a key. Matching can cost the product of two keys' word
/// counts. No AMQP key can have more.
pub const KEY_WORDS_MAX: usize = 256;

/// The most headers in a message. A lookup scans all of them, and typical messages have a few
/// dozen.
pub const HEADERS_MAX: usize = 4096;

/// The maximum nesting depth of tables and arrays. It bounds recursion; typical headers stay under
/// ten.
pub const TABLE_DEPTH_MAX: usize = 64;

/// The maximum size of a transaction, which is buffered in memory and written as one commit group.
pub const TRANSACTION_BYTES_MAX: usize = 1 << 30;

/// The prefetch of a consumer that asks for no limit. Each unacknowledged delivery costs about
/// 100 bytes that cannot be paged out.
pub const UNACKED_MAX: u32 = 1 << 20;

/// The most subscriptions of one connection, counting each unacknowledged `get` as one: ten times
/// what a service needs to consume from 100,000 queues.
pub const SUBSCRIPTIONS_MAX: usize = 1 << 20;

/// The default for [`Settings::bindings_max`](crate::Settings): sixteen each for a million devices.
pub const BINDINGS_MAX: usize = 1 << 24;
