//! A dead letter's history, in the `x-death` header and the headers that summarize it.

use super::properties::Properties;
use super::table::{ArrayBuf, Table, TableBuf, Value};
use super::{Message, Parts, iter_keys};
use crate::model::clock::Timestamp;
use crate::model::discards::DiscardReason;

const DEATH_HEADER: &str = "x-death";

const FIRST_DEATH_HEADERS: [&str; 3] =
    ["x-first-death-reason", "x-first-death-queue", "x-first-death-exchange"];

const LAST_DEATH_HEADERS: [&str; 3] =
    ["x-last-death-reason", "x-last-death-queue", "x-last-death-exchange"];

/// An annotation: the broker wrote the `x-death` header. A client that publishes a message with
/// that header starts a new history.
const IS_DEAD_LETTER: &str = "died";

/// An annotation: how many of the newest `x-death` entries date from after an operator last moved
/// the message. A move is manual like a rejection, so older entries do not indicate a cycle.
const DEATHS_SINCE_MOVE: &str = "deaths-since-move";

/// Returns the queue that last dead-lettered `message`, and the message with the exchange and key
/// that it had there. An `x-death` header set by a client is ignored.
pub(crate) fn get_last_death(message: &Message) -> Option<(&str, Message)> {
    let parts = message.parts();
    let death = iter_deaths(message.headers()).next().filter(|_| is_dead_letter(message))?;
    let (exchange, key) =
        (death.get("exchange")?.as_text()?, death.get("routing-keys")?.items().next()?.as_text()?);
    let restored =
        Message::from_checked_parts(Parts { exchange, key, ..parts }, &message.properties(), false);
    Some((death.get("queue")?.as_str()?, restored))
}

/// Whether the broker has dead-lettered `message`, whatever its headers claim.
#[inline]
pub(crate) fn is_dead_letter(message: &Message) -> bool {
    let annotations = message.parts().annotations;
    !annotations.is_empty() && annotations.is_set(IS_DEAD_LETTER)
}

/// Yields the exchange and the routing keys of each `x-death` entry in `headers`.
pub(crate) fn get_death_addresses(
    headers: Table<'_>,
) -> impl Iterator<Item = (&[u8], impl Iterator<Item = &[u8]>)> {
    iter_deaths(headers).filter_map(|death| {
        Some((death.get("exchange")?.as_text()?, iter_keys(death.get("routing-keys"))))
    })
}

/// Lets a moved dead letter pass again through the queues that have dead-lettered it.
pub(crate) fn reset_cycle_detection(message: Message) -> Message {
    match is_dead_letter(&message) {
        true => message.with_annotation(DEATHS_SINCE_MOVE, Some(Value::Int(0))),
        false => message,
    }
}

fn get_deaths_since_move(message: &Message) -> Option<usize> {
    message.parts().annotations.get(DEATHS_SINCE_MOVE)?.as_int()?.try_into().ok()
}

/// The entries of `x-death`, newest first.
fn iter_deaths(headers: Table<'_>) -> impl Iterator<Item = Table<'_>> {
    headers.get(DEATH_HEADER).into_iter().flat_map(Value::items).filter_map(Value::as_table)
}

/// Whether `queue` has dead-lettered `message` before, with no rejection by a consumer since. Such
/// a message would loop forever.
pub(crate) fn closes_cycle(message: &Message, queue: &str) -> bool {
    let is_automatic =
        |death: &Table<'_>| death.get("reason") != Some(DiscardReason::Rejected.name().into());
    iter_deaths(message.headers())
        .take(get_deaths_since_move(message).unwrap_or(usize::MAX))
        .take_while(is_automatic)
        .any(|death| death.get("queue") == Some(queue.into()))
}

/// Returns `message` as `queue` dead-letters it to `exchange`, with `key` or else its own keys.
pub(crate) fn record_death(
    message: &Message,
    queue: &str,
    (exchange, key): (&str, Option<&str>),
    reason: DiscardReason,
    now: Timestamp,
) -> Message {
    let (parts, properties) = (message.parts(), message.properties());
    let old_headers = properties.headers.unwrap_or_default();
    let was_dead_lettered = is_dead_letter(message);
    let summary = [reason.name().into(), queue.into(), Value::Text(parts.exchange)];

    let iter_earlier =
        || iter_deaths(if was_dead_lettered { old_headers } else { Table::default() });
    let is_same = |death: &Table<'_>| {
        death.get("reason") == Some(summary[0]) && death.get("queue") == Some(summary[1])
    };
    let latest = match iter_earlier().find(is_same) {
        Some(death) => death
            .without(&["count"])
            .with("count", death.get("count").and_then(Value::as_int).unwrap_or(0) + 1),
        None => build_death_record(message, summary, now),
    };
    let others = iter_earlier().filter(|death| !is_same(death));
    let history: ArrayBuf =
        [latest.as_table()].into_iter().chain(others).map(Value::Table).collect();

    let mut headers = old_headers
        .without(&[
            DEATH_HEADER,
            LAST_DEATH_HEADERS[0],
            LAST_DEATH_HEADERS[1],
            LAST_DEATH_HEADERS[2],
        ])
        .with(DEATH_HEADER, &history);
    if !was_dead_lettered {
        headers = headers.as_table().without(&FIRST_DEATH_HEADERS);
        FIRST_DEATH_HEADERS
            .into_iter()
            .zip(summary)
            .for_each(|(name, value)| headers.push(name, value));
    }
    LAST_DEATH_HEADERS.into_iter().zip(summary).for_each(|(name, value)| headers.push(name, value));

    let mut annotations =
        parts.annotations.without(&[IS_DEAD_LETTER, DEATHS_SINCE_MOVE]).with(IS_DEAD_LETTER, true);
    if let Some(count) = get_deaths_since_move(message) {
        let is_counted = iter_earlier().take(count).any(|death| is_same(&death));
        annotations.push(DEATHS_SINCE_MOVE, count as i64 + i64::from(!is_counted));
    }
    Message::from_checked_parts(
        Parts {
            exchange: exchange.as_bytes(),
            key: key.map_or(parts.key, str::as_bytes),
            annotations: annotations.as_table(),
            ..parts
        },
        &Properties { headers: Some(headers.as_table()), expiration: None, ..properties },
        message.has_extra_keys() && key.is_none(),
    )
}

fn build_death_record(
    message: &Message,
    [reason, queue, exchange]: [Value<'_>; 3],
    now: Timestamp,
) -> TableBuf {
    let keys: ArrayBuf =
        [message.parts().key].into_iter().chain(message.iter_cc_keys()).map(Value::Text).collect();
    let mut death = TableBuf::default()
        .with("count", 1)
        .with("reason", reason)
        .with("queue", queue)
        .with("time", Value::Timestamp(now.0 / 1000))
        .with("exchange", exchange)
        .with("routing-keys", &keys);
    if let Some(expiration) = message.properties().expiration {
        death.push("original-expiration", Value::Text(expiration));
    }
    death
}
