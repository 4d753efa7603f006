//! What the controller asks of the kernel, and the eBPF implementation of it.

mod dry_run;
#[cfg(target_os = "linux")]
pub mod kernel;

use std::net::{IpAddr, SocketAddr};

pub use dry_run::DryRun;

use crate::model::event::Totals;
use crate::model::{
    Binding, Grant, Member, Name, NodeId, NodeKey, Protocol, Route, RouteId, SetId, TunnelEnd,
    WorkloadId,
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NotInstalled {
    #[error("the agent runs with --dry-run")]
    DryRun,
    #[error("waiting for interface {0:?} to exist")]
    NoInterface(Name),
    #[error("interface {0:?} is also named by another ready attachment, or is a fabric interface")]
    SharedInterface(Name),
    #[error("no veth of this node leads to the pod; macvlan, ipvlan and SR-IOV cannot be served")]
    NoVeth,
    #[error(
        "the pod is on a netkit device, where the CNI's programs run ahead of ours; set Cilium's bpf.datapathMode to veth"
    )]
    Netkit,
    #[error("several veths lead to the pod's addresses; with NRI the runtime says which is its")]
    SeveralVeths,
    #[error("waiting for the pod's status to give the addresses of a sandbox that exists")]
    StaleStatus,
    #[error(
        "the pod cannot be confined, since its interface {0:?} leads elsewhere than to a veth of this node"
    )]
    Unconfinable(Name),
    #[error("waiting for the pod's sandbox")]
    NoSandbox,
    #[error("another workload on the same interface has a route for this address and port")]
    TargetTaken,
    #[error("remote routes need the agent to run with --fabric-interface")]
    NoFabric,
    #[error("this node has no route to SID {0} through its fabric interface")]
    NoRouteToSid(std::net::Ipv6Addr),
    #[error(
        "node {0} does not answer through the tunnel; is its UDP port open, and an agent installed there?"
    )]
    SilentNode(Name),
    #[error(
        "the producer's node has no ServiceRouteNode to give the tunnel its address; is an agent running there?"
    )]
    UnknownNode,
    #[error("waiting for the policy to be reconciled")]
    Pending,
    #[error("the routes map is full; raise --max-routes")]
    TooManyRoutes,
    #[error("the {0} map is full")]
    MapFull(&'static str),
    #[error("{0}")]
    Kernel(String),
}

impl NotInstalled {
    /// Whether trying again might help. The others wait for an event.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::TooManyRoutes | Self::MapFull(_) | Self::Kernel(_))
    }
}

/// A network interface of this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: Name,
    pub mtu: u32,
    pub running: bool,
    /// The index of the bridge that it is a port of.
    pub bridge: Option<u32>,
    pub peer: Option<Peer>,
    pub is_netkit: bool,
}

/// A veth's other end, in another network namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    pub namespace: i32,
    pub index: u32,
}

#[derive(Debug)]
pub enum LinkEvent {
    /// Every link, at the start and after events were lost.
    Listed(Vec<Link>),
    Changed(Link),
    Gone(u32),
    /// The IPv6 routing table changed.
    Rerouted,
}

/// Something that a route runs through.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Via {
    Interface(Name),
    Pod(WorkloadId),
    Fabric,
}

/// One lifetime of an interface: a recreated one has another `id`, even with the same `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    /// What the node sends through to reach its workload: the interface itself, or its bridge.
    pub index: u32,
    pub id: u32,
}

/// What one route has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub requests: u64,
    pub replies: u64,
    pub drops: u64,
    pub flows: u64,
    /// Of payload, in requests and in replies.
    pub bytes: [u64; 2],
}

impl Counts {
    /// Adds what a route has carried between two readings.
    pub fn add_rise(&mut self, before: Self, after: Self) {
        self.requests += after.requests.saturating_sub(before.requests);
        self.replies += after.replies.saturating_sub(before.replies);
        self.drops += after.drops.saturating_sub(before.drops);
        self.flows += after.flows.saturating_sub(before.flows);
        for (direction, bytes) in self.bytes.iter_mut().enumerate() {
            *bytes += after.bytes[direction].saturating_sub(before.bytes[direction]);
        }
    }
}

/// A flow that opened or closed, or a packet that was dropped, as its consumer sees it.
pub struct PacketEvent {
    pub time: jiff::Timestamp,
    pub dropped_as: Option<&'static str>,
    pub consumer: Option<WorkloadId>,
    pub producer: Option<WorkloadId>,
    pub protocol: Option<Protocol>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub port_seen: Option<u16>,
    /// Of one that closed.
    pub totals: Option<Totals>,
}

#[derive(Default)]
pub struct Usage {
    /// Packets by outcome, since the maps were created.
    pub packets: Vec<(&'static str, u64)>,
    /// Those of them that took the fast path.
    pub fast_packets: u64,
    /// Each map's name, entries and capacity.
    pub maps: Vec<(&'static str, usize, usize)>,
}

/// How much the kernel has room for.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub routes: usize,
    /// Of the addresses that consumers dial, and entrances.
    pub guards: usize,
    /// In all sets together, with each set counted as two at least.
    pub members: usize,
}

impl Capacity {
    pub const UNBOUNDED: Self =
        Self { routes: usize::MAX, guards: usize::MAX, members: usize::MAX };
}

/// What protects this node's traffic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Protection {
    /// The latest first.
    pub keys: Box<[NodeKey]>,
    /// Why the fence is not up, if it should be.
    pub fence_failure: Option<String>,
}

/// Every write may be repeated, and costs little when it changes nothing.
pub trait Dataplane: Send {
    /// Finds the workload's device and hooks it, or with `None` forgets the workload. Its routes
    /// follow when they are next installed.
    fn bind(&mut self, workload: WorkloadId, binding: Option<Binding>) -> Result<(), NotInstalled>;

    /// No members is the same as no set.
    fn set_members(&mut self, set: SetId, members: &[Member]) -> Result<(), NotInstalled>;

    /// Adds or replaces `members`, and leaves those that it does not name as they are.
    fn change_members(
        &mut self,
        set: SetId,
        members: &[Member],
        gone: &[WorkloadId],
    ) -> Result<(), NotInstalled>;

    /// Keeps only so many of the best members.
    fn shrink_set(&mut self, set: SetId, size: usize) -> Result<(), NotInstalled>;

    /// A change of this node's own end is followed by all the others.
    fn set_node(&mut self, node: NodeId, end: Option<TunnelEnd>) -> Result<(), NotInstalled>;

    /// Has the node forward nothing to these addresses for a workload that is not vouched for.
    fn set_fence(&mut self, addresses: Vec<IpAddr>);

    /// Says whether the workload has every guard that it should. It lapses with the workload's device.
    fn vouch(&mut self, workload: WorkloadId, is_vouched: bool) -> Result<(), NotInstalled>;

    /// Whether an earlier agent ran here and did not know the workload, and this one does not either.
    fn has_missed(&self, workload: WorkloadId) -> bool;

    /// After an error no new flow gets through, but the address stays guarded if it can.
    fn install(&mut self, id: &RouteId, route: &Route) -> Result<(), NotInstalled>;

    /// Follows the last of a consumer's routes. Until then, a packet to a new address that matches none
    /// is dropped silently, so that the client tries again.
    fn arm_guards(&mut self);

    fn remove(&mut self, id: &RouteId) -> Result<(), NotInstalled>;

    /// Follows any writes, and comes before they are reported. Open flows may go by what was there until then.
    fn commit(&mut self) {}

    /// Whether this agent, or the one before it, has a route that admits the grant.
    fn admits(&self, grant: Grant) -> bool;

    /// Reads a route back. If it differs, the next `install` writes it again.
    fn verify(&mut self, id: &RouteId) -> bool;

    /// Returns what appeared, went or was recreated.
    fn apply_link_event(&mut self, event: LinkEvent) -> Vec<Via>;

    /// Whether the workload's interface is still being hooked, so that its routes carry nothing yet.
    fn is_hooking(&self, workload: WorkloadId) -> bool;

    /// What has been hooked since the last call, and what must be tried again.
    fn take_hooked(&mut self) -> [Vec<Via>; 2];

    /// Ends the first pass: hooks the interfaces, and only then removes what an earlier agent left.
    /// Returns the interfaces that could not be hooked.
    fn take_over(&mut self) -> Vec<Via>;

    /// Repairs whatever no route accounts for, and returns how many repairs that took.
    fn sweep(&mut self) -> usize;

    /// Does a little of what nothing waits for: resetting withdrawn connections, retrying the tunnel and
    /// letting go of what is unused. It is due several times a second, and sooner if it returns true.
    fn tidy(&mut self) -> bool;

    fn device(&self, workload: WorkloadId) -> Option<Device>;

    fn counts(&self, id: &RouteId) -> Option<Counts>;

    /// Of the routes that have carried or dropped anything.
    fn all_counts(&self) -> Vec<(RouteId, Counts)> {
        Vec::new()
    }

    fn usage(&self) -> Usage;

    fn capacity(&self) -> Capacity;

    fn protection(&self) -> Protection;
}
