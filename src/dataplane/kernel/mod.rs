//! The eBPF dataplane: loads the programs in `../bpf`, hooks interfaces and writes routes.

mod encode;
mod flows;
mod guards;
mod hooks;
mod interfaces;
mod layout;
mod maps;
mod netlink;
mod pins;

#[cfg(test)]
mod header;

use std::collections::{HashMap, HashSet};
use std::path::Path as FilePath;
use std::time::Duration;

use anyhow::Context;
use aya::maps::{MapData, PerCpuArray};
use jiff::Timestamp;
use strum::IntoEnumIterator;
use tracing::{info, warn};

pub use flows::FlowSweeper;
pub use netlink::watch_links;
pub use pins::Pins;

use super::{Dataplane, Device, LinkEvent, NotInstalled, RouteId, Usage, Via};
use crate::api::Name;
use crate::clock::Shift;
use crate::plan::{Packets, Path};
use encode::Entries;
use guards::Guards;
use interfaces::Interfaces;
use layout::{Counters, Outcome, Route, RouteKey};
use maps::{Loaded, Table};

/// How long an unused hook or guard stays, to catch late replies. TCP resends for about 15 minutes.
const LINGER: Duration = Duration::from_mins(20);

pub struct Kernel {
    pins: Pins,
    interfaces: Interfaces,
    guards: Guards,
    routes: Table<RouteKey, Route>,
    counters: Table<u64, Counters>,
    outcomes: PerCpuArray<MapData, u64>,
    written: HashMap<RouteId, Written>,
    /// Two consumers can want one key while an interface passes from one to the other.
    owners: HashMap<RouteKey, RouteId>,
    max_routes: u32,
}

struct Written {
    entries: Entries,
    valid_until: Option<Timestamp>,
    /// False once the kernel was found to hold something else.
    intact: bool,
}

impl Kernel {
    /// Loads the programs and adopts the pinned maps. Nothing changes until routes are installed.
    pub fn open(
        pin_dir: &FilePath,
        max_routes: u32,
        fabric: Vec<Name>,
    ) -> anyhow::Result<(Self, FlowSweeper)> {
        maps::check_kernel()?;
        maps::check_capabilities()?;
        let pins = Pins::lock(pin_dir)?;
        let mut loaded = Loaded::open(&pins.prepare_maps(max_routes)?, max_routes)
            .context("cannot load the eBPF programs")?;
        let kernel = Self {
            guards: Guards::new(loaded.table("guards")?),
            routes: loaded.table("routes")?,
            counters: loaded.table("counters")?,
            outcomes: loaded.take("outcomes")?,
            written: HashMap::new(),
            owners: HashMap::new(),
            max_routes,
            interfaces: Interfaces::new(hooks::Hooks::new(loaded, pins.links())?, fabric),
            pins,
        };
        let sweeper = FlowSweeper::open(&kernel.pins.maps(max_routes))?;
        Ok((kernel, sweeper))
    }

    fn write(
        &mut self,
        id: &RouteId,
        path: &Path,
        valid_until: Option<Timestamp>,
    ) -> Result<(), NotInstalled> {
        let old = self.written.get(id);
        let deadline = match old {
            Some(old) if old.valid_until == valid_until => old.entries.route.deadline,
            _ => valid_until.map_or(u64::MAX, boot_time_of),
        };
        let entries = encode::encode(path, deadline, &mut self.interfaces)?;
        if old.is_some_and(|old| old.intact && old.entries == entries) {
            return Ok(());
        }
        let route = &entries.route;
        if let Some(previous) = self.owners.get(&route.key).filter(|&owner| owner != id).cloned() {
            self.remove(&previous)?;
        }

        self.guards.hold(&entries.guards)?;
        if let Err(error) = self.routes.set(&route.key, route) {
            self.guards.release(&entries.guards);
            return Err(error);
        }
        // A route without counts still works.
        if self.counters.get(&route.id).is_none()
            && self.counters.set(&route.id, &Counters::default()).is_err()
        {
            warn!(consumer = %id.consumer, "cannot count this route's packets");
        }
        self.guards.lift(&entries.unguarded);
        let (key, route_id) = (route.key, route.id);
        self.owners.insert(key, id.clone());
        if let Some(old) =
            self.written.insert(id.clone(), Written { entries, valid_until, intact: true })
        {
            self.retire(
                &old.entries,
                old.entries.route.key != key,
                old.entries.route.id != route_id,
            )?;
        }
        Ok(())
    }

    fn retire(
        &mut self,
        old: &Entries,
        its_key: bool,
        its_counters: bool,
    ) -> Result<(), NotInstalled> {
        self.guards.release(&old.guards);
        if its_key {
            self.owners.remove(&old.route.key);
            self.routes.delete(&old.route.key)?;
        }
        if its_counters {
            self.counters.delete(&old.route.id)?;
        }
        Ok(())
    }
}

impl Dataplane for Kernel {
    fn install(&mut self, path: &Path, valid_until: Option<Timestamp>) -> Result<(), NotInstalled> {
        let id = RouteId::of(path);
        self.write(&id, path, valid_until).or_else(|error| self.remove(&id).and(Err(error)))
    }

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled> {
        // The route is forgotten only once it is gone, so that a retry still knows its key.
        if let Some(written) = self.written.get(id) {
            self.routes.delete(&written.entries.route.key)?;
        }
        self.written.remove(id).map_or(Ok(()), |old| self.retire(&old.entries, true, true))
    }

    fn verify(&mut self, id: &RouteId) -> bool {
        let Some(written) = self.written.get_mut(id) else { return false };
        let Entries { route, guards, .. } = &written.entries;
        written.intact =
            self.routes.get(&route.key) == Some(*route) && self.guards.are_present(guards);
        written.intact
    }

    fn set_named(&mut self, interface: &Name, named: bool) {
        self.interfaces.set_named(interface, named);
    }

    fn apply_link_event(&mut self, event: LinkEvent) -> Vec<Via> {
        self.interfaces.apply(event)
    }

    fn take_over(&mut self) -> Vec<Via> {
        let unhooked = self.interfaces.take_over();
        let stale = self.sweep();
        if let Err(error) = self.pins.remove_other_maps(self.max_routes) {
            warn!(%error, "cannot remove the maps of another layout");
        }
        info!(routes = self.written.len(), stale, "took over the dataplane");
        unhooked
    }

    fn sweep(&mut self) -> usize {
        let ids: HashSet<u64> =
            self.written.values().map(|written| written.entries.route.id).collect();
        self.counters.retain(|id| ids.contains(id));
        self.guards.sweep();
        self.routes.retain(|key| self.owners.contains_key(key)) + self.interfaces.repair()
    }

    fn tidy(&mut self) {
        self.guards.tidy();
        self.interfaces.tidy();
    }

    fn device(&self, interface: &str) -> Option<Device> {
        self.interfaces.device(interface)
    }

    fn packets(&self, id: &RouteId) -> Option<Packets> {
        let Counters { requests, replies, drops } =
            self.counters.get(&self.written.get(id)?.entries.route.id)?;
        Some(Packets { requests, replies, drops })
    }

    fn usage(&self) -> Usage {
        let total = |outcome| {
            self.outcomes.get(&(outcome as u32), 0).map_or(0, |per_cpu| per_cpu.iter().sum())
        };
        Usage {
            packets: Outcome::iter().map(|outcome| (outcome.into(), total(outcome))).collect(),
            maps: vec![
                ("routes", self.written.len(), self.max_routes as usize),
                ("guards", self.guards.len(), maps::max_guards(self.max_routes) as usize),
                ("interfaces", self.interfaces.hooked(), layout::MAX_INTERFACES as usize),
            ],
        }
    }
}

/// The programs' clock, which counts through a suspend and which nobody can set.
fn boot_time() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME);
    now.map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

fn boot_time_of(time: Timestamp) -> u64 {
    boot_time() + time.remaining(Timestamp::now()).as_nanos() as u64
}
