//! Digests of the definitions files that were imported at earlier starts.
//!
//! The nodes of a cluster get a changed file one at a time. Each node's record prevents its old
//! file from undoing the new one, and the shared record prevents the new one from being applied
//! twice.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest as _, Sha256};
use trivium_broker::admin::Admin;

use crate::error::{ApiError, Result};

/// A collision would hide a change of the file. With 96 bits there is none by chance.
const DIGEST_BYTES: usize = 12;

pub type Digest = [u8; DIGEST_BYTES];

/// The digest of each field's value, by the digest of its item's id and its name.
pub type ImportRecord = BTreeMap<Digest, Digest>;

pub fn compute_digest(bytes: impl AsRef<[u8]>) -> Digest {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

pub struct ImportHistory {
    /// The value of each field that any node applied last. `None` in a data directory of a release
    /// that kept no history.
    shared: Option<ImportRecord>,
    /// The record of the file that this node imported last.
    own: Option<ImportRecord>,
    /// The records of the files that the other nodes imported last.
    others: Vec<ImportRecord>,
}

impl ImportHistory {
    pub fn load(admin: &Admin) -> Result<Self> {
        let mut records = BTreeMap::new();
        for (name, value) in admin.get_import_records()? {
            records.insert(name, decode_record(&value)?);
        }
        let shared = records.remove(Admin::SHARED_IMPORT_RECORD);
        let own = records.remove(&get_own_record_name(admin));
        Ok(Self { shared, own, others: records.into_values().collect() })
    }

    /// Whether earlier imports may have happened without being recorded.
    pub fn is_unknown(&self) -> bool {
        self.shared.is_none()
    }

    /// Whether it is certain that no start has imported a file.
    pub fn is_empty(&self) -> bool {
        !self.is_unknown() && self.own.is_none() && self.others.is_empty()
    }

    /// Whether the field `key` was imported with `value`, so that it must not be applied again.
    pub fn contains(&self, key: &Digest, value: &Digest) -> bool {
        // A new node's file may be as old as that of any other node.
        let node_records = if self.own.is_some() { self.own.as_slice() } else { &self.others };
        self.shared.iter().chain(node_records).any(|record| record.get(key) == Some(value))
    }

    /// Stores `imported` as this node's record, and updates the shared record.
    pub fn save(&self, admin: &Admin, imported: &ImportRecord) -> Result<()> {
        let mut shared = self.shared.clone().unwrap_or_default();
        // An item that is removed from the file is new when it is added again.
        if let Some(own) = &self.own {
            shared.retain(|key, value| imported.contains_key(key) || own.get(key) != Some(value));
        }
        shared.extend(imported.iter().filter(|(key, value)| !self.contains(key, value)));
        if self.shared.as_ref() != Some(&shared) {
            admin.set_import_record(Admin::SHARED_IMPORT_RECORD, &encode_record(&shared))?;
        }
        if self.own.as_ref() != Some(imported) {
            admin.set_import_record(&get_own_record_name(admin), &encode_record(imported))?;
        }
        Ok(())
    }
}

/// A single node's name can change between starts, so it is not used.
fn get_own_record_name(admin: &Admin) -> String {
    let broker = admin.broker();
    format!("node/{}", if broker.is_clustered() { &*broker.settings().node_name } else { "" })
}

fn encode_record(record: &ImportRecord) -> String {
    let digests = record.iter().flat_map(|(key, value)| [key, value]);
    BASE64_STANDARD.encode(Vec::from_iter(digests.flatten().copied()))
}

fn decode_record(text: &str) -> Result<ImportRecord> {
    let bytes = BASE64_STANDARD.decode(text).map_err(ApiError::internal)?;
    let (digests, _) = bytes.as_chunks::<DIGEST_BYTES>();
    Ok(digests.as_chunks().0.iter().map(|&[key, value]| (key, value)).collect())
}
