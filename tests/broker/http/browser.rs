//! Login sessions, the UI's static files, and cross-site request protection.

use trivium::Listener;

use super::start_broker;
use crate::harness::http::*;
use crate::harness::stomp::{StompClient, open_web_socket};
use crate::harness::{HasListeners, TestBroker};

/// Logs in like a browser, with `name` as user name and password. Returns a client with the session
/// cookie.
pub async fn log_in(broker: &TestBroker, name: &str) -> HttpClient {
    let page = HttpClient::unauthenticated(broker, Listener::Http)
        .with_header("x-requested-with", "trivium");
    let response = page.request("POST", "login", json!({"username": name, "password": name})).await;
    assert_eq!(response.json()["name"], name);
    let (cookie, attributes) = response.header("set-cookie").unwrap().split_once(';').unwrap();
    assert!(attributes.contains("HttpOnly; SameSite=Strict"));
    page.with_header("cookie", &format!("other=1; {cookie}"))
}

#[tokio::test]
async fn a_session_needs_its_header_and_ends_at_the_logout() {
    let (broker, _) = start_broker().await;
    let page = log_in(&broker, "guest").await;
    assert_eq!(page.get("whoami").await["tags"], json!(["administrator"]));
    let form = page.with_header("x-requested-with", "").request("GET", "whoami", Json::Null).await;
    assert_eq!((form.status, form.header("www-authenticate").is_some()), (401, true));
    page.delete("login").await;
    let after_logout = page.as_user("guest", "guest").request("GET", "whoami", Json::Null).await;
    assert_eq!((after_logout.status, after_logout.header("www-authenticate")), (401, None));
    let wrong_password =
        page.request("POST", "login", json!({"username": "guest", "password": "x"})).await;
    assert_eq!((wrong_password.status, wrong_password.header("set-cookie")), (401, None));
}

#[tokio::test]
async fn a_session_ends_with_a_change_of_its_user() {
    let (broker, http) = start_broker().await;
    for (method, change) in [
        ("PUT", json!({"password_hash": ""})),
        ("PUT", json!({"tags": "administrator", "password_hash": hash_password("u")})),
        ("DELETE", Json::Null),
    ] {
        http.add_user("u", "management", None).await;
        let page = log_in(&broker, "u").await;
        http.post("definitions", http.get("definitions").await).await;
        assert_eq!(page.get_status("GET", "whoami").await, 200);
        http.request(method, "users/u", change).await;
        assert_eq!(page.get_status("GET", "whoami").await, 401);
    }
}

#[tokio::test]
async fn sessions_are_limited_in_number_and_expire() {
    let broker = TestBroker::with_manual_clock().await;
    let (first, second) = (log_in(&broker, "guest").await, log_in(&broker, "guest").await);
    for _ in 0..31 {
        log_in(&broker, "guest").await;
    }
    assert_eq!(
        [first.get_status("GET", "whoami").await, second.get_status("GET", "whoami").await],
        [401, 200]
    );
    broker.advance_clock(8 * 3_600_000 + 1);
    assert_eq!(second.get_status("GET", "whoami").await, 401);
}

#[tokio::test]
async fn another_site_cannot_use_a_cached_password() {
    let (broker, http) = start_broker().await;
    let admin = http.add_user("admin", "administrator", None).await;
    for (header, value) in [
        ("origin", "https://other.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        for path in ["definitions", "login"] {
            let body = json!({"vhosts": [{"name": "v"}], "username": "admin", "password": "admin"});
            assert_eq!(
                admin.with_header(header, value).request("POST", path, body).await.status,
                403,
                "{value}"
            );
        }
    }
    let own_origin = format!("http://{}", broker.address(Listener::Http));
    assert_eq!(admin.with_header("origin", &own_origin).put("vhosts/v", Json::Null).await, 201);
}

#[tokio::test]
async fn guest_is_rejected_with_a_non_local_host_header() {
    let (_broker, http) = start_broker().await;
    let admin = http.add_user("admin", "administrator", None).await;
    assert_eq!(
        http.with_header("host", "other.example:15672").get_status("GET", "whoami").await,
        401
    );
    assert_eq!(http.with_header("host", "localhost:15672").get_status("GET", "whoami").await, 200);
    assert_eq!(
        admin.with_header("host", "other.example:15672").get_status("GET", "whoami").await,
        200
    );
}

#[tokio::test]
async fn a_forwarded_request_is_not_local() {
    let (broker, http) = start_broker().await;
    let admin = http.add_user("admin", "administrator", Some(".*")).await;
    let ctl_file = std::fs::read(broker.server.data_dir().join("ctl.json")).unwrap();
    let token = serde_json::from_slice::<Json>(&ctl_file).unwrap()["token"].take();
    let ctl = http.with_header("authorization", &format!("Bearer {}", token.as_str().unwrap()));
    let local_clients = [log_in(&broker, "guest").await, ctl, http];
    for (header, value) in [
        ("forwarded", "for=192.0.2.1"),
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-proto", "https"),
        ("x-real-ip", "192.0.2.1"),
        ("via", "1.1 proxy"),
    ] {
        for client in &local_clients {
            assert_eq!(
                client.with_header(header, value).get_status("GET", "whoami").await,
                401,
                "{header}"
            );
            assert_eq!(client.get_status("GET", "whoami").await, 200);
        }
        assert_eq!(admin.with_header(header, value).get_status("GET", "whoami").await, 200);
        for (credentials, expected) in [
            ("", "ERROR"),
            ("login:guest\npasscode:guest", "ERROR"),
            ("login:admin\npasscode:admin", "CONNECTED"),
        ] {
            let opened =
                open_web_socket(&broker, Listener::WebStomp, "/ws", &[(header, value)]).await;
            let frame = StompClient::from(opened.unwrap().0).send_connect(credentials).await;
            assert_eq!(frame.command, expected, "{header}: {credentials}");
        }
    }
}

#[tokio::test]
async fn every_response_has_security_headers_and_files_are_cached_by_etag() {
    let (broker, http) = start_broker().await;
    let unauthenticated = HttpClient::unauthenticated(&broker, Listener::Http);
    for (client, method, path, status) in [
        (&unauthenticated, "GET", "/", 200),
        (&unauthenticated, "GET", "/../Cargo.toml", 404),
        (&unauthenticated, "GET", "overview", 401),
        (&http, "GET", "queues", 200),
        (&http, "DELETE", "overview", 405),
    ] {
        let response = client.request(method, path, Json::Null).await;
        assert_eq!(response.status, status, "{path}");
        assert_eq!(response.header("x-content-type-options"), Some("nosniff"));
        assert_eq!(response.header("x-frame-options"), Some("DENY"));
        assert!(
            response.header("content-security-policy").unwrap().starts_with("default-src 'self';")
        );
    }
    let page = unauthenticated.request("GET", "/", Json::Null).await;
    assert_eq!(page.header("content-type"), Some("text/html; charset=utf-8"));
    let cached = unauthenticated.with_header("if-none-match", page.header("etag").unwrap());
    assert_eq!(cached.get_status("GET", "/").await, 304);
}
