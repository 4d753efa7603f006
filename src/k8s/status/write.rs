//! One request to the API server, as data.

use std::time::Duration;

use http::{Method, Request, header};
use json_patch::jsonptr::PointerBuf;
use json_patch::{
    AddOperation, Patch, PatchOperation, RemoveOperation, ReplaceOperation, TestOperation,
};
use kube::Client;
use serde::Serialize;
use serde_json::{Value, json};

use super::StoredStatus;
use crate::api::Kind;
use crate::k8s::watch::{Collection, Failure, Head};
use crate::model::Key;

const DEADLINE: Duration = Duration::from_secs(10);
/// A table has the resource version, and spares the server sending the whole object back.
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

#[derive(Debug)]
pub struct Write {
    pub method: Method,
    pub path: String,
    pub content_type: &'static str,
    pub body: Value,
    /// Identifies what is being asserted, for writes that nodes could disagree on.
    pub content: Option<u64>,
    /// Made afterwards if this one succeeds, and never retried.
    pub follow_up: Option<Box<Write>>,
}

impl Write {
    pub fn new(method: Method, path: String, body: Value) -> Self {
        Self {
            method,
            path,
            content_type: "application/json",
            body,
            content: None,
            follow_up: None,
        }
    }

    /// With a single writer, server-side apply is a create and an update in one.
    pub fn apply(path: &str, object: Value) -> Self {
        let path = format!("{path}?fieldManager=serviceroute&force=true");
        Self {
            content_type: "application/apply-patch+yaml",
            ..Self::new(Method::PATCH, path, object)
        }
    }

    /// A JSON Patch of a policy's or a route's status that fails if that was replaced or its spec changed.
    /// Server-side apply is avoided: with a manager for each node it collapses under contention.
    pub fn patch_status(
        key: &Key,
        stored: &StoredStatus,
        operations: impl IntoIterator<Item = PatchOperation>,
    ) -> Self {
        let guards =
            [test("/metadata/uid", &stored.uid), test("/metadata/generation", stored.generation)];
        let path = format!("{}/status?fieldManager=serviceroute", path_of(stored.kind, key));
        let body = json!(Patch(guards.into_iter().chain(operations).collect()));
        Self { content_type: "application/json-patch+json", ..Self::new(Method::PATCH, path, body) }
    }

    /// Returns the object's new resource version, or 0 if the answer has none.
    pub async fn send(&self, client: &Client) -> Result<u64, Failure> {
        let separator = if self.path.contains('?') { '&' } else { '?' };
        let request = Request::builder()
            .method(&self.method)
            .uri(format!("{}{separator}includeObject=None", self.path))
            .header(header::ACCEPT, AS_TABLE)
            .header(header::CONTENT_TYPE, self.content_type);
        let request =
            request.body(self.body.to_string().into_bytes()).map_err(Failure::transport)?;
        let answer = Failure::within(DEADLINE, client.request_text(request)).await??;
        Ok(Head::of(&answer)
            .ok()
            .and_then(|head| head.resource_version().parse().ok())
            .unwrap_or(0))
    }
}

pub fn path_of(kind: Kind, key: &Key) -> String {
    let all = Collection::of(kind);
    let near = if kind.is_namespaced() { all.in_namespace(key.namespace()) } else { all };
    format!("{}/{}", near.path(), key.name())
}

pub fn test(path: &str, value: impl Serialize) -> PatchOperation {
    PatchOperation::Test(TestOperation { path: pointer(path), value: json!(value) })
}

pub fn add(path: &str, value: impl Serialize) -> PatchOperation {
    PatchOperation::Add(AddOperation { path: pointer(path), value: json!(value) })
}

pub fn replace(path: &str, value: impl Serialize) -> PatchOperation {
    PatchOperation::Replace(ReplaceOperation { path: pointer(path), value: json!(value) })
}

pub fn remove(path: &str) -> PatchOperation {
    PatchOperation::Remove(RemoveOperation { path: pointer(path) })
}

fn pointer(path: &str) -> PointerBuf {
    PointerBuf::from_tokens(path.split('/').skip(1))
}

impl StoredStatus {
    /// Makes a patch fail unless the object is exactly as it was seen, and gives it a status.
    pub fn if_unchanged(&self) -> Vec<PatchOperation> {
        let version = replace("/metadata/resourceVersion", &self.resource_version);
        [version].into_iter().chain((!self.has_status).then(|| add("/status", json!({})))).collect()
    }
}
