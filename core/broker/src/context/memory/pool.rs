//! Counts memory that is in use, for users that adapt to the free space and never wait for it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A part of the memory budget. It may be overdrawn.
#[derive(Debug)]
pub struct MemoryPool {
    capacity: usize,
    used_bytes: AtomicUsize,
}

/// Bytes that count as used in a [`MemoryPool`] until this is dropped.
#[derive(Debug)]
pub struct Charge {
    pool: Arc<MemoryPool>,
    bytes: usize,
}

impl MemoryPool {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, used_bytes: 0.into() })
    }

    /// The pool's size in bytes.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The sum of all charges.
    #[inline]
    pub(crate) fn get_used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// The capacity that is not charged.
    #[inline]
    pub fn get_free_bytes(&self) -> usize {
        self.capacity.saturating_sub(self.get_used_bytes())
    }

    /// Counts `bytes` as used, whether or not they are free.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used_bytes.fetch_add(bytes, Relaxed);
        Charge { pool: self.clone(), bytes }
    }
}

impl Charge {
    /// The bytes that are charged.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the charge to `bytes`.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let previous_bytes = std::mem::replace(&mut self.bytes, bytes);
        self.pool.used_bytes.fetch_add(bytes.wrapping_sub(previous_bytes), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}
