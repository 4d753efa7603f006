//! Checks other nodes through the tunnel. Their programs answer, and ours note the answer.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;
use std::time::Duration;

use super::keys::sending;
use crate::dataplane::kernel::boot_time;
use crate::dataplane::kernel::layout::{Node, TUNNEL_KIND_BITS, TUNNEL_PING, TunnelKey};
use crate::dataplane::kernel::maps::Table;
use crate::dataplane::kernel::settings::SettingsMap;
use crate::model::NodeId;

/// Without an answer for this long, a node is silent.
const PATIENCE: Duration = Duration::from_millis(1900);
/// The finding lapses unless it is renewed, so that a dead agent leaves no node shunned.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub enum Liveness {
    /// Too little has been asked of it yet to say.
    Unasked,
    Answering,
    Silent,
}

pub struct Peers {
    port: u16,
    nodes: Table<u64, Node>,
    settings: SettingsMap,
    /// For IPv4 and IPv6, where the node has them.
    sockets: [Option<UdpSocket>; 2],
    /// When the first ping that has had no answer was sent, and how many there have been.
    unanswered: HashMap<NodeId, (u64, u32)>,
}

impl Peers {
    pub const INTERVAL: Duration = Duration::from_millis(400);

    pub fn open(maps: &Path, port: u16) -> anyhow::Result<Self> {
        let open = |any: IpAddr| {
            UdpSocket::bind((any, 0)).ok().filter(|socket| socket.set_nonblocking(true).is_ok())
        };
        Ok(Self {
            port,
            nodes: Table::from_pin(maps, "nodes")?,
            settings: SettingsMap::open(maps)?,
            sockets: [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()].map(open),
            unanswered: HashMap::new(),
        })
    }

    /// Judges the node by the pings so far, and sends another.
    pub fn check(&mut self, id: NodeId) -> Liveness {
        let now = boot_time();
        let Some((node, key)) = self.nodes.get(&id.0).zip(sending(&self.settings.get().keys, now))
        else {
            return Liveness::Silent;
        };
        let (since, pings) = self.unanswered.entry(id).or_insert((now, 0));
        let has_answered = node.answered >= *since;
        if has_answered {
            (*since, *pings) = (now, 0);
        }
        // Counting pings too keeps a stalled agent from judging by a single one.
        let is_silent = now - *since >= PATIENCE.as_nanos() as u64 && *pings >= 3
            || node.silent_until > now && !has_answered;
        *pings += 1;
        let silent_until = if is_silent { now + SHUNNED_FOR.as_nanos() as u64 } else { 0 };
        if silent_until != node.silent_until {
            let _ = self.nodes.set(&id.0, &Node { silent_until, ..node });
        }
        let address = IpAddr::from(node.address);
        if let Some(socket) = &self.sockets[usize::from(address.is_ipv6())] {
            // A ping that cannot be sent gets no answer, which is the right outcome.
            let _ = socket.send_to(&ping(key, id), (address, self.port));
        }
        match (is_silent, has_answered) {
            (true, _) => Liveness::Silent,
            (_, true) => Liveness::Answering,
            _ => Liveness::Unasked,
        }
    }

    pub fn retain(&mut self, mut is_used: impl FnMut(NodeId) -> bool) {
        self.unanswered.retain(|&id, _| is_used(id));
    }
}

/// A VXLAN header, a frame whose token names no producer, and the node's ID.
fn ping(key: TunnelKey, node: NodeId) -> Vec<u8> {
    const HAS_NETWORK_ID: [u8; 4] = [8, 0, 0, 0];
    const NO_ACCOUNT_AND_EXPERIMENTAL_TYPE: [u8; 6] = [0, 0, 0, 0, 0x88, 0xb5];
    let network = (key.tag << TUNNEL_KIND_BITS | TUNNEL_PING) << 8;
    let frame =
        [&key.mask.to_be_bytes()[..], &NO_ACCOUNT_AND_EXPERIMENTAL_TYPE, &node.0.to_be_bytes()];
    [&HAS_NETWORK_ID[..], &network.to_be_bytes(), &frame.concat()].concat()
}
