//! The CustomResourceDefinitions, generated from the types.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{
    AttachmentResource, ClusterServiceRoute, Kind, PlatformKind, RouterResource, ServiceEndpoint,
    ServiceEndpointProducerReport, ServiceRoutePolicy, VpcResource, VrfResource,
};

const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

impl Kind {
    /// `None` for a kind that is built into Kubernetes.
    pub fn crd(self) -> Option<Value> {
        match self {
            Self::Platform(kind) => Some(kind.crd()),
            Self::ROUTE => Some(json!(ClusterServiceRoute::crd())),
            Self::Pods(_) => None,
        }
    }

    /// The OpenAPI schema inside the CRD.
    pub fn schema(self) -> Option<Value> {
        self.crd()?.pointer_mut(SCHEMA).map(Value::take)
    }
}

impl PlatformKind {
    fn crd(self) -> Value {
        let mut crd = json!(match self {
            Self::Policy => ServiceRoutePolicy::crd(),
            Self::Endpoint => ServiceEndpoint::crd(),
            Self::Report => ServiceEndpointProducerReport::crd(),
            Self::Vpc => VpcResource::crd(),
            Self::Attachment => AttachmentResource::crd(),
            Self::Router => RouterResource::crd(),
            Self::Vrf => VrfResource::crd(),
        });
        if !self.is_owned()
            && let Some(schema) = crd.pointer_mut(SCHEMA)
        {
            keep_unknown_fields(schema);
            if self != Self::Attachment {
                schema["required"] = json!([]);
            }
        }
        crd
    }
}

/// The platform writes many more fields than are read here, and none may be pruned.
fn keep_unknown_fields(schema: &mut Value) {
    if schema["type"] == "object" {
        schema["x-kubernetes-preserve-unknown-fields"] = true.into();
    }
    if let Some(items) = schema.get_mut("items") {
        keep_unknown_fields(items);
    }
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(keep_unknown_fields);
    }
}
