//! The ready entries of one priority: the head and the tail in memory, the middle in pages.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::entry::{Entry, Seq};
use super::entry_deque::EntryDeque;
use super::page::Page;

/// A FIFO of entries, whose fields are in delivery order. The tail is empty unless the head is long
/// or pages follow it. Its bodies are on disk, so it can be paged out without writing any message.
#[derive(Debug, Default)]
pub(crate) struct PriorityLevel {
    /// Entries that were delivered and requeued. All precede the head.
    pub requeued: BTreeMap<Seq, Entry>,
    pub head: EntryDeque,
    pub pages: VecDeque<Page>,
    pub tail: EntryDeque,
    pub next_seq: Seq,
}

impl PriorityLevel {
    pub fn new(priority: u8) -> Self {
        Self { next_seq: Seq::first(priority), ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.requeued.is_empty() && self.pages.is_empty()
    }

    /// The next entry; `None` if there is none, or it is in a page.
    #[inline]
    pub fn front(&self) -> Option<&Entry> {
        if self.requeued.is_empty() { self.head.front() } else { self.requeued.values().next() }
    }

    /// Appends an entry. One whose message is in memory must not follow a page.
    #[inline(always)]
    pub fn push(&mut self, entry: Entry, head_len_max: usize) {
        if entry.message.is_some() {
            self.merge_tail();
            self.head.push(entry);
        } else if self.pages.is_empty() && self.tail.is_empty() && self.head.len() < head_len_max {
            self.head.push(entry);
        } else {
            self.tail.push(entry);
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        let entry = if self.requeued.is_empty() {
            self.head.pop()
        } else {
            self.requeued.pop_first().map(|(_, entry)| entry)
        };
        if self.head.is_empty() {
            self.merge_tail();
        }
        entry
    }

    /// Returns the entry `seq`, if it is in memory.
    pub fn get(&self, seq: Seq) -> Option<&Entry> {
        self.requeued.get(&seq).or_else(|| self.head.get(seq)).or_else(|| self.tail.get(seq))
    }

    /// Removes the entry `seq`, if it is in memory.
    pub fn remove(&mut self, seq: Seq) -> Option<Entry> {
        let entry = self
            .requeued
            .remove(&seq)
            .or_else(|| self.head.remove(seq))
            .or_else(|| self.tail.remove(seq));
        if self.head.is_empty() {
            self.merge_tail();
        }
        entry
    }

    /// Replaces the first page by its first `entries`, and `remaining_page` if it has more.
    pub fn page_in(&mut self, entries: Vec<Entry>, remaining_page: Option<Page>) {
        self.pages.pop_front();
        if let Some(page) = remaining_page {
            self.pages.push_front(page);
        }
        entries.into_iter().for_each(|entry| self.head.push(entry));
        self.merge_tail();
    }

    /// Replaces `old` with the result of `build_pages`. Returns false if `old` is gone or has
    /// changed.
    pub fn replace_page<P: IntoIterator<Item = Page>>(
        &mut self,
        old: &Page,
        build_pages: impl FnOnce() -> P,
    ) -> bool {
        let Some(index) = self.find_page(old.seqs.start, |page| page.is_same(old)) else {
            return false;
        };
        let mut new = build_pages().into_iter();
        match new.next() {
            Some(page) => self.pages[index] = page,
            None => drop(self.pages.remove(index)),
        }
        new.zip(index + 1..).for_each(|(page, index)| self.pages.insert(index, page));
        self.merge_tail();
        true
    }

    /// Returns the index of the page that begins at `start` and satisfies `predicate`.
    pub fn find_page(&self, start: Seq, predicate: impl Fn(&Page) -> bool) -> Option<usize> {
        let index = self.pages.partition_point(|page| page.seqs.start < start);
        // An entry that was in flight at a restart may have been paged out of order.
        match self.pages.get(index).filter(|page| page.seqs.start == start) {
            Some(page) => predicate(page).then_some(index),
            None => self.pages.iter().position(predicate),
        }
    }

    /// Makes room for another page. Many queues have only one, and would otherwise allocate four.
    pub fn reserve_page(&mut self) {
        if self.pages.len() == self.pages.capacity() {
            self.pages.reserve_exact(self.pages.len().max(1));
        }
    }

    /// Moves the requeued entries to the head, if they all precede it.
    pub fn merge_requeued(&mut self) {
        let next_seq = self
            .head
            .front()
            .map(|entry| entry.seq)
            .or(self.pages.front().map(|page| page.seqs.start));
        if self
            .requeued
            .keys()
            .next_back()
            .is_some_and(|&last| next_seq.is_none_or(|seq| last < seq))
        {
            let mut head = std::mem::take(&mut self.head);
            std::mem::take(&mut self.requeued)
                .into_values()
                .for_each(|entry| self.head.push(entry));
            self.head.append(&mut head);
        }
    }

    /// The entries before the first page.
    pub fn iter_leading(&self) -> impl Iterator<Item = &Entry> {
        self.requeued.values().chain(self.head.iter())
    }

    pub fn iter_leading_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.requeued.values_mut().chain(self.head.iter_mut())
    }

    /// The entries that are in memory.
    pub fn iter_resident(&self) -> impl Iterator<Item = &Entry> {
        self.iter_leading().chain(self.tail.iter())
    }

    /// Yields the sequence numbers of the resident entries within `seqs`.
    pub fn iter_resident_seqs(&self, seqs: &Range<Seq>) -> impl Iterator<Item = Seq> {
        let requeued = self.requeued.range(seqs.clone()).map(|(&seq, _)| seq);
        requeued.chain(self.head.iter_seqs_within(seqs)).chain(self.tail.iter_seqs_within(seqs))
    }

    pub fn resident_len(&self) -> usize {
        self.requeued.len() + self.head.len() + self.tail.len()
    }

    #[inline]
    fn merge_tail(&mut self) {
        if !self.tail.is_empty() && self.pages.is_empty() {
            self.head.append(&mut self.tail);
        }
    }
}
