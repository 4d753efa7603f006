//! The queue's metrics go by controller-runtime's names, so that existing dashboards and alerts work.

use std::collections::BTreeMap;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::metrics::{Counters, Gauges, Labels, durations, register};

type Histograms<const N: usize> = Family<Labels<N>, Histogram, fn() -> Histogram>;

/// Those of one `controller` label.
pub struct QueueMetrics {
    pub depth: Gauge,
    pub adds: Counter,
    retries: Counter,
    queue_duration: Histogram,
    work_durations: [Histogram; 2],
    successes: Counter,
    /// Exported under two names.
    errors: [Counter; 2],
}

impl QueueMetrics {
    pub fn register(
        controllers: impl Iterator<Item = &'static str>,
        registry: &mut Registry,
    ) -> BTreeMap<&'static str, Self> {
        let depth: Gauges<2> =
            register(registry, "workqueue_depth", "Subjects that wait to be reconciled");
        let adds: Counters<2> = register(registry, "workqueue_adds", "Subjects added to the queue");
        let retries: Counters<2> =
            register(registry, "workqueue_retries", "Failed reconciles that were scheduled again");
        let queue_duration = histograms(
            registry,
            "workqueue_queue_duration_seconds",
            "Time from an event to the start of its reconcile",
        );
        let work_duration =
            histograms(registry, "workqueue_work_duration_seconds", "Time that a reconcile takes");
        let reconcile_time = histograms(
            registry,
            "controller_runtime_reconcile_time_seconds",
            "Time that a reconcile takes",
        );
        let reconciles: Counters<2> =
            register(registry, "controller_runtime_reconcile", "Reconciles, by result");
        let errors: Counters<1> =
            register(registry, "controller_runtime_reconcile_errors", "Reconciles that failed");
        // A scrape and a reconcile share one thread, so a scrape never finds one under way.
        let unfinished: [Gauges<2>; 2] = [
            register(
                registry,
                "workqueue_unfinished_work_seconds",
                "Time spent in unfinished reconciles",
            ),
            register(
                registry,
                "workqueue_longest_running_processor_seconds",
                "Age of the oldest unfinished reconcile",
            ),
        ];
        let workers: [Gauges<1>; 2] = [
            register(registry, "controller_runtime_active_workers", "Reconciles under way"),
            register(
                registry,
                "controller_runtime_max_concurrent_reconciles",
                "Reconciles that can be under way",
            ),
        ];

        let of = |name: &'static str| {
            let (short, long) = ([("controller", name)], [("controller", name), ("name", name)]);
            unfinished.iter().for_each(|gauges| drop(gauges.get_or_create(&long)));
            for (gauges, count) in workers.iter().zip([0, 1]) {
                gauges.get_or_create(&short).set(count);
            }
            let ending = |result| {
                reconciles.get_or_create_owned(&[("controller", name), ("result", result)])
            };
            Self {
                depth: depth.get_or_create_owned(&long),
                adds: adds.get_or_create_owned(&long),
                retries: retries.get_or_create_owned(&long),
                queue_duration: queue_duration.get_or_create_owned(&long),
                work_durations: [
                    work_duration.get_or_create_owned(&long),
                    reconcile_time.get_or_create_owned(&short),
                ],
                successes: ending("success"),
                errors: [ending("error"), errors.get_or_create_owned(&short)],
            }
        };
        controllers.map(|name| (name, of(name))).collect()
    }

    pub fn reconciled(&self, queued: Option<Instant>, started: Instant, succeeded: bool) {
        let took = started.elapsed().as_secs_f64();
        self.work_durations.iter().for_each(|histogram| histogram.observe(took));
        self.successes.inc_by(succeeded.into());
        for counter in self.errors.iter().chain([&self.retries]) {
            counter.inc_by((!succeeded).into());
        }
        if let Some(queued) = queued {
            self.queue_duration.observe((started - queued).as_secs_f64());
        }
    }
}

fn histograms<const N: usize>(registry: &mut Registry, name: &str, help: &str) -> Histograms<N> {
    let family = Histograms::new_with_constructor(durations);
    registry.register(name, help, family.clone());
    family
}
