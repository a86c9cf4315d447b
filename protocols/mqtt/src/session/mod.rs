//! A session: the broker's state for one client id, which may outlive a connection.
//!
//! Its messages are in an ordinary queue. The remaining state is here, and for a *stored* session,
//! one that began with an expiry above zero, also in [records](crate::records).

mod access;
mod in_flight;
mod matching;
mod subscriptions;
mod will;

use trivium_broker::{Broker, CommitToken, Table, TableBuf, Timestamp, User, Value};

pub use in_flight::{ExpectedPacket, InFlightPublish, InFlightState};
pub use subscriptions::Subscriptions;
pub use trivium_broker::ClientName as Name;
pub use will::Will;

use crate::records::{RecordError, RecordKey, get_integer_field};
use crate::store::SessionStore;
use crate::topic::Filter;
use crate::{queues, shared_subscriptions};

/// The Session Expiry Interval that means never.
pub const NEVER_EXPIRES: u32 = u32::MAX;

/// The field of a session's record with its publish sequence, until it has a record of in-flight state.
const PUBLISH_SEQUENCE: &str = "publish_sequence";

pub struct Session {
    pub name: Name,
    /// The user that connected last, as whom the will is published.
    pub user: Option<User>,
    /// The queue may hold messages that the user must not read, so only messages that match a
    /// current subscription are delivered.
    pub filters_deliveries: bool,
    pub is_stored: bool,
    /// The queue is created for the first subscription, since many clients only publish.
    pub has_queue: bool,
    pub expiry_s: u32,
    pub will: Option<Will>,
    pub subscriptions: Subscriptions,
    pub in_flight: InFlightState,
}

impl Session {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            user: None,
            filters_deliveries: false,
            is_stored: false,
            has_queue: false,
            expiry_s: 0,
            will: None,
            subscriptions: Subscriptions::default(),
            in_flight: InFlightState::default(),
        }
    }

    pub fn queue_name(&self) -> String {
        queues::get_session_queue_name(self.name.client_id())
    }

    pub fn is_member_of(&self, queue: &str) -> bool {
        let mut filters = self.subscriptions.iter().map(|(filter, _)| filter);
        filters.any(|filter| {
            filter.is_shared() && shared_subscriptions::get_queue_name(filter) == queue
        })
    }

    pub async fn publish_will(&mut self, store: &SessionStore) {
        let is_allowed = self.will.is_some() && store.may_publish_will(self).await;
        if let (Some(will), Some(user), true) = (self.will.take(), self.user.clone(), is_allowed) {
            let (broker, (vhost, client_id)) = (store.broker(), self.name.split());
            if let Some(mut client) = crate::connect_as_user(broker, vhost, user, Some(client_id)) {
                crate::log_cleanup_error(will.publish(broker, &mut client, client_id).await);
            }
        }
    }

    /// Publishes a pending will, deletes the session's queue and records, and resets `self` to a
    /// new session. The returned commit token covers these changes.
    pub async fn end(&mut self, store: &SessionStore) -> CommitToken {
        let broker = store.broker();
        let mut old = std::mem::replace(self, Self::new(self.name.clone()));
        let (vhost, client_id) = self.name.split();
        // An exclusive queue is deleted with its client, unless the client was on a failed node.
        if old.has_queue && store.has_records(&old) {
            crate::log_cleanup_error(broker.drop_queue(vhost, &old.queue_name()).await);
        }
        for (filter, _) in old.subscriptions.iter() {
            old.delete_subscription(store, filter);
            if filter.is_shared() {
                shared_subscriptions::leave_group(broker, &self.name, filter).await;
            }
        }
        old.publish_will(store).await;
        old.write_records(store, || {
            store.delete_record(RecordKey::InFlight { vhost, client_id });
            store.delete_record(RecordKey::Session { vhost, client_id })
        })
    }

    /// [Saves](Session::save) a session that has a connection.
    pub fn save_connected(&self, store: &SessionStore) -> CommitToken {
        self.save(store, None)
    }

    /// Stores the user, the expiry, the will, whether there is a queue, and `disconnected_at`,
    /// which is `None` while the session has a connection.
    pub fn save(&self, store: &SessionStore, disconnected_at: Option<Timestamp>) -> CommitToken {
        self.write_records(store, || {
            let (vhost, client_id) = self.name.split();
            let record = self.encode(disconnected_at);
            store.put_record(RecordKey::Session { vhost, client_id }, record.as_table().as_bytes())
        })
    }

    pub fn encode(&self, disconnected_at: Option<Timestamp>) -> TableBuf {
        let mut record = TableBuf::default()
            .with("has_queue", self.has_queue)
            .with("screened", self.filters_deliveries)
            .with("expiry", i64::from(self.expiry_s))
            .with("left_at", disconnected_at.unwrap_or(Timestamp::NEVER).0 as i64);
        if !self.is_stored {
            record.push("clean", true);
        }
        if self.in_flight.publish_sequence != 0 {
            record.push(PUBLISH_SEQUENCE, i64::from(self.in_flight.publish_sequence));
        }
        if let Some(user) = &self.user {
            record.push("user", &user.to_record());
        }
        if let Some(will) = &self.will {
            record.push("will", Value::Table(will.as_table()));
        }
        record
    }

    /// Decodes the record that [`Session::save`] stores, into the session and its disconnect time.
    pub fn decode(
        name: &Name,
        value: &[u8],
        broker: &Broker,
    ) -> Result<(Self, Option<Timestamp>), RecordError> {
        let record = Table::parse(value).map_err(RecordError::InvalidTable)?;
        let get_table = |field_name| record.get(field_name).and_then(Value::as_table);
        let mut session = Self {
            user: get_table("user").map(|user_record| broker.user_from_record(user_record)),
            filters_deliveries: record.is_set("screened"),
            is_stored: !record.is_set("clean"),
            has_queue: record.is_set("has_queue"),
            expiry_s: get_integer_field(record, "expiry")? as u32,
            will: get_table("will").map(Will::from),
            ..Self::new(name.clone())
        };
        session.in_flight.publish_sequence =
            record.get(PUBLISH_SEQUENCE).and_then(Value::as_int).unwrap_or(0) as u32;
        let disconnected_at = Timestamp(get_integer_field(record, "left_at")? as u64);
        Ok((session, (disconnected_at != Timestamp::NEVER).then_some(disconnected_at)))
    }

    pub fn save_in_flight(&self, store: &SessionStore) -> CommitToken {
        let (vhost, client_id) = self.name.split();
        let put =
            || store.put_record(RecordKey::InFlight { vhost, client_id }, &self.in_flight.encode());
        if self.is_stored { put() } else { CommitToken::DONE }
    }

    pub fn save_subscription(&self, store: &SessionStore, filter: Filter<'_>) -> CommitToken {
        self.write_records(store, || {
            let (vhost, client_id) = self.name.split();
            let record = self.subscriptions.get(filter).unwrap_or_default().encode();
            let key = RecordKey::Subscription { vhost, client_id, filter };
            store.put_record(key, record.as_table().as_bytes())
        })
    }

    pub fn delete_subscription(&self, store: &SessionStore, filter: Filter<'_>) -> CommitToken {
        let (vhost, client_id) = self.name.split();
        self.write_records(store, || {
            store.delete_record(RecordKey::Subscription { vhost, client_id, filter })
        })
    }

    /// Runs `change_records` if the session [has records](SessionStore::has_records).
    fn write_records(
        &self,
        store: &SessionStore,
        change_records: impl FnOnce() -> CommitToken,
    ) -> CommitToken {
        if store.has_records(self) { change_records() } else { CommitToken::DONE }
    }
}
