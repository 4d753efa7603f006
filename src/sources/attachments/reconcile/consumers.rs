//! Brings one attachment's routes in line with the plan.

use super::Consumer;
use crate::dataplane::NotInstalled;
use crate::engine::{Context, Lane};
use crate::model::index::Edit;
use crate::model::{Key, WorkloadId};
use crate::sources::attachments::{AttachmentSource, ID, policy_subject};

impl AttachmentSource {
    /// For a policy that was queued at this version. Returns the same as `sync_consumer`.
    pub fn update_consumer(
        &mut self,
        policy: &Key,
        key: &Key,
        version: u64,
        lane: Lane,
        cx: &mut Context,
    ) -> bool {
        let held = self.held.consumers.get(key);
        // Another of its policies has planned it since.
        let (is_current, old) =
            (held.is_some_and(|held| held.version >= version), held.map(|held| held.id));
        let went_in = !is_current && self.sync_consumer(key, lane, cx);
        cx.changes.consumers.extend(is_current.then(|| key.clone()));
        let new = self.held.consumers.get(key).map(|held| held.id);
        old.into_iter().chain(new).for_each(|id| drop(self.note_failure(policy, id, key, cx)));
        went_in
    }

    /// Returns whether a new or changed route went into the kernel.
    pub fn sync_consumer(&mut self, key: &Key, lane: Lane, cx: &mut Context) -> bool {
        // However far behind the checks are, no tuple in dispute gets a route.
        if self.tracker.is_behind() {
            let requeues = self.tracker.check_consumer(key);
            self.requeue_policies(requeues, |_| Lane::Bulk, cx);
        }
        let (new, wanted) = self.plan_consumer(key, cx).unzip();
        let old = self.held.consumers.remove(key);
        if let Some((id, binding)) = self.held.bound.get(key) {
            // It costs nothing unless binding had failed.
            let _ = cx.ledger.dataplane.bind(*id, Some(binding.clone()));
        }
        let mut has_changed = old != new;
        if let Some(old) =
            old.as_ref().filter(|old| new.as_ref().is_none_or(|new| new.id != old.id))
        {
            cx.ledger.write(old.id, &[], self);
            self.hand_failure_to_its_policy(key, old, cx);
            if self.held.bound.get(key).is_none_or(|(id, _)| *id != old.id) {
                self.held.names.remove(&old.id);
            }
        }
        if let Some((new, wanted)) = new.as_ref().zip(wanted) {
            has_changed |= cx.ledger.write(new.id, &wanted, self);
            self.hand_failure_to_its_policy(key, new, cx);
            self.held.names.insert(new.id, key.clone());
        }
        if let Some(&(id, _)) = self.held.bound.get(key) {
            // If it fails, only the addresses of pods' routes stay closed to it.
            let _ = cx.ledger.vouch(id, true);
        }
        cx.changes.consumers.push(key.clone());
        if has_changed {
            old.iter().for_each(|old| self.index(Edit::Remove, key, old, lane, cx));
            new.iter().for_each(|new| self.index(Edit::Add, key, new, lane, cx));
        }
        let mut routes = new.iter().flat_map(|new| &new.slots).filter_map(|(_, slot)| slot.route());
        let went_in = has_changed && routes.any(|route| cx.is_written(&route.id));
        self.held.consumers.extend(new.map(|new| (key.clone(), new)));
        went_in
    }

    /// Tries each of the policy's failed consumers again, and returns a failure that is left.
    pub fn retry_policy(&mut self, policy: &Key, cx: &mut Context) -> Option<NotInstalled> {
        if self.held.passes.get(policy).is_some_and(|pass| pass.is_under_way()) {
            return None;
        }
        let (mut failure, mut done, mut step) = (None, None, cx.step());
        while let Some((id, key)) = self.held.failures.first_after(policy, done.as_ref()).cloned() {
            if !step.take() {
                // A failure brings a retry of its own, after a pause.
                if failure.is_none() {
                    cx.queue.push_retry(&policy_subject(policy.clone()));
                }
                break;
            }
            self.sync_consumer(&key, Lane::Bulk, cx);
            if self.held.consumers.get(&key).is_none_or(|held| held.id != id) {
                cx.ledger.write(id, &[], self);
            }
            failure = self.note_failure(policy, id, &key, cx).or(failure);
            // The others would not fit either, and there may be thousands.
            if matches!(failure, Some(NotInstalled::TooManyRoutes | NotInstalled::MapFull(_))) {
                break;
            }
            done = Some((id, key));
        }
        failure
    }

    /// A consumer may be written for one policy's sake and fail for another's, which then retries.
    fn hand_failure_to_its_policy(&mut self, key: &Key, consumer: &Consumer, cx: &mut Context) {
        let Some((policy, _)) = consumer.slots.first() else { return };
        let was_failing = self.held.has_failures(policy);
        if self.note_failure(policy, consumer.id, key, cx).is_some() && !was_failing {
            cx.queue.push_retry(&policy_subject(policy.clone()));
        }
    }

    fn note_failure(
        &mut self,
        policy: &Key,
        id: WorkloadId,
        consumer: &Key,
        cx: &Context,
    ) -> Option<NotInstalled> {
        let failure = cx.ledger.failure(id);
        self.held.failures.edit(Edit::when(failure.is_some()), policy, &(id, consumer.clone()));
        failure
    }

    fn index(&mut self, edit: Edit, key: &Key, consumer: &Consumer, lane: Lane, cx: &mut Context) {
        for (policy, slot) in &consumer.slots {
            cx.changes.note_status(ID, policy, lane);
            self.held.by_policy.edit(edit, policy, key);
            consumer.vias(slot).for_each(|via| self.held.by_via.edit(edit, &via, key));
        }
    }
}
