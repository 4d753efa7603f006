//! A ClusterServiceRoute.

use std::net::IpAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::api::{CheckedSelector, Locality, Object, PortRef, ServiceRouteSpec};
use crate::k8s::selector::{Labels, Selector, SelectorError};
use crate::model::{Key, Name, Protocol, Target};

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceRoute {
    pub key: Key,
    pub uid: Name,
    pub generation: i64,
    pub selectors: Result<Selectors, SelectorError>,
    pub addresses: Vec<IpNet>,
    /// Empty for every port of the Service.
    pub ports: Vec<PortRule>,
    /// Its namespace is empty for each consumer's own.
    pub service: Key,
    pub locality: Locality,
    pub names_caller: bool,
    pub priority: i32,
    pub valid_until: Option<Timestamp>,
    pub flows_per_second: Option<NonZeroU32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Selectors {
    pub namespaces: Selector,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortRule {
    pub protocol: Protocol,
    pub port: u16,
    pub last_port: u16,
    pub service_port: PortRef,
}

impl ServiceRoute {
    /// A route that is being deleted counts as absent.
    pub fn trim(
        key: &Key,
        Object { metadata, spec, .. }: Object<ServiceRouteSpec>,
    ) -> Option<Self> {
        let parse = |selector: CheckedSelector| Selector::try_from(LabelSelector::from(selector));
        let selectors = parse(spec.from.namespace_selector).and_then(|namespaces| {
            Ok(Selectors { namespaces, pods: parse(spec.from.pod_selector.unwrap_or_default())? })
        });
        let ports = spec.ports.into_iter().flatten().map(|rule| PortRule {
            protocol: rule.protocol.into(),
            port: rule.port.get(),
            last_port: rule.end_port.map_or(0, |end| end.get()).max(rule.port.get()),
            service_port: rule.service_port.unwrap_or(PortRef::Number(rule.port)),
        });
        let service = spec.to.service;
        (!metadata.is_deleting()).then(|| Self {
            key: key.clone(),
            uid: metadata.uid_or(key),
            generation: metadata.generation,
            selectors,
            addresses: spec.addresses.iter().map(|addresses| addresses.0).unique().collect(),
            ports: ports.collect(),
            service: Key::new(&service.namespace.unwrap_or_default(), &service.name),
            locality: spec.to.locality.unwrap_or_default(),
            names_caller: spec.to.proxy_protocol.unwrap_or_default(),
            priority: spec.priority.unwrap_or_default(),
            valid_until: spec.valid_until.map(|time| time.0),
            flows_per_second: spec.limits.and_then(|limits| limits.new_flows_per_second),
        })
    }

    pub fn matches(&self, namespace: &Labels, pod: &Labels) -> bool {
        self.selectors.as_ref().is_ok_and(|selectors| {
            selectors.namespaces.matches(namespace) && selectors.pods.matches(pod)
        })
    }

    /// Each of its addresses and prefixes as a whole.
    pub fn targets(&self) -> impl Iterator<Item = Target> + Clone {
        self.addresses.iter().map(|&addresses| Target::any_port(addresses))
    }

    pub fn single_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.targets().filter(|target| target.prefix.is_none()).map(|target| target.address)
    }

    pub fn is_per_namespace(&self) -> bool {
        self.service.namespace().is_empty()
    }

    pub fn service_for(&self, namespace: &str) -> Key {
        match self.is_per_namespace() {
            true => Key::new(namespace, self.service.name()),
            false => self.service.clone(),
        }
    }

    /// As `kubectl get` shows it.
    pub fn service_name(&self) -> String {
        self.service_for("*").to_string()
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.valid_until.is_some_and(|end| end <= now)
    }

    /// Stands for this version of its spec. Those of several routes combine by exclusive or.
    pub fn stamp(&self) -> u64 {
        crate::model::hash(&[self.uid.as_bytes(), &self.generation.to_be_bytes()])
    }
}
