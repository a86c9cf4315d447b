//! `trivium ctl` against a broker's process.

use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use trivium::Listener;

use crate::harness::amqp::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, persistent_session};
use crate::harness::stomp::StompClient;
use crate::harness::{BrokerProcess, HasListeners, wait_until};

/// Builds a `trivium ctl` command from the space-separated arguments in `line`.
fn build_ctl_command(broker: &BrokerProcess, line: &str) -> Command {
    let mut command = BrokerProcess::new_command();
    command.args(["ctl", "-s"]).args(line.split(' ')).env("TRIVIUM_DATA_DIR", broker.data_dir());
    command
}

/// Runs `command`. Returns stdout, or the exit code on failure.
fn run_command(command: &mut Command) -> Result<String, i32> {
    let output = command.output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let code = output.status.code().unwrap();
    if code == 0 { Ok(String::from_utf8(output.stdout).unwrap()) } else { Err(code) }
}

/// Runs each command line, and compares its stdout with the expected output if there is one.
#[track_caller]
fn assert_ctl_output(broker: &BrokerProcess, lines: &[(&str, Option<&str>)]) {
    for (line, expected) in lines {
        let stdout = run_command(&mut build_ctl_command(broker, line))
            .unwrap_or_else(|code| panic!("{line}: {code}"));
        assert_eq!(stdout.trim_end(), expected.unwrap_or(stdout.trim_end()), "{line}");
    }
}

#[test]
fn an_error_names_the_missing_object() {
    let broker = BrokerProcess::start(&[]);
    let output =
        build_ctl_command(&broker, r#"set_vhost_limits -p é {"max-queues":1}"#).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("no vhost 'é'"), "{error}");
}

#[test]
fn an_export_over_an_existing_file_is_private() {
    let broker = BrokerProcess::start(&[]);
    let path = broker.data_dir().join("export.json");
    std::fs::write(&path, "").unwrap();
    std::fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    run_command(build_ctl_command(&broker, "export_definitions").arg(&path)).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn deletion_protection_is_enabled_and_disabled() {
    let broker = BrokerProcess::start(&[]);
    assert_ctl_output(
        &broker,
        &[("add_vhost v", None), ("enable_vhost_deletion_protection v", None)],
    );
    assert_eq!(run_command(&mut build_ctl_command(&broker, "delete_vhost v")), Err(65));
    assert_ctl_output(
        &broker,
        &[
            ("update_vhost_metadata / --protected-from-deletion", None),
            ("disable_vhost_deletion_protection v", None),
            ("list_vhosts name protected_from_deletion", Some("/\ttrue\nv\tfalse")),
            ("delete_vhost v", None),
            ("update_vhost_metadata / --protected-from-deletion=false", None),
            ("delete_vhost /", None),
        ],
    );
    assert_eq!(
        run_command(&mut build_ctl_command(&broker, "enable_vhost_deletion_protection v")),
        Err(65)
    );
}

#[test]
fn users_vhosts_and_policies_are_managed_with_no_password() {
    let broker = BrokerProcess::start(&[]);
    assert_ctl_output(
        &broker,
        &[
            ("add_vhost v --tags a,b", None),
            ("list_vhosts name tags", Some("/\t[]\nv\t[a, b]")),
            ("add_user alice secret", None),
            ("set_user_tags alice management", None),
            ("change_password alice secret", None),
            ("set_user_tags alice one two", None),
            ("authenticate_user alice secret", None),
            ("list_users", Some("alice\t[one, two]\nguest\t[administrator]")),
            ("set_permissions -p v alice ^a .* ^$", None),
            ("list_permissions -p v", Some("alice\t^a\t.*\t^$")),
            ("set_topic_permissions -p v alice amq.topic w r", None),
            ("list_user_topic_permissions alice", Some("v\tamq.topic\tw\tr")),
            ("clear_topic_permissions -p v alice", None),
            ("list_topic_permissions -p v", Some("")),
            (r#"set_policy -p v p ^q {"max-length":3} --priority 2"#, None),
            ("list_policies -p v", Some("v\tp\t^q\tall\t{\"max-length\":3}\t2")),
            (r#"set_vhost_limits -p v {"max-queues":5}"#, None),
            ("list_vhost_limits -p v", Some(r#"{"max-queues":5}"#)),
        ],
    );
    assert_eq!(
        run_command(&mut build_ctl_command(&broker, "authenticate_user alice wrong")),
        Err(65)
    );
    assert_eq!(run_command(&mut build_ctl_command(&broker, "list_queues -p none")), Err(65));

    let (other, file) = (BrokerProcess::start(&[]), broker.data_dir().join("export.json"));
    run_command(build_ctl_command(&broker, "export_definitions").arg(&file)).unwrap();
    run_command(build_ctl_command(&other, "import_definitions").arg(&file)).unwrap();
    assert_ctl_output(
        &other,
        &[("authenticate_user alice secret", None), ("list_vhosts", Some("/\nv"))],
    );
}

#[tokio::test]
async fn connections_are_listed_by_protocol() {
    let broker = BrokerProcess::start(&[]);
    let _device = MqttClient::connect(&broker, persistent_session("device")).await;
    let _others = (
        AmqpClient::connect(&broker).await,
        StompClient::connect(&broker, Listener::WebStomp).await,
    );
    assert_ctl_output(
        &broker,
        &[
            ("list_mqtt_connections client_id user", Some("device\tguest")),
            ("list_stomp_connections user", Some("guest")),
        ],
    );
}

#[tokio::test]
async fn messages_and_clients_are_listed_and_managed() {
    let broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_bound_queue("q", "amq.topic", "a.*").await;
    amqp.declare_queue("r", table! {}).await;
    MqttClient::connect_and_subscribe(&broker, persistent_session("device"), "x", AtLeastOnce)
        .await
        .disconnect()
        .await;
    assert_ctl_output(
        &broker,
        &[
            ("delete_mqtt_session device", None),
            ("publish --mqtt-topic a/b first --retain", None),
            ("publish -k q second", None),
            ("publish --mqtt-topic $delayed/900/a/b third", None),
            ("release_held amq.topic --all", Some("Released 1 messages")),
            ("get q --raw", Some("first")),
            ("move_messages q r --count 2", Some("Moved 2 messages")),
            ("list_queues", Some("q\t1\nr\t2")),
            ("list_connections protocol user", Some("{0,9,1}\tguest")),
        ],
    );
    for (line, part) in [
        ("explain --stomp-destination /topic/a.b", "a.*"),
        ("browse_queue r", "second"),
        ("list_retained", "a/b"),
        ("status", "Product name: Trivium"),
    ] {
        assert!(
            run_command(&mut build_ctl_command(&broker, line)).unwrap().contains(part),
            "{line}"
        );
    }
    assert_eq!(amqp.drain_queue("r").await, ["first", "second"]);
    assert_ctl_output(&broker, &[("close_all_connections enough", None)]);
    wait_until("the connection to close", async || !amqp.connection.status().connected()).await;
}

#[tokio::test]
async fn a_trace_prints_events() {
    let broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    let mut trace =
        build_ctl_command(&broker, "trace --count 1").stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the trace to end", async || {
        amqp.publish("amq.direct", "astray", "x", persistent_properties()).await;
        trace.try_wait().unwrap().is_some()
    })
    .await;
    let line = BufReader::new(trace.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(trace.wait().unwrap().success() && line.contains("astray"), "{line}");
}

#[test]
fn ctl_works_under_the_name_rabbitmqctl_with_a_url() {
    let (broker, link_dir) = (BrokerProcess::start(&[]), TempDir::new().unwrap());
    let link = link_dir.path().join("rabbitmqctl");
    std::os::unix::fs::symlink(BrokerProcess::new_command().get_program(), &link).unwrap();
    let as_guest = |password| {
        let url = format!("http://{}", broker.address(Listener::Http));
        run_command(Command::new(&link).args([
            "--url",
            &url,
            "--user",
            "guest",
            "--password",
            password,
            "list_vhosts",
        ]))
    };
    assert_eq!(as_guest("guest").unwrap(), "Listing vhosts ...\nname\n/\n");
    assert_eq!(as_guest("wrong"), Err(77));
}

#[test]
fn stop_returns_once_the_data_directory_is_unlocked() {
    let mut broker = BrokerProcess::start(&[]);
    assert_ctl_output(&broker, &[("await_startup", None), ("stop", None)]);
    let check = run_command(
        BrokerProcess::new_command()
            .args(["store", "check"])
            .env("TRIVIUM_DATA_DIR", broker.data_dir()),
    );
    assert!(check.unwrap().contains("no damage found"));
    assert!(broker.wait().success());
    assert_eq!(run_command(&mut build_ctl_command(&broker, "ping")), Err(69));
}

#[tokio::test]
async fn get_without_ack_does_not_count_towards_the_delivery_limit() {
    let broker = BrokerProcess::start(&[]);
    let amqp = AmqpClient::connect(&broker).await;
    amqp.declare_queue("q", table! { "x-queue-type" => "quorum", "x-delivery-limit" => 0 }).await;
    amqp.publish_to_queue("q", &["a", "b"]).await;
    assert_ctl_output(
        &broker,
        &[
            ("get q --raw", Some("a")),
            ("get q --raw --count 1000", Some("ab")),
            ("get q --raw --ack", Some("a")),
            ("list_queues", Some("q\t1")),
        ],
    );
}

#[tokio::test]
async fn a_name_equal_to_an_api_path_segment_is_treated_as_a_name() {
    let broker = BrokerProcess::start(&[]);
    AmqpClient::connect(&broker).await.declare_queue("elsewhere", table! {}).await;
    assert_eq!(run_command(&mut build_ctl_command(&broker, "list_queues -p detailed")), Err(65));
    assert_ctl_output(
        &broker,
        &[
            ("add_vhost detailed", None),
            ("list_queues -p detailed", Some("")),
            ("add_user without-permissions secret", None),
            ("add_user bulk-delete secret", None),
            ("delete_user bulk-delete", None),
            ("list_users", Some("guest\t[administrator]\nwithout-permissions\t[]")),
        ],
    );
}

#[tokio::test]
async fn published_messages_survive_a_kill_unless_marked_transient() {
    let mut broker = BrokerProcess::start(&[]);
    AmqpClient::connect(&broker).await.declare_queue("q", table! {}).await;
    let lines = ["a", "b --transient", "c --persistent", r#"d --properties {"delivery_mode":1}"#];
    lines
        .iter()
        .for_each(|rest| assert_ctl_output(&broker, &[(&format!("publish -k q {rest}"), None)]));
    broker.crash_and_restart();
    assert_eq!(AmqpClient::connect(&broker).await.drain_queue("q").await, ["a", "c"]);
}
