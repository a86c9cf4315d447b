//! Group commit: everything appended during one sync is written and synced by the next.
//!
//! A group is synced before the next is written, so only the last can be torn. Recovery relies on
//! that to distinguish a crash from corruption.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use crate::disk::{self, FileHandle};
use crate::file_index::FileName;
use crate::position::get_next_segment_start;
use crate::record::{self, GROUP_HEADER_BYTES, Record};
use crate::{Error, Result, Store, SyncPosition};

/// A buffer that a large message has grown beyond this size is not reused.
const RETAINED_BUFFER_BYTES: usize = 8 << 20;

/// Most of the log is never read, so it is dropped from the page cache at this interval. The kernel
/// then reuses the same few pages, which makes appending two to five times cheaper.
const UNCACHE_BYTES: u64 = 4 << 20;

/// A sync that extends a file must also commit the file system's journal, which doubles its
/// latency. The segment is therefore padded with zeros after a group smaller than this, for which
/// latency matters more than throughput.
const SMALL_GROUP_BYTES: usize = 32 << 10;

/// The zero padding is the segment size divided by this. Later groups overwrite it, and recovery
/// treats it as a torn tail.
const PADDING_DIVISOR: u64 = 128;

/// The segment that is being written.
pub(crate) struct Writer {
    pub file: FileHandle,
    /// The segment's first position.
    pub start: u64,
    /// A group taken from the write buffer and not yet synced. It stays here while the disk is
    /// full.
    group: Option<CommitGroup>,
    /// The position up to which the file may have zeros after its groups.
    padded_to: u64,
    /// The position up to which the file has been dropped from the page cache.
    uncached_to: u64,
    spare_buffer: Vec<u8>,
    sync_error: Option<String>,
}

struct CommitGroup {
    position: u64,
    bytes: Vec<u8>,
    seals_segment: bool,
}

impl Writer {
    pub fn new(file: FileHandle, start: u64) -> Self {
        Self {
            file,
            start,
            group: None,
            padded_to: 0,
            uncached_to: start,
            spare_buffer: Vec::new(),
            sync_error: None,
        }
    }
}

impl Store {
    /// Writes and syncs everything that has been appended, and wakes its waiters.
    pub fn commit(&self) -> Result<()> {
        self.commit_and_seal_at(self.options.segment_bytes)
    }

    /// Commits, and begins a new segment if the current one has then reached `segment_bytes`.
    pub(crate) fn commit_and_seal_at(&self, segment_bytes: u64) -> Result<()> {
        let mut writer = self.writer.lock();
        let Some(writer) = &mut *writer else { return Ok(()) };
        if let Some(failure) = &writer.sync_error {
            return Err(Error::Sync(failure.clone()));
        }
        let result = self.write_group(writer).and_then(|()| {
            writer.group = self.take_group(writer, segment_bytes);
            self.write_group(writer)
        });
        if let Err(Error::Sync(failure)) = &result {
            writer.sync_error = Some(failure.clone());
        }
        result
    }

    fn take_group(&self, writer: &mut Writer, segment_bytes: u64) -> Option<CommitGroup> {
        let boundary = (self.commit_priority.lock(), self.group_boundary.write());
        let mut write_buffer = self.write_buffer.lock();
        let position = write_buffer.position;
        let seals_segment =
            position + write_buffer.bytes.len() as u64 - writer.start >= segment_bytes;
        if write_buffer.bytes.is_empty() && !seals_segment {
            return None;
        }
        let mut bytes =
            std::mem::replace(&mut write_buffer.bytes, std::mem::take(&mut writer.spare_buffer));
        bytes.resize(bytes.len().max(GROUP_HEADER_BYTES), 0);
        let end = position + bytes.len() as u64;
        write_buffer.position = if seals_segment { get_next_segment_start(end) } else { end };
        self.has_backpressure.store(false, Relaxed);
        drop((write_buffer, boundary));

        let mut header = Vec::with_capacity(GROUP_HEADER_BYTES);
        let len = (bytes.len() - GROUP_HEADER_BYTES) as u64;
        Record::Group { salt: self.salt, len, seals_segment }.write(&mut header);
        bytes[..GROUP_HEADER_BYTES].copy_from_slice(&header);
        record::write_checksums(&mut bytes, position);
        Some(CommitGroup { position, bytes, seals_segment })
    }

    fn write_group(&self, writer: &mut Writer) -> Result<()> {
        let Some(group) = &writer.group else { return Ok(()) };
        let end = group.position + group.bytes.len() as u64;
        // The next segment is created before a group refers to it, so a crash cannot explain its
        // absence.
        let next_file = group
            .seals_segment
            .then(|| self.create_segment(get_next_segment_start(end)))
            .transpose()?;
        // A sealed segment must end with its last group, even after a power loss.
        if group.seals_segment && writer.padded_to > end {
            writer.file.truncate(group.position - writer.start)?;
            writer.file.sync()?;
            writer.padded_to = 0;
        }
        // Overwriting padding that has left the page cache would require reading it first.
        if end > writer.padded_to && group.position >= writer.uncached_to + UNCACHE_BYTES {
            writer.file.drop_cache();
            writer.uncached_to = group.position;
        }
        writer.file.write(group.position - writer.start, &group.bytes)?;
        let is_small = group.bytes.len() < SMALL_GROUP_BYTES;
        if end > writer.padded_to && is_small && !group.seals_segment && !self.is_space_low() {
            let zeros = vec![0; (self.options.segment_bytes / PADDING_DIVISOR) as usize];
            writer.padded_to = end + zeros.len() as u64;
            // A disk without space for the padding may still have space for the next group.
            let _ = writer.file.write(end - writer.start, &zeros);
        }
        let sync_start_time = Instant::now();
        writer.file.sync()?;
        self.sync_times.lock().record(sync_start_time.elapsed());
        if let Some(file) = next_file {
            writer.file.drop_cache();
            self.file_index.lock().seal_segment(writer.start, end);
            (writer.file, writer.start) = (file, get_next_segment_start(end));
            writer.uncached_to = writer.start;
        }
        self.notify_synced(SyncPosition(end));

        let written_buffer = writer.group.take().map(|group| group.bytes);
        if let Some(mut bytes) =
            written_buffer.filter(|bytes| bytes.capacity() <= RETAINED_BUFFER_BYTES)
        {
            bytes.clear();
            writer.spare_buffer = bytes;
        }
        Ok(())
    }

    fn create_segment(&self, start: u64) -> Result<FileHandle> {
        let file = FileHandle::create(self.disk(), &FileName::Segment { start }.to_string())?;
        disk::sync_directory(self.disk())?;
        Ok(file)
    }

    fn notify_synced(&self, synced_position: SyncPosition) {
        self.synced_position.store(synced_position.0, Release);
        let is_done =
            |(sync_position, _): &mut (SyncPosition, _)| *sync_position <= synced_position;
        let ready_waiters: Vec<_> =
            self.write_buffer.lock().waiters.extract_if(.., is_done).collect();
        ready_waiters.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
