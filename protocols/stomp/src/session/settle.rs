//! The ACK and NACK frames.

use trivium_broker::{DeliveryTags, Outcome};

use super::subscription::{AckMode, split_message_id};
use super::{Session, transaction};
use crate::error::{Result, error};
use crate::frame::{Frame, Version, build_header_error, to_text};

impl Session {
    #[inline]
    pub(super) fn on_ack(&mut self, frame: &Frame<'_>) -> Result<()> {
        self.settle(frame, Outcome::Ack)
    }

    pub(super) fn on_nack(&mut self, frame: &Frame<'_>) -> Result<()> {
        let requeues = frame.get_flag("requeue")?.unwrap_or(true);
        self.settle(frame, if requeues { Outcome::Requeue } else { Outcome::Reject })
    }

    #[inline]
    fn settle(&mut self, frame: &Frame<'_>, outcome: Outcome) -> Result<()> {
        let header = if self.version == Version::V1_2 { "id" } else { "message-id" };
        let message_id = frame.get_required(header, "Missing header")?;
        let (name, tag) = split_message_id(message_id, &self.name).ok_or_else(|| {
            build_header_error(
                header.as_bytes(),
                message_id,
                "that of a MESSAGE on this connection",
            )
        })?;
        let transaction = frame.header("transaction");
        let subscription = self
            .subscriptions
            .find_by_name(name)
            .filter(|subscription| !subscription.is_newer_than(tag));
        let Some(subscription) = subscription else {
            // Client handlers often finish after UNSUBSCRIBE has requeued their messages. That is
            // an error only if the frame has a receipt or is in a transaction.
            return match frame.receipt().or(transaction) {
                None => Ok(()),
                Some(_) => Err(error!(
                    "Subscription not found",
                    "The subscription of message '{}' has ended\n",
                    to_text(message_id)
                )),
            };
        };
        let tags = match subscription.ack {
            AckMode::Client => DeliveryTags::UpToInSubscription(tag),
            AckMode::Auto | AckMode::ClientIndividual => DeliveryTags::One(tag),
        };
        if let Some(id) = transaction {
            let transaction = transaction::find_transaction(&mut self.transactions, id)?;
            self.client.settle_in_transaction(
                &mut transaction.operations,
                self.channel,
                tags,
                outcome,
            )?;
            transaction.settled.push((subscription.id, tags));
            transaction.defer_receipt(&self.client, frame)?;
        } else {
            self.client.settle(self.channel, tags, outcome)?;
            self.queue_receipt_after_flush(frame);
        }
        Ok(())
    }
}
