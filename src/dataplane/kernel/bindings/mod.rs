//! Which device is each workload's.

mod resolve;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::guards::Guards;
use super::interfaces::Interfaces;
use super::layout::{Guard, Workload};
use super::table::Table;
use super::veths::Veths;
use crate::dataplane::{Device, LinkEvent, NotInstalled, Via};
use crate::model::index::Index;
use crate::model::key::fingerprint;
use crate::model::{Binding, Name, WorkloadId};

pub struct Bindings {
    pub interfaces: Interfaces,
    table: Table<u64, Workload>,
    veths: Veths,
    bound: HashMap<WorkloadId, Bound>,
    by_interface: Index<Name, WorkloadId>,
    /// By ifindex.
    pods: HashMap<u32, WorkloadId>,
    /// Pods that lost their veth to one that the runtime vouched for.
    displaced: Vec<WorkloadId>,
    /// Pods whose objects have gone, and of whose sandboxes only the veths can tell. They keep their
    /// connections as producers.
    deleted: HashMap<WorkloadId, Workload>,
    /// Those that sets or entrances name, whether or not they are bound yet.
    awaited: HashSet<u64>,
    /// A workload has gone or moved since this was last cleared.
    pub has_withdrawn: bool,
}

struct Bound {
    binding: Binding,
    /// The interface that is kept hooked for it.
    interface: Option<Name>,
    /// The ifindex that a pod has, or last had.
    veth: u32,
    /// Requests come to it, so its other end is worth knowing. Any pod may get them from the tunnel.
    is_producer: bool,
    /// A set or a route has named it.
    is_member: bool,
    /// The ID of an interface of its that is known to be no bystander.
    concerned: Option<u32>,
    entry: Result<Workload, NotInstalled>,
    /// The last try to find its device failed, and it keeps the one that it had.
    is_stale: bool,
    /// The status under which it last had a veth. Only a later one can lead to another.
    spent: Option<u64>,
    sources: Vec<Guard>,
    /// What a sandbox had when it was first seen, if nobody has said what it was given.
    first_addresses: Option<Box<[IpAddr]>>,
}

impl Bound {
    fn status(&self) -> u64 {
        fingerprint((&self.binding.place, &self.binding.addresses))
    }

    fn concern(&mut self, interface: u32, interfaces: &mut Interfaces) -> Result<(), NotInstalled> {
        if let Some(name) = self.interface.as_ref().filter(|_| self.concerned != Some(interface)) {
            interfaces.concern(name)?;
            self.concerned = Some(interface);
        }
        Ok(())
    }

    fn ids(&self, own: WorkloadId) -> impl Iterator<Item = u64> + use<> {
        [own].into_iter().chain(self.binding.alias).map(|id| id.0)
    }
}

impl Bindings {
    pub fn new(table: Table<u64, Workload>, interfaces: Interfaces) -> std::io::Result<Self> {
        let (bound, by_interface, pods, displaced, deleted, awaited, has_withdrawn) =
            Default::default();
        Ok(Self {
            interfaces,
            table,
            veths: Veths::open()?,
            bound,
            by_interface,
            pods,
            displaced,
            deleted,
            awaited,
            has_withdrawn,
        })
    }

    /// The ID of the workload's interface.
    pub fn hop(&self, workload: WorkloadId) -> Result<u64, NotInstalled> {
        let bound = self.bound.get(&workload).ok_or(NotInstalled::NoSandbox)?;
        bound.entry.as_ref().map(|entry| entry.interface.into()).map_err(Clone::clone)
    }

    pub fn device(&self, workload: WorkloadId) -> Option<Device> {
        self.interfaces.device(self.bound.get(&workload)?.interface.as_ref()?)
    }

    /// Whether its interface is still being hooked.
    pub fn is_pending(&self, workload: WorkloadId) -> bool {
        self.index(workload).is_some_and(|index| self.interfaces.attacher().is_pending(index))
    }

    fn index(&self, workload: WorkloadId) -> Option<u32> {
        self.interfaces.index(self.bound.get(&workload)?.interface.as_ref()?)
    }

    /// By this agent or an earlier one.
    pub fn is_entered(&self, workload: WorkloadId) -> bool {
        self.table.get(&workload.0).is_some()
    }

    pub fn vouch(&mut self, id: WorkloadId, is_vouched: bool) -> Result<(), NotInstalled> {
        let name = self.bound.get(&id).and_then(|bound| bound.interface.as_ref());
        name.map_or(Ok(()), |name| self.interfaces.vouch(name, id, is_vouched))
    }

    pub fn checks_source(&self, workload: WorkloadId) -> bool {
        self.bound.get(&workload).is_some_and(|bound| bound.binding.checks_source)
    }

    pub fn bind(
        &mut self,
        id: WorkloadId,
        binding: Option<Binding>,
        guards: &mut Guards,
    ) -> Result<(), NotInstalled> {
        let Some(binding) = binding else { return self.unbind(id, guards) };
        match self.bound.get_mut(&id) {
            Some(old) if old.binding == binding && old.entry.is_ok() && !old.is_stale => {
                return Ok(());
            }
            Some(old) => {
                if let Some(alias) = old.binding.alias.filter(|&alias| Some(alias) != binding.alias)
                {
                    self.table.delete(&alias.0)?;
                }
                old.first_addresses.take_if(|_| old.binding.place != binding.place);
                old.binding = binding;
            }
            None => {
                self.deleted.remove(&id);
                let (entry, sources) = (Err(NotInstalled::Pending), Vec::new());
                let is_producer = binding.place.is_pod();
                let new = Bound {
                    binding,
                    interface: None,
                    veth: 0,
                    is_producer,
                    is_member: false,
                    concerned: None,
                    entry,
                    is_stale: false,
                    spent: None,
                    sources,
                    first_addresses: None,
                };
                self.bound.insert(id, new);
            }
        }
        self.resolve(id, guards)
    }

    fn unbind(&mut self, id: WorkloadId, guards: &mut Guards) -> Result<(), NotInstalled> {
        let Some(mut bound) = self.bound.remove(&id) else { return Ok(()) };
        self.keep_hooked(id, &mut bound, None);
        self.pods.retain(|_, pod| *pod != id);
        guards.release(&bound.sources);
        if let Ok(entry) = &bound.entry
            && bound.binding.place.is_unreported()
        {
            self.deleted
                .extend(bound.ids(id).map(|id| (WorkloadId(id), Workload { id, ..*entry })));
            return Ok(());
        }
        self.has_withdrawn = true;
        bound.ids(id).try_for_each(|id| self.table.delete(&id))
    }

    /// Forgets the deleted pods that fail the test.
    fn keep_deleted(&mut self, mut keeps: impl FnMut(&Interfaces, &Workload) -> bool) {
        for (id, _) in self.deleted.extract_if(|_, entry| !keeps(&self.interfaces, entry)) {
            self.has_withdrawn = true;
            // The audit deletes what this cannot.
            let _ = self.table.delete(&id.0);
        }
    }

    /// `named` has the producers that sets and entrances name now.
    pub fn tidy(&mut self, named: impl Iterator<Item = u64>) {
        self.awaited = named.collect();
        self.interfaces.tidy();
        self.keep_deleted(is_plugged_in);
    }

    /// Comes before any route or guard of the workload's.
    pub fn concern(&mut self, id: WorkloadId) -> Result<(), NotInstalled> {
        let Some(bound) = self.bound.get_mut(&id) else { return Ok(()) };
        bound
            .entry
            .clone()
            .map_or(Ok(()), |entry| bound.concern(entry.interface, &mut self.interfaces))
    }

    /// Comes before anything that lets requests reach the workload, which may go by its alias here.
    pub fn await_requests(&mut self, id: WorkloadId) -> Result<(), NotInstalled> {
        if self.awaited.contains(&id.0) {
            return Ok(());
        }
        let link = self.table.get(&id.0).and_then(|entry| self.interfaces.with_id(entry.interface));
        link.map(|link| link.name.clone()).map_or(Ok(()), |name| self.interfaces.concern(&name))?;
        self.awaited.insert(id.0);
        Ok(())
    }

    /// Readies a workload for requests. It also tries again if binding it had failed.
    pub fn make_producer(&mut self, id: WorkloadId, guards: &mut Guards) {
        let Some(bound) = self.bound.get_mut(&id) else { return };
        bound.is_producer = true;
        if !std::mem::replace(&mut bound.is_member, true)
            || bound.is_stale
            || bound.entry.as_ref().is_err_and(NotInstalled::is_failure)
        {
            let _ = self.resolve(id, guards);
        }
    }

    pub fn apply(&mut self, event: LinkEvent, guards: &mut Guards) -> Vec<Via> {
        let changed = self.interfaces.apply(event);
        if !changed.is_empty() {
            self.keep_deleted(is_plugged_in);
        }
        self.follow(changed, guards)
    }

    fn on(&self, interfaces: &[Via]) -> impl Iterator<Item = WorkloadId> {
        let names = interfaces
            .iter()
            .filter_map(|via| if let Via::Interface(name) = via { Some(name) } else { None });
        names.flat_map(|name| self.by_interface.get(name)).copied()
    }

    /// Finds the devices of the workloads on these interfaces again.
    pub fn follow(&mut self, mut changed: Vec<Via>, guards: &mut Guards) -> Vec<Via> {
        let mut workloads = std::mem::take(&mut self.displaced);
        workloads.extend(self.on(&changed));
        for id in workloads {
            let _ = self.resolve(id, guards);
            changed.extend(
                self.bound
                    .get(&id)
                    .filter(|bound| bound.binding.place.is_pod())
                    .map(|_| Via::Pod(id)),
            );
        }
        changed
    }

    /// Makes the map hold exactly what was written, and returns how many entries differed.
    pub fn repair(&mut self) -> usize {
        let entries = self.bound.iter().flat_map(|(&id, bound)| {
            let entry = bound.entry.as_ref().ok();
            bound.ids(id).filter_map(move |id| Some((id, Workload { id, ..*entry? })))
        });
        let deleted = self.deleted.iter().map(|(id, entry)| (id.0, *entry));
        self.table.restore(&deleted.chain(entries).collect())
    }
}

fn is_plugged_in(interfaces: &Interfaces, entry: &Workload) -> bool {
    interfaces.with_id(entry.interface).is_some()
}
