//! The fanout exchange: every binding matches.

use super::destination::DestinationSet;
use super::routes::Routes;
use super::{Binding, Router};
use crate::model::message::Message;

#[derive(Default)]
pub(super) struct Fanout(DestinationSet);

impl Router for Fanout {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        self.0.insert(binding.destination);
        Ok(())
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        self.0.remove(binding.destination);
    }

    fn route(&self, _: &[u8], _: &Message, routes: &mut Routes<'_>) {
        routes.extend(&self.0);
    }

    fn routes_by_key(&self) -> bool {
        true
    }
}
