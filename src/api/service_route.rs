//! ClusterServiceRoute: which pods reach a Service at a private address.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::inline_schema;
use super::{Condition, Port, Time};
use crate::model::{Name, Protocol, Target};

/// Who dials what, and where that leads.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "serviceroute.dev",
    version = "v1alpha1",
    kind = "ClusterServiceRoute",
    shortname = "csvcroute",
    status = "ServiceRouteStatus",
    doc = "Gives the pods that it selects a private address for a Service. It bypasses NetworkPolicy.",
    printcolumn = r#"{"name":"Addresses","type":"string","jsonPath":".spec.addresses"}"#,
    printcolumn = r#"{"name":"Service","type":"string","jsonPath":".status.service"}"#,
    printcolumn = r#"{"name":"Ready","type":"integer","jsonPath":".status.readyProducers"}"#,
    printcolumn = r#"{"name":"Accepted","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new("!has(self.to.proxyProtocol) || !self.to.proxyProtocol || !has(self.ports) || self.ports.exists(port, port.protocol == 'TCP')")
    .message("to.proxyProtocol needs a TCP port among ports, since UDP gets no header").field_path(".to.proxyProtocol"))]
#[serde(rename_all = "camelCase")]
pub struct ServiceRouteSpec {
    /// The pods that get the route.
    pub from: Consumers,
    /// What they dial: addresses, or prefixes such as 0.0.0.0/0. A prefix applies only to confined pods.
    #[schemars(length(min = 1, max = 16))]
    pub addresses: Vec<PrivateAddress>,
    /// The ports that they dial. Without this, every TCP and UDP port of the Service.
    #[schemars(length(min = 1, max = 64))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["protocol".into(), "port".into()]))]
    pub ports: Option<Vec<RoutePort>>,
    /// Where their packets go.
    pub to: Destination,
    /// Of the routes that match a packet by equally long prefixes, the highest wins. 0 by default.
    pub priority: Option<i32>,
    /// Access ends at this time, with or without the agent.
    pub valid_until: Option<Time>,
    /// What each pod may do.
    pub limits: Option<Limits>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Consumers {
    /// Picks their namespaces, and is the trust boundary. {} matches every one.
    pub namespace_selector: CheckedSelector,
    /// Narrows them by labels, which the pods' owners write. All pods by default.
    pub pod_selector: Option<CheckedSelector>,
}

/// A label selector.
#[derive(Clone, Debug, Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckedSelector {
    /// Labels that must all be there.
    pub match_labels: Option<BTreeMap<String, LabelValue>>,
    /// Requirements that must all be met.
    #[schemars(length(max = 64))]
    pub match_expressions: Option<Vec<Expression>>,
}

#[derive(Clone, Debug, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)")
    .message("In and NotIn need values, and Exists and DoesNotExist take none"))]
pub struct Expression {
    /// A label's key.
    #[schemars(length(max = 317))]
    #[schemars(regex(
        pattern = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9]$"
    ))]
    pub key: String,
    /// How the label relates to the values.
    pub operator: Operator,
    /// For In and NotIn.
    pub values: Option<Vec<LabelValue>>,
}

#[derive(Clone, Copy, Debug, JsonSchema, Serialize, Deserialize, strum::Display)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LabelValue(String);

inline_schema!(LabelValue, {
    "type": "string",
    "maxLength": 63,
    "pattern": "^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$",
});

impl From<CheckedSelector> for LabelSelector {
    fn from(selector: CheckedSelector) -> Self {
        let requirement = |Expression { key, operator, values }| LabelSelectorRequirement {
            key,
            operator: operator.to_string(),
            values: values.map(|values| values.into_iter().map(|value| value.0).collect()),
        };
        let labels = selector.match_labels.into_iter().flatten();
        Self {
            match_labels: Some(labels.map(|(key, value)| (key, value.0)).collect()),
            match_expressions: selector
                .match_expressions
                .map(|all| all.into_iter().map(requirement).collect()),
        }
    }
}

/// An address whose packets leave a pod by its interface, for one receiver, or a prefix.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PrivateAddress(pub IpNet);

inline_schema!(PrivateAddress, {
    "type": "string",
    "maxLength": 49,
    "x-kubernetes-validations": [{
        "rule": "self.contains('/') || isIP(self)",
        "message": "must be an IP address, without a zone and not IPv4-mapped",
    }, {
        "rule": "!isIP(self) || ip(self).isGlobalUnicast() || (ip(self).family() == 4 && ip(self).isLinkLocalUnicast())",
        "message": "must not be loopback, multicast, broadcast, unspecified or IPv6 link-local",
    }, {
        "rule": "!self.contains('/') || (isCIDR(self) && cidr(self).ip() == cidr(self).masked().ip())",
        "message": "must be a prefix such as 10.0.0.0/8, with no bits set after its length and not IPv4-mapped",
    }, {
        "rule": "!isCIDR(self) || cidr(self).prefixLength() < (self.contains(':') ? 128 : 32)",
        "message": "is a single address, which is written without a length",
    }],
});

impl TryFrom<String> for PrivateAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let addresses = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse());
        let addresses: IpNet =
            addresses.map_err(|_| format!("{text:?} is neither an IP address nor a prefix"))?;
        super::Address::try_from(addresses.addr())?;
        if addresses.trunc() == addresses {
            Ok(Self(addresses))
        } else {
            Err(format!("{text} has bits set after its length"))
        }
    }
}

impl From<PrivateAddress> for String {
    fn from(PrivateAddress(addresses): PrivateAddress) -> Self {
        Target::any_port(addresses).to_string()
    }
}

#[derive(Clone, Debug, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.endPort) || self.endPort >= self.port").message("endPort must not be below port").field_path(".endPort"))]
#[serde(rename_all = "camelCase")]
pub struct RoutePort {
    /// TCP or UDP.
    #[serde(default)]
    pub protocol: PortProtocol,
    /// The port that pods dial.
    pub port: Port,
    /// Makes a range from port to this one, all of which leads to the one servicePort.
    pub end_port: Option<Port>,
    /// The name or number of the Service's port. By default the same as port.
    pub service_port: Option<PortRef>,
}

#[derive(Clone, Copy, Debug, Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum PortProtocol {
    #[default]
    Tcp,
    Udp,
}

impl From<PortProtocol> for Protocol {
    fn from(protocol: PortProtocol) -> Self {
        match protocol {
            PortProtocol::Tcp => Self::Tcp,
            PortProtocol::Udp => Self::Udp,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "must be a port's name, or a number from 1 to 65535")]
pub enum PortRef {
    Number(Port),
    Name(Name),
}

inline_schema!(PortRef, {
    "x-kubernetes-int-or-string": true,
    "minimum": 1,
    "maximum": 65535,
    "maxLength": 63,
    "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
});

impl std::fmt::Display for PortRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(port) => port.get().fmt(f),
            Self::Name(name) => write!(f, "{name:?}"),
        }
    }
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Destination {
    /// The Service whose pods are the producers. It may be headless.
    pub service: ServiceName,
    /// Which of them new flows go to. PreferSameNode by default.
    pub locality: Option<Locality>,
    /// Begins each TCP connection with a PROXY protocol v2 header that names the caller and what it dialled. That port of the producers then takes no other connection.
    pub proxy_protocol: Option<bool>,
}

#[derive(Clone, Debug, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.__namespace__) != (has(self.sameNamespace) && self.sameNamespace)")
    .message("set either namespace or sameNamespace: true"))]
#[serde(rename_all = "camelCase")]
pub struct ServiceName {
    /// The Service's name.
    #[schemars(length(min = 1, max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// Its namespace.
    #[schemars(length(min = 1, max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
    /// Each pod reaches the Service of that name in its own namespace.
    pub same_namespace: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
pub enum Locality {
    #[default]
    PreferSameNode,
    SameNode,
    Any,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// With a burst of as many. The excess is dropped, and open flows do not notice.
    #[schemars(with = "Option<i32>", range(min = 1, max = 1_000_000))]
    pub new_flows_per_second: Option<NonZeroU32>,
}

/// What the node agents make of the route.
#[derive(Clone, Debug, Default, KubeSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceRouteStatus {
    /// The generation that the Accepted condition describes.
    pub observed_generation: Option<i64>,
    /// Accepted says whether the route is valid, and whether its Service and ports exist.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The Service as NAMESPACE/NAME. The namespace is * for sameNamespace.
    pub service: Option<String>,
    /// How many of its pods take new flows. Absent for sameNamespace.
    pub ready_producers: Option<i64>,
}
