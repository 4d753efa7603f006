//! Questions and answers.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::Key;

/// What to look up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Query {
    /// An address in the cluster's own network.
    Address(IpAddr),
    /// A tenant's address, in the VPC with this identity (its `status.vpc`).
    TenantAddress(String, IpAddr),
    /// A pod, by namespace and name.
    Pod(Key),
}

/// The result of a lookup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumDiscriminants)]
#[serde(tag = "state")]
#[strum_discriminants(
    name(State),
    vis(pub(super)),
    derive(strum::Display, strum::EnumIter, strum::IntoStaticStr)
)]
pub enum Answer {
    /// Something matches.
    Found(Box<Identity>),
    /// Everything was read, and nothing matches.
    NotFound,
    /// Something has not been read yet, or could not be. Ask again later.
    Unknown,
}

/// The object that a lookup found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Identity {
    /// What it is.
    pub kind: Kind,
    /// A node has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// A pod's UID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// Whether a pod has finished or been deleted, so that its address may be another's by now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<bool>,
    /// What the naming rule makes of a pod or a ServiceEntry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display_name: Option<String>,
    /// A pod's labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    /// The node that a pod is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// What owns a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
    /// The Service in front of a pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<Key>,
}

/// The kinds that a lookup can find. Those of the cluster's network come in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[non_exhaustive]
pub enum Kind {
    /// An Istio ServiceEntry.
    ServiceEntry,
    /// A Node.
    Node,
    /// A Service.
    Service,
    /// A Pod.
    Pod,
    /// A VPCAttachment.
    #[serde(rename = "VPCAttachment")]
    #[strum(serialize = "VPCAttachment")]
    VpcAttachment,
}

/// A pod's owner, such as a Deployment, in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Workload {
    /// The owner's kind.
    pub kind: String,
    /// The owner's name.
    pub name: String,
}

impl Identity {
    pub(super) fn new(kind: Kind, key: &Key) -> Self {
        Self {
            kind,
            namespace: Some(key.namespace())
                .filter(|namespace| !namespace.is_empty())
                .map(String::from),
            name: key.name().into(),
            uid: None,
            ended: None,
            display_name: None,
            labels: None,
            node: None,
            workload: None,
            service: None,
        }
    }
}
