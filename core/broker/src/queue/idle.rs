//! The compact state of an empty queue with at most one consumer, such as an idle device's. It
//! keeps only that consumer and its next sequence number, and borrows an [`ActiveState`] while
//! locked.

use std::cell::Cell;

use super::ActiveState;
use super::config::QueueConfig;
use super::consumers::Consumer;
use super::persistence::loader::LoaderState;
use super::storage::entry::Seq;

pub(crate) enum QueueState {
    Idle { consumer: Option<Consumer>, next_seq: Seq },
    Active(Box<ActiveState>),
    Deleted,
}

thread_local! {
    /// The state of the last queue to become idle, kept for its allocations.
    static SPARE_STATE: Cell<Option<Box<ActiveState>>> = const { Cell::new(None) };
}

impl Default for QueueState {
    fn default() -> Self {
        Self::Idle { consumer: None, next_seq: Seq::first(0) }
    }
}

impl QueueState {
    /// Returns the full state, creating it if the queue is idle; `None` if the queue is deleted.
    #[inline]
    pub fn activate(&mut self, config: &QueueConfig) -> Option<&mut ActiveState> {
        if let Self::Idle { consumer, next_seq } = self {
            let mut state = SPARE_STATE.try_with(Cell::take).ok().flatten().unwrap_or_default();
            state.storage.level_mut(0).next_seq = *next_seq;
            if let Some(consumer) = consumer.take() {
                state.consumers.add(consumer, config.single_active_consumer);
            }
            *self = Self::Active(state);
        }
        if let Self::Active(state) = self { Some(state) } else { None }
    }

    /// Frees the full state if the queue is idle or deleted. Call it before unlocking.
    #[inline]
    pub fn compact_if_idle(&mut self) {
        let Self::Active(state) = self else { return };
        if state.is_deleted {
            *self = Self::Deleted;
        } else if state.is_idle() {
            let idle = Self::Idle {
                consumer: state.consumers.take_single(),
                next_seq: state.storage.level_mut(0).next_seq,
            };
            // Another queue takes this state next, and must inherit nothing.
            (state.admission, state.loader) = (None, LoaderState::Idle);
            (state.has_withheld, state.storage.deferred_changes) = (false, None);
            state.forwarder.reset();
            if let Self::Active(state) = std::mem::replace(self, idle) {
                // A queue may be locked while its thread's locals are being destroyed.
                let _ = SPARE_STATE.try_with(|spare| spare.set(Some(state)));
            }
        }
    }
}

impl ActiveState {
    /// Forwarded entries count as in flight, and a queue with a running `x-expires` timeout has a
    /// timer.
    #[inline]
    fn is_idle(&self) -> bool {
        self.storage.is_empty()
            && self.storage.levels.len() == 1
            && self.consumers.has_only_first_slot()
            && self.timer.is_none()
            && self.proxy.is_none()
            && self.get_waiters.is_empty()
            && self.forwarder.can_start()
            && self.loader != LoaderState::Loading
    }
}
