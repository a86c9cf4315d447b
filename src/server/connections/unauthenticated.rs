//! The connections that have not logged in. Anybody can open those, so when sockets or memory run
//! short, the ones that use the most are evicted.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::{ConnectionId, MonotonicTime};

/// The minimum age of a connection that is evicted for a new one. Without it, many clients that
/// reconnect to a nearly full server would evict each other indefinitely.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The most bytes that one connection may send before login: the largest handshake plus one full
/// read.
const BYTES_MAX: usize = 1 << 20;

/// A connection that has sent at most this does not count as a large sender. A handshake with a
/// certificate or a token fits.
const UNCOUNTED_BYTES_MAX: usize = 8 << 10;

/// The limit on the total bytes of all large senders, since all of those may be buffered.
const LARGE_SENDER_BYTES_MAX: usize = 32 << 20;

struct UnauthenticatedConnection {
    network: IpAddr,
    accepted_at: MonotonicTime,
    bytes: usize,
}

type NetworkGroup = BTreeSet<(MonotonicTime, ConnectionId)>;

/// Uses B-trees, which free their memory once the connections have logged in.
#[derive(Default)]
pub struct UnauthenticatedSet {
    connections: BTreeMap<ConnectionId, UnauthenticatedConnection>,
    groups: BTreeMap<IpAddr, NetworkGroup>,
    /// The size and the oldest member of each network's group.
    by_size: BTreeSet<(usize, Reverse<(MonotonicTime, ConnectionId)>)>,
    large_senders: BTreeSet<(usize, ConnectionId)>,
    large_sender_bytes: usize,
    /// The evicted connections that have not closed yet.
    evicted: BTreeSet<ConnectionId>,
}

impl UnauthenticatedSet {
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub fn is_evicted(&self, connection_id: ConnectionId) -> bool {
        self.evicted.contains(&connection_id)
    }

    pub fn add(
        &mut self,
        connection_id: ConnectionId,
        network: IpAddr,
        accepted_at: MonotonicTime,
    ) {
        self.connections
            .insert(connection_id, UnauthenticatedConnection { network, accepted_at, bytes: 0 });
        self.update_group(network, |group| group.insert((accepted_at, connection_id)));
    }

    pub fn remove(&mut self, connection_id: ConnectionId) {
        self.evicted.remove(&connection_id);
        if let Some(UnauthenticatedConnection { network, accepted_at, bytes }) =
            self.connections.remove(&connection_id)
        {
            self.update_group(network, |group| group.remove(&(accepted_at, connection_id)));
            self.remove_large_sender(connection_id, bytes);
        }
    }

    /// Evicts the oldest connection of the network that has the most, if its grace period has
    /// elapsed.
    pub fn evict_one(&mut self, now: MonotonicTime) -> Option<ConnectionId> {
        let &(_, Reverse((accepted_at, connection_id))) = self.by_size.last()?;
        (accepted_at.after(EVICTION_GRACE_PERIOD) <= now).then(|| self.evict(connection_id))
    }

    /// Records `byte_count` more bytes from a connection, and returns the connections evicted as a
    /// result.
    pub fn record_bytes(
        &mut self,
        connection_id: ConnectionId,
        byte_count: usize,
    ) -> Vec<ConnectionId> {
        let Some(connection) = self.connections.get_mut(&connection_id) else { return Vec::new() };
        let previous_bytes = connection.bytes;
        connection.bytes += byte_count;
        self.remove_large_sender(connection_id, previous_bytes);
        if previous_bytes + byte_count > BYTES_MAX {
            return vec![self.evict(connection_id)];
        }
        if previous_bytes + byte_count > UNCOUNTED_BYTES_MAX {
            self.large_senders.insert((previous_bytes + byte_count, connection_id));
            self.large_sender_bytes += previous_bytes + byte_count;
        }
        let evict_largest = || {
            let &(_, connection_id) = self
                .large_senders
                .last()
                .filter(|_| self.large_sender_bytes > LARGE_SENDER_BYTES_MAX)?;
            Some(self.evict(connection_id))
        };
        std::iter::from_fn(evict_largest).collect()
    }

    fn evict(&mut self, connection_id: ConnectionId) -> ConnectionId {
        self.remove(connection_id);
        self.evicted.insert(connection_id);
        connection_id
    }

    fn remove_large_sender(&mut self, connection_id: ConnectionId, bytes: usize) {
        if self.large_senders.remove(&(bytes, connection_id)) {
            self.large_sender_bytes -= bytes;
        }
    }

    fn update_group(&mut self, network: IpAddr, update: impl FnOnce(&mut NetworkGroup) -> bool) {
        let get_sort_key = |group: &NetworkGroup| Some((group.len(), Reverse(*group.first()?)));
        let group = self.groups.entry(network).or_default();
        if let Some(old) = get_sort_key(group) {
            self.by_size.remove(&old);
        }
        update(group);
        self.by_size.extend(get_sort_key(group));
        if group.is_empty() {
            self.groups.remove(&network);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_set_from_hosts(hosts: impl IntoIterator<Item = u8>) -> UnauthenticatedSet {
        let mut unauthenticated = UnauthenticatedSet::default();
        for (number, host) in (0..).zip(hosts) {
            unauthenticated.add(
                ConnectionId(number),
                [10, 0, 0, host].into(),
                MonotonicTime(number.into()),
            );
        }
        unauthenticated
    }

    #[test]
    fn evicts_oldest_connection_of_largest_network_first() {
        let mut unauthenticated = create_set_from_hosts([1, 2, 3, 2, 2]);
        assert_eq!(unauthenticated.evict_one(MonotonicTime(250)), None);
        unauthenticated.remove(ConnectionId(2));
        let order =
            Vec::from_iter(std::iter::from_fn(|| unauthenticated.evict_one(MonotonicTime(999))));
        assert_eq!(order, [1, 3, 0, 4].map(ConnectionId));
        assert!(
            unauthenticated.is_evicted(ConnectionId(1))
                && !unauthenticated.is_evicted(ConnectionId(2))
        );
        assert!(unauthenticated.is_empty() && unauthenticated.groups.is_empty());
    }

    #[test]
    fn evicts_largest_sender_and_never_small_senders() {
        let mut unauthenticated = create_set_from_hosts([1; 40]);
        assert_eq!(
            unauthenticated.record_bytes(ConnectionId(39), BYTES_MAX + 1),
            [ConnectionId(39)]
        );
        assert_eq!(unauthenticated.record_bytes(ConnectionId(0), BYTES_MAX), []);
        for number in 1..32 {
            assert_eq!(unauthenticated.record_bytes(ConnectionId(number), BYTES_MAX - 1), []);
        }
        assert_eq!(unauthenticated.record_bytes(ConnectionId(32), UNCOUNTED_BYTES_MAX), []);
        assert_eq!(unauthenticated.record_bytes(ConnectionId(32), 1), [ConnectionId(0)]);
        (0..40).for_each(|number| unauthenticated.remove(ConnectionId(number)));
        assert_eq!((unauthenticated.large_sender_bytes, unauthenticated.evicted.len()), (0, 0));
    }
}
