//! The `x-` arguments of a queue, and their validation.

use super::message::table::{Table, Value};

/// A queue argument, in bytes. A transient message is dropped, not queued, while the queue has no
/// consumer or holds more than this.
pub const TRANSIENT_BACKLOG: &str = "x-transient-backlog-bytes";

pub(crate) const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";
pub(crate) const QUEUE_TYPE: &str = "x-queue-type";

#[derive(Clone, Copy)]
enum ArgumentType {
    Bool,
    /// An integer within this inclusive range.
    Int(i64, i64),
    /// An integer or a fraction within this inclusive range.
    Float(f64, f64),
    Name,
    OneOf(&'static [&'static str]),
}

const NON_NEGATIVE: ArgumentType = ArgumentType::Int(0, i64::MAX);
const POSITIVE: ArgumentType = ArgumentType::Int(1, i64::MAX);

/// The arguments that are validated. `x-queue-mode` and those after it tune RabbitMQ's storage
/// engines and have no effect here.
const KNOWN_ARGUMENTS: &[(&str, ArgumentType)] = &[
    ("x-message-ttl", NON_NEGATIVE),
    ("x-expires", POSITIVE),
    ("x-max-length", NON_NEGATIVE),
    ("x-max-length-bytes", NON_NEGATIVE),
    ("x-overflow", ArgumentType::OneOf(&["drop-head", "reject-publish", "reject-publish-dlx"])),
    ("x-max-priority", ArgumentType::Int(0, 255)),
    ("x-dead-letter-exchange", ArgumentType::Name),
    ("x-dead-letter-routing-key", ArgumentType::Name),
    ("x-dead-letter-strategy", ArgumentType::OneOf(&["at-most-once", "at-least-once"])),
    ("x-single-active-consumer", ArgumentType::Bool),
    ("x-delivery-limit", ArgumentType::Int(i64::MIN, i64::MAX)),
    (CONSUMER_TIMEOUT, NON_NEGATIVE),
    (QUEUE_TYPE, ArgumentType::OneOf(&["classic", "quorum"])),
    (TRANSIENT_BACKLOG, NON_NEGATIVE),
    ("x-delayed-retry-type", ArgumentType::OneOf(&["disabled", "all", "failed", "returned"])),
    ("x-delayed-retry-min", NON_NEGATIVE),
    ("x-delayed-retry-max", NON_NEGATIVE),
    ("x-delayed-retry-multiplier", ArgumentType::Float(1.0, 1000.0)),
    ("x-delayed-retry-jitter", ArgumentType::Float(0.0, 1.0)),
    //
    ("x-queue-mode", ArgumentType::OneOf(&["default", "lazy"])),
    ("x-queue-version", ArgumentType::Int(1, 2)),
    (
        "x-queue-leader-locator",
        ArgumentType::OneOf(&["client-local", "balanced", "random", "least-leaders"]),
    ),
    ("x-quorum-initial-group-size", POSITIVE),
    ("x-max-in-memory-length", NON_NEGATIVE),
    ("x-max-in-memory-bytes", NON_NEGATIVE),
];

/// The arguments that a policy cannot set.
const DECLARATION_ONLY: [&str; 4] =
    ["x-max-priority", "x-single-active-consumer", QUEUE_TYPE, "x-quorum-initial-group-size"];

/// The arguments that RabbitMQ ignores when a classic queue is redeclared.
const NOT_COMPARED_FOR_CLASSIC: &[&str] = &[
    CONSUMER_TIMEOUT,
    "x-dead-letter-strategy",
    "x-delivery-limit",
    "x-quorum-initial-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
];

/// The arguments that RabbitMQ ignores when a quorum queue is redeclared.
const NOT_COMPARED_FOR_QUORUM: &[&str] =
    &[CONSUMER_TIMEOUT, "x-max-priority", "x-queue-mode", "x-queue-version"];

/// A queue argument that failed validation.
pub(crate) struct InvalidArgument {
    pub name: &'static str,
    pub reason: String,
}

pub(crate) fn check_arguments(arguments: Table<'_>) -> Result<(), InvalidArgument> {
    if arguments.is_empty() {
        return Ok(());
    }
    for &(name, kind) in KNOWN_ARGUMENTS {
        if let Some(value) = arguments.get(name) {
            check_value(name, kind, value).map_err(|reason| InvalidArgument { name, reason })?;
        }
    }
    let check_requires =
        |name, required, reason: &str| match (arguments.get(name), arguments.get(required)) {
            (Some(_), None) => Err(InvalidArgument { name, reason: reason.into() }),
            _ => Ok(()),
        };
    if arguments.get("x-delayed-retry-type") != Some("disabled".into()) {
        check_requires(
            "x-delayed-retry-type",
            "x-delayed-retry-min",
            "x-delayed-retry-min is required",
        )?;
    }
    check_requires(
        "x-dead-letter-routing-key",
        "x-dead-letter-exchange",
        "routing_key_but_no_dlx_defined",
    )
}

/// Validates the `value` of a policy's `key`, which is an argument's name without `x-`. Returns
/// `None` if a policy cannot set that argument.
pub(crate) fn check_policy_key(key: &str, value: Value<'_>) -> Option<Result<(), String>> {
    let predicate = |name: &str| name[2..] == *key && !DECLARATION_ONLY.contains(&name);
    KNOWN_ARGUMENTS
        .iter()
        .find(|(name, _)| predicate(name))
        .map(|&(name, kind)| check_value(name, kind, value))
}

fn check_value(name: &str, kind: ArgumentType, value: Value<'_>) -> Result<(), String> {
    match (kind, value, value.as_str()) {
        (ArgumentType::Bool, Value::Bool(_), _) => Ok(()),
        (ArgumentType::Int(min, max), Value::Int(int), _) if (min..=max).contains(&int) => Ok(()),
        (ArgumentType::Float(min, max), ..)
            if as_number(value).is_some_and(|number| (min..=max).contains(&number)) =>
        {
            Ok(())
        }
        (ArgumentType::Name, _, Some(text))
            if text.len() <= crate::model::limits::NAME_BYTES_MAX =>
        {
            Ok(())
        }
        (ArgumentType::OneOf(choices), _, Some(text)) if choices.contains(&text) => Ok(()),
        (_, _, Some("stream")) if name == QUEUE_TYPE => {
            Err("Trivium has no streams; use 'classic' or 'quorum'".into())
        }
        (ArgumentType::Bool, ..) => Err(format!("expected a boolean, got '{value}'")),
        (ArgumentType::Int(..), Value::Text(_), _) => {
            Err(format!("expected an integer, got the string '{value}'"))
        }
        (ArgumentType::Int(min, i64::MAX), ..) => {
            Err(format!("expected an integer of at least {min}, got '{value}'"))
        }
        (ArgumentType::Int(min, max), ..) => {
            Err(format!("expected an integer from {min} to {max}, got '{value}'"))
        }
        (ArgumentType::Float(min, max), ..) => {
            Err(format!("expected a number from {min} to {max}, got '{value}'"))
        }
        (ArgumentType::Name, ..) => {
            Err(format!("expected a string of at most 255 bytes, got '{value}'"))
        }
        (ArgumentType::OneOf(choices), ..) => {
            Err(format!("expected one of {}, got '{value}'", choices.join(", ")))
        }
    }
}

/// Converts a `value` of any numeric type, since clients encode fractions differently.
pub(crate) fn as_number(value: Value<'_>) -> Option<f64> {
    match value {
        Value::Int(int) => Some(int as f64),
        Value::Float(float) => Some(float),
        Value::Decimal(scale, digits) => Some(f64::from(digits) / 10_f64.powi(scale.into())),
        _ => None,
    }
}

/// The arguments that a redeclaration of a quorum or classic queue must repeat, each with its value
/// in `arguments`.
pub(crate) fn list_compared_arguments(
    arguments: Table<'_>,
    is_quorum: bool,
) -> impl Iterator<Item = (&'static str, Option<Value<'_>>)> {
    let ignored = if is_quorum { NOT_COMPARED_FOR_QUORUM } else { NOT_COMPARED_FOR_CLASSIC };
    KNOWN_ARGUMENTS.iter().filter(|(name, _)| !ignored.contains(name)).map(move |&(name, _)| {
        let default = (name == QUEUE_TYPE).then_some("classic".into());
        (name, arguments.get(name).or(default))
    })
}

/// Parses `text` as the value of the queue argument `name`, for protocols whose headers are
/// strings. Returns `None` for an unknown argument. Unparsable text stays a string, which the
/// declaration then rejects.
pub fn argument_from_text<'a>(name: &str, text: &'a str) -> Option<Value<'a>> {
    let typed = match KNOWN_ARGUMENTS.iter().find(|(known, _)| *known == name)?.1 {
        ArgumentType::Bool => text.parse().ok().map(Value::Bool),
        ArgumentType::Int(..) => text.parse().ok().map(Value::Int),
        ArgumentType::Float(..) => {
            text.parse().map(Value::Int).or(text.parse().map(Value::Float)).ok()
        }
        ArgumentType::Name | ArgumentType::OneOf(_) => None,
    };
    Some(typed.unwrap_or(text.into()))
}
