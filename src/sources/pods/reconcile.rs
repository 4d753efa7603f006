//! Brings one pod's routes, or one route's pods, in line with the plan.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use tracing::{info, warn};

use super::plan::{Backends, Claim, RouteReason};
use super::{
    Exceptions, HeldPod, ID, Judged, LocalPod, PodSource, pod_subject, route_subject, store,
};
use crate::dataplane::NotInstalled;
use crate::engine::{Context, Item, Scope, Wanted};
use crate::model::index::Edit;
use crate::model::key::fingerprint;
use crate::model::{
    Access, Caller, Key, Pick, Protocol, RateLimit, Route, RouteId, Service, SetId, Target,
    TenantId, WorkloadId, hash,
};

impl PodSource {
    /// Returns whether a new or changed route went into the kernel.
    pub(super) fn update_route(&mut self, key: &Key, item: Item, cx: &mut Context) -> bool {
        let (mut went_in, lane, mut step) = (false, item.lane, cx.step());
        let mut pods = self.unreached.remove(key).unwrap_or_default();
        // The first pass has planned every pod already.
        if item.scope == Scope::Everything && cx.has_started {
            pods.append(&mut self.pods_of(key));
        }
        if item.scope == Scope::Everything {
            let (old, new) = (
                self.judged.get(key).map(|old| &old.service),
                self.store.route(key).map(|new| &new.service),
            );
            let named = old.into_iter().chain(new).dedup();
            let services: BTreeSet<_> =
                named.flat_map(|service| self.services_named(service)).collect();
            services.iter().for_each(|service| self.sync_entrances(service, cx));
        }
        while step.take()
            && let Some(pod) = pods.pop_first()
        {
            went_in |= self.sync_pod(pod, cx);
            if self.pod_failure(pod, cx).is_some() {
                cx.queue.push_retry(&pod_subject(pod));
            }
        }
        // The judgement says that this version has been applied, so it comes last.
        if !pods.is_empty() {
            self.unreached.insert(key.clone(), pods);
            cx.queue.resume(&route_subject(key.clone()), Item::new(Scope::VERDICT, lane, 0));
            return went_in;
        }
        let (old, new) = (self.judged.remove(key), self.judge_route(key, cx.now));
        if let Some(Judged { verdict, .. }) = &new
            && verdict.reason
                != old.as_ref().map_or(RouteReason::Accepted, |old| old.verdict.reason)
        {
            info!(route = %key, reason = %verdict.reason, detail = verdict.message, "verdict");
        }
        cx.note_presence(ID, key, old.is_some(), new.is_some());
        if old != new {
            cx.changes.note_status(ID, key, lane);
            cx.changes.report |= old.map(|old| old.stamp) != new.as_ref().map(|new| new.stamp);
        }
        match new {
            Some(new) => drop(self.judged.insert(key.clone(), new)),
            None => self.totals.forget_route(key),
        }
        went_in
    }

    pub(super) fn judge_route(&mut self, key: &Key, now: Timestamp) -> Option<Judged> {
        let route = self.store.route(key)?;
        let ready = self.ready_counts.entry(route.service.clone());
        let ready = *ready.or_insert_with(|| self.store.ready_producers(&route.service));
        Some(Judged {
            uid: route.uid.clone(),
            generation: route.generation,
            stamp: route.stamp(),
            service: route.service.clone(),
            service_name: route.service_name(),
            verdict: self.store.judge_with(route, ready, now),
        })
    }

    /// The pods that the route selected, and those that it selects now.
    fn pods_of(&self, key: &Key) -> BTreeSet<WorkloadId> {
        let store = &self.store;
        let selects = |held: &HeldPod| {
            store.route(key).is_some_and(|route| store.selects(route, &held.pod.as_consumer()))
        };
        let selected = self.held.iter().filter(|(_, held)| selects(held)).map(|(id, _)| id);
        selected.chain(self.by_route.get(key)).copied().collect()
    }

    /// Returns whether a new or changed route went into the kernel.
    pub(super) fn sync_pod(&mut self, id: WorkloadId, cx: &mut Context) -> bool {
        self.collect_counts(id, cx);
        let old = self.held.remove(&id);
        old.iter().for_each(|old| self.index_pod(Edit::Remove, id, old));
        let Some((mut new, wanted)) = self.plan_pod(id, cx.now) else {
            cx.ledger.write(id, &[], self);
            // The audit deletes what this cannot.
            let _ = cx.ledger.dataplane.bind(id, None);
            self.forget_reservations(id);
            old.into_iter().for_each(|old| self.departed.push(id, old));
            return false;
        };
        // A pod that no route selects is bound too, since other nodes may send it requests.
        new.unbound = cx.ledger.dataplane.bind(id, Some(new.pod.binding.clone())).err();
        if let Some(why) =
            new.unbound.as_ref().filter(|_| !wanted.is_empty() || new.pod.is_confined())
            && old.as_ref().is_none_or(|old| old.unbound != new.unbound)
        {
            warn!(pod = %new.pod.key, %why, "a pod is unserved");
        }
        let has_changed = cx.ledger.write(id, &wanted, self);
        let is_known = new.unbound.is_none()
            && new.pod.labels.is_some()
            && self.knows_namespace(new.pod.key.namespace());
        new.unbound = new.unbound.or(cx.ledger.vouch(id, is_known).err());
        for (route, _, counts) in &mut new.granted {
            *counts = cx.ledger.dataplane.counts(route).unwrap_or_default();
        }
        let has_changed = has_changed || old.is_none_or(|old| old.fingerprint != new.fingerprint);
        let went_in =
            has_changed && !new.granted.is_empty() && cx.ledger.obstacles(id).next().is_none();
        cx.changes.consumers.push(new.pod.key.clone());
        self.index_pod(Edit::Add, id, &new);
        self.held.insert(id, new);
        went_in
    }

    pub(super) fn pod_failure(&self, id: WorkloadId, cx: &Context) -> Option<NotInstalled> {
        let unbound = self.held.get(&id).and_then(|held| held.unbound.clone());
        unbound.filter(NotInstalled::is_failure).or_else(|| cx.ledger.failure(id))
    }

    /// Whether a fresh plan for the pod differs from what was written.
    pub(super) fn is_pod_behind(&self, id: WorkloadId, now: Timestamp) -> bool {
        let summary = |held: &HeldPod| (held.pod.clone(), held.fingerprint);
        self.plan_pod(id, now).map(|(new, _)| summary(&new)) != self.held.get(&id).map(summary)
    }

    /// Adds what the pod's routes have carried since the last call to their totals.
    fn collect_counts(&mut self, id: WorkloadId, cx: &Context) {
        let Some(HeldPod { pod, granted, .. }) = self.held.get_mut(&id) else { return };
        for (route, grantor, collected) in granted {
            if let Some(counts) = cx.ledger.dataplane.counts(route) {
                self.totals.add_rise(
                    grantor,
                    pod.key.namespace(),
                    std::mem::replace(collected, counts),
                    counts,
                );
            }
        }
    }

    fn plan_pod(&self, id: WorkloadId, now: Timestamp) -> Option<(HeldPod, Vec<Wanted<Backends>>)> {
        let pod = self.local_pod(id)?;
        let claims = self.store.claims(&pod.as_consumer(), now);
        let route = |target| RouteId { consumer: id, target, inbound: None };
        let reservation = |&port: &u16| Wanted {
            id: route(Target::new(Ipv6Addr::UNSPECIFIED.into(), Protocol::Tcp, port)),
            route: Route { is_guarded: false, is_reservation: true, ..pod.refusal() },
            sets: Vec::new(),
        };
        let (mut wanted, mut granted) =
            (pod.reserved_ports.iter().map(reservation).collect_vec(), Vec::new());
        for claim in claims.iter().dedup_by(|a, b| a.target == b.target) {
            wanted.push(match &claim.outcome {
                Ok(backends) => {
                    granted.push((
                        route(claim.target),
                        claim.route.key.clone(),
                        Default::default(),
                    ));
                    let affinity =
                        self.store.service(&claim.service).and_then(store::Service::affinity);
                    grant(route(claim.target), &pod, claim, backends, affinity)
                }
                Err(_) if claim.target.prefix.is_some() && !claim.is_live() => continue,
                // Under a prefix, it keeps its ports from a shorter one's route.
                Err(_) => {
                    let whole = Target::any_port(claim.target.address);
                    let id =
                        route(if claim.target.prefix.is_some() { claim.target } else { whole });
                    Wanted { id, route: pod.refusal(), sets: Vec::new() }
                }
            });
        }
        let wanted = wanted.into_iter().unique_by(|wanted| wanted.id).collect_vec();
        let routes = claims.iter().map(|claim| claim.route.key.clone()).unique().collect();
        let services = claims.iter().map(|claim| claim.service.clone()).unique().collect();
        Some((
            HeldPod {
                stamp: self.store.stamp_for(&pod.uid, &pod.as_consumer()),
                pod,
                routes,
                services,
                granted,
                exceptions: Exceptions::among(&claims),
                fingerprint: fingerprint(&wanted),
                unbound: None,
            },
            wanted,
        ))
    }

    fn index_pod(&mut self, edit: Edit, id: WorkloadId, held: &HeldPod) {
        held.routes.iter().for_each(|route| self.by_route.edit(edit, route, &id));
        held.services.iter().for_each(|service| self.by_service.edit(edit, service, &id));
    }
}

impl LocalPod {
    fn refusal(&self) -> Route {
        Route::refusal(TenantId::of(self.key.namespace()))
    }
}

fn grant(
    id: RouteId,
    pod: &LocalPod,
    claim: &Claim<'_>,
    backends: &Backends,
    affinity: Option<Duration>,
) -> Wanted<Backends> {
    let (set, service) = (SetId::of(backends), &backends.service);
    let rate_limit = claim.route.flows_per_second.map(|flows_per_second| RateLimit {
        bucket: hash(&[pod.uid.as_bytes(), claim.route.key.name().as_bytes()]),
        flows_per_second,
    });
    let access = Access {
        consumer_uid: pod.uid.clone(),
        service: Service::Member(hash(&[
            service.namespace().as_bytes(),
            service.name().as_bytes(),
            &backends.number.to_be_bytes(),
        ])),
        pick: Pick::Among { set, for_each_datagram: false },
        pool: set,
        valid_until: claim.route.valid_until,
        rate_limit,
        affinity,
        rule: Some(claim.rule).filter(Target::is_wide),
        caller: claim.names_caller().then(|| {
            let (route, service_account) = (claim.route.key.clone(), pod.service_account.clone());
            Box::new(Caller { pod: pod.key.clone(), uid: pod.uid.clone(), route, service_account })
        }),
    };
    Wanted {
        id,
        route: Route { access: Some(access), ..pod.refusal() },
        sets: vec![backends.clone()],
    }
}
