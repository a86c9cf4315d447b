//! The keys of a vhost's retained messages in sorted order, each with the location of its message.
//!
//! There may be millions, so records are packed into chunks of a few kilobytes. A record is
//! `key length u16, position u64, length u32, key`, little-endian, followed by a `deadline u64` if the
//! top bit of the position is set. The journal uses the same encoding.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::Range;

use bytes::{Buf, BufMut};
use trivium_store::BlobId;

use super::pattern::{KeyPattern, SearchStep};
use crate::model::clock::Timestamp;

/// A chunk is split at this size. A change searches and moves one chunk.
const CHUNK_BYTES_MAX: usize = 2 << 10;

/// A scan steps over up to this many keys, which is cheaper than searching for a later one.
const SKIPPED_KEYS_MAX: usize = 16;

const HAS_DEADLINE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RetainedEntry {
    pub blob: BlobId,
    pub deadline: Timestamp,
}

#[derive(Default)]
pub(super) struct RetainedIndex {
    /// Keyed by a lower bound of each chunk's keys. No chunk is empty.
    chunks: BTreeMap<Box<[u8]>, Chunk>,
    record_bytes: usize,
}

struct Chunk {
    records: Vec<u8>,
    /// No record expires before this time.
    next_deadline: Timestamp,
}

pub(super) fn put_record(out: &mut Vec<u8>, key: &[u8], entry: RetainedEntry) {
    let has_deadline = entry.deadline != Timestamp::NEVER;
    out.put_u16_le(key.len() as u16);
    out.put_u64_le(entry.blob.position | if has_deadline { HAS_DEADLINE } else { 0 });
    out.put_u32_le(entry.blob.len);
    out.put_slice(key);
    if has_deadline {
        out.put_u64_le(entry.deadline.0);
    }
}

#[inline]
fn take_record<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], RetainedEntry)> {
    let key_len = input.try_get_u16_le().ok()?;
    let (position, len) = (input.try_get_u64_le().ok()?, input.try_get_u32_le().ok()?);
    let key = input.split_off(..key_len.into())?;
    let deadline = match position & HAS_DEADLINE {
        0 => Timestamp::NEVER,
        _ => Timestamp(input.try_get_u64_le().ok()?),
    };
    Some((
        key,
        RetainedEntry { blob: BlobId { position: position & !HAS_DEADLINE, len }, deadline },
    ))
}

pub(super) fn iter_records(mut records: &[u8]) -> impl Iterator<Item = (&[u8], RetainedEntry)> {
    std::iter::from_fn(move || take_record(&mut records))
}

impl Chunk {
    fn new(records: Vec<u8>) -> Self {
        let deadlines = iter_records(&records).map(|(_, entry)| entry.deadline);
        Self { next_deadline: deadlines.min().unwrap_or(Timestamp::NEVER), records }
    }

    /// Returns the bytes and the entry of the record of `key`, or the empty range where it belongs.
    fn find(&self, key: &[u8]) -> (Range<usize>, Option<RetainedEntry>) {
        let mut remaining = &self.records[..];
        loop {
            let start = self.records.len() - remaining.len();
            match take_record(&mut remaining) {
                Some((other, _)) if other < key => {}
                Some((other, entry)) if other == key => {
                    return (start..self.records.len() - remaining.len(), Some(entry));
                }
                _ => return (start..start, None),
            }
        }
    }

    /// Removes the second half of the records, if there are several, and returns it with its first key.
    fn split(&mut self) -> Option<(Box<[u8]>, Self)> {
        let record_count = iter_records(&self.records).count();
        let (key, _) = iter_records(&self.records).nth((record_count / 2).max(1))?;
        let (key, start) = (Box::from(key), self.find(key).0.start);
        let second_half = Self::new(self.records.split_off(start));
        // Shrinking in place would keep the larger allocation.
        self.records = self.records.clone();
        Some((key, second_half))
    }
}

impl RetainedIndex {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn get_memory_bytes(&self) -> usize {
        self.record_bytes + self.chunks.len() * 4 * size_of::<Chunk>()
    }

    pub fn get(&self, key: &[u8]) -> Option<RetainedEntry> {
        self.find_chunk(key)?.1.find(key).1
    }

    /// Sets the entry of `key`, or with `None` removes it. Returns the previous entry.
    pub fn set(&mut self, key: &[u8], entry: Option<RetainedEntry>) -> Option<RetainedEntry> {
        if self.find_chunk(key).is_none() {
            self.chunks.insert(Box::default(), Chunk::new(Vec::new()));
        }
        let (bound, chunk) =
            self.chunks.range_mut::<[u8], _>((Unbounded, Included(key))).next_back()?;
        let ((range, previous), mut record) = (chunk.find(key), Vec::new());
        if let Some(entry) = entry {
            put_record(&mut record, key, entry);
            chunk.next_deadline = chunk.next_deadline.min(entry.deadline);
        }
        self.record_bytes = self.record_bytes + record.len() - range.len();
        chunk.records.reserve_exact(record.len().saturating_sub(range.len()));
        chunk.records.splice(range, record);
        if chunk.records.is_empty() {
            let bound = bound.clone();
            self.chunks.remove(&bound);
        } else if chunk.records.len() > CHUNK_BYTES_MAX {
            let second_half = chunk.split();
            self.chunks.extend(second_half);
        }
        previous
    }

    /// Passes each key that matches `pattern` to `callback` in order from `start`, until that returns
    /// false or `key_count_max` keys have been examined. Returns the key at which to continue.
    pub fn scan(
        &self,
        pattern: &KeyPattern<'_>,
        start: &[u8],
        key_count_max: usize,
        mut callback: impl FnMut(&[u8], RetainedEntry) -> bool,
    ) -> Option<Vec<u8>> {
        let mut remaining = self.iter_from(start).peekable();
        for _ in 0..key_count_max {
            let (key, entry) = remaining.next()?;
            match pattern.get_step(key) {
                SearchStep::Match if !callback(key, entry) => break,
                SearchStep::Match | SearchStep::Next => {}
                SearchStep::SkipTo(target) => {
                    let mut skip = |_| remaining.next_if(|(key, _)| *key < &target[..]).is_some();
                    if (0..SKIPPED_KEYS_MAX).all(&mut skip) {
                        remaining = self.iter_from(&target).peekable();
                    }
                }
                SearchStep::End => return None,
            }
        }
        remaining.next().map(|(key, _)| key.to_vec())
    }

    /// Appends the records from `start` to the end of its chunk to `out`. Returns the key at which to
    /// continue, which stays valid while the index changes.
    pub fn copy_records(&self, start: &[u8], out: &mut Vec<u8>) -> Option<Box<[u8]>> {
        if let Some((_, chunk)) = self.find_chunk(start) {
            out.extend_from_slice(&chunk.records[chunk.find(start).0.start..]);
        }
        self.chunks
            .range::<[u8], _>((Excluded(start), Unbounded))
            .next()
            .map(|(bound, _)| bound.clone())
    }

    /// Returns about `count_max` of the keys whose deadline is not after `now`, and the earliest
    /// deadline that any other key may have.
    pub fn find_expired(
        &mut self,
        now: Timestamp,
        count_max: usize,
    ) -> (Vec<Box<[u8]>>, Timestamp) {
        let (mut expired, mut next_deadline) = (Vec::new(), Timestamp::NEVER);
        for chunk in self.chunks.values_mut() {
            if chunk.next_deadline <= now && expired.len() < count_max {
                chunk.next_deadline = Timestamp::NEVER;
                for (key, entry) in iter_records(&chunk.records) {
                    match entry.deadline <= now {
                        true => expired.push(key.into()),
                        false => chunk.next_deadline = chunk.next_deadline.min(entry.deadline),
                    }
                }
            }
            next_deadline = next_deadline.min(chunk.next_deadline);
        }
        (expired, next_deadline)
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    fn find_chunk(&self, key: &[u8]) -> Option<(&[u8], &Chunk)> {
        let mut candidates = self.chunks.range::<[u8], _>((Unbounded, Included(key)));
        candidates.next_back().map(|(bound, chunk)| (&bound[..], chunk))
    }

    fn iter_from<'a>(
        &'a self,
        start: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], RetainedEntry)> + use<'a> {
        let first =
            self.find_chunk(start).map(|(_, chunk)| &chunk.records[chunk.find(start).0.start..]);
        let later = self.chunks.range::<[u8], _>((Excluded(start), Unbounded));
        first.into_iter().chain(later.map(|(_, chunk)| &chunk.records[..])).flat_map(iter_records)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Some words sort before the dot, some after it, and some are prefixes of others.
    const WORDS: [&str; 7] = ["", "a", "a-", "a/", "ab", "$", "!"];

    fn build_entry(number: u64) -> RetainedEntry {
        let deadline = if number.is_multiple_of(3) { Timestamp(number) } else { Timestamp::NEVER };
        RetainedEntry { blob: BlobId { position: number, len: 1 }, deadline }
    }

    /// Scans a few keys at a time.
    fn list_matching(
        index: &RetainedIndex,
        pattern: &KeyPattern<'_>,
    ) -> Vec<(String, RetainedEntry)> {
        let (mut matched, mut next_key) = (Vec::new(), Some(Vec::new()));
        while let Some(start) = next_key {
            next_key = index.scan(pattern, &start, 7, |key, entry| {
                matched.push((String::from_utf8(key.into()).unwrap(), entry));
                matched.len() % 5 != 0
            });
        }
        matched
    }

    #[test]
    fn random_changes_and_expiry_match_a_map() {
        let (mut rng, mut index, mut expected) =
            (fastrand::Rng::with_seed(1), RetainedIndex::default(), BTreeMap::new());
        for number in 0..20_000 {
            let key =
                format!("{:0width$}", rng.u32(..2000), width = [4, 4, 4, 3000][rng.usize(..4)]);
            let entry = (rng.u64(..20_000) > number).then(|| build_entry(number));
            let previous = match entry {
                Some(entry) => expected.insert(key.clone(), entry),
                None => expected.remove(&key),
            };
            assert_eq!(
                (index.set(key.as_bytes(), entry), index.get(key.as_bytes())),
                (previous, entry)
            );
        }
        let (expired, next_deadline) = index.find_expired(Timestamp(15_000), usize::MAX);
        expired.iter().for_each(|key| _ = index.set(key, None));
        expected.retain(|_, entry| entry.deadline > Timestamp(15_000));
        assert!(expected.values().all(|entry| entry.deadline >= next_deadline));

        let (mut copied, mut next_key) = (Vec::new(), Some(Box::default()));
        while let Some(start) = next_key {
            next_key = index.copy_records(&start, &mut copied);
        }
        assert_eq!(copied.len(), index.record_bytes);
        let all = KeyPattern { is_open_ended: true, ..KeyPattern::default() };
        assert_eq!(list_matching(&index, &all), Vec::from_iter(expected));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn skipping_misses_no_match(
            keys in prop::collection::vec(prop::collection::vec(prop::sample::select(&WORDS[..]), 1..4), 0..200),
            words in prop::collection::vec(prop::option::of(prop::sample::select(&WORDS[..])), 0..4),
            is_open_ended: bool,
            skips_system_keys: bool,
        ) {
            let matches = |key: &&Vec<&str>| {
                (key.len() == words.len() || (is_open_ended && key.len() > words.len()))
                    && key.iter().zip(&words).all(|(word, expected)| expected.is_none_or(|literal| literal == *word))
                    && !(skips_system_keys && key[0].starts_with('$'))
            };
            let mut expected: Vec<_> = keys.iter().filter(matches).map(|key| key.join(".")).collect();
            expected.sort();
            expected.dedup();
            let words = words.iter().map(|word| word.map(str::as_bytes)).collect();
            let mut index = RetainedIndex::default();
            keys.iter().for_each(|key| _ = index.set(key.join(".").as_bytes(), Some(build_entry(1))));
            let matched = list_matching(&index, &KeyPattern { words, is_open_ended, skips_system_keys });
            prop_assert_eq!(Vec::from_iter(matched.into_iter().map(|(key, _)| key)), expected);
        }
    }
}
