//! Takes the cache back from queues that deliver nothing, when it is nearly full.

use std::sync::atomic::Ordering::Relaxed;

use trivium_store::Result;

use super::Broker;
use crate::context::alarms::Alarm;
use crate::queue::paging::WrittenBodies;

impl Broker {
    /// If memory is short, pages out each queue that has made no progress since the last call.
    /// Blocks on disk I/O.
    pub fn sweep_cache(&self) -> Result<()> {
        let context = self.context();
        let is_memory_short = context.cached_bytes.load(Relaxed)
            > context.settings.cache_bytes / 4 * 3
            || context.alarms.is_on(Alarm::Memory)
            || context.memory.large_bodies.reservations.has_waiters();
        if !is_memory_short || context.alarms.is_on(Alarm::Disk) {
            return Ok(());
        }
        let mut written_bodies = WrittenBodies::new(&context.store);
        for queue in self.list_queues() {
            queue.page_out_if_stalled(&mut written_bodies);
            if context.store.get_backpressure_position().is_some() {
                context.store.commit()?;
            }
        }
        Ok(())
    }
}
