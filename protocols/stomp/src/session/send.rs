//! The SEND frame.

use trivium_broker::{Parts, Publish};

use super::receipts::{CONFIRM_TOKEN, ReceiptId};
use super::subscription::build_name_from_id;
use super::{Session, queues, transaction};
use crate::destination::{Destination, TEMP_QUEUE};
use crate::error::{Result, error};
use crate::frame::{Frame, to_text};
use crate::properties::MessageBuffers;

/// A queue that a SEND refers to, and that does not exist yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingQueue {
    /// The `/temp-queue` of the `reply-to` header.
    ReplyTo,
    Destination,
}

impl Session {
    /// Publishes the message, unless it returns a queue to declare first. That is the destination only if
    /// `may_declare_destination`.
    #[inline]
    pub(super) fn on_send(
        &mut self,
        frame: &Frame<'_>,
        buffers: &mut MessageBuffers,
        may_declare_destination: bool,
    ) -> Result<Option<MissingQueue>> {
        let (destination, text) = Destination::from_frame(frame)?;
        let reply_queue = match frame.header("reply-to") {
            Some(reply_to) if reply_to.starts_with(TEMP_QUEUE) => {
                match self.subscriptions.find_by_name(&build_name_from_id(reply_to)) {
                    Some(subscription) => Some(subscription.queue.as_bytes()),
                    None => return Ok(Some(MissingQueue::ReplyTo)),
                }
            }
            _ => None,
        };
        buffers.encode_properties(frame, reply_queue)?;
        destination.annotate(text, &mut buffers.annotations);
        let (exchange, key) = destination.address();
        let (properties, annotations) = (&buffers.properties, buffers.annotations.as_table());
        let parts = Parts { exchange, key, properties, annotations, body: frame.body };
        let declares_queue =
            may_declare_destination && matches!(destination, Destination::Queue(_));

        if let Some(id) = frame.header("transaction") {
            if declares_queue && !self.client.has_queue(&to_text(key)) {
                return Ok(Some(MissingQueue::Destination));
            }
            let transaction = transaction::find_transaction(&mut self.transactions, id)?;
            let publish = Publish { parts, ..Publish::default() };
            self.client.publish_in_transaction(
                &mut transaction.operations,
                self.channel,
                publish,
            )?;
            transaction.defer_receipt(&self.client, frame)?;
        } else if !self.publish(parts, declares_queue, frame.receipt())? {
            // The queue nearly always exists, so it is declared only after routing has failed.
            return Ok(Some(MissingQueue::Destination));
        }
        Ok(None)
    }

    /// Declares `first_missing` and any other queue that a SEND needs, and publishes its message.
    pub(super) async fn declare_and_send(
        &mut self,
        frame: &Frame<'_>,
        first_missing: MissingQueue,
    ) -> Result<()> {
        let mut next_missing = Some(first_missing);
        while let Some(missing_queue) = next_missing {
            match missing_queue {
                MissingQueue::ReplyTo => {
                    self.subscribe_to_temp_queue(frame.header("reply-to").unwrap_or_default())
                        .await?
                }
                MissingQueue::Destination => {
                    let (destination, _) = Destination::from_frame(frame)?;
                    self.ensure_queue(destination.address().1, frame).await?
                }
            }
            let may_declare = missing_queue != MissingQueue::Destination;
            next_missing = self.on_send(frame, &mut MessageBuffers::default(), may_declare)?;
        }
        Ok(())
    }

    /// Returns false, and queues no receipt, if the message is `mandatory` and unroutable.
    #[inline]
    fn publish(
        &mut self,
        parts: Parts<'_>,
        mandatory: bool,
        receipt: Option<&[u8]>,
    ) -> Result<bool> {
        let publish = Publish { parts, mandatory, confirm: receipt.map(|_| CONFIRM_TOKEN) };
        let is_done = self.client.publish(self.channel, publish)?.is_none() || !mandatory;
        if let Some(id) = receipt {
            self.receipts.push_back(is_done.then(|| ReceiptId::from_slice(id)));
        }
        Ok(is_done)
    }

    /// Declares the queue `name` unless it exists, with any options and any owner.
    async fn ensure_queue(&mut self, name: &[u8], frame: &Frame<'_>) -> Result<()> {
        let name = to_text(name);
        // The broker strips line breaks from a declared name, so the message would not reach that
        // queue.
        if name.contains(['\n', '\r']) {
            return Err(error!("Invalid destination", "A queue's name cannot have line breaks\n"));
        }
        if !self.client.has_queue(&name)
            && let Err(error) =
                self.client.declare_queue(&name, queues::build_send_queue_options(frame)?).await
            && !self.client.has_queue(&name)
        {
            return Err(error.into());
        }
        Ok(())
    }
}
