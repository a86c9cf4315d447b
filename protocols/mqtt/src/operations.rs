//! The futures of a connection that may wait for the cluster or for their session's lock.

use std::borrow::Cow;
use std::sync::Arc;

use trivium_broker::CommitToken;
use trivium_broker::adapter::{Operation, Output};

use crate::handler::{Continuation, HandlerOutcome};
use crate::registry::{Attached, LockedEntry, Registry, SessionHandle};
use crate::session::Name;
use crate::wire::{MqttError, ReasonCode, Version};

/// The result of a connection's operation.
pub enum Completion {
    /// The result of a CONNECT, and the properties for its CONNACK.
    Attached(trivium_broker::Result<Attached>, Vec<u8>),
    /// The session's lock was released, so the handler tries to acquire it again.
    Unlocked,
    /// A handler's result after its continuation, and its output.
    Handled(HandlerResult, Output),
    Detached {
        cause: Option<CloseCause>,
        /// `None` if the connection had no session.
        client_name: Option<Name>,
        is_evicted: bool,
    },
}

pub struct HandlerResult {
    pub outcome: Result<HandlerOutcome, MqttError>,
    /// The commit token that the handler's output waits for.
    pub commit_token: CommitToken,
}

/// Why the broker closes a connection.
pub struct CloseCause {
    pub reason: ReasonCode,
    pub text: Cow<'static, str>,
}

impl From<MqttError> for CloseCause {
    fn from(error: MqttError) -> Self {
        Self { reason: error.reason, text: error.text.into() }
    }
}

pub async fn wait_for_lock(session_handle: SessionHandle) -> Completion {
    drop(session_handle.entry.lock().await);
    Completion::Unlocked
}

/// Runs the `continuation` of a handler, for which `entry` has been locked throughout. If that fails, the
/// handler's output is dropped, since it may acknowledge changes that have been undone.
pub async fn continue_handler(
    registry: Arc<Registry>,
    mut entry: LockedEntry,
    continuation: Continuation,
    version: Version,
    (mut result, mut output): (HandlerResult, Output),
) -> Completion {
    let attached = entry.get_connected().expect("the session was attached when it was locked");
    if let Err(error) =
        continuation.run(&registry, attached, version, &mut result.commit_token).await
    {
        (result.outcome, output) = (Err(error), Output::default());
    }
    Completion::Handled(result, output)
}

/// Waits for the connection's current `operation`, which may attach it, and then detaches it.
pub async fn detach(
    registry: Arc<Registry>,
    operation: Option<Box<Operation<Completion>>>,
    mut session_handle: Option<SessionHandle>,
    cause: Option<CloseCause>,
) -> Completion {
    if let Some(operation) = operation
        && let Completion::Attached(Ok(attached), _) = operation.await
    {
        session_handle = Some(attached.session_handle);
    }
    let Some(session_handle) = session_handle else {
        return Completion::Detached { cause, client_name: None, is_evicted: false };
    };
    let entry = registry.detach(&session_handle).await;
    let client_name = Some(entry.session.name.clone());
    Completion::Detached { cause, client_name, is_evicted: entry.is_evicted() }
}
