//! Hooks one interface: gives it an ID in the maps and attaches a program to its ingress.

use std::fs;
use std::path::PathBuf;

use aya::maps::{Array, DevMapHash, MapData};
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use aya::programs::{SchedClassifier, TcAttachType};

use super::layout::Interface;
use super::maps::{Loaded, Role, Table, failure};
use crate::dataplane::{Link, NotInstalled};

pub struct Hooks {
    programs: Loaded,
    interfaces: Table<u32, Interface>,
    devices: DevMapHash<MapData>,
    uplink: Array<MapData, u32>,
    /// Where the links are pinned.
    directory: PathBuf,
}

/// Attaching is also how the agent learns whether a program was there. Listing an interface's
/// programs would need `CAP_SYS_ADMIN`.
#[derive(PartialEq)]
pub enum Attached {
    InPlace,
    Afresh,
}

impl Hooks {
    pub fn new(mut loaded: Loaded, directory: PathBuf) -> anyhow::Result<Self> {
        Ok(Self {
            interfaces: loaded.table("interfaces")?,
            devices: loaded.take("devices")?,
            uplink: loaded.take("uplink")?,
            programs: loaded,
            directory,
        })
    }

    /// The ID under which this very device is in the maps, whichever agent put it there.
    pub fn id_of(&self, index: u32) -> Option<u32> {
        let Interface { id, .. } = self.interfaces.get(&index)?;
        (self.index_of(id) == Some(index)).then_some(id)
    }

    /// Enters the link in the maps, or updates its MTU and bridge there, and returns its ID.
    pub fn register(&mut self, link: &Link, role: Role) -> Result<u32, NotInstalled> {
        let old = self.interfaces.get(&link.index).unwrap_or_default();
        let mut keep_or_enter = |id, index| match self.index_of(id) {
            Some(held) if held == index => Ok(id),
            _ => self.enter(index).map_err(|error| hook_failure(link, error)),
        };
        let id = keep_or_enter(old.id, link.index)?;
        let bridge = link.bridge.map_or(Ok(0), |index| keep_or_enter(old.bridge, index))?;
        let is_fabric = (role == Role::Fabric).into();
        self.interfaces.set(&link.index, &Interface { id, mtu: link.mtu, bridge, is_fabric })?;
        if old.bridge != bridge {
            let _ = self.devices.remove(old.bridge);
        }
        Ok(id)
    }

    fn index_of(&self, id: u32) -> Option<u32> {
        self.devices.get(id, 0).ok().map(|device| device.if_index)
    }

    /// Gives a device a new ID.
    fn enter(&mut self, index: u32) -> anyhow::Result<u32> {
        let mut ids = std::iter::repeat_with(|| fastrand::u32(1..));
        let id = ids.find(|&id| self.index_of(id).is_none()).unwrap_or_default();
        self.devices.insert(id, index, None, 0)?;
        Ok(id)
    }

    pub fn attach(&mut self, link: &Link, role: Role) -> Result<Attached, NotInstalled> {
        let pin = self.pin(link.index);
        self.programs
            .program(role)
            .and_then(|program| attach(program, link, &pin))
            .map_err(|error| hook_failure(link, error))
    }

    /// Whether this very device is in the maps as a workload's, whichever agent put it there.
    pub fn is_workloads(&self, index: u32) -> bool {
        self.id_of(index).is_some()
            && self.interfaces.get(&index).is_some_and(|it| it.is_fabric == 0)
    }

    /// Unpinning leaves the slow detach to a kernel worker. What is already gone is no error.
    pub fn remove(&mut self, index: u32) {
        let _ = fs::remove_file(self.pin(index));
        let Interface { id, bridge, .. } = self.interfaces.get(&index).unwrap_or_default();
        let _ = [id, bridge].map(|id| self.devices.remove(id));
        let _ = self.interfaces.delete(&index);
    }

    /// Every ifindex that has a pinned link or a map entry.
    pub fn known(&self) -> Vec<u32> {
        let pins = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        pins.filter_map(|pin| pin.file_name().to_str()?.parse().ok())
            .chain(self.interfaces.keys())
            .collect()
    }

    pub fn set_uplink(&mut self, id: u32) -> Result<(), NotInstalled> {
        self.uplink.set(0, id, 0).map_err(|error| failure("choose the fabric interface", error))
    }

    fn pin(&self, index: u32) -> PathBuf {
        self.directory.join(index.to_string())
    }
}

/// Swaps the program inside a pinned link, which loses no packet, or else makes a new link.
fn attach(program: &mut SchedClassifier, link: &Link, pin: &PathBuf) -> anyhow::Result<Attached> {
    if let Ok(pinned) = PinnedLink::from_pin(pin) {
        if let Ok(id) = program.attach_to_link(SchedClassifierLink::try_from(FdLink::from(pinned))?)
        {
            program.take_link(id)?;
            return Ok(Attached::InPlace);
        }
        // The pin has outlived its interface, or someone detached the link.
        fs::remove_file(pin)?;
    }
    let id = program.attach_with_options(
        &link.name,
        TcAttachType::Ingress,
        TcAttachOptions::TcxOrder(LinkOrder::first()),
    )?;
    let attached = FdLink::try_from(program.take_link(id)?)?;
    anyhow::ensure!(is_current(link), "it was replaced meanwhile");
    attached.pin(pin)?;
    Ok(Attached::Afresh)
}

fn is_current(link: &Link) -> bool {
    nix::net::if_::if_nametoindex(link.name.as_str()) == Ok(link.index)
}

/// An interface that has just gone is no failure: its event is on the way.
fn hook_failure(link: &Link, error: impl Into<anyhow::Error>) -> NotInstalled {
    if is_current(link) {
        failure(&format!("hook interface {:?}", link.name), error)
    } else {
        NotInstalled::NoInterface(link.name.clone())
    }
}
