//! Brings one policy's consumers in line with the plan.

use std::collections::BTreeSet;

use tracing::info;

use super::super::{Controller, Lane, Scope};
use super::{Consumer, Reconciled, Slot};
use crate::Key;
use crate::cell::{Policy, Ready};
use crate::dataplane::{NotInstalled, Via};
use crate::index::Edit;
use crate::plan::Reach;
use crate::route::WorkloadId;

impl Controller {
    /// Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn update_policy(&mut self, key: &Key, scope: &Scope, lane: Lane) -> bool {
        self.record_verdict(key, lane);
        let consumers = match scope {
            Scope::Consumers(consumers) => consumers.clone(),
            Scope::Everything => self.consumers_of(key),
        };
        let mut went_in = false;
        for consumer in &consumers {
            let held = self.policies.consumers.get(consumer).map(|held| held.id);
            went_in |= self.sync_consumer(consumer, lane);
            let new = self.policies.consumers.get(consumer).map(|held| held.id);
            held.into_iter().chain(new).for_each(|id| drop(self.note_failure(key, id, consumer)));
        }
        went_in
    }

    /// The consumers that this node holds, or should hold, anything of the policy's for.
    pub(in super::super) fn consumers_of(&self, key: &Key) -> BTreeSet<Key> {
        let planned = self.cell().policies().get(key).into_iter().flat_map(|it| self.concerned(it));
        planned.map(|it| &it.get().key).chain(self.policies.by_policy.get(key)).cloned().collect()
    }

    /// It looks beyond this node only if one of the policy's producers is here.
    fn concerned<'a>(&'a self, policy: &'a Policy) -> Vec<Ready<'a>> {
        let (cell, node) = (self.cell(), self.node());
        let serves_others = self.accepted(policy).filter(|service| {
            service.endpoint.crosses_nodes()
                && service.pool.belonging_on(node, cell.attachments()).next().is_some()
        });
        let Some(service) = serves_others else {
            return cell.consumers_on(policy, Some(node)).collect();
        };
        let concerns = |&consumer: &Ready<'a>| {
            service.route_on(node, consumer).is_some()
                || !self.has_started && self.former_producers(&service, consumer).next().is_some()
        };
        cell.consumers(policy).filter(concerns).collect()
    }

    /// Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn sync_consumer(&mut self, key: &Key, lane: Lane) -> bool {
        let (new, wanted) = self.plan_consumer(key).unzip();
        let old = self.policies.consumers.remove(key);
        if let Some((id, binding)) = self.policies.bound.get(key) {
            // It costs nothing unless binding had failed.
            let _ = self.ledger.dataplane.bind(*id, Some(binding.clone()));
        }
        let mut has_changed = old != new;
        if let Some(old) =
            old.as_ref().filter(|old| new.as_ref().is_none_or(|new| new.id != old.id))
        {
            self.ledger.write(old.id, &[], &self.inputs);
            self.hand_failure_to_its_policy(key, old);
            if self.policies.bound.get(key).is_none_or(|(id, _)| *id != old.id) {
                self.policies.names.remove(&old.id);
            }
        }
        if let Some((new, wanted)) = new.as_ref().zip(wanted) {
            has_changed |= self.ledger.write(new.id, &wanted, &self.inputs);
            self.hand_failure_to_its_policy(key, new);
            self.policies.names.insert(new.id, key.clone());
        }
        self.news.consumers.push(key.clone());
        if has_changed {
            old.iter().for_each(|old| self.index(Edit::Remove, key, old, lane));
            new.iter().for_each(|new| self.index(Edit::Add, key, new, lane));
        }
        let mut routes = new.iter().flat_map(|new| &new.slots).filter_map(|(_, slot)| slot.route());
        let went_in =
            has_changed && routes.any(|(_, id)| self.ledger.state(id, &self.inputs).is_ok());
        self.policies.consumers.extend(new.map(|new| (key.clone(), new)));
        went_in
    }

    /// Tries each of the policy's failed consumers again, and returns a failure that is left.
    pub(in super::super) fn retry_policy(&mut self, policy: &Key) -> Option<NotInstalled> {
        let (mut failure, mut done) = (None, None);
        while let Some((id, key)) =
            self.policies.failures.first_after(policy, done.as_ref()).cloned()
        {
            self.sync_consumer(&key, Lane::Bulk);
            if self.policies.consumers.get(&key).is_none_or(|held| held.id != id) {
                self.ledger.write(id, &[], &self.inputs);
            }
            failure = self.note_failure(policy, id, &key).or(failure);
            // The others would not fit either, and there may be thousands.
            if matches!(failure, Some(NotInstalled::TooManyRoutes | NotInstalled::MapFull(_))) {
                break;
            }
            done = Some((id, key));
        }
        failure
    }

    /// A consumer may be written for one policy's sake and fail for another's, which then retries.
    fn hand_failure_to_its_policy(&mut self, key: &Key, consumer: &Consumer) {
        let Some((policy, _)) = consumer.slots.first() else { return };
        let was_failing = self.policies.has_failures(policy);
        if self.note_failure(policy, consumer.id, key).is_some() && !was_failing {
            self.queue.push_retry(&super::Subject::Policy(policy.clone()));
        }
    }

    fn note_failure(
        &mut self,
        policy: &Key,
        id: WorkloadId,
        consumer: &Key,
    ) -> Option<NotInstalled> {
        let failure = self.ledger.failure(id);
        self.policies.failures.edit(Edit::when(failure.is_some()), policy, &(id, consumer.clone()));
        failure
    }

    fn index(&mut self, edit: Edit, key: &Key, consumer: &Consumer, lane: Lane) {
        for (policy, slot) in &consumer.slots {
            self.news.note_status(policy, lane);
            self.policies.by_policy.edit(edit, policy, key);
            let path = Slot::route(slot).map(|(route, _)| &route.path);
            let interfaces =
                path.into_iter().flat_map(|path| path.interfaces()).chain(&consumer.interface);
            let fabric = path.filter(|path| path.reach != Reach::Local).map(|_| Via::Fabric);
            for via in interfaces.cloned().map(Via::Interface).chain(fabric) {
                self.policies.by_via.edit(edit, &via, &(policy.clone(), key.clone()));
            }
        }
    }

    fn record_verdict(&mut self, key: &Key, lane: Lane) {
        let old = self.policies.reconciled.remove(key);
        let Some(policy) = self.cell().policies().get(key) else {
            return self.note_presence(key, old.is_some(), false);
        };
        let verdict = self.inputs.tracker.decide(policy).0;
        let new = Reconciled { uid: policy.uid.clone(), generation: policy.generation, verdict };
        // A new policy that is accepted is not news, and a cell has thousands.
        if old
            .as_ref()
            .map_or(!new.verdict.is_accepted(), |old| old.verdict.reason != new.verdict.reason)
        {
            info!(policy = %key, reason = %new.verdict.reason, detail = new.verdict.message, "verdict");
        }
        if old.as_ref() != Some(&new) {
            self.news.note_status(key, lane);
        }
        self.note_presence(key, old.is_some(), true);
        self.policies.reconciled.insert(key.clone(), new);
    }
}
