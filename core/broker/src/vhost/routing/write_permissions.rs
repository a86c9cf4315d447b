//! Applies write patterns to a message at every exchange that it would reach.

use std::sync::Arc;

use super::{RouteBuffer, RouteReason, RouteScope};
use crate::auth::allowed::{AllowedAddresses, KeyMatch};
use crate::auth::permissions::Permission::Write;
use crate::auth::permissions::{RequiredKeys, VhostPermissions};
use crate::auth::principal::AuthContext;
use crate::model::error::Result;
use crate::model::message::dead_letter::is_dead_letter;
use crate::model::message::table::Value;
use crate::model::message::{Message, Parts};
use crate::model::mqtt_names::{MQTT_EXCHANGE, is_mqtt_queue};
use crate::vhost::Vhost;
use crate::vhost::authors::Author;
use crate::vhost::exchanges::Exchange;

/// The annotation that holds a delayed message's publisher, whose write patterns are checked again
/// when the message is due, since its route may have changed.
const PUBLISHER: &str = "publisher";

/// Properties of the route of a message that passed the write patterns.
pub(crate) struct CheckedRoute {
    /// The route depends only on the message's address.
    is_by_key: bool,
    /// An exchange on the route delays the message.
    is_delayed: bool,
}

impl VhostPermissions {
    /// Checks each key of a published message, at its exchange and at all downstream exchanges, and
    /// sets `cache` to addresses that need no check. Returns a copy to publish instead, if it must
    /// be [checked again](may_release).
    pub fn check_publish(
        &self,
        vhost: &Vhost,
        auth_context: &AuthContext<'_>,
        message: &Message,
        cache: &mut AllowedAddresses,
    ) -> Result<Option<Message>> {
        let Parts { exchange, key, .. } = message.parts();
        let mut key_match = KeyMatch::ANY_KEY;
        for key in message.get_routing_keys() {
            let found_match = self.find_key_match(auth_context, Write, exchange, key);
            key_match = found_match.ok_or_else(|| {
                auth_context.build_key_error(Write, exchange, RequiredKeys::One(key))
            })?;
        }
        let mut is_cacheable = !message.has_extra_keys();
        if self.has_key_patterns(Write, Some(exchange)) {
            let exchange = vhost.find_exchange(&String::from_utf8_lossy(exchange))?;
            let route = self.check_downstream(vhost, auth_context, &exchange, message)?;
            if route.is_delayed {
                let record = auth_context.to_record();
                let publisher = Some(Value::Table(record.as_table()));
                return Ok(Some(message.with_annotation(PUBLISHER, publisher)));
            }
            is_cacheable &= route.is_by_key;
            key_match = KeyMatch::WHOLE_KEY;
        }
        if is_cacheable {
            cache.set(exchange, key, key_match);
        }
        Ok(None)
    }

    /// Checks the keys of `message` at each exchange that it would reach after `first`: through
    /// bindings, alternate exchanges, delays, and dead-letter exchanges that keep its keys.
    pub fn check_downstream(
        &self,
        vhost: &Vhost,
        auth_context: &AuthContext<'_>,
        first: &Arc<Exchange>,
        message: &Message,
    ) -> Result<CheckedRoute> {
        let mut route = CheckedRoute { is_by_key: true, is_delayed: false };
        // Only dead-letter exchanges follow the first, and a cycle among them ends here.
        let (mut reached, mut index) = (vec![first.clone()], 0);
        while let Some(exchange) = reached.get(index).cloned() {
            index += 1;
            for next in self.check_route(vhost, auth_context, &exchange, message, &mut route)? {
                if reached.iter().all(|other| other.id != next.id) {
                    self.check_passing_keys(auth_context, &next.name, message)?;
                    reached.push(next);
                }
            }
        }
        Ok(route)
    }

    /// Checks one routing of `message`. Returns the dead-letter exchanges that may get its keys.
    fn check_route(
        &self,
        vhost: &Vhost,
        auth_context: &AuthContext<'_>,
        exchange: &Arc<Exchange>,
        message: &Message,
        route: &mut CheckedRoute,
    ) -> Result<Vec<Arc<Exchange>>> {
        let mut dead_letter_exchanges = Vec::new();
        for route_reason in [RouteReason::DryRun, RouteReason::DryRunAfterDelay] {
            let mut buffer = RouteBuffer { route_reason, ..RouteBuffer::default() };
            route.is_by_key &= vhost.route(exchange, message, &mut buffer) == RouteScope::Key;
            let later_steps = buffer.steps.iter().filter(|step| step.exchange != exchange.id);
            for later_exchange in
                later_steps.filter_map(|step| vhost.find_exchange_by_id(step.exchange))
            {
                self.check_passing_keys(auth_context, &later_exchange.name, message)?;
            }
            for queue in buffer
                .destinations
                .iter()
                .filter_map(|destination| vhost.find_queue_by_id(destination.target))
            {
                if *exchange.name != *MQTT_EXCHANGE && is_mqtt_queue(&queue.name) {
                    self.check_passing_keys(auth_context, MQTT_EXCHANGE, message)?;
                }
                let config = queue.config();
                if let (Some(name), None) = (&config.dead_letter_exchange, &config.dead_letter_key)
                {
                    dead_letter_exchanges.extend(vhost.find_exchange(name).ok());
                }
            }
            if buffer.steps.iter().all(|step| step.delay_until.is_none()) {
                break;
            }
            route.is_delayed = true;
        }
        Ok(dead_letter_exchanges)
    }

    /// Checks the keys of `message` at an `exchange` that the user has not named.
    fn check_passing_keys(
        &self,
        auth_context: &AuthContext<'_>,
        exchange: &str,
        message: &Message,
    ) -> Result<()> {
        let exchange = exchange.as_bytes();
        let is_denied = |key: &&[u8]| {
            self.find_indirect_key_match(auth_context, Write, exchange, key).is_none()
        };
        match message.get_routing_keys().find(is_denied) {
            Some(key) => Err(auth_context.build_key_error(Write, exchange, RequiredKeys::One(key))),
            None => Ok(()),
        }
    }
}

/// Whether the publisher's write patterns allow the route that a delayed `message` would take
/// now. A dead letter is exempt, since its key may not be the publisher's.
pub(crate) fn may_release(vhost: &Vhost, exchange: &Arc<Exchange>, message: &Message) -> bool {
    let record = message.parts().annotations.get(PUBLISHER).and_then(Value::as_table);
    let Some(record) = record.filter(|_| !is_dead_letter(message)) else { return true };
    Author::from_record(record, vhost)
        .is_none_or(|author| author.may_route(vhost, exchange, message))
}
