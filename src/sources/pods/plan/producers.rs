//! A Service's producers, as one node ranks them.

use std::collections::BTreeSet;
use std::mem::discriminant;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;

use super::ports::PortMatcher;
use crate::api::Locality;
use crate::model::{Key, Member, NodeId, Protocol, WorkloadId};
use crate::sources::pods::store::{
    Audience, Entry, Hint, ProducerState, ServicePort, ServiceRoute, Slice, Store,
};

/// A node uses at most this many producers of a Service in each family, counted once for each port.
const SHARED_BUDGET: usize = 16_384;
/// The same for a Service in the consumer's namespace, since there is one for every tenant.
const OWN_BUDGET: usize = 512;

/// Names a set of producers. Routes and pods that agree on all of this share the set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backends {
    pub service: Key,
    /// The number of the Service's port, which unlike its name stays when another port is added.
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
        port: &ServicePort,
        dialled: IpAddr,
        ports: usize,
    ) -> Self {
        let budget = if route.is_per_namespace() { OWN_BUDGET } else { SHARED_BUDGET };
        Self {
            service: service.clone(),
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

    /// Locality comes first, and hints choose among the rest. `is_hinted` is `None` where none apply.
    fn rank(&self, state: ProducerState, is_local: bool, is_hinted: Option<bool>) -> Option<u8> {
        let prefers_local = self.locality == Locality::PreferSameNode;
        let is_second_choice = u8::from(prefers_local && !is_local);
        match (state, is_hinted) {
            (ProducerState::Ready, Some(false)) if !(prefers_local && is_local) => Some(2),
            (ProducerState::Ready, _) => Some(is_second_choice),
            (ProducerState::Terminating, None) => Some(2 + is_second_choice),
            (ProducerState::Terminating, Some(_)) => Some(3),
            _ => None,
        }
    }
}

/// A slice's entry, with its port for one set.
struct Offer<'a> {
    entry: Entry,
    hints: &'a [Hint],
    port: u16,
}

impl Offer<'_> {
    fn is_for(&self, audience: Audience) -> bool {
        self.hints.iter().any(|hint| hint.audience == audience)
    }
}

/// Some of a set's members.
pub struct Excerpt {
    /// It decides the ranks of all the others too.
    pub audience: Option<Audience>,
    pub members: Vec<Member>,
}

/// A slice, with its port for one set.
type Offering<'a> = (&'a Slice, u16);

fn offers_in<'a>(
    slices: impl Iterator<Item = &'a Offering<'a>> + Clone,
) -> impl Iterator<Item = Offer<'a>> + Clone {
    slices.flat_map(|&(slice, port)| {
        slice.hinted_entries().map(move |(entry, hints)| Offer { entry, hints, port })
    })
}

impl Store {
    /// Whether the producers must be on the consumer's node.
    pub fn is_node_local(&self, service: &Key, locality: Locality) -> bool {
        locality == Locality::SameNode
            || self.service(service).is_some_and(|service| service.is_node_local)
    }

    /// Best first.
    pub fn members(&self, backends: &Backends, node: NodeId) -> Vec<Member> {
        let slices = self.offerings(backends);
        let offers = offers_in(slices.iter()).take(backends.examined);
        let audience = self.audience(backends, offers.clone(), node);
        self.members_among(offers, backends, audience, node)
    }

    /// What `members` has of these producers, which are in order. `None` for a Service so large that
    /// some are left out, where that depends on all the others.
    pub fn excerpt(
        &self,
        backends: &Backends,
        node: NodeId,
        producers: &[WorkloadId],
    ) -> Option<Excerpt> {
        let slices = self.offerings(backends);
        if slices.iter().map(|(slice, _)| slice.len()).sum::<usize>() > backends.capacity {
            return None;
        }
        let audience = self.audience(backends, offers_in(slices.iter()), node);
        let offers = offers_in(slices.iter().filter(|(slice, _)| slice.has_any_of(producers)));
        let offers = offers.filter(|offer| offer.entry.is_among(producers));
        Some(Excerpt { audience, members: self.members_among(offers, backends, audience, node) })
    }

    fn members_among<'a>(
        &self,
        offers: impl Iterator<Item = Offer<'a>>,
        backends: &Backends,
        audience: Option<Audience>,
        node: NodeId,
    ) -> Vec<Member> {
        let is_node_local = self.is_node_local(&backends.service, backends.locality);
        let member = |offer: Offer<'_>| {
            let Offer { entry, port, .. } = offer;
            let (state, is_local) = (self.state_of(entry), node == { entry.node });
            let belongs = state <= ProducerState::NotReady
                && entry.address.is_ipv4() == backends.is_ipv4
                && (is_local || !is_node_local);
            belongs.then(|| Member {
                workload: entry.workload,
                node: (!is_local).then_some(entry.node),
                address: Some(SocketAddr::new(entry.address, port)),
                rank: backends.rank(
                    state,
                    is_local,
                    audience.map(|audience| offer.is_for(audience)),
                ),
                is_serving: entry.is_serving,
            })
        };
        let mut members = offers.filter_map(member).collect_vec();
        // Where not all fit, each node takes another part.
        members.sort_by_key(|member| {
            (
                member.rank.unwrap_or(u8::MAX),
                !member.is_serving,
                member.workload.0 ^ node.0,
                member.address,
            )
        });
        members.into_iter().unique_by(|member| member.workload).take(backends.capacity).collect()
    }

    fn offerings(&self, backends: &Backends) -> Vec<Offering<'_>> {
        let service = self.service(&backends.service).filter(|service| !service.is_external_name);
        let port = service.and_then(|service| service.port(backends.protocol, backends.number));
        let Some((service, port)) = service.zip(port) else { return Vec::new() };
        let matcher = PortMatcher::new(service, port);
        let of_family = self
            .slices(&backends.service)
            .filter(|slice| slice.is_ipv4() == Some(backends.is_ipv4));
        of_family.filter_map(|slice| Some((slice, matcher.target_in(slice)?))).collect()
    }

    /// Whose hints this node goes by. As in kube-proxy, its own come before its zone's, and either count
    /// only if every ready entry has a hint of that kind and one of them is for this node.
    fn audience<'a>(
        &self,
        backends: &Backends,
        offers: impl Iterator<Item = Offer<'a>> + Clone,
        node: NodeId,
    ) -> Option<Audience> {
        if self.is_node_local(&backends.service, backends.locality) {
            return None;
        }
        let ready = || offers.clone().filter(|offer| offer.entry.state == ProducerState::Ready);
        let zone = self.node(node).and_then(|node| node.zone.as_deref()).map(Audience::zone);
        [Audience::Node(node)].into_iter().chain(zone).find(|audience| {
            let is_of_its_kind =
                |hint: &Hint| discriminant(&hint.audience) == discriminant(audience);
            ready().all(|offer| offer.hints.iter().any(is_of_its_kind))
                && ready().any(|offer| offer.is_for(*audience))
        })
    }

    /// Why none of the Service's entries can ever be a producer, if it has any.
    pub fn why_unusable(&self, key: &Key) -> Option<String> {
        if self.service(key)?.is_external_name {
            return Some(format!(
                "Service {key} is an ExternalName, and a route leads only to pods"
            ));
        }
        let entries = self.slices(key).flat_map(|slice| slice.entries());
        let causes = entries.map(|entry| match self.state_of(entry) {
            ProducerState::OnTheHostsNetwork => Some("are on the host's network"),
            ProducerState::NotAPodOfTheNamespace => {
                Some("name no pod of its namespace, as for hosts outside the cluster")
            }
            _ => None,
        });
        let causes = causes.collect::<Option<BTreeSet<_>>>().filter(|causes| !causes.is_empty())?;
        Some(format!(
            "no entry of Service {key} can be used, since they {}",
            causes.iter().join(" or ")
        ))
    }

    pub(super) fn state_of(&self, entry: Entry) -> ProducerState {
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
            .filter(move |entry| {
                node == { entry.node } && self.state_of(*entry) == ProducerState::Ready
            })
            .map(|entry| entry.workload)
    }

    pub fn ready_producers(&self, service: &Key) -> usize {
        self.count_ready(self.slices(service).flat_map(|slice| slice.entries()))
    }

    /// `producers` are in order.
    pub fn ready_among(&self, service: &Key, producers: &[WorkloadId]) -> usize {
        let slices = self.slices(service).filter(|slice| slice.has_any_of(producers));
        self.count_ready(
            slices.flat_map(|slice| slice.entries()).filter(|entry| entry.is_among(producers)),
        )
    }

    fn count_ready(&self, entries: impl Iterator<Item = Entry>) -> usize {
        let ready = entries.filter(|&entry| self.state_of(entry) == ProducerState::Ready);
        ready.map(|entry| entry.workload).unique().count()
    }

    pub fn has_entry_on(&self, service: &Key, node: NodeId) -> bool {
        self.slices(service).flat_map(|slice| slice.entries()).any(|entry| node == { entry.node })
    }

    /// Whether one of the Service's entries is on this node, at one of these addresses.
    pub fn has_entry_at(&self, service: &Key, node: NodeId, addresses: &[IpAddr]) -> bool {
        let mut entries = self.slices(service).flat_map(|slice| slice.entries());
        entries.any(|entry| node == { entry.node } && addresses.contains(&entry.address))
    }

    pub fn producer_name(&self, service: &Key, producer: WorkloadId) -> Option<Key> {
        let has_it = |entry: Entry| producer == { entry.workload };
        let slice = self.slices(service).find(|slice| slice.entries().any(has_it))?;
        slice
            .named_entries()
            .find(|&(entry, _)| has_it(entry))
            .map(|(_, name)| service.sibling(&name))
    }
}
