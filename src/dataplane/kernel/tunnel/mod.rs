//! The VXLAN tunnel between nodes: its device, its nodes, its keys and the checks of its peers.

mod keys;
mod nodes;
mod peers;

use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Context;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoVxlan, LinkAttribute, LinkInfo,
    LinkMessage,
};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVxlan};

pub use keys::Keys;
pub use nodes::Nodes;
pub use peers::{Liveness, Peers};

use super::maps::failure;
use super::netlink::{Netlink, link};
use super::settings::SettingsMap;
use crate::dataplane::{Link, NotInstalled};
use crate::model::NodeId;

pub const DEVICE: &str = "serviceroute0";
/// The programs judge sizes, so the device takes any.
const DEVICE_MTU: u32 = 65_000;
/// IP, UDP, VXLAN and Ethernet headers.
const IPV4_OVERHEAD: u32 = 50;
/// What every IPv6 path carries, less the headers. IPv6 routers do not fragment.
const SAFE_MTU: u32 = 1280 - 70;

pub struct Tunnel {
    port: u16,
    own: NodeId,
    /// The ifindex of the link with this node's IPv4 address.
    underlay: Option<u32>,
    pub nodes: Nodes,
    /// The device went or was set down, and has not been restored yet.
    is_broken: bool,
    settings: SettingsMap,
    netlink: Netlink,
}

impl Tunnel {
    pub fn open(maps: &Path, own: NodeId, port: u16) -> anyhow::Result<Self> {
        let tunnel = Self {
            port,
            own,
            underlay: None,
            nodes: Nodes::open(maps)?,
            is_broken: false,
            settings: SettingsMap::open(maps)?,
            netlink: Netlink::open()?,
        };
        tunnel.make_device().with_context(|| {
            format!("cannot make the VXLAN device {DEVICE}; is UDP port {port} free? --tunnel-port picks another")
        })?;
        Ok(tunnel)
    }

    pub fn set_node(&mut self, id: NodeId, address: Option<IpAddr>) -> Result<(), NotInstalled> {
        let written = self.nodes.set(id, address);
        if let Some(own) = address.filter(|_| id == self.own) {
            self.find_underlay(own).map_err(|error| failure("find the node's interface", error))?;
        }
        written
    }

    fn find_underlay(&mut self, own: IpAddr) -> anyhow::Result<()> {
        let holder = getifaddrs()?.find(|interface| {
            let address =
                interface.address.and_then(|address| Some(address.as_sockaddr_in()?.ip()));
            address.is_some_and(|address| own == address)
        });
        self.underlay = holder
            .map(|interface| if_nametoindex(interface.interface_name.as_str()))
            .transpose()?;
        let underlay = self.underlay.map(|index| self.netlink.link(index, None)).transpose()?;
        Ok(self.set_mtu(underlay.flatten().as_ref().map(link).as_ref())?)
    }

    pub fn note_link(&mut self, link: &Link) -> Result<(), NotInstalled> {
        self.is_broken |= link.name == DEVICE && !link.running;
        if self.underlay == Some(link.index) { self.set_mtu(Some(link)) } else { Ok(()) }
    }

    pub fn suspect_device(&mut self) {
        self.is_broken = true;
    }

    /// Restores the device and writes the nodes, if either has failed. What fails again waits for the next call.
    pub fn retry(&mut self) {
        self.nodes.retry();
        self.is_broken = self.is_broken && self.make_device().is_err();
    }

    fn set_mtu(&mut self, underlay: Option<&Link>) -> Result<(), NotInstalled> {
        let mtu = underlay
            .map_or(SAFE_MTU, |link| link.mtu.min(DEVICE_MTU).saturating_sub(IPV4_OVERHEAD));
        self.settings.change(|settings| settings.tunnel_mtu = mtu)
    }

    /// Returns how many repairs it made.
    pub fn repair(&mut self) -> usize {
        self.nodes.repair()
            + usize::from(!self.is_broken && self.make_device().is_ok_and(|is_new| is_new))
    }

    /// Returns whether the device had to be made or raised. An earlier agent's keeps its traffic.
    fn make_device(&self) -> io::Result<bool> {
        match self.netlink.link_named(DEVICE, None)? {
            Some(device) if has_port(&device, self.port) => {
                return if link(&device).running { Ok(false) } else { self.raise_device() };
            }
            Some(_) => remove_device()?,
            None => {}
        }
        let device = LinkMessageBuilder::<LinkVxlan>::new(DEVICE).collect_metadata(true);
        let device = device.learning(false).port(self.port).mtu(DEVICE_MTU).arp(false).build();
        self.netlink.ask(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL)?;
        // Without an address it sends nothing of its own. A node without IPv6 refuses, and has none.
        let none = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let quiet = LinkUnspec::new_with_name(DEVICE)
            .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![none]));
        let _ = self.netlink.ask(Message::SetLink(quiet.build()), 0);
        self.raise_device()
    }

    fn raise_device(&self) -> io::Result<bool> {
        self.netlink.ask(Message::SetLink(LinkUnspec::new_with_name(DEVICE).up().build()), 0)?;
        Ok(true)
    }
}

fn has_port(device: &LinkMessage, port: u16) -> bool {
    let has_it = |fact: &LinkInfo| matches!(fact, LinkInfo::Data(InfoData::Vxlan(data)) if data.contains(&InfoVxlan::Port(port)));
    device.attributes.iter().any(
        |attribute| matches!(attribute, LinkAttribute::LinkInfo(facts) if facts.iter().any(has_it)),
    )
}

pub fn remove_device() -> io::Result<()> {
    let netlink = Netlink::open()?;
    let Some(device) = netlink.link_named(DEVICE, None)? else { return Ok(()) };
    netlink
        .ask(Message::DelLink(LinkUnspec::new_with_index(device.header.index).build()), 0)
        .map(drop)
}
