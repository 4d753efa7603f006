//! The tunnel between nodes: its devices, its nodes, its keys and the checks of its peers.

mod keys;
mod nodes;
mod peers;
mod vxlan;
mod ways;
mod wireguard;

use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use nix::ifaddrs::getifaddrs;
use tracing::{info, warn};

pub use keys::Keys;
pub use nodes::Nodes;
pub use peers::Peers;
pub use vxlan::DEVICE;
pub use wireguard::wireguard_id;

use super::netlink::{Netlink, link};
use super::table::failure;
use crate::dataplane::{Link, NotInstalled};
use crate::model::{Encryption, NodeId, NodeKey, TunnelEnd};
use ways::Ways;
use wireguard::WireGuard;

pub struct Tunnel {
    port: u16,
    own: NodeId,
    pub nodes: Nodes,
    /// The keys that every peer has been entered under, so that they can be published.
    pub ready_keys: Box<[NodeKey]>,
    /// A device went or was set down, and has not been restored yet.
    is_broken: bool,
    /// The last try at a new key failed, and has been logged.
    cannot_rotate: bool,
    secret: Keys,
    netlink: Netlink,
}

pub fn is_device(name: &str) -> bool {
    name == DEVICE || wireguard_id(name).is_some()
}

pub fn remove_devices() -> io::Result<()> {
    let netlink = Netlink::open()?;
    [DEVICE].iter().chain(&wireguard::DEVICES).try_for_each(|name| netlink.remove(name))
}

impl Tunnel {
    pub fn open(
        maps: &Path,
        own: NodeId,
        port: u16,
        encryption: Encryption,
    ) -> anyhow::Result<Self> {
        let netlink = Netlink::open()?;
        vxlan::make_device(&netlink, port).with_context(|| {
            format!("cannot make the VXLAN device {DEVICE}; is UDP port {port} free? --tunnel-port picks another")
        })?;
        let ways = Ways::open(maps, encryption, open_wireguard(&netlink, port, encryption)?)?;
        Ok(Self {
            port,
            own,
            ready_keys: ways.published.clone(),
            nodes: Nodes::open(maps, own, ways)?,
            is_broken: false,
            cannot_rotate: false,
            secret: Keys::open(maps)?,
            netlink,
        })
    }

    pub fn set_node(&mut self, id: NodeId, end: Option<TunnelEnd>) -> Result<(), NotInstalled> {
        if let Some(own) = end.as_ref().filter(|_| id == self.own) {
            self.nodes.ways.published.clone_from(&own.keys);
            self.find_underlays().map_err(|error| failure("find the node's interface", error))?;
        }
        self.nodes.set(id, end)
    }

    fn find_underlays(&mut self) -> io::Result<()> {
        let underlays = &mut self.nodes.ways.underlays;
        underlays.clear();
        for interface in getifaddrs()? {
            let address = interface.address.and_then(|address| match address.as_sockaddr_in() {
                Some(address) => Some(IpAddr::from(address.ip())),
                None => Some(address.as_sockaddr_in6()?.ip())
                    .filter(|ip| !ip.is_unicast_link_local())
                    .map(Into::into),
            });
            if let Some(address) = address
                && let Some(holder) = self.netlink.link_named(&interface.interface_name, None)?
            {
                underlays.insert(address, (holder.header.index, link(&holder).mtu));
            }
        }
        Ok(())
    }

    pub fn note_link(&mut self, link: &Link) {
        self.is_broken |= is_device(&link.name) && !link.running;
        let mut is_resized = false;
        for (_, mtu) in
            self.nodes.ways.underlays.values_mut().filter(|(index, _)| *index == link.index)
        {
            is_resized |= std::mem::replace(mtu, link.mtu) != link.mtu;
        }
        if is_resized {
            self.nodes.mark_stale();
        }
    }

    pub fn suspect_devices(&mut self) {
        self.is_broken = true;
    }

    /// Restores the devices, follows the Secret and writes the nodes. What fails waits for the next call.
    pub fn keep_up(&mut self) {
        let before = self.keys();
        self.is_broken = self.is_broken && self.restore_devices().is_err();
        let ways = &mut self.nodes.ways;
        if let Some((wireguard, generation)) = ways.wireguard.as_mut().zip(self.secret.generation())
        {
            let result = wireguard.rotate(&generation, &ways.published);
            if let (Err(error), false) = (&result, self.cannot_rotate) {
                warn!(%error, "cannot rotate the WireGuard key; are both of its UDP ports free?");
            }
            self.cannot_rotate = result.is_err();
        }
        let keys = self.keys();
        if keys != before {
            self.nodes.mark_stale();
        }
        self.nodes.retry();
        if self.nodes.are_written() {
            self.ready_keys = keys;
        }
    }

    fn keys(&self) -> Box<[NodeKey]> {
        self.nodes.ways.wireguard.iter().flat_map(WireGuard::keys).collect()
    }

    fn restore_devices(&mut self) -> io::Result<()> {
        vxlan::make_device(&self.netlink, self.port)?;
        self.nodes.ways.wireguard.as_mut().map_or(Ok(()), WireGuard::restore)
    }

    /// Returns how many repairs it made.
    pub fn repair(&mut self) -> usize {
        let is_restored = !self.is_broken
            && vxlan::make_device(&self.netlink, self.port).is_ok_and(|is_new| is_new);
        self.nodes.repair() + usize::from(is_restored)
    }
}

/// Its devices listen on the two ports after the tunnel's.
fn open_wireguard(
    netlink: &Netlink,
    port: u16,
    encryption: Encryption,
) -> anyhow::Result<Option<WireGuard>> {
    if encryption == Encryption::Off {
        wireguard::DEVICES.iter().try_for_each(|name| netlink.remove(name))?;
        return Ok(None);
    }
    let last =
        port.checked_add(2).context("--tunnel-port: WireGuard needs the two ports after it")?;
    let Some(mut wireguard) =
        WireGuard::open(port + 1).context("cannot ask the kernel for WireGuard")?
    else {
        ensure!(
            encryption == Encryption::Auto,
            "--tunnel-encryption is required, and this kernel lacks WireGuard"
        );
        info!("this kernel lacks WireGuard, so the tunnel to and from this node is not encrypted");
        return Ok(None);
    };
    wireguard.restore().with_context(|| {
        format!("cannot make a WireGuard device; are UDP ports {} and {last} free? --tunnel-port moves them", port + 1)
    })?;
    Ok(Some(wireguard))
}
