//! Commands that change the definitions. A single node applies each at once. A cluster orders them
//! through Raft, and each node applies them in that order.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::commit_token::CommitToken;
use crate::model::ids::Id;
use crate::vhost::command::VhostCommand;

/// A change to the definitions. Users and permissions are in their stored encoding. Peers and
/// stored Raft entries identify a variant by its index, so a new one goes at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum CatalogCommand {
    /// With `old`, applies only if that is the user's current record; an empty one means no user.
    PutUser {
        name: String,
        old: Option<Bytes>,
        new: Bytes,
    },
    DeleteUser(String),
    SetPermissions {
        user: String,
        vhost: String,
        patterns: Bytes,
    },
    SetParameter {
        name: String,
        value: Option<Bytes>,
    },
    AddVhost(String),
    DeleteVhost(String),
    Vhost(String, VhostCommand),
    /// Commands that are applied together, or not at all.
    Batch(Vec<CatalogCommand>),
}

/// The result of a [`CatalogCommand`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct CatalogResult {
    /// The command created or removed something.
    pub is_created_or_removed: bool,
    /// The queue that was declared.
    pub queue: Option<Id>,
    /// Covers the command on a single node. A cluster responds only once it is committed.
    #[serde(skip)]
    pub commit_token: CommitToken,
}

impl From<bool> for CatalogResult {
    fn from(is_created_or_removed: bool) -> Self {
        Self { is_created_or_removed, ..Self::default() }
    }
}

impl From<CommitToken> for CatalogResult {
    fn from(commit_token: CommitToken) -> Self {
        Self { commit_token, ..Self::default() }
    }
}

impl CatalogCommand {
    pub fn payload_bytes(&self) -> usize {
        match self {
            Self::SetParameter { value: Some(bytes), .. }
            | Self::SetPermissions { patterns: bytes, .. } => bytes.len(),
            Self::Vhost(_, command) => command.payload_bytes(),
            Self::Batch(commands) => {
                commands.iter().map(|command| size_of::<Self>() + command.payload_bytes()).sum()
            }
            _ => 0,
        }
    }

    /// Returns the command that sets the stored `key` to `value`. Exchanges, queues and bindings
    /// have none, since they must keep their ids.
    pub fn from_stored_value(key: &[u8], value: Option<&[u8]>) -> Option<Self> {
        let (&prefix, key) = key.split_first()?;
        let to_text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (name, rest) = match memchr::memchr(0, key) {
            Some(end) => (to_text(&key[..end]), Some(&key[end + 1..])),
            None => (to_text(key), None),
        };
        Some(match (prefix, rest, value.map(Bytes::copy_from_slice)) {
            (b'u', None, Some(new)) => Self::PutUser { name, old: None, new },
            (b'u', None, None) => Self::DeleteUser(name),
            (b'u', Some(vhost), patterns) => Self::SetPermissions {
                user: name,
                vhost: to_text(vhost),
                patterns: patterns.unwrap_or_default(),
            },
            (b'g', _, value) => Self::SetParameter { name: to_text(key), value },
            (b'v', None, Some(options)) => Self::Vhost(name, VhostCommand::Configure(options)),
            (b'v', None, None) => Self::DeleteVhost(name),
            (_, Some(rest), value) => {
                Self::Vhost(name, VhostCommand::from_stored_value(prefix, rest, value)?)
            }
            _ => return None,
        })
    }
}
