//! A client of the management API. Paths are below `/api/` unless they begin with a slash.

use std::io::{BufRead, BufReader};

use base64::prelude::{BASE64_STANDARD, Engine};
pub use serde_json::{Value as Json, json};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use trivium::Listener;
use ureq::Agent;
use ureq::http::{HeaderMap, Request, Response};

use super::{HasListeners, TEST_TIMEOUT, with_timeout};

#[derive(Clone)]
pub struct HttpClient {
    agent: Agent,
    base_url: String,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl HttpResponse {
    pub fn json(&self) -> Json {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl HttpClient {
    pub fn unauthenticated(broker: &impl HasListeners, listener: Listener) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(TEST_TIMEOUT)).build().into();
        Self {
            agent,
            base_url: format!("http://{}", broker.address(listener)),
            headers: Vec::new(),
        }
    }

    pub fn as_guest(broker: &impl HasListeners) -> Self {
        Self::unauthenticated(broker, Listener::Http).as_user("guest", "guest")
    }

    pub fn as_user(&self, name: &str, password: &str) -> Self {
        let encoded = BASE64_STANDARD.encode(format!("{name}:{password}"));
        self.with_header("authorization", &format!("Basic {encoded}"))
    }

    /// Returns a copy of this client with the header `name` set to `value`.
    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.retain(|(existing_name, _)| *existing_name != name);
        client.headers.push((name, value.into()));
        client
    }

    /// Creates a user whose password is its name, with `pattern` for all its permissions in `/`.
    pub async fn add_user(&self, name: &str, tags: &str, pattern: Option<&str>) -> Self {
        // A plain password would be hashed with argon2, which is slow in unoptimised builds.
        let hash = hash_password(name);
        self.put(&format!("users/{name}"), json!({"password_hash": hash, "tags": tags})).await;
        if let Some(pattern) = pattern {
            let patterns = json!({"configure": pattern, "write": pattern, "read": pattern});
            self.put(&format!("permissions/%2F/{name}"), patterns).await;
        }
        self.as_user(name, name)
    }

    /// Sends a request with a JSON `body`, or with no body if `body` is `null`.
    pub async fn request(&self, method: &str, path: &str, body: Json) -> HttpResponse {
        self.request_raw(
            method,
            path,
            if body.is_null() { String::new() } else { body.to_string() },
        )
        .await
    }

    /// Returns the response's status, or `None` if the connection is lost.
    pub async fn try_request(&self, method: &str, path: &str, body: Json) -> Option<u16> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        Some(self.try_send_request(method, path, body).await.ok()?.status().as_u16())
    }

    pub async fn request_raw(&self, method: &str, path: &str, body: String) -> HttpResponse {
        let (head, mut body) = self.send_request(method, path, body).await.into_parts();
        let text = spawn_blocking(move || body.read_to_string().unwrap()).await.unwrap();
        HttpResponse { status: head.status.as_u16(), headers: head.headers, text }
    }

    pub async fn get_status(&self, method: &str, path: &str) -> u16 {
        self.request(method, path, Json::Null).await.status
    }

    /// Asserts that the request fails with status 400, and returns the `reason`.
    pub async fn expect_bad_request(&self, method: &str, path: &str, body: Json) -> String {
        let response = self.request(method, path, body).await;
        assert_eq!(response.status, 400, "{method} {path}: {}", response.text);
        response.json()["reason"].as_str().unwrap().into()
    }

    pub async fn get(&self, path: &str) -> Json {
        self.expect_success("GET", path, Json::Null).await.json()
    }

    /// Fetches the list at `path`, and returns `field` of each item.
    pub async fn get_field_values(&self, path: &str, field: &str) -> Json {
        collect_field(&self.get(path).await, field)
    }

    pub async fn put(&self, path: &str, body: Json) -> u16 {
        self.expect_success("PUT", path, body).await.status
    }

    pub async fn post(&self, path: &str, body: Json) -> Json {
        let response = self.expect_success("POST", path, body).await;
        if response.text.is_empty() { Json::Null } else { response.json() }
    }

    pub async fn delete(&self, path: &str) -> HttpResponse {
        self.expect_success("DELETE", path, Json::Null).await
    }

    /// Returns the non-empty lines of the streaming response at `path`.
    pub async fn stream_lines(&self, path: &str) -> JsonLineStream {
        let body = self.send_request("GET", path, String::new()).await.into_body();
        let (sender, receiver) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            let lines = BufReader::new(body.into_reader()).lines().map_while(Result::ok);
            lines.filter(|line| !line.is_empty()).try_for_each(|line| sender.send(line))
        });
        JsonLineStream(receiver)
    }

    async fn expect_success(&self, method: &str, path: &str, body: Json) -> HttpResponse {
        let response = self.request(method, path, body).await;
        assert!(response.status < 300, "{method} {path}: {} {}", response.status, response.text);
        response
    }

    async fn send_request(&self, method: &str, path: &str, body: String) -> Response<ureq::Body> {
        let response = self.try_send_request(method, path, body).await;
        response.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    async fn try_send_request(
        &self,
        method: &str,
        path: &str,
        body: String,
    ) -> Result<Response<ureq::Body>, ureq::Error> {
        let (agent, prefix) =
            (self.agent.clone(), if path.starts_with('/') { "" } else { "/api/" });
        let request =
            Request::builder().method(method).uri(format!("{}{prefix}{path}", self.base_url));
        let request = self
            .headers
            .iter()
            .fold(request, |builder, (name, value)| builder.header(*name, value));
        let response = spawn_blocking(move || match body.is_empty() {
            true => agent.run(request.body(()).unwrap()),
            false => agent.run(request.body(body).unwrap()),
        });
        response.await.unwrap()
    }
}

pub struct JsonLineStream(mpsc::UnboundedReceiver<String>);

impl JsonLineStream {
    pub async fn read_line(&mut self) -> Option<Json> {
        with_timeout("a line", self.0.recv()).await.map(|line| serde_json::from_str(&line).unwrap())
    }
}

/// Returns `field` of each item of `list`, which is an array or a page with `items`.
pub fn collect_field(list: &Json, field: &str) -> Json {
    let items = list.as_array().or(list["items"].as_array()).unwrap();
    items.iter().map(|item| item[field].clone()).collect()
}

/// Asserts that `actual` contains every field of `expected`. Arrays must have the same length.
#[track_caller]
pub fn assert_json_contains(actual: &Json, expected: Json) {
    fn project_onto(actual: &Json, template: &Json) -> Json {
        match (actual, template) {
            (Json::Object(_), Json::Object(fields)) if !fields.is_empty() => fields
                .iter()
                .map(|(name, template)| (name, project_onto(&actual[name], template)))
                .collect(),
            (Json::Array(items), Json::Array(templates)) if items.len() == templates.len() => items
                .iter()
                .zip(templates)
                .map(|(item, template)| project_onto(item, template))
                .collect(),
            _ => actual.clone(),
        }
    }
    assert_eq!(project_onto(actual, &expected), expected, "in {actual}");
}

/// Percent-encodes `name` for use as a path segment.
pub fn encode_path_segment(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// A `password_hash` in RabbitMQ's SHA-256 format, with a fixed salt.
pub fn hash_password(password: &str) -> String {
    let digest = <sha2::Sha256 as sha2::Digest>::digest(format!("salt{password}"));
    BASE64_STANDARD.encode([b"salt", &digest[..]].concat())
}
