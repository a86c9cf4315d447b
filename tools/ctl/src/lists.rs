//! The lists whose columns are chosen on the command line.

use super::Ctl;
use super::api::READ_TIMEOUT;
use super::column::Style::{self, Pairs, Pid, Plain, Policy, Protocol, Table};
use super::column::{Column, build_columns, join};
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::vhosts;

struct ListSpec {
    /// The API's resource name.
    resource: &'static str,
    /// For a list that is scoped to a vhost, `{}` is replaced with the vhost.
    banner: &'static str,
    default_columns: &'static str,
    optional_columns: &'static str,
    /// The columns that are not simply the API's field of the same name.
    special_columns: &'static [(&'static str, &'static str, Style)],
}

const QUEUES: ListSpec = ListSpec {
    resource: "queues",
    banner: "Listing queues for vhost {} ...",
    default_columns: "name messages",
    optional_columns: "durable auto_delete arguments policy operator_policy effective_policy_definition pid \
        owner_pid exclusive exclusive_consumer_pid exclusive_consumer_tag messages_ready \
        messages_unacknowledged messages_delayed messages_ready_ram messages_unacknowledged_ram \
        messages_ram messages_persistent message_bytes message_bytes_ready \
        message_bytes_unacknowledged message_bytes_ram message_bytes_persistent \
        head_message_timestamp disk_reads disk_writes consumers consumer_utilisation \
        consumer_capacity memory state type node leader members online",
    special_columns: &[
        ("arguments", "arguments", Table),
        ("effective_policy_definition", "effective_policy_definition", Policy),
        ("pid", "name", Pid),
        ("owner_pid", "owner_pid_details.name", Pid),
    ],
};

const EXCHANGES: ListSpec = ListSpec {
    resource: "exchanges",
    banner: "Listing exchanges for vhost {} ...",
    default_columns: "name type",
    optional_columns: "durable auto_delete internal arguments policy messages_held",
    special_columns: &[("arguments", "arguments", Table)],
};

const BINDINGS: ListSpec = ListSpec {
    resource: "bindings",
    banner: "Listing bindings for vhost {}...",
    default_columns: "source_name source_kind destination_name destination_kind routing_key arguments",
    optional_columns: "",
    special_columns: &[
        ("source_name", "source", Plain),
        ("destination_name", "destination", Plain),
        ("destination_kind", "destination_type", Plain),
        ("arguments", "arguments", Table),
    ],
};

const CONNECTIONS: ListSpec = ListSpec {
    resource: "connections",
    banner: "Listing connections ...",
    default_columns: "user peer_host peer_port state",
    optional_columns: "pid name port host ssl ssl_protocol ssl_key_exchange ssl_cipher ssl_hash \
        peer_cert_subject peer_cert_issuer peer_cert_serial_number peer_cert_validity channels \
        protocol auth_mechanism vhost container_id timeout frame_max channel_max \
        client_properties recv_oct recv_cnt send_oct send_cnt send_pend connected_at node",
    special_columns: &[
        ("pid", "name", Pid),
        ("protocol", "protocol", Protocol),
        ("client_properties", "client_properties", Table),
    ],
};

const MQTT_CONNECTIONS: ListSpec = ListSpec {
    banner: "Listing MQTT connections ...",
    default_columns: "client_id conn_name",
    optional_columns: "user vhost protocol host port peer_host peer_port ssl state connected_at node",
    special_columns: &[("conn_name", "name", Plain), ("protocol", "protocol", Protocol)],
    ..CONNECTIONS
};

const STOMP_CONNECTIONS: ListSpec = ListSpec {
    banner: "Listing STOMP connections ...",
    default_columns: "conn_name",
    ..MQTT_CONNECTIONS
};

const CHANNELS: ListSpec = ListSpec {
    resource: "channels",
    banner: "Listing channels ...",
    default_columns: "pid user consumer_count messages_unacknowledged",
    optional_columns: "connection name number vhost transactional confirm messages_uncommitted \
        acks_uncommitted messages_unconfirmed prefetch_count node",
    special_columns: &[("pid", "name", Pid), ("connection", "connection_details.name", Pid)],
};

const CONSUMERS: ListSpec = ListSpec {
    resource: "consumers",
    banner: "Listing consumers in vhost {} ...",
    default_columns: "queue_name channel_pid consumer_tag ack_required prefetch_count active arguments",
    optional_columns: "activity_status node",
    special_columns: &[
        ("queue_name", "queue.name", Plain),
        ("node", "channel_details.node", Plain),
        ("channel_pid", "channel_details.name", Pid),
        ("arguments", "arguments", Table),
    ],
};

const VHOSTS: ListSpec = ListSpec {
    resource: "vhosts",
    banner: "Listing vhosts ...",
    default_columns: "name",
    optional_columns: "description tags default_queue_type protected_from_deletion tracing cluster_state \
        metadata",
    special_columns: &[("cluster_state", "cluster_state", Pairs)],
};

const FEATURE_FLAGS: ListSpec = ListSpec {
    resource: "feature-flags",
    banner: "Listing feature flags ...",
    default_columns: "name state",
    optional_columns: "stability provided_by desc doc_url",
    special_columns: &[],
};

#[derive(clap::Args)]
pub struct ColumnSelection {
    /// The columns to show
    #[arg(value_name = "COLUMN", value_delimiter = ',')]
    columns: Vec<String>,
}

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "they are the names of the commands")]
pub enum Command {
    /// List the queues of a vhost
    #[command(after_help = QUEUES.format_help())]
    ListQueues {
        #[command(flatten)]
        choice: ColumnSelection,
        /// No effect: every queue is online and local.
        #[arg(long, alias = "local", hide = true)]
        online: bool,
    },
    /// List the exchanges of a vhost
    #[command(after_help = EXCHANGES.format_help())]
    ListExchanges(ColumnSelection),
    /// List the bindings of a vhost
    #[command(after_help = BINDINGS.format_help())]
    ListBindings(ColumnSelection),
    /// List the connections of all protocols
    #[command(after_help = CONNECTIONS.format_help())]
    ListConnections(ColumnSelection),
    /// List MQTT connections
    #[command(after_help = MQTT_CONNECTIONS.format_help())]
    ListMqttConnections(ColumnSelection),
    /// List STOMP connections
    #[command(after_help = STOMP_CONNECTIONS.format_help())]
    ListStompConnections(ColumnSelection),
    /// List channels
    #[command(after_help = CHANNELS.format_help())]
    ListChannels(ColumnSelection),
    /// List the consumers of a vhost
    #[command(after_help = CONSUMERS.format_help())]
    ListConsumers(ColumnSelection),
    /// List vhosts
    #[command(after_help = VHOSTS.format_help())]
    ListVhosts(ColumnSelection),
    /// List feature flags
    #[command(after_help = FEATURE_FLAGS.format_help())]
    ListFeatureFlags(ColumnSelection),
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::ListQueues { choice, .. } => QUEUES.print(ctl, choice),
            Self::ListExchanges(choice) => EXCHANGES.print(ctl, choice),
            Self::ListBindings(choice) => BINDINGS.print(ctl, choice),
            Self::ListConnections(choice) => CONNECTIONS.print(ctl, choice),
            Self::ListMqttConnections(choice) => {
                MQTT_CONNECTIONS.print_for_protocol("MQTT", ctl, choice)
            }
            Self::ListStompConnections(choice) => {
                STOMP_CONNECTIONS.print_for_protocol("STOMP", ctl, choice)
            }
            Self::ListChannels(choice) => CHANNELS.print(ctl, choice),
            Self::ListConsumers(choice) => CONSUMERS.print(ctl, choice),
            Self::ListVhosts(choice) => VHOSTS.print(ctl, choice),
            Self::ListFeatureFlags(choice) => FEATURE_FLAGS.print(ctl, choice),
        }
    }
}

impl ListSpec {
    fn all_columns(&self) -> Vec<Column<'static>> {
        [
            build_columns(self.default_columns, self.special_columns),
            build_columns(self.optional_columns, self.special_columns),
        ]
        .concat()
    }

    fn format_help(&self) -> String {
        format!("Columns: {}", join(self.all_columns(), ", ", |column| column.name.to_owned()))
    }

    /// Returns the requested columns without duplicates, or the default columns if `names` is
    /// empty.
    fn select_columns(&self, names: &[String]) -> Result<Vec<Column<'static>>> {
        let (all, mut selected) = (self.all_columns(), Vec::<Column>::new());
        for name in names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
            let Some(&column) = all.iter().find(|column| column.name == name) else {
                let text = format!("Info key(s) {name} are not supported. {}", self.format_help());
                return Err(CtlError::new(ExitStatus::Usage, text));
            };
            if selected.iter().all(|column| column.name != name) {
                selected.push(column);
            }
        }
        Ok(if selected.is_empty() {
            build_columns(self.default_columns, self.special_columns)
        } else {
            selected
        })
    }

    fn print(&self, ctl: &Ctl, choice: ColumnSelection) -> Result {
        let columns = self.select_columns(&choice.columns)?;
        if self.resource == QUEUES.resource {
            // Scripts count the lines that come before the table.
            let seconds = ctl.target.timeout.unwrap_or(READ_TIMEOUT).as_secs_f64();
            ctl.out.print_banner(format!("Timeout: {seconds:.1} seconds ..."));
        }
        ctl.out.print_banner(self.banner.replace("{}", &ctl.vhost));
        let fields = join(&columns, ",", |column| column.field.to_owned());
        let mut rows = if self.banner.contains("{}") {
            let rows = ctl.request(&[self.resource, &ctl.vhost])?.columns(&fields).list();
            rows.or_not_found(ExitStatus::BadData, vhosts::format_not_found(&ctl.vhost))?
        } else {
            ctl.request(&[self.resource])?.columns(&fields).list()?
        };
        if self.resource == BINDINGS.resource {
            // The API omits `source_kind`, which is always `exchange`. A row with no fields is
            // `[]`.
            for row in &mut rows {
                let mut fields = row.as_object_mut().map(std::mem::take).unwrap_or_default();
                fields.insert("source_kind".to_owned(), "exchange".into());
                *row = fields.into();
            }
        }
        ctl.out.print_table(&rows, &columns)
    }

    /// Prints the connections that use `protocol`, including those over WebSocket.
    fn print_for_protocol(&self, protocol: &str, ctl: &Ctl, choice: ColumnSelection) -> Result {
        let columns = self.select_columns(&choice.columns)?;
        ctl.out.print_banner(self.banner);
        let mut rows = ctl.request(&[self.resource])?.list()?;
        rows.retain(|row| row["protocol"].as_str().is_some_and(|name| name.contains(protocol)));
        ctl.out.print_table(&rows, &columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_validated_and_deduplicated() {
        let select_fields = |names: &[&str]| {
            let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
            QUEUES
                .select_columns(&names)
                .map(|columns| join(columns, ",", |column| column.field.to_owned()))
        };
        assert_eq!(select_fields(&[]).unwrap(), "name,messages");
        assert_eq!(
            select_fields(&["type", "owner_pid", "", "type"]).unwrap(),
            "type,owner_pid_details.name"
        );
        assert_eq!(select_fields(&["name", "bogus"]).unwrap_err().exit_status, ExitStatus::Usage);
    }
}
