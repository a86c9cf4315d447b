//! Detects that this node's disk is slow, hung or full, so that it gives up what it leads.
//!
//! Durations are counted in ticks of this task, so a pause of the whole process counts as one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::NodeContext;

const TICK: Duration = Duration::from_millis(100);

/// The disk is faulty once a write has taken this many ticks.
const HUNG_TICKS: u32 = 10;

/// It is also faulty after `SLOW_WRITE_COUNT` consecutive writes of at least `SLOW_TICKS` each.
const SLOW_TICKS: u32 = 4;
const SLOW_WRITE_COUNT: u32 = 3;

/// It is healthy again after this many consecutive faster writes, which take about 5 s.
const FAST_WRITE_COUNT: u32 = 25;

/// A faulty disk is tested by deleting this key, which never has a value.
const PROBE_KEY: &[u8] = b"p";

pub async fn monitor_disk(context: Arc<NodeContext>) {
    let (store, mut slow_count, mut fast_count) = (context.broker_handle.store(), 0, 0);
    loop {
        sleep(TICK).await;
        if context.own_status.borrow().disk_fault.is_some() {
            context.broker_handle.put_value(PROBE_KEY, None);
        }
        let (position, mut tick_count) = (store.append().sync_position(), 0);
        while !store.is_synced(position) {
            sleep(TICK).await;
            tick_count += 1;
            if tick_count == HUNG_TICKS {
                context.set_disk_fault(Some("a write to its disk has not completed in a second"));
            }
        }
        (slow_count, fast_count) = match tick_count {
            0 => (slow_count, fast_count),
            1..SLOW_TICKS => (0, fast_count + 1),
            _ => (slow_count + 1, 0),
        };
        if slow_count == SLOW_WRITE_COUNT {
            context.set_disk_fault(Some("writes to its disk take over 300 ms"));
        } else if fast_count == FAST_WRITE_COUNT {
            context.set_disk_fault(None);
            fast_count = 0;
        }
    }
}

impl NodeContext {
    fn set_disk_fault(&self, fault: Option<&str>) {
        self.update_status(|status| {
            match (std::mem::replace(&mut status.disk_fault, fault.map(Into::into)), fault) {
                (None, Some(fault)) => {
                    tracing::warn!("this node gives up its leaderships: {fault}")
                }
                (Some(_), None) => tracing::info!("the disk is healthy again"),
                _ => {}
            }
        });
    }
}
