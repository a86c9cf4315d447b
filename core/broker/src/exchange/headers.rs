//! The headers exchange: the binding's arguments are among the message's headers.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::destination::Destination;
use super::routes::Routes;
use super::{Binding, Router};
use crate::model::message::Message;
use crate::model::message::table::{Field, TableBuf, Value};

const MATCH: &str = "x-match";

#[derive(Default)]
pub(super) struct Headers(IndexMap<Destination, Condition, RandomState>);

struct Condition {
    needs_all: bool,
    /// A void value requires only that the header is present.
    required_headers: TableBuf,
}

impl Condition {
    /// `headers` are sorted by name.
    fn matches(&self, headers: &[Field<'_>]) -> bool {
        let is_met = |required: Field<'_>| {
            let first = headers.partition_point(|header| header.name < required.name);
            headers.get(first).is_some_and(|header| {
                header.name == required.name
                    && (required.value == Value::Void || required.value == header.value)
            })
        };
        let mut required_headers = self.required_headers.as_table().fields();
        if self.needs_all { required_headers.all(is_met) } else { required_headers.any(is_met) }
    }
}

impl Router for Headers {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        let mode = binding.arguments.get(MATCH).unwrap_or("all".into());
        let (needs_all, with_x) = match mode.as_str() {
            Some("all") => (true, false),
            Some("any") => (false, false),
            Some("all-with-x") => (true, true),
            Some("any-with-x") => (false, true),
            _ => {
                return Err(format!(
                    "Invalid x-match field value '{mode}'; expected all, any, all-with-x, or any-with-x"
                ));
            }
        };
        let is_condition = |field: &Field<'_>| {
            field.name != MATCH.as_bytes() && (with_x || !field.name.starts_with(b"x-"))
        };
        let required_headers = binding.arguments.fields().filter(is_condition).collect();
        self.0.insert(binding.destination, Condition { needs_all, required_headers });
        Ok(())
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.0.swap_remove(&binding.destination);
    }

    fn route(&self, _: &[u8], message: &Message, routes: &mut Routes<'_>) {
        let mut headers: SmallVec<[Field<'_>; 16]> = message.headers().fields().collect();
        headers.sort_by_key(|header| header.name);
        for (destination, condition) in &self.0 {
            if condition.matches(&headers) {
                routes.push(*destination);
            }
        }
    }
}
