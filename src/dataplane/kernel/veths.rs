//! Finds a pod's veth, and looks at its other end, without entering the pod's namespace.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use nix::time::{ClockId, clock_gettime};
use rtnetlink::packet_core::NLM_F_DUMP;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};

use super::netlink::{Netlink, link};
use super::table::failure;
use crate::dataplane::{Link, NotInstalled, Peer};
use crate::model::clock::{Shift, signed};

/// What runtimes call a pod's first interface.
const PRIMARY: &str = "eth0";
/// A status gives whole seconds.
const SLACK: SignedDuration = SignedDuration::from_secs(2);

pub struct Veths(Netlink);

/// A veth's other end.
#[derive(Default)]
pub struct Inside {
    pub mac: [u8; 6],
    pub addresses: Vec<IpAddr>,
}

/// A global address in another namespace.
struct Held {
    link: u32,
    address: IpAddr,
    /// In hundredths of a second since the boot, which wrap.
    added: u32,
}

impl Veths {
    pub fn open() -> io::Result<Self> {
        Netlink::open().map(Self)
    }

    pub fn inside(&self, peer: Peer) -> Result<Inside, NotInstalled> {
        Ok(Inside {
            mac: self.mac_of(peer)?,
            addresses: self.addresses_of(peer).map_err(unreadable)?,
        })
    }

    pub fn mac_of(&self, peer: Peer) -> Result<[u8; 6], NotInstalled> {
        let link = self.0.link(peer.index, Some(peer.namespace)).map_err(unreadable)?;
        let mac =
            link.into_iter().flat_map(|link| link.attributes).find_map(
                |attribute| match attribute {
                    LinkAttribute::Address(mac) => mac.try_into().ok(),
                    _ => None,
                },
            );
        Ok(mac.unwrap_or_default())
    }

    /// This node's ends of all the links that lead out of a namespace. Any that has none is an error.
    pub fn ways_out(&self, namespace: i32) -> Result<Vec<Link>, NotInstalled> {
        let mut question = LinkMessage::default();
        question.attributes.push(LinkAttribute::IfNetnsId(namespace));
        let answers = self.0.ask(Message::GetLink(question), NLM_F_DUMP).map_err(unreadable)?;
        let leads_out = |inner: &LinkMessage| {
            let has = |test: fn(&LinkAttribute) -> bool| inner.attributes.iter().any(test);
            let is_physical = !has(|fact| matches!(fact, LinkAttribute::LinkInfo(_)))
                && !inner.header.flags.contains(LinkFlags::Loopback);
            is_physical || has(|fact| matches!(fact, LinkAttribute::LinkNetNsId(_)))
        };
        let inner = answers.iter().filter_map(|answer| match answer {
            Message::NewLink(inner) if leads_out(inner) => Some(link(inner)),
            _ => None,
        });
        inner
            .map(|inner| {
                self.outer_end(namespace, &inner)
                    .map_err(unreadable)?
                    .ok_or(NotInstalled::Unconfinable(inner.name))
            })
            .collect()
    }

    fn outer_end(&self, namespace: i32, inner: &Link) -> io::Result<Option<Link>> {
        let outer = inner.peer.map(|outer| self.0.link(outer.index, None)).transpose()?;
        Ok(outer
            .flatten()
            .as_ref()
            .map(link)
            .filter(|outer| outer.peer == Some(Peer { namespace, index: inner.index })))
    }

    /// `None` if the namespace's file is not there to look at.
    pub fn of_sandbox(
        &self,
        path: &Path,
        addresses: &[IpAddr],
    ) -> Result<Option<Link>, NotInstalled> {
        match File::open(path).and_then(|file| self.in_namespace(&file, addresses)) {
            Ok(found) => found.map(Some),
            // Without mount propagation the file is there, but is no namespace.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::InvalidInput
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(failure(&format!("look into {}", path.display()), error)),
        }
    }

    fn in_namespace(
        &self,
        file: &File,
        wanted: &[IpAddr],
    ) -> io::Result<Result<Link, NotInstalled>> {
        let mut question = NsidMessage::default();
        question.attributes.push(NsidAttribute::Fd(file.as_raw_fd() as u32));
        let answers = self.0.ask(Message::GetNsId(question), 0)?.into_iter();
        let attributes = answers.flat_map(|answer| match answer {
            Message::NewNsId(answer) => answer.attributes,
            _ => Vec::new(),
        });
        let mut ids = attributes.filter_map(|attribute| {
            if let NsidAttribute::Id(id) = attribute { Some(id) } else { None }
        });
        // A namespace gets an ID when a link of this one first leads to it.
        let Some(namespace) = ids.find(|&id| id >= 0) else { return Ok(Err(NotInstalled::NoVeth)) };

        // A pod with a network stack of its own leaves no address on the link.
        let holder =
            self.addresses(namespace)?.into_iter().find(|held| wanted.contains(&held.address));
        let inner = match holder {
            Some(held) => self.0.link(held.link, Some(namespace))?,
            None => self.0.link_named(PRIMARY, Some(namespace))?,
        };
        let inner = inner.as_ref().map(link).unwrap_or_default();
        let why_not = if inner.is_netkit { NotInstalled::Netkit } else { NotInstalled::NoVeth };
        Ok(self.outer_end(namespace, &inner)?.ok_or(why_not))
    }

    /// The candidate that leads to these addresses. A pod can take another's address or give up its
    /// own, but cannot change which link the node routes it to.
    pub fn leading_to<'a>(
        &self,
        addresses: &[IpAddr],
        candidates: impl Iterator<Item = &'a Link>,
    ) -> Result<Link, NotInstalled> {
        let failed = |error| failure("look for a pod's veth", error);
        let first = *addresses.first().ok_or(NotInstalled::NoSandbox)?;
        let (routed, candidates) =
            (self.0.host_route_to(first).map_err(failed)?, candidates.collect_vec());
        let veths = candidates.iter().filter_map(|&link| Some((link, link.peer?)));
        if let Some((link, _)) = veths.clone().find(|(link, _)| Some(link.index) == routed) {
            return Ok(link.clone());
        }
        let mut found = Vec::new();
        for (link, peer) in veths {
            let held = self.addresses_of(peer).map_err(failed)?;
            found.extend(addresses.iter().all(|address| held.contains(address)).then_some(link));
        }
        match found[..] {
            [only] => Ok(only.clone()),
            [] if candidates.iter().any(|link| link.is_netkit) => Err(NotInstalled::Netkit),
            [] => Err(NotInstalled::NoVeth),
            _ => Err(NotInstalled::SeveralVeths),
        }
    }

    /// Fails if the veth's sandbox was made after this time, and so is not one that was reported then.
    /// A pod can make its sandbox seem younger, but not older.
    pub fn check_older(&self, link: &Link, reported: Timestamp) -> Result<(), NotInstalled> {
        let Some(peer) = link.peer else { return Ok(()) };
        let held = self.addresses(peer.namespace).map_err(unreadable)?;
        let uptime = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::MAX, Duration::from);
        let age = |held: &Held| {
            let hundredths = ((uptime.as_millis() / 10) as u32).wrapping_sub(held.added);
            Duration::from_millis(10) * hundredths
        };
        let age = held.iter().map(age).max().unwrap_or(uptime).min(uptime);
        let is_older = Timestamp::now().minus(signed(age)) <= reported.plus(SLACK);
        if is_older { Ok(()) } else { Err(NotInstalled::StaleStatus) }
    }

    fn addresses_of(&self, peer: Peer) -> io::Result<Vec<IpAddr>> {
        let all = self.addresses(peer.namespace)?.into_iter();
        Ok(all.filter(|held| held.link == peer.index).map(|held| held.address).collect())
    }

    /// A namespace that is gone has none.
    fn addresses(&self, namespace: i32) -> io::Result<Vec<Held>> {
        let mut question = AddressMessage::default();
        question.attributes.push(AddressAttribute::TargetNetNsId(namespace));
        let answers = match self.0.ask(Message::GetAddress(question), NLM_F_DUMP) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Vec::new(),
            answers => answers?,
        };
        let own = |answer: Message| {
            let Message::NewAddress(answer) = answer else { return None };
            // On a point-to-point link, `Address` is the far end's and `Local` follows it.
            let address = answer.attributes.iter().filter_map(|attribute| match attribute {
                AddressAttribute::Local(address) => Some((true, *address)),
                AddressAttribute::Address(address) => Some((false, *address)),
                _ => None,
            });
            let is_global = answer.header.scope == AddressScope::Universe;
            let added = answer.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::CacheInfo(times) => Some(times.cstamp),
                _ => None,
            });
            let (link, address) = (answer.header.index, address.max().filter(|_| is_global)?.1);
            Some(Held { link, address, added: added.unwrap_or_default() })
        };
        Ok(answers.into_iter().filter_map(own).collect())
    }
}

fn unreadable(error: io::Error) -> NotInstalled {
    failure("read a veth's peer", error)
}
