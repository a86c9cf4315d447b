//! The limits of vhosts and users.

use serde_json::{Map, Value, json};

use super::column::{Style, build_columns};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::{Ctl, policies, users};

type Limits = Map<String, Value>;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "they are the names of the commands")]
pub enum Command {
    /// Replace a vhost's limits, with JSON such as '{"max-connections":100,"max-queues":500}'
    SetVhostLimits { definition: String },
    /// Remove a vhost's limits
    ClearVhostLimits,
    /// Show a vhost's limits
    ListVhostLimits {
        /// Show the limits of every vhost
        #[arg(long)]
        global: bool,
    },
    /// Add to a user's limits, with JSON such as '{"max-connections":10,"max-channels":100}'
    SetUserLimits { username: String, definition: String },
    /// Remove one of a user's limits, or `all`
    ClearUserLimits { username: String, limit: String },
    /// Show the limits of the user that --user names
    ListUserLimits {
        #[arg(skip)]
        listed: Option<String>,
        /// Show the limits of every user
        #[arg(long)]
        global: bool,
    },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let Ctl { out, vhost, .. } = ctl;
        let vhost_limits = LimitsResource { ctl, resource: "vhost-limits", name: vhost };
        let user_limits = |name| LimitsResource { ctl, resource: "user-limits", name };
        match &self {
            Self::SetVhostLimits { definition } => {
                out.print_banner(format!(
                    "Setting vhost limits to \"{definition}\" for vhost \"{vhost}\" ..."
                ));
                let limits = vhost_limits.set(definition)?;
                vhost_limits.clear(|name| !limits.contains_key(name))
            }
            Self::ClearVhostLimits => {
                out.print_banner(format!("Clearing vhost \"{vhost}\" limits ..."));
                vhost_limits.clear(|_| true)
            }
            Self::ListVhostLimits { global: true } => list_all_limits(ctl, "vhost"),
            Self::ListVhostLimits { global: false } => {
                out.print_banner(format!("Listing limits for vhost \"{vhost}\" ..."));
                vhost_limits.print()
            }
            Self::SetUserLimits { username: user, definition } => {
                out.print_banner(format!(
                    "Setting user limits to \"{definition}\" for user \"{user}\" ..."
                ));
                users::fetch_user(ctl, user)?;
                user_limits(user).set(definition).map(drop)
            }
            Self::ClearUserLimits { username: user, limit } => {
                let is_all = limit == "all";
                let description =
                    if is_all { "all limits".to_owned() } else { format!("\"{limit}\" limit") };
                out.print_banner(format!("Clearing {description} for user \"{user}\" ..."));
                users::fetch_user(ctl, user)?;
                user_limits(user).clear(|name| is_all || name == limit)
            }
            Self::ListUserLimits { global: true, .. } => list_all_limits(ctl, "user"),
            Self::ListUserLimits { listed, global: false } => {
                let user = listed.as_deref().unwrap_or("guest");
                out.print_banner(format!("Listing limits for user \"{user}\" ..."));
                users::fetch_user(ctl, user)?;
                user_limits(user).print()
            }
        }
    }
}

fn list_all_limits(ctl: &Ctl, kind: &str) -> Result {
    ctl.out.print_banner(format!("Listing limits for all {kind}s ..."));
    let rows = ctl.request(&[&format!("{kind}-limits")])?.list()?;
    ctl.out.print_table(
        &rows,
        &build_columns(&format!("{kind} limits"), &[("limits", "value", Style::Json)]),
    )
}

/// The limits of a vhost or a user, which the API sets and clears one at a time.
struct LimitsResource<'a> {
    ctl: &'a Ctl,
    resource: &'static str,
    name: &'a str,
}

impl LimitsResource<'_> {
    fn fetch_limits(&self) -> Result<Limits> {
        let rows = self.ctl.request(&[self.resource, self.name])?.get()?;
        Ok(rows[0]["value"].as_object().cloned().unwrap_or_default())
    }

    fn print(&self) -> Result {
        self.ctl.out.print_json(&Value::from(self.fetch_limits()?).to_string())
    }

    fn set(&self, definition: &str) -> Result<Limits> {
        let limits = match policies::parse_json_argument(definition)? {
            Value::Object(limits) if limits.values().all(Value::is_i64) => limits,
            _ => {
                let text = r#"limits must be integers by name, such as {"max-connections":100}"#;
                return Err(CtlError::new(ExitStatus::BadData, text));
            }
        };
        for (limit, value) in &limits {
            self.ctl.request(&[self.resource, self.name, limit])?.put(json!({"value": value}))?;
        }
        Ok(limits)
    }

    fn clear(&self, predicate: impl Fn(&str) -> bool) -> Result {
        for limit in self.fetch_limits()?.keys().filter(|limit| predicate(limit)) {
            self.ctl.request(&[self.resource, self.name, limit])?.delete().optional()?;
        }
        Ok(())
    }
}
