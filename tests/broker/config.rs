//! The settings, log and data directory of `trivium serve`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use trivium::Listener;

use crate::harness::{BrokerProcess, HasListeners, expect_command_error, with_timeout};

/// Writes `contents` to a config file in a new directory. Returns the directory and the file's
/// path.
fn write_config(contents: impl AsRef<[u8]>) -> (TempDir, String) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("trivium.toml");
    fs::write(&path, contents).unwrap();
    (directory, path.to_str().unwrap().into())
}

#[test]
fn flags_override_variables_which_override_a_file_with_or_without_bom_and_crlf() {
    let text = "data-dir = 'data' # é\namqp = 0\nmqtt = 'off'\nstomp = 'off'\n\
                web-stomp = 'off'\nweb-mqtt = 0\n";
    for text in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let (directory, path) = write_config(text);
        let variables = [("TRIVIUM_CONFIG", &*path), ("TRIVIUM_MQTT", "0"), ("TRIVIUM_STOMP", "0")];
        let broker = BrokerProcess::start_without_defaults(
            &["--stomp=off", "--web-mqtt", "off"],
            &variables,
        );
        let names = broker.startup_lines.iter().map(|line| line.split(' ').next().unwrap());
        assert_eq!(Vec::from_iter(names), ["amqp", "mqtt", "http", "data"]);
        assert!(directory.path().join("data/0000000000000000.log").exists());
    }
}

#[test]
fn a_config_error_reports_its_location() {
    let utf16 = Vec::from_iter("\u{feff}amqp = 0".encode_utf16().flat_map(u16::to_le_bytes));
    let cases: [(&[u8], &str); 12] = [
        (b"\n\ndata_dir = 'x'", ":3: data_dir is not a setting; did you mean data-dir?"),
        (b"\"\\u001b\" = 1", ":1: \\u{1b} is not a setting"),
        (b"amqp = 0\n[tls]\ncert = 'x'", ":2: tls is a table"),
        (b"\r\namqp = 70000", ":2: amqp cannot be \"70000\": give a port up to 65535"),
        (b"log-format = 'xml'", ":1: log-format cannot be \"xml\": try text, json"),
        (b"memory-limit = 0.6", ":1: memory-limit cannot be a TOML float"),
        (b"amqp = [1, 2]", ":1: amqp cannot be a TOML array"),
        (b"data-dir = ''", ":1: data-dir cannot be \"\""),
        (b"amqp = 0\namqp = 1", ":2: duplicate key"),
        (b"\n# caf\xe9", ":2: this is not UTF-8"),
        (
            b"amqp\xc2\xa0= 0",
            ":1: invalid unquoted key, expected letters, numbers, `-`, `_`; the line has a no-break",
        ),
        (&utf16, " is UTF-16"),
    ];
    for (contents, expected) in cases {
        let (directory, path) = write_config(contents);
        let error = expect_command_error(
            BrokerProcess::build_serve_command(directory.path()).args(["--config", &path]),
        );
        assert!(error.starts_with(&format!("error: {path}{expected}")), "{error}");
    }
    let directory = TempDir::new().unwrap();
    let error = expect_command_error(
        BrokerProcess::build_serve_command(directory.path()).env("TRIVIUM_BIND", "all"),
    );
    assert!(error.starts_with("error: TRIVIUM_BIND cannot be \"all\": "), "{error}");
}

#[test]
fn a_mistyped_variable_is_a_warning() {
    let variables = [
        ("TRIVIUM_MEMORY_LIMT", "hunter2"),
        ("TRIVIUM_CTL_USER", "admin"),
        ("TRIVIUM_PORT", "tcp://10.0.0.1:5672"),
        ("TRIVIUM_PORT_5672_TCP_PROTO", "tcp"),
        ("TRIVIUM_SERVICE_HOST", "10.0.0.1"),
    ];
    let log = BrokerProcess::start_with_env(&[], &variables).read_log();
    let warning =
        "MEMORY_LIMT is not a setting, and is ignored; did you mean TRIVIUM_MEMORY_LIMIT?";
    assert!(log.contains(warning), "{log}");
    assert!(
        !["hunter2", "_CTL", "_PORT", "_SERVICE"].iter().any(|text| log.contains(text)),
        "{log}"
    );
}

fn assert_are_all_settings<'a>(names: impl Iterator<Item = &'a str>) {
    let help = BrokerProcess::new_command().args(["serve", "-h"]).output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--"));
    let mut flags = Vec::from_iter(flags.map(|line| line.split([' ', '[']).next().unwrap()));
    flags.retain(|&flag| flag != "config");
    let mut names = Vec::from_iter(names);
    flags.sort_unstable();
    names.sort_unstable();
    assert_eq!(flags, names);
}

#[test]
fn the_manual_lists_every_setting() {
    let rows = include_str!("../../docs/configuration.md").lines();
    let rows = rows.filter(|line| !line.starts_with("| `trivium "));
    assert_are_all_settings(rows.filter_map(|line| line.strip_prefix("| `")?.split('`').next()));
}

#[test]
fn the_example_file_starts_a_broker_and_has_a_valid_value_for_every_setting() {
    let example = include_str!("../../packaging/trivium.toml");
    let (_directory, path) = write_config(example);
    BrokerProcess::start(&["--config", &path]);

    let settings = example.lines().filter(|line| !line.is_empty() && !line.starts_with("# "));
    let settings = Vec::from_iter(settings.map(|line| line.trim_start_matches('#')));
    assert_are_all_settings(settings.iter().map(|line| line.split(' ').next().unwrap()));
    // All values are validated before any is used, and the example sets no admin password.
    let (directory, path) = write_config(settings.join("\n"));
    let error = expect_command_error(
        BrokerProcess::build_serve_command(directory.path()).args(["--config", &path]),
    );
    assert!(error.contains("needs both admin-user and admin-password"), "{error}");
}

#[tokio::test]
async fn client_input_is_escaped_in_the_log() {
    for format in ["text", "json"] {
        let broker = BrokerProcess::start(&["--log-format", format]);
        let address = broker.address(Listener::Stomp);
        let mut client = tokio::net::TcpStream::connect(address).await.unwrap();
        let frame = "CONNECT\naccept-version:1.2\nlogin:a\x1b[2Jb\rc\npasscode:hunter2\n\n\0";
        client.write_all(frame.as_bytes()).await.unwrap();
        with_timeout("the connection to close", client.read_to_end(&mut Vec::new())).await.unwrap();
        let log = broker.read_log();
        assert!(!log.contains(['\x1b', '\r']) && !log.contains("hunter2"), "{log}");
        let line = log.lines().find(|line| line.contains("[2Jb")).unwrap();
        if format == "json" {
            let event: serde_json::Value = serde_json::from_str(line).unwrap();
            assert_eq!(event["peer"], client.local_addr().unwrap().to_string());
            assert!(event["message"].is_string() && event["level"].is_string());
        }
    }
}

#[test]
fn the_data_directory_is_made_private_at_startup() {
    let get_mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let mut broker = BrokerProcess::start(&[]);
    broker.stop(Signal::TERM);
    fs::set_permissions(broker.data_dir(), Permissions::from_mode(0o775)).unwrap();
    broker.start_again();
    assert_eq!(get_mode(broker.data_dir()), 0o700);
    let files = broker.data_dir().read_dir().unwrap();
    let mut modes = Vec::from_iter(files.map(|file| get_mode(&file.unwrap().path())));
    modes.dedup();
    assert_eq!(modes, [0o600]);
}
