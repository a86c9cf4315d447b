//! Authorization for sessions, and the handling of permission changes.

use trivium_broker::{Client, Permission, Result, User};

use super::Session;
use crate::shared_subscriptions;
use crate::store::SessionStore;
use crate::topic::{EXCHANGE, Filter};
use crate::wire::SubscriptionOptions;

impl Session {
    /// Checks, before any state changes, that `client` may end or resume this session. A different
    /// user needs the permissions to create its queue and all its subscriptions.
    pub fn check_takeover(&self, client: &mut Client, clean_start: bool) -> Result<()> {
        client.check_vhost()?;
        let is_owner = self.is_owned_by(client.user());
        if !is_owner {
            client.check_queue(Permission::Configure, &self.queue_name())?;
            self.check_read_access(client)?;
        }
        if !is_owner || (self.is_stored && self.has_queue && !clean_start) {
            client.check_queue(Permission::Read, &self.queue_name())?;
        }
        Ok(())
    }

    /// Checks that `client` has read permission for every subscription.
    pub fn check_read_access(&self, client: &mut Client) -> Result<()> {
        self.subscriptions.iter().try_for_each(|(filter, _)| check_filter(client, filter))
    }

    /// Checks every permission that a new subscription needs, so that a rejected one has no side
    /// effects.
    pub fn check_subscribe(&self, client: &mut Client, filter: Filter<'_>) -> Result<()> {
        if !filter.is_shared() {
            check_subscription_queue(client, &self.queue_name())?;
        }
        check_filter(client, filter)
    }

    /// Removes the subscriptions that `client`, which resumes the session, is no longer permitted.
    pub async fn remove_forbidden_subscriptions(
        &mut self,
        client: &mut Client,
        store: &SessionStore,
    ) {
        let broker = store.broker();
        let subscriptions = self.subscriptions.iter();
        let forbidden: Vec<(String, SubscriptionOptions)> = subscriptions
            .filter(|&(filter, _)| check_filter(client, filter).is_err())
            .map(|(filter, options)| (filter.as_str().into(), options))
            .collect();
        self.filters_deliveries |= !forbidden.is_empty() || !self.is_owned_by(client.user());
        for (text, options) in &forbidden {
            let (filter, vhost) = (Filter::new_unchecked(text), self.name.vhost());
            let client_id = self.name.client_id();
            tracing::warn!(client_id, filter = text, "ending a forbidden MQTT subscription");
            if filter.is_shared() {
                shared_subscriptions::leave_group(broker, &self.name, filter).await;
            } else if let Some(mut client) = crate::connect_as_broker(broker, vhost) {
                let (binding, queue) = (filter.to_binding(options.qos), self.queue_name());
                crate::log_cleanup_error(client.unbind(binding.for_queue(&queue)).await);
            }
            self.subscriptions.remove(filter);
            self.delete_subscription(store, filter);
        }
    }

    fn is_owned_by(&self, user: &User) -> bool {
        self.user.as_ref().is_none_or(|owner| owner.name() == user.name())
    }
}

/// Checks all permissions, since `queue` is declared, bound and consumed from.
fn check_subscription_queue(client: &mut Client, queue: &str) -> Result<()> {
    Permission::ALL.into_iter().try_for_each(|permission| client.check_queue(permission, queue))
}

fn check_filter(client: &mut Client, filter: Filter<'_>) -> Result<()> {
    if filter.is_shared() {
        check_subscription_queue(client, &shared_subscriptions::get_queue_name(filter))?;
    }
    client.check_topic(Permission::Read, EXCHANGE, &filter.to_key())
}
