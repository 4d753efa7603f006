//! Pods by name and by address, with the recently deleted ones.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use by_address::ByAddress;
use internment::ArcIntern;
use smallvec::SmallVec;
use tokio::time::Instant;
use uuid::Uuid;

use crate::k8s::selector::Labels;
use crate::lookup::rule::Fields;
use crate::model::index::{Edit, Index};
use crate::model::{Key, Name};

pub struct Pod {
    pub key: Key,
    /// A fingerprint of it.
    pub uid: u64,
    /// The UID itself, which every API server makes a UUID.
    pub uuid: Option<Uuid>,
    pub template: ArcIntern<Template>,
    pub node: Option<ArcIntern<Name>>,
    /// None for a pod on the host's network: those are the node's.
    pub addresses: SmallVec<[IpAddr; 1]>,
    /// When it got them, in seconds since 1970.
    pub addressed: u32,
    pub is_terminating: bool,
    pub has_terminated: bool,
    /// Once it is deleted, when its grace ends.
    pub kept_until: OnceLock<Instant>,
}

/// What a workload's pods have in common, and so keep once.
#[derive(PartialEq, Eq, Hash)]
pub struct Template {
    pub labels: Labels,
    /// Kind and name.
    pub workload: Option<(Name, Name)>,
    pub fields: Fields,
}

#[derive(Default)]
pub struct Pods {
    grace: Duration,
    by_name: HashSet<ByName>,
    by_address: Index<IpAddr, ByAddress<Arc<Pod>>>,
    /// Oldest first.
    deleted: VecDeque<Arc<Pod>>,
}

/// A set of these is a third of the size of a map, which would hold each pod's key again.
struct ByName(Arc<Pod>);

impl Borrow<Key> for ByName {
    fn borrow(&self) -> &Key {
        &self.0.key
    }
}

impl Hash for ByName {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.key.hash(hasher);
    }
}

impl PartialEq for ByName {
    fn eq(&self, other: &Self) -> bool {
        self.0.key == other.0.key
    }
}

impl Eq for ByName {}

impl Pod {
    /// Its addresses may be another's by now.
    pub fn has_ended(&self) -> bool {
        self.has_terminated || self.is_deleted()
    }

    fn is_deleted(&self) -> bool {
        self.kept_until.get().is_some()
    }

    fn counts(&self, now: Instant) -> bool {
        self.kept_until.get().is_none_or(|end| now < *end)
    }
}

impl Pods {
    pub fn new(grace: Duration) -> Self {
        Self { grace, ..Self::default() }
    }

    pub fn set(&mut self, key: &Key, new: Option<Arc<Pod>>, now: Instant) {
        if let Some(old) = self.latest(key).filter(|old| !old.is_deleted()).cloned() {
            // A namesake with another UID means that the old one was deleted unseen.
            if new.as_ref().is_some_and(|new| new.uid == old.uid) {
                self.forget(&old);
            } else {
                old.kept_until.get_or_init(|| now + self.grace);
                self.deleted.push_back(old);
            }
        }
        if let Some(new) = new {
            self.index(Edit::Add, &new);
            self.by_name.replace(ByName(new));
        }
        while let Some(expired) = self.deleted.pop_front_if(|pod| !pod.counts(now)) {
            self.forget(&expired);
        }
    }

    pub fn named(&self, key: &Key, now: Instant) -> Option<&Pod> {
        self.latest(key).map(Arc::as_ref).filter(|pod| pod.counts(now))
    }

    pub fn at(&self, address: IpAddr, now: Instant) -> Option<&Pod> {
        let holders =
            self.by_address.get(&address).map(|holder| &holder.0).filter(|pod| pod.counts(now));
        // A status goes on giving an address that has been let go of, so the latest holder wins.
        let holder = holders.min_by_key(|pod| {
            (
                pod.has_ended(),
                Reverse(pod.addressed),
                pod.has_terminated,
                pod.is_terminating,
                &pod.key,
            )
        });
        holder.map(Arc::as_ref)
    }

    fn latest(&self, key: &Key) -> Option<&Arc<Pod>> {
        self.by_name.get(key).map(|handle| &handle.0)
    }

    fn index(&mut self, edit: Edit, pod: &Arc<Pod>) {
        for address in &pod.addresses {
            self.by_address.edit(edit, address, &ByAddress(pod.clone()));
        }
    }

    /// Removes this very version, and never a later holder of its name or address.
    fn forget(&mut self, pod: &Arc<Pod>) {
        self.index(Edit::Remove, pod);
        if self.latest(&pod.key).is_some_and(|other| Arc::ptr_eq(other, pod)) {
            self.by_name.remove(&pod.key);
        }
    }
}
