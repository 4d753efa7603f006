//! Hooks one interface: gives it an ID in the maps and attaches programs to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aya::maps::{Array, DevMapHash, MapData};
use tokio::sync::Notify;
use tracing::warn;

use super::attacher::{Attached, Attacher, is_gone};
use super::layout::{
    BYSTANDER_PLACES, Enclosure, FIRST_WIREGUARD_ID, INTERFACE_UNCONCERNED, INTERFACE_VOUCHED,
    Interface, MAX_ENCLOSURES, MAX_INTERFACES, WIREGUARD_DEVICES,
};
use super::maps::{Loaded, Program};
use super::pins::Links;
use super::table::{Table, failure};
use super::tunnel::wireguard_id;
use crate::dataplane::{Link, NotInstalled};

pub struct Hooks {
    pub attacher: Attacher,
    interfaces: Table<u32, Interface>,
    devices: DevMapHash<MapData>,
    bystanders: Array<MapData, u32>,
    pub enclosures: Table<u32, Enclosure>,
    links: Links,
}

impl Hooks {
    pub fn new(mut programs: Loaded, links: Links, done: Arc<Notify>) -> anyhow::Result<Self> {
        let (interfaces, devices) =
            (programs.growing("interfaces", MAX_INTERFACES)?, programs.take("devices")?);
        let (enclosures, bystanders) =
            (programs.growing("enclosures", MAX_ENCLOSURES)?, programs.take("bystanders")?);
        Ok(Self {
            attacher: Attacher::start(programs, done)?,
            interfaces,
            devices,
            bystanders,
            enclosures,
            links,
        })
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
        let mut keep_or_enter = |id, index, fixed| match self.index_of(id) {
            Some(held) if held == index => Ok(id),
            _ => self.enter(index, fixed).map_err(|error| hook_failure(link, error)),
        };
        let id = keep_or_enter(old.id, link.index, wireguard_id(&link.name))?;
        let bridge = link.bridge.map_or(Ok(0), |index| keep_or_enter(old.bridge, index, None))?;
        let kept = if id == old.id {
            old
        } else {
            Interface { standing: INTERFACE_UNCONCERNED, ..Interface::default() }
        };
        let new = Interface {
            id,
            mtu: link.mtu,
            bridge,
            is_workloads: (program == Program::FromWorkload).into(),
            has_peer: link.peer.is_some().into(),
            ..kept
        };
        self.write(link.index, &new)?;
        if old.bridge != bridge {
            let _ = self.devices.remove(old.bridge);
        }
        Ok(id)
    }

    pub fn set_workload(&mut self, index: u32, workload: u64) -> Result<(), NotInstalled> {
        let old = self.interfaces.get(&index).filter(|old| old.workload != workload);
        old.map_or(Ok(()), |old| {
            self.write(
                index,
                &Interface { workload, standing: old.standing & !INTERFACE_VOUCHED, ..old },
            )
        })
    }

    /// It does nothing if another workload has the interface by now.
    pub fn vouch(
        &mut self,
        index: u32,
        workload: u64,
        is_vouched: bool,
    ) -> Result<(), NotInstalled> {
        let is_its = self.interfaces.get(&index).is_some_and(|old| old.workload == workload);
        if is_its { self.set_standing(index, INTERFACE_VOUCHED, is_vouched) } else { Ok(()) }
    }

    pub fn has_standing(&self, index: u32, flag: u8) -> bool {
        self.interfaces.get(&index).is_some_and(|interface| interface.standing & flag != 0)
    }

    pub fn set_standing(&mut self, index: u32, flag: u8, is_set: bool) -> Result<(), NotInstalled> {
        let old = self.interfaces.get(&index).filter(|old| (old.standing & flag != 0) != is_set);
        old.map_or(Ok(()), |old| {
            self.write(index, &Interface { standing: old.standing ^ flag, ..old })
        })
    }

    /// The programs take a bystander's word from its place alone, so that is given up first and taken last.
    fn write(&mut self, index: u32, interface: &Interface) -> Result<(), NotInstalled> {
        let is_bystander = interface.standing == INTERFACE_UNCONCERNED | INTERFACE_VOUCHED;
        self.set_bystander(index, false)?;
        self.interfaces.set(&index, interface)?;
        if is_bystander { self.set_bystander(index, true) } else { Ok(()) }
    }

    fn set_bystander(&mut self, index: u32, is_one: bool) -> Result<(), NotInstalled> {
        let place = index % BYSTANDER_PLACES;
        let written = match self.bystanders.get(&place, 0) {
            Ok(holder) if holder != index && !is_one => Ok(()),
            _ => self.bystanders.set(place, if is_one { index } else { 0 }, 0),
        };
        written.map_err(|error| failure("write the bystanders map", error))
    }

    /// Gives a device a new ID, unless its name has one.
    fn enter(&mut self, index: u32, fixed: Option<u32>) -> anyhow::Result<u32> {
        let first = FIRST_WIREGUARD_ID + WIREGUARD_DEVICES as u32;
        let mut ids = std::iter::repeat_with(|| fastrand::u32(first..));
        let id = fixed.or_else(|| ids.find(|&id| self.index_of(id).is_none())).unwrap_or_default();
        self.devices.insert(id, index, None, 0)?;
        Ok(id)
    }

    pub fn attach(&mut self, link: &Link, program: Program) -> Result<Attached, NotInstalled> {
        let attached = self.attacher.attach_now(link, program, &self.pin(link, program));
        attached.map_err(|error| hook_failure(link, error))
    }

    pub fn attach_soon(&self, link: &Link, program: Program) {
        self.attacher.attach_soon(link, program, self.pin(link, program));
    }

    fn pin(&self, link: &Link, program: Program) -> PathBuf {
        let folder = if program == Program::TowardWorkload {
            &self.links.egress
        } else {
            &self.links.ingress
        };
        folder.join(link.index.to_string())
    }

    /// Attaches the program ahead of an earlier agent's, which stays until `replace_former`.
    pub fn stage(&mut self, link: &Link, program: Program) -> Result<Attached, NotInstalled> {
        let pin = self.links.staged.join(link.index.to_string());
        self.attacher.attach_now(link, program, &pin).map_err(|error| hook_failure(link, error))
    }

    pub fn replace_former(&mut self) {
        for pin in pins_in(&self.links.staged) {
            if let Err(error) = fs::rename(pin.path(), self.links.ingress.join(pin.file_name())) {
                warn!(%error, "cannot replace an earlier agent's program");
            }
        }
    }

    /// Whether this very device is in the maps as a workload's, whichever agent put it there.
    pub fn is_workloads(&self, index: u32) -> bool {
        self.id_of(index).is_some()
            && self.interfaces.get(&index).is_some_and(|interface| interface.is_workloads != 0)
    }

    /// Unpinning leaves the slow detach to a kernel worker. What is already gone is no error.
    pub fn remove(&mut self, index: u32) {
        let _ = self.links.all().map(|folder| fs::remove_file(folder.join(index.to_string())));
        let Interface { id, bridge, .. } = self.interfaces.get(&index).unwrap_or_default();
        let _ = self.enclosures.delete(&id);
        // A WireGuard device's successor may have its ID already.
        let id = if self.index_of(id) == Some(index) { id } else { 0 };
        let _ = [id, bridge].map(|id| self.devices.remove(id));
        let _ = self.set_bystander(index, false);
        let _ = self.interfaces.delete(&index);
    }

    /// Every ifindex that has a pinned link or a map entry.
    pub fn known(&self) -> Vec<u32> {
        let pins = self.links.all().into_iter().flat_map(pins_in);
        pins.filter_map(|pin| pin.file_name().to_str()?.parse().ok())
            .chain(self.interfaces.keys())
            .collect()
    }
}

fn pins_in(folder: &Path) -> Vec<fs::DirEntry> {
    fs::read_dir(folder).and_then(Iterator::collect).unwrap_or_else(|error| {
        warn!(%error, ?folder, "cannot list the pinned links");
        Vec::new()
    })
}

/// An interface that has just gone is no failure: its event is on the way.
fn hook_failure(link: &Link, error: impl Into<anyhow::Error>) -> NotInstalled {
    if is_gone(link) {
        NotInstalled::NoInterface(link.name.clone())
    } else {
        failure(&format!("hook interface {:?}", link.name), error)
    }
}
