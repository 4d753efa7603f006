//! Requests to the kernel, and questions about links and routes. It answers within the call, so nothing here waits.

use std::io;
use std::net::IpAddr;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt::SndBufForce};
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rtnetlink::packet_route::link::{
    InfoKind, InfoPortKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::{Socket, protocols::NETLINK_ROUTE};

use crate::dataplane::{Link, Peer};

pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let netlink = Self::of(NETLINK_ROUTE)?;
        // Otherwise a dump ignores the namespace that it is asked about.
        netlink.0.set_netlink_get_strict_chk(true)?;
        Ok(netlink)
    }

    pub fn of(protocol: isize) -> io::Result<Self> {
        Socket::new(protocol).map(Self)
    }

    pub fn ask<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        question: M,
        flags: u16,
    ) -> io::Result<Vec<M>> {
        self.ask_together([(question, NLM_F_ACK | flags)])
    }

    /// Sends them in one datagram. One must ask for an acknowledgment, and any may fail before it.
    pub fn ask_together<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        questions: impl IntoIterator<Item = (M, u16)>,
    ) -> io::Result<Vec<M>> {
        const ALWAYS_FITS: usize = 4096;
        let (sequence_number, mut bytes) = (fastrand::u32(..), Vec::new());
        for (question, flags) in questions {
            let mut request = NetlinkMessage::new(
                NetlinkHeader::default(),
                NetlinkPayload::InnerMessage(question),
            );
            request.header.flags = NLM_F_REQUEST | flags;
            request.header.sequence_number = sequence_number;
            request.finalize();
            let start = bytes.len();
            bytes.resize(start + request.buffer_len(), 0);
            request.serialize(&mut bytes[start..]);
        }
        if bytes.len() > ALWAYS_FITS {
            setsockopt(&self.0, SndBufForce, &bytes.len())?;
        }
        self.0.send(&bytes, 0)?;

        let mut answers = Vec::new();
        loop {
            let (bytes, _) = self.0.recv_from_full()?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let answer = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
                rest = rest
                    .get(answer.header.length.next_multiple_of(4) as usize..)
                    .unwrap_or_default();
                let code = match answer.payload {
                    // Left over from a question whose answer could not be read.
                    _ if answer.header.sequence_number != sequence_number => {
                        continue;
                    }
                    NetlinkPayload::InnerMessage(message) => {
                        answers.push(message);
                        continue;
                    }
                    NetlinkPayload::Done(done) => done.code,
                    NetlinkPayload::Error(error) => error.raw_code(),
                    _ => continue,
                };
                return if code == 0 {
                    Ok(answers)
                } else {
                    Err(io::Error::from_raw_os_error(-code))
                };
            }
        }
    }

    /// A link of this namespace or of another, if both still exist.
    pub fn link(&self, index: u32, namespace: Option<i32>) -> io::Result<Option<LinkMessage>> {
        let mut question = LinkMessage::default();
        question.header.index = index;
        question.attributes.extend(namespace.map(LinkAttribute::IfNetnsId));
        self.find_link(question)
    }

    pub fn link_named(
        &self,
        name: &str,
        namespace: Option<i32>,
    ) -> io::Result<Option<LinkMessage>> {
        let mut question = LinkMessage::default();
        question.attributes.push(LinkAttribute::IfName(name.into()));
        question.attributes.extend(namespace.map(LinkAttribute::IfNetnsId));
        self.find_link(question)
    }

    pub fn raise(&self, name: &str) -> io::Result<()> {
        self.ask(Message::SetLink(LinkUnspec::new_with_name(name).up().build()), 0).map(drop)
    }

    /// Removing what is already gone succeeds.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        self.ask_for_one(
            Message::DelLink(LinkUnspec::new_with_name(name).build()),
            &[Errno::ENODEV],
        )
        .map(drop)
    }

    fn find_link(&self, question: LinkMessage) -> io::Result<Option<LinkMessage>> {
        Ok(match self.ask_for_one(Message::GetLink(question), &[Errno::ENODEV, Errno::EINVAL])? {
            Some(Message::NewLink(link)) => Some(link),
            _ => None,
        })
    }

    /// The index of the link that the node would send on, given the one that it would like to.
    pub fn route_to(&self, address: IpAddr, through: Option<u32>) -> io::Result<Option<u32>> {
        Ok(self.look_up(address, through, RouteFlags::empty())?.as_ref().and_then(output_link))
    }

    /// The index of the link that the node has a route to for this one address, with no gateway.
    pub fn host_route_to(&self, address: IpAddr) -> io::Result<Option<u32>> {
        let is_direct = |route: &RouteMessage| {
            let has_gateway = |attribute: &_| {
                matches!(attribute, RouteAttribute::Gateway(_) | RouteAttribute::Via(_))
            };
            route.header.destination_prefix_length == if address.is_ipv4() { 32 } else { 128 }
                && !route.attributes.iter().any(has_gateway)
        };
        Ok(self
            .look_up(address, None, RouteFlags::FibMatch)?
            .filter(is_direct)
            .as_ref()
            .and_then(output_link))
    }

    fn look_up(
        &self,
        address: IpAddr,
        through: Option<u32>,
        flags: RouteFlags,
    ) -> io::Result<Option<RouteMessage>> {
        let mut question = RouteMessage::default();
        question.header.flags = flags;
        (question.header.address_family, question.header.destination_prefix_length) = match address
        {
            IpAddr::V4(_) => (AddressFamily::Inet, 32),
            IpAddr::V6(_) => (AddressFamily::Inet6, 128),
        };
        question.attributes.push(RouteAttribute::Destination(address.into()));
        question.attributes.extend(through.map(RouteAttribute::Oif));
        // The last two are how a route that prohibits or discards shows.
        let none = [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EACCES, Errno::EINVAL];
        Ok(match self.ask_for_one(Message::GetRoute(question), &none)? {
            Some(Message::NewRoute(route)) => Some(route),
            _ => None,
        })
    }

    fn ask_for_one(&self, question: Message, absent: &[Errno]) -> io::Result<Option<Message>> {
        match self.ask(question, 0) {
            Err(error)
                if absent.iter().any(|&errno| error.raw_os_error() == Some(errno as i32)) =>
            {
                Ok(None)
            }
            answers => Ok(answers?.pop()),
        }
    }
}

fn output_link(route: &RouteMessage) -> Option<u32> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    })
}

pub fn link(message: &LinkMessage) -> Link {
    let running = message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
    let mut link = Link { index: message.header.index, running, ..Link::default() };
    let (mut facts, mut controller, mut namespace, mut index) = (&[][..], None, None, None);
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name.into(),
            LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
            LinkAttribute::Controller(value) => controller = Some(*value),
            LinkAttribute::LinkNetNsId(value) => namespace = Some(*value),
            LinkAttribute::Link(value) => index = Some(*value),
            LinkAttribute::LinkInfo(value) => facts = value,
            _ => {}
        }
    }
    link.bridge = controller.filter(|_| facts.contains(&LinkInfo::PortKind(InfoPortKind::Bridge)));
    link.is_netkit = facts.contains(&LinkInfo::Kind(InfoKind::Netkit));
    if facts.contains(&LinkInfo::Kind(InfoKind::Veth)) {
        link.peer = namespace.zip(index).map(|(namespace, index)| Peer { namespace, index });
    }
    link
}
