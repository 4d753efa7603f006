//! The claims that events may have changed, checked a step at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use jiff::Timestamp;

use super::conflicts::Conflicts;
use crate::model::Key;
use crate::model::step::Step;
use crate::sources::attachments::store::Store;

/// Which of a policy's consumers to check.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breadth {
    Contested,
    All,
}

#[derive(Default)]
pub struct Suspects {
    policies: BTreeMap<Key, Breadth>,
    consumers: Vec<Key>,
    /// The policy whose turn it is, and the attachments left that it may select.
    opened: Option<Key>,
    candidates: Vec<Key>,
    checked: BTreeSet<Key>,
}

impl Suspects {
    pub fn of_policy(policy: &Key) -> Self {
        Self { policies: [(policy.clone(), Breadth::All)].into(), ..Self::default() }
    }

    pub fn add_consumer(&mut self, consumer: Key) {
        self.consumers.push(consumer);
    }

    pub fn add_policy(&mut self, policy: Key, breadth: Breadth) {
        let held = self.policies.entry(policy).or_insert(breadth);
        *held = breadth.max(*held);
    }

    /// Takes over what another has left to check. This one must not have begun.
    pub fn absorb(&mut self, mut other: Self) {
        let left = match &other.opened {
            Some(opened) => other.policies.split_off(opened),
            None => other.policies,
        };
        left.into_iter().for_each(|(policy, breadth)| self.add_policy(policy, breadth));
        self.consumers.append(&mut other.consumers);
    }

    pub fn has(&self, policy: &Key) -> bool {
        self.policies.contains_key(policy)
    }

    pub fn into_policies(self) -> impl Iterator<Item = Key> {
        self.policies.into_keys()
    }

    pub fn is_done(&self) -> bool {
        self.consumers.is_empty() && self.candidates.is_empty() && self.next_policy().is_none()
    }

    pub(super) fn check(
        &mut self,
        store: &Store,
        conflicts: &mut Conflicts,
        now: Timestamp,
        step: &mut Step,
    ) {
        while !self.is_done() && step.take() {
            if let Some(consumer) = self.next_consumer(store, conflicts)
                && self.checked.insert(consumer.clone())
            {
                conflicts.recheck(store, &consumer, now);
            }
        }
    }

    /// Takes one unit of work, which need not come up with a consumer.
    fn next_consumer(&mut self, store: &Store, conflicts: &Conflicts) -> Option<Key> {
        if let Some(consumer) = self.consumers.pop() {
            return Some(consumer);
        }
        if let Some(candidate) = self.candidates.pop() {
            let policy = store.policies().get(self.opened.as_ref()?)?;
            return policy.matches(store.attachments().get(&candidate)?).then_some(candidate);
        }
        let (key, breadth) = self.next_policy()?;
        self.consumers = conflicts.contested(&key).cloned().collect();
        let policy = store.policies().get(&key).filter(|_| breadth == Breadth::All);
        self.candidates =
            policy.iter().flat_map(|policy| store.candidates(policy, None)).cloned().collect();
        self.opened = Some(key);
        None
    }

    fn next_policy(&self) -> Option<(Key, Breadth)> {
        let start = self.opened.as_ref().map_or(Unbounded, Excluded);
        let (policy, &breadth) = self.policies.range((start, Unbounded)).next()?;
        Some((policy.clone(), breadth))
    }
}
