//! A directory on the local file system.

use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{Disk, DiskSpace, File};
use crate::{Error, Result};

/// The file whose lock excludes other processes. It is never removed, since a process that has
/// opened the old file and one that creates a new file could then both hold a lock.
const LOCK_FILE: &str = "lock";

/// A data directory, locked against other processes until this value is dropped.
pub struct LocalDisk {
    path: PathBuf,
    directory: fs::File,
    lock_file: fs::File,
}

impl LocalDisk {
    /// Locks the directory at `path`, creating it if necessary, and removes other users' access to
    /// it.
    pub fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io(path))?;
        let directory = create_directory(&path).map_err(Error::io(&path))?;
        make_private(&directory).map_err(Error::io(&path))?;
        // NFS forwards a lock to its server only for a regular file that is open for writing.
        let lock_path = path.join(LOCK_FILE);
        let lock_file = OpenOptions::new().append(true).create(true).mode(0o600).open(&lock_path);
        let lock_file = lock_file.map_err(Error::io(&lock_path))?;
        // Release 0.1.0 locks only the directory.
        match lock_file.try_lock().and_then(|()| directory.try_lock()) {
            Ok(()) => Ok(Self { path, directory, lock_file }),
            Err(TryLockError::WouldBlock) => Err(Error::InUse(path)),
            Err(TryLockError::Error(cause)) => Err(Error::Io { path, cause }),
        }
    }

    fn open_file(&self, name: &str, should_create: bool) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(should_create).truncate(should_create).mode(0o600);
        Ok(Box::new(options.open(self.path.join(name))?))
    }
}

/// Unlocks explicitly, since closing is not enough: a child process that another thread is spawning
/// shares the lock until it calls `exec`.
impl Drop for LocalDisk {
    fn drop(&mut self) {
        let _ = self.directory.unlock();
        let _ = self.lock_file.unlock();
    }
}

/// Creates the directory and syncs its parents: if its directory entry were lost, its files would
/// be too.
fn create_directory(path: &Path) -> io::Result<fs::File> {
    let missing_count = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    for parent in path.ancestors().skip(1).take(missing_count) {
        fs::File::open(parent)?.sync_all()?;
    }
    fs::File::open(path)
}

/// Removes all permissions of the group and of others, which also protects files copied in with
/// wider permissions. Only the owner can change a directory's mode, so another user's directory,
/// such as a volume shared through its group, is left unchanged; the files created in it are still
/// private.
fn make_private(directory: &fs::File) -> io::Result<()> {
    let mode = directory.metadata()?.permissions().mode();
    // The sticky bit marks a shared directory, such as /tmp.
    if mode & 0o077 == 0 || mode & 0o1000 != 0 {
        return Ok(());
    }
    match directory.set_permissions(fs::Permissions::from_mode(mode & !0o077)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        result => result,
    }
}

impl Disk for LocalDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list_files(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            match entry.metadata() {
                Ok(metadata) => {
                    files.push((entry.file_name().to_string_lossy().into_owned(), metadata.len()))
                }
                // Another thread has removed or renamed the file.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(files)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.open_file(name, true)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.open_file(name, false)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.directory.sync_all()
    }

    fn get_space(&self) -> io::Result<DiskSpace> {
        let stats = rustix::fs::fstatvfs(&self.directory)?;
        Ok(DiskSpace {
            free_bytes: stats.f_bavail * stats.f_frsize,
            total_bytes: stats.f_blocks * stats.f_frsize,
        })
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    #[cfg(any(target_os = "linux", target_os = "macos"))]
    fn allocate(&self, len: u64) -> io::Result<()> {
        match rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, len) {
            Ok(()) if self.get_allocated_bytes()? >= len => Ok(()),
            // ZFS reports success, but only extends the file.
            Ok(()) | Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSYS) => {
                self.set_len(0)?;
                Err(io::ErrorKind::Unsupported.into())
            }
            Err(errno) => Err(errno.into()),
        }
    }

    fn get_allocated_bytes(&self) -> io::Result<u64> {
        const STAT_BLOCK_BYTES: u64 = 512;
        let metadata = self.metadata()?;
        Ok(metadata.len().min(metadata.blocks() * STAT_BLOCK_BYTES))
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    #[cfg(target_os = "linux")]
    fn drop_cache(&self) {
        let _ = rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed);
    }

    #[cfg(target_os = "linux")]
    fn prefetch(&self, offset: u64, len: u64) {
        let _ =
            rustix::fs::fadvise(self, offset, len.try_into().ok(), rustix::fs::Advice::WillNeed);
    }
}
