//! The authors of bindings and of dead-letter arguments, whose permissions limit the messages that
//! those route.
//!
//! A binding or a dead-letter exchange acts for the user who declared it, long after that client
//! has disconnected. So the user's record is stored with the definition, and the user's current
//! permissions are applied to each message. An operator's definition has no author. Neither has
//! that of a deleted user, so that rotating credentials interrupts no traffic.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Vhost;
use super::bindings::{BindingKey, BindingTarget, Bindings};
use super::exchanges::Exchange;
use crate::auth::allowed::AllowedAddresses;
use crate::auth::permissions::Permission::{Read, Write};
use crate::auth::permissions::{CachedPermissions, Resource};
use crate::auth::principal::Principal;
use crate::model::ids::Id;
use crate::model::message::Message;
use crate::model::message::table::{Table, TableBuf, Value};
use crate::queue::Queue;
use crate::queue::config::QueueConfig;

/// How many different authors a binding records. Beyond that the least recent is dropped.
const AUTHORS_MAX: usize = 64;

/// The authors of one binding, as records, the most recent last.
pub(super) struct BindingAuthors {
    pub binding_key: BindingKey,
    pub records: Vec<TableBuf>,
}

/// The authors of each binding, by binding id.
pub(super) type AuthorsByBinding = HashMap<Id, BindingAuthors>;

/// An author, with the user's permissions at one moment.
pub(crate) struct Author {
    principal: Principal,
    permissions: CachedPermissions,
}

/// Decides which messages pass a binding whose authors are all restricted.
pub(crate) struct BindingFilter {
    /// Empty if all authors have lost the read permission for the binding's source.
    authors: Vec<Author>,
    target_exchange: Option<Arc<str>>,
    /// Addresses like the binding's own that the first author may read, which most messages have.
    readable: AllowedAddresses,
}

impl Author {
    /// Returns `None` for a user who is deleted, or has no access to `vhost` any more.
    pub fn from_record(record: Table<'_>, vhost: &Vhost) -> Option<Self> {
        let principal = vhost.restore_principal(record);
        Some(Self {
            permissions: CachedPermissions::new(&vhost.name, &principal.user).ok()?,
            principal,
        })
    }

    /// Whether topic permissions would let the author publish `message` to `exchange`.
    pub fn may_publish(&self, vhost: &Vhost, exchange: &Arc<Exchange>, message: &Message) -> bool {
        self.may_write_keys(vhost, &exchange.name, message)
            && (!self
                .permissions
                .get_last_fetched()
                .has_key_patterns(Write, Some(exchange.name.as_bytes()))
                || self.may_route(vhost, exchange, message))
    }

    /// Whether the author's write patterns allow `message` at every exchange that follows
    /// `exchange`.
    pub fn may_route(&self, vhost: &Vhost, exchange: &Arc<Exchange>, message: &Message) -> bool {
        let (permissions, auth_context) = (
            self.permissions.get_last_fetched(),
            vhost.get_principal_auth_context(&self.principal),
        );
        permissions.check_downstream(vhost, &auth_context, exchange, message).is_ok()
    }

    fn may_write_keys(&self, vhost: &Vhost, exchange: &str, message: &Message) -> bool {
        let (permissions, auth_context) = (
            self.permissions.get_last_fetched(),
            vhost.get_principal_auth_context(&self.principal),
        );
        let mut keys = message.get_routing_keys();
        keys.all(|key| {
            permissions.find_key_match(&auth_context, Write, exchange.as_bytes(), key).is_some()
        })
    }

    fn may_read_message(&self, vhost: &Vhost, source: &str, message: &Message) -> bool {
        let (permissions, auth_context) = (
            self.permissions.get_last_fetched(),
            vhost.get_principal_auth_context(&self.principal),
        );
        permissions.allows_message(&auth_context, message)
            && (message.parts().exchange == source.as_bytes()
                || permissions.allows_message_via(&auth_context, source.as_bytes(), message))
    }

    fn may_read(&self, vhost: &Vhost, resource: Resource<'_>) -> bool {
        self.permissions.get_last_fetched().allows_name(
            &vhost.get_principal_auth_context(&self.principal),
            Read,
            resource,
        )
    }
}

impl BindingFilter {
    /// Whether any author could have read `message` from `source`, and written it to the target.
    pub fn allows(&self, vhost: &Vhost, source: &str, message: &Message) -> bool {
        self.authors.iter().enumerate().any(|(index, author)| {
            let is_known_readable = index == 0
                && message.has_single_address()
                && self.readable.contains(message)
                && !author.principal.user.is_name_prefix();
            (is_known_readable || author.may_read_message(vhost, source, message))
                && (self.target_exchange.as_deref())
                    .is_none_or(|target| author.may_write_keys(vhost, target, message))
        })
    }
}

impl BindingAuthors {
    /// Adds an author, replacing an earlier record of the same user. Returns whether anything
    /// changed.
    pub fn add_record(&mut self, record: TableBuf) -> bool {
        if self.records.contains(&record) {
            return false;
        }
        let name = get_user_name(&record);
        self.records.retain(|earlier| get_user_name(earlier) != name);
        if self.records.len() == AUTHORS_MAX {
            self.records.remove(0);
        }
        self.records.push(record);
        true
    }
}

impl Vhost {
    /// Rebuilds the filters of the bindings that `user` is an author of, or with `None` of all.
    pub fn refresh_binding_filters(&self, user: Option<&str>) {
        let bindings = self.bindings.lock();
        for (&id, authors) in &bindings.authors {
            if user.is_none() || authors.records.iter().any(|record| get_user_name(record) == user)
            {
                self.refresh_binding_filter(&bindings, id, authors);
            }
        }
    }

    pub(super) fn refresh_binding_filter(
        &self,
        bindings: &Bindings,
        id: Id,
        authors: &BindingAuthors,
    ) {
        let (Some(source), Some(target)) = (
            self.find_exchange_by_id(authors.binding_key.source),
            self.find_target(authors.binding_key.target),
        ) else {
            return;
        };
        let filter = self.build_binding_filter(bindings, authors, &source, &target);
        if filter.as_ref().is_some_and(|filter| filter.authors.is_empty()) {
            tracing::warn!(
                vhost = ?self.name,
                source = ?source.name,
                destination = ?target.name(),
                key = ?authors.binding_key.key(),
                "the binding routes nothing while the user who made it may not read its source"
            );
        }
        let filters = &mut source.routing.write().filters;
        match filter {
            Some(filter) => filters.insert(id, filter),
            None => filters.remove(&id),
        };
    }

    /// Returns `None` if the binding routes every message.
    fn build_binding_filter(
        &self,
        bindings: &Bindings,
        BindingAuthors { binding_key, records }: &BindingAuthors,
        source: &Exchange,
        target: &BindingTarget,
    ) -> Option<BindingFilter> {
        let target_exchange = match target {
            BindingTarget::Queue(_) => None,
            BindingTarget::Exchange(exchange) => Some(exchange.name.clone()),
        };
        let mut authors = Vec::from_iter(
            records.iter().filter_map(|record| Author::from_record(record.as_table(), self)),
        );
        if authors.is_empty() {
            return None;
        }
        // A binding whose messages cannot reach its author serves others, and keeps routing.
        authors.retain(|author| {
            author.may_read(self, Resource::Exchange(&source.name))
                || !self.may_read_downstream(bindings, author, target)
        });
        let is_unrestricted = |Author { permissions, .. }: &Author| {
            permissions.allows_any_message()
                && (target_exchange.is_none() || permissions.allows_any_key(Write))
        };
        if authors.iter().any(is_unrestricted) {
            return None;
        }
        let readable = authors.first().map_or_else(Default::default, |author| {
            let (permissions, auth_context) = (
                author.permissions.get_last_fetched(),
                self.get_principal_auth_context(&author.principal),
            );
            permissions.get_readable_addresses(
                &auth_context,
                source.name.as_bytes(),
                binding_key.key().as_bytes(),
            )
        });
        Some(BindingFilter { authors, target_exchange, readable })
    }

    /// Whether `author` may read `target`, or any queue or exchange that `target` forwards to
    /// through bindings, alternate exchanges and dead-letter exchanges.
    ///
    /// Names are checked whether or not they exist. The author cannot extend the route later,
    /// since forwarding from a queue or an exchange requires the read permission for it.
    fn may_read_downstream(
        &self,
        bindings: &Bindings,
        author: &Author,
        target: &BindingTarget,
    ) -> bool {
        if !author.permissions.get_last_fetched().may_allow_some_name(Read) {
            return false;
        }
        let (mut pending, mut seen_ids) = (vec![target.clone()], HashSet::default());
        while let Some(target) = pending.pop() {
            if !seen_ids.insert(target.id()) {
                continue;
            }
            let (resource, next_exchange, next_key) = match &target {
                BindingTarget::Queue(queue) => {
                    let QueueConfig { dead_letter_exchange, dead_letter_key, .. } =
                        &*queue.config();
                    let exchange = dead_letter_exchange.as_deref().map(String::from);
                    (Resource::Queue(&queue.name), exchange, dead_letter_key.clone())
                }
                BindingTarget::Exchange(exchange) => {
                    pending.extend(
                        bindings.iter_targets(exchange.id).filter_map(|id| self.find_target(id)),
                    );
                    let alternate = exchange.routing.read().alternate.as_deref().map(String::from);
                    (Resource::Exchange(&exchange.name), alternate, None)
                }
            };
            let may_read_next = match (next_exchange.as_deref(), next_key.as_deref()) {
                (None, _) => false,
                // The default exchange routes to whichever queue a message's own key names.
                (Some(""), None) => true,
                (Some(""), Some(key)) => {
                    let name = String::from_utf8_lossy(key.as_ref());
                    pending.extend(self.find_queue(&name).map(BindingTarget::Queue));
                    author.may_read(self, Resource::Queue(&name))
                }
                (Some(name), _) => {
                    pending.extend(self.find_exchange(name).map(BindingTarget::Exchange));
                    author.may_read(self, Resource::Exchange(name))
                }
            };
            if may_read_next || author.may_read(self, resource) {
                return true;
            }
        }
        false
    }

    /// The user who gave `queue` its dead-letter exchange, if it is restricted in what it may write.
    pub fn get_dead_letter_author(&self, queue: &Queue, config: &QueueConfig) -> Option<Author> {
        let record = self.queue_authors.get(&queue.id)?.clone();
        let declared = queue.options.get_dead_letter_exchange();
        let author = Author::from_record(record.as_table(), self)?;
        (declared == config.dead_letter_exchange.as_deref()
            && !author.permissions.allows_any_key(Write))
        .then_some(author)
    }
}

fn get_user_name(record: &TableBuf) -> Option<&str> {
    record.as_table().get("name").and_then(Value::as_str)
}
