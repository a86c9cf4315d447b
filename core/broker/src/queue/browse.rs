//! Reads ready messages at any depth of a queue, and extracts selected ones. Everything here may
//! block on disk I/O.

use std::collections::BTreeSet;

use trivium_store::{Result, Store};

use super::Queue;
use super::guard::QueueGuard;
use super::persistence::loader::load_bodies;
use super::storage::entry::{Entry, Flags, Seq};
use super::storage::page::Page;
use super::storage::{InFlightSlot, QueueStorage};
use crate::context::BrokerContext;
use crate::model::clock::Timestamp;
use crate::model::message::Message;
use crate::model::settlement::Outcome;

/// The largest body that is read from disk for its timestamp. A list of queues reads one for each.
const HEAD_READ_BYTES_MAX: u32 = 64 << 10;

/// A ready message, as read by browsing its queue.
#[derive(Clone, Debug)]
pub struct Browsed {
    /// Identifies the message within its queue.
    pub id: u64,
    /// The message.
    pub message: Message,
    /// Whether a client may have received the message before.
    pub redelivered: bool,
    /// How many times a consumer has requeued the message.
    pub returns: u32,
    /// When the message expires.
    pub deadline: Timestamp,
}

/// A selection of a queue's ready messages.
#[derive(Clone, Copy)]
pub(crate) enum BrowseSelection<'a> {
    /// `count` messages in delivery order, after skipping `offset`.
    Range {
        offset: u64,
        count: usize,
    },
    Ids(&'a BTreeSet<Seq>),
}

/// An entry or a page that is part of a [`BrowseSelection`].
enum BrowseItem {
    Entry(Entry),
    /// A page, and how many of its entries precede the selection.
    Page(Page, usize),
}

/// The pages that browsing has read, which extracting the same messages needs again.
#[derive(Default)]
pub(crate) struct LoadedPages(Vec<(Page, Vec<Entry>)>);

impl Queue {
    /// Passes the selected messages to `callback` until their bodies total `bytes_target`, without
    /// changing the queue. The caller holds a GC guard.
    pub fn browse(
        &self,
        context: &BrokerContext,
        selection: BrowseSelection<'_>,
        mut bytes_target: u64,
        mut callback: impl FnMut(Browsed),
    ) -> Result<LoadedPages> {
        let (mut entries, mut loaded_pages) = (Vec::new(), LoadedPages::default());
        for item in
            self.read_state(|state| state.storage.select_items(selection)).unwrap_or_default()
        {
            match item {
                BrowseItem::Entry(entry) => entries.push(entry),
                BrowseItem::Page(page, skipped) => {
                    let page_entries = page.read(&context.store)?;
                    match selection {
                        BrowseSelection::Range { count, .. } => entries.extend(
                            page_entries.iter().skip(skipped).take(count - entries.len()).cloned(),
                        ),
                        BrowseSelection::Ids(seqs) => entries.extend(
                            page_entries.iter().filter(|entry| seqs.contains(&entry.seq)).cloned(),
                        ),
                    }
                    loaded_pages.0.push((page, page_entries));
                }
            }
        }
        let entries = entries.into_iter().take_while(|entry| {
            let remaining = bytes_target.saturating_sub(entry.body_len.into());
            std::mem::replace(&mut bytes_target, remaining) > 0
        });
        load_bodies(context, entries.map(|entry| ((), entry)), |(), entry| {
            let Entry { seq: Seq(id), message, requeue_count, deadline, flags, .. } = entry;
            let redelivered = flags.contains(Flags::REDELIVERED);
            if let Some(message) = message {
                callback(Browsed { id, message, redelivered, returns: requeue_count, deadline })
            }
        })?;
        Ok(loaded_pages)
    }

    /// The `timestamp` property of the next ready message or of the oldest unacknowledged one,
    /// whichever is earlier. The caller holds a GC guard.
    pub fn read_head_timestamp(&self, context: &BrokerContext) -> Result<Option<u64>> {
        let Some((items, oldest_in_flight)) = self.read_state(|state| {
            let oldest_in_flight =
                state.storage.iter_in_flight().min_by_key(|entry| entry.seq).cloned();
            (
                state.storage.select_items(BrowseSelection::Range { offset: 0, count: 1 }),
                oldest_in_flight,
            )
        }) else {
            return Ok(None);
        };
        let mut entries = Vec::from_iter(oldest_in_flight);
        for item in items {
            entries.extend(match item {
                BrowseItem::Entry(entry) => Some(entry),
                BrowseItem::Page(page, _) => page.read(&context.store)?.into_iter().next(),
            });
        }
        entries.retain(|entry| entry.message.is_some() || entry.body_len <= HEAD_READ_BYTES_MAX);
        let mut timestamps = Vec::new();
        load_bodies(context, entries.into_iter().map(|entry| ((), entry)), |(), entry| {
            timestamps.extend(entry.message.and_then(|message| message.properties().timestamp));
        })?;
        Ok(timestamps.into_iter().min())
    }

    /// Whether `messages` more messages with `bytes` of bodies fit within the length limits.
    pub fn has_capacity_for(&self, messages: u64, bytes: u64) -> bool {
        let (config, stats) = (self.config(), self.get_stats());
        !config.is_over_length(stats.ready + messages, stats.ready_bytes + bytes)
    }
}

impl QueueStorage {
    fn select_items(&self, selection: BrowseSelection<'_>) -> Vec<BrowseItem> {
        let (mut offset, mut remaining) = match selection {
            BrowseSelection::Range { offset, count } => (offset, count as u64),
            BrowseSelection::Ids(seqs) => {
                return seqs
                    .iter()
                    .fold(Vec::new(), |items, &seq| self.add_item_containing(seq, items));
            }
        };
        // Returns how many of the next `len` entries to skip and to take, or `None` to take none.
        let mut select_within = |len: u64| {
            let skipped = offset.min(len);
            let taken = remaining.min(len - skipped);
            (offset, remaining) = (offset - skipped, remaining - taken);
            (taken > 0).then_some((skipped as usize, taken as usize))
        };
        let mut items = Vec::new();
        for level in self.levels.iter().rev() {
            if let Some((skipped, taken)) =
                select_within((level.requeued.len() + level.head.len()) as u64)
            {
                items.extend(
                    level.iter_leading().skip(skipped).take(taken).cloned().map(BrowseItem::Entry),
                );
            }
            for page in &level.pages {
                items.extend(
                    select_within(page.ready.messages)
                        .map(|(skipped, _)| BrowseItem::Page(page.clone(), skipped)),
                );
            }
            if let Some((skipped, taken)) = select_within(level.tail.len() as u64) {
                items.extend(
                    level.tail.iter().skip(skipped).take(taken).cloned().map(BrowseItem::Entry),
                );
            }
        }
        items
    }

    fn add_item_containing(&self, seq: Seq, mut items: Vec<BrowseItem>) -> Vec<BrowseItem> {
        let Some(level) = self.levels.get(usize::from(seq.priority())) else { return items };
        let page = level.pages.get(level.pages.partition_point(|page| page.seqs.end <= seq));
        let is_selected = |page: &Page| {
            items
                .iter()
                .any(|item| matches!(item, BrowseItem::Page(known, _) if known.blob == page.blob))
        };
        let page = page.filter(|page| page.seqs.contains(&seq) && !is_selected(page));
        let item = level
            .get(seq)
            .cloned()
            .map(BrowseItem::Entry)
            .or(page.map(|page| BrowseItem::Page(page.clone(), 0)));
        items.extend(item);
        items
    }
}

impl LoadedPages {
    /// Moves the entries in `seqs` from ready to in flight, if they are still in memory or in
    /// these pages.
    pub fn extract_entries(
        self,
        storage: &mut QueueStorage,
        store: &Store,
        seqs: &BTreeSet<Seq>,
    ) -> Vec<(Seq, InFlightSlot)> {
        let mut taken: Vec<_> = seqs.iter().filter_map(|&seq| storage.take_ready(seq)).collect();
        for (page, entries) in self.0 {
            let (extracted, retained): (Vec<_>, Vec<_>) =
                entries.into_iter().partition(|entry| seqs.contains(&entry.seq));
            let rewrite = || {
                (!retained.is_empty())
                    .then(|| Page::write(store, retained.iter().map(|entry| (None, entry))))
            };
            if !extracted.is_empty() && storage.replace_page(&page, rewrite, &extracted) {
                taken.extend(extracted);
            }
        }
        taken.into_iter().map(|entry| (entry.seq, storage.insert_in_flight(entry))).collect()
    }
}

/// Removes the extracted entries in `moved`, and makes those in `unmoved` ready again.
pub(crate) fn finish_extraction(
    guard: &mut QueueGuard<'_>,
    moved: &[InFlightSlot],
    unmoved: &[InFlightSlot],
) {
    guard.settle(None, moved.iter().map(|&slot| (slot, Outcome::Ack)));
    guard.storage_mut().reinsert_in_flight(unmoved.iter().copied());
}
