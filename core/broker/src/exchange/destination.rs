//! Binding destinations, and a set of them.

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::model::ids::Id;

/// A boolean binding argument. A message that reaches a queue only through such bindings is
/// queued as if it were transient.
pub const BEST_EFFORT: &str = "x-best-effort";

/// The target of one binding: a queue or an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub(crate) binding: Id,
    pub(crate) target: Id,
    pub(crate) is_exchange: bool,
    pub(crate) is_best_effort: bool,
    /// The last deduplication condition on the path to this destination, or zero for none. It is
    /// set after the router returns, and encoded as in
    /// [`RouteTarget`](crate::vhost::routing::RouteTarget).
    pub(crate) condition: u32,
}

impl Destination {
    /// Creates a destination without a binding: a queue of the default exchange, or an alternate
    /// exchange.
    #[inline]
    pub(crate) fn implicit(target: Id, is_exchange: bool) -> Self {
        Self { binding: target, target, is_exchange, is_best_effort: false, condition: 0 }
    }
}

/// A set of destinations that is compact for a single one, as most keys have, and fast for 100,000.
#[derive(Debug, Default)]
pub struct DestinationSet(SetStorage);

#[derive(Debug, Default)]
enum SetStorage {
    #[default]
    None,
    One(Destination),
    Many(Box<IndexSet<Destination, RandomState>>),
}

impl DestinationSet {
    /// Adds a destination.
    pub fn insert(&mut self, destination: Destination) {
        match &mut self.0 {
            SetStorage::None => self.0 = SetStorage::One(destination),
            SetStorage::One(first) => {
                self.0 = SetStorage::Many(Box::new([*first, destination].into_iter().collect()))
            }
            SetStorage::Many(destinations) => drop(destinations.insert(destination)),
        }
    }

    /// Removes a destination.
    pub fn remove(&mut self, destination: Destination) {
        let is_emptied = match &mut self.0 {
            SetStorage::None => false,
            SetStorage::One(single) => *single == destination,
            SetStorage::Many(destinations) => {
                destinations.swap_remove(&destination) && destinations.is_empty()
            }
        };
        if is_emptied {
            self.0 = SetStorage::None;
        }
    }

    #[inline]
    pub(super) fn add_to(&self, output: &mut Vec<Destination>) {
        match &self.0 {
            SetStorage::None => {}
            SetStorage::One(single) => output.push(*single),
            SetStorage::Many(destinations) => output.extend(destinations.iter()),
        }
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        matches!(self.0, SetStorage::None)
    }
}
