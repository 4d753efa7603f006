//! ServiceEndpoint: what a service offers and which attachments serve it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Address, Port};
use crate::model::Protocol;

/// What the service offers, and which attachments serve it.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "galactic.datumapis.com",
    version = "v1alpha1",
    kind = "ServiceEndpoint",
    shortname = "svcendpoint",
    namespaced,
    status = "EndpointStatus",
    doc = "A shared service that ServiceRoutePolicies can name. It grants nothing by itself.",
    printcolumn = r#"{"name":"Address","type":"string","jsonPath":".spec.address"}"#,
    printcolumn = r#"{"name":"Protocol","type":"string","jsonPath":".spec.protocol"}"#,
    printcolumn = r#"{"name":"Port","type":"integer","jsonPath":".spec.port"}"#,
    printcolumn = r#"{"name":"Delivery","type":"string","jsonPath":".spec.deliveryMode"}"#,
    printcolumn = r#"{"name":"Distribution","type":"string","jsonPath":".spec.distribution"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(
    validation = Rule::new("has(self.attachmentRef) != has(self.attachmentSelector)")
        .message("set exactly one of attachmentRef and attachmentSelector"),
    validation = Rule::new("has(self.healthCheck) == (has(self.distribution) && self.distribution == 'Spread')")
        .message("set healthCheck if and only if distribution is Spread"),
    validation = Rule::new("!has(self.healthCheck) || self.protocol != 'udp' || has(self.healthCheck.port)")
        .message("healthCheck.port is required for udp, since probes use TCP")
)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSpec {
    /// What sort of service this is, such as dns. Informational.
    #[schemars(length(min = 1))]
    pub service_class: String,
    /// The IP address that the producers accept and answer from.
    pub address: Address,
    /// The port that the producers listen on.
    pub port: Port,
    /// The transport protocol.
    pub protocol: Protocol,
    /// NodeLocal serves a consumer only from its own node. PreferNodeLocal falls back to another.
    pub delivery_mode: DeliveryMode,
    /// Names the only producer.
    pub attachment_ref: Option<AttachmentRef>,
    /// Picks the producers among the ready VPCAttachments of every namespace.
    pub attachment_selector: Option<LabelSelector>,
    /// If set here and on a policy, the two must be equal.
    pub region: Option<String>,
    /// Single, the default, uses one producer. Spread uses all the healthy ones on the node.
    pub distribution: Option<Distribution>,
    /// How each node probes its producers of a Spread endpoint.
    pub health_check: Option<HealthCheck>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum DeliveryMode {
    NodeLocal,
    PreferNodeLocal,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum Distribution {
    #[default]
    Single,
    Spread,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct AttachmentRef {
    /// The attachment's namespace.
    #[schemars(length(min = 1))]
    pub namespace: String,
    /// The attachment's name.
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, KubeSchema, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.timeoutSeconds <= self.intervalSeconds")
    .message("timeoutSeconds must be at most intervalSeconds"))]
#[serde(rename_all = "camelCase")]
pub struct HealthCheck {
    /// The TCP port to connect to. Defaults to the endpoint's; required for udp.
    pub port: Option<Port>,
    /// Seconds between probes.
    #[serde(default = "constant::<5>")]
    #[schemars(range(min = 1, max = 300))]
    pub interval_seconds: i32,
    /// Seconds after which a probe has failed.
    #[serde(default = "constant::<2>")]
    #[schemars(range(min = 1, max = 60))]
    pub timeout_seconds: i32,
    /// Consecutive failures that make a producer Unhealthy.
    #[serde(default = "constant::<3>")]
    #[schemars(range(min = 1, max = 10))]
    pub unhealthy_threshold: i32,
    /// Consecutive successes that make a producer Healthy.
    #[serde(default = "constant::<3>")]
    #[schemars(range(min = 1, max = 10))]
    pub healthy_threshold: i32,
}

fn constant<const VALUE: i32>() -> i32 {
    VALUE
}

/// Belongs to other controllers. The agent neither reads nor writes it.
#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct EndpointStatus {}
