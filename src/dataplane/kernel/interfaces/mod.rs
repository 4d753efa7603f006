//! Keeps hooked the workloads' interfaces, the fabric's and the tunnel.

mod enclosures;
mod events;
mod upkeep;
mod uplink;

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tracing::warn;

use super::attacher::Attacher;
use super::hooks::Hooks;
use super::layout::INTERFACE_UNCONCERNED;
use super::maps::Program;
use super::settings::SettingsMap;
use super::tunnel;
use crate::dataplane::{Device, Link, NotInstalled, Via};
use crate::model::{Name, WorkloadId};

pub struct Interfaces {
    hooks: Hooks,
    settings: SettingsMap,
    fabric: Vec<Name>,
    /// The ifindex of the fabric interface that is sent on.
    uplink: Option<u32>,
    named: HashSet<Name>,
    /// By ifindex, so that the late news of a link's removal cannot hit its namesake.
    links: HashMap<u32, Link>,
    indexes: HashMap<Name, u32>,
    hooked: HashMap<u32, Hooked>,
    /// Until the first pass is over, the links keep running the programs that they had.
    has_taken_over: bool,
    /// The links that could not be hooked in the background. Their next try is made at once, so that
    /// whoever needs them gets the error.
    troubled: HashSet<u32>,
    /// The ifindex of each confined pod's own veth, by the ID of its namespace.
    confined: HashMap<i32, u32>,
}

struct Hooked {
    id: u32,
    /// What goes to it is watched too.
    is_producers: bool,
    unwanted_since: Option<Instant>,
}

impl Hooked {
    fn new(id: u32) -> Self {
        Self { id, is_producers: false, unwanted_since: None }
    }
}

impl Interfaces {
    pub fn new(hooks: Hooks, settings: SettingsMap, fabric: Vec<Name>) -> Self {
        let (named, links, indexes, hooked, uplink, has_taken_over, troubled, confined) =
            Default::default();
        Self {
            hooks,
            settings,
            fabric,
            uplink,
            named,
            links,
            indexes,
            hooked,
            has_taken_over,
            troubled,
            confined,
        }
    }

    pub fn attacher(&self) -> &Attacher {
        &self.hooks.attacher
    }

    pub fn index(&self, name: &str) -> Option<u32> {
        self.indexes.get(name).copied()
    }

    /// The interfaces that have been hooked in the background, and those for which that failed.
    pub fn take_hooked(&mut self) -> [Vec<Via>; 2] {
        let (mut hooked, mut failed) = (Vec::new(), Vec::new());
        for (index, succeeded) in self.hooks.attacher.take_finished() {
            match self.links.get(&index).map(|link| Via::Interface(link.name.clone())) {
                None => self.hooks.remove(index),
                Some(via) if succeeded => hooked.push(via),
                Some(via) => {
                    self.hooked.remove(&index);
                    self.troubled.insert(index);
                    failed.push(via);
                }
            }
        }
        [hooked, failed]
    }

    /// Does at once what is still to be done for a producer's link.
    pub fn finish_hooking(&mut self, link: &Link) -> Result<(), NotInstalled> {
        let programs = [Program::FromWorkload, Program::TowardWorkload].into_iter();
        let is_pending = self.hooks.attacher.is_pending(link.index);
        programs
            .filter(|_| is_pending)
            .try_for_each(|program| self.hooks.attach(link, program).map(drop))
    }

    /// A workload's routes can be written meanwhile.
    fn attach(&mut self, link: &Link, program: Program) -> Result<(), NotInstalled> {
        let is_workloads = matches!(program, Program::FromWorkload | Program::TowardWorkload);
        if is_workloads && self.has_taken_over && !self.troubled.contains(&link.index) {
            self.hooks.attach_soon(link, program);
            return Ok(());
        }
        self.hooks.attach(link, program).map(drop)
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values()
    }

    /// The link that has this ID in the maps, whichever agent gave it.
    pub fn with_id(&self, id: u32) -> Option<&Link> {
        self.links.get(&self.hooks.index_of(id)?)
    }

    pub fn hooked(&self) -> usize {
        self.hooked.len()
    }

    pub fn device(&self, name: &str) -> Option<Device> {
        let Link { index, bridge, .. } = self.link(name)?;
        Some(Device { index: bridge.unwrap_or(*index), id: self.hooked.get(index)?.id })
    }

    /// A workload's interface and its ID. It is hooked now if it was not yet.
    pub fn serve(
        &mut self,
        name: &Name,
        workload: WorkloadId,
        is_producer: bool,
    ) -> Result<(Link, u32), NotInstalled> {
        if self.program(name) != Program::FromWorkload {
            return Err(NotInstalled::SharedInterface(name.clone()));
        }
        let (link, id) = self.hook(name)?;
        self.hooks.set_workload(link.index, workload.0)?;
        if is_producer && self.hooked.get(&link.index).is_some_and(|hooked| !hooked.is_producers) {
            self.attach(&link, Program::TowardWorkload)?;
            self.hooked.entry(link.index).and_modify(|hooked| hooked.is_producers = true);
        }
        Ok((link, id))
    }

    pub fn vouch(
        &mut self,
        name: &str,
        workload: WorkloadId,
        is_vouched: bool,
    ) -> Result<(), NotInstalled> {
        self.index(name).map_or(Ok(()), |index| self.hooks.vouch(index, workload.0, is_vouched))
    }

    /// From now on its packets are looked at, for as long as it lasts.
    pub fn concern(&mut self, name: &str) -> Result<(), NotInstalled> {
        self.index(name)
            .map_or(Ok(()), |index| self.hooks.set_standing(index, INTERFACE_UNCONCERNED, false))
    }

    pub fn set_named(&mut self, name: &Name, named: bool) {
        if named {
            self.named.insert(name.clone());
            self.hook_early(name);
        } else {
            self.named.remove(name);
        }
    }

    /// Hooks a wanted interface before any route needs it. A failure is met again, and retried, by
    /// the first route that does.
    fn hook_early(&mut self, name: &Name) {
        if self.fabric.contains(name) {
            report(self.choose_uplink());
        } else if name == tunnel::DEVICE {
            report(
                self.hook(name)
                    .and_then(|(_, id)| self.settings.change(|settings| settings.tunnel = id)),
            );
        } else if self.named.contains(name) || tunnel::is_device(name) {
            report(self.hook(name));
        }
    }

    fn hook(&mut self, name: &Name) -> Result<(Link, u32), NotInstalled> {
        let link =
            self.link(name).cloned().ok_or_else(|| NotInstalled::NoInterface(name.clone()))?;
        if let Some(hooked) = self.hooked.get_mut(&link.index) {
            hooked.unwanted_since = None;
            return Ok((link, hooked.id));
        }
        let id = self.hooks.register(&link, self.program(name))?;
        if self.has_taken_over {
            self.attach(&link, self.program(name))?;
        }
        self.hooked.insert(link.index, Hooked::new(id));
        Ok((link, id))
    }

    fn link(&self, name: &str) -> Option<&Link> {
        self.links.get(self.indexes.get(name)?)
    }

    fn program(&self, name: &Name) -> Program {
        match name.as_str() {
            tunnel::DEVICE => Program::FromTunnel,
            _ if tunnel::is_device(name) => Program::FromWireguard,
            _ if self.fabric.contains(name) => Program::FromFabric,
            _ => Program::FromWorkload,
        }
    }

    fn via(&self, name: Name) -> Via {
        if self.fabric.contains(&name) { Via::Fabric } else { Via::Interface(name) }
    }
}

fn report<T>(result: Result<T, NotInstalled>) {
    if let Some(error) = result.err().filter(NotInstalled::is_failure) {
        warn!(%error, "cannot prepare an interface");
    }
}
