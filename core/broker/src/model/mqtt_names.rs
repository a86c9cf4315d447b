//! The names of the queues behind MQTT's sessions and shared subscriptions.
//!
//! Their consumers see each routing key as a topic of [`MQTT_EXCHANGE`], however the message was
//! routed. Permissions and delivery guarantees depend on that, so the core recognises them.

/// The exchange that MQTT clients publish and subscribe to.
pub const MQTT_EXCHANGE: &str = "amq.topic";

/// The prefix of a session's queue name. `-` and the client id follow, or `#` and its digest.
pub const MQTT_SESSION_PREFIX: &str = "mqtt-subscription";

/// The prefix of a shared subscription's queue name. `-` and the group and filter follow, or `#`
/// and their digest.
pub const MQTT_SHARE_PREFIX: &str = "mqtt-share";

/// Whether `name` is the queue of an MQTT session or shared subscription.
pub fn is_mqtt_queue(name: &str) -> bool {
    is_mqtt_session_queue(name) || has_prefix(name, MQTT_SHARE_PREFIX)
}

pub(crate) fn is_mqtt_session_queue(name: &str) -> bool {
    has_prefix(name, MQTT_SESSION_PREFIX)
}

fn has_prefix(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|suffix| suffix.starts_with(['-', '#']))
}
