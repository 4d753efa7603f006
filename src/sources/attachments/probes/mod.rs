//! Probes this node's producers of Spread endpoints, and turns the results into decisions.
//!
//! A decision steers this node's own consumers at once. It also goes into a report, which every
//! node plans from, so that all of them agree.

#[cfg(target_os = "linux")]
pub mod connect;
mod decision;
mod horizon;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use sha2::{Digest, Sha256};
use tracing::info;

pub use decision::{Decision, ProbeError};
pub use horizon::Horizon;

use crate::api::{HealthCheck, Port, ProbeState};
use crate::dataplane::{Dataplane, Device};
use crate::metrics::{Gauges, count_variants, register};
use crate::model::{Key, Name};
use crate::sources::attachments::plan::Health;
use crate::sources::attachments::store::{Endpoint, Ready};
use crate::sources::attachments::{AttachmentSource, Probed};

/// Endpoints that share a producer and a health check have equal probes, and so share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub producer: Key,
    pub uid: Name,
    pub port: Port,
    pub interval: Duration,
    pub timeout: Duration,
    unhealthy_threshold: i32,
    healthy_threshold: i32,
    /// A recreated interface is another device, and so another probe that starts afresh.
    pub destination: Option<(Device, IpAddr)>,
}

/// A report that this node should keep.
#[derive(PartialEq)]
pub struct Duty {
    pub endpoint: Key,
    pub endpoint_uid: Name,
    pub probes: Vec<Probe>,
}

pub struct Prober {
    /// By the report's key. `None` until the first `replan`.
    duties: Option<HashMap<Key, Duty>>,
    decisions: HashMap<Probe, Decision>,
    gauges: Gauges<1>,
}

impl Prober {
    pub fn new(registry: &mut Registry) -> Self {
        let gauges =
            register(registry, "serviceroute_producers", "This node's probed producers, by state");
        Self { duties: None, decisions: HashMap::new(), gauges }
    }

    pub fn is_planned(&self) -> bool {
        self.duties.is_some()
    }

    pub fn duty(&self, report: &Key) -> Option<&Duty> {
        self.duties.as_ref()?.get(report)
    }

    pub fn decision(&self, probe: &Probe) -> Option<&Decision> {
        self.decisions.get(probe)
    }

    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.decisions.keys()
    }

    pub fn findings(&self) -> Probed {
        let finding = |probe: &Probe| match self.decision(probe)?.state {
            ProbeState::Healthy => Some((probe.producer.clone(), Health::Healthy)),
            ProbeState::Unhealthy => Some((probe.producer.clone(), Health::Unhealthy)),
            ProbeState::Unknown => None,
        };
        let duties = self.duties.iter().flat_map(HashMap::values);
        duties
            .map(|duty| (duty.endpoint.clone(), duty.probes.iter().filter_map(finding).collect()))
            .collect()
    }

    /// Works out what to probe. Returns the reports that this affects.
    pub fn replan(
        &mut self,
        source: &AttachmentSource,
        dataplane: &dyn Dataplane,
        now: Timestamp,
    ) -> Vec<Key> {
        let (store, node) = (source.store(), source.node());
        let (mut duties, mut decisions) = (HashMap::new(), HashMap::new());
        for endpoint in store.spread_endpoints() {
            let (Some(check), Some(pool)) = (&endpoint.health_check, store.pool(endpoint)) else {
                continue;
            };
            let mut probes = Vec::new();
            for producer in pool.on(node).filter_map(|key| store.attachments().ready(key)) {
                let probe = Probe::new(endpoint, check, producer, dataplane.device(producer.id()));
                // A restarted agent stands by what it reported, so a restart moves no traffic.
                let reported =
                    store.reports().entry(endpoint, &producer).filter(|_| !self.is_planned());
                let decision = self
                    .decisions
                    .get(&probe)
                    .cloned()
                    .unwrap_or_else(|| Decision::new(&probe, reported, now));
                decisions.entry(probe.clone()).or_insert(decision);
                probes.push(probe);
            }
            if !probes.is_empty() {
                let duty = Duty {
                    endpoint: endpoint.key.clone(),
                    endpoint_uid: endpoint.uid.clone(),
                    probes,
                };
                duties.insert(report_key(&endpoint.key, &endpoint.uid, node), duty);
            }
        }
        let old = self.duties.take().unwrap_or_default();
        let changed = old
            .keys()
            .chain(duties.keys())
            .filter(|&key| old.get(key) != duties.get(key))
            .cloned()
            .collect();
        (self.duties, self.decisions) = (Some(duties), decisions);
        changed
    }

    /// Returns the reports that the result changes.
    pub fn record(
        &mut self,
        probe: &Probe,
        result: Result<(), ProbeError>,
        now: Timestamp,
    ) -> Vec<Key> {
        let Some(decision) = self.decisions.get_mut(probe) else { return Vec::new() };
        if !decision.record(probe, result, now) {
            return Vec::new();
        }
        info!(producer = %probe.producer, state = ?decision.state, detail = decision.message, "producer health");
        let duties = self.duties.iter().flatten();
        duties
            .filter(|(_, duty)| duty.probes.contains(probe))
            .map(|(report, _)| report.clone())
            .collect()
    }

    pub fn refresh_gauges(&self) {
        count_variants(
            &self.gauges,
            "state",
            self.decisions.values().map(|decision| decision.state),
        );
    }
}

impl Probe {
    fn new(
        endpoint: &Endpoint,
        check: &HealthCheck,
        producer: Ready<'_>,
        device: Option<Device>,
    ) -> Self {
        let seconds = |count: i32| Duration::from_secs(count.unsigned_abs().max(1).into());
        let address =
            producer.address_like(endpoint.address).or(producer.addresses.first().copied());
        Self {
            producer: producer.key.clone(),
            uid: producer.uid.clone(),
            port: check.port.unwrap_or(endpoint.port),
            interval: seconds(check.interval_seconds),
            timeout: seconds(check.timeout_seconds),
            unhealthy_threshold: check.unhealthy_threshold,
            healthy_threshold: check.healthy_threshold,
            destination: device.zip(address),
        }
    }
}

/// A report's fields are immutable, so each lifetime of an endpoint gets another name on each node.
pub fn report_key(endpoint: &Key, endpoint_uid: &str, node: &str) -> Key {
    let hash = hex::encode(Sha256::digest(format!("{endpoint_uid}\0{node}")));
    let stem: String = endpoint.name().chars().take(200).collect();
    endpoint.sibling(&format!("{}-{}", stem.trim_end_matches(['-', '.']), &hash[..16]))
}
