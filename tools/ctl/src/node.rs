//! Node commands: status, alarm limits and shutdown.

use std::thread;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use serde_json::{Value, json};
use trivium_broker::adapter::COMPATIBLE_VERSION;

use super::api::{ApiClient, READ_TIMEOUT};
use super::column::format_plain;
use super::error::{CtlError, ExitStatus, NotFoundExt, Result};
use super::{Ctl, status};

/// The default timeout of waiting for a start, a stop or a replica move. It equals `rabbitmqctl`'s
/// timeout for a start.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Short enough that a script does not notice the delay.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Show the broker's version, alarms, memory, disk and listeners
    Status,
    /// Show the rabbitmqctl version that these commands are compatible with
    Version,
    /// Check that the broker responds
    Ping,
    /// Wait until the broker responds
    #[command(alias = "wait")]
    AwaitStartup {
        #[arg(hide = true)]
        pid_file: Option<String>,
        #[arg(short = 'P', long, hide = true)]
        pid: Option<u32>,
    },
    /// Stop the broker, and wait until it has stopped
    #[command(visible_alias = "shutdown")]
    Stop {
        #[arg(hide = true)]
        pid_file: Option<String>,
        /// Succeed if it is not running
        #[arg(long)]
        idempotent: bool,
        #[arg(long, hide = true)]
        wait: bool,
        /// Do not wait
        #[arg(long)]
        no_wait: bool,
    },
    /// Set the memory use at which publishers are blocked, until the next start
    SetVmMemoryHighWatermark {
        /// A fraction of the machine's memory, or `absolute` and a size such as 2GB
        #[arg(required = true, num_args = 1..=2)]
        limit: Vec<String>,
    },
    /// Set the free disk space at which publishers are blocked, until the next start
    SetDiskFreeLimit {
        /// A size such as 2GB
        #[arg(required = true, num_args = 1..=2)]
        limit: Vec<String>,
    },
    /// Enable a feature flag, or `all`
    EnableFeatureFlag {
        name: String,
        #[arg(long, alias = "experimental", hide = true)]
        opt_in: bool,
    },
}

impl Command {
    pub fn run(self, ctl: &Ctl) -> Result {
        match self {
            Self::Status => status::print_node_status(ctl),
            Self::Version => {
                let value = json!({
                    "version": COMPATIBLE_VERSION, "trivium_version": env!("CARGO_PKG_VERSION"),
                });
                ctl.out.print_result(&json!({"result": "ok", "value": value}), [COMPATIBLE_VERSION])
            }
            Self::Ping => {
                let timeout = ctl.target.timeout.unwrap_or(READ_TIMEOUT).as_millis();
                ctl.out.print_banner(format!("Will ping the broker. Timeout: {timeout} ms."));
                ctl.request(&["whoami"])?.get()?;
                ctl.out.print_message("Ping succeeded")
            }
            Self::AwaitStartup { .. } => wait_for_startup(ctl),
            Self::Stop { idempotent, no_wait, .. } => match stop_node(ctl, !no_wait) {
                Err(CtlError {
                    exit_status: ExitStatus::Unavailable, http_status: None, ..
                }) if idempotent => Ok(()),
                outcome => outcome,
            },
            Self::SetVmMemoryHighWatermark { limit } => {
                set_limit(ctl, "memory threshold", parse_memory_limit(&limit)?)
            }
            Self::SetDiskFreeLimit { limit } => {
                set_limit(ctl, "disk free limit", parse_disk_limit(&limit)?)
            }
            Self::EnableFeatureFlag { name, .. } => enable_feature_flag(ctl, &name),
        }
    }
}

fn fetch_node_name(ctl: &Ctl) -> Result<String> {
    status::get_node_name(&ctl.request(&["overview"])?.columns("node").get()?)
}

/// Retries `attempt` while it fails with `ExitStatus::Unavailable`, until the timeout.
pub fn poll_until_available(ctl: &Ctl, attempt: impl Fn() -> Result) -> Result {
    let deadline = Instant::now() + ctl.target.timeout.unwrap_or(WAIT_TIMEOUT);
    loop {
        match attempt() {
            Err(CtlError { exit_status: ExitStatus::Unavailable, message: text, .. })
                if Instant::now() >= deadline =>
            {
                return Err(CtlError::new(
                    ExitStatus::Timeout,
                    format!("timed out waiting: {text}"),
                ));
            }
            Err(CtlError { exit_status: ExitStatus::Unavailable, .. }) => {
                thread::sleep(POLL_INTERVAL)
            }
            outcome => return outcome,
        }
    }
}

fn wait_for_startup(ctl: &Ctl) -> Result {
    poll_until_available(ctl, || {
        // Each start writes a new token, and a crashed broker's stale token remains until then.
        let api = ApiClient::from_target(&ctl.target, ctl.resolve_data_dir)?;
        match api.request(&["whoami"])?.get() {
            Err(error) if api.is_local() => {
                Err(CtlError { exit_status: ExitStatus::Unavailable, ..error })
            }
            response => response.map(drop),
        }
    })
}

fn stop_node(ctl: &Ctl, should_wait: bool) -> Result {
    let node = fetch_node_name(ctl)?;
    ctl.out.print_banner(format!("Stopping and halting node {node} ..."));
    ctl.request(&["nodes", &node, "stop"])?.post(json!({}))?;
    poll_until_available(ctl, || match !should_wait || ctl.get_api()?.has_stopped() {
        true => Ok(()),
        false => Err(CtlError::new(ExitStatus::Unavailable, "the broker is still stopping")),
    })
}

/// A limit as text for the banner, and as JSON for the API.
type Limit = (String, Value);

fn set_limit(ctl: &Ctl, noun: &str, (text, limit): Limit) -> Result {
    let node = fetch_node_name(ctl)?;
    ctl.out.print_banner(format!("Setting {noun} on {node} to {text} ..."));
    ctl.request(&["nodes", &node, "limits"])?.put(limit)
}

fn parse_memory_limit(words: &[String]) -> Result<Limit> {
    let limit = match words {
        [kind, text] if kind == "absolute" => parse_size("memory_bytes", text),
        [text] => (text.parse::<f64>().ok())
            .filter(|fraction| (0.0..=1.0).contains(fraction))
            .map(|fraction| (text.clone(), json!({"memory_fraction": fraction}))),
        _ => None,
    };
    let hint = "give a fraction from 0 to 1, or `absolute` and a size such as 2GB";
    limit.ok_or_else(|| CtlError::new(ExitStatus::BadData, hint))
}

fn parse_disk_limit(words: &[String]) -> Result<Limit> {
    let limit = if let [text] = words { parse_size("disk_free_bytes", text) } else { None };
    let hint = "give a size such as 2GB; Trivium has no mem_relative";
    limit.ok_or_else(|| CtlError::new(ExitStatus::BadData, hint))
}

fn parse_size(field: &str, text: &str) -> Option<Limit> {
    let bytes = text.parse::<ByteSize>().ok()?.as_u64();
    Some((format!("{text} bytes"), json!({field: bytes})))
}

fn enable_feature_flag(ctl: &Ctl, name: &str) -> Result {
    let enable = |name: &str| {
        let enabled = ctl.request(&["feature-flags", name, "enable"])?.put(json!({}));
        enabled.or_not_found(ExitStatus::Usage, format!("there is no feature flag \"{name}\""))
    };
    if name != "all" {
        ctl.out.print_banner(format!("Enabling feature flag \"{name}\" ..."));
        return enable(name);
    }
    ctl.out.print_banner("Enabling all feature flags ...");
    let flags = ctl.request(&["feature-flags"])?.list()?;
    let should_enable =
        |flag: &&Value| flag["state"] == "disabled" && flag["stability"] != "experimental";
    flags.iter().filter(should_enable).try_for_each(|flag| enable(&format_plain(&flag["name"])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watermark_parses_as_fraction_or_size() {
        let limit = |line: &str| {
            let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            parse_memory_limit(&words).ok().map(|(_, limit)| limit)
        };
        assert_eq!(limit("0.000000001"), Some(json!({"memory_fraction": 1e-9})));
        assert_eq!(limit("absolute 1GB"), Some(json!({"memory_bytes": 1_000_000_000})));
        assert_eq!(limit("absolute 2MiB"), Some(json!({"memory_bytes": 2 << 20})));
        for invalid in ["1.5", "NaN", "2GB", "absolute", "absolute much", "relative 1"] {
            assert_eq!(limit(invalid), None, "{invalid}");
        }
    }
}
