//! The part of a handler's work that may wait for the cluster. The session stays locked until it is done,
//! and the handler's output is sent after it.

use std::pin::pin;

use trivium_broker::CommitToken;

use super::exactly_once::ExactlyOnceChanges;
use super::retain::RetainedBatch;
use super::subscription_change::SubscriptionChanger;
use crate::attachment::Attachment;
use crate::registry::Registry;
use crate::session::Session;
use crate::wire::{MqttError, Version};

/// The steps, in the order that they run.
pub struct Continuation {
    pub(super) retained_batch: Option<Box<RetainedBatch>>,
    pub(super) exactly_once_changes: Option<Box<ExactlyOnceChanges>>,
    /// The attachment has subscription changes to apply.
    pub(super) changes_subscriptions: bool,
}

impl Continuation {
    /// Runs the steps, and extends `commit_token` by what the handler's output must wait for.
    pub async fn run(
        self,
        registry: &Registry,
        (session, attachment): (&mut Session, &mut Attachment),
        version: Version,
        commit_token: &mut CommitToken,
    ) -> Result<(), MqttError> {
        let mut result = Ok(());
        if let Some(mut batch) = self.retained_batch {
            batch.wait().await;
            result = batch.publish(session, attachment, version, commit_token);
        }
        let client = &mut attachment.client;
        if let Some(changes) = self.exactly_once_changes {
            let saved_token = changes.commit(session, client, registry).await?;
            *commit_token = commit_token.merge(saved_token);
        }
        client.flush_incrementally();
        if self.changes_subscriptions
            && result.is_ok()
            && let Some(mut changes) = attachment.subscription_changes.take()
        {
            let mut changer = SubscriptionChanger { registry, session, attachment, commit_token };
            // No sync can begin during an atomic write, so one must not span a long list of filters.
            while changes.has_unapplied() {
                registry.broker.run_atomically(pin!(changes.apply_next(&mut changer))).await;
                if !changer.attachment.client.may_continue() {
                    break;
                }
            }
            attachment.subscription_changes = Some(changes);
        }
        result
    }
}
