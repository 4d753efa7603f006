//! Which objects hold each address.

use std::collections::HashMap;
use std::hash::Hash;

use crate::Key;

/// Nearly every address has one owner, so a short vector is far smaller than a set.
pub struct Owners<A> {
    by_address: HashMap<A, Vec<Key>>,
    by_owner: HashMap<Key, Vec<A>>,
}

impl<A> Default for Owners<A> {
    fn default() -> Self {
        Self { by_address: HashMap::new(), by_owner: HashMap::new() }
    }
}

impl<A: Hash + Eq + Clone> Owners<A> {
    pub fn set(&mut self, owner: &Key, addresses: Vec<A>) {
        for address in self.by_owner.remove(owner).unwrap_or_default() {
            remove_from(&mut self.by_address, &address, |other| other == owner);
        }
        for address in &addresses {
            add_to(&mut self.by_address, address.clone(), owner.clone());
        }
        if !addresses.is_empty() {
            self.by_owner.insert(owner.clone(), addresses);
        }
    }

    pub fn all<'a>(&'a self, address: &A) -> impl Iterator<Item = &'a Key> + use<'a, A> {
        self.by_address.get(address).into_iter().flatten()
    }

    pub fn first(&self, address: &A) -> Option<&Key> {
        self.all(address).min()
    }

    pub fn held_by(&self, owner: &Key) -> &[A] {
        self.by_owner.get(owner).map_or(&[], Vec::as_slice)
    }

    pub fn addresses(&self) -> impl Iterator<Item = &A> {
        self.by_address.keys()
    }
}

pub fn add_to<K: Hash + Eq, V>(map: &mut HashMap<K, Vec<V>>, key: K, value: V) {
    map.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(value);
}

pub fn remove_from<K: Hash + Eq, V>(
    map: &mut HashMap<K, Vec<V>>,
    key: &K,
    is_it: impl Fn(&V) -> bool,
) {
    if let Some(values) = map.get_mut(key) {
        values.retain(|value| !is_it(value));
        if values.is_empty() {
            map.remove(key);
        }
    }
}
