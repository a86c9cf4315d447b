//! The traits that every exchange type implements, whether standard or a plugin.
//!
//! **A type routes, and the broker persists.** A [`Router`] keeps only its bindings, in memory;
//! after a restart it is recreated and its durable bindings are added again. For any other durable
//! state it uses [`Routes`], to delay a message until a deadline or to store a key. The publisher's
//! confirm then waits until that is on disk, so a plugin needs no task, file or lock.
//!
//! ```
//! use trivium_broker::exchange::{Binding, DestinationSet, ExchangeType, Router, Routes, Types};
//! use trivium_broker::testing::{Published, TestExchange};
//! use trivium_broker::{Message, Table, TableBuf};
//!
//! /// A fanout that drops empty messages.
//! struct NotEmpty;
//! struct AllBindings(DestinationSet);
//!
//! impl ExchangeType for NotEmpty {
//!     fn name(&self) -> &str {
//!         "x-not-empty"
//!     }
//!
//!     fn create(&self, _: Table, _: &Types) -> Result<Box<dyn Router>, String> {
//!         Ok(Box::new(AllBindings(DestinationSet::default())))
//!     }
//! }
//!
//! impl Router for AllBindings {
//!     fn bind(&mut self, binding: Binding) -> Result<(), String> {
//!         self.0.insert(binding.destination);
//!         Ok(())
//!     }
//!
//!     fn unbind(&mut self, binding: Binding) {
//!         self.0.remove(binding.destination);
//!     }
//!
//!     fn route(&self, _key: &[u8], message: &Message, routes: &mut Routes) {
//!         if message.parts().body.is_empty() { routes.discard() } else { routes.extend(&self.0) }
//!     }
//! }
//!
//! let mut exchange = TestExchange::declare(NotEmpty, TableBuf::default())?;
//! exchange.bind("inbox", "")?;
//! assert_eq!(exchange.publish("", "hello"), Published::Accepted);
//! assert_eq!(exchange.publish("", ""), Published::Returned);
//! assert_eq!(exchange.bodies("inbox"), ["hello"]);
//! # Ok::<(), trivium_broker::Error>(())
//! ```

pub(crate) mod destination;
pub(crate) mod direct;
pub(crate) mod fanout;
pub(crate) mod headers;
pub(crate) mod routes;
pub(crate) mod state;
pub mod topic;
pub(crate) mod trie;
pub(crate) mod types;

use crate::model::message::Message;
use crate::model::message::table::Table;
pub use destination::{BEST_EFFORT, Destination, DestinationSet};
pub use routes::{Keep, Routes};
pub use types::{Types, standard_types};

/// A kind of exchange, such as `topic`.
pub trait ExchangeType: Send + Sync {
    /// The name that clients use to declare this type. By convention, a plugin's name begins with
    /// `x-`.
    fn name(&self) -> &str;

    /// Creates the router of a new exchange, or returns why `arguments` are invalid. It can use
    /// `types` to create a router of another type and delegate to it.
    fn create(&self, arguments: Table<'_>, types: &Types<'_>) -> Result<Box<dyn Router>, String>;
}

/// The bindings of one exchange, and its rule for matching messages to them.
///
/// Its methods run on the threads that serve connections, so they must not block. If one panics,
/// only that operation fails: a publish is rejected with a nack.
pub trait Router: Send + Sync {
    /// Adds `binding`, or returns why it is invalid. No binding is added twice.
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String>;

    /// Removes a binding that was added.
    fn unbind(&mut self, binding: Binding<'_>);

    /// Records the routing decision for `message` in `routes`. It is called for each of the
    /// message's routing keys, and a queue that is added twice still gets one copy. If it records
    /// nothing, the message is unroutable.
    fn route(&self, key: &[u8], message: &Message, routes: &mut Routes<'_>);

    /// Whether routing depends only on the key, so that one result can be reused for consecutive
    /// messages with that key.
    fn routes_by_key(&self) -> bool {
        false
    }

    /// Named statistics for operators. The broker adds those of the state that it stores for the
    /// exchange.
    fn statistics(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

/// A binding, as passed to a [`Router`].
#[derive(Clone, Copy, Debug)]
pub struct Binding<'a> {
    /// The binding key.
    pub key: &'a str,
    /// The binding's arguments.
    pub arguments: Table<'a>,
    /// The name of the target queue or exchange.
    pub target: &'a str,
    /// The destination for matching messages, unique to this binding.
    pub destination: Destination,
}
