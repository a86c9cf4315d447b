//! The state that attaches a session to its current connection.

use std::collections::VecDeque;

use trivium_broker::{Ack, ChannelId, Client, CommitToken, Result, Subscribe, SubscriptionId};

use crate::aliases::{InboundAliases, OutboundAliases};
use crate::handler::SubscriptionChanges;
use crate::limits::{DELIVERIES_IN_FLIGHT_MAX, TOPIC_ALIASES_MAX};
use crate::session::Session;
use crate::shared_subscriptions;
use crate::topic::Filter;
use crate::wire::properties::{RECEIVE_MAXIMUM, TOPIC_ALIAS_MAXIMUM};
use crate::wire::{Properties, QoS, SubscriptionOptions, Version};

/// A session's broker client and per-connection state. The session owns it, so that a takeover can
/// drop it immediately, even if the old connection is blocked writing to an unreachable device.
pub struct Attachment {
    pub client: Client,
    pub channel: ChannelId,
    /// How many deliveries at QoS 1 and 2 may be incomplete.
    pub deliveries_in_flight_max: u16,
    pub outbound_aliases_max: u16,
    /// The consumer of the session's own queue.
    pub consumer: Option<SubscriptionId>,
    pub optional_state: Option<Box<OptionalState>>,
    /// Present while a SUBSCRIBE or an UNSUBSCRIBE is being handled. No delivery is sent before its
    /// acknowledgement.
    pub subscription_changes: Option<Box<SubscriptionChanges>>,
}

/// The state that most connections never allocate.
#[derive(Default)]
pub struct OptionalState {
    pub inbound_aliases: InboundAliases,
    pub outbound_aliases: OutboundAliases,
    /// The packet identifiers of publishes that matched no subscription, until they are
    /// acknowledged.
    pub unmatched_packet_ids: VecDeque<u16>,
    pub memberships: Vec<Membership>,
}

/// The consumer of a shared subscription's queue.
pub struct Membership {
    pub consumer: SubscriptionId,
    pub filter: Box<str>,
    pub options: SubscriptionOptions,
}

impl Attachment {
    /// Creates an attachment with the limits that the CONNECT `properties` request.
    pub fn new(mut client: Client, properties: Properties<'_>) -> Self {
        let get_capped =
            |id, max: u16| properties.get_number(id).map(|requested| max.min(requested as u16));
        let deliveries_in_flight_max = get_capped(RECEIVE_MAXIMUM, DELIVERIES_IN_FLIGHT_MAX)
            .unwrap_or(DELIVERIES_IN_FLIGHT_MAX);
        let outbound_aliases_max = get_capped(TOPIC_ALIAS_MAXIMUM, TOPIC_ALIASES_MAX).unwrap_or(0);
        let channel = client.open_channel();
        client.set_channel_prefetch(channel, deliveries_in_flight_max.into());
        Self {
            client,
            channel,
            deliveries_in_flight_max,
            outbound_aliases_max,
            consumer: None,
            optional_state: None,
            subscription_changes: None,
        }
    }

    /// Starts consuming from the session's own queue.
    pub async fn consume_session_queue(&mut self, session: &Session) -> Result<()> {
        let options = Subscribe { ack: Ack::IfReliable, ..Subscribe::default() };
        self.consumer =
            Some(self.client.subscribe(self.channel, &session.queue_name(), options).await?);
        Ok(())
    }

    /// Starts consuming for a shared subscription that the session is a member of, or updates its
    /// `options`.
    pub async fn consume_shared(
        &mut self,
        filter: Filter<'_>,
        options: SubscriptionOptions,
    ) -> Result<CommitToken> {
        let (queue, commit_token) =
            shared_subscriptions::declare_group(&mut self.client, filter).await?;
        let ack = if options.qos == QoS::AtMostOnce { Ack::Auto } else { Ack::IfReliable };
        let consumer = self
            .client
            .subscribe(self.channel, &queue, Subscribe { ack, ..Subscribe::default() })
            .await?;
        self.stop_shared(filter).await;
        let membership = Membership { consumer, filter: filter.as_str().into(), options };
        self.optional_state.get_or_insert_default().memberships.push(membership);
        Ok(commit_token)
    }

    /// Stops consuming for a shared subscription. Existing deliveries can still be acknowledged.
    pub async fn stop_shared(&mut self, filter: Filter<'_>) {
        let Some(optional_state) = &mut self.optional_state else { return };
        let memberships = &mut optional_state.memberships;
        if let Some(index) =
            memberships.iter().position(|member| *member.filter == *filter.as_str())
        {
            self.client.unsubscribe(memberships.remove(index).consumer).wait().await;
        }
    }

    /// Records that the publish with `id` matched no subscription, which only version 5 reports.
    #[inline]
    pub fn record_unmatched(&mut self, id: u16, version: Version) {
        if version == Version::V5 {
            self.optional_state.get_or_insert_default().unmatched_packet_ids.push_back(id);
        }
    }

    /// The options of the shared subscription that `consumer` serves.
    pub fn get_shared_options(&self, consumer: SubscriptionId) -> Option<SubscriptionOptions> {
        let memberships = &self.optional_state.as_ref()?.memberships;
        memberships.iter().find(|member| member.consumer == consumer).map(|member| member.options)
    }
}
