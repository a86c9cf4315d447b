//! Adding, changing and deleting vhosts.

use std::sync::Arc;

use pollster::FutureExt;

use super::Admin;
use crate::auth::user::Tag;
use crate::context::catalog_command::CatalogCommand;
use crate::model::counts::Counts;
use crate::model::error::{Result, broker_error};
use crate::model::protocol::Protocol;
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;
use crate::vhost::options::{VhostOptions, check_vhost_name};

/// A vhost.
#[derive(Clone)]
pub struct VhostView(Arc<Vhost>);

/// The activity of one protocol's clients in a vhost.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// The protocol.
    pub protocol: Protocol,
    /// How many clients are connected.
    pub connections: usize,
    /// The message counters of current and past connections.
    pub counts: Counts,
}

impl VhostView {
    /// The vhost's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The vhost's description and limits.
    pub fn options(&self) -> VhostOptions {
        self.0.options()
    }

    /// Yields each protocol's activity in the vhost. Iterates over every connection.
    pub fn traffic(&self) -> impl Iterator<Item = Traffic> + use<> {
        let traffic = Protocol::ALL.into_iter().zip(self.0.connections.get_traffic());
        traffic.map(|(protocol, (connections, counts))| Traffic { protocol, connections, counts })
    }
}

impl Admin {
    /// Lists the vhosts that the user may see, sorted by name.
    pub fn vhosts(&self) -> Vec<VhostView> {
        self.select_vhosts(None).into_iter().flatten().map(VhostView).collect()
    }

    /// Returns the vhost called `name`, if the user may see it.
    pub fn vhost(&self, name: &str) -> Result<VhostView> {
        self.find_vhost(name).map(VhostView)
    }

    /// Creates a vhost unless it exists, and returns whether it is new. Its creator gets all
    /// permissions in it.
    pub fn add_vhost(&self, name: &str) -> Result<bool> {
        self.require(Tag::Administrator)?;
        check_vhost_name(name)?;
        let is_new = self
            .broker
            .submit_command(CatalogCommand::AddVhost(name.into()))?
            .is_created_or_removed;
        if is_new {
            self.broker.grant_creator_permissions(&self.user, name);
        }
        Ok(is_new)
    }

    /// Updates a vhost's description or limits. A new limit does not close or delete anything that
    /// exists.
    pub fn configure_vhost(
        &self,
        name: &str,
        update: impl FnOnce(&mut VhostOptions),
    ) -> Result<()> {
        self.require(Tag::Administrator)?;
        let (vhost, _edit_guard) = (self.find_vhost(name)?, self.broker.context().edit_lock.lock());
        let mut options = vhost.options();
        update(&mut options);
        vhost.submit_command(VhostCommand::Configure(options.encode().into())).block_on().map(drop)
    }

    /// Deletes a vhost with all that is in it, and closes its connections. Fails with
    /// `PreconditionFailed` if it is protected from deletion.
    pub fn delete_vhost(&self, name: &str) -> Result<()> {
        self.require(Tag::Administrator)?;
        if self.find_vhost(name)?.options().is_protected_from_deletion {
            return Err(broker_error!(
                PreconditionFailed,
                "Refusing to delete virtual host '{name}' because it is protected from deletion"
            ));
        }
        self.broker.submit_command(CatalogCommand::DeleteVhost(name.into()))?;
        // A cluster's sessions are in its shards, where applying the change could not reach them.
        if self.broker.is_clustered() {
            self.broker.context().protocol_handlers.remove_sessions(name);
        }
        Ok(())
    }
}
