//! The driver's ownership of its adapter, which is created late and dropped early.

use std::task::Waker;

use trivium_broker::adapter::{Adapter, Heartbeats, Output, Phase};

pub enum AdapterSlot {
    /// The adapter needs the task's waker, so this function creates it in the first poll.
    Pending(Box<dyn FnOnce(Waker) -> Box<dyn Adapter> + Send>),
    Running(Box<dyn Adapter>),
    /// The adapter has reached [`Phase::Closed`], and was dropped to release the client's
    /// resources while the socket is still open.
    Dropped,
}

impl AdapterSlot {
    /// Creates the adapter if it is pending, and returns whether it was.
    pub fn create_adapter(&mut self, waker: &Waker) -> bool {
        if let Self::Pending(_) = self
            && let Self::Pending(create) = std::mem::replace(self, Self::Dropped)
        {
            *self = Self::Running(create(waker.clone()));
            return true;
        }
        false
    }

    /// Passes `input` to the adapter, and removes the bytes that it consumed. Without an adapter,
    /// discards all of `input`.
    pub fn receive_input(&mut self, input: &mut Vec<u8>, output: &mut Output) {
        let consumed_bytes = match self {
            Self::Running(adapter) => adapter.receive(input, output),
            Self::Pending(_) | Self::Dropped => input.len(),
        };
        input.drain(..consumed_bytes);
    }

    pub fn for_each_input_buffer(&mut self, callback: &mut dyn FnMut(&mut Vec<u8>)) {
        if let Self::Running(adapter) = self {
            adapter.for_each_input_buffer(callback);
        }
    }

    pub fn get_buffered_input_bytes(&self) -> usize {
        if let Self::Running(adapter) = self { adapter.get_buffered_input_bytes() } else { 0 }
    }

    pub fn phase(&self) -> Phase {
        if let Self::Running(adapter) = self { adapter.phase() } else { Phase::Closed }
    }

    pub fn heartbeats(&self) -> Heartbeats {
        if let Self::Running(adapter) = self { adapter.heartbeats() } else { Heartbeats::default() }
    }
}
