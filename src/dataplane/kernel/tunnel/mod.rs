//! The VXLAN tunnel between nodes: its device, its nodes, its keys and the checks of its peers.

mod keys;
mod peers;

use std::collections::HashSet;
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
pub use peers::{Liveness, Peers};

use super::layout::{MAX_NODES, Node};
use super::maps::{Table, failure};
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
    nodes: Table<u64, Node>,
    written: HashSet<u64>,
    settings: SettingsMap,
    netlink: Netlink,
}

impl Tunnel {
    pub fn open(maps: &Path, own: NodeId, port: u16) -> anyhow::Result<Self> {
        let tunnel = Self {
            port,
            own,
            underlay: None,
            nodes: Table::from_pin(maps, "nodes")?,
            written: HashSet::new(),
            settings: SettingsMap::open(maps)?,
            netlink: Netlink::open()?,
        };
        tunnel.make_device().with_context(|| {
            format!("cannot make the VXLAN device {DEVICE}; is UDP port {port} free? --tunnel-port picks another")
        })?;
        Ok(tunnel)
    }

    pub fn usage(&self) -> (&'static str, usize, usize) {
        ("nodes", self.written.len(), MAX_NODES as usize)
    }

    pub fn set_node(&mut self, id: NodeId, address: Option<IpAddr>) -> Result<(), NotInstalled> {
        if id == self.own {
            self.find_underlay(address).map_err(|it| failure("find the node's interface", it))?;
        }
        let Some(address) = address.map(Into::into) else {
            self.written.remove(&id.0);
            return self.nodes.delete(&id.0);
        };
        if self.nodes.get(&id.0).is_none_or(|node| node.address != address) {
            self.nodes.set(&id.0, &Node { address, ..Node::default() })?;
        }
        self.written.insert(id.0);
        Ok(())
    }

    fn find_underlay(&mut self, own: Option<IpAddr>) -> anyhow::Result<()> {
        let holder = getifaddrs()?.find(|it| {
            let address = it.address.and_then(|address| Some(address.as_sockaddr_in()?.ip()));
            address.is_some_and(|address| own == Some(address.into()))
        });
        self.underlay = holder.map(|it| if_nametoindex(it.interface_name.as_str())).transpose()?;
        let underlay = self.underlay.map(|index| self.netlink.link(index, None)).transpose()?;
        Ok(self.set_mtu(underlay.flatten().as_ref().map(link).as_ref())?)
    }

    pub fn note_link(&mut self, link: &Link) -> Result<(), NotInstalled> {
        if self.underlay == Some(link.index) { self.set_mtu(Some(link)) } else { Ok(()) }
    }

    fn set_mtu(&mut self, underlay: Option<&Link>) -> Result<(), NotInstalled> {
        let mtu =
            underlay.map_or(SAFE_MTU, |it| it.mtu.min(DEVICE_MTU).saturating_sub(IPV4_OVERHEAD));
        self.settings.change(|settings| settings.tunnel_mtu = mtu)
    }

    /// Returns how many repairs it made.
    pub fn repair(&mut self) -> usize {
        let strays = self.nodes.retain(|id| self.written.contains(id));
        strays + usize::from(self.make_device().is_ok_and(|is_new| is_new))
    }

    /// Returns whether the device had to be made or raised. An earlier agent's keeps its traffic.
    pub fn make_device(&self) -> io::Result<bool> {
        match self.netlink.link_named(DEVICE)? {
            Some(device) if has_port(&device, self.port) && link(&device).running => {
                return Ok(false);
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
        self.netlink.ask(Message::SetLink(LinkUnspec::new_with_name(DEVICE).up().build()), 0)?;
        Ok(true)
    }
}

fn has_port(device: &LinkMessage, port: u16) -> bool {
    let has_it = |fact: &LinkInfo| matches!(fact, LinkInfo::Data(InfoData::Vxlan(data)) if data.contains(&InfoVxlan::Port(port)));
    device
        .attributes
        .iter()
        .any(|it| matches!(it, LinkAttribute::LinkInfo(facts) if facts.iter().any(has_it)))
}

pub fn remove_device() -> io::Result<()> {
    let netlink = Netlink::open()?;
    let Some(device) = netlink.link_named(DEVICE)? else { return Ok(()) };
    netlink
        .ask(Message::DelLink(LinkUnspec::new_with_index(device.header.index).build()), 0)
        .map(drop)
}
