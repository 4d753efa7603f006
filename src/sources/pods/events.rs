//! What each change to the store requeues.

use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;

use super::store::{Effect, confines};
use super::{HeldPod, PodSource, pod_subject, route_subject};
use crate::dataplane::NotInstalled;
use crate::engine::{Context, Lane, Scope};
use crate::k8s::selector::Labels;
use crate::model::{Key, Node, NodeId, WorkloadId};

#[derive(Clone, Copy, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Cause {
    Route,
    Pod,
    Namespace,
    Service,
    Slice,
    Node,
    Deadline,
    Interface,
}

pub fn requeue_pod(pod: WorkloadId, cause: Cause, cx: &mut Context) {
    cx.requeue(pod_subject(pod), Scope::Everything, Lane::Urgent, cause);
}

impl PodSource {
    pub(super) fn follow(&mut self, effect: Effect, cx: &mut Context) {
        match effect {
            Effect::Route(key, former_service) => {
                self.is_fence_stale = true;
                former_service.iter().for_each(|former| _ = self.ready_counts.remove(former));
                for service in former_service.iter().flat_map(|former| self.services_named(former))
                {
                    self.requeue_entrances(&service, Cause::Route, cx);
                }
                cx.requeue(route_subject(key), Scope::Everything, Lane::Urgent, Cause::Route);
            }
            Effect::Namespace(name, old) => {
                self.follow_namespace(&name, old.as_ref(), cx);
                self.requeue_entrances_in(&name, cx);
            }
            Effect::Service(key) => {
                self.by_service.get(&key).for_each(|&pod| requeue_pod(pod, Cause::Service, cx));
                self.follow_producers(&key, Cause::Service, cx);
            }
            Effect::Producers(service) => self.follow_producers(&service, Cause::Slice, cx),
            Effect::Node(id, old) => self.follow_node(id, old.as_deref(), cx),
            Effect::Pod(key, old) => self.follow_pod(&key, old.as_deref(), cx),
        }
    }

    pub(super) fn cross_deadlines(&self, from: Timestamp, to: Timestamp, cx: &mut Context) {
        for (_, route) in self.store.deadlines_after(from).take_while(|(time, _)| *time <= to) {
            cx.requeue(
                route_subject(route.clone()),
                Scope::Everything,
                Lane::Urgent,
                Cause::Deadline,
            );
        }
    }

    /// No event says that a pod's veth has got its addresses, so those that lack one look again.
    pub fn requeue_unbound_pods(&self, cx: &mut Context) {
        for (&pod, held) in &self.held {
            let is_displaced = cx.ledger.obstacles(pod).contains(&NotInstalled::TargetTaken);
            if is_displaced || held.unbound.as_ref().is_some_and(|why| !why.is_failure()) {
                cx.requeue(pod_subject(pod), Scope::Everything, Lane::Bulk, Cause::Interface);
            }
        }
    }

    fn follow_namespace(&self, name: &str, old: Option<&Labels>, cx: &mut Context) {
        let is_affected = |held: &HeldPod| {
            let routes = |namespace| {
                let routes = self.store.routes_matching(namespace, held.pod.labels.as_ref());
                routes.into_iter().map(|route| &route.key)
            };
            let new = self.store.namespace(name);
            held.pod.key.namespace() == name
                && (old.map(confines) != new.map(confines) || !routes(old).eq(routes(new)))
        };
        for (&pod, _) in self.held.iter().filter(|(_, held)| is_affected(held)) {
            requeue_pod(pod, Cause::Namespace, cx);
        }
    }

    fn follow_producers(&mut self, service: &Key, cause: Cause, cx: &mut Context) {
        self.ready_counts.remove(service);
        for &set in self.sets_by_service.get(service) {
            cx.requeue_set(set);
            cx.count_requeue(cause);
        }
        self.requeue_entrances(service, cause, cx);
        self.rejudge_routes_to(service, cause, cx);
    }

    pub(super) fn rejudge_routes_to(&self, service: &Key, cause: Cause, cx: &mut Context) {
        for route in self.store.routes_to(service) {
            cx.requeue(route_subject(route.clone()), Scope::VERDICT, Lane::Bulk, cause);
        }
    }

    /// An entry at its node's address is on the host's network, and hints go by this node's zone.
    fn follow_node(&mut self, id: NodeId, old: Option<&Node>, cx: &mut Context) {
        let versions = old.into_iter().chain(self.store.node(id));
        let addresses = versions.flat_map(|node| &node.addresses).copied().collect_vec();
        let zones = [old, self.store.node(id)].map(|node| node?.zone.as_ref());
        let has_moved = id == self.node_id && zones[0] != zones[1];
        let named = self.store.routes().map(|route| &route.service);
        let used = self.sets_by_service.keys().chain(self.entered.values());
        let is_affected =
            |service: &&Key| has_moved || self.store.has_entry_at(service, id, &addresses);
        let services = named.chain(used).collect::<BTreeSet<_>>().into_iter().filter(is_affected);
        for service in services.cloned().collect_vec() {
            self.follow_producers(&service, Cause::Node, cx);
        }
    }
}
