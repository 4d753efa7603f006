//! Tracks the node's links, and keeps hooked the ones that attachments name and the fabric's.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tracing::warn;

use super::LINGER;
use super::hooks::{Attached, Hooks};
use super::maps::Role;
use crate::api::Name;
use crate::dataplane::{Device, Link, LinkEvent, NotInstalled, Via};

pub struct Interfaces {
    hooks: Hooks,
    fabric: Vec<Name>,
    named: HashSet<Name>,
    /// By ifindex, so that the late news of a link's removal cannot hit its namesake.
    links: HashMap<u32, Link>,
    indexes: HashMap<Name, u32>,
    hooked: HashMap<u32, Hooked>,
    /// Until the first pass is over, the links keep running the programs that they had.
    has_taken_over: bool,
}

struct Hooked {
    id: u32,
    unwanted_since: Option<Instant>,
}

impl Interfaces {
    pub fn new(hooks: Hooks, fabric: Vec<Name>) -> Self {
        let (named, links, indexes, hooked) = Default::default();
        Self { hooks, fabric, named, links, indexes, hooked, has_taken_over: false }
    }

    pub fn hooked(&self) -> usize {
        self.hooked.len()
    }

    pub fn device(&self, name: &str) -> Option<Device> {
        let Link { index, bridge, .. } = self.link(name)?;
        Some(Device { index: bridge.unwrap_or(*index), id: self.hooked.get(index)?.id })
    }

    /// The ID of a workload's interface, which is hooked now if it was not yet.
    pub fn id_of(&mut self, name: &Name) -> Result<u32, NotInstalled> {
        if self.fabric.contains(name) {
            return Err(NotInstalled::SharedInterface(name.clone()));
        }
        self.hook(name)
    }

    pub fn require_fabric(&mut self) -> Result<(), NotInstalled> {
        if self.fabric.iter().any(|name| self.device(name).is_some()) {
            Ok(())
        } else {
            self.choose_uplink()
        }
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
        let is_altered = old.is_some_and(|old| (old.mtu, old.bridge) != (link.mtu, link.bridge));
        if is_altered && self.hooked.contains_key(&link.index) {
            report(self.hooks.register(&link, self.role(&link.name)));
        }
        self.hook_early(&link.name);
        changed
    }

    fn forget(&mut self, index: u32) -> Option<Name> {
        let link = self.links.remove(&index)?;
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
        } else if self.named.contains(name) {
            report(self.hook(name));
        }
    }

    fn hook(&mut self, name: &Name) -> Result<u32, NotInstalled> {
        let link =
            self.link(name).cloned().ok_or_else(|| NotInstalled::NoInterface(name.clone()))?;
        if let Some(hooked) = self.hooked.get_mut(&link.index) {
            hooked.unwanted_since = None;
            return Ok(hooked.id);
        }
        let id = self.hooks.register(&link, self.role(name))?;
        if self.has_taken_over {
            self.hooks.attach(&link, self.role(name))?;
        }
        self.hooked.insert(link.index, Hooked { id, unwanted_since: None });
        Ok(id)
    }

    /// Receives on every fabric interface, and sends on the first that is running.
    fn choose_uplink(&mut self) -> Result<(), NotInstalled> {
        let mut best = Err(NotInstalled::NoFabric);
        for name in self.fabric.clone().iter().rev() {
            let is_running = self.link(name).is_some_and(|link| link.running);
            let id = self.hook(name);
            if best.is_err() || id.is_ok() && is_running {
                best = id;
            }
        }
        let id = best?;
        self.hooks.set_uplink(id)
    }

    /// Moves every hooked interface to this agent's programs. Of an earlier agent's other interfaces,
    /// the workloads' linger, to catch late replies, and the rest are unhooked. Returns those that failed.
    pub fn take_over(&mut self) -> Vec<Via> {
        for index in self.hooks.known() {
            if !self.hooked.contains_key(&index)
                && let Some(link) = self.links.get(&index)
                && self.hooks.is_workloads(index)
                && let Ok(id) = self.hooks.register(link, Role::Workload)
            {
                self.hooked.insert(index, Hooked { id, unwanted_since: None });
            }
        }
        self.has_taken_over = true;
        let mut failed = Vec::new();
        for link in self.hooked_links() {
            if self.hooks.attach(&link, self.role(&link.name)).is_err() {
                self.hooked.remove(&link.index);
                failed.push(self.via(link.name));
            }
        }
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
        for link in self.hooked_links() {
            if self.hooks.attach(&link, self.role(&link.name)) == Ok(Attached::Afresh) {
                warn!(interface = ?link.name, "the program was missing from an interface");
                repairs += 1;
            }
        }
        repairs
    }

    pub fn tidy(&mut self) {
        self.hooked.retain(|index, hooked| {
            let name = self.links.get(index).map(|link| &link.name);
            let is_wanted =
                name.is_some_and(|name| self.named.contains(name) || self.fabric.contains(name));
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

    fn role(&self, name: &Name) -> Role {
        if self.fabric.contains(name) { Role::Fabric } else { Role::Workload }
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
