//! Applies a [batch](CatalogCommand::Batch) of commands, which were valid when they were recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;

use super::Broker;
use super::catalog::build_no_vhost_error;
use crate::context::catalog_command::{CatalogCommand, CatalogResult};
use crate::model::error::Result;
use crate::vhost::Vhost;
use crate::vhost::command::{BindingSpec, VhostCommand};

/// A resource that a batch creates, with its vhost's name if it has one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Created<'a> {
    User(&'a str),
    Vhost(&'a str),
    Exchange(&'a str, &'a str),
    Queue(&'a str, &'a str),
}

impl Broker {
    /// Applies `commands` in one write, unless a change since their recording conflicts with any of
    /// them.
    pub(crate) fn apply_batch(&self, commands: Vec<CatalogCommand>) -> Result<CatalogResult> {
        let _atomic_guard = self.context().store.begin_nested_atomic_write();
        let commands = self.remove_redundant_commands(commands);
        self.check_batch(&commands)?;
        self.context().is_applying_batch.store(true, SeqCst);
        let (mut batch_result, mut vhosts_with_policy_changes) =
            (Ok(CatalogResult::default()), BTreeSet::new());
        for command in commands {
            let result = match command {
                // A policy that a later one overrides must not truncate any queue in the meantime.
                CatalogCommand::Vhost(
                    name,
                    VhostCommand::SetPolicy { kind, name: policy_name, policy },
                ) => {
                    let vhost = self.find_vhost(&name).ok_or_else(|| build_no_vhost_error(&name));
                    vhosts_with_policy_changes.insert(name);
                    vhost
                        .and_then(|vhost| vhost.store_policy(kind, &policy_name, policy.as_deref()))
                        .map(drop)
                }
                command => self.apply_command(command).map(drop),
            };
            batch_result = batch_result.and_then(|catalog_result| result.map(|()| catalog_result));
        }
        self.context().is_applying_batch.store(false, SeqCst);
        for vhost in self.list_vhosts() {
            match vhosts_with_policy_changes.contains(&*vhost.name) {
                true => vhost.apply_policies(),
                false => vhost.refresh_binding_filters(None),
            }
        }
        batch_result
    }

    /// Keeps only the last version of a user's permissions in a vhost, since an earlier one may
    /// lack its topic permissions. Drops commands for existing bindings, which would lose their
    /// authors.
    fn remove_redundant_commands(&self, mut commands: Vec<CatalogCommand>) -> Vec<CatalogCommand> {
        let mut seen_permissions = BTreeSet::new();
        commands.reverse();
        commands.retain(|command| match command {
            CatalogCommand::SetPermissions { user, vhost, .. } => {
                seen_permissions.insert((user.clone(), vhost.clone()))
            }
            CatalogCommand::Vhost(name, VhostCommand::Bind(spec)) => {
                !self.find_vhost(name).is_some_and(|vhost| vhost.has_binding(spec))
            }
            _ => true,
        });
        commands.reverse();
        commands
    }

    fn check_batch(&self, commands: &[CatalogCommand]) -> Result<()> {
        let (mut created, mut new_binding_counts) = (BTreeSet::new(), BTreeMap::new());
        for command in commands {
            match command {
                CatalogCommand::PutUser { name, old, .. }
                    if created.insert(Created::User(name)) =>
                {
                    self.check_user_unchanged(name, old.as_deref())?;
                }
                CatalogCommand::AddVhost(name) => _ = created.insert(Created::Vhost(name)),
                CatalogCommand::SetPermissions { user, .. }
                    if !created.contains(&Created::User(user)) =>
                {
                    self.context().users.get_or_error(user)?;
                }
                _ => {}
            }
            if let CatalogCommand::SetPermissions { vhost: name, .. }
            | CatalogCommand::Vhost(name, _) = command
            {
                match (self.find_vhost(name), command) {
                    (Some(vhost), CatalogCommand::Vhost(_, command)) => {
                        check_batched_command(&vhost, name, command, &mut created)?;
                        if let VhostCommand::Bind(_) = command {
                            let count = new_binding_counts.entry(name).or_insert(0);
                            *count += 1;
                            vhost.check_binding_capacity(*count)?;
                        }
                    }
                    (None, _) if !created.contains(&Created::Vhost(name)) => {
                        return Err(build_no_vhost_error(name));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Redeclaring an existing resource changes nothing, and fails if the options differ.
fn check_batched_command<'a>(
    vhost: &Vhost,
    vhost_name: &'a str,
    command: &'a VhostCommand,
    created: &mut BTreeSet<Created<'a>>,
) -> Result<()> {
    let (item, exists) = match command {
        VhostCommand::DeclareExchange { name, .. } => {
            (Created::Exchange(vhost_name, name), vhost.find_exchange(name).is_ok())
        }
        VhostCommand::DeclareQueue { name, .. } => {
            (Created::Queue(vhost_name, name), vhost.find_queue(name).is_ok())
        }
        VhostCommand::Bind(spec @ BindingSpec { source, target, is_to_exchange, .. }) => {
            if !created.contains(&Created::Exchange(vhost_name, source)) {
                vhost.find_exchange(source)?;
            }
            let kind = if *is_to_exchange { Created::Exchange } else { Created::Queue };
            if !created.contains(&kind(vhost_name, target)) {
                vhost.find_binding_target(spec)?;
            }
            return Ok(());
        }
        _ => return Ok(()),
    };
    created.insert(item);
    if exists { vhost.apply_command(command.clone()).map(drop) } else { Ok(()) }
}
