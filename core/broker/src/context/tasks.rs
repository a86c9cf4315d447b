//! Futures that no connection polls, such as the cleanup after a client has disconnected.
//!
//! They run on the timer thread, so they must not block.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::BrokerContext;
use crate::model::clock::Timestamp;

/// A boxed future that any thread may poll.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The futures that wait to be woken. Wakers do not own them, so closing the broker drops them all.
#[derive(Default)]
pub(crate) struct Tasks(Mutex<TaskTable>);

#[derive(Default)]
struct TaskTable {
    futures: HashMap<u64, BoxFuture<()>>,
    last_id: u64,
    is_closed: bool,
}

impl TaskTable {
    /// Returns `future` if the table is closed, so that it is dropped outside the lock.
    fn insert(&mut self, id: u64, future: BoxFuture<()>) -> Option<BoxFuture<()>> {
        if self.is_closed { Some(future) } else { self.futures.insert(id, future) }
    }
}

struct TaskWaker {
    context: Weak<BrokerContext>,
    id: u64,
}

impl Tasks {
    /// Drops all futures, and any that is spawned later. They may own the broker, which would then leak.
    pub fn close(&self) {
        let closed_table = TaskTable { is_closed: true, ..TaskTable::default() };
        let table = std::mem::replace(&mut *self.0.lock(), closed_table);
        drop(table);
    }
}

impl BrokerContext {
    /// Runs `future` to its end. The caller may hold any lock, since it is not polled on this thread.
    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Send + 'static) {
        let mut table = self.tasks.0.lock();
        table.last_id += 1;
        let id = table.last_id;
        let rejected = table.insert(id, Box::pin(future));
        drop((table, rejected));
        Arc::new(TaskWaker { context: Arc::downgrade(self), id }).wake();
    }
}

impl TaskWaker {
    /// Timer jobs run one at a time, so a wake-up during this poll finds the future in the table again.
    fn poll_task(self: Arc<Self>) {
        let Some(context) = self.context.upgrade() else { return };
        let Some(mut future) = context.tasks.0.lock().futures.remove(&self.id) else { return };
        let id = self.id;
        if future.as_mut().poll(&mut Context::from_waker(&self.into())).is_pending() {
            let rejected = context.tasks.0.lock().insert(id, future);
            drop(rejected);
        }
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(context) = self.context.upgrade() {
            context.timers.schedule(Timestamp(0), || self.poll_task());
        }
    }
}
