//! Global parameters: named values that tools store on the broker, such as the cluster's name. The
//! store key is `g` and the name. The records of imported definitions files are stored and
//! replicated in the same way, under reserved names.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use trivium_store::Store;

use crate::model::keyspace::KeyValueMap;

const PREFIX: u8 = b'g';

/// The parameter that holds the cluster's name.
pub(crate) const CLUSTER_NAME: &str = "cluster_name";

/// What the name of an import record starts with.
pub(crate) const IMPORT_RECORD_PREFIX: &str = "\0import/";

/// The import record that a data directory has from its first start.
pub(crate) const SHARED_IMPORT_RECORD: &str = "shared";

#[derive(Default)]
pub(crate) struct Parameters(Mutex<BTreeMap<String, Vec<u8>>>);

impl Parameters {
    /// The cluster name that an operator has set, if any.
    pub fn get_cluster_name(&self) -> Option<String> {
        decode_text(self.0.lock().get(CLUSTER_NAME)?)
    }

    pub fn restore(&self, values: &KeyValueMap) {
        let entries = values.scan_prefix(&[PREFIX]);
        self.0.lock().extend(
            entries.map(|(name, value)| (String::from_utf8_lossy(name).into(), value.into())),
        );
    }

    /// Stores an empty record, which shows that no import has happened without being recorded.
    pub fn initialize_import_records(&self, store: &Store) {
        let name = [IMPORT_RECORD_PREFIX, SHARED_IMPORT_RECORD].concat();
        self.set(store, &name, Some(&encode_text("")));
    }

    /// The global parameters, without the import records.
    pub fn list_global(&self) -> Vec<(String, Vec<u8>)> {
        let parameters = self.0.lock();
        let public = parameters.iter().filter(|(name, _)| !name.starts_with(IMPORT_RECORD_PREFIX));
        public.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// The import records, by their names without the prefix.
    pub fn get_import_records(&self) -> Vec<(String, String)> {
        let decode = |(name, value): (&String, &Vec<u8>)| {
            Some((name.strip_prefix(IMPORT_RECORD_PREFIX)?.into(), decode_text(value)?))
        };
        self.0.lock().iter().filter_map(decode).collect()
    }

    /// Sets `name` to `value`, or removes it if `value` is `None`. Returns whether it existed.
    pub fn set(&self, store: &Store, name: &str, value: Option<&[u8]>) -> bool {
        let (mut parameters, key) = (self.0.lock(), [&[PREFIX], name.as_bytes()].concat());
        store.append().set(&key, value);
        let old = match value {
            Some(value) => parameters.insert(name.into(), value.into()),
            None => parameters.remove(name),
        };
        old.is_some()
    }
}

/// A parameter's value is JSON.
pub(crate) fn encode_text(text: &str) -> Vec<u8> {
    serde_json::Value::from(text).to_string().into_bytes()
}

fn decode_text(value: &[u8]) -> Option<String> {
    serde_json::from_slice(value).ok()
}
