//! Garbage collection: files without live blobs are deleted, and sparse files are rewritten as
//! packs.
//!
//! There are no per-message reference counts. A file before the replay start is needed only for the
//! blobs that the last checkpoint's snapshots refer to.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashSet;

use crate::disk::{self, AtomicFileWriter};
use crate::file_index::{FileEntry, FileName, LiveByteCount, ReadFailure};
use crate::{BlobId, RangeUsage, Result, SpaceUsage, Store, read};

/// A file is not rewritten while this percentage of it is live, which bounds disk usage to less
/// than twice the live data.
const DENSE_PERCENT: u64 = 60;

/// The most packs that one collection writes before it lets the next checkpoint begin.
const PACKS_PER_COLLECTION_MAX: usize = 8;

/// While space is low, a pack may use this percentage of the writable space. The rest is for the log.
const PACK_SPACE_PERCENT: u64 = 75;

/// The live blobs in the files that are being examined.
pub struct LiveSet {
    positions: Range<u64>,
    blobs: HashSet<BlobId>,
}

impl LiveSet {
    /// The positions of the files that are being examined.
    pub fn positions(&self) -> Range<u64> {
        self.positions.clone()
    }

    /// Whether any blob counted in `range_usage` may be in the files that are being examined.
    pub fn overlaps(&self, range_usage: &RangeUsage) -> bool {
        range_usage.0.iter().any(|(range_start, _)| self.positions.contains(range_start))
    }

    /// Records that `blob` is in use.
    pub fn mark(&mut self, blob: BlobId) {
        if self.positions.contains(&blob.position) {
            self.blobs.insert(blob);
        }
    }
}

/// A complete file, with bounds on its live bytes.
struct FileEstimate {
    entry: FileEntry,
    len: u64,
    min_live_bytes: u64,
    summed_bytes: u64,
}

impl FileEstimate {
    fn new(entry: &FileEntry, usage: &SpaceUsage) -> Self {
        let bounds = usage.get_bounds(entry.positions());
        // Since the last exact count, the live bytes have decreased by at most as much as the sum
        // over all owners.
        let min_since_count = entry.live_count.map_or(0, |live_count| {
            live_count
                .live_bytes
                .saturating_sub(live_count.summed_bytes.saturating_sub(bounds.max_bytes))
        });
        let len = entry.len.unwrap_or(0);
        let min_live_bytes = bounds.min_bytes.max(min_since_count).min(len);
        Self { entry: entry.clone(), len, min_live_bytes, summed_bytes: bounds.max_bytes }
    }

    fn is_sparse(&self) -> bool {
        is_sparse(self.min_live_bytes, self.len) && !self.is_unreadable()
    }

    fn is_unreadable(&self) -> bool {
        self.entry
            .read_failure
            .as_ref()
            .is_some_and(|failure| failure.summed_bytes == self.summed_bytes)
    }
}

fn is_sparse(live_bytes: u64, len: u64) -> bool {
    live_bytes * 100 < len * DENSE_PERCENT
}

impl Store {
    /// Frees the blobs that the last checkpoint does not refer to. `usage` and `mark_live` both
    /// describe the blobs in use when its snapshots were taken: `usage` as sums, and `mark_live`
    /// individually, on demand. Returns whether it finished; if not, the next call continues. A
    /// file with unreadable live data is left unchanged, and
    /// [reported](Store::list_compaction_errors).
    pub fn collect_garbage(
        &self,
        usage: &SpaceUsage,
        mut mark_live: impl FnMut(&mut LiveSet) -> Result<()>,
    ) -> Result<bool> {
        // A reader may have obtained a blob's id just before the blob became garbage.
        self.wait_for_gc_guards();
        for dead_file in self.estimate_files(usage).iter().filter(|file| file.summed_bytes == 0) {
            self.remove(dead_file.entry.name)?;
        }
        let is_space_low = self.is_space_low();
        let allowance_bytes = if is_space_low { 0 } else { self.options.garbage_allowance_bytes };
        for _ in 0..PACKS_PER_COLLECTION_MAX {
            let files = self.estimate_files(usage);
            let garbage_bytes: u64 = files
                .iter()
                .filter(|file| file.is_sparse())
                .map(|file| file.len - file.min_live_bytes)
                .sum();
            if garbage_bytes <= allowance_bytes {
                return Ok(true);
            }
            let pack_bytes_max = match is_space_low {
                true => self.get_reserved_space()?.get_writable_bytes() / 100 * PACK_SPACE_PERCENT,
                false => u64::MAX,
            };
            let Some(adjacent_files) = self.select_adjacent_files(&files, pack_bytes_max) else {
                break;
            };
            self.compact_readable_files(adjacent_files, &mut mark_live)?;
        }
        Ok(false)
    }

    /// The distinct errors for which existing files could not be compacted.
    pub fn list_compaction_errors(&self) -> BTreeSet<String> {
        let file_index = self.file_index.lock();
        let failures = file_index.files.values().filter_map(|entry| entry.read_failure.as_ref());
        failures.map(|failure| failure.error.clone()).collect()
    }

    /// Compacts `adjacent_files` together or, if some of their data is unreadable, each readable
    /// file separately.
    fn compact_readable_files(
        &self,
        adjacent_files: &[FileEstimate],
        mark_live: &mut impl FnMut(&mut LiveSet) -> Result<()>,
    ) -> Result<()> {
        match (self.compact(adjacent_files, mark_live), adjacent_files) {
            (Err(error), [file]) if error.is_unreadable_data() => {
                if let Some(entry) = self.file_index.lock().files.get_mut(&file.entry.name.start())
                {
                    let error = error.to_string();
                    entry.read_failure =
                        Some(ReadFailure { error, summed_bytes: file.summed_bytes });
                }
                Ok(())
            }
            (Err(error), _) if error.is_unreadable_data() => adjacent_files
                .chunks(1)
                .try_for_each(|file| self.compact_readable_files(file, mark_live)),
            (result, _) => result,
        }
    }

    fn compact(
        &self,
        adjacent_files: &[FileEstimate],
        mark_live: &mut impl FnMut(&mut LiveSet) -> Result<()>,
    ) -> Result<()> {
        let live = find_live_blobs(adjacent_files, mark_live)?;
        if adjacent_files
            .iter()
            .any(|file| is_sparse(count_live_bytes(file, &live).live_bytes, file.len))
        {
            return self.replace_by_pack(adjacent_files, &live);
        }
        self.record_live_counts(adjacent_files, &live);
        Ok(())
    }

    /// Rewrites each file that matches `is_corrupt` with only its live blobs, and keeps the
    /// original with the suffix `.damaged`.
    pub fn quarantine_files(
        &self,
        is_corrupt: impl Fn(&str) -> bool,
        mut mark_live: impl FnMut(&mut LiveSet) -> Result<()>,
    ) -> Result<()> {
        for file in self.estimate_files(&SpaceUsage::default()).chunks(1) {
            let name = file[0].entry.name.to_string();
            if is_corrupt(&name) {
                disk::back_up_corrupt_file(self.disk(), &name)?;
                let live = find_live_blobs(file, &mut mark_live)?;
                self.replace_by_pack(file, &live)?;
            }
        }
        Ok(())
    }

    fn estimate_files(&self, usage: &SpaceUsage) -> Vec<FileEstimate> {
        self.file_index
            .lock()
            .iter_before_replay()
            .map(|entry| FileEstimate::new(entry, usage))
            .collect()
    }

    /// Selects the first sparse file, and as many adjacent sparse or small files as fit in one
    /// pack. Including small files prevents a stalled queue from accumulating many of them. Returns
    /// `None` if every sparse file has more than `pack_bytes_max` of live data.
    fn select_adjacent_files<'a>(
        &self,
        files: &'a [FileEstimate],
        pack_bytes_max: u64,
    ) -> Option<&'a [FileEstimate]> {
        let is_small = |file: &FileEstimate| {
            file.len < self.options.segment_bytes / 8 && !file.is_unreadable()
        };
        let sparse_index = files
            .iter()
            .position(|file| file.is_sparse() && file.min_live_bytes <= pack_bytes_max)?;
        let includes_previous = files[..sparse_index].last().is_some_and(|previous| {
            is_small(previous)
                && previous.len + files[sparse_index].min_live_bytes <= pack_bytes_max
        });
        let start = sparse_index - usize::from(includes_previous);
        let mut live_bytes = 0;
        let fits = |file: &&FileEstimate| {
            live_bytes += file.summed_bytes.min(file.len);
            (file.is_sparse() || is_small(file))
                && live_bytes <= self.options.segment_bytes.min(pack_bytes_max)
        };
        let end = start + files[start..].iter().take_while(fits).count();
        Some(&files[start..end.max(sparse_index + 1)])
    }

    fn record_live_counts(&self, adjacent_files: &[FileEstimate], live: &[BlobId]) {
        let mut file_index = self.file_index.lock();
        for file in adjacent_files {
            if let Some(entry) = file_index.files.get_mut(&file.entry.name.start()) {
                entry.live_count = Some(count_live_bytes(file, live));
            }
        }
    }

    fn replace_by_pack(&self, adjacent_files: &[FileEstimate], live: &[BlobId]) -> Result<()> {
        let Range { start, end } = get_positions(adjacent_files);
        let name = FileName::Pack { start, end };
        let mut writer = AtomicFileWriter::new(self.disk(), &name.to_string())?;
        let mut positions = live.iter().map(|blob| blob.position);
        self.read_blobs(live, |bytes| {
            read::encode_packed_blob(
                positions.next().unwrap_or_default(),
                bytes,
                &mut writer.buffer,
            );
            writer.flush_if_full()
        })?;
        let mut pack = FileEntry::new(name, Some(writer.len()));
        let summed_bytes = adjacent_files.iter().map(|file| file.summed_bytes).sum();
        pack.live_count = Some(LiveByteCount { live_bytes: writer.len(), summed_bytes });

        // A pack may have the name of the pack that it replaces, so no reader may open that file
        // meanwhile.
        writer.sync()?;
        let mut file_index = self.file_index.lock();
        writer.rename()?;
        adjacent_files.iter().for_each(|file| file_index.remove(file.entry.name));
        file_index.insert(pack);
        drop(file_index);
        disk::sync_directory(self.disk())?;
        let mut replaced =
            adjacent_files.iter().map(|file| file.entry.name).filter(|old| *old != name);
        replaced.try_for_each(|old| disk::remove_file(self.disk(), &old.to_string()))
    }

    fn remove(&self, name: FileName) -> Result<()> {
        self.file_index.lock().remove(name);
        disk::remove_file(self.disk(), &name.to_string())
    }
}

fn get_positions(adjacent_files: &[FileEstimate]) -> Range<u64> {
    adjacent_files[0].entry.positions().start
        ..adjacent_files[adjacent_files.len() - 1].entry.positions().end
}

/// Returns the live blobs in `adjacent_files`, sorted by position.
fn find_live_blobs(
    adjacent_files: &[FileEstimate],
    mark_live: &mut impl FnMut(&mut LiveSet) -> Result<()>,
) -> Result<Vec<BlobId>> {
    let mut live_set =
        LiveSet { positions: get_positions(adjacent_files), blobs: HashSet::default() };
    mark_live(&mut live_set)?;
    let mut live = Vec::from_iter(live_set.blobs);
    live.sort_unstable();
    Ok(live)
}

fn count_live_bytes(file: &FileEstimate, live: &[BlobId]) -> LiveByteCount {
    let positions = file.entry.positions();
    let file_blobs = live.iter().filter(|blob| positions.contains(&blob.position));
    LiveByteCount {
        live_bytes: file_blobs.map(|blob| blob.record_len() as u64).sum(),
        summed_bytes: file.summed_bytes,
    }
}
