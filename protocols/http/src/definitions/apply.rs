//! Applies a definitions file through the Admin API.

use foldhash::HashMap;
use pollster::FutureExt;
use trivium_broker::admin::Admin;
use trivium_broker::{Bind, Client, PolicyKind, VhostOptions};

use super::compat::describe_item;
use super::{Definitions, OPERATOR_POLICY, VHOST_LIMITS, Vhost};
use crate::error::{ApiError, Result};
use crate::json;
use crate::resources::policies::Policy;
use crate::resources::quotas::{HasLimits, Limits};

/// With `target_vhost`, every item is imported into that vhost.
pub fn apply_definitions(
    definitions: &Definitions,
    target_vhost: Option<&str>,
    admin: &Admin,
) -> Result<()> {
    for user in definitions.users.iter().flatten() {
        user.put(admin).map_err(with_item_context("user", &user.name, None))?;
    }
    for vhost in definitions.vhosts.iter().flatten() {
        let metadata = vhost.metadata.clone().unwrap_or_default();
        metadata.put(admin, &vhost.name).map_err(with_item_context("vhost", &vhost.name, None))?;
    }
    for permission in definitions.permissions.iter().flatten() {
        permission.put(admin).map_err(with_item_context(
            "permissions of",
            &permission.user,
            Some(&permission.vhost),
        ))?;
    }
    for permission in definitions.topic_permissions.iter().flatten() {
        permission.put(admin).map_err(with_item_context(
            "topic permissions of",
            &permission.user,
            Some(&permission.vhost),
        ))?;
    }
    for parameter in definitions.global_parameters.iter().flatten() {
        parameter.put(admin).map_err(with_item_context(
            "global parameter",
            &parameter.name,
            None,
        ))?;
    }
    let mut importer = Importer { admin, target_vhost, clients: HashMap::default() };
    importer.apply_policies(definitions)?;
    // A vhost may have more queues than its limit, which applies only to later declarations. So the
    // limits are lifted while the topology is declared.
    importer.apply_limits(definitions, |limits| {
        Limits(limits.0.keys().map(|name| (name.clone(), -1)).collect())
    })?;
    importer.apply_topology(definitions)?;
    importer.apply_limits(definitions, Limits::clone)
}

fn with_item_context<'a>(
    kind: &'a str,
    name: &'a str,
    vhost: Option<&'a str>,
) -> impl Fn(ApiError) -> ApiError {
    move |error| error.with_context(describe_item(kind, name, vhost))
}

/// Applies the items that belong to a vhost.
struct Importer<'a> {
    admin: &'a Admin,
    target_vhost: Option<&'a str>,
    clients: HashMap<&'a str, Client>,
}

impl<'a> Importer<'a> {
    fn apply_policies(&self, definitions: &'a Definitions) -> Result<()> {
        for policy in &definitions.policies {
            let result = self
                .resolve_vhost(&policy.vhost)
                .and_then(|vhost| policy.put(self.admin, vhost, PolicyKind::User));
            result.map_err(with_item_context("policy", &policy.name, policy.vhost.as_deref()))?;
        }
        for parameter in
            definitions.parameters.iter().filter(|parameter| parameter.component == OPERATOR_POLICY)
        {
            let result =
                json::parse(parameter.value.get().as_bytes()).and_then(|mut policy: Policy| {
                    policy.name.clone_from(&parameter.name);
                    policy.put(
                        self.admin,
                        self.resolve_vhost(&parameter.vhost)?,
                        PolicyKind::Operator,
                    )
                });
            result.map_err(with_item_context(
                "operator policy",
                &parameter.name,
                parameter.vhost.as_deref(),
            ))?;
        }
        Ok(())
    }

    /// Sets each vhost's limits to the result of `transform` on those in `definitions`.
    fn apply_limits(
        &self,
        definitions: &'a Definitions,
        transform: fn(&Limits) -> Limits,
    ) -> Result<()> {
        let set = |vhost: &str, limits: &Limits| -> Result<()> {
            VhostOptions::validate(limits)?;
            Ok(self
                .admin
                .configure_vhost(vhost, |options| options.set_limits(&transform(limits)))?)
        };
        for Vhost { name, limits, .. } in definitions.vhosts.iter().flatten() {
            limits
                .iter()
                .try_for_each(|limits| set(name, limits))
                .map_err(with_item_context("vhost", name, None))?;
        }
        for parameter in
            definitions.parameters.iter().filter(|parameter| parameter.component == VHOST_LIMITS)
        {
            let limits = json::parse(parameter.value.get().as_bytes());
            let result =
                limits.and_then(|limits| set(self.resolve_vhost(&parameter.vhost)?, &limits));
            result.map_err(with_item_context(
                "parameter",
                &parameter.name,
                parameter.vhost.as_deref(),
            ))?;
        }
        Ok(())
    }

    fn apply_topology(&mut self, definitions: &'a Definitions) -> Result<()> {
        for exchange in &definitions.exchanges {
            let declared =
                self.get_client(&exchange.vhost).and_then(|client| exchange.declare(client));
            declared.map_err(with_item_context(
                "exchange",
                &exchange.name,
                exchange.vhost.as_deref(),
            ))?;
        }
        for queue in &definitions.queues {
            let declared = self.get_client(&queue.vhost).and_then(|client| queue.declare(client));
            declared.map_err(with_item_context("queue", &queue.name, queue.vhost.as_deref()))?;
        }
        for binding in &definitions.bindings {
            let bind = Bind {
                source: &binding.source,
                target: binding.destination_type.to_target(&binding.destination),
                key: &binding.routing_key,
                arguments: binding.arguments.0.as_table(),
            };
            let bound = self
                .get_client(&binding.vhost)
                .and_then(|client| Ok(client.bind(bind).block_on()?));
            bound.map_err(with_item_context(
                "a binding to",
                &binding.destination,
                binding.vhost.as_deref(),
            ))?;
        }
        Ok(())
    }

    fn resolve_vhost(&self, item_vhost: &'a Option<String>) -> Result<&'a str> {
        let hint = "it names no vhost; import one vhost's definitions at /api/definitions/{vhost}";
        self.target_vhost.or(item_vhost.as_deref()).ok_or_else(|| ApiError::bad_request(hint))
    }

    fn get_client(&mut self, item_vhost: &'a Option<String>) -> Result<&mut Client> {
        let vhost = self.resolve_vhost(item_vhost)?;
        if !self.clients.contains_key(vhost) {
            self.clients.insert(vhost, self.admin.client(vhost)?);
        }
        Ok(self.clients.get_mut(vhost).expect("the client was inserted above"))
    }
}
