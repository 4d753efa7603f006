//! Where a pod's gate asks whether the pod is confined. No host has these addresses, so only the dataplane answers.

use std::net::{Ipv4Addr, Ipv6Addr};

pub const IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
pub const IPV6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 8);
pub const PORT: u16 = 9;
