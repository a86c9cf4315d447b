//! Inspects exchanges and bindings.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Admin;
use super::queues::QueueView;
use crate::client::topology::{Bind, Target};
use crate::exchange::types::catch_plugin_panic;
use crate::model::error::Result;
use crate::model::policy::AppliedPolicies;
use crate::vhost::Vhost;
use crate::vhost::bindings::{BindingKey, BindingTarget};
use crate::vhost::exchanges::{Exchange, ExchangeOptions};

/// An exchange.
#[derive(Clone)]
pub struct ExchangeView {
    pub(super) vhost: Arc<Vhost>,
    pub(super) exchange: Arc<Exchange>,
}

/// The status of an exchange.
#[derive(Clone, Debug, Default)]
pub struct ExchangeStatus {
    /// How many messages clients have published to the exchange.
    pub published: u64,
    /// How many of the published messages were routed.
    pub routed: u64,
    /// How many messages the exchange is delaying.
    pub held: u64,
    /// The total body size of the delayed messages.
    pub held_bytes: u64,
    /// When the first delayed message is due.
    pub next_due: Option<crate::model::clock::Timestamp>,
    /// The statistics that the exchange type reports.
    pub statistics: Vec<(&'static str, u64)>,
    /// Why the exchange cannot route, if it cannot.
    pub problem: Option<String>,
    /// The policies that apply to the exchange.
    pub policies: AppliedPolicies,
}

/// A binding. The default exchange's implicit bindings are never listed.
#[derive(Clone)]
pub struct BindingView {
    vhost: Arc<Vhost>,
    source: Arc<Exchange>,
    target: BindingTarget,
    binding_key: BindingKey,
}

impl ExchangeView {
    /// The exchange's unique id, which differs from that of an earlier exchange with the same name.
    pub fn id(&self) -> u64 {
        self.exchange.id.0
    }

    /// The exchange's name.
    pub fn name(&self) -> &str {
        &self.exchange.name
    }

    /// The name of the exchange's vhost.
    pub fn vhost(&self) -> &str {
        &self.vhost.name
    }

    /// The options that the exchange was declared with.
    pub fn options(&self) -> &ExchangeOptions {
        &self.exchange.options
    }

    /// Returns the exchange's current status.
    pub fn status(&self) -> ExchangeStatus {
        let Exchange { routing, delay_queue, state, published, routed, .. } = &*self.exchange;
        let (routing, delay_stats) = (routing.read(), delay_queue.get_stats());
        let router_stats = routing
            .router
            .iter()
            .filter_map(|router| catch_plugin_panic(|| router.statistics()).ok());
        let mut statistics: Vec<_> = router_stats.flatten().collect();
        let state = state.lock();
        let state_stats = [
            ("keys", state.len(self.vhost.context.settings.clock.now()) as u64),
            ("duplicates", state.duplicates),
        ];
        statistics.extend(state_stats.into_iter().filter(|(_, count)| *count > 0));
        ExchangeStatus {
            published: published.load(Relaxed),
            routed: routed.load(Relaxed),
            held: delay_stats.delayed + delay_stats.dying,
            held_bytes: delay_stats.delayed_bytes,
            next_due: delay_queue
                .get_next_due_time()
                .map(|due| self.vhost.context.settings.clock.to_wall_time(due)),
            statistics,
            problem: routing.router.as_ref().err().cloned(),
            policies: routing.policies.clone(),
        }
    }

    /// Lists the bindings whose source is this exchange.
    pub fn bindings_from(&self) -> Vec<BindingView> {
        build_binding_views(&self.vhost, self.vhost.list_bindings_from(self.exchange.id))
    }

    /// Lists the bindings whose target is this exchange.
    pub fn bindings_to(&self) -> Vec<BindingView> {
        build_binding_views(&self.vhost, self.vhost.list_bindings_to(self.exchange.id))
    }
}

impl QueueView {
    /// Lists the bindings whose target is this queue.
    pub fn bindings(&self) -> Vec<BindingView> {
        build_binding_views(&self.vhost, self.vhost.list_bindings_to(self.queue.id))
    }
}

impl BindingView {
    /// The name of the binding's vhost.
    pub fn vhost(&self) -> &str {
        &self.vhost.name
    }

    /// The binding in the form of a client's request. Its arguments are sorted by name.
    pub fn as_bind(&self) -> Bind<'_> {
        let target = match &self.target {
            BindingTarget::Queue(queue) => Target::Queue(&queue.name),
            BindingTarget::Exchange(exchange) => Target::Exchange(&exchange.name),
        };
        Bind {
            source: &self.source.name,
            target,
            key: self.binding_key.key(),
            arguments: self.binding_key.arguments(),
        }
    }
}

impl Admin {
    /// Lists the exchanges of `vhost`, or of all vhosts, in unspecified order.
    pub fn exchanges(&self, vhost: Option<&str>) -> Result<Vec<ExchangeView>> {
        let to_views = |vhost: Arc<Vhost>| {
            let exchanges = vhost.list_exchanges().into_iter();
            exchanges.map(move |exchange| ExchangeView { vhost: vhost.clone(), exchange })
        };
        Ok(self.select_vhosts(vhost)?.into_iter().flat_map(to_views).collect())
    }

    /// Returns the exchange called `name`. The default exchange's name is empty.
    pub fn exchange(&self, vhost: &str, name: &str) -> Result<ExchangeView> {
        let vhost = self.find_vhost(vhost)?;
        Ok(ExchangeView { exchange: vhost.find_exchange(name)?, vhost })
    }

    /// Lists the bindings of `vhost`, or of all vhosts, in unspecified order.
    pub fn bindings(&self, vhost: Option<&str>) -> Result<Vec<BindingView>> {
        Ok(self
            .select_vhosts(vhost)?
            .iter()
            .flat_map(|vhost| build_binding_views(vhost, vhost.list_bindings()))
            .collect())
    }
}

pub(super) fn build_binding_views(
    vhost: &Arc<Vhost>,
    binding_keys: Vec<BindingKey>,
) -> Vec<BindingView> {
    let to_view = |binding_key: BindingKey| {
        let (source, target) = (
            vhost.find_exchange_by_id(binding_key.source)?,
            vhost.find_target(binding_key.target)?,
        );
        Some(BindingView { vhost: vhost.clone(), source, target, binding_key })
    };
    binding_keys.into_iter().filter_map(to_view).collect()
}
