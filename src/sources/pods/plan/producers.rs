//! A Service's producers, as one node ranks them.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;

use crate::api::Locality;
use crate::model::{Key, Member, Name, NodeId, Protocol, WorkloadId};
use crate::sources::pods::store::{Entry, NamedPort, ProducerState, ServiceRoute, Slice, Store};

/// A node uses at most this many producers of a Service in each family, counted once for each port.
const SHARED_BUDGET: usize = 16_384;
/// The same for a Service in the consumer's namespace, since there is one for every tenant.
const OWN_BUDGET: usize = 512;

/// Names a set of producers. Routes and pods that agree on all of this share the set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backends {
    pub service: Key,
    /// The name of the Service's port, by which its slices know it.
    pub port: Name,
    /// That port's number, by which open flows know it: adding a port can force a new name on it.
    pub number: u16,
    pub protocol: Protocol,
    is_ipv4: bool,
    pub locality: Locality,
    capacity: usize,
    /// How many entries are looked at, which bounds the time that one tenant's slices can take.
    examined: usize,
}

impl Backends {
    pub(super) fn new(
        route: &ServiceRoute,
        service: &Key,
        port: &NamedPort,
        dialled: IpAddr,
        ports: usize,
    ) -> Self {
        let budget = if route.is_per_namespace() { OWN_BUDGET } else { SHARED_BUDGET };
        Self {
            service: service.clone(),
            port: port.name.clone(),
            number: port.number,
            protocol: port.protocol,
            is_ipv4: dialled.is_ipv4(),
            locality: route.locality,
            capacity: budget / ports,
            examined: 2 * budget,
        }
    }

    pub fn is_ipv4(&self) -> bool {
        self.is_ipv4
    }

    fn rank(&self, state: ProducerState, is_local: bool) -> Option<u8> {
        let is_second_choice = u8::from(!is_local && self.locality == Locality::PreferSameNode);
        match state {
            ProducerState::Ready => Some(is_second_choice),
            ProducerState::Terminating => Some(2 + is_second_choice),
            _ => None,
        }
    }
}

impl Store {
    /// Best first.
    pub fn members(&self, backends: &Backends, node: NodeId) -> Vec<Member> {
        let member = |entry: &Entry, port| {
            let (state, is_local) = (self.state_of(entry), node == { entry.node });
            let belongs = state <= ProducerState::NotReady
                && entry.address.is_ipv4() == backends.is_ipv4
                && (is_local || backends.locality != Locality::SameNode);
            belongs.then(|| Member {
                workload: entry.workload,
                node: (!is_local).then_some(entry.node),
                address: Some(SocketAddr::new(entry.address, port)),
                rank: backends.rank(state, is_local),
            })
        };
        let is_of_family = |slice: &&Slice| {
            slice.entries().first().is_some_and(|it| it.address.is_ipv4() == backends.is_ipv4)
        };
        let slices = self.slices(&backends.service).filter(is_of_family).filter_map(|slice| {
            let port = slice
                .ports
                .iter()
                .find(|it| it.name == backends.port && it.protocol == backends.protocol)?;
            Some(slice.entries().iter().map(|entry| (entry, port.number)))
        });
        let entries = slices.flatten().take(backends.examined);
        let mut members = entries.filter_map(|(entry, port)| member(entry, port)).collect_vec();
        // Where not all fit, each node takes another part.
        members.sort_by_key(|it| (it.rank.unwrap_or(u8::MAX), it.workload.0 ^ node.0, it.address));
        members.into_iter().unique_by(|member| member.workload).take(backends.capacity).collect()
    }

    pub(super) fn state_of(&self, entry: &Entry) -> ProducerState {
        match self.node(entry.node) {
            Some(node)
                if entry.state <= ProducerState::NotReady
                    && node.addresses.contains(&entry.address) =>
            {
                ProducerState::OnTheHostsNetwork
            }
            _ => entry.state,
        }
    }

    pub fn ready_on(&self, service: &Key, node: NodeId) -> impl Iterator<Item = WorkloadId> {
        let entries = self.slices(service).flat_map(|slice| slice.entries());
        entries
            .filter(move |it| node == { it.node } && self.state_of(it) == ProducerState::Ready)
            .map(|it| it.workload)
    }

    pub fn ready_producers(&self, service: &Key) -> usize {
        let entries = self.slices(service).flat_map(|slice| slice.entries());
        let ready = entries.filter(|entry| self.state_of(entry) == ProducerState::Ready);
        ready.map(|entry| entry.workload).unique().count()
    }

    /// Whether one of the Service's entries is on this node, at one of these addresses.
    pub fn has_entry_at(&self, service: &Key, node: NodeId, addresses: &[IpAddr]) -> bool {
        let mut entries = self.slices(service).flat_map(|slice| slice.entries());
        entries.any(|entry| node == { entry.node } && addresses.contains(&entry.address))
    }

    pub fn producer_name(&self, service: &Key, producer: WorkloadId) -> Option<Key> {
        let has_it = |entry: &Entry| producer == { entry.workload };
        let slice = self.slices(service).find(|slice| slice.entries().iter().any(has_it))?;
        slice
            .named_entries()
            .find(|(entry, _)| has_it(entry))
            .map(|(_, name)| service.sibling(&name))
    }
}
