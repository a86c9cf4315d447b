//! Dead-lettering: a rejected, expired or dropped message is published again, with its history in
//! `x-death`.
//!
//! The entry stays in flight in the source until the targets have the message, so the log has the
//! enqueue before the removal. A crash between the two duplicates the message and never loses it.
//!
//! Only targets with `Timing::Immediate` are checked for a cycle, so a dead letter may return to
//! its queue through a delayed exchange.

use super::transfer::{Transfer, TransferResult};
use super::{ForwardJob, ForwardedEntry};
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::discards::DiscardReason;
use crate::model::message::dead_letter::{closes_cycle, record_death};
use crate::queue::guard::DeferredWork;
use crate::vhost::Vhost;
use crate::vhost::routing::{RouteReason, RoutedMessage, Timing};

pub(super) fn route_dead_letters(job: ForwardJob, vhost: &Vhost, deferred: &mut DeferredWork) {
    let ForwardJob { source, config, entries } = job;
    let context = &*vhost.context;
    let now = context.settings.clock.get_wall_time();
    let exchange =
        config.dead_letter_exchange.as_deref().and_then(|name| vhost.find_exchange(name).ok());
    let address = (
        config.dead_letter_exchange.as_deref().unwrap_or_default(),
        config.dead_letter_key.as_deref(),
    );
    let author = vhost.get_dead_letter_author(&source, &config);
    let (mut transfer, mut entries) = (Transfer::new(vhost, &source), entries.iter());
    for &ForwardedEntry { slot, seq, ref message, reason, .. } in &mut entries {
        let reason = reason.expect("a dead letter has a reason");
        let message = record_death(message, &source.name, address, reason, now);
        let mut routed = match &exchange {
            Some(exchange)
                if author
                    .as_ref()
                    .is_some_and(|author| !author.may_publish(vhost, exchange, &message)) =>
            {
                RoutedMessage {
                    discard_reason: DiscardReason::Forbidden,
                    ..RoutedMessage::unrouted(message)
                }
            }
            Some(exchange) => vhost.route_to_targets(exchange, message, RouteReason::Publish),
            None => RoutedMessage::unrouted(message),
        };
        let RoutedMessage { message, targets, discard_reason, .. } = &mut routed;
        let target_count = targets.len();
        targets.retain(|target| {
            target.timing != Timing::Immediate || !closes_cycle(message, &target.queue.name)
        });
        let (cycle_count, is_unroutable) = (
            target_count - targets.len(),
            target_count == 0
                && matches!(discard_reason, DiscardReason::Unroutable | DiscardReason::Forbidden),
        );
        let reason =
            if *discard_reason == DiscardReason::Forbidden { *discard_reason } else { reason };
        let is_rejected = routed.has_failed() || (config.retries_dead_letters && is_unroutable);
        let kind =
            if routed.targets.is_empty() { EventKind::Discarded } else { EventKind::DeadLettered };
        if !is_rejected {
            let (location, reason) = (
                Some((&*source, seq)),
                Some(if cycle_count > 0 && cycle_count == target_count {
                    DiscardReason::Cycle
                } else {
                    reason
                }),
            );
            context.tracer.record(&source.vhost, || EventRef {
                location,
                reason,
                targets: &routed.targets,
                ..EventRef::new(kind, Some(&routed.message))
            });
        }
        if is_rejected {
            transfer.mark_rejected(slot);
            break;
        } else if routed.targets.is_empty() {
            transfer.mark_moved(slot);
        } else if transfer.send((slot, seq), routed, config.retries_dead_letters, deferred) {
            break;
        }
        context.discards.add(reason, (target_count == 0).into());
        context.discards.add(DiscardReason::Cycle, cycle_count as u64);
    }
    entries.for_each(|entry| transfer.mark_rejected(entry.slot));
    transfer.finish(deferred, |guard, TransferResult { moved, rejected }| {
        guard.finish_forwarding(&moved, rejected)
    });
}
