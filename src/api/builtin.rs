//! The parts of Pods, Nodes, Services and EndpointSlices that routes and lookups read. Each keeps something
//! else of them, since what is kept for every object is most of its memory.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{NodeAddress, PodIP, SessionAffinityConfig};
use k8s_openapi::api::discovery::v1::EndpointHints;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use super::{Metadata, Time};
use crate::model::{Key, Name};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<Name>,
    pub host_network: bool,
    pub service_account_name: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: Name,
    #[serde(rename = "podIPs")]
    addresses: Vec<PodIP>,
    conditions: Vec<PodCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

/// Each state is under its own name, such as `running`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    state: BTreeMap<Name, ContainerState>,
    last_state: BTreeMap<Name, ContainerState>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerState {
    started_at: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodCondition {
    r#type: Name,
    status: Name,
    last_transition_time: Option<Time>,
}

impl PodStatus {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter_map(|address| ip_address(&address.ip))
    }

    /// When its sandbox got its addresses, if the kubelet says.
    pub fn addressed(&self) -> Option<Time> {
        let is_it = |condition: &&PodCondition| {
            condition.r#type == "PodReadyToStartContainers" && condition.status == "True"
        };
        self.conditions.iter().find(is_it)?.last_transition_time
    }

    /// When its sandbox or one of its containers last started.
    pub fn last_started(&self) -> Option<Timestamp> {
        let containers = self.init_container_statuses.iter().chain(&self.container_statuses);
        let states =
            containers.flat_map(|status| status.state.values().chain(status.last_state.values()));
        states.filter_map(|state| state.started_at).chain(self.addressed()).map(|time| time.0).max()
    }

    pub fn has_finished(&self) -> bool {
        matches!(&*self.phase, "Succeeded" | "Failed")
    }
}

#[derive(Default, Deserialize)]
pub struct NodeStatus {
    addresses: Option<Vec<NodeAddress>>,
}

impl NodeStatus {
    pub fn addresses(&self, types: &[&str]) -> impl Iterator<Item = IpAddr> {
        let wanted = self
            .addresses
            .iter()
            .flatten()
            .filter(|node_address| types.contains(&&*node_address.type_));
        wanted.filter_map(|node_address| ip_address(&node_address.address))
    }
}

#[derive(Deserialize)]
pub struct EndpointSlice {
    metadata: Metadata,
    pub ports: Option<Vec<ServicePort>>,
    pub endpoints: Option<Vec<SliceEntry>>,
}

impl EndpointSlice {
    pub fn service(&self, key: &Key) -> Option<Key> {
        Some(key.sibling(self.metadata.labels.get("kubernetes.io/service-name")?))
    }
}

/// A Service's, or a slice's.
#[derive(Deserialize)]
pub struct ServicePort {
    pub name: Option<Name>,
    pub protocol: Option<Name>,
    pub port: Option<u16>,
    #[serde(rename = "targetPort")]
    pub target_port: Option<IntOrString>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    pub r#type: Name,
    pub ports: Option<Vec<ServicePort>>,
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Name,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<Name>,
    pub internal_traffic_policy: Name,
    pub session_affinity: Name,
    pub session_affinity_config: Option<SessionAffinityConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceEntry {
    pub addresses: Vec<Name>,
    pub conditions: EntryConditions,
    pub target_ref: EntryTarget,
    pub node_name: Name,
    pub hints: Option<EndpointHints>,
}

#[derive(Default, Deserialize)]
pub struct EntryConditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

/// What is absent counts as Kubernetes has it.
impl EntryConditions {
    pub fn is_ready(&self) -> bool {
        self.ready.unwrap_or(true)
    }

    pub fn is_serving(&self) -> bool {
        self.serving.unwrap_or(true)
    }

    pub fn is_terminating(&self) -> bool {
        self.terminating.unwrap_or(false)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EntryTarget {
    pub kind: Name,
    pub namespace: Name,
    pub name: Name,
    pub uid: Name,
}

pub fn ip_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|address: IpAddr| address.to_canonical())
}
