//! A map from a key to an ordered set of values.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap, btree_set};
use std::hash::Hash;
use std::ops::Bound::{Excluded, Unbounded};
use std::slice;

use itertools::Either;

/// A secondary index. Empty sets are dropped, so it never outgrows what it describes.
#[derive(Debug)]
pub struct Index<K, V>(HashMap<K, Values<V>>);

/// Many keys have one value, and the smallest tree has room for eleven.
#[derive(Debug)]
enum Values<V> {
    One(V),
    #[expect(clippy::box_collection, reason = "it makes every entry of the table smaller")]
    Many(Box<BTreeSet<V>>),
}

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
        match (self.0.get_mut(key), edit) {
            (None, Edit::Add) => drop(self.0.insert(key.clone(), Values::One(value.clone()))),
            (Some(Values::One(only)), Edit::Remove) if only == value => drop(self.0.remove(key)),
            (Some(Values::One(only)), Edit::Add) if only != value => {
                let both = BTreeSet::from([only.clone(), value.clone()]);
                self.0.insert(key.clone(), Values::Many(both.into()));
            }
            (Some(Values::Many(values)), _) => {
                edit.apply(values, value);
                if values.is_empty() {
                    self.0.remove(key);
                }
            }
            (None | Some(Values::One(_)), _) => {}
        }
    }

    /// The values under `key`, in order.
    pub fn get<'a, Q>(&'a self, key: &Q) -> Either<slice::Iter<'a, V>, btree_set::Iter<'a, V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        match self.0.get(key) {
            None => Either::Left([].iter()),
            Some(Values::One(only)) => Either::Left(slice::from_ref(only).iter()),
            Some(Values::Many(values)) => Either::Right(values.iter()),
        }
    }

    /// The first value under `key`, or the first that is greater than `done`.
    pub fn first_after(&self, key: &K, done: Option<&V>) -> Option<&V> {
        match (self.0.get(key)?, done) {
            (Values::One(only), _) => Some(only).filter(|&only| Some(only) > done),
            (Values::Many(values), Some(done)) => values.range((Excluded(done), Unbounded)).next(),
            (Values::Many(values), None) => values.first(),
        }
    }

    /// The index's own copy of a key.
    pub fn key(&self, key: &K) -> Option<&K> {
        self.0.get_key_value(key).map(|(key, _)| key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
