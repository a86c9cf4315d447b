//! Finding an exchange type by name, and calling one safely.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{ExchangeType, Router, direct, fanout, headers, topic};
use crate::model::message::table::Table;

/// The broker's exchange types, for a type that delegates its routing to another.
///
/// ```
/// use trivium_broker::exchange::{ExchangeType, Router, Types};
/// use trivium_broker::testing::TestExchange;
/// use trivium_broker::{Table, TableBuf};
///
/// /// Another name for `topic`.
/// struct Subjects;
///
/// impl ExchangeType for Subjects {
///     fn name(&self) -> &str {
///         "x-subjects"
///     }
///
///     fn create(&self, arguments: Table, types: &Types) -> Result<Box<dyn Router>, String> {
///         types.create("topic", arguments)
///     }
/// }
///
/// let mut exchange = TestExchange::declare(Subjects, TableBuf::default())?;
/// exchange.bind("errors", "*.error")?;
/// exchange.publish("disk.error", "full");
/// assert_eq!(exchange.bodies("errors"), ["full"]);
/// # Ok::<(), trivium_broker::Error>(())
/// ```
pub struct Types<'a> {
    registered: &'a [Arc<dyn ExchangeType>],
    /// The types whose routers are being created, outermost first.
    callers: Vec<&'a str>,
}

impl<'a> Types<'a> {
    pub(crate) fn new(registered: &'a [Arc<dyn ExchangeType>]) -> Self {
        Self { registered, callers: Vec::new() }
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.registered.iter().any(|kind| kind.name() == name)
    }

    /// Creates a router of the type `name`. Fails if a type would delegate to itself, directly or
    /// indirectly.
    pub fn create(&self, name: &str, arguments: Table<'_>) -> Result<Box<dyn Router>, String> {
        // The last type with a name takes precedence, so that a plugin can replace a type.
        let kind = self.registered.iter().rfind(|kind| kind.name() == name);
        let kind = kind.ok_or_else(|| format!("unknown exchange type '{name}'"))?;
        if self.callers.contains(&name) {
            return Err(format!("the exchange type '{name}' cannot route as itself"));
        }
        let types = Self {
            registered: self.registered,
            callers: [&self.callers[..], &[kind.name()]].concat(),
        };
        catch_plugin_panic(|| kind.create(arguments, &types))?
    }
}

/// Runs an exchange type's code, and converts a panic into an error. It has no cost unless the code
/// panics.
#[inline]
pub(crate) fn catch_plugin_panic<T>(callback: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(callback)).map_err(|_| "the exchange type has panicked".into())
}

/// Direct, fanout, topic and headers.
pub fn standard_types() -> Vec<Arc<dyn ExchangeType>> {
    vec![
        Arc::new(StandardType("direct", || Box::<direct::Direct>::default())),
        Arc::new(StandardType("fanout", || Box::<fanout::Fanout>::default())),
        Arc::new(StandardType("topic", || Box::<topic::Topic>::default())),
        Arc::new(StandardType("headers", || Box::<headers::Headers>::default())),
    ]
}

/// A type that takes no arguments.
struct StandardType(&'static str, fn() -> Box<dyn Router>);

impl ExchangeType for StandardType {
    fn name(&self) -> &str {
        self.0
    }

    fn create(&self, _: Table<'_>, _: &Types<'_>) -> Result<Box<dyn Router>, String> {
        Ok(self.1())
    }
}
