//! The BEGIN, COMMIT and ABORT frames.

use foldhash::HashMap;
use trivium_broker::adapter::Transaction;
use trivium_broker::{Client, CommitToken, DeliveryTags, Outcome, SubscriptionId};

use super::Session;
use super::receipts::{ReceiptId, build_queue_full_error};
use crate::error::{Error, Result, error};
use crate::frame::{Frame, to_text};
use crate::limits::{DEFERRED_RECEIPT_BYTES_MAX, TRANSACTIONS_MAX};

/// A transaction that has begun.
#[derive(Default)]
pub struct OpenTransaction {
    pub operations: Transaction,
    /// The tags that the transaction settles, with their subscriptions. These come from the client,
    /// so an id may be stale when the transaction ends.
    pub settled: Vec<(SubscriptionId, DeliveryTags)>,
    /// The receipts of the transaction's frames, which are sent only after COMMIT.
    receipts: Vec<ReceiptId>,
}

impl OpenTransaction {
    pub fn defer_receipt(&mut self, client: &Client, frame: &Frame<'_>) -> Result<()> {
        let Some(id) = frame.receipt() else { return Ok(()) };
        if id.len() > DEFERRED_RECEIPT_BYTES_MAX {
            return Err(error!(
                "Invalid header",
                "In a transaction, 'receipt' may have at most {DEFERRED_RECEIPT_BYTES_MAX} bytes\n"
            ));
        }
        client.extend_transaction(&mut self.operations, size_of::<ReceiptId>() + id.len())?;
        self.receipts.push(ReceiptId::from_slice(id));
        Ok(())
    }
}

pub fn find_transaction<'a>(
    transactions: &'a mut HashMap<Box<[u8]>, OpenTransaction>,
    id: &[u8],
) -> Result<&'a mut OpenTransaction> {
    transactions.get_mut(id).ok_or_else(|| build_unknown_id_error(id))
}

impl Session {
    pub(super) fn on_begin(&mut self, frame: &Frame<'_>) -> Result<()> {
        let id = get_transaction_id(frame)?;
        if self.transactions.contains_key(id) {
            return Err(error!("Bad transaction", "\"{}\" has begun already\n", to_text(id)));
        }
        if self.transactions.len() == TRANSACTIONS_MAX {
            return Err(error!("Bad transaction", "At most {TRANSACTIONS_MAX} may be open\n"));
        }
        self.transactions.insert(id.into(), OpenTransaction::default());
        self.queue_receipt(frame.receipt(), CommitToken::DONE);
        Ok(())
    }

    pub(super) async fn on_commit(&mut self, frame: &Frame<'_>) -> Result<()> {
        let transaction = self.end_transaction(frame)?;
        let committed = self.client.commit(self.channel, transaction.operations).await;
        if !committed.accepted {
            return Err(build_queue_full_error());
        }
        self.queue_receipt(frame.receipt(), committed.commit_token);
        transaction
            .receipts
            .iter()
            .for_each(|id| self.queue_receipt(Some(id), committed.commit_token));
        Ok(())
    }

    pub(super) fn on_abort(&mut self, frame: &Frame<'_>) -> Result<()> {
        let transaction = self.end_transaction(frame)?;
        self.client.roll_back(self.channel, transaction.operations);
        for (id, tags) in transaction.settled {
            // UNSUBSCRIBE could not requeue the messages that the transaction held.
            if self.subscriptions.get(id).is_none() {
                self.client.settle(self.channel, tags, Outcome::Requeue)?;
            }
        }
        self.queue_receipt(frame.receipt(), CommitToken::DONE);
        Ok(())
    }

    fn end_transaction(&mut self, frame: &Frame<'_>) -> Result<OpenTransaction> {
        let id = get_transaction_id(frame)?;
        self.transactions.remove(id).ok_or_else(|| build_unknown_id_error(id))
    }
}

fn get_transaction_id<'a>(frame: &'a Frame<'_>) -> Result<&'a [u8]> {
    frame.get_required("transaction", "Missing transaction")
}

fn build_unknown_id_error(id: &[u8]) -> Error {
    error!("Bad transaction", "Invalid transaction identifier: \"{}\"\n", to_text(id))
}
