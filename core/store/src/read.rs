//! Reads blobs, with one system call for blobs that are close together.

use crate::disk::FileHandle;
use crate::file_index::{FileEntry, FileName};
use crate::record::{self, HEADER_BYTES, Record};
use crate::{BlobId, Corruption, Error, Result, Store, SyncPosition};

/// Reading across a gap of this size costs about as much as another system call.
const GAP_BYTES_MAX: u64 = 8 << 10;

/// The most bytes that one system call reads, unless a single blob is larger.
const READ_BYTES_MAX: u64 = 512 << 10;

/// The distance between the blobs in a pack's index, which is how many bytes are read to find one
/// blob.
const INDEX_STRIDE_BYTES: u64 = 16 << 10;

/// Nearly contiguous blobs that total this many bytes are assumed to be part of a backlog that is
/// read sequentially.
const SEQUENTIAL_BYTES_MIN: u64 = 64 << 10;

const POSITION_BYTES: usize = 8;

/// An upper bound on valid positions. Adding a blob's length to it cannot overflow.
const POSITION_MAX: u64 = 1 << 62;

impl Store {
    /// Whether `blob` can be read without a commit first.
    pub fn is_on_disk(&self, blob: BlobId) -> bool {
        self.is_synced(SyncPosition(blob.end()))
    }

    /// Passes each of `blobs` to `callback`, in order. Blocks on disk I/O.
    ///
    /// Create a [`GcGuard`](crate::GcGuard) before obtaining the ids, unless this thread is the one
    /// that collects garbage.
    pub fn read_blobs(
        &self,
        mut blobs: &[BlobId],
        mut callback: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if !blobs.iter().all(|&blob| self.is_on_disk(blob)) {
            if let Some(blob) = blobs.iter().find(|blob| blob.position > POSITION_MAX) {
                let (file, offset) = (self.disk().path().into(), blob.position);
                return Err(Error::Corrupt(Corruption {
                    file,
                    offset,
                    reason: "the blob position is out of range",
                }));
            }
            self.commit()?;
        }
        let (mut buffer, is_sequential_read) = (Vec::new(), is_sequential(blobs));
        let mut prefetched_count = 0;
        while let Some(first) = blobs.first() {
            let (entry, file) =
                self.file_index.lock().open(self.disk(), first.position, is_sequential_read)?;
            let reader = FileReader { entry: &entry, file: &file };
            if prefetched_count == 0 && !is_sequential_read && blobs.len() > 1 {
                prefetched_count = reader.prefetch(blobs)?;
            }
            let count = match entry.name {
                FileName::Segment { start } => {
                    reader.read_segment(start, blobs, &mut buffer, &mut callback)
                }
                FileName::Pack { .. } => reader.read_pack(blobs, &mut buffer, &mut callback),
            }?;
            (blobs, prefetched_count) = (&blobs[count..], prefetched_count.saturating_sub(count));
        }
        Ok(())
    }
}

fn is_sequential(blobs: &[BlobId]) -> bool {
    let (Some(first), Some(last)) = (blobs.first(), blobs.last()) else { return false };
    let bytes: u64 = blobs.iter().map(|blob| blob.record_len() as u64).sum();
    bytes >= SEQUENTIAL_BYTES_MIN && bytes * 4 >= last.end().abs_diff(first.position)
}

/// Reads blobs from one file. Each read handles at least the first of `blobs`, and returns how many
/// it handled.
struct FileReader<'a> {
    entry: &'a FileEntry,
    file: &'a FileHandle,
}

impl FileReader<'_> {
    /// Prefetches scattered blobs together, so that their disk reads overlap.
    fn prefetch(&self, blobs: &[BlobId]) -> Result<usize> {
        let positions = self.entry.positions();
        let file_blobs =
            &blobs[..blobs.iter().take_while(|blob| positions.contains(&blob.position)).count()];
        for adjacent_blobs in
            file_blobs.chunk_by(|a, b| (a.end()..=a.end() + GAP_BYTES_MAX).contains(&b.position))
        {
            let (first, last) = (adjacent_blobs[0], adjacent_blobs[adjacent_blobs.len() - 1]);
            let (start, end) = match self.entry.name {
                FileName::Segment { start } => (first.position - start, last.end() - start),
                FileName::Pack { .. } => (self.find_block(first)?.0, self.find_block(last)?.1),
            };
            self.file.prefetch(start, end - start);
        }
        Ok(file_blobs.len())
    }

    /// Returns the start and end offsets of the pack's block that contains `blob`.
    fn find_block(&self, blob: BlobId) -> Result<(u64, u64)> {
        let index = self.get_index()?;
        let next = index.partition_point(|&(position, _)| position <= blob.position);
        let start = next.checked_sub(1).map_or(0, |block| index[block].1);
        Ok((start, index.get(next).map_or(self.entry.len.unwrap_or(0), |&(_, offset)| offset)))
    }

    fn read_segment(
        &self,
        start: u64,
        blobs: &[BlobId],
        buffer: &mut Vec<u8>,
        callback: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<usize> {
        let first = blobs[0].position;
        let limit = self.entry.positions().end.min(first + READ_BYTES_MAX);
        let is_near = |[a, b]: &&[BlobId; 2]| {
            (a.end()..=a.end() + GAP_BYTES_MAX).contains(&b.position) && b.end() <= limit
        };
        let adjacent_blobs = &blobs[..1 + blobs.array_windows().take_while(is_near).count()];
        let bytes = self.file.read(
            first - start,
            (adjacent_blobs[adjacent_blobs.len() - 1].end() - first) as usize,
            buffer,
        )?;
        for blob in adjacent_blobs {
            let record = &bytes[(blob.position - first) as usize..];
            callback(self.verify_record(record, *blob, blob.position - start)?)?;
        }
        Ok(adjacent_blobs.len())
    }

    fn read_pack(
        &self,
        blobs: &[BlobId],
        buffer: &mut Vec<u8>,
        callback: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<usize> {
        let (start, end) = self.find_block(blobs[0])?;
        let block = self.file.read(start, (end - start) as usize, buffer)?;
        let (mut count, mut expected_offset) = (0, start);
        for (offset, position, record) in iter_packed_blobs(block) {
            if position < blobs[0].position {
                expected_offset = start + (offset + POSITION_BYTES + record.len()) as u64;
            }
            if let Some(&blob) = blobs.get(count).filter(|blob| blob.position == position) {
                callback(self.verify_record(record, blob, start + offset as u64)?)?;
                count += 1;
            }
        }
        if count == 0 {
            return Err(Error::Corrupt(
                self.file.build_corruption(expected_offset, "a message is missing"),
            ));
        }
        Ok(count)
    }

    fn get_index(&self) -> Result<&[(u64, u64)]> {
        if let Some(index) = self.entry.index.get() {
            return Ok(index);
        }
        let mut index: Vec<(u64, u64)> = Vec::new();
        scan_pack(self.file, |offset, position, _| {
            if index.last().is_none_or(|&(_, last)| offset - last >= INDEX_STRIDE_BYTES) {
                index.push((position, offset));
            }
        })?;
        Ok(self.entry.index.get_or_init(|| index))
    }

    fn verify_record<'a>(&self, record: &'a [u8], blob: BlobId, offset: u64) -> Result<&'a [u8]> {
        match Record::read(record, blob.position) {
            Some((Record::Blob(bytes), _)) if bytes.len() == blob.len as usize => Ok(bytes),
            _ => Err(Error::Corrupt(self.file.build_corruption(offset, Corruption::CHECKSUM))),
        }
    }
}

/// Yields the valid blobs in part of a pack as `(offset, position, record)`, skipping corrupt
/// bytes.
fn iter_packed_blobs(bytes: &[u8]) -> impl Iterator<Item = (usize, u64, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (offset, (position, record)) = (next..bytes.len())
            .find_map(|offset| Some((offset, decode_packed_blob(&bytes[offset..])?)))?;
        next = offset + POSITION_BYTES + record.len();
        Some((offset, position, record))
    })
}

fn decode_packed_blob(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (position, record) = bytes.split_first_chunk()?;
    let position = u64::from_le_bytes(*position);
    let (Record::Blob(_), len) = Record::read(record, position)? else { return None };
    Some((position, &record[..len]))
}

/// Calls `callback` with the offset, position and encoded length of every valid blob in a pack.
pub(crate) fn scan_pack(file: &FileHandle, mut callback: impl FnMut(u64, u64, u64)) -> Result<()> {
    let mut report = |offset, position, record: &[u8]| {
        callback(offset, position, (POSITION_BYTES + record.len()) as u64);
    };
    let size = file.size()?;
    let mut buffer = Vec::new();
    let mut offset = 0;
    let mut window = READ_BYTES_MAX;
    while offset < size {
        let len = window.min(size - offset);
        let bytes = file.read(offset, len as usize, &mut buffer)?;
        if offset + len == size {
            iter_packed_blobs(bytes).for_each(|(blob_offset, position, record)| {
                report(offset + blob_offset as u64, position, record)
            });
            break;
        }
        // The scan may stop at a blob that extends beyond the window, so invalid bytes are not
        // skipped here.
        let mut scanned_bytes = 0;
        while let Some((position, record)) = decode_packed_blob(&bytes[scanned_bytes..]) {
            report(offset + scanned_bytes as u64, position, record);
            scanned_bytes += POSITION_BYTES + record.len();
        }
        offset += scanned_bytes as u64;
        window = if scanned_bytes == 0 { window * 4 } else { READ_BYTES_MAX };
    }
    Ok(())
}

/// Appends `blob` to `out` in the pack format.
pub(crate) fn encode_packed_blob(position: u64, blob: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&position.to_le_bytes());
    Record::Blob(blob).write(out);
    let start = out.len() - HEADER_BYTES - blob.len();
    record::write_checksums(&mut out[start..], position);
}
