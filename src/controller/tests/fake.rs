//! A dataplane that remembers what it was asked, and can be made to fail.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::api::Name;
use crate::dataplane::{Dataplane, LinkEvent, NotInstalled, RouteId, Via};
use crate::plan::{Path, Peer};

#[derive(Clone, Default)]
pub struct Fake(pub Arc<Mutex<Kernel>>);

#[derive(Default)]
pub struct Kernel {
    pub routes: BTreeMap<RouteId, (Path, Option<Timestamp>)>,
    pub interfaces: BTreeSet<Name>,
    pub is_failing: bool,
    /// Every call that changed something, in order.
    pub operations: Vec<String>,
}

impl Dataplane for Fake {
    fn install(&mut self, path: &Path, valid_until: Option<Timestamp>) -> Result<(), NotInstalled> {
        let mut kernel = self.0.lock();
        let id = RouteId::of(path);
        let old = kernel.routes.remove(&id);
        let exists =
            |peer: &Peer| peer.interface.as_ref().is_none_or(|it| kernel.interfaces.contains(it));
        let mut path = path.clone();
        path.producers.retain(|producer| exists(&producer.peer));
        if !exists(&path.consumer) || path.producers.is_empty() {
            return Err(NotInstalled::NoInterface(Name::default()));
        }
        let new = (path, valid_until);
        if old.as_ref() != Some(&new) {
            if kernel.is_failing {
                return Err(NotInstalled::MapFull("routes"));
            }
            kernel.operations.push(format!("install {}", id.consumer));
        }
        kernel.routes.insert(id, new);
        Ok(())
    }

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled> {
        let mut kernel = self.0.lock();
        if kernel.is_failing && kernel.routes.contains_key(id) {
            return Err(NotInstalled::Kernel("out of order".into()));
        }
        if kernel.routes.remove(id).is_some() {
            kernel.operations.push(format!("remove {}", id.consumer));
        }
        Ok(())
    }

    fn verify(&mut self, id: &RouteId) -> bool {
        self.0.lock().routes.contains_key(id)
    }

    /// Each change makes the link appear or go.
    fn apply_link_event(&mut self, event: LinkEvent) -> Vec<Via> {
        let LinkEvent::Changed(link) = event else { return Vec::new() };
        let interfaces = &mut self.0.lock().interfaces;
        if !interfaces.remove(&link.name) {
            interfaces.insert(link.name.clone());
        }
        vec![Via::Interface(link.name)]
    }

    fn take_over(&mut self) -> Vec<Via> {
        self.0.lock().operations.push("sweep".into());
        Vec::new()
    }
}
