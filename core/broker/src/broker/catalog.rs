//! Applies catalog commands to the definitions.

use pollster::FutureExt;

use super::Broker;
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::model::error::{Error, Result, broker_error};
use crate::vhost::Vhost;
use crate::vhost::options::VhostOptions;

impl Broker {
    /// Applies `command`. In a cluster this blocks, so the caller must hold no lock that applying a
    /// command takes.
    pub(crate) fn submit_command(&self, command: CatalogCommand) -> Result<CatalogResult> {
        match &self.context().replication {
            Some(replication) => {
                replication.call_catalog(command).wait_for_catalog_result().block_on()
            }
            None => {
                self.context().record_command(|| command.clone());
                self.apply_command(command)
            }
        }
    }

    /// Applies `command` locally. The result depends only on the definitions, which are equal on
    /// every node.
    pub(crate) fn apply_command(&self, command: CatalogCommand) -> Result<CatalogResult> {
        let context = self.context();
        match command {
            CatalogCommand::PutUser { name, old, new } => {
                self.store_user(&name, old.as_deref(), &new).map(Into::into)
            }
            CatalogCommand::DeleteUser(name) => self.delete_user(&name).map(|()| true.into()),
            CatalogCommand::SetPermissions { user, vhost, patterns } => {
                let vhost = self.find_vhost(&vhost).ok_or_else(|| build_no_vhost_error(&vhost))?;
                self.store_permissions(&user, &vhost, &patterns).map(|()| CatalogResult::default())
            }
            CatalogCommand::SetParameter { name, value } => {
                let existed = context.parameters.set(&context.store, &name, value.as_deref());
                Ok((existed != value.is_some()).into())
            }
            CatalogCommand::AddVhost(name) => self.add_vhost(&name).map(Into::into),
            CatalogCommand::DeleteVhost(name) => self.delete_vhost(&name).map(|()| true.into()),
            CatalogCommand::Batch(commands) => self.apply_batch(commands),
            CatalogCommand::Vhost(vhost, command) => match self.find_vhost(&vhost) {
                Some(vhost) => vhost.apply_command(command),
                None => Err(broker_error!(NotAllowed, "vhost {vhost} not found")),
            },
        }
    }

    /// Creates an empty vhost `name` unless it exists, for definitions that come from a peer.
    pub(crate) fn ensure_vhost(&self, name: &str) {
        let create_vhost = || Vhost::new(name, VhostOptions::default(), self.0.context.clone());
        self.0.vhosts.write().entry(name.into()).or_insert_with(create_vhost);
    }

    fn add_vhost(&self, name: &str) -> Result<bool> {
        let mut vhosts = self.0.vhosts.write();
        if vhosts.contains_key(name) {
            return Ok(false);
        }
        let vhost = Vhost::new(name, VhostOptions::default(), self.0.context.clone());
        vhost.initialize()?;
        vhosts.insert(name.into(), vhost);
        Ok(true)
    }

    fn delete_vhost(&self, name: &str) -> Result<()> {
        let vhost = self
            .find_vhost(name)
            .filter(|vhost| vhost.begin_deletion())
            .ok_or_else(|| build_no_vhost_error(name))?;
        let atomic_guard = self.context().store.begin_nested_atomic_write();
        self.revoke_vhost_permissions(name);
        vhost.delete()?;
        // The lock order puts session locks before an atomic write, so the write ends before
        // sessions are removed. After a crash, recovery removes the sessions of deleted vhosts.
        drop(atomic_guard);
        if self.context().replication.is_none() {
            self.context().protocol_handlers.remove_sessions(name);
        }
        // Only now may the name be reused, or the new vhost's records would mix with this one's.
        self.0.vhosts.write().remove(name);
        Ok(())
    }
}

pub(crate) fn build_no_vhost_error(name: &str) -> Error {
    broker_error!(NotFound, "no vhost '{name}'")
}
