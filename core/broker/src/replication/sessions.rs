//! Replicated session state. Each session's values are in one shard, and one node at a time owns
//! them: the one that the client is connected to. Only that node may change them.
//!
//! The shard's leader has the protocol's handler run a session's due tasks, such as its will and
//! its expiry, at their due time or when its owner's incarnation has ended. The store has the
//! values as on a single node, and the owner under `t` and the session key.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use trivium_store::Store;

use super::messages::ResponseKind;
use super::state::ReplicationState;
use super::{GroupId, Owner};
use crate::context::BrokerContext;
use crate::context::connection_info::ClientName;
use crate::context::protocol_handler::ProtocolHandler;
use crate::context::session_store::build_store_key;
use crate::model::clock::Timestamp;
use crate::model::ids::Incarnation;
use crate::model::keyspace::KeyValueMap;
use crate::model::protocol::Protocol;
use crate::model::timers::Timer;

const OWNER_KEY_PREFIX: u8 = b't';

/// How many sessions' due tasks run at once. Each takes a few round trips, which they share.
const DUE_TASK_WORKERS_MAX: usize = 1024;

/// A session's due tasks are retried after this delay, if running them changed nothing.
const DUE_TASK_RETRY_MS: u64 = 5000;

/// A session's keys, without their namespace, and its values.
pub type SessionValues = BTreeMap<Bytes, Bytes>;

/// Identifies a session: a namespace, a vhost and a client id, separated by zero bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SessionKey(Box<str>);

impl SessionKey {
    pub fn new(namespace: &str, vhost: &str, client_id: &str) -> Self {
        Self([namespace, vhost, client_id].join("\0").into())
    }

    pub(super) fn from_stored_key(namespace: &str, key: &[u8]) -> Option<Self> {
        let mut names = str::from_utf8(key).ok()?.split('\0').skip(1);
        Some(Self::new(namespace, names.next()?, names.next()?))
    }

    pub(super) fn split(&self) -> (&str, ClientName) {
        let (namespace, name) = self.0.split_once('\0').unwrap_or_default();
        let (vhost, client_id) = name.split_once('\0').unwrap_or_default();
        (namespace, ClientName::new(vhost, client_id))
    }

    pub(super) fn group(&self) -> GroupId {
        GroupId::from_name(self.0.as_bytes())
    }

    pub(super) fn shard_leader(&self) -> Owner {
        Owner::Group(self.group())
    }

    fn build_owner_key(&self) -> Vec<u8> {
        [&[OWNER_KEY_PREFIX], self.0.as_bytes()].concat()
    }
}

pub(crate) type SessionRecords = BTreeMap<SessionKey, SessionRecord>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SessionRecord {
    values: SortedValues,
    /// Zero if no node owns the session.
    pub(super) owner: Incarnation,
    /// When the session's tasks are due, if no node owns it.
    due: Timestamp,
    #[serde(skip)]
    timer: Option<Timer>,
}

/// [`SessionValues`] in less memory: a `BTreeMap` allocates 11 entries at once, and most sessions
/// have two or three. Both have the same serialized form.
#[derive(Clone, Default, Serialize, Deserialize)]
struct SortedValues(Vec<[Box<[u8]>; 2]>);

impl SortedValues {
    fn insert(&mut self, key: &[u8], value: &[u8]) {
        match self.find_index(key) {
            Ok(index) => self.0[index][1] = value.into(),
            Err(index) => {
                self.0.reserve_exact(usize::from(self.0.len() < 4));
                self.0.insert(index, [key.into(), value.into()]);
            }
        }
    }

    /// Returns whether `key` had a value.
    fn remove(&mut self, key: &[u8]) -> bool {
        self.find_index(key).map(|index| self.0.remove(index)).is_ok()
    }

    fn find_index(&self, key: &[u8]) -> Result<usize, usize> {
        self.0.binary_search_by_key(&key, |[key, _]| key)
    }

    fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|[key, value]| (&**key, &**value))
    }

    fn to_map(&self) -> SessionValues {
        let mut map = SessionValues::new();
        map.extend(self.0.iter().map(|[key, value]| (key.clone().into(), value.clone().into())));
        map
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum SessionCommand {
    /// Takes ownership. With `only_from`, it is rejected unless that is the current owner.
    Claim {
        incarnation: Incarnation,
        only_from: Option<Incarnation>,
    },
    Put {
        incarnation: Incarnation,
        key: Bytes,
        value: Option<Bytes>,
    },
    Release {
        incarnation: Incarnation,
        due: Timestamp,
    },
}

/// A session's current state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionLookup {
    /// The session's values.
    pub values: SessionValues,
    /// The active incarnation that owns the session, if any.
    pub(crate) owner: Option<Incarnation>,
}

/// A session that this node now owns.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimedSession {
    /// The session's values.
    pub values: SessionValues,
    /// This node already owned the session.
    pub was_owner: bool,
    pub(super) previous_owner: Incarnation,
}

/// The sessions whose tasks are due, and how many workers are running them.
#[derive(Default)]
pub(super) struct DueTaskWorkers(Mutex<(VecDeque<SessionKey>, usize)>);

impl SessionLookup {
    /// Whether any node owns the session.
    pub fn is_owned(&self) -> bool {
        self.owner.is_some()
    }
}

impl SessionRecord {
    pub(crate) fn payload_bytes(&self) -> usize {
        self.values.iter().map(|(key, value)| key.len() + value.len()).sum()
    }

    fn save(&self, store: &Store, session_key: &SessionKey) {
        let value = [&self.owner.0.to_le_bytes()[..], &self.due.0.to_le_bytes()].concat();
        store.append().put(&session_key.build_owner_key(), &value);
    }
}

impl SessionCommand {
    pub fn payload_bytes(&self) -> usize {
        match self {
            Self::Put { key, value, .. } => key.len() + value.as_ref().map_or(0, Bytes::len),
            Self::Claim { .. } | Self::Release { .. } => 0,
        }
    }
}

impl ReplicationState {
    pub fn restore_sessions(&self, values: &KeyValueMap) {
        let with_session = |session_key: SessionKey, update: &mut dyn FnMut(&mut SessionRecord)| {
            update(self.shard(session_key.group()).sessions.lock().entry(session_key).or_default());
        };
        for (namespace, key, value) in crate::context::session_store::iter_session_values(values) {
            if let Some(session_key) = SessionKey::from_stored_key(namespace, key) {
                with_session(session_key, &mut |session| session.values.insert(key, value));
            }
        }
        for (session_key, mut value) in values.scan_prefix(&[OWNER_KEY_PREFIX]) {
            if let (Ok(owner), Ok(due)) = (value.try_get_u32_le(), value.try_get_u64_le()) {
                with_session(
                    SessionKey(String::from_utf8_lossy(session_key).into()),
                    &mut |session| {
                        (session.owner, session.due) = (Incarnation(owner), Timestamp(due));
                    },
                );
            }
        }
    }

    pub(crate) fn apply_session_command(
        &self,
        store: &Store,
        session_key: SessionKey,
        command: SessionCommand,
    ) -> ResponseKind {
        let mut sessions = self.shard(session_key.group()).sessions.lock();
        let owner = sessions.get(&session_key).map(|session| session.owner);
        let is_allowed = match command {
            SessionCommand::Claim { only_from, .. } => only_from.is_none() || only_from == owner,
            SessionCommand::Put { incarnation, .. }
            | SessionCommand::Release { incarnation, .. } => owner == Some(incarnation),
        };
        if !is_allowed {
            return ResponseKind::NotFound;
        }
        let (session, mut response) =
            (sessions.entry(session_key.clone()).or_default(), ResponseKind::Done);
        match command {
            SessionCommand::Claim { incarnation, .. } => {
                let previous_owner = std::mem::replace(&mut session.owner, incarnation);
                let values = session.values.to_map();
                response = ResponseKind::Claimed(ClaimedSession {
                    values,
                    was_owner: previous_owner == incarnation,
                    previous_owner,
                });
            }
            SessionCommand::Put { key, value, .. } => {
                let stored_key = build_store_key(session_key.split().0, &key);
                match value {
                    Some(value) => {
                        store.append().put(&stored_key, &value);
                        session.values.insert(&key, &value);
                    }
                    None if session.values.remove(&key) => store.append().delete(&stored_key),
                    None => {}
                }
                return response;
            }
            SessionCommand::Release { .. } if session.values.0.is_empty() => {
                store.append().delete(&session_key.build_owner_key());
                sessions.remove(&session_key);
                return response;
            }
            SessionCommand::Release { due, .. } => {
                (session.owner, session.due) = (Incarnation(0), due)
            }
        }
        session.save(store, &session_key);
        self.schedule_session_timer(&session_key, session, Timestamp(0));
        response
    }

    /// Replaces the sessions of `group` with `new`.
    pub(crate) fn replace_sessions(&self, store: &Store, group: GroupId, new: SessionRecords) {
        let mut sessions = self.shard(group).sessions.lock();
        for (session_key, session) in std::mem::replace(&mut *sessions, new) {
            let keys =
                session.values.iter().map(|(key, _)| build_store_key(session_key.split().0, key));
            keys.chain([session_key.build_owner_key()]).for_each(|key| store.append().delete(&key));
        }
        for (session_key, session) in sessions.iter() {
            session.save(store, session_key);
            for (key, value) in session.values.iter() {
                store.append().put(&build_store_key(session_key.split().0, key), value);
            }
        }
    }

    /// Responds with a session's state, if this node leads its shard.
    pub(crate) fn look_up_session(&self, session_key: &SessionKey) -> ResponseKind {
        if !self.is_leader(session_key.group()) {
            return ResponseKind::NotLeader;
        }
        let sessions = self.shard(session_key.group()).sessions.lock();
        ResponseKind::Session(sessions.get(session_key).map_or_else(
            SessionLookup::default,
            |session| {
                SessionLookup {
                    values: session.values.to_map(),
                    owner: Some(session.owner)
                        .filter(|&incarnation| self.is_incarnation_active(incarnation)),
                }
            },
        ))
    }

    pub(crate) fn list_session_keys(&self, group: GroupId, prefix: &SessionKey) -> ResponseKind {
        if !self.is_leader(group) {
            return ResponseKind::NotLeader;
        }
        let sessions = self.shard(group).sessions.lock();
        let keys = sessions.range(prefix..).map(|(session_key, _)| session_key);
        ResponseKind::SessionKeys(
            keys.take_while(|session_key| session_key.0.starts_with(&*prefix.0)).cloned().collect(),
        )
    }

    /// Sets or clears the timers of a shard's sessions, after its leader or the incarnations have
    /// changed.
    pub(crate) fn schedule_session_timers(&self, group: GroupId) {
        let mut sessions = self.shard(group).sessions.lock();
        sessions.iter_mut().for_each(|(session_key, session)| {
            self.schedule_session_timer(session_key, session, Timestamp(0))
        });
    }

    fn schedule_session_timer(
        &self,
        session_key: &SessionKey,
        session: &mut SessionRecord,
        not_before: Timestamp,
    ) {
        let Some(context) = self.get_context() else { return };
        if let Some(timer) = session.timer.take() {
            context.timers.cancel(timer);
        }
        let due = match session.owner {
            Incarnation(0) => session.due,
            incarnation if self.is_incarnation_active(incarnation) => Timestamp::NEVER,
            _ => Timestamp(0),
        };
        if due != Timestamp::NEVER && self.is_leader(session_key.group()) {
            let (weak_context, session_key) = (self.context.clone(), session_key.clone());
            let job = move || {
                if let Some(context) = weak_context.upgrade() {
                    queue_due_session(context, &session_key);
                }
            };
            session.timer = Some(context.timers.schedule(due.max(not_before), job));
        }
    }
}

/// Queues a session whose tasks are due, and starts a worker if there are too few.
fn queue_due_session(context: Arc<BrokerContext>, session_key: &SessionKey) {
    let Some(replication) = &context.replication else { return };
    let (waiting, worker_count) = &mut *replication.due_task_workers.0.lock();
    waiting.push_back(session_key.clone());
    if *worker_count < DUE_TASK_WORKERS_MAX {
        *worker_count += 1;
        context.spawn(run_due_sessions(context.clone()));
    }
}

async fn run_due_sessions(context: Arc<BrokerContext>) {
    let Some(replication) = &context.replication else { return };
    let next = || {
        let (waiting, worker_count) = &mut *replication.due_task_workers.0.lock();
        *worker_count -= usize::from(waiting.is_empty());
        waiting.pop_front()
    };
    while let Some(session_key) = next() {
        if let Some((handler, name)) = find_protocol_handler(&context, &session_key)
            && replication.is_leader(session_key.group())
            && !context.is_stopping()
        {
            handler.run_due_tasks(name).await;
        }
        if let Some(session) =
            replication.shard(session_key.group()).sessions.lock().get_mut(&session_key)
        {
            replication.schedule_session_timer(
                &session_key,
                session,
                context.settings.clock.now().after(DUE_TASK_RETRY_MS),
            );
        }
    }
}

pub(super) fn find_protocol_handler(
    context: &BrokerContext,
    session_key: &SessionKey,
) -> Option<(Arc<dyn ProtocolHandler>, ClientName)> {
    let (namespace, name) = session_key.split();
    let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.name() == namespace)?;
    Some((context.protocol_handlers.get(protocol).ok()?, name))
}
