//! The controller's side of ClusterServiceRoutes: what it holds of them, and what their events queue.

mod reconcile;
mod sandboxes;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use itertools::Itertools;
use jiff::Timestamp;

pub use sandboxes::{LocalPod, Sandbox};

use super::{Controller, Lane, Scope, Subject};
use crate::Key;
use crate::api::Name;
use crate::dataplane::{Counts, NotInstalled, Via};
use crate::index::Index;
use crate::pods::{Effect, Node, Update, Verdict};
use crate::requeue::Cause;
use crate::route::{NodeId, RouteId, WorkloadId};
use crate::selector::Labels;
use sandboxes::Sandboxes;

#[derive(Default)]
pub struct Pods {
    pub judged: HashMap<Key, Judged>,
    pub held: HashMap<WorkloadId, HeldPod>,
    /// The pods that each route selects.
    by_route: Index<Key, WorkloadId>,
    /// The pods that are led to each Service, whether it exists or not.
    by_service: Index<Key, WorkloadId>,
    /// The pods that each route's reconcile has yet to reach.
    unreached: HashMap<Key, BTreeSet<WorkloadId>>,
    sandboxes: Sandboxes,
    /// What each route has carried for all its pods, as far as that has been collected.
    pub totals: HashMap<Key, Counts>,
}

/// A route as its last reconcile left it.
#[derive(PartialEq)]
pub struct Judged {
    pub uid: Name,
    pub generation: i64,
    pub stamp: u64,
    pub service: String,
    pub verdict: Verdict,
}

/// A pod as its last reconcile left it.
pub struct HeldPod {
    pub pod: LocalPod,
    routes: Vec<Key>,
    services: Vec<Key>,
    /// Each route in force, with the object that grants it and its counts when last collected.
    pub granted: Vec<(RouteId, Key, Counts)>,
    /// Of all that was written.
    fingerprint: u64,
    pub unbound: Option<NotInstalled>,
}

impl Controller {
    pub(super) fn apply_to_pods(&mut self, update: Update, at: Instant) {
        for effect in self.inputs.pods.apply(update) {
            match effect {
                Effect::Route(key) => {
                    self.enqueue(
                        Subject::Route(key),
                        Scope::Everything,
                        Lane::Urgent,
                        Cause::Route,
                        at,
                    );
                }
                Effect::Namespace(name, old) => self.follow_namespace(&name, old.as_ref(), at),
                Effect::Service(key) => {
                    for pod in self.pods.by_service.get(&key).copied().collect_vec() {
                        self.requeue_pod(pod, Cause::Service, at);
                    }
                    self.rejudge_routes_to(&key, Cause::Service, at);
                }
                Effect::Producers(service) => self.follow_producers(&service, Cause::Slice, at),
                Effect::Node(id, old) => self.follow_node(id, old.as_ref(), at),
                Effect::Pod(key, old) => self.follow_pod(&key, old.as_deref(), at),
            }
        }
    }

    pub(super) fn cross_route_deadlines(&mut self, from: Timestamp, to: Timestamp) {
        let crossed = self.inputs.pods.deadlines_after(from).take_while(|(time, _)| *time <= to);
        for (_, route) in crossed.cloned().collect_vec() {
            self.enqueue(
                Subject::Route(route),
                Scope::Everything,
                Lane::Urgent,
                Cause::Deadline,
                Instant::now(),
            );
        }
    }

    pub(super) fn requeue_pod(&mut self, pod: WorkloadId, cause: Cause, at: Instant) {
        self.enqueue(Subject::Pod(pod), Scope::Everything, Lane::Urgent, cause, at);
    }

    /// No event says that a pod's veth has got its addresses, so those that lack one look again.
    pub fn requeue_unbound_pods(&mut self) {
        let is_waiting = |(&id, held): (&WorkloadId, &HeldPod)| {
            let is_displaced =
                self.ledger.obstacles(id).any(|why| *why == NotInstalled::TargetTaken);
            (is_displaced || held.unbound.as_ref().is_some_and(|why| !why.is_failure()))
                .then_some(id)
        };
        for pod in self.pods.held.iter().filter_map(is_waiting).collect_vec() {
            self.enqueue(
                Subject::Pod(pod),
                Scope::Everything,
                Lane::Bulk,
                Cause::Interface,
                Instant::now(),
            );
        }
    }

    fn follow_namespace(&mut self, name: &str, old: Option<&Labels>, at: Instant) {
        let cell = &self.inputs.pods;
        let is_affected = |held: &HeldPod| {
            let routes = |namespace| {
                cell.routes_matching(namespace, &held.pod.labels).into_iter().map(|it| &it.key)
            };
            held.pod.key.namespace() == name && !routes(old).eq(routes(cell.namespace(name)))
        };
        let affected = self.pods.held.iter().filter(|(_, held)| is_affected(held));
        for pod in affected.map(|(&id, _)| id).collect_vec() {
            self.requeue_pod(pod, Cause::Namespace, at);
        }
    }

    fn follow_producers(&mut self, service: &Key, cause: Cause, at: Instant) {
        self.ledger.sets_of(service).into_iter().for_each(|set| self.requeue_set(set, cause, at));
        self.rejudge_routes_to(service, cause, at);
    }

    fn rejudge_routes_to(&mut self, service: &Key, cause: Cause, at: Instant) {
        for route in self.inputs.pods.routes_to(service).cloned().collect_vec() {
            self.enqueue(Subject::Route(route), Scope::VERDICT, Lane::Bulk, cause, at);
        }
    }

    fn follow_node(&mut self, id: NodeId, old: Option<&Node>, at: Instant) {
        // This node's own addresses decide which family reaches the others.
        if id == self.inputs.node_id {
            self.write_nodes();
        }
        self.write_node(id);
        // A route to a node counts as installed only while that Node exists.
        if self.ledger.leads_to(id) && old.is_some() != self.inputs.pods.node(id).is_some() {
            self.review_routes_through(&Via::Fabric);
        }
        // An entry at its node's address is on the host's network.
        let cell = &self.inputs.pods;
        let addresses = old
            .into_iter()
            .chain(cell.node(id))
            .flat_map(|it| &it.addresses)
            .copied()
            .collect_vec();
        let services: BTreeSet<_> =
            cell.routes().map(|route| &route.service).chain(self.ledger.services()).collect();
        for service in services
            .into_iter()
            .filter(|it| cell.has_entry_at(it, id, &addresses))
            .cloned()
            .collect_vec()
        {
            self.follow_producers(&service, Cause::Node, at);
        }
    }
}
