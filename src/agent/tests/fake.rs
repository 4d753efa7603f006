//! A dataplane that remembers what it was asked, and can be made to fail.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::dataplane::{
    Capacity, Counts, Dataplane, Device, LinkEvent, NotInstalled, Protection, Usage, Via,
};
use crate::model::index::Edit;
use crate::model::{
    Binding, Grant, Member, Name, NodeId, Place, Route, RouteId, SetId, TunnelEnd, WorkloadId,
};

#[derive(Clone, Default)]
pub struct Fake(pub Arc<Mutex<Kernel>>);

#[derive(Default)]
pub struct Kernel {
    pub routes: BTreeMap<RouteId, Route>,
    pub sets: BTreeMap<SetId, Vec<Member>>,
    pub bindings: BTreeMap<WorkloadId, Binding>,
    pub nodes: BTreeMap<NodeId, IpAddr>,
    pub interfaces: BTreeSet<Name>,
    pub entrances: BTreeSet<RouteId>,
    pub vouched: BTreeSet<WorkloadId>,
    pub fence: Vec<IpAddr>,
    pub capacity: Option<Capacity>,
    pub is_failing: bool,
    /// The routes that it refused to remove, and still has.
    pub stuck: BTreeSet<RouteId>,
    /// Every call that changed a route or a set, in order.
    pub operations: Vec<Operation>,
}

#[derive(Debug, PartialEq)]
pub enum Operation {
    Install(WorkloadId),
    Refuse(WorkloadId),
    Remove(WorkloadId),
    WriteSet,
    TakeOver,
}

impl Kernel {
    pub fn reach(&self, workload: WorkloadId) -> Result<(), NotInstalled> {
        match &self.bindings.get(&workload).ok_or(NotInstalled::NoSandbox)?.place {
            Place::Contested(name) => Err(NotInstalled::SharedInterface(name.clone())),
            Place::Interface(name) if !self.interfaces.contains(name) => {
                Err(NotInstalled::NoInterface(name.clone()))
            }
            _ => Ok(()),
        }
    }

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled> {
        if self.is_failing && self.routes.contains_key(id) {
            self.stuck.insert(*id);
            return Err(NotInstalled::Kernel("out of order".into()));
        }
        self.stuck.remove(id);
        self.entrances.remove(id);
        self.operations.extend(self.routes.remove(id).map(|_| Operation::Remove(id.consumer)));
        Ok(())
    }
}

impl Dataplane for Fake {
    fn bind(&mut self, workload: WorkloadId, binding: Option<Binding>) -> Result<(), NotInstalled> {
        let mut kernel = self.0.lock();
        kernel.bindings.remove(&workload);
        let Some(binding) = binding else {
            kernel.vouched.remove(&workload);
            return Ok(());
        };
        kernel.bindings.insert(workload, binding);
        kernel.reach(workload)
    }

    fn set_members(&mut self, set: SetId, members: &[Member]) -> Result<(), NotInstalled> {
        let (mut kernel, mut members) = (self.0.lock(), members.to_vec());
        members.sort_by_key(|member| (member.rank.unwrap_or(u8::MAX), member.workload));
        if members.is_empty() {
            kernel.sets.remove(&set);
        } else if kernel.sets.get(&set).is_none_or(|old| *old != members) {
            if kernel.is_failing {
                return Err(NotInstalled::MapFull("members"));
            }
            kernel.sets.insert(set, members);
            kernel.operations.push(Operation::WriteSet);
        }
        Ok(())
    }

    fn change_members(
        &mut self,
        set: SetId,
        members: &[Member],
        gone: &[WorkloadId],
    ) -> Result<(), NotInstalled> {
        let mut all = self.0.lock().sets.get(&set).cloned().unwrap_or_default();
        all.retain(|old| {
            !gone.contains(&old.workload) && members.iter().all(|new| new.workload != old.workload)
        });
        all.extend(members);
        self.set_members(set, &all)
    }

    fn shrink_set(&mut self, set: SetId, size: usize) -> Result<(), NotInstalled> {
        self.0.lock().sets.entry(set).and_modify(|members| members.truncate(size));
        Ok(())
    }

    fn set_node(&mut self, node: NodeId, end: Option<TunnelEnd>) -> Result<(), NotInstalled> {
        let nodes = &mut self.0.lock().nodes;
        nodes.remove(&node);
        nodes.extend(end.map(|end| (node, end.address)));
        Ok(())
    }

    fn set_fence(&mut self, addresses: Vec<IpAddr>) {
        self.0.lock().fence = addresses;
    }

    fn vouch(&mut self, workload: WorkloadId, is_vouched: bool) -> Result<(), NotInstalled> {
        Edit::when(is_vouched).apply(&mut self.0.lock().vouched, &workload);
        Ok(())
    }

    fn has_missed(&self, _: WorkloadId) -> bool {
        false
    }

    fn install(&mut self, id: &RouteId, route: &Route) -> Result<(), NotInstalled> {
        let mut kernel = self.0.lock();
        if route.entrance.is_some() {
            if kernel.is_failing && !kernel.entrances.contains(id) {
                return Err(NotInstalled::MapFull("guards"));
            }
            kernel.entrances.insert(*id);
            return Ok(());
        }
        if let Some(Err(why)) = id.inbound.is_none().then(|| kernel.reach(id.consumer)) {
            return kernel.remove(id).and(Err(why));
        }
        kernel.stuck.remove(id);
        let old = kernel.routes.remove(id);
        if old.as_ref() != Some(route) && kernel.is_failing {
            return Err(NotInstalled::MapFull("routes"));
        }
        if old.is_none_or(|old| old.access != route.access) {
            let operation =
                if route.access.is_some() { Operation::Install } else { Operation::Refuse };
            kernel.operations.push(operation(id.consumer));
        }
        kernel.routes.insert(*id, route.clone());
        route
            .hosts
            .iter()
            .map(|host| kernel.reach(host.workload))
            .reduce(Result::or)
            .unwrap_or(Ok(()))
    }

    fn arm_guards(&mut self) {}

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled> {
        self.0.lock().remove(id)
    }

    fn admits(&self, grant: Grant) -> bool {
        self.0.lock().routes.keys().any(|id| id.inbound == Some(grant))
    }

    fn verify(&mut self, id: &RouteId) -> bool {
        let kernel = self.0.lock();
        kernel.routes.contains_key(id) || kernel.entrances.contains(id)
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

    fn is_hooking(&self, _: WorkloadId) -> bool {
        false
    }

    fn take_hooked(&mut self) -> [Vec<Via>; 2] {
        Default::default()
    }

    fn take_over(&mut self) -> Vec<Via> {
        self.0.lock().operations.push(Operation::TakeOver);
        Vec::new()
    }

    fn sweep(&mut self) -> usize {
        0
    }

    fn tidy(&mut self) -> bool {
        false
    }

    fn device(&self, _: WorkloadId) -> Option<Device> {
        None
    }

    fn counts(&self, _: &RouteId) -> Option<Counts> {
        None
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }

    fn capacity(&self) -> Capacity {
        self.0.lock().capacity.unwrap_or(Capacity::UNBOUNDED)
    }

    fn protection(&self) -> Protection {
        Protection::default()
    }
}
