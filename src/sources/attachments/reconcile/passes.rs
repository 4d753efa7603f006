//! Takes a policy through its consumers a step at a time, and then records its verdict.

use tracing::info;

use super::Reconciled;
use crate::engine::{Context, Item, Lane, Scope};
use crate::model::step::Step;
use crate::model::{Key, Name};
use crate::sources::attachments::{AttachmentSource, ID, policy_subject};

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

impl AttachmentSource {
    /// Takes one step, and queues the rest. Returns whether a new or changed route went into the kernel.
    pub fn update_policy(
        &mut self,
        key: &Key,
        item: Item,
        step: &mut Step,
        cx: &mut Context,
    ) -> bool {
        let (Item { scope, lane, version, .. }, subject) = (item, policy_subject(key.clone()));
        let identity =
            self.store().policies().get(key).map(|policy| (policy.uid.clone(), policy.generation));
        let begun = self.held.passes.remove(key);
        let was_begun = begun.is_some();
        let new =
            || Pass { of: identity.clone(), candidates: Vec::new(), version, must_repeat: false };
        let mut pass = begun.filter(Pass::is_under_way).unwrap_or_else(new);
        pass.version = pass.version.max(version);
        if scope == Scope::Everything {
            self.sync_entrances(key, cx);
        }
        match scope {
            Scope::Consumers(consumers) => pass.candidates.extend(consumers.into_iter().rev()),
            Scope::Everything if pass.is_under_way() => pass.must_repeat = true,
            Scope::Everything => pass.candidates = self.candidates_of(key),
        }

        let mut went_in = false;
        while let Some(consumer) = self.next_concerned(key, &mut pass.candidates, step, cx) {
            went_in |= self.update_consumer(key, &consumer, pass.version, lane, cx);
        }

        let is_waiting = identity.is_some() && self.tracker.is_undecided(key);
        if pass.is_under_way() {
            cx.queue.resume(&subject, Item::new(Scope::VERDICT, lane, 0));
        } else if pass.must_repeat {
            cx.queue.resume(&subject, Item::new(Scope::Everything, lane, pass.version));
        }
        // The verdict says that this version has been applied, so it comes last.
        if !pass.is_under_way() && pass.of == identity && !is_waiting {
            self.record_verdict(key, was_begun, lane, cx);
        } else {
            cx.note_presence(ID, key, true, true);
            self.held.passes.insert(key.clone(), pass);
        }
        went_in
    }

    /// The consumers that this node holds, or should hold, anything of the policy's for, and some
    /// other attachments; some twice. It looks beyond this node only if one of the producers is here.
    pub fn candidates_of(&self, key: &Key) -> Vec<Key> {
        let (store, node) = (self.store(), &*self.node);
        let planned = store.policies().get(key).into_iter().flat_map(|policy| {
            let serves_others = self.accepted(policy).is_some_and(|service| {
                service.endpoint.crosses_nodes()
                    && service.pool.belonging_on(node, store.attachments()).next().is_some()
            });
            store.candidates(policy, (!serves_others).then_some(node))
        });
        planned.chain(self.held.by_policy.get(key)).cloned().collect()
    }

    /// Takes candidates from the end, until one concerns the policy on this node or the step ends.
    pub fn next_concerned(
        &self,
        key: &Key,
        candidates: &mut Vec<Key>,
        step: &mut Step,
        cx: &Context,
    ) -> Option<Key> {
        let (store, node) = (self.store(), &*self.node);
        let policy = store.policies().get(key);
        let service = policy.and_then(|policy| self.accepted(policy));
        let is_served = |consumer| {
            service.as_ref().is_some_and(|service| {
                service.is_served_from(node, consumer)
                    || !cx.has_started
                        && self.former_producers(service, consumer, cx).next().is_some()
            })
        };
        let is_due = |consumer| {
            policy.is_some_and(|policy| store.selects(policy, consumer))
                && (consumer.node == node || is_served(consumer))
        };
        std::iter::from_fn(|| candidates.pop_if(|_| step.take())).find(|candidate| {
            self.held.slot(key, candidate).is_some()
                || store.attachments().ready(candidate).is_some_and(is_due)
        })
    }

    fn record_verdict(&mut self, key: &Key, was_begun: bool, lane: Lane, cx: &mut Context) {
        self.sync_entrances(key, cx);
        let old = self.held.reconciled.remove(key);
        let Some(policy) = self.store().policies().get(key) else {
            return cx.note_presence(ID, key, old.is_some() || was_begun, false);
        };
        let verdict = self.tracker.decide(policy).0;
        let new = Reconciled { uid: policy.uid.clone(), generation: policy.generation, verdict };
        // A new policy that is accepted is not news, and a cell has thousands.
        if old
            .as_ref()
            .map_or(!new.verdict.is_accepted(), |old| old.verdict.reason != new.verdict.reason)
        {
            info!(policy = %key, reason = %new.verdict.reason, detail = new.verdict.message, "verdict");
        }
        if old.as_ref() != Some(&new) {
            cx.changes.note_status(ID, key, lane);
        }
        cx.note_presence(ID, key, old.is_some(), true);
        self.held.reconciled.insert(key.clone(), new);
    }
}
