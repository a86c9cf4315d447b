//! The command line.

mod config;
mod log;
mod serve;
mod store;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser};
use clap_complete::Shell;
use trivium_broker::exchange::ExchangeType;

/// The default of `--data-dir`.
const DEFAULT_DATA_DIR: &str = "trivium-data";

/// A message broker for AMQP 0-9-1, MQTT and STOMP
#[derive(Parser)]
#[command(name = "trivium", version)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Manage a running broker, with the commands of rabbitmqctl and more
    Ctl(trivium_ctl::Args),
    /// Trace the messages that pass through a running broker
    Trace(trivium_ctl::TraceArgs),
    /// Check or repair the data directory of a stopped broker
    #[command(subcommand)]
    Store(store::Command),
    /// Benchmark this or any other broker
    Bench(Box<trivium_bench::Args>),
    /// Print a shell completion script
    Completions { shell: Shell },
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    main_with(Vec::new())
}

/// Runs the command in the process's arguments, with the exchange types `plugins` in addition to
/// the built-in ones.
pub fn main_with(plugins: Vec<Arc<dyn ExchangeType>>) -> ExitCode {
    let arguments = expand_alias(std::env::args_os().collect());
    let command = match Command::try_parse_from(&arguments) {
        Ok(command) => command,
        Err(error) if arguments.get(1).is_some_and(|name| name == "ctl") => {
            return trivium_ctl::report_usage_error(&error);
        }
        Err(error) => error.exit(),
    };
    let outcome = match command {
        Command::Ctl(args) => return trivium_ctl::run(args, resolve_data_dir),
        Command::Trace(args) => return trivium_ctl::run(args.into(), resolve_data_dir),
        Command::Completions { shell } => print_completions(shell),
        Command::Serve(args) => serve::run(args, plugins),
        Command::Store(command) => store::run(command),
        Command::Bench(args) => trivium_bench::run(*args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Rewrites the arguments to `trivium ctl ...` if the program is invoked as `rabbitmqctl`.
fn expand_alias(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.first().is_some_and(|program| Path::new(program).ends_with("rabbitmqctl")) {
        arguments.splice(..1, ["trivium".into(), "ctl".into()]);
    }
    arguments
}

fn print_completions(shell: Shell) -> Result<()> {
    // Write to a buffer first, because the generator panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "trivium", &mut script);
    match io::stdout().write_all(&script) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Returns the data directory that `trivium serve` would use with these flags and the current
/// environment.
fn resolve_data_dir(data_dir: Option<&Path>, config: Option<&Path>) -> Result<PathBuf> {
    if let Some(data_dir) = data_dir {
        return Ok(data_dir.to_owned());
    }
    let serve = serve::Args::augment_args(clap::Command::new("serve").no_binary_name(true));
    let flags = config.into_iter().flat_map(|file| [Path::new("--config"), file]);
    let layers = serve::Args::from_arg_matches(&serve.try_get_matches_from(flags)?)?;
    Ok(layers.resolve(&Vec::from_iter(std::env::vars_os()))?.data_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clap_arguments_do_not_conflict() {
        Command::command().debug_assert();
    }

    #[test]
    fn rabbitmqctl_accepts_global_options_in_any_position() {
        let line = "/usr/bin/rabbitmqctl -n rabbit@host -q list_queues name -p v messages -t 5";
        let arguments = expand_alias(line.split(' ').map(Into::into).collect());
        assert!(matches!(Command::try_parse_from(arguments), Ok(Command::Ctl(_))));
    }
}
