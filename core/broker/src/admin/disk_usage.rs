//! Reports what occupies this node's disk.

use super::Admin;
use crate::auth::user::Tag;
use crate::broker::disk_usage::DiskUsage;
use crate::model::error::Result;

impl Admin {
    /// Measures what occupies this node's disk, in the vhosts that the user may see. It visits every
    /// queue, session and retained message of those vhosts.
    pub fn get_disk_usage(&self) -> Result<DiskUsage> {
        let mut usage = self.broker.measure_disk_usage(&self.select_vhosts(None)?);
        if self.user.has(Tag::Monitoring) {
            usage.file_system = Some(self.broker.measure_file_system()?);
        }
        Ok(usage)
    }
}
