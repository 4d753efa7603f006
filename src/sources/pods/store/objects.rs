//! The Kubernetes kinds, trimmed to what pod routes read, and one change to them.

use std::net::IpAddr;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::slice::Slice;
use super::{Service, ServiceRoute};
use crate::api::{NodeStatus, Object, PodKind, PodSpec, PodStatus, parse};
use crate::k8s::selector::Labels;
use crate::model::{Key, Name, Node};

/// The object under a key is now this, or is absent.
#[derive(Clone, Debug)]
pub enum Update {
    Route(Key, Option<Box<ServiceRoute>>),
    Namespace(Key, Option<Labels>),
    Service(Key, Option<Service>),
    Slice(Key, Option<Slice>),
    Node(Key, Option<Arc<Node>>),
    Pod(Key, Option<Box<Pod>>),
}

impl Update {
    /// The error names the field at fault.
    pub fn decode(kind: PodKind, key: &Key, json: &str) -> Result<Self, String> {
        let at = key.clone();
        Ok(match kind {
            PodKind::Route => Self::Route(at, ServiceRoute::trim(key, parse(json)?).map(Box::new)),
            PodKind::Namespace => Self::Namespace(at, Some(namespace(key, parse(json)?))),
            PodKind::Service => Self::Service(at, Some(Service::trim(key, parse(json)?))),
            PodKind::Slice => Self::Slice(at, Slice::trim(key, parse(json)?)),
            PodKind::Node => Self::Node(at, Some(node(key, parse(json)?).into())),
            PodKind::Pod => Self::Pod(at, Some(Pod::trim(key, json)?.into())),
        })
    }

    /// About how many bytes are kept of an object that a tenant can write.
    pub fn weight(&self) -> usize {
        /// Its key, and its places in the store's maps and the watch's.
        const PLACES: usize = 256;
        match self {
            Self::Service(_, Some(service)) => PLACES + size_of_val(&**service.ports) * 2,
            Self::Slice(_, Some(slice)) => PLACES + slice.weight(),
            Self::Pod(_, Some(pod)) => 4 * PLACES + pod.labels.weight() + pod.runtime_uid.len(),
            _ => PLACES,
        }
    }

    pub fn removal(kind: PodKind, key: Key) -> Self {
        match kind {
            PodKind::Route => Self::Route(key, None),
            PodKind::Namespace => Self::Namespace(key, None),
            PodKind::Service => Self::Service(key, None),
            PodKind::Slice => Self::Slice(key, None),
            PodKind::Node => Self::Node(key, None),
            PodKind::Pod => Self::Pod(key, None),
        }
    }
}

/// The API server adds the name as a label, and a file may lack it.
fn namespace(key: &Key, Object { mut metadata, .. }: Object) -> Labels {
    metadata.labels.insert("kubernetes.io/metadata.name".into(), key.name().into());
    metadata.labels.into()
}

/// Some clouds also list the pods' addresses. The node's own come first, and are those of its pods on
/// the host's network.
fn node(
    key: &Key,
    Object { mut metadata, status, .. }: Object<Option<IgnoredAny>, NodeStatus>,
) -> Node {
    let status = status.unwrap_or_default();
    Node {
        name: key.name().into(),
        addresses: status.addresses(&["InternalIP"]).unique_by(IpAddr::is_ipv4).collect(),
        zone: metadata.labels.remove("topology.kubernetes.io/zone"),
        keys: Box::default(),
        joined: metadata.creation_timestamp.map_or(Timestamp::UNIX_EPOCH, |time| time.0),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub key: Key,
    pub uid: Name,
    /// The UID that the runtime knows it by, which for a static pod's mirror is another.
    pub runtime_uid: Name,
    pub labels: Labels,
    pub node: Name,
    pub service_account: Option<Name>,
    pub addresses: Box<[IpAddr]>,
    pub is_terminating: bool,
    /// When its sandbox or a container last started, and so had those addresses.
    pub last_started: Option<Timestamp>,
    pub exempt: Option<Exempt>,
}

/// Why a pod is no consumer.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Exempt {
    #[error("it is on the host's network")]
    HostNetwork,
    #[error("it has finished")]
    Finished,
}

#[derive(Deserialize)]
struct Annotated {
    metadata: Annotations,
}

#[derive(Deserialize)]
struct Annotations {
    annotations: Option<Mirror>,
}

#[derive(Deserialize)]
struct Mirror {
    #[serde(rename = "kubernetes.io/config.mirror")]
    of: Option<Name>,
}

impl Pod {
    fn trim(key: &Key, json: &str) -> Result<Self, String> {
        let Object { metadata, spec, status } = parse::<Object<Option<PodSpec>, PodStatus>>(json)?;
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let mirrored =
            parse::<Annotated>(json)?.metadata.annotations.and_then(|annotations| annotations.of);
        let uid = metadata.uid_or(key);
        Ok(Self {
            key: key.clone(),
            runtime_uid: mirrored.unwrap_or_else(|| uid.clone()),
            uid,
            is_terminating: metadata.is_deleting(),
            last_started: status.last_started(),
            labels: metadata.labels.into(),
            node: spec.node_name.unwrap_or_default(),
            service_account: spec.service_account_name,
            addresses: status.addresses().collect(),
            exempt: match (spec.host_network, status.has_finished()) {
                (true, _) => Some(Exempt::HostNetwork),
                (_, true) => Some(Exempt::Finished),
                _ => None,
            },
        })
    }
}
