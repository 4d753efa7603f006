//! The metrics of pod routes. A label holds a route's name, and never a pod's.

use std::collections::HashSet;

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::PodSource;
use crate::engine::Context;
use crate::metrics::{Gauges, count_variants, register};

type ByRoute<M> = Family<Vec<(&'static str, String)>, M>;

pub struct Metrics {
    verdicts: Gauges<1>,
    served: ByRoute<Gauge>,
    unserved: ByRoute<Gauge>,
    packets: ByRoute<Counter>,
    flows: ByRoute<Counter>,
    drops: ByRoute<Counter>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let ours = registry.sub_registry_with_prefix("serviceroute");
        Self {
            verdicts: register(
                ours,
                "cluster_service_routes",
                "The ClusterServiceRoutes, by verdict",
            ),
            served: register(
                ours,
                "pods_served",
                "This node's pods that get all that a route gives them",
            ),
            unserved: register(
                ours,
                "pods_unserved",
                "This node's pods that a route selects and that are refused",
            ),
            packets: register(
                ours,
                "route_packets",
                "Packets that a route carried for this node's pods",
            ),
            flows: register(ours, "route_flows", "Flows that this node's pods opened on a route"),
            drops: register(ours, "route_drops", "Packets that were dropped on a route"),
        }
    }
}

impl PodSource {
    pub(super) fn refresh_series(&mut self, cx: &Context) {
        for pod in self.held.keys().copied().collect_vec() {
            self.collect_counts(pod, cx);
        }
        let metrics = &self.metrics;
        count_variants(
            &metrics.verdicts,
            "reason",
            self.judged.values().map(|route| route.verdict.reason),
        );

        // A deleted route's series go with it.
        [&metrics.served, &metrics.unserved].into_iter().for_each(Family::clear);
        [&metrics.packets, &metrics.flows, &metrics.drops].into_iter().for_each(Family::clear);
        let labels = |route: &str, other: Option<(_, &str)>| {
            // A route's name needs no escaping, unless a file gave it.
            [("route", route)]
                .into_iter()
                .chain(other)
                .map(|(key, value)| (key, value.escape_default().collect()))
                .collect()
        };
        for route in self.judged.keys() {
            let (name, total) = (route.name(), self.totals.get(route).copied().unwrap_or_default());
            metrics.served.get_or_create(&labels(name, None)).set(0);
            metrics
                .packets
                .get_or_create(&labels(name, Some(("direction", "request"))))
                .inc_by(total.requests);
            metrics
                .packets
                .get_or_create(&labels(name, Some(("direction", "reply"))))
                .inc_by(total.replies);
            metrics.flows.get_or_create(&labels(name, None)).inc_by(total.flows);
            metrics.drops.get_or_create(&labels(name, None)).inc_by(total.drops);
        }
        for plan in self.write_document(cx).summary() {
            let uninstalled = plan.routes.iter().filter(|route| {
                route.installation.as_ref().is_some_and(|installation| !installation.installed)
            });
            let refused =
                plan.unserved.iter().map(|unserved| (&unserved.consumer, unserved.reason.into()));
            let unserved =
                refused.chain(uninstalled.map(|route| (&route.consumer, "NotInstalled")));
            let mut pods = HashSet::new();
            for (_, reason) in unserved.filter(|(pod, _)| pods.insert(*pod)) {
                metrics
                    .unserved
                    .get_or_create(&labels(&plan.route, Some(("reason", reason))))
                    .inc();
            }
            let served = plan.routes.iter().filter(|route| pods.insert(&route.consumer)).count();
            metrics.served.get_or_create(&labels(&plan.route, None)).set(served as i64);
        }
    }
}
