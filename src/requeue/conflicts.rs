//! Keeps the set of policies in conflict up to date, one consumer at a time.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use crate::Key;
use crate::cell::Cell;
use crate::index::{Edit, Index};
use crate::plan::{Contest, contests};

/// Only contested tuples are stored, so a cell without overlaps costs nothing here.
#[derive(Default)]
pub struct Conflicts {
    by_consumer: HashMap<Key, Vec<Contest>>,
    /// The consumers for which each policy is a contender.
    by_policy: Index<Key, Key>,
    /// For each policy in conflict, how many tuples it disputes with each rival.
    rivals: HashMap<Key, BTreeMap<Key, usize>>,
}

impl Conflicts {
    pub fn rivals<'a>(&'a self, policy: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.rivals.get(policy).into_iter().flat_map(BTreeMap::keys)
    }

    pub fn contested<'a>(&'a self, policy: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.by_policy.get(policy)
    }

    /// Works out these consumers' contests again. Returns the policies whose rivals changed.
    pub fn recheck<'a>(
        &mut self,
        cell: &Cell,
        consumers: impl IntoIterator<Item = &'a Key>,
        now: Timestamp,
    ) -> Vec<Key> {
        let mut before: BTreeMap<Key, Vec<Key>> = BTreeMap::new();
        for consumer in consumers {
            let ready = cell.attachments().ready(consumer);
            let new = ready.map(|ready| contests(cell, ready, now)).unwrap_or_default();
            let old = self.by_consumer.remove(consumer).unwrap_or_default();
            if old != new {
                for policy in old.iter().chain(&new).flat_map(|contest| &contest.contenders) {
                    before
                        .entry(policy.clone())
                        .or_insert_with(|| self.rivals(policy).cloned().collect());
                }
                old.iter().for_each(|contest| self.index(Edit::Remove, consumer, contest));
                new.iter().for_each(|contest| self.index(Edit::Add, consumer, contest));
            }
            if !new.is_empty() {
                self.by_consumer.insert(consumer.clone(), new);
            }
        }
        before
            .into_iter()
            .filter(|(policy, rivals)| !self.rivals(policy).eq(rivals))
            .map(|(policy, _)| policy)
            .collect()
    }

    fn index(&mut self, edit: Edit, consumer: &Key, contest: &Contest) {
        for policy in &contest.contenders {
            self.by_policy.edit(edit, policy, consumer);
        }
        for (policy, rival) in contest.rivalries() {
            let rivals = self.rivals.entry(policy.clone()).or_default();
            let disputes = rivals.entry(rival.clone()).or_default();
            match edit {
                Edit::Add => *disputes += 1,
                Edit::Remove if *disputes > 1 => *disputes -= 1,
                Edit::Remove => drop(rivals.remove(rival)),
            }
            if rivals.is_empty() {
                self.rivals.remove(policy);
            }
        }
    }
}
