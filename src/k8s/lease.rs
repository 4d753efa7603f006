//! What each agent says of itself, in a Lease that `status` and `wait` read.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1 as coordination;
use kube::api::ApiResource;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Kind, Object, Workloads, parse};
use crate::k8s::watch::{Collection, Failure, Head, change};
use crate::model::clock::Shift;
use crate::model::{Key, Name, Trouble, hash};

pub const DEFAULT_NAMESPACE: &str = "serviceroute-system";
pub const RENEWAL: Duration = Duration::from_secs(30);
/// A Lease must stay small however much is wrong.
pub const MOST_LISTED: usize = 64;
const LIFETIME: SignedDuration = SignedDuration::from_secs(45);
const NODE: &str = "serviceroute.dev/node";
const REPORT: &str = "serviceroute.dev/report";
/// A label that the last release's agents lack, since they have no ServiceRouteNodes.
const PUBLISHES_NODE: &str = "serviceroute.dev/publishes-node";

#[derive(Clone, Debug)]
pub struct Lease {
    pub node: String,
    /// False once the agent was told to stop.
    pub is_running: bool,
    pub renewed: Timestamp,
    pub report: Report,
}

/// Commands of one release read it from agents of another, so every field has a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub version: String,
    pub workloads: Vec<Workloads>,
    pub admin_port: u16,
    /// Stands for the version of every ClusterServiceRoute that the agent has applied.
    pub routes: String,
    /// Stands for the names of all the policies that it holds.
    pub policies: String,
    /// The policies and routes that it has withdrawn last.
    pub revoked: Vec<String>,
    /// Whether it is connected to the runtime. Absent without pods.
    pub nri: Option<bool>,
    pub tunnel: Option<Tunnel>,
    pub troubles: Vec<Trouble>,
    /// Why it is not hearing of changes, while it is not.
    pub watch_failure: Option<String>,
    /// Pods with routes that started without waiting for them.
    pub unheld: Vec<String>,
    /// Why such pods' packets are not stopped, if they are not.
    pub fence_failure: Option<String>,
    /// The pods that should be confined and are not, and why. Absent if it confines none at all.
    pub unconfined: Option<Vec<String>>,
    /// The namespaces that are over their allowance, and what is left out of each.
    pub left_out: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tunnel {
    pub has_key: bool,
    pub unreachable: Vec<Name>,
    /// The UDP ports that the tunnel to those needs.
    pub blocked_ports: Vec<u16>,
    /// It has a WireGuard key.
    pub encrypted: bool,
    /// It speaks to no node that has none.
    pub requires_encryption: bool,
    /// Why the other nodes have not been told of this one, if they have not.
    pub unpublished: Option<String>,
}

pub fn collection(namespace: &str) -> Collection {
    Collection::new(ApiResource::erase::<coordination::Lease>(&())).in_namespace(namespace)
}

pub async fn list(client: &kube::Client, namespace: &str) -> Result<Vec<Lease>, Failure> {
    list_of(client, collection(namespace)).await
}

/// Whether an agent of the last release has a Lease.
pub async fn has_earlier_agents(client: &kube::Client, namespace: &str) -> Result<bool, Failure> {
    const SAMPLE: u32 = 32;
    let earlier = collection(namespace).with_labels(format!("!{PUBLISHES_NODE}")).sample(SAMPLE);
    Ok(!list_of(client, earlier).await?.is_empty())
}

async fn list_of(client: &kube::Client, collection: Collection) -> Result<Vec<Lease>, Failure> {
    let mut leases = Vec::new();
    let add = |head: Head<'_>, json: &str| {
        leases.extend(
            change(&collection, |_, json| Lease::decode(json), head.key(), json)
                .object
                .present()
                .flatten(),
        );
    };
    collection.list(client, add).await?;
    Ok(leases)
}

/// An owner reference to the Node, with which what its agent writes goes when the node does.
pub async fn node_as_owner(client: &kube::Client, node: &str) -> Result<Option<Value>, Failure> {
    let json = Collection::of(Kind::NODE).get(client, node).await?;
    let uid = json.and_then(|json| parse::<Object>(&json).ok()).map(|node| node.metadata.uid);
    Ok(uid.map(|uid| json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid})))
}

pub fn policies_digest<'a>(policies: impl Iterator<Item = &'a Key>) -> String {
    let of = |key: &Key| hash(&[key.namespace().as_bytes(), key.name().as_bytes()]);
    format!("{:016x}", policies.fold(0, |digest, key| digest ^ of(key)))
}

impl Lease {
    /// Why the agent does not count, if it does not.
    pub fn absence(&self, now: Timestamp) -> Option<&'static str> {
        match self.is_running {
            false => Some("its agent has stopped"),
            true if self.renewed.plus(LIFETIME) <= now => {
                Some("its agent has not renewed its Lease")
            }
            true => None,
        }
    }

    /// Its path and its object.
    pub fn encode(&self, namespace: &str, owner: Option<&Value>) -> (String, Value) {
        let name = match format!("serviceroute-{}", self.node) {
            name if name.len() <= 253 => name,
            _ => format!("serviceroute-{:016x}", hash(&[self.node.as_bytes()])),
        };
        let object = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": name,
                "labels": {PUBLISHES_NODE: "true"},
                "annotations": {NODE: self.node, REPORT: json!(self.report).to_string()},
                "ownerReferences": owner.as_slice(),
            },
            "spec": {
                "holderIdentity": if self.is_running { &self.node } else { "" },
                "leaseDurationSeconds": LIFETIME.as_secs(),
                "renewTime": format!("{:.6}", self.renewed),
            },
        });
        (format!("{}/{name}", collection(namespace).path()), object)
    }

    /// `None` for a Lease that is not an agent's.
    pub fn decode(json: &str) -> Result<Option<Self>, String> {
        let coordination::Lease { metadata, spec } = parse(json)?;
        let (mut annotations, spec) =
            (metadata.annotations.unwrap_or_default(), spec.unwrap_or_default());
        let Some((node, report)) = annotations.remove(NODE).zip(annotations.remove(REPORT)) else {
            return Ok(None);
        };
        Ok(Some(Self {
            node,
            is_running: spec.holder_identity.is_some_and(|holder| !holder.is_empty()),
            renewed: spec.renew_time.map_or(Timestamp::UNIX_EPOCH, |time| time.0),
            report: parse(&report)?,
        }))
    }
}
