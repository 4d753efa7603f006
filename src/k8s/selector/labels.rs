//! An object's labels, and their syntax.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use internment::ArcIntern;

use crate::model::Name;
use crate::model::key::is_subdomain;

/// A key and its value. Objects repeat most of them, so each is kept once.
pub type Label = ArcIntern<(Name, Name)>;

/// An object's labels, sorted by key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Box<[Label]>);

impl From<BTreeMap<Name, Name>> for Labels {
    fn from(labels: BTreeMap<Name, Name>) -> Self {
        // A label that only one object has is still under a key that many have.
        let share = |(key, value): (Name, Name)| Label::new((shared(key), value));
        Self(labels.into_iter().map(share).collect())
    }
}

/// Keeps one copy of the first so many keys.
pub fn shared(key: Name) -> Name {
    const CAPACITY: usize = 1024;
    thread_local!(static KEYS: RefCell<HashSet<Name>> = RefCell::default());
    KEYS.with_borrow_mut(|keys| {
        if key.is_heap_allocated() && keys.len() < CAPACITY {
            keys.insert(key.clone());
        }
        keys.get(&key).cloned().unwrap_or(key)
    })
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&Name> {
        let position = self.0.binary_search_by(|label| label.0.as_str().cmp(key));
        position.ok().map(|position| &self.0[position].1)
    }

    /// About how many bytes they take, if no other object has any of them.
    pub fn weight(&self) -> usize {
        const OVERHEAD: usize = 128;
        self.iter().map(|label| OVERHEAD + label.0.len() + label.1.len()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Label> {
        self.0.iter()
    }
}

pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || is_label_name(value)
}

pub fn is_label_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_label_name(name),
        None => is_label_name(key),
    }
}

fn is_label_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    let inner = |c: char| edge(c) || matches!(c, '-' | '_' | '.');
    text.len() <= 63 && text.starts_with(edge) && text.ends_with(edge) && text.chars().all(inner)
}
