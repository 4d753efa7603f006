//! Whether the node has a route to the SIDs that paths lead to. Without one every packet is lost
//! after the programs have counted it.

use std::collections::HashMap;
use std::io;
use std::net::Ipv6Addr;

use super::netlink::Netlink;
use super::table::failure;
use crate::dataplane::NotInstalled;

/// A node's SIDs share their first 64 bits.
type Locator = u64;

pub struct Fabric {
    netlink: Netlink,
    /// One SID that was asked about on each node, with the uplink and the answer.
    known: HashMap<Locator, (Ipv6Addr, u32, bool)>,
}

impl Fabric {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open()?, known: HashMap::new() })
    }

    pub fn check(&mut self, sid: Ipv6Addr, uplink: u32) -> Result<(), NotInstalled> {
        let locator = (sid.to_bits() >> 64) as Locator;
        let is_routed = match self.known.get(&locator) {
            Some(&(_, asked, is_routed)) if asked == uplink => is_routed,
            _ => self.is_routed(sid, uplink).map_err(|error| failure("look for a route", error))?,
        };
        self.known.insert(locator, (sid, uplink, is_routed));
        if is_routed { Ok(()) } else { Err(NotInstalled::NoRouteToSid(sid)) }
    }

    /// Asks again, and returns whether an answer changed.
    pub fn recheck(&mut self) -> bool {
        let holds = |&(sid, uplink, was): &_| self.is_routed(sid, uplink).is_ok_and(|is| is == was);
        let has_changed = !self.known.values().all(holds);
        if has_changed {
            self.known.clear();
        }
        has_changed
    }

    fn is_routed(&self, sid: Ipv6Addr, uplink: u32) -> io::Result<bool> {
        Ok(self.netlink.route_to(sid.into(), Some(uplink))? == Some(uplink))
    }
}
