//! Takes a policy through its consumers a step at a time, and then records its verdict.

use tracing::info;

use super::super::{Controller, Item, Lane, Scope, Subject};
use super::Reconciled;
use crate::Key;
use crate::api::Name;
use crate::step::Step;

/// A reconcile that is under way. Later events add to it but never restart it, so it always ends.
pub struct Pass {
    /// The policy's UID and generation when it began.
    of: Option<(Name, i64)>,
    /// The next is last.
    candidates: Vec<Key>,
    /// The queue's, for the latest event that it covers.
    version: u64,
    /// An event since then has called for everything.
    must_repeat: bool,
}

impl Pass {
    pub fn is_under_way(&self) -> bool {
        !self.candidates.is_empty()
    }
}

impl Controller {
    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    pub(in super::super) fn update_policy(
        &mut self,
        key: &Key,
        item: Item,
        step: &mut Step,
    ) -> bool {
        let (Item { scope, lane, version, .. }, subject) = (item, Subject::Policy(key.clone()));
        let identity = self.cell().policies().get(key).map(|it| (it.uid.clone(), it.generation));
        let begun = self.policies.passes.remove(key);
        let was_begun = begun.is_some();
        let new =
            || Pass { of: identity.clone(), candidates: Vec::new(), version, must_repeat: false };
        let mut pass = begun.filter(Pass::is_under_way).unwrap_or_else(new);
        pass.version = pass.version.max(version);
        match scope {
            Scope::Consumers(consumers) => pass.candidates.extend(consumers.into_iter().rev()),
            Scope::Everything if pass.is_under_way() => pass.must_repeat = true,
            Scope::Everything => pass.candidates = self.candidates_of(key),
        }

        let mut went_in = false;
        while let Some(consumer) = self.next_concerned(key, &mut pass.candidates, step) {
            went_in |= self.update_consumer(key, &consumer, pass.version, lane);
        }

        let is_waiting = identity.is_some() && self.inputs.tracker.is_undecided(key);
        if pass.is_under_way() {
            self.queue.resume(&subject, Item::new(Scope::VERDICT, lane, 0));
        } else if pass.must_repeat {
            self.queue.resume(&subject, Item::new(Scope::Everything, lane, pass.version));
        }
        // The verdict says that this version has been applied, so it comes last.
        if !pass.is_under_way() && pass.of == identity && !is_waiting {
            self.record_verdict(key, was_begun, lane);
        } else {
            self.note_presence(key, true, true);
            self.policies.passes.insert(key.clone(), pass);
        }
        went_in
    }

    /// The consumers that this node holds, or should hold, anything of the policy's for, and some
    /// other attachments; some twice. It looks beyond this node only if one of the producers is here.
    pub(in super::super) fn candidates_of(&self, key: &Key) -> Vec<Key> {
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

    /// Takes candidates from the end, until one concerns the policy on this node or the step ends.
    pub(in super::super) fn next_concerned(
        &self,
        key: &Key,
        candidates: &mut Vec<Key>,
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
        std::iter::from_fn(|| candidates.pop_if(|_| step.take())).find(|candidate| {
            self.policies.slot(key, candidate).is_some()
                || cell.attachments().ready(candidate).is_some_and(is_due)
        })
    }

    fn record_verdict(&mut self, key: &Key, was_begun: bool, lane: Lane) {
        let old = self.policies.reconciled.remove(key);
        let Some(policy) = self.cell().policies().get(key) else {
            return self.note_presence(key, old.is_some() || was_begun, false);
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
