//! The `trivium` command as a child process, for tests that kill it or read what it prints.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::{NamedTempFile, TempDir};
use trivium::Listener;

use super::HasListeners;

pub struct BrokerProcess {
    child: Child,
    /// The lines that the process printed before its "ready" line.
    pub startup_lines: Vec<String>,
    command: Command,
    data_dir: TempDir,
    log: NamedTempFile,
}

impl BrokerProcess {
    pub fn new_command() -> Command {
        Command::new(env!("CARGO_BIN_EXE_trivium"))
    }

    /// Builds `trivium serve` for `data_dir`, with every listener on a free port.
    pub fn build_serve_command(data_dir: &Path) -> Command {
        let mut command = Self::new_command();
        command.arg("serve").arg("--data-dir").arg(data_dir);
        command.args(Listener::ALL.iter().map(|listener| format!("--{listener}=0")));
        command
    }

    pub fn start(flags: &[&str]) -> Self {
        Self::start_with_env(flags, &[])
    }

    pub fn start_with_env(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let data_dir = TempDir::new().unwrap();
        let mut command = Self::build_serve_command(data_dir.path());
        command.args(flags).envs(variables.iter().copied());
        Self::from_command(command, data_dir)
    }

    /// Starts `trivium serve` without the flags for the data directory and the ports.
    pub fn start_without_defaults(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let (mut command, data_dir) = (Self::new_command(), TempDir::new().unwrap());
        command.arg("serve").args(flags).envs(variables.iter().copied()).current_dir(&data_dir);
        Self::from_command(command, data_dir)
    }

    pub fn from_command(mut command: Command, data_dir: TempDir) -> Self {
        let log = NamedTempFile::new().unwrap();
        let (child, startup_lines) = spawn_until_ready(&mut command, &log);
        Self { child, startup_lines, command, data_dir, log }
    }

    /// Sends a signal, and waits for the process to end.
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        kill_process(self.pid(), signal).unwrap();
        self.wait()
    }

    /// Sends SIGSTOP, and waits until it has stopped every thread, which happens some time later.
    pub fn pause(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// Starts a stopped process again, with the same data directory and new ports.
    pub fn start_again(&mut self) {
        (self.child, self.startup_lines) = spawn_until_ready(&mut self.command, &self.log);
    }

    /// Sends SIGKILL, then calls [`BrokerProcess::start_again`].
    pub fn crash_and_restart(&mut self) {
        self.stop(Signal::KILL);
        self.start_again();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn data_dir(&self) -> &Path {
        self.data_dir.path()
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }
}

/// Runs `command`, asserts exit code 1 and a single line on stderr, and returns that line.
pub fn expect_command_error(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && error.lines().count() == 1, "{error}");
    error
}

fn spawn_until_ready(command: &mut Command, log: &NamedTempFile) -> (Child, Vec<String>) {
    let mut child =
        command.stdout(Stdio::piped()).stderr(log.as_file().try_clone().unwrap()).spawn().unwrap();
    let mut startup_lines = Vec::new();
    for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
        if line == "Trivium is ready" {
            return (child, startup_lines);
        }
        startup_lines.push(line);
    }
    panic!("{}: {}", child.wait().unwrap(), std::fs::read_to_string(log).unwrap());
}

impl HasListeners for BrokerProcess {
    fn address(&self, listener: Listener) -> SocketAddr {
        let address =
            self.startup_lines.iter().find_map(|line| line.strip_prefix(&format!("{listener} ")));
        address.unwrap().trim().parse().unwrap()
    }
}

impl Drop for BrokerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
