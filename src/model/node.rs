//! A node of the cluster.

use std::net::IpAddr;

use super::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    /// Its own inside the cluster, one of each family at most.
    pub addresses: Box<[IpAddr]>,
    pub zone: Option<Name>,
}

impl Node {
    /// Where the tunnel from `sender` ends. IPv4 is preferred, since its routers can fragment.
    pub fn tunnel_end(&self, sender: &Self) -> Option<IpAddr> {
        let is_shared =
            |end: &IpAddr| sender.addresses.iter().any(|own| own.is_ipv4() == end.is_ipv4());
        self.addresses.iter().copied().filter(is_shared).min_by_key(IpAddr::is_ipv6)
    }
}
