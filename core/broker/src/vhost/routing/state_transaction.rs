//! Deduplicates a batch against its exchanges' state, and stores the keys of accepted messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::MutexGuard;
use smallvec::{SmallVec, smallvec};

use super::{ConditionJoin, RoutedMessage};
use crate::context::BrokerContext;
use crate::exchange::routes::KeyRequest;
use crate::exchange::state::{Digest, ExchangeState};
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::discards::DiscardReason;
use crate::model::ids::Id;
use crate::queue::enqueue::StagedMessage;
use crate::vhost::exchanges::Exchange;

/// A transaction over the state of a batch's exchanges, which stays locked from the key lookup
/// until the queues have accepted or rejected the batch's messages.
pub(crate) struct StateTransaction<'a> {
    /// Sorted by id, which is the lock order.
    exchanges: &'a [Arc<Exchange>],
    states: Vec<MutexGuard<'a, ExchangeState>>,
    now: Timestamp,
    /// `(message index, exchange index, key)` for each key to store if its message is accepted.
    pending: Vec<(usize, usize, KeyRequest)>,
    /// For each exchange and key, the index of the first message in this batch that has it.
    originals: HashMap<(usize, Digest), usize>,
    /// `(message index, exchange index, original's index)` for each duplicate. The last is `None`
    /// if the original is not in this batch.
    duplicates: Vec<(usize, usize, Option<usize>)>,
}

impl<'a> StateTransaction<'a> {
    pub fn list_exchanges(messages: &[RoutedMessage]) -> Vec<Arc<Exchange>> {
        let keys = messages.iter().flat_map(|message| &message.key_conditions);
        let by_id: BTreeMap<_, _> = keys.map(|key| (key.exchange.id, &key.exchange)).collect();
        by_id.into_values().cloned().collect()
    }

    pub fn begin(exchanges: &'a [Arc<Exchange>], now: Timestamp) -> Self {
        let states = exchanges.iter().map(|exchange| exchange.state.lock()).collect();
        let (pending, originals, duplicates) = Default::default();
        Self { exchanges, states, now, pending, originals, duplicates }
    }

    /// Removes from `message`, which will have `index`, the targets that depend on a key that
    /// already exists.
    pub fn filter_duplicates(&mut self, index: usize, message: &mut RoutedMessage) {
        let mut keys: SmallVec<[_; 2]> = message.key_conditions.drain(..).map(Some).collect();
        let mut passed = PassedConditions {
            keys: smallvec![false; keys.len()],
            joins: smallvec![false; message.joins.len()],
        };
        // A join can depend on a key that comes after the keys which depend on it.
        loop {
            for (position, slot) in keys.iter_mut().enumerate() {
                if let Some(key) = slot.take_if(|key| passed.contains(key.condition)) {
                    passed.keys[position] = self.check_key(index, &key.exchange, key.request);
                }
            }
            let mut has_passed_join = false;
            for (position, ConditionJoin(conditions)) in message.joins.iter().enumerate() {
                if !passed.joins[position]
                    && conditions.iter().any(|&condition| passed.contains(condition))
                {
                    (passed.joins[position], has_passed_join) = (true, true);
                }
            }
            if !has_passed_join {
                break;
            }
        }
        message.targets.retain(|target| passed.contains(target.condition));
    }

    /// Records a key of the message at `index`. Returns false if the key makes the message a
    /// duplicate.
    fn check_key(&mut self, index: usize, exchange: &Exchange, request: KeyRequest) -> bool {
        let exchange_index = self.exchanges.partition_point(|other| other.id < exchange.id);
        let original = self.originals.get(&(exchange_index, request.digest)).copied();
        let is_duplicate = request.must_be_new
            && (original.is_some()
                || self.states[exchange_index].get(request.digest, self.now).is_some());
        if is_duplicate {
            self.duplicates.push((index, exchange_index, original));
        } else {
            self.originals.insert((exchange_index, request.digest), index);
            self.pending.push((index, exchange_index, request));
        }
        !is_duplicate
    }

    /// Stores nothing, and returns the ids of the exchanges that found duplicates.
    pub fn roll_back(self) -> Vec<Id> {
        self.duplicates
            .iter()
            .map(|&(_, exchange_index, _)| self.exchanges[exchange_index].id)
            .collect()
    }

    /// Counts the duplicates, and returns the keys for the caller to store, each with its message's
    /// index.
    pub fn into_pending_keys(
        mut self,
        context: &BrokerContext,
    ) -> impl Iterator<Item = (usize, KeyRequest)> + use<> {
        self.count_duplicates(context);
        self.pending.into_iter().map(|(index, _, request)| (index, request))
    }

    fn count_duplicates(&mut self, context: &BrokerContext) {
        self.duplicates
            .iter()
            .for_each(|&(_, exchange_index, _)| self.states[exchange_index].duplicates += 1);
        context.discards.add(DiscardReason::Duplicate, self.duplicates.len() as u64);
    }

    /// Stores the keys of the accepted messages. The returned token covers those keys, and the
    /// originals of all duplicates.
    pub fn commit(mut self, context: &BrokerContext, staged: &mut [StagedMessage]) -> CommitToken {
        for &(index, _, original) in &self.duplicates {
            staged[index].is_rejected |=
                original.is_some_and(|original| staged[original].is_rejected);
            // The original may not be synced yet, whether or not the exchange is durable.
            staged[index].is_durable = true;
        }
        self.count_duplicates(context);
        let mut log = context.store.append();
        for (index, exchange_index, request) in self.pending {
            if !staged[index].is_rejected {
                staged[index].is_durable |= self.exchanges[exchange_index].options.durable;
                self.states[exchange_index].add(request, self.now, &mut log);
            }
        }
        log.sync_position().into()
    }
}

/// Which of one message's key and join conditions are known to be satisfied.
struct PassedConditions {
    keys: SmallVec<[bool; 8]>,
    joins: SmallVec<[bool; 8]>,
}

impl PassedConditions {
    fn contains(&self, condition: u32) -> bool {
        match condition {
            0 => true,
            ConditionJoin::FIRST_CONDITION.. => {
                self.joins[(condition - ConditionJoin::FIRST_CONDITION) as usize]
            }
            _ => self.keys[condition as usize - 1],
        }
    }
}
