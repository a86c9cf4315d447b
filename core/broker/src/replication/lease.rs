//! The lease that lets this node route by its copy of the catalog.
//!
//! A catalog command is confirmed without an unresponsive node. That node, frozen or partitioned,
//! would route by stale bindings and confirm messages that it drops. So a node routes only shortly
//! after it has caught up.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::messages::{Request, RequestKind, Response, ResponseKind};
use super::state::ReplicationState;
use super::{Action, GroupId, Owner, Responder};
use crate::model::clock::Timestamp;
use crate::model::commit_token::CommitToken;

/// Shorter than the timeout after which the other nodes proceed without an unresponsive one.
const LEASE_MS: u64 = 1000;

#[derive(Default)]
pub(super) struct Lease {
    /// [`LEASE_MS`] after the latest successful renewal was requested, however long that took.
    expires_at: AtomicU64,
    /// When an early renewal was last requested.
    requested_at: AtomicU64,
    /// The renewal that publishers wait for once the lease has expired.
    pending_renewal: Mutex<CommitToken>,
}

impl ReplicationState {
    /// Whether publishes that were received by `time` may be routed. Any catalog command that this
    /// node has missed was confirmed after that, so this holds even once the lease has expired.
    pub fn has_lease_at(&self, time: Timestamp) -> bool {
        time.0 < self.lease.expires_at.load(Relaxed)
    }

    /// Requests a renewal if half of the lease has passed, and returns its commit token if the
    /// lease has expired. Only publishing renews the lease.
    pub fn renew_lease(&self, now: Timestamp) -> Option<CommitToken> {
        let (lease, catalog) = (&self.lease, Owner::Group(GroupId::CATALOG));
        let remaining_ms = lease.expires_at.load(Relaxed).saturating_sub(now.0);
        if remaining_ms > LEASE_MS / 2 {
            return None;
        }
        let (expires_at, context) = (now.after(LEASE_MS), self.context.clone());
        let renew = move |response| {
            if let (ResponseKind::Done, Some(context)) = (response, context.upgrade())
                && let Some(ReplicationState { lease, .. }) = context.replication.as_deref()
            {
                lease.expires_at.fetch_max(expires_at.0, Relaxed);
            }
        };
        let mut pending_renewal = lease.pending_renewal.lock();
        if remaining_ms == 0 {
            if self.pending_requests.is_done(*pending_renewal) {
                *pending_renewal =
                    self.submit_request(catalog, RequestKind::Barrier, move |response, _guard| {
                        renew(response)
                    });
            }
            return Some(*pending_renewal);
        }
        if lease.requested_at.load(Relaxed) + LEASE_MS / 2 <= now.0 {
            lease.requested_at.store(now.0, Relaxed);
            let responder = Responder::new(move |Response(response)| renew(response));
            self.send_action(Action::Submit(catalog, Request(RequestKind::Barrier), responder));
        }
        None
    }
}
