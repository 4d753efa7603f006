//! The four kinds that the platform's CNI and routers write, cut to the fields that are read.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The network that the tenant asked for.
#[derive(Clone, Debug, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "VPC",
    root = "VpcResource",
    namespaced,
    status = "VpcStatus",
    doc = "An isolated tenant network.",
    printcolumn = r#"{"name":"Identity","type":"string","jsonPath":".status.vpc"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct VpcSpec {
    /// The VPC's address ranges, as CIDRs.
    pub networks: Option<Vec<String>>,
}

/// What the platform allocated.
#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct VpcStatus {
    /// The VPC's identity, in base 62.
    pub vpc: Option<String>,
}

/// The VPC to join and the interface to join it with.
#[derive(Clone, Debug, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "VPCAttachment",
    root = "AttachmentResource",
    namespaced,
    status = "AttachmentStatus",
    doc = "One workload's interface in a VPC.",
    printcolumn = r#"{"name":"VPC","type":"string","jsonPath":".spec.vpc.name"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".status.node"}"#,
    printcolumn = r#"{"name":"Interface","type":"string","jsonPath":".status.hostInterface"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct AttachmentSpec {
    /// The VPC, in the attachment's namespace.
    pub vpc: NameRef,
    /// The interface inside the workload.
    pub interface: Option<WorkloadInterface>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct NameRef {
    /// The object's name.
    pub name: String,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct WorkloadInterface {
    /// The interface's name.
    pub name: Option<String>,
    /// Its addresses, as CIDRs.
    pub addresses: Option<Vec<String>>,
}

/// Where the CNI put the attachment.
#[derive(Clone, Debug, Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// Ready and Programmed must both be True for the attachment to get routes.
    pub conditions: Option<Vec<AttachmentCondition>>,
    /// The node that runs the workload.
    pub node: Option<String>,
    /// The VPC's identity.
    pub vpc: Option<String>,
    /// The attachment's identity within the VPC.
    pub vpc_attachment: Option<String>,
    /// The host side of the workload's veth or tap.
    pub host_interface: Option<String>,
    /// The workload's allocated address, as a CIDR.
    pub pod_subnet: Option<String>,
    /// The pod that uses the attachment.
    pub pod_name: Option<String>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct AttachmentCondition {
    /// The aspect that this condition describes.
    #[serde(rename = "type")]
    pub type_: Option<String>,
    /// True, False or Unknown.
    pub status: Option<String>,
}

/// The router's node and its part of the SRv6 address space.
#[derive(Clone, Debug, Default, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "BGPRouter",
    root = "RouterResource",
    namespaced,
    status = "UnreadStatus",
    doc = "One node's router on the fabric."
)]
#[serde(rename_all = "camelCase")]
pub struct RouterSpec {
    /// The node.
    pub target_ref: Option<OptionalNameRef>,
    /// The IPv6 /48 that the node's SIDs start with.
    pub srv6_locator: Option<String>,
    /// The node's number within the locator, from 1 to 57343.
    #[serde(rename = "nodeID")]
    pub node_id: Option<i64>,
    /// Only routers without a class give SIDs.
    pub router_class_name: Option<String>,
}

/// The VRF's router and number.
#[derive(Clone, Debug, Default, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "BGPVRFInstance",
    root = "VrfResource",
    namespaced,
    status = "UnreadStatus",
    doc = "One VPC's VRF on one node, named after the VPC's identity in hex and the node."
)]
#[serde(rename_all = "camelCase")]
pub struct VrfSpec {
    /// The BGPRouter, in the same namespace.
    pub router_ref: Option<OptionalNameRef>,
    /// The VRF's number on that router, from 1 to 4095.
    #[serde(rename = "vrfID")]
    pub vrf_id: Option<i64>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct OptionalNameRef {
    /// The object's name.
    pub name: Option<String>,
}

/// Belongs to the platform.
#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct UnreadStatus {}
