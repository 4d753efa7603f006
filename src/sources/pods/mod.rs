//! The source of routes for ordinary pods: ClusterServiceRoutes, and the Kubernetes kinds that they
//! are planned from.
//!
//! | Event | Requeues |
//! | --- | --- |
//! | ClusterServiceRoute, or its deadline | that route, which reconciles the local pods that it selects or selected |
//! | Pod, or a sandbox from the runtime | that pod, if its labels, addresses or sandbox changed |
//! | Namespace | its local pods whose routes the new labels change |
//! | Service | the local pods that are led to it, its sets and its routes' verdicts |
//! | EndpointSlice | the members of the Service's sets that it changes, its routes' verdicts, and its entrances if they change, but no pod |
//! | Node | sets, only if an entry has the node's address or this node changes zone |

mod entrances;
mod events;
mod metrics;
mod names;
#[cfg(target_os = "linux")]
pub mod nri;
mod patches;
pub mod plan;
mod reconcile;
mod sandboxes;
mod status;
pub mod store;

use std::collections::{BTreeSet, HashMap};

use itertools::{Itertools, chain};
use jiff::Timestamp;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

pub use sandboxes::Sandbox;

use crate::dataplane::{Counts, NotInstalled, Via};
use crate::engine::{
    Audited, Context, Item, Lane, Part, ProducerSets, Scope, Source, SourceId, Subject,
};
use crate::model::index::{Edit, Index};
use crate::model::{
    Judgement, Key, Member, Name, NodeId, RouteId, SetId, Target, Trouble, WorkloadId, clock,
};
use events::Cause;
use metrics::{Exceptions, Metrics, Totals};
use names::Departed;
use plan::{Backends, RouteReason, Verdict};
use sandboxes::{LocalPod, Sandboxes};
use store::{Effect, Store, Update};

pub const ID: SourceId = SourceId("clusterserviceroute");

pub struct PodSource {
    node: Name,
    node_id: NodeId,
    store: Store,
    sandboxes: Sandboxes,
    judged: HashMap<Key, Judged>,
    held: HashMap<WorkloadId, HeldPod>,
    /// The pods that each route selects.
    by_route: Index<Key, WorkloadId>,
    /// The pods that are led to each Service, whether it exists or not.
    by_service: Index<Key, WorkloadId>,
    /// The pods that each route's reconcile has yet to reach.
    unreached: HashMap<Key, BTreeSet<WorkloadId>>,
    sets: HashMap<SetId, Backends>,
    sets_by_service: Index<Key, SetId>,
    /// The ready producers of the Services that routes name, as far as they have been counted.
    ready_counts: HashMap<Key, usize>,
    totals: Totals,
    departed: Departed,
    /// By Service, its pods here with their ports that take only connections with a header.
    reservations: HashMap<Key, BTreeSet<(WorkloadId, u16)>>,
    /// The Services that have entrances here, by their holders.
    entered: HashMap<WorkloadId, Key>,
    is_fence_stale: bool,
    metrics: Metrics,
}

/// A route as its last reconcile left it.
#[derive(PartialEq)]
struct Judged {
    uid: Name,
    generation: i64,
    stamp: u64,
    service: Key,
    service_name: String,
    verdict: Verdict,
}

/// A pod as its last reconcile left it.
struct HeldPod {
    pod: LocalPod,
    routes: Vec<Key>,
    services: Vec<Key>,
    /// Each route in force, in order, with the object that grants it and its counts when last collected.
    granted: Vec<(RouteId, Key, Counts)>,
    exceptions: Exceptions,
    /// See `Store::stamp_for`.
    stamp: u64,
    /// Of all that was written.
    fingerprint: u64,
    unbound: Option<NotInstalled>,
}

pub fn route_subject(key: Key) -> Subject {
    Subject::Of(ID, Part::Grantor(key))
}

pub fn pod_subject(pod: WorkloadId) -> Subject {
    Subject::Of(ID, Part::Consumer(pod))
}

impl PodSource {
    pub fn new(node: &str, registry: &mut Registry) -> Self {
        let (store, sandboxes, judged, held, by_route, by_service) = Default::default();
        let (unreached, sets, sets_by_service, totals, entered, departed, reservations) =
            Default::default();
        Self {
            node: node.into(),
            node_id: NodeId::of(node),
            store,
            sandboxes,
            judged,
            held,
            by_route,
            by_service,
            unreached,
            sets,
            sets_by_service,
            ready_counts: HashMap::new(),
            totals,
            entered,
            departed,
            reservations,
            is_fence_stale: true,
            metrics: Metrics::new(registry),
        }
    }

    fn failure(&self, subject: &Part, cx: &Context) -> Option<NotInstalled> {
        match subject {
            Part::Consumer(pod) => self.pod_failure(*pod, cx),
            Part::Entrances(service) => cx.ledger.failure(entrances::holder(service)),
            Part::Grantor(_) | Part::Backlog => None,
        }
    }

    /// The Service that a set is of.
    #[cfg(test)]
    pub fn service_of(&self, set: SetId) -> &Key {
        &self.sets[&set].service
    }

    pub fn store(&self) -> &Store {
        &self.store
    }
}

impl Source for PodSource {
    type Update = Update;

    fn apply(&mut self, update: Update, cx: &mut Context) {
        if !cx.has_started {
            return drop(self.store.apply(update));
        }
        let mut before = self.standings_before(&update);
        for effect in self.store.apply(update) {
            match effect {
                Effect::Producers(service) if let Some(standing) = before.remove(&service) => {
                    self.follow_slice(&service, standing, cx)
                }
                effect => self.follow(effect, cx),
            }
        }
    }

    fn start(&mut self, cx: &mut Context) {
        cx.declare_causes(Cause::iter());
        self.index_pods();
        self.reserve_ports();
        self.settle(cx);
    }

    fn advance(&mut self, before: Timestamp, cx: &mut Context) {
        self.cross_deadlines(before.min(cx.now), before.max(cx.now), cx);
    }

    fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.store.deadlines_after(now).next().map(|(time, _)| *time)
    }

    fn settle(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.is_fence_stale) {
            let addresses = self.store.routes().flat_map(|route| route.single_addresses());
            cx.ledger.dataplane.set_fence(addresses.sorted().dedup().collect());
        }
    }

    fn follow_links(&mut self, changed: &[Via], cx: &mut Context) {
        for via in changed {
            if let Via::Pod(pod) = via {
                events::requeue_pod(*pod, Cause::Interface, cx);
            }
        }
    }

    /// A veth that has just been hooked is known only by its name.
    fn review_routes_through(&self, _: &Via, cx: &mut Context) {
        cx.changes.consumers.extend(self.held.values().map(|held| held.pod.key.clone()));
    }

    /// Pods come before routes.
    fn subjects(&self) -> Vec<Part> {
        let pods = self.local_pods().into_iter().chain(self.held.keys().copied());
        let routes = self.store.routes().map(|route| &route.key).chain(self.judged.keys());
        let entrances = self.entered.values().cloned().map(Part::Entrances);
        chain!(pods.map(Part::Consumer), routes.cloned().map(Part::Grantor), entrances)
            .collect_vec()
    }

    fn reconcile(&mut self, subject: &Part, item: Item, cx: &mut Context) -> bool {
        match subject {
            Part::Grantor(route) => self.update_route(route, item, cx),
            Part::Consumer(pod) => self.sync_pod(*pod, cx),
            Part::Entrances(service) => {
                self.sync_entrances(service, cx);
                false
            }
            Part::Backlog => false,
        }
    }

    fn subject_of(&self, consumer: WorkloadId) -> Option<Part> {
        let service = self.entered.get(&consumer).cloned();
        Some(service.map_or(Part::Consumer(consumer), Part::Entrances))
    }

    fn has_failed(&self, subject: &Part, cx: &Context) -> bool {
        self.failure(subject, cx).is_some()
    }

    fn retry(&mut self, subject: &Part, cx: &mut Context) -> Option<NotInstalled> {
        self.reconcile(subject, Item::new(Scope::Everything, Lane::Bulk, 0), cx);
        self.failure(subject, cx)
    }

    fn audit(&mut self, subject: &Part, cx: &mut Context) -> Audited {
        Audited::done(match subject {
            // What is queued is expected to be behind.
            Part::Grantor(key) if !cx.queue.contains(&route_subject(key.clone())) => {
                // So that they are counted afresh.
                self.store.route(key).map(|route| self.ready_counts.remove(&route.service));
                (self.judge_route(key, cx.now).as_ref() != self.judged.get(key)).into()
            }
            // Any queued route may have yet to reach this pod.
            &Part::Consumer(pod) if cx.queue.depth(ID.0) == 0 => {
                usize::from(self.is_pod_behind(pod, cx.now)) + cx.ledger.verify(pod)
            }
            Part::Entrances(service) if cx.queue.depth(ID.0) == 0 => {
                usize::from(self.are_entrances_behind(service, cx))
                    + cx.ledger.verify(entrances::holder(service))
            }
            _ => 0,
        })
    }

    fn judgement(&self, route: &Key) -> Option<Judgement<'_>> {
        let Judged { uid, generation, service_name, verdict, .. } = self.judged.get(route)?;
        Some(Judgement {
            uid,
            generation: *generation,
            is_accepted: verdict.reason == RouteReason::Accepted,
            reason: verdict.reason.into(),
            message: &verdict.message,
            service: Some((service_name, verdict.ready_producers)),
        })
    }

    fn disputable_until(&self, route: &Key, now: Timestamp) -> Option<Timestamp> {
        clock::disputable_until(self.store.route(route)?.valid_until, now)
    }

    fn troubles(&self, cx: &Context) -> Vec<(&Key, Trouble)> {
        self.find_troubles(cx)
    }

    fn workload_name(&self, id: WorkloadId) -> Option<&Key> {
        self.recent_pod(id).map(|held| &held.pod.key)
    }

    fn attribute(
        &self,
        consumer: WorkloadId,
        target: Target,
        producer: Option<WorkloadId>,
        now: Timestamp,
    ) -> Option<(Key, Option<Key>)> {
        self.name_route(consumer, target, producer, now)
    }

    fn refresh_metrics(&mut self, cx: &Context) {
        self.refresh_series(cx);
    }
}

impl ProducerSets for PodSource {
    type Set = Backends;

    fn id(&self) -> SourceId {
        ID
    }

    fn hold_set(&mut self, id: SetId, set: &Backends) {
        self.sets_by_service.edit(Edit::Add, &set.service, &id);
        self.sets.insert(id, set.clone());
    }

    fn release_set(&mut self, id: SetId) {
        if let Some(set) = self.sets.remove(&id) {
            self.sets_by_service.edit(Edit::Remove, &set.service, &id);
        }
    }

    fn members(&self, id: SetId) -> Vec<Member> {
        self.sets.get(&id).map(|set| self.store.members(set, self.node_id)).unwrap_or_default()
    }
}
