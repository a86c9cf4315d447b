//! A group's Raft log, which is stored in the node's log, and its retention.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::task::{Wake, Waker};

use openraft::async_runtime::WatchReceiver;
use openraft::raft::VoteRequest;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::task_tracker::TaskTrackerToken;
use trivium_broker::CommitToken;
use trivium_broker::cluster::{GroupId, RaftLogStore, ReplicaHandle};

use super::{Entry, LogId, Replica, Types, Vote};
use crate::bootstrap::StoredValues;
use crate::cluster::{NodeContext, wait_for_commit};
use crate::{decode, encode, run_disk_io};

/// The latest entries stay in memory up to this size, to be sent and applied from there.
const CACHED_BYTES_MAX: usize = 2 << 20;

/// The target size of one append request to a follower.
const APPEND_BYTES_TARGET: u64 = 2 << 20;

/// How much of the log is retained. A follower that needs older entries gets a snapshot.
#[derive(Clone, Copy)]
struct LogRetention {
    /// In sixteenths of a store segment: 2 MiB each, unless a test uses smaller segments.
    segment_sixteenths: u64,
    entries: u64,
    /// The log also stays below the disk space that is left before an alarm, divided by this.
    spare_disk_divisor: Option<u64>,
}

/// Always retained, for a follower that is slightly behind when the leader changes.
const MIN_RETENTION: LogRetention =
    LogRetention { segment_sixteenths: 1, entries: 2048, spare_disk_divisor: None };
/// Retained for a follower that is disconnected or whose disk is faulty, which may be restarting.
const DISCONNECTED_RETENTION: LogRetention = LogRetention {
    segment_sixteenths: 128,
    entries: 256 << 10,
    spare_disk_divisor: Some(2 * GroupId::COUNT as u64),
};
/// Retained for a follower that is catching up, which another snapshot would only set back.
const CONNECTED_RETENTION: LogRetention =
    LogRetention { segment_sixteenths: 4096, entries: 4 << 20, spare_disk_divisor: Some(4) };

/// A group's persistent Raft state other than its entries.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HardState {
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    /// The last entry that this node had when it dropped its replica. If it gets a replica again,
    /// it must not vote for a log that lacks entries it once acknowledged: otherwise the old voters
    /// could elect a node that missed the membership change.
    pub min_electable_log_id: Option<LogId>,
}

impl HardState {
    pub fn build_key(group: GroupId) -> Vec<u8> {
        vec![b'v', group.into()]
    }
}

#[derive(Clone)]
pub struct RaftLog {
    broker_handle: ReplicaHandle,
    group: GroupId,
    state: Arc<Mutex<RaftLogState>>,
    _resource_token: TaskTrackerToken,
}

#[derive(Default)]
struct RaftLogState {
    hard_state: HardState,
    /// The last entries, each with its size.
    cache: VecDeque<(Entry, usize)>,
    cached_bytes: usize,
}

impl RaftLogState {
    fn evict(&mut self, predicate: impl Fn(u64) -> bool) {
        self.cache.retain(|(entry, _)| !predicate(entry.log_id.index));
        self.cached_bytes = self.cache.iter().map(|(_, bytes)| bytes).sum();
    }
}

impl RaftLog {
    pub fn open(
        context: &NodeContext,
        group: GroupId,
        stored_values: &StoredValues,
    ) -> io::Result<Self> {
        let hard_state = stored_values.get(&HardState::build_key(group))?.unwrap_or_default();
        let state = Arc::new(RaftLogState { hard_state, ..RaftLogState::default() }.into());
        let (broker_handle, _resource_token) =
            (context.broker_handle.clone(), context.resource_token.clone());
        Ok(Self { broker_handle, group, state, _resource_token })
    }

    /// Deletes the entries, of which `last` was the last, and keeps the vote and the election
    /// constraint.
    pub fn erase(&self, last: Option<LogId>) {
        self.log_store().truncate_from(self.broker_handle.store(), 0);
        self.update_hard_state(|hard_state| {
            (hard_state.purged, hard_state.min_electable_log_id) =
                (None, hard_state.min_electable_log_id.max(last))
        });
    }

    /// Returns the hard state's key and value, with which a later replica of the group must start.
    pub fn to_record(&self) -> (Vec<u8>, Vec<u8>) {
        (HardState::build_key(self.group), encode(&self.state.lock().hard_state))
    }

    /// Whether this node may vote for the candidate, which may be this node itself.
    pub fn may_elect(&self, request: &VoteRequest<Types>) -> bool {
        request.last_log_id >= self.state.lock().hard_state.min_electable_log_id
    }

    fn log_store(&self) -> &RaftLogStore {
        self.broker_handle.raft_log(self.group)
    }

    fn update_hard_state(&self, change: impl FnOnce(&mut HardState)) -> CommitToken {
        let hard_state = &mut self.state.lock().hard_state;
        change(hard_state);
        self.broker_handle.put_value(&HardState::build_key(self.group), Some(&encode(hard_state)))
    }

    fn read(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let state = self.state.lock();
        let cached_from = state.cache.front().map_or(u64::MAX, |(entry, _)| entry.log_id.index);
        let cached = state.cache.iter().skip(indexes.start.saturating_sub(cached_from) as usize);
        let cached = cached.take_while(|(entry, _)| entry.log_id.index < indexes.end);
        let cached = Vec::from_iter(cached.map(|(entry, _)| entry.clone()));
        drop(state);
        let (stored, mut entries) = (indexes.start..indexes.end.min(cached_from), Vec::new());
        if !stored.is_empty() {
            let add = |bytes: &[u8]| {
                entries.push(decode(bytes));
                Ok(())
            };
            run_disk_io(|| self.log_store().read(self.broker_handle.store(), stored, add))
                .map_err(io::Error::other)?;
        }
        entries.into_iter().chain(cached.into_iter().map(Ok)).collect()
    }

    /// Returns the first index that `retention` keeps.
    fn get_first_retained(&self, retention: LogRetention) -> u64 {
        let LogRetention { segment_sixteenths, entries, spare_disk_divisor } = retention;
        let bytes =
            self.broker_handle.broker().settings().store.segment_bytes / 16 * segment_sixteenths;
        let spare_bytes = self.broker_handle.get_spare_disk_bytes();
        let bytes = bytes.min(spare_disk_divisor.map_or(u64::MAX, |divisor| spare_bytes / divisor));
        self.log_store()
            .find_tail_start(bytes)
            .max(self.log_store().indexes().end.saturating_sub(entries))
    }
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(&index) => index + 1,
            Bound::Unbounded => 0,
        };
        self.read(match range.end_bound() {
            Bound::Included(&index) => start..index + 1,
            Bound::Excluded(&index) => start..index,
            Bound::Unbounded => start..u64::MAX,
        })
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..self.log_store().find_batch_end(start..end, APPEND_BYTES_TARGET))
    }

    /// Reads one entry at a time, for a replica with a large backlog to apply.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl futures_util::Stream<Item = io::Result<Entry>> + Send {
        let first_index = match range.start_bound() {
            Bound::Included(&index) | Bound::Excluded(&index) => index,
            Bound::Unbounded => self.log_store().indexes().start,
        };
        let indexes = Vec::from_iter(
            (first_index..self.log_store().indexes().end).filter(|index| range.contains(index)),
        );
        let log = self.clone();
        let read =
            move |index| log.read(index..index + 1)?.pop().ok_or(io::ErrorKind::NotFound.into());
        futures_util::stream::iter(indexes.into_iter().map(read))
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.state.lock().hard_state.vote)
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let (purged, indexes) = (self.state.lock().hard_state.purged, self.log_store().indexes());
        let last = self.read(indexes.end.saturating_sub(1).max(indexes.start)..indexes.end)?.pop();
        Ok(LogState {
            last_purged_log_id: purged,
            last_log_id: last.map(|entry| entry.log_id).or(purged),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        wait_for_commit(
            self.broker_handle.broker(),
            self.update_hard_state(|hard_state| hard_state.vote = Some(*vote)),
        )
        .await;
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let mut commit_token = CommitToken::DONE;
        for entry in entries {
            let bytes = encode(&entry);
            commit_token =
                self.log_store().append(self.broker_handle.store(), entry.log_id.index, &bytes);
            let state = &mut *self.state.lock();
            while let Some((_, size)) =
                state.cache.pop_front_if(|_| state.cached_bytes > CACHED_BYTES_MAX)
            {
                state.cached_bytes -= size;
            }
            let size = bytes.len() + size_of::<Entry>();
            state.cache.push_back((entry, size));
            state.cached_bytes += size;
        }
        let waker = Waker::from(Arc::new(FlushWaker(Some(flushed).into())));
        self.broker_handle.broker().wake_when_done(commit_token, &waker);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.state.lock().evict(|index| index >= last.next_index());
        self.log_store().truncate_from(self.broker_handle.store(), last.next_index());
        Ok(())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let _atomic_guard = self.broker_handle.store().begin_atomic_write();
        self.update_hard_state(|hard_state| hard_state.purged = Some(last));
        self.log_store().purge_before(self.broker_handle.store(), last.index + 1);
        self.state.lock().evict(|index| index <= last.index);
        Ok(())
    }
}

struct FlushWaker(Mutex<Option<IOFlushed<Types>>>);

impl Wake for FlushWaker {
    fn wake(self: Arc<Self>) {
        if let Some(flushed) = self.0.lock().take() {
            flushed.io_completed(Ok(()));
        }
    }
}

impl Replica {
    /// The indexes of the entries that are committed and not applied.
    pub(super) fn get_unapplied_indexes(&self) -> Range<u64> {
        let metrics = self.raft.data_metrics();
        let metrics = metrics.borrow_watched();
        metrics.last_applied.next_index()..metrics.local_committed.next_index()
    }

    /// Waits until few committed entries remain to be applied. Openraft reads all of those into memory
    /// at once, so a follower that is catching up must not accept more before.
    pub(super) async fn wait_for_apply_capacity(&self) {
        let mut metrics = self.raft.data_metrics();
        loop {
            let unapplied = self.get_unapplied_indexes();
            let batch_end =
                self.log.log_store().find_batch_end(unapplied.clone(), APPEND_BYTES_TARGET);
            if batch_end >= unapplied.end.min(self.log.log_store().indexes().end)
                || metrics.changed().await.is_err()
            {
                return;
            }
        }
    }

    /// Purges the entries that are applied and are not retained for any follower.
    pub(super) async fn trim_log(&self, context: &NodeContext) {
        let metrics = self.raft.data_metrics().borrow_watched().clone();
        let applied = metrics.last_applied.next_index();
        let (mut first_index, mut first_cached_index) =
            (self.log.get_first_retained(MIN_RETENTION).min(applied), applied);
        for (node, matched) in metrics.replication.into_iter().flatten() {
            let is_connected = context.view.borrow().is_healthy(node);
            let retention = if is_connected { CONNECTED_RETENTION } else { DISCONNECTED_RETENTION };
            first_index =
                first_index.min(matched.next_index().max(self.log.get_first_retained(retention)));
            first_cached_index =
                first_cached_index.min(if is_connected { matched.next_index() } else { applied });
        }
        self.log.state.lock().evict(|index| index < first_cached_index);
        if first_index > self.log.log_store().indexes().start {
            // A snapshot here is only a position, which lets openraft purge up to it.
            let _ = self.raft.trigger().snapshot().await;
            let _ = self.raft.trigger().purge_log(first_index - 1).await;
        }
    }
}
