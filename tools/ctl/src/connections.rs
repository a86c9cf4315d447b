//! Closing connections.

use std::thread;
use std::time::Duration;

use super::column::{format_plain, parse_pid};
use super::error::{ExitStatus, NotFoundExt, Result};
use super::{Ctl, vhosts};

#[derive(clap::Args)]
pub struct CloseAll {
    /// The reason sent to the clients
    explanation: String,
    /// In every vhost
    #[arg(long)]
    global: bool,
    /// Close at most this many; 0 is all
    #[arg(long, default_value_t = 0)]
    limit: usize,
    /// Wait this long after each, so that the clients do not all reconnect at once
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 0)]
    per_connection_delay: u64,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "they are the names of the commands")]
pub enum Command {
    /// Close a connection
    CloseConnection {
        /// Its pid or its name, from list_connections
        connection: String,
        /// The reason sent to the client
        explanation: String,
    },
    /// Close the connections of a vhost
    CloseAllConnections(CloseAll),
    /// Close the connections of a user
    CloseAllUserConnections { username: String, explanation: String },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::CloseConnection { connection, explanation } => {
                ctl.out.print_banner(format!(
                    "Closing connection {connection}, reason: {explanation}..."
                ));
                let closed = close_connection(ctl, &parse_pid(&connection), &explanation);
                closed.or_not_found(
                    ExitStatus::BadData,
                    format!("there is no connection {connection}"),
                )
            }
            Self::CloseAllConnections(close_all) => close_all.run(ctl),
            Self::CloseAllUserConnections { username: user, explanation } => {
                ctl.out.print_banner(format!(
                    "Closing connections of user {user}, reason: {explanation}..."
                ));
                let request = ctl.request(&["connections", "username", &user])?;
                request.reason(&explanation).delete().optional().map(drop)
            }
        }
    }
}

impl CloseAll {
    fn run(self, ctl: &Ctl) -> Result {
        let (Self { explanation, global, limit, per_connection_delay }, vhost) = (self, &ctl.vhost);
        let (limit, count_text) =
            if limit == 0 { (usize::MAX, "all".to_owned()) } else { (limit, limit.to_string()) };
        let (scope, path) = match global {
            true => ("across all vhosts".to_owned(), vec!["connections"]),
            false => (format!("in vhost {vhost}"), vec!["vhosts", vhost, "connections"]),
        };
        ctl.out.print_banner(format!(
            "Closing {count_text} connections {scope}, reason: {explanation}..."
        ));
        let connections = ctl.request(&path)?.columns("name").list();
        let connections =
            connections.or_not_found(ExitStatus::BadData, vhosts::format_not_found(vhost))?;
        let mut closed = 0;
        for connection in connections.iter().take(limit) {
            // A connection may have closed since it was listed.
            if close_connection(ctl, &format_plain(&connection["name"]), &explanation)
                .optional()?
                .is_some()
            {
                closed += 1;
                thread::sleep(Duration::from_millis(per_connection_delay));
            }
        }
        ctl.out.print_message(format!("Closed {closed} connections"))
    }
}

fn close_connection(ctl: &Ctl, name: &str, explanation: &str) -> Result {
    ctl.request(&["connections", name])?.reason(explanation).delete().map(drop)
}
