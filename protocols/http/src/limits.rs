//! The limits of the HTTP service. `docs/limits.md` lists them for users.

use std::time::Duration;

/// A request's line and headers. A large JWT takes a quarter of this.
pub const HEAD_BYTES_MAX: usize = 64 << 10;

/// The body of a login request, which needs no authentication.
pub const LOGIN_BYTES_MAX: usize = 32 << 10;

/// The most bytes that an unauthenticated client can make its connection buffer.
pub const REQUEST_BYTES_BEFORE_LOGIN: usize = HEAD_BYTES_MAX + LOGIN_BYTES_MAX;

/// The body of a request that declares or changes one object.
pub const BODY_BYTES_MAX: usize = 1 << 20;

/// A definitions file. 100,000 queues with a binding each take a third of this.
pub const DEFINITIONS_BYTES_MAX: usize = 64 << 20;

/// The timeout for a handshake, a request head, a small body, an idle connection, and a stalled
/// write of a response.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The timeout for uploading a message or a definitions file.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// How long responses in progress may continue after shutdown begins.
pub const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The most handlers that run concurrently; further requests wait. Each uses a thread, and competes
/// with message traffic for a core.
pub const CONCURRENT_REQUESTS_MAX: usize = 16;

/// The items on one page of a list, as in RabbitMQ.
pub const PAGE_ITEMS_MAX: usize = 500;

/// The names in `columns`. Each is compared with each field of each item.
pub const COLUMNS_MAX: usize = 256;

/// The timeout of a list's `name` filter, since a regular expression can be crafted to be slow.
pub const FILTER_TIMEOUT: Duration = Duration::from_secs(2);

/// A `get` or a message listing ends early once its response reaches this size, since the whole
/// response is buffered.
pub const GET_BYTES_MAX: usize = 64 << 20;

/// The timeout of a read-only request to another node that is still reachable.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// The largest response from another node. A message listing fits, unless its last message is very
/// large.
pub const RELAYED_BYTES_MAX: usize = 2 * GET_BYTES_MAX;

/// How long a node keeps a list or a trace cursor that the requesting node has stopped reading. By
/// then that node has timed out its own client.
pub const RELAY_CACHE_TTL: Duration = IDLE_TIMEOUT.saturating_add(Duration::from_secs(10));
