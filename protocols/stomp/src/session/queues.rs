//! The names and options of the queues that frames declare.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};
use trivium_broker::adapter::{argument_from_text, generate_unique_name};
use trivium_broker::{QueueOptions, TableBuf};

use crate::destination::Destination;
use crate::error::Result;
use crate::frame::{Frame, to_text};

const SUBSCRIPTION_PREFIX: &str = "stomp-subscription-";

/// Builds the options of a `/queue` that a SEND declares. In a SEND, `persistent` applies to the
/// message.
pub fn build_send_queue_options(frame: &Frame<'_>) -> Result<QueueOptions> {
    build_queue_options(frame, frame.get_flag("durable")?.unwrap_or(true))
}

/// Builds the options of a `/queue` that a SUBSCRIBE declares.
pub fn build_subscribe_queue_options(frame: &Frame<'_>) -> Result<QueueOptions> {
    build_queue_options(frame, get_durable_flag(frame)?.unwrap_or(true))
}

/// As in RabbitMQ, a non-durable `/queue` is exclusive and auto-delete unless the headers override
/// that.
fn build_queue_options(frame: &Frame<'_>, durable: bool) -> Result<QueueOptions> {
    let (exclusive, auto_delete) = (!durable, !durable);
    apply_headers(frame, QueueOptions { durable, exclusive, auto_delete, ..Default::default() })
}

/// The options of the queue behind a subscription to a topic or an exchange.
pub fn build_binding_queue_options(
    frame: &Frame<'_>,
    destination: &Destination<'_>,
) -> Result<QueueOptions> {
    let (durable, exclusive) =
        (is_durable(frame)?, matches!(destination, Destination::Exchange(..)));
    apply_headers(
        frame,
        QueueOptions { durable, exclusive, auto_delete: true, ..Default::default() },
    )
}

/// Returns the queue name for a subscription to a topic or an exchange. A durable subscription must
/// find its queue on any connection and after any upgrade, so the name depends only on the
/// destination and the id.
pub fn get_binding_queue_name(frame: &Frame<'_>, destination: &Destination<'_>) -> Result<String> {
    if let Some(name) = frame.get_text("x-queue-name") {
        return Ok(name.into());
    }
    if !is_durable(frame)? {
        return Ok(generate_unique_name(SUBSCRIPTION_PREFIX));
    }
    let (exchange, key) = destination.address();
    let mut hash = Sha256::new();
    for part in [exchange, key, frame.get_required("id", "Missing Header")?] {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    Ok(SUBSCRIPTION_PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(&hash.finalize()[..16]))
}

pub fn is_durable(frame: &Frame<'_>) -> Result<bool> {
    Ok(get_durable_flag(frame)?.unwrap_or(false))
}

/// Reads the `durable` header, or its older name `persistent`.
fn get_durable_flag(frame: &Frame<'_>) -> Result<Option<bool>> {
    Ok(frame.get_flag("durable")?.or(frame.get_flag("persistent")?))
}

fn apply_headers(frame: &Frame<'_>, default: QueueOptions) -> Result<QueueOptions> {
    let mut arguments = TableBuf::default();
    for (name, value) in frame.headers() {
        if let Some(value) = argument_from_text(&to_text(name), to_text(value).trim()) {
            arguments.push(name, value);
        }
    }
    Ok(QueueOptions {
        durable: default.durable,
        exclusive: frame.get_flag("exclusive")?.unwrap_or(default.exclusive),
        auto_delete: frame.get_flag("auto-delete")?.unwrap_or(default.auto_delete),
        arguments,
    })
}
