//! The kernel's WireGuard devices. Each holds one private key, which exists nowhere else and so
//! outlives the agent but not a reboot. A rotation makes a second device beside the first.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use netlink_packet_generic::GenlMessage;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr,
    WireguardAttribute as Attribute, WireguardCmd, WireguardMessage, WireguardPeer,
    WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags,
};
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::sys::protocols::NETLINK_GENERIC;
use rtnetlink::{LinkUnspec, LinkWireguard};
use tracing::info;

use crate::dataplane::kernel::layout::{FIRST_WIREGUARD_ID, WIREGUARD_DEVICES};
use crate::dataplane::kernel::netlink::{Netlink, link};
use crate::model::NodeKey;

pub const DEVICES: [&str; WIREGUARD_DEVICES] = ["serviceroute1", "serviceroute2"];
/// The programs judge sizes. This is too small for IPv6, so the stack drops whatever no program has
/// taken, rather than forward it.
const DEVICE_MTU: u32 = 1264;
/// How long the former key stays once the other nodes have been told of its successor.
const RETIREMENT: Duration = Duration::from_mins(1);

/// What the programs know a device by.
pub fn wireguard_id(name: &str) -> Option<u32> {
    Some(FIRST_WIREGUARD_ID + DEVICES.iter().position(|device| *device == name)? as u32)
}

/// The start of a key, which is also the start of its node's addresses inside WireGuard.
pub fn prefix(public: &[u8; 32]) -> u64 {
    u64::from_ne_bytes(std::array::from_fn(|place| public[place]))
}

pub struct WireGuard {
    links: Netlink,
    generic: Netlink,
    family: u16,
    /// The first device's. The second has the next.
    port: u16,
    /// The latest first.
    devices: Vec<Device>,
    retires_at: Option<Instant>,
}

struct Device {
    name: &'static str,
    index: u32,
    key: NodeKey,
    /// Names the Secret under which its key was made, and is kept as its alias.
    generation: Option<String>,
}

impl WireGuard {
    /// `None` if the kernel lacks it. Asking loads the module.
    pub fn open(port: u16) -> io::Result<Option<Self>> {
        let generic = Netlink::of(NETLINK_GENERIC)?;
        let nlas = vec![GenlCtrlAttrs::FamilyName("wireguard".into())];
        let answers = match generic
            .ask(GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas }), 0)
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            answers => answers?,
        };
        let family =
            answers.into_iter().flat_map(|answer| answer.payload.nlas).find_map(|attribute| {
                match attribute {
                    GenlCtrlAttrs::FamilyId(id) => Some(id),
                    _ => None,
                }
            });
        let links = Netlink::open()?;
        Ok(family.map(|family| Self {
            links,
            generic,
            family,
            port,
            devices: Vec::new(),
            retires_at: None,
        }))
    }

    /// The latest first.
    pub fn keys(&self) -> impl Iterator<Item = NodeKey> {
        self.devices.iter().map(|device| device.key)
    }

    pub fn id_of(&self, key: &NodeKey) -> Option<u32> {
        wireguard_id(self.devices.iter().find(|device| device.key == *key)?.name)
    }

    /// Takes the devices that are there, and makes one if there is none.
    pub fn restore(&mut self) -> io::Result<()> {
        let mut devices = Vec::new();
        for name in DEVICES {
            devices.extend(self.adopt(name)?);
        }
        devices.sort_by_key(|device| std::cmp::Reverse(device.index));
        self.devices = devices;
        if self.devices.is_empty() { self.add_device() } else { Ok(()) }
    }

    /// Gives the node a new key whenever the Secret changes, and retires the former one in time.
    pub fn rotate(&mut self, generation: &str, published: &[NodeKey]) -> io::Result<()> {
        match &self.devices[..] {
            [Device { generation: None, name, .. }, ..] => {
                let alias = LinkAttribute::IfAlias(generation.into());
                let change = LinkUnspec::new_with_name(name).append_extra_attribute(alias);
                self.links.ask(Message::SetLink(change.build()), 0)?;
                self.devices[0].generation = Some(generation.into());
            }
            [only] if only.generation.as_deref() != Some(generation) => self.add_device()?,
            [latest, former] if published.first() == Some(&latest.key) => {
                let now = Instant::now();
                let is_due = *self.retires_at.get_or_insert(now + RETIREMENT) <= now;
                if is_due {
                    self.links.remove(former.name)?;
                    self.devices.pop();
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_device(&mut self) -> io::Result<()> {
        let is_taken = self.devices.iter().any(|device| device.name == DEVICES[0]);
        let name = DEVICES[usize::from(is_taken)];
        self.links.remove(name)?;
        let device = LinkWireguard::new(name).mtu(DEVICE_MTU).build();
        self.links.ask(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL)?;
        let mut private = [0; 32];
        getrandom::fill(&mut private).map_err(|error| io::Error::other(error.to_string()))?;
        self.set(
            name,
            vec![Attribute::PrivateKey(private), Attribute::ListenPort(self.port_of(name))],
        )?;
        let device = self.adopt(name)?.ok_or(io::ErrorKind::NotFound)?;
        info!(device = name, port = device.key.port, "made a WireGuard key");
        self.devices.insert(0, device);
        self.retires_at = None;
        Ok(())
    }

    /// Raises the device. One that lacks a key or has another port is removed.
    fn adopt(&self, name: &'static str) -> io::Result<Option<Device>> {
        let Some(message) = self.links.link_named(name, None)? else { return Ok(None) };
        let (facts, port) = (self.get(name)?, self.port_of(name));
        let public = facts.iter().find_map(|fact| match fact {
            Attribute::PublicKey(public) => Some(*public),
            _ => None,
        });
        let Some(public) = public.filter(|_| facts.contains(&Attribute::ListenPort(port))) else {
            return self.links.remove(name).map(|()| None);
        };
        if !link(&message).running {
            self.links.raise(name)?;
        }
        let generation = message.attributes.iter().find_map(|attribute| match attribute {
            LinkAttribute::IfAlias(alias) => Some(alias.clone()),
            _ => None,
        });
        Ok(Some(Device {
            name,
            index: message.header.index,
            key: NodeKey { public, port },
            generation,
        }))
    }

    fn port_of(&self, name: &str) -> u16 {
        self.port + u16::from(name != DEVICES[0])
    }

    pub fn add_peer(&self, key: &NodeKey, address: IpAddr) -> io::Result<()> {
        let first = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>([prefix(&key.public), 0]));
        let addresses = WireguardAllowedIp(vec![
            WireguardAllowedIpAttr::Family(WireguardAddressFamily::Ipv6),
            WireguardAllowedIpAttr::IpAddr(first.into()),
            WireguardAllowedIpAttr::Cidr(64),
        ]);
        let peer = WireguardPeer(vec![
            PeerAttribute::PublicKey(key.public),
            PeerAttribute::Endpoint(SocketAddr::new(address, key.port)),
            PeerAttribute::AllowedIps(vec![addresses]),
        ]);
        self.devices.iter().try_for_each(|device| {
            self.set(device.name, vec![Attribute::Peers(vec![peer.clone()])])
        })
    }

    /// Removes the peers whose keys' prefixes fail the test.
    pub fn retain_peers(&self, keeps: impl Fn(u64) -> bool) -> io::Result<()> {
        for Device { name, .. } in &self.devices {
            let peers = self.get(name)?.into_iter().flat_map(|fact| match fact {
                Attribute::Peers(peers) => peers,
                _ => Vec::new(),
            });
            for key in peers.flat_map(|peer| peer.0) {
                if matches!(&key, PeerAttribute::PublicKey(public) if !keeps(prefix(public))) {
                    let removal = WireguardPeer(vec![
                        key,
                        PeerAttribute::Flags(WireguardPeerFlags::RemoveMe),
                    ]);
                    self.set(name, vec![Attribute::Peers(vec![removal])])?;
                }
            }
        }
        Ok(())
    }

    fn get(&self, name: &str) -> io::Result<Vec<Attribute>> {
        self.ask(WireguardCmd::GetDevice, name, Vec::new(), NLM_F_DUMP)
    }

    fn set(&self, name: &str, attributes: Vec<Attribute>) -> io::Result<()> {
        self.ask(WireguardCmd::SetDevice, name, attributes, 0).map(drop)
    }

    fn ask(
        &self,
        cmd: WireguardCmd,
        name: &str,
        mut attributes: Vec<Attribute>,
        flags: u16,
    ) -> io::Result<Vec<Attribute>> {
        attributes.push(Attribute::IfName(name.into()));
        let mut question = GenlMessage::from_payload(WireguardMessage { cmd, attributes });
        question.set_resolved_family_id(self.family);
        Ok(self
            .generic
            .ask(question, flags)?
            .into_iter()
            .flat_map(|answer| answer.payload.attributes)
            .collect())
    }
}
