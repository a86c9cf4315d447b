//! The queues behind sessions and shared subscriptions.

use std::fmt::Write;

use sha2::{Digest, Sha256};
use trivium_broker::adapter::{MQTT_SESSION_PREFIX, MQTT_SHARE_PREFIX, TRANSIENT_BACKLOG};
use trivium_broker::limits::NAME_BYTES_MAX;
use trivium_broker::{QueueOptions, TableBuf};

use crate::Settings;
use crate::limits::QOS_0_BACKLOG_BYTES_MAX;

/// The name of a session's queue.
pub fn get_session_queue_name(client_id: &str) -> String {
    build_queue_name(MQTT_SESSION_PREFIX, client_id)
}

/// The name of the queue of the shared subscription `group/filter`.
pub fn get_share_queue_name(share: &str) -> String {
    build_queue_name(MQTT_SHARE_PREFIX, share)
}

/// A stored session's queue survives disconnects and restarts. Any other session's queue is deleted
/// with its connection.
pub fn build_session_options(is_stored: bool, settings: &Settings) -> QueueOptions {
    let mut options =
        QueueOptions { durable: is_stored, exclusive: !is_stored, ..build_share_options() };
    if let Some(messages) = settings.session_messages_max {
        options.arguments.push("x-max-length", i64::from(messages));
    }
    if let Some(ttl) = settings.session_message_ttl {
        options.arguments.push("x-message-ttl", ttl.as_millis().try_into().unwrap_or(i64::MAX));
    }
    options
}

/// Every member redeclares a shared subscription's queue, so these options must not change between
/// restarts.
pub fn build_share_options() -> QueueOptions {
    let arguments = TableBuf::default().with(TRANSIENT_BACKLOG, QOS_0_BACKLOG_BYTES_MAX);
    QueueOptions { durable: true, arguments, ..QueueOptions::default() }
}

/// An `owner` that is not valid in a queue name is replaced by its digest. The digest uses a
/// different separator, so no other owner can collide with it.
fn build_queue_name(prefix: &str, owner: &str) -> String {
    if prefix.len() + 1 + owner.len() <= NAME_BYTES_MAX && !owner.contains(['\n', '\r']) {
        return format!("{prefix}-{owner}");
    }
    Sha256::digest(owner).iter().fold(format!("{prefix}#"), |mut name, byte| {
        let _ = write!(name, "{byte:02x}");
        name
    })
}
