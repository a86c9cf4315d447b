//! Protocols' addresses, sessions and retained messages.

use pollster::FutureExt;

use super::Admin;
use crate::auth::permissions::{Permission, Resource};
use crate::auth::user::Tag;
use crate::context::protocol_handler::{Address, Session};
use crate::model::clock::Timestamp;
use crate::model::error::{Result, broker_error};
use crate::model::message::Message;
use crate::model::protocol::Protocol;

/// How many bytes of retained messages a list reads at once.
const LISTED_BYTES_PER_READ: usize = 1 << 20;

impl Admin {
    /// Returns the exchange and the key that an MQTT topic or a STOMP destination maps to.
    pub fn locate(&self, protocol: Protocol, address: &str) -> Result<Address> {
        self.broker.context().protocol_handlers.get(protocol)?.parse_address(address)
    }

    /// Lists the vhost and the client id of each session in `vhost`, or in all vhosts, in
    /// unspecified order.
    pub fn session_ids(
        &self,
        protocol: Protocol,
        vhost: Option<&str>,
    ) -> Result<Vec<(String, String)>> {
        let (handler, mut session_ids) =
            (self.broker.context().protocol_handlers.get(protocol)?, Vec::new());
        for vhost in self.select_vhosts(vhost)? {
            let ids = handler.list_session_ids(&vhost.name)?.into_iter();
            session_ids.extend(ids.map(|client_id| (vhost.name.to_string(), client_id)));
        }
        Ok(session_ids)
    }

    /// Returns the session of `client_id`.
    pub fn session(&self, protocol: Protocol, vhost: &str, client_id: &str) -> Result<Session> {
        let vhost = self.find_vhost(vhost)?;
        let session = self
            .broker
            .context()
            .protocol_handlers
            .get(protocol)?
            .find_session(&vhost.name, client_id)?;
        session.ok_or_else(|| vhost.build_not_found_error("session", client_id))
    }

    /// Ends a session with its messages and its connection, if the user may delete its queue and close
    /// that connection. Only the connection's node knows its user, so on the other nodes of a cluster
    /// this fails with `NotFound` unless the user is an administrator.
    pub fn delete_session(&self, protocol: Protocol, vhost: &str, client_id: &str) -> Result<()> {
        let session = self.session(protocol, vhost, client_id)?;
        self.client(vhost)?
            .check_resource(Permission::Configure, Resource::Queue(&session.queue))?;
        if session.is_connected && !self.user.has(Tag::Administrator) {
            let mut connections = self.broker.admin().connections(Some(vhost))?;
            connections.retain(|connection| {
                connection.protocol().0 == protocol && connection.client_id() == Some(client_id)
            });
            if connections.is_empty() {
                return Err(broker_error!(
                    NotFound,
                    "session '{client_id}' is not connected to this node"
                ));
            }
            connections.iter().try_for_each(|connection| self.check_may_close(connection))?;
        }
        self.broker.context().protocol_handlers.get(protocol)?.end_session(vhost, client_id)
    }

    /// Lists up to `count` retained messages that match `filter` and that the user may read, each
    /// with its address and its expiry time. The order is stable, and starts after the address
    /// `after`. Blocks on disk I/O.
    pub fn retained(
        &self,
        protocol: Protocol,
        vhost: &str,
        filter: &str,
        after: Option<&str>,
        count: usize,
    ) -> Result<Vec<(String, Message, Timestamp)>> {
        let (handler, mut client) =
            (self.broker.context().protocol_handlers.get(protocol)?, self.client(vhost)?);
        let start = after.map(|after| handler.parse_address(after)).transpose()?;
        let start = start.map(|after| [&after.key[..], &[0]].concat()).unwrap_or_default();
        let (vhost, mut found) = (self.find_vhost(vhost)?, Vec::new());
        let mut may_read = |message: &Message| {
            let parts = message.parts();
            client
                .check_resource(
                    Permission::Read,
                    Resource::Exchange(&String::from_utf8_lossy(parts.exchange)),
                )
                .is_ok()
                && client.check_key(Permission::Read, parts.exchange, parts.key).is_ok()
        };
        let mut next_key = Some(start);
        while let Some(start) = next_key.take().filter(|_| found.len() < count) {
            let mut step = None;
            handler.with_key_pattern(filter, &mut |pattern| {
                step = Some(vhost.retained.find_matching(pattern, &start, LISTED_BYTES_PER_READ));
            })?;
            let Some((mut matching, continuation)) = step else { break };
            matching.load(&vhost.retained)?;
            let readable = matching.into_messages().filter(|(message, _)| may_read(message));
            let with_addresses = readable.filter_map(|(message, deadline)| {
                Some((handler.format_address(message.parts().key)?, message, deadline))
            });
            found.extend(with_addresses.take(count - found.len()));
            next_key = continuation;
        }
        Ok(found)
    }

    /// Removes the retained message at an address.
    pub fn delete_retained(&self, protocol: Protocol, vhost: &str, address: &str) -> Result<()> {
        let (Address { exchange, key, .. }, mut client) =
            (self.locate(protocol, address)?, self.client(vhost)?);
        let vhost = self.find_vhost(vhost)?;
        let existed = vhost.retained.contains(&key);
        client.clear_retained(exchange.as_bytes(), &key).block_on()?;
        existed
            .then_some(())
            .ok_or_else(|| vhost.build_not_found_error("retained message", address))
    }
}
