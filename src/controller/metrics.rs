//! The controller's metrics. The queue's go by controller-runtime's names, so that existing
//! dashboards and alerts work.

use std::sync::atomic::Ordering;
use std::time::Instant;

use itertools::Itertools;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::Controller;
use crate::plan::{Reason, RouteKind, UnservedReason};
use crate::requeue::Cause;
use crate::server::{Counters, Gauges, register};

const NAME: &str = "serviceroutepolicy";
const BUCKETS: [f64; 21] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.025, 0.05,
    0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];

pub struct Metrics {
    depth: Gauge,
    adds: Counter,
    retries: Counter,
    queue_duration: Histogram,
    /// Exported under two names.
    work_duration: Histogram,
    reconciles: Counters<1>,
    reconcile_errors: Counter,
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
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let [queue_duration, work_duration, programming] =
            [(); 3].map(|()| Histogram::new(BUCKETS));
        let labels = |keys: &[&'static str]| {
            keys.iter().map(|&key| (key.into(), NAME.into())).collect_vec().into_iter()
        };

        let queue = registry.sub_registry_with_labels(labels(&["controller", "name"]));
        let depth = register(queue, "workqueue_depth", "Policies that wait to be reconciled");
        let adds = register(queue, "workqueue_adds", "Policies added to the queue");
        let retries =
            register(queue, "workqueue_retries", "Failed reconciles that were scheduled again");
        let help = "Time from an event to the start of its reconcile";
        queue.register("workqueue_queue_duration_seconds", help, queue_duration.clone());
        queue.register(
            "workqueue_work_duration_seconds",
            "Time that a reconcile takes",
            work_duration.clone(),
        );
        // A scrape and a reconcile share one thread, so a scrape never finds one under way.
        register::<Gauge>(
            queue,
            "workqueue_unfinished_work_seconds",
            "Time spent in unfinished reconciles",
        );
        register::<Gauge>(
            queue,
            "workqueue_longest_running_processor_seconds",
            "Age of the oldest unfinished reconcile",
        );

        let runtime = registry.sub_registry_with_labels(labels(&["controller"]));
        let reconciles = register(runtime, "controller_runtime_reconcile", "Reconciles, by result");
        let reconcile_errors =
            register(runtime, "controller_runtime_reconcile_errors", "Reconciles that failed");
        runtime.register(
            "controller_runtime_reconcile_time_seconds",
            "Time that a reconcile takes",
            work_duration.clone(),
        );

        let ours = registry.sub_registry_with_prefix("serviceroute");
        ours.register(
            "route_programming_seconds",
            "Time from an event to its route being in the kernel",
            programming.clone(),
        );
        let metrics = Self {
            depth,
            adds,
            retries,
            queue_duration,
            work_duration,
            reconciles,
            reconcile_errors,
            programming,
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
        };
        for cause in Cause::iter() {
            metrics.requeues.get_or_create(&[("cause", cause.into())]).inc_by(0);
        }
        for result in ["success", "error"] {
            metrics.reconciles.get_or_create(&[("result", result)]).inc_by(0);
        }
        metrics
    }

    pub fn requeued(&self, cause: Cause, is_new: bool) {
        self.requeues.get_or_create(&[("cause", cause.into())]).inc();
        self.adds.inc_by(is_new.into());
    }

    pub fn reconciled(
        &self,
        queued: Option<Instant>,
        started: Instant,
        installed_any: bool,
        succeeded: bool,
    ) {
        self.work_duration.observe(started.elapsed().as_secs_f64());
        self.reconciles
            .get_or_create(&[("result", if succeeded { "success" } else { "error" })])
            .inc();
        self.reconcile_errors.inc_by((!succeeded).into());
        self.retries.inc_by((!succeeded).into());
        if let Some(queued) = queued {
            self.queue_duration.observe((started - queued).as_secs_f64());
            if installed_any {
                self.programming.observe(queued.elapsed().as_secs_f64());
            }
        }
    }
}

impl Controller {
    pub fn note_map_use(&self, map: &'static str, entries: usize, capacity: usize) {
        self.metrics.map_entries.get_or_create(&[("map", map)]).set(entries as i64);
        self.metrics.map_capacity.get_or_create(&[("map", map)]).set(capacity as i64);
    }

    /// Counts what is there now, so that no gauge can drift from the state that it describes.
    pub fn refresh_gauges(&self) {
        let metrics = &self.metrics;
        let count = |found: Option<&usize>| found.map_or(0, |&count| count as i64);
        metrics.depth.set(self.queue.len() as i64);

        let verdicts = self.policies.values().map(|held| held.verdict.reason).counts();
        for reason in Reason::iter() {
            metrics
                .policies
                .get_or_create(&[("reason", reason.into())])
                .set(count(verdicts.get(&reason)));
        }
        let slots = self.policies.values().flat_map(|held| held.consumers.values());
        let unserved = slots.filter_map(|slot| slot.as_ref().err()).counts();
        for reason in UnservedReason::iter() {
            metrics
                .unserved
                .get_or_create(&[("reason", reason.into())])
                .set(count(unserved.get(&reason)));
        }
        let routes = self
            .policies
            .iter()
            .flat_map(|(key, held)| held.routes().map(|it| (it.kind, self.is_installed(key, it))));
        let routes = routes.counts();
        for (kind, (installed, label)) in
            RouteKind::iter().cartesian_product([(true, "true"), (false, "false")])
        {
            metrics
                .routes
                .get_or_create(&[("kind", kind.into()), ("installed", label)])
                .set(count(routes.get(&(kind, installed))));
        }

        let usage = self.kernel.dataplane.usage();
        for (outcome, total) in usage.packets {
            metrics
                .packets
                .get_or_create(&[("outcome", outcome)])
                .inner()
                .store(total, Ordering::Relaxed);
        }
        for (map, entries, capacity) in usage.maps {
            self.note_map_use(map, entries, capacity);
        }
    }
}
