//! Keeps the set of policies in conflict up to date, one consumer at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use by_address::ByAddress;
use itertools::Itertools;
use jiff::Timestamp;

use crate::model::Key;
use crate::model::index::{Edit, Index};
use crate::sources::attachments::plan::{Contest, contests};
use crate::sources::attachments::store::Store;

type Handle = ByAddress<Arc<Contest>>;

/// Only contested tuples are stored, so a cell without overlaps costs nothing here. Consumers with
/// the same contest share it, so policies are never compared in pairs.
#[derive(Default)]
pub struct Conflicts {
    known: HashSet<Arc<Contest>>,
    by_consumer: HashMap<Key, Vec<Handle>>,
    consumers: Index<Handle, Key>,
    /// The contests in which each policy is a contender, and those in which it is in conflict.
    contended: Index<Key, Handle>,
    disputed: Index<Key, Handle>,
    /// What `disputed` had for each policy before the changes that are yet to be taken.
    earlier: BTreeMap<Key, Vec<Handle>>,
}

impl Conflicts {
    pub fn is_in_conflict(&self, policy: &Key) -> bool {
        self.disputed.get(policy).next().is_some()
    }

    pub fn is_contender(&self, policy: &Key) -> bool {
        self.contended.get(policy).next().is_some()
    }

    /// In order.
    pub fn rivals(&self, policy: &Key) -> Vec<Key> {
        parties(self.disputed.get(policy)).filter(|&party| party != policy).cloned().collect()
    }

    /// The consumers for which the policy is a contender.
    pub fn contested(&self, policy: &Key) -> impl Iterator<Item = &Key> {
        self.contended.get(policy).flat_map(|contest| self.consumers.get(contest))
    }

    /// Works out a consumer's contests again.
    pub fn recheck(&mut self, store: &Store, consumer: &Key, now: Timestamp) {
        let ready = store.attachments().ready(consumer);
        let new = ready.map(|ready| contests(store, ready, now)).unwrap_or_default();
        let new = new.into_iter().map(|contest| self.enter(contest, consumer)).collect_vec();
        for old in self.by_consumer.remove(consumer).unwrap_or_default() {
            if !new.contains(&old) {
                self.leave(&old, consumer);
            }
        }
        if !new.is_empty() {
            self.by_consumer.insert(consumer.clone(), new);
        }
    }

    /// The policies whose rivals have changed since the last call.
    pub fn take_changed(&mut self) -> Vec<Key> {
        let mut compared = HashMap::new();
        let changed = std::mem::take(&mut self.earlier).into_iter().filter_map(|(policy, old)| {
            let new = self.disputed.get(&policy).cloned().collect_vec();
            let differ = |(old, new): &(Vec<_>, Vec<_>)| parties(old).ne(parties(new));
            compared.entry((old, new)).or_insert_with_key(differ).then_some(policy)
        });
        changed.collect()
    }

    fn enter(&mut self, contest: Contest, consumer: &Key) -> Handle {
        let contest = self.known.get(&contest).cloned().map(ByAddress).unwrap_or_else(|| {
            let contest = ByAddress(Arc::new(contest));
            self.known.insert(contest.0.clone());
            self.index(Edit::Add, &contest);
            contest
        });
        self.consumers.edit(Edit::Add, &contest, consumer);
        contest
    }

    fn leave(&mut self, contest: &Handle, consumer: &Key) {
        self.consumers.edit(Edit::Remove, contest, consumer);
        if self.consumers.get(contest).next().is_none() {
            self.known.remove(&contest.0);
            self.index(Edit::Remove, contest);
        }
    }

    fn index(&mut self, edit: Edit, contest: &Handle) {
        contest.contenders.iter().for_each(|policy| self.contended.edit(edit, policy, contest));
        for policy in &contest.conflicting {
            let held = || self.disputed.get(policy).cloned().collect();
            self.earlier.entry(policy.clone()).or_insert_with(held);
            self.disputed.edit(edit, policy, contest);
        }
    }
}

/// Every policy that is in conflict in any of these, in order.
fn parties<'a>(contests: impl IntoIterator<Item = &'a Handle>) -> impl Iterator<Item = &'a Key> {
    contests.into_iter().map(|contest| &contest.conflicting).kmerge().dedup()
}
