//! Brings one policy's routes on this node in line with the plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use tracing::info;

use super::kernel_routes::{KernelRoutes, OwnsInterface};
use super::queue::Scope;
use super::{Controller, Reconciled, Slot, ready_on};
use crate::Key;
use crate::cell::{Policy, Ready};
use crate::dataplane::{NotInstalled, RouteId, Via};
use crate::index::Edit;
use crate::plan::{Peer, Route, Service, Verdict};

/// A reconcile that should be tried again.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Failed(NotInstalled);

impl Controller {
    /// Reconciles a policy that was handed out, or retries one that failed.
    pub fn reconcile(&mut self, policy: &Key) -> Result<(), Failed> {
        let started = Instant::now();
        let item = self.queue.take(policy);
        let installed_any = item.as_ref().is_some_and(|item| self.update(policy, &item.scope));
        self.with_kernel(|kernel, owns| kernel.retry(policy, owns));
        let failure = self.kernel.failure(policy);
        self.metrics.reconciled(
            item.map(|item| item.since),
            started,
            installed_any,
            failure.is_none(),
        );
        failure.map_or(Ok(()), |failure| Err(Failed(failure)))
    }

    /// Reconciles a whole policy without the queue. Returns whether that succeeded.
    pub(super) fn reconcile_now(&mut self, policy: &Key) -> bool {
        let started = Instant::now();
        self.update(policy, &Scope::Everything);
        let succeeded = self.kernel.failure(policy).is_none();
        self.metrics.reconciled(None, started, false, succeeded);
        succeeded
    }

    /// A policy in conflict loses its routes at once, rather than when its turn in the queue comes.
    pub(super) fn withdraw_conflicting(&mut self, policies: Vec<Key>) {
        for policy in policies {
            if self.tracker.is_in_conflict(&policy) {
                self.update(&policy, &Scope::Everything);
            }
        }
    }

    /// The verdict, and this node's slot for each consumer in the scope that has one.
    pub(super) fn plan(&self, policy: &Policy, scope: &Scope) -> (Verdict, BTreeMap<Key, Slot>) {
        let cell = self.cell();
        let (verdict, service) = self.tracker.decide(policy);
        let slot = |consumer: Ready<'_>| {
            Some((consumer.key.clone(), self.slot(service.as_ref()?, consumer)?))
        };
        let slots = match scope {
            Scope::Everything => cell.consumers(policy).filter_map(slot).collect(),
            Scope::Consumers(keys) => {
                let ready = keys.iter().filter_map(|key| cell.attachments().ready(key));
                ready.filter(|&consumer| cell.selects(policy, consumer)).filter_map(slot).collect()
            }
        };
        (verdict, slots)
    }

    fn slot(&self, service: &Service<'_>, consumer: Ready<'_>) -> Option<Slot> {
        service.route_on(&self.node, consumer).map(|route| route.map(Arc::new))
    }

    /// Returns whether a new or changed route went into the kernel.
    fn update(&mut self, key: &Key, scope: &Scope) -> bool {
        let mut slots = BTreeMap::new();
        if let Some(policy) = self.cell().policies().get(key) {
            let (uid, generation) = (policy.uid.clone(), policy.generation);
            let verdict;
            (verdict, slots) = self.plan(policy, scope);
            self.record_verdict(
                key,
                Reconciled { uid, generation, verdict, consumers: BTreeMap::new() },
            );
        }
        let consumers: BTreeSet<Key> = match scope {
            Scope::Consumers(consumers) => consumers.clone(),
            Scope::Everything => {
                let held =
                    self.policies.get(key).into_iter().flat_map(|held| held.consumers.keys());
                held.chain(slots.keys()).cloned().collect()
            }
        };
        let mut installed_any = false;
        for consumer in consumers {
            installed_any |= self.set_slot(key, &consumer, slots.remove(&consumer));
        }
        if self.cell().policies().get(key).is_none() && *scope == Scope::Everything {
            self.policies.remove(key);
        }
        installed_any
    }

    fn record_verdict(&mut self, key: &Key, mut new: Reconciled) {
        let old = self.policies.remove(key);
        let was = |check: &dyn Fn(&Reconciled) -> bool| old.as_ref().is_some_and(check);
        if !was(&|old| {
            (&old.uid, old.generation, &old.verdict) == (&new.uid, new.generation, &new.verdict)
        }) {
            self.changed.insert(key.clone());
        }
        // A new policy that is accepted is not news, and a cell has thousands.
        let is_news = if old.is_some() {
            !was(&|old| old.verdict.reason == new.verdict.reason)
        } else {
            !new.verdict.is_accepted()
        };
        if is_news {
            info!(policy = %key, reason = %new.verdict.reason, detail = new.verdict.message, "verdict");
        }
        new.consumers = old.map(|old| old.consumers).unwrap_or_default();
        self.policies.insert(key.clone(), new);
    }

    /// The new route goes in before the old one goes out, so a change loses no packet.
    fn set_slot(&mut self, policy: &Key, consumer: &Key, new: Option<Slot>) -> bool {
        let Some(held) = self.policies.get_mut(policy) else { return false };
        let old = match new.clone() {
            Some(new) => held.consumers.insert(consumer.clone(), new),
            None => held.consumers.remove(consumer),
        };
        let (old, new) = (old.and_then(Result::ok), new.and_then(Result::ok));
        let is_changed = old != new;
        if is_changed {
            self.changed.insert(policy.clone());
            old.iter().for_each(|old| self.index_route(Edit::Remove, policy, old));
            new.iter().for_each(|new| self.index_route(Edit::Add, policy, new));
        }

        let mut went_in = false;
        if let Some(new) = &new {
            let was_in = !is_changed && self.kernel.state(policy, new).is_ok();
            self.with_kernel(|kernel, owns| kernel.claim(policy, new.clone(), owns));
            went_in = !was_in && self.kernel.state(policy, new).is_ok();
        }
        let new_id = new.map(|new| RouteId::of(&new.path));
        if let Some(old_id) =
            old.map(|old| RouteId::of(&old.path)).filter(|old_id| Some(old_id) != new_id.as_ref())
        {
            self.hand_over(policy, &old_id);
            self.with_kernel(|kernel, owns| kernel.release(policy, &old_id, owns));
        }
        went_in
    }

    /// If a queued policy is about to claim the route that `leaving` lets go of, it claims it now.
    fn hand_over(&mut self, leaving: &Key, id: &RouteId) {
        let Some(consumer) = self.cell().attachments().ready(&id.consumer) else { return };
        let mut queued = self.cell().policies_selecting(consumer).into_iter();
        let heir = queued.find_map(|policy| {
            let is_candidate = policy.key != *leaving && self.queue.contains(&policy.key);
            let service = is_candidate.then(|| self.tracker.decide(policy).1)??;
            (service.target() == id.target).then(|| policy.key.clone())
        });
        // One that holds another route for the consumer would have to hand that over in turn.
        let holds_route = |heir: &Key| {
            self.policies
                .get(heir)
                .is_some_and(|held| matches!(held.consumers.get(&id.consumer), Some(Ok(_))))
        };
        if let Some(heir) = heir.filter(|heir| !holds_route(heir)) {
            self.update(&heir, &Scope::Consumers([id.consumer.clone()].into()));
        }
    }

    fn index_route(&mut self, edit: Edit, policy: &Key, Route { path, .. }: &Route) {
        let interfaces = path.interfaces().cloned().map(Via::Interface);
        for via in interfaces.chain(path.sids().map(|_| Via::Fabric)) {
            self.by_via.edit(edit, &via, &(policy.clone(), path.consumer.key.clone()));
        }
    }

    fn with_kernel(&mut self, act: impl FnOnce(&mut KernelRoutes, OwnsInterface<'_>)) {
        let ready_on = |interface: &_| ready_on(self.tracker.cell(), &self.by_interface, interface);
        let owns =
            |peer: &Peer| peer.interface.as_ref().is_none_or(|it| ready_on(it).eq([&peer.key]));
        act(&mut self.kernel, &owns);
    }
}
