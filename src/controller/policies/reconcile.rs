//! Brings one policy's consumers in line with the plan.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Instant;

use tracing::info;

use super::super::{Controller, Item, Lane, Scope, Subject};
use super::{Consumer, Reconciled, Slot};
use crate::Key;
use crate::dataplane::{NotInstalled, Via};
use crate::index::Edit;
use crate::plan::Reach;
use crate::route::WorkloadId;
use crate::step::Step;

impl Controller {
    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn update_policy(
        &mut self,
        key: &Key,
        item: Item,
        step: &mut Step,
    ) -> bool {
        let Item { scope, lane, version, mut stopped_at, .. } = item;
        let mut consumers = match scope {
            Scope::Consumers(consumers) => consumers,
            Scope::Everything => self.candidates_of(key),
        };
        let mut went_in = false;
        while let Some(consumer) = self.next_concerned(key, &mut consumers, &mut stopped_at, step) {
            let held = self.policies.consumers.get(&consumer);
            // Another of its policies has planned it since this one was queued.
            let (is_current, old) =
                (held.is_some_and(|it| it.version >= version), held.map(|it| it.id));
            went_in |= !is_current && self.sync_consumer(&consumer, lane);
            self.news.consumers.extend(is_current.then(|| consumer.clone()));
            let new = self.policies.consumers.get(&consumer).map(|held| held.id);
            old.into_iter().chain(new).for_each(|id| drop(self.note_failure(key, id, &consumer)));
        }

        // The verdict says that this version has been applied, so it comes last.
        if !consumers.is_empty() {
            let mut rest = Item::new(Scope::Consumers(consumers), lane, version);
            rest.stopped_at = stopped_at;
            self.queue.resume(&Subject::Policy(key.clone()), rest);
        } else if !self.inputs.tracker.is_undecided(key) {
            self.record_verdict(key, lane);
        }
        went_in
    }

    /// The consumers that this node holds, or should hold, anything of the policy's for, and some
    /// other attachments. It looks beyond this node only if one of the policy's producers is here.
    pub(in super::super) fn candidates_of(&self, key: &Key) -> BTreeSet<Key> {
        let (cell, node) = (self.cell(), self.node());
        let planned = cell.policies().get(key).into_iter().flat_map(|policy| {
            let serves_others = self.accepted(policy).is_some_and(|service| {
                service.endpoint.crosses_nodes()
                    && service.pool.belonging_on(node, cell.attachments()).next().is_some()
            });
            cell.candidates(policy, (!serves_others).then_some(node))
        });
        planned.chain(self.policies.by_policy.get(key)).cloned().collect()
    }

    /// Takes candidates in turn, until one concerns the policy on this node or the step ends.
    pub(in super::super) fn next_concerned(
        &self,
        key: &Key,
        candidates: &mut BTreeSet<Key>,
        last: &mut Option<Key>,
        step: &mut Step,
    ) -> Option<Key> {
        let (cell, node) = (self.cell(), self.node());
        let policy = cell.policies().get(key);
        let service = policy.and_then(|policy| self.accepted(policy));
        let is_served = |consumer| {
            service.as_ref().is_some_and(|it| {
                it.is_served_from(node, consumer)
                    || !self.has_started && self.former_producers(it, consumer).next().is_some()
            })
        };
        let is_due = |consumer| {
            policy.is_some_and(|it| cell.selects(it, consumer))
                && (consumer.node == node || is_served(consumer))
        };
        while !candidates.is_empty() && step.take() {
            let mut later =
                candidates.range((last.as_ref().map_or(Unbounded, Excluded), Unbounded));
            let next = last.insert(later.next().or(candidates.first())?.clone());
            candidates.remove(next);
            if self.policies.slot(key, next).is_some()
                || cell.attachments().ready(next).is_some_and(is_due)
            {
                return Some(next.clone());
            }
        }
        None
    }

    /// Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn sync_consumer(&mut self, key: &Key, lane: Lane) -> bool {
        // However far behind the checks are, no tuple in dispute gets a route.
        if self.inputs.tracker.is_behind() {
            let requeues = self.inputs.tracker.check_consumer(key);
            self.requeue_policies(requeues, |_| Lane::Bulk, Instant::now());
        }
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
            self.queue.push_retry(&Subject::Policy(policy.clone()));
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
