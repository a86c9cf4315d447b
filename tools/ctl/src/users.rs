//! Users and their passwords.

use std::io::{self, IsTerminal};

use serde_json::{Value, json};
use trivium_broker::PasswordHash;

use super::Ctl;
use super::column::{Style, build_columns};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};

#[derive(clap::Args)]
pub struct Password {
    /// Read from standard input if omitted, which keeps it out of the process list
    #[arg(id = "secret", value_name = "PASSWORD")]
    given: Option<String>,
}

impl Password {
    fn read(self) -> Result<String> {
        let read = match self.given {
            Some(password) => return Ok(password),
            None if io::stdin().is_terminal() => rpassword::prompt_password("Password: "),
            None => io::stdin().lines().next().unwrap_or(Ok(String::new())),
        };
        match read {
            Ok(password) if !password.is_empty() => Ok(password),
            Ok(_) => Err("give a password, as an argument or on standard input".to_owned()),
            Err(error) => Err(format!("cannot read the password: {error}")),
        }
        .map_err(|text| CtlError::new(ExitStatus::Usage, text))
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// List users and their tags
    ListUsers,
    /// Add a user, who has no permissions yet
    AddUser {
        username: String,
        #[command(flatten)]
        secret: Password,
        /// The password is a hash from `hash_password`
        #[arg(long = "pre-hashed-password")]
        is_hashed: bool,
    },
    /// Delete a user, and close their connections
    DeleteUser { username: String },
    /// Give a user a new password
    ChangePassword {
        username: String,
        #[command(flatten)]
        secret: Password,
    },
    /// Stop a user from logging in with a password
    ClearPassword { username: String },
    /// Check a user's password
    AuthenticateUser {
        username: String,
        #[command(flatten)]
        secret: Password,
    },
    /// Print a hash of a password, for a definitions file or --pre-hashed-password
    HashPassword(Password),
    /// Replace a user's tags: administrator, monitoring, policymaker, management
    SetUserTags { username: String, tags: Vec<String> },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let out = &ctl.out;
        match self {
            Self::ListUsers => {
                out.print_banner("Listing users ...");
                let users = ctl.request(&["users"])?.columns("name,tags").list()?;
                out.print_table(
                    &users,
                    &build_columns("user tags", &[("user", "name", Style::Plain)]),
                )
            }
            Self::AddUser { username, secret, is_hashed } => {
                out.print_banner(format!("Adding user \"{username}\" ..."));
                add_user(ctl, &username, &secret.read()?, is_hashed)
            }
            Self::DeleteUser { username } => {
                out.print_banner(format!("Deleting user \"{username}\" ..."));
                ctl.request(&["users", &username])?.delete().optional().map(drop)
            }
            Self::ChangePassword { username, secret } => {
                out.print_banner(format!("Changing password for user \"{username}\" ..."));
                update_user(ctl, &username, "password", secret.read()?.into())
            }
            Self::ClearPassword { username } => {
                out.print_banner(format!("Clearing password for user \"{username}\" ..."));
                update_user(ctl, &username, "password_hash", "".into())
            }
            Self::AuthenticateUser { username, secret } => {
                out.print_banner(format!("Authenticating user \"{username}\" ..."));
                authenticate_user(ctl, &username, &secret.read()?)
            }
            Self::HashPassword(secret) => {
                out.print_banner("Will hash password");
                out.print_message(PasswordHash::sha256(&secret.read()?).to_base64())
            }
            Self::SetUserTags { username, tags } => {
                let list = tags.join(", ");
                out.print_banner(format!("Setting tags for user \"{username}\" to [{list}] ..."));
                update_user(ctl, &username, "tags", tags.join(",").into())
            }
        }
    }
}

/// Fetches the user `name`, and fails with `ExitStatus::NoUser` if it does not exist.
pub fn fetch_user(ctl: &Ctl, name: &str) -> Result<Value> {
    let user = ctl.request(&["users", name])?.get();
    user.or_not_found(ExitStatus::NoUser, format!("User \"{name}\" does not exist"))
}

fn add_user(ctl: &Ctl, name: &str, password: &str, is_hashed: bool) -> Result {
    if ctl.request(&["users", name])?.get().optional()?.is_some() {
        return Err(CtlError::new(ExitStatus::Software, format!("User \"{name}\" already exists")));
    }
    let field = if is_hashed { "password_hash" } else { "password" };
    ctl.request(&["users", name])?.put(json!({field: password, "tags": ""}))?;
    ctl.out.print_banner(
        "Done. Don't forget to grant the user permissions to some virtual hosts! \
         See 'trivium ctl help set_permissions' to learn more.",
    );
    Ok(())
}

/// Changes one `field` of a user. The API requires the tags in every request, and would create a
/// missing user.
fn update_user(ctl: &Ctl, name: &str, field: &str, value: Value) -> Result {
    let user = fetch_user(ctl, name)?;
    let mut change = json!({"tags": user["tags"]});
    // The API clears a password that is not given.
    if field == "tags" {
        change["password_hash"] = user["password_hash"].clone();
        change["hashing_algorithm"] = user["hashing_algorithm"].clone();
    }
    change[field] = value;
    ctl.request(&["users", name])?.put(change)
}

fn authenticate_user(ctl: &Ctl, name: &str, password: &str) -> Result {
    match ctl.request(&["users", name, "authenticate"])?.post(json!({"password": password})) {
        Ok(_) => ctl.out.print_message("Success"),
        Err(CtlError { http_status: Some(400 | 404), message: text, .. }) => Err(CtlError::new(
            ExitStatus::BadData,
            format!("failed to authenticate user \"{name}\": {text}"),
        )),
        Err(error) => Err(error),
    }
}
