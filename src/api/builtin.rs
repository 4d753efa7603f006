//! The parts of Pods and Nodes that both routes and lookups read.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{NodeAddress, PodIP};
use serde::Deserialize;

use super::{Name, Time};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<Name>,
    pub host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    phase: Name,
    #[serde(rename = "podIPs")]
    addresses: Vec<PodIP>,
    conditions: Vec<PodCondition>,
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
        self.addresses.iter().filter_map(|it| ip_address(&it.ip))
    }

    /// When its sandbox got its addresses, if the kubelet says.
    pub fn addressed(&self) -> Option<Time> {
        let is_it =
            |it: &&PodCondition| it.r#type == "PodReadyToStartContainers" && it.status == "True";
        self.conditions.iter().find(is_it)?.last_transition_time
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
        let wanted = self.addresses.iter().flatten().filter(|it| types.contains(&&*it.type_));
        wanted.filter_map(|it| ip_address(&it.address))
    }
}

pub fn ip_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|address: IpAddr| address.to_canonical())
}
