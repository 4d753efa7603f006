//! A node of the cluster.

use std::net::IpAddr;

use jiff::Timestamp;

use super::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    /// Its own inside the cluster, one of each family at most.
    pub addresses: Box<[IpAddr]>,
    pub zone: Option<Name>,
    /// The latest first. It has two during a rotation, and none if it does not encrypt.
    pub keys: Box<[NodeKey]>,
    /// Of two nodes with one address, the later has replaced the other.
    pub joined: Timestamp,
}

/// A WireGuard public key, and the UDP port at which its node listens for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeKey {
    pub public: [u8; 32],
    pub port: u16,
}

/// A node as this one reaches it.
#[derive(Clone, Debug, PartialEq)]
pub struct TunnelEnd {
    pub address: IpAddr,
    /// This node's, of the same family.
    pub own_address: Option<IpAddr>,
    pub keys: Box<[NodeKey]>,
    pub joined: Timestamp,
}

/// Whether WireGuard carries the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Encryption {
    /// Between any two nodes whose kernels have WireGuard
    Auto,
    /// Always; a node without a key is neither sent to nor listened to
    Required,
    /// Never to or from this node
    Off,
}

impl Node {
    /// IPv4 is preferred, since its routers can fragment.
    pub fn tunnel_end(&self, own: Option<&Self>) -> Option<TunnelEnd> {
        let own_address = |end: &IpAddr| {
            own?.addresses.iter().copied().find(|own| own.is_ipv4() == end.is_ipv4())
        };
        let is_shared = |end: &IpAddr| own.is_none() || own_address(end).is_some();
        let address =
            self.addresses.iter().copied().filter(is_shared).min_by_key(IpAddr::is_ipv6)?;
        Some(TunnelEnd {
            address,
            own_address: own_address(&address),
            keys: self.keys.clone(),
            joined: self.joined,
        })
    }
}
