//! The eBPF dataplane: loads the programs in `bpf/`, hooks interfaces and writes routes.

mod attacher;
mod bindings;
mod encode;
mod events;
mod fabric;
mod fence;
mod flows;
mod guards;
mod hooks;
mod interfaces;
mod layout;
mod links;
mod maps;
mod netlink;
mod pins;
mod routes;
mod sets;
mod settings;
mod slots;
mod spans;
mod support;
mod table;
pub mod tunnel;
mod upgrade;
mod veths;

#[cfg(test)]
mod c_header;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::maps::{Array, MapData, PerCpuArray};
use jiff::Timestamp;
use strum::IntoEnumIterator;
use tokio::sync::Notify;
use tracing::{info, warn};

pub use events::Events;
pub use fence::Fence;
pub use links::watch_links;
pub use pins::Pins;

use super::{Capacity, Counts, Dataplane, Device, LinkEvent, NotInstalled, Protection, Usage, Via};
use crate::model::clock::Shift;
use crate::model::{
    Binding, Encryption, Grant, Member, Name, NodeId, Pick, Route, RouteId, SetId, TunnelEnd,
    WorkloadId,
};
use bindings::Bindings;
use fabric::Fabric;
use flows::{Details, Flows, Round};
use guards::Guards;
use hooks::Hooks;
use interfaces::Interfaces;
use layout::Outcome;
use routes::Routes;
use sets::Sets;
use settings::SettingsMap;
use tunnel::{Peers, Tunnel};

/// How long an unused hook or guard stays, to catch late replies. TCP resends for about 15 minutes.
const LINGER: Duration = Duration::from_mins(20);

const HOUSEKEEPING: Duration = Duration::from_secs(30);

pub struct Options {
    pub node: NodeId,
    pub pin_dir: PathBuf,
    pub max_routes: u32,
    pub max_flows: u32,
    pub max_consumer_flows: u32,
    pub fabric: Vec<Name>,
    pub tunnel_port: Option<u16>,
    pub encryption: Encryption,
    pub has_flow_log: bool,
    /// Rings when `take_hooked` has something to give.
    pub hooked: Arc<Notify>,
}

pub struct Kernel {
    pins: Pins,
    bindings: Bindings,
    guards: Guards,
    routes: Routes,
    sets: Sets,
    flows: Flows,
    fabric: Fabric,
    tunnel: Option<Tunnel>,
    settings: SettingsMap,
    outcomes: PerCpuArray<MapData, u64>,
    epoch: Array<MapData, u64>,
    fence: Fence,
    max_routes: u32,
    follows_an_agent: bool,
    next_housekeeping: Instant,
}

impl Kernel {
    /// Loads the programs and adopts the pinned maps. Nothing changes until routes are installed.
    pub fn open(options: &Options) -> anyhow::Result<(Self, Events, Peers)> {
        support::check()?;
        let pins = Pins::lock(&options.pin_dir)?;
        let mut loaded = upgrade::open(&pins, options)?;
        let maps = pins.maps();
        let details = Details::new(&mut loaded, SettingsMap::left_in(&maps)?.max_flows)?;
        let events = Events::open(&mut loaded, &maps, details.clone())?;
        let peers = Peers::open(&mut loaded, &maps)?;
        let tunnel = options
            .tunnel_port
            .map(|port| Tunnel::open(&maps, options.node, port, options.encryption));
        let kernel = Self {
            guards: Guards::new(loaded.growing("guards", upgrade::max_guards(options.max_routes))?),
            routes: Routes::new(&mut loaded, upgrade::max_entries(options.max_routes), details)?,
            sets: Sets::new(&mut loaded)?,
            flows: Flows::new(&mut loaded, &maps)?,
            fabric: Fabric::open()?,
            tunnel: tunnel.transpose()?,
            settings: SettingsMap::open(&maps)?,
            outcomes: loaded.take("outcomes")?,
            epoch: loaded.take("epoch")?,
            next_housekeeping: Instant::now(),
            fence: Fence::default(),
            max_routes: options.max_routes,
            follows_an_agent: SettingsMap::left_in(&maps)?.is_dormant == 0,
            bindings: Bindings::new(
                loaded.growing("workloads", layout::MAX_INTERFACES)?,
                Interfaces::new(
                    Hooks::new(loaded, pins.links(), options.hooked.clone())?,
                    SettingsMap::open(&maps)?,
                    options.fabric.clone(),
                ),
            )?,
            pins,
        };
        Ok((kernel, events, peers))
    }

    /// Where the maps are pinned.
    pub fn maps(&self) -> PathBuf {
        self.pins.maps()
    }

    /// Whether a route that is in the maps can carry a new flow.
    fn check(&mut self, route: &Route) -> Result<(), NotInstalled> {
        if let Some(Pick::AcrossFabric(.., sid) | Pick::FromFabric(_, sid)) =
            route.access.as_ref().map(|access| access.pick)
        {
            self.fabric.check(sid, self.bindings.interfaces.uplink()?)?;
        }
        let mut hops = route.hosts.iter().map(|host| self.bindings.hop(host.workload).map(drop));
        let failed = hops.clone().find(|hop| hop.as_ref().is_err_and(NotInstalled::is_failure));
        failed.or_else(|| hops.by_ref().reduce(Result::or)).unwrap_or(Ok(()))
    }

    /// Readies this node's members for requests.
    fn prepare(&mut self, members: &[Member]) -> Result<(), NotInstalled> {
        for member in members.iter().filter(|member| member.node.is_none()) {
            self.bindings.await_requests(member.workload)?;
            self.bindings.make_producer(member.workload, &mut self.guards);
        }
        Ok(())
    }

    /// Whether anything has gone that a connection may have needed, since the last call.
    fn take_withdrawals(&mut self) -> bool {
        let flags = [
            &mut self.routes.has_withdrawn,
            &mut self.sets.has_withdrawn,
            &mut self.bindings.has_withdrawn,
        ];
        flags.map(std::mem::take).contains(&true)
    }
}

impl Dataplane for Kernel {
    fn bind(&mut self, workload: WorkloadId, binding: Option<Binding>) -> Result<(), NotInstalled> {
        self.bindings.bind(workload, binding, &mut self.guards)
    }

    fn set_members(&mut self, set: SetId, members: &[Member]) -> Result<(), NotInstalled> {
        self.prepare(members)?;
        self.sets.write(set, members)
    }

    fn change_members(
        &mut self,
        set: SetId,
        members: &[Member],
        gone: &[WorkloadId],
    ) -> Result<(), NotInstalled> {
        self.prepare(members)?;
        self.sets.change(set, members, gone)
    }

    fn shrink_set(&mut self, set: SetId, size: usize) -> Result<(), NotInstalled> {
        self.sets.shrink(set, size)
    }

    fn set_node(&mut self, node: NodeId, end: Option<TunnelEnd>) -> Result<(), NotInstalled> {
        self.tunnel.as_mut().map_or(Ok(()), |tunnel| tunnel.set_node(node, end))
    }

    fn set_fence(&mut self, addresses: Vec<IpAddr>) {
        self.fence.set(addresses);
    }

    fn vouch(&mut self, workload: WorkloadId, is_vouched: bool) -> Result<(), NotInstalled> {
        self.bindings.vouch(workload, is_vouched)
    }

    fn has_missed(&self, workload: WorkloadId) -> bool {
        self.follows_an_agent && !self.bindings.is_entered(workload)
    }

    fn install(&mut self, id: &RouteId, route: &Route) -> Result<(), NotInstalled> {
        self.bindings.concern(id.consumer)?;
        route.entrance.map_or(Ok(()), |producer| self.bindings.await_requests(producer))?;
        for host in &route.hosts {
            self.bindings.make_producer(host.workload, &mut self.guards);
        }
        self.routes.write(id, route, &self.bindings, &mut self.guards)?;
        self.check(route)
    }

    fn arm_guards(&mut self) {
        self.guards.arm();
    }

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled> {
        self.routes.remove(id, &mut self.guards)
    }

    fn commit(&mut self) {
        if let Err(error) = self.epoch.set(0, boot_time(), 0) {
            warn!(%error, "cannot raise the epoch, so a change may take a second to hold");
        }
    }

    fn admits(&self, grant: Grant) -> bool {
        self.routes.admits(grant)
    }

    fn verify(&mut self, id: &RouteId) -> bool {
        self.routes.verify(id, &self.guards)
    }

    fn apply_link_event(&mut self, event: LinkEvent) -> Vec<Via> {
        if let (Some(tunnel), LinkEvent::Changed(link)) = (&mut self.tunnel, &event) {
            tunnel.note_link(link);
        }
        let is_rerouted =
            matches!(event, LinkEvent::Rerouted | LinkEvent::Listed(_)) && self.fabric.recheck();
        let mut changed = self.bindings.apply(event, &mut self.guards);
        if let Some(tunnel) = &mut self.tunnel {
            if changed
                .iter()
                .any(|via| matches!(via, Via::Interface(name) if tunnel::is_device(name)))
            {
                tunnel.suspect_devices();
            }
            tunnel.keep_up();
        }
        changed.extend(is_rerouted.then_some(Via::Fabric));
        changed
    }

    fn is_hooking(&self, workload: WorkloadId) -> bool {
        self.bindings.is_pending(workload)
    }

    fn take_hooked(&mut self) -> [Vec<Via>; 2] {
        let [hooked, failed] = self.bindings.interfaces.take_hooked();
        [hooked, self.bindings.follow(failed, &mut self.guards)]
    }

    fn take_over(&mut self) -> Vec<Via> {
        let unhooked = self.bindings.interfaces.take_over();
        let unhooked = self.bindings.follow(unhooked, &mut self.guards);
        let stale = self.sweep();
        if let Err(error) = self.pins.remove_other_maps() {
            warn!(%error, "cannot remove the maps of another layout");
        }
        info!(routes = self.routes.len(), stale, "took over the dataplane");
        unhooked
    }

    fn sweep(&mut self) -> usize {
        self.guards.sweep();
        self.routes.sweep()
            + self.sets.repair()
            + self.bindings.repair()
            + self.bindings.interfaces.repair()
            + self.tunnel.as_mut().map_or(0, Tunnel::repair)
    }

    fn tidy(&mut self) -> bool {
        let is_due = Instant::now() >= self.next_housekeeping;
        if is_due {
            self.next_housekeeping = Instant::now() + HOUSEKEEPING;
            self.guards.tidy();
            self.bindings.tidy(self.sets.local_members().chain(self.guards.entered()));
            self.tunnel.iter_mut().for_each(|tunnel| tunnel.nodes.tidy());
        }
        if let Some(tunnel) = &mut self.tunnel {
            tunnel.keep_up();
            tunnel.nodes.take_moves().for_each(|moved| self.flows.request(Round::Readdress(moved)));
        }
        self.fence.keep_up();
        self.commit();
        self.routes.tidy_counters();
        if self.take_withdrawals() || is_due {
            self.flows.request(Round::Sweep);
        }
        self.flows.step().unwrap_or_else(|error| {
            warn!(error = format!("{error:#}"), "cannot sweep the flows");
            false
        })
    }

    fn device(&self, workload: WorkloadId) -> Option<Device> {
        self.bindings.device(workload)
    }

    fn counts(&self, id: &RouteId) -> Option<Counts> {
        self.routes.counts(id)
    }

    fn all_counts(&self) -> Vec<(RouteId, Counts)> {
        self.routes.all_counts()
    }

    fn usage(&self) -> Usage {
        let read = |place: usize| -> u64 {
            self.outcomes.get(&(place as u32), 0).map_or(0, |per_cpu| per_cpu.iter().sum())
        };
        let [fast_requests, fast_replies] =
            [0, 1].map(|direction| read(Outcome::iter().len() + direction));
        let total = |outcome| match outcome {
            Outcome::Request => read(outcome as usize) + fast_requests,
            Outcome::Reply => read(outcome as usize) + fast_replies,
            _ => read(outcome as usize),
        };
        let mut maps = vec![
            ("routes", self.routes.len(), self.max_routes as usize),
            self.sets.usage(),
            ("guards", self.guards.len(), upgrade::max_guards(self.max_routes) as usize),
            ("interfaces", self.bindings.interfaces.hooked(), layout::MAX_INTERFACES as usize),
            ("flows", self.flows.len(), self.settings.get().max_flows as usize),
        ];
        maps.extend(self.tunnel.as_ref().map(|tunnel| tunnel.nodes.usage()));
        Usage {
            packets: Outcome::iter().map(|outcome| (outcome.into(), total(outcome))).collect(),
            fast_packets: fast_requests + fast_replies,
            maps,
        }
    }

    fn capacity(&self) -> Capacity {
        // The rest is for the workloads' own addresses, and those that they serve.
        let guards = upgrade::max_guards(self.max_routes) as usize / 4 * 3;
        Capacity { routes: self.max_routes as usize, guards, members: layout::MAX_MEMBERS as usize }
    }

    fn protection(&self) -> Protection {
        let keys = self.tunnel.as_ref().map(|tunnel| tunnel.ready_keys.clone());
        Protection { keys: keys.unwrap_or_default(), fence_failure: self.fence.failure.clone() }
    }
}

/// The programs' clock, which counts through a suspend and which nobody can set.
fn boot_time() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME);
    now.map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

fn boot_time_of(time: Timestamp) -> u64 {
    let remaining = time.remaining(Timestamp::now()).as_nanos();
    boot_time().saturating_add(remaining.try_into().unwrap_or(u64::MAX))
}
