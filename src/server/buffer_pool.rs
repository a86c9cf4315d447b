//! A per-thread buffer pool. An idle connection owns no buffers, and acquires them only while it
//! has bytes to transfer.

use std::cell::RefCell;

/// The size of a pooled buffer, which holds the largest read.
pub const BUFFER_BYTES: usize = 512 << 10;

/// A remainder up to this size is copied out, so that a slow client does not keep a pooled buffer.
/// A larger one stays, or a large frame would be copied again with each read.
pub const COPIED_BYTES_MAX: usize = 32 << 10;

/// A buffer that a large message has grown beyond this size is not returned to the pool.
pub const POOLED_BYTES_MAX: usize = 4 << 20;

/// One poll needs an input and an output buffer, and TLS and WebSocket need one each for their
/// payload.
const POOL_SIZE_MAX: usize = 4;

thread_local! {
    static SPARE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Replaces `buffer` with a full-sized one that has the same contents.
pub fn acquire(buffer: &mut Vec<u8>) {
    if buffer.capacity() < BUFFER_BYTES {
        let mut spare = SPARE_BUFFERS
            .with_borrow_mut(Vec::pop)
            .unwrap_or_else(|| Vec::with_capacity(BUFFER_BYTES));
        spare.extend_from_slice(buffer);
        *buffer = spare;
    }
}

/// Returns the allocation of `buffer` to the pool, unless more than `COPIED_BYTES_MAX` bytes remain
/// in it. One that a large message has grown is freed once it is mostly empty.
pub fn release(buffer: &mut Vec<u8>) {
    let is_oversized = buffer.capacity() > POOLED_BYTES_MAX && buffer.len() < BUFFER_BYTES;
    if buffer.len() <= COPIED_BYTES_MAX || is_oversized {
        shrink(buffer);
    }
}

/// Returns the allocation of `buffer` to the pool, unless its contents alone would fill a buffer.
pub fn shrink(buffer: &mut Vec<u8>) {
    if buffer.capacity() >= BUFFER_BYTES && buffer.len() < BUFFER_BYTES {
        let mut spare = std::mem::replace(buffer, buffer.clone());
        spare.clear();
        SPARE_BUFFERS.with_borrow_mut(|pool| {
            if pool.len() < POOL_SIZE_MAX && spare.capacity() <= POOLED_BYTES_MAX {
                pool.push(spare);
            }
        });
    }
}
