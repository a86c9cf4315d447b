//! Lists, cancels and releases the messages that exchanges delay ("held" messages).

use std::fmt;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::str::FromStr;

use pollster::FutureExt;

use super::Admin;
use super::cluster::check_served_here;
use super::exchanges::ExchangeView;
use crate::auth::permissions::{Permission, RequiredKeys, Resource};
use crate::client::Client;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result, broker_error};
use crate::model::message::Message;
use crate::queue::storage::entry::Seq;
use crate::queue::storage::schedule::ScheduleKey;

/// Identifies a held message. Its text form is URL-safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldId(ScheduleKey);

impl HeldId {
    /// When the message is due.
    pub fn due(self) -> Timestamp {
        self.0.due
    }
}

impl fmt::Display for HeldId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.due.0, self.0.seq.0)
    }
}

impl FromStr for HeldId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(due, seq): (&str, &str)| {
            Some(Self(ScheduleKey {
                due: Timestamp(due.parse().ok()?),
                seq: Seq(seq.parse().ok()?),
            }))
        };
        text.split_once('-').and_then(parse).ok_or_else(|| build_not_found_error(text))
    }
}

impl Admin {
    /// Passes the next `count` held messages of `exchange` to `callback`, earliest first. If there
    /// may be more, returns the id to pass as `after`. Messages whose routing key the user may not
    /// read are omitted.
    pub fn list_held(
        &self,
        exchange: &ExchangeView,
        after: Option<HeldId>,
        count: usize,
        mut callback: impl FnMut(HeldId, &Message),
    ) -> Result<Option<HeldId>> {
        let mut client = self.create_checked_client(exchange, Permission::Read)?;
        let (start, mut seen_count, mut last) =
            (after.map_or(Unbounded, |id| Excluded(id.0)), 0, None);
        exchange.exchange.delay_queue.list_delayed(
            &exchange.vhost,
            start,
            count,
            |key, message| {
                (seen_count, last) = (seen_count + 1, Some(HeldId(key)));
                if client
                    .check_key(Permission::Read, exchange.name().as_bytes(), message.parts().key)
                    .is_ok()
                    && client.may_receive(exchange.name(), &message)
                {
                    callback(HeldId(key), &message);
                }
            },
        )?;
        Ok(last.filter(|_| seen_count == count))
    }

    /// Discards the held message `id`, or all if `id` is `None`. Returns how many were discarded.
    pub fn cancel_held(&self, exchange: &ExchangeView, id: Option<HeldId>) -> Result<u64> {
        self.check_write_access(exchange, id)?;
        let ExchangeView { vhost, exchange } = exchange;
        let count = match id {
            Some(id) => exchange
                .delay_queue
                .cancel_delayed(vhost, id.0)?
                .then_some(1)
                .ok_or_else(|| build_not_found_error(id))?,
            None => exchange.delay_queue.with_lock(|guard| guard.purge()).unwrap_or(0),
        };
        vhost.context.replication.iter().try_for_each(|replication| {
            replication.wait_for_queue_commit(&exchange.delay_queue).block_on()
        })?;
        Ok(count)
    }

    /// Routes the held message `id` now, or all if `id` is `None`. Returns how many were released.
    pub fn release_held(&self, exchange: &ExchangeView, id: Option<HeldId>) -> Result<u64> {
        self.check_write_access(exchange, id)?;
        let ExchangeView { vhost, exchange } = exchange;
        vhost.check_router(exchange)?;
        match id {
            Some(id) => exchange
                .delay_queue
                .release_delayed(vhost, id.0)?
                .then_some(1)
                .ok_or_else(|| build_not_found_error(id)),
            None => Ok(exchange.delay_queue.release_all_delayed(vhost)?),
        }
    }

    /// Changing a message requires permission to publish it. Changing all requires that permission
    /// for all keys.
    fn check_write_access(&self, exchange: &ExchangeView, id: Option<HeldId>) -> Result<()> {
        let mut client = self.create_checked_client(exchange, Permission::Write)?;
        let Some(id) = id else {
            return client.check_keys(
                Permission::Write,
                exchange.name().as_bytes(),
                RequiredKeys::All,
            );
        };
        let mut found = None;
        exchange.exchange.delay_queue.list_delayed(
            &exchange.vhost,
            Included(id.0),
            1,
            |key, message| {
                found = (key == id.0).then_some(message);
            },
        )?;
        let message = found.ok_or_else(|| build_not_found_error(id))?;
        client.check_key(Permission::Write, exchange.name().as_bytes(), message.parts().key)
    }

    fn create_checked_client(
        &self,
        exchange: &ExchangeView,
        permission: Permission,
    ) -> Result<Client> {
        let mut client = self.client(exchange.vhost())?;
        client.check_resource(permission, Resource::Exchange(exchange.name()))?;
        check_served_here(&exchange.vhost, &exchange.exchange.delay_queue).map(|()| client)
    }
}

fn build_not_found_error(id: impl fmt::Display) -> Error {
    broker_error!(NotFound, "no held message '{id}'")
}
