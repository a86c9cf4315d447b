//! Opens a data directory: reads the last checkpoint, and replays the log after it.
//!
//! Reading modifies nothing, and records and skips corrupt data. The caller chooses the response:
//! [`Store::open`] fails, [`Store::inspect`] reports, and [`Store::repair`] continues.

mod directory_listing;
mod replay;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, RecursiveRwLock};

use directory_listing::DirectoryListing;
pub use directory_listing::FORMAT_VERSION;
use replay::{GroupLocation, LogEnd, Replay, VerifyScope};

use crate::append::WriteBuffer;
use crate::commit::Writer;
use crate::disk::{self, Disk, FileHandle, ReservingDisk};
use crate::file_index::{FileEntry, FileName};
use crate::position::get_next_segment_start;
use crate::{
    Corruption, Error, Options, Result, SpaceUsage, Store, SyncPosition, checkpoint, record,
};

/// The contents of a store when it was opened.
#[derive(Debug, Default)]
pub struct Recovered {
    /// Every value, by key.
    pub values: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Every journal, by id: its snapshot, followed by everything appended since.
    pub journals: HashMap<u64, Vec<u8>>,
    /// Whether the last run ended with [`Store::mark_clean_stop`].
    pub stopped_cleanly: bool,
    /// The corrupt data that was skipped. Always empty from [`Store::open`].
    pub corruptions: Vec<Corruption>,
    /// How many leading `corruptions` lost no data, because an intact copy exists.
    pub harmless_count: usize,
    /// The keys that were deleted since the last checkpoint.
    pub deleted_keys: Vec<Box<[u8]>>,
}

impl Store {
    /// Opens the store on `disk`, creating it if there is none. A torn tail is truncated; any other
    /// corruption in the checkpoint or in the log after it is an error.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<(Self, Recovered)> {
        let disk = ReservingDisk::new(disk);
        let listing = DirectoryListing::open_or_create(&disk)?;
        let mut replay = Replay::run(&disk, &listing, VerifyScope::Replayed)?;
        if !replay.recovered.corruptions.is_empty() {
            return Err(Error::Corrupt(replay.recovered.corruptions.swap_remove(0)));
        }
        let file = truncate_torn_tail(&disk, &listing, &replay)?;
        Ok(Self::from_replay(disk, options, replay, Some(file)))
    }

    /// Opens the store for reading only, verifying every file.
    pub fn inspect(disk: Arc<dyn Disk>, options: Options) -> Result<(Self, Recovered)> {
        let disk = ReservingDisk::new(disk);
        let replay = Replay::run(&disk, &DirectoryListing::open(&disk)?, VerifyScope::All)?;
        Ok(Self::from_replay(disk, options, replay, None))
    }

    /// Opens the store despite any corruption, and begins a new segment. The store stays corrupt
    /// until a checkpoint is written and the corrupt files are
    /// [quarantined](Store::quarantine_files).
    pub fn repair(disk: Arc<dyn Disk>, options: Options) -> Result<(Self, Recovered)> {
        let disk = ReservingDisk::new(disk);
        let listing = DirectoryListing::open(&disk)?;
        let mut replay = Replay::run(&disk, &listing, VerifyScope::All)?;
        truncate_torn_tail(&disk, &listing, &replay)?;
        let LogEnd { segment_start: segment, position } = replay.end;
        let start = get_next_segment_start(position.max(replay.synced_position).max(segment + 1));
        let file = FileHandle::create(&disk, &FileName::Segment { start }.to_string())?;
        replay
            .file_index
            .insert(FileEntry::new(FileName::Segment { start: segment }, Some(position - segment)));
        replay.end = LogEnd { segment_start: start, position: start };

        // The next checkpoint takes its values from memory, not from a file that may be corrupt.
        let values = replay.recovered.values.iter();
        replay
            .value_changes
            .extend(values.map(|(key, value)| (key[..].into(), Some(value[..].into()))));
        for name in [checkpoint::FILE_NAME, checkpoint::MIRROR_NAME] {
            if listing.contains(name)
                && replay
                    .recovered
                    .corruptions
                    .iter()
                    .any(|corruption| corruption.file.ends_with(name))
            {
                disk::back_up_corrupt_file(&disk, name)?;
            }
        }
        let (store, recovered) = Self::from_replay(disk, options, replay, Some(file));
        store.unsaved_values.lock().is_complete = true;
        Ok((store, recovered))
    }

    /// Returns the files that `usage` refers to and that do not exist.
    pub fn find_missing_files(&self, usage: &SpaceUsage) -> Vec<Corruption> {
        let file_index = self.file_index.lock();
        let missing =
            usage.iter_range_starts().filter(|&range_start| file_index.find(range_start).is_none());
        missing
            .map(|start| FileName::Segment { start }.to_missing_corruption(self.disk()))
            .collect()
    }

    fn from_replay(
        disk: ReservingDisk,
        options: Options,
        replay: Replay,
        file: Option<FileHandle>,
    ) -> (Self, Recovered) {
        let Replay {
            mut recovered,
            mut file_index,
            value_changes: changes,
            salt,
            end,
            replayed_bytes,
            replayed_state_bytes,
            checkpoint_bytes,
            ..
        } = replay;
        let deleted = changes.iter().filter(|(_, value)| value.is_none());
        recovered.deleted_keys = deleted.map(|(key, _)| key.clone()).collect();
        file_index.insert(FileEntry::new(FileName::Segment { start: end.segment_start }, None));
        let mut write_buffer = WriteBuffer::default();
        (write_buffer.position, write_buffer.appended_position) =
            (end.position, SyncPosition(end.position));
        (write_buffer.value_changes, write_buffer.bytes_since_checkpoint) =
            (changes, replayed_bytes);
        write_buffer.state_bytes_since_checkpoint = replayed_state_bytes;
        write_buffer.checkpoint_bytes = checkpoint_bytes;
        let store = Self {
            disk,
            options,
            salt: salt.unwrap_or_else(|| fastrand::u64(..)),
            write_buffer: Mutex::new(write_buffer),
            writer_signal: Condvar::new(),
            synced_position: end.position.into(),
            has_backpressure: false.into(),
            is_space_low: false.into(),
            group_boundary: RecursiveRwLock::new(()),
            commit_priority: Mutex::new(()),
            writer: Mutex::new(file.map(|file| Writer::new(file, end.segment_start))),
            file_index: Mutex::new(file_index),
            unsaved_values: Mutex::default(),
            sync_times: Mutex::default(),
        };
        (store, recovered)
    }
}

/// Writes a group again, and syncs it. After a failed sync, Linux keeps the data in the page cache
/// and marks it as clean: recovery reads it, but no later sync would write it to the disk. A failed
/// sync ends all writing, so only the last group can be in that state.
fn rewrite_group(disk: &dyn Disk, group: GroupLocation) -> Result<()> {
    let GroupLocation { segment_start: segment, offset, len } = group;
    let file = FileHandle::open(disk, &FileName::Segment { start: segment }.to_string())?;
    let mut buffer = Vec::new();
    let bytes = file.read(offset, len, &mut buffer)?;
    // The pages may have been evicted since the replay.
    if record::get_valid_len(bytes, segment + offset) != len {
        return Err(Error::Corrupt(file.build_corruption(offset, Corruption::CHECKSUM)));
    }
    file.write(offset, bytes)?;
    file.sync()
}

/// Removes the incomplete data that a crash left, and opens the last segment for writing.
fn truncate_torn_tail(
    disk: &dyn Disk,
    listing: &DirectoryListing,
    replay: &Replay,
) -> Result<FileHandle> {
    replay.last_group.into_iter().try_for_each(|group| rewrite_group(disk, group))?;
    let name = FileName::Segment { start: replay.end.segment_start }.to_string();
    let file = if listing.contains(&name) {
        FileHandle::open(disk, &name)
    } else {
        FileHandle::create(disk, &name)
    }?;
    file.truncate(replay.end.position - replay.end.segment_start)?;
    file.sync()?;
    // A pack must be durable before the files that it replaces are removed.
    disk::sync_directory(disk)?;
    let mut obsolete_files = listing.obsolete_files.iter().chain(&replay.unused_segments);
    obsolete_files.try_for_each(|name| disk::remove_file(disk, name))?;
    disk::sync_directory(disk)?;
    Ok(file)
}
