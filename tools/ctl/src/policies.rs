//! Policies, operator policies and global parameters.

use serde_json::{Value, json};

use super::column::{Style, build_columns};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::{Ctl, vhosts};

const NOT_FOUND_MESSAGE: &str = "Parameter does not exist";

#[derive(clap::Args)]
pub struct Policy {
    name: String,
    /// A pattern for the names that the policy applies to
    pattern: String,
    /// A JSON object, such as '{"max-length":1000}'
    definition: String,
    /// Of the policies that match a name, the one with the highest priority applies
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i64,
    /// One of all, exchanges, queues, classic_queues, quorum_queues and streams
    #[arg(long, value_name = "KIND", default_value = "all")]
    apply_to: String,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Add or replace a policy
    SetPolicy(Policy),
    /// Remove a policy
    ClearPolicy { name: String },
    /// List the policies of a vhost
    ListPolicies,
    /// Add or replace an operator policy, which users' policies cannot loosen
    SetOperatorPolicy(Policy),
    /// Remove an operator policy
    ClearOperatorPolicy { name: String },
    /// List the operator policies of a vhost
    ListOperatorPolicies,
    /// Set a global parameter to a JSON value
    SetGlobalParameter { name: String, value: String },
    /// Remove a global parameter
    ClearGlobalParameter { name: String },
    /// List the global parameters
    ListGlobalParameters,
    /// Set the cluster name that is reported to clients and tools
    SetClusterName { name: String },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let out = &ctl.out;
        match self {
            Self::SetPolicy(policy) => set_policy(ctl, "policies", "policy", policy),
            Self::ClearPolicy { name } => clear_policy(ctl, "policies", "policy", &name),
            Self::ListPolicies => list_policies(ctl, "policies", "policies"),
            Self::SetOperatorPolicy(policy) => {
                set_policy(ctl, "operator-policies", "operator policy override", policy)
            }
            Self::ClearOperatorPolicy { name } => {
                clear_policy(ctl, "operator-policies", "operator policy", &name)
            }
            Self::ListOperatorPolicies => {
                list_policies(ctl, "operator-policies", "operator policy overrides")
            }
            Self::SetGlobalParameter { name, value } => {
                out.print_banner(format!(
                    "Setting global runtime parameter \"{name}\" to \"{value}\" ..."
                ));
                let parameter = json!({"name": name, "value": parse_json_argument(&value)?});
                ctl.request(&["global-parameters", &name])?.put(parameter)
            }
            Self::ClearGlobalParameter { name } => {
                out.print_banner(format!("Clearing global runtime parameter \"{name}\" ..."));
                let cleared = ctl.request(&["global-parameters", &name])?.delete();
                cleared.or_not_found(ExitStatus::Unavailable, NOT_FOUND_MESSAGE).map(drop)
            }
            Self::ListGlobalParameters => {
                out.print_banner("Listing global runtime parameters ...");
                let rows = ctl.request(&["global-parameters"])?.list()?;
                out.print_table(
                    &rows,
                    &build_columns("name value", &[("value", "value", Style::Json)]),
                )
            }
            Self::SetClusterName { name } => {
                out.print_banner(format!("Setting cluster name to {name} ..."));
                ctl.request(&["cluster-name"])?.put(json!({"name": name}))
            }
        }
    }
}

/// Parses a command-line `argument` as JSON.
pub fn parse_json_argument(argument: &str) -> Result<Value> {
    argument.parse().map_err(|error| {
        CtlError::new(
            ExitStatus::BadData,
            format!("{argument} is not JSON ({error}); is it in 'quotes'?"),
        )
    })
}

fn set_policy(ctl: &Ctl, resource: &str, noun: &str, policy: Policy) -> Result {
    let (Policy { name, pattern, definition, priority, apply_to }, vhost) = (policy, &ctl.vhost);
    ctl.out.print_banner(format!(
        "Setting {noun} \"{name}\" for pattern \"{pattern}\" to \"{definition}\" \
         with priority \"{priority}\" for vhost \"{vhost}\" ..."
    ));
    let definition = parse_json_argument(&definition)?;
    let policy = json!({
        "pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to,
    });
    ctl.request(&[resource, vhost, &name])?
        .put(policy)
        .or_not_found(ExitStatus::BadData, vhosts::format_not_found(vhost))
}

fn clear_policy(ctl: &Ctl, resource: &str, noun: &str, name: &str) -> Result {
    let vhost = &ctl.vhost;
    ctl.out.print_banner(format!("Clearing {noun} \"{name}\" on vhost \"{vhost}\" ..."));
    ctl.request(&[resource, vhost, name])?
        .delete()
        .or_not_found(ExitStatus::Unavailable, NOT_FOUND_MESSAGE)
        .map(drop)
}

fn list_policies(ctl: &Ctl, resource: &str, nouns: &str) -> Result {
    let vhost = &ctl.vhost;
    ctl.out.print_banner(format!("Listing {nouns} for vhost \"{vhost}\" ..."));
    let rows = ctl
        .request(&[resource, vhost])?
        .list()
        .or_not_found(ExitStatus::BadData, vhosts::format_not_found(vhost))?;
    let special = [("definition", "definition", Style::Json)];
    ctl.out.print_table(
        &rows,
        &build_columns("vhost name pattern apply-to definition priority", &special),
    )
}
