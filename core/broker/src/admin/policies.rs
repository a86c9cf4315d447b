//! Setting and listing policies.

use std::sync::Arc;

use pollster::FutureExt;

use super::Admin;
use crate::auth::permissions::{Permission, RequiredKeys};
use crate::auth::user::Tag;
use crate::model::error::{Result, broker_error};
use crate::model::message::table::Value;
use crate::model::policy::{ALTERNATE_EXCHANGE_KEY, Policy, PolicyKind};
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;

impl Admin {
    /// Lists the policies of `kind` in `vhost`, or in all vhosts, each with its vhost's name.
    pub fn policies(
        &self,
        vhost: Option<&str>,
        kind: PolicyKind,
    ) -> Result<Vec<(String, Arc<Policy>)>> {
        self.require(Tag::Policymaker).or_else(|_| self.require(Tag::Monitoring))?;
        let list_policies = |vhost: Arc<Vhost>| {
            let policies = vhost.list_policies().into_iter().filter(|policy| policy.kind == kind);
            policies.map(move |policy| (vhost.name.to_string(), policy))
        };
        Ok(self.select_vhosts(vhost)?.into_iter().flat_map(list_policies).collect())
    }

    /// Sets a policy, and applies it to existing queues and exchanges. Returns whether it is new.
    pub fn set_policy(&self, vhost: &str, policy: Policy) -> Result<bool> {
        let (kind, name) = (policy.kind, policy.name.clone());
        let vhost = self.find_vhost_for_policy(vhost, kind)?;
        policy.check()?;
        if !self.user.has(Tag::Administrator) {
            self.check_policy_exchanges(&vhost.name, &policy)?;
        }
        let policy = Some(policy.encode().into());
        Ok(vhost
            .submit_command(VhostCommand::SetPolicy { kind, name, policy })
            .block_on()?
            .is_created_or_removed)
    }

    /// Removes a policy.
    pub fn delete_policy(&self, vhost: &str, kind: PolicyKind, name: &str) -> Result<()> {
        let vhost = self.find_vhost_for_policy(vhost, kind)?;
        vhost
            .submit_command(VhostCommand::SetPolicy { kind, name: name.into(), policy: None })
            .block_on()?
            .is_created_or_removed
            .then_some(())
            .ok_or_else(|| vhost.build_not_found_error("policy", name))
    }

    /// Rejects a policy that would route messages with keys that the user may not write.
    fn check_policy_exchanges(&self, vhost: &str, policy: &Policy) -> Result<()> {
        let (mut client, definition) = (self.client(vhost)?, policy.definition.as_table());
        for key in ["dead-letter-exchange", ALTERNATE_EXCHANGE_KEY] {
            if let Some(exchange) = definition.get(key).and_then(Value::as_text) {
                client.check_keys(Permission::Write, exchange, RequiredKeys::All)?;
            }
        }
        // A dead-letter or alternate exchange may be bound to any other exchange, now or later.
        let route_keys =
            ["dead-letter-exchange", "dead-letter-routing-key", ALTERNATE_EXCHANGE_KEY];
        if route_keys.iter().any(|key| definition.get(key).is_some()) {
            client.check_no_write_patterns()?;
        }
        Ok(())
    }

    fn find_vhost_for_policy(&self, name: &str, kind: PolicyKind) -> Result<Arc<Vhost>> {
        self.require(if kind == PolicyKind::User { Tag::Policymaker } else { Tag::Administrator })?;
        let vhost = self.find_vhost(name)?;
        // Monitoring lets a user see all vhosts, and change none.
        match self.user.has(Tag::Administrator) || self.user.may_access_vhost(name) {
            true => Ok(vhost),
            false => Err(broker_error!(AccessRefused, "Not_Authorized")),
        }
    }
}
