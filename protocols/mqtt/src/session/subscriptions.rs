//! A session's subscriptions, and their combined options for a message.

use smallvec::SmallVec;
use trivium_broker::{Table, TableBuf};

use super::matching::{SubscriptionEntry, for_each_match};
use crate::limits::{
    FILTER_BYTES_MAX, FILTER_LEVEL_BYTES, SHARED_SUBSCRIPTIONS_MAX, SUBSCRIPTIONS_MAX,
};
use crate::records::{RecordError, get_integer_field};
use crate::topic::{Filter, SHARE_PREFIX};
use crate::wire::{QoS, SubscriptionOptions};

/// Sorted by filter. Most sessions have one or two subscriptions, so the layout is optimized for
/// size.
#[derive(Default)]
pub struct Subscriptions {
    list: SmallVec<[SubscriptionEntry; 1]>,
    estimated_bytes: u32,
    /// These two flags only select the slow path, so they may stay set after their subscription is
    /// removed.
    had_no_local_option: bool,
    had_identifier: bool,
}

impl Subscriptions {
    /// Whether the limits allow one more subscription, with `filter`.
    pub fn has_capacity_for(&self, filter: Filter<'_>) -> bool {
        let count_shared = || {
            let start = self.list.partition_point(|(filter, _)| **filter < *SHARE_PREFIX);
            self.list[start..].partition_point(|(filter, _)| filter.starts_with(SHARE_PREFIX))
        };
        self.list.len() < SUBSCRIPTIONS_MAX
            && self.estimated_bytes + estimate_bytes(filter) <= FILTER_BYTES_MAX
            && (!filter.is_shared() || count_shared() < SHARED_SUBSCRIPTIONS_MAX)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Filter<'_>, SubscriptionOptions)> {
        self.list.iter().map(|(filter, options)| (Filter::new_unchecked(filter), *options))
    }

    pub fn get(&self, filter: Filter<'_>) -> Option<SubscriptionOptions> {
        self.find_index(filter).ok().map(|index| self.list[index].1)
    }

    /// Adds a subscription, or replaces the one with that filter.
    pub fn insert(&mut self, filter: Filter<'_>, options: SubscriptionOptions) {
        match self.find_index(filter) {
            Ok(index) => self.list[index].1 = options,
            Err(index) => {
                self.list.insert(index, (filter.as_str().into(), options));
                self.estimated_bytes += estimate_bytes(filter);
            }
        }
        self.had_no_local_option |= options.no_local;
        self.had_identifier |= options.identifier != 0;
    }

    pub fn remove(&mut self, filter: Filter<'_>) {
        if let Ok(index) = self.find_index(filter) {
            self.list.remove(index);
            self.estimated_bytes -= estimate_bytes(filter);
        }
        if self.list.is_empty() {
            *self = Self::default();
        }
    }

    #[inline]
    pub fn has_no_local_option(&self) -> bool {
        self.had_no_local_option
    }

    #[inline]
    pub fn has_identifier(&self) -> bool {
        self.had_identifier
    }

    /// Merges the options of the unshared subscriptions that match `topic`, and appends their
    /// identifiers to `identifiers`. Returns `None` if the message `is_own` and all of them have No
    /// Local. A message with no match was queued under a removed subscription, and is delivered as
    /// published.
    pub fn merge_options(
        &self,
        topic: &[u8],
        is_own: bool,
        identifiers: &mut Vec<u32>,
    ) -> Option<SubscriptionOptions> {
        let (mut merged, mut is_excluded) = (None::<SubscriptionOptions>, false);
        for_each_match(&self.list, topic, |options| {
            if is_own && options.no_local {
                is_excluded = true;
                return;
            }
            let merged = merged.get_or_insert_default();
            merged.qos = merged.qos.max(options.qos);
            merged.retain_as_published |= options.retain_as_published;
            identifiers.extend(Some(options.identifier).filter(|&identifier| identifier != 0));
        });
        merged.or((!is_excluded).then_some(SubscriptionOptions {
            qos: QoS::ExactlyOnce,
            ..SubscriptionOptions::default()
        }))
    }

    /// Whether an unshared subscription matches `topic`.
    pub fn has_match(&self, topic: &[u8]) -> bool {
        let mut is_matched = false;
        for_each_match(&self.list, topic, |_| is_matched = true);
        is_matched
    }

    fn find_index(&self, filter: Filter<'_>) -> Result<usize, usize> {
        self.list.binary_search_by_key(&filter.as_str(), |(filter, _)| filter)
    }
}

fn estimate_bytes(filter: Filter<'_>) -> u32 {
    let text = filter.as_str();
    (text.len() + text.split('/').count() * FILTER_LEVEL_BYTES) as u32
}

/// The stored record of a subscription.
impl SubscriptionOptions {
    pub fn encode(self) -> TableBuf {
        TableBuf::default()
            .with("qos", self.qos as i64)
            .with("no_local", self.no_local)
            .with("retain_as_published", self.retain_as_published)
            .with("identifier", i64::from(self.identifier))
    }

    pub fn decode(value: &[u8]) -> Result<Self, RecordError> {
        let record = Table::parse(value).map_err(RecordError::InvalidTable)?;
        Ok(Self {
            qos: QoS::from_bits(get_integer_field(record, "qos")? as u8)
                .map_err(|_| RecordError::InvalidField("qos"))?,
            no_local: record.is_set("no_local"),
            retain_as_published: record.is_set("retain_as_published"),
            identifier: get_integer_field(record, "identifier")? as u32,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_subscriptions_have_separate_limit() {
        let mut subscriptions = Subscriptions::default();
        let shared = (0..SHARED_SUBSCRIPTIONS_MAX).map(|number| format!("$share/g/{number}"));
        for text in ["#", "$share", "a"].map(String::from).into_iter().chain(shared) {
            assert!(subscriptions.has_capacity_for(Filter::new_unchecked(&text)), "{text}");
            subscriptions.insert(Filter::new_unchecked(&text), SubscriptionOptions::default());
        }
        assert!(!subscriptions.has_capacity_for(Filter::new_unchecked("$share/h/a")));
        assert!(subscriptions.has_capacity_for(Filter::new_unchecked("b")));
    }
}
