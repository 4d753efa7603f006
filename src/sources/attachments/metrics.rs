//! The metrics of policies and their routes.

use itertools::Itertools;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::plan::RouteKind;
use super::reconcile::{Held, Slot};
use crate::engine::Context;
use crate::metrics::{Gauges, count_variants, register};

pub struct Metrics {
    routes: Gauges<2>,
    unserved: Gauges<1>,
    policies: Gauges<1>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let ours = registry.sub_registry_with_prefix("serviceroute");
        Self {
            routes: register(ours, "routes", "This node's routes"),
            unserved: register(
                ours,
                "unserved_consumers",
                "This node's consumers without a route, once for each policy",
            ),
            policies: register(ours, "policies", "The whole cell's policies, by verdict"),
        }
    }

    pub fn refresh(&self, held: &Held, cx: &Context) {
        let verdicts = held.reconciled.values().map(|policy| policy.verdict.reason);
        count_variants(&self.policies, "reason", verdicts);
        let unserved = held.all_slots().filter_map(|(_, slot)| match slot {
            Slot::Unserved(reason) => Some(*reason),
            _ => None,
        });
        count_variants(&self.unserved, "reason", unserved);
        let routes = held.all_slots().filter_map(|(_, slot)| slot.route());
        let routes = routes.map(|route| (route.kind(), cx.state(&route.id).is_ok())).counts();
        for (kind, (installed, label)) in
            RouteKind::iter().cartesian_product([(true, "true"), (false, "false")])
        {
            let count = routes.get(&(kind, installed)).copied().unwrap_or_default();
            self.routes
                .get_or_create(&[("kind", kind.into()), ("installed", label)])
                .set(count as i64);
        }
    }
}
