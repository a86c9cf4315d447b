//! A broker's settings.

use std::sync::Arc;
use std::time::Duration;

use crate::auth::AccessSettings;
use crate::exchange;
use crate::exchange::ExchangeType;
use crate::model::clock::Clock;
use crate::model::limits;

/// A broker's configuration. The defaults suit production.
#[derive(Clone)]
pub struct Settings {
    /// The node's name, as operators see it.
    pub node_name: String,
    /// The largest message body, at most [`limits::MESSAGE_BYTES_MAX`]. It is lowered to an eighth
    /// of the memory limit.
    pub max_message_bytes: usize,
    /// How many bindings a vhost may have.
    pub bindings_max: usize,
    /// How much memory all queues together use for their messages, capped at a quarter of the
    /// memory limit. Further messages are paged to disk.
    pub cache_bytes: u64,
    /// How many entries of a long queue go to disk as one page. Memory keeps about 150 bytes for a
    /// page, and reading one should take about a millisecond.
    pub page_entries: usize,
    /// Publishers are blocked while the process uses more memory than this. `None` is 60% of the
    /// memory of the machine, or of its cgroup.
    pub memory_limit_bytes: Option<u64>,
    /// Called once a second, for the allocator to return free memory to the system. An idle
    /// allocator never does so itself, and a memory alarm would stay on.
    pub release_memory: fn(),
    /// Publishers are blocked while less disk space than this is free. `None` is 256 MiB, or an
    /// eighth of a smaller disk.
    pub disk_free_limit_bytes: Option<u64>,
    /// How long a consumer may keep a delivery unacknowledged, unless its queue sets a timeout.
    pub consumer_timeout: Option<Duration>,
    /// The sites, other than this machine's, whose pages may log in as `guest` through a browser
    /// on this machine. Each is an origin, such as `https://example.com:8443`.
    pub allowed_origins: Vec<String>,
    /// The authentication settings.
    pub access: AccessSettings,
    /// The exchange types that clients can declare.
    pub exchange_types: Vec<Arc<dyn ExchangeType>>,
    /// The sizes of the store's files.
    pub store: trivium_store::Options,
    /// The source of time.
    pub clock: Clock,
}

impl Default for Settings {
    fn default() -> Self {
        let host_name = sysinfo::System::host_name().unwrap_or("localhost".into());
        Self {
            node_name: format!("trivium@{}", host_name.split('.').next().unwrap_or_default()),
            max_message_bytes: limits::MESSAGE_BYTES_DEFAULT,
            bindings_max: limits::BINDINGS_MAX,
            cache_bytes: 128 << 20,
            page_entries: 4096,
            memory_limit_bytes: None,
            release_memory: || (),
            disk_free_limit_bytes: None,
            consumer_timeout: None,
            allowed_origins: Vec::new(),
            access: AccessSettings::default(),
            exchange_types: exchange::standard_types(),
            store: trivium_store::Options::default(),
            clock: Clock::System,
        }
    }
}
