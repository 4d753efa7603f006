//! ServiceEndpointProducerReport: one node's health decisions for one Spread endpoint.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Port, Time};

/// The endpoint, the node, and the health of the endpoint's producers there.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "ServiceEndpointProducerReport",
    shortname = "svcproducerreport",
    namespaced,
    doc = "One node's health decisions for one Spread endpoint. Written by the node's agent.",
    printcolumn = r#"{"name":"Endpoint","type":"string","jsonPath":".spec.endpointName"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".spec.node"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new("!has(self.producers) || self.producers.all(p, p.node == self.node)")
    .message("every producer's node must equal spec.node"))]
#[serde(rename_all = "camelCase")]
pub struct ReportSpec {
    /// The ServiceEndpoint, in the report's namespace.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub endpoint_name: String,
    /// That endpoint's metadata.uid.
    #[serde(rename = "endpointUID")]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub endpoint_uid: String,
    /// The node that probed.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("is immutable"))]
    pub node: String,
    /// The endpoint's producers on that node.
    #[schemars(length(max = 16))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["namespace".into(), "name".into()]))]
    pub producers: Option<Vec<ProducerHealth>>,
}

#[derive(Clone, Debug, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProducerHealth {
    /// The attachment's namespace.
    pub namespace: String,
    /// The attachment's name.
    pub name: String,
    /// The attachment's metadata.uid.
    #[serde(rename = "attachmentUID")]
    pub attachment_uid: String,
    /// The attachment's node.
    pub node: String,
    /// The TCP port that was probed.
    pub port: Port,
    /// The node's decision.
    pub state: ProbeState,
    /// Pending, ProbeSucceeded, ProbeFailed or ProbeUnavailable.
    #[schemars(length(max = 64))]
    pub reason: String,
    /// The cause, for people.
    #[schemars(length(max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// When state last changed.
    pub last_transition_time: Time,
    /// When the node last stood by this entry. It expires 60 seconds later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renew_time: Option<Time>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    JsonSchema,
    Serialize,
    Deserialize,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
pub enum ProbeState {
    Healthy,
    Unhealthy,
    Unknown,
}
