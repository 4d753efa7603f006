//! Builders for objects, as JSON. Keys are written `namespace/name`.

use std::fs;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

pub const API_VERSION: &str = "galactic.datumapis.com/v1alpha1";
pub const KINDS: [&str; 7] = [
    "ServiceRoutePolicy",
    "ServiceEndpoint",
    "ServiceEndpointProducerReport",
    "VPC",
    "VPCAttachment",
    "BGPRouter",
    "BGPVRFInstance",
];
/// The first 48 bits of every SID.
pub const LOCATOR: &str = "2001:db8:ff01";

#[derive(Clone, Debug)]
pub struct Object(pub Value);

/// Names that say what a function expects.
pub type Attachment = Object;
pub type Endpoint = Object;
pub type Vpc = Object;

/// The documents of a YAML file.
pub fn read(path: &Path) -> Vec<Object> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    serde_saphyr::from_multiple(&text).unwrap().into_iter().map(Object).collect()
}

/// The identity is a number in base 62.
pub fn vpc(key: &str, identity: &str) -> Vpc {
    Object::new(API_VERSION, "VPC", key)
        .set("/spec/networks", ["fd00::/48"])
        .set("/status/vpc", identity)
}

/// Ready, on an interface named after it.
pub fn attachment(name: &str, vpc: &Vpc, node: &str) -> Attachment {
    let condition = |kind| {
        json!({
            "type": kind, "status": "True", "reason": kind, "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        })
    };
    let status = json!({
        "node": node,
        "vpc": vpc["status"]["vpc"],
        "vpcAttachment": "1",
        "hostInterface": format!("{}-{name}", vpc.namespace()),
        "conditions": [condition("Ready"), condition("Programmed")],
    });
    Object::new(API_VERSION, "VPCAttachment", &format!("{}/{name}", vpc.namespace()))
        .set("/spec", json!({"vpc": {"name": vpc.name()}, "interface": {"name": "eth0"}}))
        .set("/status", status)
}

/// UDP and `PreferNodeLocal`, served by the attachments labelled `role=resolver`.
pub fn endpoint(key: &str, service: SocketAddr) -> Endpoint {
    let spec = json!({
        "serviceClass": "dns",
        "address": service.ip(),
        "port": service.port(),
        "protocol": "udp",
        "deliveryMode": "PreferNodeLocal",
    });
    Object::new(API_VERSION, "ServiceEndpoint", key)
        .set("/spec", spec)
        .selecting("role", "resolver")
}

/// Lets the attachments labelled `dns=private` reach the endpoint.
pub fn policy(name: &str, endpoint: &Endpoint) -> Object {
    Object::new(API_VERSION, "ServiceRoutePolicy", &format!("{}/{name}", endpoint.namespace()))
        .set("/spec/serviceRef/name", endpoint.name())
        .selecting("dns", "private")
}

/// The report of the producers' node, with each one's state.
pub fn report(
    name: &str,
    endpoint: &Endpoint,
    states: &[(&Attachment, &str)],
    renewed: Timestamp,
) -> Object {
    let entry = |(producer, state): &(&Attachment, &str)| {
        json!({
            "namespace": producer.namespace(), "name": producer.name(),
            "attachmentUID": producer.uid(), "node": producer["status"]["node"],
            "port": 53, "state": state, "reason": "Probed",
            "lastTransitionTime": "2026-01-01T00:00:00Z", "renewTime": renewed.to_string(),
        })
    };
    let spec = json!({
        "endpointName": endpoint.name(),
        "endpointUID": endpoint.uid(),
        "node": states[0].0["status"]["node"],
        "producers": states.iter().map(entry).collect::<Vec<_>>(),
    });
    let key = format!("{}/{name}", endpoint.namespace());
    Object::new(API_VERSION, "ServiceEndpointProducerReport", &key).set("/spec", spec)
}

pub fn router(node: &str, id: u16) -> Object {
    let spec = json!({"targetRef": {"name": node}, "srv6Locator": format!("{LOCATOR}::/48"), "nodeID": id});
    Object::new(API_VERSION, "BGPRouter", &format!("galactic-system/{node}")).set("/spec", spec)
}

/// Gives the VPC's attachments on this node a SID.
pub fn vrf(vpc: &Vpc, node: &str) -> Object {
    const BASE62: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let digits = vpc["status"]["vpc"].as_str().unwrap().chars();
    let number = digits.fold(0, |number, digit| number * 62 + BASE62.find(digit).unwrap());
    Object::new(API_VERSION, "BGPVRFInstance", &format!("galactic-system/{number:x}-{node}"))
        .set("/spec", json!({"routerRef": {"name": node}, "vrfID": number % 4095 + 1}))
}

/// Any object.
impl Object {
    /// A cluster-scoped object's key is its name.
    pub fn new(api_version: &str, kind: &str, key: &str) -> Self {
        let metadata = match key.split_once('/') {
            Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
            None => json!({"name": key}),
        };
        Self(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}))
    }

    /// Sets the value at a JSON pointer, and makes the objects on the way to it.
    pub fn set(mut self, pointer: &str, value: impl Serialize) -> Self {
        let place = pointer.split('/').skip(1).fold(&mut self.0, |place, step| {
            match step.parse::<usize>() {
                Ok(index) => &mut place[index],
                Err(_) => &mut place[step.replace("~1", "/")],
            }
        });
        *place = json!(value);
        self
    }

    pub fn without(mut self, pointer: &str) -> Self {
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        self.0
            .pointer_mut(parent)
            .and_then(Value::as_object_mut)
            .map(|parent| parent.remove(field));
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn kind(&self) -> &str {
        self["kind"].as_str().unwrap()
    }

    pub fn namespace(&self) -> &str {
        self["metadata"]["namespace"].as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self["metadata"]["name"].as_str().unwrap()
    }

    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    /// Until an API server gives it one, the product knows it by its key.
    pub fn uid(&self) -> String {
        self["metadata"]["uid"].as_str().map_or_else(|| self.key(), String::from)
    }

    /// The URL path of every object of a kind.
    pub fn collection(api_version: &str, kind: &str) -> String {
        format!("{}/{}", root(api_version), plural(kind))
    }

    pub fn path(&self) -> String {
        let [api_version, kind] = ["apiVersion", "kind"].map(|field| self[field].as_str().unwrap());
        let scope = match self.namespace() {
            "" => String::new(),
            namespace => format!("/namespaces/{namespace}"),
        };
        format!("{}{scope}/{}/{}", root(api_version), plural(kind), self.name())
    }
}

/// Attachments.
impl Object {
    pub fn consumer(self) -> Self {
        self.label("dns", "private").with_addresses(&["fd00::2/64", "10.0.0.2/24"])
    }

    pub fn resolver(self) -> Self {
        self.label("role", "resolver").with_addresses(&["fd70::2/64", "10.70.0.2/24"])
    }

    pub fn with_addresses(self, cidrs: &[&str]) -> Self {
        self.set("/spec/interface/addresses", cidrs)
    }

    pub fn not_ready(self) -> Self {
        self.set("/status/conditions/1/status", "False")
    }

    pub fn host_interface(&self) -> &str {
        self["status"]["hostInterface"].as_str().unwrap()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        self["spec"]["interface"]["addresses"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    }
}

/// Endpoints and policies.
impl Object {
    pub fn selecting(self, key: &str, value: &str) -> Self {
        self.set("/spec/attachmentSelector", json!({"matchLabels": {key: value}}))
    }

    pub fn naming(self, producer: &Attachment) -> Self {
        let reference = json!({"namespace": producer.namespace(), "name": producer.name()});
        self.without("/spec/attachmentSelector").set("/spec/attachmentRef", reference)
    }

    pub fn tcp(self) -> Self {
        self.set("/spec/protocol", "tcp")
    }

    pub fn node_local(self) -> Self {
        self.set("/spec/deliveryMode", "NodeLocal")
    }

    /// With the quickest health check that there is.
    pub fn spread(self, probe_port: u16) -> Self {
        let check = json!({
            "port": probe_port, "intervalSeconds": 1, "timeoutSeconds": 1,
            "healthyThreshold": 1, "unhealthyThreshold": 2,
        });
        self.set("/spec/distribution", "Spread").set("/spec/healthCheck", check)
    }

    pub fn pinned(self, vpc: &Vpc) -> Self {
        self.set("/spec/consumerVPCRef", json!({"name": vpc.name(), "uid": vpc.uid()}))
    }

    pub fn frontend(self, vpc: &Vpc, frontend: SocketAddr) -> Self {
        self.pinned(vpc)
            .set("/spec/frontend/address", frontend.ip())
            .set("/spec/authorization/persistent", true)
    }

    pub fn valid_until(self, end: Timestamp) -> Self {
        self.set("/spec/authorization", json!({"validUntil": end.to_string()}))
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

fn root(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"))
}
