//! The lifecycle of a session on this node. Every transition happens under the entry's lock.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | `New` | records with a disconnect time are restored | `Offline` |
//! | `New` | records without a disconnect time are restored | `Interrupted` |
//! | `New`, `Offline` | a CONNECT is accepted | `Connected` |
//! | `New` | the session is claimed, or an operator ends it | `Offline` |
//! | `Connected` | the connection closes or is taken over, or an operator ends it | `Interrupted` |
//! | `Interrupted` | the current time is recorded as the disconnect time | `Offline` |
//! | `Offline` | the session expires, is not stored, or is released to the cluster | `Removed` |
//! | `New` | a CONNECT is rejected, or a claim fails | `Removed` |
//! | `New`, `Interrupted`, `Offline` | the vhost is deleted | `Removed` |
//! | `Connected` | the vhost is deleted | `Discarded` |
//! | `Discarded` | the connection closes | `Removed` |
//! | `New`, `Connected` | another node claims the session | `Evicted` |
//!
//! An entry that is `Discarded`, `Removed` or `Evicted` is no longer in the registry's map. A
//! thread that found it earlier must repeat the lookup.

use std::mem;

use trivium_broker::Timestamp;

use crate::attachment::Attachment;

pub enum SessionState {
    Connected(Box<Attachment>),
    /// The session has ended with its vhost, and the core has yet to close the connection.
    Discarded(Box<Attachment>),
    /// The entry was created by a lookup, and has had no connection.
    New,
    /// The connection has ended, possibly in a crash, and no disconnect time is recorded yet.
    Interrupted,
    /// The will delay and the session expiry count from `disconnected_at`.
    Offline {
        disconnected_at: Timestamp,
    },
    Removed,
    /// Another node has claimed the session, or a change to it could not be stored.
    Evicted,
}

impl SessionState {
    pub fn is_connected(&self) -> bool {
        matches!(self, Self::Connected(_) | Self::Discarded(_))
    }

    pub fn is_removed(&self) -> bool {
        matches!(self, Self::Discarded(_) | Self::Removed | Self::Evicted)
    }

    pub fn disconnected_at(&self) -> Option<Timestamp> {
        match *self {
            Self::Offline { disconnected_at } => Some(disconnected_at),
            _ => None,
        }
    }

    #[inline]
    pub fn attachment_mut(&mut self) -> Option<&mut Attachment> {
        match self {
            Self::Connected(attachment) | Self::Discarded(attachment) => Some(attachment),
            _ => None,
        }
    }

    /// Wakes the connection and drops its attachment, if there is one.
    pub fn disconnect(&mut self) {
        let next_state = match self {
            Self::Connected(_) => Self::Interrupted,
            Self::Discarded(_) => Self::Removed,
            _ => return,
        };
        if let Some(attachment) = mem::replace(self, next_state).attachment_mut() {
            attachment.client.wake();
        }
    }

    /// Records that the entry has been removed from the map. A connection keeps its attachment.
    pub fn mark_removed(&mut self) {
        *self = match mem::replace(self, Self::Removed) {
            Self::Connected(attachment) | Self::Discarded(attachment) => {
                Self::Discarded(attachment)
            }
            Self::Evicted => Self::Evicted,
            Self::New | Self::Interrupted | Self::Offline { .. } | Self::Removed => Self::Removed,
        };
    }
}
