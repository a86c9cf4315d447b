//! Applies read patterns to messages, regardless of their source.

use super::allowed::{AllowedAddresses, KeyMatch};
use super::permissions::Permission::Read;
use super::permissions::VhostPermissions;
use super::principal::AuthContext;
use crate::model::message::dead_letter::{get_death_addresses, is_dead_letter};
use crate::model::message::firehose::{TRACE_EXCHANGE, get_reported_address, get_reported_headers};
use crate::model::message::table::Table;
use crate::model::message::{Message, Parts};
use crate::model::mqtt_names::{MQTT_EXCHANGE, is_mqtt_queue};

impl VhostPermissions {
    /// Whether the user may receive `message`, given all of its addresses: its own, those before it
    /// was dead-lettered, and that of the original of a firehose copy.
    #[inline]
    pub fn allows_message(&self, auth_context: &AuthContext<'_>, message: &Message) -> bool {
        let exchange = message.parts().exchange;
        self.allows_message_via(auth_context, exchange, message)
            && (message.has_single_address() || self.allows_history(auth_context, message))
    }

    /// [`VhostPermissions::allows_message`] for a message in `queue`. An MQTT queue presents each
    /// key as a topic.
    #[inline]
    pub fn allows_message_in(
        &self,
        auth_context: &AuthContext<'_>,
        queue: &str,
        message: &Message,
    ) -> bool {
        let mqtt_exchange = MQTT_EXCHANGE.as_bytes();
        self.allows_message(auth_context, message)
            && (message.parts().exchange == mqtt_exchange
                || !is_mqtt_queue(queue)
                || self.allows_message_via(auth_context, mqtt_exchange, message))
    }

    /// [`VhostPermissions::allows_message_in`] for a series of messages in one queue, which share `cache`.
    #[inline]
    pub fn allows_next_message_in(
        &self,
        auth_context: &AuthContext<'_>,
        queue: &str,
        message: &Message,
        cache: &mut AllowedAddresses,
    ) -> bool {
        if !message.has_single_address() {
            return self.allows_message_in(auth_context, queue, message);
        }
        cache.contains(message) || {
            let Parts { exchange, key, .. } = message.parts();
            let mqtt_exchange = MQTT_EXCHANGE.as_bytes();
            let mut key_match = self.find_read_match(auth_context, exchange, key);
            if exchange != mqtt_exchange && is_mqtt_queue(queue) {
                let topic_match = self.find_read_match(auth_context, mqtt_exchange, key);
                key_match = key_match.zip(topic_match).map(|(a, b)| a.intersect(b));
            }
            let Some(key_match) = key_match else { return false };
            cache.set(exchange, key, key_match);
            true
        }
    }

    /// Returns readable addresses that a binding to `exchange` with `key` is likely to match.
    pub fn get_readable_addresses(
        &self,
        auth_context: &AuthContext<'_>,
        exchange: &[u8],
        key: &[u8],
    ) -> AllowedAddresses {
        let mut addresses = AllowedAddresses::default();
        if let Some(key_match) = self.find_read_match(auth_context, exchange, key) {
            let literal_len = memchr::memchr2(b'*', b'#', key).unwrap_or(key.len());
            addresses.set_with_shared_len(exchange, key, key_match, literal_len);
        }
        addresses
    }

    /// Whether the user may read `message` when it is routed through `exchange`.
    #[inline]
    pub fn allows_message_via(
        &self,
        auth_context: &AuthContext<'_>,
        exchange: &[u8],
        message: &Message,
    ) -> bool {
        self.allows_address(auth_context, exchange, message.get_routing_keys())
    }

    fn allows_history(&self, auth_context: &AuthContext<'_>, message: &Message) -> bool {
        let mut is_firehose_copy = message.parts().exchange == TRACE_EXCHANGE.as_bytes();
        let headers = if is_dead_letter(message) { message.headers() } else { Table::default() };
        for (exchange, keys) in get_death_addresses(headers) {
            is_firehose_copy |= exchange == TRACE_EXCHANGE.as_bytes();
            if !self.allows_address(auth_context, exchange, keys.chain(message.iter_bcc_keys())) {
                return false;
            }
        }
        !is_firehose_copy || self.allows_original(auth_context, message)
    }

    /// Whether the user may receive the message that a firehose `copy` reports.
    fn allows_original(&self, auth_context: &AuthContext<'_>, copy: &Message) -> bool {
        let mut deaths = get_death_addresses(get_reported_headers(copy).unwrap_or_default());
        deaths.all(|(exchange, keys)| self.allows_address(auth_context, exchange, keys))
            && get_reported_address(copy)
                .is_none_or(|(exchange, keys)| self.allows_address(auth_context, exchange, keys))
    }

    /// One readable key is enough, since the publisher has addressed the message to each.
    #[inline]
    pub fn allows_address<'k>(
        &self,
        auth_context: &AuthContext<'_>,
        exchange: &[u8],
        keys: impl IntoIterator<Item = &'k [u8]>,
    ) -> bool {
        exchange.is_empty()
            || keys
                .into_iter()
                .any(|key| self.find_read_match(auth_context, exchange, key).is_some())
    }

    /// The keys of the default exchange are queue names, which the queue's read permission covers.
    fn find_read_match(
        &self,
        auth_context: &AuthContext<'_>,
        exchange: &[u8],
        key: &[u8],
    ) -> Option<KeyMatch<'_>> {
        if exchange.is_empty() {
            return Some(KeyMatch::ANY_KEY);
        }
        self.find_indirect_key_match(auth_context, Read, exchange, key)
    }
}
