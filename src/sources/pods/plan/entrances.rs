//! Where other nodes may open flows to one node's producers, and which of their ports are reserved.

use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;

use super::claims::MAX_PORTS;
use super::ports::PortMatcher;
use crate::model::{Key, NodeId, Protocol, Target, WorkloadId};
use crate::sources::pods::store::{Entry, ProducerState, ServiceRoute, Store};

/// For one Service on one node. It is more than a kubelet's pods have ports.
const MAX_ENTRANCES: usize = 16_384;

impl Store {
    /// Each address, protocol and port of a pod here that a live route leads to.
    pub fn entrances(
        &self,
        key: &Key,
        node: NodeId,
        now: Timestamp,
    ) -> BTreeSet<(WorkloadId, Target)> {
        self.offered(key, node, |route| {
            !route.has_expired(now) && !self.is_node_local(key, route.locality)
        })
    }

    /// The TCP ports of pods here that are told who calls. An expired route opens them to nobody else.
    pub fn reserved_ports(&self, key: &Key, node: NodeId) -> BTreeSet<(WorkloadId, u16)> {
        let offered = self.offered(key, node, |route| route.names_caller).into_iter();
        offered
            .filter(|(_, target)| target.protocol == Protocol::Tcp)
            .map(|(pod, target)| (pod, target.port))
            .collect()
    }

    pub fn is_told_who_calls(&self, service: &Key) -> bool {
        self.routes_leading_to(service).any(|route| route.names_caller)
    }

    fn offered(
        &self,
        key: &Key,
        node: NodeId,
        counts: impl Fn(&&ServiceRoute) -> bool,
    ) -> BTreeSet<(WorkloadId, Target)> {
        let mut entrances = BTreeSet::new();
        let Some(service) = self.service(key).filter(|service| !service.is_external_name) else {
            return entrances;
        };
        let dialled = self.routes_leading_to(key).filter(counts).flat_map(|route| {
            let all = service.ports.iter().take(if route.ports.is_empty() { MAX_PORTS } else { 0 });
            let listed = route.ports.iter().filter_map(|rule| rule.find(Some(service)).ok());
            all.chain(listed)
                .cartesian_product(route.targets().map(|target| target.address.is_ipv4()))
        });
        let dialled = dialled
            .unique()
            .map(|(port, is_ipv4)| (PortMatcher::new(service, port), port.protocol, is_ipv4))
            .collect_vec();
        let is_producer = |entry: &Entry| {
            node == { entry.node } && self.state_of(*entry) <= ProducerState::NotReady
        };
        for slice in self.slices(key).take_while(|_| !dialled.is_empty()) {
            let producers = slice.entries().filter(is_producer).collect_vec();
            for (matcher, protocol, is_ipv4) in dialled.iter().take_while(|_| !producers.is_empty())
            {
                let Some(port) = matcher.target_in(slice) else { continue };
                let of_family =
                    producers.iter().filter(|entry| entry.address.is_ipv4() == *is_ipv4);
                entrances
                    .extend(of_family.map(|entry| {
                        (entry.workload, Target::new(entry.address, *protocol, port))
                    }));
                if entrances.len() >= MAX_ENTRANCES {
                    return entrances;
                }
            }
        }
        entrances
    }

    fn routes_leading_to<'a>(
        &'a self,
        service: &Key,
    ) -> impl Iterator<Item = &'a ServiceRoute> + use<'a> {
        let labels = self.namespace(service.namespace());
        let keys = self.routes_to(service).chain(self.routes_to(&Key::new("", service.name())));
        keys.filter_map(|key| self.route(key)).filter(move |route| {
            route.selectors.as_ref().is_ok_and(|selectors| {
                !route.is_per_namespace()
                    || labels.is_some_and(|labels| selectors.namespaces.matches(labels))
            })
        })
    }
}
