//! Moves a queue's ready entries between memory and pages.

use super::QueueStorage;
use super::entry::{Entry, MessageTotals};
use super::page::Page;

impl QueueStorage {
    /// Replaces a level's tail, if it has one, with the page that `write` returns. If that begins
    /// where the last page does, it extends and replaces it.
    pub fn page_out_tail(
        &mut self,
        priority: u8,
        write: impl FnOnce(Option<&Page>, &[Entry]) -> Page,
    ) {
        let entries = self.level_mut(priority).tail.take();
        if !entries.is_empty() {
            self.memory_bytes -= entries.iter().map(Entry::memory_bytes).sum::<u64>();
            let pages = &mut self.level_mut(priority).pages;
            let page = write(pages.back(), &entries);
            match pages.back_mut().filter(|last| last.seqs.start == page.seqs.start) {
                Some(last) if last.next_deadline == page.next_deadline => *last = page,
                Some(_) => {
                    pages.pop_back();
                    self.push_page(page);
                }
                None => self.push_page(page),
            }
        }
    }

    /// Replaces all but the first entry of a level's head with the pages that `write` returns for
    /// chunks of `page_entries`. Their bodies must be on disk.
    pub fn page_out_head(
        &mut self,
        priority: u8,
        page_entries: usize,
        mut write: impl FnMut(&[Entry]) -> Page,
    ) {
        let entries = self.level_mut(priority).head.take_all_but_first();
        self.memory_bytes -= entries.iter().map(Entry::memory_bytes).sum::<u64>();
        for page in entries.chunks(page_entries).rev().map(&mut write) {
            self.index_page_deadline(page.get_deadline_key());
            let level = self.level_mut(priority);
            level.reserve_page();
            level.pages.push_front(page);
        }
    }

    /// Moves up to `count_max` of the `entries` of `page` into memory, unless it has changed while
    /// they were read.
    pub fn page_in(&mut self, page: &Page, mut entries: Vec<Entry>, count_max: usize) {
        let priority = page.seqs.start.priority();
        if !self.level_mut(priority).pages.front().is_some_and(|first| first.is_same(page)) {
            return;
        }
        let remaining_page = entries.get(count_max).map(|first| Page {
            seqs: first.seq..page.seqs.end,
            ..page.with_entries(&entries[count_max..])
        });
        entries.truncate(count_max);
        entries.iter().for_each(|entry| self.account_resident(entry));
        if let Some(page) = &remaining_page {
            self.index_page_deadline(page.get_deadline_key());
        }
        self.level_mut(priority).page_in(entries, remaining_page);
    }

    /// Removes and returns the next page, if `is_over_limit` would hold even with only its last
    /// entry left.
    pub fn remove_front_page(
        &mut self,
        is_over_limit: impl FnOnce(MessageTotals) -> bool,
    ) -> Option<Page> {
        // The range of a recovered or rewritten page may include entries that are not in it.
        let page = self.levels.get(self.top_priority)?.pages.front()?.clone();
        if self.iter_schedules().next().is_some()
            || self.iter_in_flight().any(|entry| page.seqs.contains(&entry.seq))
        {
            return None;
        }
        let level = &mut self.levels[self.top_priority];
        let ready = MessageTotals {
            messages: self.ready.messages - page.ready.messages,
            bytes: self.ready.bytes - page.ready.bytes,
        };
        is_over_limit(MessageTotals { messages: ready.messages + 1, ..ready }).then(|| {
            level.page_in(Vec::new(), None);
            self.ready = ready;
            self.journal.record_range_removal(page.seqs.clone(), page.durable.messages > 0);
            page
        })
    }

    /// Appends a recovered page to its level, which must have no tail.
    pub fn restore_page(&mut self, page: Page) {
        let priority = page.seqs.start.priority();
        self.top_priority = self.top_priority.max(priority.into());
        self.ready.messages += page.ready.messages;
        self.ready.bytes += page.ready.bytes;
        self.push_page(page);
    }

    /// Replaces `old` with the result of `build_pages`, unless it changed while it was read. If it
    /// returns true, the caller owns the `extracted` entries.
    pub fn replace_page<P: IntoIterator<Item = Page>>(
        &mut self,
        old: &Page,
        build_pages: impl FnOnce() -> P,
        extracted: &[Entry],
    ) -> bool {
        let mut deadline_keys = Vec::new();
        let build_pages = || {
            let pages = Vec::from_iter(build_pages());
            deadline_keys.extend(pages.iter().map(Page::get_deadline_key));
            pages
        };
        let is_replaced = self.level_mut(old.seqs.start.priority()).replace_page(old, build_pages);
        deadline_keys.into_iter().for_each(|key| self.index_page_deadline(key));
        extracted.iter().filter(|_| is_replaced).for_each(|entry| self.ready.subtract(entry));
        is_replaced
    }

    /// Removes `page` with all its entries, unless it has changed. Returns whether it was removed.
    pub fn remove_page(&mut self, page: &Page) -> bool {
        let is_removed = self.level_mut(page.seqs.start.priority()).replace_page(page, || None);
        if is_removed {
            self.ready.messages -= page.ready.messages;
            self.ready.bytes -= page.ready.bytes;
        }
        is_removed
    }

    fn push_page(&mut self, page: Page) {
        self.index_page_deadline(page.get_deadline_key());
        let level = self.level_mut(page.seqs.start.priority());
        level.reserve_page();
        level.pages.push_back(page);
    }
}
