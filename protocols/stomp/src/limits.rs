//! STOMP's own limits. `docs/limits.md` lists them for users.

/// The maximum size of the headers, and of the body, of a frame before login. A JWT fits as
/// `passcode`.
pub const CONNECT_BYTES_MAX: usize = 16 << 10;

/// The maximum size of the command and headers after login: about what a message's properties can
/// hold.
pub const HEAD_BYTES_MAX: usize = 128 << 10;

/// The maximum open transactions of one connection. Clients use one, or one per thread.
pub const TRANSACTIONS_MAX: usize = 1024;

/// The maximum size of a receipt id in a transaction, which keeps it until it ends.
pub const DEFERRED_RECEIPT_BYTES_MAX: usize = 1 << 10;

/// The shortest heart-beat interval, as in RabbitMQ. A client that asks for less gets this.
pub const HEARTBEAT_MS_MIN: u32 = 1000;
