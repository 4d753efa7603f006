//! ServiceRoutePolicy: who may reach an endpoint.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Address, Port, Time};
use crate::model::Protocol;

/// Which attachments may reach a ServiceEndpoint, and at what address.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "ServiceRoutePolicy",
    plural = "serviceroutepolicies",
    shortname = "svcroute",
    namespaced,
    status = "PolicyStatus",
    doc = "Gives the attachments that it selects a private route to a ServiceEndpoint.",
    printcolumn = r#"{"name":"Accepted","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Accepted\")].reason"}"#,
    printcolumn = r#"{"name":"Service","type":"string","jsonPath":".spec.serviceRef.name"}"#,
    printcolumn = r#"{"name":"Frontend","type":"string","jsonPath":".spec.frontend.address"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new("!has(self.frontend) || (has(self.consumerVPCRef) && has(self.authorization))")
    .message("frontend requires consumerVPCRef and authorization"))]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    /// The ServiceEndpoint to reach, in the policy's namespace.
    pub service_ref: ServiceRef,
    /// Picks the consumers among ready VPCAttachments. {} matches every one.
    pub attachment_selector: LabelSelector,
    /// Limits the consumers to one lifetime of one VPC in the policy's namespace.
    #[serde(rename = "consumerVPCRef")]
    pub consumer_vpc_ref: Option<VpcRef>,
    /// An address that consumers dial instead of the endpoint's.
    pub frontend: Option<Frontend>,
    /// How long access lasts.
    pub authorization: Option<Authorization>,
    /// If set, every entry must equal the endpoint's protocol and port.
    #[x_kube(merge_strategy = ListMerge::Atomic)]
    pub protocol_ports: Option<Vec<ProtocolPort>>,
    /// If set here and on the endpoint, the two must be equal.
    pub region: Option<String>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct ServiceRef {
    /// The endpoint's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct VpcRef {
    /// The VPC's name.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The VPC's metadata.uid, so that a later VPC of the same name inherits nothing.
    #[schemars(length(min = 1))]
    pub uid: String,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct Frontend {
    /// An IP address of the same family as the endpoint's.
    pub address: Address,
}

#[derive(Clone, Debug, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("(has(self.persistent) && self.persistent) != has(self.validUntil)")
    .message("set either persistent: true or validUntil"))]
#[serde(rename_all = "camelCase")]
pub struct Authorization {
    /// Access lasts for as long as the policy exists.
    pub persistent: Option<bool>,
    /// Access ends at this time, which may be at most two minutes ahead.
    pub valid_until: Option<Time>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct ProtocolPort {
    /// The transport protocol.
    pub protocol: Protocol,
    /// The port.
    pub port: Port,
}

/// What the node agents make of the policy.
#[derive(Clone, Debug, Default, KubeSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// The generation that the Accepted condition describes.
    pub observed_generation: Option<i64>,
    /// Accepted says whether the policy has routes, and if not, why.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// One acknowledgment from each node that holds a route of a policy with consumerVPCRef.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["nodeName".into()]))]
    pub nodes: Option<Vec<Acknowledgment>>,
}

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect that this condition describes.
    #[serde(rename = "type")]
    #[schemars(length(max = 316))]
    #[schemars(regex(
        pattern = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$"
    ))]
    pub type_: String,
    /// Whether it holds.
    pub status: Truth,
    /// The cause, as one CamelCase word.
    #[schemars(length(min = 1, max = 1024))]
    #[schemars(regex(pattern = r"^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"))]
    pub reason: String,
    /// The cause, for people.
    #[schemars(length(max = 32768))]
    pub message: String,
    /// When status last changed.
    pub last_transition_time: Time,
    /// The generation that was judged.
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum Truth {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Acknowledgment {
    /// The node that wrote this entry.
    pub node_name: String,
    /// The metadata.uid of the policy that the node saw.
    #[serde(rename = "policyUID")]
    pub policy_uid: String,
    /// The generation that the node saw.
    pub observed_generation: i64,
    /// A hex SHA-256 of the node's routes for this policy.
    pub input_digest: String,
    /// Whether all of those routes are in the node's kernel.
    pub ready: bool,
    /// The entry means nothing after this time.
    pub valid_until: Time,
}
