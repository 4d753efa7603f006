//! ServiceRouteNode: what one node's agent tells the others.

use k8s_openapi::ByteString;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Object, Port, ip_address, parse};
use crate::model::{Key, Name, Node, NodeKey};

/// It changes only with the node's addresses, zone or keys, which a Node's status does not.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "serviceroute.dev",
    version = "v1alpha1",
    kind = "ServiceRouteNode",
    doc = "How the tunnel reaches the Node of the same name. That node's agent writes it.",
    printcolumn = r#"{"name":"Addresses","type":"string","jsonPath":".spec.addresses"}"#,
    printcolumn = r#"{"name":"Key","type":"string","jsonPath":".spec.keys[0].publicKey"}"#,
    printcolumn = r#"{"name":"Port","type":"integer","jsonPath":".spec.keys[0].port"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
pub struct NodeSpec {
    /// Its first InternalIP of each IP family.
    #[schemars(length(max = 2), inner(length(max = 45)))]
    addresses: Vec<String>,
    /// Its topology.kubernetes.io/zone.
    #[schemars(length(max = 63))]
    zone: Option<String>,
    /// Its WireGuard keys, the latest first. It has two during a rotation, and none if it does not encrypt.
    #[schemars(length(max = 2))]
    #[serde(default)]
    keys: Vec<WireGuardKey>,
}

#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireGuardKey {
    /// In Base64.
    #[schemars(with = "String", length(equal = 44))]
    public_key: ByteString,
    /// The UDP port that it is used at.
    #[schemars(with = "Port")]
    port: u16,
}

impl NodeSpec {
    pub fn of(node: &Node) -> Self {
        let key = |key: &NodeKey| WireGuardKey {
            public_key: ByteString(key.public.into()),
            port: key.port,
        };
        Self {
            addresses: node.addresses.iter().map(ToString::to_string).collect(),
            zone: node.zone.as_ref().map(ToString::to_string),
            keys: node.keys.iter().map(key).collect(),
        }
    }

    pub fn decode(key: &Key, json: &str) -> Result<Node, String> {
        let Object { metadata, spec, .. } = parse::<Object<Self>>(json)?;
        let keys = spec.keys.into_iter().map(|WireGuardKey { public_key, port }| {
            let public =
                public_key.0.try_into().map_err(|_| "spec.keys: a publicKey has 32 bytes")?;
            Ok::<_, &str>(NodeKey { public, port })
        });
        Ok(Node {
            name: key.name().into(),
            addresses: spec.addresses.iter().filter_map(|text| ip_address(text)).collect(),
            zone: spec.zone.map(Name::from),
            keys: keys.collect::<Result<_, _>>()?,
            joined: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        })
    }
}
