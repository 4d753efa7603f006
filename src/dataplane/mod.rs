//! What the controller asks of the kernel, and the eBPF implementation of it.

#[cfg(target_os = "linux")]
pub mod kernel;

use jiff::Timestamp;

use crate::Key;
use crate::api::Name;
use crate::plan::{Packets, Path, Target};

/// One route in the kernel, however many policies claim it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId {
    pub consumer: Key,
    pub target: Target,
}

impl RouteId {
    pub fn of(path: &Path) -> Self {
        Self { consumer: path.consumer.key.clone(), target: path.target }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NotInstalled {
    #[error("the agent runs with --dry-run")]
    DryRun,
    #[error("waiting for interface {0:?} to exist")]
    NoInterface(Name),
    #[error("interface {0:?} is also named by another ready attachment, or is a fabric interface")]
    SharedInterface(Name),
    #[error("remote routes need the agent to run with --fabric-interface")]
    NoFabric,
    #[error("the consumer is its own producer, and its answers would not pass through the node")]
    OwnProducer,
    #[error("waiting for the policy to be reconciled")]
    Pending,
    #[error("the {0} map is full; raise --max-routes")]
    MapFull(&'static str),
    #[error("{0}")]
    Kernel(String),
}

impl NotInstalled {
    /// Whether trying again might help. The others wait for an event.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::MapFull(_) | Self::Kernel(_))
    }
}

/// A network interface of this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: Name,
    pub mtu: u32,
    pub running: bool,
    /// The index of the bridge that it is a port of.
    pub bridge: Option<u32>,
}

#[derive(Debug)]
pub enum LinkEvent {
    /// Every link, at the start and after events were lost.
    Listed(Vec<Link>),
    Changed(Link),
    Gone(u32),
}

/// Something that a route runs through.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Via {
    Interface(Name),
    Fabric,
}

/// One lifetime of an interface: a recreated one has another `id`, even with the same `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    /// What the node sends through to reach its workload: the interface itself, or its bridge.
    pub index: u32,
    pub id: u32,
}

#[derive(Default)]
pub struct Usage {
    /// Packets by outcome, since the maps were created.
    pub packets: Vec<(&'static str, u64)>,
    /// Each map's name, entries and capacity.
    pub maps: Vec<(&'static str, usize, usize)>,
}

/// The defaults are those of a dataplane that holds nothing.
pub trait Dataplane: Send {
    /// Makes the kernel carry this path. After an error it carries nothing for the path's ID.
    fn install(&mut self, path: &Path, valid_until: Option<Timestamp>) -> Result<(), NotInstalled>;

    fn remove(&mut self, _: &RouteId) -> Result<(), NotInstalled> {
        Ok(())
    }

    /// Reads an installed route back. If it differs, the next `install` writes it again.
    fn verify(&mut self, _: &RouteId) -> bool {
        true
    }

    /// Says whether any local attachment, ready or not, names the interface.
    fn set_named(&mut self, _interface: &Name, _named: bool) {}

    /// Returns what appeared, went or was recreated.
    fn apply_link_event(&mut self, _: LinkEvent) -> Vec<Via> {
        Vec::new()
    }

    /// Ends the first pass: hooks the interfaces, and only then removes what an earlier agent left.
    /// Returns the interfaces that could not be hooked.
    fn take_over(&mut self) -> Vec<Via> {
        Vec::new()
    }

    /// Repairs whatever no route accounts for, and returns how many repairs that took.
    fn sweep(&mut self) -> usize {
        0
    }

    /// Lets go of what has been unused for a while.
    fn tidy(&mut self) {}

    fn device(&self, _interface: &str) -> Option<Device> {
        None
    }

    fn packets(&self, _: &RouteId) -> Option<Packets> {
        None
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }
}

pub struct DryRun;

impl Dataplane for DryRun {
    fn install(&mut self, _: &Path, _: Option<Timestamp>) -> Result<(), NotInstalled> {
        Err(NotInstalled::DryRun)
    }
}
