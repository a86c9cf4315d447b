//! The store's directory, behind a trait so that tests can simulate torn writes and power loss.

mod local;
mod reserve;
mod simulated;

use std::io;
use std::path::{Path, PathBuf};

pub use local::LocalDisk;
pub use reserve::ReservedSpace;
pub(crate) use reserve::ReservingDisk;
pub use simulated::SimulatedDisk;

use crate::{Corruption, Error, Result};

/// Reads up to this size are not checked against the file's size, which would cost a system call
/// each.
const UNCHECKED_READ_BYTES_MAX: usize = 1 << 20;

/// A directory without subdirectories. Only synced changes are sure to survive a power loss.
pub trait Disk: Send + Sync {
    /// The directory's path, for error messages.
    fn path(&self) -> &Path;
    /// Returns the name and length of each file.
    fn list_files(&self) -> io::Result<Vec<(String, u64)>>;
    /// Creates an empty file, replacing any file called `name`.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Opens a file for reading and writing.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Renames a file atomically, replacing any file called `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes creations, renames and removals durable.
    fn sync(&self) -> io::Result<()>;
    /// Returns the disk's total and free space.
    fn get_space(&self) -> io::Result<DiskSpace>;
}

/// An open file on a [`Disk`].
pub trait File: Send + Sync {
    /// The file's length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer` from `offset`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes` at `offset`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Truncates the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Allocates disk space for the first `len` bytes, extending the file if necessary.
    fn allocate(&self, _len: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// How many of the file's bytes occupy disk space. For a sparse file, that is less than its size.
    fn get_allocated_bytes(&self) -> io::Result<u64> {
        self.size()
    }
    /// Makes the contents durable.
    fn sync(&self) -> io::Result<()>;
    /// Hints that the contents can be dropped from the page cache.
    fn drop_cache(&self) {}
    /// Hints that these bytes are about to be read, so that the disk can fetch many at once.
    fn prefetch(&self, _offset: u64, _len: u64) {}
}

/// The total and free space of a [`Disk`].
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    /// Bytes that can still be written.
    pub free_bytes: u64,
    /// The disk's capacity.
    pub total_bytes: u64,
}

/// A [`File`] whose errors include its path.
pub(crate) struct FileHandle {
    file: Box<dyn File>,
    path: PathBuf,
}

impl FileHandle {
    pub fn create(disk: &dyn Disk, name: &str) -> Result<Self> {
        let path = disk.path().join(name);
        Ok(Self { file: disk.create(name).map_err(Error::io(&path))?, path })
    }

    pub fn open(disk: &dyn Disk, name: &str) -> Result<Self> {
        let path = disk.path().join(name);
        Ok(Self { file: disk.open(name).map_err(Error::io(&path))?, path })
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(Error::io(&self.path))
    }

    /// Reads `len` bytes at `offset` into `buffer`, and returns them.
    pub fn read<'a>(&self, offset: u64, len: usize, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if buffer.len() < len {
            // `len` may come from corrupt data, so no more than the file's size is allocated.
            if len > UNCHECKED_READ_BYTES_MAX && offset.saturating_add(len as u64) > self.size()? {
                return Err(Error::Corrupt(self.build_corruption(offset, Corruption::TRUNCATED)));
            }
            buffer.resize(len, 0);
        }
        match self.file.read_at(&mut buffer[..len], offset) {
            Ok(()) => Ok(&buffer[..len]),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::Corrupt(self.build_corruption(offset, Corruption::TRUNCATED)))
            }
            Err(cause) => Err(Error::io(&self.path)(cause)),
        }
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(0, self.size()? as usize, &mut bytes)?;
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_at(bytes, offset).map_err(Error::io(&self.path))
    }

    pub fn truncate(&self, len: u64) -> Result<()> {
        self.file.truncate(len).map_err(Error::io(&self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(|cause| build_sync_error(&self.path, &cause))
    }

    pub fn drop_cache(&self) {
        self.file.drop_cache();
    }

    pub fn prefetch(&self, offset: u64, len: u64) {
        self.file.prefetch(offset, len);
    }

    pub fn build_corruption(&self, offset: u64, reason: &'static str) -> Corruption {
        Corruption { file: self.path.clone(), offset, reason }
    }
}

/// Writes a temporary file sequentially, and renames it atomically when it is complete.
pub(crate) struct AtomicFileWriter<'a> {
    disk: &'a dyn Disk,
    file: FileHandle,
    name: String,
    written_bytes: u64,
    /// The bytes that are not written yet.
    pub buffer: Vec<u8>,
}

impl<'a> AtomicFileWriter<'a> {
    pub const SUFFIX: &'static str = ".draft";
    const WRITE_BYTES: usize = 1 << 20;

    pub fn new(disk: &'a dyn Disk, name: &str) -> Result<Self> {
        let name = format!("{name}{}", Self::SUFFIX);
        Ok(Self {
            disk,
            file: FileHandle::create(disk, &name)?,
            name,
            written_bytes: 0,
            buffer: Vec::new(),
        })
    }

    pub fn len(&self) -> u64 {
        self.written_bytes + self.buffer.len() as u64
    }

    /// Writes the buffer to the file if it has reached `WRITE_BYTES`.
    pub fn flush_if_full(&mut self) -> Result<()> {
        if self.buffer.len() >= Self::WRITE_BYTES {
            self.file.write(self.written_bytes, &self.buffer)?;
            self.written_bytes = self.len();
            self.buffer.clear();
        }
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.write(self.written_bytes, &self.buffer)?;
        self.file.sync()
    }

    /// Renames the synced temporary file. The new name is durable once the directory is synced.
    pub fn rename(&self) -> Result<()> {
        let name = &self.name[..self.name.len() - Self::SUFFIX.len()];
        self.disk.rename(&self.name, name).map_err(Error::io(&self.file.path))
    }

    pub fn commit(self) -> Result<()> {
        self.sync()?;
        self.rename()?;
        sync_directory(self.disk)
    }
}

impl Drop for AtomicFileWriter<'_> {
    fn drop(&mut self) {
        // After a rename there is nothing to remove. If removal fails, the next start removes the
        // file.
        let _ = self.disk.remove(&self.name);
    }
}

/// Copies a file that is about to be repaired to `<name>.damaged`, which the store ignores.
pub(crate) fn back_up_corrupt_file(disk: &dyn Disk, name: &str) -> Result<()> {
    let mut copy = AtomicFileWriter::new(disk, &format!("{name}.damaged"))?;
    copy.buffer = FileHandle::open(disk, name)?.read_all()?;
    copy.commit()
}

pub(crate) fn remove_file(disk: &dyn Disk, name: &str) -> Result<()> {
    disk.remove(name).map_err(Error::io(&disk.path().join(name)))
}

pub(crate) fn sync_directory(disk: &dyn Disk) -> Result<()> {
    disk.sync().map_err(|cause| build_sync_error(disk.path(), &cause))
}

fn build_sync_error(path: &Path, cause: &io::Error) -> Error {
    Error::Sync(format!("{}: {cause}", path.display()))
}
