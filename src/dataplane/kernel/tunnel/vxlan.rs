//! The device that carries the tunnel in the clear.

use std::io;

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoVxlan, LinkAttribute, LinkInfo,
    LinkMessage,
};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVxlan};

use crate::dataplane::kernel::netlink::{Netlink, link};

pub const DEVICE: &str = "serviceroute0";
/// The programs judge sizes, so the device takes any.
pub const DEVICE_MTU: u32 = 65_000;

/// Returns whether the device had to be made or raised. An earlier agent's keeps its traffic.
pub fn make_device(netlink: &Netlink, port: u16) -> io::Result<bool> {
    match netlink.link_named(DEVICE, None)? {
        Some(device) if has_port(&device, port) => {
            return if link(&device).running {
                Ok(false)
            } else {
                netlink.raise(DEVICE).map(|()| true)
            };
        }
        Some(_) => netlink.remove(DEVICE)?,
        None => {}
    }
    let device = LinkMessageBuilder::<LinkVxlan>::new(DEVICE).collect_metadata(true);
    let device = device.learning(false).port(port).mtu(DEVICE_MTU).arp(false).build();
    netlink.ask(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL)?;
    // Without an address it sends nothing of its own. A node without IPv6 refuses, and has none.
    let none = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let quiet = LinkUnspec::new_with_name(DEVICE)
        .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![none]));
    let _ = netlink.ask(Message::SetLink(quiet.build()), 0);
    netlink.raise(DEVICE).map(|()| true)
}

fn has_port(device: &LinkMessage, port: u16) -> bool {
    let has_it = |fact: &LinkInfo| matches!(fact, LinkInfo::Data(InfoData::Vxlan(data)) if data.contains(&InfoVxlan::Port(port)));
    device.attributes.iter().any(
        |attribute| matches!(attribute, LinkAttribute::LinkInfo(facts) if facts.iter().any(has_it)),
    )
}
