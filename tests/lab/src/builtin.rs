//! Builders for the kinds that lookups read, most of them built into Kubernetes.

use serde_json::{Value, json};

use crate::objects::Object;

/// Running, with the usual bulk of a real one.
pub fn pod(key: &str, addresses: &[&str]) -> Object {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10});
    let variables = (0..20)
        .map(|n| json!({"name": format!("SETTING_{n}"), "value": "a value of ordinary length"}));
    let container = |name, port| {
        json!({
            "name": name, "image": "example.com/shop/web:1.2.3", "env": variables.clone().collect::<Value>(),
            "ports": [{"containerPort": port}], "readinessProbe": probe, "livenessProbe": probe,
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        })
    };
    let all = addresses.iter().map(|address| json!({"ip": address}));
    let status =
        json!({"phase": "Running", "podIP": addresses.first(), "podIPs": all.collect::<Value>()});
    Object::new("v1", "Pod", key)
        .set("/spec", json!({"nodeName": "node-a", "containers": [container("web", 8080), container("proxy", 15001)]}))
        .set("/status", status)
}

/// An empty address has the server pick one.
pub fn service(key: &str, address: &str, selector: Value) -> Object {
    let spec = json!({"clusterIP": address, "selector": selector, "ports": [{"port": 53, "protocol": "UDP"}]});
    Object::new("v1", "Service", key).set("/spec", spec)
}

/// Of IPv4 backends, which are all ready or all not.
pub fn slice(
    name: &str,
    service: &Object,
    backends: &[impl serde::Serialize],
    ready: bool,
) -> Object {
    let endpoints =
        backends.iter().map(|it| json!({"addresses": [it], "conditions": {"ready": ready}}));
    Object::new("discovery.k8s.io/v1", "EndpointSlice", &format!("{}/{name}", service.namespace()))
        .label("kubernetes.io/service-name", service.name())
        .set("/addressType", "IPv4")
        .set("/ports", [json!({"name": "", "port": 53, "protocol": "UDP"})])
        .set("/endpoints", endpoints.collect::<Value>())
}

pub fn node(name: &str, internal: &str, external: &str) -> Object {
    let addresses = [("InternalIP", internal), ("ExternalIP", external), ("Hostname", name)];
    Object::new("v1", "Node", name).set(
        "/status/addresses",
        addresses.map(|(kind, address)| json!({"type": kind, "address": address})),
    )
}

pub fn service_entry(key: &str, resolution: &str, hosts: &[&str]) -> Object {
    Object::new("networking.istio.io/v1beta1", "ServiceEntry", key)
        .set("/spec", json!({"resolution": resolution, "hosts": hosts}))
}

/// Stands in for Istio's, and takes any spec.
pub fn service_entry_crd() -> Object {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": "networking.istio.io",
        "scope": "Namespaced",
        "names": {"kind": "ServiceEntry", "plural": "serviceentries"},
        "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
    });
    Object::new(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "serviceentries.networking.istio.io",
    )
    .set("/spec", spec)
}

impl Object {
    pub fn owned_by(self, kind: &str, name: &str) -> Self {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
        self.set("/metadata/ownerReferences", [owner])
    }
}
