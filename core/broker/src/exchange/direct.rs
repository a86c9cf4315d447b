//! The direct exchange: the routing key equals the binding key.

use foldhash::HashMap;

use super::destination::DestinationSet;
use super::routes::Routes;
use super::{Binding, Router};
use crate::model::message::Message;

#[derive(Default)]
pub(super) struct Direct(HashMap<Box<[u8]>, DestinationSet>);

impl Router for Direct {
    fn bind(&mut self, binding: Binding<'_>) -> Result<(), String> {
        self.0.entry(binding.key.as_bytes().into()).or_default().insert(binding.destination);
        Ok(())
    }

    fn unbind(&mut self, binding: Binding<'_>) {
        let Some(destinations) = self.0.get_mut(binding.key.as_bytes()) else { return };
        destinations.remove(binding.destination);
        if destinations.is_empty() {
            self.0.remove(binding.key.as_bytes());
        }
    }

    fn route(&self, key: &[u8], _: &Message, routes: &mut Routes<'_>) {
        if let Some(destinations) = self.0.get(key) {
            routes.extend(destinations);
        }
    }

    fn routes_by_key(&self) -> bool {
        true
    }
}
