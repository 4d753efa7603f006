//! Which of a slice's ports stands for one of its Service's.
//!
//! They go by name. But a Service and its slices change one after the other, and an agent hears of them
//! in either order. So a slice's port whose name the Service lacks is taken for a renamed one.

use std::collections::HashSet;

use itertools::Itertools;

use crate::sources::pods::store::{Service, ServicePort, Slice, SlicePort};

pub struct PortMatcher<'a> {
    port: &'a ServicePort,
    /// Of the Service's ports of that protocol.
    names: HashSet<&'a str>,
}

impl<'a> PortMatcher<'a> {
    pub fn new(service: &'a Service, port: &'a ServicePort) -> Self {
        let siblings = service.ports.iter().filter(|other| other.protocol == port.protocol);
        Self { port, names: siblings.map(|sibling| &*sibling.name).collect() }
    }

    /// The number that the slice's pods listen on.
    pub fn target_in(&self, slice: &Slice) -> Option<u16> {
        let ServicePort { name, protocol, target, former_name, .. } = self.port;
        let offered = || slice.ports.iter().filter(|port| port.protocol == *protocol);
        let is_unclaimed = |port: &&SlicePort| !self.names.contains(&*port.name);
        let unclaimed = || offered().filter(is_unclaimed);
        // One port is left over on each side.
        let only =
            || unclaimed().exactly_one().ok().filter(|_| offered().count() == self.names.len());
        let renamed = || match target {
            Some(target) => unclaimed().find(|port| port.number == *target),
            None => {
                unclaimed().find(|port| Some(&port.name) == former_name.as_deref()).or_else(only)
            }
        };
        offered().find(|port| port.name == *name).or_else(renamed).map(|port| port.number)
    }
}
