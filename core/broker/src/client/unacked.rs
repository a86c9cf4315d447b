//! The deliveries of one channel that wait for an acknowledgement.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::model::clock::Timestamp;
use crate::model::ids::SubscriptionId;
use crate::queue::storage::InFlightSlot;

/// An unacknowledged delivery, and its slot in its queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnackedDelivery {
    pub tag: u64,
    pub subscription: SubscriptionId,
    pub slot: InFlightSlot,
    /// When the acknowledgement timeout expires.
    pub ack_deadline: Timestamp,
}

/// Deliveries in tag order. One that is settled out of order leaves a gap, so any order is cheap.
#[derive(Default)]
pub(crate) struct UnackedDeliveries {
    /// Each delivery, and whether it is still outstanding. The first always is.
    deliveries: VecDeque<(UnackedDelivery, bool)>,
    /// `None` for a client that settles in order.
    out_of_order: Option<Box<OutOfOrderState>>,
}

#[derive(Default)]
struct OutOfOrderState {
    gap_count: usize,
    index: SubscriptionIndex,
}

/// Each subscription's tags, in order. It is updated lazily, so that it adds no cost to a delivery.
#[derive(Default)]
struct SubscriptionIndex {
    /// All outstanding tags up to `last_tag`, and some settled ones.
    tags: HashMap<SubscriptionId, VecDeque<u64>>,
    len: usize,
    last_tag: u64,
}

impl UnackedDeliveries {
    #[inline]
    pub fn len(&self) -> usize {
        self.deliveries.len()
            - self.out_of_order.as_ref().map_or(0, |out_of_order| out_of_order.gap_count)
    }

    #[inline]
    pub fn push(&mut self, delivery: UnackedDelivery) {
        self.deliveries.push_back((delivery, true));
    }

    pub fn iter(&self) -> impl Iterator<Item = UnackedDelivery> {
        self.deliveries
            .iter()
            .filter(|(_, is_outstanding)| *is_outstanding)
            .map(|(delivery, _)| *delivery)
    }

    pub fn get(&self, tag: u64) -> Option<UnackedDelivery> {
        self.find_index(tag).map(|index| self.deliveries[index].0)
    }

    #[inline]
    pub fn take(&mut self, tag: u64) -> Option<UnackedDelivery> {
        if let Some(first) = self.take_first_if(|first| first.tag == tag) {
            return Some(first);
        }
        let index = self.find_index(tag)?;
        let delivery = self.deliveries[index].0;
        self.deliveries[index].1 = false;
        let out_of_order = self.out_of_order.get_or_insert_default();
        out_of_order.gap_count += 1;
        if 2 * out_of_order.gap_count > self.deliveries.len() {
            out_of_order.gap_count = 0;
            self.deliveries.retain(|&(_, is_outstanding)| is_outstanding);
        }
        Some(delivery)
    }

    #[inline]
    pub fn take_first_if(
        &mut self,
        predicate: impl FnOnce(&UnackedDelivery) -> bool,
    ) -> Option<UnackedDelivery> {
        let (delivery, _) = self.deliveries.pop_front_if(|(first, _)| predicate(first))?;
        if let Some(out_of_order) = &mut self.out_of_order {
            while self.deliveries.pop_front_if(|(_, is_outstanding)| !*is_outstanding).is_some() {
                out_of_order.gap_count -= 1;
            }
        }
        Some(delivery)
    }

    /// Takes the deliveries of the subscription `id` up to the tag `last`, in order, without
    /// scanning those of others.
    #[inline]
    pub fn take_for_subscription(
        &mut self,
        id: SubscriptionId,
        last: u64,
        mut callback: impl FnMut(UnackedDelivery),
    ) {
        let is_selected =
            |delivery: &UnackedDelivery| delivery.tag <= last && delivery.subscription == id;
        std::iter::from_fn(|| self.take_first_if(is_selected)).for_each(&mut callback);
        if self.deliveries.front().is_some_and(|(first, _)| first.tag <= last) {
            let index = &mut self.out_of_order.get_or_insert_default().index;
            index.index_new_deliveries(&self.deliveries);
            index.take(id, last).into_iter().filter_map(|tag| self.take(tag)).for_each(callback);
        }
    }

    /// Makes deliveries that were taken outstanding again.
    pub fn reinsert(&mut self, mut taken: Vec<UnackedDelivery>) {
        taken.sort_unstable_by_key(|delivery| delivery.tag);
        let (out_of_order, mut unplaced) = (self.out_of_order.get_or_insert_default(), Vec::new());
        for delivery in taken.into_iter().rev() {
            out_of_order.index.reinsert(delivery);
            match self.deliveries.binary_search_by_key(&delivery.tag, |(delivery, _)| delivery.tag)
            {
                Ok(gap) => {
                    (self.deliveries[gap].1, out_of_order.gap_count) =
                        (true, out_of_order.gap_count - 1)
                }
                Err(0) => self.deliveries.push_front((delivery, true)),
                Err(_) => unplaced.push((delivery, true)),
            }
        }
        if !unplaced.is_empty() {
            self.deliveries.extend(unplaced);
            self.deliveries.make_contiguous().sort_by_key(|(delivery, _)| delivery.tag);
        }
    }

    pub fn shrink(&mut self) {
        if self.deliveries.is_empty() {
            *self = Self::default();
        }
    }

    fn find_index(&self, tag: u64) -> Option<usize> {
        let index =
            self.deliveries.binary_search_by_key(&tag, |(delivery, _)| delivery.tag).ok()?;
        self.deliveries[index].1.then_some(index)
    }
}

impl SubscriptionIndex {
    fn index_new_deliveries(&mut self, deliveries: &VecDeque<(UnackedDelivery, bool)>) {
        if self.len > 2 * deliveries.len() {
            *self = Self::default();
        }
        let known = deliveries.partition_point(|(delivery, _)| delivery.tag <= self.last_tag);
        for (delivery, _) in deliveries.range(known..) {
            self.tags.entry(delivery.subscription).or_default().push_back(delivery.tag);
            (self.len, self.last_tag) = (self.len + 1, delivery.tag);
        }
    }

    fn take(&mut self, id: SubscriptionId, last: u64) -> Vec<u64> {
        let Some(tags) = self.tags.get_mut(&id) else { return Vec::new() };
        let taken = Vec::from_iter(tags.drain(..tags.partition_point(|&tag| tag <= last)));
        if tags.is_empty() {
            self.tags.remove(&id);
        }
        self.len -= taken.len();
        taken
    }

    fn reinsert(&mut self, delivery: UnackedDelivery) {
        if delivery.tag <= self.last_tag {
            let tags = self.tags.entry(delivery.subscription).or_default();
            if let Err(index) = tags.binary_search(&delivery.tag) {
                tags.insert(index, delivery.tag);
                self.len += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn create_delivery(tag: u64, subscription: u32) -> UnackedDelivery {
        let subscription = SubscriptionId(subscription);
        UnackedDelivery {
            tag,
            subscription,
            slot: InFlightSlot::default(),
            ack_deadline: Timestamp::NEVER,
        }
    }

    #[test]
    fn settling_and_rolling_back_in_any_order_matches_a_map() {
        for mut random in (0..200).map(fastrand::Rng::with_seed) {
            let (mut unacked, mut model) = (UnackedDeliveries::default(), BTreeMap::new());
            let mut claimed = Vec::new();
            for tag in 1..400 {
                let (id, random_tag) = (random.u32(..3), random.u64(..=tag));
                let (mut taken, mut expected) = (Vec::new(), Vec::new());
                match random.u8(..10) {
                    0 | 1 => {
                        taken.extend(unacked.take(random_tag));
                        expected.extend(model.remove_entry(&random_tag));
                    }
                    2 => {
                        unacked.take_for_subscription(SubscriptionId(id), random_tag, |delivery| {
                            taken.push(delivery)
                        });
                        expected.extend(
                            model.extract_if(..=random_tag, |_, subscription| *subscription == id),
                        );
                    }
                    3 => {
                        model.extend(claimed.iter().map(|delivery: &UnackedDelivery| {
                            (delivery.tag, delivery.subscription.0)
                        }));
                        unacked.reinsert(std::mem::take(&mut claimed));
                    }
                    _ => {
                        unacked.push(create_delivery(tag, id));
                        model.insert(tag, id);
                    }
                }
                assert!(
                    taken
                        .iter()
                        .map(|delivery| (delivery.tag, delivery.subscription.0))
                        .eq(expected)
                );
                assert!(unacked.iter().map(|delivery| delivery.tag).eq(model.keys().copied()));
                assert_eq!(unacked.len(), model.len());
                claimed.extend(taken.into_iter().filter(|_| random.bool()));
                unacked.shrink();
            }
        }
    }

    /// Scanning the other subscription's deliveries on each settlement would make this quadratic.
    #[test]
    fn settling_does_not_scan_deliveries_of_other_subscriptions() {
        let mut unacked = UnackedDeliveries::default();
        (0..500_000).for_each(|tag| unacked.push(create_delivery(tag, 0)));
        for tag in 500_000..600_000 {
            unacked.push(create_delivery(tag, 1));
            let mut taken = Vec::new();
            unacked.take_for_subscription(SubscriptionId(1), tag, |delivery| taken.push(delivery));
            unacked.reinsert(taken);
            unacked.take_for_subscription(SubscriptionId(1), tag, drop);
        }
        assert_eq!(unacked.len(), 500_000);
    }
}
