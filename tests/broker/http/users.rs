//! Users, permissions, limits and parameters.

use super::start_broker;
use crate::harness::http::*;

#[tokio::test]
async fn a_user_keeps_its_password_only_if_a_put_repeats_it() {
    let (_broker, http) = start_broker().await;
    let is_valid_password = async |password: &str| {
        http.request("POST", "users/u/authenticate", json!({"password": password})).await.status
            == 204
    };
    assert_eq!(
        http.expect_bad_request("PUT", "users/u", json!({"password": "p"})).await,
        "tags_not_present"
    );
    assert_eq!(http.put("users/u", json!({"password": "p:é", "tags": "a,b"})).await, 201);
    let hash = http.get("users/u").await["password_hash"].clone();
    assert_eq!(http.put("users/u", json!({"password_hash": hash, "tags": ["c"]})).await, 204);
    assert_eq!([is_valid_password("p:é").await, is_valid_password("p").await], [true, false]);

    let listed = http.get("users/u").await;
    assert_eq!(listed["tags"], json!(["c"]));
    http.put("users/twin", json!({"password_hash": listed["password_hash"], "tags": "management"}))
        .await;
    let identity = http.as_user("twin", "p:é").get("whoami").await;
    assert_eq!(identity, json!({"name": "twin", "tags": ["management"], "is_internal_user": true}));
    for change in
        [json!({"tags": "c"}), json!({"password_hash": ""}), json!({"password_hash": null})]
    {
        http.put("users/u", json!({"password": "p:é"})).await;
        http.put("users/u", change.clone()).await;
        assert!(!is_valid_password("p:é").await && !is_valid_password("").await, "{change}");
    }

    assert_eq!(
        http.get_field_values("users/without-permissions", "name").await,
        json!(["twin", "u"])
    );
    http.delete("users/u").await;
    http.post("users/bulk-delete", json!({"users": ["twin", "nobody"]})).await;
    assert_eq!(http.get_field_values("users/", "name").await, json!(["guest"]));
}

#[tokio::test]
async fn permissions_are_set_listed_enforced_and_cleared() {
    let (_broker, http) = start_broker().await;
    let user = http.add_user("u", "management", Some("^(mine|amq.topic)")).await;
    assert_eq!(
        [
            user.get_status("PUT", "queues/%2F/mine").await,
            user.get_status("PUT", "queues/%2F/x").await
        ],
        [201, 401]
    );
    assert_eq!(
        http.get_field_values("vhosts/%2F/permissions", "user").await,
        json!(["guest", "u"])
    );
    assert_eq!(http.get("permissions/%2F/u").await, http.get("users/u/permissions").await[0]);
    http.expect_bad_request(
        "PUT",
        "permissions/%2F/nobody",
        json!({"configure": "", "write": "", "read": ""}),
    )
    .await;

    let publish = async |key: &str| {
        let message = json!({"routing_key": key, "payload": ""});
        user.request("POST", "exchanges/%2F/amq.topic/publish", message).await.status
    };
    for exchange in ["amq.topic", "other"] {
        let keys = json!({"exchange": exchange, "write": "^{username}", "read": ""});
        http.put("topic-permissions/%2F/u", keys).await;
    }
    assert_eq!([publish("u.a").await, publish("v.a").await], [200, 401]);
    http.delete("topic-permissions/%2F/u/amq.topic").await;
    assert_eq!(publish("v.a").await, 200);
    assert_eq!(
        http.get_field_values("topic-permissions/%2F/u", "exchange").await,
        json!(["other"])
    );
    http.delete("topic-permissions/%2F/u").await;
    assert_eq!(http.get_status("GET", "topic-permissions/%2F/u").await, 404);
    http.delete("permissions/%2F/u").await;
    assert_eq!(user.get("queues").await, json!([]));
}

#[tokio::test]
async fn limits_apply_until_they_are_deleted() {
    let (_broker, http) = start_broker().await;
    http.put("vhost-limits/%2F/max-queues", json!({"value": 0})).await;
    assert_eq!(http.get("vhost-limits").await, json!([{"vhost": "/", "value": {"max-queues": 0}}]));
    assert!(http.expect_bad_request("PUT", "queues/%2F/q", json!({})).await.contains("limit"));
    http.delete("vhost-limits/%2F/max-queues").await;
    http.put("queues/%2F/q", json!({})).await;
    http.expect_bad_request("PUT", "vhost-limits/%2F/max-channels", json!({"value": 1})).await;

    http.put("user-limits/guest/max-channels", json!({"value": "5"})).await;
    assert_eq!(
        http.get_field_values("user-limits/guest", "value").await,
        json!([{"max-channels": 5}])
    );
    http.put("user-limits/guest/max-channels", json!({"value": -1})).await;
    assert_eq!(http.get("user-limits").await, json!([]));
}

#[tokio::test]
async fn global_parameters_are_kept_and_components_refused() {
    let (broker, http) = start_broker().await;
    http.put("global-parameters/g", json!({"value": {"a": [1]}})).await;
    http.put("cluster-name", json!({"name": "plant"})).await;
    let shovel =
        http.expect_bad_request("PUT", "parameters/shovel/%2F/s", json!({"value": {}})).await;
    assert!(shovel.contains("no component 'shovel'"));
    let broker = broker.restart().await;
    let http = HttpClient::as_guest(&broker);
    assert_eq!(http.get("global-parameters/g").await, json!({"name": "g", "value": {"a": [1]}}));
    assert_eq!(http.get("overview").await["cluster_name"], "plant");
    http.delete("global-parameters/g").await;
    assert_eq!(http.get_field_values("global-parameters", "name").await, json!(["cluster_name"]));
}
