//! A shard's state on one node: its leader, its queues and its unproposed updates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::messages::{LeaderUpdate, LeaderUpdateKind};
use super::publish_history::PublishHistory;
use super::sessions::SessionRecords;
use super::state::ReplicationState;
use super::{Action, GroupId, NodeId};
use crate::model::ids::Id;
use crate::queue::Queue;
use crate::queue::guard::QueueGuard;

#[derive(Default)]
pub(crate) struct Shard {
    /// The shard's leader, as far as this node knows.
    pub leader: RwLock<Option<NodeId>>,
    pub is_local_leader: AtomicBool,
    /// When this node last became the leader.
    pub led_since: AtomicU64,
    queues: RwLock<BTreeMap<Id, Weak<Queue>>>,
    /// The changes that this node has made as the leader, and has not yet proposed.
    pub(crate) updates: Mutex<Vec<LeaderUpdate>>,
    pub sessions: Mutex<SessionRecords>,
    pub publish_history: Mutex<PublishHistory>,
    /// The auto-delete queues that have a consumer on the leader. A new leader deletes those whose
    /// consumers do not return.
    pub consumed_queues: Mutex<BTreeSet<Id>>,
}

impl ReplicationState {
    /// Makes a new queue or delay queue findable by its id alone.
    pub fn register_queue(&self, queue: &Arc<Queue>) {
        self.get_shard(queue).queues.write().insert(queue.id, Arc::downgrade(queue));
    }

    pub fn unregister_queue(&self, queue: &Queue) {
        self.get_shard(queue).queues.write().remove(&queue.id);
        self.remove_fence(queue.id);
        self.set_consumed(queue.id, false);
        let keys = (queue.id, Default::default())..(Id(queue.id.0 + 1), Default::default());
        self.remaining_targets.lock().extract_if(keys, |_, _| true).for_each(drop);
    }

    pub fn find_queue(&self, id: Id) -> Option<Arc<Queue>> {
        let find = |group| self.shard(group).queues.read().get(&id)?.upgrade();
        find(GroupId::from_queue_id(id)).or_else(|| find(GroupId::CATALOG))
    }

    pub(crate) fn list_queues(&self, group: GroupId) -> Vec<Arc<Queue>> {
        self.shard(group).queues.read().values().filter_map(Weak::upgrade).collect()
    }

    /// Queues an `update` that the leader has made to `queue`, for its followers.
    pub fn propose_update(&self, queue: Id, update: LeaderUpdateKind) {
        let group = GroupId::from_queue_id(queue);
        let mut updates = self.shard(group).updates.lock();
        updates.push(LeaderUpdate(update));
        if updates.len() == 1 {
            self.send_action(Action::Propose(group));
        }
    }

    /// Records whether the replicated auto-delete queue `id` has a consumer.
    pub fn set_consumed(&self, id: Id, is_consumed: bool) {
        let mut consumed_queues = self.shard(GroupId::from_queue_id(id)).consumed_queues.lock();
        if is_consumed {
            consumed_queues.insert(id)
        } else {
            consumed_queues.remove(&id)
        };
    }

    fn get_shard(&self, queue: &Queue) -> &Shard {
        self.shard(if queue.is_durable() {
            GroupId::from_queue_id(queue.id)
        } else {
            GroupId::CATALOG
        })
    }

    pub(crate) fn with_queue<T>(
        &self,
        id: Id,
        work: impl FnOnce(&mut QueueGuard<'_>) -> T,
    ) -> Option<T> {
        self.find_queue(id)?.with_lock(work)
    }
}
