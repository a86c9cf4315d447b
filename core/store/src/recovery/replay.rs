//! Rebuilds values and journals from the checkpoint and the log.

use foldhash::HashMap;

use super::{DirectoryListing, Recovered};
use crate::append::ValueChanges;
use crate::disk::{Disk, FileHandle};
use crate::file_index::{FileEntry, FileIndex, FileName};
use crate::position::{get_next_segment_start, get_range_start};
use crate::record::{self, GROUP_HEADER_BYTES, Record};
use crate::{Corruption, Result, checkpoint, read};

/// The position at which appending resumes.
#[derive(Clone, Copy, Default)]
pub(super) struct LogEnd {
    /// The first position of the last segment.
    pub segment_start: u64,
    pub position: u64,
}

/// Which records of the log and the packs are verified.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum VerifyScope {
    /// The records from the replay start on. An earlier blob is verified when it is read.
    #[default]
    Replayed,
    All,
}

/// The location of a group, including its header.
#[derive(Clone, Copy)]
pub(super) struct GroupLocation {
    /// The first position of its segment.
    pub segment_start: u64,
    pub offset: u64,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct Replay {
    pub recovered: Recovered,
    pub file_index: FileIndex,
    /// The value changes that the checkpoint lacks.
    pub value_changes: ValueChanges,
    /// `None` if the checkpoint's last record is lost.
    pub salt: Option<u64>,
    /// The position up to which the checkpoint recorded the log as synced.
    pub synced_position: u64,
    pub end: LogEnd,
    pub replayed_bytes: u64,
    /// The size of the replayed journal records and values.
    pub replayed_state_bytes: u64,
    pub checkpoint_bytes: u64,
    /// Segments that were created just before a crash prevented sealing the previous one.
    pub unused_segments: Vec<String>,
    /// The last valid group, unless the checkpoint recorded it as synced.
    pub last_group: Option<GroupLocation>,
    verify_scope: VerifyScope,
    /// For each journal, the position up to which its snapshot is complete.
    snapshot_positions: HashMap<u64, u64>,
    buffer: Vec<u8>,
}

/// The length and state of a segment after reading it.
struct ScannedSegment {
    len: u64,
    is_sealed: bool,
}

impl Replay {
    /// Reads the checkpoint, and replays the log after it.
    pub fn run(
        disk: &dyn Disk,
        listing: &DirectoryListing,
        verify_scope: VerifyScope,
    ) -> Result<Self> {
        let mut replay = Self { verify_scope, ..Self::default() };
        replay.recovered.stopped_cleanly = listing.contains(checkpoint::CLEAN_STOP_FILE);
        listing.files.iter().for_each(|file| replay.file_index.insert(file.clone()));
        let name = replay.choose_checkpoint(disk, listing)?;
        replay.read_checkpoint(disk, listing, name)?;

        let start = replay.file_index.replay_start;
        let is_replayed = |file: &&FileEntry| {
            matches!(file.name, FileName::Segment { .. }) && file.positions().end > start
        };
        let (replayed, older): (Vec<_>, Vec<_>) = listing.files.iter().partition(is_replayed);
        if verify_scope == VerifyScope::All {
            older.into_iter().rev().try_for_each(|file| replay.verify_file(disk, file.name))?;
        }
        replay.read_log(disk, &replayed)?;
        // A repair must not assign positions that an older file covers.
        let min_position = listing
            .files
            .iter()
            .filter(|file| !is_replayed(file))
            .map(|file| file.positions().end)
            .max();
        if let Some(min_position) =
            min_position.filter(|&min_position| min_position > replay.end.position)
        {
            replay.end = LogEnd { segment_start: min_position, position: min_position };
        }
        Ok(replay)
    }

    /// Verifies the checkpoint and its mirror, and returns the name of the one with fewer
    /// corruptions.
    fn choose_checkpoint(
        &mut self,
        disk: &dyn Disk,
        listing: &DirectoryListing,
    ) -> Result<Option<&'static str>> {
        let mut candidates = Vec::new();
        for name in [checkpoint::FILE_NAME, checkpoint::MIRROR_NAME] {
            let corruptions = &mut self.recovered.corruptions;
            if !listing.contains(name) {
                corruptions.push(Corruption {
                    file: disk.path().join(name),
                    offset: 0,
                    reason: Corruption::MISSING,
                });
                continue;
            }
            let previous_count = corruptions.len();
            checkpoint::read_records(&FileHandle::open(disk, name)?, |record| {
                corruptions.extend(record.err());
                Ok(())
            })?;
            candidates.push((corruptions.len() - previous_count, name));
        }
        let best = candidates.into_iter().min();
        if let Some((0, _)) = best {
            self.recovered.harmless_count = self.recovered.corruptions.len();
        }
        Ok(best.map(|(_, name)| name))
    }

    fn read_checkpoint(
        &mut self,
        disk: &dyn Disk,
        listing: &DirectoryListing,
        name: Option<&str>,
    ) -> Result<()> {
        let Some(name) = name else { return Ok(()) };
        self.checkpoint_bytes = listing.get_file_len(name).unwrap_or(0);
        let build_corruption = |name: &str, offset, reason| Corruption {
            file: disk.path().join(name),
            offset,
            reason,
        };
        checkpoint::read_records(&FileHandle::open(disk, name)?, |record| {
            match record {
                Ok(Record::Put { key, value }) => {
                    drop(self.recovered.values.insert(key.into(), value.into()))
                }
                Ok(Record::Snapshot { id, taken_at, bytes }) => {
                    self.snapshot_positions.insert(id, taken_at);
                    self.recovered.journals.entry(id).or_default().extend_from_slice(bytes);
                }
                Ok(Record::File { name, len }) => {
                    // A pack may have been rewritten since; a segment never is.
                    let name = String::from_utf8_lossy(name);
                    let is_segment =
                        matches!(FileName::parse(&name), Some(FileName::Segment { .. }));
                    if let Some(actual_len) = listing
                        .get_file_len(&name)
                        .filter(|&actual_len| is_segment && actual_len < len)
                    {
                        self.recovered.corruptions.push(build_corruption(
                            &name,
                            actual_len,
                            Corruption::TRUNCATED,
                        ));
                    }
                }
                Ok(Record::Checkpoint { salt, start, synced }) => {
                    (self.salt, self.file_index.replay_start, self.synced_position) =
                        (Some(salt), start, synced);
                }
                Ok(_) | Err(_) => {}
            }
            Ok(())
        })
    }

    fn verify_file(&mut self, disk: &dyn Disk, name: FileName) -> Result<()> {
        let file = FileHandle::open(disk, &name.to_string())?;
        if let FileName::Segment { start } = name {
            return self.read_segment(&file, start, false).map(drop);
        }
        let mut expected_offset = 0;
        let mut check_offset = |offset, len| {
            if offset != expected_offset {
                self.recovered
                    .corruptions
                    .push(file.build_corruption(expected_offset, Corruption::CHECKSUM));
            }
            expected_offset = offset + len;
        };
        read::scan_pack(&file, |offset, _, len| check_offset(offset, len))?;
        check_offset(file.size()?, 0);
        Ok(())
    }

    fn read_log(&mut self, disk: &dyn Disk, segments: &[&FileEntry]) -> Result<()> {
        let start = self.file_index.replay_start;
        let first = segments.first().map(|file| file.name.start()).filter(|&first| first <= start);
        let mut expected_start = Some(first.unwrap_or(get_range_start(start)));
        for (index, segment) in segments.iter().enumerate() {
            let start = segment.name.start();
            if expected_start.is_none() && segment.len == Some(0) {
                self.unused_segments.push(segment.name.to_string());
                self.file_index.remove(segment.name);
                continue;
            }
            if let Some(start) = expected_start.filter(|&expected_start| expected_start != start) {
                self.recovered
                    .corruptions
                    .push(FileName::Segment { start }.to_missing_corruption(disk));
            }
            let file = FileHandle::open(disk, &segment.name.to_string())?;
            // Data that a killed process left unsynced is about to become visible to clients.
            file.sync()?;
            let may_be_torn = segments[index + 1..].iter().all(|later| later.len == Some(0));
            let ScannedSegment { len, is_sealed } = self.read_segment(&file, start, may_be_torn)?;
            self.end = LogEnd { segment_start: start, position: start + len };
            expected_start = is_sealed.then(|| get_next_segment_start(start + len));
            if !is_sealed && (!may_be_torn || start + len < self.synced_position) {
                self.record_corruption(file.build_corruption(len, Corruption::TRUNCATED));
            }
        }
        if let Some(start) = expected_start {
            self.recovered
                .corruptions
                .push(FileName::Segment { start }.to_missing_corruption(disk));
            self.end = LogEnd { segment_start: start, position: start };
        }
        Ok(())
    }

    /// Records `corruption`, unless its file already has one, of which it would be a consequence.
    fn record_corruption(&mut self, corruption: Corruption) {
        if self.recovered.corruptions.iter().all(|recorded| recorded.file != corruption.file) {
            self.recovered.corruptions.push(corruption);
        }
    }

    fn read_segment(
        &mut self,
        file: &FileHandle,
        start: u64,
        may_be_torn: bool,
    ) -> Result<ScannedSegment> {
        let size = file.size()?;
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut scanned = ScannedSegment { len: 0, is_sealed: false };
        let first_verified = match self.verify_scope {
            VerifyScope::Replayed => self.file_index.replay_start,
            VerifyScope::All => 0,
        };
        while scanned.len < size {
            let (offset, position) = (scanned.len, start + scanned.len);
            if let Some(ParsedGroup { len, verified_records, seals_segment }) =
                read_group(file, offset, position, size, first_verified, &mut buffer)?
            {
                scanned = ScannedSegment { len: offset + len as u64, is_sealed: seals_segment };
                let records_offset = scanned.len - verified_records.len() as u64;
                self.apply_records(file, verified_records, start, records_offset);
                self.last_group = (position >= self.synced_position).then_some(GroupLocation {
                    segment_start: start,
                    offset,
                    len,
                });
                continue;
            }
            // A group is synced before the next is written, so a later group proves that this one
            // was not torn.
            let remaining = file.read(offset, (size - offset) as usize, &mut buffer)?;
            let next_group = (1..remaining.len()).find(|&relative_offset| {
                self.is_group_header(
                    &remaining[relative_offset..],
                    position + relative_offset as u64,
                )
            });
            if next_group.is_none() && may_be_torn && position >= self.synced_position {
                break;
            }
            // The checkpoint replaces all of a group that ends before the replay start.
            if let Some(len) = next_group.filter(|&len| position + len as u64 <= first_verified) {
                scanned.len += len as u64;
                continue;
            }
            let corrupt_bytes = &remaining[..next_group.unwrap_or(remaining.len())];
            self.apply_records(file, corrupt_bytes, start, offset);
            self.record_corruption(
                file.build_corruption(offset + corrupt_bytes.len() as u64, Corruption::TRUNCATED),
            );
            scanned = ScannedSegment { len: offset + corrupt_bytes.len() as u64, is_sealed: false };
        }
        self.buffer = buffer;
        Ok(scanned)
    }

    fn is_group_header(&self, bytes: &[u8], position: u64) -> bool {
        record::get_declared_len(bytes) == Some(GROUP_HEADER_BYTES)
            && matches!(
                Record::read(bytes, position),
                Some((Record::Group { salt, .. }, _)) if self.salt.is_none_or(|store_salt| store_salt == salt)
            )
    }

    /// Applies the `records` at `offset` in the segment that begins at `start`.
    fn apply_records(&mut self, file: &FileHandle, records: &[u8], start: u64, offset: u64) {
        for (relative_offset, record) in record::scan_records(records, start + offset) {
            let offset = offset + relative_offset as u64;
            match record {
                Some(record) if start + offset >= self.file_index.replay_start => {
                    self.apply(record, start + offset)
                }
                Some(_) => {}
                None => self
                    .recovered
                    .corruptions
                    .push(file.build_corruption(offset, Corruption::CHECKSUM)),
            }
        }
        let end = start + offset + records.len() as u64;
        self.replayed_bytes += end.saturating_sub(self.file_index.replay_start.max(start + offset));
    }

    fn apply(&mut self, record: Record<'_>, position: u64) {
        let is_after_snapshot =
            |id| self.snapshot_positions.get(&id).is_none_or(|&taken_at| position >= taken_at);
        match record {
            Record::Journal { id, bytes } if is_after_snapshot(id) => {
                self.replayed_state_bytes += (record::HEADER_BYTES + bytes.len()) as u64;
                self.recovered.journals.entry(id).or_default().extend_from_slice(bytes);
            }
            Record::Restart { id } if is_after_snapshot(id) => {
                drop(self.recovered.journals.remove(&id))
            }
            Record::Put { key, value } => {
                self.replayed_state_bytes +=
                    (record::HEADER_BYTES + key.len() + value.len()) as u64;
                self.recovered.values.insert(key.into(), value.into());
                self.value_changes.insert(key.into(), Some(value.into()));
            }
            Record::Delete { key } => {
                self.recovered.values.remove(key);
                self.value_changes.insert(key.into(), None);
            }
            _ => {}
        }
    }
}

struct ParsedGroup<'a> {
    /// Includes the header.
    len: usize,
    /// The records from the position `first_verified` to the group's end.
    verified_records: &'a [u8],
    seals_segment: bool,
}

/// Reads the group at `offset`. Returns `None` if its header is invalid, or any of its records from
/// the position `first_verified` on, which must be a record boundary.
fn read_group<'a>(
    file: &FileHandle,
    offset: u64,
    position: u64,
    file_size: u64,
    first_verified: u64,
    buffer: &'a mut Vec<u8>,
) -> Result<Option<ParsedGroup<'a>>> {
    let Some(available_bytes) = (file_size - offset).checked_sub(GROUP_HEADER_BYTES as u64) else {
        return Ok(None);
    };
    let header = Record::read(file.read(offset, GROUP_HEADER_BYTES, buffer)?, position);
    let Some((Record::Group { len, seals_segment, .. }, _)) = header else { return Ok(None) };
    if len > available_bytes {
        return Ok(None);
    }
    let len = GROUP_HEADER_BYTES as u64 + len;
    let skipped = first_verified.saturating_sub(position).clamp(GROUP_HEADER_BYTES as u64, len);
    let records = file.read(offset + skipped, (len - skipped) as usize, buffer)?;
    let is_valid = record::get_valid_len(records, position + skipped) == records.len();
    Ok(is_valid.then_some(ParsedGroup {
        len: len as usize,
        verified_records: records,
        seals_segment,
    }))
}
