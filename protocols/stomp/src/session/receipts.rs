//! Receipts. Each corresponds to a broker confirm, so receipts are sent in frame order, and only
//! once the frame's effects are durable.

use smallvec::SmallVec;
use trivium_broker::CommitToken;
use trivium_broker::adapter::Output;

use super::Session;
use crate::error::{Error, Result, error};
use crate::frame::{Frame, FrameWriter};

/// A UUID fits without an allocation.
pub type ReceiptId = SmallVec<[u8; 36]>;

/// Confirms arrive in order, so they can all have the same token.
pub const CONFIRM_TOKEN: u64 = 0;

impl Session {
    /// Queues a receipt to be written once `commit_token` is done, if `id` is `Some`.
    pub(super) fn queue_receipt(&mut self, id: Option<&[u8]>, commit_token: CommitToken) {
        if let Some(id) = id {
            self.client.confirm_after(commit_token, self.channel, CONFIRM_TOKEN);
            self.receipts.push_back(Some(ReceiptId::from_slice(id)));
        }
    }

    /// Queues the receipt for `frame`, to be written once all earlier messages and acknowledgements
    /// are durable.
    #[inline]
    pub(super) fn queue_receipt_after_flush(&mut self, frame: &Frame<'_>) {
        if let Some(id) = frame.receipt() {
            let commit_token = self.client.flush_all();
            self.queue_receipt(Some(id), commit_token);
        }
    }

    pub fn has_pending_receipts(&self) -> bool {
        !self.receipts.is_empty()
    }

    /// Writes the receipts that are ready. A rejected message is an error, and discards all later
    /// receipts.
    pub fn write_receipts(&mut self, output: &mut Output) -> Result<()> {
        while self.has_pending_receipts()
            && let Some(confirm) = self.client.next_confirm()
        {
            let Some(id) = self.receipts.pop_front().flatten() else { continue };
            if !confirm.accepted {
                self.receipts.clear();
                return Err(build_queue_full_error().with_header("receipt-id", Some(&id)));
            }
            let mut frame = FrameWriter::begin(b"RECEIPT\n", self.version, output);
            frame.write_header(b"receipt-id", &id);
            frame.finish(b"");
        }
        if !self.has_pending_receipts() {
            self.receipts.shrink_to_fit();
        }
        Ok(())
    }
}

pub fn build_queue_full_error() -> Error {
    error!(
        "Message refused",
        "A queue is full and rejects publishes; others may have the message\n"
    )
}
