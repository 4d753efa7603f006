//! Compares a policy with a fresh plan and with the kernel, a step at a time.

use itertools::Itertools;

use super::Slot;
use crate::engine::{Audited, Context, Lane};
use crate::model::Key;
use crate::sources::attachments::requeue::Suspects;
use crate::sources::attachments::{AttachmentSource, policy_subject};

/// What is left of one policy's audit.
pub struct Audit {
    policy: Key,
    claims: Suspects,
    consumers: Vec<Key>,
}

impl AttachmentSource {
    pub fn audit_policy(&mut self, key: &Key, cx: &mut Context) -> Audited {
        let begun = self.audit.take().filter(|audit| audit.policy == *key);
        let mut audit = begun.unwrap_or_else(|| Audit {
            policy: key.clone(),
            claims: Suspects::of_policy(key),
            consumers: self.candidates_of(key).into_iter().sorted().dedup().collect(),
        });
        let mut step = cx.step();
        let misjudged = self.tracker.audit(&mut audit.claims, &mut step);
        let mut differences = misjudged.len();
        self.requeue_policies(misjudged, |_| Lane::Bulk, cx);

        // What is queued is expected to be behind.
        if differences > 0 || cx.queue.contains(&policy_subject(key.clone())) {
            audit.consumers.clear();
        } else {
            differences = self.is_verdict_behind(key).into();
            while let Some(consumer) = self.next_concerned(key, &mut audit.consumers, &mut step, cx)
            {
                differences += self.differences_in_consumer(key, &consumer, cx);
            }
        }
        let is_done = audit.claims.is_done() && audit.consumers.is_empty();
        self.audit = (!is_done).then_some(audit);
        Audited { differences, is_done }
    }

    fn is_verdict_behind(&self, key: &Key) -> bool {
        let verdict = self.store().policies().get(key).map(|policy| self.tracker.decide(policy).0);
        verdict.as_ref() != self.held.reconciled.get(key).map(|held| &held.verdict)
            && !self.tracker.is_undecided(key)
    }

    fn differences_in_consumer(&mut self, key: &Key, consumer: &Key, cx: &mut Context) -> usize {
        let mut slots =
            self.plan_consumer(consumer, cx).into_iter().flat_map(|(plan, _)| plan.slots);
        let planned = slots.find(|(policy, _)| policy == key).map(|(_, slot)| slot);
        let [planned, held] = [planned.as_ref(), self.held.slot(key, consumer)]
            .map(|slot| slot.filter(|&slot| *slot != Slot::Former));
        let mut differences = usize::from(planned != held);
        if let Some(id) = self.held.consumers.get(consumer).map(|held| held.id) {
            differences += cx.ledger.verify(id);
            // No event says that a former producer has gone for good, and its route does no harm meanwhile.
            if differences == 0 && cx.ledger.routes_of(id).any(|route| route.inbound.is_some()) {
                self.sync_consumer(consumer, Lane::Bulk, cx);
            }
        }
        differences
    }
}
