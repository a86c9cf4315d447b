//! Purges, deletes and browses queues, and moves their messages.

use serde_json::{Value, json};

use super::Ctl;
use super::column::{as_items, build_columns, format_plain};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::messages::PageArgs;
use super::output::print_warning;

/// Selects the ready messages to move. The default is all of them.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this many, from the head of the queue
    #[arg(short, long, conflicts_with = "ids")]
    count: Option<u64>,
    /// Only the message with this id from browse_queue; may be repeated
    #[arg(long = "id", value_name = "ID", value_delimiter = ',')]
    ids: Vec<String>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Discard the ready messages of a queue
    PurgeQueue { queue: String },
    /// Delete a queue with its messages
    DeleteQueue {
        queue: String,
        /// Only if it has no messages
        #[arg(short = 'e', long = "if-empty")]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(short = 'u', long = "if-unused")]
        if_unused: bool,
        #[arg(long, hide = true)]
        force: bool,
    },
    /// Show the ready messages of a queue, without changing them
    BrowseQueue {
        queue: String,
        /// Skip this many
        #[arg(long)]
        offset: Option<u64>,
        #[command(flatten)]
        page: PageArgs,
    },
    /// Move messages from one queue to another
    MoveMessages {
        source: String,
        destination: String,
        #[command(flatten)]
        selection: Selection,
    },
    /// Return dead letters to the queues that last dead-lettered them
    ReplayDeadLetters {
        queue: String,
        #[command(flatten)]
        selection: Selection,
    },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let Ctl { out, vhost, .. } = ctl;
        match self {
            Self::PurgeQueue { queue } => {
                out.print_banner(format!("Purging queue '{queue}' in vhost '{vhost}' ..."));
                let purged = ctl.request(&["queues", vhost, &queue, "contents"])?.delete();
                purged.or_not_found(ExitStatus::BadData, format_not_found(ctl, &queue)).map(drop)
            }
            Self::DeleteQueue { queue, if_empty, if_unused, .. } => {
                delete_queue(ctl, &queue, if_empty, if_unused)
            }
            Self::BrowseQueue { queue, offset, page } => browse_queue(ctl, &queue, offset, &page),
            Self::MoveMessages { source, destination, selection } => {
                out.print_banner(format!("Moving messages from '{source}' to '{destination}' ..."));
                move_messages(ctl, &source, "move", json!({"destination": destination}), selection)
            }
            Self::ReplayDeadLetters { queue, selection } => {
                out.print_banner(format!("Replaying the dead letters in '{queue}' ..."));
                move_messages(ctl, &queue, "replay", json!({}), selection)
            }
        }
    }
}

pub fn format_not_found(ctl: &Ctl, queue: &str) -> String {
    format!("No such queue was found: '{queue}' in vhost '{}'", ctl.vhost)
}

fn delete_queue(ctl: &Ctl, queue: &str, if_empty: bool, if_unused: bool) -> Result {
    let vhost = &ctl.vhost;
    let condition = match (if_empty, if_unused) {
        (false, false) => "",
        (true, false) => "if queue is empty ",
        (false, true) => "if queue is unused ",
        (true, true) => "if queue is empty and if queue is unused ",
    };
    ctl.out.print_banner(format!("Deleting queue '{queue}' on vhost '{vhost}' {condition}..."));
    let request = || ctl.request(&["queues", vhost, queue]);
    let before = request()?.columns("name,messages_ready").get();
    let before = before.or_not_found(ExitStatus::Usage, format_not_found(ctl, queue))?;
    let request = request()?.query("if-empty", if_empty.then_some(true));
    request.query("if-unused", if_unused.then_some(true)).delete()?;
    let ready = before["messages_ready"].as_u64().unwrap_or_default();
    ctl.out.print_message(format!("Queue was successfully deleted with {ready} ready messages"))
}

fn browse_queue(ctl: &Ctl, queue: &str, offset: Option<u64>, page: &PageArgs) -> Result {
    ctl.out.print_banner(format!("Browsing queue '{queue}' in vhost '{}' ...", ctl.vhost));
    let request = ctl.request(&["queues", &ctl.vhost, queue, "messages"])?.query("offset", offset);
    let response = page
        .apply(request)
        .get()
        .or_not_found(ExitStatus::BadData, format_not_found(ctl, queue))?;
    let messages = as_items(&response["items"]);
    let names = "position id exchange routing_key redelivered properties payload_bytes \
                 payload_encoding payload";
    ctl.out.print_records(messages, &build_columns(names, &[]))?;
    let end = offset.unwrap_or(0).saturating_add(messages.len() as u64);
    if let Some(total) = response["total"].as_u64().filter(|&total| total > end) {
        print_warning(format!("There are {total} in total; continue with --offset {end}"));
    }
    Ok(())
}

fn move_messages(
    ctl: &Ctl,
    queue: &str,
    action: &str,
    mut body: Value,
    selection: Selection,
) -> Result {
    if let Some(count) = selection.count {
        body["count"] = count.into();
    }
    if !selection.ids.is_empty() {
        body["ids"] = selection.ids.into();
    }
    let response = ctl.request(&["queues", &ctl.vhost, queue, action])?.post(body)?;
    ctl.out.print_result(&response, [format!("Moved {} messages", response["moved"])])?;
    if response["reason"].is_null() {
        return Ok(());
    }
    let text = format!(
        "{} were not moved from '{queue}': {}",
        response["left"],
        format_plain(&response["reason"])
    );
    Err(CtlError::new(ExitStatus::Unavailable, text))
}
