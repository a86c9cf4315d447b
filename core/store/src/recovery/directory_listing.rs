//! The files in a data directory, and its format version.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::disk::{self, AtomicFileWriter, Disk, FileHandle};
use crate::file_index::{FileEntry, FileName};
use crate::{Error, Result, checkpoint};

/// The format version that this release writes, and the newest that it reads. Each version only
/// adds to the previous one, so an older directory is upgraded by rewriting its version number.
pub const FORMAT_VERSION: u32 = 4;

const FORMAT_FILE: &str = "format";

pub(super) struct DirectoryListing {
    lengths: BTreeMap<String, u64>,
    /// Segments and packs, oldest first.
    pub files: Vec<FileEntry>,
    /// Temporary files, files that a pack has replaced, and the clean-stop marker.
    pub obsolete_files: Vec<String>,
}

impl DirectoryListing {
    pub fn open_or_create(disk: &dyn Disk) -> Result<Self> {
        let listing = Self::from_disk(disk)?;
        if listing.contains(FORMAT_FILE) && check_version(disk)? < FORMAT_VERSION {
            write_version(disk)?;
        }
        // The checkpoint is written last, so after a crash here the directory still counts as new.
        let is_unused = |file: &FileEntry| file.name.start() == 0 && file.len == Some(0);
        if !listing.contains(checkpoint::FILE_NAME) && listing.files.iter().all(is_unused) {
            write_version(disk)?;
            FileHandle::create(disk, &FileName::Segment { start: 0 }.to_string())?;
            disk::sync_directory(disk)?;
            checkpoint::write_initial(disk, fastrand::u64(..))?;
        }
        Self::open(disk)
    }

    pub fn open(disk: &dyn Disk) -> Result<Self> {
        check_version(disk)?;
        Self::from_disk(disk)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.lengths.contains_key(name)
    }

    pub fn get_file_len(&self, name: &str) -> Option<u64> {
        self.lengths.get(name).copied()
    }

    fn from_disk(disk: &dyn Disk) -> Result<Self> {
        let lengths = BTreeMap::from_iter(disk.list_files().map_err(Error::io(disk.path()))?);
        let is_obsolete = |name: &&String| {
            let is_store_file = |name| {
                [FORMAT_FILE, checkpoint::FILE_NAME, checkpoint::MIRROR_NAME].contains(&name)
                    || FileName::parse(name).is_some()
            };
            *name == checkpoint::CLEAN_STOP_FILE
                || name.strip_suffix(AtomicFileWriter::SUFFIX).is_some_and(is_store_file)
        };
        let mut obsolete_files: Vec<_> = lengths.keys().filter(is_obsolete).cloned().collect();

        let to_entry =
            |(name, len): (&String, &u64)| Some(FileEntry::new(FileName::parse(name)?, Some(*len)));
        let mut entries: Vec<_> = lengths.iter().filter_map(to_entry).collect();
        // A pack sorts before all the files that it replaces.
        entries.sort_by_key(|file| {
            let is_segment = matches!(file.name, FileName::Segment { .. });
            (file.name.start(), is_segment, Reverse(file.positions().end))
        });
        let mut files: Vec<FileEntry> = Vec::new();
        for file in entries {
            match files.last().map(|last| last.name) {
                Some(FileName::Pack { end, .. }) if file.name.start() < end => {
                    obsolete_files.push(file.name.to_string())
                }
                _ => files.push(file),
            }
        }
        Ok(Self { lengths, files, obsolete_files })
    }
}

fn write_version(disk: &dyn Disk) -> Result<()> {
    let mut format = AtomicFileWriter::new(disk, FORMAT_FILE)?;
    format.buffer = format!("{FORMAT_VERSION}\n").into_bytes();
    format.commit()
}

fn check_version(disk: &dyn Disk) -> Result<u32> {
    let file = FileHandle::open(disk, FORMAT_FILE)?;
    match String::from_utf8_lossy(&file.read_all()?).trim().parse() {
        Ok(version @ 1..=FORMAT_VERSION) => Ok(version),
        Ok(version) if version > FORMAT_VERSION => {
            Err(Error::NewerFormat { data_dir: disk.path().into(), version })
        }
        _ => Err(Error::Corrupt(file.build_corruption(0, "invalid format version"))),
    }
}
