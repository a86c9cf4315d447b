//! The token by which a client waits until its work is durable.

use trivium_store::SyncPosition;

/// Identifies work that completes asynchronously: an append to the log, which is done when it is
/// synced, or a request to the cluster, which is done when it has its response.
///
/// A token also covers all earlier work of its kind: earlier appends, or earlier requests in the same
/// *lanes*. Each owner of cluster requests has a lane, so one that is stalled delays no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommitToken {
    /// A log position, or `REQUEST_BIT` and a request's sequence number.
    position: u64,
    /// A bit for each lane; zero for a log position.
    lanes: u32,
}

/// What a [`CommitToken`] waits for.
pub(crate) enum Awaited {
    Sync(SyncPosition),
    /// The cluster requests up to `sequence` in `lanes`.
    Requests {
        sequence: u64,
        lanes: u32,
    },
}

impl CommitToken {
    /// The token of work that is already complete.
    pub const DONE: Self = Self { position: 0, lanes: 0 };

    /// Sorts requests after log positions, none of which has this bit set.
    const REQUEST_BIT: u64 = 1 << 63;

    pub(crate) fn from_requests(sequence: u64, lanes: u32) -> Self {
        Self { position: Self::REQUEST_BIT | sequence, lanes }
    }

    /// Returns a token that covers both `self` and `other`. A request takes precedence over a log
    /// position: in a cluster, only replication makes a client's work durable.
    #[inline]
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self { position: self.position.max(other.position), lanes: self.lanes | other.lanes }
    }

    /// Whether `other` is done once this token is.
    #[inline]
    pub(crate) fn covers(self, other: Self) -> bool {
        self.merge(other) == self
    }

    #[inline]
    pub(crate) fn to_awaited(self) -> Awaited {
        match self.position.checked_sub(Self::REQUEST_BIT) {
            Some(sequence) => Awaited::Requests { sequence, lanes: self.lanes },
            None => Awaited::Sync(SyncPosition(self.position)),
        }
    }
}

impl From<SyncPosition> for CommitToken {
    #[inline]
    fn from(position: SyncPosition) -> Self {
        Self { position: position.0, lanes: 0 }
    }
}
