//! What a consumer dials.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Serialize;

use super::Protocol;

/// One address or a prefix, and one port or a range. It is serialized only into policies' digests,
/// and a policy has neither a prefix nor a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Target {
    pub address: IpAddr,
    /// Its length, if it is shorter than an address.
    #[serde(skip)]
    pub prefix: Option<u8>,
    pub protocol: Protocol,
    /// 0 for all that are dialled at the address, in either protocol.
    pub port: u16,
    #[serde(skip)]
    pub last_port: u16,
}

impl Target {
    pub fn new(address: IpAddr, protocol: Protocol, port: u16) -> Self {
        Self { address, prefix: None, protocol, port, last_port: port }
    }

    /// Stands for an address or a prefix as a whole.
    pub fn any_port(addresses: impl Into<IpNet>) -> Self {
        let addresses = addresses.into();
        let prefix =
            Some(addresses.prefix_len()).filter(|&length| length < addresses.max_prefix_len());
        Self { prefix, ..Self::new(addresses.addr(), Protocol::Tcp, 0) }
    }

    pub fn addresses(&self) -> IpNet {
        self.prefix
            .and_then(|length| IpNet::new(self.address, length).ok())
            .unwrap_or(self.address.into())
    }

    /// Whether it stands for more than one address and port, and is no mere address.
    pub fn is_wide(&self) -> bool {
        self.prefix.is_some() || self.port != self.last_port
    }

    /// Whether a packet to one address and port is within it.
    pub fn covers(&self, dialled: &Self) -> bool {
        let has_port = self.protocol == dialled.protocol
            && (self.port..=self.last_port).contains(&dialled.port);
        self.addresses().contains(&dialled.address) && (self.port == 0 || has_port)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, prefix, protocol, port, last_port } = *self;
        let addresses = prefix.map_or(address.to_string(), |length| format!("{address}/{length}"));
        let ports =
            if port == last_port { port.to_string() } else { format!("{port}-{last_port}") };
        match address {
            _ if port == 0 => f.write_str(&addresses),
            IpAddr::V4(_) => write!(f, "{addresses}:{ports}/{protocol}"),
            IpAddr::V6(_) => write!(f, "[{addresses}]:{ports}/{protocol}"),
        }
    }
}
