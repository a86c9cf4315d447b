//! Expires paged entries that have their own deadline.
//!
//! Pages are indexed by their next deadline. Reading a page for one expiry also keeps copies of the
//! entries that expire next, so each page is read a bounded number of times however its deadlines
//! are spread.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::QueueStorage;
use super::entry::{Entry, Seq};
use super::page::Page;
use crate::model::clock::Timestamp;

/// A page is read about this many times until all its entries have expired.
const READS_PER_PAGE: usize = 32;

/// A page's next deadline and a sequence number within the page.
type DeadlineKey = Reverse<(Timestamp, Seq)>;

/// The keys of the pages with own deadlines, and stale keys of pages that have changed since.
#[derive(Debug, Default)]
pub(crate) struct PageDeadlines(BinaryHeap<DeadlineKey>);

impl Page {
    pub(super) fn get_deadline_key(&self) -> DeadlineKey {
        Reverse((self.next_deadline, self.seqs.start))
    }

    /// Returns those of the page's `entries` whose own deadline is not after `now`, and the page
    /// without them.
    pub fn remove_expired(&self, mut entries: Vec<Entry>, now: Timestamp) -> (Vec<Entry>, Self) {
        let expired_until = now.max(self.expired_until);
        let expired =
            entries.extract_if(.., |entry| entry.own_deadline() <= expired_until).collect();
        let page = Self { expired_until, ..self.with_entries(&entries) };
        let copy_count = (self.seqs.end.0 - self.seqs.start.0) as usize / READS_PER_PAGE;
        entries.sort_by_key(Entry::own_deadline);
        entries.truncate(copy_count);
        entries.shrink_to_fit();
        (expired, Self { expiring_entries: (entries.len() > 1).then(|| Arc::new(entries)), ..page })
    }

    /// Like [`Page::remove_expired`], from the copies in memory. Returns `None` unless they include
    /// an entry that expires later than `now`, and so all that expire earlier.
    fn remove_expired_copies(&mut self, now: Timestamp) -> Option<Vec<Entry>> {
        let copies = self.expiring_entries.as_ref()?;
        let [start, end] = [self.expired_until, now]
            .map(|time| copies.partition_point(|entry| entry.own_deadline() <= time));
        self.next_deadline = copies.get(end)?.own_deadline();
        let expired = copies[start..end].to_vec();
        self.expired_until = now;
        expired.iter().for_each(|entry| self.ready.subtract(entry));
        expired
            .iter()
            .filter(|entry| entry.is_durable())
            .for_each(|entry| self.durable.subtract(entry));
        Some(expired)
    }
}

impl QueueStorage {
    /// A time before which no paged entry expires by its own deadline.
    #[inline]
    pub fn get_paged_deadline(&self) -> Option<Timestamp> {
        self.page_deadlines.as_ref()?.0.peek().map(|Reverse((deadline, _))| *deadline)
    }

    /// Returns the page with the earliest own deadline, if that is not after `now`.
    pub fn find_expired_page(&mut self, now: Timestamp) -> Option<&mut Page> {
        let keys = &mut self.page_deadlines.as_mut()?.0;
        while let Some(&Reverse((deadline, seq))) = keys.peek().filter(|key| key.0.0 <= now) {
            let priority = usize::from(seq.priority());
            let is_indexed = |page: &Page| page.get_deadline_key() == Reverse((deadline, seq));
            if let Some(index) = self.levels[priority].find_page(seq, is_indexed) {
                return Some(&mut self.levels[priority].pages[index]);
            }
            keys.pop();
        }
        None
    }

    /// Takes the expired entries of the next page that has any, unless it must be read first.
    pub fn take_expired_copies(&mut self, now: Timestamp) -> Option<Vec<Entry>> {
        let page = self.find_expired_page(now)?;
        let expired = page.remove_expired_copies(now)?;
        let key = page.get_deadline_key();
        self.page_deadlines.as_mut()?.0.pop();
        self.index_page_deadline(key);
        expired.iter().for_each(|entry| self.ready.subtract(entry));
        Some(expired)
    }

    pub(super) fn index_page_deadline(&mut self, key: DeadlineKey) {
        if key.0.0 != Timestamp::NEVER {
            self.page_deadlines.get_or_insert_default().0.push(key);
        }
    }

    /// Rebuilds the index if most of its keys are stale.
    #[inline]
    pub(super) fn prune_page_deadlines(&mut self) {
        let Some(page_deadlines) = &self.page_deadlines else { return };
        let page_count: usize = self.levels.iter().map(|level| level.pages.len()).sum();
        if page_deadlines.0.len() > 2 * page_count || page_deadlines.0.is_empty() {
            let pages = self.levels.iter().flat_map(|level| &level.pages);
            let keys = Vec::from_iter(pages.map(Page::get_deadline_key));
            self.page_deadlines = None;
            keys.into_iter().for_each(|key| self.index_page_deadline(key));
        }
    }
}
