//! Commit tokens for requests to other nodes.
//!
//! Requests are numbered in order of issue, and each is in the lane of its owner. A token is done
//! when its lanes have no pending request up to its number.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::task::Waker;

use parking_lot::Mutex;

use super::{GroupId, Owner};
use crate::model::commit_token::{Awaited, CommitToken};

/// Each group has a lane, and the nodes share the others.
const LANE_COUNT: usize = u32::BITS as usize;

/// A lane's publishers pause while it has this many bytes pending: a few of a group's largest writes.
const LANE_BYTES_MAX: u64 = 8 << 20;

/// All publishers pause while the lanes together have this many bytes pending.
const TOTAL_BYTES_MAX: u64 = 32 << 20;

pub(crate) struct PendingRequests {
    /// For each lane, the number of its first pending request, or `u64::MAX`.
    first_sequences: [AtomicU64; LANE_COUNT],
    /// A bit for each lane that is over [`LANE_BYTES_MAX`].
    congested_lanes: AtomicU32,
    total_bytes: AtomicU64,
    state: Mutex<PendingState>,
}

#[derive(Default)]
struct PendingState {
    last_sequence: u64,
    lanes: [Lane; LANE_COUNT],
}

#[derive(Default)]
struct Lane {
    /// From the first request that is pending.
    requests: VecDeque<PendingRequest>,
    pending_bytes: u64,
    /// By the sequence number of their tokens.
    waiters: BTreeMap<u64, Vec<(CommitToken, Waker)>>,
}

struct PendingRequest {
    sequence: u64,
    bytes: u64,
    has_response: bool,
}

impl Default for PendingRequests {
    fn default() -> Self {
        let (congested_lanes, total_bytes, state) = Default::default();
        let first_sequences = std::array::from_fn(|_| u64::MAX.into());
        Self { first_sequences, congested_lanes, total_bytes, state }
    }
}

impl PendingRequests {
    pub fn issue_token(&self, owner: Owner, bytes: u64) -> CommitToken {
        let lane_index = match owner {
            Owner::Group(group) => group.index(),
            Owner::Node(node) => GroupId::COUNT + node as usize % (LANE_COUNT - GroupId::COUNT),
        };
        let PendingState { last_sequence, lanes } = &mut *self.state.lock();
        *last_sequence += 1;
        let lane = &mut lanes[lane_index];
        lane.requests.push_back(PendingRequest {
            sequence: *last_sequence,
            bytes,
            has_response: false,
        });
        lane.pending_bytes += bytes;
        self.total_bytes.fetch_add(bytes, Relaxed);
        self.publish_lane(lane_index, lane);
        CommitToken::from_requests(*last_sequence, 1 << lane_index)
    }

    /// Records the response to the request for which `commit_token` was issued.
    pub fn complete_request(&self, commit_token: CommitToken) {
        let (sequence, lanes) = split_token(commit_token);
        let (mut state, lane_index) = (self.state.lock(), lanes.trailing_zeros() as usize);
        let lane = &mut state.lanes[lane_index];
        let index = lane.requests.partition_point(|request| request.sequence < sequence);
        lane.requests[index].has_response = true;
        while let Some(request) = lane.requests.pop_front_if(|request| request.has_response) {
            lane.pending_bytes -= request.bytes;
            self.total_bytes.fetch_sub(request.bytes, Relaxed);
        }
        let first_sequence = self.publish_lane(lane_index, lane);
        let released = Vec::from_iter(lane.waiters.extract_if(..first_sequence, |_, _| true));
        let waiters = released.into_iter().flat_map(|(_, waiters)| waiters);
        let wakers = Vec::from_iter(
            waiters.filter_map(|(token, waker)| self.add_waiter(&mut state, token, waker)),
        );
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    pub fn is_done(&self, commit_token: CommitToken) -> bool {
        self.iter_pending_lanes(commit_token).next().is_none()
    }

    pub fn wake_when_done(&self, commit_token: CommitToken, waker: &Waker) {
        let waker = self.add_waiter(&mut self.state.lock(), commit_token, waker.clone());
        waker.into_iter().for_each(Waker::wake);
    }

    /// Returns `commit_token` without the lanes that are done. Merging it with a later token then does
    /// not make that wait for other clients' requests there.
    pub fn remove_done_lanes(&self, commit_token: CommitToken) -> CommitToken {
        let lanes = self.iter_pending_lanes(commit_token).map(|index| 1 << index).sum();
        CommitToken::from_requests(split_token(commit_token).0, lanes)
    }

    /// The token that covers all requests so far.
    pub fn get_latest_token(&self) -> CommitToken {
        CommitToken::from_requests(self.state.lock().last_sequence, u32::MAX)
    }

    /// If too much is pending, the token that a publisher should wait for. `flushed_token` covers its
    /// own requests.
    pub fn get_backpressure_token(&self, flushed_token: CommitToken) -> Option<CommitToken> {
        let (sequence, own_lanes) = split_token(flushed_token);
        let limiting_token = match self.total_bytes.load(Relaxed) > TOTAL_BYTES_MAX {
            true => self.get_latest_token(),
            false => {
                CommitToken::from_requests(sequence, own_lanes & self.congested_lanes.load(Relaxed))
            }
        };
        let get_first = |index: usize| (self.first_sequences[index].load(Acquire), index);
        let (sequence, index) = self.iter_pending_lanes(limiting_token).map(get_first).min()?;
        (sequence != u64::MAX).then(|| CommitToken::from_requests(sequence, 1 << index))
    }

    fn iter_pending_lanes(&self, commit_token: CommitToken) -> impl Iterator<Item = usize> {
        let (sequence, mut lanes) = split_token(commit_token);
        let indexes = std::iter::from_fn(move || {
            let index = (lanes != 0).then_some(lanes.trailing_zeros())?;
            lanes &= lanes - 1;
            Some(index as usize)
        });
        indexes.filter(move |&index| self.first_sequences[index].load(Acquire) <= sequence)
    }

    /// Adds `waker` to a lane that `token` waits for. Returns it if there is none.
    fn add_waiter(
        &self,
        state: &mut PendingState,
        token: CommitToken,
        waker: Waker,
    ) -> Option<Waker> {
        let Some(index) = self.iter_pending_lanes(token).next() else { return Some(waker) };
        state.lanes[index].waiters.entry(split_token(token).0).or_default().push((token, waker));
        None
    }

    /// Updates the values that are read without the lock, and returns the lane's first sequence number.
    fn publish_lane(&self, index: usize, lane: &Lane) -> u64 {
        let first_sequence = lane.requests.front().map_or(u64::MAX, |request| request.sequence);
        self.first_sequences[index].store(first_sequence, Release);
        let other_lanes = self.congested_lanes.load(Relaxed) & !(1 << index);
        let is_congested = lane.pending_bytes > LANE_BYTES_MAX;
        self.congested_lanes.store(other_lanes | u32::from(is_congested) << index, Relaxed);
        first_sequence
    }
}

/// Returns the sequence number and the lanes of `commit_token`. A log position has no lanes.
fn split_token(commit_token: CommitToken) -> (u64, u32) {
    match commit_token.to_awaited() {
        Awaited::Requests { sequence, lanes } => (sequence, lanes),
        Awaited::Sync(_) => (0, 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_shard_delays_only_the_tokens_and_publishers_that_use_it() {
        let pending = PendingRequests::default();
        let [stalled_shard, other_shard] = [1, 2].map(|index| Owner::Group(GroupId(index)));
        let stalled = pending.issue_token(stalled_shard, LANE_BYTES_MAX + 1);
        let [first, second] = [1, 1].map(|bytes| pending.issue_token(other_shard, bytes));
        assert_eq!(pending.get_backpressure_token(stalled), Some(stalled));
        assert_eq!(pending.get_backpressure_token(second), None);

        pending.complete_request(second);
        assert!(!pending.is_done(second));
        pending.complete_request(first);
        assert!(pending.is_done(second) && !pending.is_done(second.merge(stalled)));
        pending.complete_request(stalled);
        assert!(pending.is_done(pending.get_latest_token()));
    }
}
