//! Services by their own addresses, by their backends' and by what they select.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use by_address::ByAddress;

use super::owners::Owners;
use super::pods::Pod;
use crate::k8s::selector::{Selector, SelectorIndex};
use crate::lookup::rule::Fields;
use crate::model::index::{Edit, Index};
use crate::model::key::fingerprint;
use crate::model::{Key, Name};

pub struct Service {
    pub key: Key,
    pub addresses: Box<[IpAddr]>,
    /// An empty selector selects nothing here.
    pub selector: Option<Selector>,
    pub fields: Fields,
}

pub struct Slice {
    pub service: Key,
    pub ready: Box<[(IpAddr, Holder)]>,
}

/// Which pod a slice lists an address for: a fingerprint of its UID, or else of its key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder(u32);

impl Holder {
    /// For an entry that names no pod.
    pub const ANY: Self = Self(0);

    pub fn of(fingerprint: u64) -> Self {
        Self(fingerprint as u32 | 1)
    }

    fn admits(self, pod: &Pod) -> bool {
        self == Self::ANY || self == Self::of(pod.uid) || self == Self::of(fingerprint(&pod.key))
    }
}

/// A service, a fingerprint of its slice that lists an address, and whom that lists it for.
type Backend = (Handle, u32, Holder);

/// The indexes point at a service instead of naming it. In a large cluster, following the name would
/// cost each lookup two more cache misses.
type Handle = ByAddress<Arc<Service>>;

#[derive(Default)]
pub struct Services {
    all: HashMap<Key, Handle>,
    addresses: Owners<IpAddr>,
    /// By namespace.
    selectors: HashMap<Name, SelectorIndex<Handle>>,
    slices: HashMap<Key, Slice>,
    slices_by_service: Index<Key, Key>,
    backends: Index<IpAddr, Backend>,
}

impl Services {
    pub fn set(&mut self, key: &Key, new: Option<Arc<Service>>) {
        self.addresses
            .set(key, new.iter().flat_map(|service| &service.addresses).copied().collect());
        if let Some(old) = self.all.remove(key) {
            self.index(Edit::Remove, &old);
        }
        if let Some(new) = new.map(ByAddress) {
            self.index(Edit::Add, &new);
            self.all.insert(key.clone(), new);
        }
    }

    pub fn set_slice(&mut self, key: &Key, new: Option<Slice>) {
        let old = self.slices.remove(key);
        for (edit, slice) in [(Edit::Remove, &old), (Edit::Add, &new)] {
            let Some(slice) = slice else { continue };
            self.slices_by_service.edit(edit, &slice.service, key);
            if let Some(service) = self.all.get(&slice.service) {
                slice.index(edit, &mut self.backends, service, key);
            }
        }
        self.slices.extend(new.map(|slice| (key.clone(), slice)));
    }

    pub fn at(&self, address: IpAddr) -> Option<&Key> {
        self.addresses.first(&address)
    }

    /// The first whose slices list the address as ready, and not for an earlier holder.
    pub fn listing(&self, address: IpAddr, pod: &Pod) -> Option<&Service> {
        let backends = self.backends.get(&address).filter(|(.., holder)| holder.admits(pod));
        first(backends.map(|(service, ..)| service))
    }

    pub fn selecting(&self, pod: &Pod) -> Option<&Service> {
        let candidates = self.selectors.get(pod.key.namespace())?.candidates(&pod.template.labels);
        first(candidates.filter(|service| {
            service.selector.as_ref().is_some_and(|selector| selector.matches(&pod.template.labels))
        }))
    }

    fn index(&mut self, edit: Edit, service: &Handle) {
        if let Some(selector) = &service.selector {
            let namespace = service.key.namespace();
            let selectors = self.selectors.entry(namespace.into()).or_default();
            selectors.edit(edit, selector, service);
            if selectors.is_empty() {
                self.selectors.remove(namespace);
            }
        }
        for key in self.slices_by_service.get(&service.key) {
            self.slices[key].index(edit, &mut self.backends, service, key);
        }
    }
}

impl Slice {
    fn index(
        &self,
        edit: Edit,
        backends: &mut Index<IpAddr, Backend>,
        service: &Handle,
        key: &Key,
    ) {
        let slice = fingerprint(key) as u32;
        for (address, holder) in &self.ready {
            backends.edit(edit, address, &(service.clone(), slice, *holder));
        }
    }
}

fn first<'a>(services: impl Iterator<Item = &'a Handle>) -> Option<&'a Service> {
    services.map(|service| service.0.as_ref()).min_by_key(|service| &service.key)
}
