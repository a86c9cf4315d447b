//! The permissions of users in vhosts.

use serde_json::{Value, json};

use super::column::{build_columns, format_plain};
use super::error::{ExitStatus, NotFoundExt, Result};
use super::{Ctl, users, vhosts};

#[derive(clap::Args)]
pub struct PermissionArgs {
    username: String,
    /// A pattern for the names that the user may declare and delete
    configure: String,
    /// A pattern for the names that the user may publish and bind to
    write: String,
    /// A pattern for the names that the user may consume and bind from
    read: String,
}

impl PermissionArgs {
    fn put(&self, ctl: &Ctl, vhost: &str) -> Result {
        let patterns = json!({"configure": self.configure, "write": self.write, "read": self.read});
        ctl.request(&["permissions", vhost, &self.username])?.put(patterns)
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Set a user's permissions in a vhost
    SetPermissions(PermissionArgs),
    /// Set a user's permissions in every vhost that exists now
    SetPermissionsGlobally(PermissionArgs),
    /// Revoke a user's access to a vhost
    ClearPermissions { username: String },
    /// List the permissions in a vhost
    ListPermissions,
    /// List a user's permissions
    ListUserPermissions { username: String },
    /// Set patterns for the keys that a user may write and read on a topic exchange
    SetTopicPermissions { username: String, exchange: String, write: String, read: String },
    /// Remove a user's topic permissions in a vhost, on one exchange or on all
    ClearTopicPermissions { username: String, exchange: Option<String> },
    /// List the topic permissions in a vhost
    ListTopicPermissions,
    /// List a user's topic permissions
    ListUserTopicPermissions { username: String },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let Ctl { out, vhost, .. } = ctl;
        match self {
            Self::SetPermissions(args) => {
                print_banner_and_check_names(ctl, "Setting permissions", &args.username)?;
                args.put(ctl, vhost)
            }
            Self::SetPermissionsGlobally(args) => {
                let user = &args.username;
                out.print_banner(format!(
                    "Setting permissions for user \"{user}\" in all virtual hosts ..."
                ));
                users::fetch_user(ctl, user)?;
                let all_vhosts = ctl.request(&["vhosts"])?.columns("name").list()?;
                all_vhosts.iter().try_for_each(|vhost| args.put(ctl, &format_plain(&vhost["name"])))
            }
            Self::ClearPermissions { username } => {
                print_banner_and_check_names(ctl, "Clearing permissions", &username)?;
                ctl.request(&["permissions", vhost, &username])?.delete().optional().map(drop)
            }
            Self::ListPermissions => out.print_table(
                &fetch_for_vhost(ctl, "permissions")?,
                &build_columns("user configure write read", &[]),
            ),
            Self::ListUserPermissions { username } => {
                let rows = fetch_for_user(ctl, "permissions", &username)?;
                out.print_table(&rows, &build_columns("vhost configure write read", &[]))
            }
            Self::SetTopicPermissions { username, exchange, write, read } => {
                print_banner_and_check_names(
                    ctl,
                    &format!("Setting topic permissions on \"{exchange}\""),
                    &username,
                )?;
                let patterns = json!({"exchange": exchange, "write": write, "read": read});
                ctl.request(&["topic-permissions", vhost, &username])?.put(patterns)
            }
            Self::ClearTopicPermissions { username, exchange } => {
                let exchange_suffix =
                    exchange.as_ref().map(|name| format!(" on \"{name}\"")).unwrap_or_default();
                print_banner_and_check_names(
                    ctl,
                    &format!("Clearing topic permissions{exchange_suffix}"),
                    &username,
                )?;
                let mut path = vec!["topic-permissions", vhost, &username];
                path.extend(exchange.as_deref());
                ctl.request(&path)?.delete().optional().map(drop)
            }
            Self::ListTopicPermissions => {
                let rows = fetch_for_vhost(ctl, "topic-permissions")?;
                out.print_table(&rows, &build_columns("user exchange write read", &[]))
            }
            Self::ListUserTopicPermissions { username } => {
                let rows = fetch_for_user(ctl, "topic-permissions", &username)?;
                out.print_headerless_table(&rows, &build_columns("vhost exchange write read", &[]))
            }
        }
    }
}

/// Prints the banner of a change, and checks that the user and the vhost exist, since the API does
/// not report which is missing.
fn print_banner_and_check_names(ctl: &Ctl, action: &str, user: &str) -> Result {
    let vhost = &ctl.vhost;
    ctl.out.print_banner(format!("{action} for user \"{user}\" in vhost \"{vhost}\" ..."));
    users::fetch_user(ctl, user)?;
    vhosts::fetch_vhost(ctl, vhost)
        .or_not_found(ExitStatus::Unavailable, vhosts::format_not_found(vhost))
        .map(drop)
}

fn fetch_for_vhost(ctl: &Ctl, resource: &str) -> Result<Vec<Value>> {
    let vhost = &ctl.vhost;
    ctl.out
        .print_banner(format!("Listing {} for vhost \"{vhost}\" ...", resource.replace('-', " ")));
    ctl.request(&["vhosts", vhost, resource])?
        .list()
        .or_not_found(ExitStatus::BadData, vhosts::format_not_found(vhost))
}

fn fetch_for_user(ctl: &Ctl, resource: &str, user: &str) -> Result<Vec<Value>> {
    ctl.out.print_banner(format!("Listing {} for user \"{user}\" ...", resource.replace('-', " ")));
    users::fetch_user(ctl, user)?;
    ctl.request(&["users", user, resource])?.list()
}
