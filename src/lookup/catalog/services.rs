//! Services by their own addresses, by their backends' and by what they select.

use std::collections::HashMap;
use std::net::IpAddr;

use super::owners::Owners;
use super::pods::Pod;
use crate::Key;
use crate::api::Name;
use crate::index::{Edit, Index};
use crate::lookup::rule::Fields;
use crate::selector::{Selector, SelectorIndex};

pub struct Service {
    pub addresses: Vec<IpAddr>,
    /// An empty selector selects nothing here.
    pub selector: Option<Selector>,
    pub fields: Fields,
}

pub struct Slice {
    pub service: Key,
    pub ready: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Services {
    all: HashMap<Key, Service>,
    addresses: Owners<IpAddr>,
    /// By namespace.
    selectors: HashMap<Name, SelectorIndex<Key>>,
    slices: HashMap<Key, Slice>,
    /// Each service, with the slice that lists the address.
    backends: Index<IpAddr, (Key, Key)>,
}

impl Services {
    pub fn set(&mut self, key: &Key, new: Option<Service>) {
        let old = self.all.remove(key);
        let selectors = self.selectors.entry(key.namespace().into()).or_default();
        for (edit, service) in [(Edit::Remove, &old), (Edit::Add, &new)] {
            if let Some(selector) = service.as_ref().and_then(|it| it.selector.as_ref()) {
                selectors.edit(edit, selector, key);
            }
        }
        if selectors.is_empty() {
            self.selectors.remove(key.namespace());
        }
        self.addresses.set(key, new.iter().flat_map(|it| it.addresses.clone()).collect());
        self.all.extend(new.map(|service| (key.clone(), service)));
    }

    pub fn set_slice(&mut self, key: &Key, new: Option<Slice>) {
        let old = self.slices.remove(key);
        for (edit, slice) in [(Edit::Remove, &old), (Edit::Add, &new)] {
            let Some(Slice { service, ready }) = slice else { continue };
            let listing = (service.clone(), key.clone());
            ready.iter().for_each(|address| self.backends.edit(edit, address, &listing));
        }
        self.slices.extend(new.map(|slice| (key.clone(), slice)));
    }

    pub fn at(&self, address: IpAddr) -> Option<&Key> {
        self.addresses.first(&address)
    }

    /// The first whose slices list the address as ready.
    pub fn listing(&self, address: IpAddr) -> Option<(&Key, &Fields)> {
        self.first(self.backends.get(&address).map(|(service, _)| service), |_| true)
    }

    pub fn selecting(&self, pod: &Pod) -> Option<(&Key, &Fields)> {
        let candidates = self.selectors.get(pod.key.namespace())?.candidates(&pod.labels);
        self.first(candidates, |service| {
            service.selector.as_ref().is_some_and(|it| it.matches(&pod.labels))
        })
    }

    fn first<'a>(
        &'a self,
        keys: impl Iterator<Item = &'a Key>,
        matches: impl Fn(&Service) -> bool,
    ) -> Option<(&'a Key, &'a Fields)> {
        let services = keys.filter_map(|key| self.all.get_key_value(key));
        let first = services.filter(|(_, service)| matches(service)).min_by_key(|(key, _)| *key);
        first.map(|(key, service)| (key, &service.fields))
    }
}
