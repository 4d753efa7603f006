//! Brings one pod's routes, or one route's pods, in line with the plan.

use std::collections::BTreeSet;

use itertools::Itertools;
use tracing::{info, warn};

use super::super::inputs::Set;
use super::super::ledger::Wanted;
use super::super::{Controller, Item, Scope, Subject};
use super::{HeldPod, Judged, LocalPod};
use crate::Key;
use crate::dataplane::NotInstalled;
use crate::index::Edit;
use crate::key::fingerprint;
use crate::pods::{Backends, Claim, RouteReason};
use crate::route::{Access, Limit, Pick, Route, RouteId, Service, Target, WorkloadId, hash};
use crate::step::Step;

impl Controller {
    /// Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn update_route(
        &mut self,
        key: &Key,
        item: Item,
        step: &mut Step,
    ) -> bool {
        let (mut went_in, lane) = (false, item.lane);
        let mut pods = self.pods.unreached.remove(key).unwrap_or_default();
        if item.scope == Scope::Everything {
            pods.append(&mut self.pods_of(key));
        }
        while step.take()
            && let Some(pod) = pods.pop_first()
        {
            went_in |= self.sync_pod(pod);
            if self.pod_failure(pod).is_some() {
                self.queue.push_retry(&Subject::Pod(pod));
            }
        }
        // The judgement says that this version has been applied, so it comes last.
        if !pods.is_empty() {
            self.pods.unreached.insert(key.clone(), pods);
            self.queue.resume(&Subject::Route(key.clone()), Item::new(Scope::VERDICT, lane, 0));
            return went_in;
        }
        let (old, new) = (self.pods.judged.remove(key), self.judge_route(key));
        if let Some(Judged { verdict, .. }) = &new
            && verdict.reason
                != old.as_ref().map_or(RouteReason::Accepted, |old| old.verdict.reason)
        {
            info!(route = %key, reason = %verdict.reason, detail = verdict.message, "verdict");
        }
        self.note_presence(key, old.is_some(), new.is_some());
        if old != new {
            self.news.note_status(key, lane);
            self.news.report |= old.map(|it| it.stamp) != new.as_ref().map(|it| it.stamp);
        }
        match new {
            Some(new) => drop(self.pods.judged.insert(key.clone(), new)),
            None => drop(self.pods.totals.remove(key)),
        }
        went_in
    }

    pub(in super::super) fn judge_route(&self, key: &Key) -> Option<Judged> {
        let route = self.inputs.pods.route(key)?;
        Some(Judged {
            uid: route.uid.clone(),
            generation: route.generation,
            stamp: route.stamp(),
            service: route.service_name(),
            verdict: self.inputs.pods.judge(route, self.inputs.tracker.now()),
        })
    }

    /// The pods that the route selected, and those that it selects now.
    fn pods_of(&self, key: &Key) -> BTreeSet<WorkloadId> {
        let cell = &self.inputs.pods;
        let selects = |held: &HeldPod| {
            cell.route(key).is_some_and(|it| cell.selects(it, &held.pod.as_consumer()))
        };
        let selected = self.pods.held.iter().filter(|(_, held)| selects(held)).map(|(id, _)| id);
        // The first pass has planned every pod already.
        selected.chain(self.pods.by_route.get(key)).copied().filter(|_| self.has_started).collect()
    }

    /// Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn sync_pod(&mut self, id: WorkloadId) -> bool {
        self.collect_counts(id);
        let old = self.pods.held.remove(&id);
        old.iter().for_each(|old| self.index_pod(Edit::Remove, id, old));
        let Some((mut new, wanted)) = self.plan_pod(id) else {
            self.ledger.write(id, &[], &self.inputs);
            // The audit deletes what this cannot.
            let _ = self.ledger.dataplane.bind(id, None);
            return false;
        };
        // A pod that no route selects is bound too, since other nodes may send it requests.
        new.unbound = self.ledger.dataplane.bind(id, Some(new.pod.binding.clone())).err();
        if let Some(why) = new.unbound.as_ref().filter(|_| !wanted.is_empty())
            && old.as_ref().is_none_or(|old| old.unbound != new.unbound)
        {
            warn!(pod = %new.pod.key, %why, "a pod is unserved");
        }
        let has_changed = self.ledger.write(id, &wanted, &self.inputs);
        for (route, _, counts) in &mut new.granted {
            *counts = self.ledger.dataplane.counts(route).unwrap_or_default();
        }
        let has_changed = has_changed || old.is_none_or(|old| old.fingerprint != new.fingerprint);
        let went_in =
            has_changed && !new.granted.is_empty() && self.ledger.obstacles(id).next().is_none();
        self.index_pod(Edit::Add, id, &new);
        self.pods.held.insert(id, new);
        went_in
    }

    pub(in super::super) fn pod_failure(&self, id: WorkloadId) -> Option<NotInstalled> {
        let unbound = self.pods.held.get(&id).and_then(|held| held.unbound.clone());
        unbound.filter(NotInstalled::is_failure).or_else(|| self.ledger.failure(id))
    }

    /// Whether a fresh plan for the pod differs from what was written.
    pub(in super::super) fn is_pod_behind(&self, id: WorkloadId) -> bool {
        let summary = |held: &HeldPod| (held.pod.clone(), held.fingerprint);
        self.plan_pod(id).map(|(new, _)| summary(&new)) != self.pods.held.get(&id).map(summary)
    }

    /// Adds what the pod's routes have carried since the last call to their totals.
    pub(in super::super) fn collect_counts(&mut self, id: WorkloadId) {
        for (route, grantor, collected) in
            self.pods.held.get_mut(&id).into_iter().flat_map(|it| &mut it.granted)
        {
            if let Some(counts) = self.ledger.dataplane.counts(route) {
                self.pods.totals.entry(grantor.clone()).or_default().add_rise(*collected, counts);
                *collected = counts;
            }
        }
    }

    fn plan_pod(&self, id: WorkloadId) -> Option<(HeldPod, Vec<Wanted>)> {
        let pod = self.local_pod(id)?;
        let claims = self.inputs.pods.claims(&pod.as_consumer(), self.inputs.tracker.now());
        let (mut wanted, mut granted) = (Vec::new(), Vec::new());
        for claim in claims.iter().dedup_by(|a, b| a.target == b.target) {
            let route = |target| RouteId { consumer: id, target, inbound: None };
            wanted.push(match &claim.outcome {
                Ok(backends) => {
                    granted.push((
                        route(claim.target),
                        claim.route.key.clone(),
                        Default::default(),
                    ));
                    grant(route(claim.target), &pod, claim, backends)
                }
                Err(_) => {
                    let id = route(Target::any_port(claim.target.address));
                    Wanted { id, route: Route::REFUSAL, sets: Vec::new() }
                }
            });
        }
        let wanted = wanted.into_iter().unique_by(|wanted| wanted.id).collect_vec();
        let routes = claims.iter().map(|claim| claim.route.key.clone()).unique().collect();
        let services = claims.iter().map(|claim| claim.service.clone()).unique().collect();
        Some((
            HeldPod {
                pod,
                routes,
                services,
                granted,
                fingerprint: fingerprint(&wanted),
                unbound: None,
            },
            wanted,
        ))
    }

    fn index_pod(&mut self, edit: Edit, id: WorkloadId, held: &HeldPod) {
        held.routes.iter().for_each(|route| self.pods.by_route.edit(edit, route, &id));
        held.services.iter().for_each(|service| self.pods.by_service.edit(edit, service, &id));
    }
}

fn grant(id: RouteId, pod: &LocalPod, claim: &Claim<'_>, backends: &Backends) -> Wanted {
    let (set, service) = (Set::Service(backends.clone()), &backends.service);
    let limit = claim.route.flows_per_second.map(|flows_per_second| Limit {
        pace: hash(&[pod.uid.as_bytes(), claim.route.key.name().as_bytes()]),
        flows_per_second,
    });
    let access = Access {
        consumer_uid: pod.uid.clone(),
        service: Service::Member(hash(&[
            service.namespace().as_bytes(),
            service.name().as_bytes(),
            &backends.number.to_be_bytes(),
        ])),
        pick: Pick::Among { set: set.id(), for_each_datagram: false },
        pool: set.id(),
        valid_until: claim.route.valid_until,
        limit,
    };
    Wanted {
        id,
        route: Route { is_guarded: true, access: Some(access), hosts: Vec::new() },
        sets: vec![set],
    }
}
