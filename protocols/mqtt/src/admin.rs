//! MQTT's topics and sessions, for the Admin API.

use std::sync::Weak;

use pollster::FutureExt;
use trivium_broker::adapter::{BoxFuture, KeyPattern, ProtocolHandler};
use trivium_broker::{Address, Error, Result, Session};

use crate::registry::{Registry, SessionEntry};
use crate::session::{self, NEVER_EXPIRES, Name};
use crate::topic::{self, DELAYED_PREFIX, EXCHANGE, Filter};

pub struct MqttHandler(pub Weak<Registry>);

impl ProtocolHandler for MqttHandler {
    fn parse_address(&self, address: &str) -> Result<Address> {
        let key = Vec::from_iter(topic::swap_separators(address.as_bytes()));
        let split = match key.strip_prefix(DELAYED_PREFIX) {
            Some(rest) => topic::split_delay(rest).map(|(delay_ms, key)| (Some(delay_ms), key)),
            None => Some((None, &key[..])),
        };
        let (delay_ms, key) = split
            .filter(|_| topic::is_valid_name(&key))
            .ok_or_else(|| build_invalid_error("topic", address))?;
        Ok(Address { exchange: EXCHANGE.into(), key: key.into(), delay_ms })
    }

    fn format_address(&self, key: &[u8]) -> Option<String> {
        String::from_utf8(topic::swap_separators(key).collect())
            .ok()
            .filter(|_| topic::is_valid_name(key))
    }

    /// In an operator's filter, `#` also matches `$` topics.
    fn with_key_pattern(
        &self,
        filter: &str,
        callback: &mut dyn FnMut(&KeyPattern<'_>),
    ) -> Result<()> {
        let filter = Filter::parse(filter).map_err(|_| build_invalid_error("filter", filter))?;
        filter.with_keys(|keys| callback(&KeyPattern { skips_system_keys: false, ..keys.clone() }));
        Ok(())
    }

    fn list_session_ids(&self, vhost: &str) -> Result<Vec<String>> {
        Ok(self.list_session_names(vhost)?.iter().map(|name| name.client_id().into()).collect())
    }

    fn get_session_queue_name(&self, client_id: &str) -> Option<String> {
        Some(crate::queues::get_session_queue_name(client_id))
    }

    fn find_session(&self, vhost: &str, client_id: &str) -> Result<Option<Session>> {
        let Some(registry) = self.0.upgrade() else { return Ok(None) };
        let name = Name::new(vhost, client_id);
        if let Some(entry) = registry.find_entry(&name) {
            let entry = entry.lock_blocking();
            return Ok(Some(describe_session(&entry.session, entry.is_connected())));
        }
        let found = registry.store.find_session(&name).block_on()?;
        let entry = SessionEntry::from_records(&name, &found.values, &registry.broker);
        Ok((!found.values.is_empty()).then(|| describe_session(&entry.session, found.is_owned())))
    }

    fn end_session(&self, vhost: &str, client_id: &str) -> Result<()> {
        let Some(registry) = self.0.upgrade() else { return Ok(()) };
        registry.end_session(&Name::new(vhost, client_id)).block_on()
    }

    fn remove_vhost(&self, vhost: &str) {
        if let Some(registry) = self.0.upgrade() {
            let discard_all = |names: Vec<Name>| {
                names.iter().for_each(|name| {
                    crate::log_cleanup_error(registry.discard_session(name).block_on())
                })
            };
            crate::log_cleanup_error(self.list_session_names(vhost).map(discard_all));
        }
    }

    fn evict(&self, client: Name, unless_owned: bool) -> BoxFuture<()> {
        let registry = self.0.upgrade();
        Box::pin(async move {
            if let Some(registry) = registry {
                registry.evict(&client, unless_owned).await;
            }
        })
    }

    fn run_due_tasks(&self, client: Name) -> BoxFuture<()> {
        let registry = self.0.upgrade();
        Box::pin(async move {
            if let Some(registry) = registry {
                registry.run_due_tasks(&client).await;
            }
        })
    }
}

impl MqttHandler {
    fn list_session_names(&self, vhost: &str) -> Result<Vec<Name>> {
        let Some(registry) = self.0.upgrade() else { return Ok(Vec::new()) };
        registry.store.list_sessions(vhost, || registry.list_names()).block_on()
    }
}

fn describe_session(session: &session::Session, is_connected: bool) -> Session {
    let subscriptions = session.subscriptions.iter();
    Session {
        is_connected,
        queue: session.queue_name(),
        expiry_s: Some(session.expiry_s).filter(|&seconds| seconds != NEVER_EXPIRES),
        subscriptions: subscriptions
            .map(|(filter, options)| (filter.as_str().into(), options.qos as u8))
            .collect(),
    }
}

fn build_invalid_error(kind: &str, text: &str) -> Error {
    Error::PreconditionFailed(format!("'{text}' is not an MQTT {kind}").into())
}
