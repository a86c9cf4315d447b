//! Browses a queue, and moves its messages to other queues.
//!
//! On a single node a message leaves its queue in the same write in which it enters the next, so a
//! crash neither loses nor duplicates it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use foldhash::HashMap;
use pollster::FutureExt;

use super::Admin;
use super::cluster::check_served_here;
use super::queues::QueueView;
use crate::auth::permissions::{Permission, Resource};
use crate::client::Client;
use crate::context::trace::EventRef;
use crate::context::trace::event::EventKind;
use crate::model::error::{Result, broker_error};
use crate::model::message::Message;
use crate::model::message::dead_letter::{get_last_death, reset_cycle_detection};
use crate::model::mqtt_names::{MQTT_EXCHANGE, is_mqtt_queue};
use crate::queue::Queue;
use crate::queue::browse::{BrowseSelection, Browsed, LoadedPages, finish_extraction};
use crate::queue::forward::transfer::{Transfer, TransferResult};
use crate::queue::guard::DeferredWork;
use crate::queue::storage::entry::Seq;
use crate::vhost::routing::{RoutedMessage, Timing};

/// How many messages are moved in one write, if their bodies are small enough.
const BATCH_MESSAGES_MAX: u64 = 4096;
const BATCH_BYTES_TARGET: u64 = 16 << 20;

/// The most consecutive attempts without progress. A message may be paged in or out between being
/// found and being extracted.
const ATTEMPTS_MAX: usize = 3;

/// Which of a queue's ready messages to move.
#[derive(Clone, Debug)]
pub enum Selection {
    /// The first `n` messages; `u64::MAX` selects all that are ready now.
    First(u64),
    /// The messages with these [ids](Browsed::id).
    Ids(Vec<u64>),
}

/// The result of a move.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    /// How many messages have been moved.
    pub moved: u64,
    /// How many messages could not be moved.
    pub left: u64,
    /// Why the first message that was not moved was skipped.
    pub reason: Option<String>,
}

impl Admin {
    /// Passes `count` ready messages of `queue` to `callback` with their positions, in delivery
    /// order from `offset`, without changing the queue. Messages that the user's topic permissions
    /// deny are omitted.
    pub fn browse(
        &self,
        queue: &QueueView,
        offset: u64,
        count: usize,
        mut callback: impl FnMut(u64, Browsed),
    ) -> Result<()> {
        let mut client = self.client(queue.vhost())?;
        client.find_readable_queue(queue.name())?;
        let mut position = offset;
        let callback = |browsed: Browsed| {
            if client.may_receive(queue.name(), &browsed.message) {
                callback(position, browsed);
            }
            position += 1;
        };
        check_served_here(&queue.vhost, &queue.queue)?;
        let context = &queue.vhost.context;
        let _gc_guard = context.store.append().create_gc_guard();
        Ok(queue
            .queue
            .browse(context, BrowseSelection::Range { offset, count }, u64::MAX, callback)
            .map(drop)?)
    }

    /// Moves messages unchanged to the end of the queue `destination`.
    pub fn move_messages(
        &self,
        source: &QueueView,
        destination: &str,
        selection: Selection,
    ) -> Result<Moved> {
        let mut mover = Mover::new(self, source)?;
        let destination = mover.find_destination(destination)?;
        mover.run(selection, &|_, message| Ok((destination.clone(), message)))
    }

    /// Moves each dead letter to the end of the queue that last dead-lettered it, restoring the
    /// exchange and the key that it had there. The `x-death` header is kept.
    pub fn replay(&self, source: &QueueView, selection: Selection) -> Result<Moved> {
        Mover::new(self, source)?.run(selection, &|mover, message| {
            let death = get_last_death(&message);
            let (queue, restored) = death.ok_or_else(|| {
                broker_error!(PreconditionFailed, "a message is not a dead letter")
            })?;
            Ok((mover.find_destination(queue)?, restored))
        })
    }
}

struct Mover<'a> {
    source: &'a QueueView,
    client: Client,
    result: Moved,
}

/// Returns a message's destination queue, and the message to enqueue there.
type DestinationFn<'c> = &'c dyn Fn(&mut Mover<'_>, Message) -> Result<(Arc<Queue>, Message)>;

impl<'a> Mover<'a> {
    fn new(admin: &Admin, source: &'a QueueView) -> Result<Self> {
        let mut client = admin.client(source.vhost())?;
        client.find_readable_queue(source.name())?;
        client.check_resource(Permission::Write, Resource::Queue(source.name()))?;
        check_served_here(&source.vhost, &source.queue)?;
        Ok(Self { source, client, result: Moved::default() })
    }

    fn find_destination(&mut self, name: &str) -> Result<Arc<Queue>> {
        self.client.check_resource(Permission::Write, Resource::Queue(name))?;
        self.source.vhost.find_queue(name)
    }

    /// Returns the destination of `message` and the message to enqueue, if topic permissions allow
    /// the move.
    fn plan_move(
        &mut self,
        message: Message,
        get_destination: DestinationFn<'_>,
    ) -> Result<(Arc<Queue>, Message)> {
        if !self.client.may_receive(self.source.name(), &message) {
            return Err(broker_error!(
                AccessRefused,
                "topic permissions deny read access to a message"
            ));
        }
        let (destination, message) = get_destination(self, message)?;
        if is_mqtt_queue(&destination.name) {
            let (exchange, key) = (MQTT_EXCHANGE.as_bytes(), message.parts().key);
            self.client.check_key(Permission::Write, exchange, key)?;
        }
        Ok((destination, message))
    }

    fn run(mut self, selection: Selection, get_destination: DestinationFn<'_>) -> Result<Moved> {
        match selection {
            Selection::First(count) => {
                self.move_first(count.min(self.source.figures().ready), get_destination)?
            }
            Selection::Ids(ids) => {
                for chunk in ids.chunks(BATCH_MESSAGES_MAX as usize) {
                    self.move_by_ids(chunk.iter().copied().map(Seq).collect(), get_destination)?;
                }
            }
        }
        Ok(self.result)
    }

    fn move_first(&mut self, count: u64, get_destination: DestinationFn<'_>) -> Result<()> {
        let mut remaining_attempts = ATTEMPTS_MAX;
        while let remaining_count @ 1.. = count.saturating_sub(self.result.moved + self.result.left)
            && remaining_attempts > 0
        {
            let (offset, count) =
                (self.result.left, remaining_count.min(BATCH_MESSAGES_MAX) as usize);
            let processed =
                self.move_batch(BrowseSelection::Range { offset, count }, get_destination)?;
            remaining_attempts =
                if processed.is_empty() { remaining_attempts - 1 } else { ATTEMPTS_MAX };
        }
        Ok(())
    }

    fn move_by_ids(
        &mut self,
        mut seqs: BTreeSet<Seq>,
        get_destination: DestinationFn<'_>,
    ) -> Result<()> {
        let mut remaining_attempts = ATTEMPTS_MAX;
        while !seqs.is_empty() && remaining_attempts > 0 {
            let processed = self.move_batch(BrowseSelection::Ids(&seqs), get_destination)?;
            remaining_attempts =
                if processed.is_empty() { remaining_attempts - 1 } else { ATTEMPTS_MAX };
            seqs = &seqs - &processed;
        }
        seqs.into_iter()
            .for_each(|Seq(id)| self.record_skipped(format!("no ready message has the id {id}")));
        Ok(())
    }

    /// Moves one batch from the start of `selection`. Returns the messages that were moved or
    /// skipped, which excludes any that could no longer be extracted.
    fn move_batch(
        &mut self,
        selection: BrowseSelection<'_>,
        get_destination: DestinationFn<'_>,
    ) -> Result<BTreeSet<Seq>> {
        let QueueView { vhost, queue } = self.source;
        if let Some(reason) = vhost.context.alarms.get_reason() {
            let moved = self.result.moved;
            return Err(broker_error!(
                PreconditionFailed,
                "the broker is {reason}; {moved} messages have been moved"
            ));
        }
        let gc_guard = vhost.context.store.append().create_gc_guard();
        let mut found = Vec::new();
        let loaded_pages =
            queue.browse(&vhost.context, selection, BATCH_BYTES_TARGET, |browsed| {
                found.push(browsed)
            })?;
        let mut processed: BTreeSet<_> = found.iter().map(|browsed| Seq(browsed.id)).collect();
        let (mut deferred, mut plans) = (DeferredWork::default(), BTreeMap::new());
        // A message that is extracted and then rejected returns to the front, so capacity is
        // checked first.
        let mut totals_by_destination = HashMap::<_, (u64, u64)>::default();
        for Browsed { id, message, .. } in found {
            match self.plan_move(message, get_destination) {
                Ok((destination, message)) => {
                    let totals = totals_by_destination.entry(destination.id).or_default();
                    let new_totals = (totals.0 + 1, totals.1 + message.parts().body.len() as u64);
                    if destination.has_capacity_for(new_totals.0, new_totals.1) {
                        *totals = new_totals;
                        plans.insert(
                            Seq(id),
                            RoutedMessage::for_queue(
                                destination,
                                reset_cycle_detection(message),
                                Timing::Immediate,
                            ),
                        );
                    } else {
                        self.record_skipped(describe_full_queue(&destination));
                    }
                }
                Err(error) => self.record_skipped(error.to_string()),
            }
        }
        let results = self.execute_moves(&mut plans, loaded_pages, &mut deferred);
        deferred.run(vhost);
        drop(gc_guard);
        for (destination, TransferResult { moved, rejected }) in results.iter() {
            self.result.moved += moved.len() as u64;
            rejected.iter().for_each(|_| self.record_skipped(describe_full_queue(&destination)));
        }
        vhost
            .context
            .replication
            .iter()
            .try_for_each(|replication| replication.wait_for_queue_commit(queue).block_on())?;
        vhost.context.store.commit()?;
        processed.retain(|seq| !plans.contains_key(seq));
        Ok(processed)
    }

    /// Executes the `plans` whose messages are still ready, and leaves the others in `plans`. The
    /// receiver yields each destination's result once it is known.
    fn execute_moves(
        &mut self,
        plans: &mut BTreeMap<Seq, RoutedMessage>,
        loaded_pages: LoadedPages,
        deferred: &mut DeferredWork,
    ) -> Receiver<(Arc<Queue>, TransferResult)> {
        let QueueView { vhost, queue } = self.source;
        let (context, seqs) = (&*vhost.context, plans.keys().copied().collect());
        let _atomic_guard = context.store.begin_atomic_write();
        let mut extracted_entries = queue
            .with_lock_deferred(context, deferred, |guard| {
                loaded_pages.extract_entries(guard.storage_mut(), &context.store, &seqs)
            })
            .unwrap_or_default();
        extracted_entries.sort_unstable_by_key(|(seq, _)| (Reverse(seq.priority()), *seq));
        let mut transfers = BTreeMap::new();
        for (seq, slot, plan) in extracted_entries
            .into_iter()
            .filter_map(|(seq, slot)| Some((seq, slot, plans.remove(&seq)?)))
        {
            let (destination, location) = (plan.targets[0].queue.clone(), Some((&**queue, seq)));
            let build_event = || EventRef {
                location,
                targets: &plan.targets,
                ..EventRef::new(EventKind::Released, Some(&plan.message))
            };
            context.tracer.record(&vhost.weak_self, build_event);
            let (_, transfer) = transfers
                .entry(destination.id)
                .or_insert_with(|| (destination, Transfer::for_move(vhost, queue)));
            transfer.send((slot, seq), plan, true, deferred);
        }
        let (sender, receiver) = mpsc::channel();
        for (destination, transfer) in transfers.into_values() {
            let sender = sender.clone();
            transfer.finish(deferred, move |guard, mut result| {
                // If the destination was deleted, the messages stay in the source queue.
                if destination
                    .vhost
                    .upgrade()
                    .is_none_or(|vhost| vhost.find_queue_by_id(destination.id).is_none())
                {
                    result.rejected.append(&mut result.moved);
                }
                finish_extraction(guard, &result.moved, &result.rejected);
                let _ = sender.send((destination, result));
            });
        }
        receiver
    }

    fn record_skipped(&mut self, reason: String) {
        self.result.left += 1;
        self.result.reason.get_or_insert(reason);
    }
}

fn describe_full_queue(queue: &Queue) -> String {
    format!("queue '{}' is full", queue.name)
}
