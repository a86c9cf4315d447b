//! Tests that a definitions file is imported entirely, or rejected with no changes.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use trivium::broker::Broker;
use trivium_mutate::{Rng, fuzz, mutate, one_in, pick, pick_boundary_value};

use crate::generators::{self, EXCHANGES, FieldValue};
use crate::harness::{self, FuzzHarness};

fn generate_file(random: &mut Rng) -> Json {
    let arguments =
        generators::generate_queue_arguments(random).into_iter().map(|(name, value)| match value {
            FieldValue::Number(number) => (name, json!(number.max(1))),
            FieldValue::Flag(flag) => (name, json!(flag)),
            FieldValue::Text(text) => (name, json!(text)),
        });
    let (arguments, (name, kind)) = (Json::from_iter(arguments), pick(random, &EXCHANGES));
    let policy = json!({"pattern": "^q", "apply-to": "queues", "priority": 1, "definition": {"max-length": 3}});
    json!({
        "rabbit_version": "4.2.5",
        "users": [{
            "name": "u", "password_hash": "VG4cOsqU8zMZ/EUBdC0Vl3B99jX+w5KfmDp1rLlNLmlo6JB2", "tags": ["t"],
            "hashing_algorithm": "rabbit_password_hashing_sha256", "limits": {"max-channels": 3},
        }],
        "vhosts": [{"name": "v", "limits": {"max-queues": 5}, "metadata": {"description": "d", "tags": ["t"]}}],
        "permissions": [{"user": "u", "vhost": "v", "configure": "^{username}(a|b)", "write": ".*", "read": ""}],
        "topic_permissions": [{"user": "u", "vhost": "v", "exchange": name, "write": "^(?!a)", "read": "b{2}"}],
        "global_parameters": [{"name": "cluster_name", "value": "c"}],
        "parameters": [
            {"vhost": "v", "component": "operator_policy", "name": "o", "value": policy},
            {"vhost": "v", "component": "vhost-limits", "name": "limits", "value": {"max-connections": 1}},
            {"vhost": "v", "component": "shovel", "name": "s", "value": {}},
        ],
        "policies": [{"vhost": "v", "name": "p", "pattern": ".", "definition": {"expires": 9000, "alternate-exchange": "a"}}],
        "queues": [{"name": "q", "vhost": "v", "durable": true, "auto_delete": false, "arguments": arguments}],
        "exchanges": [{
            "name": name, "vhost": "v", "type": kind, "durable": true, "internal": false,
            "arguments": {"x-delayed-type": "topic", "x-cache-size": 2},
        }],
        "bindings": [{
            "vhost": "v", "source": name, "destination": "q", "destination_type": "queue",
            "routing_key": "1", "arguments": {"x-match": "any", "list": [1.5, null]},
        }],
    })
}

/// Replaces a random value in `json`.
fn replace_random_value(random: &mut Rng, json: &mut Json) {
    let inner: Vec<_> = match json {
        _ if one_in(random, 12) => Vec::new(),
        Json::Array(items) => items.iter_mut().collect(),
        Json::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(inner) = random.choice(inner) {
        return replace_random_value(random, inner);
    }
    *json = match random.u8(..9) {
        0 => pick(
            random,
            &[json!(null), json!(true), json!([]), json!({}), json!(1e300), json!(0.5)],
        ),
        1 => json!(pick_boundary_value(random)),
        2 => json!(pick_boundary_value(random) as i64),
        3 => {
            (0..pick(random, &[1, 63, 64, 65, 200])).fold(json.take(), |json, _| json!({"n": json}))
        }
        4 => json!([json, json]),
        5 => json!("é".repeat(pick(random, &[127, 128, 40_000]))),
        6 => json!({"é".repeat(128): json}),
        _ => json!(pick(
            random,
            &["", "/", "guest", "amq.topic", "a\nb", "\0", "exchange", "(", "-1"]
        )),
    };
}

/// Lists all durable definitions in a comparable form.
fn list_definitions(broker: &Broker) -> Vec<String> {
    let (admin, mut definitions) = (broker.admin(), Vec::new());
    definitions.extend(
        admin.users().unwrap().into_iter().map(|user| format!("{:?}", (user.name, user.tags))),
    );
    definitions.extend(
        admin.vhosts().iter().map(|vhost| format!("{:?}", (vhost.name(), vhost.options()))),
    );
    let queues = admin.queues(None).unwrap().into_iter().filter(|queue| queue.options().durable);
    definitions.extend(
        queues.map(|queue| format!("{:?}", (queue.vhost(), queue.name(), queue.options()))),
    );
    let exchanges =
        admin.exchanges(None).unwrap().into_iter().filter(|exchange| exchange.options().durable);
    definitions.extend(
        exchanges.map(|exchange| {
            format!("{:?}", (exchange.vhost(), exchange.name(), exchange.options()))
        }),
    );
    definitions.extend(
        admin.permissions(None, None).unwrap().iter().map(|permission| format!("{permission:?}")),
    );
    definitions.sort();
    definitions
}

#[test]
fn garbled_definitions() {
    fuzz(200, |random| {
        let (mut json, harness) = (generate_file(random), FuzzHarness::new());
        let replacements = pick(random, &[0, 1, 1, 2]);
        (0..replacements).for_each(|_| replace_random_value(random, &mut json));
        let mut bytes = json.to_string().into_bytes();
        if replacements == 0 {
            mutate(random, &mut bytes);
        }
        let before = list_definitions(&harness.broker);
        match trivium_http::DefinitionsFile::parse(&bytes)
            .and_then(|file| file.import(&harness.broker))
        {
            Err(_) => assert_eq!(list_definitions(&harness.broker), before),
            Ok(_) => {
                let restarted =
                    Broker::open(Arc::new(harness.disk.fork()), harness::build_settings()).unwrap();
                assert_eq!(list_definitions(&restarted), list_definitions(&harness.broker));
                restarted.close().unwrap();
            }
        }
        harness.broker.close().unwrap();
    });
}
