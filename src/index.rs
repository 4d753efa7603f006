//! A map from a key to an ordered set of values.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

/// A secondary index. Empty sets are dropped, so it never outgrows what it describes.
#[derive(Debug)]
pub struct Index<K, V>(HashMap<K, BTreeSet<V>>);

/// Whether an entry is entering or leaving its indexes. One function lists an object's indexes for
/// both directions, so the two cannot drift apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edit {
    Add,
    Remove,
}

impl Edit {
    pub fn when(belongs: bool) -> Self {
        if belongs { Self::Add } else { Self::Remove }
    }

    pub fn apply<V: Ord + Clone>(self, set: &mut BTreeSet<V>, value: &V) {
        match self {
            Self::Add => set.insert(value.clone()),
            Self::Remove => set.remove(value),
        };
    }
}

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Clone, V: Ord + Clone> Index<K, V> {
    pub fn edit(&mut self, edit: Edit, key: &K, value: &V) {
        if let Some(values) = self.0.get_mut(key) {
            edit.apply(values, value);
            if values.is_empty() {
                self.0.remove(key);
            }
        } else if edit == Edit::Add {
            self.0.insert(key.clone(), BTreeSet::from([value.clone()]));
        }
    }

    /// The values under `key`, in order.
    pub fn get<'a, Q>(&'a self, key: &Q) -> std::collections::btree_set::Iter<'a, V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.0.get(key).map(BTreeSet::iter).unwrap_or_default()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
