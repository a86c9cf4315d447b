//! The clients that are connected to a vhost.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use crate::context::outbox::Outbox;
use crate::model::counts::Counts;
use crate::model::error::Result;
use crate::model::protocol::Protocol;

/// Identifies a client among its vhost's connections.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionKey(u32);

#[derive(Default)]
pub(crate) struct Connections(Mutex<ConnectionsState>);

#[derive(Default)]
struct ConnectionsState {
    open: Slab<Arc<Outbox>>,
    /// The message counts of closed connections, by protocol.
    closed_counts: [Counts; Protocol::ALL.len()],
}

impl Connections {
    /// Registers a connection, if `check_count` accepts the number that are already open.
    pub(super) fn add(
        &self,
        outbox: &Arc<Outbox>,
        check_count: impl FnOnce(usize) -> Result<()>,
    ) -> Result<ConnectionKey> {
        let open = &mut self.0.lock().open;
        check_count(open.len())?;
        Ok(ConnectionKey(open.insert(outbox.clone()) as u32))
    }

    pub fn remove(&self, outbox: &Outbox, connection_key: Option<ConnectionKey>) {
        let mut state = self.0.lock();
        state.closed_counts[outbox.connection_info.protocol as usize] +=
            outbox.connection_info.get_counts();
        if let Some(ConnectionKey(index)) = connection_key {
            state.open.remove(index as usize);
        }
    }

    pub fn list(&self) -> Vec<Arc<Outbox>> {
        self.0.lock().open.iter().map(|(_, outbox)| outbox.clone()).collect()
    }

    /// For each protocol, the number of open connections and the message counts of all connections
    /// so far.
    pub fn get_traffic(&self) -> [(usize, Counts); Protocol::ALL.len()] {
        let state = self.0.lock();
        let mut traffic = state.closed_counts.map(|counts| (0, counts));
        for (_, outbox) in &state.open {
            let (connection_count, counts) = &mut traffic[outbox.connection_info.protocol as usize];
            *connection_count += 1;
            *counts += outbox.connection_info.get_counts();
        }
        traffic
    }
}
