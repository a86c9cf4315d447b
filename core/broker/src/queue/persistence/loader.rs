//! Reads a queue's next pages and bodies from disk, on a thread that may block.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};
use trivium_store::{BlobId, Result, Store};

use super::load_plan::{LoadTask, READ_AHEAD_DIVISOR, finish_load, get_load_bytes, plan_load};
use super::quarantine::Quarantine;
use crate::context::BrokerContext;
use crate::context::memory::large_bodies::BodyKey;
use crate::model::discards::DiscardReason;
use crate::model::message::Message;
use crate::queue::Queue;
use crate::queue::config::QueueKind;
use crate::queue::storage::entry::{Entry, for_each_message};
use crate::vhost::Vhost;

/// The pending disk reads. Each priority is in FIFO order, and the two alternate.
#[derive(Default)]
pub(crate) struct LoadQueue {
    waiting: Mutex<WaitingLoads>,
    added: Condvar,
    pub quarantine: Quarantine,
}

#[derive(Clone, Copy)]
pub(crate) enum LoadPriority {
    /// A client waits for the read.
    Reader,
    /// Reading ahead, expiry and forwarding, which very many queues may need at once.
    Background,
}

#[derive(Default)]
struct WaitingLoads {
    by_priority: [VecDeque<Load>; 2],
    next_priority: usize,
}

enum Load {
    Queue(Weak<Queue>),
    Job(Box<dyn FnOnce(&BrokerContext) + Send>),
}

/// Whether a queue has a disk read outstanding.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum LoaderState {
    #[default]
    Idle,
    /// The queue is in the [`LoadQueue`], is being loaded, or is quarantined.
    Loading,
    /// The last load found nothing to read, so no further read-ahead is requested.
    CaughtUp,
}

impl LoadQueue {
    /// Blocks until a load is pending.
    pub fn wait(&self) {
        let is_empty =
            |waiting: &mut WaitingLoads| waiting.by_priority.iter().all(VecDeque::is_empty);
        self.added.wait_while(&mut self.waiting.lock(), is_empty);
    }

    /// Makes [`LoadQueue::wait`] return.
    pub fn interrupt(&self) {
        self.add_job(|_| ());
    }

    /// Runs one load. Returns false if none was pending.
    pub fn run_next(&self, context: &BrokerContext) -> Result<bool> {
        match self.pop() {
            None => return Ok(false),
            Some(Load::Job(job)) => job(context),
            Some(Load::Queue(queue)) => {
                let Some(queue) = queue.upgrade() else { return Ok(true) };
                let result =
                    queue.load(context).or_else(|error| queue.handle_load_error(context, error));
                result.inspect_err(|_| self.add_queue(&queue, LoadPriority::Background))?;
            }
        }
        Ok(true)
    }

    /// Runs `job`, which a client waits for, on the loader's thread.
    pub fn add_job(&self, job: impl FnOnce(&BrokerContext) + Send + 'static) {
        self.add(Load::Job(Box::new(job)), LoadPriority::Reader);
    }

    pub(super) fn add_queue(&self, queue: &Arc<Queue>, priority: LoadPriority) {
        self.add(Load::Queue(Arc::downgrade(queue)), priority);
    }

    fn add(&self, load: Load, priority: LoadPriority) {
        self.waiting.lock().by_priority[priority as usize].push_back(load);
        self.added.notify_one();
    }

    fn pop(&self) -> Option<Load> {
        let WaitingLoads { by_priority, next_priority } = &mut *self.waiting.lock();
        *next_priority ^= 1;
        by_priority[*next_priority]
            .pop_front()
            .or_else(|| by_priority[*next_priority ^ 1].pop_front())
    }
}

impl Queue {
    fn load(self: &Arc<Self>, context: &BrokerContext) -> Result<()> {
        let Some(vhost) = self.vhost.upgrade() else { return Ok(()) };
        let _gc_guard = context.store.append().create_gc_guard();
        let Some((Some(task), _)) = self.with_lock_in_vhost(&vhost, plan_load) else {
            return Ok(());
        };
        match task {
            LoadTask::RemoveExpired(page) => {
                let (expired, remaining_page) =
                    page.remove_expired(page.read(&context.store)?, context.settings.clock.now());
                self.with_lock_in_vhost(&vhost, |guard| {
                    if guard.storage_mut().replace_page(
                        &page,
                        || Some(remaining_page).filter(|page| page.ready.messages > 0),
                        &expired,
                    ) {
                        expired
                            .into_iter()
                            .for_each(|entry| guard.discard(entry, DiscardReason::Expired));
                    }
                    finish_load(guard);
                });
            }
            LoadTask::PageIn(page, count_max) => {
                let entries = page.read(&context.store)?;
                self.with_lock_in_vhost(&vhost, |guard| {
                    guard.storage_mut().page_in(&page, entries, count_max);
                    finish_load(guard);
                });
            }
            LoadTask::SchedulePages(schedule_pages) => {
                let page_entries = schedule_pages
                    .iter()
                    .map(|schedule_page| schedule_page.read(&context.store))
                    .collect::<Result<Vec<_>>>()?;
                self.with_lock_in_vhost(&vhost, |guard| {
                    schedule_pages.iter().zip(page_entries).for_each(|(schedule_page, entries)| {
                        guard.storage_mut().load_schedule_page(schedule_page, entries)
                    });
                    guard.spill_schedule_excess();
                    finish_load(guard);
                });
            }
            LoadTask::LargeMessage(blob) => self.load_large_message(&vhost, blob)?,
            LoadTask::Messages(blobs, count) => self.load_messages(&vhost, blobs, count)?,
        }
        Ok(())
    }

    /// Reads `blob`, unless another queue has its message in memory.
    fn load_large_message(self: &Arc<Self>, vhost: &Vhost, blob: BlobId) -> Result<()> {
        let message = match vhost.context.memory.large_bodies.find_permit(BodyKey::Blob(blob)) {
            Some(permit) => Some(permit.message.clone()),
            None => read_messages(&vhost.context, vec![blob])?.remove(&blob.position),
        };
        self.with_lock_in_vhost(vhost, |guard| {
            let front = guard.storage_mut().front().and_then(Entry::get_unloaded_blob);
            if let Some(message) = message.filter(|_| front == Some(blob)) {
                guard.request_admission().record_load(&message, blob);
                let find = |entry: &Entry| (entry.blob() == Some(blob)).then(|| message.clone());
                guard.storage_mut().attach_bodies(std::iter::empty(), 1, find);
            }
            finish_load(guard);
        });
        Ok(())
    }

    fn load_messages(
        self: &Arc<Self>,
        vhost: &Vhost,
        mut blobs: Vec<BlobId>,
        count: usize,
    ) -> Result<()> {
        let store = &vhost.context.store;
        // On a full disk, blobs that are already written must not wait for those that cannot be.
        if store.is_on_disk(blobs[0]) {
            blobs.retain(|&blob| store.is_on_disk(blob));
        }
        // Dead letters and delayed messages are appended to the log again, and have no publisher to
        // apply back-pressure to.
        let config = self.config();
        let appends_messages =
            config.dead_letter_exchange.is_some() || config.kind == QueueKind::Delay;
        if appends_messages {
            wait_for_log(store)?;
        }
        let mut loaded = read_messages(&vhost.context, blobs)?;
        self.with_lock_in_vhost(vhost, |guard| {
            let forward_slots = guard.state.forwarder.waiting.iter().take(count).copied();
            let find = |entry: &Entry| loaded.remove(&entry.blob()?.position);
            guard.state.storage.attach_bodies(forward_slots, count, find);
            finish_load(guard);
        });
        Ok(())
    }
}

/// Blocks while too much waits to be written to the log, unless the disk is full.
pub(crate) fn wait_for_log(store: &Store) -> Result<()> {
    match store.get_backpressure_position().map(|_| store.commit()) {
        Some(Err(error)) if !error.is_transient() => Err(error),
        _ => Ok(()),
    }
}

/// Passes `entries` to `callback` in order, each with its message loaded. They are read a few
/// megabytes at a time.
pub(crate) fn load_bodies<T>(
    context: &BrokerContext,
    entries: impl Iterator<Item = (T, Entry)>,
    mut callback: impl FnMut(T, Entry),
) -> Result<()> {
    let mut entries = entries.peekable();
    while entries.peek().is_some() {
        let mut remaining_bytes = context.settings.cache_bytes / READ_AHEAD_DIVISOR / 4;
        let mut chunk = Vec::new();
        while let Some((label, entry)) =
            entries.next_if(|_| remaining_bytes > 0 || chunk.is_empty())
        {
            remaining_bytes =
                remaining_bytes.saturating_sub(entry.get_unloaded_blob().map_or(0, get_load_bytes));
            chunk.push((label, entry));
        }
        let loaded = read_messages(
            context,
            chunk.iter().filter_map(|(_, entry)| entry.get_unloaded_blob()).collect(),
        )?;
        for (label, mut entry) in chunk {
            if let Some(blob) = entry.get_unloaded_blob() {
                entry.message = loaded.get(&blob.position).cloned();
            }
            callback(label, entry);
        }
    }
    Ok(())
}

fn read_messages(context: &BrokerContext, mut blobs: Vec<BlobId>) -> Result<HashMap<u64, Message>> {
    blobs.sort_unstable();
    let mut loaded = HashMap::with_capacity_and_hasher(blobs.len(), Default::default());
    for_each_message(&context.store, &blobs, |blob, message| {
        drop(loaded.insert(blob.position, message))
    })?;
    Ok(loaded)
}
