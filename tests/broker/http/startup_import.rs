//! `--definitions` across restarts.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::cluster::{TestCluster, configure_node};
use crate::harness::http::*;
use crate::harness::{BrokerProcess, TestBroker, expect_command_error};

/// A definitions file on disk.
struct DefinitionsFile {
    contents: Json,
    path: PathBuf,
    _directory: TempDir,
}

impl DefinitionsFile {
    fn new() -> Self {
        let bind = |queue| json!({"vhost": "/", "source": "amq.fanout", "destination": queue, "destination_type": "queue"});
        let contents = json!({
            "users": [
                {"name": "guest", "password": "guest", "tags": "administrator"},
                {"name": "ann", "password": "first", "tags": ""},
                {"name": "bob", "password": "bob", "tags": ""},
            ],
            "vhosts": [{"name": "/", "description": "first"}],
            "permissions": [{"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}],
            "policies": [{"vhost": "/", "name": "p", "pattern": "", "definition": {"max-length": 1}}],
            "queues": [{"vhost": "/", "name": "jobs"}, {"vhost": "/", "name": "mail"}],
            "bindings": [bind("jobs"), bind("mail")],
        });
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("definitions.json");
        let mut file = Self { contents, path, _directory: directory };
        file.edit(|_| ());
        file
    }

    fn edit(&mut self, change: impl FnOnce(&mut Json)) {
        change(&mut self.contents);
        std::fs::write(&self.path, self.contents.to_string()).unwrap();
    }

    fn append(&mut self, list: &str, item: Json) {
        self.edit(|contents| contents[list].as_array_mut().unwrap().push(item));
    }

    fn start_process(&self) -> BrokerProcess {
        BrokerProcess::start(&["--definitions", self.path.to_str().unwrap()])
    }

    fn build_command(&self, data_directory: &Path) -> Command {
        let mut command = BrokerProcess::build_serve_command(data_directory);
        command.arg("--definitions").arg(&self.path);
        command
    }
}

async fn has_password(http: &HttpClient, user: &str, password: &str) -> bool {
    let path = format!("users/{user}/authenticate");
    http.request("POST", &path, json!({"password": password})).await.status == 204
}

async fn redeclare_queue(http: &HttpClient, name: &str, arguments: Json) {
    http.delete(&format!("queues/%2F/{name}")).await;
    http.put(&format!("queues/%2F/{name}"), json!({"durable": true, "arguments": arguments})).await;
}

#[tokio::test]
async fn a_restart_applies_only_what_changed_in_the_file() {
    let mut file = DefinitionsFile::new();
    let mut process = file.start_process();
    let http = HttpClient::as_guest(&process);
    http.put("users/ann", json!({"password": "second", "tags": ""})).await;
    http.put("vhosts/%2F", json!({"description": "second"})).await;
    http.delete("users/bob").await;
    http.delete("queues/%2F/mail").await;
    redeclare_queue(&http, "jobs", json!({"x-max-length": 5})).await;
    let expected = http.get("definitions").await;
    process.crash_and_restart();
    assert_eq!(HttpClient::as_guest(&process).get("definitions").await, expected);

    file.append("queues", json!({"vhost": "/", "name": "new"}));
    file.edit(|contents| {
        contents["users"][1]["tags"] = json!("monitoring");
        contents["vhosts"][0]["tags"] = json!("production");
        contents["policies"][0]["definition"]["max-length"] = json!(2);
    });
    process.crash_and_restart();
    let http = HttpClient::as_guest(&process);
    assert!(has_password(&http, "ann", "second").await);
    assert_json_contains(
        &http.get("definitions").await,
        json!({
            "users": [{"name": "ann", "tags": ["monitoring"]}, {"name": "guest"}],
            "vhosts": [{"description": "second", "tags": ["production"]}],
            "policies": [{"definition": {"max-length": 2}}],
            "queues": [{"name": "jobs", "arguments": {"x-max-length": 5}}, {"name": "new"}],
            "bindings": [],
            "global_parameters": [],
        }),
    );

    file.edit(|contents| {
        contents["users"][1]["password"] = json!("third");
        contents["policies"][0]["definition"]["max-length"] = json!(1);
    });
    process.crash_and_restart();
    let http = HttpClient::as_guest(&process);
    assert!(has_password(&http, "ann", "third").await);
    assert_eq!(http.get("policies/%2F/p").await["definition"]["max-length"], 1);
}

#[tokio::test]
async fn a_conflict_is_logged_and_the_rest_of_the_file_is_applied() {
    let mut file = DefinitionsFile::new();
    let mut process = file.start_process();
    HttpClient::as_guest(&process).delete("users/bob").await;
    file.edit(|contents| contents["queues"][0]["arguments"] = json!({"x-max-length": 7}));
    file.append(
        "permissions",
        json!({"user": "bob", "vhost": "/", "configure": "", "write": "", "read": ""}),
    );
    file.append("queues", json!({"vhost": "/", "name": "new"}));
    process.crash_and_restart();
    let (http, log) = (HttpClient::as_guest(&process), process.read_log());
    assert!(log.contains("inequivalent arg 'x-max-length' for queue 'jobs'"), "{log}");
    assert!(log.contains("user 'bob' does not exist"), "{log}");
    assert_eq!(http.get_field_values("queues", "arguments").await, json!([{}, {}, {}]));

    http.delete("queues/%2F/jobs").await;
    process.crash_and_restart();
    let http = HttpClient::as_guest(&process);
    assert_eq!(http.get("queues/%2F/jobs").await["arguments"], json!({"x-max-length": 7}));
    assert_eq!(
        http.get_field_values("queues/%2F/jobs/bindings", "source").await,
        json!(["", "amq.fanout"])
    );
}

#[tokio::test]
async fn an_invalid_item_stops_only_the_first_import() {
    let mut file = DefinitionsFile::new();
    let mut process = file.start_process();
    let expected = HttpClient::as_guest(&process).get("definitions").await;
    file.append("queues", json!({"vhost": "/", "name": "new"}));
    file.append(
        "policies",
        json!({"vhost": "/", "name": "bad", "pattern": "(", "definition": {"expires": 1}}),
    );
    process.crash_and_restart();
    assert!(
        process.read_log().contains("the definitions file is not applied"),
        "{}",
        process.read_log()
    );
    assert_eq!(HttpClient::as_guest(&process).get("definitions").await, expected);

    let data_directory = TempDir::new().unwrap();
    for _ in 0..2 {
        assert!(
            expect_command_error(&mut file.build_command(data_directory.path()))
                .contains("policy 'bad'")
        );
    }
}

#[tokio::test]
async fn a_transient_queue_is_created_with_its_bindings_at_each_start() {
    let mut file = DefinitionsFile::new();
    file.edit(|contents| contents["queues"][0]["durable"] = json!(false));
    let mut process = file.start_process();
    process.crash_and_restart();
    let sources =
        HttpClient::as_guest(&process).get_field_values("queues/%2F/jobs/bindings", "source").await;
    assert_eq!(sources, json!(["", "amq.fanout"]));
}

#[tokio::test]
async fn a_data_directory_without_import_records_keeps_its_definitions() {
    let directory = TempDir::new().unwrap();
    let archive =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0/single-stopped.tar.xz");
    let status = Command::new("tar").args(["-xf", archive, "-C"]).arg(directory.path()).status();
    assert!(status.unwrap().success());
    let mut file = DefinitionsFile::new();
    file.append("users", json!({"name": "plain", "password": "outdated", "tags": ""}));
    file.append(
        "queues",
        json!({"vhost": "/", "name": "packed", "arguments": {"x-max-length": 1}}),
    );
    let mut process =
        BrokerProcess::from_command(file.build_command(&directory.path().join("n0")), directory);
    for _ in 0..2 {
        let http = HttpClient::as_guest(&process);
        assert!(
            has_password(&http, "plain", "plain").await
                && has_password(&http, "ann", "first").await
        );
        assert_eq!(http.get("queues/%2F/packed").await["arguments"], json!({}));
        process.crash_and_restart();
    }
    process.stop(Signal::TERM);
    file.edit(|contents| contents["users"][3]["password"] = json!("changed"));
    process.start_again();
    assert!(has_password(&HttpClient::as_guest(&process), "plain", "changed").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_update_of_the_file_is_applied_once() {
    let (old_file, mut new_file) = (DefinitionsFile::new(), DefinitionsFile::new());
    new_file.edit(|contents| contents["users"][1]["password"] = json!("second"));
    let first_node = TestBroker::start_with(|config| {
        configure_node(config, "n0", None);
        config.definitions = Some(old_file.path.clone());
    });
    let mut cluster = TestCluster::from_first_node(first_node.await, 1).await;
    HttpClient::as_guest(&cluster[0]).delete("users/bob").await;
    for _ in 0..2 {
        cluster.add_node(|config| config.definitions = Some(old_file.path.clone())).await;
    }
    cluster.wait_until_stable().await;

    // Each step restarts the node at `index` with `file`. Any `new_password` is set while that node
    // is down.
    for (index, file, new_password, expected) in [
        (1, &new_file, None, "second"),
        (2, &old_file, None, "second"),
        (2, &new_file, Some("third"), "third"),
    ] {
        let stopped = cluster.take_node(index).stop().await;
        cluster.wait_until_stable().await;
        if let Some(password) = new_password {
            HttpClient::as_guest(&cluster[0]).put("users/ann", json!({"password": password})).await;
        }
        let node = stopped.start_with(|config| config.definitions = Some(file.path.clone())).await;
        cluster.restore_node(index, node);
        cluster.wait_until_stable().await;
        assert!(
            has_password(&HttpClient::as_guest(&cluster[index]), "ann", expected).await,
            "{expected}"
        );
    }
    assert_eq!(HttpClient::as_guest(&cluster[0]).get_status("GET", "users/bob").await, 404);
}
