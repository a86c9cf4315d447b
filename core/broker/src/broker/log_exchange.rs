//! The broker's log, as messages on `amq.rabbitmq.log` in the default vhost.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Broker;
use crate::model::clock::Timestamp;
use crate::model::ids::DEFAULT_VHOST;
use crate::model::message::properties::Properties;
use crate::model::message::table::TableBuf;
use crate::model::message::{Message, Parts};
use crate::queue::guard::DeferredWork;
use crate::vhost::Vhost;
use crate::vhost::exchanges::LOG_EXCHANGE;
use crate::vhost::routing::batch::PublishBatch;

/// The most lines that wait to be published. Further lines appear only in the log itself.
const PENDING_LINES_MAX: usize = 4096;

thread_local! {
    /// Lines logged while a line is being published are not published, which prevents an endless
    /// loop.
    static IS_PUBLISHING: Cell<bool> = const { Cell::new(false) };
}

/// Publishes log lines. It does not keep its broker alive.
#[derive(Clone)]
pub struct LogExchange {
    broker: std::sync::Weak<crate::broker::BrokerInner>,
    pending_count: Arc<AtomicUsize>,
}

impl Broker {
    /// Returns a handle for publishing the process's log.
    pub fn log_exchange(&self) -> LogExchange {
        LogExchange { broker: Arc::downgrade(&self.0), pending_count: Arc::default() }
    }
}

impl LogExchange {
    /// Publishes `line` with the routing key `level`. That happens on another thread, since a line
    /// may be logged under any lock.
    pub fn publish(&self, level: &'static str, line: String) {
        let Some(shared) = self.broker.upgrade().filter(|_| !IS_PUBLISHING.get()) else { return };
        if self.pending_count.fetch_add(1, Relaxed) >= PENDING_LINES_MAX {
            self.pending_count.fetch_sub(1, Relaxed);
            return;
        }
        let log_exchange = self.clone();
        shared.context.timers.schedule(Timestamp(0), move || {
            log_exchange.pending_count.fetch_sub(1, Relaxed);
            if let Some(vhost) = log_exchange
                .broker
                .upgrade()
                .and_then(|shared| Broker(shared).find_vhost(DEFAULT_VHOST))
            {
                IS_PUBLISHING.set(true);
                route_line(&vhost, level, &line);
                IS_PUBLISHING.set(false);
            }
        });
    }
}

fn route_line(vhost: &Vhost, level: &str, line: &str) {
    let Ok(exchange) = vhost.find_exchange(LOG_EXCHANGE) else { return };
    let settings = &vhost.context.settings;
    let headers = TableBuf::default().with("node", settings.node_name.as_str());
    let properties = Properties {
        content_type: Some(b"text/plain"),
        timestamp: Some(settings.clock.get_wall_time().0 / 1000),
        headers: Some(headers.as_table()),
        ..Properties::default()
    };
    let parts = Parts {
        exchange: LOG_EXCHANGE.as_bytes(),
        key: level.as_bytes(),
        body: line.as_bytes(),
        ..Parts::default()
    };
    let (mut batch, mut deferred) = (PublishBatch::default(), DeferredWork::default());
    // An unroutable line does not count as discarded.
    let _ = batch.route_and_add(
        vhost,
        &exchange,
        Message::from_checked_parts(parts, &properties, false),
    );
    batch.enqueue(&vhost.context, &mut deferred);
    deferred.run(vhost);
}
