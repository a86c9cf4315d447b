//! Applies many changes to the definitions atomically: after an error or a crash, none has taken
//! effect.

use tracing::subscriber::NoSubscriber;

use super::Admin;
use crate::auth::user::Tag;
use crate::broker::Broker;
use crate::context::catalog_command::CatalogCommand;
use crate::model::error::{Error, Result, broker_error};
use crate::model::ids::Id;
use crate::queue::QueueOptions;
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;

impl Admin {
    /// Runs `make_changes` on an in-memory copy of the definitions. If it succeeds, the changes that
    /// it made there are applied to the broker in one write. They may add and update definitions,
    /// and must not delete any. Blocks until they are on disk.
    pub fn apply_atomically<E: From<Error>>(
        &self,
        make_changes: impl FnOnce(&Admin) -> Result<(), E>,
    ) -> Result<(), E> {
        self.require(Tag::Administrator)?;
        let context = self.broker.context();
        let _edit_guard = context.edit_lock.lock();
        let mut commands = {
            let _log_guard = tracing::subscriber::set_default(NoSubscriber::new());
            let copy = copy_definitions(&self.broker)?;
            *copy.context().recorded_commands.lock() = Some(Vec::new());
            let result = make_changes(&copy.admin());
            let commands = copy.context().recorded_commands.lock().take().unwrap_or_default();
            copy.close().map_err(Error::from)?;
            result.map(|()| commands)?
        };
        // A transient queue lives on the node of the client that declares it.
        let local_client_id = context.new_client_id();
        for command in &mut commands {
            if let CatalogCommand::Vhost(_, VhostCommand::DeclareQueue { client, .. }) = command {
                *client = local_client_id;
            }
        }
        self.broker.submit_command(CatalogCommand::Batch(commands))?;
        Ok(self.sync()?)
    }
}

/// Returns an in-memory broker with those of `broker`'s definitions that a change can depend on or
/// conflict with. Bindings, policies and parameters are not copied.
fn copy_definitions(broker: &Broker) -> Result<Broker> {
    let mut settings = broker.settings().clone();
    (settings.access.first_administrator, settings.access.creates_guest) = (None, false);
    let copy = Broker::in_memory(settings)
        .map_err(|error| broker_error!(Storage, "cannot copy the definitions: {error}"))?;
    for vhost in copy.list_vhosts() {
        copy.apply_command(CatalogCommand::DeleteVhost(vhost.name.to_string()))?;
    }
    for vhost in broker.list_vhosts() {
        copy.apply_command(CatalogCommand::AddVhost(vhost.name.to_string()))?;
        copy_topology(&vhost, &copy.find_vhost(&vhost.name).expect("the vhost was just added"))?;
    }
    for command in broker.export_users() {
        match copy.apply_command(command) {
            // The permissions are for a vhost that was added after the vhosts were copied.
            Ok(_) | Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(copy)
}

fn copy_topology(original: &Vhost, copy: &Vhost) -> Result<()> {
    for exchange in original.list_exchanges() {
        // Declaring fails for a predeclared exchange, and for one whose plugin is missing.
        let _ = copy.declare_exchange(&exchange.name, exchange.options.clone());
    }
    for queue in original.list_queues() {
        let options = QueueOptions::clone(&queue.options);
        copy.declare_queue(&queue.name, true, options, Id(0), None)?;
    }
    copy.configure(original.options())
}
