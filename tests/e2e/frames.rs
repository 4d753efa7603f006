//! Ethernet frames, built and read by a library that shares no code with the product.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader, TransportSlice,
};

#[derive(Clone, Copy)]
pub enum Segment {
    Udp,
    Tcp,
    Syn,
    SynAck,
    /// With its sequence number.
    Reset(u32),
}

impl Segment {
    pub fn frame(self, [from, to]: [SocketAddr; 2], payload: &[u8]) -> Vec<u8> {
        let ip = between(from.ip(), to.ip());
        let (mut frame, from, to) = (Vec::new(), from.port(), to.port());
        match self {
            Self::Udp => ip.udp(from, to).write(&mut frame, payload),
            Self::Tcp => ip.tcp(from, to, 1, 1000).write(&mut frame, payload),
            Self::Syn => ip.tcp(from, to, 1, 1000).syn().write(&mut frame, payload),
            Self::SynAck => ip.tcp(from, to, 1, 1000).syn().ack(2).write(&mut frame, payload),
            Self::Reset(sequence) => ip.tcp(from, to, sequence, 0).rst().write(&mut frame, payload),
        }
        .unwrap();
        frame
    }
}

/// The header has the ports.
pub fn tcp_frame([from, to]: [SocketAddr; 2], tcp: TcpHeader, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    between(from.ip(), to.ip()).tcp_header(tcp).write(&mut frame, payload).unwrap();
    frame
}

fn between(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let link = PacketBuilder::ethernet2([2; 6], [0xee; 6]);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    }
}

pub fn addresses(frame: &[u8]) -> Option<[IpAddr; 2]> {
    match SlicedPacket::from_ethernet(frame).ok()?.net? {
        NetSlice::Ipv4(ip) => {
            Some([ip.header().source_addr().into(), ip.header().destination_addr().into()])
        }
        NetSlice::Ipv6(ip) => {
            Some([ip.header().source_addr().into(), ip.header().destination_addr().into()])
        }
        NetSlice::Arp(_) => None,
    }
}

/// Source and destination.
pub fn ends(frame: &[u8]) -> Option<[SocketAddr; 2]> {
    let ports = match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(udp) => [udp.source_port(), udp.destination_port()],
        TransportSlice::Tcp(tcp) => [tcp.source_port(), tcp.destination_port()],
        _ => return None,
    };
    addresses(frame)
        .map(|addresses| [0, 1].map(|side| SocketAddr::new(addresses[side], ports[side])))
}

pub fn mutate(frame: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut frame = frame.to_vec();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(12..frame.len().min(110));
        match rng.u8(..8) {
            0 => frame.truncate(at.max(14)),
            // Protocols and extension headers that the programs know.
            1 | 2 => frame[at] = [0, 1, 4, 6, 17, 41, 44, 58, 60][rng.usize(..9)],
            3 => drop(frame.splice(at..at, [17, 0, 0, rng.u8(..), 0, 0, 0, 1])),
            _ => frame[at] ^= 1 << rng.u8(..8),
        }
    }
    frame
}
