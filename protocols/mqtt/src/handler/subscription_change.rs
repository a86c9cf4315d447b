//! Adds or removes one subscription: its record, and its binding or its membership in a group.

use trivium_broker::{CommitToken, Result};

use crate::attachment::Attachment;
use crate::registry::Registry;
use crate::session::Session;
use crate::topic::Filter;
use crate::wire::{MqttError, ReasonCode, SubscriptionOptions};
use crate::{queues, shared_subscriptions};

pub(super) struct SubscriptionChanger<'a> {
    pub registry: &'a Registry,
    pub session: &'a mut Session,
    pub attachment: &'a mut Attachment,
    /// The commit token that the acknowledgement waits for.
    pub commit_token: &'a mut CommitToken,
}

impl SubscriptionChanger<'_> {
    /// `old` has the options of the subscription that this one replaces.
    pub async fn subscribe(
        &mut self,
        filter: Filter<'_>,
        options: SubscriptionOptions,
        old: Option<SubscriptionOptions>,
    ) -> ReasonCode {
        if old.is_none() && !self.session.subscriptions.has_capacity_for(filter) {
            return ReasonCode::QUOTA_EXCEEDED;
        }
        let routed = match self.session.check_subscribe(&mut self.attachment.client, filter) {
            Ok(()) if filter.is_shared() => self.join_shared(filter, options, old.is_none()).await,
            Ok(()) => self.bind(filter, options, old).await,
            Err(error) => Err(error),
        };
        if let Err(error) = routed {
            return MqttError::from(error).reason;
        }
        self.session.subscriptions.insert(filter, options);
        self.defer_output_until(self.session.save_subscription(&self.registry.store, filter));
        ReasonCode(options.qos as u8)
    }

    pub async fn unsubscribe(&mut self, filter: Filter<'_>) -> ReasonCode {
        let Some(options) = self.session.subscriptions.get(filter) else {
            return ReasonCode::NO_SUBSCRIPTION_EXISTED;
        };
        let broker = &self.registry.broker;
        if filter.is_shared() {
            self.attachment.stop_shared(filter).await;
            shared_subscriptions::leave_group(broker, &self.session.name, filter).await;
        } else if let Err(error) = self
            .attachment
            .client
            .unbind(filter.to_binding(options.qos).for_queue(&self.session.queue_name()))
            .await
        {
            return MqttError::from(error).reason;
        }
        self.session.subscriptions.remove(filter);
        self.defer_output_until(self.session.delete_subscription(&self.registry.store, filter));
        ReasonCode::SUCCESS
    }

    /// Adds the new binding before removing the old one, so that no message is missed.
    async fn bind(
        &mut self,
        filter: Filter<'_>,
        options: SubscriptionOptions,
        old: Option<SubscriptionOptions>,
    ) -> Result<()> {
        let queue = self.session.queue_name();
        if !self.session.has_queue {
            let options =
                queues::build_session_options(self.session.is_stored, &self.registry.settings);
            self.attachment.client.declare_queue(&queue, options).await?;
            self.attachment.consume_session_queue(self.session).await?;
            self.session.has_queue = true;
            self.session.save_connected(&self.registry.store);
        }
        let binding = filter.to_binding(options.qos);
        self.attachment.client.bind(binding.for_queue(&queue)).await?;
        if let Some(old) = old.map(|old| filter.to_binding(old.qos)).filter(|old| *old != binding) {
            self.attachment.client.unbind(old.for_queue(&queue)).await?;
        }
        Ok(())
    }

    async fn join_shared(
        &mut self,
        filter: Filter<'_>,
        options: SubscriptionOptions,
        is_new: bool,
    ) -> Result<()> {
        let (broker, name) = (&self.registry.broker, &self.session.name);
        if is_new {
            shared_subscriptions::join_group(broker, name, filter).await?;
        }
        let consumed = self.attachment.consume_shared(filter, options).await;
        if is_new && consumed.is_err() {
            shared_subscriptions::leave_group(broker, name, filter).await;
        }
        consumed.map(|commit_token| self.defer_output_until(commit_token))
    }

    fn defer_output_until(&mut self, commit_token: CommitToken) {
        *self.commit_token = self.commit_token.merge(commit_token);
    }
}
