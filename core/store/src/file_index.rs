//! Maps log positions to files.
//!
//! A *segment* holds a part of the log as it was written. A *pack* replaces one or more adjacent
//! files, and holds only their live blobs, each as `position u64, record`.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::disk::{Disk, FileHandle};
use crate::position::{get_next_segment_start, get_range_start};
use crate::{Corruption, Error, Result};

/// The most files kept open for reading. A backlog is read sequentially, so a few suffice.
const OPEN_FILES_MAX: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileName {
    Segment { start: u64 },
    Pack { start: u64, end: u64 },
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        let parse_position = |hex| u64::from_str_radix(hex, 16).ok();
        let parsed = match name.split_once('.')? {
            (start, "log") => Self::Segment { start: parse_position(start)? },
            (range, "pack") => {
                let (start, end) = range.split_once('-')?;
                Self::Pack { start: parse_position(start)?, end: parse_position(end)? }
            }
            _ => return None,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    pub fn start(self) -> u64 {
        let (Self::Segment { start } | Self::Pack { start, .. }) = self;
        start
    }

    pub fn to_missing_corruption(self, disk: &dyn Disk) -> Corruption {
        Corruption {
            file: disk.path().join(self.to_string()),
            offset: 0,
            reason: Corruption::MISSING,
        }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment { start } => write!(f, "{start:016x}.log"),
            Self::Pack { start, end } => write!(f, "{start:016x}-{end:016x}.pack"),
        }
    }
}

/// A segment or a pack.
#[derive(Clone, Debug)]
pub(crate) struct FileEntry {
    pub name: FileName,
    /// `None` for the segment that is being written.
    pub len: Option<u64>,
    pub live_count: Option<LiveByteCount>,
    pub read_failure: Option<ReadFailure>,
    /// For a pack, a sparse index of `(position, offset)`, built on the first read.
    pub index: Arc<OnceLock<Vec<(u64, u64)>>>,
}

/// An exact count of a file's live bytes, and the sum over all owners at the time of the count.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LiveByteCount {
    pub live_bytes: u64,
    pub summed_bytes: u64,
}

/// Compaction could not read a file's live blobs, or a page that lists some of them.
#[derive(Clone, Debug)]
pub(crate) struct ReadFailure {
    pub error: String,
    /// The sum over all owners for the file at the time of the failure. Compaction skips the file
    /// until the sum changes.
    pub summed_bytes: u64,
}

impl FileEntry {
    pub fn new(name: FileName, len: Option<u64>) -> Self {
        Self { name, len, live_count: None, read_failure: None, index: Arc::default() }
    }

    pub fn positions(&self) -> Range<u64> {
        match (self.name, self.len) {
            (FileName::Pack { start, end }, _) => start..end,
            (FileName::Segment { start }, Some(len)) => {
                start..get_next_segment_start(start + len.max(1))
            }
            (FileName::Segment { start }, None) => start..u64::MAX,
        }
    }
}

#[derive(Default)]
pub(crate) struct FileIndex {
    /// Keyed by first position.
    pub files: BTreeMap<u64, FileEntry>,
    /// The position at which replay after the last checkpoint starts.
    pub replay_start: u64,
    open_files: VecDeque<(FileName, Arc<FileHandle>)>,
}

impl FileIndex {
    pub fn insert(&mut self, entry: FileEntry) {
        self.open_files.retain(|(name, _)| name.start() != entry.name.start());
        self.files.insert(entry.name.start(), entry);
    }

    pub fn remove(&mut self, name: FileName) {
        self.open_files.retain(|(open_name, _)| *open_name != name);
        self.files.remove(&name.start());
    }

    /// Records that the segment from `start` to `end` is complete, and adds the next segment.
    pub fn seal_segment(&mut self, start: u64, end: u64) {
        self.insert(FileEntry::new(FileName::Segment { start }, Some(end - start)));
        self.insert(FileEntry::new(FileName::Segment { start: get_next_segment_start(end) }, None));
    }

    pub fn find(&self, position: u64) -> Option<&FileEntry> {
        let (_, entry) = self.files.range(..=position).next_back()?;
        entry.positions().contains(&position).then_some(entry)
    }

    /// Yields the files that replay does not read, oldest first.
    pub fn iter_before_replay(&self) -> impl DoubleEndedIterator<Item = &FileEntry> {
        self.files.values().filter(|entry| entry.positions().end <= self.replay_start)
    }

    pub fn open(
        &mut self,
        disk: &dyn Disk,
        position: u64,
        is_sequential_read: bool,
    ) -> Result<(FileEntry, Arc<FileHandle>)> {
        let build_corruption =
            || FileName::Segment { start: get_range_start(position) }.to_missing_corruption(disk);
        let entry = self.find(position).ok_or_else(|| Error::Corrupt(build_corruption()))?.clone();
        if let Some((_, file)) = self.open_files.iter().find(|(name, _)| *name == entry.name) {
            return Ok((entry, file.clone()));
        }
        // A backlog is read once, sequentially, so the page cache is better used for later files.
        if let Some((_, previous)) = self.open_files.get(1).filter(|_| is_sequential_read) {
            previous.drop_cache();
        }
        self.open_files.truncate(OPEN_FILES_MAX - 1);
        let file = Arc::new(FileHandle::open(disk, &entry.name.to_string())?);
        self.open_files.push_front((entry.name, file.clone()));
        Ok((entry, file))
    }
}
