//! Whether a route is accepted, and if not, why.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::model::Key;
use crate::sources::pods::store::{ServiceRoute, Store};

/// The reason of a ClusterServiceRoute's `Accepted` condition. The first that applies is given.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[non_exhaustive]
pub enum RouteReason {
    /// A selector is invalid, so it selects no pod.
    Invalid,
    /// `validUntil` has passed.
    Expired,
    /// The Service does not exist.
    ServiceNotFound,
    /// The Service is an `ExternalName`, or has only entries that can never be producers.
    UnusableService,
    /// The Service lacks one of the ports. The others work.
    PortNotFound,
    /// The route leads its pods to whatever producers the Service has.
    Accepted,
}

/// The same on every node.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub reason: RouteReason,
    pub message: String,
    /// `None` where each namespace has its own Service.
    pub ready_producers: Option<usize>,
}

impl Store {
    pub fn judge(&self, route: &ServiceRoute, now: Timestamp) -> Verdict {
        self.judge_with(route, self.ready_producers(&route.service), now)
    }

    /// For a caller that keeps count of the Service's ready producers.
    pub fn judge_with(&self, route: &ServiceRoute, ready: usize, now: Timestamp) -> Verdict {
        let service = self.service(&route.service);
        let addresses = route.targets().join(" and ");
        let refusal = match service {
            _ if route.has_expired(now) => Some(Refusal::Expired),
            _ if route.is_per_namespace() => None,
            None => Some(Refusal::ServiceNotFound),
            Some(service) if service.ports.is_empty() => Some(Refusal::PortNotFound(None)),
            Some(_) => route.ports.iter().find_map(|rule| rule.find(service).err()),
        };
        let unusable = self.why_unusable(&route.service).filter(|_| !route.has_expired(now));
        let (reason, message) = match (&route.selectors, refusal) {
            (Err(error), _) => (RouteReason::Invalid, format!("a selector is invalid: {error}")),
            _ if let Some(why) = unusable => (RouteReason::UnusableService, why),
            (_, Some(refusal)) => {
                let reason = match refusal {
                    Refusal::Expired => RouteReason::Expired,
                    Refusal::ServiceNotFound => RouteReason::ServiceNotFound,
                    _ => RouteReason::PortNotFound,
                };
                (reason, self.describe(&refusal, route, &route.service))
            }
            (_, None) if route.is_per_namespace() => {
                let name = route.service.name();
                (
                    RouteReason::Accepted,
                    format!("pods reach their namespace's Service {name} at {addresses}"),
                )
            }
            (_, None) => (
                RouteReason::Accepted,
                format!("pods reach Service {} at {addresses}", route.service),
            ),
        };
        Verdict {
            reason,
            message: message.chars().take(4096).collect(),
            ready_producers: (!route.is_per_namespace()).then_some(ready),
        }
    }

    /// For each route whose address is a Service's own, why it may never see a packet.
    pub fn cluster_ip_warnings(&self) -> Vec<(&Key, String)> {
        let services = self.services().flat_map(|(key, service)| {
            service.cluster_ips.iter().map(move |address| (address, key))
        });
        let owners: HashMap<_, _> = services.collect();
        let warn = |route: &ServiceRoute| {
            let (address, service) =
                route.single_addresses().find_map(|address| owners.get_key_value(&address))?;
            Some(format!(
                "route {} takes over {address}, the ClusterIP of Service {service}. That does nothing where the CNI balances at the socket: turn on Cilium's socketLB.hostNamespaceOnly, or turn off Calico's bpfConnectTimeLoadBalancing",
                route.key
            ))
        };
        self.routes().filter_map(|route| Some((&route.key, warn(route)?))).sorted().collect()
    }

    /// For each route, the nodes' and the API server's addresses that its pods would no longer reach.
    pub fn takeover_warnings(&self) -> BTreeSet<String> {
        let api_server = Key::new("default", "kubernetes");
        let cluster_ips = self
            .service(&api_server)
            .into_iter()
            .flat_map(|service| service.cluster_ips.iter().copied());
        let own =
            self.slices(&api_server).flat_map(|slice| slice.entries()).map(|entry| entry.address);
        let servers = cluster_ips.chain(own).sorted().collect_vec();
        let nodes =
            self.nodes().flat_map(|node| node.addresses.iter().copied()).sorted().collect_vec();
        let owners = [("the API server's", servers), ("a node's", nodes)];
        let warn = |(route, (owner, addresses)): (&ServiceRoute, &(_, Vec<_>))| {
            let taken = addresses
                .iter()
                .find(|&address| route.addresses.iter().any(|own| own.contains(address)))?;
            Some(format!(
                "route {} takes over {taken}, {owner} address, for the pods that it selects",
                route.key
            ))
        };
        self.routes().cartesian_product(&owners).filter_map(warn).collect()
    }

    pub(super) fn describe(
        &self,
        refusal: &Refusal,
        route: &ServiceRoute,
        service: &Key,
    ) -> String {
        match refusal {
            Refusal::Expired => {
                format!("validUntil {} has passed", route.valid_until.iter().join(""))
            }
            Refusal::ServiceNotFound => format!("Service {service} does not exist"),
            Refusal::PortNotFound(_) if let Some(why) = self.why_unusable(service) => why,
            Refusal::PortNotFound(None) => format!("Service {service} has no TCP or UDP port"),
            Refusal::PortNotFound(Some(port)) => {
                let ports = self
                    .service(service)
                    .into_iter()
                    .flat_map(|service| service.ports.iter())
                    .take(16);
                let has = ports.map(|port| {
                    format!("{}/{} {}", port.number, port.protocol, port.name).trim().to_owned()
                });
                format!(
                    "Service {service} has no port {port} of that protocol; it has {}",
                    { has }.join(", ")
                )
            }
            Refusal::Tie(rival) => {
                format!(
                    "route {rival} has the same priority and leads elsewhere; give one a higher priority"
                )
            }
            Refusal::Outranked(winner) => format!("route {winner} has a higher priority"),
        }
    }
}
