//! Importing definitions that RabbitMQ exports or accepts.

use tempfile::TempDir;

use super::start_broker;
use crate::harness::http::*;
use crate::harness::{BrokerProcess, expect_command_error};

/// Exports of a RabbitMQ 4.2.5 with exclusive queues, MQTT clients, an internal exchange, a stream,
/// federation and a shovel.
const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/http/fixtures");

/// The MD5 hash of `old`, salted with `salt`.
const MD5_HASH: &str = "c2FsdBieAPxOXc69hDR1ir+PkGo=";

/// Imports `file`, and returns the notes of the result, one on each line.
async fn import_file(http: &HttpClient, path: &str, file: Json) -> String {
    let result = http.post(path, file).await;
    let notes = result["skipped"].as_array().into_iter().flatten();
    Vec::from_iter(notes.map(|note| note.as_str().unwrap())).join("\n")
}

#[track_caller]
fn assert_contains_all(text: &str, expected_parts: &[&str]) {
    for part in expected_parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

#[tokio::test]
async fn an_export_of_a_running_rabbitmq_starts_a_broker_twice() {
    let omitted_by_rabbitmqctl = ["queue 'private'", "sensorqos0", "exchange 'routing'"];
    for (name, omitted) in
        [("rabbitmqctl-export", &omitted_by_rabbitmqctl[..]), ("http-export", &[])]
    {
        let mut process =
            BrokerProcess::start(&["--definitions", &format!("{FIXTURE_DIRECTORY}/{name}.json")]);
        let first_export = HttpClient::as_guest(&process).get("definitions").await;
        assert_contains_all(&process.read_log(), omitted);
        assert_contains_all(
            &process.read_log(),
            &[
                "shovel 'move'",
                "federation-upstream 'origin'",
                "federation-upstream-pattern of policy 'federate'",
                "queue 'history'",
                "exchange 'amq.rabbitmq.event'",
                "x-dead-letter-exchange of queue 'retries'",
            ],
        );
        assert!(!process.read_log().contains("unknown"), "{}", process.read_log());
        process.crash_and_restart();
        let http = HttpClient::as_guest(&process);
        assert_eq!(http.get("definitions").await, first_export);
        assert_json_contains(
            &http.as_user("worker", "secret").get("queues/shop").await,
            json!([
                {"name": "orders", "type": "quorum", "policy": "no-timeout", "operator_policy": "cap"},
                {"name": "retries", "type": "classic"},
            ]),
        );
        assert_eq!(http.get("vhost-limits/shop").await[0]["value"], json!({"max-queues": 100}));
        assert_eq!(
            http.get("user-limits/worker").await[0]["value"],
            json!({"max-connections": 20})
        );
        assert_eq!(http.get_status("DELETE", "vhosts/shop").await, 412);
    }
}

#[tokio::test]
async fn exports_of_old_rabbitmq_versions_are_imported() {
    let (_broker, http) = start_broker().await;
    let permissions = json!({"configure": ".*", "write": ".*", "read": ".*"});
    let file = json!({
        "rabbit_version": "3.0.4",
        "users": [
            {"name": "old", "password_hash": MD5_HASH, "administrator": true, "permissions": {"v": permissions}},
            {"name": "plugin", "password_hash": "YWJj", "hashing_algorithm": "bcrypt", "tags": ""},
        ],
        "vhosts": [{
            "name": "v", "tracing": true, "limits": [["max-connections", 7]],
            "metadata": {"default_queue_type": "rabbit_quorum_queue"},
        }],
        "parameters": [
            {"vhost": "v", "component": "policy", "name": "p", "value": {"pattern": "", "definition": {"max-length": 9}}},
            {"vhost": "v", "component": "operator_policy", "name": "o", "value": [["pattern", ""], ["definition", [["max-length", 8]]]]},
        ],
        "policies": null,
        "queues": [
            {"vhost": "v", "name": "classic", "type": "rabbit_classic_queue", "arguments": []},
            {"vhost": "v", "name": "default", "arguments": {"x-queue-type": "undefined", "x-consumer-timeout": "5"}},
            {"vhost": "v", "name": "stream", "type": "rabbit_stream_queue"},
        ],
        "bindings": [{"vhost": "v", "source": "amq.fanout", "destination": "classic", "destination_type": "queue", "routing_key": null}],
    });
    let notes = import_file(&http, "definitions", file).await;
    assert_contains_all(
        &notes,
        &[
            "the password of user 'plugin'",
            "queue 'stream'",
            "x-consumer-timeout of queue 'default'",
        ],
    );
    assert_eq!(notes.lines().count(), 3, "{notes}");
    let http = http.as_user("old", "old");
    assert_json_contains(&http.get("permissions/v/old").await, permissions);
    assert_json_contains(
        &http.get("vhosts/v").await,
        json!({"tracing": true, "default_queue_type": "quorum"}),
    );
    assert_eq!(http.get("vhost-limits/v").await[0]["value"], json!({"max-connections": 7}));
    assert_json_contains(
        &http.get("queues/v").await,
        json!([{"type": "classic", "policy": "p", "operator_policy": "o"}, {"type": "quorum"}]),
    );
    assert_eq!(
        http.get_field_values("bindings/v/e/amq.fanout/q/classic", "routing_key").await,
        json!([""])
    );
}

#[tokio::test]
async fn a_federation_policy_keeps_its_priority() {
    let (_broker, http) = start_broker().await;
    let file = json!({
        "policies": [
            {"name": "federate", "pattern": "^orders$", "priority": 10, "definition": {"federation-upstream-set": "all"}},
            {"name": "expire", "pattern": "", "definition": {"message-ttl": 0}},
        ],
        "queues": [{"name": "orders"}],
    });
    let notes = import_file(&http, "definitions/%2F", file).await;
    assert_contains_all(&notes, &["federation-upstream-set of policy 'federate'", "no effect"]);
    let message = json!({"routing_key": "orders", "payload": "m", "payload_encoding": "string", "properties": {}});
    http.post("exchanges/%2F/amq.default/publish", message).await;
    assert_json_contains(
        &http.get("queues/%2F/orders").await,
        json!({"policy": "federate", "messages": 1}),
    );
}

#[tokio::test]
async fn an_import_reports_each_setting_that_has_no_effect() {
    let (_broker, http) = start_broker().await;
    let policy = |limit| json!({"vhost": "/", "name": "twice", "pattern": "^$", "definition": {"max-length": limit}});
    let file = json!({
        "Bindings": [],
        "global_parameters": [{"name": "mqtt_port_to_vhost_mapping", "value": {"1884": "v"}}],
        "policies": [policy(1), policy(2), {"vhost": "/", "name": "p", "pattern": "", "definition": {"dead-letter-exchange": "r"}}],
        "queues": [{"vhost": "/", "name": "q", "autodelete": true, "arguments": {"x-message-deduplication": true}}],
        "exchanges": [
            {"vhost": "/", "name": "r", "type": "x-random"},
            {"vhost": "/", "name": "d", "type": "x-delayed-message", "arguments": {"x-delayed-type": "x-random"}},
            {"vhost": "/", "name": "amq.own", "type": "topic"},
            {"vhost": "/", "name": "x", "arguments": {"alternate-exchange": "r"}},
        ],
        "bindings": [{"vhost": "/", "source": "", "destination": "q", "destination_type": "queue", "routing_key": "k"}],
    });
    assert_contains_all(
        &import_file(&http, "definitions", file).await,
        &[
            "the field 'Bindings'",
            "the field 'queues.autodelete'",
            "global parameter 'mqtt_port_to_vhost_mapping'",
            "an entry for policy 'twice'",
            "dead-letter-exchange of policy 'p'",
            "x-message-deduplication of queue 'q'",
            "exchange 'd'",
            "exchange 'amq.own'",
            "alternate-exchange of exchange 'x'",
            "from '' with key 'k'",
        ],
    );
    assert_eq!(http.get("policies/%2F/twice").await["definition"]["max-length"], 2);

    let file = json!({"metadata": {"default_queue_type": "quorum"}, "queues": [{"vhost": "other", "name": "o"}]});
    let notes = import_file(&http, "definitions/%2F", file).await;
    assert_contains_all(&notes, &["metadata.default_queue_type", "vhost 'other'"]);
}

#[tokio::test]
async fn a_file_without_definitions_is_an_error() {
    let (_broker, http) = start_broker().await;
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("package.json");
    for file in [json!({"name": "app", "version": "1.0.0"}), json!({"Queues": []}), json!({})] {
        assert!(
            http.expect_bad_request("POST", "definitions", file.clone())
                .await
                .contains("no definitions")
        );
        std::fs::write(&path, file.to_string()).unwrap();
        let mut command = BrokerProcess::build_serve_command(&directory.path().join("data"));
        assert!(
            expect_command_error(command.arg("--definitions").arg(&path))
                .contains("no definitions")
        );
    }
}

#[tokio::test]
async fn imported_patterns_have_their_pcre_meaning() {
    let (_broker, http) = start_broker().await;
    let worker = http.add_user("worker", "management", None).await;
    let file = json!({
        "permissions": [{"user": "worker", "vhost": "/", "configure": r"^app[\w-.]*$|^\<\h\>", "write": "", "read": ""}],
        "policies": [{"vhost": "/", "name": "p", "pattern": r"^\Qapp.\E", "definition": {"max-length": 1}}],
    });
    http.post("definitions", file).await;
    for (name, status) in
        [("app-1.a", 201), ("app.b", 201), ("< >", 201), ("app/a", 401), ("a", 401)]
    {
        let path = format!("queues/%2F/{}", encode_path_segment(name));
        assert_eq!(worker.get_status("PUT", &path).await, status, "{name}");
    }
    assert_eq!(http.get_field_values("queues", "policy").await, json!([null, null, "p"]));
    let policy = json!({"pattern": r"^\p{Greek}", "definition": {"max-length": 1}});
    assert!(
        http.expect_bad_request("PUT", "policies/%2F/p", policy)
            .await
            .contains("'Greek' is not supported")
    );
}

#[tokio::test]
async fn a_protected_vhost_is_not_deleted() {
    let (broker, http) = start_broker().await;
    let vhosts = json!([{"name": "billing", "metadata": {"protected_from_deletion": true}}]);
    http.post("definitions", json!({"vhosts": vhosts})).await;
    http.put("vhosts/billing", json!({"description": "changed"})).await;
    let broker = broker.restart().await;
    let http = HttpClient::as_guest(&broker);
    let response = http.request("DELETE", "vhosts/billing", Json::Null).await;
    assert_eq!((response.status, &response.json()["error"]), (412, &json!("precondition_failed")));
    assert_eq!(
        http.get_field_values("vhosts", "protected_from_deletion").await,
        json!([false, true])
    );
    assert_json_contains(&http.get("definitions").await["vhosts"][1], vhosts[0].clone());

    let monitor = http.add_user("monitor", "monitoring", None).await;
    assert_eq!(monitor.get_status("DELETE", "vhosts/billing/deletion/protection").await, 401);
    assert_eq!(http.get_status("POST", "vhosts/missing/deletion/protection").await, 404);
    assert_eq!(http.get_status("POST", "vhosts/%2F/deletion/protection").await, 204);
    assert_eq!(http.get_status("DELETE", "vhosts/%2F").await, 412);
    assert_eq!(http.get_status("DELETE", "vhosts/billing/deletion/protection").await, 204);
    assert_eq!(http.get_status("DELETE", "vhosts/billing").await, 204);
}
