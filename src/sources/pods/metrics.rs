//! The metrics of pod routes. A label holds a route's or a namespace's name, and never a pod's.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::plan::{Claim, PodUnservedReason};
use super::{HeldPod, PodSource};
use crate::dataplane::Counts;
use crate::engine::{Context, Hindrance};
use crate::metrics::{Gauges, count_variants, register};
use crate::model::{Key, Name, Target};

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

/// A pod's claims other than those in force, so that a scrape need not plan it again.
#[derive(Default)]
pub struct Exceptions {
    /// Each route that refuses it. One without a reason is outranked at every target.
    refusals: Vec<(Key, Option<PodUnservedReason>)>,
    /// Those that lead where the claim in force does.
    twins: Vec<(Target, Key)>,
}

impl Exceptions {
    pub(super) fn among(claims: &[Claim<'_>]) -> Self {
        let refused =
            claims.iter().filter(|claim| claim.outcome.is_err()).map(|claim| &claim.route.key);
        let refusal = |route: &Key| {
            let mut outcomes =
                claims.iter().filter(|claim| claim.route.key == *route).map(|claim| &claim.outcome);
            let reason = outcomes.clone().find_map(|outcome| outcome.as_ref().err()?.reason());
            (reason.is_some() || outcomes.all(Result::is_err)).then(|| (route.clone(), reason))
        };
        let twins = claims
            .iter()
            .tuple_windows()
            .filter(|(first, second)| first.target == second.target && second.outcome.is_ok());
        Self {
            refusals: refused.unique().filter_map(refusal).collect(),
            twins: twins.map(|(_, twin)| (twin.target, twin.route.key.clone())).collect(),
        }
    }
}

impl HeldPod {
    fn place_of(&self, target: Target) -> Option<usize> {
        self.granted.binary_search_by_key(&target, |(id, ..)| id.target).ok()
    }

    /// Each route that selects it and does not serve it, with the reason if it should.
    fn unserved(&self, hindered: Vec<(Target, Hindrance)>) -> BTreeMap<&Key, Option<&'static str>> {
        let mut unserved = BTreeMap::new();
        // The last reason for a route stays.
        for (target, hindrance) in
            hindered.into_iter().sorted_by_key(|&(_, hindrance)| std::cmp::Reverse(hindrance))
        {
            let twins = self
                .exceptions
                .twins
                .iter()
                .filter(|(own, _)| *own == target)
                .map(|(_, route)| route);
            let routes =
                self.place_of(target).map(|place| &self.granted[place].1).into_iter().chain(twins);
            unserved.extend(routes.map(|route| (route, Some(hindrance.into()))));
        }
        unserved.extend(
            self.exceptions.refusals.iter().map(|(route, reason)| (route, reason.map(Into::into))),
        );
        unserved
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
        for (id, counts) in cx.ledger.dataplane.all_counts() {
            let Some(held) = self.held.get_mut(&id.consumer) else { continue };
            let Some(place) = held.place_of(id.target) else { continue };
            let (_, route, collected) = &mut held.granted[place];
            self.totals.add_rise(
                route,
                held.pod.key.namespace(),
                std::mem::replace(collected, counts),
                counts,
            );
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
            metrics
                .served
                .get_or_create(&labels(name, None))
                .set(self.by_route.get(route).count() as i64);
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
        let hindered = cx.hindered();
        let unserved = self.held.iter().flat_map(|(&id, held)| held.unserved(hindered(id)));
        for ((route, reason), pods) in
            unserved.filter(|(route, _)| self.judged.contains_key(route)).counts()
        {
            metrics.served.get_or_create(&labels(route.name(), None)).dec_by(pods as i64);
            if let Some(reason) = reason {
                metrics
                    .unserved
                    .get_or_create(&labels(route.name(), Some(("reason", reason))))
                    .set(pods as i64);
            }
        }
    }
}

#[test]
fn namespaces_past_the_bound_share_a_series_and_the_earlier_keep_theirs() {
    let (route, mut totals) = (Key::new("", "dns"), Totals::default());
    let flow = Counts { flows: 1, ..Counts::default() };
    for number in (0..600).chain([0]) {
        totals.add_rise(&route, &format!("tenant-{number}"), Counts::default(), flow);
    }
    let flows = |namespace: &str| totals.by_namespace[&(route.clone(), namespace.into())].flows;
    assert_eq!((totals.by_namespace.len(), flows("tenant-0"), flows("(others)")), (513, 2, 88));
}
