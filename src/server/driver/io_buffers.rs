//! The input and output that a connection keeps between polls, and their part of the memory budget.

use std::sync::Arc;

use trivium_broker::adapter::{Charge, MemoryBudget, MemoryPool, Output};

use super::adapter_slot::AdapterSlot;
use super::coalescing::Coalescer;
use crate::server::buffer_pool::{self, COPIED_BYTES_MAX, POOLED_BYTES_MAX};
use crate::server::connections::MonotonicTime;

#[derive(Default)]
pub struct IoBuffers {
    pub input: Vec<u8>,
    pub output: Output,
    /// The length of `output` at which reading stops.
    pub output_bytes_max: usize,
    /// The unread bytes in the socket when it was last inspected without reading.
    pub unread_bytes: u64,
    /// Since when the socket has accepted none of `output`.
    pub write_blocked_since: Option<MonotonicTime>,
    pub alarm_pause: Option<AlarmPause>,
    pub coalescer: Option<Box<Coalescer>>,
    input_charge: Option<Charge>,
    output_charge: Option<Charge>,
}

/// The time for which an alarm has paused a connection.
pub struct AlarmPause {
    pub start: MonotonicTime,
    /// When the driver last tested whether the client is still there.
    pub last_probe: MonotonicTime,
}

impl IoBuffers {
    /// Returns the pooled buffers, and charges `memory` for what remains here and in `adapter`.
    /// Returns whether anything must be kept for the next poll.
    #[inline]
    pub fn release(&mut self, adapter: &mut AdapterSlot, memory: &MemoryBudget) -> bool {
        if self.output.bytes.len() > COPIED_BYTES_MAX {
            self.output.seal_buffer();
        }
        buffer_pool::release(&mut self.output.bytes);
        // Of a larger output, most is a shared body, which its permit accounts for.
        let output_bytes = self.output.len().min(self.output.target_len * 2);
        update_charge(&mut self.output_charge, &memory.output, output_bytes);

        // The contents of an incomplete frame are reserved, unless the connection is paused.
        let (pool, is_paused) = (&memory.buffered_input, adapter.phase().is_paused());
        let mut input_bytes = 0;
        let mut account_buffer = |buffer: &mut Vec<u8>| {
            if buffer.capacity() > 0 && pool.get_free_bytes() < pool.capacity() / 2 {
                buffer_pool::shrink(buffer);
            }
            let reserved_bytes = if is_paused { 0 } else { buffer.len() };
            input_bytes += (buffer.capacity() - reserved_bytes).min(POOLED_BYTES_MAX);
        };
        account_buffer(&mut self.input);
        adapter.for_each_input_buffer(&mut account_buffer);
        update_charge(&mut self.input_charge, pool, input_bytes);
        is_paused
            || input_bytes > 0
            || !self.input.is_empty()
            || !self.output.is_empty()
            || self.coalescer.is_some()
    }
}

#[inline]
fn update_charge(charge: &mut Option<Charge>, pool: &Arc<MemoryPool>, bytes: usize) {
    match charge {
        Some(charge) => charge.resize(bytes),
        None if bytes > 0 => *charge = Some(pool.charge(bytes)),
        None => {}
    }
}
