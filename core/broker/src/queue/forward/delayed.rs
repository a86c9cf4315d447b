//! Routes an exchange's delayed messages when they are due.
//!
//! On a single node a message leaves the delay queue in the same atomic write as it enters its
//! target queues, so a crash neither loses nor repeats it. A rejected message is delayed again,
//! since its publisher already has a confirm.

use std::sync::Arc;

use foldhash::HashMap;

use super::ForwardedEntry;
use super::transfer::{Transfer, TransferResult};
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::queue::Queue;
use crate::queue::config::Overflow;
use crate::queue::guard::{DeferredWork, QueueGuard};
use crate::queue::storage::InFlightSlot;
use crate::vhost::Vhost;
use crate::vhost::command::VhostCommand;
use crate::vhost::routing::write_permissions::may_release;
use crate::vhost::routing::{RouteReason, RouteTarget, RoutedMessage};

/// An annotation: the message becomes the retained message of its key when it is due.
pub(crate) const RETAIN_WHEN_DUE: &str = "retain-when-due";

/// A message that a full queue or a failing plugin has rejected is retried after this delay, which
/// doubles each time up to about a minute.
const RETRY_DELAY_MS: u64 = 1000;
const RETRY_DOUBLINGS_MAX: u32 = 6;

pub(crate) fn route_delayed_messages(
    delay_queue: &Arc<Queue>,
    entries: Vec<ForwardedEntry>,
    vhost: &Vhost,
    deferred: &mut DeferredWork,
) {
    let context = &*vhost.context;
    let Some(exchange) = vhost.find_exchange_by_id(delay_queue.id) else { return };
    let _atomic_guard = context.store.begin_nested_atomic_write();
    let (mut transfer, mut may_reject_by_queue) =
        (Transfer::new(vhost, delay_queue), HashMap::default());
    let mut entries = entries.into_iter();
    for ForwardedEntry { slot, seq, message, requeue_count, is_unrouted, .. } in &mut entries {
        let (message, is_retained) = retain_if_requested(vhost, message, requeue_count);
        let route_reason =
            if is_unrouted { RouteReason::AtStateOwner } else { RouteReason::DelayElapsed };
        let routed = if may_release(vhost, &exchange, &message) {
            vhost.route_to_targets(&exchange, message, route_reason)
        } else {
            RoutedMessage {
                discard_reason: DiscardReason::Forbidden,
                ..RoutedMessage::unrouted(message)
            }
        };
        let (location, message) = (Some((&**delay_queue, seq)), Some(&routed.message));
        context.tracer.record(&delay_queue.vhost, || EventRef {
            location,
            targets: &routed.targets,
            ..EventRef::new(EventKind::Released, message)
        });
        let may_reject = |RouteTarget { queue, .. }: &RouteTarget| {
            *may_reject_by_queue
                .entry(queue.id)
                .or_insert_with(|| queue.config().overflow != Overflow::DropHead)
        };
        // A cluster stores a plugin's value only once its message is enqueued, and routing the next
        // message may read it.
        let ends_batch = context.replication.is_some() && routed.stores_values();
        if routed.has_failed() {
            transfer.mark_rejected(slot);
        } else if routed.targets.is_empty() {
            if !is_retained {
                context.discards.add(routed.discard_reason, 1);
                context.tracer.record(&delay_queue.vhost, || {
                    EventRef::discarded(message, routed.discard_reason)
                });
            }
            transfer.mark_moved(slot);
        } else {
            let needs_all = routed.targets.iter().any(may_reject);
            transfer.send((slot, seq), routed, needs_all, deferred);
        }
        if ends_batch {
            break;
        }
    }
    let unprocessed = Vec::from_iter(entries.map(|entry| entry.slot));
    transfer.finish(deferred, move |guard, TransferResult { moved, rejected }| {
        guard.state.forwarder.push_front(unprocessed);
        rejected.into_iter().for_each(|slot| schedule_release_retry(guard, slot));
        guard.finish_forwarding(&moved, Vec::new());
    });
}

fn retain_if_requested(vhost: &Vhost, message: Message, requeue_count: u32) -> (Message, bool) {
    if message.parts().annotations.get(RETAIN_WHEN_DUE).is_none() {
        return (message, false);
    }
    let message = message.with_annotation(RETAIN_WHEN_DUE, None);
    match message.parts().body {
        // The message was retained when it first became due, and a later one may have replaced it.
        _ if requeue_count > 0 => {}
        [] => vhost.post_command(VhostCommand::ClearRetained(message.parts().key.to_vec().into())),
        _ => vhost.post_command(vhost.retained.build_command(message.clone())),
    }
    (message, true)
}

/// Schedules the rejected entry in `slot` again, with exponential backoff.
fn schedule_release_retry(guard: &mut QueueGuard<'_>, slot: InFlightSlot) {
    let Some(mut entry) = guard.cancel_forwarding(slot) else { return };
    let due = guard.now().after(RETRY_DELAY_MS << entry.requeue_count.min(RETRY_DOUBLINGS_MAX));
    entry.requeue_count = entry.requeue_count.saturating_add(1);
    guard.storage_mut().journal.record_requeue(&entry);
    guard.trace(&entry, || EventRef {
        due: Some(due),
        ..EventRef::new(EventKind::Held, entry.message.as_ref())
    });
    guard.schedule_entry(entry, due);
}
