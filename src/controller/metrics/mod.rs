//! The controller's metrics.

mod pods;
mod queue;

use std::sync::atomic::Ordering;
use std::time::Instant;

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::policies::Slot;
use super::{Controller, Subject};
use crate::plan::{Reason, RouteKind, UnservedReason};
use crate::requeue::Cause;
use crate::server::{Counters, Gauges, durations, register};
use pods::PodMetrics;
use queue::QueueMetrics;

pub struct Metrics {
    /// By `Subject::controller`.
    queues: Vec<QueueMetrics>,
    pods: PodMetrics,
    requeues: Counters<1>,
    programming: Histogram,
    pub audits: Counter,
    pub audit_repairs: Counter,
    routes: Gauges<2>,
    unserved: Gauges<1>,
    policies: Gauges<1>,
    packets: Counters<1>,
    map_entries: Gauges<1>,
    map_capacity: Gauges<1>,
    peers: Gauge,
    silent_peers: Gauge,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let queues = QueueMetrics::register(&Subject::CONTROLLERS, registry);
        let (ours, programming) = (registry.sub_registry_with_prefix("serviceroute"), durations());
        ours.register(
            "route_programming_seconds",
            "Time from an event to its route being in the kernel",
            programming.clone(),
        );
        let metrics = Self {
            queues,
            programming,
            pods: PodMetrics::new(ours),
            requeues: register(ours, "requeues", "Requeues that the mappers asked for, by cause"),
            audits: register(ours, "audits", "Audits that ran to the end"),
            audit_repairs: register(
                ours,
                "audit_repairs",
                "Differences that an audit found and repaired",
            ),
            routes: register(ours, "routes", "This node's routes"),
            unserved: register(
                ours,
                "unserved_consumers",
                "This node's consumers without a route, once for each policy",
            ),
            policies: register(ours, "policies", "The whole cell's policies, by verdict"),
            packets: register(
                ours,
                "packets",
                "Packets that the dataplane saw, by what became of them",
            ),
            map_entries: register(ours, "map_entries", "Entries in each kernel map"),
            map_capacity: register(ours, "map_capacity", "Entries that each kernel map can hold"),
            peers: register(ours, "tunnel_peers", "Nodes that new flows go to through the tunnel"),
            silent_peers: register(
                ours,
                "tunnel_peers_unreachable",
                "Those of them that do not answer",
            ),
        };
        for cause in Cause::iter() {
            metrics.requeues.get_or_create(&[("cause", cause.into())]).inc_by(0);
        }
        metrics
    }

    pub fn requeued(&self, subject: &Subject, cause: Cause, is_new: bool) {
        // A set is rewritten beside the policies that an event requeues, and is not one of them.
        let is_set_of_policies =
            matches!(subject, Subject::Set(_)) && !matches!(cause, Cause::Slice | Cause::Node);
        self.requeues
            .get_or_create(&[("cause", cause.into())])
            .inc_by((!is_set_of_policies).into());
        self.queues[subject.controller()].adds.inc_by(is_new.into());
    }

    pub fn reconciled(
        &self,
        subject: &Subject,
        queued: Option<Instant>,
        started: Instant,
        went_in: bool,
        succeeded: bool,
    ) {
        self.queues[subject.controller()].reconciled(queued, started, succeeded);
        if let Some(queued) = queued.filter(|_| went_in) {
            self.programming.observe(queued.elapsed().as_secs_f64());
        }
    }
}

impl Controller {
    /// Counts what is there now, so that no gauge can drift from the state that it describes.
    pub fn refresh_gauges(&mut self) {
        self.refresh_pod_metrics();
        self.refresh_policy_gauges();
        let metrics = &self.metrics;
        for (queue, depth) in metrics.queues.iter().zip(self.queue.depths) {
            queue.depth.set(depth as i64);
        }
        metrics.peers.set(self.ledger.peers().count() as i64);
        metrics.silent_peers.set(self.ledger.silent.len() as i64);
        let usage = self.ledger.dataplane.usage();
        for (outcome, total) in usage.packets {
            metrics
                .packets
                .get_or_create(&[("outcome", outcome)])
                .inner()
                .store(total, Ordering::Relaxed);
        }
        for (map, entries, capacity) in usage.maps {
            metrics.map_entries.get_or_create(&[("map", map)]).set(entries as i64);
            metrics.map_capacity.get_or_create(&[("map", map)]).set(capacity as i64);
        }
    }

    fn refresh_policy_gauges(&self) {
        let metrics = &self.metrics;
        let verdicts = self.policies.reconciled.values().map(|held| held.verdict.reason).counts();
        for reason in Reason::iter() {
            metrics
                .policies
                .get_or_create(&[("reason", reason.into())])
                .set(count(verdicts.get(&reason)));
        }
        let slots =
            || self.policies.consumers.values().flat_map(|held| &held.slots).map(|(_, slot)| slot);
        let unserved = slots()
            .filter_map(|it| if let Slot::Unserved(why) = it { Some(why) } else { None })
            .counts();
        for reason in UnservedReason::iter() {
            metrics
                .unserved
                .get_or_create(&[("reason", reason.into())])
                .set(count(unserved.get(&reason)));
        }
        let routes = slots()
            .filter_map(Slot::route)
            .map(|route| (route.kind(), self.state(&route.id).is_ok()))
            .counts();
        for (kind, (installed, label)) in
            RouteKind::iter().cartesian_product([(true, "true"), (false, "false")])
        {
            let gauge =
                metrics.routes.get_or_create(&[("kind", kind.into()), ("installed", label)]);
            gauge.set(count(routes.get(&(kind, installed))));
        }
    }
}

fn count(found: Option<&usize>) -> i64 {
    found.map_or(0, |&count| count as i64)
}
