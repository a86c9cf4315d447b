//! The catalog commands that apply within one vhost.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::bindings::BindingTarget;
use super::exchanges::ExchangeOptions;
use super::options::VhostOptions;
use super::{Vhost, policies, queue_references};
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::model::message::table::{Table, TableBuf};
use crate::model::policy::PolicyKind;
use crate::queue::{Queue, QueueOptions};
use crate::replication::calls::{PendingResponse, build_unavailable_error};
use crate::replication::messages::RequestKind;
use crate::replication::{GroupId, Owner};

/// A change to a vhost's definitions. Options and policies are in their stored encoding. A new
/// variant goes at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum VhostCommand {
    Configure(Bytes),
    SetPolicy {
        kind: PolicyKind,
        name: String,
        policy: Option<Bytes>,
    },
    DeclareExchange {
        name: String,
        options: ExchangeOptions,
    },
    DeleteExchange {
        name: String,
        if_unused: bool,
    },
    /// A server-generated name is not validated.
    DeclareQueue {
        name: String,
        is_server_named: bool,
        options: QueueOptions,
        client: Id,
    },
    DeleteQueue(Id),
    Bind(BindingSpec),
    Unbind(BindingSpec),
    Retain(Message, Timestamp),
    ClearRetained(Bytes),
    /// Adds or removes a reference that keeps a queue alive.
    SetQueueReference {
        queue: String,
        reference: String,
        is_added: bool,
    },
    /// Deletes `queue` if it is exclusive to `client`.
    DeleteExclusiveQueue {
        queue: String,
        client: Id,
    },
    /// [`VhostCommand::Bind`], with the record of its [author](crate::vhost::authors).
    BindAs(BindingSpec, TableBuf),
    /// [`VhostCommand::DeclareQueue`], with the record of its author.
    DeclareQueueAs {
        name: String,
        is_server_named: bool,
        options: QueueOptions,
        client: Id,
        author: TableBuf,
    },
}

pub(crate) enum SubmittedCommand {
    Finished(Result<CatalogResult>),
    Sent(PendingResponse),
}

impl SubmittedCommand {
    /// Waits until the command has been applied or has failed.
    pub async fn wait(&mut self) -> Result<CatalogResult> {
        if let Self::Sent(response) = self {
            *self = Self::Finished(response.wait_for_catalog_result().await);
        }
        self.get_result()
    }

    /// Returns the result, which is an error while the command is pending.
    pub fn get_result(&self) -> Result<CatalogResult> {
        match self {
            Self::Finished(result) => result.clone(),
            Self::Sent(_) => Err(build_unavailable_error()),
        }
    }
}

/// A binding, as a client names it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BindingSpec {
    pub source: String,
    pub target: String,
    pub is_to_exchange: bool,
    pub key: String,
    pub arguments: TableBuf,
    pub client: Id,
}

impl VhostCommand {
    pub fn payload_bytes(&self) -> usize {
        match self {
            Self::Retain(message, _) => message.as_bytes().len(),
            Self::Bind(spec) | Self::Unbind(spec) => spec.key.len(),
            Self::BindAs(spec, author) => spec.key.len() + author.as_table().as_bytes().len(),
            _ => 0,
        }
    }

    /// Returns the command that sets a stored key to `value`. The key is `prefix`, the vhost's name
    /// and `rest`.
    pub fn from_stored_value(prefix: u8, rest: &[u8], value: Option<Bytes>) -> Option<Self> {
        Some(match (prefix, value) {
            (policies::PREFIX, policy) => {
                let (&kind, name) = rest.split_first()?;
                let kind = *[PolicyKind::User, PolicyKind::Operator].get(usize::from(kind))?;
                Self::SetPolicy { kind, name: str::from_utf8(name).ok()?.into(), policy }
            }
            (queue_references::PREFIX, value) => {
                let (queue, reference) = str::from_utf8(rest).ok()?.split_once('\0')?;
                Self::SetQueueReference {
                    queue: queue.into(),
                    reference: reference.into(),
                    is_added: value.is_some(),
                }
            }
            _ => return None,
        })
    }
}

impl Vhost {
    /// Applies `command`, in a cluster on every reachable node.
    pub async fn submit_command(&self, command: VhostCommand) -> Result<CatalogResult> {
        self.begin_command(command).wait().await
    }

    /// Applies `command` on a single node, and sends it in a cluster.
    pub fn begin_command(&self, command: VhostCommand) -> SubmittedCommand {
        let Some(replication) = &self.context.replication else {
            self.context
                .record_command(|| CatalogCommand::Vhost(self.name.to_string(), command.clone()));
            return SubmittedCommand::Finished(self.apply_command(command));
        };
        match self.check_not_deleted() {
            Ok(()) => SubmittedCommand::Sent(
                replication.call_catalog(CatalogCommand::Vhost(self.name.to_string(), command)),
            ),
            Err(error) => SubmittedCommand::Finished(Err(error)),
        }
    }

    /// Applies `command` without waiting for it or reporting its result.
    pub fn post_command(&self, command: VhostCommand) {
        let Some(replication) = &self.context.replication else {
            return drop(self.apply_command(command));
        };
        let command = CatalogCommand::Vhost(self.name.to_string(), command);
        replication.post_request(Owner::Group(GroupId::CATALOG), RequestKind::Catalog(command));
    }

    pub fn apply_command(&self, command: VhostCommand) -> Result<CatalogResult> {
        Ok(match command {
            VhostCommand::Configure(options) => {
                self.configure(VhostOptions::decode(Table::new_unchecked(&options)))?;
                CatalogResult::default()
            }
            VhostCommand::SetPolicy { kind, name, policy } => {
                let existed = self.store_policy(kind, &name, policy.as_deref())?;
                self.apply_policy_change(kind, &name);
                (existed != policy.is_some()).into()
            }
            VhostCommand::DeclareExchange { name, options } => {
                self.declare_exchange(&name, options)?.into()
            }
            VhostCommand::DeleteExchange { name, if_unused } => {
                self.delete_exchange(&name, if_unused)?.into()
            }
            VhostCommand::DeclareQueue { name, is_server_named, options, client } => {
                self.declare_queue(&name, is_server_named, options, client, None)?.into()
            }
            VhostCommand::DeclareQueueAs { name, is_server_named, options, client, author } => {
                self.declare_queue(&name, is_server_named, options, client, Some(author))?.into()
            }
            VhostCommand::DeleteQueue(id) => {
                if let Some(queue) = self.find_queue_by_id(id) {
                    self.remove_queue(&queue);
                }
                self.get_last_change_token().into()
            }
            VhostCommand::DeleteExclusiveQueue { queue, client } => {
                let owned = self
                    .find_queue(&queue)
                    .ok()
                    .filter(|queue| queue.get_exclusive_client() == Some(client));
                if let Some(queue) = owned {
                    self.remove_queue(&queue);
                }
                CatalogResult::default()
            }
            VhostCommand::Bind(spec) => self.bind_spec(&spec, None)?,
            VhostCommand::BindAs(spec, author) => self.bind_spec(&spec, Some(author))?,
            VhostCommand::Unbind(spec) => {
                let target = ignore_not_found(self.find_binding_target(&spec))?;
                self.unbind(&spec.source, target, &spec.key, spec.arguments.as_table()).into()
            }
            VhostCommand::Retain(message, deadline) => {
                self.retained.insert(self, message, deadline)?.into()
            }
            VhostCommand::ClearRetained(key) => self.retained.remove(&key).into(),
            VhostCommand::SetQueueReference { queue, reference, is_added } => {
                self.queue_references.set(self, queue, reference, is_added)?.into()
            }
        })
    }

    /// Returns the queue that a declaration's `result` refers to, unless it has been deleted since.
    pub fn find_declared_queue(&self, result: CatalogResult) -> Option<Arc<Queue>> {
        self.find_queue_by_id(result.queue?)
    }

    fn bind_spec(&self, spec: &BindingSpec, author: Option<TableBuf>) -> Result<CatalogResult> {
        let (key, arguments) = (&spec.key, spec.arguments.as_table());
        Ok(self
            .bind(&spec.source, || self.find_binding_target(spec), key, arguments, author)?
            .into())
    }

    pub fn find_binding_target(&self, spec: &BindingSpec) -> Result<BindingTarget> {
        match spec.is_to_exchange {
            true => self.find_exchange(&spec.target).map(BindingTarget::Exchange),
            false => {
                self.find_queue_for_client(&spec.target, spec.client).map(BindingTarget::Queue)
            }
        }
    }
}

/// A declared queue, and whether it is new.
impl From<(Arc<Queue>, bool)> for CatalogResult {
    fn from((queue, is_new): (Arc<Queue>, bool)) -> Self {
        Self {
            is_created_or_removed: is_new,
            queue: Some(queue.id),
            commit_token: queue.commit_token,
        }
    }
}

/// Converts a `NotFound` error to `None`, for idempotent deletions.
pub(crate) fn ignore_not_found<T>(lookup: Result<T>) -> Result<Option<T>> {
    match lookup {
        Err(Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    }
}
