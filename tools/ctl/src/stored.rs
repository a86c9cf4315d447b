//! Commands for state stored outside ordinary queues: held (delayed) messages, MQTT sessions and
//! retained messages.

use serde_json::json;

use super::Ctl;
use super::api::Request;
use super::column::{Style, as_items, build_columns, format_plain};
use super::error::Result;
use super::messages::PageArgs;
use super::output::print_warning;

const STYLES: &[(&str, &str, Style)] = &[
    ("due", "due", Style::Time),
    ("next_due", "next_due", Style::Time),
    ("expires", "expires", Style::Time),
    ("client_id", "name", Style::Plain),
];

/// Selects held messages of an exchange. Selecting all needs `--all`, so that an empty shell
/// variable cannot cancel everything.
#[derive(clap::Args)]
pub struct HeldSelection {
    exchange: String,
    /// The message's id, from list_held
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    id: Option<String>,
    /// Every message that the exchange holds
    #[arg(long)]
    all: bool,
}

impl HeldSelection {
    fn build_request<'a>(&self, ctl: &'a Ctl, action: Option<&str>) -> Result<Request<'a>> {
        let mut path = vec!["held", &ctl.vhost, &self.exchange];
        path.extend(self.id.as_deref().into_iter().chain(action));
        ctl.request(&path)
    }
}

#[derive(clap::Args)]
pub struct CursorArgs {
    /// Continue after the last item of a previous page
    #[arg(long, value_name = "LAST")]
    after: Option<String>,
    #[command(flatten)]
    page: PageArgs,
}

impl CursorArgs {
    fn print(self, ctl: &Ctl, request: Request, names: &str) -> Result {
        let response = self.page.apply(request).query("after", self.after).get()?;
        let names = format!("{names} payload_bytes payload_encoding payload");
        ctl.out.print_records(as_items(&response["items"]), &build_columns(&names, STYLES))?;
        if !response["next"].is_null() {
            print_warning(format!(
                "There are more; continue with --after {}",
                format_plain(&response["next"])
            ));
        }
        Ok(())
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// List the exchanges that hold delayed messages, or the messages of one
    ListHeld {
        exchange: Option<String>,
        #[command(flatten)]
        cursor: CursorArgs,
    },
    /// Discard held messages
    CancelHeld(HeldSelection),
    /// Route held messages now
    ReleaseHeld(HeldSelection),
    /// List the MQTT sessions of a vhost
    ListMqttSessions,
    /// Delete an MQTT session with its messages, and close its connection
    DeleteMqttSession { client_id: String },
    /// List retained MQTT messages
    ListRetained {
        /// Only topics that match this MQTT topic filter
        filter: Option<String>,
        #[command(flatten)]
        cursor: CursorArgs,
    },
    /// Delete the retained message of an MQTT topic
    DeleteRetained { topic: String },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let Ctl { out, vhost, .. } = ctl;
        match self {
            Self::ListHeld { exchange: None, .. } => {
                out.print_banner(format!(
                    "Listing exchanges with held messages for vhost {vhost} ..."
                ));
                let rows = ctl.request(&["held", vhost])?.list()?;
                out.print_records(&rows, &build_columns("exchange messages bytes next_due", STYLES))
            }
            Self::ListHeld { exchange: Some(exchange), cursor } => {
                out.print_banner(format!(
                    "Listing messages held by '{exchange}' in vhost {vhost} ..."
                ));
                cursor.print(ctl, ctl.request(&["held", vhost, &exchange])?, "id due routing_key")
            }
            Self::CancelHeld(held) => {
                let response = held.build_request(ctl, None)?.delete()?;
                out.print_result(
                    &response,
                    [format!("Cancelled {} messages", response["messages"])],
                )
            }
            Self::ReleaseHeld(held) => {
                let response = held.build_request(ctl, Some("release"))?.post(json!({}))?;
                out.print_result(&response, [format!("Released {} messages", response["messages"])])
            }
            Self::ListMqttSessions => {
                out.print_banner(format!("Listing MQTT sessions for vhost {vhost} ..."));
                let rows = ctl.request(&["mqtt", "sessions", vhost])?.list()?;
                let names = "client_id connected messages expiry_interval subscriptions";
                out.print_records(&rows, &build_columns(names, STYLES))
            }
            Self::DeleteMqttSession { client_id } => {
                out.print_banner(format!(
                    "Deleting MQTT session '{client_id}' in vhost '{vhost}' ..."
                ));
                ctl.request(&["mqtt", "sessions", vhost, &client_id])?.delete().map(drop)
            }
            Self::ListRetained { filter, cursor } => {
                out.print_banner(format!("Listing retained messages for vhost {vhost} ..."));
                let request = ctl.request(&["mqtt", "retained", vhost])?.query("filter", filter);
                cursor.print(ctl, request, "topic expires")
            }
            Self::DeleteRetained { topic } => {
                out.print_banner(format!(
                    "Deleting the retained message of '{topic}' in vhost '{vhost}' ..."
                ));
                ctl.request(&["mqtt", "retained", vhost, &topic])?.delete().map(drop)
            }
        }
    }
}
