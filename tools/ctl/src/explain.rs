//! Formats a routing explanation as text lines.

use serde_json::Value;

use super::column::{as_items, format_time, join};

pub fn describe_route(route: &Value) -> Vec<String> {
    let start = format!("exchange {}, key {}", route["exchange"], route["routing_key"]);
    let mut lines = vec![start];
    lines.extend(as_items(&route["steps"]).iter().map(describe_step));
    lines.extend(as_items(&route["outcomes"]).iter().map(describe_outcome));
    let hidden = route["hidden"].as_u64().unwrap_or_default();
    match as_items(&route["queues"]) {
        [] if hidden > 0 => {}
        [] => lines.push("Reaches no queue now".to_owned()),
        queues => lines.push(format!("Reaches {}", join(queues, ", ", Value::to_string))),
    }
    if hidden > 0 {
        lines.push(format!("Reaches {hidden} destinations that you may not read"));
    }
    lines
}

fn describe_step(step: &Value) -> String {
    let arguments = step["arguments"].as_object().filter(|arguments| !arguments.is_empty());
    let reason = match (step["kind"].as_str(), arguments) {
        (Some("default"), _) => "by its name".to_owned(),
        (Some("alternate"), _) => "as the alternate exchange".to_owned(),
        (_, None) => format!("bound with {}", step["routing_key"]),
        (_, Some(_)) => format!("bound with {} {}", step["routing_key"], step["arguments"]),
    };
    let kind = step["destination_type"].as_str().unwrap_or_default();
    format!("  {} -> {kind} {}, {reason}", step["source"], step["destination"])
}

fn describe_outcome(outcome: &Value) -> String {
    let action = match outcome["outcome"].as_str() {
        Some("held") => format!("holds it until {}", format_time(&outcome["due"])),
        Some("duplicate") => "drops it as a duplicate".to_owned(),
        Some("dropped") => "drops it".to_owned(),
        _ => "fails to route it".to_owned(),
    };
    format!("  {} {action}", outcome["exchange"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn route_is_described_one_step_per_line() {
        let route = json!({
            "exchange": "in", "routing_key": "a.b", "queues": ["q"], "hidden": 2,
            "steps": [
                {"source": "in", "destination": "q", "destination_type": "queue",
                 "kind": "binding", "routing_key": "a.*", "arguments": {}},
                {"source": "in", "destination": "later", "destination_type": "exchange",
                 "kind": "binding", "routing_key": "", "arguments": {"k": 1}},
            ],
            "outcomes": [{"exchange": "later", "outcome": "held", "due": 1000}],
        });
        assert_eq!(
            super::describe_route(&route),
            [
                r#"exchange "in", key "a.b""#,
                r#"  "in" -> queue "q", bound with "a.*""#,
                r#"  "in" -> exchange "later", bound with "" {"k":1}"#,
                r#"  "later" holds it until 1970-01-01T00:00:01.000Z"#,
                r#"Reaches "q""#,
                "Reaches 2 destinations that you may not read",
            ]
        );
    }
}
