//! Exporting and importing definitions.

use tempfile::TempDir;

use super::start_broker;
use crate::harness::http::*;
use crate::harness::mqtt::{AtLeastOnce, MqttClient, persistent_session};
use crate::harness::{BrokerProcess, expect_command_error};

/// Builds definitions in RabbitMQ 4.2's export format. The password hash is of `b`.
fn build_definitions() -> Json {
    let policy = json!({"pattern": "^q", "apply-to": "queues", "definition": {"max-length": 5}, "priority": 1});
    json!({
        "users": [{
            "name": "bob", "password_hash": "VG4cOsqU8zMZ/EUBdC0Vl3B99jX+w5KfmDp1rLlNLmlo6JB2", "tags": ["management"],
            "hashing_algorithm": "rabbit_password_hashing_sha256", "limits": {"max-channels": 3},
        }],
        "vhosts": [{"name": "é", "metadata": {"description": "d", "tags": ["t"], "default_queue_type": "quorum"}}],
        "permissions": [{"user": "bob", "vhost": "é", "configure": "^q", "write": ".*", "read": ""}],
        "topic_permissions": [{"user": "bob", "vhost": "é", "exchange": "x", "write": "a", "read": "b"}],
        "global_parameters": [{"name": "g", "value": [1]}],
        "parameters": [
            {"vhost": "é", "component": "operator_policy", "name": "o", "value": policy},
            {"vhost": "é", "component": "vhost-limits", "name": "limits", "value": {"max-queues": 0}},
        ],
        "policies": [{"vhost": "é", "name": "p", "pattern": "", "definition": {"expires": 99_000}}],
        "queues": [{"name": "q", "vhost": "é", "durable": true, "arguments": {"x-queue-type": "classic"}}],
        "exchanges": [{"name": "x", "vhost": "é", "type": "headers", "durable": true, "internal": true}],
        "bindings": [{
            "vhost": "é", "source": "x", "destination": "q", "destination_type": "queue",
            "routing_key": "k", "arguments": {"x-match": "any"},
        }],
    })
}

/// Exports the definitions, without the default user and vhost.
async fn export_without_defaults(http: &HttpClient) -> Json {
    let mut export = http.get("definitions").await;
    for list in export.as_object_mut().unwrap().values_mut().filter_map(Json::as_array_mut) {
        list.retain(|item| {
            item["name"] != "guest" && item["user"] != "guest" && item["name"] != "/"
        });
    }
    export
}

#[tokio::test]
async fn imported_definitions_are_exported_and_their_users_can_log_in() {
    let (_broker, http) = start_broker().await;
    for _ in 0..2 {
        assert_eq!(http.request("POST", "definitions", build_definitions()).await.status, 204);
        assert_json_contains(&export_without_defaults(&http).await, build_definitions());
    }
    assert_eq!(http.as_user("bob", "b").get_field_values("queues", "policy").await, json!(["p"]));
    let (_other, other) = start_broker().await;
    other.post("definitions", http.get("definitions").await).await;
    assert_eq!(other.get("definitions").await, http.get("definitions").await);
}

#[tokio::test]
async fn one_vhost_can_be_copied_to_another() {
    let (_broker, http) = start_broker().await;
    http.post("definitions", build_definitions()).await;
    let export = http.get("definitions/%C3%A9").await;
    assert_json_contains(&export, json!({"users": null, "queues": [{"name": "q", "vhost": null}]}));
    assert!(
        http.expect_bad_request("POST", "definitions", export.clone())
            .await
            .contains("names no vhost")
    );
    http.post("definitions/%2F", export.clone()).await;
    let copy = http.get("definitions/%2F").await;
    for part in ["parameters", "policies", "queues", "exchanges", "bindings"] {
        assert_eq!(copy[part], export[part]);
    }
}

#[tokio::test]
async fn an_import_with_one_invalid_item_changes_nothing() {
    let (_broker, http) = start_broker().await;
    http.put("queues/%2F/there", json!({})).await;
    http.put("vhost-limits/%2F/max-queues", json!({"value": 1})).await;
    let before = http.get("definitions").await;
    let binding =
        json!({"vhost": "/", "source": "no", "destination": "there", "destination_type": "queue"});
    for (list, invalid_item, reason) in [
        ("bindings", binding, "a binding to 'there' in vhost '/': no exchange 'no'"),
        ("queues", json!({"vhost": "/", "name": "there", "durable": true}), "inequivalent"),
        ("queues", json!({"vhost": "/", "name": "more"}), "limit"),
        ("queues", json!({"vhost": "no", "name": "q"}), "no vhost 'no'"),
        ("queues", json!({"vhost": "/", "name": 5}), "queues[1].name: invalid type"),
        ("exchanges", json!({"vhost": "/", "name": "x", "type": "topik"}), "topik"),
        ("users", json!({"name": "u", "password_hash": "short"}), "user 'u': password_hash is not"),
        (
            "policies",
            json!({"vhost": "/", "name": "p", "pattern": "", "definition": {"x": 1}}),
            "policy 'p'",
        ),
        (
            "permissions",
            json!({"user": "no", "vhost": "/", "configure": "", "write": "", "read": ""}),
            "no user",
        ),
    ] {
        let mut file = build_definitions();
        file[list].as_array_mut().unwrap().push(invalid_item);
        let error = http.expect_bad_request("POST", "definitions", file).await;
        assert!(error.contains(reason), "{error}");
        assert_eq!(http.get("definitions").await, before);
    }
}

#[tokio::test]
async fn an_import_lists_skipped_items() {
    let (_broker, http) = start_broker().await;
    let bind = |source, destination| json!({"source": source, "destination": destination, "destination_type": "queue"});
    let file = json!({
        "parameters": [{"component": "shovel", "name": "s", "value": {"src-uri": "amqp://u:secret@h"}}],
        "policies": [{"name": "f", "pattern": "", "definition": {"federation-upstream-set": "all", "max-length": 1}}],
        "queues": [
            {"name": "log", "durable": true, "arguments": {"x-queue-type": "stream"}},
            {"name": "mqtt-subscription-aqos1", "durable": true},
            {"name": "q"},
        ],
        "exchanges": [{"name": "r", "type": "x-local-random"}],
        "bindings": [bind("amq.topic", "log"), bind("r", "q"), bind("amq.topic", "q")],
    });
    let skipped = http.post("definitions/%2F", file).await["skipped"].clone();
    let names =
        skipped.as_array().unwrap().iter().map(|note| note.as_str().unwrap().split('\'').nth(1));
    assert_eq!(Json::from_iter(names), json!(["f", "s", "log", "mqtt-subscription-aqos1", "r"]));
    assert!(!skipped.to_string().contains("secret"));
    let expected = json!({
        "queues": [{"name": "q"}], "exchanges": [], "bindings": [bind("amq.topic", "q")],
        "policies": [{"definition": {"max-length": 1, "federation-upstream-set": "all"}}],
    });
    assert_json_contains(&http.get("definitions").await, expected);
}

#[tokio::test]
async fn an_export_notes_rabbitmq_incompatibilities_and_omits_sessions() {
    let (broker, http) = start_broker().await;
    let _device =
        MqttClient::connect_and_subscribe(&broker, persistent_session("device"), "t", AtLeastOnce)
            .await;
    http.put("users/op", json!({"password": "p", "tags": "monitoring"})).await;
    http.put("policies/%2F/p", json!({"pattern": "", "definition": {"ha-mode": "all"}})).await;
    let export = http.get("definitions").await;
    assert_json_contains(&export, json!({"queues": [], "bindings": []}));
    let notes = export["trivium_notes"].to_string();
    for part in ["argon2 password of user 'op'", "ha-mode in policy 'p'", "MQTT's sessions"] {
        assert!(notes.contains(part), "{notes}");
    }
}

#[tokio::test]
async fn every_import_method_accepts_a_file_with_or_without_bom_and_crlf() {
    let (directory, plain) = (TempDir::new().unwrap(), format!("{:#}", build_definitions()));
    let path = directory.path().join("definitions.json");
    for text in [plain.clone(), format!("\u{feff}{}\r\n", plain.replace('\n', "\r\n"))] {
        let (_broker, http) = start_broker().await;
        http.request_raw("POST", "definitions", text.clone()).await;
        assert_json_contains(&export_without_defaults(&http).await, build_definitions());

        let (_broker, http) = start_broker().await;
        let form = format!(
            "--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{text}\r\n--b--\r\n"
        );
        http.with_header("content-type", "multipart/form-data; boundary=b")
            .request_raw("POST", "definitions", form)
            .await;
        assert_json_contains(&export_without_defaults(&http).await, build_definitions());

        std::fs::write(&path, text).unwrap();
        let guest = [("TRIVIUM_ADMIN_USER", "guest"), ("TRIVIUM_ADMIN_PASSWORD", "guest")];
        let mut process =
            BrokerProcess::start_with_env(&["--definitions", path.to_str().unwrap()], &guest);
        process.crash_and_restart();
        assert_json_contains(
            &export_without_defaults(&HttpClient::as_guest(&process)).await,
            build_definitions(),
        );
    }
    std::fs::write(&path, "{\n\"queues\": [,]}").unwrap();
    let error = expect_command_error(
        BrokerProcess::build_serve_command(&directory.path().join("data"))
            .arg("--definitions")
            .arg(&path),
    );
    assert!(error.contains("definitions.json") && error.contains("line 2"), "{error}");
}

#[tokio::test]
async fn guest_is_created_only_if_the_definitions_list_no_users() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("definitions.json");
    for (file, status) in [(build_definitions(), 401), (json!({"users": []}), 200)] {
        std::fs::write(&path, file.to_string()).unwrap();
        let process = BrokerProcess::start(&["--definitions", path.to_str().unwrap()]);
        assert_eq!(HttpClient::as_guest(&process).get_status("GET", "whoami").await, status);
    }
}

#[tokio::test]
async fn imported_queues_and_exchanges_are_durable_by_default() {
    let (broker, http) = start_broker().await;
    let both = json!([{"name": "unsaid"}, {"name": "transient", "durable": false}]);
    http.post("definitions/%2F", json!({"queues": both, "exchanges": both})).await;
    http.put("queues/%2F/put", Json::Null).await;
    http.put("exchanges/%2F/put", Json::Null).await;
    let broker = broker.restart().await;
    let file = HttpClient::as_guest(&broker).get("definitions").await;
    for kind in ["queues", "exchanges"] {
        assert_eq!(collect_field(&file[kind], "name"), json!(["unsaid"]), "{kind}");
    }
}
