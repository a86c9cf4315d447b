//! A deque of entries in sequence order, with cheap removal from any position.

use std::collections::VecDeque;
use std::ops::Range;

use super::entry::{Entry, Flags, Seq};

/// A deque with no more capacity than this is never shrunk. A larger one is, once it is mostly
/// empty.
const RETAINED_CAPACITY: usize = 64;

/// An entry that is removed from the middle leaves a [`Flags::TOMBSTONE`]. The first entry is never
/// one.
#[derive(Debug, Default)]
pub(crate) struct EntryDeque {
    entries: VecDeque<Entry>,
    tombstone_count: usize,
}

impl EntryDeque {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.tombstone_count
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn front(&self) -> Option<&Entry> {
        self.entries.front()
    }

    /// The entry about `index` positions from the front, or the last.
    pub fn get_near(&self, index: usize) -> Option<&Entry> {
        self.entries.get(index).or(self.entries.back())
    }

    #[inline]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn append(&mut self, other: &mut Self) {
        let mut other = std::mem::take(other);
        self.entries.append(&mut other.entries);
        self.tombstone_count += other.tombstone_count;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        while self.tombstone_count > 0
            && self.entries.pop_front_if(|next| is_tombstone(next)).is_some()
        {
            self.tombstone_count -= 1;
        }
        Some(entry)
    }

    pub fn get(&self, seq: Seq) -> Option<&Entry> {
        let index = self.entries.binary_search_by_key(&seq, |entry| entry.seq).ok()?;
        Some(&self.entries[index]).filter(|entry| !is_tombstone(entry))
    }

    pub fn remove(&mut self, seq: Seq) -> Option<Entry> {
        let index = self.entries.binary_search_by_key(&seq, |entry| entry.seq).ok()?;
        if index == 0 {
            return self.pop();
        }
        let slot = Some(&mut self.entries[index]).filter(|entry| !is_tombstone(entry))?;
        let entry = std::mem::take(slot);
        (slot.seq, slot.flags) = (seq, Flags::TOMBSTONE);
        self.tombstone_count += 1;
        if self.tombstone_count > self.len() {
            self.entries.retain(|entry| !is_tombstone(entry));
            self.tombstone_count = 0;
        }
        Some(entry)
    }

    #[inline]
    pub fn shrink(&mut self) {
        let capacity = self.entries.capacity();
        if capacity > RETAINED_CAPACITY && self.entries.len() <= capacity / 8 {
            self.entries.shrink_to(self.entries.len() * 2);
        }
    }

    /// Frees all unused capacity.
    pub fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
    }

    /// How many more entries the allocated memory could hold.
    #[inline]
    pub fn get_spare_capacity(&self) -> usize {
        self.entries.capacity() - self.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !is_tombstone(entry))
    }

    pub fn iter_seqs_within(&self, seqs: &Range<Seq>) -> impl Iterator<Item = Seq> {
        let start = self.entries.partition_point(|entry| entry.seq < seqs.start);
        let within = self.entries.range(start..).take_while(|entry| entry.seq < seqs.end);
        within.filter(|entry| !is_tombstone(entry)).map(|entry| entry.seq)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(|entry| !is_tombstone(entry))
    }

    /// Takes all entries but the first, and frees their capacity.
    pub fn take_all_but_first(&mut self) -> Vec<Entry> {
        let first = self.pop();
        let others = self.take();
        self.entries = first.map(|entry| VecDeque::from([entry])).unwrap_or_default();
        others
    }

    pub fn take(&mut self) -> Vec<Entry> {
        let mut entries = Vec::from(std::mem::take(self).entries);
        entries.retain(|entry| !is_tombstone(entry));
        entries
    }
}

fn is_tombstone(entry: &Entry) -> bool {
    entry.flags.contains(Flags::TOMBSTONE)
}
