//! The part of the plan document that is about pods.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Backends, Claim, Refusal, RouteReason};
use crate::model::{Installation, Key, NodeId, Protocol, Target};
use crate::sources::pods::store::{Consumer, Exempt, Pod, ProducerState, ServiceRoute, Store};

/// What one ClusterServiceRoute comes to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServiceRoutePlan {
    /// The route's name.
    pub route: String,
    /// Whether `reason` is `Accepted`.
    pub accepted: bool,
    /// The reason of its `Accepted` condition.
    pub reason: RouteReason,
    /// The objects and values at fault, for people.
    pub message: String,
    /// Sorted by consumer and then by what it dials.
    pub routes: Vec<PodRoute>,
    /// The pods that it selects, and that are refused. Those that a higher priority took are not here.
    pub unserved: Vec<UnservedPod>,
    /// Every entry of the slices of the Services that it leads to.
    pub producers: Vec<ServiceProducer>,
}

/// What one node does for one pod, address and port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodRoute {
    /// The pod's node. Empty until it is scheduled.
    pub node: String,
    /// The Pod.
    pub consumer: Key,
    /// The address dialled, or the first of a prefix.
    pub frontend: IpAddr,
    /// For a prefix, its length.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_length: Option<u8>,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The port dialled.
    pub port: u16,
    /// For a range, its last port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_port: Option<u16>,
    /// Whether each connection begins with a PROXY protocol header.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub proxy_protocol: bool,
    /// The Service that it leads to.
    pub service: Key,
    /// How many producers new flows are spread over.
    pub producers: usize,
    /// How many of those are on the pod's node.
    pub local_producers: usize,
    /// When access ends, on a time-bounded route.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<Timestamp>,
    /// How the route stands in the kernel. Only an agent can say.
    #[serde(flatten)]
    pub installation: Option<Installation>,
}

impl PodRoute {
    pub(crate) fn target(&self) -> Target {
        let last_port = self.end_port.unwrap_or(self.port);
        Target {
            prefix: self.prefix_length,
            last_port,
            ..Target::new(self.frontend, self.protocol, self.port)
        }
    }

    pub(crate) fn destination(&self) -> String {
        describe_destination(&self.service, self.proxy_protocol)
    }
}

pub fn describe_destination(service: &Key, names_caller: bool) -> String {
    format!("{service}{}", if names_caller { " (PROXY)" } else { "" })
}

/// A pod that sends nothing but its routes' traffic and its answers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConfinedPod {
    /// The Pod.
    pub pod: Key,
    /// Its node. Empty until it is scheduled.
    pub node: String,
}

/// A pod that is refused at one of a route's addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UnservedPod {
    /// The pod's node.
    pub node: String,
    /// The Pod.
    pub consumer: Key,
    /// The address, with the port and protocol if they are known.
    pub dials: String,
    /// What is missing.
    pub reason: PodUnservedReason,
    /// The objects at fault, for people.
    pub message: String,
}

/// Why a pod that a route selects is refused.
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
pub enum PodUnservedReason {
    /// The route's `validUntil` has passed.
    Expired,
    /// The Service does not exist.
    ServiceNotFound,
    /// The Service lacks the port.
    PortNotFound,
    /// Another route of the same priority leads elsewhere.
    Tie,
    /// No producer that this pod may use takes new flows.
    NoProducer,
}

impl Refusal {
    /// A pod whose claim is outranked is served by another route.
    pub fn reason(&self) -> Option<PodUnservedReason> {
        match self {
            Self::Expired => Some(PodUnservedReason::Expired),
            Self::ServiceNotFound => Some(PodUnservedReason::ServiceNotFound),
            Self::PortNotFound(_) => Some(PodUnservedReason::PortNotFound),
            Self::Tie(_) => Some(PodUnservedReason::Tie),
            Self::Outranked(_) => None,
        }
    }
}

/// One entry of a Service's slices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServiceProducer {
    /// The Service.
    pub service: Key,
    /// The name of what the entry refers to.
    pub pod: String,
    /// Where it gets packets.
    pub address: IpAddr,
    /// What it is used for.
    pub state: ProducerState,
}

/// Puts the document together, one pod at a time.
pub struct Writer<'a> {
    store: &'a Store,
    now: Timestamp,
    plans: BTreeMap<&'a Key, ServiceRoutePlan>,
    /// How many producers take new flows from a node, and how many of them are on it.
    takers: HashMap<(Backends, NodeId), (usize, usize)>,
    services: BTreeSet<(&'a Key, Key)>,
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, now: Timestamp) -> Self {
        let (plans, takers, services) = Default::default();
        Self { store, now, plans, takers, services }
    }

    /// `installation` says how a target stands in the kernel.
    pub fn add(
        &mut self,
        pod: &Key,
        node: &str,
        consumer: &Consumer<'_>,
        installation: impl Fn(Target) -> Option<Installation>,
    ) {
        for claim in self.store.claims(consumer, self.now) {
            self.services.insert((&claim.route.key, claim.service.clone()));
            let (Target { address, prefix, protocol, port, last_port }, proxy_protocol) =
                (claim.target, claim.names_caller());
            match self.judge(&claim, node) {
                Ok((producers, local_producers)) => {
                    self.plan_of(claim.route).routes.push(PodRoute {
                        node: node.into(),
                        consumer: pod.clone(),
                        frontend: address,
                        protocol,
                        port,
                        prefix_length: prefix,
                        end_port: Some(last_port).filter(|&last| last != port),
                        proxy_protocol,
                        service: claim.service,
                        producers,
                        local_producers,
                        valid_until: claim.route.valid_until,
                        installation: installation(claim.target),
                    })
                }
                Err((Some(reason), message)) => {
                    self.plan_of(claim.route).unserved.push(UnservedPod {
                        node: node.into(),
                        consumer: pod.clone(),
                        dials: claim.target.to_string(),
                        reason,
                        message,
                    })
                }
                Err((None, _)) => {}
            }
        }
    }

    /// The producers that a claim comes to, or why it has none. One that is outranked has no reason.
    pub(super) fn judge(
        &mut self,
        claim: &Claim<'_>,
        node: &str,
    ) -> Result<(usize, usize), (Option<PodUnservedReason>, String)> {
        let backends = claim.outcome.as_ref().map_err(|refusal| {
            (refusal.reason(), self.store.describe(refusal, claim.route, &claim.service))
        })?;
        let takers = self.takers.entry((backends.clone(), NodeId::of(node))).or_insert_with_key(
            |(backends, node)| {
                let members = self.store.members(backends, *node);
                let best = members.first().and_then(|member| member.rank);
                let takers = members.iter().filter(|member| best.is_some() && member.rank == best);
                (takers.clone().count(), takers.filter(|member| member.node.is_none()).count())
            },
        );
        if takers.0 > 0 {
            return Ok(*takers);
        }
        let family = if backends.is_ipv4() { "IPv4" } else { "IPv6" };
        let place = if self.store.is_node_local(&backends.service, backends.locality) {
            " on this pod's node"
        } else {
            ""
        };
        let service = &backends.service;
        let message = self.store.why_unusable(service).unwrap_or_else(|| {
            format!("Service {service} has no ready pod with an {family} address{place}")
        });
        Err((Some(PodUnservedReason::NoProducer), message))
    }

    fn plan_of(&mut self, route: &'a ServiceRoute) -> &mut ServiceRoutePlan {
        self.plans.entry(&route.key).or_insert_with(|| {
            let verdict = self.store.judge(route, self.now);
            ServiceRoutePlan {
                route: route.key.name().into(),
                accepted: verdict.reason == RouteReason::Accepted,
                reason: verdict.reason,
                message: verdict.message,
                routes: Vec::new(),
                unserved: Vec::new(),
                producers: Vec::new(),
            }
        })
    }

    pub fn finish(mut self) -> Vec<ServiceRoutePlan> {
        for route in self.store.routes() {
            self.plan_of(route);
            self.services.insert((&route.key, route.service.clone()));
        }
        for (route, service) in &self.services {
            self.plans
                .entry(route)
                .and_modify(|plan| plan.producers.extend(self.store.producers(service)));
        }
        self.plans.into_values().collect()
    }
}

impl Store {
    /// For every pod that there is.
    pub fn document(&self, now: Timestamp) -> Vec<ServiceRoutePlan> {
        let (mut writer, usual) = (Writer::new(self, now), self.usual_addresses());
        for pod in self.pods().filter(|pod| pod.exempt.is_none()).sorted_by_key(|pod| &pod.key) {
            writer.add(&pod.key, &pod.node, &pod.as_consumer(&usual), |_| None);
        }
        writer.finish()
    }

    /// Those of confined namespaces that have not finished, in order, with any on the host's network.
    pub fn pods_to_confine(&self) -> impl Iterator<Item = &Pod> {
        let is_due = |pod: &&Pod| {
            pod.exempt != Some(Exempt::Finished)
                && self.is_confined(pod.key.namespace()) == Some(true)
        };
        self.pods().filter(is_due).sorted_by_key(|pod| &pod.key)
    }

    pub fn confined_pods(&self) -> Vec<ConfinedPod> {
        let pods = self.pods_to_confine().filter(|pod| pod.exempt.is_none());
        pods.map(|pod| ConfinedPod { pod: pod.key.clone(), node: pod.node.to_string() }).collect()
    }

    pub fn producers(&self, service: &Key) -> impl Iterator<Item = ServiceProducer> {
        let entries = self.slices(service).flat_map(|slice| slice.named_entries());
        let producers = entries.map(|(entry, pod)| ServiceProducer {
            service: service.clone(),
            pod,
            address: entry.address,
            state: self.state_of(entry),
        });
        producers.sorted_by(|a, b| (&a.pod, a.address).cmp(&(&b.pod, b.address)))
    }

    /// One of each family that the cluster's pods are seen to have.
    pub(super) fn usual_addresses(&self) -> Vec<IpAddr> {
        let pods = self.pods().filter(|pod| pod.exempt.is_none());
        let known =
            pods.flat_map(|pod| &pod.addresses).copied().unique_by(IpAddr::is_ipv4).collect_vec();
        // Tenants write slices, which therefore count only in files whose pods have no status.
        let entries = self.all_slices().filter_map(|slice| slice.entries().next());
        if known.is_empty() {
            entries.map(|entry| entry.address).unique_by(IpAddr::is_ipv4).collect()
        } else {
            known
        }
    }
}

impl Pod {
    /// One without addresses yet is planned as if it had the `usual` ones.
    pub fn as_consumer<'a>(&'a self, usual: &'a [IpAddr]) -> Consumer<'a> {
        let addresses = if self.addresses.is_empty() { usual } else { &self.addresses };
        Consumer { namespace: self.key.namespace(), labels: Some(&self.labels), addresses }
    }
}
