//! Tracks the node's links, and keeps hooked the workloads', the fabric's and the tunnel.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tracing::warn;

use super::LINGER;
use super::attacher::{Attached, Attacher};
use super::hooks::Hooks;
use super::maps::Program;
use super::switches::Switches;
use super::tunnel;
use crate::api::Name;
use crate::dataplane::{Device, Link, LinkEvent, NotInstalled, Via};
use crate::route::WorkloadId;

pub struct Interfaces {
    hooks: Hooks,
    switches: Switches,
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
    pub fn new(hooks: Hooks, switches: Switches, fabric: Vec<Name>) -> Self {
        let (named, links, indexes, hooked, uplink, has_taken_over, troubled) = Default::default();
        Self {
            hooks,
            switches,
            fabric,
            uplink,
            named,
            links,
            indexes,
            hooked,
            has_taken_over,
            troubled,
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
        programs.filter(|_| is_pending).try_for_each(|it| self.hooks.attach(link, it).map(drop))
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
        if is_producer && self.hooked.get(&link.index).is_some_and(|it| !it.is_producers) {
            self.attach(&link, Program::TowardWorkload)?;
            self.hooked.entry(link.index).and_modify(|it| it.is_producers = true);
        }
        Ok((link, id))
    }

    /// The ifindex of the fabric interface that is sent on.
    pub fn uplink(&mut self) -> Result<u32, NotInstalled> {
        self.uplink
            .filter(|index| self.hooked.contains_key(index))
            .map_or_else(|| self.choose_uplink(), Ok)
    }

    pub fn set_named(&mut self, name: &Name, named: bool) {
        if named {
            self.named.insert(name.clone());
            self.hook_early(name);
        } else {
            self.named.remove(name);
        }
    }

    pub fn apply(&mut self, event: LinkEvent) -> Vec<Via> {
        let names = match event {
            LinkEvent::Changed(link) => self.update(link),
            LinkEvent::Gone(index) => self.forget(index).into_iter().collect(),
            LinkEvent::Listed(links) => self.resync(links),
            LinkEvent::Rerouted => Vec::new(),
        };
        names.into_iter().map(|name| self.via(name)).collect()
    }

    /// Returns the names that now stand for another device, or for none.
    fn update(&mut self, link: Link) -> Vec<Name> {
        let old = self.links.insert(link.index, link.clone());
        let mut changed = Vec::new();
        if let Some(old) = old.as_ref().filter(|old| old.name != link.name) {
            changed.extend(self.unname(old));
        }
        if self.indexes.insert(link.name.clone(), link.index) != Some(link.index) {
            changed.push(link.name.clone());
        }
        let shape = |link: &Link| (link.mtu, link.bridge, link.peer);
        if old.as_ref().is_some_and(|old| shape(old) != shape(&link))
            && self.hooked.contains_key(&link.index)
        {
            report(self.hooks.register(&link, self.program(&link.name)));
        }
        if old.is_some_and(|old| old.peer != link.peer) {
            changed.push(link.name.clone());
        }
        self.hook_early(&link.name);
        changed
    }

    fn forget(&mut self, index: u32) -> Option<Name> {
        let link = self.links.remove(&index)?;
        self.troubled.remove(&index);
        if self.hooked.remove(&index).is_some() {
            self.hooks.remove(index);
        }
        self.unname(&link)
    }

    fn unname(&mut self, link: &Link) -> Option<Name> {
        if self.indexes.get(&link.name) != Some(&link.index) {
            return None;
        }
        self.indexes.remove(&link.name);
        self.hook_early(&link.name);
        Some(link.name.clone())
    }

    fn resync(&mut self, links: Vec<Link>) -> Vec<Name> {
        let present: HashSet<u32> = links.iter().map(|link| link.index).collect();
        let was_replaced = |index| {
            self.hooked.get(&index).is_some_and(|hooked| self.hooks.id_of(index) != Some(hooked.id))
        };
        let gone: Vec<u32> = self
            .links
            .keys()
            .copied()
            .filter(|&index| !present.contains(&index) || was_replaced(index))
            .collect();
        let mut changed: Vec<Name> =
            gone.into_iter().filter_map(|index| self.forget(index)).collect();
        changed.extend(links.into_iter().flat_map(|link| self.update(link)));
        changed
    }

    /// Hooks a wanted interface before any route needs it. A failure is met again, and retried, by
    /// the first route that does.
    fn hook_early(&mut self, name: &Name) {
        if self.fabric.contains(name) {
            report(self.choose_uplink());
        } else if name == tunnel::DEVICE {
            report(self.hook(name).and_then(|(_, id)| self.switches.change(|it| it.tunnel = id)));
        } else if self.named.contains(name) {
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

    /// Receives on every fabric interface, and sends on the first that is running.
    fn choose_uplink(&mut self) -> Result<u32, NotInstalled> {
        let mut best = Err(NotInstalled::NoFabric);
        for name in self.fabric.clone().iter().rev() {
            let is_running = self.link(name).is_some_and(|link| link.running);
            let hooked = self.hook(name);
            if best.is_err() || hooked.is_ok() && is_running {
                best = hooked;
            }
        }
        let (link, id) = best?;
        self.switches.change(|it| it.uplink = id)?;
        Ok(*self.uplink.insert(link.index))
    }

    /// Moves every hooked interface to this agent's programs. Of an earlier agent's other interfaces,
    /// the workloads' linger, to catch late replies, and the rest are unhooked. Returns those that failed.
    pub fn take_over(&mut self) -> Vec<Via> {
        for index in self.hooks.known() {
            if !self.hooked.contains_key(&index)
                && let Some(link) = self.links.get(&index)
                && self.hooks.is_workloads(index)
                && let Ok(id) = self.hooks.register(link, Program::FromWorkload)
            {
                self.hooked.insert(index, Hooked::new(id));
            }
        }
        self.has_taken_over = true;
        // With new maps, a request and its reply must not meet programs of different layouts. So ours
        // lie dormant on every interface, and wake at once.
        let is_dormant = self.switches.get().is_dormant != 0;
        let attach = if is_dormant { Hooks::stage } else { Hooks::attach };
        if !is_dormant {
            self.hooks.replace_former();
        }
        let mut failed = Vec::new();
        for link in self.hooked_links() {
            let program = self.program(&link.name);
            if attach(&mut self.hooks, &link, program).is_err() {
                self.hooked.remove(&link.index);
                failed.push(self.via(link.name));
            }
        }
        report(self.switches.change(|it| it.is_dormant = 0));
        self.hooks.replace_former();
        for index in self.hooks.known() {
            if !self.hooked.contains_key(&index) {
                self.hooks.remove(index);
            }
        }
        failed
    }

    /// Attaches the program again wherever someone removed it. Returns how often that was.
    pub fn repair(&mut self) -> usize {
        let mut repairs = 0;
        // What is being hooked is not missing, and waiting for the programs would hold up the agent.
        let is_idle = self.hooks.attacher.is_idle();
        for link in self.hooked_links().into_iter().filter(|_| is_idle) {
            if self.hooks.attacher.is_pending(link.index) {
                continue;
            }
            let is_producers = self.hooked.get(&link.index).is_some_and(|it| it.is_producers);
            let egress = is_producers.then_some(Program::TowardWorkload);
            for program in [self.program(&link.name)].into_iter().chain(egress) {
                if self.hooks.attach(&link, program) == Ok(Attached::Afresh) {
                    warn!(interface = ?link.name, "the program was missing from an interface");
                    repairs += 1;
                }
            }
        }
        repairs
    }

    pub fn tidy(&mut self) {
        self.hooked.retain(|index, hooked| {
            let name = self.links.get(index).map(|link| &link.name);
            let is_wanted = name.is_some_and(|name| {
                self.named.contains(name) || self.fabric.contains(name) || name == tunnel::DEVICE
            });
            let stays = is_wanted
                || hooked.unwanted_since.get_or_insert_with(Instant::now).elapsed() < LINGER;
            if !stays {
                self.hooks.remove(*index);
            }
            stays
        });
    }

    fn link(&self, name: &str) -> Option<&Link> {
        self.links.get(self.indexes.get(name)?)
    }

    fn program(&self, name: &Name) -> Program {
        match name.as_str() {
            tunnel::DEVICE => Program::FromTunnel,
            _ if self.fabric.contains(name) => Program::FromFabric,
            _ => Program::FromWorkload,
        }
    }

    fn via(&self, name: Name) -> Via {
        if self.fabric.contains(&name) { Via::Fabric } else { Via::Interface(name) }
    }

    fn hooked_links(&self) -> Vec<Link> {
        self.hooked.keys().filter_map(|index| self.links.get(index)).cloned().collect()
    }
}

fn report<T>(result: Result<T, NotInstalled>) {
    if let Some(error) = result.err().filter(NotInstalled::is_failure) {
        warn!(%error, "cannot prepare an interface");
    }
}
