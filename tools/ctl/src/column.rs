//! Formats the fields of the API's JSON as `rabbitmqctl` does, often as Erlang terms.

use std::time::{Duration, UNIX_EPOCH};

use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};
use serde_json::{Map, Value, json};

/// The start of the year 10000, which RFC 3339 cannot represent.
const RFC3339_LIMIT_MS: u64 = 253_402_300_800_000;

const PID_ESCAPES: &AsciiSet = &super::api::RESERVED.remove(b':');

#[derive(Clone, Copy)]
pub enum Style {
    Plain,
    /// JSON text, which is a string even with the JSON formatter.
    Json,
    /// An AMQP table: `[{"x-max-length",100}]`.
    Table,
    /// A policy's definition: `[{<<"max-length">>, 5}]`.
    Policy,
    /// `[{node, running}]`.
    Pairs,
    /// `{0,9,1}` or `{'MQTT',{5,0}}`.
    Protocol,
    /// A percent-encoded name in angle brackets, for columns where scripts expect an Erlang process
    /// id.
    Pid,
    /// Milliseconds since the epoch, as a date except in JSON.
    Time,
}

#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub name: &'a str,
    /// The dotted path of the value in a row.
    pub field: &'a str,
    style: Style,
}

/// Builds the columns for the space-separated `names`. Each is defined by its entry in `special`,
/// or else is the plain field of that name.
pub fn build_columns<'a>(names: &'a str, special: &[(&'a str, &'a str, Style)]) -> Vec<Column<'a>> {
    let column = |name| match special.iter().find(|special| special.0 == name) {
        Some(&(name, field, style)) => Column { name, field, style },
        None => Column { name, field: name, style: Style::Plain },
    };
    names.split_whitespace().map(column).collect()
}

impl Column<'_> {
    fn get_value<'v>(&self, row: &'v Value) -> &'v Value {
        self.field.split('.').fold(row, |value, key| &value[key])
    }

    pub fn format_text(&self, row: &Value) -> String {
        match (self.style, self.get_value(row)) {
            (Style::Json, value) => value.to_string(),
            (Style::Table, value) if !value.is_null() => format_term(value),
            (Style::Policy, Value::Object(map)) => format_pairs(map, |key, value| {
                format!("{{<<\"{key}\">>, {}}}", format_plain(value))
            }),
            (Style::Pairs, Value::Object(map)) => {
                format_pairs(map, |key, value| format!("{{{key}, {}}}", format_plain(value)))
            }
            (Style::Protocol, Value::String(name)) => match parse_protocol(name) {
                Some(("AMQP", version)) => format!("{{{}}}", join(&version, ",", u8::to_string)),
                Some((name, version)) => {
                    format!("{{'{name}',{{{}}}}}", join(&version, ",", u8::to_string))
                }
                None => name.clone(),
            },
            (Style::Pid, Value::String(name)) => {
                format!("<{}>", utf8_percent_encode(name, PID_ESCAPES))
            }
            (Style::Time, value) => format_time(value),
            (_, value) => format_plain(value),
        }
    }

    pub fn format_json(&self, row: &Value) -> Value {
        match (self.style, self.get_value(row)) {
            (Style::Json | Style::Pid, _) | (_, Value::Null) => self.format_text(row).into(),
            (Style::Table, table @ Value::Object(_)) => to_typed_value(table).1,
            (Style::Policy, Value::Object(map)) if map.is_empty() => json!([]),
            (Style::Protocol, Value::String(name)) => match parse_protocol(name) {
                Some(("AMQP", version)) => json!(version),
                Some(other) => json!(other),
                None => json!(name),
            },
            (_, value) => value.clone(),
        }
    }
}

/// Decodes the name in a [`Style::Pid`] value. Any other text is returned unchanged.
pub fn parse_pid(pid: &str) -> String {
    match pid.strip_prefix('<').and_then(|pid| pid.strip_suffix('>')) {
        Some(name) => percent_decode_str(name).decode_utf8_lossy().into_owned(),
        None => pid.to_owned(),
    }
}

/// Formats `value` without quotes, and null as an empty string.
pub fn format_plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", join(items, ", ", format_plain)),
        other => other.to_string(),
    }
}

/// Returns the items of `list`, or none if it is not an array.
pub fn as_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn format_time(milliseconds: &Value) -> String {
    match milliseconds.as_u64().filter(|&ms| ms < RFC3339_LIMIT_MS).map(Duration::from_millis) {
        Some(since) => humantime::format_rfc3339_millis(UNIX_EPOCH + since).to_string(),
        None => format_plain(milliseconds),
    }
}

pub fn join<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    format_item: impl FnMut(T) -> String,
) -> String {
    items.into_iter().map(format_item).collect::<Vec<_>>().join(separator)
}

fn format_pairs(map: &Map<String, Value>, format_item: fn(&str, &Value) -> String) -> String {
    format!("[{}]", join(map, ", ", |(key, value)| format_item(key, value)))
}

fn format_term(value: &Value) -> String {
    match value {
        Value::Object(map) => {
            let pair = |(key, value)| format!("{{{},{}}}", json!(key), format_term(value));
            format!("[{}]", join(map, ",", pair))
        }
        Value::Array(items) => format!("[{}]", join(items, ",", format_term)),
        Value::Null => "undefined".to_owned(),
        other => other.to_string(),
    }
}

/// Returns the AMQP type inferred from a JSON `value`, and the value with table entries as `[key,
/// type, value]`.
fn to_typed_value(value: &Value) -> (&'static str, Value) {
    let kind = match value {
        Value::Object(map) => {
            let entry = |(key, value)| {
                let (kind, value) = to_typed_value(value);
                json!([key, kind, value])
            };
            return ("table", map.iter().map(entry).collect());
        }
        Value::Array(_) => "array",
        Value::String(_) => "longstr",
        Value::Number(number) if number.is_f64() => "double",
        Value::Number(_) => "long",
        Value::Bool(_) => "bool",
        Value::Null => "void",
    };
    (kind, value.clone())
}

/// Splits text such as `AMQP 0-9-1` or `Web MQTT 3.1.1` into a name and a version.
fn parse_protocol(text: &str) -> Option<(&str, Vec<u8>)> {
    let (name, version) = text.rsplit_once(' ')?;
    Some((name, version.split(['-', '.']).map(|part| part.parse().ok()).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_both(style: Style, value: Value) -> (String, String) {
        let (column, row) = (Column { name: "c", field: "a.b", style }, json!({"a": {"b": value}}));
        (column.format_text(&row), column.format_json(&row).to_string())
    }

    #[test]
    fn values_are_formatted_as_in_rabbitmqctl() {
        for (style, value, text, json) in [
            (Style::Plain, json!(null), "", r#""""#),
            (Style::Plain, json!(["x", "y"]), "[x, y]", r#"["x","y"]"#),
            (Style::Json, json!({"a": 1}), r#"{"a":1}"#, r#""{\"a\":1}""#),
            (Style::Table, json!({}), "[]", "[]"),
            (
                Style::Table,
                json!({"n": 1, "s": "x", "t": {"b": true}}),
                r#"[{"n",1},{"s","x"},{"t",[{"b",true}]}]"#,
                r#"[["n","long",1],["s","longstr","x"],["t","table",[["b","bool",true]]]]"#,
            ),
            (Style::Policy, json!({"expires": 5}), r#"[{<<"expires">>, 5}]"#, r#"{"expires":5}"#),
            (Style::Pairs, json!({"n": "running"}), "[{n, running}]", r#"{"n":"running"}"#),
            (Style::Protocol, json!("AMQP 0-9-1"), "{0,9,1}", "[0,9,1]"),
            (Style::Protocol, json!("MQTT 5-0"), "{'MQTT',{5,0}}", r#"["MQTT",[5,0]]"#),
        ] {
            assert_eq!(format_both(style, value), (text.to_owned(), json.to_owned()));
        }
    }

    #[test]
    fn pid_has_no_spaces_and_round_trips() {
        let name = "[::1]:50316 -> [::1]:5672";
        let (pid, _) = format_both(Style::Pid, json!(name));
        assert!(!pid.contains(' '));
        assert_eq!([parse_pid(&pid), parse_pid(name)], [name, name]);
    }

    #[test]
    fn out_of_range_time_is_formatted_as_number() {
        assert_eq!(format_time(&json!(1500)), "1970-01-01T00:00:01.500Z");
        assert_eq!(format_time(&json!(u64::MAX)), u64::MAX.to_string());
    }
}
