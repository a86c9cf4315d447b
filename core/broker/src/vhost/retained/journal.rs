//! The journal of all vhosts' retained messages.
//!
//! A command is `kind u8, name length u8, records length u32, vhost name, records`, little-endian.
//! Each sets keys to absolute values, so commands may be replayed over a newer snapshot. A snapshot
//! therefore needs no lock that spans its chunks.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use trivium_store::{BlobId, Checkpoint, Result, Store};

use super::RetainedMessages;
use super::index::{RetainedEntry, iter_records};
use crate::model::clock::Timestamp;
use crate::vhost::Vhost;

/// Below the ids of the Raft logs, and far above those of queues.
pub(crate) const JOURNAL_ID: u64 = u64::MAX - (1 << 16);

/// Stores the records. One with [`REMOVED`] removes its key.
pub(super) const SET: u8 = 1;
/// Removes all of the vhost's keys.
pub(super) const CLEAR: u8 = 2;

pub(super) const REMOVED: RetainedEntry =
    RetainedEntry { blob: BlobId { position: 0, len: 0 }, deadline: Timestamp::NEVER };

/// How many bytes of records a snapshot puts in one command.
const SNAPSHOT_CHUNK_BYTES: usize = 64 << 10;

pub(super) fn encode_command(kind: u8, vhost_name: &str, records: &[u8]) -> Vec<u8> {
    let mut command = Vec::with_capacity(6 + vhost_name.len() + records.len());
    command.put_slice(&[kind, vhost_name.len() as u8]);
    command.put_u32_le(records.len() as u32);
    command.put_slice(vhost_name.as_bytes());
    command.put_slice(records);
    command
}

fn take_command<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a str, &'a [u8])> {
    let (kind, name_len) = (input.try_get_u8().ok()?, input.try_get_u8().ok()?);
    let records_len = input.try_get_u32_le().ok()?;
    let vhost_name = str::from_utf8(input.split_off(..name_len.into())?).ok()?;
    Some((kind, vhost_name, input.split_off(..records_len as usize)?))
}

/// Applies `journal` to the retained messages that `find_by_vhost` returns.
pub(crate) fn replay_journal<'a>(
    mut journal: &[u8],
    find_by_vhost: impl Fn(&str) -> Option<&'a RetainedMessages>,
) {
    while let Some((kind, vhost_name, records)) = take_command(&mut journal) {
        let Some(retained) = find_by_vhost(vhost_name) else { continue };
        let index = &mut retained.state.write().index;
        if kind == CLEAR {
            *index = Default::default();
        }
        for (key, entry) in iter_records(records) {
            index.set(key, Some(entry).filter(|entry| *entry != REMOVED));
        }
    }
}

/// Adds the retained messages of the vhosts that `list_vhosts` returns to `checkpoint`, and returns their blobs.
pub(crate) fn save_snapshot(
    store: &Store,
    checkpoint: &mut Checkpoint<'_>,
    list_vhosts: impl FnOnce() -> Vec<Arc<Vhost>>,
) -> Result<Vec<BlobId>> {
    let (taken_at, mut blobs) = (store.append().sync_position(), Vec::new());
    for vhost in list_vhosts() {
        let retained = &vhost.retained;
        retained.for_each_chunk(|records| {
            blobs.extend(iter_records(records).map(|(_, entry)| entry.blob));
            checkpoint.add_snapshot(
                JOURNAL_ID,
                taken_at,
                &encode_command(SET, &retained.vhost_name, records),
            )
        })?;
    }
    Ok(blobs)
}

impl RetainedMessages {
    /// Passes all records to `callback` in chunks, and holds no lock during the call.
    pub(super) fn for_each_chunk(
        &self,
        mut callback: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut records, mut next_key) = (Vec::new(), Some(Box::default()));
        while let Some(start) = next_key {
            next_key = self.state.read().index.copy_records(&start, &mut records);
            if records.len() >= SNAPSHOT_CHUNK_BYTES || next_key.is_none() && !records.is_empty() {
                callback(&records)?;
                records.clear();
            }
        }
        Ok(())
    }
}
