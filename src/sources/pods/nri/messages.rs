//! The fields of NRI's messages that the agent reads, and what the runtime's calls come to.

use std::collections::BTreeMap;

use prost::Message;

use crate::api::ip_address;
use crate::model::{Key, WorkloadId};
use crate::sources::pods::Sandbox;

const RUN: i32 = 1;
const STOP: i32 = 2;
const REMOVE: i32 = 3;
const NAME: &str = "serviceroute";
const REQUIRED_PLUGINS: &str = "required-plugins.noderesource.dev";

#[derive(Debug, PartialEq)]
pub enum Call {
    Configure,
    /// Some of the sandboxes that were there before the agent connected.
    Synchronize {
        sandboxes: Vec<Sandbox>,
        has_more: bool,
    },
    /// The network is set up, and no container starts before the answer.
    Run(Sandbox),
    Stop {
        pod: WorkloadId,
        id: String,
    },
    /// Of no concern, such as a pod on the host's network.
    Other,
}

impl Call {
    pub fn decode(body: &[u8]) -> Result<Self, prost::DecodeError> {
        let Request { method, payload, .. } = Request::decode(body)?;
        let payload = &payload[..];
        let (event, pod) = match &*method {
            "Configure" => return Ok(Self::Configure),
            "Synchronize" => {
                let Synchronization { pods, more } = Message::decode(payload)?;
                let sandboxes = pods.into_iter().filter_map(Pod::sandbox).collect();
                return Ok(Self::Synchronize { sandboxes, has_more: more });
            }
            "StateChange" => {
                StateChange::decode(payload).map(|change| (change.event, change.pod))?
            }
            "RunPodSandbox" => (RUN, PodEvent::decode(payload)?.pod),
            "StopPodSandbox" | "RemovePodSandbox" => (STOP, PodEvent::decode(payload)?.pod),
            _ => return Ok(Self::Other),
        };
        Ok(match (event, pod) {
            (RUN, Some(pod)) => pod.sandbox().map_or(Self::Other, Self::Run),
            (STOP | REMOVE, Some(pod)) => {
                Self::Stop { pod: WorkloadId::of(&pod.namespace, &pod.uid), id: pod.id }
            }
            _ => Self::Other,
        })
    }

    pub fn response(&self) -> Vec<u8> {
        let value = match *self {
            Self::Configure => [RUN, STOP, REMOVE].iter().map(|event| 1 << (event - 1)).sum(),
            Self::Synchronize { has_more, .. } => has_more.into(),
            _ => 0,
        };
        Response { status: Some(Status::default()), payload: Answer { value }.encode_to_vec() }
            .encode_to_vec()
    }
}

/// It fails the sandbox, and the kubelet makes another.
pub fn error(message: String) -> Vec<u8> {
    const UNAVAILABLE: i32 = 14;
    Response { status: Some(Status { code: UNAVAILABLE, message }), payload: Vec::new() }
        .encode_to_vec()
}

pub fn registration() -> Vec<u8> {
    let plugin = Registration { name: NAME.into(), index: "50".into() };
    let service = "nri.pkg.api.v1alpha1.Runtime".into();
    Request { service, method: "RegisterPlugin".into(), payload: plugin.encode_to_vec() }
        .encode_to_vec()
}

/// What the runtime said, if a response is an error.
pub fn refusal(body: &[u8]) -> Option<String> {
    Response::decode(body)
        .ok()?
        .status
        .filter(|status| status.code != 0)
        .map(|status| status.message)
}

impl Pod {
    fn sandbox(self) -> Option<Sandbox> {
        let mut namespaces = self.linux?.namespaces.into_iter();
        let network = namespaces
            .find(|namespace| namespace.kind == "network" && !namespace.path.is_empty())?;
        // The kubelet adds these, and the API server's pod lacks them.
        let own = self.labels.into_iter().filter(|(key, _)| !key.starts_with("io.kubernetes.pod."));
        Some(Sandbox {
            id: self.id,
            key: Key::new(&self.namespace, &self.name),
            uid: self.uid.into(),
            labels: Sandbox::keep(
                own.map(|(key, value)| (key.into(), value.into()))
                    .collect::<BTreeMap<_, _>>()
                    .into(),
            ),
            // The kubelet overwrites whatever a Pod says here.
            is_static: self
                .annotations
                .get("kubernetes.io/config.source")
                .is_some_and(|source| source != "api"),
            requires_agent: self
                .annotations
                .iter()
                .any(|(key, plugins)| key.starts_with(REQUIRED_PLUGINS) && plugins.contains(NAME)),
            namespace_file: network.path.into(),
            addresses: self.ips.iter().filter_map(|text| ip_address(text)).collect(),
        })
    }
}

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Response {
    #[prost(message, tag = "1")]
    status: Option<Status>,
    #[prost(bytes, tag = "2")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    index: String,
}

/// For `Configure` the mask of events, and for `Synchronize` whether more is expected.
#[derive(Message)]
struct Answer {
    #[prost(int32, tag = "2")]
    value: i32,
}

#[derive(Message)]
struct Synchronization {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
    #[prost(bool, tag = "3")]
    more: bool,
}

#[derive(Message)]
struct StateChange {
    #[prost(int32, tag = "1")]
    event: i32,
    #[prost(message, tag = "2")]
    pod: Option<Pod>,
}

#[derive(Message)]
struct PodEvent {
    #[prost(message, tag = "1")]
    pod: Option<Pod>,
}

#[derive(Message)]
struct Pod {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    uid: String,
    #[prost(string, tag = "4")]
    namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    annotations: BTreeMap<String, String>,
    #[prost(message, tag = "8")]
    linux: Option<Linux>,
    #[prost(string, repeated, tag = "10")]
    ips: Vec<String>,
}

#[derive(Message)]
struct Linux {
    #[prost(message, repeated, tag = "5")]
    namespaces: Vec<Namespace>,
}

#[derive(Message)]
struct Namespace {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    path: String,
}
