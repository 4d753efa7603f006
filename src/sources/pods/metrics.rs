//! The metrics of pod routes. A label holds a route's or a namespace's name, and never a pod's.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::PodSource;
use crate::dataplane::Counts;
use crate::engine::Context;
use crate::metrics::{Gauges, count_variants, register};
use crate::model::{Key, Name};

type ByRoute<M> = Family<Vec<(&'static str, String)>, M>;

const DIRECTIONS: [&str; 2] = ["request", "reply"];
/// So many pairs of a route and a namespace have series of their own. The rest go under `OTHERS`.
const MAX_NAMESPACE_SERIES: usize = 512;
const OTHERS: Name = Name::new_static("(others)");

/// What has been carried, as far as that has been collected.
#[derive(Default)]
pub struct Totals {
    by_route: HashMap<Key, Counts>,
    by_namespace: HashMap<(Key, Name), Counts>,
}

impl Totals {
    pub fn add_rise(&mut self, route: &Key, namespace: &str, before: Counts, after: Counts) {
        if before == after {
            return;
        }
        self.by_route.entry(route.clone()).or_default().add_rise(before, after);
        let own = (route.clone(), namespace.into());
        let has_room =
            self.by_namespace.len() < MAX_NAMESPACE_SERIES || self.by_namespace.contains_key(&own);
        self.by_namespace
            .entry(if has_room { own } else { (own.0, OTHERS) })
            .or_default()
            .add_rise(before, after);
    }

    pub fn forget_route(&mut self, route: &Key) {
        self.by_route.remove(route);
        self.by_namespace.retain(|(own, _), _| own != route);
    }
}

pub struct Metrics {
    verdicts: Gauges<1>,
    served: ByRoute<Gauge>,
    unserved: ByRoute<Gauge>,
    packets: ByRoute<Counter>,
    flows: ByRoute<Counter>,
    drops: ByRoute<Counter>,
    bytes: ByRoute<Counter>,
    namespace_bytes: ByRoute<Counter>,
    namespace_flows: ByRoute<Counter>,
    confined: Gauge,
    unconfined: Gauge,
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
            bytes: register(
                ours,
                "route_bytes",
                "Payload that a route carried for this node's pods",
            ),
            namespace_bytes: register(ours, "namespace_bytes", "The same for each namespace"),
            namespace_flows: register(
                ours,
                "namespace_flows",
                "Flows that each namespace's pods opened on a route",
            ),
            confined: register(ours, "pods_confined", "This node's pods that are confined"),
            unconfined: register(
                ours,
                "pods_unconfined",
                "This node's pods that should be confined and are not",
            ),
        }
    }
}

impl PodSource {
    pub(super) fn refresh_series(&mut self, cx: &Context) {
        for pod in self.held.keys().copied().collect_vec() {
            self.collect_counts(pod, cx);
        }
        let store = &self.store;
        self.totals
            .by_namespace
            .retain(|(_, name), _| *name == OTHERS || store.namespace(name).is_some());
        let metrics = &self.metrics;
        let confinement = self.pods_to_confine(cx).counts_by(|(_, why_not)| why_not.is_none());
        for (gauge, is_confined) in [(&metrics.confined, true), (&metrics.unconfined, false)] {
            gauge.set(confinement.get(&is_confined).copied().unwrap_or_default() as i64);
        }
        count_variants(
            &metrics.verdicts,
            "reason",
            self.judged.values().map(|route| route.verdict.reason),
        );

        // A deleted route's series go with it.
        [&metrics.served, &metrics.unserved].into_iter().for_each(Family::clear);
        [
            &metrics.packets,
            &metrics.flows,
            &metrics.drops,
            &metrics.bytes,
            &metrics.namespace_bytes,
            &metrics.namespace_flows,
        ]
        .into_iter()
        .for_each(Family::clear);
        let labels = |route: &str, other: Option<(_, &str)>| {
            // A route's name needs no escaping, unless a file gave it.
            [("route", route)]
                .into_iter()
                .chain(other)
                .map(|(key, value)| (key, value.escape_default().collect()))
                .collect()
        };
        for route in self.judged.keys() {
            let (name, total) =
                (route.name(), self.totals.by_route.get(route).copied().unwrap_or_default());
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
            for (direction, bytes) in DIRECTIONS.into_iter().zip(total.bytes) {
                metrics
                    .bytes
                    .get_or_create(&labels(name, Some(("direction", direction))))
                    .inc_by(bytes);
            }
        }
        for ((route, namespace), total) in &self.totals.by_namespace {
            // Prometheus gives `namespace` the agent's own.
            let own: Vec<_> = labels(route.name(), Some(("consumer_namespace", namespace)));
            metrics.namespace_flows.get_or_create(&own).inc_by(total.flows);
            for (direction, bytes) in DIRECTIONS.into_iter().zip(total.bytes) {
                let labels = [&own[..], &[("direction", direction.into())]].concat();
                metrics.namespace_bytes.get_or_create(&labels).inc_by(bytes);
            }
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
