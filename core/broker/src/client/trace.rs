//! Reports a client's publishes and deliveries to traces and to the firehose.

use super::Client;
use super::consume::Delivery;
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::context::trace::firehose::FirehoseEvent;
use crate::model::discards::DiscardReason;
use crate::model::ids::ChannelId;
use crate::model::message::Message;
use crate::model::message::firehose::TRACE_EXCHANGE;
use crate::queue::Queue;
use crate::queue::storage::entry::Seq;
use crate::vhost::routing::RoutedMessage;

impl Client {
    /// Whether a trace or the firehose is on.
    #[inline]
    pub(super) fn is_traced(&self) -> bool {
        self.vhost.context.tracer.is_on() || self.vhost.is_tracing()
    }

    /// Gives a new message the id that traces identify it by.
    #[inline]
    pub(super) fn assign_trace_id(&self, message: Message) -> Message {
        let tracer = &self.vhost.context.tracer;
        if tracer.is_on() { tracer.assign_id(&self.vhost.weak_self, message) } else { message }
    }

    pub(super) fn trace_publish(
        &mut self,
        channel: ChannelId,
        RoutedMessage { message, targets, .. }: &RoutedMessage,
    ) {
        let client = Some(&self.outbox.connection_info);
        let published =
            || EventRef { client, targets, ..EventRef::new(EventKind::Published, Some(message)) };
        self.vhost.context.tracer.record(&self.vhost.weak_self, published);
        self.publish_to_firehose(channel, message, FirehoseEvent::Publish { targets });
    }

    #[cold]
    pub(super) fn trace_delivery(
        &mut self,
        channel: ChannelId,
        (queue, seq): (&Queue, Seq),
        message: &Message,
        redelivered: bool,
    ) {
        let (client, location) = (Some(&self.outbox.connection_info), Some((queue, seq)));
        let delivered =
            || EventRef { client, location, ..EventRef::new(EventKind::Delivered, Some(message)) };
        self.vhost.context.tracer.record(&self.vhost.weak_self, delivered);
        self.publish_to_firehose(
            channel,
            message,
            FirehoseEvent::Delivery { queue: &queue.name, redelivered },
        );
    }

    /// Counts and traces a delivery that the adapter has had to discard.
    #[cold]
    pub fn count_discard(&self, delivery: &Delivery, reason: DiscardReason) {
        self.vhost.context.discards.add(reason, 1);
        let queue = &*self.subscriptions[delivery.subscription.index()].queue;
        self.vhost.context.tracer.record(&self.vhost.weak_self, || EventRef {
            client: Some(&self.outbox.connection_info),
            location: Some((queue, Seq(delivery.sequence))),
            ..EventRef::discarded(Some(&delivery.message), reason)
        });
    }

    fn publish_to_firehose(
        &mut self,
        channel: ChannelId,
        message: &Message,
        event: FirehoseEvent<'_>,
    ) {
        if self.vhost.is_tracing()
            && let Some(copy) = event.build_copy(
                message,
                &self.vhost,
                &self.outbox.connection_info,
                self.get_channel_number(channel),
            )
            && let Ok(exchange) = self.vhost.find_exchange(TRACE_EXCHANGE)
        {
            let vhost = self.vhost.clone();
            // An unroutable copy is not counted as a discard.
            let _ = self.pending_mut().batch.route_and_add(&vhost, &exchange, copy);
        }
    }
}
