//! Hooks one interface: gives it an ID in the maps and attaches programs to it.

use std::fs;
use std::path::Path;

use aya::maps::{DevMapHash, MapData};
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::{SchedClassifierLink, TcAttachOptions};
use aya::programs::{SchedClassifier, TcAttachType};
use tracing::warn;

use super::layout::Interface;
use super::maps::{Loaded, Program, Table, failure};
use super::pins::Links;
use crate::dataplane::{Link, NotInstalled};

pub struct Hooks {
    pub programs: Loaded,
    interfaces: Table<u32, Interface>,
    devices: DevMapHash<MapData>,
    links: Links,
}

/// Attaching is also how the agent learns whether a program was there. Listing an interface's
/// programs would need `CAP_SYS_ADMIN`.
#[derive(PartialEq)]
pub enum Attached {
    InPlace,
    Afresh,
}

impl Hooks {
    pub fn new(mut programs: Loaded, links: Links) -> anyhow::Result<Self> {
        let (interfaces, devices) = (programs.table("interfaces")?, programs.take("devices")?);
        Ok(Self { programs, interfaces, devices, links })
    }

    /// The ID under which this very device is in the maps, whichever agent put it there.
    pub fn id_of(&self, index: u32) -> Option<u32> {
        let Interface { id, .. } = self.interfaces.get(&index)?;
        (self.index_of(id) == Some(index)).then_some(id)
    }

    pub fn index_of(&self, id: u32) -> Option<u32> {
        self.devices.get(id, 0).ok().map(|device| device.if_index)
    }

    /// Enters the link in the maps, or updates it there, and returns its ID.
    pub fn register(&mut self, link: &Link, program: Program) -> Result<u32, NotInstalled> {
        let old = self.interfaces.get(&link.index).unwrap_or_default();
        let mut keep_or_enter = |id, index| match self.index_of(id) {
            Some(held) if held == index => Ok(id),
            _ => self.enter(index).map_err(|error| hook_failure(link, error)),
        };
        let id = keep_or_enter(old.id, link.index)?;
        let bridge = link.bridge.map_or(Ok(0), |index| keep_or_enter(old.bridge, index))?;
        let new = Interface {
            id,
            mtu: link.mtu,
            bridge,
            is_workloads: (program == Program::FromWorkload).into(),
            has_peer: link.peer.is_some().into(),
            workload: if id == old.id { old.workload } else { 0 },
        };
        self.interfaces.set(&link.index, &new)?;
        if old.bridge != bridge {
            let _ = self.devices.remove(old.bridge);
        }
        Ok(id)
    }

    pub fn set_workload(&mut self, index: u32, workload: u64) -> Result<(), NotInstalled> {
        let old = self.interfaces.get(&index).filter(|old| old.workload != workload);
        old.map_or(Ok(()), |old| self.interfaces.set(&index, &Interface { workload, ..old }))
    }

    /// Gives a device a new ID.
    fn enter(&mut self, index: u32) -> anyhow::Result<u32> {
        let mut ids = std::iter::repeat_with(|| fastrand::u32(1..));
        let id = ids.find(|&id| self.index_of(id).is_none()).unwrap_or_default();
        self.devices.insert(id, index, None, 0)?;
        Ok(id)
    }

    pub fn attach(&mut self, link: &Link, program: Program) -> Result<Attached, NotInstalled> {
        let folder = match program {
            Program::TowardWorkload => self.links.egress.clone(),
            _ => self.links.ingress.clone(),
        };
        self.attach_in(&folder, link, program)
    }

    /// Attaches the program ahead of an earlier agent's, which stays until `replace_former`.
    pub fn stage(&mut self, link: &Link, program: Program) -> Result<Attached, NotInstalled> {
        self.attach_in(&self.links.staged.clone(), link, program)
    }

    pub fn replace_former(&mut self) {
        for pin in fs::read_dir(&self.links.staged).into_iter().flatten().flatten() {
            if let Err(error) = fs::rename(pin.path(), self.links.ingress.join(pin.file_name())) {
                warn!(%error, "cannot replace an earlier agent's program");
            }
        }
    }

    fn attach_in(
        &mut self,
        folder: &Path,
        link: &Link,
        program: Program,
    ) -> Result<Attached, NotInstalled> {
        let side = match program {
            Program::TowardWorkload => TcAttachType::Egress,
            _ => TcAttachType::Ingress,
        };
        self.programs
            .program(program)
            .and_then(|program| attach(program, side, link, &folder.join(link.index.to_string())))
            .map_err(|error| hook_failure(link, error))
    }

    /// Whether this very device is in the maps as a workload's, whichever agent put it there.
    pub fn is_workloads(&self, index: u32) -> bool {
        self.id_of(index).is_some()
            && self.interfaces.get(&index).is_some_and(|it| it.is_workloads != 0)
    }

    /// Unpinning leaves the slow detach to a kernel worker. What is already gone is no error.
    pub fn remove(&mut self, index: u32) {
        let _ = self.links.all().map(|folder| fs::remove_file(folder.join(index.to_string())));
        let Interface { id, bridge, .. } = self.interfaces.get(&index).unwrap_or_default();
        let _ = [id, bridge].map(|id| self.devices.remove(id));
        let _ = self.interfaces.delete(&index);
    }

    /// Every ifindex that has a pinned link or a map entry.
    pub fn known(&self) -> Vec<u32> {
        let pins = self.links.all().into_iter().flat_map(fs::read_dir).flatten().flatten();
        pins.filter_map(|pin| pin.file_name().to_str()?.parse().ok())
            .chain(self.interfaces.keys())
            .collect()
    }
}

/// Swaps the program inside a pinned link, which loses no packet, or else makes a new link.
fn attach(
    program: &mut SchedClassifier,
    side: TcAttachType,
    link: &Link,
    pin: &Path,
) -> anyhow::Result<Attached> {
    if let Ok(pinned) = PinnedLink::from_pin(pin) {
        if let Ok(id) = program.attach_to_link(SchedClassifierLink::try_from(FdLink::from(pinned))?)
        {
            program.take_link(id)?;
            return Ok(Attached::InPlace);
        }
        // The pin has outlived its interface, or someone detached the link.
        fs::remove_file(pin)?;
    }
    let order = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = program.attach_with_options(&link.name, side, order)?;
    let attached = FdLink::try_from(program.take_link(id)?)?;
    anyhow::ensure!(!is_gone(link), "it was replaced meanwhile");
    attached.pin(pin)?;
    Ok(Attached::Afresh)
}

fn is_gone(link: &Link) -> bool {
    match nix::net::if_::if_nametoindex(link.name.as_str()) {
        Ok(index) => index != link.index,
        Err(error) => error == nix::errno::Errno::ENODEV,
    }
}

/// An interface that has just gone is no failure: its event is on the way.
fn hook_failure(link: &Link, error: impl Into<anyhow::Error>) -> NotInstalled {
    if is_gone(link) {
        NotInstalled::NoInterface(link.name.clone())
    } else {
        failure(&format!("hook interface {:?}", link.name), error)
    }
}
