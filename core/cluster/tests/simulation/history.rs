//! Records all publishes, confirms and deliveries, and checks their consistency.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use trivium_broker::Delivery;

use crate::load::{BACKLOG, WORK};

/// A publisher's number, and the message's sequence number from that publisher.
pub type MessageId = (u64, u64);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Faults,
    /// Nothing more is published, and all is consumed.
    Draining,
}

#[derive(Default)]
pub struct HistoryChecker {
    pub stage: Cell<Stage>,
    publisher_count: Cell<u64>,
    sent: RefCell<BTreeSet<MessageId>>,
    /// The confirmed messages of each queue that no consumer has acknowledged.
    outstanding: RefCell<BTreeSet<(&'static str, MessageId)>>,
    acknowledged: RefCell<BTreeSet<(&'static str, MessageId)>>,
    /// Each message's sequence number in the queues that it is routed to directly.
    sequences: RefCell<BTreeMap<(&'static str, MessageId), u64>>,
    pub confirmed: Cell<u64>,
}

/// Builds a body that repeats the message id and varies in length, so that mixed bodies are
/// detected.
fn build_body((publisher, number): MessageId) -> Vec<u8> {
    format!("{publisher} {number} ").repeat(1 + (number % 7) as usize * 3).into()
}

impl HistoryChecker {
    pub fn new_publisher(&self) -> u64 {
        self.publisher_count.replace(self.publisher_count.get() + 1)
    }

    pub fn record_publish(&self, id: MessageId) -> Vec<u8> {
        self.sent.borrow_mut().insert(id);
        build_body(id)
    }

    pub fn record_confirm(&self, id: MessageId, queues: &[&'static str]) {
        self.confirmed.set(self.confirmed.get() + 1);
        let outstanding = queues.iter().map(|&queue| (queue, id));
        self.outstanding
            .borrow_mut()
            .extend(outstanding.filter(|entry| !self.acknowledged.borrow().contains(entry)));
    }

    pub fn record_delivery(&self, queue: &'static str, delivery: &Delivery, is_acknowledged: bool) {
        let bytes = delivery.message.parts().body;
        let mut numbers =
            str::from_utf8(bytes).unwrap().split(' ').map(|number| number.parse().unwrap());
        let id = (numbers.next().unwrap(), numbers.next().unwrap());
        assert!(
            self.sent.borrow().contains(&id) && bytes == build_body(id),
            "{id:?} was never published, or its body is corrupt"
        );
        if [BACKLOG, WORK].contains(&queue) {
            let sequence =
                *self.sequences.borrow_mut().entry((queue, id)).or_insert(delivery.sequence);
            assert_eq!(sequence, delivery.sequence, "{id:?} is in {queue} twice");
        }
        if is_acknowledged {
            self.outstanding.borrow_mut().remove(&(queue, id));
            self.acknowledged.borrow_mut().insert((queue, id));
        }
    }

    /// Returns up to five confirmed messages that have not been acknowledged.
    pub fn list_missing(&self) -> Vec<(&'static str, MessageId)> {
        self.outstanding.borrow().iter().take(5).copied().collect()
    }

    /// Checks that each publisher's messages were enqueued in order, with distinct sequence
    /// numbers.
    pub fn check_order(&self) {
        let sequences = self.sequences.borrow();
        for pair in Vec::from_iter(sequences.iter()).windows(2) {
            let [((queue, a), earlier), ((other, b), later)] = pair else { continue };
            assert!(
                queue != other || a.0 != b.0 || earlier < later,
                "{b:?} is before {a:?} in {queue}"
            );
        }
        let distinct =
            BTreeSet::from_iter(sequences.iter().map(|((queue, _), sequence)| (queue, sequence)));
        assert_eq!(distinct.len(), sequences.len(), "two messages have the same sequence number");
    }
}
