//! Brings one attachment's routes in line with the plan.

use std::time::Instant;

use super::super::{Controller, Lane, Subject};
use super::Consumer;
use crate::Key;
use crate::dataplane::NotInstalled;
use crate::index::Edit;
use crate::route::WorkloadId;

impl Controller {
    /// For a policy that was queued at this version. Returns the same as `sync_consumer`.
    pub(super) fn update_consumer(
        &mut self,
        policy: &Key,
        key: &Key,
        version: u64,
        lane: Lane,
    ) -> bool {
        let held = self.policies.consumers.get(key);
        // Another of its policies has planned it since.
        let (is_current, old) =
            (held.is_some_and(|it| it.version >= version), held.map(|it| it.id));
        let went_in = !is_current && self.sync_consumer(key, lane);
        self.news.consumers.extend(is_current.then(|| key.clone()));
        let new = self.policies.consumers.get(key).map(|held| held.id);
        old.into_iter().chain(new).for_each(|id| drop(self.note_failure(policy, id, key)));
        went_in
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
            has_changed && routes.any(|it| self.ledger.state(&it.id, &self.inputs).is_ok());
        self.policies.consumers.extend(new.map(|new| (key.clone(), new)));
        went_in
    }

    /// Tries each of the policy's failed consumers again, and returns a failure that is left.
    pub(in super::super) fn retry_policy(&mut self, policy: &Key) -> Option<NotInstalled> {
        if self.policies.passes.get(policy).is_some_and(|pass| pass.is_under_way()) {
            return None;
        }
        let (mut failure, mut done, mut step) = (None, None, self.step());
        while let Some((id, key)) =
            self.policies.failures.first_after(policy, done.as_ref()).cloned()
        {
            if !step.take() {
                // A failure brings a retry of its own, after a pause.
                if failure.is_none() {
                    self.queue.push_retry(&Subject::Policy(policy.clone()));
                }
                break;
            }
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
            consumer.vias(slot).for_each(|via| self.policies.by_via.edit(edit, &via, key));
        }
    }
}
