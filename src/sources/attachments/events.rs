//! What each event requeues, and in which lane.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::requeue::{Cause, Mode, Requeue, behind_bgp_object};
use super::sets::Set;
use super::store::{Selection, Update};
use super::{AttachmentSource, BACKLOG, ID, Probed, policy_subject};
use crate::dataplane::Via;
use crate::engine::{Context, Item, Lane, Scope};
use crate::model::clock::{MAX_SKEW, Shift};
use crate::model::{Key, SetId};

/// An interface with more routes than this is a producer's, and its changes go to the bulk lane.
const URGENT_FAN_OUT: usize = 8;

/// A producer on this node may have thousands of policies. Its sets move the traffic, so they are written
/// before those are even queued.
#[derive(Default)]
pub struct FanOut {
    sets: Vec<SetId>,
    requeues: Vec<Requeue>,
}

impl AttachmentSource {
    pub(super) fn follow(&mut self, update: Update, cx: &mut Context) {
        let touched: Vec<Key> = match &update {
            Update::Attachment(key, _) => vec![key.clone()],
            _ => behind_bgp_object(self.store(), &update).into_iter().cloned().collect(),
        };
        let moving = touched.first().filter(|_| matches!(update, Update::Attachment(..)));
        let (mut selections, before) =
            (self.selections_of(&touched), moving.and_then(|key| self.placement(key)));

        let mut requeues = self.tracker.apply(update);
        let after = moving.and_then(|key| self.placement(key));
        let is_local = before.is_some() || after.is_some();
        if let Some(key) = moving {
            cx.changes.consumers.push(key.clone());
            if before != after {
                self.move_attachment(key, before, after, cx);
            }
        }
        selections.append(&mut self.selections_of(&touched));

        selections.into_iter().for_each(|selection| self.requeue_sets_of(selection, is_local, cx));
        self.to_rebind.extend(touched);

        // A producer's fan-out must not hold up a new consumer. Only `exact` tells them apart.
        let is_exact = self.tracker.mode() == Mode::Exact;
        if is_exact && is_local {
            self.fan_out
                .requeues
                .extend(requeues.extract_if(.., |requeue| requeue.consumer.is_none()));
        }
        let lane = |requeue: &Requeue| match requeue.cause {
            Cause::Attachment if is_local && (requeue.consumer.is_some() || !is_exact) => {
                Lane::Urgent
            }
            Cause::Policy if is_exact => Lane::Urgent,
            _ => Lane::Bulk,
        };
        self.requeue_policies(requeues, lane, cx);
    }

    /// Ends a batch of updates. A policy in conflict loses its routes at once, rather than when its
    /// turn in the queue comes.
    pub(super) fn settle_policies(&mut self, cx: &mut Context) {
        let requeues = self.tracker.check_fresh(&mut cx.step());
        self.requeue_policies(requeues, |_| Lane::Bulk, cx);
        if self.tracker.is_behind() && !cx.queue.contains(&BACKLOG) {
            cx.queue.resume(&BACKLOG, Item::new(Scope::VERDICT, Lane::Urgent, 0));
        }
        self.rebind_attachments(cx);

        let mut step = cx.step();
        for policy in std::mem::take(&mut self.contested) {
            if self.tracker.is_in_conflict(&policy) && step.take() {
                let item = Item::new(Scope::Everything, Lane::Urgent, cx.queue.version);
                self.update_policy(&policy, item, &mut step, cx);
            }
        }

        let FanOut { sets, requeues } = std::mem::take(&mut self.fan_out);
        for set in sets.into_iter().take_while(|_| !requeues.is_empty() && step.take()) {
            cx.ledger.refresh(set, self);
        }
        self.requeue_policies(requeues, |_| Lane::Bulk, cx);
    }

    pub(super) fn check_backlog(&mut self, cx: &mut Context) {
        let (requeues, decided) = self.tracker.check_backlog(&mut cx.step());
        self.requeue_policies(requeues, |_| Lane::Bulk, cx);
        for policy in decided {
            cx.queue.resume(&policy_subject(policy), Item::new(Scope::VERDICT, Lane::Urgent, 0));
        }
    }

    pub(super) fn cross_deadlines(&mut self, requeues: Vec<Requeue>, cx: &mut Context) {
        if requeues.is_empty() {
            return;
        }
        let (now, settles_at) = (cx.now, &mut self.settles_at);
        settles_at.retain(|_, settled| *settled > now);
        settles_at
            .extend(requeues.iter().map(|requeue| (requeue.policy.clone(), now.plus(MAX_SKEW))));
        self.requeue_policies(requeues, |_| Lane::Bulk, cx);
        self.settle_policies(cx);
    }

    /// Lets reports age up to this time, and no further.
    pub fn set_health_horizon(&mut self, horizon: Timestamp, cx: &mut Context) {
        let requeues = self.tracker.set_health_horizon(horizon);
        if cx.has_started {
            self.cross_deadlines(requeues, cx);
        }
    }

    /// This node's own findings steer its consumers, whether or not a report of them gets through.
    pub fn set_probed(&mut self, probed: Probed, cx: &mut Context) {
        let (old, new) = (std::mem::replace(&mut self.probed, probed), &self.probed);
        let changed = old.keys().chain(new.keys()).filter(|&key| old.get(key) != new.get(key));
        for endpoint in changed.cloned().collect::<BTreeSet<_>>() {
            cx.requeue_set(SetId::of(&Set::Spread(endpoint)));
        }
    }

    pub(super) fn requeue_policies(
        &mut self,
        requeues: Vec<Requeue>,
        lane: impl Fn(&Requeue) -> Lane,
        cx: &mut Context,
    ) {
        for requeue in requeues {
            let lane = lane(&requeue);
            let Requeue { policy, consumer, cause } = requeue;
            // The health of a Spread endpoint's producers reaches here only through its policies.
            let endpoint = self
                .store()
                .policies()
                .get(&policy)
                .and_then(|policy| self.store().endpoint(&policy.endpoint));
            if let Some(endpoint) =
                endpoint.filter(|endpoint| consumer.is_none() && endpoint.is_spread())
            {
                cx.requeue_set(SetId::of(&Set::Spread(endpoint.key.clone())));
            }
            self.contested.extend((cause == Cause::Conflict).then(|| policy.clone()));
            cx.requeue(policy_subject(policy), Scope::of(consumer), lane, cause);
        }
    }

    pub(super) fn requeue_policies_through(&mut self, changed: &[Via], cx: &mut Context) {
        let slots = changed.iter().flat_map(|via| self.held.through(via));
        let requeue = |(policy, consumer): (&Key, &Key)| Requeue {
            policy: policy.clone(),
            consumer: Some(consumer.clone()),
            cause: Cause::Interface,
        };
        let requeues: Vec<_> = slots.map(requeue).collect();
        // A consumer's interface has a route or two. A producer's has one for every consumer.
        let lane = if requeues.len() <= URGENT_FAN_OUT { Lane::Urgent } else { Lane::Bulk };
        self.requeue_policies(requeues, |_| lane, cx);
    }

    /// For when they may have begun or ceased to count as installed, with nothing to write.
    pub(super) fn review_policies_through(&self, via: &Via, cx: &mut Context) {
        // That may be a route of every consumer in the cell, and there are far fewer policies.
        if *via == Via::Fabric {
            cx.changes.every_consumer = true;
            let policies = self.held.by_policy.keys();
            return policies.for_each(|policy| cx.changes.note_status(ID, policy, Lane::Bulk));
        }
        for (policy, consumer) in self.held.through(via) {
            cx.changes.note_status(ID, policy, Lane::Bulk);
            cx.changes.consumers.push(consumer.clone());
        }
    }

    /// The selections of the pools that these attachments belong to.
    fn selections_of(&self, attachments: &[Key]) -> BTreeSet<Selection> {
        let store = self.store();
        let attachments = attachments.iter().filter_map(|key| store.attachments().get(key));
        attachments
            .flat_map(|attachment| store.selections_matching(attachment))
            .filter(|selection| store.pool_of(selection).is_some())
            .collect()
    }

    fn requeue_sets_of(&mut self, selection: Selection, is_local: bool, cx: &mut Context) {
        let pool = |crosses_nodes| Set::Pool { selection: selection.clone(), crosses_nodes };
        let mut sets = vec![pool(true)];
        if is_local {
            let endpoints =
                self.store().pool_of(&selection).into_iter().flat_map(|pool| pool.endpoints());
            let spread = endpoints.filter(|key| self.store().is_spread(key));
            sets.extend([pool(false), Set::First(selection.clone())]);
            sets.extend(spread.cloned().map(Set::Spread));
            self.fan_out.sets.extend(sets.iter().map(SetId::of));
            self.requeue_entrances(&selection, cx);
        }
        sets.iter().for_each(|set| cx.requeue_set(SetId::of(set)));
    }
}
