//! The record format of all files: `length u32, checksum u32, kind u8, payload`.
//!
//! Integers are little-endian. The checksum is a CRC-32 of kind and payload, XORed with the
//! record's position, so an intact record at the wrong position also counts as corrupt.

use std::sync::LazyLock;

use crc32fast::Hasher;

pub(crate) const HEADER_BYTES: usize = 9;

/// The encoded length of a [`Record::Group`].
pub(crate) const GROUP_HEADER_BYTES: usize = HEADER_BYTES + 17;

mod kind {
    pub const GROUP: u8 = 1;
    pub const BLOB: u8 = 2;
    pub const JOURNAL: u8 = 3;
    pub const PUT: u8 = 4;
    pub const DELETE: u8 = 5;
    pub const CHECKPOINT: u8 = 6;
    pub const FILE: u8 = 7;
    pub const SNAPSHOT: u8 = 8;
    pub const RESTART: u8 = 9;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// The header of one write to a segment: `len` more bytes, recovered entirely or not at all.
    Group {
        salt: u64,
        len: u64,
        seals_segment: bool,
    },
    Blob(&'a [u8]),
    Journal {
        id: u64,
        bytes: &'a [u8],
    },
    Put {
        key: &'a [u8],
        value: &'a [u8],
    },
    Delete {
        key: &'a [u8],
    },
    /// Ends a checkpoint. Replay begins at `start`, and the log is known to reach `synced`.
    Checkpoint {
        salt: u64,
        start: u64,
        synced: u64,
    },
    /// The length of a complete file at the time of a checkpoint.
    File {
        name: &'a [u8],
        len: u64,
    },
    /// Discards the earlier contents of journal `id`.
    Restart {
        id: u64,
    },
    /// Replaces the contents of journal `id` before position `taken_at`.
    Snapshot {
        id: u64,
        taken_at: u64,
        bytes: &'a [u8],
    },
}

impl<'a> Record<'a> {
    /// Appends the record to `out`, leaving its checksum blank for [`write_checksums`].
    pub fn write(self, out: &mut Vec<u8>) {
        let mut write = |kind, numbers: &[u64], parts: &[&[u8]]| {
            let len = numbers.len() * 8 + parts.iter().map(|part| part.len()).sum::<usize>();
            let [a, b, c, d] =
                u32::try_from(len).expect("record length must be under 4 GiB").to_le_bytes();
            out.extend_from_slice(&[a, b, c, d, 0, 0, 0, 0, kind]);
            numbers.iter().for_each(|number| out.extend_from_slice(&number.to_le_bytes()));
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        match self {
            Self::Group { salt, len, seals_segment } => {
                write(kind::GROUP, &[salt, len], &[&[seals_segment.into()]]);
            }
            Self::Blob(bytes) => write(kind::BLOB, &[], &[bytes]),
            Self::Journal { id, bytes } => write(kind::JOURNAL, &[id], &[bytes]),
            Self::Put { key, value } => write(kind::PUT, &[key.len() as u64], &[key, value]),
            Self::Restart { id } => write(kind::RESTART, &[id], &[]),
            Self::Delete { key } => write(kind::DELETE, &[], &[key]),
            Self::Checkpoint { salt, start, synced } => {
                write(kind::CHECKPOINT, &[salt, start, synced], &[]);
            }
            Self::File { name, len } => write(kind::FILE, &[len], &[name]),
            Self::Snapshot { id, taken_at, bytes } => {
                write(kind::SNAPSHOT, &[id, taken_at], &[bytes]);
            }
        }
    }

    /// Returns the record at the start of `bytes` and its length, if its checksum is valid for
    /// `position`.
    pub fn read(bytes: &'a [u8], position: u64) -> Option<(Self, usize)> {
        let bytes = bytes.get(..get_declared_len(bytes)?)?;
        let record = Self::parse(bytes[8], &bytes[HEADER_BYTES..])?;
        (bytes[4..8] == compute_checksum(bytes, position)).then_some((record, bytes.len()))
    }

    fn parse(kind: u8, mut remaining: &'a [u8]) -> Option<Self> {
        let mut take_number = || {
            let (number, after) = remaining.split_first_chunk()?;
            remaining = after;
            Some(u64::from_le_bytes(*number))
        };
        Some(match kind {
            kind::GROUP => Self::Group {
                salt: take_number()?,
                len: take_number()?,
                seals_segment: remaining == [1],
            },
            kind::BLOB => Self::Blob(remaining),
            kind::JOURNAL => Self::Journal { id: take_number()?, bytes: remaining },
            kind::PUT => {
                let key_len = usize::try_from(take_number()?).ok()?;
                let (key, value) = remaining.split_at_checked(key_len)?;
                Self::Put { key, value }
            }
            kind::RESTART => Self::Restart { id: take_number()? },
            kind::DELETE => Self::Delete { key: remaining },
            kind::CHECKPOINT => Self::Checkpoint {
                salt: take_number()?,
                start: take_number()?,
                synced: take_number()?,
            },
            kind::FILE => Self::File { len: take_number()?, name: remaining },
            kind::SNAPSHOT => {
                Self::Snapshot { id: take_number()?, taken_at: take_number()?, bytes: remaining }
            }
            _ => return None,
        })
    }
}

/// Returns the length that the record at the start of `bytes` declares, including its header.
pub(crate) fn get_declared_len(bytes: &[u8]) -> Option<usize> {
    Some(HEADER_BYTES + u32::from_le_bytes(*bytes.first_chunk()?) as usize)
}

/// Returns the total length of the valid records at the start of `bytes`.
pub(crate) fn get_valid_len(bytes: &[u8], position: u64) -> usize {
    let mut valid_len = 0;
    while let Some((_, len)) = Record::read(&bytes[valid_len..], position + valid_len as u64) {
        valid_len += len;
    }
    valid_len
}

/// Fills in the checksums of `records`, the first of which is at `position`.
pub(crate) fn write_checksums(mut records: &mut [u8], mut position: u64) {
    while let Some(len) = get_declared_len(records) {
        let (record, remaining) = records.split_at_mut(len);
        let checksum = compute_checksum(record, position);
        record[4..8].copy_from_slice(&checksum);
        records = remaining;
        position += len as u64;
    }
}

fn compute_checksum(record: &[u8], position: u64) -> [u8; 4] {
    // Creating a hasher detects CPU features; cloning one does not.
    static HASHER: LazyLock<Hasher> = LazyLock::new(Hasher::new);
    let mut hasher = HASHER.clone();
    hasher.update(&record[8..]);
    (hasher.finalize() ^ position as u32 ^ (position >> 32) as u32).to_le_bytes()
}

/// Yields the records in `bytes` with their offsets, and one `None` for each corrupt region.
pub(crate) fn scan_records(
    bytes: &[u8],
    position: u64,
) -> impl Iterator<Item = (usize, Option<Record<'_>>)> {
    let read = move |offset: usize| Record::read(bytes.get(offset..)?, position + offset as u64);
    let mut next = 0;
    let mut is_after_corruption = false;
    std::iter::from_fn(move || {
        if std::mem::take(&mut is_after_corruption) {
            // The length is usually intact. If it is not, any later byte may begin a record.
            let declared_end = get_declared_len(&bytes[next..]).map(|len| next + len);
            let mut candidates = declared_end.into_iter().chain(next + 1..bytes.len());
            next = candidates
                .find(|&candidate| candidate == bytes.len() || read(candidate).is_some())?;
        }
        let offset = next;
        if offset == bytes.len() {
            return None;
        }
        let parsed = read(offset);
        match parsed {
            Some((_, len)) => next += len,
            None => is_after_corruption = true,
        }
        Some((offset, parsed.map(|(record, _)| record)))
    })
    .fuse()
}
