//! Claims, updates and releases a session, on the node that its client is connected to.

use bytes::Bytes;

use super::messages::{Query, QueryKind, RequestKind, ResponseKind};
use super::sessions::{
    ClaimedSession, SessionCommand, SessionKey, SessionLookup, find_protocol_handler,
};
use super::state::ReplicationState;
use super::{Action, GroupId, Owner};
use crate::context::connection_info::ClientName;
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;
use crate::model::error::Result;
use crate::model::ids::Incarnation;

/// Bounds the wait for an eviction. Two nodes that claim a session from each other at once would
/// otherwise deadlock.
const EVICTION_TIMEOUT_MS: u64 = 3000;

impl ReplicationState {
    pub async fn find_session(&self, session_key: SessionKey) -> Result<SessionLookup> {
        let response =
            self.query_owner(session_key.shard_leader(), QueryKind::Session(session_key)).await?;
        Ok(if let ResponseKind::Session(lookup) = response {
            lookup
        } else {
            SessionLookup::default()
        })
    }

    /// Lists the clients whose session keys begin with `prefix`.
    pub async fn list_sessions(&self, prefix: &SessionKey) -> Result<Vec<ClientName>> {
        let query_shard = |group| {
            self.query_owner(Owner::Group(group), QueryKind::SessionKeys(group, prefix.clone()))
        };
        let mut names = Vec::new();
        for response in Vec::from_iter(GroupId::iter_shards().map(query_shard)) {
            if let ResponseKind::SessionKeys(session_keys) = response.await? {
                names.extend(session_keys.iter().map(|session_key| session_key.split().1));
            }
        }
        Ok(names)
    }

    /// Takes ownership of a session, and makes its previous owner disconnect the client.
    pub async fn claim_session(&self, session_key: SessionKey) -> Result<Option<ClaimedSession>> {
        let claimed = self.send_claim(session_key.clone(), None).await?;
        let previous_owner = claimed
            .as_ref()
            .filter(|claimed| !claimed.was_owner)
            .map(|claimed| claimed.previous_owner);
        let node = previous_owner
            .and_then(|incarnation| self.incarnations.read().get(&incarnation).copied());
        if let Some(target) = node.map(Owner::Node) {
            let query = Query(QueryKind::Evict(session_key.clone()));
            let send_query = |responder| self.send_action(Action::Query(target, query, responder));
            if !matches!(
                self.begin_call_with_timeout(EVICTION_TIMEOUT_MS, send_query).await,
                Ok(ResponseKind::Done)
            ) {
                self.post_request(target, RequestKind::Evict(session_key));
            }
        }
        Ok(claimed)
    }

    /// Takes ownership of a session only if no live node has it. This node must have a replica of
    /// its shard.
    pub async fn claim_unowned_session(
        &self,
        session_key: SessionKey,
    ) -> Result<Option<ClaimedSession>> {
        let owner = self
            .shard(session_key.group())
            .sessions
            .lock()
            .get(&session_key)
            .map(|record| record.owner);
        match owner
            .filter(|&incarnation| !self.is_incarnation_active(incarnation) && self.is_active())
        {
            Some(owner) => self.send_claim(session_key, Some(owner)).await,
            None => Ok(None),
        }
    }

    /// Sets or removes a session's value. On failure, the client is disconnected before the commit
    /// token completes.
    pub fn put_session_value(
        &self,
        namespace: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> CommitToken {
        let Some(session_key) = SessionKey::from_stored_key(namespace, key) else {
            return CommitToken::DONE;
        };
        let (key, value) = (Bytes::copy_from_slice(key), value.map(Bytes::copy_from_slice));
        let command = SessionCommand::Put { incarnation: self.incarnation(), key, value };
        let (target, weak_context) = (session_key.shard_leader(), self.context.clone());
        self.submit_request(
            target,
            RequestKind::Session(session_key.clone(), command),
            move |response, completion_guard| {
                if !matches!(response, ResponseKind::Done)
                    && let Some(replication) = weak_context
                        .upgrade()
                        .as_ref()
                        .and_then(|context| context.replication.as_ref())
                {
                    replication.disconnect_session(
                        session_key,
                        matches!(response, ResponseKind::NotFound),
                        completion_guard,
                    );
                }
            },
        )
    }

    /// Sets a session's value, and waits until that is committed. Returns false if another node owns
    /// the session.
    pub async fn put_session_value_if_owner(
        &self,
        session_key: SessionKey,
        key: &[u8],
        value: &[u8],
    ) -> Result<bool> {
        let (key, value) = (Bytes::copy_from_slice(key), Some(Bytes::copy_from_slice(value)));
        let command = SessionCommand::Put { incarnation: self.incarnation(), key, value };
        let response = self
            .call_owner(session_key.shard_leader(), RequestKind::Session(session_key, command))
            .await?;
        Ok(matches!(response, ResponseKind::Done))
    }

    pub fn release_session(&self, session_key: SessionKey, due: Timestamp) {
        let command = SessionCommand::Release { incarnation: self.incarnation(), due };
        self.submit_request(
            session_key.shard_leader(),
            RequestKind::Session(session_key, command),
            |_, _| (),
        );
    }

    /// Disconnects the session's client, unless this node owns the session again by then. Drops
    /// `guard` afterwards.
    pub(crate) fn evict_session(&self, session_key: SessionKey, guard: impl Send + 'static) {
        self.disconnect_session(session_key, true, guard);
    }

    fn disconnect_session(
        &self,
        session_key: SessionKey,
        unless_owned: bool,
        guard: impl Send + 'static,
    ) {
        let Some(context) = self.get_context() else { return };
        let Some((handler, name)) = find_protocol_handler(&context, &session_key) else { return };
        context.spawn(async move {
            handler.evict(name, unless_owned).await;
            drop(guard);
        });
    }

    async fn send_claim(
        &self,
        session_key: SessionKey,
        only_from: Option<Incarnation>,
    ) -> Result<Option<ClaimedSession>> {
        let command = SessionCommand::Claim { incarnation: self.incarnation(), only_from };
        let response = self
            .call_owner(session_key.shard_leader(), RequestKind::Session(session_key, command))
            .await?;
        Ok(if let ResponseKind::Claimed(claimed) = response { Some(claimed) } else { None })
    }
}
