//! The controller's side of ServiceRoutePolicies: what it holds of them, and what their events queue.

mod bindings;
mod passes;
mod reconcile;
mod routes;
mod slot;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use itertools::Itertools;
use jiff::Timestamp;

pub use slot::{HeldRoute, Slot};

use super::inputs::Set;
use super::{Controller, Item, Lane, Probed, Scope, Subject};
use crate::Key;
use crate::api::Name;
use crate::cell::{Source, Update};
use crate::clock::{MAX_SKEW, Shift};
use crate::dataplane::Via;
use crate::index::Index;
use crate::plan::Verdict;
use crate::requeue::{Cause, Mode, Requeue, behind_bgp_object};
use crate::route::{Binding, WorkloadId};
use crate::step::Step;

/// An interface with more routes than this is a producer's, and its changes go to the bulk lane.
const URGENT_FAN_OUT: usize = 8;

#[derive(Default)]
pub struct Policies {
    pub reconciled: HashMap<Key, Reconciled>,
    /// The policies whose latest reconcile has yet to end in a verdict.
    passes: HashMap<Key, passes::Pass>,
    /// The attachments that this node holds anything for.
    pub consumers: HashMap<Key, Consumer>,
    by_policy: Index<Key, Key>,
    /// The consumers, by what their slots run through.
    by_via: Index<Via, Key>,
    /// This node's attachments, ready or not, by the interface that they name.
    by_interface: Index<Name, Key>,
    bound: HashMap<Key, (WorkloadId, Binding)>,
    checks_sources: bool,
    /// The consumers and the bound attachments.
    pub names: HashMap<WorkloadId, Key>,
    /// The consumers that each policy must try again.
    failures: Index<Key, (WorkloadId, Key)>,

    /// When every node will have crossed the deadline that last requeued a policy.
    pub settles_at: HashMap<Key, Timestamp>,
    /// What the updates so far leave to do once all of them are in.
    to_rebind: BTreeSet<Key>,
    contested: Vec<Key>,
}

/// A policy as its last reconcile left it.
#[derive(PartialEq)]
pub struct Reconciled {
    pub uid: Name,
    pub generation: i64,
    pub verdict: Verdict,
}

/// An attachment as it was last planned.
pub struct Consumer {
    pub id: WorkloadId,
    /// If it is on this node.
    interface: Option<Name>,
    /// By policy.
    pub slots: Box<[(Key, Slot)]>,
    /// The queue's, at the time.
    version: u64,
}

impl Consumer {
    /// What one of its slots runs through.
    fn vias(&self, slot: &Slot) -> impl Iterator<Item = Via> {
        let beyond = slot.route().into_iter().flat_map(HeldRoute::vias);
        beyond.chain(self.interface.clone().map(Via::Interface))
    }
}

impl PartialEq for Consumer {
    fn eq(&self, other: &Self) -> bool {
        (self.id, &self.interface, &self.slots) == (other.id, &other.interface, &other.slots)
    }
}

impl Policies {
    /// By consumer.
    pub fn slots<'a>(&'a self, policy: &'a Key) -> impl Iterator<Item = (&'a Key, &'a Slot)> {
        self.by_policy.get(policy).filter_map(|key| Some((key, self.slot(policy, key)?)))
    }

    pub fn slot(&self, policy: &Key, consumer: &Key) -> Option<&Slot> {
        let slots = &self.consumers.get(consumer)?.slots;
        slots.binary_search_by_key(&policy, |(key, _)| key).ok().map(|place| &slots[place].1)
    }

    pub fn slot_after(&self, policy: &Key, consumer: Option<&Key>) -> Option<(&Key, &Slot)> {
        let next = self.by_policy.first_after(policy, consumer)?;
        Some((next, self.slot(policy, next)?))
    }

    /// The policy and consumer of each slot that runs through it.
    fn through<'a>(&'a self, via: &'a Via) -> impl Iterator<Item = (&'a Key, &'a Key)> {
        let consumers = self.by_via.get(via).filter_map(|key| self.consumers.get_key_value(key));
        consumers.flat_map(move |(key, consumer)| {
            let slots = consumer.slots.iter().filter(|(_, it)| consumer.vias(it).contains(via));
            slots.map(move |(policy, _)| (policy, key))
        })
    }

    /// The policies that this node holds anything for, some twice.
    pub fn held(&self) -> impl Iterator<Item = &Key> {
        self.reconciled.keys().chain(self.passes.keys()).chain(self.failures.keys())
    }

    pub fn has_failures(&self, policy: &Key) -> bool {
        self.failures.get(policy).next().is_some()
    }
}

impl Controller {
    pub(super) fn apply_to_policies(&mut self, update: Update, at: Instant) {
        let touched: Vec<Key> = match &update {
            Update::Attachment(key, _) => vec![key.clone()],
            _ => behind_bgp_object(self.cell(), &update).into_iter().cloned().collect(),
        };
        let moving = touched.first().filter(|_| matches!(update, Update::Attachment(..)));
        let (mut sources, before) =
            (self.sources_of(&touched), moving.and_then(|it| self.placement(it)));

        let requeues = self.inputs.tracker.apply(update);
        let after = moving.and_then(|key| self.placement(key));
        let is_local = before.is_some() || after.is_some();
        if let Some(key) = moving {
            self.news.consumers.push(key.clone());
            if before != after {
                self.move_attachment(key, before, after, at);
            }
        }
        sources.append(&mut self.sources_of(&touched));
        let cause = if moving.is_some() { Cause::Attachment } else { Cause::Bgp };
        sources.into_iter().for_each(|source| self.requeue_sets_of(source, is_local, cause, at));
        self.policies.to_rebind.extend(touched);

        // A producer's fan-out must not hold up a new consumer. Only `exact` tells them apart.
        let is_exact = self.inputs.tracker.mode() == Mode::Exact;
        let lane = |requeue: &Requeue| match requeue.cause {
            Cause::Attachment if is_local && (requeue.consumer.is_some() || !is_exact) => {
                Lane::Urgent
            }
            Cause::Policy if is_exact => Lane::Urgent,
            _ => Lane::Bulk,
        };
        self.requeue_policies(requeues, lane, at);
    }

    /// Ends a batch of updates. A policy in conflict loses its routes at once, rather than when its
    /// turn in the queue comes.
    pub(super) fn settle_policies(&mut self) {
        let requeues = self.inputs.tracker.check_fresh(&mut self.step());
        self.requeue_policies(requeues, |_| Lane::Bulk, Instant::now());
        if self.inputs.tracker.is_behind() && !self.queue.contains(&Subject::Claims) {
            self.queue.resume(&Subject::Claims, Item::new(Scope::VERDICT, Lane::Urgent, 0));
        }
        self.rebind_attachments();

        let mut step = self.step();
        for policy in std::mem::take(&mut self.policies.contested) {
            if self.inputs.tracker.is_in_conflict(&policy) && step.take() {
                let item = Item::new(Scope::Everything, Lane::Urgent, self.queue.version);
                self.update_policy(&policy, item, &mut step);
            }
        }
    }

    pub(super) fn check_backlog(&mut self, step: &mut Step) {
        let (requeues, decided) = self.inputs.tracker.check_backlog(step);
        self.requeue_policies(requeues, |_| Lane::Bulk, Instant::now());
        for policy in decided {
            self.queue.resume(&Subject::Policy(policy), Item::new(Scope::VERDICT, Lane::Urgent, 0));
        }
    }

    pub(super) fn cross_policy_deadlines(&mut self, requeues: Vec<Requeue>) {
        if requeues.is_empty() {
            return;
        }
        let (now, settles_at) = (self.inputs.tracker.now(), &mut self.policies.settles_at);
        settles_at.retain(|_, settled| *settled > now);
        settles_at.extend(requeues.iter().map(|it| (it.policy.clone(), now.plus(MAX_SKEW))));
        self.requeue_policies(requeues, |_| Lane::Bulk, Instant::now());
        self.settle_policies();
    }

    /// Lets reports age up to this time, and no further.
    pub fn set_health_horizon(&mut self, horizon: Timestamp) {
        let requeues = self.inputs.tracker.set_health_horizon(horizon);
        if self.has_started {
            self.cross_policy_deadlines(requeues);
        }
    }

    /// This node's own findings steer its consumers, whether or not a report of them gets through.
    pub fn set_probed(&mut self, probed: Probed) {
        let (old, new) = (std::mem::replace(&mut self.inputs.probed, probed), &self.inputs.probed);
        let changed = old.keys().chain(new.keys()).filter(|&key| old.get(key) != new.get(key));
        for endpoint in changed.cloned().collect::<BTreeSet<_>>() {
            self.requeue_set(Set::Spread(endpoint).id(), Cause::Report, Instant::now());
        }
    }

    pub(super) fn requeue_policies(
        &mut self,
        requeues: Vec<Requeue>,
        lane: impl Fn(&Requeue) -> Lane,
        at: Instant,
    ) {
        for requeue in requeues {
            let lane = lane(&requeue);
            let Requeue { policy, consumer, cause } = requeue;
            // The health of a Spread endpoint's producers reaches here only through its policies.
            let endpoint = self
                .cell()
                .policies()
                .get(&policy)
                .and_then(|it| self.cell().endpoint(&it.endpoint));
            if let Some(endpoint) = endpoint.filter(|it| consumer.is_none() && it.is_spread()) {
                self.requeue_set(Set::Spread(endpoint.key.clone()).id(), cause, at);
            }
            self.policies.contested.extend((cause == Cause::Conflict).then(|| policy.clone()));
            self.enqueue(Subject::Policy(policy), Scope::of(consumer), lane, cause, at);
        }
    }

    pub(super) fn requeue_policies_through(&mut self, changed: &[Via], at: Instant) {
        let slots = changed.iter().flat_map(|via| self.policies.through(via));
        let requeue = |(policy, consumer): (&Key, &Key)| Requeue {
            policy: policy.clone(),
            consumer: Some(consumer.clone()),
            cause: Cause::Interface,
        };
        let requeues: Vec<_> = slots.map(requeue).collect();
        // A consumer's interface has a route or two. A producer's has one for every consumer.
        let lane = if requeues.len() <= URGENT_FAN_OUT { Lane::Urgent } else { Lane::Bulk };
        self.requeue_policies(requeues, |_| lane, at);
    }

    /// For when they may have begun or ceased to count as installed, with nothing to write.
    pub(super) fn review_routes_through(&mut self, via: &Via) {
        // That may be a route of every consumer in the cell, and there are far fewer policies.
        if *via == Via::Fabric {
            self.news.every_consumer = true;
            let policies = self.policies.by_policy.keys();
            return policies.for_each(|policy| self.news.note_status(policy, Lane::Bulk));
        }
        for (policy, consumer) in self.policies.through(via) {
            self.news.note_status(policy, Lane::Bulk);
            self.news.consumers.push(consumer.clone());
        }
    }

    /// The pools that these attachments belong to.
    fn sources_of(&self, attachments: &[Key]) -> BTreeSet<Source> {
        let cell = self.cell();
        let attachments = attachments.iter().filter_map(|key| cell.attachments().get(key));
        attachments
            .flat_map(|it| cell.sources_matching(it))
            .filter(|it| cell.pool_of(it).is_some())
            .collect()
    }

    fn requeue_sets_of(&mut self, source: Source, is_local: bool, cause: Cause, at: Instant) {
        let pool = |crosses_nodes| Set::Pool { source: source.clone(), crosses_nodes };
        let mut sets = vec![pool(true)];
        if is_local {
            let endpoints = self.cell().pool_of(&source).into_iter().flat_map(|it| it.endpoints());
            let spread =
                endpoints.filter(|key| self.cell().endpoint(key).is_some_and(|it| it.is_spread()));
            sets.extend([pool(false), Set::First(source.clone())]);
            sets.extend(spread.cloned().map(Set::Spread));
        }
        sets.iter().for_each(|set| self.requeue_set(set.id(), cause, at));
    }
}
