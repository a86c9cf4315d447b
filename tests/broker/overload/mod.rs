//! Memory stays within its limit, alarms clear, and nothing confirmed is lost. Each test measures
//! the peak resident memory of a broker process.

#![cfg(target_os = "linux")]

mod loads;
mod mixed;
mod publishers;
mod subscribers;

use std::process::Command;

use tempfile::TempDir;
use tokio::sync::{Mutex, MutexGuard};
use trivium::Listener;

use crate::harness::http::HttpClient;
use crate::harness::tls::{CertificateAuthority, Tunnel};
use crate::harness::{BrokerProcess, wait_until};

const MEMORY_LIMIT_BYTES: usize = 128 << 20;

/// Each test keeps the processor busy, and several at once would make other tests time out.
static EXCLUSIVE: Mutex<()> = Mutex::const_new(());

/// A broker with a memory limit of [`MEMORY_LIMIT_BYTES`].
struct LimitedBroker {
    process: BrokerProcess,
    /// Leads to the TLS listeners.
    tunnel: Tunnel,
    _authority: CertificateAuthority,
    _exclusive_guard: MutexGuard<'static, ()>,
}

impl LimitedBroker {
    async fn start() -> Self {
        Self::start_with(|command, _| command).await
    }

    /// Starts the command that `wrap` makes of `trivium serve` and its data directory.
    async fn start_with(wrap: impl FnOnce(Command, &TempDir) -> Command) -> Self {
        let _exclusive_guard = EXCLUSIVE.lock().await;
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let (authority, data_dir) = (CertificateAuthority::new(), TempDir::new().unwrap());
        let mut command = BrokerProcess::build_serve_command(data_dir.path());
        command.arg(format!("--memory-limit={MEMORY_LIMIT_BYTES}"));
        command.arg("--tls-cert").arg(authority.file_path("server.pem"));
        command.arg("--tls-key").arg(authority.file_path("server.key"));
        command.args(Listener::TLS.iter().map(|listener| format!("--{listener}=0")));
        let process = BrokerProcess::from_command(wrap(command, &data_dir), data_dir);
        let tunnel = authority.build_client(None).open_tunnel(&process).await;
        Self { process, tunnel, _authority: authority, _exclusive_guard }
    }

    async fn wait_until_alarms_clear(&self) {
        let http = HttpClient::as_guest(&self.process);
        let has_no_alarm =
            async || http.get_status("GET", "/api/health/checks/alarms").await == 200;
        wait_until("the alarms to clear", has_no_alarm).await;
    }

    async fn assert_bounded_and_unblocked(&self) {
        self.wait_until_alarms_clear().await;
        let path = format!("/proc/{}/status", self.process.pid().as_raw_nonzero());
        let status = std::fs::read_to_string(path).unwrap();
        let mut fields = status.split_whitespace().skip_while(|field| *field != "VmHWM:");
        let peak_bytes = fields.nth(1).unwrap().parse::<usize>().unwrap() << 10;
        println!("peak memory: {} MiB", peak_bytes >> 20);
        assert!(
            peak_bytes <= MEMORY_LIMIT_BYTES / 4 * 5,
            "{peak_bytes} bytes\n{}",
            self.process.read_log()
        );
    }

    fn assert_no_memory_alarm(&self) {
        let log = self.process.read_log();
        assert!(!log.contains("Memory alarm"), "{log}");
    }
}
