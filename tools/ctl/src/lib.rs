//! `trivium ctl`: `rabbitmqctl`'s commands, arguments and output, as a client of the HTTP API.
//!
//! [`run`] executes the command in [`Args`], which the `trivium` binary parses as a subcommand.
//!
//! Each command module has an enum for clap and a `run` method that takes a `Ctl`, which holds the
//! `ApiClient` and the `Output`. Standard output goes through `Output`, and standard error through
//! `print_warning`.

mod api;
mod cluster;
mod column;
mod connections;
mod definitions;
mod error;
mod escape;
mod explain;
mod limits;
mod lists;
mod messages;
mod node;
mod output;
mod permissions;
mod policies;
mod queues;
mod status;
mod stored;
mod target;
mod trace;
mod users;
mod vhosts;

use std::cell::OnceCell;
use std::io::{self, Read};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};

use api::ApiClient;
use error::{CtlError, ExitStatus, Result};
use output::Output;
pub use target::DataDirResolver;
use target::Target;

/// The `rabbitmqctl` commands that Trivium does not support, each group with the reason.
const UNSUPPORTED_COMMANDS: &[(&str, &str)] = &[
    (
        "eval eval_file exec force_gc hipe_compile encode decode encrypt_conf_value \
         decrypt_conf_value environment report",
        "Trivium has no Erlang runtime; `status` describes the broker",
    ),
    ("stop_app start_app", "use `stop`, and start again with `trivium serve`"),
    ("reset force_reset", "stop the broker, and remove its data directory"),
    (
        "join_cluster",
        "a node joins as it starts, with `trivium serve --cluster ADDRESS --join ADDRESS`",
    ),
    ("change_cluster_node_type", "start the node with or without `--gateway`"),
    (
        "rename_cluster_node update_cluster_nodes force_boot sync_queue cancel_sync_queue",
        "nodes find each other and catch up by themselves; `cluster_status` shows how far they are",
    ),
    (
        "set_parameter clear_parameter list_parameters",
        "Trivium has no shovels or federation; policies and limits have commands of their own",
    ),
    ("set_log_level rotate_logs", "logs go to standard error, as `trivium serve` is told"),
    ("node_health_check", "use `ping` or `status`"),
    ("restart_vhost list_unresponsive_queues", "vhosts and queues are not separate processes"),
    ("suspend_listeners resume_listeners", "listeners stay open while the broker runs"),
];

/// The arguments of `trivium ctl`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

/// The arguments of `trivium trace`, which is short for `trivium ctl trace`.
#[derive(clap::Args)]
pub struct TraceArgs {
    #[command(flatten)]
    trace: trace::Trace,
    #[command(flatten)]
    options: Options,
}

impl From<TraceArgs> for Args {
    fn from(TraceArgs { trace, options }: TraceArgs) -> Self {
        Self { command: Command::Trace(trace), options }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
struct Options {
    /// The virtual host
    #[arg(short = 'p', long, global = true, default_value = "/")]
    vhost: String,
    #[command(flatten)]
    format: output::Format,
    #[command(flatten)]
    target: Target,
    /// Ignored: the data directory or the URL selects the broker
    #[arg(short, long, global = true)]
    node: Option<String>,
    #[arg(short, long, global = true, hide = true)]
    longnames: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Lists(lists::Command),
    #[command(flatten)]
    Users(users::Command),
    #[command(flatten)]
    Vhosts(vhosts::Command),
    #[command(flatten)]
    Permissions(permissions::Command),
    #[command(flatten)]
    Policies(policies::Command),
    #[command(flatten)]
    Limits(limits::Command),
    #[command(flatten)]
    Connections(connections::Command),
    #[command(flatten)]
    Definitions(definitions::Command),
    #[command(flatten)]
    Node(node::Command),
    #[command(flatten)]
    Cluster(cluster::Command),
    #[command(flatten)]
    Queues(queues::Command),
    #[command(flatten)]
    Messages(messages::Command),
    #[command(flatten)]
    Stored(stored::Command),
    /// Trace the messages that pass through a vhost
    Trace(trace::Trace),
}

impl Command {
    fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::Lists(command) => command.run(ctl),
            Self::Users(command) => command.run(ctl),
            Self::Vhosts(command) => command.run(ctl),
            Self::Permissions(command) => command.run(ctl),
            Self::Policies(command) => command.run(ctl),
            Self::Limits(command) => command.run(ctl),
            Self::Connections(command) => command.run(ctl),
            Self::Definitions(command) => command.run(ctl),
            Self::Node(command) => command.run(ctl),
            Self::Cluster(command) => command.run(ctl),
            Self::Queues(command) => command.run(ctl),
            Self::Messages(command) => command.run(ctl),
            Self::Stored(command) => command.run(ctl),
            Self::Trace(trace) => trace.run(ctl),
        }
    }
}

/// The context of a command.
struct Ctl {
    vhost: String,
    out: Output,
    target: Target,
    resolve_data_dir: DataDirResolver,
    api: OnceCell<ApiClient>,
}

impl Ctl {
    /// Returns the API client, which is created only when a command first needs it.
    fn get_api(&self) -> Result<&ApiClient> {
        match self.api.get() {
            Some(api) => Ok(api),
            None => ApiClient::from_target(&self.target, self.resolve_data_dir)
                .map(|api| self.api.get_or_init(|| api)),
        }
    }

    /// Starts a request for `/api/` and these segments.
    fn request(&self, segments: &[&str]) -> Result<api::Request<'_>> {
        self.get_api()?.request(segments)
    }
}

fn read_stdin() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match io::stdin().read_to_end(&mut bytes) {
        Ok(_) => Ok(bytes),
        Err(error) => {
            Err(CtlError::new(ExitStatus::BadData, format!("cannot read the input: {error}")))
        }
    }
}

/// Runs one command. `resolve_data_dir` is called only if no URL selects the broker.
pub fn run(Args { mut command, options }: Args, resolve_data_dir: DataDirResolver) -> ExitCode {
    let Options { vhost, format, mut target, .. } = options;
    if let Command::Limits(limits::Command::ListUserLimits { listed, .. }) = &mut command {
        *listed = target.take_user_argument();
    }
    let ctl =
        Ctl { vhost, out: Output::new(format), target, resolve_data_dir, api: OnceCell::new() };
    match command.run(&ctl).and_then(|()| ctl.out.finish()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => error.report(),
    }
}

/// Reports a command line that does not parse, with `rabbitmqctl`'s exit code.
pub fn report_usage_error(error: &clap::Error) -> ExitCode {
    let unknown = error.get(ContextKind::InvalidSubcommand).map(ToString::to_string);
    let unknown = unknown.filter(|_| error.kind() == ErrorKind::InvalidSubcommand);
    let unsupported = unknown.and_then(|name| {
        let (_, reason) = UNSUPPORTED_COMMANDS
            .iter()
            .find(|(names, _)| names.split(' ').any(|candidate| candidate == name))?;
        Some(format!("`{name}` is RabbitMQ's only: {reason}"))
    });
    if let Some(text) = unsupported {
        return CtlError::new(ExitStatus::Usage, text).report();
    }
    // A failure to print the error cannot be reported anywhere.
    let _ = error.print();
    if error.use_stderr() { ExitStatus::Usage.into() } else { ExitCode::SUCCESS }
}
