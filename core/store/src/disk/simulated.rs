//! An in-memory disk that simulates the faults of a real one.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;

use super::{Disk, DiskSpace, File};

/// The unit in which unsynced data survives or is lost. Much smaller than a real sector, so that
/// small writes are torn too.
const SECTOR_BYTES: usize = 32;

/// A [`Disk`] whose faults are determined by a seed. Clones share the same disk.
#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

#[derive(Clone)]
struct State {
    rng: Rng,
    /// Indexed by inode.
    files: Vec<FileContents>,
    names: Names,
    synced_names: Names,
    unsynced_changes: Vec<DirectoryChange>,
    capacity_bytes: u64,
    quota_bytes: u64,
    supports_allocation: bool,
    changes_until_power_cut: Option<u32>,
    fail_next_sync: bool,
    ignore_syncs: bool,
}

type Names = BTreeMap<String, usize>;

#[derive(Clone, Default)]
struct FileContents {
    current: Vec<u8>,
    synced: Vec<u8>,
    /// The sectors that a failed sync did not write. As in Linux's page cache, they stay readable
    /// and count as clean, so no sync writes them unless they are written again.
    unwritten_sectors: BTreeSet<usize>,
}

/// A change to the directory. A creation has no `from`, and a removal no `to`.
#[derive(Clone)]
struct DirectoryChange {
    inode: usize,
    from: Option<String>,
    to: Option<String>,
}

impl DirectoryChange {
    fn apply(&self, names: &mut Names) {
        if let Some(from) = &self.from {
            names.remove(from);
        }
        if let Some(to) = &self.to {
            names.insert(to.clone(), self.inode);
        }
    }
}

impl SimulatedDisk {
    /// Creates an empty 1 TiB disk with no faults scheduled.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: Rng::with_seed(seed),
            files: Vec::new(),
            names: Names::new(),
            synced_names: Names::new(),
            unsynced_changes: Vec::new(),
            capacity_bytes: 1 << 40,
            quota_bytes: u64::MAX,
            supports_allocation: true,
            changes_until_power_cut: None,
            fail_next_sync: false,
            ignore_syncs: false,
        })))
    }

    /// Returns an independent copy of the disk.
    pub fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().clone())))
    }

    /// Allows `change_count` more writes, syncs and renames, and fails all later calls.
    pub fn cut_power_after(&self, change_count: u32) {
        self.0.lock().changes_until_power_cut = Some(change_count);
    }

    /// Makes the next sync of a file fail, and leave part of its data in the cache only.
    pub fn fail_next_sync(&self) {
        self.0.lock().fail_next_sync = true;
    }

    /// Makes file syncs do nothing, to verify that a test detects the data loss.
    pub fn ignore_syncs(&self) {
        self.0.lock().ignore_syncs = true;
    }

    /// Resizes the disk so that `bytes` are free.
    pub fn set_free_bytes(&self, bytes: u64) {
        let mut state = self.0.lock();
        state.capacity_bytes = state.used_bytes() + bytes;
    }

    /// Limits the total length of all files to `bytes`, without changing the reported free space.
    pub fn set_quota_bytes(&self, bytes: u64) {
        self.0.lock().quota_bytes = bytes;
    }

    /// Makes [`File::allocate`] fail, as on a file system without `fallocate`.
    pub fn disable_allocation(&self) {
        self.0.lock().supports_allocation = false;
    }

    /// The total length of all files.
    pub fn used_bytes(&self) -> u64 {
        self.0.lock().used_bytes()
    }

    /// Restarts after a power loss: any part of the unsynced data may have survived.
    pub fn reboot(&self) {
        let state = &mut *self.0.lock();
        for rename in state.unsynced_changes.drain(..).filter(|_| state.rng.bool()) {
            rename.apply(&mut state.synced_names);
        }
        state.names = state.synced_names.clone();
        for (inode, contents) in state.files.iter_mut().enumerate() {
            if state.names.values().any(|&linked_inode| linked_inode == inode) {
                contents.tear(&mut state.rng);
            } else {
                *contents = FileContents::default();
            }
        }
        state.changes_until_power_cut = None;
        state.fail_next_sync = false;
    }

    fn lock_if_powered(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.0.lock();
        match state.changes_until_power_cut {
            Some(0) => Err(io::Error::other("the power is cut")),
            _ => Ok(state),
        }
    }

    fn lock_for_change(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.lock_if_powered()?;
        state.changes_until_power_cut =
            state.changes_until_power_cut.map(|remaining| remaining - 1);
        Ok(state)
    }
}

impl State {
    fn used_bytes(&self) -> u64 {
        self.names.values().map(|&inode| self.files[inode].current.len() as u64).sum()
    }

    fn get_writable_bytes(&self) -> u64 {
        self.capacity_bytes.min(self.quota_bytes).saturating_sub(self.used_bytes())
    }

    fn find_inode(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    fn rename(&mut self, inode: usize, from: Option<&str>, to: Option<&str>) {
        let rename = DirectoryChange { inode, from: from.map(Into::into), to: to.map(Into::into) };
        rename.apply(&mut self.names);
        self.unsynced_changes.push(rename);
    }
}

impl FileContents {
    /// Returns `current`, with the bytes of `synced` in each of the `unwritten_sectors`.
    fn get_bytes_to_sync(&self) -> Vec<u8> {
        let mut bytes = self.current.clone();
        let offsets = self.unwritten_sectors.iter().map(|sector| sector * SECTOR_BYTES);
        for offset in offsets.flat_map(|start| start..self.current.len().min(start + SECTOR_BYTES))
        {
            bytes[offset] = self.synced.get(offset).copied().unwrap_or(0);
        }
        bytes
    }

    /// Writes a random subset of the dirty sectors, and marks all as clean.
    fn fail_sync(&mut self, rng: &mut Rng) {
        let cached = self.current.clone();
        self.tear(rng);
        let mut on_disk = self.synced.chunks(SECTOR_BYTES);
        let sectors = cached.chunks(SECTOR_BYTES).enumerate();
        let unwritten = sectors.filter(|(_, sector)| on_disk.next() != Some(sector));
        self.unwritten_sectors = unwritten.map(|(index, _)| index).collect();
        self.current = cached;
    }

    /// Chooses a random length, and for each sector either the old or the new bytes.
    fn tear(&mut self, rng: &mut Rng) {
        self.current = self.get_bytes_to_sync();
        self.unwritten_sectors.clear();
        let (old, new) = (self.synced.len(), self.current.len());
        let len = [old, new, rng.usize(old.min(new)..=old.max(new))][rng.usize(..3)];
        let survival_rate = [0.0, 0.5, 0.95, 1.0][rng.usize(..4)];
        self.synced.resize(len, 0);
        let sectors = self.synced.chunks_mut(SECTOR_BYTES).zip(self.current.chunks(SECTOR_BYTES));
        for (old, new) in sectors.filter(|_| rng.f64() < survival_rate) {
            let len = old.len().min(new.len());
            old[..len].copy_from_slice(&new[..len]);
        }
        self.current = self.synced.clone();
    }
}

impl Disk for SimulatedDisk {
    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn list_files(&self) -> io::Result<Vec<(String, u64)>> {
        let state = self.lock_if_powered()?;
        let len = |inode: usize| state.files[inode].current.len() as u64;
        Ok(state.names.iter().map(|(name, &inode)| (name.clone(), len(inode))).collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let mut state = self.lock_for_change()?;
        let inode = state.files.len();
        state.files.push(FileContents::default());
        state.rename(inode, None, Some(name));
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(SimulatedFile {
            disk: self.clone(),
            inode: self.lock_if_powered()?.find_inode(name)?,
        }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.lock_for_change()?;
        let inode = state.find_inode(from)?;
        state.rename(inode, Some(from), Some(to));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.lock_for_change()?;
        let inode = state.find_inode(name)?;
        state.rename(inode, Some(name), None);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.lock_for_change()?;
        state.synced_names = state.names.clone();
        state.unsynced_changes.clear();
        Ok(())
    }

    fn get_space(&self) -> io::Result<DiskSpace> {
        let state = self.lock_if_powered()?;
        let free_bytes = state.capacity_bytes.saturating_sub(state.used_bytes());
        Ok(DiskSpace { free_bytes, total_bytes: state.capacity_bytes })
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
}

impl File for SimulatedFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.lock_if_powered()?.files[self.inode].current.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let state = self.disk.lock_if_powered()?;
        let mut remaining =
            state.files[self.inode].current.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut remaining, buffer)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.disk.lock_for_change()?;
        let free = state.get_writable_bytes() as usize;
        let contents = &mut state.files[self.inode].current;
        let (start, requested_end) = (offset as usize, offset as usize + bytes.len());
        let end = requested_end.min(contents.len() + free).max(start);
        contents.resize(contents.len().max(end), 0);
        contents[start..end].copy_from_slice(&bytes[..end - start]);
        let dirty = start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES);
        state.files[self.inode].unwritten_sectors.retain(|sector| !dirty.contains(sector));
        if end < requested_end { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.disk.lock_for_change()?.files[self.inode].current.truncate(len as usize);
        Ok(())
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let mut state = self.disk.lock_for_change()?;
        if !state.supports_allocation {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let writable_bytes = state.get_writable_bytes();
        let contents = &mut state.files[self.inode].current;
        if len > contents.len() as u64 + writable_bytes {
            return Err(Errno::NOSPC.into());
        }
        contents.resize(contents.len().max(len as usize), 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.disk.lock_for_change()?;
        let contents = &mut state.files[self.inode];
        if std::mem::take(&mut state.fail_next_sync) {
            contents.fail_sync(&mut state.rng);
            return Err(Errno::IO.into());
        }
        if !state.ignore_syncs {
            contents.synced = contents.get_bytes_to_sync();
        }
        Ok(())
    }
}
