//! Keeps the entrances to this node's producers, and their reserved ports, in line with the plan,
//! one Service at a time.

use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;

use super::events::Cause;
use super::plan::Backends;
use super::{ID, PodSource, pod_subject};
use crate::engine::{Context, Lane, Part, Scope, Subject, Wanted};
use crate::model::{Key, TenantId, WorkloadId};

pub fn holder(service: &Key) -> WorkloadId {
    WorkloadId::of_entrances(ID.0, service)
}

fn subject(service: &Key) -> Subject {
    Subject::Of(ID, Part::Entrances(service.clone()))
}

impl PodSource {
    pub(super) fn sync_entrances(&mut self, service: &Key, cx: &mut Context) {
        self.sync_reservations(service, cx);
        let (holder, wanted) = (holder(service), self.plan_entrances(service, cx.now));
        let had_failed = cx.ledger.failure(holder).is_some();
        cx.ledger.write(holder, &wanted, self);
        let failure = cx.ledger.failure(holder);
        match wanted.is_empty() && failure.is_none() {
            true => self.entered.remove(&holder),
            false => self.entered.insert(holder, service.clone()),
        };
        if failure.is_some() && !had_failed {
            cx.queue.push_retry(&subject(service));
        }
    }

    pub(super) fn are_entrances_behind(&self, service: &Key, cx: &Context) -> bool {
        !cx.ledger.holds(holder(service), &self.plan_entrances(service, cx.now))
            || self.plan_reservations(service).as_ref() != self.reservations.get(service)
    }

    /// Of a pod that goes by these IDs.
    pub(super) fn reserved_ports(&self, ids: [Option<WorkloadId>; 2]) -> Vec<u16> {
        let of_pod =
            |(reserved, id): (_, WorkloadId)| BTreeSet::range(reserved, (id, 0)..=(id, u16::MAX));
        let reserved = self
            .reservations
            .values()
            .cartesian_product(ids.into_iter().flatten())
            .flat_map(of_pod);
        reserved.map(|&(_, port)| port).sorted().dedup().collect()
    }

    /// They go in before the entrances, so that no connection without a header gets through those.
    fn sync_reservations(&mut self, service: &Key, cx: &mut Context) {
        let (old, new) = (self.reservations.get(service).cloned(), self.plan_reservations(service));
        if old == new {
            return;
        }
        self.reservations.remove(service);
        self.reservations.extend(new.clone().map(|new| (service.clone(), new)));
        let changed: BTreeSet<_> = old
            .unwrap_or_default()
            .symmetric_difference(&new.unwrap_or_default())
            .map(|&(id, _)| id)
            .collect();
        let pods = self.held.iter().filter(|(id, held)| {
            changed.contains(id)
                || held.pod.binding.alias.is_some_and(|alias| changed.contains(&alias))
        });
        for pod in pods.map(|(&id, _)| id).collect_vec() {
            self.sync_pod(pod, cx);
            if self.pod_failure(pod, cx).is_some() {
                cx.queue.push_retry(&pod_subject(pod));
            }
        }
    }

    /// A pod that is in no slice, as all may be for a moment, keeps its ports reserved for as long as it runs.
    fn plan_reservations(&self, service: &Key) -> Option<BTreeSet<(WorkloadId, u16)>> {
        if !self.store.is_told_who_calls(service) {
            return None;
        }
        let mut reserved = self.store.reserved_ports(service, self.node_id);
        let listed: BTreeSet<_> = reserved.iter().map(|&(id, _)| id).collect();
        let old = self.reservations.get(service).into_iter().flatten();
        reserved.extend(old.filter(|(id, _)| !listed.contains(id) && self.held.contains_key(id)));
        Some(reserved).filter(|reserved| !reserved.is_empty())
    }

    /// The first pass plans pods before routes, and must not find an earlier agent's reservations missing.
    pub(super) fn reserve_ports(&mut self) {
        let routes = self.store.routes().filter(|route| route.names_caller);
        for service in routes.flat_map(|route| self.services_named(&route.service)).collect_vec() {
            self.reservations
                .extend(self.plan_reservations(&service).map(|reserved| (service, reserved)));
        }
    }

    /// Of a pod that has gone, unless a slice still lists it.
    pub(super) fn forget_reservations(&mut self, pod: WorkloadId) {
        let (store, node) = (&self.store, self.node_id);
        self.reservations.retain(|service, reserved| {
            if reserved.iter().any(|&(id, _)| id == pod) {
                let listed = store.reserved_ports(service, node);
                reserved.retain(|place| place.0 != pod || listed.contains(place));
            }
            !reserved.is_empty()
        });
    }

    pub(super) fn requeue_entrances(&self, service: &Key, cause: Cause, cx: &mut Context) {
        if self.are_entrances_behind(service, cx) {
            cx.requeue(subject(service), Scope::Everything, Lane::Urgent, cause);
        }
    }

    /// The Services that a route's `service` stands for, if they may have producers here.
    pub(super) fn services_named(&self, service: &Key) -> Vec<Key> {
        if !service.namespace().is_empty() {
            return vec![service.clone()];
        }
        let namesakes =
            self.store.services().map(|(key, _)| key).filter(|key| key.name() == service.name());
        namesakes
            .filter(|key| {
                self.store.has_entry_on(key, self.node_id) || self.reservations.contains_key(key)
            })
            .cloned()
            .collect()
    }

    /// Its labels decide whether the routes to each namespace's own Service lead into it.
    pub(super) fn requeue_entrances_in(&self, namespace: &str, cx: &mut Context) {
        let names = self
            .store
            .routes()
            .filter(|route| route.is_per_namespace())
            .map(|route| route.service.name());
        for name in names.unique() {
            self.requeue_entrances(&Key::new(namespace, name), Cause::Namespace, cx);
        }
    }

    fn plan_entrances(&self, service: &Key, now: Timestamp) -> Vec<Wanted<Backends>> {
        let (holder, tenant) = (holder(service), TenantId::of(service.namespace()));
        let entrances = self.store.entrances(service, self.node_id, now).into_iter();
        entrances
            .map(|(producer, target)| Wanted::entrance(holder, tenant, producer, target))
            .collect()
    }
}
