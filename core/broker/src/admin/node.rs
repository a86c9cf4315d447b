//! The node's resources, and its global parameters.

use std::sync::atomic::Ordering::Relaxed;

use trivium_store::SyncTimes;

use super::Admin;
use crate::auth::user::Tag;
use crate::context::alarms::Alarm;
use crate::context::catalog_command::CatalogCommand;
use crate::context::parameters::{
    CLUSTER_NAME, IMPORT_RECORD_PREFIX, SHARED_IMPORT_RECORD, encode_text,
};
use crate::model::clock::Timestamp;
use crate::model::error::{Result, broker_error};
use crate::model::limits::NAME_BYTES_MAX;

/// The status of the node. The values are at most 100 ms old.
#[derive(Clone, Debug)]
pub struct NodeStatus {
    /// When the node started.
    pub started_at: Timestamp,
    /// The memory that the process uses.
    pub memory_bytes: u64,
    /// The memory above which publishers are blocked.
    pub memory_limit_bytes: u64,
    /// The memory of the machine, or of the process's control group.
    pub machine_memory_bytes: u64,
    /// The part of the used memory that holds messages.
    pub cached_bytes: u64,
    /// The free space on the data directory's disk.
    pub disk_free_bytes: u64,
    /// The free space below which publishers are blocked.
    pub disk_free_limit_bytes: u64,
    /// The histogram of the log's sync durations.
    pub syncs: SyncTimes,
}

impl Admin {
    /// Lists the raised alarms. Any user may see why publishers are blocked.
    pub fn alarms(&self) -> Vec<Alarm> {
        let alarms = &self.broker.context().alarms;
        [Alarm::Memory, Alarm::Disk].into_iter().filter(|&alarm| alarms.is_on(alarm)).collect()
    }

    /// Returns the node's status.
    pub fn node(&self) -> Result<NodeStatus> {
        self.require(Tag::Monitoring)?;
        let context = self.broker.context();
        let (memory, disk) =
            (context.alarms.get_gauge(Alarm::Memory), context.alarms.get_gauge(Alarm::Disk));
        Ok(NodeStatus {
            started_at: context.started_at,
            memory_bytes: memory.bytes.load(Relaxed),
            memory_limit_bytes: memory.limit_bytes.load(Relaxed),
            machine_memory_bytes: context.machine_memory_bytes,
            cached_bytes: context.cached_bytes.load(Relaxed),
            disk_free_bytes: disk.bytes.load(Relaxed),
            disk_free_limit_bytes: disk.limit_bytes.load(Relaxed),
            syncs: context.store.sync_times(),
        })
    }

    /// Sets the threshold of `alarm` to `bytes`, until the next restart.
    pub fn set_limit(&self, alarm: Alarm, bytes: u64) -> Result<()> {
        self.require(Tag::Administrator)?;
        self.broker.context().alarms.get_gauge(alarm).limit_bytes.store(bytes, Relaxed);
        self.broker.evaluate_alarm(alarm);
        Ok(())
    }

    /// Lists the global parameters, sorted by name. Their values are opaque to the core.
    pub fn parameters(&self) -> Result<Vec<(String, Vec<u8>)>> {
        self.require(Tag::Policymaker).or_else(|_| self.require(Tag::Monitoring))?;
        Ok(self.broker.context().parameters.list_global())
    }

    /// Sets a global parameter, and returns whether it is new.
    pub fn set_parameter(&self, name: &str, value: &[u8]) -> Result<bool> {
        self.require(Tag::Administrator)?;
        check_parameter_name(name)?;
        let value = Some(value.to_vec().into());
        Ok(self
            .broker
            .submit_command(CatalogCommand::SetParameter { name: name.into(), value })?
            .is_created_or_removed)
    }

    /// Sets the name that [`Broker::get_cluster_name`](crate::Broker::get_cluster_name) returns.
    pub fn set_cluster_name(&self, name: &str) -> Result<()> {
        self.set_parameter(CLUSTER_NAME, &encode_text(name)).map(drop)
    }

    /// Removes a global parameter.
    pub fn delete_parameter(&self, name: &str) -> Result<()> {
        self.require(Tag::Administrator)?;
        check_parameter_name(name)?;
        let existed = self
            .broker
            .submit_command(CatalogCommand::SetParameter { name: name.into(), value: None })?
            .is_created_or_removed;
        existed.then_some(()).ok_or_else(|| broker_error!(NotFound, "no global parameter '{name}'"))
    }

    /// The name of the import record that a data directory has, empty, from its first start. The
    /// directory of a release that kept no import records lacks it.
    pub const SHARED_IMPORT_RECORD: &str = SHARED_IMPORT_RECORD;

    /// The records of imported definitions files, by name. Their values are opaque to the core. In
    /// a cluster, it first waits until this node has applied all earlier changes.
    pub fn get_import_records(&self) -> Result<Vec<(String, String)>> {
        self.require(Tag::Administrator)?;
        if self.broker.is_clustered() {
            // No record has an empty name, so this changes nothing.
            self.broker.submit_command(CatalogCommand::SetParameter {
                name: IMPORT_RECORD_PREFIX.into(),
                value: None,
            })?;
        }
        Ok(self.broker.context().parameters.get_import_records())
    }

    /// Sets an import record.
    pub fn set_import_record(&self, name: &str, value: &str) -> Result<()> {
        self.require(Tag::Administrator)?;
        let (name, value) = ([IMPORT_RECORD_PREFIX, name].concat(), encode_text(value).into());
        self.broker
            .submit_command(CatalogCommand::SetParameter { name, value: Some(value) })
            .map(drop)
    }
}

fn check_parameter_name(name: &str) -> Result<()> {
    if name.starts_with(IMPORT_RECORD_PREFIX) {
        return Err(broker_error!(PreconditionFailed, "the parameter name {name:?} is reserved"));
    }
    crate::model::message::check_len("parameter name", name.as_bytes(), NAME_BYTES_MAX)
}
