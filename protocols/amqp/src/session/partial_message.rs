//! A published message whose frames did not arrive contiguously.

use trivium_broker::adapter::IncompleteInput;

use super::SessionContext;
use crate::error::{ReplyCode, Result};
use crate::frame::build_frame_error;
use crate::message::ContentHeader;

/// The maximum bytes of incomplete messages on a connection, excluding the one being extended.
const INTERLEAVED_BYTES_MAX: usize = 256 << 20;

pub(super) struct PartialMessage {
    pub method: Vec<u8>,
    /// Empty until the content header has arrived.
    pub header: Vec<u8>,
    pub body: Vec<u8>,
    body_size: usize,
}

/// The sizes of all partial messages of a connection.
#[derive(Clone, Copy, Default)]
pub(super) struct PartialTotals {
    pub received_bytes: usize,
    announced_bytes: usize,
}

impl PartialMessage {
    pub fn new(method: &[u8]) -> Box<Self> {
        Box::new(Self { method: method.into(), header: Vec::new(), body: Vec::new(), body_size: 0 })
    }

    /// Accepts the content `header`, which `buffered_bytes` of input follow. Returns false if the
    /// connection must wait for memory.
    pub fn begin_body(
        &mut self,
        context: &mut SessionContext,
        header: &[u8],
        buffered_bytes: usize,
    ) -> Result<bool> {
        let body_size = ContentHeader::parse(header)?.body_size;
        context.client.check_body_size(body_size)?;
        let body_size = body_size as usize;
        if body_size > buffered_bytes
            && !context.reserve_input(header.len() + body_size, buffered_bytes)?
        {
            return Ok(false);
        }
        (self.header, self.body_size) = (header.into(), body_size);
        context.partial_totals.announced_bytes += header.len() + body_size;
        Ok(true)
    }

    pub fn extend_body(&mut self, context: &mut SessionContext, chunk: &[u8]) -> Result<()> {
        let (len, body_size) = (self.body.len() + chunk.len(), self.body_size);
        if len > body_size {
            return Err(build_frame_error(format_args!(
                "content body of {len} bytes is longer than the body size {body_size} in its header"
            )));
        }
        if context.partial_totals.received_bytes - self.body.len() > INTERLEAVED_BYTES_MAX {
            return Err(ReplyCode::RESOURCE_ERROR.with_reason(format_args!(
                "incomplete messages exceed the limit of {INTERLEAVED_BYTES_MAX} bytes"
            )));
        }
        // Other channels may announce bodies that they never send, so only one allocates ahead.
        if context.partial_totals.received_bytes == 0 && !chunk.is_empty() {
            self.body.reserve_exact(body_size);
        }
        self.body.extend_from_slice(chunk);
        context.partial_totals.received_bytes += chunk.len();
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.body.len() == self.body_size
    }

    /// Stops counting the message, which is complete or abandoned.
    pub fn release(&self, context: &mut SessionContext) {
        context.partial_totals.received_bytes -= self.body.len();
        context.partial_totals.announced_bytes -= self.header.len() + self.body_size;
        if context.partial_totals.announced_bytes == 0 {
            context.client.release_input();
        }
    }
}

impl SessionContext {
    /// Reserves memory for the partial messages and `added_bytes` more. Returns whether the
    /// connection may read on. `buffered_bytes` of input are not processed yet.
    #[inline]
    pub fn reserve_input(&mut self, added_bytes: usize, buffered_bytes: usize) -> Result<bool> {
        let PartialTotals { received_bytes, announced_bytes } = self.partial_totals;
        Ok(self.client.reserve_input(IncompleteInput {
            received_bytes: received_bytes + buffered_bytes,
            total_bytes: announced_bytes + added_bytes,
            is_new_publish: false,
        })?)
    }
}
