//! The metrics of pod routes. A label holds a route's name, and never a pod's.

use std::collections::HashSet;

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::super::Controller;
use crate::pods::RouteReason;
use crate::server::{Gauges, register};

type ByRoute<M> = Family<Vec<(&'static str, String)>, M>;

pub struct PodMetrics {
    verdicts: Gauges<1>,
    served: ByRoute<Gauge>,
    unserved: ByRoute<Gauge>,
    packets: ByRoute<Counter>,
    flows: ByRoute<Counter>,
    drops: ByRoute<Counter>,
}

impl PodMetrics {
    pub fn new(ours: &mut Registry) -> Self {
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

impl Controller {
    pub(super) fn refresh_pod_metrics(&mut self) {
        self.pods
            .held
            .keys()
            .copied()
            .collect_vec()
            .into_iter()
            .for_each(|pod| self.collect_counts(pod));
        let metrics = &self.metrics.pods;
        let verdicts = self.pods.judged.values().map(|route| route.verdict.reason).counts();
        for reason in RouteReason::iter() {
            metrics
                .verdicts
                .get_or_create(&[("reason", reason.into())])
                .set(super::count(verdicts.get(&reason)));
        }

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
        for route in self.pods.judged.keys() {
            let (name, total) =
                (route.name(), self.pods.totals.get(route).copied().unwrap_or_default());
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
        for plan in self.write_pods().summary() {
            let uninstalled = plan
                .routes
                .iter()
                .filter(|it| it.installation.as_ref().is_some_and(|it| !it.installed));
            let refused = plan.unserved.iter().map(|it| (&it.consumer, it.reason.into()));
            let unserved = refused.chain(uninstalled.map(|it| (&it.consumer, "NotInstalled")));
            let mut pods = HashSet::new();
            for (_, reason) in unserved.filter(|(pod, _)| pods.insert(*pod)) {
                metrics
                    .unserved
                    .get_or_create(&labels(&plan.route, Some(("reason", reason))))
                    .inc();
            }
            let served = plan.routes.iter().filter(|it| pods.insert(&it.consumer)).count();
            metrics.served.get_or_create(&labels(&plan.route, None)).set(served as i64);
        }
    }
}
