//! Which objects hold each address.

use std::collections::HashMap;
use std::hash::Hash;

use crate::model::Key;
use crate::model::index::{Edit, Index};

pub struct Owners<A> {
    by_address: Index<A, Key>,
    by_owner: HashMap<Key, Box<[A]>>,
}

impl<A> Default for Owners<A> {
    fn default() -> Self {
        Self { by_address: Index::default(), by_owner: HashMap::new() }
    }
}

impl<A: Hash + Eq + Clone> Owners<A> {
    /// Returns what the owner held before.
    pub fn set(&mut self, owner: &Key, addresses: Vec<A>) -> Vec<A> {
        let earlier = self.by_owner.remove(owner).unwrap_or_default();
        earlier.iter().for_each(|address| self.by_address.edit(Edit::Remove, address, owner));
        addresses.iter().for_each(|address| self.by_address.edit(Edit::Add, address, owner));
        if !addresses.is_empty() {
            self.by_owner.insert(owner.clone(), addresses.into());
        }
        earlier.into()
    }

    pub fn first(&self, address: &A) -> Option<&Key> {
        self.by_address.get(address).next()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &A> {
        self.by_address.keys()
    }
}
