//! Virtual hosts, and the firehose of each.

use serde_json::{Map, Value, json};

use super::Ctl;
use super::error::{ExitStatus, NotFoundExt, Result};

#[derive(clap::Args)]
pub struct Metadata {
    #[arg(value_name = "VHOST")]
    name: String,
    /// What the vhost is for
    #[arg(short, long)]
    description: Option<String>,
    /// Tags, separated by commas
    #[arg(long)]
    tags: Option<String>,
    /// The type of the queues that are declared with none
    #[arg(long, value_name = "TYPE")]
    default_queue_type: Option<String>,
}

impl Metadata {
    fn to_json(&self) -> Map<String, Value> {
        let fields = [
            ("description", &self.description),
            ("tags", &self.tags),
            ("default_queue_type", &self.default_queue_type),
        ];
        let to_entry =
            |(key, value): (&str, &Option<_>)| Some((key.into(), json!(value.as_ref()?)));
        fields.into_iter().filter_map(to_entry).collect()
    }
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Add a vhost, unless it exists
    AddVhost(Metadata),
    /// Delete a vhost and all its contents
    DeleteVhost {
        #[arg(value_name = "VHOST")]
        name: String,
    },
    /// Change a vhost's description, tags, default queue type or deletion protection
    UpdateVhostMetadata {
        #[command(flatten)]
        metadata: Metadata,
        /// Whether the vhost is protected from deletion
        #[arg(long = "protected-from-deletion", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        protected_from_deletion: Option<bool>,
    },
    /// Protect a vhost from deletion
    EnableVhostDeletionProtection {
        #[arg(value_name = "VHOST")]
        name: String,
    },
    /// Undo enable_vhost_deletion_protection
    DisableVhostDeletionProtection {
        #[arg(value_name = "VHOST")]
        name: String,
    },
    /// Replace a vhost's tags
    SetVhostTags {
        #[arg(value_name = "VHOST")]
        name: String,
        tags: Vec<String>,
    },
    /// Copy a vhost's messages to the exchange amq.rabbitmq.trace
    TraceOn,
    /// Undo trace_on
    TraceOff,
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        let Ctl { out, vhost, .. } = ctl;
        match self {
            Self::AddVhost(metadata) => {
                out.print_banner(format!("Adding vhost \"{}\" ...", metadata.name));
                match fetch_vhost(ctl, &metadata.name).optional()? {
                    Some(_) => Ok(()),
                    None => {
                        ctl.request(&["vhosts", &metadata.name])?.put(metadata.to_json().into())
                    }
                }
            }
            Self::DeleteVhost { name } => {
                out.print_banner(format!("Deleting vhost \"{name}\" ..."));
                let deleted = ctl.request(&["vhosts", &name])?.delete();
                deleted.or_not_found(ExitStatus::BadData, format_not_found(&name)).map(drop)
            }
            Self::UpdateVhostMetadata { metadata, protected_from_deletion } => {
                out.print_banner(format!("Updating metadata of vhost \"{}\" ...", metadata.name));
                update_vhost(ctl, &metadata.name, metadata.to_json())?;
                protected_from_deletion.map_or(Ok(()), |is_protected| {
                    set_deletion_protection(ctl, &metadata.name, is_protected)
                })
            }
            Self::EnableVhostDeletionProtection { name } => {
                out.print_banner(format!("Enabling deletion protection for vhost \"{name}\" ..."));
                set_deletion_protection(ctl, &name, true)
            }
            Self::DisableVhostDeletionProtection { name } => {
                out.print_banner(format!("Disabling deletion protection for vhost \"{name}\" ..."));
                set_deletion_protection(ctl, &name, false)
            }
            Self::SetVhostTags { name, tags } => {
                let list = tags.join(", ");
                out.print_banner(format!(
                    "Setting tags for virtual host \"{name}\" to [{list}] ..."
                ));
                update_vhost(ctl, &name, [("tags".into(), tags.join(",").into())])
            }
            Self::TraceOn => {
                out.print_banner(format!("Starting tracing for vhost \"{vhost}\" ..."));
                update_vhost(ctl, vhost, [("tracing".into(), true.into())])?;
                out.print_message(format!("Trace enabled for vhost {vhost}"))
            }
            Self::TraceOff => {
                out.print_banner(format!("Stopping tracing for vhost \"{vhost}\" ..."));
                update_vhost(ctl, vhost, [("tracing".into(), false.into())])?;
                out.print_message(format!("Trace disabled for vhost {vhost}"))
            }
        }
    }
}

pub fn format_not_found(name: &str) -> String {
    format!("Virtual host '{name}' does not exist")
}

fn set_deletion_protection(ctl: &Ctl, name: &str, is_protected: bool) -> Result {
    let request = ctl.request(&["vhosts", name, "deletion", "protection"])?;
    let response = if is_protected { request.post(json!({})) } else { request.delete() };
    response.or_not_found(ExitStatus::BadData, format_not_found(name)).map(drop)
}

/// Fetches the settable fields of the vhost `name`.
pub fn fetch_vhost(ctl: &Ctl, name: &str) -> Result<Value> {
    ctl.request(&["vhosts", name])?.columns("description,tags,default_queue_type,tracing").get()
}

/// Applies `changes` to a vhost. The API would reset omitted fields, and create a missing vhost.
fn update_vhost(
    ctl: &Ctl,
    name: &str,
    changes: impl IntoIterator<Item = (String, Value)>,
) -> Result {
    let vhost = fetch_vhost(ctl, name).or_not_found(ExitStatus::BadData, format_not_found(name))?;
    let mut fields = vhost.as_object().cloned().unwrap_or_default();
    fields.extend(changes);
    ctl.request(&["vhosts", name])?.put(fields.into())
}
