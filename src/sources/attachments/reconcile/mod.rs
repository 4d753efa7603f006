//! Brings the kernel in line with the plan, and keeps what that came to.

mod audit;
mod bindings;
mod consumers;
mod entrances;
mod passes;
mod routes;
mod slot;

use std::collections::HashMap;

use itertools::Itertools;

pub use audit::Audit;
pub use entrances::entrances_holder;
pub use slot::{HeldRoute, Slot};

use super::plan::Verdict;
use crate::dataplane::Via;
use crate::model::index::Index;
use crate::model::{Binding, Key, Name, WorkloadId};

/// What this node holds of the policies.
#[derive(Default)]
pub struct Held {
    pub reconciled: HashMap<Key, Reconciled>,
    /// The policies whose latest reconcile has yet to end in a verdict.
    passes: HashMap<Key, passes::Pass>,
    /// The attachments that this node holds anything for.
    pub consumers: HashMap<Key, Consumer>,
    pub by_policy: Index<Key, Key>,
    /// The consumers, by what their slots run through.
    by_via: Index<Via, Key>,
    /// This node's attachments, ready or not, by the interface that they name.
    by_interface: Index<Name, Key>,
    bound: HashMap<Key, (WorkloadId, Binding)>,
    /// The policies that have entrances here, by their holders.
    pub entrances: HashMap<WorkloadId, Key>,
    /// The consumers and the bound attachments.
    pub names: HashMap<WorkloadId, Key>,
    /// The consumers that each policy must try again.
    failures: Index<Key, (WorkloadId, Key)>,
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

impl Held {
    /// By consumer.
    pub fn slots<'a>(&'a self, policy: &'a Key) -> impl Iterator<Item = (&'a Key, &'a Slot)> {
        self.by_policy.get(policy).filter_map(|key| Some((key, self.slot(policy, key)?)))
    }

    /// Each with its policy.
    pub fn all_slots(&self) -> impl Iterator<Item = &(Key, Slot)> {
        self.consumers.values().flat_map(|consumer| &consumer.slots)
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
    pub fn through<'a>(&'a self, via: &'a Via) -> impl Iterator<Item = (&'a Key, &'a Key)> {
        let consumers = self.by_via.get(via).filter_map(|key| self.consumers.get_key_value(key));
        consumers.flat_map(move |(key, consumer)| {
            let slots = consumer.slots.iter().filter(|(_, slot)| consumer.vias(slot).contains(via));
            slots.map(move |(policy, _)| (policy, key))
        })
    }

    /// The policies that this node holds anything for, some twice.
    pub fn policies(&self) -> impl Iterator<Item = &Key> {
        self.reconciled.keys().chain(self.passes.keys()).chain(self.failures.keys())
    }

    pub fn has_failures(&self, policy: &Key) -> bool {
        self.failures.get(policy).next().is_some()
    }
}
