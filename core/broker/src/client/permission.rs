//! Permission checks for a client's user. Every operation is checked here.

use std::sync::Arc;

use super::publish::PendingWork;
use super::{Client, ClientEvent};
use crate::auth::permissions::{CachedPermissions, Permission, RequiredKeys, Resource};
use crate::auth::principal::AuthContext;
use crate::auth::user::Tag;
use crate::context::outbox::Signal;
use crate::model::error::{Error, Result, broker_error};
use crate::model::ids::{ChannelId, SubscriptionId};
use crate::model::message::Message;
use crate::model::message::table::TableBuf;
use crate::model::mqtt_names::is_mqtt_session_queue;
use crate::model::protocol::Protocol;

/// Checks for adapters that must know before they act, or whether they still may.
impl Client {
    /// Checks that the vhost still exists.
    pub fn check_vhost(&self) -> Result<()> {
        self.vhost.check_not_deleted()
    }

    /// Checks `permission` for the queue named `queue`, whether it exists or not.
    pub fn check_queue(&mut self, permission: Permission, queue: &str) -> Result<()> {
        self.check_resource(permission, Resource::Queue(queue))
    }

    /// Checks that the user may publish with a routing key, or read by a binding key.
    pub fn check_topic(
        &mut self,
        permission: Permission,
        exchange: &str,
        key: &[u8],
    ) -> Result<()> {
        self.check_resource(permission, Resource::Exchange(exchange))?;
        crate::model::message::check_key("topic", key)?;
        self.check_key(permission, exchange.as_bytes(), key)
    }

    /// Continues with a newer `token` for the same user, whose scopes and expiry then apply.
    pub fn renew_token(&mut self, token: &[u8]) -> Result<()> {
        self.flush();
        self.user().renew_token(token, &self.vhost.context.settings.access.tokens)?;
        self.request_access_review();
        Ok(())
    }
}

impl Client {
    #[inline]
    pub(crate) fn check_resource(
        &mut self,
        permission: Permission,
        resource: Resource<'_>,
    ) -> Result<()> {
        if self.permissions.allows_any_name(permission) {
            return Ok(());
        }
        self.with_auth_context(|permissions, auth_context| {
            permissions.check(auth_context, permission, resource)
        })
    }

    /// Checks a routing key that is published, or a binding key that is read.
    #[inline]
    pub(crate) fn check_key(
        &mut self,
        permission: Permission,
        exchange: &[u8],
        key: &[u8],
    ) -> Result<()> {
        self.check_keys(permission, exchange, RequiredKeys::One(key))
    }

    #[inline]
    pub(crate) fn check_keys(
        &mut self,
        permission: Permission,
        exchange: &[u8],
        keys: RequiredKeys<'_>,
    ) -> Result<()> {
        if self.permissions.allows_any_key(permission) {
            return Ok(());
        }
        self.with_auth_context(|permissions, auth_context| {
            permissions.check_keys(auth_context, permission, exchange, keys)
        })
    }

    /// Checks the keys of a published message. The result is cached until the next flush.
    #[inline(never)]
    pub(super) fn check_message_keys(&mut self, message: &mut Message) -> Result<()> {
        let cache = &mut self.pending.get_or_insert_with(PendingWork::take_spare).allowed_addresses;
        if !message.has_extra_keys() && cache.contains(message) {
            return Ok(());
        }
        let (auth_context, parts) =
            (self.vhost.get_client_auth_context(&self.outbox.connection_info), message.parts());
        let build_error = || {
            auth_context.build_key_error(
                Permission::Write,
                parts.exchange,
                RequiredKeys::One(parts.key),
            )
        };
        let vhost_permissions =
            self.permissions.get_current(&auth_context).ok_or_else(build_error)?;
        if let Some(annotated) =
            vhost_permissions.check_publish(&self.vhost, &auth_context, message, cache)?
        {
            *message = annotated;
        }
        Ok(())
    }

    /// Checks that no exchange has a write pattern that may deny the user a key.
    pub(crate) fn check_no_write_patterns(&mut self) -> Result<()> {
        self.with_auth_context(|permissions, auth_context| {
            match permissions.get_current(auth_context) {
                Some(vhost_permissions)
                    if !vhost_permissions.has_key_patterns(Permission::Write, None) =>
                {
                    Ok(())
                }
                _ => {
                    Err(auth_context
                        .build_access_error(Permission::Write, format_args!("all topics")))
                }
            }
        })
    }

    /// Whether the user may see `message`, which is in `queue`.
    pub(crate) fn may_receive(&mut self, queue: &str, message: &Message) -> bool {
        self.permissions.allows_any_message()
            || self.with_auth_context(|permissions, auth_context| {
                permissions.get_current(auth_context).is_some_and(|vhost_permissions| {
                    vhost_permissions.allows_message_in(auth_context, queue, message)
                })
            })
    }

    /// Whether the user may see messages with `key` that pass `exchange`.
    pub(crate) fn may_receive_key(&mut self, exchange: &[u8], key: &[u8]) -> bool {
        self.with_auth_context(|permissions, auth_context| {
            permissions.get_current(auth_context).is_some_and(|vhost_permissions| {
                vhost_permissions.allows_address(auth_context, exchange, [key])
            })
        })
    }

    /// The record that a definition keeps of its author.
    /// `None` for an operator: the broker itself, or an administrator through the Admin API.
    pub(super) fn get_author_record(&self) -> Option<TableBuf> {
        let connection_info = &self.outbox.connection_info;
        let is_operator = connection_info.user.is_broker()
            || (connection_info.protocol == Protocol::Http
                && connection_info.user.has(Tag::Administrator));
        (!is_operator).then(|| self.vhost.get_client_auth_context(connection_info).to_record())
    }

    /// Whether the client speaks MQTT and `queue` is a session's, which no other client consumes.
    pub(super) fn is_own_session_queue(&self, queue: &str) -> bool {
        self.outbox.connection_info.protocol == Protocol::Mqtt && is_mqtt_session_queue(queue)
    }

    #[inline(never)]
    fn with_auth_context<T>(
        &mut self,
        check: impl FnOnce(&mut CachedPermissions, &AuthContext<'_>) -> T,
    ) -> T {
        check(
            &mut self.permissions,
            &self.vhost.get_client_auth_context(&self.outbox.connection_info),
        )
    }

    /// Registers the client as a connection of its user and its vhost, within their limits.
    pub(crate) fn register(&mut self) -> Result<()> {
        let user = self.user();
        if let Some(reason) = user.get_revocation_reason() {
            return Err(broker_error!(NotAllowed, "{reason}"));
        }
        self.vhost.context.memory.check_new_connection()?;
        user.add_connection()?;
        let connection_key =
            self.vhost.add_connection(&self.outbox).inspect_err(|_| user.remove_connection())?;
        self.connection_key = Some(connection_key);
        self.schedule_credential_expiry();
        // A permission change from before the registration could not notify this client.
        if self.permissions.is_invalidated() || self.user().get_revocation_reason().is_some() {
            self.request_access_review();
        }
        Ok(())
    }

    pub(super) fn unregister(&mut self) {
        if self.connection_key.is_some() {
            self.user().cancel_expiry(self.id(), &self.vhost.context.timers);
            self.user().remove_connection();
        }
        self.vhost.connections.remove(&self.outbox, self.connection_key);
    }

    /// Revokes what the user may no longer do, one event per call.
    pub(super) fn review_access(&mut self) -> Option<ClientEvent> {
        if let Some(reason) = self.user().get_revocation_reason() {
            return Some(ClientEvent::Closed(reason.into()));
        }
        match CachedPermissions::new(&self.vhost.name, self.user()) {
            Ok(permissions) => self.permissions = permissions,
            Err(error) => return Some(ClientEvent::Closed(error.to_string().into())),
        }
        if let Some((subscription, channel, error)) = self.find_forbidden_subscription() {
            self.unsubscribe(subscription);
            self.request_access_review();
            return Some(ClientEvent::Forbidden(channel, error));
        }
        self.subscriptions
            .iter_mut()
            .for_each(|(_, subscription)| subscription.is_filtered_by_queue = false);
        self.filter_inbox();
        self.schedule_credential_expiry();
        // Deliveries have been waiting for this review.
        self.wake();
        Some(ClientEvent::AccessChanged)
    }

    fn find_forbidden_subscription(&mut self) -> Option<(SubscriptionId, ChannelId, Error)> {
        let subscribed = self
            .subscriptions
            .iter()
            .filter(|(_, subscription)| subscription.consumer_id.is_some());
        let subscribed: Vec<_> = subscribed
            .map(|(index, subscription)| {
                (SubscriptionId(index as u32), subscription.channel, subscription.queue.clone())
            })
            .filter(|(id, channel, _)| {
                self.channels[channel.0 as usize].reply_subscription() != Some(*id)
            })
            .collect();
        subscribed.into_iter().find_map(|(id, channel, queue)| {
            Some((id, channel, self.check_queue(Permission::Read, &queue.name).err()?))
        })
    }

    fn request_access_review(&self) {
        self.outbox.post_signal(Signal::ReviewAccess).wake_by_ref();
    }

    fn schedule_credential_expiry(&self) {
        let outbox = Arc::downgrade(&self.outbox);
        self.user().schedule_expiry(self.id(), &self.vhost.context.timers, move || {
            if let Some(outbox) = outbox.upgrade() {
                outbox.post_signal(Signal::ReviewAccess).wake_by_ref();
            }
        });
    }
}
