//! A Service.

use std::net::IpAddr;
use std::time::Duration;

use internment::ArcIntern;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::slice::first_ports;
use crate::api::{self, Object, ServiceSpec, ip_address};
use crate::model::{Key, Name, Protocol};

/// Kubernetes' default and limit.
const AFFINITY_SECONDS: i32 = 10_800;
const MAX_AFFINITY_SECONDS: i32 = 86_400;

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Those of TCP and UDP. Most Services have the same few.
    pub ports: ArcIntern<Box<[ServicePort]>>,
    pub cluster_ips: Box<[IpAddr]>,
    affinity_seconds: Option<u32>,
    /// `internalTrafficPolicy` is `Local`.
    pub is_node_local: bool,
    pub is_external_name: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServicePort {
    pub name: Name,
    pub protocol: Protocol,
    pub number: u16,
    /// `targetPort`, unless that is a name.
    pub target: Option<u16>,
    /// What its slices may still call it.
    pub former_name: Option<Box<Name>>,
}

/// The port that a slice's pods have for one of the Service's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SlicePort {
    pub name: Name,
    pub protocol: Protocol,
    pub number: u16,
}

impl SlicePort {
    pub(super) fn trim(port: &api::ServicePort) -> Option<Self> {
        let protocol = match port.protocol.as_deref() {
            None | Some("TCP") => Protocol::Tcp,
            Some("UDP") => Protocol::Udp,
            Some(_) => return None,
        };
        let number = port.port.filter(|&number| number != 0)?;
        Some(Self { name: port.name.clone().unwrap_or_default(), protocol, number })
    }
}

impl ServicePort {
    fn trim(port: &api::ServicePort) -> Option<Self> {
        let SlicePort { name, protocol, number } = SlicePort::trim(port)?;
        let target = match port.target_port {
            None | Some(IntOrString::Int(0)) => Some(number),
            Some(IntOrString::Int(target)) => target.try_into().ok(),
            Some(IntOrString::String(_)) => None,
        };
        Some(Self { name, protocol, number, target, former_name: None })
    }
}

impl Service {
    pub(super) fn trim(key: &Key, object: Object<Option<ServiceSpec>>) -> Self {
        let spec = object.spec.unwrap_or_default();
        let timeout =
            spec.session_affinity_config.and_then(|config| config.client_ip?.timeout_seconds);
        let timeout = timeout.unwrap_or(AFFINITY_SECONDS).clamp(1, MAX_AFFINITY_SECONDS);
        let cluster_ips = spec.cluster_ips.iter().chain([&spec.cluster_ip]);
        Self {
            ports: ArcIntern::new(first_ports(
                key,
                spec.ports.iter().flatten().filter_map(ServicePort::trim),
            )),
            cluster_ips: cluster_ips.filter_map(|text| ip_address(text)).unique().collect(),
            affinity_seconds: (spec.session_affinity == "ClientIP")
                .then_some(timeout.unsigned_abs()),
            is_node_local: spec.internal_traffic_policy == "Local",
            is_external_name: spec.r#type == "ExternalName",
        }
    }

    pub fn affinity(&self) -> Option<Duration> {
        self.affinity_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn port(&self, protocol: Protocol, number: u16) -> Option<&ServicePort> {
        self.ports.iter().find(|port| (port.protocol, port.number) == (protocol, number))
    }

    /// Notes the names that its ports had in the version before.
    pub(super) fn succeed(&mut self, old: &Self) {
        let mut ports = (*self.ports).clone();
        for port in &mut ports {
            port.former_name = old.port(port.protocol, port.number).and_then(|old| {
                if old.name == port.name {
                    old.former_name.clone()
                } else {
                    Some(old.name.clone().into())
                }
            });
        }
        self.ports = ArcIntern::new(ports);
    }
}
