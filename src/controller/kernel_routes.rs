//! Derives each kernel route from all the policies that claim it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::Key;
use crate::dataplane::{Dataplane, NotInstalled, RouteId};
use crate::index::{Edit, Index};
use crate::plan::{Path, Peer, Route};

/// Whether a peer is the one ready attachment that names its interface.
pub type OwnsInterface<'a> = &'a dyn Fn(&Peer) -> bool;

pub struct KernelRoutes {
    pub dataplane: Box<dyn Dataplane>,
    entries: HashMap<RouteId, Entry>,
    /// The routes that each policy must try again.
    failures: Index<Key, RouteId>,
    /// The claimants of routes that went in or out of the kernel.
    changed: BTreeSet<Key>,
}

struct Entry {
    /// All with the same path.
    claimants: BTreeMap<Key, Arc<Route>>,
    state: Result<(), NotInstalled>,
}

impl KernelRoutes {
    pub fn new(dataplane: Box<dyn Dataplane>) -> Self {
        Self {
            dataplane,
            entries: HashMap::new(),
            failures: Index::default(),
            changed: BTreeSet::new(),
        }
    }

    pub fn state(&self, policy: &Key, route: &Route) -> Result<(), NotInstalled> {
        let entry = self
            .entries
            .get(&RouteId::of(&route.path))
            .filter(|entry| entry.claimants.contains_key(policy));
        entry.map_or(Err(NotInstalled::Pending), |entry| entry.state.clone())
    }

    /// One reason why the policy needs a retry, if it does.
    pub fn failure(&self, policy: &Key) -> Option<NotInstalled> {
        self.failures.get(policy).find_map(|id| self.entries.get(id)?.state.clone().err())
    }

    pub fn take_changed(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.changed)
    }

    pub fn claim(&mut self, policy: &Key, route: Arc<Route>, owns: OwnsInterface<'_>) {
        let id = RouteId::of(&route.path);
        let entry = Entry { claimants: BTreeMap::new(), state: Err(NotInstalled::Pending) };
        let entry = self.entries.entry(id.clone()).or_insert(entry);
        // Claimants that disagree with a fresh plan are stale and queued. Their paths must not come
        // back if this one lets go first.
        entry.claimants.retain(|_, other| other.path == route.path);
        if entry.claimants.insert(policy.clone(), route).is_none() {
            self.changed.insert(policy.clone());
        }
        self.sync(policy, &id, owns);
    }

    pub fn release(&mut self, policy: &Key, id: &RouteId, owns: OwnsInterface<'_>) {
        if self.entries.get_mut(id).and_then(|entry| entry.claimants.remove(policy)).is_some() {
            self.sync(policy, id, owns);
        }
    }

    pub fn retry(&mut self, policy: &Key, owns: OwnsInterface<'_>) {
        for id in self.failures.get(policy).cloned().collect::<Vec<_>>() {
            self.sync(policy, &id, owns);
        }
    }

    /// Brings the kernel in line with the claimants. A failure is `policy`'s to retry.
    fn sync(&mut self, policy: &Key, id: &RouteId, owns: OwnsInterface<'_>) {
        let Some(entry) = self.entries.get_mut(id) else {
            return self.failures.edit(Edit::Remove, policy, id);
        };
        let deadlines: Option<Vec<_>> =
            entry.claimants.values().map(|route| route.valid_until).collect();
        let valid_until = deadlines.and_then(|deadlines| deadlines.into_iter().max());
        let state =
            match entry.claimants.values().next().map(|route| usable_part(&route.path, owns)) {
                Some(Ok(path)) => self.dataplane.install(&path, valid_until),
                Some(Err(shared)) => self.dataplane.remove(id).and(Err(shared)),
                None => self.dataplane.remove(id),
            };
        self.failures.edit(
            Edit::when(state.as_ref().is_err_and(NotInstalled::is_failure)),
            policy,
            id,
        );
        if state.is_ok() != entry.state.is_ok() {
            self.changed.extend(entry.claimants.keys().cloned());
        }
        entry.state = state;
        if entry.claimants.is_empty() && entry.state.is_ok() {
            self.entries.remove(id);
        }
    }
}

/// The path without the producers that share their interface.
fn usable_part<'a>(path: &'a Path, owns: OwnsInterface<'_>) -> Result<Cow<'a, Path>, NotInstalled> {
    let shared =
        |peer: &Peer| NotInstalled::SharedInterface(peer.interface.clone().unwrap_or_default());
    if !owns(&path.consumer) {
        return Err(shared(&path.consumer));
    }
    let Some(first) = path.producers.iter().find(|producer| !owns(&producer.peer)) else {
        return Ok(Cow::Borrowed(path));
    };
    let producers: Vec<_> =
        path.producers.iter().filter(|producer| owns(&producer.peer)).cloned().collect();
    if producers.is_empty() {
        Err(shared(&first.peer))
    } else {
        Ok(Cow::Owned(Path { producers, ..path.clone() }))
    }
}
