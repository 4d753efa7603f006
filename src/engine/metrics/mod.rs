//! The engine's metrics.

mod queue;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{Engine, SourceId, Sources, Subject, audit};
use crate::metrics::{Counters, Gauges, durations, register};
use queue::QueueMetrics;

pub struct Metrics {
    /// By `Subject::controller`.
    queues: BTreeMap<&'static str, QueueMetrics>,
    requeues: Counters<1>,
    programming: Histogram,
    pub audits: Counter,
    pub audit_repairs: Counter,
    packets: Counters<1>,
    fast_packets: Counter,
    map_entries: Gauges<1>,
    map_capacity: Gauges<1>,
    peers: Gauge,
    silent_peers: Gauge,
}

impl Metrics {
    pub fn new(sources: impl Iterator<Item = SourceId>, registry: &mut Registry) -> Self {
        let controllers = sources.map(|source| source.0).chain([Subject::SETS]);
        let queues = QueueMetrics::register(controllers, registry);
        let (ours, programming) = (registry.sub_registry_with_prefix("serviceroute"), durations());
        ours.register(
            "route_programming_seconds",
            "Time from an event to its route being in the kernel",
            programming.clone(),
        );
        let metrics = Self {
            queues,
            programming,
            requeues: register(ours, "requeues", "Requeues that the mappers asked for, by cause"),
            audits: register(ours, "audits", "Audits that ran to the end"),
            audit_repairs: register(
                ours,
                "audit_repairs",
                "Differences that an audit found and repaired",
            ),
            packets: register(
                ours,
                "packets",
                "Packets that the dataplane saw, by what became of them",
            ),
            fast_packets: register(
                ours,
                "fast_path_packets",
                "Requests and replies that took the fast path",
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
        metrics.count_requeues(audit::CAUSE, 0);
        metrics
    }

    pub fn count_requeues(&self, cause: &'static str, count: u64) {
        self.requeues.get_or_create(&[("cause", cause)]).inc_by(count);
    }

    pub fn added(&self, subject: &Subject) {
        self.queues[subject.controller()].adds.inc();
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

impl<S: Sources> Engine<S> {
    /// Counts what is there now, so that no gauge can drift from the state that it describes.
    pub fn refresh_metrics(&mut self) {
        let cx = &self.cx;
        self.sources.all_mut().for_each(|source| source.refresh_metrics(cx));
        let metrics = &cx.metrics;
        for (controller, queue) in &metrics.queues {
            queue.depth.set(cx.queue.depth(controller) as i64);
        }
        metrics.peers.set(cx.ledger.peers().count() as i64);
        metrics.silent_peers.set(cx.nodes.silent.len() as i64);
        let usage = cx.ledger.dataplane.usage();
        for (outcome, total) in usage.packets {
            let packets = metrics.packets.get_or_create(&[("outcome", outcome)]);
            packets.inner().store(total, Ordering::Relaxed);
        }
        metrics.fast_packets.inner().store(usage.fast_packets, Ordering::Relaxed);
        for (map, entries, capacity) in usage.maps {
            metrics.map_entries.get_or_create(&[("map", map)]).set(entries as i64);
            metrics.map_capacity.get_or_create(&[("map", map)]).set(capacity as i64);
        }
    }
}
